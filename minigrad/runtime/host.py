"""The CPU backend, on NumPy."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from . import memory, threads
from .arrays import Array, Backend, Layout, Shape
from .dtypes import DType, compute_dtype
from .naming import device


class HostBackend(Backend):
    """NumPy arrays in host memory."""

    device = device("cpu")
    xp = np
    tile_size = 1 << 18
    alignment = 64

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        is_large = math.prod(shape) * dtype.itemsize >= memory.SMALLEST
        return partial(memory.empty if is_large else np.empty, shape, dtype)

    def address(self, array: Array) -> int:
        return array.__array_interface__["data"][0]

    def window(self, array: Array, offset: int, layout: Layout) -> Array:
        if not offset and (array.shape, array.strides, array.dtype) == (layout.shape, layout.strides, layout.dtype):
            return array
        try:
            view = np.ndarray(layout.shape, layout.dtype, array, offset, layout.strides)
        except (ValueError, TypeError, BufferError):  # `array` has gaps, or is only a part of that memory
            view = np.asarray(_Borrowed(array, self.address(array) + offset, layout)).view(layout.dtype)
        if not layout.writeable:
            view.flags.writeable = False
        return view

    def may_overlap(self, a: Array, b: Array) -> bool:
        return np.may_share_memory(a, b)

    def store(self, out: Array, value: Array) -> None:
        """`out[...] = value`, where an overflow simply gives infinity."""
        with np.errstate(all="ignore"):
            out[...] = value

    def receive(self, out: Array, array: np.ndarray) -> None:
        out[...] = array

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def matmul(self, a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
        a, b = (_for_blas(x.astype(compute_dtype(x.dtype), copy=False)) for x in (a, b))
        with threads.pool.lock, np.errstate(all="ignore"):  # a fork waits for the lock, since BLAS might not survive it
            if accumulate:
                np.add(out, a @ b, out=out, casting="unsafe")
            else:
                np.matmul(a, b, out=out)


class _Borrowed:
    def __init__(self, owner: np.ndarray, address: int, layout: Layout) -> None:
        self.owner, data = owner, (address, not owner.flags.writeable)
        shape, strides, kind = layout.shape, layout.strides, f"|V{layout.dtype.itemsize}"
        self.__array_interface__ = {"version": 3, "data": data, "shape": shape, "strides": strides, "typestr": kind}


def _for_blas(x: np.ndarray) -> np.ndarray:
    """Before version 2.3 NumPy multiplies matrices with other strides than these in a plain loop."""
    return x if min(x.strides[-2:]) == x.itemsize else np.ascontiguousarray(x)


HOST = HostBackend()
