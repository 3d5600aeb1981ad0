"""What minigrad asks of a device, and how it describes an array on one."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from .dtypes import OF_NUMBER, DType
from .naming import device

Array: TypeAlias = Any  # a NumPy or CuPy array
Shape: TypeAlias = tuple[int, ...]
#: Work that is ready to run. It takes one tuple: the arrays and numbers to read, then the arrays to write.
Launch: TypeAlias = Callable[[tuple[Array, ...]], object]


class Backend(ABC):
    """One device. `xp` is its NumPy-like module; the methods cover what such modules disagree on."""

    device: device
    xp: ModuleType
    #: How many attention scores to hold at a time.
    tile_size: int
    #: The multiple of bytes at which arrays within one block of memory should start.
    alignment: int
    #: Whether a failed check of values is raised only at the next read.
    defers_errors = False
    #: Whether like kernels on many arrays are best queued as one launch.
    shares_launches = False

    def selecting(self, launch: Launch) -> Launch:
        """A launch that uses `xp`, made to do so on this device."""
        return launch

    @abstractmethod
    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        """A function that makes contiguous arrays, whose elements are not set."""

    @abstractmethod
    def address(self, array: Array) -> int:
        """Where an array starts."""

    @abstractmethod
    def window(self, array: Array, offset: int, layout: Layout) -> Array:
        """An array of this layout that starts `offset` bytes after `array`, in the same memory."""

    @abstractmethod
    def may_overlap(self, a: Array, b: Array) -> bool:
        """Whether the stretches of memory in which two arrays lie have a byte in common."""

    @abstractmethod
    def receive(self, out: Array, array: np.ndarray) -> None:
        """Copy a host array into a contiguous one of its shape and dtype on this device."""

    @abstractmethod
    def to_host(self, array: Array) -> np.ndarray:
        """`array` in host memory, not copied if it is there already."""

    @abstractmethod
    def matmul(self, a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
        """Store `a @ b` in `out`, or add it, with `xp`. All three have two or more axes and equal batch shapes."""


@dataclass(eq=False)  # not frozen, which would triple the cost of making one
class Layout:
    """All about an operand but its values. `make_layout` gives equal ones as one object, which is a quick key."""

    shape: Shape
    dtype: DType
    strides: Shape
    #: None for a Python number.
    backend: Backend | None
    writeable: bool = True
    #: Whether it only stands for a value while a formula is traced.
    traced: bool = False
    #: Whether it stands for one example of a batch under `vmap`.
    batched: bool = False

    def __post_init__(self) -> None:
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        #: The size of a gapless array.
        self.nbytes = self.size * self.dtype.itemsize
        #: Whether the elements lie in row-major order without gaps.
        self.contiguous, step = True, self.dtype.itemsize
        for size, stride in zip(self.shape[::-1], self.strides[::-1]):
            self.contiguous &= stride == step or size == 1 or not self.size
            step *= size

    @property
    def order(self) -> list[int]:
        """The axes as they lie in memory, outermost first."""
        return sorted(range(self.ndim), key=lambda axis: -abs(self.strides[axis]) or -math.inf)

    def like(self, shape: Shape | None = None, dtype: DType | None = None, order: Sequence[int] = ()) -> Layout:
        """A new array on the same device, by default of the same shape and dtype, and contiguous."""
        return dense(
            self.shape if shape is None else shape, self.dtype if dtype is None else dtype, self.backend, order
        )

    def viewed(self, view: Callable[[np.ndarray], np.ndarray]) -> Layout:
        """What `view` makes of such an array. It must not copy, since the array that it gets has no elements."""
        result = view(self._hollow())
        return make_layout(result.shape, self.dtype, result.strides, self.backend, self.writeable)

    def transposed(self) -> Layout:
        """The view with the last two axes exchanged."""
        shape, strides = ((*each[:-2], each[-1], each[-2]) for each in (self.shape, self.strides))
        return make_layout(shape, self.dtype, strides, self.backend, self.writeable)

    def offset_of(self, view: Callable[[np.ndarray], np.ndarray]) -> int:
        """How many bytes after such an array that view of it starts."""
        array = self._hollow()
        return view(array).ctypes.data - array.ctypes.data

    def window(self, array: Array, offset: int) -> Array:
        """Such an array that starts `offset` bytes after `array`, in the same memory."""
        assert self.backend is not None
        return self.backend.window(array, offset, self)

    def _hollow(self) -> np.ndarray:
        return np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, self.strides)

    def allocator(self) -> Callable[[], Array]:
        """A function that makes such arrays."""
        assert self.backend is not None
        if self.contiguous:
            return self.backend.allocator(self.shape, self.dtype)
        order = self.order
        make = self.backend.allocator(tuple(self.shape[axis] for axis in order), self.dtype)
        return partial(_transposed, make, sorted(range(self.ndim), key=order.__getitem__))


make_layout = lru_cache(maxsize=1 << 14)(Layout)
NUMBER_LAYOUTS = {kind: Layout((), dtype, (), None) for kind, dtype in OF_NUMBER.items()}


def _transposed(make: Callable[[], Array], axes: Sequence[int]) -> Array:
    return make().transpose(axes)


def dense_strides(shape: Shape, itemsize: int, order: Sequence[int]) -> Shape:
    """The strides of a gapless array whose axes lie in memory in `order`, outermost first."""
    strides = [0] * len(shape)
    for axis in reversed(order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def dense(shape: Shape, dtype: DType, backend: Backend | None, order: Sequence[int] = ()) -> Layout:
    """The layout of a gapless array, by default a contiguous one."""
    return make_layout(shape, dtype, dense_strides(shape, dtype.itemsize, order or range(len(shape))), backend, True)


@lru_cache(maxsize=1024)
def reshaped(x: Layout, shape: Shape) -> Layout | None:
    """The layout of a view of `x` in another shape, or None if its strides allow none."""
    if x.contiguous and x.size == math.prod(shape) > 0:
        return make_layout(shape, x.dtype, x.like(shape).strides, x.backend, x.writeable)
    try:
        return x.viewed(lambda array: array.reshape(shape, copy=False))
    except ValueError:
        return None


def out_of_range(op: str, low: int, high: int, value: int) -> IndexError:
    """The error for a bad index, id or label."""
    return IndexError(f"{op}: index {value} is out of range for size {high} (allowed: {low} to {high - 1})")
