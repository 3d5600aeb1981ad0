"""Gradients on request, custom layers, and the tools that check them."""

from .._signatures import publish as _publish
from . import functional
from .anomaly import detect_anomaly, set_detect_anomaly
from .checker import CoverageWarning, GradcheckError, KinkWarning, gradcheck, gradgradcheck
from .drawing import to_dot
from .function import Function, once_differentiable
from .fuse import explain, fuse
from .grad import backward, grad

__all__ = [
    "CoverageWarning", "Function", "GradcheckError", "KinkWarning", "backward", "detect_anomaly", "explain",
    "functional", "fuse", "grad", "gradcheck", "gradgradcheck", "once_differentiable", "set_detect_anomaly",
    "to_dot",
]  # fmt: skip
_publish(fuse, once_differentiable)
