"""Scaled dot-product attention, a cache-sized tile of scores at a time.

Backward computes each tile again, so memory grows with the length of the sequence, not with its square. On the CPU
this is native code; the tiles here serve GPUs, float64 and the NumPy target.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ..backend.arrays import NUMBER_LAYOUTS, Backend, Launch, Layout, Shape, dense
from ..backend.cuda import CudaBackend
from ..backend.dtypes import HALVES, DType, compute_dtype, float16, float32, float64
from ..backend.jobs import Piece, Step, sequence
from ..formula.derive import gradients
from ..formula.symbol import Symbol, call
from ..kernels import attention, cuda_product, kernel
from . import online_softmax
from .fused import Fused, fused
from .indexing import Arange
from .layers import dropout, softmax_primitive
from .matmul import Matmul, by_cublas
from .op import Inputs, Op, mode
from .operand import Kept, Needs, Operand
from .shape import Copy, Grads, through_copies

_SOFTMAX = softmax_primitive(allow_empty=True)
_BY_ROWS = Matmul(transpose_b=True)
# The places of the mask, of the numbers after it, and of the other arrays: those of backward, and the results.
_MASK, _NUMBERS, _REST = 3, range(4, 9), 9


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
    queries: tuple[int | slice, ...]  # the index of its rows in q, and in the mask
    keys: tuple[int | slice, ...]  # the index of its matrices in k and v
    rows: slice  # within one matrix of q
    offset: int  # how many scores come before it
    continued: bool  # whether an earlier tile had the same keys


def _tiles(rows: Shape, width: int, most: int) -> Iterator[_Tile]:
    """Consecutive runs of the rows of scores, so that dropout's positions do not depend on the tiling."""
    axis, size = len(rows) - 1, max(width, 1)
    while axis > 0 and 0 < size * rows[axis] <= most:
        axis, size = axis - 1, size * rows[axis]
    step, offset, within_matrix = max(1, most // size), 0, axis == len(rows) - 1
    for *outer, start in itertools.product(*map(range, rows[:axis]), range(0, rows[axis], step)):
        stop = min(start + step, rows[axis])
        index: tuple[int | slice, ...] = (*outer, slice(start, stop))
        queries = slice(start, stop) if within_matrix else slice(None)
        yield _Tile(index, index[: len(rows) - 1], queries, offset, within_matrix and start > 0)
        offset += (stop - start) * size


class _Steps:
    """Collects the launches for all tiles, which share their scratch memory."""

    def __init__(self, backend: Backend, layouts: Sequence[Layout], causal: bool, coarse: bool) -> None:
        self.backend, self.layouts, self.causal, self.coarse = backend, layouts, causal, coarse
        self.steps: list[Step] = []
        self.scratch = {"positions": dense((layouts[0].shape[-2], 1), float32, backend)} if causal else {}
        if causal:
            self.steps.append(
                (Arange(self.scratch["positions"]).prepare(backend, (), (self.scratch["positions"],)), [-1])
            )
        self.product, self.kernel = cache(self._product), cache(lambda op, *layouts: op.prepare(backend, *layouts))

    def buffer(self, name: str, shape: Shape, dtype: DType) -> Piece:
        """The first tile, which is the largest, gives it its size."""
        layout = dense(shape, dtype, self.backend)
        self.scratch.setdefault(name, layout)
        return Piece(~list(self.scratch).index(name), layout)

    def narrowed(self, name: str, scores: Piece, dtype: DType) -> Piece:
        """Where a kernel leaves what it makes of some scores, for a product in `dtype`."""
        return scores if dtype == scores.layout.dtype else self.buffer(name, scores.layout.shape, dtype)

    def _product(self, a: Layout, b: Layout, out: Layout, accumulate: bool) -> Launch:
        backend = self.backend
        if isinstance(backend, CudaBackend):
            return by_cublas(backend, a, b, out, accumulate, self.coarse)
        return lambda arrays: backend.matmul(arrays[0], arrays[1], arrays[2], accumulate)

    def multiply(self, a: Piece, b: Piece, out: Piece, accumulate: bool = False) -> None:
        self.steps.append((self.product(a.layout, b.layout, out.layout, accumulate), (a, b, out)))

    def by_rows(self, name: str, a: Piece, b: Piece) -> Piece:
        """a · bᵀ, never in halves."""
        out = self.buffer(name, (*a.layout.shape[:-1], b.layout.shape[-2]), compute_dtype(a.layout.dtype))
        self.multiply(a, b.viewed(np.matrix_transpose), out)
        return out

    def weigh(self, op: Fused, tile: _Tile, scores: Sequence[Piece], outs: Sequence[Piece]) -> None:
        """Run one of `_formulas`."""
        q, k, _, mask = self.layouts[: _MASK + 1]
        whole = (*q.shape[:-1], k.shape[-2])
        args: list[Piece | int | float] = [*scores, 0.0, float(tile.offset % (1 << 32)), _MASK, *_NUMBERS]
        if self.causal:
            args[len(scores)] = Piece(-1, self.scratch["positions"]).at([tile.rows])
        if mask.backend:
            args[len(scores) + 2] = Piece(_MASK, mask).viewed(lambda x: np.broadcast_to(x, whole)).at(tile.queries)
        inputs = tuple(
            x.layout if isinstance(x, Piece) else self.layouts[x] if isinstance(x, int) else NUMBER_LAYOUTS[float]
            for x in args
        )
        self.steps.append((self.kernel(op, inputs, tuple(y.layout for y in outs)), (*args, *outs)))


def _work(q: Layout, k: Layout) -> int:
    """The multiplications of one of a tile's products on a GPU."""
    return min(math.prod(q.shape[:-1]) * k.shape[-2], CudaBackend.tile_size) * q.shape[-1]


def stacked(q: Operand, k: Operand, v: Operand) -> list[Any]:
    """The operands, with a copy of each that a GPU would otherwise copy both forward and backward."""
    if not isinstance(q._backend, CudaBackend):
        return [q, k, v]
    return [x if cuda_product.suits(x._layout, _work(q._layout, k._layout)) else Copy()(x) for x in (q, k, v)]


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
            taken = [*inputs, *sums]
            launch: Launch = attention.prepare(stages, self.causal, inputs, sums)
        else:
            tiles = list(_tiles(inputs[0].shape[:-1], inputs[1].shape[-2], backend.tile_size))
            taken = self._taken(backend, layouts, continued=any(tile.continued for tile in tiles))
            # TF32 has the digits of float16.
            steps, pieces = (
                _Steps(backend, taken, self.causal, dtype == float16),
                [*map(Piece, itertools.count(), taken)],
            )
            for tile in tiles:
                self._add_tile(steps, tile, *pieces[:_MASK], *pieces[_REST:])
            launch = sequence(steps.steps, list(steps.scratch.values()))
        return through_copies(backend, launch, layouts, taken, range(len(inputs)), range(len(inputs), len(layouts)))

    def _taken(self, backend: Backend, layouts: Sequence[Layout], continued: bool) -> list[Layout]:
        """The layouts that the tiles work on. NumPy has no products for halves, and cuBLAS not for all strides."""
        taken, work, on_gpu = list(layouts), _work(*layouts[:2]), isinstance(backend, CudaBackend)
        for position in (*range(_MASK), *range(_REST, len(layouts))):
            x = layouts[position]
            if x.dtype in HALVES and (not on_gpu or position in self._widened(x.dtype, continued)):
                taken[position] = x.like(dtype=float32)
            elif on_gpu and not cuda_product.suits(x, work):
                taken[position] = x.like()
        return taken

    def _widened(self, dtype: DType, continued: bool) -> Sequence[int]:
        """The positions of the halves that must be float32 on a GPU too."""
        return ()

    def _add_tile(self, steps: _Steps, tile: _Tile, *arrays: Piece) -> None:
        q, k, v, out = arrays
        scores = steps.by_rows("scores", q.at(tile.queries), k.at(tile.keys))
        weights = steps.narrowed("weights", scores, v.layout.dtype)
        steps.weigh(_formulas(self.causal, self.drops)[0], tile, [scores], [weights])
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

    def untiled(self, q: Operand, k: Operand, v: Operand, *rest: Any) -> tuple[Any, Any]:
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
        q, k, (dq, dk, dv) = 0, 1, range(_REST + 1, _REST + 4)
        # The slopes of the scores may be too large for float16 where the gradients are not. And no half sums up tiles.
        return [q, k, dq, dk] * (dtype == float16) + [dk, dv] * continued

    def _add_tile(self, steps: _Steps, tile: _Tile, *arrays: Piece) -> None:
        q, k, v, grad, dq, dk, dv = arrays
        queries, keys, upstream = q.at(tile.queries), k.at(tile.keys), grad.at(tile.queries)
        scores, grads = steps.by_rows("scores", queries, keys), steps.by_rows("grads", upstream, v.at(tile.keys))
        weights = steps.narrowed("weights", scores, grad.layout.dtype)
        slopes = steps.narrowed("slopes", grads, k.layout.dtype)
        steps.weigh(_formulas(self.causal, self.drops)[1], tile, [scores, grads], [weights, slopes])
        steps.multiply(weights.viewed(np.matrix_transpose), upstream, dv.at(tile.keys), tile.continued)
        steps.multiply(slopes.viewed(np.matrix_transpose), queries, dk.at(tile.keys), tile.continued)
        steps.multiply(slopes, keys, dq.at(tile.queries))


def _laid_out_like(x: Layout, width: int) -> Layout:
    """So that undoing the split into heads is a view and not a copy."""
    last = x.ndim - 1
    return x.like((*x.shape[:-1], width), order=[*(axis for axis in x.order if axis != last), last])
