"""Scaled dot-product attention, a cache-sized tile of scores at a time.

Backward computes each tile again, so memory grows with the length of the sequence, not with its square.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..backend.arrays import Array, Backend, Shape
from ..backend.devices import backend_for, common_backend
from ..backend.dtypes import DType, bool_, compute_dtype, float32
from ..kernels import layout
from .arithmetic import where
from .derive import gradients
from .dropout import Dropout
from .functor import Functor
from .matmul import Matmul
from .op import Op, Operand
from .rows import Softmax
from .shape import copy_of, swap_axes


class AttentionWeights(Functor):
    """Scores to weights: scale, mask, softmax and dropout. A query that sees no key gets zeros."""

    def __init__(self, causal: bool, dropout: bool) -> None:
        self.causal, self.dropout = causal, dropout

    def forward(self, scores: Any, scale: Any, mask: Any, query: Any, *dropout: Any) -> Any:
        scores = scores * scale
        if self.causal:
            scores = where(scores._leaf("column") <= query, scores, -math.inf)
        scores = where(mask, scores, -math.inf) if mask.dtype == bool_ else scores + mask
        weights = Softmax(allow_empty=True)(scores)
        return Dropout()(weights, *dropout) if self.dropout else weights

    def _result_dtype(self, promoted: DType, args: Sequence[Any]) -> DType:
        return args[0].dtype


class AttentionGradient(AttentionWeights):
    """The weights again, and the gradient of the scores from that of the weights."""

    _several = True

    def forward(self, scores: Any, grad: Any, *rest: Any) -> Any:
        weights = super().forward(scores, *rest)
        return weights.to(scores.dtype), gradients([weights], [grad], [scores])[0].to(scores.dtype)


class _Tile(NamedTuple):
    queries: tuple[Any, ...]  # the index of its rows in q, and in the mask
    keys: tuple[Any, ...]  # the index of its matrices in k and v
    settings: tuple[Any, ...]  # `AttentionWeights`'s arguments after the scores
    continued: bool  # whether an earlier tile had the same keys


class Attention(Op):
    """softmax(q·kᵀ · scale + mask) · v, for operands whose batch axes are already equal.

    The mask is an array, or True for none. It gets no gradient; `untiled` gives it one.
    """

    def __init__(self, scale: float, causal: bool, dropout: tuple[float, ...]) -> None:
        self.scale, self.dropout = scale, dropout
        self.switches = causal, dropout[0] > 0

    def forward(self, q: Array, k: Array, v: Array, mask: Any) -> Array:
        self.backend = backend = common_backend("attention", q, k, v, *([] if mask is True else [mask]))
        dtype = q.dtype
        q, k, v = self._widened(q, k, v)
        out = _empty_like(backend, q, v.shape[-1])
        for tile in self._tiles(q.shape[:-1], k.shape[-2], mask):
            weights = self._product(q[tile.queries], k[tile.keys])
            AttentionWeights(*self.switches)._update(1, weights, *tile.settings)
            backend.matmul(weights, v[tile.keys], out[tile.queries])
        return out if out.dtype == dtype else backend.cast(out, dtype)

    def keeps(self, needs: tuple[bool, ...]) -> Sequence[int]:
        return range(4)

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        q, k, v, mask = kept.values()
        if isinstance(grad, Operand) or 0 in q.shape:
            return self._backward_whole(grad, q, k, v, mask)
        backend, dtype = self.backend, q.dtype
        q, k, v, grad = self._widened(q, k, v, grad)
        dq, dk, dv = (_empty_like(backend, x, x.shape[-1]) for x in (q, k, v))
        for tile in self._tiles(q.shape[:-1], k.shape[-2], mask):
            weights = self._product(q[tile.queries], k[tile.keys])
            slopes = self._product(grad[tile.queries], v[tile.keys])
            AttentionGradient(*self.switches)._update(2, weights, slopes, *tile.settings)
            backend.matmul(weights.swapaxes(-1, -2), grad[tile.queries], dv[tile.keys], tile.continued)
            backend.matmul(slopes.swapaxes(-1, -2), q[tile.queries], dk[tile.keys], tile.continued)
            backend.matmul(slopes, k[tile.keys], dq[tile.queries])
        return [*(x if x.dtype == dtype else backend.cast(x, dtype) for x in (dq, dk, dv)), None]

    def untiled(self, q: Any, k: Any, v: Any, mask: Any) -> tuple[Any, Any]:
        """The result and the weights, from separately recorded ops that hold all the scores at once."""
        self.backend = backend_for(q.device)
        settings = self._settings(mask, range(q.shape[-2]), 0)
        weights = AttentionWeights(*self.switches)(Matmul()(q, swap_axes(k)), *settings)
        return Matmul()(weights, v), weights

    def _backward_whole(self, grad: Any, q: Any, k: Any, v: Any, mask: Any) -> Sequence[Any]:
        """The same gradients from ops that the tape can record."""
        scores, upstream = Matmul()(q, swap_axes(k)), Matmul()(grad, swap_axes(v))
        settings = self._settings(mask, range(q.shape[-2]), 0)
        weights, slopes = AttentionGradient(*self.switches)(scores, upstream, *settings)
        return [Matmul()(slopes, k), Matmul()(swap_axes(slopes), q), Matmul()(swap_axes(weights), grad), None]

    def _widened(self, *arrays: Array) -> Sequence[Array]:
        """Halves as float32 on a device that has no products for them, so that scores are not rounded."""
        dtype = compute_dtype(arrays[0].dtype)
        if self.backend.multiplies_halves or dtype == arrays[0].dtype:
            return arrays
        return [copy_of(x, dtype) for x in arrays]

    def _product(self, a: Array, b: Array) -> Array:
        out = self.backend.xp.empty((*a.shape[:-1], b.shape[-2]), a.dtype)
        self.backend.matmul(a, b.swapaxes(-1, -2), out)
        return out

    def _settings(self, mask: Any, queries: range, offset: int) -> tuple[Any, ...]:
        numbers = 0.0
        if self.switches[0]:
            numbers = self.backend.xp.arange(queries.start, queries.stop, dtype=float32).reshape(-1, 1)
        return self.scale, mask, numbers, *self.dropout, float(offset % (1 << 32))

    def _tiles(self, rows: Shape, width: int, mask: Any) -> Iterator[_Tile]:
        """Consecutive runs of the rows of scores, so that dropout's positions do not depend on the tiling."""
        if mask is not True:
            mask = self.backend.xp.broadcast_to(mask, (*rows, width))
        axis, size = len(rows) - 1, max(width, 1)
        while axis > 0 and 0 < size * rows[axis] <= self.backend.tile_size:
            axis, size = axis - 1, size * rows[axis]
        step, offset, within_matrix = max(1, self.backend.tile_size // size), 0, axis == len(rows) - 1
        for *outer, start in itertools.product(*map(range, rows[:axis]), range(0, rows[axis], step)):
            stop = min(start + step, rows[axis])
            index = (*outer, slice(start, stop))
            queries = range(start, stop) if within_matrix else range(rows[-1])
            settings = self._settings(mask if mask is True else mask[index], queries, offset)
            yield _Tile(index, index[: len(rows) - 1], settings, within_matrix and start > 0)
            offset += (stop - start) * size


def _empty_like(backend: Backend, x: Array, width: int) -> Array:
    """Laid out like `x`, so that undoing the split into heads is a view and not a copy."""
    order = sorted(range(x.ndim - 1), key=lambda axis: -abs(x.strides[axis]) or -math.inf)
    return layout.empty(backend.xp, (*x.shape[:-1], width), x.dtype, [*order, x.ndim - 1])
