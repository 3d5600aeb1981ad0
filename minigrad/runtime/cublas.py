"""cuBLAS, called through ctypes.

`cupy.matmul` cannot add to its result, and on batches it refuses bfloat16, widens float16 and ignores TF32. CuPy's
bindings of the library refuse to be captured in a graph.
"""

import ctypes
import importlib
from collections.abc import Callable
from ctypes import c_double, c_float, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import NamedTuple

from .dtypes import DType, bfloat16, float16, float32, float64

# The constants of library_types.h and cublas_api.h.
DATA_TYPES = {float32: 0, float64: 1, float16: 2, bfloat16: 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
_GEMM_DEFAULT, _DISALLOW_REDUCED_PRECISION_REDUCTION = -1, 16
_STATUSES = {3: "the GPU is full", 8: "this GPU is too old for it", 15: "it is not supported for these dtypes here"}
_FACTORS = {wide: [ctypes.byref(kind(x)) for x in (0, 1)] for wide, kind in ((False, c_float), (True, c_double))}

#: Whether float32 products may round their operands to TF32, which tensor cores take.
allow_tf32 = False


@cache
def library() -> ctypes.CDLL:
    """The cuBLAS that CuPy uses, found as CuPy finds it."""
    return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib("cublas").abs_path)


def check(status: int | None) -> None:
    """Raise for what a call returned, unless that is success."""
    if status:
        raise RuntimeError(f"a call of cuBLAS failed with status {status}: {_STATUSES.get(status, 'see cublas_api.h')}")


class Matrices(NamedTuple):
    """A stack of matrices that lie row by row, or if `transposed` column by column. Distances count elements."""

    dtype: DType
    transposed: bool
    #: From one such row or column to the next, and from one matrix to the next.
    pitch: int
    apart: int


class Gemm(NamedTuple):
    """`batch` times c = a · b, or c += a · b, for a of m rows and k columns, and b of n columns."""

    batch: int
    m: int
    n: int
    k: int
    a: Matrices
    b: Matrices
    c: Matrices
    accumulate: bool
    #: Whether TF32 will do whatever `allow_tf32` says.
    coarse: bool


class Handle:
    """A cuBLAS context on the current GPU."""

    def __init__(self) -> None:
        self._library, self._pointer, self._stream = library(), c_void_p(), 0
        check(self._library.cublasCreate_v2(ctypes.byref(self._pointer)))
        # Otherwise the parts of a long sum may be stored in half precision, and overflow where the total does not.
        check(self._library.cublasSetMathMode(self._pointer, _DISALLOW_REDUCED_PRECISION_REDUCTION))

    def use_stream(self, stream: int) -> None:
        """Queue the products on a stream. Changing it also forgets the workspace."""
        if stream != self._stream:
            check(self._library.cublasSetStream_v2(self._pointer, c_void_p(stream)))
            self._stream = stream

    def use_workspace(self, address: int, size: int) -> None:
        """Lend it memory, so that a graph which captures its products need not allocate any."""
        if hasattr(self._library, "cublasSetWorkspace_v2"):  # a stub with only the functions that CuPy binds lacks it
            check(self._library.cublasSetWorkspace_v2(self._pointer, c_void_p(address), c_size_t(size)))

    def call(self, gemm: Gemm, *addresses: c_void_p) -> tuple[Callable[..., int], tuple[object, ...]]:
        """The function for a product, and its arguments. The addresses of a, b and c are read at each call."""
        count = gemm.batch
        a, b, c = (
            (address, DATA_TYPES[x.dtype], x.pitch, c_longlong(x.apart))[: 3 if count == 1 else 4]
            for address, x in zip(addresses, (gemm.a, gemm.b, gemm.c))
        )
        precision = COMPUTE_64F if gemm.a.dtype == float64 else COMPUTE_32F
        if gemm.a.dtype == float32 and (allow_tf32 or gemm.coarse):
            precision = COMPUTE_32F_FAST_TF32
        factors = _FACTORS[precision == COMPUTE_64F]
        # cuBLAS reads by columns, so it sees every matrix transposed, and is asked for cᵀ = bᵀ · aᵀ.
        forms = int(gemm.b.transposed), int(gemm.a.transposed)
        head = self._pointer, *forms, gemm.n, gemm.m, gemm.k, factors[1], *b, *a, factors[gemm.accumulate], *c
        if count == 1:
            return self._library.cublasGemmEx, (*head, precision, _GEMM_DEFAULT)
        return self._library.cublasGemmStridedBatchedEx, (*head, count, precision, _GEMM_DEFAULT)
