"""Reduce broadcast and strided operands to the fewest loops that visit them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backend.arrays import Array, Shape
from ..backend.dtypes import DType
from .program import REDUCTIONS
from .spec import Spec

_ROW_OPS = REDUCTIONS | {"column", "columns"}


class Layout(NamedTuple):
    """Nested loops, the innermost last, and each array's stride in bytes along each of them."""

    sizes: Shape
    strides: tuple[Shape, ...]


def broadcast_strides(shape: Shape, strides: Shape, domain: Shape) -> Shape:
    """The strides with which an array is read over `domain`."""
    own = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides))
    return ((0,) * len(domain) + own)[len(own) :]


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int]) -> Shape:
    """The strides of a gapless array whose axes lie in memory in `order`, outermost first."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def works_on_rows(spec: Spec) -> bool:
    """Whether the last axis has a meaning of its own, and so must stay the innermost loop."""
    return bool(spec.program.ops & _ROW_OPS) or any(
        spec.natural_shape(output) != spec.shape or spec.is_summed(output) for output in spec.outputs
    )


def memory_order(spec: Spec, arrays: Sequence[Array]) -> list[int]:
    """The order of axes for the loops and the results. As in PyTorch, they follow a transposed operand."""
    axes = list(range(len(spec.shape)))
    if works_on_rows(spec) or "position" in spec.program.ops or "uniform" in spec.program.ops:
        return axes
    if any(output.shape != spec.shape for output in spec.outputs):
        return axes
    long = [axis for axis in axes if spec.shape[axis] > 1]
    for array in arrays:
        strides = broadcast_strides(array.shape, array.strides, spec.shape)
        if all(strides[axis] for axis in long):
            ranked = iter(sorted(long, key=lambda axis: -abs(strides[axis])))
            return [next(ranked) if axis in long else axis for axis in axes]
    return axes


def collapse(spec: Spec, strides: Sequence[Shape], order: Sequence[int]) -> Layout:
    """Drop axes of length one, and merge neighbours that every array steps through evenly."""
    pinned = order[-1:] if works_on_rows(spec) else []
    loops: list[tuple[int, list[int]]] = []
    for axis in order:
        size, steps = spec.shape[axis], [each[axis] for each in strides]
        if axis not in pinned:
            if size == 1:
                continue
            if loops and loops[-1][1] == [step * size for step in steps]:
                size *= loops.pop()[0]
        loops.append((size, steps))
    loops = loops or [(math.prod(spec.shape), [0] * len(strides))]
    return Layout(tuple(size for size, _ in loops), tuple(zip(*(steps for _, steps in loops))))


def empty(xp: Any, shape: Shape, dtype: DType, order: Sequence[int]) -> Array:
    """A new array whose axes lie in memory in `order`."""
    if list(order) == sorted(order):
        return xp.empty(shape, dtype)
    back = sorted(range(len(order)), key=order.__getitem__)
    return xp.empty([shape[axis] for axis in order], dtype).transpose(back)
