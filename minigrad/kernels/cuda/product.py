"""Matrix products on a GPU, as jobs for cuBLAS."""

import math
import operator
from dataclasses import replace

import numpy as np

from ...runtime import cublas
from ...runtime.arrays import Launch, Layout, make_layout
from ...runtime.checks import ShapeError
from ...runtime.cuda import CudaBackend
from ...runtime.cuda_jobs import ARRAY, PACKED, KernelJob, ProductJob
from ...runtime.dtypes import uint8
from ...runtime.jobs import Jobs, sequence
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


def with_bias(fill: Launch, multiply: Launch, bias: Layout, out: Layout) -> Launch | None:
    """`fill` on `(bias, out)` and then `multiply` on `(a, b, out)`, with cuBLASLt's epilogue in place of the first.

    The launch takes `(a, b, bias, out)`. None unless they meet PyTorch's conditions, as they are for CUDA 12.0.
    """
    if not (isinstance(multiply, Jobs) and multiply.jobs and isinstance(job := multiply.jobs[-1], ProductJob)):
        return None
    _, m, n, k, a, b, c, *_ = job.gemm
    is_dense = (a.pitch, b.pitch, c.pitch) == (m if a.transposed else k, k if b.transposed else n, n)
    is_whole = job.places[2] == (2, 0) and m * n == out.size  # and not one of several, or a product into a copy
    if not (is_dense and is_whole and bias == out.like((n,)) and min(n, k) > 1 and max(m, n, k) < 65535 * 32):
        return None
    workspace, copy = out.like((cublas.LT_WORKSPACE_BYTES,), uint8), sequence([(fill, (3, 2))])
    assert isinstance(copy, Jobs) and len(copy.jobs) == 1 and isinstance(copy.jobs[0], KernelJob)
    places, layouts = (*job.places, (3, 0), (~len(multiply.scratch), 0)), (*job.layouts, bias, workspace)
    job = replace(job, places=places, kinds=(PACKED,) * 5, layouts=layouts, fill=copy.jobs[0])
    return sequence([(Jobs([*multiply.jobs[:-1], job], [*multiply.scratch, workspace]), (0, 1, 3, 2))])
