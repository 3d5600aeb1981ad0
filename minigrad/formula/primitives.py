"""The table of primitives, each with its derivative.

A gradient has one form, the pullback: from the upstream gradient `g`, the result and the arguments to a gradient or
None for each argument. A functor's `use_x`, `use_out`, `dx` and `dy` become one too, and so a primitive of its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

from ..runtime.arrays import Shape
from ..runtime.checks import DTypeError, broadcast
from ..runtime.dtypes import FLOATS, DType, bool_, float32, int64, promote
from . import elementary
from .elementary import cosine, erf_slope, gap
from .value import Other, V, Value, where

Pullback = Callable[..., Sequence[Any]]


class Ranked(Protocol):
    """A dtype, and how much say it has in that of a result."""

    dtype: DType
    say: int


def promoted(*args: Ranked) -> DType:
    """The dtype in which operands meet."""
    return promote(*[(x.dtype, x.say) for x in args])


def _real(*args: Ranked) -> DType:
    return dtype if (dtype := promoted(*args)) in FLOATS else float32


def _counted(*args: Ranked) -> DType:
    return dtype if (dtype := promoted(*args)) in FLOATS else int64


def _not_bool(*args: Ranked) -> DType:
    return int64 if (dtype := promoted(*args)) == bool_ else dtype


def _truth(*args: Ranked) -> DType:
    return bool_


def _first(*args: Ranked) -> DType:
    return args[0].dtype


def _bits(*args: Ranked) -> DType:
    if (dtype := promoted(*args)) in FLOATS:
        raise DTypeError(f"expected bool or integer operands, got {dtype}")
    return dtype


def _chosen(condition: Ranked, *branches: Ranked) -> DType:
    if condition.dtype != bool_:
        raise DTypeError(f"the condition must be bool, not {condition.dtype}")
    return promoted(*branches)


def _one_per_row(name: str, shape: Shape) -> Shape:
    return shape and (*shape[:-1], 1)


@dataclass(frozen=True)
class Primitive:
    """An instruction of the kernel language, or with a `body` a formula that has a gradient of its own."""

    name: str
    #: None cuts the gradient off, as for a result that is no float.
    pullback: Pullback | None
    dtype: Callable[..., DType] = promoted
    shape: Callable[..., Shape] = broadcast
    body: Callable[..., Any] | None = None
    #: How many arguments the pullback covers, if not all. The gradients of the others are derived from the body.
    covers: int | None = None


def step(x: V, corner: Other, below: Other, above: Other) -> V:
    """`below` up to and at the corner, `above` beyond it, and NaN for NaN."""
    return where(x > corner, above, where(x <= corner, below, x._real()._constant(math.nan)))


def normal_density(x: V) -> V:
    """Φ'(x). It is spelled as in Φ's own expansion, so that a kernel with both computes one exponential."""
    return (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))


def _pow_pullback(g: Value, out: Value, x: Value, y: Value) -> Sequence[Value]:
    flat = (y == 0) & ~(1 / x).isfinite()  # where y · x ** (y - 1) would be 0 · inf
    return g * where(flat, 0, y * x ** where(flat, 1, y - 1)), g * where((x == 0) & (y >= 0), 0, out * x.log())


def _max_pullback(g: Value, out: Value, x: Value) -> Sequence[Value]:
    chosen = (x == out) | x.isnan()
    return [where(chosen, g / where(chosen, 1.0, 0.0).sum(-1, keepdim=True), 0)]


def _shared(g: Value, x_loses: Value, y_loses: Value, tie: Value) -> Sequence[Value]:
    return [where(tie, g * 0.5, where(loses, 0, g)) for loses in (x_loses, y_loses)]


def _or_nan(beyond: Value, bound: Any) -> Value:
    is_literal = bound.number is not None and not math.isnan(bound.number)
    return beyond if is_literal else beyond | bound.isnan()


def _remainder(x: Value, y: Value) -> Value:
    if not (x + y).is_floating_point():
        return x._call("whole_remainder", (x, y))
    rest = x._call("fmod", (x, y))
    return where((rest != 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)


def _floor_divide(x: Value, y: Value) -> Value:
    if not (x + y).is_floating_point():
        return x._call("whole_floor_divide", (x, y))
    return where(y == 0, x / y, x._call("rint", ((x - x % y) / y,)))


def _logaddexp_pullback(g: Value, out: Value, x: Value, y: Value) -> Sequence[Value]:
    return [g * x._call("logistic", (sign * gap(x, y),)) for sign in (1, -1)]


def _of_floats(name: str, body: Callable[..., Value], pullback: Pullback | None = None) -> Primitive:
    """A formula that takes integers as floats. Without a pullback its gradient is derived."""

    def typed(*args: Any) -> Value:
        return body(*(x if x.dtype in FLOATS else x * 1.0 for x in args)).to(_real(*args))

    return Primitive(name, pullback, body=typed, covers=None if pullback else 0)


def _over(x: Value, length: Value) -> Value:
    """x / length, or 0 at the origin."""
    return where(length == 0, 0, x / where(length == 0, 1, length))


def _atan2_pullback(g: Value, out: Value, y: Value, x: Value) -> Sequence[Value]:
    return [sign * _over(_over(side, x.hypot(y)), x.hypot(y)) for sign, side in ((g, x), (-g, y))]


def _xlogy_pullback(g: Value, out: Value, x: Value, y: Value) -> Sequence[Value]:
    safe = where((x == 0) & (y <= 0), 1, y)
    return [g * safe.log(), g * x / safe]


def _truncated_quotient(x: Value, y: Value) -> Value:
    return (x / y).trunc() if (x + y).is_floating_point() else (x - x.fmod(y)) // y


def _flat(g: Value, out: Value, *args: Value) -> Sequence[float]:
    return [0.0] * len(args)


def _passed(g: Value, out: Value, *args: Value) -> Sequence[Value]:
    return [g] * len(args)


_TABLE = [
    Primitive("add", _passed),
    Primitive("sub", lambda g, out, x, y: [g, -g]),
    Primitive("mul", lambda g, out, x, y: [g * y, g * x]),
    Primitive("div", lambda g, out, x, y: [g / y, g * (-(x / y) / y)], _real),
    Primitive("neg", lambda g, out, x: [-g]),
    Primitive("abs", lambda g, out, x: [where(x < 0, -g, step(x, 0, 0, g))]),
    Primitive("pow", _pow_pullback),
    Primitive("sqrt", lambda g, out, x: [g * (0.5 / out)], _real),
    Primitive("exp", lambda g, out, x: [g * out], _real),
    Primitive("exp2", lambda g, out, x: [g * (out * math.log(2))], _real),
    Primitive("expm1", lambda g, out, x: [g * x.exp()], _real),
    Primitive("log", lambda g, out, x: [g / x], _real),
    Primitive("log1p", lambda g, out, x: [g / (1 + x)], _real),
    Primitive("tanh", lambda g, out, x: [g * ((1 - out) * (1 + out))], _real),
    Primitive("sin", lambda g, out, x: [g * x.cos()], _real),
    Primitive("cos", lambda g, out, x: [g * -x.sin()], _real),
    Primitive("erf", lambda g, out, x: [g * erf_slope(x)], _real),
    Primitive("erfc", lambda g, out, x: [g * -erf_slope(x)], _real),
    Primitive("ndtr", lambda g, out, x: [g * normal_density(x)], _real),
    Primitive("where", lambda g, out, mask, x, y: [None, where(mask, g, 0), where(mask, 0, g)], _chosen),
    Primitive("log2", lambda g, out, x: [g / x * math.log2(math.e)], _real),
    Primitive("log10", lambda g, out, x: [g / x * math.log10(math.e)], _real),
    Primitive("fmod", lambda g, out, x, y: [g, g * -(x / y).trunc()], _not_bool),
    Primitive("copysign", lambda g, out, x, y: [g * (x.sign() * out.sign()), 0.0], _real),
    *(Primitive(name, _flat) for name in ("floor", "rint", "product_error", "small_atan")),
    *(Primitive(name, None, _truth) for name in ("lt", "le", "eq", "ne")),
    *(Primitive(name, None, _bits) for name in ("and", "or", "xor", "not")),
    *(Primitive(name, None, _not_bool) for name in ("whole_floor_divide", "whole_remainder")),
    Primitive("whole_right_shift", None, _bits),
    # Along the last axis, which is kept. A gradient is summed or spread along it as its argument needs.
    Primitive("sum", _passed, _counted, _one_per_row),
    Primitive("max", _max_pullback, promoted, _one_per_row),
    # The first argument as it is: as a new value, as a constant, in the shape of the second too, and as 0-d.
    Primitive("same", _passed),
    Primitive("detach", None),
    Primitive("spread", lambda g, out, x, shape: [g, 0.0], _first),
    Primitive("scalar", _passed, _first, lambda name, shape: ()),
    # Zeros read only their argument's shape. The next three take such zeros, and tell where an element is.
    Primitive("zeros", None),
    Primitive("column", None, lambda zeros: float32),
    Primitive("columns", None, lambda zeros: float32, lambda name, shape: ()),
    Primitive("uniform", None, lambda zeros, *keys: float32),
    # Formulas whose derived gradient would be slow or wrong at the edges.
    Primitive("pow2", lambda g, out, x: [g * (2 * x)], body=lambda x: x * x),
    Primitive("pow3", lambda g, out, x: [g * (3 * x**2)], body=lambda x: x * x * x),
    Primitive("pow4", lambda g, out, x: [g * (4 * x**3)], body=lambda x: x * x * x * x),
    Primitive("rsqrt", lambda g, out, x: [-0.5 * (g * out) / x], body=lambda x: 1 / x.sqrt()),
    Primitive("remainder", lambda g, out, x, y: [g, g * -(x // y)], body=_remainder),
    Primitive("floor_divide", _flat, body=_floor_divide),
    Primitive(
        "maximum",
        lambda g, out, x, y: _shared(g, x < y, y < x, x == y),
        body=lambda x, y: where((x < y) | y.isnan(), y, x),
    ),
    Primitive(
        "minimum",
        lambda g, out, x, y: _shared(g, x > y, y > x, x == y),
        body=lambda x, y: where((x > y) | y.isnan(), y, x),
    ),
    Primitive(
        "logistic", lambda g, out, x: [g * (out * x._call("logistic", (-x,)))], body=lambda x: 1 / (1 + (-x).exp())
    ),
    Primitive("logaddexp", _logaddexp_pullback, body=lambda x, y: x.maximum(y) + (-gap(x, y).abs()).exp().log1p()),
    _of_floats("tan", lambda x: x.sin() / x.cos(), lambda g, out, x: [g * (1 + out * out)]),
    _of_floats("asin", lambda x: x.atan2(cosine(x)), lambda g, out, x: [g / cosine(x)]),
    _of_floats("acos", lambda x: cosine(x).atan2(x), lambda g, out, x: [-g / cosine(x)]),
    _of_floats("atan", lambda x: x.atan2(1.0), lambda g, out, x: [g / (1 + x * x)]),
    _of_floats("atan2", elementary.atan2, _atan2_pullback),
    _of_floats("sinh", elementary.sinh, lambda g, out, x: [g * x.cosh()]),
    _of_floats("cosh", elementary.cosh, lambda g, out, x: [g * x.sinh()]),
    _of_floats("asinh", elementary.asinh, lambda g, out, x: [g / x.hypot(1.0)]),
    _of_floats("acosh", elementary.acosh, lambda g, out, x: [g / ((x - 1).sqrt() * (x + 1).sqrt())]),
    _of_floats("atanh", elementary.atanh, lambda g, out, x: [g / ((1 - x) * (1 + x))]),
    _of_floats("hypot", elementary.hypot, lambda g, out, x, y: [g * _over(x, out), g * _over(y, out)]),
    _of_floats("erfinv", elementary.erfinv, lambda g, out, x: [g / erf_slope(out)]),
    _of_floats("logit", lambda x: (x / (1 - x)).log(), lambda g, out, x: [where(out.isnan(), out, g / (x * (1 - x)))]),
    _of_floats("xlogy", lambda x, y: where((x == 0) & (y == y), 0, x * y.log()), _xlogy_pullback),
    _of_floats("lerp", elementary.lerp),
    _of_floats("addcdiv", lambda x, y, z, factor: x + factor * y / z),
    _of_floats(
        "nan_to_num", lambda x, nan, high, low: where(x.isnan(), nan, where(x.isinf(), where(x > 0, high, low), x))
    ),
    Primitive("ceil", _flat, body=lambda x: -(-x).floor() if x.is_floating_point() else x.floor()),
    Primitive("frac", _passed, body=lambda x: x - x.trunc()),
    Primitive("trunc", _flat, body=lambda x: where(x < 0, x.ceil(), x.floor())),
    Primitive("sign", _flat, body=lambda x: where(x > 0, 1, where(x < 0, -1, x.floor())).to(x.dtype)),
    Primitive("trunc_divide", _flat, body=_truncated_quotient),
    Primitive("addcmul", None, body=lambda x, y, z, factor: x + factor * y * z, covers=0),
    # The two halves of `clamp`. NaN on either side gives NaN, and at a tie x gets the whole gradient.
    Primitive("at_least", None, body=lambda x, low: where(_or_nan(x < low, low), low, x), covers=0),
    Primitive("at_most", None, body=lambda x, high: where(_or_nan(x > high, high), high, x), covers=0),
]
PRIMITIVES = {primitive.name: primitive for primitive in _TABLE}
#: Those whose value depends on which axis is the last.
ALONG_ROWS = frozenset(PRIMITIVES[name] for name in ("sum", "max", "column", "columns", "scalar"))


@cache
def cast(dtype: DType) -> Primitive:
    """The conversion to `dtype`, which rounds or truncates as storing would."""
    return Primitive("cast", _passed, lambda x: dtype)
