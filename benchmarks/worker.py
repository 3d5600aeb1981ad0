"""One engine on one workload, in a process of its own. It answers each line of input with a line of JSON."""

import ctypes
import functools
import gc
import importlib
import json
import os
import re
import statistics
import sys
import time
import warnings
from pathlib import Path

from workloads import ACTIVATIONS, TRAINING, WORKLOADS, Setup, normal


def build(engine, name, scale, dropout):
    if engine == "jax.jit":
        return importlib.import_module("jax_workloads").build(name, Setup(None, scale, dropout))
    lib = importlib.import_module("torch" if engine.startswith("torch") else "minigrad")
    setup = Setup(lib, scale, dropout)
    if engine == "mg.compile":
        setup = setup._replace(compile_step=lib.compile(fullgraph=True))
    return WORKLOADS[name](setup._replace(compile=lib.compile) if engine == "torch.compile" else setup)


def seconds(step, at_least=0.25):
    """The median time of a step."""
    times = []
    while sum(times) < at_least:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def memory(field):
    """A figure of Linux's about this process, in bytes."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def peak_added(step):
    """How far six steps raise the resident memory above what the model and its data take."""
    if sys.platform != "linux":
        return None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    if "minigrad" in sys.modules:
        sys.modules["minigrad"].empty_cache()
    Path("/proc/self/clear_refs").write_text("5")  # restarts this process's high-water mark
    before = memory("VmRSS")
    for _ in range(6):
        step()
    return memory("VmHWM") - before


def floor(name, step, scale):
    """The time of the step's matrix products alone, or of one copy forward and one backward."""
    import minigrad as mg
    from minigrad.kernels import kernel
    from minigrad.ops.matmul import Matmul

    if name in (*ACTIVATIONS, "rms_norm", "swiglu"):
        x = mg.tensor(normal(0, 1024 * scale, 3072))
        return seconds(lambda: x.clone().clone())
    if name not in TRAINING or name == "conv":  # whose products are no ops of their own
        return None
    original, spent = Matmul.prepare, []

    def timed(launch, arrays):
        start = time.perf_counter()
        launch(arrays)
        spent.append(time.perf_counter() - start)

    Matmul.prepare = lambda *args: functools.partial(timed, original(*args))
    kernel.prepared.clear()
    for _ in range(3):
        step()
    return sum(spent) / 3


def main(engine, name, scale):
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr
    if name == "cold":
        build(engine, "encoder", scale, 0.1)().item()
        os._exit(0)  # the clock stops at the end of the step, not of the interpreter's shutdown
    # Without dropout the engines must agree. This also loads their code, which is no part of a step's memory.
    step = build(engine, name, scale, 0.0)
    start = time.perf_counter()
    checks = [step().item() for _ in range(4)]  # the fourth is mg.compile's first replay
    first = time.perf_counter() - start
    if name in TRAINING:
        del step
        step = build(engine, name, scale, 0.1)
    actions = {
        "start": lambda: {"checks": checks, "first": first, "memory": peak_added(step) if name in TRAINING else None},
        "time": lambda: seconds(step),
        "floor": lambda: floor(name, step, scale),
    }
    for line in sys.stdin:
        print(json.dumps(actions[line.strip()]()), file=answers, flush=True)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
