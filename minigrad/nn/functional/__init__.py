"""Layers, activations and losses as functions."""

import typing as _typing

from . import activations, channels, layers, losses, resizing, vectors, windows
from .activations import *
from .attention import scaled_dot_product_attention as scaled_dot_product_attention
from .channels import *
from .layers import *
from .linear_loss import linear_cross_entropy as linear_cross_entropy
from .losses import *
from .resizing import *
from .vectors import *
from .windows import *

if not _typing.TYPE_CHECKING:  # type checkers follow the stars, but cannot read a computed list
    __all__ = ["linear_cross_entropy", "scaled_dot_product_attention"]
    for _part in (activations, channels, layers, losses, resizing, vectors, windows):
        __all__ += _part.__all__
