"""The matrix product on the CPU, for float32 and the halves.

Each chunk makes one tile of the result, and goes through all of k for it. So the order of the additions depends on
the shapes and strides alone, and not on the threads. Sums are float32, and the epilogue rounds them once.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..backend.arrays import Layout, Shape, reshaped
from ..backend.cores import available_cores
from ..backend.dtypes import FLOATS, DType, bfloat16, float32
from ..backend.jobs import Job, Jobs, in_place
from .llvm_routines import Processor, Routine, Word, as_plan, batch_axes, compiled
from .llvm_tiles import Array, run_on_tile, tile_kernel
from .microkernels import HEIGHT, dot_products, outer_products, pack, tile_vectors, walk_of
from .program import Expr, Program
from .spec import Spec

#: Up to this many rows, reading b is all the work, so it is read once, where it lies.
SKINNY = 8
#: Multiply-adds that are over before a second thread helps.
BRIEF = 1 << 20
#: The program of a product without an epilogue.
PLAIN = Program([Expr("load", value=0)])
# A tile's float32 sums and the packed blocks share a core's second-level cache. They take under 700 KB of stack.
_MOST_ROWS, _MOST_COLUMNS, _DEPTH = 258, 256, 256
_CORES = available_cores()


class Matrix(NamedTuple):
    """An operand's dtype and its strides."""

    dtype: DType
    down: int
    across: int

    @classmethod
    def of(cls, x: Layout) -> "Matrix":
        """The matrices of a batch. An axis of length one counts as contiguous."""
        return cls(x.dtype, *(x.dtype.itemsize if x.shape[axis] == 1 else x.strides[axis] for axis in (-2, -1)))

    @property
    def transposed(self) -> "Matrix":
        return Matrix(self.dtype, self.across, self.down)


class Method(NamedTuple):
    """How to multiply blocks of two operands: what `multiply` reads. An operand without a `pack` is read in place."""

    multiply: int
    microkernel: int
    pack_a: int
    pack_b: int
    a_down: int
    a_across: int
    b_down: int
    b_across: int
    c_down: int
    #: The rows of a that the microkernel takes, and the size of a block of b.
    height: int
    depth: int
    width: int
    #: The bytes of a packed block for each step along k.
    a_pitch: int
    b_pitch: int


def method(a: Matrix, b: Matrix, c_down: int, m: int, n: int, k: int) -> Method:
    """The method for blocks of up to these sizes."""
    cpu = Processor.this()
    a_by_rows, b_by_rows = a.across == a.dtype.itemsize, b.across == b.dtype.itemsize
    pack_a = pack_b = a_pitch = b_pitch = 0
    pairs = a.dtype == b.dtype == bfloat16 and cpu.pair_dot is not None
    height = m if m <= 2 else 4
    if m <= SKINNY and a_by_rows and b.down == b.dtype.itemsize and k >= cpu.lanes:
        microkernel = compiled(dot_products, cpu, a.dtype, b.dtype, height, pairs and k % 2 == 0)
        depth, width = 1 << 12, n if m <= height else 64
    elif m <= SKINNY and b_by_rows:
        # The hardware fetches ahead along a few long rows, but not down many short ones.
        depth = 16 if b.down > 1024 else _DEPTH
        microkernel, width = compiled(outer_products, cpu, a.dtype, b.dtype, height, False), n
    else:
        microkernel = compiled(outer_products, cpu, float32, float32, HEIGHT, pairs)
        per_word, width, depth = 2 if pairs else 1, tile_vectors(cpu, HEIGHT) * cpu.lanes, _DEPTH
        # A copy pays if the original has to be converted, or is scattered and read many times.
        if not (a_by_rows and k % 2 == 0 if pairs else a.dtype == float32 and (a_by_rows or n <= 128)):
            pack_a, a_pitch = compiled(pack, cpu, a.dtype, pairs, walk_of(*a.transposed)), pitch(m) // per_word
        if not (b.dtype == float32 and b_by_rows and abs(b.down) <= 4 * width):
            pack_b, b_pitch = compiled(pack, cpu, b.dtype, pairs, walk_of(*b)), 4 * width // per_word
        height, depth = HEIGHT, depth * per_word
    blocks = (
        pack_a,
        pack_b,
        a.down,
        a.across,
        b.down,
        b.across,
        c_down,
        height,
        even_part(k, depth, 32 if depth > 32 else 8),
    )
    return Method(compiled(_multiply, cpu), microkernel, *blocks, max(width, 1), a_pitch, b_pitch)


def pitch(columns: int) -> int:
    """The bytes in a buffer's row of float32: an odd number of cache lines, so that a column spreads over the cache."""
    return 64 * (-(-columns // 16) | 1)


def even_part(size: int, most: int, multiple: int) -> int:
    """The length of the fewest nearly equal parts of at most `most`, rounded up to a multiple."""
    parts = max(-(-size // most), 1)
    return max(-(-size // (parts * multiple)), 1) * multiple


def _multiply(ir: Routine) -> None:
    address, a, b, c, m, n, k, accumulate = ir.parameters(8)
    how = ir.fields(address, Method)
    packs_a, packs_b = how.pack_a > 0, how.pack_b > 0
    a_buffer, b_buffer = ir.stack(how.depth * how.a_pitch), ir.stack(how.depth * how.b_pitch)
    a_down, a_across = ir.choose(packs_a, 4, how.a_down), ir.choose(packs_a, how.a_pitch, how.a_across)
    with ir.range(0, k.at_least(1), how.depth) as front:  # an empty sum still has to be stored
        depth, a_block, b_rows = (k - front).at_most(how.depth), a + front * how.a_across, b + front * how.b_down
        with ir.when(packs_a):
            ir.call(how.pack_a, a_block, how.a_across, how.a_down, depth, m, a_buffer, how.a_pitch)
        with ir.range(0, n, how.width) as left:
            width, b_block = (n - left).at_most(how.width), b_rows + left * how.b_across
            with ir.when(packs_b):
                ir.call(how.pack_b, b_block, how.b_down, how.b_across, depth, width, b_buffer, how.b_pitch)
            b_args = ir.choose(packs_b, b_buffer, b_block), ir.choose(packs_b, how.b_pitch, how.b_down), how.b_across
            beside = left + width < n
            following = ir.choose(beside, b_block + width * how.b_across, b_rows + depth * how.b_down)
            with ir.range(0, m, how.height) as top:
                with ir.when(packs_b & (beside | (front + depth < k))):
                    _fetch_part(ir, how, following, top, m)
                a_args = ir.choose(packs_a, a_buffer, a_block) + top * a_down, a_down, a_across
                c_args = c + top * how.c_down + left * 4, how.c_down
                ir.call(how.microkernel, *a_args, *b_args, *c_args, m - top, width, depth, accumulate + front)


def _fetch_part(ir: Routine, how: SimpleNamespace, block: Word, top: Word, m: Word) -> None:
    """Packing would wait for memory, so each tile of rows asks for its share of the next block of b."""
    by_rows = how.b_across < how.b_down
    runs, apart = ir.choose(by_rows, how.depth, how.width), how.b_down.at_least(how.b_across)
    length = ir.choose(by_rows, how.width * how.b_across, how.depth * how.b_down).at_most(2048)
    first, stop = (runs * row // m for row in (top, (top + how.height).at_most(m)))
    with ir.range(first, stop) as run, ir.range(0, length, 64) as byte:
        ir.prefetch(block + run * apart + byte)


def multiply(ir: Routine, how: Word, *args: Word | int) -> None:
    """Multiply by the `Method` at an address. It takes a, b, c, m, n, k, and a positive word to add to c."""
    ir.call(ir.words(how, 1)[0], how, *args)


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


def work(m: int, n: int, k: int) -> int:
    """The multiply-adds that take as long as this product, which also has to be loaded and stored."""
    return max(m, SKINNY) * max(n, 16) * (k + 8)


def _tile(count: int, m: int, n: int, k: int) -> tuple[int, int]:
    """A chunk's rows and columns. Large ones pack less, and small ones occupy more cores. The sums are the same."""
    most = (m, 2048) if m <= SKINNY else (_MOST_ROWS, _MOST_COLUMNS)
    while True:
        rows, columns = min(even_part(m, most[0], HEIGHT), m), min(even_part(n, most[1], 64), n)
        chunks = count * -(-m // rows) * -(-n // columns)
        # Below 128 × 128 the packing shows, so that is only so that every core has its share.
        small = m > SKINNY and rows * columns < 2 * 128 * 128 and chunks % _CORES == 0
        if chunks >= 4 * _CORES or small or work(rows, columns, k) <= BRIEF or (rows <= 48 and columns <= 64):
            return rows, columns
        most = (rows, columns // 2) if columns > max(rows, 64) else (-(-rows // 2), columns)


def takes(spec: Spec, shape: Shape) -> bool:
    """Whether a kernel can be the epilogue of a product with these rows and columns."""
    fits = bool(spec.shape) and (math.prod(spec.shape[:-1]), spec.shape[-1]) == shape
    elementwise = not spec.program.passes() and all(math.prod(y.shape) == math.prod(shape) for y in spec.outputs)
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
    rows, columns = _tile(count, m, n, k)
    if spec.program == PLAIN and outs[0].dtype == float32 and outs[0].contiguous and not args:
        down, buffer, epilogue = 4 * n, 0, tuple[int, ...]()
    else:
        down, buffer = pitch(columns), rows * pitch(columns)
        arrays = [Array.buffer(float32, spec.shape, down, 4), *(Array.of(x, spec.shape) for x in (*args, *outs))]
        epilogue = tile_kernel(spec.program, spec.dtype, spec.shape, arrays, range(1 + len(args), len(arrays)))
    how, arguments = method(Matrix.of(a), Matrix.of(b), down, rows, columns, k), 1 + len(args) + len(outs)
    plan = as_plan(_Plan(m, n, k, rows, columns, buffer, arguments, how, batch_axes(batch, (a, b)), epilogue))
    chunks = count * -(-m // rows) * -(-n // columns)
    brief = count * work(m, n, k) <= BRIEF
    numbers = {step.value for step in spec.program.steps if step.op in ("number", "word")}
    integers = [1 + position for position in numbers if args[position - 1].dtype not in FLOATS]
    return Jobs([Job(compiled(_job, Processor.this()), plan, chunks, brief, in_place(1 + arguments))], (), integers)
