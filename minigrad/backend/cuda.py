"""The CUDA backend, on CuPy. CuPy is imported when a GPU is first asked for."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import cublas, nvrtc
from .arrays import Array, Backend, out_of_range
from .dtypes import int64
from .naming import device

_CHECK_THREADS, _MOST_CHECK_BLOCKS = 256, 1024
#: Notes the number of the first check that fails, and its bad id.
CHECK_SOURCE = """
extern "C" __global__ void kernel(
    const long long* ids, unsigned long long* fault,
    long long count, long long low, long long high, long long allowed, long long check) {
  const long long step = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += step) {
    const long long id = ids[i];
    if ((id < low || id >= high) && id != allowed && atomicCAS(fault, 0ULL, (unsigned long long)check) == 0)
      fault[1] = id;
  }
}
"""


class CudaBackend(Backend):
    """CuPy arrays on one GPU."""

    tile_size = 1 << 25
    multiplies_halves = True

    def __init__(self, cupy: Any, index: int) -> None:
        self.device = device("cuda", index)
        self._cupy, self._gpu = cupy, cupy.cuda.Device(index)
        self._functions: dict[str, Any] = {}
        self._fault = self.xp.zeros(2, int64)
        self._checks: dict[tuple[str, int, int], int] = {}  # the number by which the device names each
        self._unread_checks = False

    @property
    def xp(self) -> Any:
        """CuPy, with this GPU made current: CuPy allocates and launches there, wherever the operands are."""
        self._gpu.use()
        return self._cupy

    def select(self) -> None:
        self._gpu.use()

    def function(self, source: str) -> Callable[..., None]:
        """The `kernel` that `source` defines, to be called with (grid, block, arguments) on the current GPU."""
        if source not in self._functions:
            module = self.xp.cuda.Module()
            module.load(nvrtc.compile_source(self._cupy, source, int(self._gpu.compute_capability)))
            self._functions[source] = module.get_function("kernel")
        return self._functions[source]

    def from_host(self, array: np.ndarray) -> Array:
        return self.xp.asarray(array)

    def to_host(self, array: Array) -> np.ndarray:
        self._raise_fault()
        self._gpu.use()
        return array.get()

    def synchronize(self) -> None:
        """Wait for all work on this GPU, and raise what `check_range` found."""
        self._gpu.synchronize()
        self._raise_fault()

    def matmul(self, a: Array, b: Array, out: Array, accumulate: bool = False) -> None:
        cublas.matmul(self.xp, a, b, out, accumulate)

    def add_at(self, out: Array, index: tuple[Any, ...], values: Array) -> None:
        self.xp.add.at(out, index, values)

    def check_range(self, op: str, ids: Array, low: int, high: int, ignore: int | None = None) -> None:
        if not ids.size:
            return
        if low >= high and ignore is None:
            # CuPy wraps a bad index into the axis, which is harmless unless there is nothing to wrap into.
            raise out_of_range(op, int(self.to_host(ids).flat[0]), low, high)
        self._gpu.use()
        check = self._checks.setdefault((op, low, high), len(self._checks) + 1)
        numbers = ids.size, low, high, low if ignore is None else ignore, check
        blocks = min(-(-ids.size // _CHECK_THREADS), _MOST_CHECK_BLOCKS)
        dense = ids.astype(int64, order="C", copy=False)
        self.function(CHECK_SOURCE)((blocks,), (_CHECK_THREADS,), (dense, self._fault, *map(np.int64, numbers)))
        self._unread_checks = True

    def _raise_fault(self) -> None:
        if not self._unread_checks:
            return
        self._unread_checks = False
        self._gpu.use()
        check, value = self._fault.get().tolist()
        if check:
            self._fault.fill(0)
            op, low, high = list(self._checks)[check - 1]
            error = out_of_range(op, value, low, high)
            error.add_note(f"{self.device} met it earlier; what was computed from it since is not valid")
            raise error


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


def _explain_out_of_memory(cupy: Any) -> None:
    """Add advice to CuPy's error. Every array comes from its allocator, so this one place sees them all."""
    allocate = cupy.cuda.get_allocator()

    def explained(size: int) -> Any:
        try:
            return allocate(size)
        except cupy.cuda.memory.OutOfMemoryError as error:
            advice = "The GPU is full: use a smaller batch, train under autocast, or evaluate under no_grad."
            error.args = (f"{error} {advice}",)
            raise

    cupy.cuda.set_allocator(explained)


def device_count() -> int:
    """How many GPUs minigrad can use: 0 without CuPy or a driver."""
    try:
        return _load()[1]
    except (ImportError, RuntimeError):
        return 0


def backend_for(index: int) -> CudaBackend:
    """The backend of a GPU, which becomes the current one."""
    if index not in _backends:
        cupy, count = _load()
        if index >= count:
            raise RuntimeError(f"there is no device cuda:{index}: CUDA finds {count} GPU(s), numbered from 0")
        first = not _backends
        _backends.setdefault(index, CudaBackend(cupy, index))
        if first:
            _explain_out_of_memory(cupy)
    backend = _backends[index]
    backend._gpu.use()
    return backend


def backend_of(array: Array) -> CudaBackend:
    """The backend of the GPU that holds `array`."""
    cupy = sys.modules.get("cupy")
    if cupy is None or not isinstance(array, cupy.ndarray):
        kind = type(array)
        raise TypeError(f"expected a tensor, or a NumPy or CuPy array, got {kind.__module__}.{kind.__name__}")
    return backend_for(array.data.device_id)
