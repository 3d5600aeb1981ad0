"""The names that scripts ask a GPU for, and the solvers' failures there."""

import pytest

import minigrad as mg
from minigrad.runtime.devices import backend_for
from minigrad.utils.checkpoint import get_device_states, set_device_states


@pytest.mark.parametrize(("capability", "expected"), [("75", False), ("80", True), ("120", True)])
def test_bfloat16_follows_the_compute_capability(capability, expected, machine, monkeypatch):
    monkeypatch.setattr(backend_for("cuda").current, "compute_capability", capability)
    assert mg.cuda.is_bf16_supported() == expected
    assert mg.cuda.is_bf16_supported(including_emulation=True)


def test_each_gpu_has_its_name(machine):
    assert [mg.cuda.get_device_name(), mg.cuda.get_device_name(1)] == ["Stand-in 0", "Stand-in 1"]


def test_device_states_repeat_the_draws(gpu):
    devices, states = get_device_states(mg.ones(1), {"x": mg.empty(1, device=gpu.name)}, None)
    first = mg.rand(3, device=gpu.name)
    set_device_states(devices, states)
    assert devices == [0] and mg.rand(3, device=gpu.name).tolist() == first.tolist()


def test_a_failed_decomposition_raises(gpu):
    with pytest.raises(mg.linalg.LinAlgError, match="not positive-definite"):
        mg.linalg.cholesky(mg.tensor([[-1.0]], mg.float64, gpu.name))
