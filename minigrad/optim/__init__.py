"""Optimizers, schedules for their learning rates, and averages of the weights."""

from .._signatures import publish as _publish
from . import lr_scheduler, swa_utils
from .adam import Adam, AdamW
from .adaptive import Adadelta, Adagrad, RMSprop
from .lbfgs import LBFGS
from .muon import Muon
from .optimizer import Optimizer
from .sgd import SGD

__all__ = [
    "LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Muon", "Optimizer", "RMSprop", "lr_scheduler", "swa_utils",
]  # fmt: skip
_publish(SGD, Adadelta, Adagrad, AdamW, RMSprop)
