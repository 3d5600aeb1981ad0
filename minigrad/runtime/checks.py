"""The errors for operands that do not fit, and the checks of axes and shapes that raise them."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import Shape
from .dtypes import FLOATS, DType, bool_, uint8, whole_range

Dims = int | Sequence[int] | None


class ShapeError(ValueError, RuntimeError):
    """Shapes that do not fit. NumPy's users catch ValueError and PyTorch's RuntimeError, so it is both."""


class DTypeError(TypeError, RuntimeError):
    """A dtype that an op does not take; a RuntimeError too, as in PyTorch."""


class BatchedReadError(RuntimeError):
    """Python asks for the values of a tensor that stands for each example of a batch."""


class InplaceError(ValueError, RuntimeError):
    """An in-place edit that cannot be done, or not with the right gradient."""


def axis_of(op: str, dim: int, ndim: int) -> int:
    """`dim` counted from the front. As in PyTorch, a 0-d tensor accepts 0 and -1."""
    count, dim = ndim or 1, operator.index(dim)
    if not -count <= dim < count:
        raise IndexError(f"{op}: dim {dim} is out of range for a tensor of {ndim} dimensions")
    return dim % count


def axes_of(op: str, dims: Dims, ndim: int) -> tuple[int, ...]:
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
        if not result:
            result = shape
        elif shape and shape != result:
            pairs = list(zip((1,) * (len(shape) - len(result)) + result, (1,) * (len(result) - len(shape)) + shape))
            if any(a != b and 1 not in (a, b) for a, b in pairs):
                listed = " and ".join(str(shape) for shape in dict.fromkeys(shapes) if shape)
                raise ShapeError(f"{op}: shapes {listed} cannot be broadcast together")
            result = tuple(b if a == 1 else a for a, b in pairs)
    return result


def storable(op: str, value: object, dtype: DType) -> Any:
    """A number as a tensor of `dtype` would hold it. Anything else is returned as it is."""
    value = value.item() if isinstance(value, np.generic) else value
    if dtype in FLOATS or not isinstance(value, int | float):
        return value
    if dtype == bool_:
        return bool(value)
    limits = np.iinfo(dtype)
    if not (limits.min - 1 < value < limits.max + 1 or (dtype == uint8 and -256 < value < 0)):
        raise DTypeError(f"{op}: {value} does not fit {dtype}, which holds {limits.min} to {limits.max}")
    return int(value) % 256 if dtype == uint8 else int(value)


def check_whole(op: str, low: int, high: int, dtype: DType) -> None:
    """Refuse to draw integers from `low` to below `high` unless there are some, and `dtype` holds them all."""
    least, most = whole_range(dtype)
    if not least <= low < high <= most + 1:
        raise DTypeError(f"{op}: {dtype} holds the integers from {least} to {most}, not {low} to {high - 1}")
