"""Run the tests on a GPU, then time it with CUDA events beside eager PyTorch.

The report is Markdown, to be pasted into a bug report as it is. The status is 1 if a test fails.
"""

import argparse
import gc
import importlib
import importlib.util
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import minigrad as mg
from minigrad import cuda

ROOT, TESTS = Path(__file__).resolve().parents[1], "tests/cuda"
ELEMENTS = 1 << 27  # far more than a GPU's cache holds
BATCH, TOKENS, WIDTH = 32, 512, 768
BERT, BERT_BATCH, BERT_TOKENS = {}, 32, 128  # the default configuration is BERT-base
WARMUPS, ROUNDS, CALLS = 5, 5, 10  # a compiled step is replayed from its fourth call on
MOST_FAILURES_SHOWN = 12
BANDWIDTH_TARGET = 0.85
DTYPES = ["float32", "bfloat16"]
ACTIVATIONS = {
    "relu": lambda F, x: F.relu(x),
    "sigmoid": lambda F, x: F.sigmoid(x),
    "tanh": lambda F, x: F.tanh(x),
    "silu": lambda F, x: F.silu(x),
    "gelu": lambda F, x: F.gelu(x),
    "gelu tanh": lambda F, x: F.gelu(x, approximate="tanh"),
}


def timed(cupy, functions):
    """For each function the median milliseconds of a call on the GPU, and of queueing it. They take turns.

    PyTorch queues its work on the same default stream, so the events time it too.
    """
    rounds = {name: [] for name in functions}
    for function in [*functions.values()] * WARMUPS:
        function()
    for name, function in [*functions.items()] * ROUNDS:
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        function()
        cuda.synchronize()
        began = time.perf_counter()
        function()  # into an empty queue, which cannot hold it up
        host = (time.perf_counter() - began) * 1000
        start.record()
        for _ in range(CALLS):
            function()
        stop.record()
        stop.synchronize()
        rounds[name].append((cupy.cuda.get_elapsed_time(start, stop) / CALLS, host))
    return {name: tuple(map(statistics.median, zip(*times))) for name, times in rounds.items()}


def milliseconds(cupy, function):
    return timed(cupy, {"only": function})["only"][0]


def copy_milliseconds(cupy, size):
    source, destination = cupy.zeros(size, "uint8"), cupy.empty(size, "uint8")
    return milliseconds(cupy, partial(cupy.copyto, destination, source))


def activation_milliseconds(cupy, library, dtype, device):
    """{(name, direction): time}. `library` is minigrad or torch, whose names are the same."""
    times = {}
    x = library.randn(ELEMENTS // 128, device=device).repeat(128).to(getattr(library, dtype)).requires_grad_()
    upstream = x.detach().clone()
    for name, activation in ACTIVATIONS.items():
        forward = partial(activation, library.nn.functional, x)
        times[name, "forward"] = milliseconds(cupy, forward)
        backward = partial(library.autograd.grad, forward(), x, upstream, retain_graph=True)
        times[name, "backward"] = milliseconds(cupy, backward)
    return times


def mlp_step(library, dtype, device):
    """Forward, backward and AdamW. "bfloat16" means autocast over float32 weights."""
    nn = library.nn
    if library is mg:
        model = block = nn.BertMLP(WIDTH).to(device)
    else:
        layers = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH), nn.Dropout(0.1))
        norm = nn.LayerNorm(WIDTH, eps=1e-12)
        model = nn.ModuleList([layers, norm]).to(device)

        def block(x):
            return norm(layers(x) + x)

    optimizer = library.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    x = library.randn(BATCH, TOKENS, WIDTH, device=device, requires_grad=True)
    upstream = library.randn(BATCH, TOKENS, WIDTH, device=device)

    def step():
        optimizer.zero_grad()
        x.grad = None
        with library.autocast(x.device.type, dtype=library.bfloat16, enabled=dtype == "bfloat16"):
            y = block(x)
        y.backward(upstream)
        optimizer.step()

    return step


def bert_step(library, dtype, device):
    """Masked-language-model training with dropout, clipping and AdamW. PyTorch's model is that of transformers."""
    models = mg.models if library is mg else importlib.import_module("transformers")
    model = models.BertForMaskedLM(models.BertConfig(**BERT)).to(device).train()
    optimizer = library.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = library.randint(1, model.config.vocab_size, (BERT_BATCH, BERT_TOKENS), device=device)
    mask = library.ones_like(ids)

    def step():
        optimizer.zero_grad()
        with library.autocast(ids.device.type, dtype=library.bfloat16, enabled=dtype == "bfloat16"):
            loss = model(input_ids=ids, attention_mask=mask, labels=ids).loss
        loss.backward()
        library.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return step


def peak_mebibytes(library, step):
    """The most memory that live arrays take during a step, weights and inputs included."""
    step()
    library.cuda.reset_peak_memory_stats()
    step()
    return library.cuda.max_memory_allocated() / 2**20


def torch_with_cuda():
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def verdict(met):
    return "met" if met else "missed"


def run_tests(index):
    """Runs each test that takes the `gpu` fixture, with its parameter `real_gpu`. Returns pytest's status and report.

    They get a process of their own, since a kernel's fault spoils a process, and their memory would count in the peaks.
    """
    environment = dict(os.environ)
    if index is not None:  # the tests use GPU 0, and a few of them GPU 1
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        options = "-k", "real_gpu", "-q", "--tb=short", "--no-summary", "--continue-on-collection-errors"
        command = sys.executable, "-m", "pytest", TESTS, *options, f"--junitxml={report}"
        status = subprocess.run(command, cwd=ROOT, env=environment, stdout=sys.__stderr__).returncode
        return status, list(ElementTree.parse(report).iter("testcase")) if report.exists() else []


def report_values(index):
    """Returns whether some tests passed and none failed."""
    (status, cases), failures, skipped, passed = run_tests(index), [], Counter(), 0
    for case in cases:
        if errors := case.findall("failure") + case.findall("error"):
            message = " ".join(errors[0].get("message").split())[:300]
            failures.append(f"- {case.get('classname')}::{case.get('name')}: {message}")
        elif (skip := case.find("skipped")) is not None:
            skipped[skip.get("message")] += 1
        else:
            passed += 1
    print(f"\nValues: {passed} tests passed, {len(failures)} failed, {skipped.total()} skipped (exit status {status})")
    for line in failures[:MOST_FAILURES_SHOWN] + [f"- {count} skipped: {why}" for why, count in skipped.items()]:
        print(line)
    sys.stdout.flush()
    return status == 0 and passed > 0


def report_activations(cupy, torch, device):
    for dtype in DTYPES:
        size = ELEMENTS * getattr(mg, dtype).itemsize
        copy, ours = copy_milliseconds(cupy, size), activation_milliseconds(cupy, mg, dtype, device)
        cuda.empty_cache()
        theirs = torch and activation_milliseconds(cupy, torch, dtype, device)
        print(f"\n{ELEMENTS:,} elements of {dtype}; a copy moves {2 * size / copy / 1e6:,.0f} GB/s")
        print_head("Activation", "minigrad, ms", "PyTorch, ms", "Of copy bandwidth", f"Target {BANDWIDTH_TARGET:.0%}")
        for key, took in ours.items():
            share = copy / took * (1 if key[1] == "forward" else 3 / 2)  # backward reads two arrays
            other = f"{theirs[key]:.3f}" if theirs else "-"
            print_row(" ".join(key), f"{took:.3f}", other, f"{share:.0%}", verdict(share >= BANDWIDTH_TARGET))


def report_steps(cupy, torch, device, title, make, target):
    """The way of running that `target` names is to take no longer than eager PyTorch."""
    print_head(title, "GPU, ms", "Host, ms", "Of eager host", "Peak, MiB", "Of PyTorch", "Target")
    for dtype in DTYPES:
        gc.collect()  # the plans of earlier steps would count towards the peak
        cuda.empty_cache()
        step = make(mg, dtype, device)
        steps, peaks = {"eager": step}, {"eager": peak_mebibytes(mg, step)}
        steps |= {"compiled": mg.compile(step, fullgraph=True)}
        steps |= {"graph": mg.compile(step, fullgraph=True, mode="reduce-overhead")}
        if torch:
            torch.cuda.empty_cache()
            steps["PyTorch"] = make(torch, dtype, device)
            peaks["PyTorch"] = peak_mebibytes(torch, steps["PyTorch"])
        times = timed(cupy, steps)
        for name, (took, host) in times.items():
            ratio = torch and took / times["PyTorch"][0]
            rival = f"{ratio:.2f}" if torch else "-", verdict(ratio <= 1) if torch and name == target else "-"
            figures = f"{took:.2f}", f"{host:.2f}", f"{host / times['eager'][1]:.2f}"
            print_row(f"{dtype}, {name}", *figures, f"{peaks[name]:,.0f}" if name in peaks else "-", *rival)
        del step, steps


def main(argv=()):
    parts = ["values", "activations", "mlp", "bert"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cuda or cuda:N")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run")
    args = parser.parse_args(argv)
    try:
        cuda.set_device(args.device)
    except (ImportError, RuntimeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
    if "values" in args.only and not all(map(importlib.util.find_spec, ["pytest", "xdist"])):
        raise SystemExit('error: the values are checked by the tests; run pip install ".[test]"')
    cupy, torch, device = importlib.import_module("cupy"), torch_with_cuda(), f"cuda:{cuda.current_device()}"
    runtime = cupy.cuda.runtime
    card = runtime.getDeviceProperties(cuda.current_device())["name"].decode()
    rival = f"PyTorch {torch.__version__}" if torch else "no PyTorch with CUDA to compare with"
    print(f"{card}, driver {runtime.driverGetVersion()}, CuPy {cupy.__version__}, {rival}; TF32 off")
    print(f"minigrad {mg.__version__}, Python {platform.python_version()}, {platform.platform()}")

    agrees = "values" not in args.only or report_values(mg.device(args.device).index)
    if "activations" in args.only:
        report_activations(cupy, torch, device)
    if "mlp" in args.only:
        report_steps(cupy, torch, device, f"BERT-base MLP step, {BATCH} x {TOKENS} tokens", mlp_step, "eager")
    if "bert" in args.only:
        if torch and not importlib.util.find_spec("transformers"):
            print("\nPyTorch's BERT is left out, since transformers is not installed")
            torch = None
        title = f"BERT-base step, {BERT_BATCH} x {BERT_TOKENS} tokens"
        report_steps(cupy, torch, device, title, bert_step, "compiled")
    if not agrees:
        raise SystemExit(1)


if __name__ == "__main__":
    main(None)
