"""The numbers that the library itself changes from step to step, such as random keys and Adam's corrections."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, TypeVarTuple

_Args = TypeVarTuple("_Args")
_R = TypeVar("_R")


class _Listening(threading.local):
    #: While `compile` records in this thread, it makes the calls of `replayed` functions.
    call: Callable[[Callable[..., Any], tuple[Any, ...]], Any] | None = None
    #: Told whenever Python reads a tensor's values.
    read: Callable[[], None] | None = None


listening = _Listening()


def replayed(function: Callable[[*_Args], _R]) -> Callable[[*_Args], _R]:
    """Mark a function that a compiled step calls again on every replay.

    It returns None, a large integer, or nested tuples of numbers. The integer, the tuples and their floats stay
    current where they reach an op or another such function as they are. Anything computed from them does not.
    """

    @functools.wraps(function)
    def call(*args: *_Args) -> _R:
        return function(*args) if listening.call is None else listening.call(function, args)

    return call
