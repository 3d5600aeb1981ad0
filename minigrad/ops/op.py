"""The contract between an op and the tape."""

from __future__ import annotations

import operator
import re
import threading
from collections.abc import Sequence
from typing import Any, Self

from ..backend.arrays import Shape

#: In `Op.keeps`, the op's first result. Among what a node kept, result k is at OUT - k.
OUT = -1


class _Mode(threading.local):
    """What this thread does with the ops that it applies."""

    recording = True
    observers: tuple[Any, ...] = ()  # see `tape.observing`
    #: Whether a user's formula is being traced for the tape, so that `no_grad` inside it must cut the gradient.
    tracing = False


mode = _Mode()


class Operand:
    """Something that decides for itself what applying an op means: a tensor, or a traced symbol."""

    __slots__ = ()

    def _apply(self, op: Applicable, args: Sequence[Any]) -> Any:
        raise NotImplementedError

    def _edit(self, op: Applicable, *others: Any) -> Self:
        raise NotImplementedError


class Applicable:
    """An op, or a functor, which becomes one once it sees its operands."""

    @property
    def _name(self) -> str:
        """What error messages call it."""
        name = type(self).__name__
        if not type(self).__module__.startswith("minigrad."):
            return name
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name.removesuffix("Functor").lstrip("_")).lower()

    def _bind(self, arrays: Sequence[Any], writes: int = 0) -> tuple[Op, Sequence[Any]]:
        """The op to run, and more arguments to append. It will overwrite its first `writes` arguments."""
        raise NotImplementedError

    def __call__(self, *args: Any) -> Any:
        for arg in args:
            if isinstance(arg, Operand):
                return arg._apply(self, args)
        op, extra = self._bind(args)
        return op.forward(*args, *extra)


class Op(Applicable):
    """One use of an operation. `forward` sees arrays, and may note their shapes on `self`.

    `backward` is written by calling other ops. It normally sees arrays too; under `create_graph` it sees
    tensors, so the same lines are recorded and can be differentiated again.
    """

    #: Whether the result shares memory with the first argument.
    is_view = False

    def _bind(self, arrays: Sequence[Any], writes: int = 0) -> tuple[Op, Sequence[Any]]:
        return self, ()

    def forward(self, *arrays: Any) -> Any:
        """The result, or a tuple of results."""
        raise NotImplementedError

    def overwrite(self, *arrays: Any) -> None:
        """Like `forward`, with the result stored in the first argument."""
        raise NotImplementedError

    def keeps(self, needs: tuple[bool, ...]) -> Sequence[int]:
        """The positions of the arguments, or `OUT`, that the gradients of the `needs` arguments read."""
        return ()

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        """A gradient or None for each argument, in its shape and dtype.

        With several results `grad` is a tuple, in which None stands for zeros. `grad` must not be edited.
        """
        raise NotImplementedError


def axis_of(op: str, dim: int, ndim: int) -> int:
    """`dim` counted from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    count = max(ndim, 1)
    if not -count <= operator.index(dim) < count:
        raise IndexError(f"{op}: dim {dim} is out of range for a tensor of {ndim} dimensions")
    return dim % count


def axes_of(op: str, dims: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """The sorted axes that a reduction's `dim` names; None or () names all."""
    listed = dims if isinstance(dims, Sequence) else () if dims is None else (dims,)
    axes = sorted(axis_of(op, dim, ndim) for dim in listed)
    if len(set(axes)) < len(axes):
        raise ValueError(f"{op}: dim {dims} names an axis twice")
    return tuple(axes if axes and ndim else range(ndim))


def broadcast(op: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    result: Shape = ()
    for shape in shapes:
        if shape and shape != result:
            pairs = list(zip((1,) * (len(shape) - len(result)) + result, (1,) * (len(result) - len(shape)) + shape))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                listed = " and ".join(str(shape) for shape in shapes if shape)
                raise ShapeError(f"{op}: shapes {listed} cannot be broadcast together")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


class ShapeError(ValueError, RuntimeError):
    """Shapes that do not fit. NumPy's users catch ValueError and PyTorch's RuntimeError, so it is both."""


class DTypeError(TypeError, RuntimeError):
    """A dtype that an op does not take; a RuntimeError too, as in PyTorch."""


class InplaceError(ValueError, RuntimeError):
    """An in-place edit that cannot be done, or not with the right gradient."""
