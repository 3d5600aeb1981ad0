"""The loops of one compiled launch, and the buffers that they write. Shared by the compiled targets."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..backend.arrays import Array, Backend
from ..backend.dtypes import DType
from . import layout
from .numpy_target import sum_to
from .spec import Output, Spec

# How an array is visited along the innermost loop.
UNIFORM, CONTIGUOUS, STRIDED = "uniform", "contiguous", "strided"
#: An output that gets one row of partial sums from each block of rows.
PARTIAL = "partial"


class Access(NamedTuple):
    """An array as generated code sees it: its place among arguments and outputs, its dtype and its walk."""

    position: int
    dtype: DType
    walk: str


class Loops:
    """`rows` by `columns` elements. A row's number is unravelled over `sizes[:-1]` to find its address.

    `accesses` and `strides` list the arrays that the program loads, then the outputs. A column sum
    is taken in `blocks` parts; any other summed output is written whole and summed afterwards.
    """

    def __init__(self, spec: Spec, args: Sequence[Any], out: Sequence[Array] | None) -> None:
        self.spec = spec
        arrays = [args[position] for position in spec.program.arrays]
        self.order = layout.memory_order(spec, [*(out or ()), *arrays])
        strides = [layout.broadcast_strides(array.shape, array.strides, spec.shape) for array in arrays]
        dtypes = [array.dtype for array in arrays]
        for index, output in enumerate(spec.outputs):
            dtypes.append(spec.dtype if spec.is_summed(output) else output.dtype)
            shape = spec.shape[-1:] if spec.is_column_sum(output) else spec.natural_shape(output)
            order = self.order if len(shape) == len(spec.shape) else [0]
            own = out[index].strides if out else layout.dense_strides(shape, dtypes[-1].itemsize, order)
            strides.append(layout.broadcast_strides(shape, own, spec.shape))
        self.sizes, self.strides = layout.collapse(spec, strides, self.order)
        self.rows, self.columns = math.prod(self.sizes[:-1]), self.sizes[-1]
        walks = [
            UNIFORM if steps[-1] == 0 else CONTIGUOUS if steps[-1] == dtype.itemsize else STRIDED
            for steps, dtype in zip(self.strides, dtypes)
        ]
        for index, output in enumerate(spec.outputs, len(arrays)):
            if spec.is_column_sum(output):
                walks[index] = PARTIAL
        positions = [*spec.program.arrays, *range(len(args), len(args) + len(spec.outputs))]
        self.accesses = tuple(map(Access, positions, dtypes, walks))

    @property
    def is_direct(self) -> bool:
        """Whether the outputs are plain new arrays that need no finishing."""
        return self.order == sorted(self.order) and not any(map(self.spec.is_summed, self.spec.outputs))

    def allocate(self, xp: Any, blocks: int) -> list[Array]:
        """The buffers for the kernel to write."""
        spec = self.spec
        buffers = []
        for output in spec.outputs:
            if spec.is_column_sum(output):
                buffers.append(xp.zeros((blocks, self.columns), spec.dtype))
            elif spec.is_summed(output):
                buffers.append(xp.empty(spec.natural_shape(output), spec.dtype))
            else:
                buffers.append(layout.empty(xp, output.shape, output.dtype, self.order))
        return buffers

    def finish(self, backend: Backend, buffers: Sequence[Array]) -> list[Array]:
        """The outputs, from the buffers that the kernel wrote."""
        return [
            self._summed(backend, buffer, output) if self.spec.is_summed(output) else buffer
            for buffer, output in zip(buffers, self.spec.outputs)
        ]

    def _summed(self, backend: Backend, buffer: Array, output: Output) -> Array:
        return backend.cast(sum_to(backend.xp, buffer, output.shape), output.dtype)
