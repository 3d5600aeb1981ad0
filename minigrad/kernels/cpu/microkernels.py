"""The innermost routines of a matrix product: two ways to multiply in registers, and packing.

They multiply m ≤ `height` rows a by a k × n matrix b, into float32 rows c. `down` is the stride from row to row and
`across` that from column to column, in bytes. No routine touches a byte outside its matrices: a tile that overhangs
the last row computes that row again, and a vector that overhangs a row's end is masked.
"""

import itertools

from ...runtime.dtypes import DType, bfloat16
from ..loops import CONTIGUOUS, STRIDED
from .routines import Processor, Routine, Word
from .vectors import storage_type

#: A walk for `pack`: the matrix lies column by column.
TRANSPOSED = "transposed"
#: The rows of a full tile.
HEIGHT = 6
# The most terms of a sum in a register, which is then added to c. Rounding errors grow with it: a deep model's
# gradients are twice as far off with 512. With 128, products take 3% longer.
_TERMS = 192


def _tile_vectors(processor: Processor, height: int) -> int:
    """How many vectors wide a tile of sums can be, with registers left for a row of b and an element of a."""
    return 4 if 4 * (height + 1) < processor.registers else 2


def _add_product(ir: Routine, total: str, x: str, y: str, pairs: bool) -> str:
    if not pairs:
        return ir.intrinsic("fmuladd", ir.vector("float"), x, y, total)
    assert ir.processor.pair_dot is not None
    halves = f"<{2 * ir.lanes} x bfloat>"
    x, y = (ir.emit(halves, f"bitcast {each} to {halves}") for each in (x, y))
    return ir.external(ir.processor.pair_dot, ir.vector("float"), total, x, y)


def _rows(start: Word, down: Word, count: Word, height: int) -> list[Word]:
    return list(itertools.accumulate((down.ir.choose(count > row, down, 0) for row in range(1, height)), initial=start))


def outer_products(ir: Routine, a_dtype: DType, b_dtype: DType, height: int, pairs: bool) -> None:
    """c = a · b, or c += a · b, for a b with contiguous rows. Each step adds a column of a times a row of b to a tile.

    With `pairs` an element is two bfloat16 that are neighbours along k, and a step takes both.
    """
    a, a_down, a_across, b, b_down, _, c, c_down, m, n, k, accumulate = ir.parameters(12)
    a_type, b_type = ("float", "float") if pairs else (storage_type(a_dtype), storage_type(b_dtype))
    size, start = 4 if pairs else b_dtype.itemsize, n * 0

    def widened(x: str, dtype: DType) -> str:
        return x if pairs else ir.decode(x, dtype)

    # A low tile can be wide, and then reads long runs of b.
    widest = max(_tile_vectors(ir.processor, height), ir.processor.registers // 2 // height)
    for vectors in (widest, *(each for each in (4, 2, 1) if each < widest)):
        width = vectors * ir.lanes
        stop = n - (n - start) % width if vectors > 1 else n
        with ir.range(start, stop, width) as left, ir.range(0, k.at_least(1), _TERMS) as front:
            count, panel = None if vectors > 1 else n - left, b + left * size
            a_rows = _rows(a, a_down, m, height)
            sums = [ir.constant(0)] * (height * vectors)
            with ir.range(front, k.at_most(front + _TERMS), 2 if pairs else 1, sums) as step:
                # The rows of a share one offset. Unless that is frozen, LLVM steps each of them on its own.
                b_row, along = panel + step * b_down, Word(ir, ir.emit("i64", f"freeze {(step * a_across).value}"))
                ys = [widened(ir.load(b_row + j * ir.lanes * size, b_type, count), b_dtype) for j in range(vectors)]
                for i, a_row in enumerate(a_rows):
                    x = widened(ir.splat(ir.get(a_row + along, a_type)), a_dtype)
                    for j, y in enumerate(ys, i * vectors):
                        sums[j] = _add_product(ir, sums[j], x, y, pairs)
            places = [row + j * 4 * ir.lanes for row in _rows(c + left * 4, c_down, m, height) for j in range(vectors)]
            with ir.when(accumulate + front > 0, sums):  # all are read before any is stored, since a row may come twice
                sums[:] = [ir.binary("fadd", x, ir.load(at, "float", count)) for x, at in zip(sums, places)]
            for total, at in zip(sums, places):
                ir.store(at, total, count)
        start = stop


def dot_products(ir: Routine, a_dtype: DType, b_dtype: DType, height: int, pairs: bool) -> None:
    """The same for an a with contiguous rows and a b with contiguous columns. The vectors lie along k.

    With `pairs`, k must be even.
    """
    a, a_down, _, b, _, b_across, c, c_down, m, n, k, accumulate = ir.parameters(12)
    width, stride = _tile_vectors(ir.processor, height), ir.lanes * (2 if pairs else 1)
    a_rows, c_rows, whole = _rows(a, a_down, m, height), _rows(c, c_down, m, height), k - k % stride

    def load(start: Word, step: Word, dtype: DType, count: Word | None) -> str:
        at = start + step * dtype.itemsize
        if pairs:
            return ir.load(at, "float", None if count is None else count // 2)
        return ir.decode(ir.load(at, storage_type(dtype), count), dtype)

    # Columns that are read together lie far apart, so that each of the streams from memory is a long one.
    apart = (n + (width - 1)) // width
    with ir.range(0, apart) as left:
        columns = [(left + apart * column).at_most(n - 1) for column in range(width)]
        b_columns = [b + column * b_across for column in columns]
        sums = [ir.constant(0)] * (height * width)
        for start, stop, count in ((0, whole, None), (whole, k, k - whole)):
            with ir.range(start, stop, stride, sums) as step:
                xs, ys = (
                    [load(x, step, a_dtype, count) for x in a_rows],
                    [load(y, step, b_dtype, count) for y in b_columns],
                )
                sums[:] = [
                    _add_product(ir, total, x, y, pairs) for total, (x, y) in zip(sums, itertools.product(xs, ys))
                ]
        reduce = f"vector.reduce.fadd.v{ir.lanes}f32"
        sums = [ir.external(reduce, "float", "float -0.0", total, flags="reassoc") for total in sums]
        places = [row + column * 4 for row in c_rows for column in columns]
        with ir.when(accumulate > 0, sums):
            sums[:] = [ir.binary("fadd", total, ir.get(at, "float")) for total, at in zip(sums, places)]
        for total, at in zip(sums, places):
            ir.put(at, total)


def pack(ir: Routine, dtype: DType, pairs: bool, walk: str) -> None:
    """Copy a k × n matrix into rows of float32, or of the `pairs` that two rows make. They are padded to whole vectors.

    The `walk` says how the elements of a row lie.
    """
    source, down, across, k, n, buffer, buffer_down = ir.parameters(7)
    assert not pairs or dtype == bfloat16
    element, per_word, done = storage_type(dtype), 2 if pairs else 1, k * 0
    if walk == TRANSPOSED:
        done = k - k % (ir.lanes * per_word)
        with ir.range(0, n, ir.lanes) as left, ir.range(0, done, ir.lanes * per_word) as top:
            starts = _rows(source + top * dtype.itemsize + left * across, across, n - left, ir.lanes)
            square = [ir.load(at, "float") if pairs else ir.decode(ir.load(at, element), dtype) for at in starts]
            for line, vector in enumerate(_transposed(ir, square)):
                ir.store(buffer + (top + line * per_word) * buffer_down + left * 4, vector)

    def read(row: Word, left: Word, count: Word | None) -> str:
        return ir.load(source + row * down + left * across, element, count, None if walk == CONTIGUOUS else across)

    whole = n - n % ir.lanes
    spans = [(n * 0, whole, False), (whole, n, True)] if walk == CONTIGUOUS else [(n * 0, n, True)]
    with ir.range(done, k, per_word) as row:
        for start, stop, masked in spans:
            with ir.range(start, stop, ir.lanes) as left:
                count = n - left if masked else None
                vector = read(row, left, count)
                if pairs:
                    below = read((row + 1).at_most(k - 1), left, count)
                    below = ir.select((row + 1 < k).value, below, f"{ir.vector(element)} zeroinitializer")
                    vector = ir.shuffle(vector, below, [i // 2 + i % 2 * ir.lanes for i in range(2 * ir.lanes)])
                ir.store(buffer + row * buffer_down + left * 4, vector if pairs else ir.decode(vector, dtype))


def _transposed(ir: Routine, square: list[str]) -> list[str]:
    """Interleave the upper rows with the lower ones, until each row has become a column."""
    half = ir.lanes // 2
    orders = [[start + i // 2 + i % 2 * ir.lanes for i in range(ir.lanes)] for start in (0, half)]
    for _ in range(half.bit_length()):
        square = [ir.shuffle(square[row], square[row + half], order) for row in range(half) for order in orders]
    return square


def walk_of(dtype: DType, down: int, across: int) -> str:
    """The quickest way for `pack` to read a matrix."""
    return CONTIGUOUS if across == dtype.itemsize else TRANSPOSED if down == dtype.itemsize else STRIDED
