import dataclasses
import importlib
import pkgutil
import re
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad import ops
from minigrad.engine.mode import Observer, observing
from minigrad.engine.op import Op
from minigrad.formula.primitives import PRIMITIVES
from minigrad.formula.symbol import Symbol
from minigrad.kernels.kernel import cpu_target
from minigrad.kernels.program import in_order
from minigrad.ops.fused import Fused, fused
from minigrad.tensors import combining, functions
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


class Log(Observer):
    def __init__(self):
        self.ops, self.primitives = [], set()

    def applied(self, op, args, *_):
        self.ops.append(op)
        if isinstance(op, Fused):
            inputs = [
                Symbol(x.shape, x.dtype) if mg.is_tensor(x) else Symbol((), mg.tensor(x).dtype, True) for x in args
            ]
            nodes = in_order(results(op.function(*inputs)), Symbol.parts) if op.fixed is None else ()
            self.primitives.update(x.primitive.name for x in nodes if x.primitive)


@pytest.fixture(scope="module")
def used():
    with cpu_target("numpy"), observing(log := Log()):
        for row in TABLE:
            outputs = [x for x in results(row.function(*row.tensors())) if x.requires_grad]
            if outputs:
                sum(x.sum() for x in outputs).backward()
    return log


def test_every_op_has_a_row(used):
    modules = [importlib.import_module(module.name) for module in pkgutil.walk_packages(ops.__path__, "minigrad.ops.")]
    classes = {cls for cls in subclasses(Op) if re.match(r"minigrad\.ops\.(?!batch)", cls.__module__)}
    formulas = {op for module in modules for op in vars(module).values() if isinstance(op, Fused)}
    # A move and the joint ops need a GPU, so the CUDA tests make them. A write-back is only ever differentiated.
    # Ops on batches are made by `vmap`, whose tests run this table too.
    missing = classes - {cls for op in used.ops for cls in type(op).__mro__}
    assert {cls.__name__ for cls in missing} == {"Move", "Together", "_Casts", "_WriteBack"}
    assert {op.name for op in formulas - set(used.ops)} == set()
    assert set(PRIMITIVES) - used.primitives == {"same", "logistic"}  # which only derivation makes
    functors = {getattr(ops, name) for name in ops.__all__} - {ops.Functor}
    assert functors - {getattr(op, "origin", None) for op in used.ops} == set()


def test_every_function_has_a_row():
    """A row calls it or the method of its name, directly or on its way."""
    called = {getattr(row.function, "__name__", None) for row in TABLE}

    def note(frame, *_):
        called.update((frame.f_code.co_name, frame.f_code.co_name.removesuffix("_")))
        if frame.f_code.co_name == "method":  # of a primitive
            called.add(frame.f_locals["primitive"])

    with cpu_target("numpy"):
        for row in TABLE:
            inputs = row.tensors()
            sys.setprofile(note)
            try:
                row.function(*inputs)
            finally:
                sys.setprofile(None)
    names = {getattr(mg, name).__name__ for name in (*functions.__all__, *combining.__all__)}
    no_tensor = {"allclose", "broadcast_shapes", "equal", "is_complex", "is_tensor"}
    assert sorted(names - called - no_tensor - {"bernoulli"}) == []  # its distribution has a test


def test_ops_are_immutable_values(used):
    for op in used.ops:
        with pytest.raises(dataclasses.FrozenInstanceError):
            op.setting = None
        fields = [getattr(op, field.name) for field in dataclasses.fields(op)]
        twin = fused(fields[1], fields[0], *fields[2:]) if isinstance(op, Fused) else type(op)(*fields)
        assert twin == op and hash(twin) == hash(op)
