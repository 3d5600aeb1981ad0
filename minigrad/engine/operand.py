"""A tensor's autograd half: its array, and its place on the tape.

Its values reach Python only through `_on_host`.
"""

from __future__ import annotations

import weakref
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from ..formula.symbol import untraceable
from ..formula.value import Value
from ..runtime.arrays import Array, Backend, Layout, Shape
from ..runtime.checks import DTypeError, InplaceError, ShapeError
from ..runtime.devices import layout_of
from ..runtime.dtypes import FLOATS, DType
from .mode import mode
from .node import Differentiable, Edge, Memory, Node

#: Without a gradient, a view remembers at most this many steps from its base, or `x = x.t()` in a loop would leak.
MOST_VIEW_STEPS = 256
UNTRACED_VIEWS = f"split, chunk, unbind, vmap, compile, a no_grad block or a chain of over {MOST_VIEW_STEPS} views"


class Origin(NamedTuple):
    """Where a view comes from, so that its history can follow an edit of the memory."""

    base: Operand
    #: (earlier steps, op, its argument's layout, the count), or () at the base. None if they cannot be taken again.
    steps: tuple[Any, ...] | None
    #: The count of recorded edits that the view's edge reflects.
    history: int

    def retrace(self) -> list[tuple[Differentiable, Layout, Edge | None]]:
        """Each step from the base to the view, with the edge of its operand by the base's present history."""
        backwards, steps = [], self.steps
        while steps:
            steps, op, source, _ = steps
            backwards.append((op, source))
        found, edge = [], self.base._current_edge()
        for op, source in reversed(backwards):
            found.append((op, source, edge))
            edge = edge and (Node.of(op, [source], [edge]), 0)
        return found


class Operand(Value):
    """What ops take and give. `_edge` is where its gradient goes, or None."""

    __slots__ = ("__dict__", "__weakref__", "_array", "_edge", "_grad", "_layout", "_leaf", "_memory", "_origin")
    _array: Array
    _layout: Layout
    _memory: Memory
    _edge: Edge | None
    _origin: Origin | None
    _grad: Any
    _leaf: Node  # unset until the tensor first requires grad
    #: The class of results. `Tensor` puts itself here, since it is built on the ops.
    _result_class: ClassVar[type[Any]]

    @classmethod
    def _wrap(cls, array: Array) -> Self:
        x = wrap(array, layout_of(array), Memory(), None)
        x._memory.foreign = not isinstance(array, np.ndarray) or array.base is not None
        for observer in mode.observers:
            observer.made(x)
        return x

    def _alias(self, edge: Edge | None) -> Self:
        return wrap(self._array, self._layout, self._memory, edge)

    def _batched_like(self, *others: object) -> Self:
        """Under `vmap`, this tensor for each example of the others, so that its clone can be edited with theirs."""
        batched = [x for x in others if isinstance(x, Operand) and x._layout.batched]
        return batched[0]._array.spread(self, batched) if batched else self

    def _share(self, other: Operand) -> None:
        """Take the contents of `other`."""
        self._array, self._layout, self._memory = other._array, other._layout, other._memory
        for observer in mode.observers:
            observer.wrapped(self)

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._layout.shape)

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def _backend(self) -> Backend:
        assert self._layout.backend is not None
        return self._layout.backend

    def _refuse_in_formula(self, what: str, *remedy: str) -> None:
        if self._layout.traced:
            untraceable(what, *remedy)

    def _on_host(self) -> np.ndarray:
        """The values, for Python to read."""
        self._refuse_in_formula(
            "a tensor's value in a Python `if`, as a Python number or in NumPy",
            "use where(condition, a, b) and the tensor's methods, like x.exp()",
        )
        return self._backend.to_host(self._exposed())

    def _exposed(self) -> Array:
        """The array, for code that is no op."""
        if self._layout.batched:
            self._array.refuse_reading()
        for observer in mode.observers:
            observer.reading(self)
        return self._array

    def item(self) -> Any:
        """The only element, as a Python number."""
        array = self._on_host()
        if array.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; reduce it, as by .sum() or .all()")
        return array.item()

    @property
    def requires_grad(self) -> bool:
        """Whether autograd records operations on this tensor. It can be set on a leaf."""
        return self._current_edge() is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.is_leaf:
            if not wanted:
                raise RuntimeError("requires_grad can only be cleared on a leaf; use .detach()")
        elif not wanted:
            self._edge = None
        elif self.dtype not in FLOATS:
            raise DTypeError(f"only floating-point tensors can require gradients, not {self.dtype}")
        elif self._edge is None:
            leaf = Node.of(None)
            leaf.owners = [(0, weakref.ref(self))]
            leaf.hooks = getattr(self, "_leaf", leaf).hooks or []  # they outlive freezing and `Module.to`
            self._leaf, self._edge = leaf, (leaf, 0)

    @property
    def grad_fn(self) -> Node | None:
        """The node that made this tensor, or None for a leaf."""
        edge = self._current_edge()
        return None if edge is None or edge[0].op is None else edge[0]

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this tensor."""
        return self.grad_fn is None

    def detach(self) -> Self:
        """A tensor that shares this one's memory but has no history."""
        x = wrap(self._array.detached() if self._layout.traced else self._array, self._layout, self._memory, None)
        for observer in mode.observers if self._edge else ():
            observer.detaching(x)
        return x

    def _current_edge(self) -> Edge | None:
        """The edge, renewed if this is a view of memory that a recorded edit has changed since."""
        origin = self._origin
        if origin is None or origin.history == self._memory.history:
            if self._layout.traced:
                untraceable("a read of autograd state, such as requires_grad")
            return self._edge
        if origin.steps is None:
            raise InplaceError(
                f"this view came from {UNTRACED_VIEWS}, and its base has since "
                "been modified in place; take the view again, or .clone() it first"
            )
        op, source, edge = origin.retrace()[-1]
        if edge is not None:
            self._move_to((Node.of(op, [source], [edge]), 0))
        self._origin = origin._replace(history=self._memory.history)
        return self._edge

    def _move_to(self, edge: Edge) -> None:
        """Take a new place on the tape. A request to retain the gradient comes along."""
        if self._edge is not None:
            old, result = self._edge
            if any(owner() is self for _, owner in old.owners):
                old.owners = [pair for pair in old.owners if pair[0] != result]
                edge[0].owners = [*edge[0].owners, (edge[1], weakref.ref(self))]
        self._edge = edge


_new = object.__new__


def wrap(array: Array, layout: Layout, memory: Memory, edge: Edge | None) -> Any:
    """A tensor of these parts."""
    x = _new(Operand._result_class)
    x._array = array
    x._layout = layout
    x._memory = memory
    x._edge = edge
    x._grad = x._origin = None
    for observer in mode.observers:
        observer.wrapped(x)
    return x
