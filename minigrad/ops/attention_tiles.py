"""Attention where it is not one native job: the launches of products and kernels, tile by tile."""

import itertools
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import NUMBER_LAYOUTS, Backend, Launch, Layout, Shape, dense
from ..runtime.cuda import CudaBackend
from ..runtime.dtypes import DType, compute_dtype, float32
from ..runtime.jobs import Dispatch, Piece
from .fused import Fused
from .indexing import Arange
from .matmul import by_cublas

#: After q, k and v come the places of the mask, of the numbers, and of the rest: backward's gradient, and the results.
MASK, NUMBERS, REST = 3, range(4, 9), 9


class Tile(NamedTuple):
    """A run of rows of the scores."""

    queries: tuple[int | slice, ...]  # the index of its rows in q, and in the mask
    keys: tuple[int | slice, ...]  # the index of its matrices in k and v
    rows: slice  # within one matrix of q
    offset: int  # how many scores come before it
    continued: bool  # whether an earlier tile had the same keys


def tiles_of(rows: Shape, width: int, most: int) -> Iterator[Tile]:
    """Consecutive runs of the rows of scores, so that dropout's positions do not depend on the tiling."""
    axis, size = len(rows) - 1, max(width, 1)
    while axis > 0 and 0 < size * rows[axis] <= most:
        axis, size = axis - 1, size * rows[axis]
    step, offset, within_matrix = max(1, most // size), 0, axis == len(rows) - 1
    for *outer, start in itertools.product(*map(range, rows[:axis]), range(0, rows[axis], step)):
        stop = min(start + step, rows[axis])
        index: tuple[int | slice, ...] = (*outer, slice(start, stop))
        queries = slice(start, stop) if within_matrix else slice(None)
        yield Tile(index, index[: len(rows) - 1], queries, offset, within_matrix and start > 0)
        offset += (stop - start) * size


class Steps:
    """Collects the launches for all tiles, which share their scratch memory."""

    def __init__(self, backend: Backend, layouts: Sequence[Layout], causal: bool, coarse: bool) -> None:
        self.backend, self.layouts, self.coarse = backend, layouts, coarse
        self.steps: list[Dispatch] = []
        self.scratch: dict[str, Layout] = {}
        self.positions = self.buffer("positions", (layouts[0].shape[-2], 1), float32) if causal else None
        if self.positions:
            layout = self.positions.layout
            self.steps.append((Arange(layout).prepare(backend, (), (layout,)), [self.positions.position]))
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

    def weigh(self, op: Fused, tile: Tile, scores: Sequence[Piece], outs: Sequence[Piece]) -> None:
        """Run one of attention's formulas."""
        q, k, _, mask = self.layouts[: MASK + 1]
        whole = (*q.shape[:-1], k.shape[-2])
        args: list[Piece | int | float] = [*scores, 0.0, float(tile.offset % (1 << 32)), MASK, *NUMBERS]
        if self.positions:
            args[len(scores)] = self.positions.at([tile.rows])
        if mask.backend:
            args[len(scores) + 2] = Piece(MASK, mask).viewed(lambda x: np.broadcast_to(x, whole)).at(tile.queries)
        inputs = tuple(
            x.layout if isinstance(x, Piece) else self.layouts[x] if isinstance(x, int) else NUMBER_LAYOUTS[float]
            for x in args
        )
        self.steps.append((self.kernel(op, inputs, tuple(y.layout for y in outs)), (*args, *outs)))
