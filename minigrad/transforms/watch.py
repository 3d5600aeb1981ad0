"""The Python state that a recording depends on, and the quick check that it is still the same.

It is all that can be reached from the function and its arguments through the names that its code mentions. Tensors
are not part of it: whichever tensor lies in a place is an input of the replay, if it is of the same kind.
"""

from __future__ import annotations

import collections
import functools
import io
import itertools
import operator
import pickle
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend.arrays import Backend, Layout
from ..backend.callers import is_ours, is_users
from ..backend.naming import device
from ..backend.random import Generator
from ..core.tensor import Tensor
from ..nn.module import Module
from ..ops.functor import Functor
from ..ops.op import Op
from ..optim.optimizer import Optimizer
from .census import Census, Unreplayable

MISSING = object()
#: Values that count as the same when they are equal.
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, device, type(...))
_FIXED = (*PLAIN, Op, Layout, Backend, Generator, io.IOBase)
_WRAPPERS = (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property, functools.partial)
_WRAPPED = ("__func__", "__self__", "fget", "func", "args", "keywords")
_STREAMS = {"Random", "RandomState", "Generator"}
_MOST_PLACES, _MOST_ARRAY_BYTES = 200_000, 1 << 20
_GRAD, _LAYOUT, _MEMORY = map(operator.attrgetter, ("_grad", "_layout", "_memory"))


def spelled(value: Any) -> object:
    """A key for a plain value, which tells 1 from 1.0 and 0.0 from -0.0, and by which NaN equals NaN."""
    return type(value), value if isinstance(value, int | str | bytes) else repr(value)


def same(a: Any, b: Any) -> bool:
    """Whether two values are one object, or are plain and equal."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, PLAIN) and spelled(a) == spelled(b)


class Place(NamedTuple):
    """An entry of a dict or a list, or an attribute. `read` is None for the items of a collection."""

    read: Callable[..., Any] | None
    owner: Any
    key: Any
    #: The nearest name that leads here.
    name: str

    @property
    def is_writeable(self) -> bool:
        return self.read not in (None, _class_attribute) or (type(self.owner) is list and self.key is not None)

    def write(self, value: Any) -> None:
        """Put another value here."""
        if self.read in (getattr, _cell_contents):
            setattr(self.owner, self.key, value)
        else:
            self.owner[self.key] = value


class _Walk:
    """Finds the places."""

    def __init__(self, census: Census, roots: Iterable[Any]) -> None:
        self.census = census
        self.places: dict[Callable[..., Any], list[Place]] = collections.defaultdict(list)
        self.collections: list[tuple[Collection[Any], str]] = []
        #: An optimizer's settings and counts, of which only the truth matters: it hands them to each replay itself.
        self.loose: list[Place] = []
        self.arrays: list[np.ndarray] = []
        self.streams: list[tuple[object, str]] = []
        self.seen: dict[int, object] = {}
        self.stack = [(root, "an argument") for root in roots]
        for namespace, name in {(id(each), name): (each, name) for each, name in census.globals}.values():
            self.seen[id(namespace)] = namespace
            self.place(dict.get, namespace, name, name)
        while self.stack:
            value, name = self.stack.pop()
            if id(value) not in self.seen and not isinstance(value, _FIXED):
                self.visit(value, name)
            if len(self.seen) + len(self.stack) > _MOST_PLACES:
                raise self.refusal(name, f"{name} leads to over {_MOST_PLACES:,} objects", "pass only what is needed")

    def refusal(self, name: str, cause: str, remedy: str) -> Unreplayable:
        return Unreplayable(self.census.lines.get(name, "the call"), cause, remedy)

    def place(self, read: Callable[..., Any], owner: Any, key: Any, name: str) -> None:
        self.places[read].append(Place(read, owner, key, name))
        self.stack.append((read(owner, key, MISSING), name))

    def collection(self, items: Collection[Any], name: str) -> None:
        self.collections.append((items, name))
        self.stack += [(item, name) for item in items]

    def visit(self, value: Any, name: str) -> None:
        if isinstance(value, Tensor):
            edge = value._edge
            self.stack += [(hook, name) for _, hook in edge[0].hooks] if edge and edge[0].op is None else []
            if not vars(value) and is_ours(type(value).__module__):
                return
        self.seen[id(value)] = value
        if isinstance(value, dict):
            self.collection(value.keys(), name)
            for key in value:
                self.place(dict.get, value, key, name)
        elif isinstance(value, list | tuple | set | frozenset | collections.deque | bytearray):
            self.collection(value, name)
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MOST_ARRAY_BYTES:
                raise self.refusal(name, f"the large NumPy array {name} is read", "make it a tensor beforehand")
            self.arrays.append(value)
        elif isinstance(value, types.FunctionType):
            self.function(value)
        elif isinstance(value, types.CellType):
            self.place(_cell_contents, value, "cell_contents", name)
        elif isinstance(value, _WRAPPERS):
            self.stack += [(getattr(value, part, None), name) for part in _WRAPPED]
        elif isinstance(value, type):
            self.definitions(value, value)
        elif type(value).__name__ in _STREAMS and not is_users(type(value).__module__):
            self.streams.append((value, name))
        elif isinstance(value, Iterator):
            raise self.refusal(name, f"the iterator {name} is used", "pass its items as arguments")
        elif not hasattr(value, "__dict__") or callable(value):
            self.stack += [
                (getattr(value, part, None), name) for part in ("__wrapped__", "__self__") if _has(value, part)
            ]
        if not isinstance(value, type | types.FunctionType) or getattr(value, "__dict__", None):
            self.attributes(value)

    def function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if id(code) in self.census.codes:
            self.stack += zip(function.__closure__ or (), code.co_freevars)
            if is_users(function.__module__):
                for part in ("__code__", "__defaults__", "__kwdefaults__"):
                    self.place(getattr, function, part, function.__name__)

    def definitions(self, cls: type, of: type) -> None:
        """The attributes that the objects of a class find in it."""
        census = self.census
        for base in cls.__mro__:
            if is_users(base.__module__) and (id(base), id(of)) not in self.seen:
                self.seen[id(base), id(of)] = base  # type: ignore[index]
                for name, value in vars(base).items():
                    is_code = isinstance(value, (types.FunctionType, *_WRAPPERS)) or is_ours(type(value).__module__)
                    named = census.names(of, name, value) or census.names(type, name, value)
                    if is_code or named or name in census.optional or name == "saves":
                        self.place(_class_attribute, base, name, name)

    def attributes(self, value: Any) -> None:
        census, kind = self.census, type(value)
        if isinstance(value, type) or kind.__module__.startswith(__package__):  # not our own records
            return
        self.seen[id(kind)] = kind
        self.definitions(kind, kind)
        slots = [
            name
            for base in kind.__mro__
            if is_users(base.__module__)
            for name, member in vars(base).items()
            if isinstance(member, types.MemberDescriptorType)
        ]
        for name in slots:
            if census.dynamic or census.names(kind, name, getattr(value, name, None)):
                self.place(getattr, value, name, name)
        if not hasattr(value, "__dict__"):
            return
        own, is_module = vars(value), isinstance(value, Module)
        is_library = any(is_ours(base.__module__) for base in kind.__mro__)
        everything = (census.dynamic or isinstance(value, Collection)) and not isinstance(value, types.ModuleType)
        everything |= is_library and not is_module
        if everything or is_module:
            self.collections.append((own.keys(), kind.__name__))
        # A name that only the class has may come to be hidden by the object's own.
        inherited = [name for base in kind.__mro__ if is_users(base.__module__) for name in vars(base)]
        for name in dict.fromkeys([*own, *(() if everything or is_module else [*inherited, *census.optional])]):
            found = own.get(name, print)
            by_library = is_module and (name in census.read_by_library or isinstance(found, Module | Tensor | Functor))
            if everything or by_library or name in census.optional or census.names(kind, name, found):
                if isinstance(value, Optimizer) and name in ("param_groups", "state") and self.is_private(value, name):
                    self.settings(own, name)
                else:
                    self.place(dict.get, own, name, name)

    def is_private(self, optimizer: Optimizer, name: str) -> bool:
        return type(optimizer)._rule is not Optimizer._rule and not self.census.names(type(optimizer), name, None)

    def settings(self, own: dict[str, Any], name: str) -> None:
        """A built-in optimizer's list of groups, or its state by parameter."""
        holder = own[name]
        self.places[dict.get].append(Place(dict.get, own, name, name))
        tables = holder.values() if isinstance(holder, dict) else holder
        self.collections += [(holder, name), (tables, name)]
        for table in tables:
            self.collections.append((table.keys(), name))
            for key, value in table.items():
                if isinstance(value, int | float | np.floating) or key == "betas":
                    self.loose.append(Place(dict.get, table, key, key))
                else:
                    self.place(dict.get, table, key, key)


def _has(value: object, name: str) -> bool:
    """`hasattr` that runs no `__getattr__`."""
    return hasattr(type(value), name) or name in getattr(value, "__dict__", ())


def _cell_contents(cell: types.CellType, name: str, default: object) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def _class_attribute(cls: type, name: str, default: object) -> object:
    return vars(cls).get(name, default)


class Watch:
    """The state as it is now."""

    def __init__(self, census: Census, roots: Iterable[Any], given: Sequence[Tensor]) -> None:
        walk = _Walk(census, [*roots, *given])
        #: Everything that was there before the call, by its identity.
        self.objects = walk.seen
        self._readers = [
            (read, [place.owner for place in places], [place.key for place in places])
            for read, places in walk.places.items()
        ]
        self._collections = [items for items, _ in walk.collections]
        self._names = [name for _, name in walk.collections]
        self._lengths = list(map(len, self._collections))
        self._places = [*itertools.chain(*walk.places.values())]
        self._places += [Place(None, items, i, name) for items, name in walk.collections for i in range(len(items))]
        self._loose = [place.owner for place in walk.loose], [place.key for place in walk.loose]
        self._truths = list(map(bool, map(dict.get, *self._loose)))
        self._arrays, self._contents = walk.arrays, list(map(_contents, walk.arrays))
        self._streams = walk.streams
        values = self.read()
        self._is_tensor = [isinstance(value, Tensor) for value in values]
        self._is_other = [not each for each in self._is_tensor]
        self._others = list(itertools.compress(values, self._is_other))
        self._tensors = _Tensors([*given, *itertools.compress(values, self._is_tensor)])

    def read(self) -> list[Any]:
        """What lies in each place."""
        values: list[Any] = []
        for read, owners, keys in self._readers:
            values += map(read, owners, keys, itertools.repeat(MISSING))
        values += itertools.chain.from_iterable(self._collections)
        return values

    def inputs(self, given: Sequence[Tensor]) -> list[Tensor] | None:
        """If the state is the same, the distinct tensors: the given ones, those in the places, and their gradients."""
        if list(map(len, self._collections)) != self._lengths:
            return None
        values = self.read()
        if not all(map(operator.is_, itertools.compress(values, self._is_other), self._others)):
            others = list(itertools.compress(values, self._is_other))
            if not all(map(same, others, self._others)):
                return None
            self._others = others
        if list(map(bool, map(dict.get, *self._loose))) != self._truths:
            return None
        if self._arrays and list(map(_contents, self._arrays)) != self._contents:
            return None
        try:
            return self._tensors.match([*given, *itertools.compress(values, self._is_tensor)])
        except AttributeError:  # something else has taken a tensor's place
            return None

    def draws(self) -> list[tuple[str, bytes]]:
        """The states of Python's and NumPy's random generators."""
        return [(name, pickle.dumps(stream)) for stream, name in self._streams]

    def changes(self, before: Sequence[Any]) -> list[tuple[Place, Any]]:
        """The places that no longer hold what `read` gave, each with its value. That is MISSING for a collection."""
        resized = zip(self._collections, self._lengths, self._names)
        found = [(Place(None, items, None, name), MISSING) for items, length, name in resized if len(items) != length]
        if list(map(_contents, self._arrays)) != self._contents:
            found.append((Place(None, None, None, "a NumPy array"), MISSING))
        return found or [(place, b) for place, a, b in zip(self._places, before, self.read()) if not same(a, b)]

    def difference(self) -> str | None:
        """The name of something other than a tensor that is no longer the same."""
        others = iter(self._others)
        before = [next(others) if is_other else None for is_other in self._is_other]
        return next((place.name for place, value in self.changes(before) if not isinstance(value, Tensor)), None)


def _contents(array: np.ndarray) -> object:
    return array.shape, array.dtype, array.tobytes()


class _Tensors:
    """All that code can tell about a list of tensors and their gradients without reading values.

    Checking it is much of a small step's time, so most loops are left to `map`.
    """

    def __init__(self, found: list[Tensor]) -> None:
        grads = list(map(_GRAD, found))
        self.has_grad = [grad is not None for grad in grads]
        found += itertools.compress(grads, self.has_grad)
        firsts: dict[int, int] = {}
        #: Where each tensor is first found. One that is found twice must be the same one again.
        self.firsts = [firsts.setdefault(id(x), index) for index, x in enumerate(found)]
        self.is_first = [first == index for index, first in enumerate(self.firsts)]
        self.kinds = self.describe(list(itertools.compress(found, self.is_first)))

    def match(self, found: list[Tensor]) -> list[Tensor] | None:
        """The distinct tensors and gradients, if they are like those that this was made from."""
        grads = list(map(_GRAD, found))
        if list(map(operator.is_not, grads, itertools.repeat(None))) != self.has_grad:
            return None
        found += itertools.compress(grads, self.has_grad)
        if not all(map(operator.is_, found, map(found.__getitem__, self.firsts))):
            return None
        tensors = list(itertools.compress(found, self.is_first))
        return tensors if self.describe(tensors) == self.kinds else None

    @staticmethod
    def describe(tensors: list[Tensor]) -> object:
        on_tape = [(x._edge or x._origin) and place_on_tape(x) for x in tensors]
        # The attributes of a tensor are watched like those of any object, so it must remain the same object.
        pinned = [vars(x) and id(x) for x in tensors] if any(map(vars, tensors)) else None
        shared = None
        if len(set(map(_MEMORY, tensors))) < len(tensors):
            first: dict[object, tuple[int, int]] = {}
            starts = [address(x._array) for x in tensors]
            owners = [first.setdefault(x._memory, (index, starts[index])) for index, x in enumerate(tensors)]
            shared = [(index, start - base) for (index, base), start in zip(owners, starts)], len(set(map(id, tensors)))
        return list(map(type, tensors)), list(map(_LAYOUT, tensors)), on_tape, pinned, shared


def place_on_tape(x: Tensor) -> object:
    """None without a gradient, True for a result, and for a leaf the tuple of its hooks."""
    edge = x._edge if x._origin is None else x._current_edge()
    return edge and (tuple(edge[0].hooks) if edge[0].op is None and edge[0].owners[0][1]() is x else True)


def address(array: Any) -> int:
    """Where an array on the host starts. Any other counts as 0, since it is never replayed."""
    return array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else 0
