"""Scaled dot-product attention, a cache-sized tile of scores at a time.

Backward computes each tile again, so memory grows with the length of the sequence, not with its square. On the CPU
this is native code; the tiles of `kernels/attention_tiles.py` serve GPUs, float64 and the NumPy target.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ..engine.mode import mode
from ..engine.node import Arg, Kept, Needs
from ..engine.op import Inputs, Op
from ..engine.operand import Operand
from ..formula.derive import gradients
from ..formula.symbol import Symbol, call
from ..kernels import kernel
from ..kernels.attention_tiles import MASK, REST, Steps, Tile, is_in_place, tiled_layouts, tiles_of
from ..kernels.copies import through_copies
from ..kernels.cpu import attention
from ..runtime.arrays import Backend, Launch, Layout
from ..runtime.dtypes import DType, float16, float32, float64
from ..runtime.jobs import Piece, sequence
from . import online_softmax
from .fused import Fused, fused
from .indexing import Arange
from .layers import dropout, softmax_primitive
from .matmul import Matmul
from .shape import Copy, Grads

_SOFTMAX = softmax_primitive(allow_empty=True)
_BY_ROWS = Matmul(transpose_b=True)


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


def stacked(q: Operand, k: Operand, v: Operand) -> list[Arg]:
    """The operands, with a copy of each that a GPU would otherwise copy both forward and backward."""
    return [x if is_in_place(x._layout, q._layout, k._layout) else Copy()(x) for x in (q, k, v)]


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
        layouts, dtype, mask = [*inputs, *outputs], inputs[0].dtype, inputs[MASK]
        if dtype != float64 and kernel.compiles_for(backend, (dtype, mask.dtype)):
            stages = online_softmax.stages(
                self.causal, self.drops, mask.dtype if mask.backend else None, len(outputs) > 1
            )
            # The results are sums, which grow in place.
            sums = [y if y.dtype == float32 and y.strides[-1] == 4 else y.like(dtype=float32) for y in outputs]
            taken = [*inputs, *sums]
            launch: Launch = attention.prepare(stages, self.causal, inputs, sums)
        else:
            tiles = list(tiles_of(inputs[0].shape[:-1], inputs[1].shape[-2], backend.tile_size))
            taken = tiled_layouts(layouts, self._widened(dtype, continued=any(tile.continued for tile in tiles)))
            steps = Steps(backend, taken, self.causal, coarse=dtype == float16)  # TF32 has the digits of float16
            pieces = [Piece(position, x) for position, x in enumerate(taken)]
            for tile in tiles:
                self._add_tile(steps, tile, *pieces[:MASK], *pieces[REST:])
            launch = sequence(steps.steps, list(steps.scratch.values()))
        return through_copies(backend, launch, layouts, taken, range(len(inputs)), range(len(inputs), len(layouts)))

    def _widened(self, dtype: DType, continued: bool) -> Sequence[int]:
        """The positions of the halves that must be float32 on a GPU too."""
        return ()

    def _add_tile(self, steps: Steps, tile: Tile, *arrays: Piece) -> None:
        q, k, v, out = arrays
        scores = steps.by_rows("scores", q.at(tile.queries), k.at(tile.keys))
        weights = steps.narrowed("weights", scores, v.layout.dtype)
        steps.weigh(_formulas(self.causal, self.drops)[0].prepare, tile, [scores], [weights])
        steps.multiply(weights, v.at(tile.keys), out.at(tile.queries))

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return range(len(inputs))

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        q, k, v, *rest = kept.values()
        if not mode.recording and 0 not in q.shape:
            return [*AttentionBackward(self.causal, self.drops)(q, k, v, *rest, grad), *[None] * len(rest)]
        # The same gradients from ops that can be differentiated again, and that hold all the scores at once.
        slopes_of, by_columns = _formulas(self.causal, self.drops)[1], Matmul(transpose_a=True)
        q, k, v, grad = (x._wide() for x in (q, k, v, grad))
        weights, slopes = slopes_of(_BY_ROWS(q, k), _BY_ROWS(grad, v), self._queries(q), 0.0, *rest)
        grads = Matmul()(slopes, k), by_columns(slopes, q), by_columns(weights, grad)
        return [*(x.to(inputs[0].dtype) for x in grads), *[None] * len(rest)]

    def untiled(self, q: Operand, k: Operand, v: Operand, *rest: Arg) -> tuple[Arg, Arg]:
        """The result and the weights, from separately recorded ops."""
        scores = _BY_ROWS(q._wide(), k._wide())
        weights = _formulas(self.causal, self.drops)[0](scores, self._queries(q), 0.0, *rest).to(v.dtype)
        return Matmul()(weights, v), weights

    def _queries(self, q: Operand) -> Operand | float:
        return Arange(q._layout.like((q.shape[-2], 1), float32))() if self.causal else 0.0


class AttentionBackward(Attention):
    """The gradients of q, k and v, from `Attention`'s arguments and then that of its result."""

    def infer(self, q: Layout, k: Layout, v: Layout, *rest: Layout) -> tuple[Layout, ...]:
        return tuple(_laid_out_like(x, x.shape[-1]) for x in (q, k, v))

    def _widened(self, dtype: DType, continued: bool) -> Sequence[int]:
        q, k, (dq, dk, dv) = 0, 1, range(REST + 1, REST + 4)
        # The slopes of the scores may be too large for float16 where the gradients are not. And no half sums up tiles.
        return [q, k, dq, dk] * (dtype == float16) + [dk, dv] * continued

    def _add_tile(self, steps: Steps, tile: Tile, *arrays: Piece) -> None:
        q, k, v, grad, dq, dk, dv = arrays
        queries, keys, upstream = q.at(tile.queries), k.at(tile.keys), grad.at(tile.queries)
        scores, grads = steps.by_rows("scores", queries, keys), steps.by_rows("grads", upstream, v.at(tile.keys))
        weights = steps.narrowed("weights", scores, grad.layout.dtype)
        slopes = steps.narrowed("slopes", grads, k.layout.dtype)
        steps.weigh(_formulas(self.causal, self.drops)[1].prepare, tile, [scores, grads], [weights, slopes])
        steps.multiply(weights.viewed(np.matrix_transpose), upstream, dv.at(tile.keys), tile.continued)
        steps.multiply(slopes.viewed(np.matrix_transpose), queries, dk.at(tile.keys), tile.continued)
        steps.multiply(slopes, keys, dq.at(tile.queries))


def _laid_out_like(x: Layout, width: int) -> Layout:
    """So that undoing the split into heads is a view and not a copy."""
    last = x.ndim - 1
    return x.like((*x.shape[:-1], width), order=[*(axis for axis in x.order if axis != last), last])
