"""GPUs: whether there are any, waiting for one, and the precision of its float32 products."""

from typing import cast

from ..backend import cublas, naming, random
from ..backend.cuda import CudaBackend, device_count
from ..backend.devices import Device, backend_for, current_gpu
from . import amp
from .accelerator import is_available

__all__ = [
    "allow_tf32", "amp", "current_device", "device_count", "empty_cache", "is_available", "is_bf16_supported",
    "is_tf32_allowed", "manual_seed", "manual_seed_all", "set_device", "synchronize",
]  # fmt: skip


def is_bf16_supported() -> bool:
    """Whether there is a GPU. Kernels handle bfloat16 on all of them."""
    return is_available()


def set_device(device: Device) -> None:
    """Choose the GPU that "cuda" means."""
    current_gpu[0] = backend_for(naming.gpu("set_device", device)).device.index or 0


def current_device() -> int:
    """The index of the GPU that "cuda" means: at first 0."""
    return current_gpu[0]


def synchronize(device: Device = None) -> None:
    """Wait for the work queued on a GPU, by default the current one. An index that was out of range raises here."""
    cast(CudaBackend, backend_for(naming.gpu("synchronize", device))).synchronize()


def manual_seed(seed: int) -> None:
    """Seed the generator that GPUs share with the CPU. Without a GPU it does nothing, as in PyTorch."""
    if is_available():
        random.manual_seed(seed)


manual_seed_all = manual_seed


def empty_cache() -> None:
    """Return the current GPU's idle memory to the driver, if there is a GPU."""
    if is_available():
        backend_for("cuda").xp.get_default_memory_pool().free_all_blocks()


def allow_tf32(enabled: bool = True) -> None:
    """Let float32 products on GPUs use tensor cores, which keep 11 bits of each operand. Off at the start."""
    if not isinstance(enabled, bool):
        raise TypeError(f"allow_tf32: expected True or False, got {enabled!r}")
    cublas.allow_tf32 = enabled


def is_tf32_allowed() -> bool:
    """What `allow_tf32` last set."""
    return cublas.allow_tf32
