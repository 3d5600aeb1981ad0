"""The GPU target: lay a grid of threads over a kernel's domain, compile the kernel and launch it."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..backend.arrays import Array
from ..backend.cuda import CudaBackend
from ..backend.dtypes import FLOATS
from . import numpy_target
from .composites import expand
from .cuda_codegen import MOST_THREADS, NATIVE, Variant, generate, number_positions
from .kernel import Kernel
from .loops import CONTIGUOUS, PARTIAL, UNIFORM, Loops
from .program import Expr, Program, call
from .spec import Launch, Output, Spec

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
    loops: Loops, backend: CudaBackend, allocate: Callable[[Any, _Plan], list[Array]], share_rows: bool = False
) -> Launch:
    """Runs the kernel of `loops`, writing into the buffers that `allocate` makes unless it is given some."""
    program, widest = loops.spec.program, _widest_pack(loops)
    numbers, packed = number_positions(program), [x for x in loops.accesses if x.walk == CONTIGUOUS]
    sizes = tuple(map(np.int64, (loops.rows, loops.columns, *loops.sizes[1:-1], *itertools.chain(*loops.strides))))

    @cache
    def compiled(width: int) -> tuple[_Plan, Callable[..., None]]:
        plan = _plan(loops, width, share_rows)
        return plan, backend.function(generate(plan.variant))

    def run(args: Sequence[Any], out: Sequence[Array] | None) -> Sequence[Array]:
        # A view may start anywhere, which its strides do not tell. New arrays are always aligned.
        given = (*args, *(out or ()))
        starts = [given[x.position].data.ptr // x.dtype.itemsize for x in packed if x.position < len(given)]
        plan, function = compiled(math.gcd(widest, *starts))
        xp = backend.xp  # which also makes the GPU current
        out = out or allocate(xp, plan)
        arrays = [args[position] for position in program.arrays]
        function(plan.grid, plan.block, (*arrays, *out, *(float(args[position]) for position in numbers), *sizes))
        return out

    return run


def _in_stages(spec: Spec, backend: CudaBackend, args: Sequence[Any]) -> Launch:
    """For a few long rows: many blocks take the first reductions, and the rest of the program loads them."""
    first = spec.program.passes()[0]
    values: list[Expr] = []
    reductions = []
    for line, (op, lines, value, kind) in enumerate(spec.program.steps):
        values.append(Expr(op, tuple(values[arg] for arg in lines), value, kind))
        if line in first:
            reductions.append(values[line])
            values[line] = Expr("load", value=len(args) + first.index(line))
    rest = Kernel(replace(spec, program=Program([values[line] for line in spec.program.outputs])))
    totals = (Output((*spec.shape[:-1], 1), spec.dtype, wide=False),) * len(first)
    loops = Loops(replace(spec, program=Program(reductions), outputs=totals), args, None)
    merging = Program([call(x.op, Expr("load", value=index)) for index, x in enumerate(reductions)])

    def allocate(xp: Any, plan: _Plan) -> list[Array]:
        return [xp.empty((plan.grid[0], loops.rows), spec.dtype).T for _ in first]

    @cache
    def merge(blocks: int) -> Kernel:
        return Kernel(Spec(spec.name, merging, (loops.rows, blocks), spec.dtype, totals))

    run = _runner(loops, backend, allocate, share_rows=True)

    def launch(args: Sequence[Any], out: Sequence[Array] | None) -> Sequence[Array]:
        parts = run(args, None)
        return rest.run([*args, *merge(parts[0].shape[1]).run(parts)], out)

    return launch


def prepare(spec: Spec, backend: CudaBackend, args: Sequence[Any], out: Sequence[Array] | None) -> Launch:
    """The launch for arguments laid out like `args`."""
    if 0 in spec.shape:
        return numpy_target.prepare(spec, backend, args, out)
    loops = Loops(spec, args, out)
    if spec.program.passes() and loops.rows < _FEW_ROWS and loops.columns >= _LONG_ROW:
        return _in_stages(spec, backend, args)
    run = _runner(loops, backend, lambda xp, plan: loops.allocate(xp, plan.grid[1] * plan.block[1]))
    if out is not None or loops.is_direct:
        return run
    return lambda args, out: loops.finish(backend, run(args, None))


def source(spec: Spec, backend: CudaBackend, args: Sequence[Any]) -> str:
    """The CUDA C++ that `prepare` would compile for aligned arguments, if it takes one launch."""
    if 0 in spec.shape:
        return numpy_target.source(spec, backend, args)
    loops = Loops(spec, args, None)
    return generate(_plan(loops, _widest_pack(loops)).variant)
