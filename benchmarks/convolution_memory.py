"""Print the peak memory of forward and backward through eight convolutions, beside PyTorch's. It needs Linux."""

import argparse
import importlib
import subprocess
import sys

from worker import peak_added
from workloads import normal

LAYERS, SHAPE = 8, (16, 64, 56, 56)


def measure(library):
    """The bytes that the steps add to the resident memory of the model and its input."""
    lib = importlib.import_module(library)
    model = lib.nn.Sequential(*(lib.nn.Conv2d(SHAPE[1], SHAPE[1], 3, padding=1) for _ in range(LAYERS)))
    images = lib.tensor(normal(0, *SHAPE))

    def step():
        model.zero_grad()
        model(images).square().mean().backward()

    step()  # loads the code, which is no part of a step's memory
    return peak_added(step)


def main():
    # Each library has a process of its own, since freed memory stays with the allocator that took it.
    ours, theirs = (
        int(subprocess.check_output([sys.executable, __file__, "--only", library])) for library in ("minigrad", "torch")
    )
    print(f"minigrad {ours / 1e6:.0f} MB, PyTorch {theirs / 1e6:.0f} MB, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["minigrad", "torch"], help="print one library's bytes")
    if only := parser.parse_args().only:
        print(measure(only))
    else:
        main()
