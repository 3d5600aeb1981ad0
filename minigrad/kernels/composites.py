"""The functions that are not primitives, written in primitives for float32 and for float64."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ..runtime.dtypes import DType, float64
from .program import BITS, Expr, Program, call, where


@dataclass(frozen=True)
class _Precision:
    digits: int  # bits of the significand
    max_exponent: int
    exp_terms: int
    log_terms: int
    erf_terms: int
    # Φ(-a) = exp(-a²/2) · t · P(t - 1/2) with t = 1 / (1 + tail_scale · a). P is mpmath's `chebyfit` up
    # to the a where Φ underflows: 14.5 and 39.
    tail_scale: float
    tail: Sequence[float]
    has_exp: bool = False  # whether the target has its own, on which Φ then builds


# fmt: off
_SINGLE = _Precision(24, 127, exp_terms=7, log_terms=5, erf_terms=7, tail_scale=0.3, tail=(
    0.2219706205, 0.3291584707, 0.3461998735, 0.2221212401, 0.02891270533, -0.07821534872,
    -0.03321898475, 0.03728450976,
))
_DOUBLE = _Precision(53, 1023, exp_terms=13, log_terms=11, erf_terms=13, tail_scale=0.25, tail=(
    0.18882128260393788, 0.3039483209859455, 0.3871374007422045, 0.3730437159195472,
    0.2415862995655013, 0.06032151170484696, -0.05567507799056408, -0.052186188978941526,
    0.008534039262542729, 0.02958009900761498, -0.000488554912131091, -0.01799307711607577,
    0.0007338142534807293, 0.012112650405959201, -0.002571232191159359, -0.008281420940963517,
    0.004348902024750654, 0.004702232270523042, -0.00494692518758364, -0.0009536561958983414,
    0.003087661159319877, -0.0011521926588516777,
))
# fmt: on

# ln 2 in two parts. The first is short, so that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
_LOG10_2_HIGH, _LOG10_2_LOW = 0.30078125, 2.4874566398119521e-4


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Estrin's scheme, whose steps wait for each other less than Horner's. The constant term comes first."""
    terms = [Expr("const", value=coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [call("muladd", high, x, low) for low, high in zip(terms[::2], terms[1::2])]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _split_exp(x: Expr, p: _Precision) -> tuple[Expr, Expr]:
    """(s, q) with exp(x) = 2s(1 + q). Halving the power of two keeps it finite up to the overflow."""
    low, high = (1 - p.max_exponent) * math.log(2), (p.max_exponent + 1.25) * math.log(2)
    x = where(x < low, low, x)
    x = where(x > high, high, x)
    n = call("rint", x * math.log2(math.e))
    r = call("muladd", n, -_LN2_LOW, call("muladd", n, -_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k + 1) for k in range(p.exp_terms)])
    return call("pow2", n - 1), r * series


def _exp(x: Expr, p: _Precision) -> Expr:
    if p.has_exp:
        return call("exp", x)
    s, q = _split_exp(x, p)
    return call("costly", call("muladd", q, 2, 2) * s)


def _expm1(x: Expr, p: _Precision) -> Expr:
    s, q = _split_exp(x, p)
    return call("muladd", s, q, s - 0.5) * 2


def _logarithm(x: Expr, p: _Precision, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """`combine(e, ln m)` for x = m · 2ᵉ with m near 1."""
    denormal = x < 2.0 ** (1 - p.max_exponent)
    normal = where(denormal, x * 2.0**p.digits, x)
    m, e = call("mantissa", normal), call("exponent", normal) - where(denormal, p.digits, 0)
    large = m > math.sqrt(2)
    m, e = where(large, m * 0.5, m), where(large, e + 1, e)
    s = (m - 1) / (m + 1)  # log m = 2 atanh s
    y = combine(e, s * _polynomial(s * s, [2 / (2 * k + 1) for k in range(p.log_terms)]))
    return where(x > 0, where(x < math.inf, y, x), where(call("eq", x, 0), -math.inf, math.nan))


def _log(x: Expr, p: _Precision) -> Expr:
    return _logarithm(x, p, lambda e, rest: call("muladd", e, math.log(2), rest))


def _log2(x: Expr, p: _Precision) -> Expr:
    return _logarithm(x, p, lambda e, rest: e + rest * math.log2(math.e))


def _log10(x: Expr, p: _Precision) -> Expr:
    """The small terms are added first, so that a power of ten gives a whole number."""
    return _logarithm(x, p, lambda e, rest: e * _LOG10_2_HIGH + (e * _LOG10_2_LOW + rest * math.log10(math.e)))


def _atan(x: Expr, p: _Precision) -> Expr:
    """For x from 0 to 1. Above tan(π/8) it is π/4 plus the angle from there."""
    far = x > math.tan(math.pi / 8)
    t = where(far, (x - 1) / (x + 1), x)
    series = _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(2 * p.log_terms - 1)])
    return call("muladd", t, series, where(far, math.pi / 4, 0))


def _log1p(x: Expr, p: _Precision) -> Expr:
    u = x + 1
    # To first order, put back what rounding 1 + x took away.
    return _log(u, p) + where(call("abs", x) < 1, (x - (u - 1)) / u, 0)


def _tanh(x: Expr, p: _Precision) -> Expr:
    a = call("abs", x)
    e = _expm1(where(a > 20, 20, a) * 2, p)
    return call("copysign", e / (e + 2), x)


def _ndtr(x: Expr, p: _Precision) -> Expr:
    """Φ(x), the normal distribution function, with a small relative error in the lower tail too."""
    t = 1 / call("muladd", call("abs", x), p.tail_scale, 1)
    tail = _exp(x * x * -0.5, p) * (t * _polynomial(t - 0.5, p.tail))
    return where(x < 0, tail, 1 - tail)


def _erfc(x: Expr, p: _Precision) -> Expr:
    return _ndtr(x * -math.sqrt(2), p) * 2


def _erf(x: Expr, p: _Precision) -> Expr:
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(p.erf_terms)]
    return where(call("abs", x) < 0.5, x * _polynomial(x * x, terms), 1 - _erfc(x, p))


def _product_error(a: Expr, b: Expr, p: _Precision) -> Expr:
    """What rounding took from a * b, by Dekker's splitting."""

    def halves(x: Expr) -> tuple[Expr, Expr]:
        scaled = x * (2.0 ** ((p.digits + 1) // 2) + 1)
        high = scaled - (scaled - x)
        return high, x - high

    (a_high, a_low), (b_high, b_low) = halves(a), halves(b)
    return a_high * b_high - a * b + a_high * b_low + a_low * b_high + a_low * b_low


def _mix(h: Expr) -> Expr:
    """Wellons's `lowbias32` integer hash."""
    h = (h ^ h >> 16) * 0x7FEB352D
    h = (h ^ h >> 15) * 0x846CA68B
    return h ^ h >> 16


def _uniform(key: Expr, other_key: Expr, offset: Expr, p: _Precision) -> Expr:
    """A number in [0, 1) that depends only on the keys and on the element's position plus `offset`."""
    bits = _mix(_mix((Expr("position", kind=BITS) + offset) ^ key) + other_key)
    return call("costly", call("real", bits >> 8) * 2.0**-24)


COMPOSITES: dict[str, Callable[..., Expr]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": _log2,
    "log10": _log10,
    "small_atan": _atan,
    "tanh": _tanh,
    "ndtr": _ndtr,
    "erf": _erf,
    "erfc": _erfc,
    "product_error": _product_error,
    "uniform": _uniform,
}


@lru_cache(maxsize=1024)
def expand(program: Program, dtype: DType, native: Collection[str] = ()) -> Program:
    """`program` without composites, except those that the target has as `native` functions."""
    precision = replace(_DOUBLE if dtype == float64 else _SINGLE, has_exp="exp" in native)
    values: list[Expr] = []
    for op, lines, value, kind in program.steps:
        args = tuple(values[line] for line in lines)
        if op in COMPOSITES and op not in native:
            values.append(COMPOSITES[op](*args, precision))
        else:
            values.append(Expr(op, args, value, kind))
    return Program([values[line] for line in program.outputs])
