"""Gradient clipping."""

import math
from collections.abc import Iterable

from ..backend.dtypes import compute_dtype
from ..core.functions import stack
from ..core.grad_mode import no_grad
from ..core.tensor import Tensor
from ..ops.layers import sum_of_squares

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    return [p.grad for p in ([parameters] if isinstance(parameters, Tensor) else parameters) if p.grad is not None]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """Scale all gradients together so that their norm is at most `max_norm`. Returns the norm before."""
    grads, p = _gradients(parameters), float(norm_type)
    if not grads:
        return Tensor(0.0)
    if p == 2:
        total = stack([sum_of_squares(grad).sum() for grad in grads]).sum().sqrt()
    else:
        total = stack([grad.to(compute_dtype(grad.dtype)).norm(p) for grad in grads]).norm(p)
    if error_if_nonfinite and not math.isfinite(total.item()):
        raise RuntimeError(f"clip_grad_norm_: the norm of the gradients is {total.item()}")
    # The factor stays a tensor: reading it would make a GPU wait.
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grad in grads:
        grad.mul_(factor)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Clamp each element of each gradient to ±`clip_value`."""
    for grad in _gradients(parameters):
        grad.clamp_(-clip_value, clip_value)
