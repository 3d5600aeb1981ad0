"""The launches that read and write at the places that integer arrays name, and that check values."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ..runtime.arrays import Array, Backend, Launch, Layout, Shape, out_of_range
from ..runtime.cuda import CudaBackend
from ..runtime.dtypes import FLOATS, compute_dtype, int64
from ..runtime.jobs import Dispatch, Piece, sequence
from . import kernel
from .copies import clearer, copier, through_copies
from .cpu import indexing as cpu_indexing
from .cuda import indexing as cuda_indexing
from .loops import broadcast_strides


def check_range(backend: Backend, op: str, ids: Layout, low: int, high: int, ignored: int | None = None) -> Launch:
    """The launch that raises unless every id is from `low` up to `high`, or is `ignored`."""
    if isinstance(backend, CudaBackend):
        return cuda_indexing.check_range(backend, op, ids, low, high, ignored)
    if 0 in ids.strides:  # an expanded index is read once
        ids = ids.viewed(lambda x: x[(*(slice(None if step else 1) for step in x.strides), ...)])
    launch = _check(backend, lambda value: out_of_range(op, low, high, int(value)), ids, ids, low, high, ignored)
    return sequence([(launch, [Piece(0, ids)] * 2)])


def refuse(backend: Backend, error: Callable[[str], Exception], message: str, *inputs: Layout) -> Launch:
    """The launch that raises for a true element of an array, with that of a second one for the {} in the message."""
    if isinstance(backend, CudaBackend):
        return cuda_indexing.refuse(backend, error, message, *inputs)
    launch = _check(backend, lambda x: error(message.format(str(x)) if inputs[1:] else message), inputs[0], inputs[-1])
    return sequence([(launch, [0, len(inputs) - 1])])


def _check(
    backend: Backend,
    error: Callable[[np.generic], Exception],
    ids: Layout,
    named: Layout,
    low: int = 0,
    high: int = 1,
    ignored: int | None = None,
) -> Launch:
    """On the host: raise at the first id that is out of range, with the element of `named` at that place."""

    def by_library(arrays: tuple[Array, ...]) -> None:
        bad = ((arrays[0] < low) | (arrays[0] >= high)) & (ignored is None or arrays[0] != ignored)
        if bad.any():
            raise error(arrays[1][bad][0])

    if not kernel.compiles_for(backend, ()):
        return by_library
    taken = [x if x.contiguous else x.like() for x in (ids, named)]
    launch = cpu_indexing.check(
        lambda word: error(np.array([word]).view(named.dtype)[0]), ids, named, low, high, ignored
    )
    return through_copies(backend, launch, (ids, named), taken, (0, 1), ())


class Selection(NamedTuple):
    """Index arrays for `axes`. They select `shape`, in which their own axes start at `place`."""

    axes: tuple[int, ...]
    shape: Shape
    place: int


def move(backend: Backend, how: str, at: Selection, inputs: Sequence[Layout], out: Layout) -> Launch:
    """The launch on `(*inputs, out)`, where the inputs end with the indices, whose range it does not check.

    "take" begins with x, "put" and "add" with x and the values, and "add to zeros" with the values.
    """
    start, result = len(inputs) - len(at.axes), len(inputs)
    # Sums are taken in float32, float64 or int64, for which a GPU has atomic ones. Halves are rounded once.
    wide = out.dtype if how in ("take", "put") else compute_dtype(out.dtype) if out.dtype in FLOATS else int64
    layouts = (*inputs, out if wide == out.dtype else out.like(dtype=wide))
    x, values = (0, result) if how == "take" else (result, start - 1)
    places = [x, values, *range(start, result)]
    steps: list[Dispatch] = [(_moves(backend, how.split()[0], at, [layouts[place] for place in places]), places)]
    if how == "add to zeros":
        steps.insert(0, (clearer(backend, layouts[x]), [x]))
    elif how != "take":
        steps.insert(0, ((_copy_unless_same if wide == out.dtype else copier)(backend, inputs[0], layouts[x]), [0, x]))
    return through_copies(backend, sequence(steps), (*inputs, out), layouts, (), [result])


def _copy_unless_same(backend: Backend, x: Layout, out: Layout) -> Launch:
    if isinstance(backend, CudaBackend):
        return cuda_indexing.copy_unless_same(backend, x, out)
    return _moves(backend, "take", Selection((), x.shape, 0), [x, out])


def _moves(backend: Backend, how: str, at: Selection, arrays: Sequence[Layout]) -> Launch:
    """The launch on `(x, values, *indices)` that does "take", "put" or "add" between `x[indices]` and the values."""
    (x, values, *indices), shape = arrays, at.shape
    others = [stride for axis, stride in enumerate(x.strides) if axis not in at.axes]
    stop = at.place + len(shape) - len(others)
    strides = [
        (*others[: at.place], *[0] * (stop - at.place), *others[at.place :]),
        broadcast_strides(values.shape, values.strides, shape),
        *(broadcast_strides(each.shape, each.strides, shape[:stop]) + (0,) * (len(shape) - stop) for each in indices),
    ]
    if isinstance(backend, CudaBackend):
        return cuda_indexing.move(backend, how, arrays, strides, at.axes, shape)
    if kernel.compiles_for(backend, [values.dtype] * (how == "add")):
        return cpu_indexing.move(how, arrays, strides, at.axes, shape)
    return partial(_by_library, how, at)


def _by_library(how: str, at: Selection, arrays: tuple[Array, ...]) -> None:
    x, values, *indices = arrays
    key = tuple(dict(zip(at.axes, indices)).get(axis, slice(None)) for axis in range(x.ndim))
    if how == "take":
        values[...] = x[key]
    elif how == "put":
        x[key] = values
    else:
        with np.errstate(all="ignore"):
            np.add.at(x, key, values.reshape(values.shape[max(values.ndim - len(at.shape), 0) :]).astype(x.dtype))
