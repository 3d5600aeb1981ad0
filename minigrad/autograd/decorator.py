"""The base of `fuse` and of what `compile` makes of a function."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

P = ParamSpec("P")
_Q = ParamSpec("_Q")
R = TypeVar("R")


class Decorator(Generic[P, R]):
    """Stands for a function: it has its name, binds as a method, and pickles as it does."""

    def __init__(self, function: Callable[P, R], *options: object) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function, self._options = function, options

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Decorator[Concatenate[Any, _Q], R]", instance: object, owner: object = None
    ) -> Callable[_Q, R]: ...
    def __get__(self: Any, instance: object, owner: object = None) -> object:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[object, ...]:
        # As a decorator it has taken the function's name, so it must be pickled by that name itself.
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (type(self), (self._function, *self._options))
