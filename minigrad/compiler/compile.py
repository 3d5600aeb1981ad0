"""`compile`: run a function eagerly, record it twice, and from then on replay it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar, Unpack, overload

from ..autograd.decorator import Decorator, P, R
from ..nn.functor import Functor
from ..nn.module import Module
from .capture.cache import Cache, Options
from .capture.signature import signature_of

_M = TypeVar("_M", bound=Module)
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


class Compiled(Decorator[P, R]):
    """What `compile` makes of a function."""

    _unguarded = ("_replays", "_options")

    def __init__(self, function: Callable[P, R], options: Options) -> None:
        super().__init__(function, options)
        self._replays = Cache(function, options=options)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._replays(args, kwargs)

    def _explain(self, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        """The plan for these arguments, or without any the one that was used last."""
        signatures = self._replays.signatures
        chosen = [signatures.get(signature_of(args, kwargs))] if args or kwargs else [*signatures.values()][::-1]
        for replay in (variant.replay for entry in chosen if entry for variant in entry.variants):
            if replay is not None:
                return replay.schedule.describe()
        raise RuntimeError("explain: the function has no plan for such arguments yet; call it three times first")


def _compiled_module(module: _M, options: Options) -> _M:
    """An object of the module's class that shares all its attributes, and whose `forward` is compiled."""
    kind = type(module)

    def reduce(self: Module, protocol: int) -> Any:
        return _compiled_module, (module, options)

    def forward(*args: object, **kwargs: object) -> Any:
        return module.forward(*args, **kwargs)

    def replace(self: Module, other: Callable[..., object]) -> None:
        type(self).forward = staticmethod(other)

    compiled = Compiled(forward, options)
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
    """A function or module that gives what `model` gives, and from its fourth call on does so without Python.

    What cannot be replayed runs eagerly with a warning, or raises if `fullgraph` is set. Each shape gets a plan of its
    own whatever `dynamic` says, and the only `mode` that differs is "reduce-overhead": on a GPU it makes a CUDA graph.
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
