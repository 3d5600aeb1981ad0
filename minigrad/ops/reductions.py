"""Sums, maxima and orders over any axes."""

import math
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from ..engine.node import Kept, Needs
from ..engine.op import Inputs, Op
from ..engine.operand import Operand
from ..formula.primitives import Primitive
from ..formula.symbol import Symbol, call
from ..formula.value import where
from ..kernels import kernel, program
from ..kernels.program import BOOL, Expr, Program
from ..kernels.spec import Output, Spec
from ..runtime.arrays import Array, Backend, Launch, Layout
from ..runtime.checks import Dims, DTypeError, ShapeError, axes_of, axis_of
from ..runtime.dtypes import FLOATS, compute_dtype, float32, float64, int64
from ..runtime.host import HOST
from .fused import Fused, fused
from .layers import nearly_centred, rescaling
from .shape import Copy, Grads, Permute, reshape, summing, swap_axes, through_copies

_ALONG_ROWS = {
    "sum": fused(lambda x: x.sum(-1, keepdim=True), "sum"),
    "mean": fused(lambda x: x.mean(-1, keepdim=True), "mean"),
    "amax": fused(lambda x: x.amax(-1, keepdim=True), "amax"),
}


def count_over(name: str, x: Operand, dim: Dims) -> int:
    """How many elements go into each result of a reduction."""
    return math.prod(x.shape[axis] for axis in axes_of(name, dim, x.ndim))


def reduce(name: str, x: Operand, dim: Dims, keepdim: bool) -> Any:
    """The "mean" or "amax" of a tensor over `dim`, and inside a formula also the "sum"."""
    if name == "amax" and count_over(name, x, dim) == 0:
        raise ShapeError(f"{name}: cannot reduce an empty axis of shape {x.shape}")
    if name == "mean" and x.dtype not in FLOATS:
        raise DTypeError(f"mean: expected a floating-point tensor, got {x.dtype}; call .float() first")
    if name != "mean" or x._layout.traced:
        return over(_ALONG_ROWS[name], x, dim, keepdim)
    mean = summing(name, x.shape, dim, keepdim)
    return mean(x) if x.dtype != float64 else replace(mean, divisor=1)(x) / mean.divisor


def as_rows(name: str, x: Operand, dim: Dims) -> Any:
    """A matrix with a row for each result of a reduction over `dim`."""
    axes = axes_of(name, dim, x.ndim)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = math.prod(x.shape[axis] for axis in others), count_over(name, x, dim)
    rows = reshape(Permute((*others, *axes))(x), shape)
    # A kernel sweeps a row several times, so it pays to gather the elements once.
    return rows if rows._layout.strides[1] == x.dtype.itemsize else Copy()(rows)


def over(op: Fused, x: Operand, dim: Dims, keepdim: bool, *numbers: float) -> Any:
    """Apply a formula that reduces the last axis to the axes `dim`."""
    axes = axes_of(op.name, dim, x.ndim)
    if axes not in ((), (x.ndim - 1,)):
        x._refuse_in_formula(f"{op.name} over dim={dim} of shape {x.shape}")
    rows = x if x._layout.traced or axes == (x.ndim - 1,) else as_rows(op.name, x, axes)
    return reshape(op(rows, *numbers), summing("sum", x.shape, axes, keepdim).result)


def _p_norm(x: Symbol, p: float) -> Symbol:
    if abs(p) == math.inf:
        return x.abs().amax(-1, True).clamp(min=0) if p > 0 else x.abs().amin(-1, True)
    if p in (0, 1):
        return (x.abs() if p else where(x == 0, x.abs(), 1)).sum(-1, True)

    def body(x: Symbol) -> Symbol:
        if p == 2:
            return ((x * rescaling(x)) ** 2).sum(-1, True).sqrt() / rescaling(x)
        top = _p_norm(x, p * math.inf)
        top = where((top > 0) & (top < math.inf), top, 1)
        return ((x.abs() / top) ** p).sum(-1, True) ** (1 / p) * top

    def pullback(g: Symbol, out: Symbol, x: Symbol) -> list[Symbol]:
        # At its corner the norm gets the gradient 0.
        flat = out == 0 if p == 2 else (out == 0) | (x == 0)
        share = where(flat, 1, x) / where(out == 0, 1, out)
        return [where(flat, 0, g * (share if p == 2 else share.sign() * share.abs() ** (p - 1)))]

    return call(Primitive("norm", pullback, body=body), (x,))


@lru_cache(maxsize=64)
def norm(p: float) -> Fused:
    """The p-norm of each row. Its powers overflow only where the result does."""
    return fused(lambda x: _p_norm(x._real(), p).to(x._real().dtype), "norm")


def _centred(x: Symbol) -> Symbol:
    x = nearly_centred(x._real())
    return x - x.mean(-1, True)


@fused
def var(x: Symbol, freedom: Symbol, scale: Symbol) -> Symbol:
    """The squared deviations of each row over `freedom`. Their sum is kept small by the power of two `scale`."""
    x = _centred(x)
    return (x * (x * scale)).sum(-1, True) / (freedom * scale)


@fused
def std(x: Symbol, freedom: Symbol) -> Symbol:
    """The square root of `var`."""
    return (_p_norm(_centred(x), 2) / freedom.sqrt()).to(x._real().dtype)


def along(op: Op, x: Operand, dim: int) -> Any:
    """Apply an op that works along the last axis to the axis `dim`."""
    if axis_of(op.name, dim, x.ndim) >= x.ndim - 1:
        return op(x)
    x._refuse_in_formula(f"{op.name} over dim={dim} of shape {x.shape}")
    result = swap_axes(op(swap_axes(x, dim)), dim)
    return result if result._layout.contiguous else Copy()(result)


class _ByLibrary(Op):
    """An op whose `run` is the array library's work. CuPy gets float64, since it flushes narrower denormals."""

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        layouts, launch = (*inputs, *outputs), super().prepare(backend, inputs, outputs)
        wide = [x.like(dtype=float64) if backend is not HOST and x.dtype in FLOATS - {float64} else x for x in layouts]
        return through_copies(backend, launch, layouts, wide, range(len(inputs)), [len(inputs)])


class Cumsum(_ByLibrary):
    """Running sums along an axis, from its front or its back."""

    axis: int
    reverse: bool = False

    def infer(self, x: Layout) -> Layout:
        return x.like(dtype=x.dtype if x.dtype in FLOATS else int64)

    def run(self, backend: Backend, out: Array, x: Array) -> None:
        xp = backend.xp
        if self.reverse:
            x, out = xp.flip(x, self.axis), xp.flip(out, self.axis)
        with np.errstate(all="ignore"):
            out[...] = xp.cumsum(x.astype(float64 if x.dtype in FLOATS else int64, copy=False), axis=self.axis)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [replace(self, reverse=not self.reverse)(grad)]


class Position(Op):
    """The "argmax" or "argmin" along an axis, which is kept."""

    which: str
    axis: int

    @property
    def name(self) -> str:
        return self.which

    def infer(self, x: Layout) -> Layout:
        if x.shape[self.axis] == 0:
            raise ShapeError(f"{self.name}: cannot reduce an empty axis of shape {x.shape}")
        return x.like((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), int64)

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        if backend is HOST:
            return super().prepare(backend, inputs, outputs)
        x, out = (each.viewed(lambda array: np.moveaxis(array, self.axis, -1)) for each in (*inputs, *outputs))
        is_long = x.dtype == float64 or x.shape[-1] > 1 << 24  # float32 could not count the columns
        precision = int64 if x.dtype not in FLOATS else float64 if is_long else float32
        value = Expr("load", value=0)
        if self.which == "argmin":
            value = program.call("neg" if x.dtype in FLOATS else "not", value)
        tests = program.call("eq", value, program.call("max", value)), program.call("ne", value, value)
        first = program.call("max", 0 - program.where(Expr("or", tests, kind=BOOL), Expr("column"), Expr("columns")))
        spec = Spec(Program([0 - first]), x.shape, precision, (Output(out.shape, int64, wide=False),))
        return kernel.prepare(spec, backend, [x], [out])

    def run(self, backend: Backend, out: Array, x: Array) -> None:
        find = getattr(np, self.which)
        out[...] = find(x.astype(compute_dtype(x.dtype), copy=False), axis=self.axis, keepdims=True)


class Argsort(_ByLibrary):
    """The first `count` positions of the stable sorting order along the last axis. NaN counts as the largest."""

    descending: bool
    count: int

    def infer(self, x: Layout) -> Layout:
        return x.like((*x.shape[:-1], self.count), int64)

    def run(self, backend: Backend, out: Array, x: Array) -> None:
        x = x.astype(compute_dtype(x.dtype), copy=False)
        if backend.xp is np and 0 < self.count < x.shape[-1] // 4 and x.size:
            places = self._candidates(x)
            out[...] = np.take_along_axis(places, self._order(np, np.take_along_axis(x, places, -1)), -1)
        else:
            out[...] = self._order(backend.xp, x)

    def _order(self, xp: Any, x: Array) -> Array:
        if xp is np and x.dtype == float32 and x.shape[-1] < 1 << 32:
            # NumPy sorts integers many times sooner than it finds a stable order, so each gets its position as a tail.
            bits = np.where(np.isnan(x), np.nan, x + 0).view(np.int32)
            keys = bits ^ (bits >> 31 & 0x7FFFFFFF)
            packed = (~keys if self.descending else keys).astype(int64) << 32 | np.arange(x.shape[-1])
            return np.sort(packed)[..., : self.count] & 0xFFFFFFFF
        if not self.descending:
            return xp.argsort(x, axis=-1, kind="stable")[..., : self.count]
        return x.shape[-1] - 1 - xp.flip(xp.argsort(xp.flip(x, -1), axis=-1, kind="stable"), -1)[..., : self.count]

    def _candidates(self, x: np.ndarray) -> np.ndarray:
        """Positions that include those of the result and of all that tie with it, without sorting the rest."""
        last = x.shape[-1] - self.count if self.descending else self.count - 1
        bound = np.partition(x, last)[..., last, None]
        beaten = x < bound if self.descending else x > bound
        places = np.flatnonzero(~beaten)
        if places.size == bound.size * self.count:
            return places.reshape(*x.shape[:-1], -1) % x.shape[-1]
        return np.argsort(beaten, kind="stable")[..., : np.bincount(places // x.shape[-1]).max()]


class Search(_ByLibrary):
    """Where values would go in a sorted vector, or those of each row in that row: before equal ones, or after."""

    right: bool

    def infer(self, ordered: Layout, x: Layout) -> Layout:
        if not ordered.ndim or (ordered.ndim > 1 and (ordered.ndim, ordered.shape[:-1]) != (x.ndim, x.shape[:-1])):
            raise ShapeError(f"searchsorted: values of shape {x.shape} do not fit a sequence of shape {ordered.shape}")
        return x.like(dtype=int64)

    def run(self, backend: Backend, out: Array, *arrays: Array) -> None:
        ordered, x = (each.astype(compute_dtype(each.dtype), copy=False) for each in arrays)
        for row in np.ndindex(ordered.shape[:-1]):
            out[row] = backend.xp.searchsorted(ordered[row], x[row], "right" if self.right else "left")
