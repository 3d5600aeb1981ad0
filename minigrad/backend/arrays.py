"""What minigrad asks of a device."""

from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np

from .dtypes import DType
from .naming import device

Array: TypeAlias = Any  # a NumPy or CuPy array
Shape: TypeAlias = tuple[int, ...]


class Backend(ABC):
    """One device. `xp` is its NumPy-like module; the methods cover what such modules disagree on."""

    device: device
    xp: Any
    #: How many attention scores to hold at a time.
    tile_size: int
    #: Whether `matmul` is quicker on halves than on float32.
    multiplies_halves: bool

    @abstractmethod
    def from_host(self, array: np.ndarray) -> Array:
        """`array` on this device, not copied if it is there already."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """`array` in host memory, not copied if it is there already."""

    @abstractmethod
    def cast(self, array: Array, dtype: DType) -> Array:
        """A copy of `array` in `dtype`."""

    @abstractmethod
    def matmul(self, a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
        """Store `a @ b` in `out`, or add it. All three have two or more axes and equal batch shapes."""

    @abstractmethod
    def add_at(self, out: Array, index: tuple[Any, ...], values: Array) -> None:
        """`out[index] += values` for a contiguous `out`, counting repeated indices every time."""

    @abstractmethod
    def check_range(self, op: str, ids: Array, low: int, high: int, ignore: int | None = None) -> None:
        """Raise `out_of_range` unless `low <= ids < high`. A device may delay it until the next read."""


def out_of_range(op: str, value: int, low: int, high: int) -> IndexError:
    """The error for a bad index, id or label."""
    return IndexError(f"{op}: index {value} is out of range for size {high} (allowed: {low} to {high - 1})")
