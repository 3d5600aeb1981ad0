"""Sums, maxima and orders over any axes."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ..engine.node import Arg, Kept, Needs
from ..engine.op import Inputs, Op
from ..engine.operand import Operand
from ..formula.primitives import Primitive
from ..formula.symbol import Symbol, call
from ..formula.value import where
from ..kernels.copies import through_float64
from ..kernels.reductions import order, position, total
from ..runtime.arrays import Array, Backend, Launch, Layout
from ..runtime.checks import Dims, DTypeError, ShapeError, axes_of, axis_of
from ..runtime.dtypes import FLOATS, compute_dtype, float64, int64
from .fused import Fused, fused
from .layers import nearly_centred, rescaling
from .shape import Cat, Copy, Grads, Permute, reshape, summing, swap_axes

_MANY = 8
_ALONG_ROWS = {
    "sum": fused(lambda x: x.sum(-1, keepdim=True), "sum"),
    "mean": fused(lambda x: x.mean(-1, keepdim=True), "mean"),
    "amax": fused(lambda x: x.amax(-1, keepdim=True), "amax"),
    "amin": fused(lambda x: x.amin(-1, keepdim=True), "amin"),
    "nansum": fused(lambda x: where(x.isnan(), 0, x).sum(-1, keepdim=True), "nansum"),
}


def count_over(name: str, x: Operand, dim: Dims) -> int:
    """How many elements go into each result of a reduction."""
    return math.prod(x.shape[axis] for axis in axes_of(name, dim, x.ndim))


def reduce(name: str, x: Operand, dim: Dims, keepdim: bool) -> Arg:
    """The "mean", "amax", "amin" or "nansum" of a tensor over `dim`, and inside a formula also the "sum"."""
    if name in ("amax", "amin") and count_over(name, x, dim) == 0:
        raise ShapeError(f"{name}: cannot reduce an empty axis of shape {x.shape}")
    if name == "mean" and x.dtype not in FLOATS:
        raise DTypeError(f"mean: expected a floating-point tensor, got {x.dtype}; call .float() first")
    if name != "mean" or x._layout.traced:
        return over(_ALONG_ROWS[name], x, dim, keepdim)
    mean = summing(name, x.shape, dim, keepdim)
    return mean(x) if x.dtype != float64 else replace(mean, divisor=1)(x) / mean.divisor


def as_rows(name: str, x: Operand, dim: Dims) -> Arg:
    """A row for each result of a reduction over `dim`, along the last axis."""
    axes = axes_of(name, dim, x.ndim)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    rows = reshape(Permute((*others, *axes))(x), (*(x.shape[axis] for axis in others), count_over(name, x, dim)))
    # A kernel sweeps a row several times, so it pays to gather the elements once, unless many rows lie side by side.
    sizes = [size for size, stride in zip(rows.shape, rows._layout.strides) if stride == x.dtype.itemsize]
    return rows if rows._layout.strides[-1] == x.dtype.itemsize or max(sizes, default=0) >= _MANY else Copy()(rows)


def over(op: Fused, x: Operand, dim: Dims, keepdim: bool, *numbers: float) -> Arg:
    """Apply a formula that reduces the last axis to the axes `dim`."""
    axes = axes_of(op.name, dim, x.ndim)
    if axes not in ((), (x.ndim - 1,)):
        x._refuse_in_formula(f"{op.name} over dim={dim} of shape {x.shape}")
    rows = x if x._layout.traced or axes == (x.ndim - 1,) else as_rows(op.name, x, axes)
    return reshape(op(rows, *numbers), summing("sum", x.shape, axes, keepdim).result)


# A norm's gradient at the origin, from the upstream one: zero, but with NaN for its derivative, and passing NaN on.
# With zeros throughout, the Hessian of norm(x) ** 2 would be zero there.
_AT_CORNER = Primitive("corner", lambda g, out, x: [where(g == 0, g, math.nan)], body=lambda x: where(x.isnan(), x, 0))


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
        grad = g * share if p == 2 else where(flat, 0, g * (share.sign() * share.abs() ** (p - 1)))
        return [where(out == 0, call(_AT_CORNER, (g.spread(x),)), grad)]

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


def along(op: Op, x: Operand, dim: int) -> Arg:
    """Apply an op that works along the last axis to the axis `dim`."""
    if axis_of(op.name, dim, x.ndim) >= x.ndim - 1:
        return op(x)
    x._refuse_in_formula(f"{op.name} over dim={dim} of shape {x.shape}")
    op = fused(op.function, op.name, op.saves, in_order=True) if isinstance(op, Fused) else op
    result = swap_axes(op(swap_axes(x, dim)), dim)
    return result if result._layout.contiguous else Copy()(result)


class _ByLibrary(Op):
    """An op whose `run` is the array library's work."""

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        launch = super().prepare(backend, inputs, outputs)
        return through_float64(backend, lambda *_: launch, *inputs, *outputs)


class Cumsum(Op):
    """Running sums along an axis, from its front or its back."""

    axis: int
    reverse: bool = False

    def infer(self, x: Layout) -> Layout:
        return x.like(dtype=x.dtype if x.dtype in FLOATS else int64)

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return total(backend, inputs[0], outputs[0], self.name, self.axis, self.reverse)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [replace(self, reverse=not self.reverse)(grad)]


class Cumprod(Cumsum):
    """Running products. Their gradient divides by nothing, so it is right at zeros too, to any order."""

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return (0,)

    def others(self, x: Arg, reverse: bool) -> Arg:
        """The product of the elements before each one, or of those after it."""
        return Cumprod(self.axis, reverse)(self.shifted(x, 1, 1.0, reverse))

    def shifted(self, x: Arg, count: int, fill: float, reverse: bool) -> Arg:
        """x, moved along the axis or against it, with a number in the places that become free."""
        size, axis = x.shape[self.axis], self.axis
        count = min(count, size)
        parts = [x.new_full(x.narrow(axis, 0, count).shape, fill), x.narrow(axis, count * reverse, size - count)]
        return Cat(axis)(*parts[:: -1 if reverse else 1])

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        # later[i] = grad[i] + x[i + 1] * later[i + 1], over stretches that double in length.
        x, later, back = kept[0].double(), grad.double(), not self.reverse
        factor = self.shifted(x, 1, 0.0, back)
        for span in (1 << bit for bit in range((x.shape[self.axis] - 1).bit_length())):
            later = later + factor * self.shifted(later, span, 0.0, back)
            factor = factor * self.shifted(factor, span, 0.0, back)
        return [(self.others(x, self.reverse) * later).to(grad.dtype)]


class Prod(Cumprod):
    """The product along an axis, which is kept."""

    def infer(self, x: Layout) -> Layout:
        return super().infer(x).like((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]))

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        x = kept[0].double()
        return [(self.others(x, False) * self.others(x, True) * grad).to(grad.dtype)]


class Position(Op):
    """The "argmax" or "argmin" along an axis, which is kept; or the positions of a "cummax" or "cummin"."""

    which: str
    axis: int

    @property
    def name(self) -> str:
        return self.which

    def infer(self, x: Layout) -> Layout:
        if self.which.startswith("cum"):
            return x.like(dtype=int64)
        if x.shape[self.axis] == 0:
            raise ShapeError(f"{self.name}: cannot reduce an empty axis of shape {x.shape}")
        return x.like((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), int64)

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return position(backend, inputs[0], outputs[0], self.which, self.axis)


class Argsort(_ByLibrary):
    """The first `count` positions of the stable sorting order along the last axis. NaN counts as the largest."""

    descending: bool
    count: int

    def infer(self, x: Layout) -> Layout:
        return x.like((*x.shape[:-1], self.count), int64)

    def run(self, backend: Backend, out: Array, x: Array) -> None:
        out[...] = order(x.astype(compute_dtype(x.dtype), copy=False), backend.xp, self.descending, self.count)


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
