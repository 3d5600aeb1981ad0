"""Matrix products on a GPU, as jobs for cuBLAS."""

import math
import operator

import numpy as np

from ...runtime import cublas
from ...runtime.arrays import Layout, make_layout
from ...runtime.checks import ShapeError
from ...runtime.cuda import CudaBackend
from ...runtime.cuda_jobs import ARRAY, ProductJob
from ...runtime.jobs import Jobs
from ..loops import broadcast_strides, merged_axes

_INT_LIMIT = 1 << 31
# cuBLAS takes one batch axis, so any other needs a call for each index. That beats a copy if they are few or long.
_FEW_CALLS, _LONG_CALL = 2, 1 << 28


def _described(x: Layout, apart: int = 0) -> cublas.Matrices | None:
    """The last two axes as cuBLAS takes them, or None if it cannot."""
    for transposed in (False, True):
        (rows, columns), (down, across) = (each[-2:][:: -1 if transposed else 1] for each in (x.shape, x.strides))
        pitch = down // x.dtype.itemsize if rows > 1 else columns
        if (across == x.dtype.itemsize or columns == 1) and columns <= pitch < _INT_LIMIT:
            return cublas.Matrices(x.dtype, transposed, pitch, apart // x.dtype.itemsize)
    return None


def suits(x: Layout, work: int, is_result: bool = False) -> bool:
    """Whether a stack of matrices is best used where it lies, in products of `work` multiplications in all."""
    found = _described(x)
    if found is None or (is_result and found.transposed):
        return False
    axes = merged_axes(x.shape, [x.strides], range(x.ndim - 2))
    calls = math.prod(sorted(size for size, _ in axes)[:-1])
    return all(step >= 0 for _, (step,) in axes) and (calls <= _FEW_CALLS or work // calls >= _LONG_CALL)


def prepare(backend: CudaBackend, a: Layout, b: Layout, c: Layout, accumulate: bool, coarse: bool = False) -> Jobs:
    """The launch that stores a · b in c, or adds it. None of them is empty, and cuBLAS can walk their matrices.

    The factors' batch axes broadcast to the result's, which may be float32 for 16-bit factors. `coarse` allows TF32.
    """
    operands, batch = (a, b, c), c.shape[:-2]
    strides = [broadcast_strides(x.shape[:-2], x.strides[:-2], batch) for x in operands]
    *looped, (count, apart) = sorted(merged_axes(batch, strides, range(len(batch)))) or [(1, [0, 0, 0])]
    sizes = count, c.shape[-2], c.shape[-1], a.shape[-1]
    if max(sizes) >= _INT_LIMIT:
        raise ShapeError(f"matmul: cuBLAS takes no axis of 2**31 or more, but the shapes are {a.shape} and {b.shape}")
    left, right, result = map(_described, operands, apart)
    assert left and right and result and not result.transposed
    gemm = cublas.Gemm(*sizes, left, right, result, accumulate, coarse)
    layouts = tuple(
        make_layout((count if step else 1, *x.shape[-2:]), x.dtype, (step, *x.strides[-2:]), backend)
        for x, step in zip(operands, apart)
    )
    jobs = []
    for index in np.ndindex(*(size for size, _ in looped)):
        offsets = [sum(map(operator.mul, index, (steps[i] for _, steps in looped))) for i in range(3)]
        places = tuple(enumerate(offsets))
        jobs.append(ProductJob(backend=backend, places=places, kinds=(ARRAY,) * 3, gemm=gemm, layouts=layouts))
    return Jobs(jobs)
