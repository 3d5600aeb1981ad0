"""A product on one thread, a cache-sized block at a time: the loops around the microkernels, and the choice of them."""

from typing import NamedTuple

from ...runtime.arrays import Layout
from ...runtime.dtypes import DType, bfloat16, float32
from .microkernels import HEIGHT, TERMS, dot_products, outer_products, pack, panel_width, walk_of
from .routines import Processor, Routine, Word, compiled

#: Up to this many rows, reading b is all the work, so it is read once, where it lies.
SKINNY = 8
#: The `work` that is over before a second thread helps.
BRIEF = 1 << 20
# The rows of a and the columns of b that are packed at a time. Both blocks fit a second-level cache of 512 KiB.
_ROWS, _WIDTH = 24 * HEIGHT, 256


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
    #: The microkernel for the last rows, if they are at most four.
    remainder: int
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
    #: The bytes of a packed element.
    itemsize: int


def _in_pairs(a: Matrix, b: Matrix) -> bool:
    return a.dtype == b.dtype == bfloat16 and Processor.this().pair_dot is not None


def streams(a: Matrix, b: Matrix, k: int) -> bool:
    """Whether a's rows are just what the microkernel wants, so that any number of them can pass by a block of b."""
    return a.across == a.dtype.itemsize and (k % 2 == 0 if _in_pairs(a, b) else a.dtype == float32)


def method(a: Matrix, b: Matrix, c_down: int, m: int, n: int, k: int) -> Method:
    """The method for blocks of up to these sizes."""
    cpu = Processor.this()
    a_by_rows, b_by_rows = a.across == a.dtype.itemsize, b.across == b.dtype.itemsize
    pack_a = pack_b = remainder = 0
    pairs, height = _in_pairs(a, b), m if m <= 2 else 4
    if m <= SKINNY and a_by_rows and b.down == b.dtype.itemsize and k >= cpu.lanes:
        microkernel = compiled(dot_products, cpu, a.dtype, b.dtype, height, pairs and k % 2 == 0)
        depth, width = 1 << 12, n if m <= height else 64
    elif m <= SKINNY and b_by_rows:
        # The hardware fetches ahead along a few long rows, but not down many short ones.
        depth = 32 if b.down > 1024 else 256
        microkernel, width = compiled(outer_products, cpu, a.dtype, b.dtype, height, False), n
    else:
        microkernel = compiled(outer_products, cpu, float32, float32, HEIGHT, pairs)
        if 0 < m % HEIGHT <= 4:
            remainder = compiled(outer_products, cpu, float32, float32, 4, pairs)
        if not streams(a, b, k) and (a.dtype != float32 or n > 64):  # to convert it, or as it is read many times
            # Eight lanes are the fewest that hold a row of its panel.
            pack_a = compiled(pack, cpu._replace(lanes=8), a.dtype, pairs, walk_of(*a.transposed), HEIGHT)
        # Packing b pays only if its rows lie far apart, and it is read many times or comes from beyond the cache.
        is_near = abs(b.down) <= 256 or (m <= 4 * HEIGHT and k * abs(b.down) <= 5 << 16)
        if not (b.dtype == float32 and b_by_rows and is_near):
            pack_b = compiled(pack, cpu, b.dtype, pairs, walk_of(*b), panel_width(cpu))
        height, depth, width = HEIGHT, TERMS * (2 if pairs else 1), even_part(n, _WIDTH, 64)
    routines = compiled(_multiply, cpu), microkernel, remainder or microkernel, pack_a, pack_b
    block = height, even_part(k, depth, 32), max(width, 1)
    return Method(*routines, a.down, a.across, b.down, b.across, c_down, *block, 2 if pairs else 4)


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
    # The padding takes what `pack` stores beyond a panel, and spreads the panels over the cache.
    across = how.depth * how.itemsize + 12
    a_buffer, b_buffer = (
        ir.stack(across * ir.choose(packs_a, _ROWS, 0)),
        ir.stack(across * ir.choose(packs_b, how.width, 0)),
    )
    a_strides = ir.choose(packs_a, 4, how.a_down), ir.choose(packs_a, how.itemsize * HEIGHT, how.a_across)
    b_down = ir.choose(packs_b, how.itemsize * panel_width(ir.processor), how.b_down)
    b_across = ir.choose(packs_b, across, how.b_across)
    # An empty sum still has to be stored.
    with ir.range(0, k.at_least(1), how.depth) as front, ir.range(0, n, how.width) as left:
        depth, width = (k - front).at_most(how.depth), (n - left).at_most(how.width)
        b_block = b + front * how.b_down + left * how.b_across
        with ir.when(packs_b):
            ir.call(how.pack_b, b_block, how.b_down, how.b_across, depth, width, b_buffer, across)
        with ir.range(0, m, _ROWS) as first:
            rows, a_block = (m - first).at_most(_ROWS), a + first * how.a_down + front * how.a_across
            with ir.when(packs_a):
                ir.call(how.pack_a, a_block, how.a_across, how.a_down, depth, rows, a_buffer, across)
            with ir.range(0, rows, how.height) as top:
                a_args = ir.choose(packs_a, a_buffer + top * across, a_block + top * how.a_down), *a_strides
                b_args = ir.choose(packs_b, b_buffer, b_block), b_down, b_across
                c_args = c + (first + top) * how.c_down + left * 4, how.c_down
                microkernel = ir.choose(rows - top > 4, how.microkernel, how.remainder)
                ir.call(microkernel, *a_args, *b_args, *c_args, rows - top, width, depth, accumulate + front)


def multiply(ir: Routine, how: Word, *args: Word | int) -> None:
    """Multiply by the `Method` at an address. It takes a, b, c, m, n, k, and a positive word to add to c."""
    ir.call(ir.words(how, 1)[0], how, *args)


def work(m: int, n: int, k: int) -> int:
    """The multiply-adds that take as long as this product, which also has to be loaded and stored."""
    return max(m, 2 * SKINNY) * max(n, 16) * (k + 8)
