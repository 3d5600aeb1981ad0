"""Sliding windows, and their adjoint. Pooling is these and a maximum or a sum."""

import itertools
import math
import operator
from collections.abc import Callable
from functools import partial
from types import ModuleType

import numpy as np

from ..engine.node import Kept, Needs
from ..engine.op import Inputs, Op, View
from ..engine.operand import Operand
from ..kernels import kernel
from ..kernels.copies import clearer, copier
from ..kernels.cpu import short_rows
from ..runtime.arrays import Array, Backend, Launch, Layout, Shape
from ..runtime.checks import ShapeError
from ..runtime.dtypes import FLOATS, compute_dtype
from ..runtime.jobs import Dispatch, Piece, sequence
from .fused import PRIMITIVE_OPS
from .shape import Copy, Grads

_SHORTEST_ROW = 8  # below this, a kernel spends its time on finding rows


def moving(backend: Backend, source: Piece, place: Piece, adds: bool = False) -> Dispatch:
    """The step that copies or adds an array to a place of the same shape."""
    x, out = source.layout, place.layout
    is_native = x.dtype == out.dtype and x.dtype in FLOATS and kernel.compiles_for(backend, ())
    if is_native and (jobs := short_rows.prepare(x, out, adds)):
        return jobs, [source, place]
    if adds:
        return PRIMITIVE_OPS["add"].prepare(backend, (x, out), (out,)), [source, place, place]
    return copier(backend, x, out), [source, place]


class CopyWindows(Copy):
    """A contiguous copy that is quick for short rows, but that `compile` cannot fuse."""

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return moving(backend, Piece(0, inputs[0]), Piece(1, outputs[0]))[0]


class Windows(View):
    """Each of `axes` counts the windows along it, and a new axis at the end goes through the elements of one."""

    axes: tuple[int, ...]
    sizes: Shape
    strides: Shape
    dilations: Shape

    def view(self, backend: Backend, x: Array) -> Array:
        return self.of(backend.xp, x)

    def of(self, xp: ModuleType, x: Array) -> Array:
        """The view, made with an array library."""
        shape, steps = list(x.shape), list(x.strides)
        for axis, size, stride, dilation in zip(self.axes, self.sizes, self.strides, self.dilations):
            room = shape[axis] - dilation * (size - 1) - 1
            if room < 0 or size < 0 or min(stride, dilation) < 1:
                raise ShapeError(
                    f"windows of size {self.sizes}, stride {self.strides} and dilation {self.dilations} "
                    f"do not fit the axes {self.axes} of shape {x.shape}"
                )
            shape.append(size)
            steps.append(steps[axis] * dilation)
            shape[axis], steps[axis] = room // stride + 1, steps[axis] * stride
        return xp.lib.stride_tricks.as_strided(x, tuple(shape), tuple(steps))

    def passes(self) -> list[Callable[[Array], Array]]:
        """Functions that select parts of the view, within each of which no two elements share a place."""
        apart = [stride // math.gcd(stride, dilation) for stride, dilation in zip(self.strides, self.dilations)]
        if min(apart[-1], self.sizes[-1]) < _SHORTEST_ROW:
            apart[-1] = 1
        parts = [[slice(start, start + n) for start in range(0, size, n)] for size, n in zip(self.sizes, apart)]
        return [operator.itemgetter((..., *key)) for key in itertools.product(*parts)]

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [Fold(self, inputs[0].shape)(grad).to(grad.dtype)]


class Fold(Op):
    """Zeros of `shape`, with each element of the operand added where `windows` reads it. Halves give float32."""

    windows: Windows
    shape: Shape

    def infer(self, x: Layout) -> Layout:
        return x.like(self.shape, compute_dtype(x.dtype))

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        (x,), (out,), of = inputs, outputs, self.windows
        overlaps = any(step <= gap * (size - 1) for size, step, gap in zip(of.sizes, of.strides, of.dilations))
        spread = Piece(1, out).viewed(partial(of.of, np))
        steps = [moving(backend, Piece(0, x).viewed(part), spread.viewed(part), overlaps) for part in of.passes()]
        return sequence([(clearer(backend, out), [1]), *steps])

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [self.windows(grad.to(inputs[0].dtype))]
