"""`Function`: a layer whose forward and backward are ordinary Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from ..backend.arrays import Shape
from ..core.differentiable import borrowed
from ..core.grad_mode import no_grad
from ..core.tensor import Tensor
from ..ops.op import OUT, InplaceError, Op, ShapeError, mode
from ..ops.symbol import Symbol, untraceable
from ..tape import Edge, Node

_F = TypeVar("_F", bound=Callable[..., Any])


class FunctionCtx:
    """What one call of a `Function` passes from `forward` to `backward`. It takes attributes of your own too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        #: For each argument, whether it wants a gradient.
        self.needs_input_grad = needs_input_grad
        self._to_save: tuple[Tensor | None, ...] = ()
        self._saved: tuple[Tensor | None, ...] | None = None
        self._constant: tuple[Tensor, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._materialize = True

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors on the tape, which frees them after backward and notices if they are edited."""
        for x in tensors:
            if not isinstance(x, Tensor | None):
                raise TypeError(f"save_for_backward takes tensors, not {type(x).__name__}; set an attribute of ctx")
        self._to_save = tensors

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given."""
        if self._saved is None:
            raise RuntimeError("ctx.saved_tensors can only be read in backward")
        return self._saved

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Declare outputs that are to have no gradient."""
        self._constant = outputs

    def mark_dirty(self, *inputs: Tensor) -> None:
        """Declare inputs that `forward` edited in place. It must return them."""
        self._dirty = inputs

    def set_materialize_grads(self, value: bool) -> None:
        """With False, `backward` gets None and not zeros for an output that was not used."""
        self._materialize = value


class Function:
    """Subclass it with static `forward(ctx, *args)` and `backward(ctx, *grads)`, and call `apply`.

    Alternatively `forward(*args)` takes no ctx, and a static `setup_context(ctx, inputs, output)` fills it.
    """

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    setup_context: Callable[..., None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"a Function is not instantiated; call {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward` without recording, and put the call on the tape as one node."""
        edges = [_edge_of(cls, arg) for arg in args]
        ctx = FunctionCtx(tuple(edge is not None for edge in edges))
        versions = [(i, x, x._memory.version) for i, x in enumerate(args) if edges[i]]
        with no_grad():
            if hasattr(cls, "setup_context"):
                output = cls.forward(*args)
                cls.setup_context(ctx, args, output)
            else:
                output = cls.forward(ctx, *args)
        for position, x, version in versions:
            if x._memory.version != version and _position(x, ctx._dirty) is None:
                raise InplaceError(
                    f"{cls.__name__}.forward edited input {position} in place; "
                    "edit a .clone(), or call ctx.mark_dirty on it and return it"
                )
        several = isinstance(output, tuple)
        results = Call(cls, ctx).record(args, edges, output if several else (output,))
        return tuple(results) if several else results[0]


def once_differentiable(backward: _F) -> _F:
    """Mark a `backward` that the tape cannot follow, so that a second derivative is an error and not wrong."""

    @functools.wraps(backward)
    def call(*args: Any) -> Any:
        with no_grad():
            return backward(*args)

    vars(call)["_once"] = True
    return cast(_F, call)


class MisfitGradient(ShapeError):
    """A `backward` returned the wrong number of gradients, or one of the wrong shape."""

    function: type[Function]


class Call(Op):
    """One call of a `Function` on the tape."""

    def __init__(self, function: type[Function], ctx: FunctionCtx) -> None:
        self.function, self.ctx = function, ctx

    @property
    def _name(self) -> str:
        return self.function.__name__

    def record(self, args: Sequence[Any], edges: list[Edge | None], outputs: Sequence[Any]) -> list[Any]:
        """The outputs as results of a new node."""
        ctx = self.ctx
        self.edges, self.inputs, self.outputs = edges, [*map(_layout, args)], [*map(_layout, outputs)]
        if any(_position(x, args) is None or _position(x, outputs) is None for x in ctx._dirty):
            raise InplaceError(f"{self._name}: a tensor given to mark_dirty must be both an input and an output")
        node = self._node(args, outputs) if any(edges) else None
        results: list[Any] = []
        for index, x in enumerate(outputs):
            if isinstance(x, Tensor):
                tracked = x.is_floating_point() and _position(x, ctx._constant) is None
                x = self._result(x, (node, index) if node and tracked else None, [*args, *results])
            results.append(x)
        if node is not None:
            self._keep(node, [*args, *ctx._to_save], results)
        ctx._to_save = ctx._constant = ctx._dirty = ()
        for observer in mode.observers:
            observer.applied(self, args, results, node)
        return results

    def _node(self, args: Sequence[Any], outputs: Sequence[Any]) -> Node:
        """Saved inputs and outputs are kept under their own positions, anything else as a further, constant input."""
        self.slots: list[int | None] = []
        for index, x in enumerate(self.ctx._to_save):
            result, position = _position(x, outputs), _position(x, args)
            if result is not None and (position is None or _position(x, self.ctx._dirty) is not None):
                position = OUT - result
            self.slots.append(None if x is None else len(args) + index if position is None else position)
        edges = self.edges + [None] * len(self.slots)
        node = Node(self, edges, tuple(edge is not None for edge in edges))
        node.results = len(outputs)
        return node

    def _result(self, x: Tensor, edge: Edge | None, others: Sequence[Any]) -> Tensor:
        if _position(x, self.ctx._dirty) is not None:
            x._memory.version += 1  # the edit may have been made through NumPy
            if edge is not None:
                x._check_editable(self._name)
                x._rewrite_history(edge)
            return x
        # The tape could not carry an edit of a shared buffer from one tensor's history to the other's.
        if any(isinstance(other, Tensor) and x._overlaps(other) for other in others):
            x = x.detach().clone()
        return Tensor._wrap(x._array, edge, x._memory)

    def _keep(self, node: Node, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        saved = {slot: results[OUT - slot] if slot < 0 else inputs[slot] for slot in self.slots if slot is not None}
        node.kept = {slot: x._array for slot, x in saved.items()}
        node.guards = [(slot, x._memory, x._memory.version) for slot, x in saved.items()]
        self.memories = {slot: x._memory for slot, x in saved.items()}

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        if not hasattr(self.function, "backward"):
            raise NotImplementedError(f"{self._name} does not define backward")
        ctx, recorded = self.ctx, mode.recording
        if not recorded:
            kept = {slot: Tensor._wrap(array, None, self.memories[slot]) for slot, array in kept.items()}
        upstream = [self._upstream(each, layout) for each, layout in zip(grad, self.outputs)]
        ctx._saved = tuple(None if slot is None else kept[slot] for slot in self.slots)
        try:
            grads = self._validated(self.function.backward(ctx, *upstream))
        finally:
            ctx._saved = None  # a saved output points back at this node
        if not recorded:
            return [None if each is None else borrowed(each) for each in grads]
        if getattr(self.function.backward, "_once", False):
            edges = self.edges + [each._current_edge() for each in grad if each is not None]
            refusal = Node(_Refusal(self._name), edges, tuple(edge is not None for edge in edges)), 0
            return [None if each is None else Tensor._wrap(each._array, refusal, each._memory) for each in grads]
        return grads

    def _upstream(self, grad: Any, layout: Any) -> Tensor | None:
        """A gradient that the user may edit: one array may be the gradient of several tensors."""
        if grad is not None:
            return (grad if isinstance(grad, Tensor) else Tensor._wrap(grad)).clone()
        if layout is None or not self.ctx._materialize:
            return None
        shape, dtype, device = layout
        return Tensor(0, dtype=dtype, device=device).new_zeros(shape)

    def _validated(self, returned: Any) -> list[Tensor | None]:
        grads, count = list(returned) if isinstance(returned, tuple | list) else [returned], len(self.inputs)
        if len(grads) < count or any(each is not None for each in grads[count:]):
            raise self._misfit(
                f"{len(grads)} gradient{'s' * (len(grads) != 1)}, but forward took {count} "
                f"argument{'s' * (count != 1)}; return one for each, None where there is none"
            )
        return [self._fitted(position, each) for position, each in enumerate(grads[:count])]

    def _fitted(self, position: int, grad: Any) -> Tensor | None:
        if grad is None:
            return None
        if self.inputs[position] is None:
            raise self._misfit(f"a gradient for input {position}, which is not a tensor; return None for it")
        if not isinstance(grad, Tensor):
            raise TypeError(
                f"{self._name}.backward returned a {type(grad).__name__} for input {position}, not a tensor or None"
            )
        if self.edges[position] is None:
            return None
        shape, dtype, device = self.inputs[position]
        if grad.shape != shape:
            hint = _shape_hint(grad.shape, shape)
            raise self._misfit(f"shape {grad.shape} for input {position}, which has shape {shape}{hint}")
        if grad.device != device:
            raise RuntimeError(f"{self._name}.backward: input {position} is on {device}, its gradient on {grad.device}")
        return grad.to(dtype)

    def _misfit(self, what: str) -> MisfitGradient:
        error = MisfitGradient(f"{self._name}.backward returned {what}")
        error.function = self.function
        return error


class _Refusal(Op):
    """Stands between a `once_differentiable` backward's results and all that they depend on."""

    def __init__(self, function: str) -> None:
        self.function = function

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        raise RuntimeError(f"{self.function}.backward is marked once_differentiable, so it has no second derivative")


def _edge_of(function: type[Function], arg: Any) -> Edge | None:
    if isinstance(arg, Symbol):
        untraceable(f"the Function {function.__name__}", "call it outside the formula, or write it as a Functor")
    if not mode.recording:
        return None
    if isinstance(arg, list | tuple) and any(isinstance(x, Tensor) and x.requires_grad for x in arg):
        raise TypeError(f"{function.__name__}.apply: tensors in a list would get no gradient; pass them one by one")
    return arg._current_edge() if isinstance(arg, Tensor) else None


def _position(x: Any, among: Sequence[Any]) -> int | None:
    return next((index for index, other in enumerate(among) if other is x), None)


def _layout(x: Any) -> Any:
    return (x.shape, x.dtype, x.device) if isinstance(x, Tensor) else None


def _shape_hint(got: Shape, wanted: Shape) -> str:
    padded = (1,) * (len(got) - len(wanted)) + wanted
    if len(padded) == len(got) and all(size in (1, other) for size, other in zip(padded, got)):
        axes = tuple(axis for axis, size in enumerate(padded) if size != got[axis])
        return f": a missing broadcast sum; sum it over dim {axes[0] if len(axes) == 1 else axes}" if axes else ""
    return ": it looks transposed" if got == wanted[::-1] else ""
