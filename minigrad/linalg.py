"""Norms and products. There are no matrix decompositions."""

import functools
import math
from collections.abc import Sequence

from .formula.value import numpy_keywords, result_type
from .runtime.checks import Dims, ShapeError, axes_of
from .runtime.dtypes import DType
from .tensors.functions import matmul
from .tensors.storage import check_tensors
from .tensors.tensor import Tensor

__all__ = ["cross", "matmul", "matrix_norm", "multi_dot", "norm", "vecdot", "vector_norm"]


@numpy_keywords
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The norm of order `ord` over `dim`, or over everything."""
    check_tensors("vector_norm", x=x)
    return x.norm(ord, dim, keepdim, dtype)


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """Frobenius's norm; or the largest absolute sum of a column (1) or a row (inf), or the smallest (-1, -inf)."""
    check_tensors("matrix_norm", input=input)
    if len(axes := axes_of("matrix_norm", dim, input.ndim)) != 2:
        raise ShapeError(f"matrix_norm: dim {dim} must be two axes of shape {input.shape}")
    if ord == "fro":
        return input.norm(2, dim, keepdim, dtype)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise ValueError(f"matrix_norm: ord must be 'fro', ±1 or ±inf, not {ord!r}; there are no singular values")
    summed, compared = dim if abs(ord) == 1 else dim[::-1]
    result = input.norm(1, summed, True, dtype).norm(ord * math.inf, compared, True)
    return result if keepdim else result.squeeze(axes)


@numpy_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`vector_norm` over one axis or `matrix_norm` over two. Without `ord` and `dim`, the 2-norm of everything."""
    check_tensors("norm", input=input)
    axes = dim if isinstance(dim, Sequence) else range(input.ndim) if dim is None else [dim]
    if ord is None or (len(axes) < 2 and not isinstance(ord, str)):
        return input.norm(ord, dim, keepdim, dtype)
    return matrix_norm(input, ord, tuple(axes), keepdim, dtype=dtype)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The sum of products along `dim`."""
    check_tensors("vecdot", x=x, y=y)
    return (x._wide() * y._wide()).sum(dim).to(result_type(x, y))


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along `dim`."""
    return input.cross(other, dim)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of several matrices, from left to right."""
    return functools.reduce(matmul, tensors)
