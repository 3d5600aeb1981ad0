"""The fewest loops that visit broadcast and strided operands, and the buffers that they write."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..runtime.arrays import Layout, Shape, dense_strides
from ..runtime.dtypes import DType
from .program import REDUCTIONS, SCANS
from .spec import Spec

# How an array is visited along the innermost loop.
UNIFORM, CONTIGUOUS, STRIDED = "uniform", "contiguous", "strided"
#: An output that gets one row of partial sums from each block of rows.
PARTIAL = "partial"
_ROW_OPS = REDUCTIONS | SCANS | {"column", "columns"}


class Access(NamedTuple):
    """An array as generated code sees it: its place among arguments and outputs, its dtype and its walk."""

    position: int
    dtype: DType
    walk: str


def walk_of(stride: int, dtype: DType) -> str:
    """How an array with this stride along the innermost loop is visited."""
    return UNIFORM if stride == 0 else CONTIGUOUS if stride == dtype.itemsize else STRIDED


def broadcast_strides(shape: Shape, strides: Shape, domain: Shape) -> Shape:
    """The strides with which an array is read over `domain`."""
    own = tuple([0 if size == 1 else stride for size, stride in zip(shape, strides)])
    return ((0,) * len(domain) + own)[len(own) :]


def works_on_rows(spec: Spec) -> bool:
    """Whether the last axis has a meaning of its own, and so must stay the innermost loop."""
    return bool(spec.program.ops & _ROW_OPS) or any(
        spec.natural_shape(output) != spec.shape or spec.is_summed(output) for output in spec.outputs
    )


def memory_order(spec: Spec, arrays: Sequence[Layout]) -> list[int]:
    """The order of axes for the loops and the results. As in PyTorch, they follow a transposed operand."""
    axes = list(range(len(spec.shape)))
    if not arrays or (arrays[0].contiguous and arrays[0].shape == spec.shape) or works_on_rows(spec):
        return axes
    if spec.program.ops & {"position", "uniform"} or any(output.shape != spec.shape for output in spec.outputs):
        return axes
    long = [axis for axis in axes if spec.shape[axis] > 1]
    for array in arrays:
        strides = broadcast_strides(array.shape, array.strides, spec.shape)
        if all(strides[axis] for axis in long):
            ranked = iter(sorted(long, key=lambda axis: -abs(strides[axis])))
            return [next(ranked) if axis in long else axis for axis in axes]
    return axes


def merged_axes(shape: Shape, strides: Sequence[Shape], order: Iterable[int]) -> list[tuple[int, list[int]]]:
    """The sizes and strides of the axes in `order`, less those of length one.

    Neighbours that every array steps through evenly become one.
    """
    loops: list[tuple[int, list[int]]] = []
    for axis in order:
        size, steps = shape[axis], [each[axis] for each in strides]
        if size != 1:
            if loops and loops[-1][1] == [step * size for step in steps]:
                size *= loops.pop()[0]
            loops.append((size, steps))
    return loops


def _collapse(spec: Spec, strides: Sequence[Shape], order: Sequence[int]) -> tuple[Shape, tuple[Shape, ...]]:
    pinned = order[-1:] if works_on_rows(spec) else []
    loops = merged_axes(spec.shape, strides, order[: len(order) - len(pinned)])
    loops += [(spec.shape[axis], [each[axis] for each in strides]) for axis in pinned]
    loops = loops or [(math.prod(spec.shape), [0] * len(strides))]
    return tuple(size for size, _ in loops), tuple(zip(*(steps for _, steps in loops)))


class Loops:
    """`rows` by `columns` elements. A row's number is unravelled over `sizes[:-1]` to find its address.

    `accesses` and `strides` list the arrays that the program loads, then the outputs. A column sum
    is taken in `blocks` parts; any other summed output is written whole and summed afterwards.
    """

    def __init__(self, spec: Spec, args: Sequence[Layout], outs: Sequence[Layout]) -> None:
        self.spec = spec
        arrays = [args[position] for position in spec.program.arrays]
        strides = [broadcast_strides(array.shape, array.strides, spec.shape) for array in arrays]
        dtypes = [array.dtype for array in arrays]
        #: The outputs that the kernel cannot write as they are, by their place in a launch's tuple.
        self.summed = {place: each for place, each in enumerate(spec.outputs, len(args)) if spec.is_summed(each)}
        for output, out in zip(spec.outputs, outs):
            shape, dtype, own = out.shape, out.dtype, out.strides
            if spec.is_summed(output):
                shape, dtype = spec.shape[-1:] if spec.is_column_sum(output) else spec.natural_shape(output), spec.dtype
                own = dense_strides(shape, dtype.itemsize, range(len(shape)))
            dtypes.append(dtype)
            strides.append(broadcast_strides(shape, own, spec.shape))
        self.sizes, self.strides = _collapse(spec, strides, memory_order(spec, [*outs, *arrays]))
        self.rows, self.columns = math.prod(self.sizes[:-1]), self.sizes[-1]
        walks = [walk_of(steps[-1], dtype) for steps, dtype in zip(self.strides, dtypes)]
        for index, output in enumerate(spec.outputs, len(arrays)):
            if spec.is_column_sum(output):
                walks[index] = PARTIAL
        positions = [*spec.program.arrays, *range(len(args), len(args) + len(spec.outputs))]
        self.accesses = tuple(map(Access, positions, dtypes, walks))

    def buffer_shape(self, place: int, blocks: int) -> Shape:
        """What the kernel writes in the place of a summed output."""
        output = self.summed[place]
        return (blocks, self.columns) if self.spec.is_column_sum(output) else self.spec.natural_shape(output)
