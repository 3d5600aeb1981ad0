"""Arithmetic, comparison and selection.

A functor with a `_primitive` is one instruction of the kernel language; its `forward` only says which.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..backend.dtypes import FLOATS, DType, bool_, promote
from .functor import Functor
from .op import DTypeError

if TYPE_CHECKING:
    from .value import Value


class AddFunctor(Functor):
    """x + y."""

    _primitive, _takes_integers = "add", True

    def forward(self, x: Value, y: Value) -> Value:
        return x + y

    def dx(self, x: Value, y: Value) -> Value:
        return x._constant(1)

    def dy(self, x: Value, y: Value) -> Value:
        return y._constant(1)


class SubFunctor(Functor):
    """x - y."""

    _primitive, _takes_integers = "sub", True

    def forward(self, x: Value, y: Value) -> Value:
        return x - y

    def dx(self, x: Value, y: Value) -> Value:
        return x._constant(1)

    def dy(self, x: Value, y: Value) -> Value:
        return y._constant(-1)


class MulFunctor(Functor):
    """x * y."""

    _primitive, _takes_integers = "mul", True

    def forward(self, x: Value, y: Value) -> Value:
        return x * y

    def dx(self, x: Value, y: Value) -> Value:
        return y

    def dy(self, x: Value, y: Value) -> Value:
        return x


class DivFunctor(Functor):
    """x / y."""

    _primitive = "div"

    def forward(self, x: Value, y: Value) -> Value:
        return x / y

    def dx(self, x: Value, y: Value) -> Value:
        return 1 / y

    def dy(self, x: Value, y: Value) -> Value:
        return -(x / y) / y


class PowFunctor(Functor):
    """x ** y."""

    _primitive, _takes_integers = "pow", True

    def forward(self, x: Value, y: Value) -> Value:
        return x**y

    def dx(self, x: Value, y: Value) -> Value:
        return where(y == 0, 0, y * x ** where(y == 0, 1, y - 1))

    def dy(self, x: Value, y: Value) -> Value:
        return where((x == 0) & (y >= 0), 0, x**y * x.log())


class Power(Functor):
    """x to a small whole power, by multiplying. The exponent is a string, so that it selects the code."""

    _takes_integers = True

    def __init__(self, exponent: str) -> None:
        self.exponent = exponent

    def forward(self, x: Value) -> Value:
        return math.prod([x] * (int(self.exponent) - 1), start=x)

    def use_x(self, x: Value) -> Value:
        n = int(self.exponent)
        return n * (x if n == 2 else x ** (n - 1))


class Neg(Functor):
    """-x."""

    _primitive, _takes_integers = "neg", True

    def forward(self, x: Value) -> Value:
        return -x

    def use_x(self, x: Value) -> Value:
        return x._constant(-1)


class Where(Functor):
    """`yes` where the condition holds, else `no`."""

    _primitive = "where"

    def _slopes(self, args: Sequence[Any], out: Any, form: str | None) -> Sequence[Any]:
        return 0, where(args[0], 1, 0), where(args[0], 0, 1)

    def _result_dtype(self, promoted: DType, args: Sequence[Any]) -> DType:
        if args[0].dtype != bool_:
            raise DTypeError(f"where: the condition must be bool, not {args[0].dtype}")
        return promote(*((arg.dtype, arg._say) for arg in args[1:]))


def where(condition: Any, input: Any, other: Any) -> Any:
    """`input` where `condition` is true, else `other`. Either may be a number."""
    return Where()(condition, input, other)


class AtLeast(Functor):
    """x raised to a bound y. NaN in x stays."""

    _takes_integers = True

    def forward(self, x: Value, y: Value) -> Value:
        return where(x < y, y, x)


class AtMost(Functor):
    """x lowered to a bound y. NaN in x stays."""

    _takes_integers = True

    def forward(self, x: Value, y: Value) -> Value:
        return where(x > y, y, x)


class Extreme(Functor):
    """The larger or the smaller of x and y. A tie shares the gradient."""

    _takes_integers = True

    def __init__(self, largest: bool) -> None:
        self.largest = largest

    @property
    def _name(self) -> str:
        return "maximum" if self.largest else "minimum"

    def forward(self, x: Value, y: Value) -> Value:
        return where(self._loses(x, y) | y.isnan(), y, x)

    def dx(self, x: Value, y: Value) -> Value:
        return where(x == y, 0.5, where(self._loses(x, y), 0, 1))

    def dy(self, x: Value, y: Value) -> Value:
        return self.dx(y, x)

    def _loses(self, x: Value, y: Value) -> Value:
        return x < y if self.largest else x > y


class Remainder(Functor):
    """x % y, with the sign of y."""

    _takes_integers = True

    def forward(self, x: Value, y: Value) -> Value:
        rest = Flat("fmod")(x, y)
        return where((rest != 0) & ((rest < 0) ^ (y < 0)), rest + y, rest)

    def dx(self, x: Value, y: Value) -> Value:
        return x._constant(1)

    def dy(self, x: Value, y: Value) -> Value:
        return -(x // y)


class FloorDivide(Functor):
    """x // y."""

    _takes_integers = True

    def forward(self, x: Value, y: Value) -> Value:
        quotient = Flat("div")(x - x % y, y)
        if quotient.dtype not in FLOATS:
            return quotient
        return where(y == 0, Flat("div")(x, y), Flat("rint")(quotient))


class Flat(Functor):
    """A primitive through which no gradient flows: a comparison, a logical op or a rounding."""

    def __init__(self, primitive: str) -> None:
        self._primitive = primitive  # type: ignore[misc]

    @property
    def _name(self) -> str:
        return str(self._primitive)

    def _pullback(self, grad: Any, args: Sequence[Any], out: Any) -> Sequence[Any]:
        return [None] * len(args)

    def _result_dtype(self, promoted: DType, args: Sequence[Any]) -> DType:
        if self._primitive in ("and", "or", "xor", "not") and promoted in FLOATS:
            raise DTypeError(f"{self._name}: expected bool or integer operands, got {promoted}")
        return bool_ if self._primitive in ("lt", "le", "eq", "ne") else promoted


class Copy(Functor):
    """y, in the shape of x: what assignment computes."""

    _takes_integers = True

    def forward(self, x: Value, y: Value) -> Value:
        return y

    def _result_dtype(self, promoted: DType, args: Sequence[Any]) -> DType:
        return args[0].dtype


class Detach(Functor):
    """x, with no gradient."""

    _takes_integers = True

    def forward(self, x: Value) -> Value:
        return x

    def _pullback(self, grad: Any, args: Sequence[Any], out: Any) -> Sequence[Any]:
        return [None]


ADD, SUB, MUL, DIV, COPY = AddFunctor(), SubFunctor(), MulFunctor(), DivFunctor(), Copy()
