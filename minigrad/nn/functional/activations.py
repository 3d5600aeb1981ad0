"""The activations as functions. `inplace=True` works wherever the output determines the gradient."""

import functools
import math

from ... import ops
from ...backend.checks import ShapeError
from ...backend.dtypes import DType
from ...core.tensor import Tensor, check_tensors

__all__ = [
    "elu", "gelu", "glu", "hardshrink", "hardswish", "leaky_relu", "log_softmax", "logsigmoid", "mish", "prelu", "relu",
    "relu6", "sigmoid", "silu", "softmax", "softplus", "swish", "tanh", "threshold",
]  # fmt: skip

_gelu = functools.cache(ops.GeluFunctor)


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
    return ops.SiluFunctor()(input, inplace=inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · tanh(softplus(x))."""
    return ops.MishFunctor()(input, inplace=inplace)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, else alpha · (exp x - 1)."""
    return ops.EluFunctor(alpha)(input, inplace=inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x above zero, else negative_slope · x."""
    return ops.LeakyReluFunctor(negative_slope)(input, inplace=inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · relu6(x + 3) / 6."""
    return ops.HardswishFunctor()(input, inplace=inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = math.inf, inplace: bool = False) -> Tensor:
    """ln(1 + exp(beta · x)) / beta. It cannot overflow, so it needs no `threshold`, but honours one."""
    return ops.SoftplusFunctor(beta, threshold)(input, inplace=inplace)


def logsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """ln sigmoid(x)."""
    return ops.LogSigmoidFunctor()(input, inplace=inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x above `threshold`, else `value`."""
    return ops.ThresholdFunctor(threshold, value)(input, inplace=inplace)


def hardshrink(input: Tensor, lambd: float = 0.5, inplace: bool = False) -> Tensor:
    """x where |x| is above `lambd`, else 0."""
    return ops.HardshrinkFunctor(lambd)(input, inplace=inplace)


swish = silu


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


def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """exp x over its sum along `dim`."""
    check_tensors("softmax", input=input)
    return input.softmax(dim, dtype)


def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    check_tensors("log_softmax", input=input)
    return input.log_softmax(dim, dtype)
