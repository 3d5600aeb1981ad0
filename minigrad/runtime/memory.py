"""Large host arrays, from a cache of memory blocks by size.

Fresh pages from the system cost more than the kernel that fills them, and `malloc` returns large blocks at once.
"""

import bisect
import contextlib
import ctypes
import math
import mmap
import operator
import threading
import tracemalloc
import weakref
from collections import OrderedDict

import numpy as np

from .arrays import Shape
from .dtypes import DType
from .locks import fork_safe

#: In bytes: the smallest array that comes from here, and the most memory that the cache holds.
SMALLEST, MOST_CACHED = 1 << 16, 1 << 29
#: The sizes of blocks, eight to each power of two. An array may take one of up to four times its own.
_SIZES, _CHOICES = [eighths << shift for shift in range(13, 27) for eighths in range(8, 16)], 17
_SLACK = 1.25  # the cache's size over the most of it that was in use at once
_MAPPED = 1 << 20  # a process may have only so many mappings, so smaller blocks are NumPy's
_HUGE = 1 << 22  # from here on NumPy too asks for huge pages


def _advise(block: memoryview, advice: str, start: int = 0) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # it is only a hint, which not every block takes
        block.obj.madvise(getattr(mmap, advice), start + -start % mmap.PAGESIZE)  # type: ignore[attr-defined]


def _new_block(size: int) -> memoryview:
    if size < _MAPPED:
        array = np.empty(size + 64, np.uint8)
        return array.data[-array.ctypes.data % 64 :][:size]
    try:  # unlike `free`, unmapping gives memory back on every system
        block = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))  # private, so that a forked child has its own
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    if size >= _HUGE:
        _advise(block, "MADV_HUGEPAGE")
    return block


class _Lease(weakref.ref[np.ndarray]):
    """A block, and a weak reference to the array in it. Every view holds that array."""

    __slots__ = ("block", "index")
    __hash__ = object.__hash__
    block: memoryview
    index: int


class _Cache:
    """The blocks that were handed out last, in use or idle. Any other is freed with its array.

    So no Python code need run when an array dies, where it would swallow a `KeyboardInterrupt`.
    """

    def __init__(self) -> None:
        self.leases: OrderedDict[_Lease, int] = OrderedDict()  # oldest first, each with its block's size
        self.idle: list[dict[_Lease, None]] = [{} for _ in _SIZES]
        self.size = self.peak = 0
        self.lock = fork_safe(threading.RLock())

    def take(self, size: int) -> np.ndarray:
        index = bisect.bisect_left(_SIZES, size)
        with self.lock:
            if not self.idle[index]:
                grown = self.size + _SIZES[index]
                used = grown - sum(map(operator.mul, _SIZES, map(len, self.idle)))
                self.peak = max(self.peak, used)
                # A larger block is taken only if the cache may not grow and much is idle: data that is kept wastes it.
                if grown > _SLACK * (self.peak if grown <= MOST_CACHED else used):
                    index += next((i for i, idle in enumerate(self.idle[index : index + _CHOICES]) if idle), 0)
            if self.idle[index]:
                block = self._forget(self.idle[index].popitem()[0])
            else:
                for idle in self.idle:
                    while idle and self.size + _SIZES[index] > _SLACK * self.peak:
                        self._forget(idle.popitem()[0])
                self.shrink(MOST_CACHED - _SIZES[index])
                block = _new_block(_SIZES[index])
            array = np.frombuffer(block, np.uint8, size)
            lease = _Lease(array, self.idle[index].setdefault)
            lease.block, lease.index = block, index
            # Python takes a signal only at a call or a loop, so these two lines cannot be separated.
            self.leases[lease] = _SIZES[index]
            self.size += _SIZES[index]
        return array

    def shrink(self, most: int) -> None:
        while self.leases and self.size > most:
            block = self._forget(lease := next(iter(self.leases)))
            if (array := lease()) is not None:
                _advise(block, "MADV_DONTNEED", array.size)

    def _forget(self, lease: _Lease) -> memoryview:
        if lease in self.leases:
            self.size -= self.leases[lease]
            del self.leases[lease]
        self.idle[lease.index].pop(lease, None)
        return lease.block


_cache = _Cache()


def empty(shape: Shape, dtype: DType) -> np.ndarray:
    """`np.empty`, for an array of at least `SMALLEST` bytes."""
    size = math.prod(shape) * dtype.itemsize
    if tracemalloc.is_tracing():  # which sees only NumPy's own arrays
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, _cache.take(size) if size <= MOST_CACHED else np.asarray(_new_block(size)))


def empty_cache() -> None:
    """Return cached host memory to the system.

    minigrad keeps up to 512 MiB from freed CPU tensors, to reuse for new ones. For a GPU, see `cuda.empty_cache`.

    Example:
        >>> x = mg.zeros(1_000_000)
        >>> del x
        >>> mg.empty_cache()
    """
    with _cache.lock:
        _cache.shrink(0)
        _cache.peak = 0
    with contextlib.suppress(AttributeError):  # glibc holds on to the small blocks until it is asked
        ctypes.pythonapi.malloc_trim(ctypes.c_size_t(0))
