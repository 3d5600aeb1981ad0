"""The default CPU target: compile a kernel with LLVM, cut its domain into chunks and run them on the pool."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ...runtime import jit
from ...runtime.arrays import Backend, Launch, Layout, Shape, dense
from ...runtime.dtypes import FLOATS, bool_, float16
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Dispatch, Jobs, aligned, in_place, sequence
from .. import numpy_target
from ..composites import expand
from ..loops import CONTIGUOUS, PARTIAL, Loops, walk_of, works_on_rows
from ..program import REDUCTIONS, SCANS, Expr, Program, call
from ..spec import KernelJobs, Output, Spec
from ..sums import summation
from .codegen import SCRATCH_COLUMNS, Variant, generate
from .indexing import check
from .routines import as_plan

# Chunks do not depend on the number of threads, so neither do the results.
_CHUNK_ELEMENTS = 1 << 14
_FEWEST_ROWS_IN_PARTIAL_SUM = 32
_SHORT_ROW, _LONG_ROW = 4, 256
_MANY_ROWS = 1024  # short rows get code of their own only where that repays compiling it
#: For integer steps: the comparison with 0 that their second operand must not pass, and the error.
_REFUSED = {
    **dict.fromkeys(("floor_divide", "remainder", "fmod"), ("eq", numpy_target.zero_divisor)),
    "pow": ("lt", numpy_target.negative_power),
}


class _Nest(NamedTuple):
    """The code, and what its plan says of the loops. The lanes go along the last of `sizes`."""

    variant: Variant
    sizes: Shape
    strides: Sequence[Shape]
    #: If each lane takes a row: the length of one, and each array's stride along it.
    along: Shape = ()


def _nest(spec: Spec, loops: Loops) -> _Nest:
    features, program = jit.cpu_features(), expand(spec.program, spec.dtype)
    register = 64 if "avx512f" in features else 32 if "avx" in features else 16
    # Several registers at a time hide the latency of long chains of multiply-adds. Rows may be short.
    is_narrow = works_on_rows(spec) and ("sum" in program.ops or not program.passes or loops.columns < _LONG_ROW)
    width = 2 * register if is_narrow else min(4 * register, 128)
    variant = Variant(
        program,
        spec.dtype,
        loops.accesses,
        outer_loops=len(loops.sizes) - 1,
        lanes=width // spec.dtype.itemsize,
        short_rows=bool(program.passes) and loops.columns <= SCRATCH_COLUMNS,
        # The tails of exponentials pass through denormals, which many x86 processors are slow at.
        flush_denormals="sse" in features and any(x.op == "pow2" and not x.value for x in program.steps),
        words=tuple({step.value for step in program.steps if step.op == "number" and step.is_integer(spec.dtype)}),
    )
    backwards = [-steps[-1] == x.dtype.itemsize for x, steps in zip(loops.accesses, loops.strides)]
    variant = variant._replace(backwards=tuple(slot for slot, found in enumerate(backwards) if found))
    if not works_on_rows(spec) and loops.rows > _MANY_ROWS:
        variant = variant._replace(lanes=min(variant.lanes, _floor_power(loops.columns)))
    axis = _neighbouring_rows(loops)
    if axis is None and not program.ops & SCANS:
        return _Nest(variant, loops.sizes, loops.strides)

    def moved(words: Shape, missing: int) -> Shape:
        """Without the row's own axis, and with that of the lanes last."""
        outer = list(words[:-1]) or [missing]
        outer.append(outer.pop(-1 if axis is None else axis))
        return tuple(outer)

    sizes, strides = moved(loops.sizes, 1), [moved(steps, 0) for steps in loops.strides]
    across = tuple(x._replace(walk=walk_of(steps[-1], x.dtype)) for x, steps in zip(loops.accesses, strides))
    lanes = 1 if axis is None else min(_floor_power(sizes[-1]), register if len(program.steps) < 8 else register // 2)
    variant = variant._replace(outer_loops=len(sizes) - 1, lanes=lanes, short_rows=False, backwards=(), across=across)
    return _Nest(variant, sizes, strides, (loops.columns, *(steps[-1] for steps in loops.strides)))


def _floor_power(count: int) -> int:
    return 1 << count.bit_length() - 1


def _neighbouring_rows(loops: Loops) -> int | None:
    """For a kernel that reduces or scans strided or very short rows, the outer loop along which to take several."""
    ops = loops.spec.program.ops
    if not ops & (REDUCTIONS | SCANS) or "uniform" in ops or PARTIAL in [x.walk for x in loops.accesses]:
        return None
    for axis, size in enumerate(loops.sizes[:-1]):
        moving = [(x, steps[axis]) for x, steps in zip(loops.accesses, loops.strides) if steps[axis] and steps[-1]]
        gained = sum(step == x.dtype.itemsize for x, step in moving)
        if gained >= max(sum(x.walk == CONTIGUOUS for x, _ in moving), 1) and (size > _SHORT_ROW or ops & SCANS):
            return axis
    return -1 if loops.columns <= _SHORT_ROW and loops.rows > _MANY_ROWS else None


@lru_cache(maxsize=1024)
def _compile(variant: Variant) -> jit.Code:
    return jit.compile_ir(generate(variant, "kernel"), "kernel")[0]


def prepare(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> Launch:
    """The launch for arguments and outputs of these layouts."""
    loops, features = Loops(spec, args, outs), jit.cpu_features()
    halves = [x.dtype for x in (*args, *outs)] + [x.value for x in spec.program.steps if x.op == "narrow"]
    if "sse" in features and "f16c" not in features and float16 in halves:
        return numpy_target.prepare(spec, backend, args, outs)

    variant, sizes, strides, along = _nest(spec, loops)
    rows, columns, depth = math.prod(sizes[:-1]), sizes[-1], along[0] if along else 1
    most = aligned(-(-_CHUNK_ELEMENTS // depth), variant.lanes)
    block_columns = columns if works_on_rows(spec) and not along else min(columns, most)
    block_rows = -(-_CHUNK_ELEMENTS // (block_columns * depth))
    if any(access.walk == PARTIAL for access in loops.accesses):
        block_rows = min(max(block_rows, _FEWEST_ROWS_IN_PARTIAL_SUM), 8 * _FEWEST_ROWS_IN_PARTIAL_SUM)
    row_blocks, column_blocks = -(-rows // block_rows), -(-columns // block_columns)
    head = [rows, columns, block_rows, block_columns, column_blocks]
    plan = as_plan([*head, *sizes[:-1], *itertools.chain(*strides), *along])
    count, read = len(args) + len(outs), {step.value for step in spec.program.steps if step.op in ("number", "word")}
    integers = [position for position in read if args[position].dtype not in FLOATS]
    brief = rows * columns * depth <= _CHUNK_ELEMENTS
    job = HostJob(_compile(variant), plan, row_blocks * column_blocks, brief, places=in_place(count))
    launch: Launch = Jobs([job], (), integers, variant.words)

    positions, buffers, finishes = list(range(count)), list[Layout](), list[Dispatch]()
    for place, y in loops.summed.items():
        if row_blocks > 1 or not spec.is_column_sum(y) or y.dtype != spec.dtype:  # else the partial sums are the total
            buffers.append(dense(loops.buffer_shape(place, row_blocks), spec.dtype, backend))
            positions[place] = -len(buffers)
            finish, *layouts = summation(buffers[-1:], [outs[place - len(args)]])
            finishes.append((prepare(finish, backend, *layouts), (positions[place], place)))
    checks = list(_checks(spec, backend, args, buffers))
    launch = sequence([*checks, (launch, positions), *finishes], buffers) if buffers else launch
    assert isinstance(launch, Jobs)
    return KernelJobs(launch.jobs, launch.scratch, integers, variant.words, spec=spec, args=args, outs=outs)


def _checks(spec: Spec, backend: Backend, args: Sequence[Layout], buffers: list[Layout]) -> Iterator[Dispatch]:
    """What raises for a bad divisor or exponent before the kernel writes anything. It adds its masks to `buffers`."""
    for step, value in zip(spec.program.steps, spec.program.expressions()):
        if step.op in _REFUSED and step.is_integer(spec.dtype):
            (test, error), mask = _REFUSED[step.op], dense(spec.shape, bool_, backend)
            bad = Program([call(test, value.args[1], Expr("const", value=0, kind=step.kind))])
            marking = Spec(bad, spec.shape, spec.dtype, (Output(spec.shape, bool_, wide=True),))
            buffers.append(mask)
            launch = prepare(marking, backend, args, [mask])
            yield launch, [*range(len(args)), -len(buffers)]
            yield check(error, mask, mask, 0, 1), [-len(buffers)] * 2


def source(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> str:
    """The LLVM IR that `prepare` would compile."""
    return generate(_nest(spec, Loops(spec, args, outs)).variant, "kernel")
