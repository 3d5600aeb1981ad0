"""The switches that turn recording on and off."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from ..engine.mode import mode
from ..runtime.interrupts import native_exit

_F = TypeVar("_F", bound=Callable[..., Any])


class set_grad_enabled:
    """Turn gradient recording on or off in this thread: at once, for a `with` block, or for a decorated function."""

    def __init__(self, enabled: bool) -> None:
        self._before, self._enabled = mode.recording, bool(enabled)
        mode.recording = self._enabled

    def __enter__(self) -> None:
        mode.recording = self._enabled

    def __exit__(self, *exception: object) -> None:
        mode.recording = self._before

    def __call__(self, function: _F) -> _F:
        mode.recording = self._before
        return _GradMode(self._enabled)(function)


class _GradMode:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before += [mode.recording]
        mode.recording = self._enabled

    @native_exit
    def __exit__(self) -> Callable[[], None]:
        return map(setattr, [mode], ["recording"], iter(self._before.pop, None)).__next__

    def __call__(self, function: _F) -> _F:
        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> Any:
            with _GradMode(self._enabled):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def generate(*args: object, **kwargs: object) -> Any:
            # The mode holds while the generator runs, and not in its caller between two items.
            generator = function(*args, **kwargs)
            resume, sent = generator.send, None
            while True:
                try:
                    with _GradMode(self._enabled):
                        item = resume(sent)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, sent = generator.send, (yield item)
                except BaseException as error:  # closing it raises one too
                    resume, sent = generator.throw, error

        return cast(_F, generate if inspect.isgeneratorfunction(function) else call)


@overload
def no_grad(function: None = None) -> _GradMode: ...
@overload
def no_grad(function: _F) -> _F: ...
def no_grad(function: _F | None = None) -> _GradMode | _F:
    """Turn gradient recording off in this thread, for a `with` block or a decorated function.

    Args:
        function: The function to decorate, when it is written as `@no_grad` without parentheses.

    Returns:
        A context manager that is also a decorator, or else the decorated function.

    Example:
        >>> x = mg.ones(2, requires_grad=True)
        >>> with mg.no_grad():
        ...     y = 2 * x
        >>> y.requires_grad
        False
    """
    return _GradMode(False) if function is None else _GradMode(False)(function)


@overload
def enable_grad(function: None = None) -> _GradMode: ...
@overload
def enable_grad(function: _F) -> _F: ...
def enable_grad(function: _F | None = None) -> _GradMode | _F:
    """A context manager and decorator that turns gradient recording on, even inside `no_grad`."""
    return _GradMode(True) if function is None else _GradMode(True)(function)


@overload
def inference_mode(mode: bool = True) -> _GradMode: ...
@overload
def inference_mode(mode: _F) -> _F: ...
def inference_mode(mode: bool | _F = True) -> _GradMode | _F:
    """The same as `no_grad`. With False it is the same as `enable_grad`."""
    return no_grad(mode) if callable(mode) else _GradMode(not mode)


def is_grad_enabled() -> bool:
    """Whether autograd is recording operations in this thread."""
    return mode.recording
