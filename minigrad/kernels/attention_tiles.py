"""Attention where it is not one native job: the launches of products and kernels, tile by tile."""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import NUMBER_LAYOUTS, Backend, Launch, Layout, Shape, dense
from ..runtime.dtypes import HALVES, DType, compute_dtype, float32, int64
from ..runtime.host import HOST
from ..runtime.jobs import Dispatch, Piece
from .copies import counter, storing
from .products import Product, suits
from .program import Expr, Program

#: Prepares a kernel for a backend and the layouts of its arguments and results.
Prepare = Callable[[Backend, tuple[Layout, ...], tuple[Layout, ...]], Launch]

#: The position of the first of the formulas' own arguments, which follow q, k and v.
MASK = 3
#: The most queries of a causal tile. Its keys end with its last query, which skips what lies above the diagonal.
BAND = 256


class Tile(NamedTuple):
    """A block of the scores: slices of the batch axes, of the queries and of the keys."""

    batch: Sequence[slice]
    rows: slice
    columns: slice
    offset: int  # how many scores come before its first
    continued: bool  # whether an earlier tile had these keys

    def of_queries(self, x: Piece) -> Piece:
        return x.at([*self.batch, self.rows])

    def of_keys(self, x: Piece) -> Piece:
        return x.at([*self.batch, self.columns])

    def of_scores(self, x: Piece) -> Piece:
        return x.at([*self.batch, self.rows, self.columns])


def tiles_of(rows: Shape, width: int, most: int, causal: bool) -> Iterator[Tile]:
    """Tiles of up to `most` scores. A matrix's last queries come first, and take all of its keys."""
    steps = list[int]()
    for size in (min(rows[-1], BAND) if causal else rows[-1], *rows[-2::-1]):
        steps.insert(0, max(min(size, most // max(width * math.prod(steps), 1)), 1))
    for starts in itertools.product(*(range(0, size, step)[::-1] for size, step in zip(rows, steps))):
        *batch, queries = (slice(start, start + step) for start, step in zip(starts, steps))
        offset, continued = int(np.ravel_multi_index(starts, rows)) * width, queries.stop < rows[-1]
        yield Tile(batch, queries, slice(queries.stop if causal and continued else width), offset, continued)


def is_in_place(x: Layout, q: Layout, k: Layout, causal: bool) -> bool:
    """Whether the products of even the smallest tile can use an operand where it lies."""
    assert q.backend is not None
    scores = math.prod(q.shape[:-2]) * math.prod(min(y.shape[-2], BAND) if causal else y.shape[-2] for y in (q, k))
    return suits(x, min(scores, q.backend.tile_size) * q.shape[-1])


def tiled_layouts(layouts: Sequence[Layout], own: range, widened: Collection[int], causal: bool) -> list[Layout]:
    """What the tiles work on. NumPy has no products for halves, and a GPU needs float32 at the positions `widened`."""
    taken = list(layouts)
    for position in (*range(MASK), *range(own.stop, len(layouts))):
        x = layouts[position]
        if x.dtype in HALVES and (x.backend is HOST or position in widened):
            taken[position] = x.like(dtype=float32)
        elif not is_in_place(x, layouts[0], layouts[1], causal):
            taken[position] = x.like()
    return taken


class Steps:
    """Collects the launches for all tiles, which share their scratch memory."""

    def __init__(self, backend: Backend, layouts: Sequence[Layout], own: range, causal: bool, coarse: bool) -> None:
        """`own` are the positions of the formulas' arguments."""
        self.backend, self.layouts, self.own, self.coarse = backend, layouts, own, coarse
        self.shape = (*layouts[0].shape[:-1], layouts[1].shape[-2])
        self.steps: list[Dispatch] = []
        self.scratch: dict[str, Layout] = {}
        self.positions = self.counted("positions", (self.shape[-2], 1), float32) if causal else None
        self.product = cache(Product().by_library)
        self.kernel = cache(lambda prepare, *layouts: prepare(backend, *layouts))

    def buffer(self, name: str, shape: Shape, dtype: DType) -> Piece:
        """The largest tile gives it its size."""
        layout = dense(shape, dtype, self.backend)
        self.scratch[name] = max(self.scratch.get(name, layout), layout, key=lambda x: x.size)
        return Piece(~list(self.scratch).index(name), layout)

    def counted(self, name: str, shape: Shape, dtype: DType) -> Piece:
        """A buffer of 0, 1, 2, ..., which its first use fills."""
        if name not in self.scratch:
            piece = self.buffer(name, shape, dtype)
            self.steps.append((counter(self.backend, piece.layout), [piece.position]))
        return self.buffer(name, shape, dtype)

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

    def offsets(self, tile: Tile, scores: Layout) -> Piece:
        """For each row, from a position in the tile to that among all scores, on which dropout's mask depends."""
        rows = tile.of_queries(self.counted("rows", (*self.shape[:-1], 1), int64))
        args = rows, self.counted("rows", rows.layout.shape, int64)
        whole, own = (Expr("load", value=i) * size for i, size in enumerate((self.shape[-1], scores.shape[-1])))
        out = self.buffer("offsets", rows.layout.shape, int64)
        launch = storing(Program([whole - own]), int64, self.backend, [x.layout for x in args], out.layout)
        self.steps.append((launch, (*args, out)))
        return out

    def weigh(self, prepare: Prepare, drops: bool, tile: Tile, scores: Sequence[Piece], outs: Sequence[Piece]) -> None:
        """Run one of attention's formulas."""
        has_gaps = self.positions and scores[0].layout.shape[-2] < self.shape[-2]
        offset = self.offsets(tile, scores[0].layout) if drops and has_gaps else float(tile.offset % (1 << 32))
        args: list[Piece | int | float] = [*scores, self.positions.at([tile.rows]) if self.positions else 0.0, offset]
        for i in self.own:
            x = Piece(i, self.layouts[i])
            args.append(tile.of_scores(x.viewed(lambda y: np.broadcast_to(y, self.shape))) if x.layout.backend else i)
        inputs = tuple(
            x.layout if isinstance(x, Piece) else self.layouts[x] if isinstance(x, int) else NUMBER_LAYOUTS[float]
            for x in args
        )
        self.steps.append((self.kernel(prepare, inputs, tuple(y.layout for y in outs)), (*args, *outs)))
