"""The default CPU target: compile a kernel with LLVM, cut its domain into chunks and run them on the pool."""

import itertools
import math
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from ...runtime import jit
from ...runtime.arrays import Array, Backend, Launch, Layout, dense
from ...runtime.dtypes import FLOATS, DType, float16, float64
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Jobs, in_place, sequence
from .. import numpy_target
from ..composites import expand
from ..loops import PARTIAL, Loops, works_on_rows
from ..spec import KernelJobs, Spec
from .codegen import SCRATCH_COLUMNS, Variant, generate
from .sums import middle_sum

# Chunks do not depend on the number of threads, so neither do the results.
_CHUNK_ELEMENTS = 1 << 14
_FEWEST_ROWS_IN_PARTIAL_SUM = 32


def _variant(spec: Spec, loops: Loops) -> Variant:
    features, program = jit.cpu_features(), expand(spec.program, spec.dtype)
    register = 64 if "avx512f" in features else 32 if "avx" in features else 16
    # Several registers at a time hide the latency of long chains of multiply-adds. Rows may be short.
    width = 2 * register if works_on_rows(spec) else min(4 * register, 128)
    return Variant(
        program,
        spec.dtype,
        loops.accesses,
        outer_loops=len(loops.sizes) - 1,
        lanes=width // spec.dtype.itemsize,
        short_rows=bool(program.passes) and loops.columns <= SCRATCH_COLUMNS,
        # The tails of exponentials pass through denormals, which many x86 processors are slow at.
        flush_denormals="sse" in features and "pow2" in program.ops,
    )


@lru_cache(maxsize=1024)
def _compile(variant: Variant) -> jit.Code:
    return jit.compile_ir(generate(variant, "kernel"), "kernel")[0]


def prepare(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> Launch:
    """The launch for arguments and outputs of these layouts."""
    loops, features = Loops(spec, args, outs), jit.cpu_features()
    halves = [access.dtype for access in loops.accesses] + [x.value for x in spec.program.steps if x.op == "narrow"]
    if "sse" in features and "f16c" not in features and float16 in halves:
        return numpy_target.prepare(spec, backend, args, outs)

    block_columns = loops.columns if works_on_rows(spec) else min(loops.columns, _CHUNK_ELEMENTS)
    block_rows = -(-_CHUNK_ELEMENTS // block_columns)
    if any(access.walk == PARTIAL for access in loops.accesses):
        block_rows = min(max(block_rows, _FEWEST_ROWS_IN_PARTIAL_SUM), 8 * _FEWEST_ROWS_IN_PARTIAL_SUM)
    row_blocks, column_blocks = -(-loops.rows // block_rows), -(-loops.columns // block_columns)
    head = [loops.rows, loops.columns, block_rows, block_columns, column_blocks]
    plan = np.array([*head, *loops.sizes[:-1], *itertools.chain(*loops.strides)], np.int64)
    code, brief = _compile(_variant(spec, loops)), loops.rows * loops.columns <= _CHUNK_ELEMENTS
    count, read = len(args) + len(outs), {step.value for step in spec.program.steps if step.op in ("number", "word")}
    integers = [position for position in read if args[position].dtype not in FLOATS]
    job = HostJob(code, plan.tobytes(), row_blocks * column_blocks, brief, places=in_place(count))
    launch: Launch = Jobs([job], (), integers)

    positions, buffers, finishes = list(range(count)), [], []
    for place, y in loops.summed.items():
        if row_blocks > 1 or not spec.is_column_sum(y) or y.dtype != spec.dtype:  # else the partial sums are the total
            buffers.append(dense(loops.buffer_shape(place, row_blocks), spec.dtype, backend))
            positions[place] = -len(buffers)
            finishes.append((_finish(buffers[-1], outs[place - len(args)]), (positions[place], place)))
    launch = sequence([(launch, positions), *finishes], buffers) if finishes else launch
    if not isinstance(launch, Jobs):
        return launch
    return KernelJobs(launch.jobs, launch.scratch, integers, spec=spec, args=args, outs=outs)


def _finish(parts: Layout, total: Layout) -> Launch:
    """The launch that sums what a kernel wrote down to its output, in float64."""
    axes = numpy_target.summed_axes(parts.shape, total.shape)
    first, stop = (axes[0], axes[-1] + 1) if axes else (0, 0)
    before, summed, after = (math.prod(parts.shape[span]) for span in np.s_[:first, first:stop, stop:])
    if before * after != total.size or not total.contiguous:  # an axis that stays lies between two that go

        def launch(arrays: tuple[Array, ...]) -> None:
            with np.errstate(all="ignore"):
                arrays[1][...] = arrays[0].sum(axes, float64).reshape(total.shape)

        return launch
    plan = np.array([before, summed, after], np.int64)
    return Jobs([HostJob(_compile_sum(parts.dtype, total.dtype), plan.tobytes(), 1, True, places=in_place(2))])


@cache
def _compile_sum(parts: DType, total: DType) -> jit.Code:
    return jit.compile_ir(middle_sum(parts, total), "middle_sum")[0]


def source(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> str:
    """The LLVM IR that `prepare` would compile."""
    return generate(_variant(spec, Loops(spec, args, outs)), "kernel")
