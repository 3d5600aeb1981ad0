"""The matrix product on the CPU, for float32 and half precision.

Each chunk makes one tile of the result, and goes through all of k for it. So the order of the additions depends on
neither the tiles nor the threads. Sums are float32, and the epilogue rounds them once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...runtime.arrays import Layout, Shape, reshaped
from ...runtime.cores import available_cores
from ...runtime.dtypes import FLOATS, DType, float32
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Jobs, in_place
from ..program import Expr, Program
from ..spec import Spec
from .blocks import BRIEF, SKINNY, Matrix, Method, even_part, method, multiply, pitch, streams, work
from .microkernels import HEIGHT
from .routines import Processor, Routine, as_plan, batch_axes, compiled
from .tiles import Array, run_on_tile, tile_kernel

#: The program of a product without an epilogue.
PLAIN = Program([Expr("load", value=0)])
# The most rows and columns of a tile. Sums that wait for an epilogue share a core's second-level cache with the packed
# blocks, and take under 700 KB of stack with them. A tall tile packs b least often, but a square one is best if a is
# packed too. Sums that go straight into the result allow a large one.
_TALL, _SQUARE, _LARGE, _FLAT = (516, 128), (258, 256), (1056, 256), (SKINNY, 2048)
_CORES = available_cores()


class _Plan(NamedTuple):
    m: int
    n: int
    k: int
    #: The size of a tile.
    rows: int
    columns: int
    #: The bytes of its buffer, or 0 if the sums go straight into the result, with no epilogue.
    buffer: int
    arguments: int
    method: Method
    axes: Shape
    epilogue: Shape


def _job(ir: Routine) -> None:
    address, args, chunk = ir.parameters(3)
    plan = ir.fields(address, _Plan)
    how = ir.fields(address + plan.method, Method)
    down, across = (plan.m + plan.rows - 1) // plan.rows, (plan.n + plan.columns - 1) // plan.columns
    matrix, top, left = chunk // across // down, chunk // across % down * plan.rows, chunk % across * plan.columns
    rows, columns = (plan.m - top).at_most(plan.rows), (plan.n - left).at_most(plan.columns)
    a, b, out = ir.words(args, 3)
    a, b = ir.locate(matrix, address + plan.axes, (a, b))
    row = matrix * plan.m + top
    corner = row * how.c_down + left * 4
    c = ir.choose(plan.buffer > 0, ir.stack(plan.buffer), out + corner)
    multiply(ir, address + plan.method, a + top * how.a_down, b + left * how.b_across, c, rows, columns, plan.k, 0)
    with ir.when(plan.buffer > 0):
        own = ir.stack(plan.arguments * 8)  # the sums take the place of a and b
        ir.put(own, (c - corner).value)
        with ir.range(8, plan.arguments * 8, 8) as offset:
            ir.put(own + offset, ir.get(args + offset + 8, "i64"))
        run_on_tile(ir, address + plan.epilogue, own, row, rows, left, columns)


def _tile(most: tuple[int, int], count: int, m: int, n: int, k: int) -> tuple[int, int]:
    """A chunk's rows and columns. Large ones pack less, and small ones occupy more cores. The sums are the same."""
    while True:
        rows, columns = min(even_part(m, most[0], HEIGHT), m), min(even_part(n, most[1], 64), n)
        chunks = count * -(-m // rows) * -(-n // columns)
        # Smaller tiles pack more often or read shorter runs, which is worth it only to give every core its share.
        small = rows * columns < 2 * 128 * 128 and chunks % _CORES == 0
        if chunks >= 4 * _CORES or small or work(rows, columns, k) <= BRIEF or (rows <= 24 and columns <= 64):
            return rows, columns
        most = (rows, columns // 2) if columns > max(rows, 64) else (-(-rows // 2), columns)


def takes(spec: Spec, shape: Shape) -> bool:
    """Whether a kernel can be the epilogue of a product with these rows and columns."""
    fits = bool(spec.shape) and (math.prod(spec.shape[:-1]), spec.shape[-1]) == shape
    elementwise = not spec.program.passes and all(math.prod(y.shape) == math.prod(shape) for y in spec.outputs)
    return fits and elementwise and spec.dtype in FLOATS and not spec.program.has_integers


def roundings(spec: Spec) -> set[DType]:
    """The dtypes that a kernel rounds to on its way."""
    return {step.value for step in spec.program.steps if step.op == "narrow"}


def prepare(spec: Spec, a: Layout, b: Layout, args: Sequence[Layout], outs: Sequence[Layout]) -> Jobs:
    """The launch on `(a, b, *args, *outs)` of an elementwise kernel whose argument 0 is `a @ b`.

    The kernel's domain has the product's columns, and the rows of all its matrices in any shape.
    """
    if 0 in spec.shape:
        return Jobs([])
    (m, k), n, batch = a.shape[-2:], b.shape[-1], np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    count = math.prod(batch)
    if n == 1 < m and not spec.program.ops & {"column", "columns"}:
        # A matrix times a vector is a skinny product once it is transposed, and its elements come in the same order.
        flat = [reshaped(x.viewed(lambda y: np.broadcast_to(y, spec.shape)), (count, m)) for x in (*args, *outs)]
        if len(found := [x for x in flat if x is not None]) == len(flat):
            a, b = b.viewed(np.matrix_transpose), a.viewed(np.matrix_transpose)
            jobs = prepare(replace(spec, shape=(count, m)), a, b, found[: len(args)], found[len(args) :])
            return replace(jobs, jobs=[job.moved(lambda at: (1 - at if at < 2 else at, 0)) for job in jobs.jobs])
    left, right = Matrix.of(a), Matrix.of(b)
    is_direct = spec.program == PLAIN and outs[0].dtype == float32 and outs[0].contiguous and not args
    most = _FLAT if m <= SKINNY else _LARGE if is_direct else _TALL if streams(left, right, k) else _SQUARE
    rows, columns = _tile(most, count, m, n, k)
    if is_direct:
        down, buffer, epilogue = 4 * n, 0, tuple[int, ...]()
    else:
        down, buffer = pitch(columns), rows * pitch(columns)
        arrays = [Array.buffer(float32, spec.shape, down, 4), *(Array.of(x, spec.shape) for x in (*args, *outs))]
        epilogue = tile_kernel(spec.program, spec.dtype, spec.shape, arrays, range(1 + len(args), len(arrays)))
    how, arguments = method(left, right, down, rows, columns, k), 1 + len(args) + len(outs)
    plan = as_plan(_Plan(m, n, k, rows, columns, buffer, arguments, how, batch_axes(batch, (a, b)), epilogue))
    chunks = count * -(-m // rows) * -(-n // columns)
    brief = count * work(m, n, k) <= BRIEF
    numbers = {step.value for step in spec.program.steps if step.op in ("number", "word")}
    integers = [1 + position for position in numbers if args[position - 1].dtype not in FLOATS]
    job = HostJob(compiled(_job, Processor.this()), plan, chunks, brief, places=in_place(1 + arguments))
    return Jobs([job], (), integers)
