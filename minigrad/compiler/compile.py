"""`compile`: run a function eagerly, record it twice, and from then on replay it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, overload

from ..autograd.decorator import Decorator, P, R
from ..engine.mode import as_step
from ..engine.mode import mode as thread_mode
from ..nn.functor import Functor
from ..nn.module import Module
from .capture.cache import Cache, Options, caches
from .capture.signature import signature_of

_M = TypeVar("_M", bound=Module)
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def _flagged(is_compiling: bool, function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    before = thread_mode.compiling
    try:
        thread_mode.compiling = is_compiling
        return function(*args, **kwargs)
    finally:
        thread_mode.compiling = before


class Compiled(Decorator[P, R]):
    """What `compile` makes of a function."""

    _unguarded = ("_replays", "_options")

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        super().__init__(function, options)
        self._replays = Cache(function, options=options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return _flagged(True, self._replays, args, kwargs)

    def _explain(self, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        """The plan for these arguments, or without any the one that was used last."""
        entry = self._replays.signatures.get(signature_of(args, kwargs)) if args or kwargs else self._replays.latest
        for variant in entry.variants if entry else ():
            if variant.plan and variant.is_ready:
                return variant.plan.describe()
        if entry and entry.reason:
            return f"The function runs eagerly. {entry.reason}"
        raise RuntimeError("explain: the function has no plan for these arguments yet; call it three times first")


class Disabled(Decorator[P, R]):
    """What `disable` makes of a function."""

    _unguarded = ("_function", "__wrapped__")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return as_step(self._run, self, "it is marked with compiler.disable")(*args, **kwargs)

    def _run(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return _flagged(False, self._function, *args, **kwargs)


def _compiled_module(module: _M, options: Options | None) -> _M:
    """An object of the module's class that shares all its attributes. Its `forward` is compiled, or else disabled."""
    kind = type(module)

    def reduce(self: Module, protocol: int) -> Any:
        return _compiled_module, (module, options)

    def forward(*args: object, **kwargs: object) -> Any:
        return module.forward(*args, **kwargs)

    def replace(self: Module, other: Callable[..., object]) -> None:
        type(self).forward = staticmethod(other)

    compiled = Disabled(forward) if options is None else Compiled(forward, options)
    members = {
        "forward": property(lambda self: compiled, replace),  # so that a `forward` among the attributes cannot hide it
        "__new__": lambda cls, *args, **kwargs: kind(*args, **kwargs),  # as in `type(model)(config)`
        "_orig_mod": property(lambda self: module),
        "__reduce_ex__": reduce,
        "__deepcopy__": lambda self, memo: _compiled_module(copy.deepcopy(module, memo), options),
        "__module__": kind.__module__,
    }
    twin = object.__new__(type(kind)(kind.__name__, (kind,), members))  # type: ignore[misc]
    object.__setattr__(twin, "__dict__", vars(module))
    return twin


class _Keywords(TypedDict, total=False):
    fullgraph: bool
    dynamic: bool | None
    mode: str | None
    disable: bool


@overload
def compile(model: _M, **keywords: Unpack[_Keywords]) -> _M: ...
@overload
def compile(model: Callable[P, R], **keywords: Unpack[_Keywords]) -> Callable[P, R]: ...
@overload
def compile(model: None = None, **keywords: Unpack[_Keywords]) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def compile(
    model: object = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    mode: str | None = None,
    disable: bool = False,
) -> Any:
    """Record the ops of a function or module, fuse them, and replay them on later calls.

    The first three calls with each input signature (shapes, dtypes and Python arguments) run eagerly, and later ones
    are replayed. The function may be a whole training step, with `backward` and the optimizer. If it cannot be
    replayed, it runs eagerly, and a warning gives the line, the reason and a remedy. `autograd.explain` shows the plan.

    Args:
        model: A function or a module. Leave it out to get a decorator with the other arguments.
        fullgraph: Raise an error instead of falling back to eager execution.
        dynamic: Accepted for PyTorch's sake, and ignored. Each set of shapes gets its own plan.
        mode: "reduce-overhead" replays as a CUDA graph on a GPU. PyTorch's other modes equal the default.
        disable: Return `model` unchanged.

    Returns:
        A function with the same results, or a module that shares the parameters and attributes of `model`.

    Example:
        >>> w = nn.Parameter(mg.ones(1))
        >>> optimizer = mg.optim.SGD([w], lr=0.25)
        >>> @mg.compile
        ... def step(x):
        ...     optimizer.zero_grad()
        ...     loss = (w * x).square().sum()
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss.detach()
        >>> [step(mg.ones(1)).item() for _ in range(5)]
        [1.0, 0.25, 0.0625, 0.015625, 0.00390625]
    """
    if mode not in _MODES:
        raise ValueError(f"compile: mode must be one of {', '.join(map(repr, _MODES))}, not {mode!r}")
    if model is None:
        return functools.partial(compile, fullgraph=fullgraph, dynamic=dynamic, mode=mode, disable=disable)
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"compile: expected a function or a module, got {model!r}")
    if disable or isinstance(model, Functor):  # which is one kernel already
        return model
    options = Options(strict=fullgraph, graphs=mode == "reduce-overhead")
    return _compiled_module(model, options) if isinstance(model, Module) else Compiled(model, options)


@overload
def disable(fn: _M, recursive: bool = True, *, reason: str | None = None) -> _M: ...
@overload
def disable(fn: Callable[P, R], recursive: bool = True, *, reason: str | None = None) -> Callable[P, R]: ...
@overload
def disable(*, recursive: bool = True, reason: str | None = None) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def disable(fn: object = None, recursive: bool = True, *, reason: str | None = None) -> object:
    """Make a function or module run as Python on every call of a compiled function, while the rest is replayed.

    It may read tensors' values, print, count, or use shapes that depend on data. Gradients flow through it. What it
    calls runs eagerly too, unless that is compiled itself.

    Args:
        fn: A function or a module. Leave it out to get a decorator.
        recursive: Accepted for PyTorch's sake, and ignored.
        reason: Accepted for PyTorch's sake, and ignored.

    Returns:
        A function or module that is called as `fn` is.

    Example:
        >>> losses = []
        >>> @mg.compiler.disable
        ... def log(loss):
        ...     losses.append(loss.item())
        >>> @mg.compile
        ... def step(x):
        ...     log((2 * x).sum())
        >>> for i in range(5):
        ...     step(mg.tensor([float(i)]))
        >>> losses
        [0.0, 2.0, 4.0, 6.0, 8.0]
    """
    if fn is None:
        return disable
    if not callable(fn) or isinstance(fn, type):
        raise TypeError(f"compiler.disable: expected a function or a module, got {fn!r}")
    return _compiled_module(fn, None) if isinstance(fn, Module) else Disabled(fn)


def is_compiling() -> bool:
    """True inside a compiled function, even in the calls that run eagerly, but not under `disable`."""
    return thread_mode.compiling


def reset() -> None:
    """Discard the plans of all compiled functions. Each is recorded again when it is next called."""
    for cache in list(caches):
        cache.reset()
