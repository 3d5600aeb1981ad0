"""What scripts ask about, and set in, PyTorch's backends."""

from . import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
