"""The launches that read and write at the places that integer arrays name, and that check values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import Array, Backend, Launch, Layout, Shape, out_of_range
from ..runtime.cuda import CudaBackend
from ..runtime.dtypes import FLOATS, compute_dtype, int64
from ..runtime.host import HOST
from ..runtime.jobs import Dispatch, sequence
from .copies import clearer, copier, through_copies
from .cuda import indexing as cuda_indexing

_LONG_ROW = 512  # from here on, a call for each row is quicker than an index for each element


def check_range(backend: Backend, op: str, ids: Layout, low: int, high: int, ignored: int | None = None) -> Launch:
    """The launch that raises unless every id is from `low` up to `high`, or is `ignored`."""
    if isinstance(backend, CudaBackend):
        return cuda_indexing.check_range(backend, op, ids, low, high, ignored)

    def launch(arrays: tuple[Array, ...]) -> None:
        bad = (arrays[0] < low) | (arrays[0] >= high)
        if ignored is not None:
            bad &= arrays[0] != ignored
        if bad.any():
            raise out_of_range(op, low, high, int(arrays[0][bad].flat[0]))

    return launch


def refuse(backend: Backend, error: Callable[[str], Exception], message: str, *inputs: Layout) -> Launch:
    """The launch that raises for a true element of an array, with that of a second one for the {} in the message."""
    if isinstance(backend, CudaBackend):
        return cuda_indexing.refuse(backend, error, message, *inputs)

    def launch(arrays: tuple[Array, ...]) -> None:
        if arrays[0].any():
            raise error(message.format(str(arrays[1][arrays[0]][0])) if arrays[1:] else message)

    return launch


class Selection(NamedTuple):
    """Index arrays for `axes`. They select `shape`, in which their own axes start at `place`."""

    axes: tuple[int, ...]
    shape: Shape
    place: int


def move(backend: Backend, how: str, at: Selection, inputs: Sequence[Layout], out: Layout) -> Launch:
    """The launch on `(*inputs, out)`, where the inputs end with the indices, whose range it does not check.

    "take" begins with x, "put" and "add" with x and the values, and "add to zeros" with the values.
    """
    start = len(inputs) - len(at.axes)
    if not isinstance(backend, CudaBackend):
        run = partial({"take": _take, "put": _put}.get(how, _add), at)
        return lambda arrays: run(arrays[-1], arrays[start:-1], *arrays[:start])
    result, indices = len(inputs), dict(zip(at.axes, inputs[start:]))
    # Sums are taken in a dtype that has atomic ones. Halves are rounded once.
    wide = out.dtype if how in ("take", "put") else compute_dtype(out.dtype) if out.dtype in FLOATS else int64
    layouts = (*inputs, out if wide == out.dtype else out.like(dtype=wide))
    x, values = (0, result) if how == "take" else (result, start - 1)
    moves = cuda_indexing.move(backend, how.split()[0], layouts[x], layouts[values], indices, at.shape, at.place)
    first: list[Dispatch] = []
    if how == "add to zeros":
        first = [(clearer(backend, layouts[x]), [x])]
    elif how != "take":
        first = [
            ((cuda_indexing.copy_unless_same if wide == out.dtype else copier)(backend, inputs[0], layouts[x]), [0, x])
        ]
    launch = sequence([*first, (moves, [x, values, *range(start, result)])])
    return through_copies(backend, launch, (*inputs, out), layouts, (), [result])


def _located(at: Selection, x: Array, indices: Sequence[Array]) -> tuple[Array, tuple[Array, ...]]:
    """An array over the memory of x, and the key for it. NumPy follows one flat index sooner than several."""
    if not (1 < len(indices) == x.ndim and x.flags.c_contiguous and x.size):
        by_axis = dict(zip(at.axes, indices))
        return x, tuple(by_axis.get(axis, slice(None)) for axis in range(max(at.axes) + 1))
    flat: Array = 0
    for size, index in zip(x.shape, indices):
        index = index.astype(int64, copy=False)
        flat = flat * size + (index if index.min(initial=0) >= 0 else index % size)
    return x.reshape(-1), (flat,)


def _take(at: Selection, out: Array, indices: Sequence[Array], *operands: Array) -> None:
    x, key = _located(at, operands[0], indices)
    out[...] = x[key]


def _put(at: Selection, out: Array, indices: Sequence[Array], *operands: Array) -> None:
    if out is not operands[0]:
        out[...] = operands[0]
    out, key = _located(at, out, indices)
    out[key] = operands[1]


def _add(at: Selection, out: Array, indices: Sequence[Array], *operands: Array) -> None:
    """Repeated indices count every time. Halves are rounded once."""
    start, values, wide = operands[0] if operands[1:] else 0, operands[-1], compute_dtype(out.dtype)
    total = out if wide == out.dtype and out.flags.c_contiguous else HOST.allocator(out.shape, wide)()
    if total is not start:
        total[...] = start
    values = values.astype(wide, copy=False)
    if values.shape != at.shape:
        values = np.broadcast_to(values.reshape(values.shape[max(values.ndim - len(at.shape), 0) :]), at.shape)
    with np.errstate(all="ignore"):
        if at.axes == (0,) and math.prod(out.shape[1:]) >= _LONG_ROW:
            for index, row in zip(indices[0].ravel().tolist(), values.reshape(-1, *out.shape[1:])):
                np.add(target := total[index], row, out=target)
        else:
            target, key = _located(at, total, indices)
            if len(key) == 1 and target.size:  # `ufunc.at` is quick only with a flat index into a flat array
                width = target.size // len(target)
                key = ((key[0].reshape(-1, 1).astype(np.intp) * width + np.arange(width)).reshape(-1),)
                target, values = target.reshape(-1), values.reshape(-1)
            np.add.at(target, key, values)
    if total is not out:
        HOST.store(out, total)
