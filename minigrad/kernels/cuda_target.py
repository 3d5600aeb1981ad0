"""The GPU target: lay a grid of threads over a kernel's domain, compile the kernel and launch it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from ..backend.arrays import Array, Launch, Layout, dense
from ..backend.cuda import CudaBackend
from ..backend.dtypes import FLOATS
from .composites import expand
from .cuda_codegen import MOST_THREADS, NATIVE, Variant, generate, number_positions
from .loops import CONTIGUOUS, PARTIAL, UNIFORM, Loops
from .numpy_target import sum_to
from .program import Expr, Program, call
from .spec import Output, Spec

# The grid does not depend on the GPU, so neither does the order of a sum.
_WARP, _BLOCK_THREADS, _PACK_BYTES = 32, 256, 16
_GRID_THREADS = 1 << 21
_SUMMING_THREADS = 1 << 17  # about what a large GPU runs at once; each leaves a partial result to be added up
_FEW_ROWS, _LONG_ROW = 128, 1 << 15  # one block for each of these rows would leave the GPU idle


class _Plan(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _plan(loops: Loops, width: int, share_rows: bool = False) -> _Plan:
    """The code and the grid for packs of `width`. With `share_rows`, several blocks reduce each row."""
    spec, packs = loops.spec, loops.columns // width
    walks = [access.walk for access in loops.accesses[-len(spec.outputs) :]]
    block_per_row = (bool(spec.program.passes()) or UNIFORM in walks) and not share_rows
    most = MOST_THREADS if block_per_row else _BLOCK_THREADS
    along = _power_of_two(packs) if packs <= _WARP else min(-(-packs // _WARP) * _WARP, most)
    across = max(min(_BLOCK_THREADS // along, _power_of_two(loops.rows)), -(-_WARP // along))

    blocks = (_SUMMING_THREADS if PARTIAL in walks or share_rows else _GRID_THREADS) // (along * across)
    grid_along = 1 if block_per_row else -(-packs // along)
    # Column sums stay in registers if a thread never moves along the row.
    one_pack = packs <= along if block_per_row else PARTIAL in walks
    if not one_pack:
        grid_along = min(grid_along, blocks // loops.rows if share_rows else blocks)
    grid_across = max(1, min(-(-loops.rows // across), blocks // grid_along))
    program = expand(spec.program, spec.dtype, NATIVE)
    variant = Variant(program, spec.dtype, loops.accesses, len(loops.sizes) - 1, width, one_pack)
    return _Plan(variant, (grid_along, grid_across), (along, across))


def _widest_pack(loops: Loops) -> int:
    """16 bytes of the narrowest float, or as much of that as keeps every row's packs whole and aligned."""
    packed = [(x.dtype, steps) for x, steps in zip(loops.accesses, loops.strides) if x.walk == CONTIGUOUS]
    narrowest = min((dtype.itemsize for dtype, _ in packed if dtype in FLOATS), default=loops.spec.dtype.itemsize)
    starts = [step // dtype.itemsize for dtype, steps in packed for step in steps[:-1]]
    return math.gcd(_PACK_BYTES // narrowest, loops.columns, *starts)


def _runner(
    loops: Loops, backend: CudaBackend, share_rows: bool = False
) -> Callable[[Sequence[Array], Callable[[_Plan], Sequence[Array]]], Sequence[Array]]:
    """Runs the kernel of `loops`. Its grid depends on the arrays that it is given, and its buffers on the grid."""
    program, widest = loops.spec.program, _widest_pack(loops)
    numbers, packed = number_positions(program), [x for x in loops.accesses if x.walk == CONTIGUOUS]
    sizes = tuple(map(np.int64, (loops.rows, loops.columns, *loops.sizes[1:-1], *itertools.chain(*loops.strides))))

    @cache
    def compiled(width: int) -> tuple[_Plan, Callable[..., None]]:
        plan = _plan(loops, width, share_rows)
        return plan, backend.function(generate(plan.variant))

    def run(given: Sequence[Array], complete: Callable[[_Plan], Sequence[Array]]) -> Sequence[Array]:
        # A view may start anywhere, which its strides do not tell. New arrays are always aligned.
        starts = [given[x.position].data.ptr // x.dtype.itemsize for x in packed if x.position < len(given)]
        plan, function = compiled(math.gcd(widest, *starts))
        backend.select()
        operands = complete(plan)
        arrays = [operands[x.position] for x in loops.accesses]
        function(plan.grid, plan.block, (*arrays, *(float(operands[position]) for position in numbers), *sizes))
        return operands

    return run


def _in_stages(spec: Spec, backend: CudaBackend, args: Sequence[Layout], outs: Sequence[Layout]) -> Launch:
    """For a few long rows: many blocks take the first reductions, and the rest of the program loads them."""
    first = spec.program.passes()[0]
    values: list[Expr] = []
    reductions = []
    for line, (op, lines, value, kind) in enumerate(spec.program.steps):
        values.append(Expr(op, tuple(values[arg] for arg in lines), value, kind))
        if line in first:
            reductions.append(values[line])
            values[line] = Expr("load", value=len(args) + first.index(line))
    total = dense((*spec.shape[:-1], 1), spec.dtype, backend)
    totals, outputs = [total] * len(first), (Output(total.shape, spec.dtype, wide=False),) * len(first)
    remainder = replace(spec, program=Program([values[line] for line in spec.program.outputs]))
    rest = prepare(remainder, backend, [*args, *totals], outs)
    loops = Loops(replace(spec, program=Program(reductions), outputs=outputs), args, totals)
    merging = Program([call(x.op, Expr("load", value=index)) for index, x in enumerate(reductions)])
    run = _runner(loops, backend, share_rows=True)

    @cache
    def stage(blocks: int) -> tuple[Callable[[], Array], Launch]:
        """How to make an array of each block's results, and how to merge those."""
        part, merged = total.like((loops.rows, blocks), order=(1, 0)), total.like((loops.rows, 1))
        merge = Spec(merging, part.shape, spec.dtype, outputs)
        return part.allocator(), prepare(merge, backend, [part] * len(first), [merged] * len(first))

    def launch(operands: tuple[Array, ...]) -> None:
        given = operands[: len(args)]
        parts = run(given, lambda plan: [*given, *(stage(plan.grid[0])[0]() for _ in first)])[len(args) :]
        merged = [total.allocator()() for _ in first]
        stage(parts[0].shape[1])[1]((*parts, *merged))
        rest((*given, *merged, *operands[len(args) :]))

    return launch


def prepare(spec: Spec, backend: CudaBackend, args: Sequence[Layout], outs: Sequence[Layout]) -> Launch:
    """The launch for arguments and outputs of these layouts."""
    loops = Loops(spec, args, outs)
    if spec.program.passes() and loops.rows < _FEW_ROWS and loops.columns >= _LONG_ROW:
        return _in_stages(spec, backend, args, outs)
    run = _runner(loops, backend)

    def launch(operands: tuple[Array, ...]) -> None:
        def with_buffers(plan: _Plan) -> list[Array]:
            buffers = list(operands)
            for place, output in loops.summed.items():
                make = backend.xp.zeros if spec.is_column_sum(output) else backend.xp.empty
                buffers[place] = make(loops.buffer_shape(place, plan.grid[1] * plan.block[1]), spec.dtype)
            return buffers

        buffers = run(operands, with_buffers)
        for place, output in loops.summed.items():
            operands[place][...] = sum_to(backend.xp, buffers[place], output.shape).reshape(operands[place].shape)

    return launch


def source(spec: Spec, backend: CudaBackend, args: Sequence[Layout], outs: Sequence[Layout]) -> str:
    """The CUDA C++ that `prepare` would compile for aligned arguments, if it takes one launch."""
    loops = Loops(spec, args, outs)
    return generate(_plan(loops, _widest_pack(loops)).variant)
