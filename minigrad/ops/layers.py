"""The formulas of the layers: norms, softmax and dropout. Most gradients are derived."""

import math

from ..engine.op import per_example
from ..engine.random import default_generator
from ..formula.primitives import Primitive
from ..formula.symbol import Symbol, call
from ..formula.value import where
from ..runtime.dtypes import FLOATS, float64
from .fused import fused, primitive_op


def column_of(x: Symbol) -> Symbol:
    """Each element's position along the last axis."""
    return x._call("column", (x.zeros(),))


def rescaling(x: Symbol, upwards: bool = True) -> Symbol:
    """For each row a power of two, nearly always 1, after which squares neither overflow nor underflow."""
    limit, factor = (2.0**400, 2.0**560) if x.dtype == float64 else (2.0**50, 2.0**75)
    top = x.abs().amax(-1, keepdim=True).detach()
    return where(top > limit, 1 / factor, where(top < 1 / limit, factor, 1.0) if upwards else 1.0)


def nearly_centred(x: Symbol) -> Symbol:
    """x less its mean. A large mean is rounded, so subtract it again: that makes it exact to treat it as a constant."""
    return x - x.mean(-1, keepdim=True).detach()


def _over_rms(x: Symbol, eps: Symbol, scale: Symbol) -> Symbol:
    x = x * scale
    return x * ((x * x).mean(-1, keepdim=True) + where(scale == 1, eps, 1e-37)).rsqrt()


@fused
def rms_norm(x: Symbol, weight: Symbol, eps: Symbol) -> Symbol:
    """x over its root mean square, times a weight. The result has the dtype of x, even beside float32 weights."""
    x = x._real()
    return (_over_rms(x, eps, rescaling(x, upwards=False)) * weight).to(x.dtype)


@fused
def layer_norm(x: Symbol, weight: Symbol, bias: Symbol, eps: Symbol) -> Symbol:
    """x at mean 0 and variance 1, times a weight, plus a bias."""
    x = nearly_centred(x._real())
    return (_over_rms(x - x.mean(-1, keepdim=True), eps, rescaling(x, upwards=False)) * weight + bias).to(x.dtype)


def peak(x: Symbol) -> Symbol:
    """The shift that keeps exp from overflowing: each row's maximum, or 0 if that is infinite."""
    top = x._real().amax(-1, keepdim=True).detach()
    return where(top.abs() == math.inf, 0, top)


def log_total(x: Symbol) -> Symbol:
    """ln of the sum of exp x, less the `peak`."""
    return (x - peak(x)).exp().sum(-1, keepdim=True).log()


def softmax_primitive(allow_empty: bool) -> Primitive:
    """exp x over its sum. A row of only -inf gives NaN, or zeros if `allow_empty`."""

    def body(x: Symbol) -> Symbol:
        e = (x - peak(x)).exp()
        total = e.sum(-1, keepdim=True)
        return e * (where(total == 0, 0, 1 / total) if allow_empty else 1 / total)

    return Primitive("softmax", lambda g, out, x: [out * (g - (g * out).sum(-1, keepdim=True))], body=body)


softmax = primitive_op(softmax_primitive(allow_empty=False), saves=FLOATS)


@fused
def log_softmax(x: Symbol) -> Symbol:
    """ln softmax(x)."""
    return (x - peak(x)) - log_total(x)


# ln of the sum of exp x. A row of only -inf is masked, and passes no gradient on.
logsumexp = primitive_op(
    Primitive(
        "logsumexp",
        lambda g, out, x: [g * call(softmax_primitive(allow_empty=True), (x,))],
        body=lambda x: peak(x) + log_total(x),
    )
)


@fused
def dropout(x: Symbol, p: Symbol, scale: Symbol, key: Symbol, other_key: Symbol, offset: Symbol) -> Symbol:
    """Zero where a uniform number falls below p, else x times `scale`.

    The number depends only on the keys and the position, so backward makes the mask again.
    """
    return where(x._call("uniform", (x.zeros(), key, other_key, offset)) >= p, x * scale, 0)


def draw_dropout(op: str, p: float, training: bool = True) -> tuple[float, float, float, float]:
    """`dropout`'s arguments from p to the keys, for a new mask. With p = 0 nothing is drawn."""
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: the dropout probability must be between 0 and 1, not {p}")
    p = p if training else 0
    key, other_key = default_generator._next_keys() if p else (0.0, 0.0)
    return float(p), 1 / (1 - p) if p < 1 else 0.0, per_example(key) if p else key, other_key
