"""The tape: nodes and the backward walk. It sees ops and arrays, but no tensors."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from heapq import heappop, heappush
from operator import attrgetter
from typing import Any, TypeAlias

from .ops.arithmetic import ADD
from .ops.op import Op, mode

#: One result of one node. Edges point at nodes, never at tensors, so a graph keeps no tensor alive.
Edge: TypeAlias = "tuple[Node, int]"
_ages = itertools.count(0, -1)
_NOTHING: dict[int, Any] = {}  # shared, and never edited


class Memory:
    """Counts the edits of one buffer, for all the tensors that share it."""

    version = 0  # any edit
    history = 0  # edits that the tape recorded


class Observer:
    """Watches the ops of one thread: see `observing`."""

    def applied(self, op: Op, args: Sequence[Any], results: Sequence[Any], node: Node | None) -> None:
        """Called after each op on tensors, with its node if the tape recorded it."""

    def differentiated(self, node: Node, grads: Sequence[Any], results: Sequence[Any]) -> None:
        """Called after each node's backward, with the gradients that went in and came out."""


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """Show `observer` every op that this thread runs inside the block."""
    before = mode.observers
    mode.observers = (*before, observer)
    try:
        yield
    finally:
        mode.observers = before


class Node:
    """One recorded op, or with `op=None` a leaf.

    `edges` has an entry for each argument, None where no gradient is wanted. `kept` maps the positions
    that the op asked for to arrays and numbers, and `guards` notes each array's memory and version.
    `results` is the number of results if the op returned a tuple, else 0.
    """

    __slots__ = ("__weakref__", "age", "edges", "guards", "hooks", "kept", "needs", "op", "owners", "results")

    def __init__(self, op: Op | None, edges: Sequence[Edge | None], needs: tuple[bool, ...]) -> None:
        self.op, self.edges, self.needs = op, edges, needs
        self.age, self.results = next(_ages), 0
        self.kept: dict[int, Any] | None = _NOTHING
        self.guards: Sequence[tuple[int, Memory, int]] = ()
        #: (result, function) pairs that may replace a gradient as it arrives.
        self.hooks: Sequence[tuple[int, Callable[[Any], Any]]] = ()
        #: (result, weak reference) pairs of the tensors whose `.grad` is to be filled.
        self.owners: Sequence[tuple[int, Callable[[], Any]]] = ()

    def name(self) -> str:
        """The name of the op."""
        return "leaf" if self.op is None else self.op._name

    def __repr__(self) -> str:
        return f"<{self.name()}>"

    def parents(self) -> list[Node]:
        """The nodes that this one passes gradients to."""
        return [edge[0] for edge in self.edges if edge is not None]

    def unpack(self) -> dict[int, Any]:
        """What the op kept, if it is still there and unchanged."""
        if self.kept is None:
            raise RuntimeError(
                f"backward through {self.name()} a second time, but the arrays that it kept are freed; "
                "pass retain_graph=True to the first backward"
            )
        for position, memory, version in self.guards:
            if memory.version != version:
                what = "result" if position < 0 else f"input {position}"
                raise RuntimeError(
                    f"the {what} of {self.name()} is needed for its gradient, but was modified by an in-place "
                    "operation; edit a .clone(), or make the edit after backward"
                )
        return self.kept


def _needs_for(roots: Sequence[Edge], targets: set[Edge]) -> dict[Node, tuple[bool, ...]] | None:
    """For each node whose backward contributes to one of `targets`, the arguments by which it does.

    None if every path ends at a target, so that nothing can be left out.
    """
    nodes = list({node for node, _ in roots})
    seen, all_wanted = set(nodes), True
    for node in nodes:
        if True not in node.needs and (node, 0) not in targets:
            all_wanted = False
        for edge in node.edges:
            if edge is not None and edge[0] not in seen:
                seen.add(edge[0])
                nodes.append(edge[0])
    if all_wanted:
        return None
    useful: dict[Node, tuple[bool, ...]] = {}
    for node in sorted(nodes, key=attrgetter("age"), reverse=True):
        needs = []
        for edge in node.edges:
            needs.append(edge is not None and (edge[0] in useful or edge in targets))
        if True in needs:
            useful[node] = tuple(needs)
    return useful


def _sum(*pair: Any) -> Any:
    """`ADD` for two arrays, without its search for tensors among them."""
    return ADD._bind(pair)[0].forward(*pair)


def backward(
    roots: Sequence[Edge],
    seeds: Sequence[Any],
    targets: Sequence[Edge] | None,
    retain_graph: bool,
    revive: Callable[[Node], dict[int, Any]] = Node.unpack,
) -> dict[Edge, Any]:
    """The gradients at `targets`, or else at every result that has an owner, from `seeds` at `roots`.

    The gradients are arrays, or tensors if the seeds are and `revive` makes tensors of what a node kept.
    """
    useful = None if targets is None else _needs_for(roots, set(targets))
    wanted: dict[Node, list[int]] = {}
    for node, result in targets or ():
        wanted.setdefault(node, []).append(result)
    found: dict[Edge, Any] = {}
    pending: dict[Node, list[Any]] = {}
    # A node is younger than all it depends on, so by taking the youngest first its gradient is complete.
    queue: list[tuple[int, Node]] = []
    edges: Sequence[Edge | None] = roots
    results, observers, add = seeds, mode.observers, ADD if mode.recording else _sum
    while True:
        for edge, grad in zip(edges, results):
            if edge is not None and grad is not None:
                node, result = edge
                if node in pending:
                    grads = pending[node]
                    grads[result] = grad if grads[result] is None else add(grads[result], grad)
                else:
                    grads = pending[node] = [None] * (node.results or 1)
                    grads[result] = grad
                    heappush(queue, (node.age, node))
        if not queue:
            return found
        node, results, grad = heappop(queue)[1], (), None
        grads = pending.pop(node)
        for result, hook in node.hooks and tuple(node.hooks):  # a hook may remove itself
            if grads[result] is not None:
                grads[result] = hook(grads[result])
        if targets is None:
            for result, _ in node.owners:
                found[node, result] = grads[result]
        elif node in wanted:
            for result in wanted[node]:
                found[node, result] = grads[result]
        edges, needs = node.edges, node.needs if useful is None else useful.get(node)
        if needs and node.op is not None:
            results = node.op.backward(tuple(grads) if node.results else grads[0], revive(node), needs)
            for observer in observers:
                observer.differentiated(node, grads, results)
            if not retain_graph and node.guards:
                node.kept, node.guards = None, ()
