"""Gradients on request, custom layers, and the tools that check them."""

from .fusion import explain, fuse
from .walks import backward, grad

__all__ = ["backward", "explain", "fuse", "grad"]
