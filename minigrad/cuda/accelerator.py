"""`minigrad.accelerator`: GPUs under PyTorch's name for any kind of them."""

from ..runtime import naming
from ..runtime.cuda import device_count

__all__ = ["current_accelerator", "device_count", "is_available"]


def is_available() -> bool:
    """Whether CuPy is installed and finds a GPU. minigrad imports CuPy only when a GPU is first asked for."""
    return device_count() > 0


def current_accelerator(check_available: bool = False) -> naming.device | None:
    """`device("cuda")`, or None without a GPU."""
    return naming.device("cuda") if is_available() else None
