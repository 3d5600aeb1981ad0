"""Norms and dropout for inputs of (batch, channels, ...)."""

import math

from ...engine.op import apply
from ...formula.symbol import Symbol
from ...kernels.spec import Output
from ...ops.fused import Outline, fused
from ...runtime.checks import DTypeError, ShapeError
from ...runtime.dtypes import compute_dtype, float64
from ...tensors.grad_mode import no_grad
from ...tensors.storage import check_tensors
from ...tensors.tensor import Tensor
from .layers import dropout, layer_norm

__all__ = ["batch_norm", "dropout2d", "group_norm"]


def powers(x: Symbol, origin: Symbol) -> tuple[Symbol, ...]:
    """x - origin and its square, summed along the last axis unless that holds the channels."""
    x = x.double() - origin  # a variance may overflow where its root does not
    return tuple(power if origin.wide else power.sum(-1, keepdim=True) for power in (x, x * x))


@fused
def batch_statistics(
    origin: Symbol, total: Symbol, squares: Symbol, count: Symbol, weight: Symbol, bias: Symbol, eps: Symbol
) -> tuple[Symbol, ...]:
    """From the sums of `powers`: the three vectors of `scale_and_shift`, the mean, and the unbiased variance."""
    dtype, offset = compute_dtype(origin.dtype), total / count
    mean, variance = origin + offset, (squares / count - offset * offset).clamp(min=0)
    rounded, scale = mean.detach().to(dtype), (variance + eps).rsqrt() * weight
    # The shift makes up for that rounding. Without the factor, the bias's gradient would be a view, and be copied.
    shift = 1.0 * bias - (origin.double() - rounded + offset) * scale
    return rounded, scale.to(dtype), shift.to(dtype), mean.detach(), variance.detach() * (count / (count - 1))


@fused
def running_averages(old_mean: Symbol, old_var: Symbol, mean: Symbol, var: Symbol, rate: Symbol) -> tuple[Symbol, ...]:
    return old_mean * (1 - rate) + mean * rate, old_var * (1 - rate) + var * rate


@fused
def scale_and_shift(x: Symbol, origin: Symbol, scale: Symbol, shift: Symbol) -> Symbol:
    return ((x - origin) * scale + shift).to(x.dtype)


def _by_channel(op: str, x: Tensor, **vectors: Tensor | None) -> Tensor:
    """The input as (batch, channels, rest), after a check of the vectors that have an entry for each channel."""
    check_tensors(op, input=x)
    if x.ndim < 2:
        raise ShapeError(f"{op}: expected an input of (batch, channels, ...), got shape {x.shape}")
    if not x.is_floating_point():
        raise DTypeError(f"{op}: expected a floating-point input, got {x.dtype}")
    for name, vector in vectors.items():
        if vector is not None and vector.shape != x.shape[1:2]:
            raise ShapeError(f"{op}: {name} of shape {vector.shape} does not fit the channels of shape {x.shape}")
    return x.reshape(*x.shape[:2], math.prod(x.shape[2:]))


def _moments(x: Tensor) -> list[Tensor]:
    """For each channel a constant near its mean, and the sums of the `powers` about it.

    The sums have the right derivatives of every order. The first element is near enough: it lies within sqrt(count)
    standard deviations of the mean, and they are float64. Only a float64 input has no digits to spare for that.
    """
    if x.dtype == float64:
        origin = (x.detach().mean(2, keepdim=True) if x.ndim == 3 else x.detach()).mean(0)
    else:
        origin = x.detach()[0, :, :1] if x.ndim == 3 else x.detach()[0]
    total = Output(origin.shape, float64, wide=origin.shape[-1] != 1)
    sums = fused(powers, fixed=Outline(x.shape, (total, total), several=True))(x, origin)
    return [each.reshape(-1) for each in (origin, *sums)]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel. In `training` it uses the batch's statistics, and updates the running ones."""
    x = _by_channel("batch_norm", input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    count = x.shape[0] * x.shape[2]
    x = x.squeeze(2)  # kernels are slow on rows of one element
    column = (-1, *[1] * (x.ndim - 2))
    gain, shift = 1.0 if weight is None else weight, 0.0 if bias is None else bias
    if not count:
        vectors = [0.0, gain, shift]
    elif training:
        if count == 1:
            raise ValueError(f"batch_norm: training needs more than 1 value per channel, got shape {input.shape}")
        *vectors, mean, variance = batch_statistics(*_moments(x), float(count), gain, shift, eps)
        if running_mean is not None or running_var is not None:
            running = [mean.new_zeros(mean.shape) if each is None else each for each in (running_mean, running_var)]
            with no_grad():
                apply(running_averages, (*running, mean, variance, momentum), running)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm: outside training it needs running_mean and running_var")
    else:
        scale = (running_var._wide() + eps).rsqrt()
        vectors = [running_mean.clone(), scale if weight is None else scale * weight, shift]  # a later step edits it
    columns = [v.reshape(column).to(compute_dtype(x.dtype)) if isinstance(v, Tensor) else v for v in vectors]
    return scale_and_shift(x, *columns).reshape(input.shape)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalise each group of channels of each sample, then scale and shift each channel."""
    x = _by_channel("group_norm", input, weight=weight, bias=bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ShapeError(f"group_norm: {x.shape[1]} channels cannot be divided into {num_groups} groups")
    size = x.shape[1] // num_groups * x.shape[2]
    normal = layer_norm(x._wide().reshape(len(x), num_groups, size), size, eps=eps).reshape(x.shape)
    result = scale_and_shift(
        normal, 0.0, 1.0 if weight is None else weight[:, None], 0.0 if bias is None else bias[:, None]
    )
    return result.to(x.dtype).reshape(input.shape)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels."""
    _by_channel("dropout2d", input)
    kept = dropout(input.new_ones(input.shape[:2] + (1,) * (input.ndim - 2))._wide(), p, training)
    if not (training and p):
        return input
    return input.mul_(kept) if inplace else (input * kept).to(input.dtype)
