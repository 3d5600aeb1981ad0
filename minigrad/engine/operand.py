"""A tensor's autograd half: its array, its place on the tape, and the nodes that the tape is made of."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np

from ..formula.symbol import untraceable
from ..formula.value import Value
from ..runtime.arrays import Array, Backend, Layout, Shape
from ..runtime.checks import DTypeError, InplaceError, ShapeError
from ..runtime.devices import layout_of
from ..runtime.dtypes import FLOATS, DType
from .replayed import listening

#: One result of one node. Edges point at nodes, never at tensors, so a graph keeps no tensor alive.
Edge: TypeAlias = "tuple[Node, int]"
#: An argument or result that a node keeps: its position, array, layout, memory and that memory's version then.
#: A number has no memory.
Saved: TypeAlias = "tuple[int, Array, Layout, Memory | None, int]"
#: For each argument of an op, whether it wants a gradient.
Needs: TypeAlias = tuple[bool, ...]
#: What a node kept, by position: tensors and numbers.
Kept: TypeAlias = dict[int, Any]
#: The position of an op's first result. Result k is at OUT - k.
OUT = -1
_ages = itertools.count(0, -1)


class Memory:
    """What all the tensors over one buffer share."""

    version = 0  # counts every edit
    history = 0  # counts the edits that the tape recorded
    lent = False  # whether a user handed it to a backward pass, so that it cannot become a `.grad`
    foreign = False  # whether tensors with another `Memory`, or another library's arrays, may lie in the same bytes


class Differentiable(Protocol):
    """What the tape asks of an op."""

    @property
    def name(self) -> str: ...

    def vjp(self, grad: Any, kept: Kept, needs: Needs, inputs: tuple[Layout, ...]) -> Sequence[Any]: ...


class Node:
    """One recorded op, or with `op=None` a leaf. `edges` has an entry for each argument, None if it needs none."""

    __slots__ = ("__weakref__", "age", "edges", "hooks", "inputs", "needs", "op", "owners", "results", "saved")

    op: Differentiable | None
    inputs: tuple[Layout, ...]
    needs: Needs
    edges: Sequence[Edge | None]
    age: int
    #: The number of results if the op gave a tuple, else 0.
    results: int
    #: None once a backward pass has freed it.
    saved: Iterable[Saved] | None
    #: (result, function) pairs that may replace a gradient as it arrives.
    hooks: Sequence[tuple[int, Callable[[Operand], Operand]]]
    #: (result, weak reference) pairs of the tensors whose `.grad` is to be filled.
    owners: Sequence[tuple[int, Callable[[], Operand | None]]]

    @staticmethod
    def of(op: Differentiable | None, inputs: Sequence[Layout] = (), edges: Sequence[Edge | None] = ()) -> Node:
        """A node that needs a gradient for each edge."""
        return new_node(op, tuple(inputs), tuple([edge is not None for edge in edges]), edges)

    def name(self) -> str:
        """The name of the op."""
        return "leaf" if self.op is None else self.op.name

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    def parents(self) -> list[Node]:
        """The nodes that this one passes gradients to."""
        return [edge[0] for edge in self.edges if edge is not None]

    @property
    def kept(self) -> dict[int, Array]:
        """The arrays and numbers that it keeps, by position."""
        return {position: array for position, array, *_ in self.saved or ()}


def new_node(op: Differentiable | None, inputs: tuple[Layout, ...], needs: Needs, edges: Sequence[Edge | None]) -> Node:
    """A node that keeps nothing yet. Python calls a function much sooner than an `__init__`."""
    node = Node()
    node.op, node.inputs, node.needs = op, inputs, needs
    node.edges, node.age, node.results = edges, next(_ages), 0
    node.saved = node.hooks = node.owners = ()
    return node


class Origin(NamedTuple):
    """Where a view comes from, so that its history can follow an edit of the memory."""

    base: Operand
    #: (earlier steps, op, the layout that it was given), or () at the base. None if they cannot be taken again.
    steps: tuple[Any, ...] | None
    #: The count of recorded edits that the view's edge reflects.
    history: int

    def retrace(self) -> list[tuple[Differentiable, Layout, Edge | None]]:
        """Each step from the base to the view, with the edge of its operand by the base's present history."""
        backwards, steps = [], self.steps
        while steps:
            steps, op, source = steps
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
        if listening.recorder is not None:
            listening.recorder.made(x)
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
        if listening.recorder is not None:
            listening.recorder.read(self)
        return self._array

    def item(self) -> Any:
        """The only element, as a Python number."""
        array = self._on_host()
        if array.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; reduce it, as by .sum() or .all()")
        return array.item()

    @property
    def requires_grad(self) -> bool:
        """Whether the tape records ops on this tensor. It can be set on a leaf."""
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
        return wrap(self._array.detached() if self._layout.traced else self._array, self._layout, self._memory, None)

    def _current_edge(self) -> Edge | None:
        """The edge, renewed if this is a view of memory that a recorded edit has changed since."""
        origin = self._origin
        if origin is None or origin.history == self._memory.history:
            if self._layout.traced:
                untraceable("a question about the tape, such as requires_grad")
            return self._edge
        if origin.steps is None:
            raise InplaceError(
                "this view came from split, chunk, unbind, vmap, compile or a no_grad block, and its base has since "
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
    return x
