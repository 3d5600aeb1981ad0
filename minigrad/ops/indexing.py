"""Reading and writing by index.

As in PyTorch, integers, slices and None are applied first and give a view. Index arrays then pick from it.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..backend.arrays import Array, Shape, out_of_range
from ..backend.devices import backend_of, common_backend
from ..backend.dtypes import FLOATS, INTEGERS, bool_, compute_dtype, uint8
from .arithmetic import where
from .op import InplaceError, Op, ShapeError, broadcast
from .shape import Expand, copy_of, unbroadcast

_ALL = slice(None)


def parse_key(key: Sequence[Any], shape: Shape) -> tuple[tuple[Any, ...], dict[int, Array]]:
    """Split a key into its basic part, and integer arrays by the axis of that view which they index."""
    widths = [0 if k is None or k is ... else k.ndim if getattr(k, "dtype", None) == bool_ else 1 for k in key]
    if sum(widths) > len(shape):
        raise IndexError(f"index: {sum(widths)} indices are too many for shape {shape}")
    if sum(k is ... for k in key) > 1:
        raise IndexError("index: only one ellipsis (...) is allowed")
    basic: list[Any] = []
    arrays: dict[int, Array] = {}
    axis = 0

    def view_axis() -> int:
        return sum(not isinstance(k, int) for k in basic)

    for k, width in zip(key, widths):
        if k is ...:
            width = len(shape) - sum(widths)
            basic += [_ALL] * width
        elif k is None or isinstance(k, slice):
            basic.append(k)
        elif not hasattr(k, "ndim") or (k.ndim == 0 and k.dtype in INTEGERS):
            if not hasattr(k, "__index__") and not hasattr(k, "ndim"):
                raise IndexError(f"index: expected integers, slices, None or tensors, got {k!r}")
            position = int(k)
            if not -shape[axis] <= position < shape[axis]:
                raise out_of_range(f"index (dim {axis})", position, -shape[axis], shape[axis])
            basic.append(position)
        elif k.dtype == uint8:
            raise IndexError("index: uint8 could be a mask or positions; say which with .bool() or .long()")
        elif k.dtype == bool_:
            if k.shape != shape[axis : axis + width]:
                raise IndexError(f"index: a mask of shape {k.shape} does not fit shape {shape} at dim {axis}")
            for positions in k.reshape(k.shape or (1,)).nonzero():
                arrays[view_axis()] = positions
                basic.append(_ALL if width else None)
        else:
            arrays[view_axis()] = k
            basic.append(_ALL)
        axis += width
    return tuple(basic), arrays


class Slice(Op):
    """The view that integers, slices and None select."""

    is_view = True

    def __init__(self, key: Sequence[Any]) -> None:
        # Bounds may be tensors, which can be edited later. The ellipsis keeps a 0-d result an array.
        self.key = (*(_plain(k) if isinstance(k, slice) else k for k in key), ...)

    def forward(self, x: Array) -> Array:
        self.source = x.shape
        return x[self.key]

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Unslice(self)(grad)]


def _plain(bounds: slice) -> slice:
    return slice(*(n if n is None else operator.index(n) for n in (bounds.start, bounds.stop, bounds.step)))


class Unslice(Op):
    """Zeros, with the operand in the place that a `Slice` read."""

    def __init__(self, read: Slice) -> None:
        self.read = read

    def forward(self, x: Array) -> Array:
        out = backend_of(x).xp.zeros(self.read.source, x.dtype)
        out[self.read.key] = x
        return out

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Slice(self.read.key[:-1])(grad)]


class _Indexed(Op):
    """An op whose last arguments are integer arrays, one for each of `axes`."""

    def __init__(self, axes: Sequence[int], name: str = "index", negative: bool = True) -> None:
        self.axes, self.name, self.negative = tuple(axes), name, negative

    @property
    def _name(self) -> str:
        return self.name

    def key(self, indices: Sequence[Array]) -> tuple[Any, ...]:
        by_axis = dict(zip(self.axes, indices))
        return tuple(by_axis.get(axis, _ALL) for axis in range(max(self.axes) + 1))

    def check(self, x: Array, indices: Sequence[Array]) -> None:
        backend = common_backend(self.name, x, *indices)
        broadcast(self.name, *(index.shape for index in indices))
        for axis, index in zip(self.axes, indices):
            if index.dtype not in INTEGERS:
                raise IndexError(f"{self.name}: indices must be integers, not {index.dtype}")
            backend.check_range(self.name, index, -x.shape[axis] if self.negative else 0, x.shape[axis])

    def keeps(self, needs: tuple[bool, ...]) -> Sequence[int]:
        return range(len(needs) - len(self.axes), len(needs))


class Take(_Indexed):
    """`x[indices]`."""

    def forward(self, x: Array, *indices: Array) -> Array:
        self.check(x, indices)
        self.source = x.shape
        if all(index.ndim == 0 for index in indices):
            return copy_of(x[(*self.key(indices), ...)])  # it could be a scalar or a view
        return x[self.key(indices)]

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [AddAt(self.axes, self.source)(grad, *kept.values()), *[None] * len(kept)]


class Lookup(Take):
    """The rows of an embedding table. The row `padding` gets no gradient."""

    def __init__(self, padding: int | None) -> None:
        super().__init__([0], "embedding", negative=False)
        self.padding = padding

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        if self.padding is not None:
            grad = where(kept[1][..., None] == self.padding % self.source[0], 0, grad)
        return super().backward(grad, kept, needs)


class AddAt(_Indexed):
    """Zeros of `shape`, with the operand added at the indices, repeated ones every time."""

    def __init__(self, axes: Sequence[int], shape: Shape) -> None:
        super().__init__(axes)
        self.shape = shape

    def forward(self, values: Array, *indices: Array) -> Array:
        backend, wide = backend_of(values), compute_dtype(values.dtype)
        out = backend.xp.zeros(self.shape, wide)
        backend.add_at(out, self.key(indices), values.astype(wide, copy=False))
        return out if wide == values.dtype else copy_of(out, values.dtype)

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Take(self.axes)(grad, *kept.values()), *[None] * len(kept)]


class Put(_Indexed):
    """x with `x[indices] = values`."""

    def forward(self, x: Array, values: Array, *indices: Array) -> Array:
        out = copy_of(x)
        self.overwrite(out, values, *indices)
        return out

    def overwrite(self, x: Array, values: Array, *indices: Array) -> None:
        self.check(x, indices)
        self.backend, self.source, self.values_shape = backend_of(x), x.shape, values.shape
        try:
            x[self.key(indices)] = values
        except ValueError:
            target = x[self.key(indices)].shape
            raise ShapeError(f"assignment: shape {values.shape} does not fit the selected {target}") from None

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        xp, indices = self.backend.xp, list(kept.values())
        rest = Put(self.axes)(grad, xp.zeros((), grad.dtype), *indices) if needs[0] else None
        written = None
        if needs[1]:
            written = Take(self.axes)(grad, *indices)
            counts = AddAt(self.axes, self.source)(xp.ones(written.shape, np.float32), *indices)
            if (counts > 1).any():
                raise InplaceError("assignment: an index is repeated, so the values' gradient is not defined")
            extra = len(self.values_shape) - written.ndim
            written = unbroadcast(Expand((1,) * extra + written.shape)(written), self.values_shape)
        return [rest, written, *[None] * len(indices)]


def along_axis(op: str, shape: Shape, axis: int, index: Array) -> list[Array | None]:
    """The index arrays with which `gather` reads, None standing in for `index` itself."""
    if index.ndim != len(shape) or any(n > m for a, (n, m) in enumerate(zip(index.shape, shape)) if a != axis):
        raise ShapeError(f"{op}: an index of shape {index.shape} does not fit shape {shape} along dim {axis}")
    xp, rank = backend_of(index).xp, len(shape)
    return [
        None if a == axis else xp.arange(size).reshape((-1,) + (1,) * (rank - a - 1))
        for a, size in enumerate(index.shape)
    ]


def argsort(x: Array, axis: int, descending: bool) -> Array:
    """The stable sorting order along an axis. NaN counts as the largest."""
    xp, x = backend_of(x).xp, x.astype(compute_dtype(x.dtype), copy=False)
    if not descending:
        return xp.argsort(x, axis=axis, kind="stable")
    return x.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(x, axis), axis=axis, kind="stable"), axis)


class Cumsum(Op):
    """Running sums along an axis, from its front or its back."""

    def __init__(self, axis: int, reverse: bool = False) -> None:
        self.axis, self.reverse = axis, reverse

    def forward(self, x: Array) -> Array:
        backend = backend_of(x)
        key = (_ALL,) * self.axis + (slice(None, None, -1 if self.reverse else 1),)
        wide = backend.cast(x[key], np.dtype(np.float64 if x.dtype in FLOATS else np.int64))
        with np.errstate(all="ignore"):
            return copy_of(backend.xp.cumsum(wide, axis=self.axis)[key], x.dtype if x.dtype in FLOATS else None)

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [Cumsum(self.axis, not self.reverse)(grad)]
