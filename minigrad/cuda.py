"""GPUs: whether there are any, waiting for one, and the precision of its float32 products."""

from .backend import cublas, naming
from .backend.cuda import backend_for, device_count

__all__ = ["allow_tf32", "device_count", "is_available", "is_tf32_allowed", "synchronize"]


def is_available() -> bool:
    """Whether CuPy is installed and finds a GPU."""
    return device_count() > 0


def synchronize(device: int | str | naming.device | None = None) -> None:
    """Wait for the work queued on a GPU, by default cuda:0. An id or label that was out of range raises here."""
    place = naming.device("cuda", device) if device is None or isinstance(device, int) else naming.device(device)
    if place.type != "cuda":
        raise ValueError(f"synchronize: expected a CUDA device, got {place}")
    backend_for(place.index or 0).synchronize()


def allow_tf32(enabled: bool = True) -> None:
    """Let float32 products on GPUs use tensor cores, which keep 11 bits of each operand. Off at the start."""
    if not isinstance(enabled, bool):
        raise TypeError(f"allow_tf32: expected True or False, got {enabled!r}")
    cublas.allow_tf32 = enabled


def is_tf32_allowed() -> bool:
    """What `allow_tf32` last set."""
    return cublas.allow_tf32
