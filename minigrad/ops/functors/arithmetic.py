"""Arithmetic as functors. Their `dx` and `dy` are derived from the table of primitives."""

from ...formula.value import Value
from .functor import Functor


class AddFunctor(Functor, name="add"):
    """x + y."""

    def forward(self, x: Value, y: Value) -> Value:
        return x + y


class SubFunctor(Functor, name="sub"):
    """x - y."""

    def forward(self, x: Value, y: Value) -> Value:
        return x - y


class MulFunctor(Functor, name="mul"):
    """x * y."""

    def forward(self, x: Value, y: Value) -> Value:
        return x * y


class DivFunctor(Functor, name="div"):
    """x / y."""

    def forward(self, x: Value, y: Value) -> Value:
        return x / y


class PowFunctor(Functor, name="pow"):
    """x ** y."""

    def forward(self, x: Value, y: Value) -> Value:
        return x**y
