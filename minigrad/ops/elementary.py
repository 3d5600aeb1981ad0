"""Elementary functions that are not activations."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from .functor import Functor

if TYPE_CHECKING:
    from .value import Value


class Log(Functor):
    """ln x."""

    _primitive = "log"

    def use_x(self, x: Value) -> Value:
        return 1 / x


class Log1p(Functor):
    """ln(1 + x)."""

    _primitive = "log1p"

    def use_x(self, x: Value) -> Value:
        return 1 / (1 + x)


class Expm1(Functor):
    """exp(x) - 1."""

    _primitive = "expm1"

    def use_x(self, x: Value) -> Value:
        return x.exp()


class Rsqrt(Functor):
    """1 / √x."""

    def forward(self, x: Value) -> Value:
        return 1 / x.sqrt()

    def use_x(self, x: Value) -> Value:
        return -0.5 * x.rsqrt() / x


class Sin(Functor):
    """sin x."""

    _primitive = "sin"

    def use_x(self, x: Value) -> Value:
        return x.cos()


class Cos(Functor):
    """cos x."""

    _primitive = "cos"

    def use_x(self, x: Value) -> Value:
        return -x.sin()


class Erf(Functor):
    """The error function."""

    _primitive = "erf"

    def use_x(self, x: Value) -> Value:
        return 2 / math.sqrt(math.pi) * (-x * x).exp()


class Erfc(Functor):
    """1 - erf x, exact in the tail."""

    _primitive = "erfc"

    def use_x(self, x: Value) -> Value:
        return -Erf().use_x(x)


class Ndtr(Functor):
    """Φ(x), the standard normal distribution function."""

    _primitive = "ndtr"

    def use_x(self, x: Value) -> Value:
        # Spelled as in Φ's own expansion, so that a kernel with both computes one exponential.
        return (x * x * -0.5).exp() * (1 / math.sqrt(2 * math.pi))


class BinaryCrossEntropy(Functor):
    """-y ln x - (1 - y) ln(1 - x). As in PyTorch, it and its slope are bounded at x = 0 and 1."""

    def forward(self, x: Value, y: Value) -> Value:
        return -y * x.log().clamp(min=-100) - (1 - y) * (-x).log1p().clamp(min=-100)

    def dx(self, x: Value, y: Value) -> Value:
        return (x - y) / (x * (1 - x)).clamp(min=1e-12)

    def dy(self, x: Value, y: Value) -> Value:
        return (-x).log1p().clamp(min=-100) - x.log().clamp(min=-100)
