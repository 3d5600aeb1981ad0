"""The launches of the sums and positions that are more than a formula along the last axis."""

from types import ModuleType

import numpy as np

from ..runtime.arrays import Array, Backend, Launch, Layout, Shape, reshaped
from ..runtime.cuda import CudaBackend
from ..runtime.dtypes import FLOATS, compute_dtype, float32, float64, int64
from ..runtime.host import HOST
from ..runtime.jobs import Jobs
from . import kernel
from .copies import through_copies
from .cuda import target as cuda_target
from .numpy_target import sum_to
from .program import BOOL, Expr, Program, call, where
from .spec import Output, Spec


def summation(backend: Backend, x: Layout, out: Layout, kept: Shape, divisor: int) -> Launch:
    """The launch that sums over the axes along which the shape `kept` broadcasts to that of x, and divides."""

    def by_library(arrays: tuple[Array, ...]) -> None:
        with np.errstate(all="ignore"):
            total = sum_to(backend.xp, arrays[0], kept).reshape(out.shape)
            arrays[1][...] = total if divisor == 1 else backend.xp.divide(total, divisor)

    summed = [own != target for own, target in zip(x.shape[::-1], kept[::-1] + (1,) * x.ndim) if own != 1]
    along_rows, size = summed == sorted(summed, reverse=True), out.size
    # A kernel sums the trailing axes, or all but the last.
    fits = x.dtype in FLOATS and (along_rows or (summed == sorted(summed) and size == x.shape[-1]))
    if not x.size or (backend is HOST and not fits):
        return backend.selecting(by_library)
    domain, total = ((size, x.size // size), (size, 1)) if along_rows else ((x.size // size, size), (size,))
    term, rows = Expr("load", value=0), reshaped(x, domain)
    if isinstance(backend, CudaBackend) and not (fits and rows):
        return cuda_target.summation(backend, [x], [out.like(kept)], 1 / divisor)
    term, precision = call("sum", term) if along_rows else term, compute_dtype(x.dtype)
    if divisor != 1:
        # A row's length is data, so that a new one compiles nothing.
        term, precision = term / Expr("columns") if along_rows else term * Expr("const", value=1 / divisor), float64
    spec = Spec(Program([term]), domain, precision, (Output(total, x.dtype, wide=not along_rows),))
    launch = kernel.prepare(spec, backend, [rows or x.like(domain)], [x.like(total)])
    if isinstance(launch, Jobs):  # they read no shapes
        return through_copies(backend, launch, (x, out), (x if rows else x.like(), out), [0], ())
    return lambda arrays: launch(((arrays[0] if rows else arrays[0].copy()).reshape(domain), arrays[1]))


def position(backend: Backend, x: Layout, out: Layout, which: str, axis: int) -> Launch:
    """The launch that finds the "argmax" or "argmin" along an axis, which is kept."""
    if backend is HOST:
        find, wide = getattr(np, which), compute_dtype(x.dtype)
        return lambda arrays: np.copyto(arrays[1], find(arrays[0].astype(wide, copy=False), axis, keepdims=True))
    x, out = (each.viewed(lambda array: np.moveaxis(array, axis, -1)) for each in (x, out))
    is_long = x.dtype == float64 or x.shape[-1] > 1 << 24  # float32 could not count the columns
    precision = int64 if x.dtype not in FLOATS else float64 if is_long else float32
    value = Expr("load", value=0)
    if which == "argmin":
        value = call("neg" if x.dtype in FLOATS else "not", value)
    tests = call("eq", value, call("max", value)), call("ne", value, value)
    first = call("max", 0 - where(Expr("or", tests, kind=BOOL), Expr("column"), Expr("columns")))
    spec = Spec(Program([0 - first]), x.shape, precision, (Output(out.shape, int64, wide=False),))
    return kernel.prepare(spec, backend, [x], [out])


def order(x: Array, xp: ModuleType, descending: bool, count: int) -> Array:
    """The first `count` positions of the stable sorting order along the last axis. NaN counts as the largest."""
    if xp is np and 0 < count < x.shape[-1] // 4 and x.size:
        places = _candidates(x, descending, count)
        return np.take_along_axis(places, _sorted(np.take_along_axis(x, places, -1), np, descending, count), -1)
    return _sorted(x, xp, descending, count)


def _sorted(x: Array, xp: ModuleType, descending: bool, count: int) -> Array:
    if xp is np and x.dtype == float32 and x.shape[-1] < 1 << 32:
        # NumPy sorts integers many times sooner than it finds a stable order, so each gets its position as a tail.
        bits = np.where(np.isnan(x), np.nan, x + 0).view(np.int32)
        keys = bits ^ (bits >> 31 & 0x7FFFFFFF)
        packed = (~keys if descending else keys).astype(int64) << 32 | np.arange(x.shape[-1])
        return np.sort(packed)[..., :count] & 0xFFFFFFFF
    if not descending:
        return xp.argsort(x, axis=-1, kind="stable")[..., :count]
    return x.shape[-1] - 1 - xp.flip(xp.argsort(xp.flip(x, -1), axis=-1, kind="stable"), -1)[..., :count]


def _candidates(x: np.ndarray, descending: bool, count: int) -> np.ndarray:
    """Positions that include those of the result and of all that tie with it, without sorting the rest."""
    last = x.shape[-1] - count if descending else count - 1
    bound = np.partition(x, last)[..., last, None]
    beaten = x < bound if descending else x > bound
    places = np.flatnonzero(~beaten)
    if places.size == bound.size * count:
        return places.reshape(*x.shape[:-1], -1) % x.shape[-1]
    return np.argsort(beaten, kind="stable")[..., : np.bincount(places // x.shape[-1]).max()]
