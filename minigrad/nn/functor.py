"""A functor that is also a module."""

import inspect

from ..engine.node import Arg
from ..ops.functors import functor
from .hooks import call_with_hooks
from .module import Module


class Functor(Module, functor.Functor):
    """A formula with parameters, such as a learned activation. It runs as one kernel forward and one backward.

    Define `forward` and, if you like, the gradient forms of `minigrad.ops.Functor`. They give the derivative by the
    inputs; that by the parameters is derived from `forward`. In all else it is an ordinary module.
    """

    def __call__(self, *args: Arg, **kwargs: Arg) -> Arg:
        return call_with_hooks(self, self._kernel, args, kwargs) if self._hooks else self._kernel(*args, **kwargs)

    def _kernel(self, *args: Arg, inplace: bool = False, **kwargs: Arg) -> Arg:
        if kwargs:
            bound = inspect.signature(self.forward).bind(*args, **kwargs)
            if bound.kwargs:
                raise TypeError(
                    f"{self._name}: a formula takes its inputs in order, so pass all before {min(bound.kwargs)}"
                )
            args = bound.args
        return functor.Functor.__call__(self, *args, inplace=inplace)
