"""A product on one thread, a cache-sized block at a time: the loops around the microkernels, and the choice of them."""

from types import SimpleNamespace
from typing import NamedTuple

from ...runtime.arrays import Layout
from ...runtime.dtypes import DType, bfloat16, float32
from .microkernels import HEIGHT, dot_products, outer_products, pack, walk_of
from .routines import Processor, Routine, Word, compiled

#: Up to this many rows, reading b is all the work, so it is read once, where it lies.
SKINNY = 8
#: The `work` that is over before a second thread helps.
BRIEF = 1 << 20
_DEPTH, _WIDTH = 256, 64  # of a block of b, in 32-bit words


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


def _in_pairs(a: Matrix, b: Matrix) -> bool:
    return a.dtype == b.dtype == bfloat16 and Processor.this().pair_dot is not None


def streams(a: Matrix, b: Matrix, k: int) -> bool:
    """Whether a's rows are just what the microkernel wants, so that any number of them can pass by a block of b."""
    return a.across == a.dtype.itemsize and (k % 2 == 0 if _in_pairs(a, b) else a.dtype == float32)


def method(a: Matrix, b: Matrix, c_down: int, m: int, n: int, k: int) -> Method:
    """The method for blocks of up to these sizes."""
    cpu = Processor.this()
    a_by_rows, b_by_rows = a.across == a.dtype.itemsize, b.across == b.dtype.itemsize
    pack_a = pack_b = a_pitch = b_pitch = 0
    pairs, height = _in_pairs(a, b), m if m <= 2 else 4
    if m <= SKINNY and a_by_rows and b.down == b.dtype.itemsize and k >= cpu.lanes:
        microkernel = compiled(dot_products, cpu, a.dtype, b.dtype, height, pairs and k % 2 == 0)
        depth, width = 1 << 12, n if m <= height else 64
    elif m <= SKINNY and b_by_rows:
        # The hardware fetches ahead along a few long rows, but not down many short ones.
        depth = 32 if b.down > 1024 else _DEPTH
        microkernel, width = compiled(outer_products, cpu, a.dtype, b.dtype, height, False), n
    else:
        microkernel = compiled(outer_products, cpu, float32, float32, HEIGHT, pairs)
        per_word, width, depth = 2 if pairs else 1, _WIDTH, _DEPTH
        if streams(a, b, k):
            depth *= 2
        elif a.dtype != float32 or n > 2 * width:  # it has to be converted, or is scattered and read many times
            pack_a, a_pitch = compiled(pack, cpu, a.dtype, pairs, walk_of(*a.transposed)), pitch(m) // per_word
        # Packing b pays only if its rows lie far apart, and it is read many times or comes from beyond the cache.
        is_near = abs(b.down) <= 4 * width or (m <= 4 * HEIGHT and k * abs(b.down) <= 1 << 18)
        if not (b.dtype == float32 and b_by_rows and is_near):
            pack_b, b_pitch = compiled(pack, cpu, b.dtype, pairs, walk_of(*b)), 4 * width // per_word
        height, depth = HEIGHT, depth * per_word
    strides = a.down, a.across, b.down, b.across, c_down
    block = height, even_part(k, depth, 32), max(width, 1)
    return Method(compiled(_multiply, cpu), microkernel, pack_a, pack_b, *strides, *block, a_pitch, b_pitch)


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


def work(m: int, n: int, k: int) -> int:
    """The multiply-adds that take as long as this product, which also has to be loaded and stored."""
    return max(m, SKINNY) * max(n, 16) * (k + 8)
