"""Gradients on request, custom layers, and the tools that check them."""

from .checker import GradcheckError, KinkWarning, gradcheck, gradgradcheck
from .function import Function, once_differentiable
from .fusion import explain, fuse
from .walks import backward, grad

__all__ = [
    "Function",
    "GradcheckError",
    "KinkWarning",
    "backward",
    "explain",
    "fuse",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "once_differentiable",
]
