"""In-place edits, and how the tape stays true through them."""

from collections.abc import Sequence
from typing import TypeVar

from ..engine.mode import mode
from ..engine.node import Arg, Edge, Kept, Needs, Node
from ..engine.op import Inputs, Op, apply, as_operands, layout_of_arg
from ..engine.operand import UNTRACED_VIEWS, Operand
from ..formula.value import where
from ..runtime.checks import InplaceError
from ..runtime.dtypes import FLOATS
from .shape import Copy, Full, Reshape, reshape

_T = TypeVar("_T", bound=Operand)


def edit(x: _T, op: Op, *others: Arg) -> _T:
    """Apply an op to `x` and `others`, and store the result in `x`."""
    args = [x, *as_operands(op.name, others)]
    inputs = tuple(map(layout_of_arg, args))
    if not any(each.traced for each in inputs):
        recording = mode.recording and x.dtype in FLOATS and x._layout.writeable
        needs = tuple(recording and isinstance(arg, Operand) and arg.requires_grad for arg in args)
        if any(needs) or (recording and x._origin is not None and x._origin.base.requires_grad):
            check_editable(op.name, x)
        kept = op.keeps(needs, inputs) if any(needs) else ()
        for position, arg in enumerate(args):
            # What is about to be overwritten must not be read later, by the kernel or by backward.
            if isinstance(arg, Operand) and (position in kept if arg is x else overlap(x, arg)):
                args[position] = Copy()(arg)
    edge = apply(op, args, (x,))._edge
    if edge is not None:
        rewrite_history(x, edge)
    return x


def overlap(x: Operand, y: Operand) -> bool:
    """Whether two tensors may have elements in common."""
    if x._layout.batched or y._layout.batched:
        return x._memory is y._memory
    return x._backend is y._backend and x._backend.may_overlap(x._array, y._array)


def check_editable(name: str, x: Operand) -> None:
    """Refuse an edit whose gradient the tape could not follow."""
    while not (x.requires_grad and x.is_leaf):
        if x._origin is None:
            return
        if x._origin.steps is None:
            raise InplaceError(
                f"in-place {name} on a view from {UNTRACED_VIEWS} cannot be differentiated; "
                "edit a .clone(), or a view taken by indexing"
            )
        x = x._origin.base
    raise InplaceError(
        f"in-place {name} on a leaf that requires grad, or a view of one; do it under no_grad, or edit a .clone()"
    )


def rewrite_history(x: Operand, edge: Edge) -> None:
    """Give the tensor that owns this memory a history that includes the edit. Views follow when they are used."""
    while x._origin is not None:
        for view, source, before in reversed(x._origin.retrace()):
            edge = Node.of(_WriteBack(view), [source], [before, edge]), 0  # type: ignore[arg-type]
        x = x._origin.base
    x._move_to(edge)
    x._memory.history += 1


class _WriteBack(Op):
    """The node of (base, view) -> base with the view's part replaced. The memory was edited already."""

    taken: Op

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Operand | None]:
        inside = reshape(grad, self.taken.shape) if isinstance(self.taken, Reshape) else self.taken(grad)
        if not needs[0]:
            return [None, inside]
        (replaced,) = self.taken.vjp(Full(inside._layout.like())(1.0), {}, (True,), inputs)
        return [where(replaced.bool(), 0, grad), inside]
