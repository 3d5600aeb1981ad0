"""One look at an object, as a Python expression: a guard runs it on later objects, and `changes` on the same one."""

import gc
from abc import get_cache_token
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple, TypeAlias

from ..operand import Operand
from .rules import MISSING, UserObject, is_patch, is_plain, same

#: Stores into an object. It takes the object, a key and the value.
Write: TypeAlias = Callable[[UserObject, UserObject, UserObject], object]
Keys: TypeAlias = Sequence[UserObject]
LAYOUT, IS_ZERO = "{0}._layout", "not {0}[{1}]"
ON_TAPE = "({0}._edge or {0}._origin) and place_on_tape({0})"


def place_on_tape(x: Operand) -> object:
    """None without a gradient, True for a result, and for a leaf the tuple of its hooks."""
    edge = x._edge if x._origin is None else x._current_edge()
    if edge is None:
        return None
    return tuple(edge[0].hooks) if edge[0].op is None and edge[0].owners and edge[0].owners[0][1]() is x else True


def slot(owner: object, name: str) -> object:
    """What a slot or a cell holds, without running any code of the owner's."""
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):
        return MISSING


def referents(owner: object) -> list[object]:
    """What a native object holds, besides its attributes."""
    return [x for x in gc.get_referents(owner) if x is not getattr(owner, "__dict__", None)]


#: The globals of the expressions. By its `__name__`, `Coverage` takes their code for minigrad's.
HELPERS: dict[str, object] = {"__name__": __name__, "MISSING": MISSING}
HELPERS |= {each.__name__: each for each in (place_on_tape, slot, referents, is_patch, is_plain, get_cache_token, same)}


@cache
def reader(how: str) -> Callable[..., UserObject]:
    """The function for an expression in which {0}, {1} and {2} stand for its arguments."""
    return eval(f"lambda *args: {how.format('args[0]', 'args[1]', 'args[2]')}", dict(HELPERS))


class Read(NamedTuple):
    """The `values` that the expression `how` gave for `args`, the first of which is the object at `path`."""

    path: str
    how: str
    args: tuple[UserObject, ...]
    values: tuple[UserObject, ...]
    #: None if the expression gives one value. Otherwise it gives an iterable, and this has their keys, if any.
    keys: Keys | None
    #: None unless a replay can store there.
    write: Write | None

    def path_of(self, index: int) -> str:
        """What messages call one of the values."""
        key = self.keys[index] if self.keys else MISSING
        return f"{self.path}[{key!r}]" if self.path and is_plain(key) else self.path


def changes(reads: Iterable[Read]) -> Iterator[tuple[str, Write | None, tuple[UserObject, ...]]]:
    """Read again. For each difference: its path, and if a replay can store there, how and with which arguments."""
    for read in reads:
        try:
            now = reader(read.how)(*read.args)
        except KeyError:
            now = MISSING
        now = (now,) if read.keys is None else tuple(now)
        if len(now) != len(read.values):
            yield read.path, None, ()
            continue
        for index, value in enumerate(now):
            if not same(value, read.values[index]):
                key = read.write and (read.keys or read.args[1:])[index]
                yield read.path_of(index), read.write, (read.args[0], key, value)
