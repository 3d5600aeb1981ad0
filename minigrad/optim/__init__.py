"""Optimizers, and schedules for their learning rates."""

import typing as _typing

from .adam import Adam, AdamW
from .adaptive import Adadelta, Adagrad, RMSprop
from .optimizer import Optimizer
from .sgd import SGD

if _typing.TYPE_CHECKING:
    from . import lr_scheduler
else:

    def __getattr__(name: str) -> object:
        """The schedules are loaded when they are first named, so that importing minigrad stays quick."""
        if name != "lr_scheduler":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import minigrad.optim.lr_scheduler

        return minigrad.optim.lr_scheduler


__all__ = ["SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]
