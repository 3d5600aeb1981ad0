import importlib
import pkgutil

import numpy as np
import pytest

import minigrad as mg
from minigrad import ops
from minigrad.kernels.kernel import cpu_target
from minigrad.ops import functor, tracing
from minigrad.ops.fused import Fused
from minigrad.ops.op import Applicable, Op
from minigrad.ops.symbol import Symbol
from tests.op_table import TABLE, results

every_row = pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
DIFFERENTIABLE = [row for row in TABLE if any(x.requires_grad for x in results(row.function(*row.tensors())))]


@every_row
@pytest.mark.parametrize(("dtype", "tolerance"), [(mg.float64, 1e-12), (mg.float32, 1e-5)], ids=["f64", "f32"])
def test_values(row, dtype, tolerance, target):
    actual, expected = results(row.function(*row.tensors(dtype))), results(row.reference(*row.arrays()))
    assert len(actual) == len(expected)
    for got, want in zip(actual, expected):
        assert got.shape == np.shape(want)
        assert not got.is_floating_point() or got.dtype == dtype or row.name == "cast"
        np.testing.assert_allclose(got.numpy(), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.name)
@pytest.mark.filterwarnings("error::minigrad.autograd.KinkWarning")
@pytest.mark.parametrize("check", ["gradcheck", "gradgradcheck"])
def test_derivatives(row, check, target):
    assert getattr(mg.autograd, check)(row.function, row.tensors())


@pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.name)
@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
def test_halves_agree_between_targets(row, dtype):
    def run():
        inputs = row.tensors(dtype)
        outputs = [x for x in results(row.function(*inputs)) if x.requires_grad]
        wanted = [x for x in inputs if x.requires_grad]
        grads = mg.autograd.grad(outputs, wanted, [mg.ones_like(x) for x in outputs], materialize_grads=True)
        assert all(grad.dtype == dtype for grad in grads)
        return [x.double().numpy() for x in (*outputs, *grads)]

    with cpu_target("llvm"):
        compiled = run()
    with cpu_target("numpy"):
        for got, want in zip(compiled, run()):
            np.testing.assert_allclose(got, want, rtol=float(mg.finfo(dtype).eps), atol=1e-5)


def subclasses(cls):
    return {each for child in cls.__subclasses__() for each in (child, *subclasses(child))}


def test_every_op_has_a_row(monkeypatch):
    for module in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"minigrad.ops.{module.name}")
    every = {cls for cls in subclasses(Applicable) if cls.__module__.startswith("minigrad.ops.")}
    used = set()

    def spy(owner, method, position):
        original = getattr(owner, method)

        def spying(*args, **kwargs):
            used.update(type(args[position]).__mro__)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, method, spying)

    for owner, method, position in [
        (Op, "_bind", 0),
        (Fused, "forward", 0),
        (ops.Functor, "_bind", 0),
        (Symbol, "__init__", 1),
    ]:
        spy(owner, method, position)
    for module, cache in [(functor, "_bindings"), (tracing, "_formulas"), (tracing, "_ops")]:
        monkeypatch.setattr(module, cache, {})
    with cpu_target("numpy"):
        for row in TABLE:
            outputs = [x for x in results(row.function(*row.tensors())) if x.requires_grad]
            if outputs:
                sum(x.sum() for x in outputs).backward()
    # A move needs a second device; the CUDA tests make it.
    assert {cls.__name__ for cls in every - used} == {"Move"}
