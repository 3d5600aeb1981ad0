"""Levels 3 and 4: every op, optimizer and example, on the stand-in and on a real GPU."""

import importlib
import re
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad.engine.mode import Observer, observing
from minigrad.nn import functional as F
from minigrad.runtime.devices import backend_for
from tests.op_table import TABLE, attention, results

from .workloads import FLOATS, OPS, Softsign, assert_matches_cpu, gated_and_its_peak, layer_norm


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values_and_gradients_match_the_cpu(name, dtype, gpu):
    gpu.prepare(OPS, dtype)
    assert_matches_cpu(OPS[name], dtype, gpu.name)


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_values_match_the_reference(row, gpu):
    gpu.prepare(OPS, mg.float64)
    actual = results(row.function(*row.tensors(mg.float64, gpu.name)))
    for got, want in zip(actual, results(row.reference(*row.arrays())), strict=True):
        np.testing.assert_allclose(got.numpy(force=True), want, rtol=1e-12, atol=1e-12)


class OtherGpuInBetween(Observer):
    def applied(self, *_):
        backend_for("cuda:0")

    differentiated = applied


@pytest.mark.parametrize("name", OPS)
def test_ops_run_on_their_operands_gpu_whichever_is_current(name, gpu):
    if mg.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    gpu.prepare(OPS, mg.float32)
    with observing(OtherGpuInBetween()):
        assert_matches_cpu(OPS[name], mg.float32, "cuda:1")


def test_attention_in_several_tiles(gpu, monkeypatch, rng):
    arrays = [rng.standard_normal((2, 3, 6, 4)) for _ in range(3)]
    for tile_size in (12, 80):
        monkeypatch.setattr(backend_for(gpu.name), "tile_size", tile_size)
        out = F.scaled_dot_product_attention(*(mg.tensor(x, device=gpu.name) for x in arrays))
        np.testing.assert_allclose(out.numpy(force=True), attention(*arrays), atol=1e-12)
        assert_matches_cpu(OPS["attention over heads"], mg.float64, gpu.name)


class WrongSlope(Softsign):
    def use_x(self, x):
        return super().use_x(x) * 1.01


def test_gradcheck(gpu):
    x, w, b = (mg.randn(shape, device=gpu.name, requires_grad=True) for shape in [(3, 4), (4,), (4,)])
    assert mg.autograd.gradcheck(layer_norm, (x, w, b))
    assert mg.autograd.gradcheck(gated_and_its_peak, (x, w))
    assert mg.autograd.gradcheck(mg.nn.Linear(4, 2).to(gpu.name), (x,))
    assert mg.autograd.gradcheck(Softsign(2.0), (x,))
    assert mg.autograd.gradgradcheck(F.gelu, (x,))
    assert not mg.autograd.gradcheck(WrongSlope(2.0), (x,), raise_exception=False)


@pytest.mark.parametrize(
    ("name", "smaller"),
    [("train_bert_mlp", {"WIDTH": 32, "BATCH": 32}), ("train_transformer", {"WIDTH": 16, "LAYERS": 1, "LENGTH": 8})],
)
def test_examples_train_as_on_the_cpu(name, smaller, gpu, monkeypatch, capsys):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module(name)
    for setting, value in smaller.items() if gpu.machine else ():
        monkeypatch.setattr(example, setting, value)
    losses = []
    for device in ("cpu", gpu.name):
        example.main(["--device", device, "--steps", "5"])
        losses.append(float(re.search(r"held-out loss (\S+)", capsys.readouterr().out)[1]))
    assert losses[1] == pytest.approx(losses[0], abs=0.011)  # they print two decimals
    assert gpu.machine is None or gpu.machine.products
