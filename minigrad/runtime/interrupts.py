"""`with` blocks that Ctrl-C cannot leave half done.

Python raises `KeyboardInterrupt` when a Python function starts, a native call returns or a loop goes round. So it can
skip all of an `__exit__` that is written in Python, and in a finalizer it is printed and lost.
"""

import functools
import io
import operator
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Generic, ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Closer(io.IOBase):
    """The base's `__exit__` is native, and only calls `close`."""

    closed = True  # or its finalizer would call `close` too


class native_exit(Generic[_T]):
    """An `__exit__` that runs no Python of its own. It calls the native function that `method` returns."""

    def __init__(self, method: Callable[[_T], Callable[[], None]]) -> None:
        self._method = method

    def __get__(self, block: _T | None, kind: type) -> Callable[..., None]:
        if block is None:  # as `ExitStack` asks
            return lambda block, *exception: self._method(block)()
        closer = _Closer()
        vars(closer)["close"] = self._method(block)
        return closer.__exit__


class Block:
    """A context manager and decorator from a generator, which is closed when the block ends."""

    def __init__(self, start: Callable[[], Iterator[None]]) -> None:
        self._start, self._running = start, list[Callable[[], None]]()

    def __enter__(self) -> None:
        generator = self._start()
        close = [generator.close]  # type: ignore[attr-defined]
        for _ in generator:  # unlike `next`, this is no call
            self._running += close
            return

    @native_exit
    def __exit__(self) -> Callable[[], None]:
        return map(operator.call, iter(self._running.pop, None)).__next__

    def __call__(self, function: Callable[_P, _T]) -> Callable[_P, _T]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            with Block(self._start):
                return function(*args, **kwargs)

        return call


def block(function: Callable[_P, Iterator[None]]) -> Callable[_P, Block]:
    """As `contextmanager`, for a generator with a `finally`. That is sure to run as far as its first call."""
    return functools.wraps(function)(lambda *args, **kwargs: Block(functools.partial(function, *args, **kwargs)))


@block
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C until the end of a brief block or function."""
    handler, arrived = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    try:
        signal.signal(signal.SIGINT, lambda *args: arrived.append(args))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])


@block
def delivering_interrupts() -> Iterator[None]:
    """If a finalizer swallows a Ctrl-C inside the block, raise it at the end."""
    hook, lost = sys.unraisablehook, []
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        sys.unraisablehook = lambda info: lost.append(True) if info.exc_type is KeyboardInterrupt else hook(info)
        yield
    finally:
        sys.unraisablehook = hook
        if lost:
            raise KeyboardInterrupt
