"""Undo what a call has done to modules and random generators, ours or PyTorch's."""

import copy
from collections.abc import Iterator, Sequence

from ...engine.guards.rules import UserObject
from ...runtime.interrupts import block


@block
def restoring(modules: Sequence[UserObject], generators: Sequence[UserObject]) -> Iterator[None]:
    """Put back the generators' states and the modules' attributes, with the contents of any lists, dicts or sets."""
    held = [x for module in modules for x in (vars(module), *vars(module).values()) if isinstance(x, list | dict | set)]
    contents, states = [*map(copy.copy, held)], [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states):
            generator.set_state(state)
        for x, before in zip(held, contents):
            x.clear()
            (x.extend if isinstance(x, list) else x.update)(before)
