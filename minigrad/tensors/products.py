"""Products of vectors and matrices, all through `matmul`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from ..formula.value import result_type
from ..ops.matmul import autocasted, matmul
from ..runtime.checks import ShapeError, axis_of, broadcast
from ..runtime.dtypes import float16
from .sorting import Sorted
from .storage import check_tensors, sizes


def _check_axes(op: str, a: Any, b: Any, *counts: int) -> None:
    """Unlike `matmul`, these take fixed numbers of axes and do not broadcast."""
    check_tensors(op, input=a, other=b)
    if (a.ndim, b.ndim) != counts or a.shape[:-2] != b.shape[:-2]:
        wanted = f"{counts[0]} and {counts[1]} dimensions" + " and one batch size" * (counts[0] == 3)
        raise ShapeError(f"{op}: expected {wanted}, got shapes {a.shape} and {b.shape}; see matmul")


class Multiplied(Sorted):
    """The part of `Tensor` that is linear algebra."""

    __slots__ = ()

    def matmul(self, other: Multiplied) -> Self:
        """The matrix product, with NumPy's rules for vectors and batches."""
        return matmul(self, other)

    __matmul__ = matmul

    def __rmatmul__(self, other: object) -> Self:
        return matmul(other, self)

    def dot(self, tensor: Multiplied) -> Self:
        """`matmul` for two vectors."""
        _check_axes("dot", self, tensor, 1, 1)
        return self @ tensor

    vdot = dot

    def mv(self, vec: Multiplied) -> Self:
        """`matmul` for a matrix and a vector."""
        _check_axes("mv", self, vec, 2, 1)
        return self @ vec

    def mm(self, mat2: Multiplied) -> Self:
        """`matmul` for two matrices."""
        _check_axes("mm", self, mat2, 2, 2)
        return self @ mat2

    def bmm(self, mat2: Multiplied) -> Self:
        """`matmul` for two batches of matrices."""
        _check_axes("bmm", self, mat2, 3, 3)
        return self @ mat2

    def outer(self, vec2: Multiplied) -> Self:
        """The matrix of all products of two vectors."""
        _check_axes("outer", self, vec2, 1, 1)
        return self.unsqueeze(1) * vec2

    def _plus_product(self, op: str, product: str, a: Multiplied, b: Multiplied, beta: float, alpha: float) -> Self:
        check_tensors(op, first=a, second=b)
        x, a, b = autocasted(self, a, b)
        dtype = result_type(x, a, b)
        if a.dtype == b.dtype == float16:  # the product may overflow where the result does not
            x, a, b = x._wide(), a.float(), b.float()
        y = getattr(a, product)(b)
        if broadcast(op, x.shape, y.shape) != y.shape:
            raise ShapeError(f"{op}: input of shape {x.shape} does not fit a product of shape {y.shape}")
        if beta != 1:
            x = x._wide() * beta if beta else x.masked_fill(x.new_ones((), dtype=bool), 0)  # then not even a NaN counts
        return x.add(y, alpha=alpha).to(dtype)

    def addmm(self, mat1: Multiplied, mat2: Multiplied, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · self + alpha · `mm`."""
        return self._plus_product("addmm", "mm", mat1, mat2, beta, alpha)

    def addmv(self, mat: Multiplied, vec: Multiplied, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · self + alpha · `mv`."""
        return self._plus_product("addmv", "mv", mat, vec, beta, alpha)

    def addr(self, vec1: Multiplied, vec2: Multiplied, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · self + alpha · `outer`."""
        return self._plus_product("addr", "outer", vec1, vec2, beta, alpha)

    def baddbmm(self, batch1: Multiplied, batch2: Multiplied, *, beta: float = 1, alpha: float = 1) -> Self:
        """beta · self + alpha · `bmm`."""
        return self._plus_product("baddbmm", "bmm", batch1, batch2, beta, alpha)

    def tensordot(self, b: Multiplied, dims: int | Sequence[Sequence[int]] = 2) -> Self:
        """The sum of products over the last `dims` axes and the first of `b`, or over two lists of axes."""
        first, second = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
        ours = [axis_of("tensordot", dim, self.ndim) for dim in sizes([first])]
        theirs = [axis_of("tensordot", dim, b.ndim) for dim in sizes([second])]
        if [self.size(axis) for axis in ours] != [b.size(axis) for axis in theirs] or len(ours) > min(
            self.ndim, b.ndim
        ):
            raise ShapeError(f"tensordot: dims {dims} of shapes {self.shape} and {b.shape} differ in size")
        count, inner = len(ours), math.prod(self.size(axis) for axis in ours)
        left, right = self.movedim(ours, range(-count, 0)), b.movedim(theirs, range(count))
        rows, columns = left.shape[: left.ndim - count], right.shape[count:]
        return (left.reshape(math.prod(rows), inner) @ right.reshape(inner, math.prod(columns))).view(rows + columns)

    def inner(self, other: Multiplied) -> Self:
        """The sum of products over the last axes."""
        return self.tensordot(other, ([-1], [-1])) if self.ndim and other.ndim else self * other

    def kron(self, other: Multiplied) -> Self:
        """The Kronecker product."""
        left, right = ((1,) * (max(self.ndim, other.ndim) - x.ndim) + x.shape for x in (self, other))
        product = self.reshape([n for size in left for n in (size, 1)]) * other.reshape(
            [n for size in right for n in (1, size)]
        )
        return product.reshape([m * n for m, n in zip(left, right)])

    def cross(self, other: Multiplied, dim: int | None = None) -> Self:
        """The cross product along `dim`, by default the first axis of length 3."""
        dim = self.shape.index(3) if dim is None and 3 in self.shape else dim or 0
        if self.ndim != other.ndim or not self.size(dim) == other.size(dim) == 3:
            raise ShapeError(f"cross: dim {dim} of shapes {self.shape} and {other.shape} must have length 3")
        a, b = self._wide(), other._wide()
        return (a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)).to(result_type(self, other))

    def trace(self) -> Self:
        """The sum of a matrix's diagonal."""
        if self.ndim != 2:
            raise ShapeError(f"trace: expected a matrix, got shape {self.shape}")
        return self.diagonal().sum()
