"""What earlier releases stored and drew."""

import pickle

import numpy as np

import minigrad as mg
from tests import released, released_objects


def test_pickled_modules_load_and_compute_the_same():
    modules, expected, (mul, where, cat, isclose, generator, selected) = pickle.loads(released.MODULES.read_bytes())
    assert len(modules) == len(expected) > 25
    for got, want in zip(released.outputs(modules), expected):
        np.testing.assert_allclose(got, want, atol=1e-5)
    assert (type(mul), where, cat, isclose) == (mg.ops.MulFunctor, mg.where, mg.cat, mg.isclose)
    assert (generator.get_state(), selected.indices.tolist()) == ((5, 0), [0, 0])


def test_seeds_give_the_same_numbers(target):
    assert released.streams() == pickle.loads(released.STREAMS.read_bytes())


def test_pickled_objects_of_the_second_release_load_and_go_on_alike():
    stored, (outputs, weights) = pickle.loads((released_objects.FIXTURES / "objects-v2.pickle").read_bytes())
    functions, runs, (generator, size, selected, device, order, scaler, no_grad, buffer) = pickle.loads(stored)
    for got, want in zip(released_objects.outputs(functions), outputs, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5)
    np.testing.assert_allclose([released_objects.trained(*run) for run in runs], weights, atol=1e-5)
    assert (generator.get_state(), size.numel(), selected.indices.tolist()) == ((5, 0), 6, [0, 0])
    assert (device, order, scaler.get_scale(), buffer.persistent) == ("cuda:1", mg.channels_last, 8, False)
    assert not no_grad(mg.is_grad_enabled)()
