"""One call of a `Function` on the tape: its ctx, and how its `backward` and `jvp` are run and checked."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from .._types import UserFunction
from ..engine.guards.guard import address
from ..engine.guards.rules import UserObject
from ..engine.mode import as_step, mode, observing
from ..engine.node import Edge, Kept, Needs, Node
from ..engine.op import Inputs, Op
from ..engine.trees import leaves
from ..ops.checks import Refuse
from ..ops.shape import Full, unbroadcast
from ..runtime.arrays import Layout, Shape
from ..runtime.checks import BatchedReadError, ShapeError
from ..runtime.dtypes import finfo
from ..tape import accepted, gradients
from ..tensors.tensor import Tensor
from .dependence import GRADIENTS, INPUTS, BackwardError, Dependence, refusing

Grads = Sequence[Tensor | None]
_UNRECORDED = (
    "uses a value that the tape did not record: an intermediate or an object that forward left on ctx, a detached "
    "tensor or a result of NumPy. So it cannot be differentiated. Compute that value with tensor ops from the saved "
    "inputs or outputs; if it is meant to be a constant, pass it to apply as a detached argument"
)


class FunctionCtx:
    """What one call of a `Function` passes from `forward` to `backward`. It takes attributes of your own too."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        #: For each argument, whether it wants a gradient.
        self.needs_input_grad = needs_input_grad
        self._to_save: Grads = ()
        self._for_forward: Grads = ()
        self._saved: tuple[Tensor | None, ...] | None = None
        self._constant: tuple[Tensor, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._materialize = True
        #: Whether `forward` may have left something that varies with the inputs, unknown to the tape.
        self._hides = False

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors on the tape, which frees them after backward and notices if they are edited."""
        self._to_save = _savable("save_for_backward", tensors)

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `jvp`."""
        self._for_forward = _savable("save_for_forward", tensors)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What `save_for_backward` was given, or inside `jvp` what `save_for_forward` was."""
        if self._saved is None:
            raise RuntimeError("ctx.saved_tensors can only be read in backward or jvp")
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

    def _attributes(self) -> list[UserObject]:
        """The values of the user's own attributes."""
        return [value for name, value in vars(self).items() if name not in _OWN_ATTRIBUTES]


_OWN_ATTRIBUTES = set(vars(FunctionCtx(())))


def _savable(method: str, tensors: Grads) -> Grads:
    for x in tensors:
        if not isinstance(x, Tensor | None):
            raise TypeError(f"{method} takes tensors, not {type(x).__name__}; set an attribute of ctx")
    return tensors


def or_looped(function: UserFunction, args: Sequence[object]) -> Any:
    """Under `vmap`, code that reads values, as NumPy's does, runs for one example after another."""
    try:
        return function(*args)
    except BatchedReadError:
        batch = next((x._array for x in args if isinstance(x, Tensor) and x._layout.batched), None)
        if batch is None:
            raise
    return batch.looped(lambda *example: or_looped(function, example), args)


class MisfitGradient(ShapeError, BackwardError):
    """A `backward` returned the wrong number of gradients, or one of the wrong shape."""


class Call(Op, eq=False):
    """One call of a `Function` on the tape. The ops of its `forward` have been applied by then, unrecorded."""

    #: The subclass of `Function`.
    function: UserObject
    ctx: FunctionCtx
    edges: tuple[Edge | None, ...]
    #: The layouts of the arguments and results that are tensors.
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]
    #: Where the node keeps each tensor that was saved for backward, and for `jvp`.
    slots: tuple[int | None, ...]
    forward_slots: tuple[int | None, ...]
    #: The saved tensors themselves, by position, unless they are results or constants.
    originals: Mapping[int, weakref.ref[Tensor] | Tensor]

    @property
    def name(self) -> str:
        return self.function.__name__

    def vjp(self, grad: Grads, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        rest, pushing = [None] * (len(self.slots) + len(self.forward_slots)), mode.pushing
        if pushing and hasattr(self.function, "jvp"):
            return [*self._standing_for_jvp(grad, self._saved(self.forward_slots, kept)), *rest]
        if not hasattr(self.function, "backward"):
            raise NotImplementedError(f"{self.name} does not define backward")
        upstream = self.editable(grad, self.outputs)
        edges = [each._edge if each is not None else None for each in upstream]
        found = self.run_rule("backward", upstream, self._saved(self.slots, kept))
        grads = self.validated("backward", found, "input", self.inputs, self.edges)
        if pushing:
            _check_linear(f"{pushing}: the backward of {self.name} is not linear in its gradient", grad, edges, grads)
        return [*grads, *rest]

    def _saved(self, slots: Sequence[int | None], kept: Kept) -> Grads:
        """The saved tensors. An argument is the very object, with its attributes, unless that has changed since."""
        saved = dict(kept)
        for slot, original in self.originals.items():
            x, then = original if isinstance(original, Tensor) else original(), kept[slot]
            if isinstance(x, Tensor) and x._layout is then._layout and not (mode.recording and x._edge != then._edge):
                is_same = x._array is then._array or (not x._layout.batched and address(x) == address(then))
                saved[slot] = x if is_same else then
        return [None if slot is None else saved[slot] for slot in slots]

    def editable(self, grads: Grads, layouts: Sequence[Layout | None]) -> list[Tensor | None]:
        """Copies for the user's code, since one array may be the gradient of several tensors. None becomes zeros."""
        return [
            x.clone() if x is not None else Full(layout.like())(0) if layout and self.ctx._materialize else None
            for x, layout in zip(grads, layouts)
        ]

    def run_rule(self, method: str, given: Grads, saved: Grads) -> list[object]:
        """Call `backward` or `jvp`. A result that the tape could not follow refuses to be differentiated."""
        rule, is_boxed = getattr(self.function, method), method == "backward" and self.function.boxed_grads_call

        def call(*tensors: Tensor | None) -> object:
            self.ctx._saved, grads = tensors[len(given) :], list(tensors[: len(given)])
            return rule(self.ctx, grads) if is_boxed else rule(self.ctx, *grads)

        edges = {INPUTS: self.edges, GRADIENTS: [x._edge for x in given if x is not None]}
        dependence = self._dependence(given, saved) if mode.recording else None
        try:
            with observing(dependence) if dependence else nullcontext():
                returned = as_step(or_looped, self.function)(call, [*given, *saved])
        finally:
            self.ctx._saved = None  # a saved output points back at this node
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        is_once = getattr(rule, "_once", False)
        for index, x in enumerate(results):
            if dependence and isinstance(x, Tensor):
                missed = INPUTS | GRADIENTS if is_once else dependence.missed(x) | INPUTS * self.ctx._hides
                why = "is marked once_differentiable, so it has no second derivative" if is_once else _UNRECORDED
                behind = [edge for source in edges if source & missed for edge in edges[source]]
                results[index] = refusing(x, behind, self.function, f"{self.name}.{method} {why}") if any(behind) else x
        return results

    def _dependence(self, given: Grads, saved: Grads) -> Dependence:
        groups = {INPUTS: leaves([saved, self.ctx._attributes()]), GRADIENTS: given}
        return Dependence(
            [(x, bit) for bit in groups for x in groups[bit] if isinstance(x, Tensor) and x._edge], self.edges
        )

    def validated(
        self,
        method: str,
        found: Sequence[object],
        side: str,
        layouts: Sequence[Layout | None],
        wanted: Sequence[object],
    ) -> list[Tensor | None]:
        """What a rule returned for each input or output, in that one's shape and dtype, or None if it is not wanted."""
        count = len(layouts)
        results: list[Tensor | None] = []
        if len(found) < count or any(each is not None for each in found[count:]):
            has = f"{'took' if side == 'input' else 'returned'} {count} {'argument' if side == 'input' else side}"
            what = f"{len(found)} gradient{'s' * (len(found) != 1)}, but forward {has}{'s' * (count != 1)}"
            raise self._misfit(method, f"{what}; return one for each, None where there is none")
        for position, (x, layout) in enumerate(zip(found, layouts)):
            place = f"{side} {position}"
            if x is not None and layout is None:
                raise self._misfit(method, f"a gradient for {place}, which is not a tensor; return None for it")
            if x is not None and not isinstance(x, Tensor):
                raise TypeError(f"{self.name}.{method} returned a {type(x).__name__} for {place}, not a tensor or None")
            if x is None or layout is None or not wanted[position]:
                results.append(None)
                continue
            if x._layout.shape != layout.shape and not (side == "input" and _broadcasts(layout.shape, x.shape)):
                hint = ": it looks transposed" * (x.shape == layout.shape[::-1])
                raise self._misfit(method, f"shape {x.shape} for {place}, which has shape {layout.shape}{hint}")
            fitted = unbroadcast(x, layout.shape).to(layout.dtype)
            results.append(accepted(f"{self.name}.{method}, for {place}", fitted, layout))  # type: ignore[arg-type]
        return results

    def _misfit(self, method: str, what: str) -> MisfitGradient:
        error = MisfitGradient(f"{self.name}.{method} returned {what}")
        error.function = self.function
        return error

    def _standing_for_jvp(self, grads: Grads, saved: Grads) -> Grads:
        """Forward mode differentiates a backward pass by its gradients. For these stand-ins, that runs `jvp`."""
        edges = [None if each is None else each._current_edge() for each in grads]
        node = Node.of(_Jvp(self, saved), (), edges)
        node.results = len(self.inputs)
        return [
            Full(layout.like())(1.0)._batched_like(*grads)._alias((node, position)) if layout and edge else None
            for position, (layout, edge) in enumerate(zip(self.inputs, self.edges))
        ]


class _Jvp(Op, eq=False):
    """The node whose backward is a `Function`'s own `jvp`."""

    call: Call
    saved: Grads

    def vjp(self, grad: Grads, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        found = self.call.run_rule("jvp", self.call.editable(grad, self.call.inputs), self.saved)
        return self.call.validated("jvp", found, "output", self.call.outputs, needs)


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(to) >= len(shape) and all(own in (1, other) for own, other in zip(shape[::-1], to[::-1]))


def _check_linear(message: str, upstream: Grads, edges: Sequence[Edge | None], grads: Grads) -> None:
    """Forward mode needs grads = A @ upstream for some matrix A. Then grads · grads = (A.T @ grads) · upstream."""
    results = [x for x in grads if x is not None]
    tracked = [x for x in results if x.requires_grad]
    found = gradients(tracked, [x.detach() for x in tracked], list(filter(None, edges)), True, False)
    pairs = [(x, x) for x in results] + [(-found[edge], x) for edge, x in zip(edges, upstream) if edge in found]
    if results:
        terms = [a.detach().double() * b.detach().double() for a, b in pairs if b is not None]
        eps = max(finfo(a.dtype).eps for a, _ in pairs)
        error, scale = sum(x.sum() for x in terms), sum(x.abs().sum() for x in terms)
        Refuse(RuntimeError, message)(abs(error) > scale * eps**0.5 + eps)
