"""Sliding windows, and their adjoint. Convolution and pooling are these and a product or a maximum."""

import itertools
import math
import operator
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from ..engine.node import Kept, Needs
from ..engine.op import Inputs, Op, View
from ..engine.operand import Operand
from ..kernels.copies import clearer, copier
from ..runtime.arrays import Array, Backend, Launch, Layout, Shape
from ..runtime.checks import ShapeError
from ..runtime.dtypes import compute_dtype
from ..runtime.jobs import Dispatch, Piece, sequence
from .fused import PRIMITIVE_OPS
from .shape import Grads

_SHORTEST_ROW = 8  # below this, a kernel spends its time on finding rows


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

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [Fold(self, inputs[0].shape)(grad).to(grad.dtype)]


class Fold(Op):
    """Zeros of `shape`, with each element of the operand added where `windows` reads it. Halves give float32."""

    windows: Windows
    shape: Shape

    def infer(self, x: Layout) -> Layout:
        return x.like(self.shape, compute_dtype(x.dtype))

    def _passes(self) -> list[tuple[Any, ...]]:
        """Keys for parts of the windows, within each of which no two elements share a place."""
        of = self.windows
        apart = [stride // math.gcd(stride, dilation) for stride, dilation in zip(of.strides, of.dilations)]
        if min(apart[-1], of.sizes[-1]) < _SHORTEST_ROW:
            apart[-1] = 1
        parts = [[slice(start, start + n) for start in range(0, size, n)] for size, n in zip(of.sizes, apart)]
        return [(..., *key) for key in itertools.product(*parts)]

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        (x,), (out,), of = inputs, outputs, self.windows
        overlaps = any(step <= gap * (size - 1) for size, step, gap in zip(of.sizes, of.strides, of.dilations))
        spread = Piece(1, out).viewed(partial(of.of, np))
        steps: list[Dispatch] = [(clearer(backend, out), [1])]
        for part in map(operator.itemgetter, self._passes()):
            source, place = Piece(0, x).viewed(part), spread.viewed(part)
            if overlaps:
                add = PRIMITIVE_OPS["add"].prepare(backend, (source.layout, place.layout), (place.layout,))
                steps.append((add, [source, place, place]))
            else:
                steps.append((copier(backend, source.layout, place.layout), [source, place]))
        return sequence(steps)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [self.windows(grad.to(inputs[0].dtype))]
