"""Time the generated matrix product beside NumPy's BLAS, and bfloat16 beside float32, in alternating rounds."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from functools import partial

import numpy as np
from llvmlite import binding
from threadpoolctl import threadpool_info
from worker import seconds

import minigrad as mg
from minigrad.kernels.cpu.routines import Processor


def layer(tokens, inputs, outputs):
    """The operands of a `Linear`'s three products: its result, and the gradients of its input and its weight."""
    x, weight, grad = mg.randn(tokens, inputs), mg.randn(outputs, inputs), mg.randn(tokens, outputs)
    return [(x, weight.T), (grad, weight), (grad.T, x)]


WORK = {
    "The six products of mlp_768": lambda: layer(1024, 768, 3072) + layer(1024, 3072, 768),
    "The six products of mlp_128": lambda: layer(1024, 128, 512) + layer(1024, 512, 128),
    "The three products of a convolution, 25,088 × 288 × 64": lambda: layer(25088, 288, 64),
    "1 × 768 by 768 × 3,072, stored as Linear does": lambda: [(mg.randn(1, 768), mg.randn(3072, 768).T)],
    "1 × 768 by 768 × 3,072, stored by rows": lambda: [(mg.randn(1, 768), mg.randn(768, 3072))],
    "8 × 768 by 768 × 3,072, stored as Linear does": lambda: [(mg.randn(8, 768), mg.randn(3072, 768).T)],
}


def multiply(function, operands):
    for each in operands:
        function(*each)


def measure(pairs, rounds):
    """The times of each round for our float32, NumPy's, and our bfloat16."""
    arrays = [(a.numpy(), b.numpy(), (a @ b).numpy()) for a, b in pairs]  # NumPy is spared the allocation
    halves = [(a.bfloat16(), b.bfloat16()) for a, b in pairs]
    steps = (
        partial(multiply, mg.matmul, pairs),
        partial(multiply, np.matmul, arrays),
        partial(multiply, mg.matmul, halves),
    )
    times = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, times):
            time.sleep(0.15)  # lets the other library's threads stop spinning
            step()
            own.append(seconds(step, at_least=0.15))
    return times


def ratio(times, others):
    spread = sorted(ours / theirs for ours, theirs in zip(times, others))
    return f"{statistics.median(spread):.2f} ({spread[0]:.2f}–{spread[-1]:.2f})"


def hold_to_avx2():
    """Hide AVX-512 from both libraries. OpenBLAS chooses its kernels when it is loaded, so that takes a new process."""
    if os.environ.get("OPENBLAS_CORETYPE") != "Haswell":
        sys.exit(subprocess.call([sys.executable, *sys.argv], env=os.environ | {"OPENBLAS_CORETYPE": "Haswell"}))
    features = binding.get_host_cpu_features()
    features.update({name: False for name in features if name.startswith(("avx512", "avx10", "evex512"))})
    binding.get_host_cpu_features = lambda: features


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--avx2", action="store_true", help="use only AVX2, beside OpenBLAS's Haswell kernels")
    args = parser.parse_args()
    if args.avx2:
        hold_to_avx2()
    print(f"minigrad: {mg.get_num_threads()} threads, {Processor.this()}")
    for library in threadpool_info():
        print("NumPy:", *(library.get(key, "") for key in ("internal_api", "version", "architecture")))
    print("\n| Work | float32, ms | GFLOP/s | Over np.matmul | bfloat16 over float32 |\n|---|---|---|---|---|")
    for name, make in WORK.items():
        pairs = make()
        ours, theirs, halves = measure(pairs, args.rounds)
        middle, operations = statistics.median(ours), sum(2 * a.numel() * b.shape[1] for a, b in pairs)
        cells = (
            name,
            f"{1e3 * middle:.3g}",
            f"{operations / middle / 1e9:.0f}",
            ratio(ours, theirs),
            ratio(halves, ours),
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
