"""The CPU backend, on NumPy."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from . import blas, memory
from .arrays import Array, Backend, Launch, Layout, Shape, out_of_range
from .dtypes import HALVES, DType, float32
from .naming import device


class HostBackend(Backend):
    """NumPy arrays in host memory."""

    device = device("cpu")
    xp = np
    tile_size = 1 << 18
    multiplies_halves = False

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        is_large = math.prod(shape) * dtype.itemsize >= memory.SMALLEST
        return partial(memory.empty if is_large else np.empty, shape, dtype)

    def from_host(self, array: np.ndarray) -> Array:
        return array

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def matmul(self, a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
        if out.dtype not in HALVES:
            blas.matmul(a, b, out, accumulate)
            return
        wide = self._widened(out) if accumulate else self.allocator(out.shape, float32)()
        blas.matmul(self._widened(a), self._widened(b), wide, accumulate)
        self.store(out, wide)

    def prepare_matmul(self, a: Layout, b: Layout, out: Layout, accumulate: bool) -> Launch | None:
        return blas.prepare(out.dtype, out.shape, a.shape[-1], (a.strides, b.strides, out.strides), accumulate)

    def _widened(self, x: Array) -> Array:
        """A float32 copy, transposed in memory if `x` is."""
        if x.strides[-2] == x.itemsize != x.strides[-1]:
            return self._widened(x.mT).mT
        wide = self.allocator(x.shape, float32)()
        wide[...] = x
        return wide

    def add_at(self, out: Array, index: tuple[Array, ...], values: Array) -> None:
        if len(index) == 1 and out.size:
            # `ufunc.at` is quick only with a flat index into a flat array.
            width = out.size // len(out)
            index = ((index[0].reshape(-1, 1).astype(np.intp) * width + np.arange(width)).reshape(-1),)
            out, values = out.reshape(-1), values.reshape(-1)
        with np.errstate(all="ignore"):
            np.add.at(out, index, values)

    def check_range(self, op: str, ids: Array, low: int, high: int, ignore: int | None = None) -> None:
        bad = (ids < low) | (ids >= high)
        if ignore is not None:
            bad &= ids != ignore
        if bad.any():
            raise out_of_range(op, int(ids[bad].flat[0]), low, high)


HOST = HostBackend()
