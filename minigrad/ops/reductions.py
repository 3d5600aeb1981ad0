"""Sums, maxima and orders over any axes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend.arrays import Array, Backend, Layout
from ..backend.checks import Dims, DTypeError, ShapeError, axes_of, axis_of
from ..backend.dtypes import FLOATS, compute_dtype, float64, int64
from .fused import fused
from .op import Inputs, Op
from .operand import Kept, Needs, Operand
from .shape import Grads, Permute, reshape, summing, swap_axes

_ALONG_ROWS = {
    "sum": fused(lambda x: x.sum(-1, keepdim=True), "sum"),
    "mean": fused(lambda x: x.mean(-1, keepdim=True), "mean"),
    "amax": fused(lambda x: x.amax(-1, keepdim=True), "amax"),
}


def reduce(name: str, x: Operand, dim: Dims, keepdim: bool) -> Any:
    """The "mean" or "amax" of a tensor over `dim`, and inside a formula also the "sum"."""
    layout, total, axes = x._layout, summing(name, x.shape, dim, keepdim), axes_of(name, dim, x.ndim)
    if name == "mean" and layout.dtype not in FLOATS:
        raise DTypeError(f"mean: expected a floating-point tensor, got {x.dtype}; call .float() first")
    count = math.prod(x.shape[axis] for axis in axes)
    if name == "amax" and count == 0:
        raise ShapeError(f"{name}: cannot reduce an empty axis of shape {x.shape}")
    if layout.traced:
        if axes not in ((), (x.ndim - 1,)):
            x._refuse_in_formula(f"{name} over dim={dim} of shape {x.shape}")
        return reshape(_ALONG_ROWS[name](x), total.result)
    if name == "mean":
        return (total(x._wide()) / float(count)).to(x.dtype)
    rows = Permute((*(axis for axis in range(x.ndim) if axis not in axes), *axes))(x)
    return reshape(_ALONG_ROWS[name](reshape(rows, (math.prod(total.kept), count))), total.result)


def along(op: Op, x: Operand, dim: int) -> Any:
    """Apply an op that works along the last axis to the axis `dim`."""
    if axis_of(op.name, dim, x.ndim) >= x.ndim - 1:
        return op(x)
    x._refuse_in_formula(f"{op.name} over dim={dim} of shape {x.shape}")
    return swap_axes(op(swap_axes(x, dim)), dim)


class Cumsum(Op):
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
            out[...] = xp.cumsum(x.astype(float64 if x.dtype in FLOATS else int64), axis=self.axis)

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

    def run(self, backend: Backend, out: Array, x: Array) -> None:
        find = getattr(backend.xp, self.which)
        out[...] = find(x.astype(compute_dtype(x.dtype), copy=False), axis=self.axis, keepdims=True)


class Argsort(Op):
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
