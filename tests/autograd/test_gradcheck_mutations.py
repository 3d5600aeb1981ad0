"""No planted mistake passes, and no right layer fails. The tests take a sample; as a script this runs them all."""

import collections
import random
import re
import warnings

import numpy as np
import pytest

import minigrad as mg
from minigrad.autograd import gradcheck
from tests.autograd.layers import LAYERS, Mistake, mistakes, planted

SETTINGS = ("plain", "casts", "autocast")
CAUSES = {
    "factor": "a constant factor",
    "sign": "a wrong sign",
    "missing term": "a missing term",
    "wrong branch": "one branch",
    "swapped inputs": "swapped inputs|gradients in the wrong order",
}


def problem(lib, mistake, setting, seed):
    """The function and its inputs."""
    function, rng = planted(lib, mistake), np.random.default_rng(seed)
    inputs = [lib.tensor(rng.standard_normal(shape), requires_grad=True) for shape in LAYERS[mistake.layer][2]]

    def cast(*inputs):
        return function(*(x.float() for x in inputs)).bfloat16()

    def projected(*inputs):
        y = function(*inputs).float()
        with lib.autocast("cpu", lib.bfloat16):
            return lib.ones(len(y), len(y)).tril() @ y

    return {"plain": function, "casts": cast, "autocast": projected}[setting], tuple(inputs)


def verdict(mistake, setting, seed=0, lib=mg):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return gradcheck(*problem(lib, mistake, setting, seed), raise_exception=False)


def is_explained(mistake, report):
    return bool(re.match(CAUSES[mistake.kind], " ".join(str(report).split()).partition("Likely cause: ")[2]))


def test_a_sample_of_the_mistakes_is_caught_and_explained():
    everything = list(mistakes(mg))
    assert len(everything) >= 200 and len(LAYERS) >= 15
    sample = random.Random(0).sample(everything, 24)
    reports = [verdict(mistake, SETTINGS[index % 3]) for index, mistake in enumerate(sample)]
    assert not any(reports)
    assert sum(map(is_explained, sample, reports)) >= 0.8 * len(sample)


@pytest.mark.parametrize("name", LAYERS)
def test_a_right_layer_passes(name):
    seed = list(LAYERS).index(name)
    assert verdict(Mistake(name), SETTINGS[seed % 3], seed) is True


def main():
    import torch

    def theirs(mistake, setting, seed=0):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.autograd.gradcheck(*problem(torch, mistake, setting, seed), raise_exception=False)

    everything = list(mistakes(mg))
    print(f"{len(everything)} mistakes in {len(LAYERS)} layers:", dict(collections.Counter(x.kind for x in everything)))
    for setting in SETTINGS:
        reports = {mistake: verdict(mistake, setting) for mistake in everything}
        explained = collections.Counter(x.kind for x, report in reports.items() if is_explained(x, report))
        right = [(Mistake(name), setting, seed) for name in LAYERS for seed in range(20)]
        print(f"{setting}: the right cause for {explained.total()}:", dict(explained))
        for name, check, passed in ("minigrad", verdict, reports.get), ("PyTorch", theirs, None):
            missed = sum(bool(passed(x) if passed else check(x, setting)) for x in everything)
            alarms = sum(not check(*each) for each in right)
            print(f"  {name}: {missed} mistakes pass, {alarms} of {len(right)} right ones fail", flush=True)


if __name__ == "__main__":
    main()
