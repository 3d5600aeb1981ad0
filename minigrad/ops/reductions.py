"""Sums, means and maxima over any axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..backend.dtypes import FLOATS, DType, compute_dtype, int64
from .arithmetic import where
from .functor import Functor
from .op import DTypeError, ShapeError, axes_of
from .shape import Cast, Permute, Reshape, SumTo

if TYPE_CHECKING:
    from .value import Value


class RowSum(Functor):
    """The sum along the last axis, which is kept."""

    _primitive, _reduces = "sum", True

    def _pullback(self, grad: Any, args: Sequence[Any], out: Any) -> Sequence[Any]:
        return [grad]

    def _result_dtype(self, promoted: DType, args: Sequence[Any]) -> DType:
        return promoted if promoted in FLOATS else int64


class RowMean(Functor):
    """The mean along the last axis, which is kept."""

    _reduces = True

    def forward(self, x: Any) -> Value:
        return RowSum()(x) / x._leaf("columns")


class RowMax(Functor):
    """The maximum along the last axis, which is kept. Ties share the gradient."""

    _primitive, _reduces, _takes_integers = "max", True, True

    def _pullback(self, grad: Any, args: Sequence[Any], out: Any) -> Sequence[Any]:
        chosen = (args[0] == out) | args[0].isnan()
        return [where(chosen, grad / RowSum()(where(chosen, 1.0, 0.0)), 0)]


def reduce(name: str, x: Any, dim: int | Sequence[int] | None, keepdim: bool) -> Any:
    """The "sum", "mean" or "amax" of a tensor over `dim`."""
    axes = axes_of(name, dim, x.ndim)
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    others = [axis for axis in range(x.ndim) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    shape = kept if keepdim else tuple(x.shape[axis] for axis in others)
    if name == "sum":
        return SumTo(kept, shape)(x if x.dtype in FLOATS else Cast(int64)(x))
    if name == "mean":
        if x.dtype not in FLOATS:
            raise DTypeError(f"mean: expected a floating-point tensor, got {x.dtype}; call .float() first")
        return (SumTo(kept, shape)(x.to(compute_dtype(x.dtype))) / count).to(x.dtype)
    if count == 0:
        raise ShapeError(f"{name}: cannot reduce an empty axis of shape {x.shape}")
    rows = Reshape((math.prod(kept), count))(Permute((*others, *axes))(x))
    return Reshape(shape)(RowMax()(rows))
