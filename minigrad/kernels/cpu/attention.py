"""Attention on the CPU as native jobs: products and kernels on one tile of scores at a time, held on the stack.

The kernels are given as `Stage`s. Along the tiles of its row, each query carries three running values: the greatest
score so far, the sum of the exponentials, and in backward the weighted mean of the weights' gradients. Forward saves
none of them, so backward goes along the row twice, the second time from the end, whose tile it still has.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from types import SimpleNamespace
from typing import NamedTuple

from ...runtime.arrays import Launch, Layout, Shape
from ...runtime.cores import available_cores
from ...runtime.dtypes import DType, float32, float64, int64
from ...runtime.host import HOST
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Dispatch, Jobs, Piece, in_place, sequence
from ..copies import storing
from ..program import Expr, Program
from .blocks import BRIEF, Matrix, Method, even_part, method, multiply, pitch, work
from .microkernels import HEIGHT
from .routines import Processor, Routine, Word, as_plan, batch_axes, compiled
from .tiles import Array, run_on_tile, tile_kernel

#: The kernels' arguments: two tiles, five values for each query, and then the job's own from the mask on.
SCORES, SLOPES, PEAK, TOTAL, MEAN, FADE, QUERY, MASK = range(8)
#: The queries and keys of a tile.
TILE = 96, 512
#: Up to this many keys a tile takes them all, and fewer queries, so that backward computes each score only once.
#: Forward gains less from that, and stops at half as many.
WHOLE_ROW = 2048
_CORES = available_cores()
_SOFTMAX = 64  # the multiply-adds that take as long as a score's exponential and its kin


class Stage(NamedTuple):
    """A kernel on a tile, and the arguments that its outputs replace."""

    program: Program
    precision: DType
    outputs: tuple[int, ...]


class _Plan(NamedTuple):
    queries: int
    keys: int
    features: int  # of q and k
    values: int  # the features of v
    rows: int  # of a tile
    columns: int
    pitch: int
    causal: bool
    parts: int  # the chunks of one batch entry in backward
    places: int  # of the job
    rest: int  # the place of the first matrix after q, k and v
    axes: Shape
    # Methods
    scores: Shape  # q · kᵀ
    mix: Shape  # weights · v, or in backward slopes · k
    # Kernels
    step: Shape  # for a tile that is met for the first time
    # Only for backward
    slopes: Shape = ()  # grad · vᵀ
    to_values: Shape = ()  # weightsᵀ · grad
    to_keys: Shape = ()  # slopesᵀ · q
    survey: Shape = ()  # updates only the running values
    settled: Shape = ()  # takes them as final


class _Writer:
    """The parts that the two jobs share."""

    def __init__(self, ir: Routine, tiles: int) -> None:
        self.ir, (self.address, self.args, self.chunk) = ir, ir.parameters(3)
        self.plan = plan = ir.fields(self.address, _Plan)
        self.tiles = [ir.stack(plan.rows * plan.pitch) for _ in range(tiles)]
        self.running = {position: ir.stack(plan.rows * 8) for position in range(PEAK, MASK)}
        self.own = ir.stack((plan.places + MASK) * 8)
        with ir.range(3, plan.places) as place:
            ir.put(self.own + (place + (MASK - 3)) * 8, ir.get(self.args + place * 8, "i64"))

    def locate(self, matrix: Word, further: int) -> list[Word]:
        """This batch entry's q, k, v, and its further matrices."""
        starts = self.ir.words(self.args, 3) + self.ir.words(self.args + self.plan.rest * 8, further)
        return self.ir.locate(matrix, self.address + self.plan.axes, starts)

    def method(self, offset: Word) -> SimpleNamespace:
        return self.ir.fields(self.address + offset, Method)

    def multiply(self, offset: Word, *args: Word | int) -> None:
        multiply(self.ir, self.address + offset, *args)

    def begin(self, matrix: Word, top: Word) -> tuple[Word, Word]:
        """Start on the queries from `top`. Returns their number, and that of the keys that any of them sees."""
        ir, plan = self.ir, self.plan
        self.row, self.rows = matrix * plan.queries + top, (plan.queries - top).at_most(plan.rows)
        with ir.range(0, self.rows) as row:
            query = ir.convert("sitofp", (top + row).value, "double")
            initial = {PEAK: "double 0xFFF0000000000000", TOTAL: "double 0.0", MEAN: "double 0.0", QUERY: query}
            for position, value in initial.items():  # the peak is -inf
                ir.put(self.running[position] + row * 8, value)
        for position, buffer in self.running.items():
            ir.put(self.own + 8 * position, (buffer - self.row * 8).value)
        return self.rows, ir.choose(plan.causal > 0, (top + self.rows).at_most(plan.keys), plan.keys)

    def run(self, kernel: Word, left: Word, columns: Word) -> None:
        for position, tile in enumerate(self.tiles):
            self.ir.put(self.own + 8 * position, (tile - self.row * self.plan.pitch - left * 4).value)
        run_on_tile(self.ir, self.address + kernel, self.own, self.row, self.rows, left, columns)


def _forward(ir: Routine) -> None:
    """A chunk is one tile's queries."""
    job = _Writer(ir, tiles=1)
    plan, (tile,) = job.plan, job.tiles
    scores, mix = job.method(plan.scores), job.method(plan.mix)
    blocks = (plan.queries + plan.rows - 1) // plan.rows
    matrix, top = job.chunk // blocks, job.chunk % blocks * plan.rows
    q, k, v, out = job.locate(matrix, 1)
    q, out = q + top * scores.a_down, out + top * mix.c_down
    rows, seen = job.begin(matrix, top)
    with ir.range(0, seen.at_least(1), plan.columns) as left:
        columns = (seen - left).at_most(plan.columns)
        job.multiply(plan.scores, q, k + left * scores.b_across, tile, rows, columns, plan.features, 0)
        job.run(plan.step, left, columns)
        with ir.when(left > 0), ir.range(0, rows) as row:  # the earlier keys' share of the weight has shrunk
            fade = ir.splat(ir.resize(ir.get(job.running[FADE] + row * 8, "double"), "float"))
            with ir.range(0, plan.values, ir.lanes) as column:
                at, count = out + row * mix.c_down + column * 4, plan.values - column
                ir.store(at, ir.binary("fmul", ir.load(at, "float", count), fade), count)
        job.multiply(plan.mix, tile, v + left * mix.b_down, out, rows, plan.values, columns, left)


def _backward(ir: Routine) -> None:
    """A chunk takes every `parts`-th tile of a batch entry's queries, and adds to its own gradients of k and v."""
    job = _Writer(ir, tiles=2)
    plan, (weights, slopes) = job.plan, job.tiles
    by_keys, by_values = job.method(plan.scores), job.method(plan.slopes)
    to_queries, to_keys, to_values = map(job.method, (plan.mix, plan.to_keys, plan.to_values))
    all_q, k, v, all_grad, all_dq, dk, dv = job.locate(job.chunk, 4)
    job.multiply(plan.to_keys, slopes, all_q, dk, plan.keys, plan.features, 0, 0)  # empty sums, for their zeros
    job.multiply(plan.to_values, weights, all_grad, dv, plan.keys, plan.values, 0, 0)
    with ir.range(job.chunk % plan.parts * plan.rows, plan.queries, plan.parts * plan.rows) as top:
        q, grad, dq = all_q + top * by_keys.a_down, all_grad + top * by_values.a_down, all_dq + top * to_queries.c_down
        rows, seen = job.begin(job.chunk // plan.parts, top)
        last = (seen.at_least(1) - 1) // plan.columns * plan.columns

        def compute(kernel: Word, left: Word) -> Word:
            columns = (seen - left).at_most(plan.columns)
            job.multiply(plan.scores, q, k + left * by_keys.b_across, weights, rows, columns, plan.features, 0)
            job.multiply(plan.slopes, grad, v + left * by_values.b_across, slopes, rows, columns, plan.values, 0)
            job.run(kernel, left, columns)
            return columns

        with ir.range(0, last, plan.columns) as left:
            compute(plan.survey, left)
        with ir.range(0, last + 1, plan.columns) as back:
            left = last - back
            columns = compute(ir.choose(back > 0, plan.settled, plan.step), left)
            job.multiply(plan.to_values, weights, grad, dv + left * to_values.c_down, columns, plan.values, rows, 1)
            job.multiply(plan.to_keys, slopes, q, dk + left * to_keys.c_down, columns, plan.features, rows, 1)
            job.multiply(plan.mix, slopes, k + left * to_queries.b_down, dq, rows, plan.features, columns, back)


def prepare(stages: Sequence[Stage], causal: bool, inputs: Sequence[Layout], outputs: Sequence[Layout]) -> Launch:
    """The launch of `Attention` with its one stage, or of its backward with three: step, survey and settled.

    The outputs are float32, with contiguous rows. Those after the third are dense, in the scores' shape.
    """
    places, first = len(inputs) + len(outputs), len(inputs) - (len(outputs) > 1)
    (*batch, queries, features), (keys, values) = inputs[0].shape, inputs[2].shape[-2:]
    is_whole = keys <= (WHOLE_ROW if len(outputs) > 1 else WHOLE_ROW // 2)
    columns = even_part(keys, WHOLE_ROW if is_whole else TILE[1], 64)
    rows = even_part(queries, min(TILE[0], math.prod(TILE) // columns // HEIGHT * HEIGHT), HEIGHT)
    rows, columns = max(min(rows, queries), 1), max(min(columns, keys), 1)
    count, shape, tile = math.prod(batch), (*batch, queries, keys), Matrix(float32, pitch(columns), 4)
    brief = count * len(outputs[:3]) * work(queries, keys, features + values + _SOFTMAX) <= BRIEF
    blocks, parts = -(-queries // rows), 1
    if len(outputs) > 1 and not brief:
        # Enough parts to give the cores equal shares. Each takes memory, so a core gets at most three.
        parts = max(min(_CORES // math.gcd(count, _CORES), 3 * _CORES // count, blocks), 1)
    partials = [y.like((*batch, parts, *y.shape[-2:])) for y in outputs[1:3] if parts > 1]
    matrices = [x.viewed(lambda y: y[..., None, :, :]) for x in (*inputs[:3], *inputs[first:], *outputs[:3])]
    matrices[len(matrices) - len(partials) :] = partials

    arrays = [Array.buffer(float32, shape, tile.down, 4)] * PEAK + [Array.buffer(float64, shape, 8, 0)] * (MASK - PEAK)
    arrays += [Array.of(x, shape) for x in inputs[3:]] + [Array.buffer(float32, shape, 4 * keys, 4)] * len(outputs)
    step, *others = (
        tile_kernel(stage.program, stage.precision, shape, arrays, stage.outputs)
        for stage in stages[: 1 if keys <= columns else None]
    )
    q, k, v, *rest = map(Matrix.of, matrices)
    scores, axes = method(q, k.transposed, tile.down, rows, columns, features), batch_axes((*batch, parts), matrices)
    head = queries, keys, features, values, rows, columns, tile.down, causal, parts, places, first, axes, scores
    if len(outputs) == 1:
        plan = _Plan(*head, method(tile, v, rest[0].down, rows, values, columns), step)
        write, chunks = _forward, count * blocks
    else:
        grad, dq, dk, dv = rest
        plan = _Plan(
            *head,
            method(tile, k, dq.down, rows, features, columns),
            step,
            method(grad, v.transposed, tile.down, rows, columns, values),
            method(tile.transposed, grad, dv.down, columns, values, rows),
            method(tile.transposed, q, dk.down, columns, features, rows),
            *others,
        )
        write, chunks = _backward, count * parts
    code = compiled(write, Processor.this())
    integers = [position for position, x in enumerate(inputs) if x.backend is None and x.dtype == int64]
    launch = Jobs([HostJob(code, as_plan(plan), chunks, brief, places=in_place(places))], (), integers)
    return _adding_up(launch, places, partials, outputs[1:3], len(inputs) + 1) if partials else launch


def _adding_up(launch: Jobs, places: int, partials: Sequence[Layout], totals: Sequence[Layout], first: int) -> Launch:
    """`launch` with `partials` for its arguments from `first` on, which then get their sums along axis -3."""
    positions, sums = list(range(places)), list[Dispatch]()
    for index, (x, total) in enumerate(zip(partials, totals)):
        positions[first + index] = ~index
        terms = [Piece(~index, x).at([slice(None)] * (x.ndim - 3) + [part]) for part in range(x.shape[-3])]
        program = Program([reduce(operator.add, (Expr("load", value=i) for i in range(len(terms))))])
        if total.size:
            sums.append((storing(program, float32, HOST, [y.layout for y in terms], total), (*terms, first + index)))
    return sequence([(launch, positions), *sums], partials)
