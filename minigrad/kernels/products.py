"""The launches of matrix products: generated code on the CPU, cuBLAS on a GPU, and otherwise the array library."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import Array, Backend, Launch, Layout, Shape, reshaped
from ..runtime.cuda import CudaBackend
from ..runtime.dtypes import FLOATS, HALVES, DType, bfloat16, float32
from ..runtime.jobs import Jobs, sequence
from . import kernel
from .copies import clearer, copier, through_copies
from .cpu import product as cpu_product
from .cuda import product as cuda_product
from .spec import Spec

_ACCELERATE = np.show_config("dicts")["Build Dependencies"]["blas"].get("name") == "accelerate"


def as_matrix(shape: Shape) -> Shape:
    """The rows and columns of an array whose leading axes are merged."""
    return math.prod(shape[:-1]), shape[-1]


def is_generated(backend: Backend, dtype: DType) -> bool:
    """Whether products run on our own code. Otherwise they are the array library's."""
    # Accelerate has the use of Apple's matrix unit, which no vector code can match.
    return (dtype in HALVES or (dtype == float32 and not _ACCELERATE)) and kernel.compiles_for(backend, [dtype])


def by_cublas(
    backend: CudaBackend, a: Layout, b: Layout, out: Layout, accumulate: bool, coarse: bool = False
) -> Launch:
    """`cuda_product.prepare` for any sizes and strides."""
    if not out.size or not a.shape[-1]:
        return Jobs([]) if accumulate or not out.size else sequence([(clearer(backend, out), [2])])
    work, batch = out.size * a.shape[-1], out.shape[:-2]
    given = [x.viewed(lambda array: np.broadcast_to(array, batch + array.shape[-2:])) for x in (a, b)] + [out]
    left, right, result = (x if cuda_product.suits(x, work, index == 2) else x.like() for index, x in enumerate(given))
    if a.dtype == bfloat16 and backend.capability < 80:  # before Ampere, cuBLAS refuses some products of bfloat16
        left, right, result = (x.like(dtype=float32) if x.dtype == bfloat16 else x for x in (left, right, result))
    launch = cuda_product.prepare(backend, left, right, result, accumulate, coarse)
    return through_copies(backend, launch, given, (left, right, result), range(2 + accumulate), [2])


def with_bias(backend: Backend, multiply: Launch, bias: Layout, out: Layout) -> Launch:
    """The launch on `(a, b, bias, out)`, from one on `(a, b, out)` that adds the product to `out`."""
    fill = copier(backend, bias, out)  # BLAS would otherwise spend this pass on writing zeros
    return cuda_product.with_bias(fill, multiply, bias, out) or sequence([(fill, (2, 3)), (multiply, (0, 1, 3))])


def suits(x: Layout, work: int) -> bool:
    """Whether a stack of matrices is best used where it lies, in products of `work` multiplications in all."""
    return not isinstance(x.backend, CudaBackend) or cuda_product.suits(x, work)


class Product(NamedTuple):
    """a · b, each transposed first if its flag says so. With `takes_rows`, a's leading axes are merged first."""

    transpose_a: bool = False
    transpose_b: bool = False
    takes_rows: bool = False

    def _factors(self, a: Layout, b: Layout) -> tuple[Layout | None, Layout]:
        """The matrices. The first is None if the rows of a must be copied to become one."""
        left, right = a.transposed() if self.transpose_a else a, b.transposed() if self.transpose_b else b
        return reshaped(a, as_matrix(a.shape)) if self.takes_rows else left, right

    def by_library(
        self, backend: Backend, a: Layout, b: Layout, out: Layout, accumulate: bool, coarse: bool = False
    ) -> Launch:
        """The launch on `(a, b, out)` that stores the product, or adds it. `coarse` allows TF32."""
        if isinstance(backend, CudaBackend) and out.dtype in FLOATS:
            (left, right), result = self._factors(a, b), out.like(as_matrix(out.shape)) if self.takes_rows else out
            launch = by_cublas(backend, left or a.like(as_matrix(a.shape)), right, result, accumulate, coarse)
            return launch if left else through_copies(backend, launch, (a, b, out), (a.like(), b, out), [0], ())

        def matrices(x: Array, transposed: bool) -> Array:
            if self.takes_rows:
                x = x.reshape(as_matrix(x.shape))
            elif x.shape[:-2] != out.shape[:-2]:
                x = backend.xp.broadcast_to(x, out.shape[:-2] + x.shape[-2:])
            return x.swapaxes(-1, -2) if transposed else x

        def multiply(arrays: tuple[Array, ...]) -> None:
            a, b, out = map(matrices, arrays, (self.transpose_a, self.transpose_b, False))
            backend.matmul(a, b, out, accumulate)

        return backend.selecting(multiply)

    def generated(
        self, spec: Spec, shape: Shape, a: Layout, b: Layout, args: Sequence[Layout], outs: Sequence[Layout]
    ) -> Launch | None:
        """The launch on `(a, b, *args, *outs)` of an elementwise kernel whose argument 0 is the float32 product.

        The kernel's domain is the product's `shape`, or its rows and columns. None if they cannot be one job.
        """
        backend = a.backend
        if backend is None or not is_generated(backend, a.dtype) or not cpu_product.takes(spec, as_matrix(shape)):
            return None
        if not kernel.compiles_for(backend, {x.dtype for x in (*args, *outs)} | cpu_product.roundings(spec)):
            return None
        left, right = self._factors(a, b)
        jobs = cpu_product.prepare(spec, left or a.like(as_matrix(a.shape)), right, args, outs)
        others = b, *args, *outs
        return jobs if left else through_copies(backend, jobs, (a, *others), (a.like(), *others), [0], ())
