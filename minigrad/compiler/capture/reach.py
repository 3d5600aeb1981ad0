"""The Python state that a function can reach from its arguments and globals, by the names that its code mentions."""

from __future__ import annotations

import array
import collections
import functools
import gc
import io
import operator
import queue
import threading
import types
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...engine.op import Op
from ...engine.random import Generator
from ...nn.module import Module
from ...ops.functors.functor import Functor
from ...optim.optimizer import Optimizer
from ...runtime import cuda
from ...runtime.arrays import Backend, Layout
from ...runtime.callers import call_site, is_ours, is_users
from ...runtime.naming import device
from ...tensors.tensor import Tensor
from .census import Census, Unreplayable

MISSING = object()
#: Values that count as the same when they are equal.
PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.generic, np.dtype, device, type(...))
_FIXED = (*PLAIN, Op, Layout, Backend, Generator, io.IOBase, types.CodeType)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque, bytearray, array.array)
_WRAPPERS = (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod, property, functools.partial)
_WRAPPED = ("__func__", "__self__", "fget", "func", "args", "keywords")
_STREAMS = {"Random", "RandomState", "Generator"}
#: The methods of a built-in optimizer that read its groups and state, but none of their numbers.
_STEPPING = {"step", "zero_grad", "_parameters", "_buffers"}
_MOST_PLACES, _MOST_ARRAY_BYTES = 200_000, 1 << 20


class Place(NamedTuple):
    """An entry of a dict or a list, or an attribute. `read` is None for the items of a collection."""

    read: Callable[..., Any] | None
    owner: Any
    key: Any
    #: The nearest name that leads here.
    name: str

    @property
    def is_writeable(self) -> bool:
        return self.read not in (None, _class_attribute, _referent) or (
            type(self.owner) is list and self.key is not None
        )

    def write(self, value: Any) -> None:
        """Put another value here."""
        if self.read in (getattr, _cell_contents):
            setattr(self.owner, self.key, value)
        else:
            self.owner[self.key] = value


class Reach:
    """Finds the places."""

    def __init__(self, census: Census, roots: Iterable[Any]) -> None:
        self.census = census
        self.places: dict[Callable[..., Any], list[Place]] = collections.defaultdict(list)
        self.collections: list[tuple[Collection[Any], str]] = []
        #: An optimizer's settings and counts, of which only the truth matters: it hands them to each replay itself.
        self.loose: list[Place] = []
        self.arrays: list[np.ndarray] = []
        self.streams: list[tuple[object, str]] = []
        self.seen: dict[object, object] = {}
        self._stack = [(root, "an argument") for root in roots]
        for namespace, name in {(id(each), name): (each, name) for each, name in census.globals}.values():
            self.seen[id(namespace)] = namespace
            self._place(dict.get, namespace, name, name)
        while self._stack:
            value, name = self._stack.pop()
            try:
                if id(value) not in self.seen and not isinstance(value, _FIXED):
                    self._visit(value, name)
            except Unreplayable:
                raise
            except Exception as error:  # any object's own code may run here
                raise self._refusal(name, f"{name} cannot be inspected ({error!r})", "pass plain values") from None
            if len(self.seen) + len(self._stack) > _MOST_PLACES:
                raise self._refusal(name, f"{name} leads to over {_MOST_PLACES:,} objects", "pass only what is needed")

    def _refusal(self, name: str, cause: str, remedy: str) -> Unreplayable:
        return Unreplayable(self.census.line_of(name) or call_site(), cause, remedy)

    def _place(self, read: Callable[..., Any], owner: Any, key: Any, name: str) -> None:
        self.places[read].append(Place(read, owner, key, name))
        self._stack.append((read(owner, key, MISSING), name))

    def _collection(self, items: Collection[Any], name: str) -> None:
        self.collections.append((items, name))
        self._stack += [(item, name) for item in items]

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if kind in weakref.ProxyTypes:
            self._stack.append((value.__repr__.__self__, name))
            return
        if isinstance(value, Tensor):
            edge = value._edge
            self._stack += [(hook, name) for _, hook in edge[0].hooks] if edge and edge[0].op is None else []
            if not vars(value) and is_ours(kind.__module__):
                return
        self.seen[id(value)] = value
        if isinstance(value, type):
            self._definitions(value, value)
        elif not kind.__module__.startswith("minigrad.compiler") or hasattr(
            value, "__wrapped__"
        ):  # not our own records
            self._contents(value, name)
            self._definitions(kind, kind)
            self._attributes(value, name)

    def _contents(self, value: Any, name: str) -> None:
        """What an object holds other than in attributes."""
        kind = type(value)
        if isinstance(value, dict):
            self._collection(value.keys(), name)
            for key in value:
                self._place(dict.get, value, key, f"{name}[{key!r}]" if isinstance(key, str) else name)
        elif isinstance(value, _COLLECTIONS):
            self._collection(value, name)
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MOST_ARRAY_BYTES or value.dtype.hasobject:
                raise self._refusal(name, f"the NumPy array {name} is large or holds objects", "use a tensor or a list")
            self.arrays.append(value)
        elif cuda.is_array(value):
            raise self._refusal(name, f"{name} is a CuPy array", "make a tensor of it outside, with as_tensor")
        elif isinstance(value, types.FunctionType):
            if id(value.__code__) in self.census.codes:
                self._stack += zip(value.__closure__ or (), value.__code__.co_freevars)
                for part in ("__code__", "__defaults__", "__kwdefaults__") if is_users(value.__module__) else ():
                    self._place(getattr, value, part, value.__name__)
        elif isinstance(value, types.CellType):
            self._place(_cell_contents, value, "cell_contents", name)
        elif isinstance(value, _WRAPPERS):
            self._stack += [(getattr(value, part, None), name) for part in _WRAPPED]
        elif isinstance(value, weakref.ref):
            self._place(_referent, value, None, name)
        elif kind.__name__ in _STREAMS and not is_users(kind.__module__):
            self.streams.append((value, name))
        elif isinstance(value, Iterator | operator.attrgetter):
            raise self._refusal(name, f"the iterator or getter {name} is used", "pass what it gives as an argument")
        elif kind.__name__ == "cython_function_or_method":
            self._stack.append((getattr(value, "__self__", None), name))
        elif isinstance(value, functools._lru_cache_wrapper) or not (kind.__dictoffset__ or is_users(kind.__module__)):
            self._collection(gc.get_referents(value), name)  # such as a view of a dict

    def _definitions(self, cls: type, of: type) -> None:
        """The attributes that the objects of a class find in it."""
        for base in cls.__mro__:
            if (id(base), id(of)) not in self.seen and (is_users(base.__module__) or issubclass(base, Module)):
                self.seen[id(base), id(of)] = base
                if is_users(base.__module__):
                    self.collections.append((vars(base).keys(), base.__name__))
                for name, value in vars(base).items() if is_users(base.__module__) else ():
                    is_code = isinstance(value, (types.FunctionType, *_WRAPPERS)) or is_ours(type(value).__module__)
                    if is_code or name == "saves" or any(self.census.names(each, name, value) for each in (of, type)):
                        self._place(_class_attribute, base, name, name)
                if is_ours(base.__module__):
                    self._place(_class_attribute, base, "forward", "forward")

    def _attributes(self, value: Any, name: str) -> None:
        census, kind = self.census, type(value)
        users = [base for base in kind.__mro__ if is_users(base.__module__)]
        slots = [key for base in users for key, x in vars(base).items() if isinstance(x, types.MemberDescriptorType)]
        for key in [*slots, *vars(value)] if isinstance(value, threading.local) else slots:
            if census.dynamic or census.names(kind, key, getattr(value, key, None)):
                self._place(getattr, value, key, key)
        if not kind.__dictoffset__:
            return
        own, is_module = object.__getattribute__(value, "__dict__"), isinstance(value, Module)
        if users or is_module:
            self._place(getattr, value, "__class__", name)
        is_python_module = isinstance(value, types.ModuleType)
        if not is_python_module or is_users(own.get("__name__")):
            self.collections.append((own.keys(), name))  # a name that is read may be missing as yet
        everything = isinstance(value, Collection | queue.Queue) or (census.dynamic and not is_python_module)
        everything |= not is_module and any(is_ours(base.__module__) for base in kind.__mro__)
        for key, found in own.items():
            by_library = is_module and (key in census.read_by_library or isinstance(found, Module | Tensor | Functor))
            if isinstance(value, Optimizer) and key in ("param_groups", "state") and self._is_private(value, key):
                self._settings(own, key)
            elif everything or by_library or key == "__wrapped__" or census.names(kind, key, found):
                self._place(dict.get, own, key, key)

    def _is_private(self, optimizer: Optimizer, name: str) -> bool:
        """Whether the numbers under this attribute are read only by `_advance`, which each replay calls."""
        readers = {
            code.co_qualname.partition(".<")[0].rpartition(".")[2] for code in self.census.ours if name in code.co_names
        }
        return optimizer._is_built_in() and readers <= _STEPPING and not self.census.names(type(optimizer), name, None)

    def _settings(self, own: dict[str, Any], name: str) -> None:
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
                    self._place(dict.get, table, key, key)


def _referent(reference: weakref.ref[Any], key: None, default: object) -> object:
    return reference()


def _cell_contents(cell: types.CellType, name: str, default: object) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return default


def _class_attribute(cls: type, name: str, default: object) -> object:
    return vars(cls).get(name, default)
