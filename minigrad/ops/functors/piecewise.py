"""The activations made of straight or polynomial pieces. At a corner the slope is PyTorch's."""

import operator

from ...formula.primitives import step
from ...formula.value import Value, where
from .functor import Functor, setting


def _on_same_piece(self: Functor, out: Value) -> Value:
    """`use_out` where the output lies on the same piece as the input."""
    return Functor.use_out(self, out) if self._ambiguity() else self.use_x(out)


class ScaleFunctor(Functor, name="scale"):
    """coeff · x."""

    def __init__(self, coeff: float = 1.0) -> None:
        self.coeff = setting("coeff", coeff)

    def forward(self, x: Value) -> Value:
        return self.coeff * x

    def use_x(self, x: Value) -> Value:
        return x._constant(self.coeff)

    use_out = _on_same_piece


class Relu6Functor(Functor, name="relu6"):
    """x clamped to [0, 6]."""

    saves = "out"

    def forward(self, x: Value) -> Value:
        return x.clamp(0, 6)

    def use_x(self, x: Value) -> Value:
        return where(x >= 6, 0, step(x, 0, 0, 1))

    use_out = _on_same_piece


class PreluFunctor(Functor, name="prelu"):
    """x above zero, else y · x, for a slope y that may be learned."""

    def forward(self, x: Value, y: Value) -> Value:
        return where(x > 0, x, y * x)

    def dx(self, x: Value, y: Value) -> Value:
        return step(x, 0, y, 1)

    def dy(self, x: Value, y: Value) -> Value:
        return where(x > 0, 0, x)


class LeakyReluFunctor(Functor, name="leaky_relu"):
    """x above zero, else negative_slope · x."""

    saves = "out"

    def __init__(self, negative_slope: float = 0.01) -> None:
        self.negative_slope = setting("negative_slope", negative_slope)

    def forward(self, x: Value) -> Value:
        return PreluFunctor()(x, self.negative_slope)

    def use_x(self, x: Value) -> Value:
        return step(x, 0, self.negative_slope, 1)

    use_out = _on_same_piece

    def _ambiguity(self) -> str | None:
        if self.negative_slope < 0:
            return f"with negative_slope={self.negative_slope} an output may come from either side of zero"
        return None


class ThresholdFunctor(Functor, name="threshold"):
    """x above `threshold`, else `value`."""

    # `saves` is left open, since float16 or bfloat16 may round `value` across the threshold.

    def __init__(self, threshold: float, value: float) -> None:
        self.threshold, self.value = setting("threshold", threshold), setting("value", value)

    def forward(self, x: Value) -> Value:
        return where(x._wide() <= self.threshold, self.value, x)

    def use_x(self, x: Value) -> Value:
        return step(x._wide(), self.threshold, 0, 1)

    use_out = _on_same_piece

    def _ambiguity(self) -> str | None:
        if self.value > self.threshold:
            return f"value={self.value} is above threshold={self.threshold}, so the output is ambiguous"
        return None


class HardshrinkFunctor(Functor, name="hardshrink"):
    """x where |x| is above `lambd`, else 0."""

    saves = "out"

    def __init__(self, lambd: float = 0.5) -> None:
        self.lambd = setting("lambd", lambd)

    def forward(self, x: Value) -> Value:
        return where(x._wide().abs() <= self.lambd, 0, x)

    def use_x(self, x: Value) -> Value:
        return step(x._wide().abs(), self.lambd, 0, 1)

    use_out = _on_same_piece


class AbsFunctor(Functor, name="abs"):
    """|x|."""

    def forward(self, x: Value) -> Value:
        return x.abs()

    def use_x(self, x: Value) -> Value:
        return where(x < 0, -1, step(x, 0, 0, 1))

    def _ambiguity(self) -> str | None:
        return "x and -x have the same output and opposite slopes"


class HardswishFunctor(Functor, name="hardswish"):
    """x · relu6(x + 3) / 6."""

    def forward(self, x: Value) -> Value:
        return x.clamp(min=-3) * ((x + 3).clamp(0, 6) / 6)

    def use_x(self, x: Value) -> Value:
        return where(x <= -3, 0, where(x >= 3, 1, x / 3 + 0.5))

    def _ambiguity(self) -> str | None:
        return "x and -3 - x have the same output and opposite slopes"


class RoundFunctor(Functor, name="round"):
    """x rounded to `decimals` places, ties to even, as Python's `round` does it. The gradient is zero."""

    def __init__(self, decimals: int = 0) -> None:
        self.decimals = operator.index(decimals)

    def forward(self, x: Value) -> Value:
        if self.decimals >= 0 and not x.is_floating_point():
            return x
        if self.decimals == 0:
            return x._call("rint", (x,))
        wide, scale = x.double(), 10.0 ** min(abs(self.decimals), 308)
        if self.decimals > 0:
            scaled = wide * scale
            excess = x._call("product_error", (wide, scale))
        else:
            scaled = wide / scale
            excess = (wide - scaled * scale) - x._call("product_error", (scaled, scale))
        # Scaling rounds, and may land on a tie that x itself is beside.
        false_tie = (scaled - scaled.floor() == 0.5) & (excess != 0)
        whole = where(false_tie, scaled + where(excess > 0, 0.5, -0.5), x._call("rint", (scaled,)))
        rounded = whole / scale if self.decimals > 0 else whole * scale
        return where(scaled.abs() < 2.0**52, rounded, wide).to(x.dtype)

    def use_x(self, x: Value) -> Value:
        return x._call("zeros", (x,))

    use_out = _on_same_piece
