"""The check that the state which some code can read is the same as before, as a generated function.

It compares structure and not identity: another model with the same classes and settings passes, and so does any tensor
with the same layout. So a guard keeps none of a user's objects alive, and hands over those that it finds.
"""

from __future__ import annotations

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from types import CodeType
from typing import TypeAlias

from ..operand import Operand
from .reach import Reach
from .reads import HELPERS, Read
from .rules import UserObject, is_pinned, is_plain

_FUNCTION = """def check(roots, report=id):
    try:
        {}
    except Exception as error:  # an assertion, or a read of what is no longer there
        report(error.__traceback__.tb_lineno)
"""
_MEMORY = operator.attrgetter("_memory")


#: The distinct tensors, with their gradients, and the other mutable objects, in an order that the guard fixes.
Found: TypeAlias = tuple[list[UserObject], list[UserObject]]


class Guard:
    """Passes where the walk that made `reach` would find the same again."""

    def __init__(self, reach: Reach) -> None:
        source = _Source(reach)
        self.source, self._paths = _FUNCTION.format("\n        ".join(source.lines)), source.paths
        #: The identities of the objects that it holds.
        self.pinned = set(map(id, source.constants.values()))
        namespace: dict[str, UserObject] = HELPERS | source.constants | {"sharing": _sharing}
        exec(_compiled(self.source), namespace)
        #: Takes a list of roots, and gives what they lead to if the state is the same.
        self.check: Callable[..., Found | None] = namespace.pop("check")

    def difference(self, roots: list[UserObject]) -> str | None:
        """The name of the first thing that is no longer the same."""
        lines: list[int] = []
        return None if self.check(roots, lines.append) else self._paths[lines[0] - 3]


@lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, "<guard>", "exec", optimize=0)  # which keeps the assertions


class _Source:
    """A line or two for each read. Objects become local variables, and all else global constants."""

    def __init__(self, reach: Reach) -> None:
        self.lines, self.paths = list[str](), list[str]()
        self.constants: dict[str, object] = {}
        self._namespaces = reach.namespaces
        self._variables = {id(reach.roots): "roots"}
        self._found: list[UserObject] = []
        for read in reach.reads:
            self._read(read)
        tensors = [x for x in self._found if issubclass(type(x), Operand)]
        others = [x for x in self._found if not issubclass(type(x), Operand)]
        self._path = "which of its tensors and objects are the same ones, or share memory"
        # A store into one object must not show in another. Objects of different classes cannot be the same.
        counts = Counter(map(type, self._found))
        if alike := [x for x in self._found if counts[type(x)] > 1 and type(x) is not tuple]:
            self._add(f"assert len(set(map(id, {self._listed(alike)}))) == {len(alike)}")
        self._add(f"tensors = {self._listed(tensors)}")
        if len(tensors) > 1:
            self._add(f"assert sharing(tensors) == {self._constant(_sharing(tensors))}")
        if id(id) in reach.found:  # a dict may hold something for one particular object
            ids = {x for x in reach.numbers() if type(x) is int}
            expected = self._constant([id(x) * (id(x) in ids) for x in self._found])
            self._add(
                f"assert [x * (x in {self._constant(ids)}) for x in map(id, {self._listed(self._found)})] == {expected}"
            )
        self._add(f"return tensors, {self._listed(others)}")

    def _add(self, line: str) -> None:
        self.lines.append(line)
        self.paths.append(self._path)

    def _constant(self, value: object) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _listed(self, values: Sequence[object]) -> str:
        return f"[{', '.join(self._variables[id(x)] for x in values)}]"

    def _read(self, read: Read) -> None:
        names = [self._variables.get(id(x)) or self._constant(x) for x in read.args]
        expression, self._path = read.how.format(*names), read.path
        if read.keys is None:
            self._value(f"({expression})", read.values[0])
        elif not read.values:
            self._add(f"[] = {expression}")
        elif all(type(x) is str for x in read.values):
            self._add(f"assert tuple({expression}) == {self._constant(read.values)}")
        elif is_plain(read.values):
            self._add(f"assert same(tuple({expression}), {self._constant(read.values)})")
        else:
            self._add(f"[{', '.join(f'item{index}' for index in range(len(read.values)))}] = {expression}")
            for index, value in enumerate(read.values):
                self._path = read.path_of(index)
                self._value(f"item{index}", value)

    def _value(self, expression: str, value: UserObject) -> None:
        if id(value) in self._variables:
            self._add(f"assert {expression} is {self._variables[id(value)]}")
        elif value is None or type(value) is bool or id(value) in self._namespaces or is_pinned(value):
            self._add(f"assert {expression} is {self._constant(value)}")
        elif is_plain(value):
            name = self._constant(value)
            self._add(f"assert (value := {expression}) is {name} or same(value, {name})")
        else:
            name = self._variables[id(value)] = f"v{len(self._found)}"
            self._found.append(value)
            self._add(f"{name} = {expression}")
            if issubclass(type(value), type):
                self._add(f"assert {name} is {self._constant(weakref.ref(value))}()")


def _sharing(tensors: Sequence[Operand]) -> object:
    """For each tensor the first that shares its memory, and its distance from that; None if there is none."""
    if len(set(map(_MEMORY, tensors))) == len(tensors):
        return None
    first: dict[object, tuple[int, int]] = {}
    starts = list(map(address, tensors))
    owners = [first.setdefault(x._memory, (index, starts[index])) for index, x in enumerate(tensors)]
    return [(index, start - base) for (index, base), start in zip(owners, starts)]


def address(x: Operand) -> int:
    """Where a tensor starts. One that is batched or traced counts as 0."""
    return 0 if x._layout.batched or x._layout.traced else x._backend.address(x._array)
