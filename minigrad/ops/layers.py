"""The formulas of the layers and losses: norms, softmax, cross-entropy and dropout. Most gradients are derived."""

import math

from ..backend.dtypes import FLOATS, compute_dtype
from ..backend.random import default_generator
from ..formula.primitives import Primitive
from ..formula.symbol import Symbol
from ..formula.value import where
from .fused import fused, primitive_op


def column_of(x: Symbol) -> Symbol:
    """Each element's position along the last axis."""
    return x._call("column", (x.zeros(),))


def _over_rms(x: Symbol, eps: Symbol) -> Symbol:
    return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt()


@fused
def rms_norm(x: Symbol, weight: Symbol, eps: Symbol) -> Symbol:
    """x over its root mean square, times a weight. A half input stays half beside float32 weights."""
    x = x._real()
    return (_over_rms(x, eps) * weight).to(x.dtype)


@fused
def layer_norm(x: Symbol, weight: Symbol, bias: Symbol, eps: Symbol) -> Symbol:
    """x at mean 0 and variance 1, times a weight, plus a bias."""
    # A large mean is rounded, so it is subtracted twice. The result ignores any shift, which
    # makes it exact to treat the first as a constant.
    x = x._real()
    x = x - x.mean(-1, keepdim=True).detach()
    return (_over_rms(x - x.mean(-1, keepdim=True), eps) * weight + bias).to(x.dtype)


def _peak(x: Symbol) -> Symbol:
    """The shift that keeps exp from overflowing: each row's maximum, or 0 if that is infinite."""
    peak = x._real().amax(-1, keepdim=True).detach()
    return where(peak.abs() == math.inf, 0, peak)


def _log_total(x: Symbol) -> Symbol:
    return (x - _peak(x)).exp().sum(-1, keepdim=True).log()


def softmax_primitive(allow_empty: bool) -> Primitive:
    """exp x over its sum. A row of only -inf gives NaN, or zeros if `allow_empty`."""

    def body(x: Symbol) -> Symbol:
        e = (x - _peak(x)).exp()
        total = e.sum(-1, keepdim=True)
        return e * (where(total == 0, 0, 1 / total) if allow_empty else 1 / total)

    return Primitive("softmax", lambda g, out, x: [out * (g - (g * out).sum(-1, keepdim=True))], body=body)


softmax = primitive_op(softmax_primitive(allow_empty=False), saves=FLOATS)


@fused
def log_softmax(x: Symbol) -> Symbol:
    """ln softmax(x)."""
    return (x - _peak(x)) - _log_total(x)


@fused
def logsumexp(x: Symbol) -> Symbol:
    """ln of the sum of exp x."""
    return _peak(x) + _log_total(x)


@fused
def cross_entropy(x: Symbol, label: Symbol, ignored: Symbol) -> Symbol:
    """-ln softmax(x)[label] for each row, or 0 where the label is `ignored`. Halves give float32."""
    x = x._wide()
    label = label.to(x.dtype)
    # An ignored row is replaced, so that not even a NaN in it reaches the gradient.
    x = where(label == ignored, 0, x)
    chosen = where(column_of(x) == label, x - _peak(x), 0).sum(-1, keepdim=True)
    return where(label == ignored, 0, _log_total(x) - chosen)


def _floored_logs(x: Symbol) -> tuple[Symbol, Symbol]:
    return x.log().clamp(min=-100), (-x).log1p().clamp(min=-100)


def _binary_cross_entropy(x: Symbol, y: Symbol) -> Symbol:
    """-y ln x - (1 - y) ln(1 - x). As in PyTorch, it and its slope are bounded at x = 0 and 1."""
    yes, no = _floored_logs(x)
    return -(y * yes) - (1 - y) * no


binary_cross_entropy = primitive_op(
    Primitive(
        "binary_cross_entropy",
        lambda g, out, x, y: [g * ((x - y) / (x * (1 - x)).clamp(min=1e-12))],
        body=_binary_cross_entropy,
        covers=1,
    )
)


@fused
def sum_of_squares(x: Symbol) -> Symbol:
    """The sum of x² for each row. Halves give float32."""
    return x.to(compute_dtype(x.dtype)).square().sum(-1, keepdim=True)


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
    keys = default_generator._next_keys() if p else (0.0, 0.0)
    return float(p), 1 / (1 - p) if p < 1 else 0.0, *keys
