"""The numbers that the library itself changes from step to step, such as random keys and Adam's corrections."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, TypeVarTuple

_Args = TypeVarTuple("_Args")
_R = TypeVar("_R")


class _Recorder(Protocol):
    """What `compile` must hear of besides ops."""

    def call(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Make the call of a `replayed` function."""

    def made(self, x: Any) -> None:
        """A tensor was made from data."""

    def refuse(self, cause: str, remedy: str) -> None:
        """Note that the line now running cannot be replayed."""

    def read(self, x: Any) -> None:
        """Python is about to read a tensor's values."""


class _Listening(threading.local):
    recorder: _Recorder | None = None


listening = _Listening()


def replayed(function: Callable[[*_Args], _R]) -> Callable[[*_Args], _R]:
    """Mark a function that a compiled step calls again on every replay.

    It returns None, a large integer, or nested tuples of numbers. The integer, the tuples and their floats stay
    current where they reach an op or another such function as they are. Anything computed from them does not.
    """

    @functools.wraps(function)
    def call(*args: *_Args) -> _R:
        return function(*args) if listening.recorder is None else listening.recorder.call(function, args)

    return call
