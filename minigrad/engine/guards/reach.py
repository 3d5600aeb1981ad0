"""All the Python state that some code can read, found by following the names that it mentions."""

from __future__ import annotations

import builtins
import copyreg
import gc
import operator
import sys
import threading
import types
from abc import get_cache_token
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...runtime.callers import is_ours, is_users
from ..operand import Operand
from . import rules
from .coverage import Coverage, Global
from .rules import MISSING, Unreplayable, is_pinned, is_plain

#: Any object of a user's program.
Thing: TypeAlias = Any
Write: TypeAlias = Callable[[Thing, Thing, Thing], object]
_MOST_VALUES, _MOST_ARRAY_BYTES = 200_000, 1 << 20
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)
_slot_names: Callable[[type], list[str]] = copyreg._slotnames  # type: ignore[attr-defined]


def place_on_tape(x: Operand) -> object:
    """None without a gradient, True for a result, and for a leaf the tuple of its hooks."""
    edge = x._edge if x._origin is None else x._current_edge()
    return edge and (
        tuple(edge[0].hooks) if edge[0].op is None and edge[0].owners and edge[0].owners[0][1]() is x else True
    )


def _slot(owner: object, name: str) -> object:
    try:
        return object.__getattribute__(owner, name)
    except (AttributeError, ValueError):  # the latter of an empty cell
        return MISSING


def _referents(owner: object) -> list[object]:
    own = getattr(owner, "__dict__", None)
    return [x for x in gc.get_referents(owner) if x is not own]


#: What the expressions of reads may use.
HELPERS = {
    "__name__": __name__,  # so that `Coverage` takes the generated code for minigrad's
    "MISSING": MISSING, "place_on_tape": place_on_tape, "slot": _slot, "referents": _referents,
    "abc_version": get_cache_token,
}  # fmt: skip


@cache
def _reader(how: str) -> Callable[..., Thing]:
    return eval(f"lambda *args: {how.format(*(f'args[{index}]' for index in range(3)))}", dict(HELPERS))


class Read(NamedTuple):
    """One look at an object. `how` is an expression of `args`, the first of which is that object."""

    how: str
    args: tuple[Thing, ...]
    path: str
    #: Whether the expression gives an iterable, and not one value.
    several: bool
    values: tuple[Thing, ...]
    #: If a replay can store there: how, and under which key for each value.
    write: Write | None
    keys: Sequence[Thing]

    def path_of(self, index: int) -> str:
        """What messages call one of the values."""
        key = self.keys[index] if self.several and self.keys else MISSING
        return f"{self.path}[{key!r}]" if self.path and is_plain(key) else self.path


class Change(NamedTuple):
    """A place that holds another value than before. `write` is None if a replay cannot store there."""

    path: str
    write: Write | None = None
    owner: Thing = None
    key: Thing = None
    value: Thing = None


def changes(reads: Iterable[Read]) -> Iterator[Change]:
    """Make the reads again, and tell what differs."""
    for read in reads:
        try:
            now = _reader(read.how)(*read.args)
        except KeyError:
            now = MISSING
        now = tuple(now) if read.several else (now,)
        if len(now) != len(read.values):
            yield Change(read.path)
            continue
        for index, value in enumerate(now):
            if not rules.same(value, read.values[index]):
                yield Change(read.path_of(index), read.write, read.args[0], read.write and read.keys[index], value)


class Reach:
    """Walks from `roots`, given by their names, and from the globals. Raises `Unreplayable`, unless it is `lenient`.

    A class may name attributes that are mere caches in `_unguarded`. In `_guarded_loosely` it may name dicts and lists
    of whose numbers only the truth matters, unless the code has been handed them. If minigrad reads of a
    user's direct subclasses only the attributes of certain classes, it lists those in `_member_classes`.
    """

    def __init__(self, coverage: Coverage, roots: Mapping[str, Thing], lenient: bool = False) -> None:
        self.coverage, self.lenient, self.roots = coverage, lenient, list(roots.values())
        #: The coverage's size, which the walk itself may increase.
        self.size = -1
        while self.size != coverage.size:
            self.size = coverage.size
            self._walk(roots)

    def has_users_code(self) -> bool:
        """Whether any function or class was found that is not minigrad's, NumPy's or native."""
        return any(issubclass(type(x), (type, types.FunctionType)) and not is_pinned(x) for _, x in self.found.values())

    def numbers(self) -> list[object]:
        """All the numbers that were found."""
        values = [x for read in self.reads for x in read.values]
        for x in values:
            values += x if type(x) is tuple else ()
        return [x for x in values if issubclass(type(x), (int, float, np.number)) and type(x) is not bool]

    def _walk(self, roots: Mapping[str, Thing]) -> None:
        self.reads: list[Read] = []
        #: Each object that is no plain value, with its path, by its identity.
        self.found: dict[int, tuple[str, Thing]] = {}
        #: The identities of the globals' dicts.
        self.namespaces: set[int] = set()
        self._queue: list[tuple[Thing, str, bool]] = []
        self._done: set[object] = set()
        self._count = 0
        for index, name in enumerate(roots):
            self._read("{0}[{1}]", self.roots, index, path=name)
        for each in list(self.coverage.globals.values()):
            self._global(each)
        for value, path, loose in self._queue:
            try:
                self._visit(value, path, loose)
            except Exception as error:  # an object's own code may run here
                if not self.lenient:
                    is_refusal = isinstance(error, Unreplayable)
                    raise error if is_refusal else self._refusal(path, f"cannot be inspected ({error!r})") from None

    def _refusal(self, path: str, why: str, remedy: str = "use it outside the function") -> Unreplayable:
        return Unreplayable(self.coverage.site_of(path), f"the code uses {path or 'an object'} ({why})", remedy)

    def _read(
        self,
        how: str,
        *args: Thing,
        path: str,
        several: bool = False,
        write: Write | None = None,
        keys: Sequence[Thing] = (),
        follow: bool = True,
        loose: bool = False,
    ) -> Thing:
        """Note a read, and go on to what it gives."""
        result = _reader(how)(*args)
        read = Read(
            how, args, path, several, tuple(result) if several else (result,), write, keys if several else args[1:]
        )
        self._count += len(read.values)
        if self._count > _MOST_VALUES:
            raise self._refusal(path, f"it leads to over {_MOST_VALUES:,} values", "pass only what is needed")
        self.reads.append(read)
        for index, value in enumerate(read.values if follow else ()):
            if not is_plain(value):
                self._meet(value, read.path_of(index), loose)
        return result

    def _meet(self, value: Thing, path: str, loose: bool = False) -> None:
        if self._is_new(id(value), loose):
            self.found.setdefault(id(value), (path, value))
            self._queue.append((value, path, loose))

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._done
        self._done.add(key)
        return is_new

    def _global(self, mentioned: Global) -> None:
        """The binding of a global, and of the attributes that follow for as long as they are taken of modules."""
        namespace, chain = mentioned
        names, by_minigrad = (
            [chain] if namespace is sys.modules else chain.split("."),
            is_ours(namespace.get("__name__")),
        )
        for count, name in enumerate(names, 1):
            value: Thing = namespace.get(name, MISSING)
            path = ".".join(names[:count])
            goes_on = type(value) is types.ModuleType and count < len(names)
            self.namespaces.add(id(namespace))
            if not by_minigrad or _is_patch(value):
                if self._is_new(id(namespace), name, goes_on):
                    self._read(
                        "{0}.get({1}, MISSING)", namespace, name, path=path, write=dict.__setitem__, follow=not goes_on
                    )
                    if value is MISSING and count == 1 and name in vars(builtins):
                        self._read("{0}[{1}]", vars(builtins), name, path=path)
                    elif value is MISSING:
                        self._read("{0}.get('__getattr__')", namespace, path=path)
            elif value is not MISSING and not goes_on and (count > 1 or not callable(value)):  # a setting, or `F.relu`
                self._read("{0}[{1}] is {2}", namespace, name, value, path=path)
            if not goes_on:
                return
            namespace = value.__dict__

    def _visit(self, value: Thing, path: str, loose: bool) -> None:
        kind = type(value)
        if is_pinned(value):
            self._pinned(value, path)
        elif issubclass(kind, type):
            self._read("type({0})", value, path=path)
            self._read("{0}.__bases__", value, path=path, several=True)
            self._class(value, None, path)
        else:
            self._read("type({0})", value, path=path, follow=not rules.is_native(kind))
            self._class(kind, kind, path)
            self._contents(value, path, loose)
            self._attributes(value, path)
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            if (
                issubclass(kind, (types.FunctionType, type))
                and self.coverage.reads(None, name)
                and not is_pinned(value)
            ):
                self._read(f"{{0}}.{name}", value, path=path)

    def _pinned(self, value: Thing, path: str) -> None:
        if not rules.is_allowed(value):
            raise self._refusal(path, "it may have side effects, or read state that cannot be checked")
        if isinstance(value, types.ModuleType):
            self.namespaces.add(id(vars(value)))
            self._read("{0}", vars(value), path=path, several=True)
            for name, found in list(vars(value).items()):
                if not (self._is_named(type(value), name, found) or name == "__getattr__"):
                    continue
                if is_ours(value.__name__) and not (_is_patch(found) or self.coverage.reads(None, name, True)):
                    self._read(
                        "{0}[{1}] is {2}", vars(value), name, found, path=f"{path}.{name}"
                    )  # for `getattr(F, name)`
                else:
                    self._read("{0}[{1}]", vars(value), name, path=f"{path}.{name}", write=dict.__setitem__)
        elif callable(value) and not is_ours(getattr(value, "__module__", None)):
            self._reflection(value)
            if getattr(value, "__module__", None) == "_abc":  # `isinstance` depends on what has been registered
                self._read("abc_version() == {0}", get_cache_token(), path=path)
        elif isinstance(value, type):
            self._class(value, None, path)

    def _reflection(self, function: Thing) -> None:
        name = getattr(function, "__name__", "")
        if name in rules.ESCAPES:
            raise self._refusal(name, "it leads to state that cannot be checked")
        if name in rules.REFLECTION and function is not format:
            self.coverage.reflect(name)

    def _contents(self, value: Thing, path: str, loose: bool) -> None:
        """What an object holds other than in attributes."""
        base = rules.native_base(type(value))
        if base.__name__ == "_lru_list_elem":  # its key and result are among the referents of its cache
            return
        if base not in rules.CONTENTS:
            is_random = "random" in base.__module__
            remedy = "draw random numbers with minigrad.rand" if is_random else "use it outside the function"
            raise self._refusal(path, f"a {type(value).__name__}, whose state cannot be checked", remedy)
        if base is np.ndarray and (value.nbytes > _MOST_ARRAY_BYTES or value.dtype.hasobject):
            raise self._refusal(path, "a NumPy array that is large or holds objects", "use a tensor or a list")
        if base in (types.BuiltinMethodType, types.MethodWrapperType, operator.attrgetter, operator.methodcaller):
            self._reflection(value if hasattr(value, "__name__") else base)
        if type(value) is tuple:
            self._read("{0}", value, path=path, several=True, keys=range(len(value)))
        elif rules.CONTENTS[base]:
            self._read(rules.CONTENTS[base], value, base, path=path, several=True)
        if issubclass(base, dict):
            self._dict(value, base, path, loose)
        elif base is list:
            how, keys = "{0}" if type(value) is list else "list.__iter__({0})", range(list.__len__(value))
            self._read(how, value, path=path, several=True, write=list.__setitem__, keys=keys, loose=loose)
        elif base is types.CellType:
            self._read("slot({0}, {1})", value, "cell_contents", path=path, write=setattr)
        elif base is types.FunctionType:
            self._function(value, path)
        elif base.__name__ == "partial":
            self._named("{0}.keywords", value, list(value.keywords), path)
        elif issubclass(type(value), Operand):
            self._read("{0}._layout", value, path=path, follow=False)
            self._read("{0}._grad", value, path=f"{path}.grad")
            self._read("({0}._edge or {0}._origin) and place_on_tape({0})", value, path=f"a hook of {path}")

    def _dict(self, value: Thing, base: type[dict[Thing, Thing]], path: str, loose: bool) -> None:
        is_exact = type(value) is base
        keys = list(self._read("{0}" if is_exact else "{1}.keys({0})", value, base, path=path, several=True))
        if not loose or not all(map(is_plain, keys)):
            how = "{0}.values()" if is_exact else "{1}.values({0})"
            self._read(how, value, base, path=path, several=True, write=dict.__setitem__, keys=keys, loose=loose)
            return
        for key in keys:
            is_number = isinstance(value[key], int | float | np.floating | tuple) and is_plain(value[key])
            how, write = ("not {0}[{1}]", None) if is_number else ("{0}[{1}]", dict.__setitem__)
            self._read(how, value, key, path=f"{path}[{key!r}]", write=write)

    def _named(self, how: str, owner: Thing, names: Sequence[str], path: str) -> None:
        """Default or bound arguments, which messages call by the names of their parameters."""
        given = self._read(how, owner, path=path) or ()
        for name, value in zip(reversed(names), reversed(given.values() if isinstance(given, dict) else given)):
            if not is_plain(value):
                self._meet(value, name)

    def _function(self, function: types.FunctionType, path: str) -> None:
        code, coverage = function.__code__, self.coverage
        self._read("{0}.__code__", function, path=path, follow=False)
        coverage.reached(function)
        by_minigrad = is_ours(function.__globals__.get("__name__"))
        if coverage.ran(code) and not by_minigrad:
            self._read("id({0}.__globals__) == {1}", function, id(function.__globals__), path=path)
        if (coverage.ran(code) or coverage.reflects) and not by_minigrad:
            self._named("{0}.__defaults__", function, code.co_varnames[: code.co_argcount], path)
            self._named("{0}.__kwdefaults__", function, list(function.__kwdefaults__ or ()), path)
        for index, name in enumerate(code.co_freevars):
            if by_minigrad or coverage.reads_cell(code, name) or coverage.reads(None, "__closure__"):
                self._read("{0}.__closure__[{1}]", function, index, path=name)

    def _is_named(self, kind: type | None, name: str, value: object) -> bool:
        coverage = self.coverage
        if coverage.reads(kind, name, _is_callable(value)) or (kind is not None and coverage.was_handed(kind, name)):
            return True
        return coverage.reflects and not str(name).startswith("__")

    def _class(self, cls: type, kind: type | None, path: str) -> None:
        """The entries that a class finds in itself and its bases, or that its objects do if it is their `kind`."""
        if not self._is_new(id(cls), kind is None, "class"):
            return
        extends_ours = bool(_our_bases(cls))
        for position, base in enumerate(cls.__mro__):
            _slot_names(base)  # which adds an entry that pickling would add later
            if is_ours(base.__module__) and is_pinned(base):
                self._our_class(base, kind)
            elif not rules.is_native(base):
                how = f"{{0}}.__mro__[{position}].__dict__"
                if self._is_new(id(base), None):
                    self._read(how, cls, path=f"the attributes of {base.__name__}", several=True)
                for name, entry in list(vars(base).items()):
                    if self._is_used(kind, name, entry, extends_ours) and self._is_new(id(base), name):
                        self._read(how + "[{1}]", cls, name, path=f"{base.__name__}.{name}")

    def _is_used(self, kind: type | None, name: str, entry: Thing, extends_ours: bool) -> bool:
        """Whether the code may use an entry of a class, by its name or as Python and minigrad do implicitly."""
        if function := _function_of(entry):
            self.coverage.reached(function)
            return self.coverage.ran(function.__code__) or self._is_named(kind, name, entry)
        if isinstance(entry, _SLOTS):
            return False
        is_implicit = _is_callable(entry) if name.startswith("__") else extends_ours
        return is_implicit or self._is_named(kind, name, entry)

    def _our_class(self, cls: type, kind: type | None) -> None:
        """Only a patch changes one of minigrad's classes."""
        entries, coverage, methods = vars(cls), self.coverage, []
        for name, entry in list(entries.items()):
            function = _function_of(entry)
            is_used = coverage.reads(kind, name, True) or (function and coverage.ran(function.__code__))
            if (is_used or _is_patch(function)) and not isinstance(entry, _SLOTS) and self._is_new(id(cls), name):
                if function and not _is_patch(function):
                    methods.append(name)
                else:
                    self._read("{0}[{1}]", entries, name, path=f"{cls.__name__}.{name}")
        if self._is_new(id(cls), None):
            self._read("len({0}) == {1}", entries, len(entries), path=f"the attributes of {cls.__name__}")
        if methods:
            get = operator.itemgetter(*methods)
            self._read("{1}({0}) == {2}", entries, get, get(entries), path=f"the methods of {cls.__name__}")

    def _attributes(self, value: Thing, path: str) -> None:
        kind, prefix = type(value), path or "self"
        base, ours, is_tensor = rules.native_base(kind), _our_bases(kind), issubclass(kind, Operand)
        members = vars(ours[0]).get("_member_classes", ()) if ours else ()
        # minigrad may read any attribute of its own objects, as `==` and `repr` do of a namespace.
        is_whole = (bool(ours) and not members) or base is types.SimpleNamespace
        for name in _slot_names(kind):
            if not (is_tensor and name in Operand.__slots__) and (
                is_whole or self._is_named(kind, name, _slot(value, name))
            ):
                self._read("slot({0}, {1})", value, name, path=f"{prefix}.{name}", write=object.__setattr__)
        if is_tensor and not vars(value):
            self._read("not {0}.__dict__", value, path=f"the attributes of {prefix}")
        elif kind.__dictoffset__ or base is threading.local:
            how = (
                "{0}.__dict__"
                if kind.__getattribute__ is base.__getattribute__
                else "{1}.__getattribute__({0}, '__dict__')"
            )
            own = self._read(how, value, base, path=path, follow=False)
            self._read("{0}", own, path=f"the attributes of {prefix}", several=True)  # a name may be missing as yet
            unguarded, loose = (getattr(kind, each, ()) if ours else () for each in ("_unguarded", "_guarded_loosely"))
            for name, found in ((name, found) for name, found in list(own.items()) if name not in unguarded):
                path = f"{prefix}.{name}"
                if (
                    is_whole
                    or self._is_named(kind, name, found)
                    or issubclass(type(found), members)
                    or (members and name == "_buffers")
                ):
                    is_handed = self.coverage.was_handed(kind, name) or self.coverage.reads(kind, "__dict__")
                    self._read(
                        "{0}[{1}]", own, name, path=path, write=dict.__setitem__, loose=name in loose and not is_handed
                    )
                elif members:
                    self._read("isinstance({0}[{1}], {2})", own, name, members, path=path)


def _our_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if is_ours(base.__module__) and is_pinned(base)]


def _function_of(entry: Thing) -> types.FunctionType | None:
    """The function behind a method or a property."""
    if type(entry) in (staticmethod, classmethod, property):
        entry = entry.fget if type(entry) is property else entry.__func__
    return entry if type(entry) is types.FunctionType else None


def _is_patch(entry: object) -> bool:
    """Whether an entry of one of minigrad's modules or classes is a function of a user's, or wraps one."""
    return type(entry) is types.FunctionType and (
        is_users(entry.__module__) or is_users(entry.__globals__.get("__name__"))
    )


def _is_callable(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")
