"""The CPU backend, on NumPy."""

import ctypes
import os
import sys
from typing import Any

import numpy as np

from . import blas
from .arrays import Array, Backend, out_of_range
from .dtypes import HALVES, DType, float32
from .naming import device


def _keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks. Fresh pages from the system cost more than a kernel that fills them."""
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if sys.platform == "linux" and not tuned and hasattr(libc := ctypes.CDLL(None), "gnu_get_libc_version"):
        trim_threshold, mmap_threshold = -1, -3  # mallopt's names for them
        libc.mallopt(mmap_threshold, 1 << 28)
        libc.mallopt(trim_threshold, 1 << 30)


class HostBackend(Backend):
    """NumPy arrays in host memory."""

    device = device("cpu")
    xp = np
    tile_size = 1 << 18
    multiplies_halves = False

    def from_host(self, array: np.ndarray) -> Array:
        return array

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def cast(self, array: Array, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return array.astype(dtype)

    def matmul(self, a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
        if out.dtype not in HALVES:
            blas.matmul(a, b, out, accumulate)
            return
        wide = out.astype(float32) if accumulate else np.empty(out.shape, float32)
        blas.matmul(a.astype(float32), b.astype(float32), wide, accumulate)
        with np.errstate(all="ignore"):
            out[...] = wide

    def add_at(self, out: Array, index: tuple[Any, ...], values: Array) -> None:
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


_keep_freed_memory()
HOST = HostBackend()
