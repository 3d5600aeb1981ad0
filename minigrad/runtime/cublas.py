"""cuBLAS, called through ctypes.

`cupy.matmul` cannot add to its result, and on batches it refuses bfloat16, widens float16 and ignores TF32. CuPy's
bindings of the library refuse to be captured in a graph.
"""

import ctypes
import importlib
from collections.abc import Callable, Mapping
from ctypes import byref, c_double, c_float, c_int, c_longlong, c_size_t, c_void_p, sizeof
from functools import cache
from typing import NamedTuple

from .dtypes import DType, bfloat16, float16, float32, float64

# The constants of library_types.h and cublas_api.h.
DATA_TYPES = {float32: 0, float64: 1, float16: 2, bfloat16: 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77
_GEMM_DEFAULT, _DISALLOW_REDUCED_PRECISION_REDUCTION = -1, 16
_STATUSES = {3: "the GPU is full", 8: "this GPU is too old for it", 15: "it is not supported for these dtypes here"}
_FACTORS = {wide: [byref(kind(x)) for x in (0, 1)] for wide, kind in ((False, c_float), (True, c_double))}

#: The size of cuBLASLt's workspace, which is PyTorch's default.
LT_WORKSPACE_BYTES = 1 << 20
# The attributes of an operation in cublasLt.h.
_TRANSA, _TRANSB, _EPILOGUE, _BIAS_POINTER = 3, 4, 7, 8
# EPILOGUE_BIAS, and an address for the search for an algorithm, which reads only its alignment.
_BIASED: dict[int, c_int | c_size_t] = {_EPILOGUE: c_int(4), _BIAS_POINTER: c_size_t(16)}
# MAX_WORKSPACE_BYTES; a REDUCTION_SCHEME_MASK that keeps partial sums in the compute type; MIN_ALIGNMENT of A to D.
_PREFERENCE = {1: c_size_t(LT_WORKSPACE_BYTES)} | {3: c_int(2)} | dict.fromkeys((5, 6, 7, 8), c_int(16))

#: Whether float32 products may round their operands to TF32, which tensor cores take.
allow_tf32 = False


@cache
def library(name: str = "cublas") -> ctypes.CDLL:
    """The cuBLAS or cuBLASLt that CuPy uses, found as CuPy finds it."""
    return ctypes.CDLL(importlib.import_module("cuda.pathfinder").load_nvidia_dynamic_lib(name).abs_path)


def check(status: int | None) -> None:
    """Raise for what a call returned, unless that is success."""
    if status:
        raise RuntimeError(f"a call of cuBLAS failed with status {status}: {_STATUSES.get(status, 'see cublas_api.h')}")


def _descriptor(kind: str, attributes: Mapping[int, c_int | c_size_t], *args: object) -> object:
    """One of cuBLASLt's descriptors, in memory that Python frees. The header's inline `Init` functions do the same."""
    lt, memory = library("cublasLt"), (c_longlong * 64)()  # twice the largest
    check(getattr(lt, f"cublasLt{kind}Init_internal")(memory, c_size_t(sizeof(memory)), *args))
    for attribute, value in attributes.items():
        check(getattr(lt, f"cublasLt{kind}SetAttribute")(memory, attribute, byref(value), c_size_t(sizeof(value))))
    return memory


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

    def precision(self) -> int:
        """The compute type, as `allow_tf32` now stands."""
        if self.a.dtype == float32 and (allow_tf32 or self.coarse):
            return COMPUTE_32F_FAST_TF32
        return COMPUTE_64F if self.a.dtype == float64 else COMPUTE_32F


class Handle:
    """A cuBLAS context on the current GPU."""

    def __init__(self) -> None:
        self._library, self._pointer, self._stream = library(), c_void_p(), 0
        check(self._library.cublasCreate_v2(byref(self._pointer)))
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
        count, precision = gemm.batch, gemm.precision()
        a, b, c = (
            (address, DATA_TYPES[x.dtype], x.pitch, c_longlong(x.apart))[: 3 if count == 1 else 4]
            for address, x in zip(addresses, (gemm.a, gemm.b, gemm.c))
        )
        factors = _FACTORS[precision == COMPUTE_64F]
        # cuBLAS reads by columns, so it sees every matrix transposed, and is asked for cᵀ = bᵀ · aᵀ.
        forms = int(gemm.b.transposed), int(gemm.a.transposed)
        head = self._pointer, *forms, gemm.n, gemm.m, gemm.k, factors[1], *b, *a, factors[gemm.accumulate], *c
        if count == 1:
            return self._library.cublasGemmEx, (*head, precision, _GEMM_DEFAULT)
        return self._library.cublasGemmStridedBatchedEx, (*head, count, precision, _GEMM_DEFAULT)

    def with_bias(self, gemm: Gemm, *addresses: c_void_p) -> Callable[[], int] | None:
        """The call of cuBLASLt for c = a · b + bias, or None if it has no algorithm. The matrices are dense.

        The addresses of a, b, c, the bias and the workspace are read at each call, and must be multiples of 16 (the
        workspace's of 256). A cuBLAS handle serves cuBLASLt too.
        """
        lt, (a, b, c, bias, workspace) = library("cublasLt"), addresses
        if not hasattr(lt, "cublasLtMatmul"):  # as in `use_workspace`
            return None
        forms = {_TRANSA: c_int(gemm.b.transposed), _TRANSB: c_int(gemm.a.transposed)}
        scale = float64 if gemm.a.dtype == float64 else float32
        operation = _descriptor("MatmulDesc", {**forms, **_BIASED}, gemm.precision(), DATA_TYPES[scale])
        # Read by columns, a dense matrix has as many rows as its pitch.
        left, right, result = (
            _descriptor("MatrixLayout", {}, DATA_TYPES[x.dtype], *map(c_longlong, (x.pitch, size // x.pitch, x.pitch)))
            for x, size in ((gemm.b, gemm.k * gemm.n), (gemm.a, gemm.m * gemm.k), (gemm.c, gemm.m * gemm.n))
        )
        # A result of the search has 96 bytes, and starts with the algorithm.
        head, best, found = (self._pointer, operation), (c_longlong * 12)(), c_int()
        search = left, right, result, result, _descriptor("MatmulPreference", _PREFERENCE), 1, best, byref(found)
        if lt.cublasLtMatmulAlgoGetHeuristic(*head, *search) or not found.value:
            return None
        (zero, one), point = _FACTORS[scale == float64], (operation, _BIAS_POINTER, byref(bias), c_size_t(8))
        args = *head, one, b, left, a, right, zero, c, result, c, result, best, workspace, c_size_t(LT_WORKSPACE_BYTES)
        return lambda: lt.cublasLtMatmulDescSetAttribute(*point) or lt.cublasLtMatmul(*args, c_void_p(self._stream))
