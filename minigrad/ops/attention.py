"""Scaled dot-product attention, a cache-sized tile of scores at a time.

Backward computes each tile again, so memory grows with the length of the sequence, not with its square. On the CPU
this is native code; the tiles of `kernels/attention_tiles.py` serve GPUs, float64 and the NumPy target.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..engine.mode import mode
from ..engine.node import Arg, Kept, Needs
from ..engine.op import Inputs, Op
from ..engine.operand import Operand
from ..formula.formula import Kind
from ..formula.symbol import Symbol, call
from ..kernels import kernel
from ..kernels.attention_tiles import MASK, Steps, Tile, is_in_place, tiled_layouts, tiles_of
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
_BY_ROWS, _BY_COLUMNS = Matmul(transpose_b=True), Matmul(transpose_a=True)


@lru_cache(maxsize=256)
def _formulas(causal: bool, drops: bool, modify: Fused | None, learned: tuple[int, ...] = ()) -> tuple[Fused, Fused]:
    def attention_weights(scores: Symbol, query: Symbol, offset: Symbol, *own: Symbol) -> Symbol:
        """Scores to weights: scale, mask, softmax and dropout. A query that sees no key gets zeros."""
        x = call(_SOFTMAX, [online_softmax.logits(scores, query, own, causal, modify)])
        return (dropout.function(x, *own[2:6], offset) if drops else x).to(scores.dtype)

    def attention_slopes(scores: Symbol, grad: Symbol, *rest: Symbol) -> tuple[Symbol, ...]:
        """The weights again, and from their gradient those of the scores and of the learned operands."""
        weights, own = attention_weights(scores, *rest), rest[2:]
        return weights, *online_softmax.slopes_of(weights, grad, [scores, *(own[i] for i in learned)])

    return fused(attention_weights), fused(attention_slopes)


def stacked(operands: Sequence[Operand], causal: bool) -> list[Arg]:
    """The operands, with a copy of each that a GPU would otherwise copy both forward and backward."""
    q, k, _ = operands
    return [x if is_in_place(x._layout, q._layout, k._layout, causal) else Copy()(x) for x in operands]


class Attention(Op):
    """softmax(modify(q·kᵀ · scale) + mask) · v, for operands whose batch axes are already equal.

    It takes q, k, v, the mask or True for none, the scale, the numbers of `draw_dropout`, and the further operands of
    `modify`: numbers, and tensors in the scores' shape. The mask gets no gradient; `untiled` gives it one.
    """

    causal: bool
    drops: bool
    #: An elementwise formula of the score and those operands. It goes with a bool mask, and not with `causal`.
    modify: Fused | None = None
    #: None in the forward op. In backward, the operands that get a gradient, counted from the mask.
    learned: tuple[int, ...] | None = None

    def infer(self, q: Layout, k: Layout, v: Layout, *rest: Layout) -> Layout | tuple[Layout, ...]:
        return _laid_out_like(q, v.shape[-1])

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        layouts, dtype, own = [*inputs, *outputs], inputs[0].dtype, range(MASK, len(inputs) - (len(outputs) > 1))
        stages = []
        if dtype != float64 and kernel.compiles_for(backend, {x.dtype for x in inputs}):
            kinds = [Kind.of((2,) if x.backend else (), x.dtype, not x.backend) for x in inputs[MASK : own.stop]]
            stages = online_softmax.stages(self.causal, self.drops, self.modify, tuple(kinds), self.learned)
        if stages and not stages[0].program.has_integers:
            # The results are sums, which grow in place.
            sums = [y if y.dtype == float32 and y.strides[-1] == 4 else y.like(dtype=float32) for y in outputs]
            taken = [*inputs, *sums]
            launch: Launch = attention.prepare(stages, self.causal, inputs, sums)
        else:
            tiles = list(tiles_of(inputs[0].shape[:-1], inputs[1].shape[-2], backend.tile_size, self.causal))
            widened = self._widened(dtype, len(inputs), continued=any(tile.continued for tile in tiles))
            taken = tiled_layouts(layouts, own, widened, self.causal)
            steps = Steps(backend, taken, own, self.causal, coarse=dtype == float16)  # TF32 has the digits of float16
            pieces = [Piece(position, x) for position, x in enumerate(taken) if position not in own]
            for tile in tiles:
                self._add_tile(steps, tile, *pieces)
            launch = sequence(steps.steps, list(steps.scratch.values()))
        return through_copies(backend, launch, layouts, taken, range(len(inputs)), range(len(inputs), len(layouts)))

    def _widened(self, dtype: DType, results: int, continued: bool) -> Sequence[int]:
        """The positions of the halves that must be float32 on a GPU too, given that of the first result."""
        return ()

    def _add_tile(self, steps: Steps, tile: Tile, *arrays: Piece) -> None:
        q, k, v, out = arrays
        scores = steps.by_rows("scores", tile.of_queries(q), tile.of_keys(k))
        weights = steps.narrowed("weights", scores, v.layout.dtype)
        steps.weigh(_formulas(self.causal, self.drops, self.modify)[0].prepare, self.drops, tile, [scores], [weights])
        steps.multiply(weights, tile.of_keys(v), tile.of_queries(out))

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return range(len(inputs))

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        q, k, v, *own = kept.values()
        learned = tuple([i for i, need in enumerate(needs[MASK:]) if need])
        if not mode.recording and 0 not in q.shape:
            grads = AttentionBackward(self.causal, self.drops, self.modify, learned)(q, k, v, *own, grad)
        else:  # the same gradients from ops that can be differentiated again, and that hold all the scores at once
            slopes_of = _formulas(self.causal, self.drops, self.modify, learned)[1]
            q, k, v, grad = (x._wide() for x in (q, k, v, grad))
            weights, slopes, *further = slopes_of(_BY_ROWS(q, k), _BY_ROWS(grad, v), self._queries(q), 0.0, *own)
            grads = Matmul()(slopes, k), _BY_COLUMNS(slopes, q), _BY_COLUMNS(weights, grad)
            grads = *(x.to(inputs[0].dtype) for x in grads), *further
        return [*grads[:MASK], *map(dict(zip(learned, grads[MASK:])).get, range(len(own)))]

    def untiled(self, q: Operand, k: Operand, v: Operand, *own: Arg) -> tuple[Arg, Arg]:
        """The result and the weights, from separately recorded ops."""
        scores = _BY_ROWS(q._wide(), k._wide())
        weights = _formulas(self.causal, self.drops, self.modify)[0](scores, self._queries(q), 0.0, *own).to(v.dtype)
        return Matmul()(weights, v), weights

    def _queries(self, q: Operand) -> Operand | float:
        return Arange(q._layout.like((q.shape[-2], 1), float32))() if self.causal else 0.0


class AttentionBackward(Attention):
    """The gradients of q, k, v and the learned operands, from `Attention`'s arguments and then that of its result."""

    learned: tuple[int, ...] = ()

    def infer(self, q: Layout, k: Layout, v: Layout, *own: Layout) -> tuple[Layout, ...]:
        return *(_laid_out_like(x, x.shape[-1]) for x in (q, k, v)), *(own[i].like() for i in self.learned)

    def _widened(self, dtype: DType, results: int, continued: bool) -> Sequence[int]:
        q, k, (dq, dk, dv) = 0, 1, range(results, results + 3)
        # The slopes of the scores may be too large for float16 where the gradients are not. And no half sums up tiles.
        return [q, k, dq, dk] * (dtype == float16) + [dk, dv] * continued

    def _add_tile(self, steps: Steps, tile: Tile, *arrays: Piece) -> None:
        q, k, v, grad, dq, dk, dv, *further = arrays
        queries, keys, upstream = tile.of_queries(q), tile.of_keys(k), tile.of_queries(grad)
        scores, grads = steps.by_rows("scores", queries, keys), steps.by_rows("grads", upstream, tile.of_keys(v))
        weights = steps.narrowed("weights", scores, grad.layout.dtype)
        slopes = steps.narrowed("slopes", grads, k.layout.dtype)
        formula = _formulas(self.causal, self.drops, self.modify, self.learned)[1]
        steps.weigh(
            formula.prepare, self.drops, tile, [scores, grads], [weights, slopes, *map(tile.of_scores, further)]
        )
        steps.multiply(weights.viewed(np.matrix_transpose), upstream, tile.of_keys(dv), tile.continued)
        steps.multiply(slopes.viewed(np.matrix_transpose), queries, tile.of_keys(dk), tile.continued)
        steps.multiply(slopes, keys, tile.of_queries(dq))


def _laid_out_like(x: Layout, width: int) -> Layout:
    """So that undoing the split into heads is a view and not a copy."""
    last = x.ndim - 1
    return x.like((*x.shape[:-1], width), order=[*(axis for axis in x.order if axis != last), last])
