"""Modules: layers, activations, losses and the blocks of a transformer."""

import typing as _typing

from .._signatures import publish as _publish
from ..runtime.imports import add_module as _add_module
from . import activations, channels, containers, layers, losses, module, resizing, rnn, transformer, windows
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
from .functional.linear_loss import LinearCrossEntropyOptions as LinearCrossEntropyOptions
from .functor import Functor as Functor
from .layers import *
from .losses import *
from .module import *
from .resizing import *
from .rnn import *
from .transformer import *
from .windows import *

_publish(activations.ReLU)  # with its bases, from which the other modules inherit

if not _typing.TYPE_CHECKING:  # type checkers follow the stars, but cannot read a computed list
    __all__ = ["BertAttention", "BertLayer", "BertMLP", "Functor", "functional", "init", "parallel", "utils"]
    __all__ += ["LinearCrossEntropyOptions"]
    for _part in (activations, channels, containers, layers, losses, module, resizing, rnn, transformer, windows):
        __all__ += _part.__all__

    # PyTorch's `nn.modules` and its files, from which scripts import layers and their base classes.
    _layers = {name: globals()[name] for name in __all__ if name[0].isupper()}
    _layers |= {"_BatchNorm": channels._BatchNorm, "_ConvNd": windows._Conv}
    _add_module(f"{__name__}.modules", _layers)
    for _part in "activation batchnorm container conv dropout linear loss module normalization rnn transformer".split():  # noqa: SIM905
        _add_module(f"{__name__}.modules.{_part}", _layers)
