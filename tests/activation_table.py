"""Every activation beside its definition in mpmath. The tests and the documented errors both come from here."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import mpmath as mp
import numpy as np

import minigrad as mg
from minigrad import ops

INF = float("inf")
FLOATS = [mg.float16, mg.bfloat16, mg.float32, mg.float64]


class Activation(NamedTuple):
    name: str
    functor: ops.Functor
    exact: Callable
    limits: tuple  # value and slope at -inf, then at +inf
    corners: tuple = ()


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return mp.log1p(mp.exp(x))


def gelu_tanh(x):
    return x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


RAMP = 0, 0, INF, 1
ACTIVATIONS = [
    Activation("relu", ops.ReluFunctor(), lambda x: max(x, 0), RAMP, (0,)),
    Activation("relu6", ops.Relu6Functor(), lambda x: min(max(x, 0), 6), (0, 0, 6, 0), (0, 6)),
    Activation("leaky_relu", ops.LeakyReluFunctor(), lambda x: max(x, 0.01 * x), (-INF, 0.01, INF, 1), (0,)),
    Activation("threshold", ops.ThresholdFunctor(1, -2), lambda x: x if x > 1 else -2, (-2, 0, INF, 1), (1,)),
    Activation("hardshrink", ops.HardshrinkFunctor(), lambda x: x * (abs(x) > 0.5), (-INF, 1, INF, 1), (-0.5, 0.5)),
    Activation("hardswish", ops.HardswishFunctor(), lambda x: x * min(max(x + 3, 0), 6) / 6, RAMP, (-3, 3)),
    Activation("abs", ops.AbsFunctor(), abs, (INF, -1, INF, 1), (0,)),
    Activation("scale", ops.ScaleFunctor(0.3), lambda x: 0.3 * x, (-INF, 0.3, INF, 0.3)),
    Activation("round", ops.RoundFunctor(1), lambda x: mp.nint(10 * x) / 10, (-INF, 0, INF, 0)),
    Activation("sigmoid", ops.SigmoidFunctor(), sigmoid, (0, 0, 1, 0)),
    Activation("tanh", ops.TanhFunctor(), mp.tanh, (-1, 0, 1, 0)),
    Activation("gelu", ops.GeluFunctor(), lambda x: x * mp.ncdf(x), RAMP),
    Activation("gelu_tanh", ops.GeluFunctor("tanh"), gelu_tanh, RAMP),
    Activation("silu", ops.SiluFunctor(), lambda x: x * sigmoid(x), RAMP),
    Activation("mish", ops.MishFunctor(), lambda x: x * mp.tanh(softplus(x)), RAMP),
    Activation("elu", ops.EluFunctor(1.5), lambda x: x if x > 0 else 1.5 * mp.expm1(x), (-1.5, 0, INF, 1), (0,)),
    Activation("softplus", ops.SoftplusFunctor(), softplus, RAMP),
    Activation("logsigmoid", ops.LogSigmoidFunctor(), lambda x: -softplus(-x), (-INF, 1, 0, 0)),
    Activation("exp", ops.ExpFunctor(), mp.exp, (0, 0, INF, INF)),
    Activation("sqrt", ops.SqrtFunctor(), mp.sqrt, (np.nan, np.nan, INF, 0), (0,)),
]


def points(activation, dtype):
    """[-50, 50], denser where the curves bend, with small arguments and the tails beyond."""
    small = np.logspace(-30, 0, 46)
    x = np.concatenate([np.linspace(-50, 50, 201), np.linspace(-12, 12, 331), small, -small, np.arange(-75, -50, 1.3)])
    x = np.unique(x.astype(dtype).astype(np.float64))
    return x[x > 0] if activation.name == "sqrt" else x


@functools.cache
def _exact(activation, x):
    with mp.workdps(120):
        step = mp.mpf(10) ** -60
        value = activation.exact(mp.mpf(x))
        slope = (activation.exact(x + step) - activation.exact(x - step)) / (2 * step)
    return float(value), 0.0 if activation.name == "round" else np.nan if x in activation.corners else float(slope)


def exact(activation, x):
    """The values and slopes at `x`. The slope at a corner is NaN."""
    return np.array([_exact(activation, float(each)) for each in x]).T


def evaluate(functor, x, dtype):
    """The values and slopes that minigrad gives, as float64."""
    x = mg.tensor(x, dtype, requires_grad=True)
    y = functor(x)
    assert y.dtype == dtype
    y.backward(mg.ones_like(y))
    return y.double().numpy(), x.grad.double().numpy()


def last_place(values, dtype):
    """The spacing of `dtype` at `values`."""
    info = mg.finfo(dtype)
    return 2.0 ** np.floor(np.log2(np.maximum(abs(values), float(info.tiny)))) * float(info.eps)
