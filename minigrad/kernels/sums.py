"""Sums over any axes, by a kernel where the axes suit one."""

import math
from functools import lru_cache

from ..backend.arrays import Array, Shape
from ..backend.devices import backend_of
from ..backend.dtypes import FLOATS, DType, compute_dtype
from . import numpy_target
from .kernel import Kernel
from .program import Expr, Program, call
from .spec import Output, Spec


@lru_cache(maxsize=1024)
def _kernel(shape: Shape, kept: Shape, result: Shape, dtype: DType) -> Kernel | None:
    if dtype not in FLOATS or 0 in shape:
        return None
    x, size, total = Expr("load", value=0), math.prod(kept), math.prod(shape)
    summed = [own != target for own, target in zip(shape[::-1], kept[::-1] + (1,) * len(shape)) if own != 1]
    if summed == sorted(summed, reverse=True):  # the trailing axes: a sum along each row
        program, domain, wide = Program([call("sum", x)]), (size, total // size), False
    elif summed == sorted(summed) and size == shape[-1]:  # all but the last: a sum down the rows
        program, domain, wide = Program([x]), (total // size, size), True
    else:
        return None
    return Kernel(Spec("sum", program, domain, compute_dtype(dtype), (Output(result, dtype, wide),)))


def sum_to(array: Array, kept: Shape, result: Shape) -> Array:
    """Sum away the axes along which the shape `kept` broadcasts to `array`'s, and reshape to `result`."""
    backend, kernel = backend_of(array), _kernel(array.shape, kept, result, array.dtype)
    if kernel is not None:
        return kernel.run([array.reshape(kernel.spec.shape)])[0]
    return backend.cast(numpy_target.sum_to(backend.xp, array, kept).reshape(result), array.dtype)
