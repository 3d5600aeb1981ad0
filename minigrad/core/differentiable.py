"""A tensor's `backward`, `.grad` and hooks: what stands between the tape's walk and the user."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Self

from .. import tape
from ..backend.devices import backend_of, common_backend
from ..ops.arithmetic import ADD
from ..ops.op import DTypeError, ShapeError
from ..ops.shape import Clone
from ..tape import Edge, Node
from .grad_mode import set_grad_enabled
from .tracked import Tracked


class Handle:
    """Removes a hook, by `remove()` or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], object]) -> None:
        self.remove = remove

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Differentiable(Tracked):
    """The methods by which a tensor starts a backward pass and receives its results."""

    __slots__ = ()

    @property
    def grad(self) -> Any:
        """The gradient that `backward` has accumulated, or None."""
        return self._grad

    @grad.setter
    def grad(self, grad: Tracked | None) -> None:
        if grad is not None:
            check_gradient("assigning .grad", grad, self._array)
        self._grad = grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` and return this tensor."""
        self.requires_grad = requires_grad
        return self

    def backward(
        self,
        gradient: Tracked | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Sequence[Tracked] | Tracked | None = None,
    ) -> None:
        """Add this tensor's gradient to `.grad` of every leaf that it depends on, or only of `inputs`."""
        accumulate([self], [gradient], retain_graph, create_graph, [inputs] if isinstance(inputs, Tracked) else inputs)

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` although this tensor is no leaf."""
        node, result = edge_of("retain_grad: the tensor", self)
        if not any(owner() is self for _, owner in node.owners):
            node.owners = [*node.owners, (result, weakref.ref(self))]

    def register_hook(self, hook: Callable[[Any], Any]) -> Handle:
        """Call `hook(grad)` when this tensor's gradient is known. If it returns a tensor, that is used instead."""
        node, result = edge_of("register_hook: the tensor", self)
        wrap = self._wrap  # a class method: the tensor itself must not be held by its own node

        def call(grad: Any) -> Any:
            recorded = isinstance(grad, Tracked)
            # The hook gets a copy, since one array may be the gradient of several tensors.
            seen = Clone()(grad) if recorded else wrap(Clone()(grad))
            replacement = hook(seen)
            if replacement is not None:
                check_gradient("a hook's result", replacement, seen._array)
                seen = replacement
            return seen if recorded else borrowed(seen)

        entry = result, call
        hooks = node.hooks = node.hooks if isinstance(node.hooks, list) else []
        hooks.append(entry)
        return Handle(lambda: hooks.remove(entry) if entry in hooks else None)


def borrowed(tensor: Tracked) -> Any:
    """A user's gradient for the walk. As a view, it is never mistaken for an array that is ours to keep."""
    return tensor._array[...]


def check_gradient(what: str, grad: Any, like: Any) -> None:
    """Refuse a gradient that does not match the array that it is for."""
    if not isinstance(grad, Tracked):
        raise TypeError(f"{what}: expected a tensor, got {type(grad).__name__}")
    if grad.shape != like.shape:
        raise ShapeError(f"{what}: the gradient has shape {grad.shape}, but the tensor has {like.shape}")
    if grad.dtype != like.dtype:
        raise DTypeError(f"{what}: the gradient has dtype {grad.dtype}, but the tensor has {like.dtype}")
    common_backend(what, grad._array, like)


def edge_of(what: str, tensor: Tracked) -> Edge:
    """The edge of a tensor that must have one."""
    if not isinstance(tensor, Tracked):
        raise TypeError(f"{what} must be a tensor, not {type(tensor).__name__}")
    edge = tensor._current_edge()
    if edge is None:
        raise RuntimeError(f"{what} does not require grad; was it made under no_grad, or from detached tensors?")
    return edge


def _seed(output: Tracked, grad: Any, create_graph: bool) -> Any:
    if grad is None:
        if output.numel() != 1:
            raise ShapeError(f"backward: an output of shape {output.shape} is no scalar, so it needs a gradient")
        grad = output._wrap(backend_of(output._array).xp.ones(output.shape, output.dtype))
    elif isinstance(grad, Tracked):
        grad = grad.to(output.dtype)
    check_gradient("backward", grad, output._array)
    return grad if create_graph else borrowed(grad)


def gradients(
    outputs: Sequence[Tracked],
    grads: Sequence[Any],
    targets: Sequence[Edge] | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> dict[Edge, Any]:
    """Walk the tape, and return the gradients as tensors that share memory with nothing."""
    if len(outputs) != len(grads):
        raise ValueError(f"backward: {len(outputs)} outputs but {len(grads)} gradients for them")
    roots = [edge_of(f"backward: output {index}", output) for index, output in enumerate(outputs)]
    retain = create_graph if retain_graph is None else retain_graph
    with set_grad_enabled(create_graph):
        seeds = [_seed(output, grad, create_graph) for output, grad in zip(outputs, grads)]
        found = tape.backward(roots, seeds, targets, retain, outputs[0]._revive if create_graph else Node.unpack)
        uses = Counter(map(id, found.values()))
        results = {}
        for edge, grad in found.items():
            if isinstance(grad, Tracked):
                results[edge] = Clone()(grad)
            elif grad is not None:
                ours = grad.base is None and uses[id(grad)] == 1 and grad.flags.c_contiguous
                results[edge] = outputs[0]._wrap(grad if ours else Clone()(grad))
    return results


def accumulate(
    outputs: Sequence[Tracked],
    grads: Sequence[Any],
    retain_graph: bool | None,
    create_graph: bool,
    inputs: Sequence[Tracked] | None,
) -> None:
    """Add gradients to `.grad`. Nothing is added until the whole walk has succeeded."""
    named = None if inputs is None else {edge_of(f"backward: input {i}", x): x for i, x in enumerate(inputs)}
    found = gradients(outputs, grads, None if named is None else list(named), retain_graph, create_graph)
    for (node, result), grad in found.items():
        owners = [named[node, result]] if named else [owner() for index, owner in node.owners if index == result]
        for owner in owners:
            if owner is None or owner._edge is None:  # dropped, or frozen since the forward pass
                continue
            if owner._grad is None:
                owner._grad = grad
            elif create_graph or owner._grad.requires_grad:
                with set_grad_enabled(create_graph):
                    owner._grad = owner._grad + grad
            else:
                owner._grad._edit(ADD, grad)
