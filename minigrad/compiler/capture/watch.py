"""The quick check that the Python state which a recording depends on is still the same.

Tensors are not part of that state: whichever tensor lies in a place is an input of the replay, if it is of the same
kind as the one that was there.
"""

from __future__ import annotations

import itertools
import operator
import pickle
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ...engine.operand import Operand
from ...tensors.tensor import Tensor
from .census import Census
from .reach import MISSING, PLAIN, Place, Reach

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


class Watch:
    """The state as it is now."""

    def __init__(self, census: Census, roots: Iterable[Any], given: Sequence[Tensor]) -> None:
        walk = Reach(census, [*roots, *given])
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
        # A large integer may be a tensor's `id`, by which a dict holds something for that very tensor.
        ids = {value for value in values if type(value) is int and value >> 24}
        self._tensors = _Tensors([*given, *itertools.compress(values, self._is_tensor)], ids)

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

    def sees(self, x: Tensor) -> bool:
        """Whether one of the NumPy arrays may lie in a tensor's memory."""
        return x.is_cpu and any(np.may_share_memory(array, x._array) for array in self._arrays)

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

    def has_changed(self, before: Sequence[Any], owners: Sequence[object]) -> bool:
        """Whether a place in one of these dicts no longer holds what `read` gave."""
        wanted = {id(owner) for owner in owners if type(owner) is dict}
        places = ((place, value) for place, value in zip(self._places, before) if id(place.owner) in wanted)
        return bool(wanted) and not all(same(place.owner.get(place.key), value) for place, value in places)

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

    def __init__(self, found: list[Tensor], ids: set[int]) -> None:
        self.ids = ids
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

    def describe(self, tensors: list[Tensor]) -> object:
        on_tape = [(x._edge or x._origin) and place_on_tape(x) for x in tensors]
        # The attributes of a tensor are watched like those of any object, so it must remain the same object.
        pinned = (
            [(vars(x) or id(x) in self.ids) and id(x) for x in tensors] if self.ids or any(map(vars, tensors)) else None
        )
        shared = None
        if len(set(map(_MEMORY, tensors))) < len(tensors):
            first: dict[object, tuple[int, int]] = {}
            starts = list(map(address, tensors))
            owners = [first.setdefault(x._memory, (index, starts[index])) for index, x in enumerate(tensors)]
            shared = [(index, start - base) for (index, base), start in zip(owners, starts)], len(set(map(id, tensors)))
        return list(map(type, tensors)), list(map(_LAYOUT, tensors)), on_tape, pinned, shared


def place_on_tape(x: Tensor) -> object:
    """None without a gradient, True for a result, and for a leaf the tuple of its hooks."""
    edge = x._edge if x._origin is None else x._current_edge()
    return edge and (
        tuple(edge[0].hooks) if edge[0].op is None and edge[0].owners and edge[0].owners[0][1]() is x else True
    )


def address(x: Operand) -> int:
    """Where a tensor starts. One that is batched or traced counts as 0."""
    return 0 if x._layout.batched or x._layout.traced else x._backend.address(x._array)
