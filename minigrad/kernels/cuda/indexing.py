"""Kernels that follow or check index tensors. The kernel language has no such reads."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...runtime.arrays import Layout, Shape, out_of_range
from ...runtime.cuda import CudaBackend
from ...runtime.cuda_jobs import ARRAY, KernelJob
from ...runtime.dtypes import HALVES, INTEGERS, DType, int64
from ...runtime.jobs import Jobs, in_place
from ..loops import broadcast_strides, merged_axes
from .prelude import BODY, PRELUDE, STORED, declared

_THREADS, _MOST_BLOCKS = 256, 1 << 13


def _visit(
    backend: CudaBackend,
    shape: Shape,
    strides: Sequence[Shape],
    statements: Sequence[str],
    words: dict[str, int],
    checks: bool = False,
) -> Jobs:
    """The launch that runs `statements` for each element of a shape, where `at0`, `at1`, ... point into the arrays."""
    count, slots = math.prod(shape), range(len(strides))
    if not count:
        return Jobs([])
    axes = merged_axes(shape, strides, range(len(shape)))
    words = {**words, "count": count}
    lines = [f"char* at{slot} = data{slot};" for slot in slots] + ["i64 rest = element;"]
    for axis, (size, steps) in reversed(list(enumerate(axes))):
        words |= {f"size{axis}": size} | {f"stride{slot}_{axis}": step for slot, step in enumerate(steps)}
        lines.append(
            f"const i64 index{axis} = rest % size{axis}; rest /= size{axis};" if axis else "const i64 index0 = rest;"
        )
        lines += [f"at{slot} += index{axis} * stride{slot}_{axis};" for slot in slots]
    body = [
        *declared(len(slots), {}, list(words)),
        "const i64 step = (i64)grid.along * blockDim.x;",
        "for (i64 element = (i64)grid.x * blockDim.x + threadIdx.x; element < count; element += step) {",
        *(f"  {line}" for line in (*lines, *statements)),
        "}",
    ]
    job = KernelJob(
        backend=backend,
        code="\n".join([PRELUDE, f"{BODY} {{", *(f"  {line}" for line in body), "}"]),
        grid=(min(-(-count // _THREADS), _MOST_BLOCKS), 1),
        block=(_THREADS, 1),
        places=in_place(len(slots)),
        kinds=(ARRAY,) * len(slots),
        words=tuple(words.values()),
        checks=checks,
    )
    return Jobs([job])


def _at(slot: int, dtype: DType) -> str:
    return f"*({STORED[dtype]}*)at{slot}"


def check_range(backend: CudaBackend, op: str, ids: Layout, low: int, high: int, ignored: int | None = None) -> Jobs:
    """The launch that reports an id which is neither from `low` up to `high`, nor `ignored`."""
    words = dict(zip(("fault", "check"), backend.check(out_of_range, op, low, high)), low=low, high=high)
    words |= {"ignores": ignored is not None, "ignored": ignored or 0}
    statements = [
        f"const i64 id = {_at(0, ids.dtype)};",
        "if ((id < low || id >= high) && !(ignores && id == ignored)) report(fault, check, id);",
    ]
    return _visit(backend, ids.shape, [ids.strides], statements, words, checks=True)


def _refusal(error: Callable[[str], Exception], message: str, dtype: DType | None, word: int) -> Exception:
    if dtype is None:
        return error(message)
    return error(message.format(str(dtype.type(word if dtype in INTEGERS else np.int64(word).view(np.float64)))))


def refuse(
    backend: CudaBackend, error: Callable[[str], Exception], message: str, faults: Layout, *named: Layout
) -> Jobs:
    """The launch that reports a true element of `faults`, with that of a second array for the {} in the message."""
    value, dtype = "0", None
    for x in named:
        value, dtype = f"widen({_at(1, x.dtype)})" if x.dtype in HALVES else _at(1, x.dtype), x.dtype
        value = value if dtype in INTEGERS else f"__double_as_longlong({value})"
    words = dict(zip(("fault", "check"), backend.check(_refusal, error, message, dtype)))
    strides = [broadcast_strides(x.shape, x.strides, faults.shape) for x in (faults, *named)]
    return _visit(backend, faults.shape, strides, [f"if (*at0) report(fault, check, {value});"], words, checks=True)


def move(
    backend: CudaBackend,
    how: str,
    arrays: Sequence[Layout],
    strides: Sequence[Shape],
    axes: Sequence[int],
    shape: Shape,
) -> Jobs:
    """The launch on the arrays `(x, values, *indices)` that does "take", "put" or "add": see `indexing.move`.

    They are visited with `strides` over `shape`. An index that is out of range takes zeros and writes nothing.
    """
    x, values, *indices = arrays
    statements, words = ["bool inside = true;"], dict[str, int]()
    for slot, (axis, index) in enumerate(zip(axes, indices), 2):
        words |= {f"length{slot}": x.shape[axis], f"step{slot}": x.strides[axis]}
        statements += [
            f"i64 id{slot} = {_at(slot, index.dtype)};",
            f"id{slot} += id{slot} < 0 ? length{slot} : 0;",
            f"inside &= id{slot} >= 0 && id{slot} < length{slot};",
            f"at0 += inside ? id{slot} * step{slot} : 0;",
        ]
    there, value = _at(0, x.dtype), _at(1, values.dtype)
    if how == "add":
        kind = "u64" if x.dtype == int64 else STORED[x.dtype]
        term = f"widen({value})" if values.dtype in HALVES else value
        statements.append(f"if (inside) atomicAdd(({kind}*)at0, ({kind}){term});")
    elif how == "put":
        statements.append(f"if (inside) {there} = {value};")
    else:
        statements.append(f"if (inside) {value} = {there}; else {value} = {{}};")
    return _visit(backend, shape, strides, statements, words)


def copy_unless_same(backend: CudaBackend, x: Layout, out: Layout) -> Jobs:
    """The launch that copies an array, and does nothing if it is given the same one twice."""
    statements = ["if (data0 == data1) return;", f"{_at(1, x.dtype)} = {_at(0, x.dtype)};"]
    return _visit(backend, x.shape, [x.strides, out.strides], statements, {})
