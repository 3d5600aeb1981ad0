"""The activations, beginning with the four to read first. Each gives its true limit at ±inf, and keeps its small tail.

`use_x` is the slope from the input and `use_out` from the output. The tape keeps only the one that its form reads.
"""

import math

from ...formula.primitives import normal_density, step
from ...formula.value import Value, where
from .functor import Functor, setting

# Beyond this every gate below is exactly 0 or 1, even in float64. Clamping there avoids inf * 0.
_FAR = 1e4


class ReluFunctor(Functor, name="relu"):
    """max(x, 0)."""

    saves = "out"  # no rounding moves an output across zero

    def forward(self, x: Value) -> Value:
        return x.clamp(min=0)

    def use_x(self, x: Value) -> Value:
        return step(x, 0, 0, 1)

    def use_out(self, out: Value) -> Value:
        return self.use_x(out)  # the output lies on the same piece as the input


class SigmoidFunctor(Functor, name="sigmoid"):
    """1 / (1 + exp(-x))."""

    def forward(self, x: Value) -> Value:
        return 1 / (1 + (-x._real()).exp())

    def use_x(self, x: Value) -> Value:
        return sigmoid(x) * sigmoid(-x)

    def use_out(self, out: Value) -> Value:
        return out * (1 - out)


relu, sigmoid = ReluFunctor(), SigmoidFunctor()


class TanhFunctor(Functor, name="tanh"):
    """tanh x."""

    def forward(self, x: Value) -> Value:
        return x.tanh()

    def use_x(self, x: Value) -> Value:
        return 4 * sigmoid.use_x(2 * x)

    def use_out(self, out: Value) -> Value:
        return (1 - out) * (1 + out)


class _Gated(Functor):
    """x · gate(x), for a gate that rises from 0 to 1."""

    def _gate(self, x: Value) -> Value:
        raise NotImplementedError

    def _gate_slope(self, x: Value, gate: Value) -> Value:
        raise NotImplementedError

    def forward(self, x: Value) -> Value:
        # The gate is spelled as in `use_x`, so that a kernel with both computes it once.
        return x.clamp(min=-_FAR) * self._gate(x.clamp(-_FAR, _FAR))

    def use_x(self, x: Value) -> Value:
        x = x.clamp(-_FAR, _FAR)
        gate = self._gate(x)
        return gate + x * self._gate_slope(x, gate)

    def _ambiguity(self) -> str | None:
        return (
            "it is not monotonic, so the output does not determine the gradient: "
            "two inputs on either side of its minimum have the same output and opposite slopes"
        )


class GeluFunctor(_Gated, name="gelu"):
    """x · Φ(x). With `approximate="tanh"`, Φ is (1 + tanh y) / 2 for y = √(2/π)(x + 0.044715x³)."""

    # (1 + tanh y) / 2 is sigmoid(2y), which is quicker and does not cancel in the negative tail.
    _LINEAR = 2 * math.sqrt(2 / math.pi)
    _CUBIC = 0.044715 * _LINEAR

    def __init__(self, approximate: str = "none") -> None:
        if approximate not in ("none", "tanh"):
            raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
        self.approximate = approximate

    def _gate(self, x: Value) -> Value:
        if self.approximate == "none":
            return x._call("ndtr", (x,))
        return sigmoid(x * (self._LINEAR + self._CUBIC * (x * x)))

    def _gate_slope(self, x: Value, gate: Value) -> Value:
        if self.approximate == "none":
            return normal_density(x)
        return sigmoid.use_out(gate) * (self._LINEAR + 3 * self._CUBIC * (x * x))


class SiluFunctor(_Gated, name="silu"):
    """x · sigmoid(x), also called swish."""

    def _gate(self, x: Value) -> Value:
        return sigmoid(x)

    def _gate_slope(self, x: Value, gate: Value) -> Value:
        return sigmoid.use_out(gate)

    use_x = _Gated.use_x  # a class that writes a form inherits no other

    def use_x_and_out(self, x: Value, out: Value) -> Value:
        return sigmoid(x) + out.clamp(max=_FAR) * sigmoid(-x)


SwishFunctor = SiluFunctor


class MishFunctor(_Gated, name="mish"):
    """x · tanh(softplus(x))."""

    # With e = exp x the gate is n / (n + 2) for n = e(e + 2). From x = 25 on it rounds to 1.
    def _gate(self, x: Value) -> Value:
        e = x.clamp(max=25).exp()
        return e * (e + 2) / (e * (e + 2) + 2)

    def _gate_slope(self, x: Value, gate: Value) -> Value:
        e = x.clamp(max=25).exp()
        r = 2 / (e * (e + 2) + 2)
        return (e * r) * ((e + 1) * r)


class EluFunctor(Functor, name="elu"):
    """x above zero, else alpha · (exp x - 1)."""

    saves = "x"  # out + alpha cancels in the tail

    def __init__(self, alpha: float = 1.0) -> None:
        self.alpha = setting("alpha", alpha)

    def forward(self, x: Value) -> Value:
        return where(x > 0, x, self.alpha * x.expm1())

    def use_x(self, x: Value) -> Value:
        return where(x > 0, 1, self.alpha * x.clamp(max=0).exp())

    def use_out(self, out: Value) -> Value:
        if self._ambiguity():
            return super().use_out(out)
        return where(out > 0, 1, out + self.alpha)

    def _ambiguity(self) -> str | None:
        if self.alpha < 0:
            return f"with alpha={self.alpha} a positive output may come from either side of zero"
        return None


class SoftplusFunctor(Functor, name="softplus"):
    """ln(1 + exp(beta · x)) / beta, and simply x where beta · x is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = math.inf) -> None:
        if beta == 0:
            raise ValueError("softplus: beta must not be 0")
        self.beta, self.threshold = setting("beta", beta), setting("threshold", threshold)

    def forward(self, x: Value) -> Value:
        z = self.beta * x
        smooth = where(z > 0, x, 0) + (-z.abs()).exp().log1p() / self.beta
        return where(z > self.threshold, x, smooth)

    def use_x(self, x: Value) -> Value:
        return where(self.beta * x > self.threshold, 1, sigmoid(self.beta * x))

    def use_out(self, out: Value) -> Value:
        if self._ambiguity():
            return super().use_out(out)
        return where(self.beta * out > self.threshold, 1, -(-self.beta * out).expm1())

    def _ambiguity(self) -> str | None:
        # From 17 on, the two branches agree to float32's precision, slopes included.
        if self.threshold < 17:
            return f"with threshold={self.threshold} the outputs of its two branches overlap"
        return None


class LogSigmoidFunctor(Functor, name="log_sigmoid"):
    """ln sigmoid(x)."""

    def forward(self, x: Value) -> Value:
        return -SoftplusFunctor()(-x._real())

    def use_x(self, x: Value) -> Value:
        return sigmoid(-x)

    def use_out(self, out: Value) -> Value:
        return -out.expm1()


class GluFunctor(Functor, name="glu"):
    """x · sigmoid(y): the gated linear unit of a value x and a gate y."""

    def forward(self, x: Value, y: Value) -> Value:
        return x * sigmoid(y)

    def dx(self, x: Value, y: Value) -> Value:
        return sigmoid(y)

    def dy(self, x: Value, y: Value) -> Value:
        return x * sigmoid.use_x(y)


class ExpFunctor(Functor, name="exp"):
    """exp x."""

    def forward(self, x: Value) -> Value:
        return x.exp()

    def use_x(self, x: Value) -> Value:
        return x.exp()

    def use_out(self, out: Value) -> Value:
        return out


class SqrtFunctor(Functor, name="sqrt"):
    """√x."""

    def forward(self, x: Value) -> Value:
        return x.sqrt()

    def use_x(self, x: Value) -> Value:
        return self.use_out(x.sqrt())

    def use_out(self, out: Value) -> Value:
        return 0.5 / out
