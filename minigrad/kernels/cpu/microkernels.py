"""The innermost routines of a matrix product: two ways to multiply in registers, and packing.

They multiply m ≤ `height` rows a by a k × n matrix b, into float32 rows c. `down` is the stride from row to row and
`across` that from column to column, in bytes. No routine touches a byte outside its matrices: a tile that overhangs
the last row computes that row again, and a vector that overhangs a row's end is masked.

A packed matrix is a series of panels, each as wide as a tile, so that a microkernel reads consecutive memory. Its
`across` is the stride from panel to panel, divided by their width.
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
TERMS = 192
_BAND = 8  # the rows that `pack` copies together
# How many bytes ahead dot products ask for b. The hardware's own prefetching stops at the end of each page.
_AHEAD = 384


def _tile_vectors(processor: Processor, height: int) -> int:
    """How many vectors wide a tile of sums can be, with registers left for a row of b and an element of a."""
    return 4 if 4 * (height + 1) < processor.registers else 2


def panel_width(processor: Processor) -> int:
    """The columns of a full tile."""
    return _tile_vectors(processor, HEIGHT) * processor.lanes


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
    a, a_down, a_across, b, b_down, b_across, c, c_down, m, n, k, accumulate = ir.parameters(12)
    a_type, b_type = ("float", "float") if pairs else (storage_type(a_dtype), storage_type(b_dtype))
    size, start = 4 if pairs else b_dtype.itemsize, n * 0

    def widened(x: str, dtype: DType) -> str:
        return x if pairs else ir.decode(x, dtype)

    # A low tile can be wide, and then reads long runs of b.
    widest = max(_tile_vectors(ir.processor, height), ir.processor.registers // 2 // height)
    a_rows, c_rows = _rows(a, a_down, m, height), _rows(c, c_down, m, height)
    for vectors in (widest, *(each for each in (4, 2, 1) if each < widest)):
        width = vectors * ir.lanes
        stop = n - (n - start) % width if vectors > 1 else n
        with ir.range(start, stop, width) as left, ir.range(0, k.at_least(1), TERMS) as front:
            count, inside = None if vectors > 1 else n - left, left % (widest * ir.lanes)
            panel = b + (left - inside) * b_across + inside * size
            for a_row, c_row in zip(a_rows, c_rows):  # each tile fetches its own sums, and a part of a's next rows
                ir.prefetch(c_row + left * 4)
                ir.prefetch(a_row + a_down * height + left * 4)
            sums = [ir.constant(0)] * (height * vectors)
            with ir.range(front, k.at_most(front + TERMS), 2 if pairs else 1, sums) as step:
                # The rows of a share one offset. Unless that is frozen, LLVM steps each of them on its own.
                b_row, along = panel + step * b_down, Word(ir, ir.emit("i64", f"freeze {(step * a_across).value}"))
                ys = [widened(ir.load(b_row + j * ir.lanes * size, b_type, count), b_dtype) for j in range(vectors)]
                for i, a_row in enumerate(a_rows):
                    x = widened(ir.splat(ir.get(a_row + along, a_type)), a_dtype)
                    for j, y in enumerate(ys, i * vectors):
                        sums[j] = _add_product(ir, sums[j], x, y, pairs)
            places = [row + (left + j * ir.lanes) * 4 for row in c_rows for j in range(vectors)]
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
    width, stride = 6 if height == 1 else _tile_vectors(ir.processor, height), ir.lanes * (2 if pairs else 1)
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
                for y in b_columns:
                    ir.prefetch(y + step * b_dtype.itemsize + _AHEAD)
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


def pack(ir: Routine, dtype: DType, pairs: bool, walk: str, panel: int) -> None:
    """Copy a k × n matrix into panels of float32, or of the `pairs` that two rows make.

    The `walk` says how the elements of a row lie. A `panel` is whole vectors wide, or narrower than one. In that case
    each store runs over into the next row, which is written later, and the last one into the panel's padding.
    """
    source, down, across, k, n, buffer, buffer_across = ir.parameters(7)
    assert not pairs or dtype == bfloat16
    element, per_word, done, step = storage_type(dtype), 2 if pairs else 1, k * 0, min(panel, ir.lanes)

    def place(row: Word, left: Word, inside: Word | int) -> Word:
        return buffer + left * buffer_across + (row * (panel // per_word) + inside) * 4

    if walk == TRANSPOSED:
        done = k - k % (ir.lanes * per_word)
        with ir.range(0, n, step) as left:
            starts, inside = _rows(source + left * across, across, n - left, step), left % panel
            corner = place(k * 0, left - inside, inside)
            with ir.range(0, done, ir.lanes * per_word) as top:
                places = [start + top * dtype.itemsize for start in starts]
                square = [ir.load(at, "float") if pairs else ir.decode(ir.load(at, element), dtype) for at in places]
                for line, vector in enumerate(_transposed(ir, square + square[: ir.lanes - step])):
                    ir.store(corner + (top + line * per_word) * (4 * panel // per_word), vector)

    def read(row: Word, left: Word, count: Word | None) -> str:
        vector, *below = (
            ir.load(source + each * down + left * across, element, count, None if walk == CONTIGUOUS else across)
            for each in (row, (row + 1).at_most(k - 1))[:per_word]
        )
        if not pairs:
            return ir.decode(vector, dtype)
        second = ir.select((row + 1 < k).value, below[0], f"{ir.vector(element)} zeroinitializer")
        return ir.shuffle(vector, second, [i // 2 + i % 2 * ir.lanes for i in range(2 * ir.lanes)])

    # A few rows at a time, so that both the loads and the stores come in runs.
    whole = (n + (step - ir.lanes)).at_least(0) // panel * panel if walk == CONTIGUOUS else n * 0
    with ir.range(done, k, _BAND) as top:
        bottom = k.at_most(top + _BAND)
        with ir.range(0, whole, panel) as left, ir.range(top, bottom, per_word) as row:
            ir.prefetch(source + (row + _BAND) * down + left * across)
            for lane in range(0, panel, step):
                ir.store(place(row, left, lane), read(row, left + lane, None))
        with ir.range(whole, n, step) as left, ir.range(top, bottom, per_word) as row:
            ir.store(place(row, left - left % panel, left % panel), read(row, left, n - left))


def _transposed(ir: Routine, square: list[str]) -> list[str]:
    """Swap each bit of the row's index with that of the lane's. Few of these shuffles cross 128 bits, which is slow."""
    lanes = range(ir.lanes)
    for bit in (ir.lanes >> shift for shift in range(1, ir.lanes.bit_length())):
        orders = [[(i & ~bit | row & bit) + ir.lanes * bool(i & bit) for i in lanes] for row in lanes]
        square = [ir.shuffle(square[row & ~bit], square[row | bit], orders[row]) for row in lanes]
    return square


def walk_of(dtype: DType, down: int, across: int) -> str:
    """The quickest way for `pack` to read a matrix."""
    return CONTIGUOUS if across == dtype.itemsize else TRANSPOSED if down == dtype.itemsize else STRIDED
