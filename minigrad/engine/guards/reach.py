"""All the Python state that some code can read, found by following the names that it mentions."""

import builtins
import copyreg
import operator
import sys
import threading
import types
from abc import ABCMeta, get_cache_token
from collections.abc import Mapping, Sequence

import numpy as np

from ...runtime.callers import is_ours
from ..operand import Operand
from . import rules
from .coverage import Coverage, Namespace
from .reads import IS_ZERO, LAYOUT, ON_TAPE, Keys, Read, Write, reader, slot
from .rules import MISSING, Unreplayable, UserObject, is_patch, is_pinned, is_plain

_MOST_VALUES, _MOST_ARRAY_BYTES = 200_000, 1 << 20
_ITEM, _ITEM_IS, _OWN_DICT = "{0}[{1}]", "{0}[{1}] is {2}", "{1}.__getattribute__({0}, '__dict__')"
_SLOTS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def _slot_names(cls: type) -> list[str]:
    # For an immutable class copyreg runs into a bare `except`, which would swallow a Ctrl-C.
    # And it stores its answer in the class, which in a `Protocol` would count as one more required member.
    is_closed = cls.__flags__ & rules.IMMUTABLE_TYPE or vars(cls).get("_is_protocol")
    return [] if is_closed else copyreg._slotnames(cls)  # type: ignore[attr-defined]


class Reach:
    """Walks from `roots`, given by their names, and from the globals. Raises `Unreplayable`, unless it is `lenient`.

    One of minigrad's classes may set:
    - `_unguarded`: its attributes that are mere caches.
    - `_guarded_by_name`: that minigrad reads the attributes of its objects only by name, as a user's code does.
    - `_guarded_loosely`: its dicts and lists whose numbers matter only by being zero or not, unless it hands them out.
      Each comes with the only method that reads it, or None.
    - `_member_classes`: that it reads of a user's direct subclass only the attributes of these classes.

    If the code is in the middle of a call, the last root lists the objects that its variables may hold. `held` says so.
    """

    def __init__(
        self, coverage: Coverage, roots: Mapping[str, UserObject], lenient: bool = False, held: bool = False
    ) -> None:
        self.coverage, self.roots = coverage, list(roots.values())
        #: The coverage's size. If the walk meets reflection, that grows and the walk starts again.
        self.size = -1
        while self.size != coverage.size:
            self.size, self._count = coverage.size, 0
            self.reads: list[Read] = []
            #: Each object that is no plain value, with its path, by its identity.
            self.found: dict[int, tuple[str, UserObject]] = {}
            #: The identities of the modules' dicts.
            self.namespaces: set[int] = set()
            self._queue: list[tuple[str, UserObject, bool]] = []
            self._done: set[object] = set()
            variables = tuple(self.roots[-1]) if held else ()
            self.reads += [Read("a local variable", "{0}[-1]", (self.roots,), variables, (), None)] * held
            for index, name in enumerate(list(roots)[: len(roots) - held]):
                self._read(name, _ITEM, self.roots, index)
            for namespace, chain in list(coverage.globals.values()):
                self._global(namespace, chain)
            self._walk(lenient)
            for x in variables:  # last, so that each keeps the name and the treatment that it has where it is stored
                if id(x) not in self.found and self._is_new(id(x), "__dict__"):
                    self._meet("a local variable", x)
                    self._walk(lenient)

    def has_users_code(self) -> bool:
        """Whether any function or class was found that is not minigrad's, NumPy's or native."""
        return any(issubclass(type(x), (type, types.FunctionType)) and not is_pinned(x) for _, x in self.found.values())

    def numbers(self) -> list[object]:
        """All the numbers that were found."""
        values = [x for read in self.reads for x in read.values]
        for x in values:
            values += x if type(x) is tuple else ()
        return [x for x in values if issubclass(type(x), (int, float, np.number)) and type(x) is not bool]

    def _walk(self, lenient: bool) -> None:
        for path, value, loose in self._queue:
            try:
                self._visit(path, value, loose)
            except Exception as error:  # an object's own code may run here
                if not lenient:
                    is_refusal = isinstance(error, Unreplayable)
                    raise error if is_refusal else self._refusal(path, f"cannot be inspected: {error!r}") from None
        self._queue.clear()

    def _refusal(self, path: str, why: str, remedy: str = "use it outside the function") -> Unreplayable:
        return Unreplayable(self.coverage.site_of(path), f"the code uses {path or 'an object'} ({why})", remedy)

    def _read(self, path: str, how: str, *args: object, write: Write | None = None, follow: bool = True) -> UserObject:
        """Note a read of one value, and go on to that."""
        value = reader(how)(*args)
        self.reads.append(Read(path, how, args, (value,), None, write))
        if follow:
            self._meet(path, value)
        return value

    def _read_all(
        self, path: str, how: str, *args: object, keys: Keys = (), write: Write | None = None, loose: bool = False
    ) -> tuple[UserObject, ...]:
        """Note a read of an iterable, and go on to its items."""
        read = Read(path, how, args, tuple(reader(how)(*args)), keys, write)
        self._count += len(read.values)
        if self._count > _MOST_VALUES:
            raise self._refusal(path, f"it references over {_MOST_VALUES:,} values", "pass only what is needed")
        self.reads.append(read)
        for index, value in enumerate(read.values):
            self._meet(read.path_of(index), value, loose)
        return read.values

    def _meet(self, path: str, value: object, loose: bool = False) -> None:
        if not is_plain(value) and self._is_new(id(value), loose):
            self.found.setdefault(id(value), (path, value))
            self._queue.append((path, value, loose))

    def _is_new(self, *key: object) -> bool:
        is_new = key not in self._done
        self._done.add(key)
        return is_new

    def _global(self, namespace: Namespace, chain: str) -> None:
        """The binding of a global, and of the attributes that follow for as long as they are taken of modules."""
        names = [chain] if namespace is sys.modules else chain.split(".")
        by_minigrad = is_ours(namespace.get("__name__"))
        for count, name in enumerate(names, 1):
            value, path = namespace.get(name, MISSING), ".".join(names[:count])
            is_last = type(value) is not types.ModuleType or count == len(names)
            self.namespaces.add(id(namespace))
            if by_minigrad and not is_patch(value):
                if value is not MISSING and is_last and (count > 1 or not callable(value)):  # `F.relu`, or a setting
                    self._read(path, _ITEM_IS, namespace, name, value)
            elif self._is_new(id(namespace), name, is_last):
                self._read(path, "{0}.get({1}, MISSING)", namespace, name, write=dict.__setitem__, follow=is_last)
                if value is MISSING:
                    fallback = (vars(builtins), name) if count == 1 else (namespace, "__getattr__")
                    self._read(path, "{0}.get({1})", *fallback)
            if is_last:
                return
            namespace = value.__dict__

    def _visit(self, path: str, value: UserObject, loose: bool) -> None:
        kind = type(value)
        if is_pinned(value):
            return self._pinned(path, value)
        self._read(path, "type({0})", value, follow=not rules.is_native(kind))
        if issubclass(kind, type):
            self._read_all(path, "{0}.__bases__", value)
            self._class(value, None)
        else:
            self._class(kind, kind)
            self._contents(path, value, loose)
            self._attributes(path or "self", value)
        for name in ("__name__", "__qualname__", "__module__", "__doc__"):
            if issubclass(kind, (types.FunctionType, type)) and self.coverage.reads(None, name):
                self._read(path, f"{{0}}.{name}", value)

    def _pinned(self, path: str, value: UserObject) -> None:
        if not rules.is_allowed(value):
            raise self._refusal(path, "it may have side effects, or read state that cannot be checked")
        if isinstance(value, types.ModuleType):
            self._module(path, vars(value))
        elif value is ABCMeta:  # `isinstance` depends on what has been registered
            self._read(path, "get_cache_token() == {0}", get_cache_token())
        elif isinstance(value, type) and is_ours(value.__module__):
            self._class(value, None)
        elif callable(value) and value is not format:
            self._native_function(getattr(value, "__name__", ""))

    def _native_function(self, name: str) -> None:
        if name in rules.ESCAPES:
            raise self._refusal(name, "it references state that cannot be checked")
        if name in rules.REFLECTION:
            self.coverage.reflect(name)

    def _module(self, path: str, namespace: Namespace) -> None:
        self.namespaces.add(id(namespace))
        if is_ours(namespace.get("__name__")):  # which has hundreds of names
            self._read(path, "len({0}) == {1}", namespace, len(namespace))
        else:
            self._read_all(path, "{0}", namespace)
        for name, value in list(namespace.items()):
            if not (self._is_named(None, name, value) or name == "__getattr__"):
                continue
            if is_ours(namespace.get("__name__")) and not (is_patch(value) or self.coverage.reads(None, name, True)):
                self._read(f"{path}.{name}", _ITEM_IS, namespace, name, value)  # for `getattr(F, name)`
            else:
                self._read(f"{path}.{name}", _ITEM, namespace, name, write=dict.__setitem__)

    def _contents(self, path: str, value: UserObject, loose: bool) -> None:
        """What an object holds other than in attributes."""
        kind, base = type(value), rules.native_base(type(value))
        if base not in rules.CONTENTS and base.__name__ != "_lru_list_elem":  # whose cache gives its key and result
            remedy = ["draw random numbers with minigrad.rand"] * ("random" in base.__module__)
            raise self._refusal(path, f"a {kind.__name__}, whose state cannot be checked", *remedy)
        if base is np.ndarray and (value.nbytes > _MOST_ARRAY_BYTES or value.dtype.hasobject):
            raise self._refusal(path, "a NumPy array that is large or holds objects", "use a tensor or a list")
        if how := rules.CONTENTS.get(base):
            self._read_all(path, how, value, base)
        if base in (types.BuiltinMethodType, types.MethodWrapperType, operator.attrgetter, operator.methodcaller):
            self._native_function(getattr(value, "__name__", str(base.__name__)))
        elif issubclass(base, dict):
            self._dict(path, value, base, loose)
        elif base in (list, tuple):
            how, write = "{0}" if kind is base else "{1}.__iter__({0})", list.__setitem__ if base is list else None
            keys = range(reader("{1}.__len__({0})")(value, base))
            self._read_all(path, how, value, base, keys=keys, write=write, loose=loose)
        elif base is types.CellType:
            self._read(path, "slot({0}, {1})", value, "cell_contents", write=setattr)
        elif base is types.FunctionType:
            self._function(path, value)
        elif base.__name__ == "partial":
            self._arguments(path, "{0}.keywords", value)
        elif issubclass(kind, Operand):
            self._read(path, LAYOUT, value, follow=False)
            if self.coverage.watches_gradients or any(self._is_named(kind, x, None) for x in ("grad", "_grad")):
                self._read(f"{path}.grad", "{0}._grad", value)
            self._read(f"a hook of {path}", ON_TAPE, value)

    def _dict(self, path: str, value: UserObject, base: type, loose: bool) -> None:
        is_exact = type(value) is base
        keys = self._read_all(path, "{0}" if is_exact else "{1}.keys({0})", value, base)
        if not (loose and is_plain(keys)):
            how = "{0}.values()" if is_exact else "{1}.values({0})"
            self._read_all(path, how, value, base, keys=keys, write=dict.__setitem__, loose=loose)
        for key in keys if loose and is_plain(keys) else ():
            is_number = isinstance(value[key], int | float | np.floating | tuple) and is_plain(value[key])
            # Only a built-in optimizer's choice of kernel asks what is zero, and never of the learning rate.
            test = IS_ZERO if key != "lr" and self.coverage.reads(None, "_rule", True) else "is_plain({0}[{1}])"
            how, write = (test, None) if is_number else (_ITEM, dict.__setitem__)
            self._read(f"{path}[{key!r}]", how, value, key, write=write)

    def _arguments(self, path: str, how: str, function: object, names: Sequence[str] = ()) -> None:
        """Default or bound arguments, which messages call by the names of their parameters."""
        given = self._read(path, how, function) or ()
        for name, value in given.items() if isinstance(given, dict) else zip(reversed(names), reversed(given)):
            self._meet(name, value)

    def _function(self, path: str, function: types.FunctionType) -> None:
        code, coverage, is_own = function.__code__, self.coverage, is_ours(function.__globals__.get("__name__"))
        self._read(path, "{0}.__code__", function, follow=False)
        coverage.reached(function)
        if (coverage.ran(code) or coverage.reflects) and not is_own:
            self._read(path, "id({0}.__globals__) == {1}", function, id(function.__globals__))
            self._arguments(path, "{0}.__defaults__", function, code.co_varnames[: code.co_argcount])
            self._arguments(path, "{0}.__kwdefaults__", function)
        for index, name in enumerate(code.co_freevars):
            if is_own or coverage.reads_cell(code, name) or coverage.reads(None, "__closure__"):
                self._read(name, "{0}.__closure__[{1}]", function, index)

    def _is_named(self, kind: type | None, name: str, value: object) -> bool:
        if self.coverage.reads(kind, name, _is_callable(value)) or self.coverage.was_handed(kind, name):
            return True
        return self.coverage.reflects and not str(name).startswith("__")

    def _class(self, cls: type, kind: type | None) -> None:
        """The entries that a class finds in itself and its bases, or that its objects do if it is their `kind`."""
        ours = _our_bases(cls)
        for position, base in enumerate(cls.__mro__ if self._is_new(id(cls), kind is None, "class") else ()):
            _slot_names(base)  # which adds an entry that pickling would add later
            if base in ours:
                self._our_class(base, kind)
            elif not rules.is_native(base):
                how = f"{{0}}.__mro__[{position}].__dict__"
                if self._is_new(id(base), None):
                    self._read_all(f"the attributes of {base.__name__}", how, cls)
                for name, entry in list(vars(base).items()):
                    if self._is_used(kind, name, entry, ours) and self._is_new(id(base), name):
                        write = None if position else type.__setattr__
                        self._read(f"{base.__name__}.{name}", how + "[{1}]", cls, name, write=write)

    def _is_used(self, kind: type | None, name: str, entry: object, ours: Sequence[type]) -> bool:
        """Whether the code may use an entry of a class, by its name or as Python and minigrad do implicitly."""
        if function := _function_of(entry):
            self.coverage.reached(function)
            return self.coverage.ran(function.__code__) or self._is_named(kind, name, entry)
        is_implicit = _is_callable(entry) if name.startswith("__") else bool(ours)
        if is_implicit and ours and hasattr(ours[0], "_guarded_by_name"):
            is_implicit = _is_callable(entry) or hasattr(ours[0], name)
        return (is_implicit or self._is_named(kind, name, entry)) and not isinstance(entry, _SLOTS)

    def _our_class(self, cls: type, kind: type | None) -> None:
        """Only a patch changes one of minigrad's classes."""
        entries, coverage, methods = vars(cls), self.coverage, []
        for name, entry in list(entries.items()):
            function = _function_of(entry)
            is_used = coverage.reads(kind, name, True) or (function and coverage.ran(function.__code__))
            if (is_used or is_patch(function)) and not isinstance(entry, _SLOTS) and self._is_new(id(cls), name):
                if not function or is_patch(function):
                    self._read(f"{cls.__name__}.{name}", _ITEM, entries, name)
                elif name == "__call__":  # which the profiler replaces
                    self._read(f"{cls.__name__}.{name}", "is_patch({0}[{1}])", entries, name)
                else:
                    methods.append(name)
        if self._is_new(id(cls), None):
            self._read(f"the attributes of {cls.__name__}", "len({0}) == {1}", entries, len(entries))
        if methods:
            get = operator.itemgetter(*methods)
            self._read(f"the methods of {cls.__name__}", "{1}({0}) == {2}", entries, get, get(entries))

    def _attributes(self, path: str, value: UserObject) -> None:
        kind, base, ours = type(value), rules.native_base(type(value)), _our_bases(type(value))
        members = vars(ours[0]).get("_member_classes", ()) if ours else ()
        # minigrad may read any attribute of its own objects, as `==` and `repr` do of a namespace.
        is_whole = (ours and not (members or hasattr(ours[0], "_guarded_by_name"))) or base is types.SimpleNamespace
        for name in _slot_names(kind):
            is_internal = Operand in ours and name in Operand.__slots__
            if not is_internal and (is_whole or self._is_named(kind, name, slot(value, name))):
                self._read(f"{path}.{name}", "slot({0}, {1})", value, name, write=object.__setattr__)
        if Operand in ours and not vars(value):
            self._read(f"the attributes of {path}", "not {0}.__dict__", value)
        if (Operand in ours and not vars(value)) or not (kind.__dictoffset__ or base is threading.local):
            return
        how = "{0}.__dict__" if kind.__getattribute__ is base.__getattribute__ else _OWN_DICT
        own = self._read(path, how, value, base, follow=False)
        self._is_new(id(own), "__dict__")
        self._read_all(f"the attributes of {path}", "{0}", own)  # a name that is read may be missing as yet
        unguarded = getattr(kind, "_unguarded", ()) if ours else ()
        loose = getattr(kind, "_guarded_loosely", {}) if ours else {}
        for name, found in [(name, found) for name, found in own.items() if name not in unguarded]:
            is_member = members and (issubclass(type(found), members) or name == "_buffers")
            is_read = name in loose and (loose[name] is None or self.coverage.reads(kind, loose[name], True))
            if is_whole or is_member or is_read or self._is_named(kind, name, found):
                is_handed = self.coverage.was_handed(kind, name) or self.coverage.reads(kind, "__dict__")
                self._read(f"{path}.{name}", _ITEM, own, name, write=dict.__setitem__, follow=False)
                self._meet(f"{path}.{name}", found, loose=name in loose and not is_handed)
            elif members:
                self._read(f"{path}.{name}", "isinstance({0}[{1}], {2})", own, name, members)


def _our_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if is_ours(base.__module__) and is_pinned(base)]


def _function_of(entry: UserObject) -> types.FunctionType | None:
    """The function behind a method or a property."""
    if type(entry) in (staticmethod, classmethod, property):
        entry = entry.fget if type(entry) is property else entry.__func__
    return entry if type(entry) is types.FunctionType else None


def _is_callable(value: object) -> bool:
    return callable(value) or hasattr(type(value), "__get__")
