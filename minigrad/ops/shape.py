"""Ops that rearrange, copy or convert elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ..backend.arrays import Array, Backend, Shape
from ..backend.devices import backend_of, common_backend
from ..backend.dtypes import FLOATS, DType
from ..kernels.sums import sum_to
from .arithmetic import COPY
from .op import Op, ShapeError, axis_of


def copy_of(x: Array, dtype: DType | None = None) -> Array:
    """A contiguous copy of an array, in its own dtype or another."""
    out = backend_of(x).xp.empty(x.shape, x.dtype if dtype is None else dtype)
    COPY._update(1, out, x)
    return out


class Clone(Op):
    """A contiguous copy."""

    def forward(self, x: Array) -> Array:
        return copy_of(x)

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [grad]


class Cast(Op):
    """A copy in another dtype."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype

    def forward(self, x: Array) -> Array:
        self.source = x.dtype
        if x.dtype in FLOATS and self.dtype in FLOATS and x.flags.c_contiguous:
            return copy_of(x, self.dtype)
        return backend_of(x).cast(x, self.dtype)

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Cast(self.source)(grad)]


class Move(Op):
    """A copy on another device."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def forward(self, x: Array) -> Array:
        self.source = backend_of(x)
        return self.backend.from_host(self.source.to_host(x))

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Move(self.source)(grad)]


class Reshape(Op):
    """The same elements in another shape: a view where the strides allow it. One size may be -1."""

    def __init__(self, shape: Sequence[int], must_view: bool = False) -> None:
        self.shape, self.must_view = tuple(shape), must_view

    def forward(self, x: Array) -> Array:
        self.source, xp = x.shape, backend_of(x).xp
        try:
            if min(self.shape, default=0) < -1:
                raise ValueError
            out = x.reshape(self.shape)
        except ValueError:
            raise ShapeError(f"reshape: cannot fit shape {x.shape} ({x.size} elements) into {self.shape}") from None
        self.is_view = x.flags.c_contiguous or bool(xp.may_share_memory(x, out))
        if self.must_view and not self.is_view:
            raise ShapeError(f"view: the strides of shape {x.shape} do not allow {self.shape}; use reshape")
        return out

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Reshape(self.source)(grad)]


class Permute(Op):
    """A view with the axes in another order."""

    is_view = True

    def __init__(self, dims: Sequence[int]) -> None:
        self.dims = tuple(dims)

    def forward(self, x: Array) -> Array:
        self.axes = tuple(axis_of("permute", dim, x.ndim) for dim in self.dims)
        if sorted(self.axes) != list(range(x.ndim)):
            raise ShapeError(f"permute: dims {self.dims} are not an order of the axes of shape {x.shape}")
        return x.transpose(self.axes)

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Permute([self.axes.index(axis) for axis in range(len(self.axes))])(grad)]


def swap_axes(x: Any, first: int = -2, second: int = -1) -> Any:
    """A view of a tensor or an array with two axes exchanged."""
    first, second = axis_of("transpose", first, x.ndim), axis_of("transpose", second, x.ndim)
    return Permute([{first: second, second: first}.get(axis, axis) for axis in range(x.ndim)])(x)


class Expand(Op):
    """A view that repeats axes of length one. A size of -1 keeps the axis as it is."""

    is_view = True

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)

    def forward(self, x: Array) -> Array:
        self.source = x.shape
        own = (-1,) * (len(self.shape) - x.ndim) + x.shape
        shape = tuple(old if new == -1 else new for old, new in zip(own, self.shape))
        if len(own) != len(shape) or any(new < 0 or abs(old) not in (1, new) for old, new in zip(own, shape)):
            raise ShapeError(f"expand: cannot expand shape {x.shape} to {self.shape}")
        self.repeats = math.prod(shape) != x.size
        return backend_of(x).xp.broadcast_to(x, shape) if self.repeats else x.reshape(shape)

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [unbroadcast(grad, self.source)]


class SumTo(Op):
    """The sum over the axes along which `shape` broadcasts to the operand's, reshaped to `result`."""

    def __init__(self, shape: Shape, result: Shape) -> None:
        self.shape, self.result = shape, result

    @property
    def _name(self) -> str:
        return "sum"

    def forward(self, x: Array) -> Array:
        self.source = x.shape
        return sum_to(x, self.shape, self.result)

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Expand(self.source)(Reshape(self.shape)(grad))]


def unbroadcast(grad: Any, shape: Shape) -> Any:
    """The gradient of an operand of `shape` that was broadcast to the shape of `grad`."""
    return grad if grad.shape == shape else SumTo(shape, shape)(grad)


class Cat(Op):
    """Operands of one dtype, joined along an axis."""

    def __init__(self, dim: int) -> None:
        self.dim = dim

    def forward(self, *arrays: Array) -> Array:
        first, xp = arrays[0], common_backend("cat", *arrays).xp
        axis = axis_of("cat", self.dim, first.ndim)
        if any(x.ndim == 0 for x in arrays) or len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
            shapes = ", ".join(str(x.shape) for x in arrays)
            raise ShapeError(f"cat: shapes {shapes} must have dim {self.dim} and agree in all the others")
        self.sizes = [x.shape[axis] for x in arrays]
        out = xp.empty((*first.shape[:axis], sum(self.sizes), *first.shape[axis + 1 :]), first.dtype)
        for piece, x in zip(Split(self.sizes, axis).forward(out), arrays):
            COPY._update(1, piece, x)
        return out

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return Split(self.sizes, self.dim)(grad)


class Split(Op):
    """Views of consecutive pieces along an axis."""

    is_view = True

    def __init__(self, sizes: Sequence[int], dim: int) -> None:
        self.sizes, self.dim = sizes, dim

    def forward(self, x: Array) -> tuple[Array, ...]:
        axis = axis_of("split", self.dim, x.ndim)
        if x.ndim == 0 or sum(self.sizes) != x.shape[axis] or min(self.sizes, default=0) < 0:
            raise ShapeError(f"split: sizes {list(self.sizes)} do not add up to dim {self.dim} of shape {x.shape}")
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        pieces = tuple(x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in bounds)
        self.shapes, self.dtype, self.backend = [piece.shape for piece in pieces], x.dtype, backend_of(x)
        return pieces

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        zeros = self.backend.xp.zeros
        return [Cat(self.dim)(*(zeros(s, self.dtype) if g is None else g for g, s in zip(grad, self.shapes)))]
