"""`with` blocks that Ctrl-C cannot leave half done.

Python raises `KeyboardInterrupt` when a Python function starts, a native call returns or a loop goes round. So it can
skip all of an `__exit__` that is written in Python, and in a finalizer it is printed and lost.
"""

import _thread
import functools
import io
import operator
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Generic, ParamSpec, TypeVar

from .callers import frames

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
def uninterrupted(inside: Callable[[FrameType], bool] | None = None) -> Iterator[None]:
    """Hold back Ctrl-C until the end of a brief block or function, or only while a frame that is `inside` is running.

    Such a frame must not be traced: there the signal would come again and again at one instruction.
    """
    handler, arrived = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def hold(number: int, frame: FrameType | None) -> None:
        if inside is None:
            arrived.append(frame)
        elif handler is signal.default_int_handler and any(map(inside, frames())):
            _ = [*map(_thread.interrupt_main, [signal.SIGINT])]  # no call, or the signal would come again in here
        else:
            handler(number, frame)

    try:
        signal.signal(signal.SIGINT, hold)
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is hold:
            signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(signal.SIGINT, arrived[0])
