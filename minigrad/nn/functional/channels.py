"""Norms and dropout for inputs of (batch, channels, ...)."""

import math

from ...formula.symbol import Symbol
from ...ops.fused import fused
from ...runtime.checks import DTypeError, ShapeError
from ...runtime.dtypes import compute_dtype
from ...tensors.grad_mode import no_grad
from ...tensors.storage import check_tensors
from ...tensors.tensor import Tensor
from .layers import dropout, layer_norm

__all__ = ["batch_norm", "dropout2d", "group_norm"]


@fused
def powers(x: Symbol, origin: Symbol) -> tuple[Symbol, Symbol]:
    x = x.double() - origin  # a variance may overflow where its root does not
    return x, x * x


@fused
def summed_powers(x: Symbol, origin: Symbol) -> tuple[Symbol, ...]:
    return tuple(power.sum(-1, keepdim=True) for power in powers.function(x, origin))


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
    """Normalise each channel: in `training` by the batch's statistics, which also move the running ones."""
    x = _by_channel("batch_norm", input, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias)
    count, offset = x.shape[0] * x.shape[2], None
    x = x.squeeze(2)  # kernels are slow on rows of one element
    column = (-1, *[1] * (x.ndim - 2))
    if not count:
        origin = variance = x.new_ones(x.shape[1])
    elif training:
        if count == 1:
            raise ValueError(f"batch_norm: training needs more than 1 value per channel, got shape {input.shape}")
        # Moments about a constant near the mean lose no digits, and have the right derivatives of every order.
        origin = x.detach().mean(2, keepdim=True)._wide().mean(0) if x.ndim == 3 else x.detach()._wide().mean(0)
        terms = (summed_powers if x.ndim == 3 else powers)(x, origin)
        offset, square = (each.sum(0).view(-1) / count for each in terms)
        origin, variance = origin.view(-1), (square - offset * offset).clamp(min=0)
        with no_grad():
            for running, now in ((running_mean, origin + offset), (running_var, variance * (count / (count - 1)))):
                if running is not None:
                    running.copy_(running._wide() * (1 - momentum) + now.detach() * momentum)
    elif running_mean is None or running_var is None:
        raise ValueError("batch_norm: outside training it needs running_mean and running_var")
    else:
        origin, variance = running_mean.clone()._wide(), running_var._wide()  # a later step edits them
    scale = (variance + eps).rsqrt() if weight is None else (variance + eps).rsqrt() * weight
    shift = 0.0 if bias is None else bias
    vectors = origin, scale, shift if offset is None else shift - offset * scale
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
