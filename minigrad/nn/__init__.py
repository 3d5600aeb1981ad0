"""Modules: layers, activations, losses and the blocks of a transformer."""

import typing as _typing

from . import activations, channels, containers, layers, losses, module, resizing, transformer, windows
from . import attention as attention
from . import functional as functional
from . import init as init
from . import parallel as parallel
from . import utils as utils
from .activations import *
from .bert import BertAttention as BertAttention
from .bert import BertLayer as BertLayer
from .bert import BertMLP as BertMLP
from .channels import *
from .containers import *
from .functor import Functor as Functor
from .layers import *
from .losses import *
from .module import *
from .resizing import *
from .transformer import *
from .windows import *

if not _typing.TYPE_CHECKING:  # type checkers follow the stars, but cannot read a computed list
    __all__ = ["BertAttention", "BertLayer", "BertMLP", "Functor", "functional", "init", "parallel", "utils"]
    for _part in (activations, channels, containers, layers, losses, module, resizing, transformer, windows):
        __all__ += _part.__all__
