"""A functor that is also a module."""

import inspect

from ..engine.node import Arg
from ..ops.functors import functor
from .hooks import call_with_hooks
from .module import Module


class Functor(Module, functor.Functor):
    """A formula with parameters, such as a learned activation. It runs as one kernel forward and one backward.

    Define `forward`, under the rules of `minigrad.ops.Functor`. That class's gradient methods, such as `use_x`, are
    optional, and give the derivative with respect to the inputs. The parameters' gradients are always derived from
    `forward`. In every other way it is an ordinary `Module`.

    Example:
        >>> class Swish(nn.Functor):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.beta = nn.Parameter(mg.tensor(0.0))
        ...     def forward(self, x):
        ...         return x * (self.beta * x).sigmoid()
        >>> swish = Swish()
        >>> swish(mg.tensor([2.0, 4.0])).sum().backward()
        >>> swish.beta.grad.item()
        5.0
        >>> mg.autograd.gradcheck(swish)
        True
    """

    def __call__(self, *args: Arg, **kwargs: Arg) -> Arg:
        return call_with_hooks(self, self._kernel, args, kwargs) if self._hooks else self._kernel(*args, **kwargs)

    def _kernel(self, *args: Arg, inplace: bool = False, **kwargs: Arg) -> Arg:
        if kwargs:
            bound = inspect.signature(self.forward).bind(*args, **kwargs)
            if bound.kwargs:
                raise TypeError(
                    f"{self._name}: a functor's inputs are positional, so pass all before {min(bound.kwargs)}"
                )
            args = bound.args
        return functor.Functor.__call__(self, *args, inplace=inplace)
