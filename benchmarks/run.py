"""Time minigrad beside eager PyTorch, in alternating processes with equal threads, and print the ratios."""

import argparse
import importlib.util
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from workloads import ACTIVATIONS, WORKLOADS

from minigrad import get_num_threads

ENGINES = ("mg.compile", "jax.jit", "torch.compile", "numpy target")
ON_THE_NUMPY_TARGET = ("gelu", "mlp_128", "mlp_768")
# torch.compile cannot differentiate twice and would unroll the loop. The shapes of `experts` change in every step.
NOT_ON = {"second_order": ["torch.compile"], "indexed_loop": ["torch.compile", "jax.jit"], "experts": ENGINES}
_NO_JAX = "minilm mlp_768_bf16 conv attention window per_sample jacobian own_optimizer lstm"
NOT_ON |= {name: ["jax.jit"] for name in _NO_JAX.split()}


def launch(engine, name, args, log, cache):
    environment = os.environ | {
        "OMP_NUM_THREADS": str(args.threads),
        "MINIGRAD_KERNELS": "numpy" if engine == "numpy target" else "llvm",
        "TORCHINDUCTOR_CACHE_DIR": cache,  # empty, so that compile times are real
    }
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), engine, name, str(args.scale)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
    return subprocess.Popen(command, env=environment, text=True, **pipes)


def measure(name, engines, args, cache):
    """For each engine, its first answers and the time of a step in each round; and the floor."""
    with ExitStack() as stack:
        log, workers, results = stack.enter_context(tempfile.TemporaryFile("w+")), {}, {}

        def failed(engine):
            log.seek(0)
            return SystemExit(f"{engine} failed on {name}:\n{log.read()[-3000:]}")

        def ask(engine, action):
            time.sleep(0.05)  # lets the other engine's threads stop spinning
            print(action, file=workers[engine].stdin, flush=True)
            if not (answer := workers[engine].stdout.readline()):
                raise failed(engine)
            return json.loads(answer)

        def cold_start(engine):
            start = time.perf_counter()
            with launch(engine, name, args, log, cache) as process:
                if process.wait():
                    raise failed(engine)
            return time.perf_counter() - start

        for engine in engines:
            if name != "cold":
                workers[engine] = stack.enter_context(launch(engine, name, args, log, cache))
            results[engine] = {"times": [], **(ask(engine, "start") if workers else {})}
            pairs = zip(results[engine].get("checks", []), results[engines[0]].get("checks", []))
            if not all(math.isclose(a, b, rel_tol=2**-7 if "bf16" in name else 1e-3) for a, b in pairs):
                raise SystemExit(f"{engine} and {engines[0]} disagree on {name}: {results}")
        for _ in range(args.rounds):
            for engine in engines:
                results[engine]["times"].append(ask(engine, "time") if workers else cold_start(engine))
        return results, ask("minigrad", "floor") if workers else None


def ratios(results, engine):
    return sorted(ours / theirs for ours, theirs in zip(results[engine]["times"], results["torch"]["times"]))


def describe(name, results, floor, extras):
    ours, theirs, spread = results["minigrad"], results["torch"], ratios(results, "minigrad")
    cells = [name, *(f"{1e3 * statistics.median(each['times']):.3g}" for each in (ours, theirs))]
    cells.append(f"{statistics.median(spread):.2f} ({spread[0]:.2f}–{spread[-1]:.2f})")
    cells.append(f"{1e3 * floor:.1f}" if floor else "")
    peaks = [results.get(engine, {}).get("memory") for engine in ("minigrad", "mg.compile", "torch")]
    cells.append(" / ".join(f"{peak / 2**20:.1f}" for peak in peaks if peak is not None))
    for engine in extras:
        cell = f"{statistics.median(ratios(results, engine)):.2g}" if engine in results else ""
        cells.append(cell + (f" ({results[engine]['first']:.1f} s)" if cell and engine != "numpy target" else ""))
    return f"| {' | '.join(cells)} |"


def draw(measured, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1 + 0.3 * len(measured)), layout="constrained")
    axes, middles = figure.subplots(), [statistics.median(spread) for spread in measured.values()]
    ranges = [[abs(spread[end] - middle) for spread, middle in zip(measured.values(), middles)] for end in (0, -1)]
    axes.barh(list(measured), middles, xerr=ranges, color="#4878a8")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("minigrad's time / PyTorch's (median and range of the rounds)")
    figure.savefig(path, dpi=100)


def main():
    names = [*WORKLOADS, "cold"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help=f"any of {', '.join(names)} (default: all)")
    parser.add_argument("--device", default="cpu", help="cuda runs the GPU benchmark instead")
    parser.add_argument("--threads", type=int, default=get_num_threads())
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--scale", type=int, default=1, help="multiply every batch by this")
    parser.add_argument("--eager-only", action="store_true", help="leave out the other engines")
    parser.add_argument("--engines", default=",".join(ENGINES), help="the other engines (default: %(default)s)")
    parser.add_argument("--chart", metavar="PNG", help="draw the ratios into this file")
    args = parser.parse_args()
    if args.device != "cpu":
        return importlib.import_module("gpu").main(["--device", args.device])
    if unknown := set(args.names) - set(names):
        parser.error(f"unknown workload {', '.join(unknown)}")
    if importlib.util.find_spec("torch") is None:
        parser.error('PyTorch is missing: run pip install ".[reference,pretrained,plot]" in the checkout')

    extras = [] if args.eager_only else args.engines.split(",")
    if unknown := set(extras) - set(ENGINES):
        parser.error(f"unknown engine {', '.join(unknown)}")
    extras = [engine for engine in extras if engine != "jax.jit" or importlib.util.find_spec("jax")]
    columns = ["Work", "minigrad, ms", "PyTorch, ms", "Ratio (range)", "Floor, ms", "Peak MiB", *extras]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    measured = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in args.names or names:
            skipped = extras if name == "cold" else NOT_ON.get(name, [])
            skipped = [*skipped, *([] if name in ON_THE_NUMPY_TARGET else ["numpy target"])]
            results, floor = measure(name, ["torch", "minigrad", *(e for e in extras if e not in skipped)], args, cache)
            measured[name] = ratios(results, "minigrad")
            print(describe(name, results, floor, extras), flush=True)
    if set(ACTIVATIONS) <= set(measured):
        mean = statistics.geometric_mean(statistics.median(measured[name]) for name in ACTIVATIONS)
        print(f"\nGeometric mean of the activations' ratios: {mean:.2f}")
    if args.chart:
        draw(measured, args.chart)


if __name__ == "__main__":
    main()
