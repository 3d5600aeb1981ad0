"""Activations that are only a formula, whose gradient is derived from it. At a corner the slope is PyTorch's."""

from ..formula.primitives import Primitive
from ..formula.symbol import Symbol
from ..formula.value import where
from .fused import fused, primitive_op


@fused
def hardtanh(x: Symbol, low: Symbol, high: Symbol) -> Symbol:
    """x clamped, and flat at the bounds themselves."""
    return where(x <= low, low, where(x >= high, high, x))


@fused
def hardsigmoid(x: Symbol) -> Symbol:
    """relu6(x + 3) / 6."""
    return where(x <= -3, 0, where(x >= 3, 1, (x + 3.0) / 6))


@fused
def softshrink(x: Symbol, bound: Symbol) -> Symbol:
    """x, moved towards zero by up to `bound`."""
    return x - x.clamp(-bound, bound)


@fused
def tanhshrink(x: Symbol) -> Symbol:
    """x - tanh x."""
    return x - x.tanh()


@fused
def scaled_elu(x: Symbol, above: Symbol, below: Symbol, width: Symbol) -> Symbol:
    """above · x above zero, else below · (exp(x / width) - 1)."""
    return where(x > 0, above * x, below * (x.clamp(max=0) / width).expm1())


softsign = primitive_op(
    Primitive(
        "softsign",
        lambda g, out, x: [g / (1.0 + x.abs()) / (1.0 + x.abs())],
        body=lambda x: where(x.isinf(), x.sign(), x / (1.0 + (x * 1.0).abs())),
    )
)
