"""Matrix products on a GPU, by direct calls of cuBLAS.

`cupy.matmul` cannot add to its result, and on batches it refuses bfloat16, widens float16 and ignores TF32.
"""

import math
from typing import Any

import numpy as np

from .arrays import Array
from .dtypes import bfloat16, compute_dtype, float16, float32, float64

_DATA_TYPES = {float16: "CUDA_R_16F", bfloat16: "CUDA_R_16BF", float32: "CUDA_R_32F", float64: "CUDA_R_64F"}
_ZERO_AND_ONE = {dtype: np.array([0, 1], dtype) for dtype in (float32, float64)}  # cuBLAS takes them by address
_INT_LIMIT = 1 << 31

#: Whether float32 products may round their operands to TF32, which tensor cores take.
allow_tf32 = False


def _pitch(x: Array) -> int | None:
    """How many elements apart the rows of a stack of matrices start, or None if BLAS cannot walk them."""
    (count, rows, columns), (apart, down, across) = x.shape, x.strides
    pitch = down // x.itemsize if rows > 1 else columns
    fits = (across == x.itemsize or columns == 1) and columns <= pitch < _INT_LIMIT and (apart >= 0 or count == 1)
    return pitch if fits else None


def _stacked(x: Array) -> Array:
    """`x` with one batch axis and rows that BLAS can walk: a view where the strides allow it."""
    x = x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return x if _pitch(x) else x.copy()


def _operand(x: Array) -> tuple[Array, bool]:
    """A stack of the matrices, or of their transposes if those are what lies row by row."""
    transposed = x.strides[-2] == x.itemsize != x.strides[-1]
    return _stacked(x.swapaxes(-1, -2) if transposed else x), transposed


def matmul(cupy: Any, a: Array, b: Array, out: Array, accumulate: bool) -> None:
    """`Backend.matmul` for CuPy arrays on the current GPU."""
    if not a.size or not b.size:
        if not accumulate:
            out.fill(0)
    elif out.dtype not in _DATA_TYPES:
        out[...] = out + cupy.matmul(a, b) if accumulate else cupy.matmul(a, b)
    else:
        result = _stacked(out)
        _gemm(cupy, a, b, result, accumulate)
        if result.data.ptr != out.data.ptr:
            out[...] = result.reshape(out.shape)


def _gemm(cupy: Any, a: Array, b: Array, c: Array, accumulate: bool) -> None:
    cublas, k, (count, m, n) = cupy.cuda.cublas, a.shape[-1], c.shape
    (a, a_transposed), (b, b_transposed) = _operand(a), _operand(b)
    data_type = getattr(cupy.cuda.runtime, _DATA_TYPES[c.dtype])
    precision = cublas.CUBLAS_COMPUTE_64F if c.dtype == float64 else cublas.CUBLAS_COMPUTE_32F
    if allow_tf32 and c.dtype == float32:
        precision = cublas.CUBLAS_COMPUTE_32F_FAST_TF32
    factors = _ZERO_AND_ONE[compute_dtype(c.dtype)]
    zero = factors.ctypes.data
    one = zero + factors.itemsize

    def matrix(x: Array) -> tuple[Any, ...]:
        described = x.data.ptr, data_type, _pitch(x)
        return described if count == 1 else (*described, x.strides[0] // x.itemsize)

    # cuBLAS reads by columns, so it sees every matrix transposed, and is asked for cᵀ = bᵀ · aᵀ.
    forms = [cublas.CUBLAS_OP_T if transposed else cublas.CUBLAS_OP_N for transposed in (b_transposed, a_transposed)]
    call = *forms, n, m, k, one, *matrix(b), *matrix(a), one if accumulate else zero, *matrix(c)
    handle = cupy.cuda.get_cublas_handle()
    if count == 1:
        cublas.gemmEx(handle, *call, precision, cublas.CUBLAS_GEMM_DEFAULT)
    else:
        cublas.gemmStridedBatchedEx(handle, *call, count, precision, cublas.CUBLAS_GEMM_DEFAULT)
