"""Tell a user's code from minigrad's, so that a message can name their line."""

import functools
import inspect
import linecache
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

#: The packages that minigrad computes with.
DEPENDENCIES = frozenset({"numpy", "cupy", "cupy_backends", "cuda", "llvmlite", "ml_dtypes", "threadpoolctl", "mpi4py"})
_NOT_USERS = sys.stdlib_module_names | DEPENDENCIES | {"minigrad"}


def package_of(module: object) -> str:
    """The top-level package of a module of this name."""
    return str(module).partition(".")[0]


def is_ours(module: object) -> bool:
    """Whether a module of this name is part of minigrad."""
    return package_of(module) == "minigrad"


@functools.lru_cache(maxsize=1024)
def is_users(module: object) -> bool:
    """Whether a module of this name may hold a user's model or settings."""
    return package_of(module) not in _NOT_USERS and not str(module).startswith("namedtuple_")


class Site(NamedTuple):
    """A line of source code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file.removeprefix(os.getcwd() + os.sep)}:{self.line}"

    def quoted(self) -> str:
        """The place, and indented below it the code, where that can be read."""
        return f"{self}\n    {linecache.getline(self.file, self.line).strip()}".rstrip()


def frames() -> Iterator[FrameType]:
    """The call stack, from the inside out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def call_site() -> Site:
    """The innermost line of a user's code that is now running."""
    frame = inspect.currentframe()  # a recording asks for each op, while every call and generator is traced
    while frame and not is_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno) if frame else Site("<unknown>", 0)


def definition(function: Callable[..., object] | CodeType | None) -> Site | None:
    """Where a function or a code object is written."""
    code = getattr(inspect.unwrap(function), "__code__", None) if callable(function) else function
    if code is None:
        return None
    line = code.co_firstlineno
    while linecache.getline(code.co_filename, line).lstrip().startswith("@"):
        line += 1
    return Site(code.co_filename, line)
