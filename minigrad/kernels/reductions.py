"""The launches of the sums and positions that are more than a formula along the last axis."""

import math
from types import ModuleType

import numpy as np

from ..runtime.arrays import Array, Backend, Launch, Layout, Shape, reshaped
from ..runtime.dtypes import FLOATS, DType, compute_dtype, float32, float64, int64
from ..runtime.jobs import Jobs, Piece, sequence
from . import kernel, sums
from .copies import through_float64
from .program import BOOL, SCANS, Expr, Program, call, where
from .spec import Output, Spec


def _over_views(spec: Spec, backend: Backend, x: Piece, out: Piece) -> Launch:
    """The launch of a kernel that sees its argument and its output in other layouts."""
    launch = kernel.prepare(spec, backend, [x.layout], [out.layout])
    # Jobs read no shapes. Given as they are, `compile` may fuse them, which it cannot do for running totals.
    as_it_is = isinstance(launch, Jobs) and not (x.offset or out.offset or spec.program.ops & SCANS)
    return launch if as_it_is else sequence([(launch, [x, out])])


def summation(backend: Backend, x: Layout, out: Layout, kept: Shape, divisor: int) -> Launch:
    """The launch that sums over the axes along which the shape `kept` broadcasts to that of x, and divides."""

    def of_nothing(arrays: tuple[Array, ...]) -> None:
        arrays[1][...] = 0 if divisor else math.nan

    if not x.size:
        return backend.selecting(of_nothing)
    summed = [own != target for own, target in zip(x.shape[::-1], kept[::-1] + (1,) * x.ndim) if own != 1]
    along_rows, size = summed == sorted(summed, reverse=True), out.size
    domain, total = ((size, x.size // size), (size, 1)) if along_rows else ((x.size // size, size), (size,))
    # A sum of floats over the trailing axes, or over all but the last, is a kernel that `compile` can fuse with others.
    fits = x.dtype in FLOATS and (along_rows or (summed == sorted(summed) and size == x.shape[-1]))
    if not (fits and (rows := reshaped(x, domain))):
        spec, (terms,), (totals,) = sums.summation([x], [out.like(kept)], divisor)
        return _over_views(spec, backend, Piece(0, terms), Piece(1, totals))
    term, precision = Expr("load", value=0), compute_dtype(x.dtype)
    term = call("sum", term) if along_rows else term
    if divisor != 1:
        # A row's length is data, so that a new one compiles nothing.
        term, precision = term / Expr("columns") if along_rows else term * Expr("const", value=1 / divisor), float64
    spec = Spec(Program([term]), domain, precision, (Output(total, x.dtype, wide=not along_rows),))
    return _over_views(spec, backend, Piece(0, rows), Piece(1, x.like(total)))


def _along(backend: Backend, value: Expr, precision: DType, x: Layout, out: Layout, axis: int, step: int = 1) -> Launch:
    """The launch of a program whose rows lie along an axis, or with a `step` of -1 against it."""
    program = Program([value])

    def prepare(*layouts: Layout) -> Launch:
        rows, results = (Piece(*x).viewed(lambda y: np.moveaxis(y, axis, -1)[..., ::step]) for x in enumerate(layouts))
        output = Output(results.layout.shape, results.layout.dtype, wide=value.op in SCANS)
        return _over_views(Spec(program, rows.layout.shape, precision, (output,)), backend, rows, results)

    if not out.size:
        return Jobs([])
    return through_float64(backend, prepare, x, out) if value.op in SCANS else prepare(x, out)


def total(backend: Backend, x: Layout, out: Layout, which: str, axis: int, reverse: bool = False) -> Launch:
    """The launch of "cumsum", "cumprod" or "prod" along an axis, which is kept. It computes in 64 bits."""
    precision = float64 if x.dtype in FLOATS else int64
    return _along(backend, call(which, Expr("load", value=0)), precision, x, out, axis, -1 if reverse else 1)


def position(backend: Backend, x: Layout, out: Layout, which: str, axis: int) -> Launch:
    """The launch that finds the "argmax" or "argmin" along an axis, or the positions of a "cummax" or "cummin"."""
    value, is_running = Expr("load", value=0), which.startswith("cum")
    # float32 could not count so many columns, and CuPy would flush its denormals.
    is_long = is_running or x.dtype == float64 or x.shape[axis] > 1 << 24
    precision = int64 if x.dtype not in FLOATS else float64 if is_long else float32
    if which.endswith("min"):
        value = call("neg" if x.dtype in FLOATS else "not", value)
    tests = call("eq", value, call("cummax" if is_running else "max", value)), call("ne", value, value)
    is_record, column = Expr("or", tests, kind=BOOL), Expr("column")
    # As in PyTorch, the first of equal extremes counts, but for a running one the latest.
    if is_running:
        return _along(backend, call("cummax", where(is_record, column, 0)), precision, x, out, axis)
    return _along(backend, 0 - call("max", 0 - where(is_record, column, Expr("columns"))), precision, x, out, axis)


def order(x: Array, xp: ModuleType, descending: bool, count: int) -> Array:
    """The first `count` positions of the stable sorting order along the last axis. NaN counts as the largest."""
    if xp is np and 0 < count < x.shape[-1] // 4 and x.size:
        places = _candidates(x, descending, count)
        return np.take_along_axis(places, _sorted(np.take_along_axis(x, places, -1), np, descending, count), -1)
    return _sorted(x, xp, descending, count)


def _sorted(x: Array, xp: ModuleType, descending: bool, count: int) -> Array:
    keys = None
    if xp is np and x.dtype == float32:
        bits = np.where(np.isnan(x), np.nan, x + 0).view(np.int32)
        keys = bits ^ (bits >> 31 & 0x7FFFFFFF)
    elif xp is np and x.dtype.kind == "i" and x.min(initial=0) >= -(1 << 31) and x.max(initial=0) < 1 << 31:
        keys = x
    if keys is not None and x.shape[-1] < 1 << 32:
        # NumPy sorts integers many times sooner than it finds a stable order, so each gets its position as a tail.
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
