"""The CUDA backend, on CuPy. CuPy is imported when a GPU is first asked for.

No call leaves another GPU current than it found.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from functools import cached_property, lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from . import cublas, nvrtc
from .arrays import Array, Backend, Launch, Layout, Shape
from .dtypes import DType, int64, uint8
from .naming import device

_ADVICE = "The GPU is full: use a smaller batch, train under autocast, or evaluate under no_grad."
_UPLOAD_BYTES = 1 << 26  # the most in one copy, so that a huge tensor does not need a pinned block of its size


class CudaBackend(Backend):
    """CuPy arrays on one GPU."""

    tile_size = 1 << 25
    defers_errors = shares_launches = True
    alignment = 256

    def __init__(self, cupy: ModuleType, index: int) -> None:
        self.device, self.xp = device("cuda", index), cupy
        #: A context in which this GPU is the current one. CuPy works there, wherever the operands are.
        self.current = cupy.cuda.Device(index)
        #: The compute capability, such as 90.
        self.capability = int(self.current.compute_capability)
        #: Held while launches are queued, since they share their arguments' memory and the cuBLAS handle.
        self.lock = threading.RLock()
        self.pool = cupy.get_default_memory_pool()
        #: The most bytes that were in use in the pool when an array had just been made.
        self.peak = 0
        #: Whether a check has been queued since the faults were last read.
        self.has_checked = False
        #: `_compile` with a cache. A kernel that has left it stays loaded while a launch or a graph holds it.
        self.function = lru_cache(maxsize=1024)(self._compile)
        self._checks: dict[tuple[Any, ...], int] = {}

    @cached_property
    def blas(self) -> cublas.Handle:
        """The handle for products outside graphs."""
        with self.current:
            return cublas.Handle()

    def selecting(self, launch: Launch) -> Launch:
        def selected(arrays: tuple[Array, ...]) -> None:
            with self.current:
                launch(arrays)

        return selected

    def _compile(self, source: str) -> Callable[..., None]:
        """The `kernel` that `source` defines, to be called with (grid, block, arguments) while this GPU is current."""
        with self.current:
            module = self.xp.cuda.Module()
            module.load(nvrtc.compile_source(self.xp, source, self.capability))
            return module.get_function("kernel")

    def allocator(self, shape: Shape, dtype: DType) -> Callable[[], Array]:
        return lambda: self._new(shape, dtype)

    def _new(self, shape: Shape, dtype: DType) -> Array:
        with self.current:
            try:
                array = self.xp.ndarray(shape, dtype)
            except self.xp.cuda.memory.OutOfMemoryError as error:
                error.args = (f"{error} {_ADVICE}",)
                raise
            if (used := self.pool.used_bytes()) > self.peak:
                self.peak = used
        return array

    def memory(self) -> tuple[int, int, int]:
        """The bytes in use in CuPy's pool, all that it holds, and the peak of the first."""
        with self.current:
            self.peak = max(self.peak, used := self.pool.used_bytes())
            return used, self.pool.total_bytes(), self.peak

    def address(self, array: Array) -> int:
        return array.data.ptr

    def window(self, array: Array, offset: int, layout: Layout) -> Array:
        start = array.data + offset if layout.size else array.data  # an empty array may have no memory at all
        return self.xp.ndarray(layout.shape, layout.dtype, start, layout.strides)

    def may_overlap(self, a: Array, b: Array) -> bool:
        # CuPy's own test takes two imports of the same memory, as through DLPack, for separate.
        (low, high), (other_low, other_high) = _bounds(a), _bounds(b)
        return bool(a.size and b.size) and low < other_high and other_low < high

    def from_host(self, array: np.ndarray) -> Array:
        """A copy of a host array, for which Python does not wait."""
        out = self._new(array.shape, array.dtype)
        self.receive(out, array)
        return out

    def receive(self, out: Array, array: np.ndarray) -> None:
        # CuPy's own upload avoids waiting only when it makes a new array. This takes the same way, through pinned
        # memory, which CuPy holds on to until the GPU has passed the event.
        data, cuda = array.ravel().view(uint8), self.xp.cuda
        with self.current:
            for start in range(0, data.size, _UPLOAD_BYTES):
                piece = data[start : start + _UPLOAD_BYTES]
                pinned = cuda.alloc_pinned_memory(piece.size)
                np.frombuffer(pinned, uint8, piece.size)[:] = piece
                (out.data + start).copy_from_host_async(pinned.ptr, piece.size)
                cuda.pinned_memory._add_to_watch_list(cuda.get_current_stream().record(), pinned)

    def to_host(self, array: Array) -> np.ndarray:
        self.raise_fault()
        with self.current:
            return array.get()

    def synchronize(self) -> None:
        """Wait for all work on this GPU, and raise what its checks found."""
        with self.lock:  # it would break a graph that another thread is capturing
            self.current.synchronize()
        self.raise_fault()

    def mark(self) -> Any:
        """An event that the GPU times when it comes to this point of the current stream."""
        with self.current:
            event = self.xp.cuda.Event()
            event.record()
        return event

    def microseconds(self, start: Any, stop: Any) -> float:
        """The time between two marks, for which it waits."""
        with self.current:
            stop.synchronize()
            return 1000 * self.xp.cuda.get_elapsed_time(start, stop)

    def matmul(self, a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
        out[...] = out + self.xp.matmul(a, b) if accumulate else self.xp.matmul(a, b)

    @cached_property
    def _fault(self) -> Array:
        """The number of the first check that failed, and the value at fault."""
        return self.from_host(np.zeros(2, int64))

    def check(self, error: Callable[..., Exception], *args: object) -> tuple[int, int]:
        """The address and the number by which a kernel reports a value. The next read raises `error(*args, value)`."""
        with self.lock:
            return self._fault.data.ptr, self._checks.setdefault((error, *args), len(self._checks) + 1)

    def raise_fault(self) -> None:
        """Wait for any checks that have not been read, and raise for the first that failed."""
        if not self.has_checked:
            return
        with self.lock, self.current:
            self.has_checked = False
            check, value = self._fault.get().tolist()
            if check:
                self._fault.fill(0)
                # In a variable of this frame the error would form a cycle, which keeps the callers' tensors alive.
                raise self._error(*list(self._checks)[check - 1], value)

    def _error(self, make: Callable[..., Exception], *args: object) -> Exception:
        error = make(*args)
        error.add_note(f"{self.device} met it earlier; what was computed from it since is not valid")
        return error


def _bounds(array: Array) -> tuple[int, int]:
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides)]
    start = array.data.ptr
    return start + sum(min(x, 0) for x in reaches), start + sum(max(x, 0) for x in reaches) + array.itemsize


_backends: dict[int, CudaBackend] = {}


def _load() -> tuple[Any, int]:
    """CuPy and the number of GPUs, or an error that says what is missing."""
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise ImportError(
            'device "cuda" needs CuPy: in the minigrad checkout run pip install ".[cuda13]", '
            'or ".[cuda12]" if nvidia-smi shows CUDA 12'
        ) from error
    try:
        return cupy, cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise RuntimeError(
            f"CUDA finds no usable GPU ({error}); check that nvidia-smi lists one, that the driver is as new as "
            'CuPy\'s CUDA and that CUDA_VISIBLE_DEVICES does not hide it, or use device="cpu"'
        ) from None


def device_count() -> int:
    """How many GPUs minigrad can use: 0 without CuPy or a driver."""
    try:
        return _load()[1]
    except (ImportError, RuntimeError):
        return 0


def backend_for(index: int) -> CudaBackend:
    """The backend of a GPU."""
    if index not in _backends:
        cupy, count = _load()
        if index >= count:
            raise RuntimeError(f"there is no device cuda:{index}: CUDA finds {count} GPU(s), numbered from 0")
        _backends.setdefault(index, CudaBackend(cupy, index))
    return _backends[index]


def backends_in_use() -> list[CudaBackend]:
    """Those of the GPUs that have been asked for."""
    return list(_backends.values())


def is_array(value: object) -> bool:
    """Whether something is a CuPy array."""
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def backend_of(array: Array) -> CudaBackend:
    """The backend of the GPU that holds `array`."""
    if not is_array(array):
        kind = type(array)
        raise TypeError(f"expected a tensor, or a NumPy or CuPy array, got {kind.__module__}.{kind.__name__}")
    return backend_for(array.data.device_id)
