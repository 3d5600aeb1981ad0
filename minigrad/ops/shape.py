"""Ops that fill, copy, rearrange or sum elements. Other ops' gradients are mostly made of these."""

import itertools
import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial

from ..engine.node import Arg, Kept, Needs
from ..engine.op import Inputs, Op, View, apply
from ..engine.operand import Operand
from ..kernels import reductions
from ..kernels.copies import copier
from ..runtime.arrays import Array, Backend, Launch, Layout, Shape, dense, make_layout, reshaped
from ..runtime.checks import Dims, ShapeError, axes_of, axis_of
from ..runtime.dtypes import FLOATS, DType, int64
from ..runtime.jobs import Dispatch, Piece, sequence

Grads = Sequence[Operand | None]


class Full(Op):
    """A new tensor, filled with the argument if there is one."""

    layout: Layout

    def infer(self, *number: Layout) -> Layout:
        return self.layout

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return copier(backend, *inputs, *outputs) if inputs else lambda arrays: None


class Copy(Op):
    """A contiguous copy; or one in another `dtype`, whose axes lie in memory as the original's do."""

    dtype: DType | None = None

    @property
    def name(self) -> str:
        return "clone" if self.dtype is None else "cast"

    def infer(self, x: Layout) -> Layout:
        return x.like(dtype=self.dtype, order=() if self.dtype is None or x.contiguous else x.order)

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return copier(backend, *inputs, *outputs)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [grad.to(inputs[0].dtype)]


class Move(Op):
    """A copy on another device."""

    to: Backend | None

    def infer(self, x: Layout) -> Layout:
        return dense(x.shape, x.dtype, self.to)

    def can_raise(self, inputs: Inputs) -> bool:
        return inputs[0].backend is not None and inputs[0].backend.defers_errors

    def run(self, backend: Backend, out: Array, x: Array) -> None:
        assert self.to is not None
        self.to.receive(out, backend.to_host(x))

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [Move(inputs[0].backend)(grad)]


class Reshape(View):
    """The same elements in another shape, which the strides must allow: see `reshape`."""

    shape: Shape

    def view(self, backend: Backend, x: Array) -> Array:
        return x.reshape(self.shape)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [reshape(grad, inputs[0].shape)]


@lru_cache(maxsize=1024)
def _reshaping(x: Layout, wanted: Shape) -> tuple[Reshape, bool]:
    """The op for a shape in which one size may be -1, and whether the strides allow it."""
    known = -math.prod(wanted)
    shape = tuple(x.size // known if n == -1 else n for n in wanted) if wanted.count(-1) == 1 and known else wanted
    if min(shape, default=0) < 0 or math.prod(shape) != x.size:
        raise ShapeError(f"reshape: cannot fit shape {x.shape} ({x.size} elements) into {wanted}")
    return Reshape(shape), x.contiguous or reshaped(x, shape) is not None


def reshape(x: Operand, shape: Shape, must_view: bool = False) -> Arg:
    """A view in another shape where the strides allow one, else a copy."""
    op, is_view = _reshaping(x._layout, shape)
    if must_view and not is_view:
        raise ShapeError(f"view: the strides of shape {x.shape} do not allow {shape}; use reshape")
    return apply(op, (x if is_view else Copy()(x),))


class Permute(View):
    """The axes in another order."""

    axes: tuple[int, ...]

    def view(self, backend: Backend, x: Array) -> Array:
        return x.transpose(self.axes)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [Permute(tuple(map(self.axes.index, range(len(self.axes)))))(grad)]


@lru_cache(maxsize=256)
def _swap(ndim: int, first: int, second: int) -> Permute:
    first, second = axis_of("transpose", first, ndim), axis_of("transpose", second, ndim)
    return Permute(tuple({first: second, second: first}.get(axis, axis) for axis in range(ndim)))


def swap_axes(x: Operand, first: int = -2, second: int = -1) -> Arg:
    """A view with two axes exchanged."""
    return apply(_swap(len(x._layout.shape), first, second), (x,))


class Expand(View):
    """The axes of length one repeated, and new ones in front, to give `shape`."""

    shape: Shape

    def view(self, backend: Backend, x: Array) -> Array:
        return x.reshape(self.shape) if math.prod(self.shape) == x.size > 0 else backend.xp.broadcast_to(x, self.shape)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [unbroadcast(grad, inputs[0].shape)]


class Sum(Op):
    """The sum over the axes along which the shape `kept` broadcasts to the operand's, in the shape `result`."""

    kept: Shape
    result: Shape
    #: Divides the sum while it is a float64, so that a mean which fits does not overflow on its way.
    divisor: int = 1

    @property
    def name(self) -> str:
        return "sum" if self.divisor == 1 else "mean"

    def infer(self, x: Layout) -> Layout:
        return x.like(self.result, x.dtype if x.dtype in FLOATS else int64)

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return reductions.summation(backend, inputs[0], outputs[0], self.kept, self.divisor)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        grad = grad if self.divisor == 1 else grad / self.divisor
        broadcasts = self.kept[len(self.kept) - len(self.result) :] == self.result
        return [Expand(inputs[0].shape)(grad if broadcasts else reshape(grad, self.kept))]


@lru_cache(maxsize=1024)
def summing(name: str, shape: Shape, dim: Dims, keepdim: bool) -> Sum:
    """The sum over `dim`, which must not be a list, or if that is its name the "mean"."""
    axes = axes_of(name, dim, len(shape))
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    result = kept if keepdim else tuple(size for axis, size in enumerate(shape) if axis not in axes)
    return Sum(kept, result, math.prod(shape[axis] for axis in axes) if name == "mean" else 1)


def unbroadcast(grad: Operand, shape: Shape) -> Operand:
    """The gradient of an operand of `shape` that was broadcast to the shape of `grad`."""
    return grad if grad._layout.shape == shape else apply(Sum(shape, shape), (grad,))


class Cat(Op):
    """Operands of one dtype, joined along an axis."""

    axis: int

    def infer(self, *inputs: Layout) -> Layout:
        others = {(x.ndim, x.shape[: self.axis], x.shape[self.axis + 1 :]) for x in inputs}
        ndim, before, after = others.pop()
        if others or not ndim:
            shapes = ", ".join(str(x.shape) for x in inputs)
            raise ShapeError(f"cat: shapes {shapes} must have dim {self.axis} and agree in all the others")
        return inputs[0].like((*before, sum(x.shape[self.axis] for x in inputs), *after))

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        (out,), steps, start = outputs, list[Dispatch](), 0
        copy = cache(partial(copier, backend))
        for position, x in enumerate(inputs):
            piece = Piece(len(inputs), make_layout(x.shape, x.dtype, out.strides, backend, True), start)
            steps += [(copy(x, piece.layout), (position, piece))] if x.size else []
            start += x.shape[self.axis] * out.strides[self.axis]
        return sequence(steps, independent=True)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return Split(self.axis, tuple(x.shape[self.axis] for x in inputs))(grad)


class Split(View):
    """Consecutive pieces along an axis."""

    axis: int
    sizes: tuple[int, ...]

    def view(self, backend: Backend, x: Array) -> tuple[Array, ...]:
        bounds = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        return tuple(x[(slice(None),) * self.axis + (slice(start, stop),)] for start, stop in bounds)

    def vjp(self, grad: Grads, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        (x,), axis = inputs, self.axis
        pieces = [
            Full(x.like((*x.shape[:axis], size, *x.shape[axis + 1 :])))(0.0) if each is None else each
            for each, size in zip(grad, self.sizes)
        ]
        return [Cat(axis)(*pieces)]
