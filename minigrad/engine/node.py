"""The nodes that the tape is made of."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeAlias

from ..runtime.arrays import Array, Layout

#: What an op takes or gives: a tensor, or a Python number. `Tensor` is built on the ops, so it cannot be named here.
Arg: TypeAlias = Any
#: One result of one node. Edges point at nodes, never at tensors, so a graph keeps no tensor alive.
Edge: TypeAlias = "tuple[Node, int]"
#: A memory's count of edits, with a checksum if NumPy can edit it unseen.
Version: TypeAlias = int | tuple[int, int | None]
#: An argument or result that a node keeps: its position, array, layout, memory and that memory's version then.
#: A number has no memory.
Saved: TypeAlias = "tuple[int, Array, Layout, Memory | None, Version]"
#: For each argument of an op, whether it wants a gradient.
Needs: TypeAlias = tuple[bool, ...]
#: What a node kept, by position: tensors and numbers.
Kept: TypeAlias = dict[int, Arg]
#: The position of an op's first result. Result k is at OUT - k.
OUT = -1
_ages = itertools.count(0, -1)


class Memory:
    """What all the tensors over one buffer share."""

    version = 0  # counts every edit
    history = 0  # counts the edits that the tape recorded
    lent = False  # whether a user handed it to a backward pass, so that it cannot become a `.grad`
    foreign = False  # whether tensors with another `Memory`, or another library's arrays, may lie in the same bytes
    exposed = False  # whether a user may have a NumPy array over it: see `exposure.py`
    at_exposure: tuple[Callable[[], Array], int] | None = None  # the whole buffer, weakly, and its checksum then


class Differentiable(Protocol):
    """What the tape asks of an op."""

    @property
    def name(self) -> str: ...

    def vjp(self, grad: Arg, kept: Kept, needs: Needs, inputs: tuple[Layout, ...]) -> Sequence[Arg]: ...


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
    hooks: Sequence[tuple[int, Callable[[Arg], Arg]]]
    #: (result, weak reference) pairs of the tensors whose `.grad` is to be filled.
    owners: Sequence[tuple[int, Callable[[], Arg]]]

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
