"""Undo what a call has done to modules, ours or PyTorch's."""

import copy
from collections.abc import Iterator, Sequence

from ...engine.guards.rules import UserObject
from ...runtime.interrupts import block


@block
def restoring(modules: Sequence[UserObject]) -> Iterator[None]:
    """Put back their attributes, and the contents of those that are lists, dicts or sets, such as caches."""
    held = [x for module in modules for x in (vars(module), *vars(module).values()) if isinstance(x, list | dict | set)]
    contents = [*map(copy.copy, held)]
    try:
        yield
    finally:
        for x, before in zip(held, contents):
            x.clear()
            (x.extend if isinstance(x, list) else x.update)(before)
