"""The GPU target: lay a grid of threads over a kernel's domain, and finish its sums with further kernels.

A few very long rows, as in `x.sum()`, are shared among many blocks.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...runtime.arrays import Launch, Layout, dense
from ...runtime.cuda import CudaBackend
from ...runtime.cuda_jobs import ARRAY, MOST_THREADS, PACK_BYTES, PACKED, KernelJob
from ...runtime.dtypes import FLOATS, int64
from ...runtime.jobs import Dispatch, Jobs, sequence
from ..composites import expand
from ..loops import CONTIGUOUS, PARTIAL, STRIDED, UNIFORM, Loops
from ..numpy_target import negative_power, zero_divisor
from ..program import WHOLE, Expr, Program
from ..spec import KernelJobs, Output, Spec
from ..sums import summation
from .codegen import NATIVE, Variant, generate, may_fail, number_kinds

# The grid does not depend on the GPU, so neither does the order of a sum.
_WARP, _BLOCK_THREADS = 32, 256
_GRID_THREADS = 1 << 21
_SUMMING_THREADS = 1 << 17  # about what a large GPU runs at once; each leaves a partial result to be added up
_FEW_BLOCKS, _LONG_SHARE = 128, 64  # fewer blocks, with that many elements for each thread, would leave the GPU idle
_STRIDED_THREADS = 64  # the most along a strided row, so that a block holds enough rows to use up what it fetches


class _Plan(NamedTuple):
    variant: Variant
    grid: tuple[int, int]
    block: tuple[int, int]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _block(loops: Loops, packs: int, block_per_row: bool) -> tuple[int, int]:
    """The threads of a block along a row, and its rows."""
    moving = [(x, steps) for x, steps in zip(loops.accesses, loops.strides) if x.walk != UNIFORM]
    interleaved = loops.rows > 1 and all(x.walk == STRIDED and abs(step[-2]) < abs(step[-1]) for x, step in moving)
    if block_per_row and moving and interleaved:
        along = _power_of_two(min(packs, _STRIDED_THREADS, -(-_SUMMING_THREADS // loops.rows)))
        threads = max(_BLOCK_THREADS, along * MOST_THREADS // _STRIDED_THREADS)
    elif loops.rows == 1 and not block_per_row:
        along = threads = _BLOCK_THREADS  # whatever the length, so that such jobs can share a launch
    else:
        share = min(packs, MOST_THREADS) if block_per_row else -(-packs // -(-packs // _BLOCK_THREADS))
        along, threads = _power_of_two(share) if share <= _WARP else share + -share % _WARP, _BLOCK_THREADS
    return along, max(min(threads // along, _power_of_two(loops.rows)), -(-_WARP // along))


def _plan(loops: Loops, share_rows: bool = False) -> _Plan:
    """The code and the grid. With `share_rows`, several blocks reduce each row."""
    spec, width = loops.spec, _widest_pack(loops)
    packs, walks = loops.columns // width, [access.walk for access in loops.accesses[-len(spec.outputs) :]]
    block_per_row = bool(spec.program.passes) or UNIFORM in walks
    along, across = _block(loops, packs, block_per_row)

    blocks = (_SUMMING_THREADS if PARTIAL in walks or share_rows else _GRID_THREADS) // (along * across)
    row_blocks, whole_rows = -(-loops.rows // across), block_per_row and not share_rows
    grid_along = 1 if whole_rows else -(-packs // along)
    # Column sums stay in registers if a thread never moves along the row.
    one_pack = packs <= along if whole_rows else PARTIAL in walks
    if not one_pack:
        grid_along = max(1, min(grid_along, blocks // row_blocks if share_rows else blocks))
    grid_across = max(1, min(row_blocks, blocks // grid_along))
    program = expand(spec.program, spec.dtype, NATIVE)
    variant = Variant(program, spec.dtype, loops.accesses, len(loops.sizes) - 1, width, one_pack)
    return _Plan(variant, (grid_along, grid_across), (along, across))


def _widest_pack(loops: Loops) -> int:
    """16 bytes of the narrowest float, or as much of that as keeps every row's packs whole and aligned."""
    packed = [(x.dtype, steps) for x, steps in zip(loops.accesses, loops.strides) if x.walk == CONTIGUOUS]
    narrowest = min((dtype.itemsize for dtype, _ in packed if dtype in FLOATS), default=loops.spec.dtype.itemsize)
    starts = [step // dtype.itemsize for dtype, steps in packed for step in steps[:-1]]
    return math.gcd(PACK_BYTES // narrowest, loops.columns, *starts)


def _job(loops: Loops, plan: _Plan, backend: CudaBackend) -> KernelJob:
    program, dtype, _, _, width, _ = plan.variant
    taken = [(x.position, PACKED if width > 1 and x.walk in (CONTIGUOUS, PARTIAL) else ARRAY) for x in loops.accesses]
    taken += number_kinds(program, dtype).items()
    words = loops.rows, loops.columns, *loops.sizes[1:-1], *itertools.chain(*loops.strides)
    if checks := may_fail(program, dtype):
        words += (*backend.check(zero_divisor), backend.check(negative_power)[1])
    return KernelJob(
        backend=backend,
        code=generate(plan.variant),
        grid=plan.grid,
        block=plan.block,
        places=tuple((position, 0) for position, _ in taken),
        kinds=tuple(kind for _, kind in taken),
        words=words,
        checks=checks,
    )


def _in_stages(spec: Spec, backend: CudaBackend, args: Sequence[Layout], outs: Sequence[Layout]) -> Launch:
    """For a few long rows: many blocks take the first reductions, and the rest of the program loads them."""
    first = spec.program.passes[0]
    values: list[Expr] = []
    reductions = []
    for line, (op, lines, value, kind) in enumerate(spec.program.steps):
        values.append(Expr(op, tuple(values[arg] for arg in lines), value, kind))
        if line in first:
            reductions.append(values[line])
            values[line] = Expr("load", value=len(args) + first.index(line), kind=kind)
    totals = [dense((*spec.shape[:-1], 1), int64 if x.kind == WHOLE else spec.dtype, backend) for x in reductions]
    outputs = tuple(Output(total.shape, total.dtype, wide=False) for total in totals)
    loops = Loops(replace(spec, program=Program(reductions), outputs=outputs), args, totals)
    plan = _plan(loops, share_rows=True)
    # Each block along a row writes a column of results.
    parts = [total.like((loops.rows, plan.grid[0]), order=(1, 0)) for total in totals]
    merging = [replace(x, args=(Expr("load", value=index, kind=x.kind),)) for index, x in enumerate(reductions)]
    merged = [total.like((loops.rows, 1)) for total in totals]
    merge = Spec(
        Program(merging), parts[0].shape, spec.dtype, tuple(y._replace(shape=merged[0].shape) for y in outputs)
    )
    rest = replace(spec, program=Program([values[line] for line in spec.program.outputs]))

    given, count = range(len(args) + len(outs)), len(first)
    of_parts, of_totals = range(-1, ~count, -1), range(~count, ~(2 * count), -1)
    steps: list[Dispatch] = [
        (Jobs([_job(loops, plan, backend)]), (*given[: len(args)], *of_parts)),
        (prepare(merge, backend, parts, merged), (*of_parts, *of_totals)),
        (prepare(rest, backend, [*args, *totals], outs), (*given[: len(args)], *of_totals, *given[len(args) :])),
    ]
    return sequence(steps, [*parts, *totals])


def _in_one(loops: Loops, plan: _Plan, backend: CudaBackend, count: int, outs: Sequence[Layout]) -> Launch:
    """The kernel for `count` arguments, and those that sum what it wrote down to its outputs."""
    positions, buffers = list(range(count + len(outs))), list[Layout]()
    alike: dict[object, list[int]] = {}
    for place in loops.summed:
        shape = loops.buffer_shape(place, min(plan.grid[1] * plan.block[1], loops.rows))
        buffers.append(dense(shape, loops.spec.dtype, backend))
        positions[place] = -len(buffers)
        alike.setdefault((shape, outs[place - count].shape), []).append(place)
    steps: list[Dispatch] = [(Jobs([_job(loops, plan, backend)]), positions)]
    for places in alike.values():
        parts = [positions[place] for place in places]
        finish, *layouts = summation([buffers[~at] for at in parts], [outs[place - count] for place in places])
        steps.append((prepare(finish, backend, *layouts), (*parts, *places)))
    return sequence(steps, buffers)


def prepare(spec: Spec, backend: CudaBackend, args: Sequence[Layout], outs: Sequence[Layout]) -> KernelJobs:
    """The launch for arguments and outputs of these layouts."""
    loops = Loops(spec, args, outs)
    plan = _plan(loops)
    is_idle = -(-loops.rows // plan.block[1]) < _FEW_BLOCKS and loops.columns >= _LONG_SHARE * plan.block[0]
    if spec.program.passes and is_idle:
        launch = _in_stages(spec, backend, args, outs)
    else:
        launch = _in_one(loops, plan, backend, len(args), outs)
    assert isinstance(launch, Jobs)
    return KernelJobs(launch.jobs, launch.scratch, spec=spec, args=args, outs=outs)


def source(spec: Spec, backend: CudaBackend, args: Sequence[Layout], outs: Sequence[Layout]) -> str:
    """The CUDA C++ of the first launch, for aligned arguments."""
    job = prepare(spec, backend, args, outs).jobs[0]
    assert isinstance(job, KernelJob)
    return job.source()
