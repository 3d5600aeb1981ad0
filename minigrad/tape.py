"""The backward walk, and how its results reach `.grad`."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from operator import attrgetter
from typing import Self, TypeVar

from .engine.exposure import is_unchanged
from .engine.mode import CROSSES_STEP, mode, python_step
from .engine.node import Arg, Edge, Kept, Needs, Node
from .engine.op import apply, described
from .engine.operand import Operand, wrap
from .ops.batching.batched import levels_of
from .ops.fused import PRIMITIVE_OPS
from .ops.gathers import AddInto, Take
from .ops.indexing import Slice
from .ops.shape import Copy, Full
from .runtime.arrays import Layout
from .runtime.checks import DTypeError, ShapeError
from .runtime.devices import common_backend

_T = TypeVar("_T", bound=Operand)
_ADD, _CLONE = PRIMITIVE_OPS["add"], Copy()
#: The ops whose gradient is added into that of their argument, unless the backward pass is itself recorded.
ADDED_IN_PLACE = {Slice, Take}


def walk(roots: Sequence[Edge], seeds: Sequence[Arg], targets: set[Edge] | None, retain: bool) -> dict[Edge, Arg]:
    """The gradients at `targets`, or else at every result that has an owner, from `seeds` at `roots`."""
    useful = None if targets is None else _needs_for(roots, targets)
    wanted = {node for node, _ in targets or ()}
    found: dict[Edge, Operand] = {}
    # A node is younger than all it depends on, so by taking the youngest first its gradient is complete.
    ages: list[int] = []
    pending: dict[int, list[Arg]] = {}  # for each age, the gradient of each result so far, and then the node
    private: set[Edge] = set()  # where the gradient so far is an array that only `pending` holds
    edges: Sequence[Edge | None] = roots
    results: Sequence[Arg] = seeds
    observers = mode.observers
    while True:
        position = 0  # `zip` would cost a tenth of a small op's time
        for edge in edges:
            grad = results[position]
            position += 1  # noqa: SIM113
            if edge is not None and grad is not None:
                node, result = edge
                age = node.age
                if age in pending:
                    grads = pending[age]
                    grads[result] = grad if grads[result] is None else apply(_ADD, (grads[result], grad))
                else:
                    grads = pending[age] = [None] * node.results + [node] if node.results else [None, node]
                    grads[result] = grad
                    heappush(ages, age)
        if not ages:
            return found
        grads = pending.pop(heappop(ages))
        node = grads.pop()
        if observers:
            mode.differentiating = node
        if node.hooks:
            for result, hook in tuple(node.hooks):  # a hook may remove itself
                if grads[result] is not None:
                    grads[result] = hook(grads[result])
        if node.owners if targets is None else node in wanted:
            for result, grad in enumerate(grads):
                if grad is not None:
                    found[node, result] = grad
        edges = results = ()
        needs = node.needs if useful is None else useful.get(node)
        if needs and node.op is not None:
            grad = tuple(grads) if node.results else grads[0]
            kept = {} if node.saved == () else _unpack(node, retain)
            if type(node.op) in ADDED_IN_PLACE and _add_in_place(node, grad, kept, pending, private):
                results = grads
            else:
                edges, results = node.edges, node.op.vjp(grad, kept, needs, node.inputs)
            del kept
            if useful is not None:  # an op may give more than it was asked for, but no hook must hear of that
                edges = [edge if need else None for edge, need in zip(edges, needs)]
            if observers:
                for observer in observers:
                    observer.differentiated(node, grads, results)


def _add_in_place(node: Node, grad: Arg, kept: Kept, pending: dict[int, list[Arg]], private: set[Edge]) -> bool:
    """Add the gradient of `x[key]` to that of `x` so far, if there is one. A loop over keys is then linear."""
    op, edge = node.op, node.edges[0]
    if edge is None or mode.recording or (isinstance(op, Take) and op.padding is not None):
        return False
    grads, result = pending.get(edge[0].age), edge[1]
    if grads is None or (total := grads[result]) is None:
        private.add(edge)  # `vjp` is about to make the array
        return False
    if grad._layout.batched and not levels_of(grad).keys() <= levels_of(total).keys():
        return False
    if edge not in private:  # it may be the user's, or the gradient of other tensors too
        total = grads[result] = _CLONE(total)
        private.add(edge)
    if isinstance(op, Take):
        apply(AddInto(op.axes, "add_at"), (total, grad, *kept.values()), (total,))
    elif isinstance(op, Slice):
        apply(_ADD, (part := apply(op, (total,)), grad), (part,))
    return True


def _unpack(node: Node, retain: bool) -> Kept:
    """What a node kept, if it is still there and unchanged. The tensors have their old edges."""
    saved, kept = node.saved, {}
    if saved is None:
        raise RuntimeError(
            f"backward through {node.name()} a second time, but its saved tensors have been freed; "
            "pass retain_graph=True to the first backward"
        )
    for position, array, layout, memory, version in saved:
        if memory is None:
            kept[position] = array
            continue
        if (memory.version != version or memory.exposed) and not is_unchanged(memory, array, version):
            what = "result" if position < 0 else f"input {position}"
            raise RuntimeError(
                f"the {what} of {node.name()} is needed for its gradient, but was modified by an in-place "
                f"operation{' or through NumPy' * memory.exposed}; edit a .clone(), or make the edit after backward"
            )
        kept[position] = wrap(array, layout, memory, (node, ~position) if position < 0 else node.edges[position])
        if not retain:
            node.saved = None
    return kept


def _needs_for(roots: Sequence[Edge], targets: set[Edge]) -> dict[Node, Needs] | None:
    """For each node whose backward contributes to one of `targets`, the arguments by which it does.

    None if every path ends at a target, so that nothing can be left out.
    """
    nodes = list({node for node, _ in roots})
    seen = set(nodes)
    for node in nodes:
        for edge in node.edges:
            if edge is not None and (parent := edge[0]) not in seen:
                seen.add(parent)
                nodes.append(parent)
    if all((node, 0) in targets for node in nodes if node.op is None):
        return None
    useful: dict[Node, Needs] = {}
    for node in sorted(nodes, key=attrgetter("age"), reverse=True):
        needs = tuple([edge is not None and (edge in targets or _leads_on(*edge, useful)) for edge in node.edges])
        if True in needs:
            useful[node] = needs
    return useful


def _leads_on(node: Node, result: int, useful: dict[Node, Needs]) -> bool:
    return node in useful and (not getattr(node.op, "is_separable", False) or useful[node][result])


def gradients(
    outputs: Sequence[Operand],
    grads: Sequence[Operand | None],
    targets: Sequence[Edge] | None,
    retain_graph: bool | None,
    create_graph: bool,
    then: dict[Callable[[], object], None] | None = None,
    pushing: str | None = None,
) -> dict[Edge, Arg]:
    """Walk the tape, and return the gradients as tensors that share memory with nothing.

    `then` collects what `after_backward` is given meanwhile. `pushing` names a forward-mode transform that asks.
    """
    if len(outputs) != len(grads):
        raise ValueError(f"backward: {len(outputs)} outputs but {len(grads)} gradients for them")
    roots = [edge_of(f"backward: output {index}", output) for index, output in enumerate(outputs)]
    for observer in mode.observers:
        observer.walking(roots, targets)
    retain = create_graph if retain_graph is None else retain_graph
    before = mode.recording, mode.differentiating, mode.retaining, mode.then, mode.pushing
    mode.recording, mode.retaining, mode.then, mode.pushing = bool(create_graph), retain, then, pushing
    try:
        seeds = list(map(_seed, outputs, grads))
        found = walk(roots, seeds, None if targets is None else set(targets), retain)
        uses = Counter([grad._memory for grad in found.values()])
        for edge, grad in found.items():
            is_ours = grad._origin is None and uses[grad._memory] == 1 and not grad._memory.lent
            if create_graph or not (is_ours and grad._layout.contiguous):
                found[edge] = apply(_CLONE, (grad,))
    finally:
        mode.recording, mode.differentiating, mode.retaining, mode.then, mode.pushing = before
    return found


@python_step(CROSSES_STEP)
def accumulate(
    outputs: Sequence[Operand],
    grads: Sequence[Operand | None],
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Sequence[Operand] | None,
) -> None:
    """Add gradients to `.grad`. Nothing is added until the whole walk has succeeded."""
    named = None if inputs is None else {edge_of(f"backward: input {i}", x): x for i, x in enumerate(inputs)}
    if mode.levels or any(isinstance(y, Operand) and y._layout.batched for y in outputs):
        raise RuntimeError("vmap: backward cannot fill .grad for each example; use func.grad")
    then: dict[Callable[[], object], None] = {}
    found = gradients(outputs, grads, None if named is None else list(named), retain_graph, create_graph, then)
    before, mode.recording = mode.recording, bool(create_graph)
    try:
        for (node, result), grad in found.items():
            owners = [owner() for index, owner in node.owners if index == result]
            for owner in owners if named is None else [named.get((node, result))]:
                if owner is None or owner._edge is None:  # dropped, or frozen since the forward pass
                    continue
                if owner._grad is None:
                    owner._grad = grad
                elif create_graph or owner._grad.requires_grad:
                    owner._grad = owner._grad + grad
                else:
                    apply(_ADD, (owner._grad, grad), (owner._grad,))
    finally:
        mode.recording = before
    for callback in then:
        callback()


def after_backward(callback: Callable[[], object]) -> None:
    """For a hook: call this once when the running pass has filled `.grad`, if it is one that does and it succeeds."""
    if mode.then is not None:
        mode.then[callback] = None


def _seed(output: Operand, grad: Operand | None) -> Operand:
    if grad is None:
        if output._layout.size != 1:
            raise ShapeError(
                f"backward: an output of shape {output.shape} is not a scalar; "
                "reduce it, as by .sum() or .mean(), or pass a gradient of that shape"
            )
        return Full(output._layout.like() if output._layout.batched else output._layout)(1.0)
    return accepted("backward", grad.to(output.dtype) if isinstance(grad, Operand) else grad, output._layout)


def check_gradient(what: str, grad: object, like: Layout) -> None:
    """Refuse a gradient that does not match the tensor that it is for."""
    if not isinstance(grad, Operand):
        raise TypeError(f"{what}: expected a tensor, got {described(grad)}")
    if grad.shape != like.shape:
        raise ShapeError(f"{what}: the gradient has shape {grad.shape}, but the tensor has {like.shape}")
    if grad.dtype != like.dtype:
        raise DTypeError(f"{what}: the gradient has dtype {grad.dtype}, but the tensor has {like.dtype}")
    common_backend(what, (grad._layout, like))


def accepted(what: str, grad: _T, like: Layout) -> _T:
    """A user's gradient for the walk, checked, and marked so that it is never taken for one of ours."""
    check_gradient(what, grad, like)
    grad._memory.lent = True
    return grad


def edge_of(what: str, tensor: object) -> Edge:
    """The edge of a tensor that must have one."""
    if not isinstance(tensor, Operand):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    edge = tensor._current_edge()
    if edge is None:
        raise RuntimeError(f"{what} does not require grad; was it made under no_grad, or from detached tensors?")
    return edge


def retain_grad(x: Operand) -> None:
    """Make a tensor an owner of its place on the tape."""
    node, result = edge_of("retain_grad: the tensor", x)
    if not any(owner() is x for _, owner in node.owners):
        node.owners = [*node.owners, (result, weakref.ref(x))]


class Handle:
    """Removes a hook, by `remove()` or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self.remove = remove

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def add_hook(x: Operand, hook: Callable[[Arg], Operand | None]) -> Handle:
    """Have the walk show `hook` the gradient of a tensor, and go on with what it returns."""
    node, result = edge_of("register_hook: the tensor", x)

    def call(grad: Operand) -> Operand:
        seen = _CLONE(grad)  # one array may be the gradient of several tensors
        replacement = hook(seen)
        return accepted("a hook's result", seen if replacement is None else replacement, grad._layout)

    entry = result, call
    hooks = node.hooks = node.hooks if isinstance(node.hooks, list) else []
    hooks.append(entry)
    return Handle(lambda: hooks.remove(entry) if entry in hooks else None)
