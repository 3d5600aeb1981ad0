"""The time of an epoch of a shuffled DataLoader, beside PyTorch's."""

import statistics
import warnings

import numpy as np
import torch
from worker import seconds

import minigrad as mg

IMAGES, LABELS = np.random.default_rng(0).random((4096, 1, 28, 28), np.float32), np.arange(4096)


def tensors(lib):
    return lib.utils.data.TensorDataset(lib.tensor(IMAGES), lib.tensor(LABELS))


def rows(lib):
    return lib.utils.data.TensorDataset(lib.tensor(IMAGES[:, 0, 0]), lib.tensor(LABELS))


def by_sample(lib):
    return list(zip(lib.tensor(IMAGES), LABELS.tolist()))


def arrays(lib):
    return list(zip(IMAGES, LABELS))


CASES = {
    "TensorDataset of 28 × 28 images": (tensors, {}),
    "TensorDataset of 28 numbers, batches of 4": (rows, {"batch_size": 4}),
    "A list of (tensor, int)": (by_sample, {}),
    "A list of (array, int)": (arrays, {}),
    "A list of (tensor, int), two workers": (by_sample, {"num_workers": 2}),
}


def epoch(lib, dataset, options):
    loader = lib.utils.data.DataLoader(dataset(lib), **{"batch_size": 64, "shuffle": True} | options)
    return lambda: sum(len(batch) for batch, _ in loader)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| 4,096 samples in batches of 64 | minigrad, ms | PyTorch, ms | Ratio |\n|---|---|---|---|")
    for name, case in CASES.items():
        runs = [epoch(lib, *case) for lib in (mg, torch)]
        rounds = [[seconds(run, 0.1) for run in runs] for _ in range(5)]
        ours, theirs = (1e3 * min(times) for times in zip(*rounds))
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {statistics.median(a / b for a, b in rounds):.2f} |")
