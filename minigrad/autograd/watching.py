"""What the tools that watch the tape share: finding the user's line."""

import inspect
import linecache
import os
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from ..runtime.callers import is_ours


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
    """The innermost line being run that is not the library's."""
    sites = (Site(f.f_code.co_filename, f.f_lineno) for f in frames() if not is_ours(f.f_globals.get("__name__", "")))
    return next(sites, Site("<unknown>", 0))


def definition(function: Any) -> Site | None:
    """Where a function or a code object is written."""
    code = function if inspect.iscode(function) else getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return None
    line = code.co_firstlineno
    while linecache.getline(code.co_filename, line).lstrip().startswith("@"):
        line += 1
    return Site(code.co_filename, line)
