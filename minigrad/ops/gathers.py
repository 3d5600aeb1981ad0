"""Reading and writing at the places that integer tensors name."""

from collections.abc import Sequence
from typing import ClassVar

from ..engine.node import Kept, Needs
from ..engine.op import Inputs, Op
from ..engine.operand import Operand
from ..formula.value import where
from ..kernels.indexing import Selection, check_range, move
from ..runtime.arrays import Backend, Launch, Layout, Shape
from ..runtime.checks import InplaceError, ShapeError, broadcast
from ..runtime.dtypes import INTEGERS, float32
from ..runtime.jobs import Dispatch, sequence
from .checks import Refuse
from .shape import Expand, Full, Grads, reshape, unbroadcast


class _Indexed(Op):
    """An op whose last arguments are integer tensors, one for each of `axes`."""

    axes: tuple[int, ...]
    #: Only "index" counts from the back. "add_at" and "select" take indices that are known to be in range.
    caller: str = "index"
    how: ClassVar[str]

    @property
    def name(self) -> str:
        return self.caller

    def selected(self, shape: Shape, indices: Sequence[Layout]) -> Shape:
        """The shape that the indices select: theirs, in the place of their axes if those are neighbours."""
        for index in indices:
            if index.dtype not in INTEGERS:
                raise IndexError(f"{self.name}: indices must be integers, not {index.dtype}")
        others = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)
        return others[: self.place] + broadcast(self.name, *(index.shape for index in indices)) + others[self.place :]

    @property
    def place(self) -> int:
        """Where the indices' own axes start in what they select."""
        return self.axes[0] if self.axes[-1] - self.axes[0] == len(self.axes) - 1 else 0

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        start, (out,) = len(inputs) - len(self.axes), outputs
        shape = (inputs[0] if isinstance(self, Take) else out).shape
        launch = move(
            backend, self.how, Selection(self.axes, self.selected(shape, inputs[start:]), self.place), inputs, out
        )
        checks: list[Dispatch] = [
            (check_range(backend, self.name, inputs[at], -shape[axis] * (self.caller == "index"), shape[axis]), [at])
            for at, axis in enumerate(self.axes if self.can_raise(inputs) else (), start)
        ]
        return sequence([*checks, (launch, range(len(inputs) + 1))]) if checks else launch

    def can_raise(self, inputs: Inputs) -> bool:
        return self.caller not in ("add_at", "select")

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return range(len(needs) - len(self.axes), len(needs))


class Take(_Indexed):
    """`x[indices]`. What is read at the index `padding` of the first axis gets no gradient."""

    padding: int | None = None
    how = "take"

    def infer(self, x: Layout, *indices: Layout) -> Layout:
        return x.like(self.selected(x.shape, indices))

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        if self.padding is not None:
            grad = where(reshape(kept[1], (*kept[1].shape, 1)) == self.padding, 0, grad)
        return [AddAt(self.axes, "add_at", inputs[0].shape)(grad, *kept.values()), *[None] * len(kept)]


class AddAt(_Indexed):
    """Zeros of `shape`, with the operand added at the indices, repeated ones every time."""

    shape: Shape = ()
    how = "add to zeros"

    def infer(self, values: Layout, *indices: Layout) -> Layout:
        return values.like(self.shape)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [Take(self.axes, "select")(grad, *kept.values()), *[None] * len(kept)]


class Put(_Indexed):
    """x with `x[indices] = values`."""

    how = "put"

    def infer(self, x: Layout, values: Layout, *indices: Layout) -> Layout:
        target = self.selected(x.shape, indices)
        if any(size not in (1, other) for size, other in zip(values.shape[::-1], target[::-1] + (1,) * values.ndim)):
            raise ShapeError(f"assignment: shape {values.shape} does not fit the selected {target}")
        return x.like()

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        (x, values, *_), indices = inputs, list(kept.values())
        rest = Put(self.axes, "select")(grad, Full(grad._layout.like(()))(0.0), *indices) if needs[0] else None
        written = None
        if needs[1]:
            written = Take(self.axes, "select")(grad, *indices)
            counts = AddAt(self.axes, "add_at", x.shape)(Full(x.like(written.shape, float32))(1.0), *indices)
            Refuse(InplaceError, "assignment: an index is repeated, so the values' gradient is not defined")(counts > 1)
        return [rest, None if written is None else _summed(written, values), *[None] * len(indices)]


class AddInto(Put):
    """x with `x[indices] += values`, at repeated indices every time."""

    how = "add"

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        added = _summed(Take(self.axes, "select")(grad, *kept.values()), inputs[1]) if needs[1] else None
        return [grad, added, *[None] * len(kept)]


def _summed(grad: Operand, values: Layout) -> Operand:
    """The gradient of assigned values, which may have had more axes of length one."""
    return unbroadcast(Expand((1,) * (values.ndim - grad.ndim) + grad.shape)(grad), values.shape)
