"""A tensor's elements by size: extremes, orders and counts."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar, overload

from ..formula.value import Value, numpy_keywords, where
from ..ops.checks import Refuse
from ..ops.indexing import Arange
from ..ops.reductions import Argsort, Position, Search, along, as_rows
from ..ops.shape import summing
from ..runtime import dtypes
from ..runtime.checks import DTypeError, ShapeError, axis_of
from .reducing import Reduced
from .views import join

_T = TypeVar("_T")
#: From the rank of a quantile to the one that each way of interpolating takes.
_RANKS: dict[str, Callable[[Any], Any]] = {
    "linear": lambda rank: rank,
    "lower": Value.floor,
    "higher": Value.ceil,
    "midpoint": lambda rank: (rank.floor() + rank.ceil()) / 2,
    "nearest": lambda rank: rank.round(),
}


class Selected(NamedTuple, Generic[_T]):
    """What `max`, `min`, `sort`, `topk` and similar methods return."""

    values: _T
    indices: _T


class Sorted(Reduced):
    """The part of `Tensor` that compares elements."""

    __slots__ = ()

    def _position(self, op: str, dim: int | None, keepdim: bool) -> Self:
        x = self.flatten() if dim is None or not self.ndim else self
        axis = axis_of(op, dim or 0, x.ndim)
        found = Position(op, axis)(x)
        if x is not self:
            return found.reshape((1,) * self.ndim if keepdim else ())
        return found if keepdim else found.squeeze(axis)

    @numpy_keywords
    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Self:
        """The index of the first maximum along `dim`, or in the flattened tensor."""
        return self._position("argmax", dim, keepdim)

    @numpy_keywords
    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Self:
        """The index of the first minimum along `dim`, or in the flattened tensor."""
        return self._position("argmin", dim, keepdim)

    def _selected(self, indices: Self, dim: int, keepdim: bool = True) -> Selected[Self]:
        values = self._gather("select", dim, indices)
        return Selected(values, indices) if keepdim else Selected(values.squeeze(dim), indices.squeeze(dim))

    @overload
    def max(self, dim: int, keepdim: bool = False) -> Selected[Self]: ...
    @overload
    def max(self, dim: Sorted | None = None, keepdim: bool = False) -> Self: ...
    @numpy_keywords
    def max(self, dim: int | Sorted | None = None, keepdim: bool = False) -> Self | Selected[Self]:
        """The maximum of all; with `dim`, (values, indices) along it; with a tensor, `maximum`."""
        if isinstance(dim, Sorted):
            return self.maximum(dim)
        return self.amax(None, keepdim) if dim is None else self._selected(self.argmax(dim, True), dim, keepdim)

    @overload
    def min(self, dim: int, keepdim: bool = False) -> Selected[Self]: ...
    @overload
    def min(self, dim: Sorted | None = None, keepdim: bool = False) -> Self: ...
    @numpy_keywords
    def min(self, dim: int | Sorted | None = None, keepdim: bool = False) -> Self | Selected[Self]:
        """The minimum of all; with `dim`, (values, indices) along it; with a tensor, `minimum`."""
        if isinstance(dim, Sorted):
            return self.minimum(dim)
        return self.amin(None, keepdim) if dim is None else self._selected(self.argmin(dim, True), dim, keepdim)

    @numpy_keywords
    def argsort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Self:
        """The indices that sort along `dim`. The order is always stable."""
        return self._order(dim, descending, self.size(dim))

    def _order(self, dim: int, descending: bool, count: int) -> Self:
        order = along(Argsort(bool(descending), operator.index(count)), self if self.ndim else self.view(1), dim)
        return order if self.ndim else order.view(())

    @numpy_keywords
    def sort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Selected[Self]:
        """(values, indices), sorted along `dim`."""
        return self._selected(self.argsort(dim, descending), dim)

    @numpy_keywords
    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selected[Self]:
        """(values, indices) of the `k` largest or smallest along `dim`, always in order."""
        if not 0 <= k <= self.size(dim):
            raise ShapeError(f"topk: k={k} is out of range for dim {dim} of shape {self.shape}")
        return self._selected(self._order(dim, largest, k if self.ndim else 1), dim)

    def kthvalue(self, k: int, dim: int = -1, keepdim: bool = False) -> Selected[Self]:
        """(values, indices) of the `k`-th smallest along `dim`, counting from 1."""
        if not 1 <= k <= self.size(dim):
            raise ShapeError(f"kthvalue: k={k} is out of range for dim {dim} of shape {self.shape}")
        order = self._order(dim, False, k)
        return self._selected(order.narrow(dim, -1, 1).clone() if self.ndim else order, dim, keepdim)

    @numpy_keywords
    def median(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """The median, or the lower of two middle elements. With `dim`, (values, indices). NaN propagates."""
        if dim is None:
            return self.flatten().median(0).values if self.numel() else self._real().mean()
        middle, nans = self.kthvalue((self.size(dim) + 1) // 2, dim, True).indices, self.isnan()
        return self._selected(where(nans.any(dim, True), nans.argmax(dim, True), middle), dim, keepdim)

    def quantile(
        self, q: Sorted | float, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
    ) -> Self:
        """The `q`-th quantile, for `q` from 0 to 1. A vector `q` gives the result a new first dimension."""
        shares = q if isinstance(q, Sorted) else self.new_full((), q, dtype=dtypes.float64)
        if interpolation not in _RANKS or shares.ndim > 1 or not self.numel():
            raise ValueError(f"quantile: expected elements, a number or vector q, and one of {', '.join(_RANKS)}")
        Refuse(ValueError, "quantile: q must be from 0 to 1, not {}")(~((shares >= 0) & (shares <= 1)), shares)
        rows = as_rows("quantile", self._real(), dim).unsqueeze(0).flatten(0, -2).sort().values
        rank = _RANKS[interpolation](shares.double().reshape(-1) * (rows.size(1) - 1))
        low, high = rows[:, rank.floor().long()], rows[:, rank.ceil().long()]
        found = where(low == high, low, low.lerp(high, rank.frac()).to(rows.dtype))
        found = found.masked_fill(rows[:, -1:].isnan(), math.nan).T.contiguous()
        return found.view(*shares.shape, *summing("quantile", self.shape, dim, keepdim).result)

    def _running(self, op: str, dim: int) -> Selected[Self]:
        places = Position(op, axis_of(op, dim, self.ndim))(self.reshape(self.shape or (1,)))
        return self._selected(places.view(self.shape), dim)

    def cummax(self, dim: int) -> Selected[Self]:
        """(values, indices) of the running maximum along `dim`."""
        return self._running("cummax", dim)

    def cummin(self, dim: int) -> Selected[Self]:
        """(values, indices) of the running minimum along `dim`."""
        return self._running("cummin", dim)

    # Counting. The shapes of these results depend on the values.

    def unique_consecutive(
        self, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
    ) -> Any:
        """Drop consecutive duplicates, of elements or along `dim`. Optionally also the inverse indices and counts."""
        return self._runs(False, return_inverse, return_counts, dim)

    def unique(
        self, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
    ) -> Any:
        """The sorted distinct elements, or slices along `dim`. Optionally also the inverse indices and counts."""
        return self._runs(True, return_inverse, return_counts, dim)

    def _runs(self, sort: bool, return_inverse: bool, return_counts: bool, dim: int | None) -> Any:
        x = self.detach().flatten() if dim is None or not self.ndim else self.detach().movedim(dim, 0)
        rows = x.reshape(len(x), math.prod(x.shape[1:]))
        order: Any = Arange(x._layout.like((len(x),), dtypes.int64))()
        for column in reversed(range(rows.size(1)) if sort else ()):
            order = order[rows[order, column].argsort()]
        x = x[order] if sort else x
        rows = x.reshape(rows.shape)
        starts = join([rows.new_ones(min(len(x), 1), dtype=dtypes.bool_), (rows[1:] != rows[:-1]).any(1)], 0)
        (places,) = starts.nonzero(as_tuple=True)
        results = [x[places].movedim(0, dim or 0).contiguous()]
        if return_inverse:
            inverse = order.scatter(0, order, starts.cumsum(0) - 1)
            results.append(inverse.view(self.shape) if dim is None else inverse)
        if return_counts:
            results.append(places.diff(append=places.new_full((1,), len(x))))
        return tuple(results) if len(results) > 1 else results[0]

    def bincount(self, weights: Sorted | None = None, minlength: int = 0) -> Self:
        """How often each number from 0 on occurs in this vector, or the sum of its weights."""
        if self.ndim != 1 or self.dtype not in dtypes.INTEGERS or (weights is not None and weights.shape != self.shape):
            raise DTypeError(
                f"bincount: expected a vector of integers and as many weights, got {self.dtype} {self.shape}"
            )
        counts = self.new_ones(1, dtype=dtypes.int64).expand_as(self) if weights is None else weights
        counts = counts if weights is None or weights.dtype == dtypes.float32 else weights.double()
        length = max(self.max().item() + 1 if len(self) else 0, minlength)
        return self.new_zeros(length, dtype=counts.dtype).index_add_(0, self.long(), counts)

    @numpy_keywords
    def repeat_interleave(
        self, repeats: Sorted | int, dim: int | None = None, *, output_size: int | None = None
    ) -> Self:
        """Repeat each slice along `dim` consecutively. `repeats` is one count, or a tensor with one for each slice."""
        x = self.flatten() if dim is None else self
        axis = axis_of("repeat_interleave", dim or 0, x.ndim)
        if isinstance(repeats, Sorted):
            if repeats.dtype not in dtypes.INTEGERS or repeats.shape not in ((), (1,), (x.size(axis),)):
                raise ShapeError(f"repeat_interleave: expected 1 or {x.size(axis)} integers, got {repeats!r}")
            Refuse(ValueError, "repeat_interleave: cannot repeat {} times")(repeats < 0, repeats)
            ends = repeats.expand(x.size(axis)).cumsum(0)
            places = Arange(ends._layout.like((ends[-1].item() if len(ends) else 0,)))()
            result = x.index_select(axis, Search(right=True)(ends, places))
        elif repeats < 0:
            raise ValueError(f"repeat_interleave: cannot repeat {repeats} times")
        else:
            repeated = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
            result = repeated.clone().flatten(axis, axis + 1)
        if output_size not in (None, result.size(axis)):
            raise ShapeError(f"repeat_interleave: output_size is {output_size}, but the result has {result.size(axis)}")
        return result
