"""Functions of several tensors, none of which is a method."""

from collections.abc import Sequence
from typing import Any

from ..formula.symbol import Symbol
from ..formula.value import numpy_keywords, result_type, where
from ..ops.fused import fused
from ..ops.reductions import Search
from ..runtime.checks import ShapeError, broadcast
from ..runtime.dtypes import DIMENSIONED, int32, int64, promote
from .creation import arange
from .storage import Size, check_tensors, sizes
from .tensor import Tensor
from .views import join

__all__ = [
    "atleast_1d", "atleast_2d", "block_diag", "broadcast_shapes", "broadcast_tensors", "bucketize", "cartesian_prod",
    "cdist", "hstack", "isin", "meshgrid", "repeat_interleave", "searchsorted", "vstack",
]  # fmt: skip


@fused
def _root(x: Symbol) -> Symbol:
    """√x, with the value and the gradient 0 from zero down."""
    return where(x <= 0, 0, where(x <= 0, 1, x).sqrt())


def _listed(op: str, tensors: Sequence[Any]) -> Sequence[Tensor]:
    if isinstance(tensors, Tensor) or len(tensors) == 0:
        raise ValueError(f"{op}: expected a list of at least one tensor")
    for index, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            check_tensors(op, **{f"tensors[{index}]": x})
    return tensors


def _given(op: str, tensors: Sequence[object]) -> Sequence[Tensor]:
    """Tensors that were given one by one or as one list."""
    return _listed(op, tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors)


@numpy_keywords
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension.

    Args:
        tensors: Tensors whose shapes agree in all other dimensions.
        dim: The dimension to join along.

    Returns:
        A tensor whose size in `dim` is the sum of theirs.

    Example:
        >>> mg.cat([mg.ones(2, 3), mg.zeros(2, 1)], dim=1).shape
        (2, 4)
    """
    dtype = promote(*{(x.dtype, DIMENSIONED) for x in _listed("cat", tensors)})
    # As in PyTorch, an empty vector may start a list that grows.
    return join([x.to(dtype) for x in [x for x in tensors if x.shape != (0,)] or tensors], dim)


@numpy_keywords
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Join tensors along a new dimension.

    Args:
        tensors: Tensors of one shape.
        dim: The position of the new dimension.

    Returns:
        A tensor with one more dimension, of size `len(tensors)`.

    Example:
        >>> mg.stack([mg.ones(3), mg.zeros(3)]).shape
        (2, 3)
    """
    shapes = list(dict.fromkeys(x.shape for x in _listed("stack", tensors)))
    if len(shapes) != 1:
        raise ShapeError(f"stack: expected tensors of one shape, got {shapes}")
    return cat([x.unsqueeze(dim) for x in tensors], dim)


def _at_least(ndim: int, tensors: Sequence[object]) -> Any:
    views = tuple(x.view((1,) * (ndim - x.ndim) + x.shape) for x in _given(f"atleast_{ndim}d", tensors))
    return views[0] if isinstance(tensors[0], Tensor) and len(views) == 1 else views


def atleast_1d(*tensors: object) -> Any:
    """Each tensor, as a vector if it is 0-d."""
    return _at_least(1, tensors)


def atleast_2d(*tensors: object) -> Any:
    """Each tensor, as one row if it has fewer than two axes."""
    return _at_least(2, tensors)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` along dim 1, or of vectors along dim 0."""
    return cat(atleast_1d(tensors), int(tensors[0].ndim > 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """`cat` along dim 0, where a vector is a row."""
    return cat(atleast_2d(tensors))


def block_diag(*tensors: Tensor) -> Tensor:
    """Matrices along the diagonal of a matrix of zeros."""
    blocks, rows, start = atleast_2d(tensors), [], 0
    width = sum(x.size(1) for x in blocks)
    for x in blocks:
        rows.append(cat([x.new_zeros(len(x), start), x, x.new_zeros(len(x), width - start - x.size(1))], 1))
        start += x.size(1)
    return cat(rows)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    """The shape that these broadcast to."""
    return Size(broadcast("broadcast_shapes", *(sizes([shape]) for shape in shapes)))


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors in their common shape."""
    shape = broadcast("broadcast_tensors", *(x.shape for x in _listed("broadcast_tensors", tensors)))
    return tuple(x.expand(shape) for x in tensors)


def meshgrid(*tensors: object, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Each vector along an axis of its own, repeated along the others. "xy" exchanges the first two axes."""
    vectors = _given("meshgrid", tensors)
    if indexing not in (None, "ij", "xy") or any(x.ndim > 1 for x in vectors):
        raise ValueError(f"meshgrid: expected vectors, and 'ij' or 'xy' as indexing (it is {indexing!r})")
    grids = broadcast_tensors(*(x.view(x.numel(), *[1] * (len(vectors) - 1 - axis)) for axis, x in enumerate(vectors)))
    return tuple(x.transpose(0, 1) for x in grids) if indexing == "xy" and len(grids) > 1 else grids


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element from every vector."""
    return stack([x.flatten() for x in meshgrid(tensors)], 1) if len(tensors) != 1 else tensors[0]


def repeat_interleave(input: Tensor, repeats: Tensor | int | None = None, *args: Any, **kwargs: Any) -> Tensor:
    """`input.repeat_interleave`. Without `repeats`, each position as often as `input` says."""
    check_tensors("repeat_interleave", input=input)
    if repeats is None:
        input, repeats = arange(len(input), dtype=input.dtype, device=input.device), input
    return input.repeat_interleave(repeats, *args, **kwargs)


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | float,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in the last axis of a sorted tensor: before equal elements, or `right` of them."""
    check_tensors("searchsorted", sorted_sequence=sorted_sequence)
    if side not in (None, "right") and (right or side != "left"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right' and agree with right={right}, not {side!r}")
    ordered = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    if isinstance(input, int | float):
        input = ordered.new_full((), input, dtype=result_type(ordered, input))
    return Search(right or side == "right")(ordered, input).to(int32 if out_int32 else int64)


def bucketize(input: Tensor | float, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """`searchsorted` in a vector of boundaries."""
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(
    elements: Tensor, test_elements: Tensor | float, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Where an element is among `test_elements`."""
    check_tensors("isin", elements=elements)
    if isinstance(test_elements, Tensor):
        ordered = test_elements.flatten().sort().values
        found = (searchsorted(ordered, elements) != searchsorted(ordered, elements, right=True)) & ~elements.isnan()
    else:
        found = elements == test_elements
    return ~found if invert else found


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "use_mm_for_euclid_dist_if_necessary") -> Tensor:
    """The p-norm distance from each row of `x1` to each row of `x2`."""
    check_tensors("cdist", x1=x1, x2=x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.size(-1) != x2.size(-1) or p < 0:
        raise ShapeError(f"cdist: expected rows of one length and p >= 0, got {x1.shape}, {x2.shape} and p={p}")
    dtype = result_type(x1, x2, 1.0)
    if p != 2 or compute_mode.startswith("donot") or max(x1.size(-2), x2.size(-2)) <= 25:
        return (x1._real()._wide().unsqueeze(-2) - x2._real()._wide().unsqueeze(-3)).norm(p, -1).to(dtype)
    # Expanding the square needs no array of all the differences. It cancels, and so is done in float64.
    a, b = x1.double(), x2.double()
    squares = a.square().sum(-1, True) + b.square().sum(-1).unsqueeze(-2) + (-2 * a) @ b.mT
    return _root(squares).to(dtype)
