"""What the first release stored and drew."""

import pickle

import numpy as np

import minigrad as mg
from tests import released


def test_pickled_modules_load_and_compute_the_same():
    modules, expected, (mul, where, cat, isclose, generator, selected) = pickle.loads(released.MODULES.read_bytes())
    assert len(modules) == len(expected) > 25
    for got, want in zip(released.outputs(modules), expected):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert (type(mul), where, cat, isclose) == (mg.ops.MulFunctor, mg.where, mg.cat, mg.isclose)
    assert (generator.get_state(), selected.indices.tolist()) == ((5, 0), [0, 0])


def test_seeds_give_the_same_numbers(target):
    assert released.streams() == pickle.loads(released.STREAMS.read_bytes())
