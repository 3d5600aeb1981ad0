"""The default CPU target: compile a kernel with LLVM, cut its domain into chunks and run them on the pool."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from ..backend import jit, threads
from ..backend.arrays import Array, Backend
from ..backend.dtypes import float16
from . import layout, numpy_target
from .composites import expand
from .llvm_codegen import SCRATCH_COLUMNS, Variant, generate
from .loops import PARTIAL, Loops
from .shortcut import shortcut
from .spec import Launch, Spec

# Chunks do not depend on the number of threads, so neither do the results.
_CHUNK_ELEMENTS = 1 << 14
_FEWEST_ROWS_IN_PARTIAL_SUM = 32
_serial = itertools.count()


def _variant(spec: Spec, loops: Loops) -> Variant:
    features, program = jit.cpu_features(), expand(spec.program, spec.dtype)
    register = 64 if "avx512f" in features else 32 if "avx" in features else 16
    # Several registers at a time hide the latency of long chains of multiply-adds. Rows may be short.
    width = 2 * register if layout.works_on_rows(spec) else min(4 * register, 128)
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


def prepare(spec: Spec, backend: Backend, args: Sequence[Any], out: Sequence[Array] | None) -> Launch:
    """The launch for arguments laid out like `args`."""
    loops, features = Loops(spec, args, out), jit.cpu_features()
    lacks_halves = "sse" in features and "f16c" not in features
    if 0 in spec.shape or (lacks_halves and any(access.dtype == float16 for access in loops.accesses)):
        return numpy_target.prepare(spec, backend, args, out)

    block_columns = loops.columns if layout.works_on_rows(spec) else min(loops.columns, _CHUNK_ELEMENTS)
    block_rows = -(-_CHUNK_ELEMENTS // block_columns)
    if any(access.walk == PARTIAL for access in loops.accesses):
        block_rows = min(max(block_rows, _FEWEST_ROWS_IN_PARTIAL_SUM), 8 * _FEWEST_ROWS_IN_PARTIAL_SUM)
    row_blocks, column_blocks = -(-loops.rows // block_rows), -(-loops.columns // block_columns)
    head = [loops.rows, loops.columns, block_rows, block_columns, column_blocks]
    plan = np.array([*head, *loops.sizes[:-1], *itertools.chain(*loops.strides)], np.int64)
    job = _compile(_variant(spec, loops))
    run = threads.bind(job, plan.tobytes(), row_blocks * column_blocks)

    direct, outputs = loops.is_direct, spec.outputs
    has_integers = any(type(arg) in (int, bool) for arg in args)

    def launch(args: Sequence[Any], out: Sequence[Array] | None) -> Sequence[Array]:
        if has_integers:
            args = [float(arg) if isinstance(arg, int) else arg for arg in args]
        if out is None and not direct:
            buffers = loops.allocate(np, row_blocks)
            run((*args, *buffers))
            return loops.finish(backend, buffers)
        out = out or [np.empty(shape, dtype) for shape, dtype, _ in outputs]
        run((*args, *out))
        return out

    if out is None and direct and loops.rows * loops.columns <= _CHUNK_ELEMENTS:
        launch.shortcut = shortcut(job, plan, args, outputs)  # type: ignore[attr-defined]
    return launch


def source(spec: Spec, backend: Backend, args: Sequence[Any]) -> str:
    """The LLVM IR that `prepare` would compile."""
    return generate(_variant(spec, Loops(spec, args, None)), "kernel")
