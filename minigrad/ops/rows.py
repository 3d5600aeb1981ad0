"""Formulas along the last axis: norms, softmax and cross-entropy. Their gradients are derived."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..backend.dtypes import DType, compute_dtype
from .arithmetic import where
from .functor import Functor

if TYPE_CHECKING:
    from .value import Value


class _Normalising(Functor):
    def _result_dtype(self, promoted: DType, args: Sequence[Any]) -> DType:
        """A half input stays half beside float32 weights."""
        return super()._result_dtype(args[0].dtype, args)


class RmsNorm(_Normalising):
    """x over its root mean square, times a weight."""

    def forward(self, x: Value, weight: Value, eps: Value) -> Value:
        return x * ((x * x).mean(-1, keepdim=True) + eps).rsqrt() * weight


class LayerNorm(_Normalising):
    """x at mean 0 and variance 1, times a weight, plus a bias."""

    def forward(self, x: Value, weight: Value, bias: Value, eps: Value) -> Value:
        # A large mean is rounded, so it is subtracted twice. The result ignores any shift, which
        # makes it exact to treat the first as a constant.
        x = x - x.mean(-1, keepdim=True).detach()
        return RmsNorm()(x - x.mean(-1, keepdim=True), weight, eps) + bias


def _peak(x: Value) -> Value:
    """The shift that keeps exp from overflowing: each row's maximum, or 0 if that is infinite."""
    peak = x.amax(-1, keepdim=True).detach()
    return where(peak.abs() == math.inf, 0, peak)


def _log_total(x: Value) -> Value:
    return (x - _peak(x)).exp().sum(-1, keepdim=True).log()


class Softmax(Functor):
    """exp x over its sum. A row of only -inf gives NaN, or zeros if `allow_empty`."""

    saves = "out"

    def __init__(self, allow_empty: bool = False) -> None:
        self.allow_empty = allow_empty

    def forward(self, x: Value) -> Value:
        e = (x - _peak(x)).exp()
        total = e.sum(-1, keepdim=True)
        return e * (where(total == 0, 0, 1 / total) if self.allow_empty else 1 / total)

    def _pullback(self, grad: Any, args: Sequence[Any], out: Any) -> Sequence[Any]:
        return [out * (grad - (grad * out).sum(-1, keepdim=True))]


class LogSoftmax(Functor):
    """ln softmax(x)."""

    def forward(self, x: Value) -> Value:
        return (x - _peak(x)) - _log_total(x)


class Logsumexp(Functor):
    """ln of the sum of exp x."""

    _reduces = True

    def forward(self, x: Value) -> Value:
        return _peak(x) + _log_total(x)


class CrossEntropy(Functor):
    """-ln softmax(x)[label] for each row, or 0 where the label is `ignored`. Halves give float32."""

    _reduces = True

    def forward(self, x: Any, label: Value, ignored: Value) -> Value:
        # An ignored row is replaced, so that not even a NaN in it reaches the gradient.
        x = where(label == ignored, 0, x)
        chosen = where(x._leaf("column") == label, x - _peak(x), 0).sum(-1, keepdim=True)
        return where(label == ignored, 0, _log_total(x) - chosen)

    def _result_dtype(self, promoted: DType, args: Sequence[Any]) -> DType:
        return compute_dtype(args[0].dtype)


class SumOfSquares(Functor):
    """The sum of x² for each row. Halves give float32."""

    _reduces = True
    _result_dtype = CrossEntropy._result_dtype

    def forward(self, x: Value) -> Value:
        return (x * x).sum(-1, keepdim=True)
