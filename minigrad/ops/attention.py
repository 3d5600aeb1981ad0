"""Scaled dot-product attention, a cache-sized tile of scores at a time.

Backward computes each tile again, so memory grows with the length of the sequence, not with its square. On the CPU
this is native code; the loops here serve GPUs, float64 and the NumPy target.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

from ..backend.arrays import Array, Backend, Launch, Layout, Shape
from ..backend.devices import layout_of
from ..backend.dtypes import HALVES, float32, float64
from ..backend.jobs import sequence
from ..formula.derive import gradients
from ..formula.symbol import Symbol, call
from ..kernels import attention, kernel
from . import online_softmax
from .fused import Fused, fused
from .indexing import Arange
from .layers import dropout, softmax_primitive
from .matmul import Matmul
from .op import Inputs, Op, mode
from .operand import Kept, Needs, Operand
from .shape import Grads, copier

_SOFTMAX = softmax_primitive(allow_empty=True)
_BY_ROWS = Matmul(transpose_b=True)
_MASK = 3  # its place among the arguments


@cache
def _formulas(causal: bool, drops: bool) -> tuple[Fused, Fused]:
    def attention_weights(scores: Symbol, query: Symbol, offset: Symbol, mask: Symbol, *numbers: Symbol) -> Symbol:
        """Scores to weights: scale, mask, softmax and dropout. A query that sees no key gets zeros."""
        scale, *keys = numbers
        x = call(_SOFTMAX, [online_softmax.logits(scores, query, mask, scale, causal)])
        return (dropout.function(x, *keys, offset) if drops else x).to(scores.dtype)

    def attention_slopes(scores: Symbol, grad: Symbol, *rest: Symbol) -> tuple[Symbol, Symbol]:
        """The weights again, and the gradient of the scores from that of the weights."""
        weights = attention_weights(scores, *rest)
        (slopes,) = gradients([weights], [grad], [scores])
        assert slopes is not None
        return weights, slopes.to(scores.dtype)

    return fused(attention_weights), fused(attention_slopes)


class _Tile(NamedTuple):
    queries: tuple[Any, ...]  # the index of its rows in q, and in the mask
    keys: tuple[Any, ...]  # the index of its matrices in k and v
    settings: tuple[Any, ...]  # the formulas' arguments from `query` to `mask`
    continued: bool  # whether an earlier tile had the same keys


class Attention(Op):
    """softmax(q·kᵀ · scale + mask) · v, for operands whose batch axes are already equal.

    It takes q, k, v, the mask or True for none, the scale, and the numbers of `draw_dropout`. The mask gets no
    gradient; `untiled` gives it one.
    """

    causal: bool
    drops: bool

    def infer(self, q: Layout, k: Layout, v: Layout, *rest: Layout) -> Layout | tuple[Layout, ...]:
        return _laid_out_like(q, v.shape[-1])

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        layouts, dtype, mask = [*inputs, *outputs], inputs[0].dtype, inputs[_MASK]
        if dtype != float64 and kernel.compiles_for(backend, (dtype, mask.dtype)):
            stages = online_softmax.stages(
                self.causal, self.drops, mask.dtype if mask.backend else None, len(outputs) > 1
            )
            # The results are sums, which grow in place.
            sums = [y if y.dtype == float32 and y.strides[-1] == 4 else y.like(dtype=float32) for y in outputs]
            launch: Launch = attention.prepare(stages, self.causal, inputs, sums)
            return _through_copies(backend, launch, layouts, [*inputs, *sums], len(inputs))
        if backend.multiplies_halves or dtype not in HALVES:
            return self._tiled(backend)
        # This device has no products for halves, so the tiles work on float32 copies and scores are not rounded.
        wide = [x.like(dtype=float32) if x.dtype in HALVES and i != _MASK else x for i, x in enumerate(layouts)]
        return _through_copies(backend, self._tiled(backend), layouts, wide, len(inputs))

    def _tiled(self, backend: Backend) -> Launch:
        weigh = _in_place(_formulas(self.causal, self.drops)[0], backend, 1)

        def launch(arrays: tuple[Array, ...]) -> None:
            q, k, v, mask, *numbers, out = arrays
            for tile in self._tiles(backend, q.shape[:-1], k.shape[-2], mask):
                weights = _by_rows(backend, q[tile.queries], k[tile.keys])
                weigh(weights, *tile.settings, *numbers)
                backend.matmul(weights, v[tile.keys], out[tile.queries])

        return launch

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return range(len(inputs))

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        q, k, v, *rest = kept.values()
        if not mode.recording and 0 not in q.shape:
            return [*AttentionBackward(self.causal, self.drops)(q, k, v, *rest, grad), *[None] * len(rest)]
        # The same gradients from ops that can be differentiated again, and that hold all the scores at once.
        slopes_of = _formulas(self.causal, self.drops)[1]
        weights, slopes = slopes_of(_BY_ROWS(q, k), _BY_ROWS(grad, v), self._queries(q), 0.0, *rest)
        by_columns = Matmul(transpose_a=True)
        return [Matmul()(slopes, k), by_columns(slopes, q), by_columns(weights, grad), *[None] * len(rest)]

    def untiled(self, q: Operand, k: Operand, v: Operand, *rest: Any) -> tuple[Any, Any]:
        """The result and the weights, from separately recorded ops."""
        weights = _formulas(self.causal, self.drops)[0](_BY_ROWS(q, k), self._queries(q), 0.0, *rest)
        return Matmul()(weights, v), weights

    def _queries(self, q: Operand) -> Operand | float:
        return Arange(q._layout.like((q.shape[-2], 1), float32))() if self.causal else 0.0

    def _tiles(self, backend: Backend, rows: Shape, width: int, mask: Any) -> Iterator[_Tile]:
        """Consecutive runs of the rows of scores, so that dropout's positions do not depend on the tiling."""
        if mask is not True:
            mask = backend.xp.broadcast_to(mask, (*rows, width))
        axis, size = len(rows) - 1, max(width, 1)
        while axis > 0 and 0 < size * rows[axis] <= backend.tile_size:
            axis, size = axis - 1, size * rows[axis]
        step, offset, within_matrix = max(1, backend.tile_size // size), 0, axis == len(rows) - 1
        for *outer, start in itertools.product(*map(range, rows[:axis]), range(0, rows[axis], step)):
            stop = min(start + step, rows[axis])
            index, queries = (*outer, slice(start, stop)), (start, stop) if within_matrix else (0, rows[-1])
            numbers = backend.xp.arange(*queries, dtype=float32).reshape(-1, 1) if self.causal else 0.0
            settings = numbers, float(offset % (1 << 32)), mask if mask is True else mask[index]
            yield _Tile(index, index[: len(rows) - 1], settings, within_matrix and start > 0)
            offset += (stop - start) * size


class AttentionBackward(Attention):
    """The gradients of q, k and v, from `Attention`'s arguments and then that of its result."""

    def infer(self, q: Layout, k: Layout, v: Layout, *rest: Layout) -> tuple[Layout, ...]:
        return tuple(_laid_out_like(x, x.shape[-1]) for x in (q, k, v))

    def _tiled(self, backend: Backend) -> Launch:
        weigh = _in_place(_formulas(self.causal, self.drops)[1], backend, 2)

        def launch(arrays: tuple[Array, ...]) -> None:
            q, k, v, mask, *numbers, grad, dq, dk, dv = arrays
            for tile in self._tiles(backend, q.shape[:-1], k.shape[-2], mask):
                queries, keys, upstream = q[tile.queries], k[tile.keys], grad[tile.queries]
                weights, slopes = _by_rows(backend, queries, keys), _by_rows(backend, upstream, v[tile.keys])
                weigh(weights, slopes, *tile.settings, *numbers)
                backend.matmul(weights.swapaxes(-1, -2), upstream, dv[tile.keys], tile.continued)
                backend.matmul(slopes.swapaxes(-1, -2), queries, dk[tile.keys], tile.continued)
                backend.matmul(slopes, keys, dq[tile.queries])

        return launch


def _through_copies(
    backend: Backend, launch: Launch, given: Sequence[Layout], taken: Sequence[Layout], reads: int
) -> Launch:
    """A launch for the layouts `given`, from one for those `taken`. The first `reads` of them are its inputs."""
    differ = [position for position, x in enumerate(given) if x is not taken[position]]
    places = [~differ.index(position) if position in differ else position for position in range(len(given))]
    before = [(copier(backend, given[i], taken[i]), (i, places[i])) for i in differ if i < reads and given[i].size]
    after = [(copier(backend, taken[i], given[i]), (places[i], i)) for i in differ if i >= reads and given[i].size]
    return sequence([*before, (launch, places), *after], [taken[i] for i in differ]) if differ else launch


def _in_place(op: Fused, backend: Backend, count: int) -> Callable[..., object]:
    """Runs a formula on a tile's arrays, with the results stored in the first `count` of them."""

    @cache
    def prepared(*inputs: Layout) -> Launch:
        return op.prepare(backend, inputs, inputs[:count])

    return lambda *arrays: prepared(*map(layout_of, arrays))((*arrays, *arrays[:count]))


def _by_rows(backend: Backend, a: Array, b: Array) -> Array:
    out = backend.allocator((*a.shape[:-1], b.shape[-2]), a.dtype)()
    backend.matmul(a, b.swapaxes(-1, -2), out)
    return out


def _laid_out_like(x: Layout, width: int) -> Layout:
    """So that undoing the split into heads is a view and not a copy."""
    last = x.ndim - 1
    return x.like((*x.shape[:-1], width), order=[*(axis for axis in x.order if axis != last), last])
