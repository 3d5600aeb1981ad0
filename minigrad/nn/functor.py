"""A functor that is also a module."""

from functools import partial
from typing import Any

from .._types import UserFunction
from ..ops.functors import functor
from .hooks import call_with_hooks
from .module import Module


class Functor(Module, functor.Functor):
    """A formula with parameters, such as a learned activation. It runs as one kernel forward and one backward.

    Define `forward` and, if you like, the gradient forms of `minigrad.ops.Functor`. They give the derivative by the
    inputs; that by the parameters is derived from `forward`. In all else it is an ordinary module.
    """

    def __call__(self, *args: object, **kwargs: object) -> Any:
        kernel: UserFunction = partial(functor.Functor.__call__, self)
        return call_with_hooks(self, kernel, args, kwargs) if self._hooks else kernel(*args, **kwargs)
