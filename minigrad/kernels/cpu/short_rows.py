"""The job that copies or adds an array with short rows, such as those of an image.

An ordinary kernel divides to find each row and ends it with masked stores, which takes far longer than a short row's
elements do. Here a row is moved in blocks, of which the last overlaps the one before.
"""

import math

from ...runtime.arrays import Layout
from ...runtime.dtypes import DType
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Jobs, in_place
from .routines import Processor, Routine, Word, as_plan, batch_axes, compiled
from .vectors import storage_type

_LONGEST, _CHUNK_ELEMENTS = 256, 1 << 14


def _job(ir: Routine, dtype: DType, block: int, lanes: int, adds: bool) -> None:
    plan, args, chunk = ir.parameters(3)
    axes, count, share, rows, columns, source_down, source_across, down, across = ir.words(plan, 9)
    vector, last = f"<{lanes} x {storage_type(dtype)}>", columns - block

    def result(column: Word) -> tuple[Word, str]:
        at = out + row * down + column * across
        value = ir.get(source + row * source_down + column * source_across, vector)
        return at, ir.binary("fadd", ir.get(at, vector), value) if adds else value

    with ir.range(chunk * share, count.at_most(chunk * share + share)) as matrix:
        source, out = ir.locate(matrix, plan + axes, ir.words(args, 2))
        with ir.range(0, rows) as row:
            end = [result(last + i) for i in range(0, block, lanes)]  # read first, so that the overlap is added once
            with ir.range(0, last, block) as left:
                for i in range(0, block, lanes):
                    ir.put(*result(left + i))
            for at, value in end:
                ir.put(at, value)


def prepare(source: Layout, out: Layout, adds: bool) -> Jobs | None:
    """The launch on `(source, out)`, of one shape and floating-point dtype. None if an ordinary kernel is as good."""
    axes = sorted(range(out.ndim), key=lambda i: (out.shape[i] > 1, -max(abs(source.strides[i]), abs(out.strides[i]))))
    source, out = (x.viewed(lambda array: array.transpose(axes)) for x in (source, out))
    if out.ndim < 3 or not out.size or out.shape[-1] > _LONGEST:
        return None
    *batch, rows, columns = out.shape
    is_contiguous = source.strides[-1] == out.strides[-1] == out.dtype.itemsize
    block = min(1 << columns.bit_length() - 1, 16 if is_contiguous else 2)
    count, share = math.prod(batch), -(-_CHUNK_ELEMENTS // (rows * columns))
    sizes = count, share, rows, columns, *source.strides[-2:], *out.strides[-2:]
    plan = as_plan([batch_axes(tuple(batch), (source, out)), *sizes])
    code = compiled(_job, Processor.this(), out.dtype, block, block if is_contiguous else 1, adds)
    return Jobs([HostJob(code, plan, -(-count // share), count <= share, places=in_place(2))])
