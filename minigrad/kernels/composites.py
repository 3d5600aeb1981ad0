"""The functions that are not primitives, written in primitives for float32 and for float64."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from ..runtime import jit
from ..runtime.dtypes import DType, float64
from .program import BITS, BOOL, Expr, Program, call, where


@dataclass(frozen=True)
class _Precision:
    digits: int  # bits of the significand
    max_exponent: int
    exp_terms: int
    log_terms: int
    erf_terms: int
    sine_terms: int
    half_pi: Sequence[float]  # each part is what the ones before it leave
    # Φ(-a) = exp(-a²/2) · t · P(t - 1/2) with t = 1 / (1 + tail_scale · a). P is mpmath's `chebyfit` up
    # to the a where Φ underflows: 14.5 and 39.
    tail_scale: float
    tail: Sequence[float]
    has_exp: bool = False  # whether the target has its own, on which Φ then builds


# fmt: off
_SINGLE = _Precision(24, 127, exp_terms=7, log_terms=5, erf_terms=7, sine_terms=5, half_pi=(
    1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15,
), tail_scale=0.3, tail=(
    0.2219706205, 0.3291584707, 0.3461998735, 0.2221212401, 0.02891270533, -0.07821534872,
    -0.03321898475, 0.03728450976,
))
_DOUBLE = _Precision(53, 1023, exp_terms=13, log_terms=11, erf_terms=13, sine_terms=9, half_pi=(
    1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33,
), tail_scale=0.25, tail=(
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


def _split_exp(x: Expr, p: _Precision, is_binary: bool = False) -> tuple[Expr, Expr]:
    """(s, q) with exp(x), or 2ˣ, = 2s(1 + q). Halving the power of two keeps it finite up to the overflow."""
    low, high = ((1 if is_binary else math.log(2)) * n for n in (1 - p.max_exponent, p.max_exponent + 1.25))
    x = where(x < low, low, x)
    x = where(x > high, high, x)
    n = call("rint", x if is_binary else x * math.log2(math.e))
    r = (x - n) * math.log(2) if is_binary else call("muladd", n, -_LN2_LOW, call("muladd", n, -_LN2_HIGH, x))
    series = _polynomial(r, [1 / math.factorial(k + 1) for k in range(p.exp_terms)])
    return call("pow2", n - 1), r * series


def _exp(x: Expr, p: _Precision) -> Expr:
    if p.has_exp:
        return call("exp", x)
    s, q = _split_exp(x, p)
    return call("costly", call("muladd", q, 2, 2) * s)


def _exp2(x: Expr, p: _Precision) -> Expr:
    is_tiny = x < -64  # a last factor takes these down to the denormals, so that every power of two is exact
    s, q = _split_exp(where(is_tiny, x + 64, x), p, is_binary=True)
    return call("muladd", q, 2, 2) * replace(s, value="denormals") * where(is_tiny, 2.0**-64, 1)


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


def _sine(x: Expr, p: _Precision, name: str) -> Expr:
    """The "sin" or "cos", from the angle within an eighth of a turn of the nearest axis."""
    r, n = x, call("rint", x * (2 / math.pi))
    for part in p.half_pi:
        r = call("muladd", n, -part, r)
    square, terms = r * r, [(-1) ** (k // 2) / math.factorial(k) for k in range(2 * p.sine_terms + 1)]
    sin = where(call("eq", x, 0), x, call("muladd", r * square, _polynomial(square, terms[3::2]), r))
    cos = call("muladd", square, _polynomial(square, terms[2::2]), 1)
    turns = (n + 1 if name == "cos" else n) * 0.25
    turn = turns - call("floor", turns)
    y = where(call("eq", call("abs", turn - 0.5), 0.25), cos, sin)
    return Expr("patched", (where(turn < 0.5, y, call("neg", y)), call("abs", x) > 2.0 ** (p.digits - 6), x), name)


def _fmod(x: Expr, y: Expr, p: _Precision) -> Expr:
    """Exact, since one `muladd` takes the product away. The quotient may have been rounded up to a whole number."""
    a, b = call("abs", x), call("abs", y)
    rest = call("muladd", call("neg", call("floor", a / b)), b, a)
    is_hard = Expr("or", (a / b > 2.0 ** (p.digits - 2), call("eq", b, math.inf)), kind=BOOL)
    return Expr("patched", (call("copysign", where(rest < 0, rest + b, rest), x), is_hard, x, y), "fmod")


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
    "exp2": _exp2,
    "expm1": _expm1,
    "sin": partial(_sine, name="sin"),
    "cos": partial(_sine, name="cos"),
    "fmod": _fmod,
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
    if not native and "sse" in jit.cpu_features() and "fma" not in jit.cpu_features():
        native = "sin", "cos", "fmod"  # these need `muladd` to round once
    values: list[Expr] = []
    for step in program.steps:
        op, lines, value, kind = step
        args = tuple(values[line] for line in lines)
        if op in COMPOSITES and op not in native and not step.is_integer(dtype):
            values.append(COMPOSITES[op](*args, precision))
        else:
            values.append(Expr(op, args, value, kind))
    return Program([values[line] for line in program.outputs])
