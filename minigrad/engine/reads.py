"""What some code can read besides its arguments, so that a trace of it is used again exactly while that stays the same.

Whatever is in doubt is `Unfixed`, and is traced at every call.
"""

from __future__ import annotations

import builtins
import dis
import types
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np

from ..runtime.callers import is_ours

_MOST_ITEMS = 64
_MISSING = object()
_NUMBERS = (int, float, np.number)
_PURE_BUILTINS = {abs, all, any, divmod, isinstance, len, max, min, pow, round, sorted, sum}
# A formula never runs these, and they are full of reflection.
_UNUSED = frozenset(
    f"__{name}__"
    for name in """init post_init repr str eq hash setattr delattr getstate setstate replace dict weakref module doc
        annotations annotate_func annotations_cache dataclass_fields dataclass_params match_args slotnames firstlineno
        static_attributes orig_bases parameters abstractmethods""".split()  # noqa: SIM905
) | {"_abc_impl"}
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF")
_OPAQUE = ("IMPORT_NAME", "LOAD_NAME", "LOAD_BUILD_CLASS", "STORE_GLOBAL", "DELETE_GLOBAL")


class Unfixed(Exception):
    """The code may read something that cannot be watched."""


class _Plain:
    """An instance of a class that is no larger than this has no state but its attributes."""


@lru_cache(maxsize=1024)
def _paths(code: types.CodeType) -> frozenset[tuple[str, ...]] | None:
    """The globals and closure variables that `code` names, each with the attributes that follow; None if unclear."""
    paths: list[tuple[str, ...]] = []
    continued = False
    for step in dis.get_instructions(code):
        if step.opname in _OPAQUE or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            return None
        if continued and step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            paths[-1] += (step.argval,)
        elif step.opname != "EXTENDED_ARG":
            continued = step.opname in _LOADS
            paths += [(step.opname, step.argval)] if continued else []
    inner = [_paths(each) for each in code.co_consts if isinstance(each, types.CodeType)]
    return None if None in inner else frozenset(paths).union(*filter(None, inner))


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class _Watch:
    """The names that a function or a class leads to, and the unchanging objects that they are bound to."""

    def __init__(self, root: object) -> None:
        self.bindings: list[tuple[Callable[[], object], object]] = []
        self.has_numbers = False
        self._seen: set[int] = set()
        self._visit(root)

    def _follow(self, read: Callable[[], object]) -> Any:
        self.bindings.append((read, value := read()))
        return value

    def _visit(self, value: Any) -> None:
        if id(value) in self._seen or value is None or isinstance(value, str | bool | np.dtype | np.ufunc):
            return
        self._seen.add(id(value))
        if isinstance(value, _NUMBERS):
            self.has_numbers = True
        elif not isinstance(value, types.BuiltinFunctionType):
            for part in self._parts(value):
                self._visit(part)
        elif value not in _PURE_BUILTINS and value.__module__ not in ("math", "_operator"):
            raise Unfixed

    def _parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, tuple | frozenset):
            yield from value
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, type):
            for cls in value.__mro__:
                if cls.__module__ not in ("builtins", "numpy", "abc", "typing") and not is_ours(cls.__module__):
                    self.bindings.append((partial(len, vars(cls)), len(vars(cls))))
                    yield from [self._follow(partial(vars(cls).get, name)) for name in vars(cls).keys() - _UNUSED]
        elif isinstance(value, types.FunctionType):
            yield from self._named_by(value)
        else:
            raise Unfixed

    def _named_by(self, function: types.FunctionType) -> Iterator[object]:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if is_ours(function.__globals__.get("__name__", "")):  # a trace itself notices the state that these read
            yield from map(_cell_contents, cells.values())
            return
        paths = _paths(self._follow(partial(getattr, function, "__code__")))
        if paths is None or vars(function).keys() - {"__wrapped__"}:
            raise Unfixed
        yield from (function.__defaults__, *(function.__kwdefaults__ or {}).values())
        for load, name, *attributes in paths:
            if load == "LOAD_GLOBAL":
                value = self._follow(partial(function.__globals__.get, name, _MISSING))
                value = getattr(builtins, name, _MISSING) if value is _MISSING else value
            else:
                value = self._follow(partial(_cell_contents, cells[name])) if name in cells else None
            while attributes and isinstance(value, types.ModuleType):
                value = self._follow(partial(getattr, value, attributes.pop(0), _MISSING))
            yield value


_watches: dict[object, _Watch] = {}
_unfixed: weakref.WeakSet[Any] = weakref.WeakSet()  # weak, since such a function may hold tensors


def watch_of(root: object) -> _Watch:
    """The watch of a function or a class. It is a new object whenever one of its names has been bound anew."""
    watch = _watches.get(root)
    if watch is not None:
        for read, value in watch.bindings:
            if read() is not value:
                _watches.pop(root, None)
                break
        else:
            return watch
    if root in _unfixed:
        raise Unfixed
    if len(_watches) >= 1024:
        _watches.clear()
    try:
        return _watches.setdefault(root, _Watch(root))
    except Unfixed:
        _unfixed.add(root)
        raise


def describe(value: Any) -> object:
    """A key that is equal for as long as `value`, and all that its code can read, means the same."""
    kind = type(value)
    if value is None or kind is str or kind is bool:
        return value
    if isinstance(value, _NUMBERS):
        return _NUMBERS, kind, value or repr(value)  # which tells -0.0 from 0.0
    if kind is list or kind is dict or (isinstance(value, tuple) and (kind is tuple or is_ours(kind.__module__))):
        if len(value) > _MOST_ITEMS:
            raise Unfixed
        return kind, *map(describe, value.items() if kind is dict else value)
    if kind is types.FunctionType or isinstance(value, type):
        return watch_of(value)
    if kind is types.MethodType:
        return describe(value.__self__), describe(value.__func__)
    if isinstance(value, np.dtype):
        return np.dtype, value.name
    if kind.__basicsize__ != _Plain.__basicsize__ or not hasattr(value, "__dict__"):
        raise Unfixed
    return watch_of(kind), describe(vars(value))


def has_numbers(description: object) -> bool:
    """Whether a description has a number in it, which may be another one next time."""
    if isinstance(description, tuple):
        return description is _NUMBERS or any(map(has_numbers, description))
    return isinstance(description, _Watch) and description.has_numbers
