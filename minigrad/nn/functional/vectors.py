"""Lengths of vectors and angles between them."""

from collections.abc import Sequence

from ...core.tensor import Tensor, check_tensors

__all__ = ["normalize"]


def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`, or by `eps` if that is larger."""
    check_tensors("normalize", input=input)
    x = input._real()
    wide = x._wide()
    return (wide / wide.norm(p, dim, keepdim=True).clamp(min=eps)).to(x.dtype)
