"""Functions of floats as formulas, written so that they neither cancel nor overflow on their way."""

import math

from ..runtime.dtypes import float64
from .value import Value, where

_LARGE = 1e9  # beside its square, 1 does not count


def gap(x: Value, y: Value) -> Value:
    """x - y, which for equal infinities is 0."""
    return where((x == y) & x.isinf(), 0, x._real() - y._real())


def _ratio(x: Value, y: Value) -> Value:
    """The smaller magnitude over the larger."""
    a, b = x.abs(), y.abs()
    return where(a == b, a.sign(), a.minimum(b) / a.maximum(b))


def hypot(x: Value, y: Value) -> Value:
    """√(x² + y²)."""
    return where(x.isinf() | y.isinf(), math.inf, x.abs().maximum(y.abs()) * (1 + _ratio(x, y) ** 2).sqrt())


def atan2(y: Value, x: Value) -> Value:
    """The angle of the point (x, y), from that in the first eighth of the circle."""
    angle = x._call("small_atan", (_ratio(x, y),))
    angle = where(y.abs() > x.abs(), math.pi / 2 - angle, angle)
    return where(x.signbit(), math.pi - angle, angle).copysign(y)


def cosine(x: Value) -> Value:
    """√(1 - x²)."""
    return ((1 - x) * (1 + x)).sqrt()


def cosh(x: Value) -> Value:
    """(eˣ + e⁻ˣ) / 2."""
    root = (x.abs() / 2).exp()
    return root / 2 * root + 0.5 / (root * root)


def sinh(x: Value) -> Value:
    """(eˣ - e⁻ˣ) / 2."""
    e = x.abs().expm1()
    return where(x.abs() > 20, cosh(x), (e + e / (e + 1)) / 2).copysign(x)


def asinh(x: Value) -> Value:
    """ln(x + √(x² + 1))."""
    a = x.abs()
    return where(a > _LARGE, a.log() + math.log(2), (a + a * a / (1 + (1 + a * a).sqrt())).log1p()).copysign(x)


def acosh(x: Value) -> Value:
    """ln(x + √(x² - 1))."""
    return where(x > _LARGE, x.log() + math.log(2), (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p())


def atanh(x: Value) -> Value:
    """ln((1 + x) / (1 - x)) / 2."""
    return ((2 * x.abs() / (1 - x.abs())).log1p() / 2).copysign(x)


def erf_slope(x: Value) -> Value:
    """The derivative of erf."""
    return 2 / math.sqrt(math.pi) * (-x * x).exp()


def erfinv(x: Value) -> Value:
    """Steps of Halley's method from Winitzki's approximation, which is right to 2e-3."""
    a, log = x.abs(), ((1 - x) * (1 + x)).log()
    t = 2 / (math.pi * 0.147) + log / 2
    y = where(a < 0.1, a * (math.sqrt(math.pi) / 2), ((t * t - log / 0.147).sqrt() - t).sqrt())
    for _ in range(3 if x.dtype == float64 else 1):  # each triples the digits
        change = where(a < 0.5, y.erf() - a, (1 - a) - y.erfc()) / erf_slope(y)
        y = y - change / (1 + y * change)
    return where(a == 1, math.inf, y).copysign(x)


def lerp(x: Value, y: Value, weight: Value) -> Value:
    """x + weight · (y - x), exactly x and y at the weights 0 and 1."""
    return where(weight < 0.5, x + weight * (y - x), y - (y - x) * (1 - weight))
