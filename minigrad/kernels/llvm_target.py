"""The default CPU target: compile a kernel with LLVM, cut its domain into chunks and run them on the pool."""

import itertools
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from ..backend import jit, threads
from ..backend.arrays import Array, Backend, Launch, Layout
from ..backend.dtypes import FLOATS, float16, float64
from . import numpy_target
from .composites import expand
from .llvm_codegen import SCRATCH_COLUMNS, Variant, generate
from .loops import PARTIAL, Loops, works_on_rows
from .spec import Spec

# Chunks do not depend on the number of threads, so neither do the results.
_CHUNK_ELEMENTS = 1 << 14
_FEWEST_ROWS_IN_PARTIAL_SUM = 32
_serial = itertools.count()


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
        short_rows=bool(program.passes()) and loops.columns <= SCRATCH_COLUMNS,
        # The tails of exponentials pass through denormals, which many x86 processors are slow at.
        flush_denormals="sse" in features and "pow2" in program.ops,
    )


@cache
def _compile(variant: Variant) -> int:
    name = f"kernel{next(_serial)}"
    return jit.compile_ir(generate(variant, name), name)[0]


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
    job, brief = _compile(_variant(spec, loops)), loops.rows * loops.columns <= _CHUNK_ELEMENTS
    run = threads.bind(job, plan.tobytes(), row_blocks * column_blocks, brief)

    integers = [position for position, x in enumerate(args) if x.backend is None and x.dtype not in FLOATS]
    if integers:
        run = partial(_with_floats, run, integers)
    if row_blocks == 1 and all(spec.is_column_sum(x) and x.dtype == spec.dtype for x in loops.summed.values()):
        return run  # the only row of partial sums is the output

    shapes = {place: loops.buffer_shape(place, row_blocks) for place in loops.summed}
    makers = {place: backend.allocator(shape, spec.dtype) for place, shape in shapes.items()}
    axes = {place: numpy_target.summed_axes(shapes[place], y.shape) for place, y in loops.summed.items()}

    def launch(operands: tuple[Array, ...]) -> None:
        buffers = tuple([makers[place]() if place in makers else x for place, x in enumerate(operands)])
        run(buffers)
        with np.errstate(all="ignore"):
            for place, over in axes.items():
                operands[place][...] = buffers[place].sum(over, float64).reshape(operands[place].shape)

    return launch if loops.summed else run


def _with_floats(run: Launch, integers: Sequence[int], operands: tuple[Array, ...]) -> None:
    """Compiled code reads every number as a Python float."""
    converted = list(operands)
    for position in integers:
        converted[position] = float(converted[position])
    run(tuple(converted))


def source(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> str:
    """The LLVM IR that `prepare` would compile."""
    return generate(_variant(spec, Loops(spec, args, outs)), "kernel")
