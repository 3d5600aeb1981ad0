"""Attention where it is not one native job: the launches of products and kernels, tile by tile."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import NUMBER_LAYOUTS, Backend, Launch, Layout, Shape, dense
from ..runtime.dtypes import HALVES, DType, compute_dtype, float32
from ..runtime.host import HOST
from ..runtime.jobs import Dispatch, Piece
from .copies import counter
from .products import Product, suits

#: Prepares a kernel for a backend and the layouts of its arguments and results.
Prepare = Callable[[Backend, tuple[Layout, ...], tuple[Layout, ...]], Launch]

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


def is_in_place(x: Layout, q: Layout, k: Layout) -> bool:
    """Whether the tiles' products can use an operand where it lies."""
    assert q.backend is not None
    return suits(x, min(math.prod(q.shape[:-1]) * k.shape[-2], q.backend.tile_size) * q.shape[-1])


def tiled_layouts(layouts: Sequence[Layout], widened: Collection[int]) -> list[Layout]:
    """What the tiles work on. NumPy has no products for halves, and a GPU needs float32 at the positions `widened`."""
    taken = list(layouts)
    for position in (*range(MASK), *range(REST, len(layouts))):
        x = layouts[position]
        if x.dtype in HALVES and (x.backend is HOST or position in widened):
            taken[position] = x.like(dtype=float32)
        elif not is_in_place(x, *layouts[:2]):
            taken[position] = x.like()
    return taken


class Steps:
    """Collects the launches for all tiles, which share their scratch memory."""

    def __init__(self, backend: Backend, layouts: Sequence[Layout], causal: bool, coarse: bool) -> None:
        self.backend, self.layouts, self.coarse = backend, layouts, coarse
        self.steps: list[Dispatch] = []
        self.scratch: dict[str, Layout] = {}
        self.positions = self.buffer("positions", (layouts[0].shape[-2], 1), float32) if causal else None
        if self.positions:
            self.steps.append((counter(backend, self.positions.layout), [self.positions.position]))
        self.product = cache(Product().by_library)
        self.kernel = cache(lambda prepare, *layouts: prepare(backend, *layouts))

    def buffer(self, name: str, shape: Shape, dtype: DType) -> Piece:
        """The first tile, which is the largest, gives it its size."""
        layout = dense(shape, dtype, self.backend)
        self.scratch.setdefault(name, layout)
        return Piece(~list(self.scratch).index(name), layout)

    def narrowed(self, name: str, scores: Piece, dtype: DType) -> Piece:
        """Where a kernel leaves what it makes of some scores, for a product in `dtype`."""
        return scores if dtype == scores.layout.dtype else self.buffer(name, scores.layout.shape, dtype)

    def multiply(self, a: Piece, b: Piece, out: Piece, accumulate: bool = False) -> None:
        self.steps.append(
            (self.product(self.backend, a.layout, b.layout, out.layout, accumulate, self.coarse), (a, b, out))
        )

    def by_rows(self, name: str, a: Piece, b: Piece) -> Piece:
        """a · bᵀ, never in halves."""
        out = self.buffer(name, (*a.layout.shape[:-1], b.layout.shape[-2]), compute_dtype(a.layout.dtype))
        self.multiply(a, b.viewed(np.matrix_transpose), out)
        return out

    def weigh(self, prepare: Prepare, tile: Tile, scores: Sequence[Piece], outs: Sequence[Piece]) -> None:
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
        self.steps.append((self.kernel(prepare, inputs, tuple(y.layout for y in outs)), (*args, *outs)))
