"""The activations made of straight or polynomial pieces. At a corner the slope is PyTorch's."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any

from ..backend.dtypes import FLOATS
from .arithmetic import Flat, where
from .functor import Functor, setting

if TYPE_CHECKING:
    from .value import Value


def _step(x: Value, corner: float, below: Any, above: Any) -> Value:
    """`below` up to and at the corner, `above` beyond it, and NaN for NaN."""
    return where(x > corner, above, where(x <= corner, below, x._constant(math.nan)))


class _SameSide(Functor):
    """A functor whose output lies on the same piece as its input, so one formula serves both forms."""

    saves: str | None = "out"  # no rounding moves an output to another piece

    def use_out(self, out: Value) -> Value:
        return super().use_out(out) if self._why_no_use_out() else self.use_x(out)


class ScaleFunctor(_SameSide):
    """coeff · x."""

    def __init__(self, coeff: float = 1.0) -> None:
        self.coeff = setting("coeff", coeff)

    def forward(self, x: Value) -> Value:
        return self.coeff * x

    def use_x(self, x: Value) -> Value:
        return x._constant(self.coeff)


class ReluFunctor(_SameSide):
    """max(x, 0)."""

    _takes_integers = True

    def forward(self, x: Value) -> Value:
        return x.clamp(min=0)

    def use_x(self, x: Value) -> Value:
        return _step(x, 0, 0, 1)


class Relu6Functor(_SameSide):
    """x clamped to [0, 6]."""

    _takes_integers = True

    def forward(self, x: Value) -> Value:
        return x.clamp(0, 6)

    def use_x(self, x: Value) -> Value:
        return where(x >= 6, 0, _step(x, 0, 0, 1))


class PreluFunctor(Functor):
    """x above zero, else y · x, for a slope y that may be learned."""

    def forward(self, x: Value, y: Value) -> Value:
        return where(x > 0, x, y * x)

    def dx(self, x: Value, y: Value) -> Value:
        return _step(x, 0, y, 1)

    def dy(self, x: Value, y: Value) -> Value:
        return where(x > 0, 0, x)


class LeakyReluFunctor(_SameSide):
    """x above zero, else negative_slope · x."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = setting("negative_slope", negative_slope)

    def forward(self, x: Value) -> Value:
        return PreluFunctor()(x, self.negative_slope)

    def use_x(self, x: Value) -> Value:
        return _step(x, 0, self.negative_slope, 1)

    def _why_no_use_out(self) -> str | None:
        if self.negative_slope < 0:
            return f"with negative_slope={self.negative_slope} an output may come from either side of zero"
        return super()._why_no_use_out()


class ThresholdFunctor(_SameSide):
    """x above `threshold`, else `value`."""

    saves = None  # a half may round `value` across the threshold

    def __init__(self, threshold: float, value: float) -> None:
        self.threshold, self.value = setting("threshold", threshold), setting("value", value)

    def forward(self, x: Value) -> Value:
        return where(x <= self.threshold, self.value, x)

    def use_x(self, x: Value) -> Value:
        return _step(x, self.threshold, 0, 1)

    def _why_no_use_out(self) -> str | None:
        if self.value > self.threshold:
            return f"value={self.value} is above threshold={self.threshold}, so it looks like a kept input"
        return super()._why_no_use_out()


class HardshrinkFunctor(_SameSide):
    """x where |x| is above `lambd`, else 0."""

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = setting("lambd", lambd)

    def forward(self, x: Value) -> Value:
        return where(x.abs() <= self.lambd, 0, x)

    def use_x(self, x: Value) -> Value:
        return _step(x.abs(), self.lambd, 0, 1)


class AbsFunctor(Functor):
    """|x|."""

    _primitive, _takes_integers = "abs", True

    def forward(self, x: Value) -> Value:
        return x.abs()

    def use_x(self, x: Value) -> Value:
        return where(x < 0, -1, _step(x, 0, 0, 1))

    def _why_no_use_out(self) -> str | None:
        return super()._why_no_use_out() and "x and -x have the same output and opposite slopes"


class HardswishFunctor(Functor):
    """x · relu6(x + 3) / 6."""

    def forward(self, x: Value) -> Value:
        return x.clamp(min=-3) * ((x + 3).clamp(0, 6) / 6)

    def use_x(self, x: Value) -> Value:
        return where(x <= -3, 0, where(x >= 3, 1, x / 3 + 0.5))

    def _why_no_use_out(self) -> str | None:
        return super()._why_no_use_out() and "x and -3 - x have the same output and opposite slopes"


class RoundFunctor(_SameSide):
    """x rounded to `decimals` places, ties to even, as Python's `round` does it. The gradient is zero."""

    def __init__(self, decimals: int = 0) -> None:
        self.decimals = operator.index(decimals)

    def forward(self, x: Value) -> Value:
        if self.decimals >= 0 and x.dtype not in FLOATS:
            return x
        if self.decimals == 0:
            return Flat("rint")(x)
        wide, scale = x.double(), 10.0 ** min(abs(self.decimals), 308)
        if self.decimals > 0:
            scaled = wide * scale
            excess = Flat("product_error")(wide, scale)
        else:
            scaled = wide / scale
            excess = (wide - scaled * scale) - Flat("product_error")(scaled, scale)
        # Scaling rounds, and may land on a tie that x itself is beside.
        false_tie = (scaled - scaled.floor() == 0.5) & (excess != 0)
        whole = where(false_tie, scaled + where(excess > 0, 0.5, -0.5), scaled.round())
        rounded = whole / scale if self.decimals > 0 else whole * scale
        return where(scaled.abs() < 2.0**52, rounded, wide).to(x.dtype)

    def use_x(self, x: Value) -> Value:
        return x._constant(0)
