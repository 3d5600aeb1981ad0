"""Matrix products on the CPU: NumPy's own OpenBLAS, called on one thread at a time from our pool.

Left to itself OpenBLAS keeps a second set of threads spinning after each product, and they take the
cores from the kernel that follows. It also runs a batch one matrix after another. With another BLAS
the product is simply `np.matmul`.
"""

import ctypes
import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from . import jit, threads
from .arrays import Launch, Shape
from .dtypes import DType, float32, float64
from .jobs import Job, Jobs, in_place

_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112
_SPLIT_ABOVE = 1 << 19  # multiply-adds; a smaller product is over before a second thread helps
_BRIEF = 1 << 18  # up to here OpenBLAS stays on the calling thread unasked
_FIELDS = ["ta", "tb", "m", "n", "k", "lda", "ldb", "ldc", "beta", "a.offset", "b.offset", "c.offset"]


def _job_ir(name: str, gemm: int, real: str) -> str:
    """A pool job whose plan holds one row of `_FIELDS` for each call of gemm."""
    lines = [f"define void @{name}(ptr %table, ptr %args, i64 %chunk) {{"]
    lines.append(f"  %plan = getelementptr [{len(_FIELDS)} x i64], ptr %table, i64 %chunk")
    lines += [jit.read_word(f"%{field}", position) for position, field in enumerate(_FIELDS)]
    for position, matrix in enumerate("abc"):
        lines.append(jit.read_argument(f"%{matrix}.data", position))
        lines.append(f"  %{matrix} = getelementptr i8, ptr %{matrix}.data, i64 %{matrix}.offset")
    lines.append(f"""
  %keep = sitofp i64 %beta to {real}
  %gemm = inttoptr i64 {gemm} to ptr
  call void %gemm(i64 {_ROW_MAJOR}, i64 %ta, i64 %tb, i64 %m, i64 %n, i64 %k, {real} 1.0,
                  ptr %a, i64 %lda, ptr %b, i64 %ldb, {real} %keep, ptr %c, i64 %ldc)
  ret void
}}""")
    return "\n".join(lines)


class _OpenBlas(NamedTuple):
    get_threads: Callable[[], int]
    set_threads: Callable[[int], None]
    jobs: dict[DType, jit.Code]


@cache
def _openblas() -> _OpenBlas | None:
    """The library's entry points, if NumPy runs on its usual OpenBLAS."""
    if not jit.AVAILABLE:
        return None
    for library in ThreadpoolController().select(internal_api="openblas").lib_controllers:
        dll = library.dynlib
        if hasattr(dll, "scipy_cblas_sgemm64_") and library.threading_layer == "pthreads":
            single = ctypes.cast(dll.scipy_cblas_sgemm64_, ctypes.c_void_p).value or 0
            double = ctypes.cast(dll.scipy_cblas_dgemm64_, ctypes.c_void_p).value or 0
            source = _job_ir("job_sgemm", single, "float") + _job_ir("job_dgemm", double, "double")
            jobs = dict(zip((float32, float64), jit.compile_ir(source, "job_sgemm", "job_dgemm")))
            return _OpenBlas(dll.scipy_openblas_get_num_threads64_, dll.scipy_openblas_set_num_threads64_, jobs)
    return None


def _storage(rows: int, columns: int, strides: Shape, itemsize: int) -> tuple[int, int] | None:
    """How BLAS would describe a matrix (order, leading dimension), or None if it cannot."""
    down, across = strides[-2:]
    if down % itemsize == 0 and across % itemsize == 0:
        if across == itemsize and down >= columns * itemsize:
            return _AS_IS, down // itemsize
        if down == itemsize and across >= rows * itemsize:
            return _TRANSPOSED, across // itemsize
    return None


@lru_cache(maxsize=1024)
def prepare(dtype: DType, shape: Shape, k: int, strides: tuple[Shape, ...], accumulate: bool) -> Launch | None:
    """The product of `shape` for arrays with these strides, or None if it is not one for OpenBLAS."""
    m, n = shape[-2:]
    with threads.pool.lock:
        openblas = _openblas()
    if openblas is None or dtype not in openblas.jobs or 0 in (*shape, k):
        return None
    sides = (m, k), (k, n), (m, n)
    a, b, c = (_storage(*each, steps, dtype.itemsize) for each, steps in zip(sides, strides))
    if a is None or b is None or c is None or c[0] != _AS_IS:
        return None
    job, calls = openblas.jobs[dtype], partial(_calls, shape, k, strides, (a, b, c), accumulate)
    if math.prod(shape) * k <= _BRIEF:
        return Jobs([Job(job, *calls(1), True, in_place(3))])
    if min(m, n, k) == 1:  # NumPy has better routines for vectors
        return None
    for_cores = cache(lambda cores: Jobs([Job(job, *calls(cores), False, in_place(3))]))

    def launch(arrays: tuple[np.ndarray, ...]) -> None:
        with threads.pool.lock:
            before = openblas.get_threads()
            try:
                openblas.set_threads(1)
                for_cores(threads.pool.size)(arrays)
            finally:
                openblas.set_threads(before)

    return launch


def _calls(
    shape: Shape, k: int, strides: tuple[Shape, ...], storage: tuple[Shape, ...], accumulate: bool, cores: int
) -> tuple[bytes, int]:
    """The job's plan, and the number of calls in it."""
    (*batch, m, n), (a, b, c), (a_strides, b_strides, c_strides) = shape, storage, strides
    matrices = np.indices(batch).reshape(len(batch), -1).T if batch else np.zeros((1, 0), np.int64)
    offsets = matrices @ np.array([each[:-2] for each in strides], np.int64).T
    # Cut the longer side: every piece packs the whole of the other operand again.
    side = max(m, n)
    pieces = max(1, min(-(-cores // len(offsets)), m * n * k // _SPLIT_ABOVE))
    length = -(-side // (pieces * 16)) * 16
    step = (a_strides[-2], 0, c_strides[-2]) if m >= n else (0, b_strides[-1], c_strides[-1])
    tables = []
    for start in range(0, side, length):
        size = min(length, side - start)
        call = [a[0], b[0], *((size, n) if m >= n else (m, size)), k, a[1], b[1], c[1], accumulate]
        tables.append(np.hstack([np.tile(call, (len(offsets), 1)), offsets + np.multiply(step, start)]))
    table = np.vstack(tables).astype(np.int64)
    return table.tobytes(), len(table)


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray, accumulate: bool) -> None:
    """`Backend.matmul` for NumPy arrays."""
    a, b = _readable(a), _readable(b)
    launch = prepare(out.dtype, out.shape, a.shape[-1], (a.strides, b.strides, out.strides), accumulate)
    if launch is not None:
        launch((a, b, out))
        return
    with threads.pool.lock, np.errstate(all="ignore"):
        if accumulate:
            out += a @ b
        else:
            np.matmul(a, b, out=out)


def _readable(x: np.ndarray) -> np.ndarray:
    return x if _storage(x.shape[-2], x.shape[-1], x.strides, x.itemsize) else np.ascontiguousarray(x)
