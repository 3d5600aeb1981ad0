"""Keys, and the views and positions that they come to.

As in PyTorch, integers, slices and None are applied first and give a view. Index tensors then pick from it:
see `gathers.py`.
"""

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

from .._types import Index
from ..engine.mode import speculated
from ..engine.node import Arg, Kept, Needs
from ..engine.op import Inputs, Op, View
from ..engine.operand import Operand
from ..kernels.copies import clearer, copier, counter
from ..runtime.arrays import Array, Backend, Launch, Layout, Shape, dense, out_of_range
from ..runtime.checks import ShapeError
from ..runtime.dtypes import INTEGERS, bool_, int64, uint8
from ..runtime.jobs import Piece, sequence
from .gathers import AddAt
from .shape import Grads

#: An integer, None for a new axis, or a slice as (start, stop, step), which unlike a slice can be hashed.
Basic = tuple[int | tuple[int | None, ...] | None, ...]
ALL = (None, None, None)


def _is_readable(x: Operand) -> bool:
    return not (x._layout.batched or x._layout.traced)


def parse_key(key: Sequence[Index], shape: Shape) -> tuple[Basic, dict[int, Operand]]:
    """Split a key into its basic part, and integer tensors by the axis of that view which they index."""
    basic: list[Any] = []
    for k, size in zip(key, shape):  # loops index by integers and colons, which need none of the rest
        if (type(k) is int and -size <= k < size) or (type(k) is slice and k.start is k.stop is k.step is None):
            basic.append(k if type(k) is int else ALL)
    if len(basic) == len(key):
        return tuple(basic), {}
    widths = [0 if k is None or k is ... else k.ndim if isinstance(k, Operand) and k.dtype == bool_ else 1 for k in key]
    if sum(widths) > len(shape):
        raise IndexError(f"index: {sum(widths)} indices are too many for shape {shape}")
    if sum(k is ... for k in key) > 1:
        raise IndexError("index: only one ellipsis (...) is allowed")
    basic, tensors, axis = [], dict[int, Operand](), 0
    for k, width in zip(key, widths):
        if k is ...:
            width = len(shape) - sum(widths)
            basic += [ALL] * width
        elif k is None:
            basic.append(k)
        elif isinstance(k, slice):
            basic.append(tuple([n if n is None else operator.index(n) for n in (k.start, k.stop, k.step)]))
        elif not isinstance(k, Operand) or (k.ndim == 0 and k.dtype in INTEGERS and _is_readable(k)):
            if not hasattr(k, "__index__"):
                raise IndexError(f"index: expected integers, slices, None or tensors, got {k!r}")
            position = operator.index(k)
            if not -shape[axis] <= position < shape[axis]:
                raise out_of_range(f"index (dim {axis})", -shape[axis], shape[axis], position)
            basic.append(position)
        elif k.dtype == uint8:
            raise IndexError("index: uint8 could be a mask or positions; say which with .bool() or .long()")
        elif k.dtype == bool_ and k.shape != shape[axis : axis + width]:
            raise IndexError(f"index: a mask of shape {k.shape} does not fit shape {shape} at dim {axis}")
        else:
            for positions in nonzero(k) if k.dtype == bool_ else [k]:
                tensors[sum(not isinstance(each, int) for each in basic)] = positions
                basic.append(ALL if width else None)
        axis += width
    return tuple(basic), tensors


class Nonzero(Op):
    """The positions along each axis of a mask's `count` true elements."""

    count: int

    def infer(self, mask: Layout) -> tuple[Layout, ...]:
        return (mask.like((self.count,), int64),) * max(mask.ndim, 1)

    def can_raise(self, inputs: Inputs) -> bool:
        return True

    def run(self, backend: Backend, out: Array, mask: Array) -> None:
        (flat,), outs = mask.reshape(-1).nonzero(), out if mask.ndim > 1 else [out]  # quick only along one axis
        if flat.size != self.count:  # as a replay may find
            raise ShapeError(f"nonzero: the mask has {flat.size} true elements, but had {self.count}")
        for each, size in zip(outs[:0:-1], mask.shape[::-1]):
            rest = flat // size
            each[...], flat = flat - rest * size, rest
        outs[0][...] = flat


def nonzero(mask: Operand) -> tuple[Arg, ...]:
    """`Nonzero`, which has to wait for the count."""
    return Nonzero(speculated(lambda: mask.sum().item()))(mask)


class Arange(Op):
    """0, 1, 2, ... in row-major order, made on the device."""

    layout: Layout

    def infer(self) -> Layout:
        return self.layout

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return counter(backend, *outputs)


def positions_along(x: Operand, axis: int) -> Operand:
    """The position along an axis, in a shape that broadcasts to that of `x`."""
    return Arange(dense((x.shape[axis], *[1] * len(x.shape[axis:][1:])), int64, x._backend))()


class Slice(View):
    """What integers, slices and None select."""

    key: Basic

    def view(self, backend: Backend, x: Array) -> Array:
        # The ellipsis keeps a 0-d result an array.
        return x[(*[slice(*k) if type(k) is tuple else k for k in self.key], ...)]

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [Unslice(self, inputs[0].shape)(grad)]


class Diagonal(View):
    """The diagonal of the last two axes."""

    def view(self, backend: Backend, x: Array) -> Array:
        shape, strides = (*x.shape[:-2], min(x.shape[-2:])), (*x.strides[:-2], sum(x.strides[-2:]))
        return backend.xp.lib.stride_tricks.as_strided(x, shape, strides)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        (x,), places = inputs, positions_along(grad, -1)
        return [AddAt((x.ndim - 2, x.ndim - 1), "add_at", x.shape)(grad, places, places)]


class Unslice(Op):
    """Zeros of `shape`, with the operand in the place that a `Slice` reads."""

    read: Slice
    shape: Shape

    def infer(self, x: Layout) -> Layout:
        return x.like(self.shape)

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        place = Piece(1, outputs[0]).viewed(partial(self.read.view, backend))
        return sequence([(clearer(backend, outputs[0]), [1]), (copier(backend, inputs[0], place.layout), [0, place])])

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [self.read(grad)]


def along_axis(op: str, shape: Shape, axis: int, index: Operand) -> list[Operand]:
    """The index tensors with which `gather` reads."""
    if index.ndim != len(shape) or any(n > m for a, (n, m) in enumerate(zip(index.shape, shape)) if a != axis):
        raise ShapeError(f"{op}: an index of shape {index.shape} does not fit shape {shape} along dim {axis}")
    return [index if each == axis else positions_along(index, each) for each in range(index.ndim)]
