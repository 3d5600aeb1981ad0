"""Ordinary kernels, run by a product or by attention on a tile of their domain while it is in the cache.

The job calls `code(plan, args, first_row, last_row, first_column, last_column)`. Rows and columns are those of the
whole domain, so operands in memory and dropout's positions need no care. For a buffer that holds only the tile, the
job passes the address at which the whole domain would start.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ...runtime import jit
from ...runtime.arrays import Layout, Shape, dense_strides
from ...runtime.dtypes import DType
from ..composites import expand
from ..loops import CONTIGUOUS, STRIDED, UNIFORM, Access, broadcast_strides, merged_axes
from ..program import Program
from .codegen import Variant, generate
from .routines import Processor, Routine, Word


class Array(NamedTuple):
    """An argument or an output, with its strides over the domain."""

    dtype: DType
    strides: Shape

    @classmethod
    def of(cls, x: Layout, shape: Shape) -> "Array":
        return cls(x.dtype, broadcast_strides(x.shape, x.strides, shape))

    @classmethod
    def buffer(cls, dtype: DType, shape: Shape, down: int, across: int) -> "Array":
        return cls(dtype, (*dense_strides(shape[:-1], down, range(len(shape) - 1)), across))


@lru_cache(maxsize=256)
def _compile(variant: Variant) -> jit.Code:
    return jit.compile_ir(generate(variant, "kernel"), "kernel")[0]


def tile_kernel(program: Program, dtype: DType, shape: Shape, arrays: Sequence[Array], outs: Sequence[int]) -> Shape:
    """The address of the code, and then its plan. The outputs are those of `arrays` at the positions `outs`."""
    program, positions = expand(program, dtype), (*program.arrays, *outs)
    used = [arrays[position] for position in positions]
    outer = merged_axes(shape, [x.strides for x in used], range(len(shape) - 1)) or [(1, [0] * len(used))]
    walks = [{0: UNIFORM, x.dtype.itemsize: CONTIGUOUS}.get(x.strides[-1], STRIDED) for x in used]
    lanes = 4 * Processor.this().lanes // dtype.itemsize
    variant = Variant(
        program,
        dtype,
        tuple(map(Access, positions, [x.dtype for x in used], walks)),
        outer_loops=len(outer),
        lanes=lanes if shape[-1] <= lanes else 2 * lanes,
        short_rows=True,
        flush_denormals="sse" in jit.cpu_features() and "pow2" in program.ops,
        on_tiles=True,
    )
    sizes, *strides = zip(*((size, *steps) for size, steps in outer))
    steps = itertools.chain(*((*down, x.strides[-1]) for down, x in zip(strides, used)))
    return _compile(variant), math.prod(shape[:-1]), shape[-1], 0, 0, 0, *sizes, *steps


def run_on_tile(ir: Routine, kernel: Word, args: Word, top: Word, rows: Word, left: Word, columns: Word) -> None:
    """Call the kernel whose `tile_kernel` words are at an address."""
    ir.call(ir.words(kernel, 1)[0], kernel + 8, args, top, top + rows, left, left + columns)
