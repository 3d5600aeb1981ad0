"""`fuse`: a plain function as one kernel, and the means to look inside kernels."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

from ..backend.dtypes import FLOATS
from ..core.tensor import Tensor
from ..kernels.composites import expand
from ..ops.functor import Functor
from ..ops.fused import Fused
from ..ops.op import OUT
from ..ops.symbol import Symbol
from ..ops.tracing import Traced


class fuse:
    """Make a function of tensors and Python scalars run as one kernel forward and one backward.

    It may use elementwise maths, functors, broadcasting and reductions along the last axis, and return
    one tensor or a tuple. Only its inputs are kept for backward. Use it as a decorator or call it.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"fuse: expected a function, got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # As a decorator it has taken the function's name, so it must be pickled by that name itself.
        owner = vars(sys.modules[self.__module__]) if self.__module__ in sys.modules else {}
        name = getattr(self, "__qualname__", "")
        return name if owner.get(name) is self else (fuse, (self._function,))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        functor, tensors = self._as_functor(args, kwargs)
        # Inside another formula this one is simply a part of it.
        if not tensors or any(isinstance(arg, Symbol) for arg in (*args, *kwargs.values())):
            return self._function(*args, **kwargs)
        return functor(*tensors)

    def _as_functor(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Functor, list[Tensor]]:
        def formula(*symbols: Symbol) -> Any:
            rest = iter(symbols)
            result = self._function(
                *[next(rest) if isinstance(arg, Tensor) else arg for arg in args],
                **{name: next(rest) if isinstance(arg, Tensor) else arg for name, arg in kwargs.items()},
            )
            return tuple(result) if isinstance(result, list) else result

        return Traced(formula, self._function), [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]


class KernelText(NamedTuple):
    """A kernel's expanded primitives, and the code that its target generates. Printing shows both."""

    primitives: str
    code: str

    def __str__(self) -> str:
        return f"{self.primitives}\n\n{self.code}"


def explain(formula: Callable[..., Any], *args: Any, backward: bool = False, **kwargs: Any) -> KernelText:
    """The forward or backward kernel that a functor, or a function as `fuse` takes it, runs for `args`."""
    if not isinstance(formula, Functor):
        fused = formula if isinstance(formula, fuse) else fuse(formula)
        formula, tensors = fused._as_functor(args, kwargs)
        args = tuple(tensors)
    arrays = [arg._array if isinstance(arg, Tensor) else arg for arg in args]
    op, extra = formula._bind(arrays)
    assert isinstance(op, Fused)
    arrays += [arg._array if isinstance(arg, Tensor) else arg for arg in extra]
    kernel: Any = op.kernel
    if backward:
        results = kernel.run(arrays)
        needs = tuple(signature is not None and signature[1] in FLOATS for signature in op.signatures)
        plan = op.plan(needs, tuple(result.dtype in FLOATS for result in results))
        kept = {**dict(enumerate(arrays)), OUT: results[0]}
        kernel, arrays = plan.kernel, [(results if upstream else kept)[i] for upstream, i in plan.sources]
        if kernel is None:
            return KernelText("the upstream gradient is passed on as it is", "")
    return KernelText(str(expand(kernel.spec.program, kernel.spec.dtype)), kernel.source(arrays))
