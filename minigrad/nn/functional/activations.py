"""The activations as functions. `inplace=True` saves memory wherever the output determines the gradient."""

import functools
import math
from collections.abc import Callable

from ... import ops
from ...ops import derived
from ...runtime.checks import ShapeError
from ...runtime.dtypes import DType
from ...tensors.edits import overwrite
from ...tensors.functions import log_softmax, softmax
from ...tensors.storage import check_tensors
from ...tensors.tensor import Tensor

__all__ = [
    "celu", "elu", "gelu", "glu", "gumbel_softmax", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6", "selu", "sigmoid", "silu", "softmax", "softmin",
    "softplus", "softshrink", "softsign", "swish", "tanh", "tanhshrink", "threshold",
]  # fmt: skip

_gelu = functools.cache(ops.GeluFunctor)


def _run(name: str, op: Callable[..., Tensor], input: Tensor, inplace: bool, *settings: float) -> Tensor:
    """Apply an op. In place, the tape keeps a copy of the input unless the output determines the gradient."""
    if not inplace:
        return op(input, *settings)
    if isinstance(op, ops.Functor) and "out" in op.forms():
        return op(input, inplace=True)
    return overwrite(name, op, input, *settings)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return ops.ReluFunctor()(input, inplace=inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x clamped to [0, 6]."""
    return ops.Relu6Functor()(input, inplace=inplace)


def sigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """1 / (1 + exp(-x))."""
    return ops.SigmoidFunctor()(input, inplace=inplace)


def tanh(input: Tensor, inplace: bool = False) -> Tensor:
    """The hyperbolic tangent."""
    return ops.TanhFunctor()(input, inplace=inplace)


def gelu(input: Tensor, approximate: str = "none", inplace: bool = False) -> Tensor:
    """x · Φ(x), exactly or with `approximate="tanh"`."""
    return _gelu(approximate)(input, inplace=inplace)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x · sigmoid(x), also called swish."""
    return _run("silu", ops.SiluFunctor(), input, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · tanh(softplus(x))."""
    return _run("mish", ops.MishFunctor(), input, inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, else alpha · (exp x - 1)."""
    return _run("elu", ops.EluFunctor(alpha), input, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x above zero, else negative_slope · x."""
    return _run("leaky_relu", ops.LeakyReluFunctor(negative_slope), input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · relu6(x + 3) / 6."""
    return _run("hardswish", ops.HardswishFunctor(), input, inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = math.inf, inplace: bool = False) -> Tensor:
    """ln(1 + exp(beta · x)) / beta, or x where beta · x > `threshold`. It cannot overflow, so the default is inf."""
    return ops.SoftplusFunctor(beta, threshold)(input, inplace=inplace)


def logsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """ln sigmoid(x)."""
    return ops.LogSigmoidFunctor()(input, inplace=inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x above `threshold`, else `value`."""
    return _run("threshold", ops.ThresholdFunctor(threshold, value), input, inplace)


def hardshrink(input: Tensor, lambd: float = 0.5, inplace: bool = False) -> Tensor:
    """x where |x| is above `lambd`, else 0."""
    return ops.HardshrinkFunctor(lambd)(input, inplace=inplace)


swish = silu


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x clamped to [min_val, max_val]."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return _run("hardtanh", derived.hardtanh, input, inplace, min_val, max_val)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6."""
    return _run("hardsigmoid", derived.hardsigmoid, input, inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, else alpha · (exp(x / alpha) - 1)."""
    if alpha == 0:
        raise ValueError("celu: alpha must not be 0")
    return _run("celu", derived.scaled_elu, input, inplace, 1.0, float(alpha), float(alpha))


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """1.0507 · elu(x) with alpha = 1.6733, which preserves a mean of 0 and a variance of 1."""
    return _run("selu", derived.scaled_elu, input, inplace, 1.0507009873554805, 1.7580993408473768, 1.0)


def softsign(input: Tensor) -> Tensor:
    """x / (1 + |x|)."""
    return derived.softsign(input)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """x - lambd above `lambd`, x + lambd below `-lambd`, and 0 in between."""
    if lambd < 0:
        raise ValueError(f"softshrink: lambd must not be negative, not {lambd}")
    return derived.softshrink(input, float(lambd))


def tanhshrink(input: Tensor) -> Tensor:
    """x - tanh x."""
    return derived.tanhshrink(input)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """x above zero, else weight · x, with one weight, or one for each channel along dim 1."""
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise ShapeError(f"prelu: a weight of shape {weight.shape} does not fit input of shape {input.shape}")
    return ops.PreluFunctor()(input, weight.reshape((-1, *[1] * (input.ndim - 2)) if input.ndim else ()))


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim` times the sigmoid of the second."""
    if input.ndim == 0 or input.size(dim) % 2:
        raise ShapeError(f"glu: dim {dim} of shape {input.shape} must have an even length")
    return ops.GluFunctor()(*input.split([input.size(dim) // 2] * 2, dim))


def softmin(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`softmax` of -x."""
    check_tensors("softmin", input=input)
    return (-input._as(dtype)._real()).softmax(dim, dtype)


def gumbel_softmax(logits: Tensor, tau: float = 1.0, hard: bool = False, *, dim: int = -1) -> Tensor:
    """A differentiable sample from softmax(logits). With `hard` it is one-hot, with the soft sample's gradient."""
    check_tensors("gumbel_softmax", logits=logits)
    x = logits._real()._wide()
    y = ((x - x.new_empty(x.shape).exponential_().log()) / tau).softmax(dim)
    if hard:
        y = y.new_zeros(y.shape).scatter_(dim, y.argmax(dim, True), 1.0) + (y - y.detach())
    return y.to(logits._real().dtype)
