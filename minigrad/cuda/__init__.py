"""GPUs: whether there are any, waiting for one, its memory, and the precision of its float32 products."""

from typing import cast

from ..runtime import cublas, naming
from ..engine import random
from ..runtime.cuda import CudaBackend, backends_in_use, device_count
from ..runtime.devices import Device, backend_for, current_gpu
from . import amp
from .accelerator import is_available

__all__ = [
    "allow_tf32", "amp", "current_device", "device_count", "empty_cache", "get_device_name", "is_available",
    "is_bf16_supported", "is_tf32_allowed", "manual_seed", "manual_seed_all", "max_memory_allocated",
    "memory_allocated", "memory_reserved", "reset_peak_memory_stats", "set_device", "synchronize",
]  # fmt: skip


def _gpu(caller: str, device: Device) -> CudaBackend:
    return cast(CudaBackend, backend_for(naming.gpu(caller, device)))


def is_bf16_supported(including_emulation: bool = False) -> bool:
    """Whether the current GPU computes in bfloat16, which needs compute capability 8.0 or later.

    An older GPU can store bfloat16 and compute in float32. That counts only with `including_emulation`.
    """
    return is_available() and (including_emulation or int(_gpu("cuda", None).current.compute_capability) >= 80)


def get_device_name(device: Device = None) -> str:
    """The model name of a GPU, by default the current one."""
    backend = _gpu("get_device_name", device)
    return backend.xp.cuda.runtime.getDeviceProperties(backend.device.index)["name"].decode()


def set_device(device: Device) -> None:
    """Choose the GPU that "cuda" means, and make it CUDA's current device in this thread.

    Nothing else changes CUDA's current device, so call it in each thread that must leave GPU 0 alone.
    """
    backend = _gpu("set_device", device)
    backend.current.use()
    current_gpu[0] = backend.device.index or 0


def current_device() -> int:
    """The index of the GPU that "cuda" means: at first 0."""
    return current_gpu[0]


def synchronize(device: Device = None) -> None:
    """Wait for the work queued on a GPU, by default the current one. An index that was out of range raises here."""
    _gpu("synchronize", device).synchronize()


def manual_seed(seed: int) -> None:
    """Seed the generator that GPUs share with the CPU. Without a GPU it does nothing, as in PyTorch."""
    if is_available():
        random.manual_seed(seed)


manual_seed_all = manual_seed


def empty_cache() -> None:
    """Return the idle memory of every GPU in use to the driver, and the pinned host memory of finished uploads."""
    for backend in backends_in_use():
        with backend.lock, backend.current:
            backend.pool.free_all_blocks()
            backend.xp.get_default_pinned_memory_pool().free_all_blocks()


def memory_allocated(device: Device = None) -> int:
    """The bytes of live arrays in CuPy's default pool on a GPU, by default the current one. 0 without a GPU."""
    return _gpu("memory_allocated", device).memory()[0] if is_available() else 0


def memory_reserved(device: Device = None) -> int:
    """`memory_allocated`, plus the idle memory that the pool keeps for new arrays. 0 without a GPU."""
    return _gpu("memory_reserved", device).memory()[1] if is_available() else 0


def max_memory_allocated(device: Device = None) -> int:
    """The peak of `memory_allocated` since the start, or since `reset_peak_memory_stats`.

    It leaves out the memory that CuPy takes briefly for its own work, such as sorting.
    """
    return _gpu("max_memory_allocated", device).memory()[2] if is_available() else 0


def reset_peak_memory_stats(device: Device = None) -> None:
    """Reset `max_memory_allocated` to what is allocated now."""
    if is_available():
        backend = _gpu("reset_peak_memory_stats", device)
        backend.peak = backend.memory()[0]


def allow_tf32(enabled: bool = True) -> None:
    """Let float32 matrix products on GPUs use tensor cores, which is faster but less precise. It is off by default.

    Args:
        enabled: If True, a product keeps only 11 bits of each operand's significand.

    Example:
        >>> mg.cuda.allow_tf32(False)
        >>> mg.cuda.is_tf32_allowed()
        False
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"allow_tf32: expected True or False, got {enabled!r}")
    cublas.allow_tf32 = enabled


def is_tf32_allowed() -> bool:
    """Whether float32 matrix products on GPUs may use tensor cores. See `allow_tf32`."""
    return cublas.allow_tf32
