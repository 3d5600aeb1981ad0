"""Large host arrays, cut from memory that earlier ones have given back.

Fresh pages from the system cost more than the kernel that fills them, and `malloc` returns large blocks at once.
"""

from __future__ import annotations

import bisect
import contextlib
import ctypes
import math
import mmap
import threading
import tracemalloc
from collections import deque
from typing import NamedTuple

import numpy as np

from .arrays import Shape
from .dtypes import DType
from .locks import fork_safe

#: In bytes: the smallest array that comes from here, and the most memory that waits to be used again.
SMALLEST, MOST_IDLE = 1 << 16, 1 << 29
_SEGMENT = 1 << 28  # only addresses, until they are written
_HUGE = 1 << 22  # from here on NumPy too asks for huge pages


class _Range(NamedTuple):
    """Addresses within a mapping, which is unmapped when its last range goes."""

    start: int
    stop: int
    segment: mmap.mmap
    base: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def cut(self, size: int) -> tuple[_Range, _Range]:
        start, stop, segment, base = self
        return _Range(start, start + size, segment, base), _Range(start + size, stop, segment, base)

    def advise(self, advice: str) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system takes every advice
            self.segment.madvise(getattr(mmap, advice), self.start - self.base, self.size)


def _map(size: int) -> _Range:
    try:
        segment = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)  # private, so that a forked child has its own
    except (OSError, OverflowError):
        raise MemoryError(f"cannot allocate {size:,} bytes") from None
    base = ctypes.addressof(ctypes.c_char.from_buffer(segment))
    return _Range(base, base + size, segment, base)


class _Pool:
    def __init__(self) -> None:
        self.idle: list[_Range] = []  # by address, with neighbours merged
        self.untouched: _Range | None = None  # the rest of the newest mapping
        # An array may die at any moment, even while this very thread holds the lock. So it only joins a queue.
        self.returned: deque[_Range] = deque()
        self.lock = fork_safe(threading.Lock())

    def take(self, size: int) -> _Range:
        with self.lock:
            self._collect()
            fits = [(each.size, index) for index, each in enumerate(self.idle) if each.size >= size]
            if fits:
                index = min(fits)[1]
                best = self.idle.pop(index)
                # A hole is filled from its end, and the top from its start, so that what is left of that can grow.
                is_top = self.untouched is not None and best.stop == self.untouched.start
                taken, rest = best.cut(size) if is_top else best.cut(best.size - size)[::-1]
                self.idle[index:index] = [rest] if rest.size else []
                return taken
            free, self.untouched = self.untouched, None
            if free is not None:
                free = self._merged(free)
            if free is None or free.size < size:
                self._release(free)
                free = _map(max(size, _SEGMENT))
            taken, self.untouched = free.cut(size)
            if size >= _HUGE:
                taken.advise("MADV_HUGEPAGE")
            return taken

    def give_back(self, used: _Range) -> None:
        self.returned.append(used)
        if self.lock.acquire(blocking=False):
            try:
                self._collect()
            finally:
                self.lock.release()

    def shrink(self, most: int) -> None:
        excess = sum(each.size for each in self.idle) - most
        while excess > 0:
            last = self.idle.pop()
            kept, dropped = last.cut(max(last.size - excess, 0))
            self.idle += [kept] if kept.size else []
            self._release(dropped)
            excess -= dropped.size

    def _collect(self) -> None:
        while self.returned:
            bisect.insort(self.idle, self._merged(self.returned.popleft()))
            self.shrink(MOST_IDLE)

    def _merged(self, free: _Range) -> _Range:
        """`free` together with the idle ranges beside it, which leave the list."""
        start, stop, segment, base = free
        index = bisect.bisect(self.idle, (start,))
        if index < len(self.idle) and self.idle[index].start == stop and self.idle[index].base == base:
            stop = self.idle.pop(index).stop
        if index and self.idle[index - 1].stop == start and self.idle[index - 1].base == base:
            start = self.idle.pop(index - 1).start
        return _Range(start, stop, segment, base)

    @staticmethod
    def _release(free: _Range | None) -> None:
        if free is not None and free.size:
            free.advise("MADV_DONTNEED")


_pool = _Pool()


class _Lease:
    """What NumPy takes for the owner of an array's memory. Every view holds it, so it dies with the last of them."""

    def __init__(self, used: _Range, size: int) -> None:
        self.used, self.pool = used, _pool
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (used.start, False)}
        self.untrack = None
        if tracemalloc.is_tracing():  # as NumPy reports its own arrays
            place = np.lib.tracemalloc_domain, ctypes.c_size_t(used.start)
            ctypes.pythonapi.PyTraceMalloc_Track(*place, ctypes.c_size_t(size))
            self.untrack = ctypes.pythonapi.PyTraceMalloc_Untrack, place

    def __del__(self) -> None:
        if self.untrack:
            self.untrack[0](*self.untrack[1])
        self.pool.give_back(self.used)


def empty(shape: Shape, dtype: DType) -> np.ndarray:
    """`np.empty`, for an array of at least `SMALLEST` bytes."""
    size = math.prod(shape) * dtype.itemsize
    lease = _Lease(_pool.take(size + -size % mmap.PAGESIZE), size)
    return np.ndarray(shape, dtype, np.asarray(lease))


def empty_cache() -> None:
    """Return to the system the host memory that freed tensors have left for the next ones: at most 512 MiB."""
    with _pool.lock:
        _pool.shrink(0)
        _pool.untouched = None
