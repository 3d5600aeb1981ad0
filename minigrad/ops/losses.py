"""The formulas of the losses, before any mean. Half precision gives float32, and a zero weight adds nothing."""

from ..formula.primitives import Primitive
from ..formula.symbol import Symbol, call
from ..formula.value import where
from .fused import fused
from .layers import column_of, log_softmax, log_total, peak


def _masked(x: Symbol, weight: Symbol) -> Symbol:
    """x, but finite where it has no weight, so that no 0 · inf arises in the loss or its gradient."""
    x = x._real()._wide()
    return where((weight == 0) & ~x.isfinite(), 0, x)


def _weighted(x: Symbol, weight: Symbol) -> Symbol:
    return _masked(x, weight) * weight


weighted = fused(_weighted, "weighted")


def _error(x: Symbol, y: Symbol) -> Symbol:
    return x._real()._wide() - y._real()._wide()


@fused
def mse_loss(x: Symbol, y: Symbol) -> Symbol:
    """(x - y)²."""
    return _error(x, y) ** 2


@fused
def l1_loss(x: Symbol, y: Symbol) -> Symbol:
    """|x - y|."""
    return _error(x, y).abs()


@fused
def huber_loss(x: Symbol, y: Symbol, corner: Symbol, divisor: Symbol) -> Symbol:
    """Half the squared error up to the corner and a straight line beyond, over a divisor."""
    near = _error(x, y).clamp(-corner, corner)
    return near / divisor * (_error(x, y) - near / 2)


@fused
def kl_div(x: Symbol, y: Symbol) -> Symbol:
    """y · (ln y - x)."""
    return y * where(y == 0, 0, _error(where(y == 0, 1, y).log(), x))


@fused
def kl_div_of_logs(x: Symbol, y: Symbol) -> Symbol:
    """`kl_div` for the logarithm of y."""
    return _weighted(_error(y, x), y.exp())


# As in PyTorch, it and its slope are bounded at x = 0 and 1.
_BINARY = Primitive(
    "binary_cross_entropy",
    lambda g, out, x, y: [g * ((x - y) / (x * (1 - x)).clamp(min=1e-12))],
    body=lambda x, y: -(y * x.log().clamp(min=-100)) - (1 - y) * (-x).log1p().clamp(min=-100),
    covers=1,
)


@fused
def improbable(x: Symbol, weight: Symbol) -> Symbol:
    """Where a number that counts is no probability."""
    return ((x < 0) | (x > 1)) & (weight != 0)


@fused
def binary_cross_entropy(x: Symbol, y: Symbol, weight: Symbol) -> Symbol:
    """-y ln x - (1 - y) ln(1 - x), times a weight."""
    x = where((weight == 0) & ~((x >= 0) & (x <= 1)), 0.5, x._real()._wide())
    return call(_BINARY, (x, _masked(y, weight))) * weight


@fused
def binary_cross_entropy_with_logits(x: Symbol, y: Symbol, weight: Symbol, pos_weight: Symbol) -> Symbol:
    """`binary_cross_entropy` of sigmoid(x), with another weight on its first term."""
    x, y = _masked(x, weight), _masked(y, weight)
    return (_weighted((-x).logaddexp(0.0), y * pos_weight) + _weighted(x.logaddexp(0.0), 1 - y)) * weight


@fused
def cross_entropy(x: Symbol, label: Symbol, ignored: Symbol) -> Symbol:
    """-ln softmax(x)[label] for each row, or 0 where the label is `ignored`."""
    x = x._wide()
    label = label.to(x.dtype)
    # An ignored row is replaced, so that not even a NaN in it reaches the gradient.
    x = where(label == ignored, 0, x)
    chosen = where(column_of(x) == label, x - peak(x), 0).sum(-1, keepdim=True)
    return where(label == ignored, 0, log_total(x) - chosen)


@fused
def soft_cross_entropy(x: Symbol, y: Symbol, weight: Symbol) -> Symbol:
    """The sum of -weight · y · ln softmax(x) for each row."""
    y = _weighted(y, weight)
    x = _masked(x, y.abs().sum(-1, keepdim=True))
    return _weighted(-log_softmax.function(x), y).sum(-1, keepdim=True)
