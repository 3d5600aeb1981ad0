import copy
import gc
import math
import weakref

import mpmath as mp
import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, ops
from minigrad.nn import functional as F
from tests.activation_table import ACTIVATIONS, FLOATS, INF, evaluate, exact, last_place, points

every_activation = pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda a: a.name)
every_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)
GELU_TANH = ops.GeluFunctor("tanh")


def saving(functor, form):
    functor = copy.copy(functor)
    functor.saves = form
    return functor


def test_the_table_lists_every_exported_activation():
    binary = {"Add", "Sub", "Mul", "Div", "Pow", "Prelu", "Glu", ""}  # these are rows of the op table
    exported = {getattr(ops, name) for name in ops.__all__ if name.removesuffix("Functor") not in binary}
    assert exported == {type(activation.functor) for activation in ACTIVATIONS}


@every_activation
@every_float
def test_accuracy(activation, dtype, target):
    x = points(activation, dtype)
    relative, floor = (1e-12, 1e-14) if dtype == mg.float64 else (2e-5, 2e-6)
    for got, want, extra in zip(evaluate(activation.functor, x, dtype), exact(activation, x), (0, floor)):
        size = np.maximum(abs(want), 1e-30)  # the promise covers results down to here
        allowed = relative * size if dtype.itemsize > 2 else last_place(size, dtype)
        compared = abs(want) <= float(mg.finfo(dtype).max)
        wrong = compared & ~(abs(got - want) <= allowed + extra)
        assert not wrong.any(), (x[wrong], got[wrong], want[wrong])


@every_activation
@every_float
@pytest.mark.parametrize("repeats", [1, 11, 64])
def test_limits_and_nan(activation, dtype, repeats, target):
    low, low_slope, high, high_slope = activation.limits
    values, slopes = evaluate(activation.functor, np.tile([-INF, INF, np.nan], repeats), dtype)
    np.testing.assert_array_equal(values, np.tile([low, high, np.nan], repeats))
    rounded = np.array([low_slope, high_slope]).astype(dtype).astype(float)
    np.testing.assert_array_equal(slopes.reshape(-1, 3)[:, :2], np.tile(rounded, (repeats, 1)))
    assert np.isnan(slopes[2::3]).all() or activation.name in ("scale", "round")


@pytest.mark.parametrize("length", [1, 7, 16, 33, 100])
@pytest.mark.parametrize(
    ("function", "x", "value", "slope"),
    [
        *[(f, 3e38, 3e38, 1) for f in (F.gelu, GELU_TANH, F.silu, F.mish, F.hardswish)],
        *[(f, -3e38, 0, 0) for f in (F.gelu, GELU_TANH, F.silu, F.mish, F.hardswish)],
        (F.gelu, -5.25, -3.99260e-7, None),
        (F.gelu, -7, -8.95869e-12, None),
        (GELU_TANH, -6, -8.4396e-11, None),
        (F.tanh, 1e-8, 1e-8, 1),
        (F.elu, -1e-8, -1e-8, 1),
        (F.mish, -18, -2.74140e-7, None),
        (F.sigmoid, -120, 0, 0),
        (F.elu, 150, 150, 1),
        (F.elu, -30, -1, math.exp(-30)),
        (F.hardswish, -3, 0, 0),
        (F.hardswish, 3, 3, 1),
        (F.relu, 0, 0, 0),
    ],
)
def test_hard_inputs(function, x, value, slope, length, target):
    values, slopes = evaluate(function, np.full(length, x), mg.float32)
    np.testing.assert_allclose(values, value, rtol=2e-5)
    if slope is not None:
        np.testing.assert_allclose(slopes, slope, rtol=2e-5)


def test_tanh_gelu_does_not_overflow_inside_a_half(target):
    assert evaluate(GELU_TANH, [300], mg.float16) == ([300], [1])


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64], ids=str)
@pytest.mark.parametrize("decimals", [-2, 0, 1, 3])
def test_round_agrees_with_python(dtype, decimals, target):
    x = mg.tensor([0.9, 1e36, 2.5, -0.5, 0.35, 2.675, 150, 250, 1e-30, *np.arange(-40, 40) * 0.05], dtype)
    assert x.round(decimals).tolist() == mg.tensor([round(each, decimals) for each in x.tolist()], dtype).tolist()


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("log", [*np.logspace(-44, 38, 99), *np.linspace(0.5, 2, 50)]),
        ("log1p", [*np.logspace(-30, 38, 69), *-np.logspace(-30, -0.01, 31)]),
        ("exp", np.linspace(-85, 88.7, 99)),
        ("expm1", [*np.linspace(-90, 88.7, 99), *np.logspace(-30, 0, 31), *-np.logspace(-30, 0, 31)]),
        ("erf", [*np.linspace(-6, 6, 99), *np.logspace(-30, 0, 31)]),
        ("erfc", np.linspace(-5, 8, 99)),
    ],
)
def test_elementary_functions(name, x, dtype, target):
    x = mg.tensor(np.array(x), dtype)
    expected = [float(getattr(mp, name)(each)) for each in x.tolist()]
    tolerance = (100 if name == "erfc" else 12) * mg.finfo(dtype).eps  # erfc magnifies the rounding of x²
    np.testing.assert_allclose(getattr(x, name)().numpy(), expected, rtol=tolerance)


def test_logarithms_at_the_edges(target):
    expected = [-INF, np.nan, INF, np.nan]
    np.testing.assert_array_equal(mg.tensor([0, -1, INF, np.nan]).log(), expected)
    np.testing.assert_array_equal(mg.tensor([-1, -2, INF, np.nan]).log1p(), expected)


@every_activation
def test_forms_agree_and_the_tape_holds_only_what_was_declared(activation, target):
    array = np.linspace(0.1 if activation.name == "sqrt" else -6.9, 7.1, 23)
    _, expected = exact(activation, array)
    assert "x" in activation.functor.forms()
    for form in activation.functor.forms():
        x = mg.tensor(array, requires_grad=True)
        inner = x * 1
        out = saving(activation.functor, form)(inner)
        direct = getattr(activation.functor, f"use_{form}")(*{"x": [inner], "out": [out]}.get(form, [inner, out]))
        np.testing.assert_allclose(direct.numpy(), expected, rtol=1e-10, atol=1e-14)

        loss, held = out.sum(), [weakref.ref(inner._array), weakref.ref(out._array)]
        del inner, out, direct
        gc.collect(0)
        declared = {"x": [True, False], "out": [False, True], "x_and_out": [True, True]}[form]
        assert [ref() is not None for ref in held] == (
            [False] * 2 if activation.name in ("scale", "round") else declared
        )
        loss.backward()
        np.testing.assert_allclose(x.grad.numpy(), expected, rtol=1e-10, atol=1e-14)
        assert [ref() for ref in held] == [None, None]


@pytest.mark.parametrize(("function", "kept"), [(F.relu, -1), (F.sigmoid, -1), (F.tanh, -1), (F.gelu, 0), (F.elu, 0)])
def test_what_is_kept_by_default(function, kept):
    held = function(mg.ones(3, requires_grad=True)).grad_fn.kept
    assert [position for position in held if isinstance(held[position], np.ndarray)] == [kept]


def test_the_input_forms_at_two():
    x = mg.tensor(2.0)
    assert ops.TanhFunctor().use_x(x).item() == pytest.approx(0.070651, abs=1e-6)
    assert ops.SigmoidFunctor().use_x(x).item() == pytest.approx(0.104994, abs=1e-6)


def test_gelu_has_no_output_form():
    with pytest.raises(NotImplementedError, match="same output and opposite slopes"):
        ops.GeluFunctor().use_out(mg.ones(1))


def test_a_product_keeps_only_the_other_factor():
    x, y = mg.ones(3, requires_grad=True), mg.ones(3)
    assert list(ops.MulFunctor()(x, y).grad_fn.kept) == [1]
    assert ops.AddFunctor()(x, y).grad_fn.kept == {}
    assert ops.AddFunctor().dx(x, y).tolist() == [1, 1, 1]


@every_activation
@every_float
def test_empty_scalar_and_strided_tensors(activation, dtype, target):
    f = activation.functor
    assert [each.shape for each in evaluate(f, np.zeros((2, 0)), dtype)] == [(2, 0), (2, 0)]
    assert evaluate(f, 1.25, dtype) == evaluate(f, [1.25], dtype)
    x = mg.rand(9, 70).to(dtype)
    for view in (x.T, x[::2, 1::3], x[:1].expand(4, 70)):
        assert mg.equal(f(view), f(view.contiguous()))


@every_activation
def test_inplace_exactly_where_the_output_gives_the_gradient(activation, target):
    array = np.linspace(0.1 if activation.name == "sqrt" else -3.1, 3.2, 37)
    x = mg.tensor(array, requires_grad=True)
    inner = x * 1
    if activation.name in ("gelu", "gelu_tanh", "silu", "mish", "hardswish", "abs"):
        with pytest.raises(ValueError, match=r"inplace=True.*opposite slopes"):
            activation.functor(inner, inplace=True)
        assert mg.equal(inner, x)
        return
    memory = inner.numpy()
    assert activation.functor(inner, inplace=True) is inner
    assert all(kept is memory or isinstance(kept, int | float) for kept in inner.grad_fn.kept.values())
    inner.sum().backward()
    np.testing.assert_allclose([memory, x.grad.numpy()], exact(activation, array), rtol=1e-12, atol=1e-15)


@pytest.mark.parametrize(
    "functor", [ops.LeakyReluFunctor(-1), ops.EluFunctor(-1), ops.ThresholdFunctor(0, 5)], ids=repr
)
def test_settings_that_hide_the_input_refuse_inplace(functor):
    with pytest.raises(ValueError, match="cannot run with inplace=True"):
        functor(mg.ones(2), inplace=True)


def test_a_flat_piece_stops_an_infinite_gradient(target):
    x = mg.tensor([-1.0, 4.0], requires_grad=True)
    (F.relu(x).sqrt() + F.threshold(x, 0, 0).sqrt()).sum().backward()
    assert x.grad.tolist() == [0, 0.5]


@pytest.mark.parametrize(
    ("name", "settings"),
    [(name, ()) for name in ("ReLU", "ReLU6", "Sigmoid", "Tanh", "GELU", "SiLU", "Mish", "Hardswish", "LogSigmoid")]
    + [("GLU", []), ("PReLU", [])]
    + [("GELU", ["tanh"]), ("ELU", [0.7]), ("LeakyReLU", [0.3]), ("Softplus", [2, 1]), ("Threshold", [0.2, 4])]
    + [("Hardshrink", [0.8]), ("Softmax", [0]), ("LogSoftmax", [1])],
)
def test_modules_match_pytorch(name, settings, torch):
    x = mg.randn(5, 6)
    expected = getattr(torch.nn, name)(*settings)(torch.tensor(x.numpy())).detach()
    np.testing.assert_allclose(getattr(nn, name)(*settings)(x).numpy(), expected, rtol=1e-5, atol=1e-6)
