"""Layers, activations and losses as functions."""

import typing as _typing

from . import activations, layers, losses
from .activations import *
from .attention import scaled_dot_product_attention as scaled_dot_product_attention
from .layers import *
from .losses import *

if not _typing.TYPE_CHECKING:  # type checkers follow the stars, but cannot read a computed list
    __all__ = ["scaled_dot_product_attention"]
    for _part in (activations, layers, losses):
        __all__ += _part.__all__
