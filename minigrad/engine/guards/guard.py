"""The check that the state which some code can read is the same as before, as a generated function.

It compares structure and not identity: another model with the same classes and settings passes, and so does any tensor
with the same layout. So a guard keeps none of a user's objects alive, and hands over those that it finds.
"""

from __future__ import annotations

import copy
import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import CodeType
from typing import NamedTuple, Self, TypeAlias

from ...runtime.arrays import Layout
from ..operand import Operand
from .reach import Reach
from .reads import HELPERS, LAYOUT, Read
from .rules import UserObject, is_pinned, is_plain

_FUNCTION = """def check(layouts, roots, report=id):
    try:
        {}
    except Exception as error:  # an assertion, or a read of what is no longer there
        report(error.__traceback__.tb_lineno)
"""
_MEMORY = operator.attrgetter("_memory")


#: The distinct tensors, with their gradients, and the other mutable objects, in an order that the guard fixes.
Found: TypeAlias = tuple[list[UserObject], list[UserObject]]


class _Variable(NamedTuple):
    """Stands for the roots or for one of the objects that are found, by its position among all those."""

    position: int


class Guard:
    """Passes where the walk that made `reach` would find the same again."""

    def __init__(self, reach: Reach) -> None:
        source = _Source(reach)
        self.source, self._paths = _FUNCTION.format("\n        ".join(source.lines)), source.paths
        #: The identities of the objects that it holds, and the size of the coverage that it allows for.
        self.pinned, self.size = set(map(id, source.constants.values())), reach.size
        namespace: dict[str, UserObject] = HELPERS | source.constants | {"sharing": _sharing}
        exec(_compiled(self.source), namespace)
        #: Takes the tensors' layouts or None for any, and a list of roots. Gives what they lead to if all is the same.
        self.check_for: Callable[..., Found | None] = namespace.pop("check")
        self._expect([x._layout for x in source.tensors])
        self._tensor_paths = [reach.found.get(id(x), ("a tensor",))[0] for x in source.tensors]
        variables = {id(x): _Variable(index) for index, x in enumerate([reach.roots, *source.tensors, *source.others])}
        self._reads = _substituted(reach.reads, lambda x: variables.get(id(x), x))

    def _expect(self, layouts: list[Layout]) -> None:
        self._layouts, self.check = layouts, functools.partial(self.check_for, layouts)

    def for_tensors(self, tensors: Sequence[Operand]) -> Self:
        """The guard for the same state with tensors of other shapes. That is far quicker than another walk."""
        guard = copy.copy(self)
        guard._expect([x._layout for x in tensors])
        return guard

    def reads(self, roots: list[UserObject], found: Found) -> list[Read]:
        """The reads of the walk, for the objects that a check has found."""
        objects = [roots, *found[0], *found[1]]
        return _substituted(self._reads, lambda x: objects[x.position] if type(x) is _Variable else x)

    def difference(self, roots: list[UserObject]) -> str | None:
        """The name of the first thing that is no longer the same."""
        lines: list[int] = []
        if (found := self.check_for(None, roots, lines.append)) is None:
            return self._paths[lines[0] - 3]
        tensors = zip(self._tensor_paths, found[0], self._layouts)
        return next(
            (f"the shape, strides or dtype of {path}" for path, x, was in tensors if x._layout is not was), None
        )


def _substituted(reads: Sequence[Read], new: Callable[[UserObject], object]) -> list[Read]:
    return [
        Read(path, how, tuple(map(new, args)), tuple(map(new, values)), keys and tuple(map(new, keys)), write)
        for path, how, args, values, keys, write in reads
    ]


@functools.lru_cache(maxsize=256)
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
            if read.how != LAYOUT:
                self._read(read)
        tensors = self.tensors = [x for x in self._found if issubclass(type(x), Operand)]
        others = self.others = [x for x in self._found if not issubclass(type(x), Operand)]
        self._path = "which of its tensors and objects are the same ones, or share memory"
        # A store into one object must not show in another. Objects of different classes cannot be the same.
        counts = Counter(map(type, self._found))
        if alike := [x for x in self._found if counts[type(x)] > 1 and type(x) is not tuple]:
            self._add(f"assert len(set(map(id, {self._listed(alike)}))) == {len(alike)}")
        self._add(f"tensors = {self._listed(tensors)}")
        self._add("assert layouts is None or [x._layout for x in tensors] == layouts")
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
