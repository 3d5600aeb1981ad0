"""`Function`: a layer whose forward and backward are ordinary Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

from .._types import UserFunction
from ..engine.mode import mode
from ..engine.node import OUT, Edge, Kept, Needs, Node
from ..engine.op import Inputs, Op, save
from ..ops.inplace import check_editable, overlap, rewrite_history
from ..ops.shape import Full
from ..runtime.arrays import Layout, Shape
from ..runtime.checks import BatchedReadError, InplaceError, ShapeError
from ..tape import accepted
from ..tensors.grad_mode import no_grad
from ..tensors.tensor import Tensor

_F = TypeVar("_F", bound=UserFunction)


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

    forward: UserFunction
    backward: UserFunction
    setup_context: Callable[..., None]

    def __call__(self, *args: object, **kwargs: object) -> Any:
        raise TypeError(f"a Function is not instantiated; call {type(self).__name__}.apply(...)")

    @classmethod
    def apply(cls, *args: object) -> Any:
        """Run `forward` without recording, and put the call on the tape as one node."""
        return _or_looped(cls._apply, args)

    @classmethod
    def _apply(cls, *args: Any) -> Any:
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
        results = _record(cls, ctx, args, edges, output if several else (output,))
        return tuple(results) if several else results[0]


def _or_looped(function: UserFunction, args: Sequence[object]) -> Any:
    """Under `vmap`, code that reads values, as NumPy's does, runs for one example after another."""
    try:
        return function(*args)
    except BatchedReadError:
        batch = next((x._array for x in args if isinstance(x, Tensor) and x._layout.batched), None)
        if batch is None:
            raise
    return batch.looped(lambda *example: _or_looped(function, example), args)


def once_differentiable(backward: _F) -> _F:
    """Mark a `backward` that the tape cannot follow, so that a second derivative is an error and not wrong."""

    @functools.wraps(backward)
    def call(*args: object) -> Any:
        with no_grad():
            return backward(*args)

    vars(call)["_once"] = True
    return cast(_F, call)


class MisfitGradient(ShapeError):
    """A `backward` returned the wrong number of gradients, or one of the wrong shape."""

    function: type[Function]


def _record(
    function: type[Function], ctx: FunctionCtx, args: Sequence[Any], edges: list[Edge | None], outputs: Sequence[Any]
) -> list[Any]:
    """The outputs as results of a new node."""
    if any(_position(x, args) is None or _position(x, outputs) is None for x in ctx._dirty):
        raise InplaceError(f"{function.__name__}: a tensor given to mark_dirty must be both an input and an output")
    # Saved inputs and outputs are kept under their own positions, anything else as a further, constant input.
    slots: list[int | None] = []
    for index, x in enumerate(ctx._to_save):
        result, position = _position(x, outputs), _position(x, args)
        if result is not None and (position is None or _position(x, ctx._dirty) is not None):
            position = OUT - result
        slots.append(None if x is None else len(args) + index if position is None else position)
    op = Call(function, ctx, tuple(edges), tuple(map(_layout, args)), tuple(map(_layout, outputs)), tuple(slots))
    batched = [x._array for x in (*args, *outputs) if isinstance(x, Tensor) and x._layout.batched]
    node = (
        Node.of(batched[0].on_tape(op, args, outputs) if batched else op, (), edges + [None] * len(slots))
        if any(edges)
        else None
    )
    results: list[Any] = []
    for index, x in enumerate(outputs):
        if isinstance(x, Tensor):
            tracked = x.is_floating_point() and _position(x, ctx._constant) is None
            x = _result(op, x, (node, index) if node and tracked else None, [*args, *results])
        results.append(x)
    if node is not None:
        node.results = len(outputs)
        node.saved = save([slot for slot in dict.fromkeys(slots) if slot is not None], [*args, *ctx._to_save], results)
    ctx._to_save = ctx._constant = ctx._dirty = ()
    for observer in mode.observers:
        observer.applied(op, args, results, node)
    return results


def _result(op: Call, x: Tensor, edge: Edge | None, others: Sequence[object]) -> Tensor:
    if _position(x, op.ctx._dirty) is not None:
        x._memory.version += 1  # the edit may have been made through NumPy
        if edge is not None:
            check_editable(op.name, x)
            rewrite_history(x, edge)
        return x
    # The tape could not carry an edit of a shared buffer from one tensor's history to the other's.
    if any(isinstance(other, Tensor) and overlap(x, other) for other in others):
        with no_grad():
            x = x.clone()
    return x._alias(edge)


class Call(Op, eq=False):
    """One call of a `Function` on the tape. The ops of its `forward` have been applied by then, unrecorded."""

    function: type[Function]
    ctx: FunctionCtx
    edges: tuple[Edge | None, ...]
    #: The layouts of the arguments and results that are tensors.
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]
    #: Where the node keeps each saved tensor.
    slots: tuple[int | None, ...]

    @property
    def name(self) -> str:
        return self.function.__name__

    def vjp(self, grad: Sequence[Tensor | None], kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Tensor | None]:
        if not hasattr(self.function, "backward"):
            raise NotImplementedError(f"{self.name} does not define backward")
        ctx, upstream = self.ctx, [*map(self._upstream, grad, self.outputs)]

        def backward(*tensors: Tensor | None) -> Any:
            ctx._saved = tensors[len(upstream) :]
            return self.function.backward(ctx, *tensors[: len(upstream)])

        try:
            grads = self._validated(_or_looped(backward, upstream + [kept.get(slot) for slot in self.slots]))  # type: ignore[arg-type]
        finally:
            ctx._saved = None  # a saved output points back at this node
        if mode.recording and getattr(self.function.backward, "_once", False):
            edges = [*self.edges, *(each._current_edge() for each in grad if each is not None)]
            refusal = Node.of(_Refusal(self.name), (), edges), 0
            grads = [None if each is None else each._alias(refusal) for each in grads]
        return grads + [None] * len(self.slots)

    def _upstream(self, grad: Tensor | None, layout: Layout | None) -> Tensor | None:
        """A gradient that the user may edit: one array may be the gradient of several tensors."""
        if grad is not None:
            return grad.clone()
        return Full(layout.like())(0) if layout is not None and self.ctx._materialize else None

    def _validated(self, returned: object) -> list[Tensor | None]:
        grads, count = list(returned) if isinstance(returned, tuple | list) else [returned], len(self.inputs)
        if len(grads) < count or any(each is not None for each in grads[count:]):
            raise self._misfit(
                f"{len(grads)} gradient{'s' * (len(grads) != 1)}, but forward took {count} "
                f"argument{'s' * (count != 1)}; return one for each, None where there is none"
            )
        return [self._fitted(position, each) for position, each in enumerate(grads[:count])]

    def _fitted(self, position: int, grad: object) -> Tensor | None:
        if grad is None:
            return None
        layout = self.inputs[position]
        if layout is None:
            raise self._misfit(f"a gradient for input {position}, which is not a tensor; return None for it")
        if not isinstance(grad, Tensor):
            raise TypeError(
                f"{self.name}.backward returned a {type(grad).__name__} for input {position}, not a tensor or None"
            )
        if self.edges[position] is None:
            return None
        if grad.shape != layout.shape:
            hint = _shape_hint(grad.shape, layout.shape)
            raise self._misfit(f"shape {grad.shape} for input {position}, which has shape {layout.shape}{hint}")
        return accepted(f"{self.name}.backward, for input {position}", grad.to(layout.dtype), layout)

    def _misfit(self, what: str) -> MisfitGradient:
        error = MisfitGradient(f"{self.name}.backward returned {what}")
        error.function = self.function
        return error


class _Refusal(Op):
    """Stands between a `once_differentiable` backward's results and all that they depend on."""

    function: str

    def vjp(self, grad: Tensor, kept: Kept, needs: Needs, inputs: Inputs) -> NoReturn:
        raise RuntimeError(f"{self.function}.backward is marked once_differentiable, so it has no second derivative")


def _edge_of(function: type[Function], arg: object) -> Edge | None:
    if isinstance(arg, Tensor):
        arg._refuse_in_formula(
            f"the Function {function.__name__}", "call it outside the formula, or write it as a Functor"
        )
    if not mode.recording:
        return None
    if isinstance(arg, list | tuple) and any(isinstance(x, Tensor) and x.requires_grad for x in arg):
        raise TypeError(f"{function.__name__}.apply: tensors in a list would get no gradient; pass them one by one")
    return arg._current_edge() if isinstance(arg, Tensor) else None


def _position(x: object, among: Sequence[object]) -> int | None:
    return next((index for index, other in enumerate(among) if other is x), None)


def _layout(x: object) -> Layout | None:
    return x._layout if isinstance(x, Tensor) else None


def _shape_hint(got: Shape, wanted: Shape) -> str:
    padded = (1,) * (len(got) - len(wanted)) + wanted
    if len(padded) == len(got) and all(size in (1, other) for size, other in zip(padded, got)):
        axes = tuple(axis for axis, size in enumerate(padded) if size != got[axis])
        return f": a missing broadcast sum; sum it over dim {axes[0] if len(axes) == 1 else axes}" if axes else ""
    return ": it looks transposed" if got == wanted[::-1] else ""
