"""Sums, maxima and orders over any axes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend.arrays import Array, Backend, Layout
from ..backend.checks import Dims, DTypeError, ShapeError, axes_of, axis_of
from ..backend.dtypes import FLOATS, compute_dtype, float64, int64
from .fused import Fused, fused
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


def along(op: Fused, x: Operand, dim: int) -> Any:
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
    """The stable sorting order along an axis. NaN counts as the largest."""

    axis: int
    descending: bool

    def infer(self, x: Layout) -> Layout:
        return x.like(dtype=int64)

    def run(self, backend: Backend, out: Array, x: Array) -> None:
        xp, axis = backend.xp, self.axis
        x = x.astype(compute_dtype(x.dtype), copy=False)
        if self.descending:
            out[...] = x.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(x, axis), axis=axis, kind="stable"), axis)
        else:
            out[...] = xp.argsort(x, axis=axis, kind="stable")
