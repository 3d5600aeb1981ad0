"""What earlier releases stored and drew."""

import importlib
import pickle
import subprocess
import sys

import numpy as np
import pytest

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


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_every_stored_name_leads_to_todays(release):
    stored = pickle.loads((released_objects.FIXTURES / f"names-{release}.pickle").read_bytes())
    assert len(stored) > 350
    for name, text in stored.items():
        owner, _, last = f"minigrad.{name}".rpartition(".")
        today = getattr(mg.Tensor if owner == "minigrad.Tensor" else importlib.import_module(owner), last)
        loaded = pickle.loads(text)
        assert loaded is today or (type(loaded) is type(today) and not hasattr(today, "__name__")), name


def test_a_pickle_loads_before_minigrad_is_imported():
    code = f"import pickle; print(len(pickle.load(open({str(released.MODULES)!r}, 'rb'))))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "3\n"
