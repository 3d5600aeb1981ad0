"""Gradient clipping, and the padding of sequences."""

import math
from collections.abc import Iterable
from functools import lru_cache

from ...engine.mode import USES_GRADIENTS, python_step
from ...runtime.dtypes import float32, float64
from ...tensors.functions import cat
from ...tensors.grad_mode import no_grad
from ...tensors.tensor import Tensor
from ...formula.symbol import Symbol
from ...ops import reductions
from ...ops.fused import PRIMITIVE_OPS, Fused, fused
from ...ops.together import apply_to_each, total_of
from ..module import listed_parameters
from . import rnn

__all__ = ["clip_grad_norm_", "clip_grad_value_", "rnn"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else listed_parameters(parameters)
    return [p.grad for p in listed if p.grad is not None]


@fused
def sum_of_squares(x: Symbol) -> Symbol:
    return x.double().square().sum(-1, keepdim=True)


@fused
def clamp(x: Symbol, low: Symbol, high: Symbol) -> Symbol:
    return x.clamp(low, high)


@lru_cache(maxsize=64)
def _wide_norm(p: float) -> Fused:
    return fused(lambda x: reductions.norm(p).function(x.double()), "norm")


def _norm(grads: list[Tensor], p: float) -> Tensor:
    """In float64, where the square of no narrower number overflows or underflows."""
    if p == 2 and all(grad.dtype != float64 for grad in grads):
        return total_of(sum_of_squares, grads).sqrt()
    # The last axis of a convolution's weight would make very short rows.
    parts = [grad.flatten(1) if grad.ndim > 2 else grad for grad in grads if grad.numel()] or [grads[0].new_zeros(1)]
    for _ in range(2):  # the norm of each row, and then of each tensor
        parts = [norms.flatten() for norms in apply_to_each(_wide_norm(p), [[part] for part in parts])]
    return cat(parts).norm(p)


@python_step(USES_GRADIENTS)
@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale all gradients by one factor, in place, so that their joint norm is at most `max_norm`.

    Args:
        parameters: A tensor or several, such as `model.parameters()`.
        max_norm: The largest norm allowed.
        norm_type: The p of the p-norm. It may be inf.
        error_if_nonfinite: Raise an error if the norm is NaN or infinite.
        foreach: Accepted for PyTorch's sake, and ignored.

    Returns:
        The norm before clipping, as a 0-d tensor.

    Example:
        >>> w = nn.Parameter(mg.zeros(2))
        >>> w.grad = mg.tensor([3.0, 4.0])
        >>> nn.utils.clip_grad_norm_([w], max_norm=1.0).item()
        5.0
        >>> w.grad
        tensor([0.6, 0.8])
    """
    grads = _gradients(parameters)
    if not grads:
        return Tensor(0.0)
    total = _norm(grads, float(norm_type))
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise RuntimeError(f"clip_grad_norm_: the norm of the gradients is {total.item()}")
    dtype = float64 if any(grad.dtype == float64 for grad in grads) else float32
    # The factor stays a tensor: reading it would make a GPU wait.
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0).to(dtype)
    apply_to_each(PRIMITIVE_OPS["mul"], [(grad, factor) for grad in grads], written=1)
    return total.to(dtype)


@python_step(USES_GRADIENTS)
@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None) -> None:
    """Clamp each element of each gradient to ±`clip_value`."""
    apply_to_each(clamp, [(grad, -clip_value, clip_value) for grad in _gradients(parameters)], written=1)
