"""The jobs that follow or check index tensors. The kernel language has no such reads."""

import math
from collections.abc import Callable, Sequence

from ...runtime import threads
from ...runtime.arrays import Layout, Shape
from ...runtime.dtypes import DType
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Jobs, in_place
from ..loops import merged_axes
from ..program import BOOL, WHOLE
from .routines import Processor, Routine, Word, as_plan, compiled
from .vectors import storage_type

_CHUNK_ELEMENTS = 1 << 14
_LONG_ROW, _MOST_CHECKS = 16, 32


def _check(ir: Routine, dtype: DType, named_size: int) -> None:
    plan, args, chunk = ir.parameters(3)
    error, count, block, low, span, ignores, ignored = ir.words(plan, 7)
    ids, named = ir.words(args, 2)

    def is_bad(index: Word) -> str:
        x = ir.decode(ir.load(ids + index * dtype.itemsize, storage_type(dtype)), dtype, WHOLE)
        outside = ir.binary("icmp uge", ir.binary("sub", x, ir.splat(low.value)), ir.splat(span.value))
        counts = ir.binary("or", ir.binary("icmp ne", x, ir.splat(ignored.value)), ir.splat((ignores < 1).value))
        return ir.binary("and", outside, counts)

    stop, found = (chunk * block + block).at_most(count), [ir.constant(0, BOOL)]
    whole = stop - stop % ir.lanes
    with ir.range(chunk * block, whole, ir.lanes, found) as index:
        found[0] = ir.binary("or", found[0], is_bad(index))
    failed, ir.lanes = [ir.any(found[0])], 1
    with ir.range(whole, stop, 1, failed) as index:
        failed[0] = ir.binary("or", failed[0], ir.any(is_bad(index)))
    # Every chunk that fails looks for the first bad id of all, so that their reports agree.
    first = [count.value]
    with ir.range(0, ir.choose(Word(ir, failed[0]), stop, 0), 1, first) as index:
        first[0] = ir.select(ir.any(is_bad(index)), index.at_most(Word(ir, first[0])).value, first[0])
    with ir.when(Word(ir, first[0]) < count):
        ir.put(args - 16, error.value)
        ir.put(args - 8, ir.get(named + Word(ir, first[0]) * named_size, f"i{8 * named_size}"))


def check(
    error: Callable[[int], Exception], ids: Layout, named: Layout, low: int, high: int, ignored: int | None = None
) -> Jobs:
    """The launch on two contiguous arrays that raises at the first id which is not in the range, nor `ignored`.

    The error is made from a word whose low bytes are the other array's element at that place.
    """
    block = _CHUNK_ELEMENTS * max(ids.size // (_MOST_CHECKS * _CHUNK_ELEMENTS), 4)
    plan = as_plan([id(error), ids.size, block, low, high - low, ignored is not None, ignored or 0])
    code, chunks = compiled(_check, Processor.this(), ids.dtype, named.dtype.itemsize), -(-ids.size // block)
    return Jobs([HostJob(code, plan, chunks, chunks < 2, error=error, checks=True, places=in_place(2))])


def _move(
    ir: Routine, how: str, dtype: DType, given: DType, indices: Sequence[tuple[DType, bool]], is_dense: bool
) -> None:
    """`indices` has each one's dtype, and whether it changes along a row. In dense rows none does."""
    plan, args, chunk = ir.parameters(3)
    count = 2 + len(indices)
    rows, columns, block_rows, block_columns, owners, share, axes, *words = ir.words(plan, 7 + 3 * count - 4)
    steps, lengths, strides = words[:count], words[count::2], words[count + 1 :: 2]
    starts = ir.words(args, count)

    def compare(test: str, a: Word, b: Word) -> Word:
        return Word(ir, ir.binary(f"icmp {test}", a.value, b.value))

    def followed(x: Word, places: Sequence[Word], along_row: bool) -> Word:
        for place, length, stride, (kind, varies) in zip(places[2:], lengths, strides, indices):
            if varies == along_row:
                index = ir.convert("sext" if kind.kind == "i" else "zext", ir.get(place, storage_type(kind)), "i64")
                with ir.when(compare("uge", Word(ir, index), length), found := [index]):
                    # Indices have been checked, but not even one that changed since then must lead outside.
                    wrapped = Word(ir, index) + length
                    found[0] = ir.choose(compare("ult", wrapped, length), wrapped, 0).value
                x += Word(ir, found[0]) * stride
        return x

    def visit(x: Word, value: Word) -> None:
        element = storage_type(dtype)
        if how == "add":
            term = ir.decode(ir.load(value, storage_type(given)), given)
            ir.put(x, ir.binary("add" if element == "i64" else "fadd", ir.load(x, element), term))
        else:
            ir.put(*((value, ir.load(x, element)) if how == "take" else (x, ir.load(value, element))))

    ir.real, lanes = storage_type(dtype), 64 // dtype.itemsize
    block, across = chunk // owners, (columns + block_columns - 1) // block_columns
    top, left = block // across * block_rows, block % across * block_columns
    right = (left + block_columns).at_most(columns)
    if not indices:  # a copy onto itself
        rows = ir.choose(compare("eq", *starts), 0, rows)
    with ir.range(top, (top + block_rows).at_most(rows)) as row:
        places = ir.locate(row, plan + axes, starts)
        x = followed(places[0], places, along_row=False)
        with ir.when(compare("eq", (x - starts[0]) // share % owners, chunk % owners)):
            whole = right - (right - left) % lanes if is_dense else left
            following = [(place + left * step).value for place, step in zip([x, *places[1:]], steps)]
            for ir.lanes, start, stop in [(lanes, left, whole), (1, whole, right)][not is_dense :]:
                with ir.range(start, stop, ir.lanes, following):
                    at = [Word(ir, place) for place in following]
                    visit(followed(at[0], at, along_row=True), at[1])
                    following[:] = [(place + step * ir.lanes).value for place, step in zip(at, steps)]


def move(how: str, arrays: Sequence[Layout], strides: Sequence[Shape], axes: Sequence[int], shape: Shape) -> Jobs:
    """The launch on the arrays `(x, values, *indices)` that does "take", "put" or "add": see `indexing.move`.

    They are visited with `strides` over `shape`. Each element of x is written by one thread, in the indices' order.
    """
    (x, values, *indices), size = arrays, math.prod(shape)
    if not size:
        return Jobs([])
    *outer, (columns, steps) = merged_axes(shape, strides, range(len(shape))) or [(1, [0] * len(arrays))]
    rows, brief = size // columns, size <= _CHUNK_ELEMENTS
    block_columns = min(columns, _CHUNK_ELEMENTS) if how == "take" else columns
    block_rows = -(-_CHUNK_ELEMENTS // block_columns) if how == "take" else rows
    # Threads that write all go through every row, and each takes those that lead into its share of x.
    owners = 1 if how == "take" or brief or columns < _LONG_ROW else min(threads.pool.size, rows)
    words = [rows, columns, block_rows, block_columns, owners, max(x.nbytes // owners, 1)]
    located = len(outer), *(word for length, each in reversed(outer) for word in (length, *each))
    plan = as_plan([*words, located, *steps, *(word for axis in axes for word in (x.shape[axis], x.strides[axis]))])
    kinds = tuple((index.dtype, step != 0) for index, step in zip(indices, steps[2:]))
    is_dense = steps == [x.dtype.itemsize, values.dtype.itemsize, *[0] * len(indices)]
    code = compiled(_move, Processor.this(), how, x.dtype, values.dtype, kinds, is_dense)
    chunks = -(-rows // block_rows) * -(-columns // block_columns) * owners
    return Jobs([HostJob(code, plan, chunks, brief, places=in_place(len(arrays)))])
