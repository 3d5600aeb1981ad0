"""A Python object with holes, from which a new one like it is made for each replay.

Pickling does the work: it knows how to copy nearly anything, cycles included.
"""

from __future__ import annotations

import io
import pickle
import types
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

from ...autograd.function import Call
from ...engine.op import Op
from ...ops.batching.batched import Mapped
from ...runtime.arrays import Backend, Layout
from ...runtime.callers import is_users
from .recording import Fixed

_Rule = Callable[[Any], object]
_SHARED = (type, types.ModuleType, types.CodeType, Layout, Backend, Op)


class _Writer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, existing: Container[object], hole: _Rule, reduce: _Rule) -> None:
        super().__init__(file)
        self.existing, self.hole, self.reduce = existing, hole, reduce
        self.holes: list[object] = []
        self.namespaces: set[int] = set()

    def persistent_id(self, value: object) -> int | None:
        hole = self.hole(value)
        if hole is None:
            if isinstance(value, type) and is_users(value.__module__):  # any other would be a hole
                raise pickle.PicklingError(f"the class {value.__name__} is defined by the call")
            is_named = isinstance(value, types.FunctionType) and "<" not in value.__qualname__
            is_shared = isinstance(value, _SHARED) and not isinstance(value, Call | Mapped)
            if not (is_named or is_shared or id(value) in self.existing or id(value) in self.namespaces):
                return None
            hole = Fixed(id(value), value)
        self.holes.append(hole)
        return len(self.holes) - 1

    def reducer_override(self, value: object) -> Any:
        if reduced := self.reduce(value):
            return reduced
        if isinstance(value, types.FunctionType):
            self.namespaces.add(id(value.__globals__))
            parts = value.__code__, value.__globals__, value.__name__, value.__defaults__, value.__closure__
            return types.FunctionType, parts, (None, {"__kwdefaults__": value.__kwdefaults__})
        if isinstance(value, types.CellType):
            return types.CellType, (), (None, {"cell_contents": value.cell_contents})
        if isinstance(value, types.MethodType):
            return types.MethodType, (value.__func__, value.__self__)
        if isinstance(value, weakref.ref):
            return weakref.ref, (set() if value() is None else value(),)
        if is_users(type(value).__module__) and hasattr(type(value), "__setstate__") | (
            "__getstate__" in vars(type(value))
        ):
            return object.__new__, (type(value),), vars(value), None, None, _restore  # it might leave something out
        return NotImplemented


def _restore(value: object, attributes: dict[str, Any]) -> None:
    vars(value).update(attributes)


class Template:
    """`value`, but for the parts for which `hole` gives a description. The `existing` objects are not copied."""

    def __init__(self, value: object, existing: Container[object], hole: _Rule, reduce: _Rule = lambda x: None) -> None:
        file = io.BytesIO()
        writer = _Writer(file, existing, hole, reduce)
        writer.dump(value)
        self.text, self.holes = file.getvalue(), writer.holes
        #: The mutable objects of which each new value has a copy. Whoever has looked at them clears it.
        self.copied = {
            id(x): x for _, x in sorted(writer.memo.copy().values()) if not isinstance(x, tuple | str | bytes)
        }
        #: The objects that every copy refers to.
        self.shared = [x.value for x in self.holes if type(x) is Fixed and x.key not in writer.namespaces]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and (self.text, self.holes) == (other.text, other.holes)

    def filled(self, fill: Callable[[Any], Any]) -> Any:
        """A new value, with what `fill` gives for the description of each hole."""
        return _Reader(self.text, [x.value if type(x) is Fixed else fill(x) for x in self.holes]).load()


class _Reader(pickle.Unpickler):
    def __init__(self, text: bytes, values: Sequence[object]) -> None:
        super().__init__(io.BytesIO(text))
        self.values = values

    def persistent_load(self, index: int) -> Any:
        return self.values[index]
