"""What guarded code may use. Anything that is not listed here, and is not written in Python, is refused."""

import array
import collections
import functools
import operator
import re
import sys
import threading
import types
import typing
import weakref
from abc import ABC

import numpy as np

from ...runtime.arrays import Backend, Layout
from ...runtime.callers import DEPENDENCIES, Site, is_ours, is_users, package_of
from ...runtime.naming import device
from ..op import Op
from ..random import Generator


class Unreplayable(RuntimeError):
    """Something that a replay could not do again."""

    def __init__(self, line: Site | None, cause: str, remedy: str) -> None:
        super().__init__(f"compile: at {line}, {cause}, which cannot be replayed; {remedy}")
        self.line, self.cause, self.remedy = line, cause, remedy


#: Any object of a user's program.
UserObject: typing.TypeAlias = typing.Any
#: Stands for an entry that is not there.
MISSING = object()
_PLAIN = {type(None), bool, int, float, complex, str, bytes, range, device, type(...), type(NotImplemented)}
#: Objects that count as the same only if they are one object. A replay draws from a `Generator` itself.
_PINNED = (Op, Layout, Backend, Generator, re.Pattern, types.CodeType, np.finfo, np.iinfo)
_DESCRIPTORS = {types.WrapperDescriptorType, types.MethodDescriptorType, types.ClassMethodDescriptorType}
_DICTS: tuple[dict[None, None], ...] = {}, collections.OrderedDict()
_OPAQUE = ("abc", "importlib._bootstrap", "importlib._bootstrap_external", "_frozen_importlib")
_HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8

# fmt: off
#: Native modules whose functions and classes have no effect, and read nothing but their arguments.
_PURE_MODULES = {
    "builtins", "math", "cmath", "operator", "itertools", "collections", "functools", "types", "typing", "abc",
    "bisect", "heapq", "weakref", "struct",
}
_PURE_BUILTINS = {
    "abs", "all", "any", "ascii", "bin", "callable", "chr", "delattr", "dir", "divmod", "format", "getattr", "hasattr",
    "hash", "hex", "id", "isinstance", "issubclass", "iter", "len", "max", "min", "next", "oct", "ord", "pow", "repr",
    "round", "setattr", "sorted", "sum", "vars",
}
#: NumPy's ufuncs and scalar types are allowed too.
_PURE_NUMPY = {
    "all", "amax", "amin", "any", "arange", "argmax", "argmin", "argsort", "array", "asarray", "broadcast_shapes",
    "clip", "concatenate", "cumprod", "cumsum", "dot", "dtype", "eye", "finfo", "full", "iinfo", "isscalar",
    "linspace", "max", "mean", "meshgrid", "min", "ndarray", "ones", "outer", "prod", "repeat", "reshape", "round",
    "sort", "stack", "std", "sum", "tile", "transpose", "tril", "triu", "where", "zeros",
}
#: Functions and attributes by which code reads attributes that it does not name.
REFLECTION = {
    "getattr", "hasattr", "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller", "format", "format_map",
    "__dict__", "__getattribute__", "__setattr__", "__delattr__", "__reduce__", "__reduce_ex__", "__getstate__",
    "__closure__", "__code__", "__defaults__", "__kwdefaults__",
}
#: Attributes of allowed objects that lead to state which cannot be guarded.
ESCAPES = {
    "__globals__", "__builtins__", "__subclasses__", "tb_frame", "gi_frame", "cr_frame", "cache_info", "tofile",
    "ctypes",
}
# fmt: on
#: minigrad's own functions that have an effect other than ops, or read what is not guarded.
EFFECTS = re.compile(
    r"minigrad\.(serialization|utils\.data|runtime\.threads|profiler\.profile)\..*|minigrad\..*\b("
    r"seed|initial_seed|Generator.__init__|(save|from)_pretrained|(init|destroy)_process_group|set_device|synchronize"
    r"|empty_cache|(max_)?memory_(allocated|reserved)|reset_peak_memory_stats)"
)

#: For each native class whose objects can be compared, an expression for all that one holds besides its attributes.
#: Where it is empty, there is nothing, or `Reach` knows more about it.
CONTENTS: dict[type, str] = {
    **dict.fromkeys([object, tuple, list, dict, collections.OrderedDict, types.SimpleNamespace, threading.local], ""),
    **dict.fromkeys([types.FunctionType, types.CellType, types.ModuleType], ""),
    **dict.fromkeys([types.MemberDescriptorType, types.GetSetDescriptorType], ""),
    **dict.fromkeys([type(vars(ABC)["_abc_impl"]), type(vars(Site)["line"])], ""),  # the latter a namedtuple's field
    **dict.fromkeys([set, frozenset], "{1}.__iter__({0})"),
    **dict.fromkeys([int, float, complex, str, bytes, bytearray, array.array], "({1}.__repr__({0}),)"),
    **dict.fromkeys([staticmethod, classmethod], "({0}.__func__,)"),
    **dict.fromkeys([types.BuiltinMethodType, types.MethodWrapperType], "({0}.__self__, {0}.__name__)"),
    **dict.fromkeys([types.GenericAlias, types.UnionType], "({0}.__args__, getattr({0}, '__origin__', None))"),
    **dict.fromkeys(weakref.ProxyTypes, "({0}.__repr__.__self__,)"),
    **dict.fromkeys(
        [type(view()) for each in _DICTS for view in (each.keys, each.values, each.items)]
        + [types.MappingProxyType, operator.itemgetter, operator.attrgetter, operator.methodcaller]
        + [functools._lru_cache_wrapper],
        "referents({0})",
    ),
    collections.defaultdict: "({0}.default_factory,)",
    collections.deque: "(*{1}.__iter__({0}), {0}.maxlen)",
    functools.partial: "({0}.func, {0}.args)",
    np.ndarray: "({0}.shape, {0}.dtype, {0}.strides, {0}.tobytes())",
    property: "({0}.fget, {0}.fset, {0}.fdel)",
    slice: "({0}.start, {0}.stop, {0}.step)",
    types.MethodType: "({0}.__func__, {0}.__self__)",
    weakref.ref: "({1}.__call__({0}),)",
}


def is_plain(value: object) -> bool:
    """Whether a value is immutable, and counts as the same as an equal one."""
    kind = type(value)
    if type(value) is tuple:
        return all(map(is_plain, value))
    return kind in _PLAIN or (issubclass(kind, np.generic | np.dtype) and kind is not np.void)


def spelled(value: object) -> object:
    """A key for a plain value, which tells 1 from 1.0 and 0.0 from -0.0, and by which NaN equals NaN."""
    if type(value) is tuple:
        return tuple(map(spelled, value))
    is_exact = isinstance(value, int | str | bytes | np.dtype) or (type(value) is float and value and value == value)
    return type(value), value if is_exact else repr(value)


def same(a: object, b: object) -> bool:
    """Whether two values are one object, or are plain and equal."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and (all(map(operator.is_, a, b)) or all(map(same, a, b)))
    return is_plain(a) and spelled(a) == spelled(b)


def is_native(cls: type) -> bool:
    """Whether a class is written in C, so that its objects may hold more than their attributes."""
    if cls.__flags__ & (_HEAP_TYPE | IMMUTABLE_TYPE) != _HEAP_TYPE:
        return True
    entries = vars(cls).values()
    is_possible = not _DESCRIPTORS.isdisjoint(map(type, entries))  # a quick look, since every walk asks this often
    return is_possible and any(type(x) in _DESCRIPTORS and x.__objclass__ is cls for x in entries)


def native_base(cls: type) -> type:
    """The nearest class that decides how an object lies in memory."""
    return next(base for base in cls.__mro__ if is_native(base) and base is not typing.Generic)


def is_opaque(module: object) -> bool:
    """Whether the Python code of a module of this name is treated like native code."""
    return package_of(module) in DEPENDENCIES or module in _OPAQUE


def is_patch(entry: UserObject) -> bool:
    """Whether an entry of one of minigrad's modules or classes is a function of a user's, or wraps one."""
    is_function = type(entry) is types.FunctionType
    return is_function and (is_users(entry.__module__) or is_users(entry.__globals__.get("__name__")))


def is_pinned(value: UserObject) -> bool:
    """Whether a guard compares a value by identity, and so keeps it alive."""
    kind = type(value)
    if kind is types.FunctionType:
        module = value.__globals__.get("__name__")
        is_constant = not value.__closure__ or value.__globals__.get(value.__name__) is value
        return is_opaque(module) or (is_ours(module) and is_constant)
    if issubclass(kind, type):
        # A class that is made by calling `type` takes the `__module__` of its metaclass's code.
        home = sys.modules.get(value.__module__) if is_ours(value.__module__) or is_opaque(value.__module__) else None
        return is_native(value) or getattr(home, value.__name__, None) is value
    if kind is types.BuiltinFunctionType:
        return isinstance(value.__self__, types.ModuleType | None)
    is_routine = kind in _DESCRIPTORS or (is_opaque(kind.__module__) and callable(value) and is_pinned(kind))
    return is_routine or value is MISSING or kind is types.ModuleType or issubclass(kind, _PINNED)


def is_allowed(value: UserObject) -> bool:
    """Whether a pinned value has no effect, and reads nothing but its arguments and what a guard compares."""
    if not callable(value) or isinstance(value, Op):
        return True
    if type(value) in _DESCRIPTORS:
        return is_allowed(value.__objclass__)
    if isinstance(value, np.ufunc):
        return any("O" not in loop for loop in value.types)  # else it calls a Python function
    name, module = getattr(value, "__name__", ""), package_of(getattr(value, "__module__", None))
    if isinstance(value, type) and (value in CONTENTS or issubclass(value, (*_PINNED, np.generic, np.dtype))):
        return True
    if module == "builtins" and not isinstance(value, type):
        return name in _PURE_BUILTINS
    is_numpy = name in _PURE_NUMPY and value is getattr(np, name)
    return is_numpy or is_ours(module) or module.lstrip("_") in _PURE_MODULES
