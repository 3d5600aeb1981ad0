"""Symbols: the values of a formula, which note how they were made and compute nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from ..runtime.arrays import Shape
from ..runtime.checks import Dims, DTypeError, broadcast
from ..runtime.dtypes import DIMENSIONED, NUMBER, OF_NUMBER, ZERO_DIM, DType
from .primitives import PRIMITIVES, Primitive, cast
from .value import Other, Value

_ALLOWED = "a formula may use elementwise maths, functors, views of its inputs and reductions along the last axis"


class TraceError(TypeError, RuntimeError):
    """A construct that cannot be part of one kernel."""


def untraceable(what: str, remedy: str = "do that outside the formula and pass the result in") -> NoReturn:
    """Refuse a construct, and say what to do."""
    raise TraceError(f"cannot trace {what}: {_ALLOWED}; {remedy}")


class Symbol(Value):
    """A primitive applied to `args`; or, without one, an input or the constant `number`.

    A reduced last axis is always kept. `body` is what a primitive that is itself a formula comes to.
    """

    __slots__ = ("args", "body", "dtype", "number", "primitive", "say", "shape")
    shape: Shape
    dtype: DType

    def __init__(self, shape: Shape, dtype: DType, is_number: bool = False) -> None:
        self.shape, self.dtype = shape, dtype
        self.say = NUMBER if is_number else DIMENSIONED if shape else ZERO_DIM
        self.primitive: Primitive | None = None
        self.args: Sequence[Symbol] = ()
        self.body: Symbol | None = None
        self.number: float | None = None

    @property
    def wide(self) -> bool:
        """Whether the value may change along the last axis."""
        return self.shape[-1:] not in ((), (1,))

    def parts(self) -> Sequence[Symbol]:
        """The arguments and the body."""
        return self.args if self.body is None else [*self.args, self.body]

    def to(self, dtype: DType, /) -> Symbol:
        return self if dtype == self.dtype else call(cast(dtype), (self,))

    def detach(self) -> Symbol:
        return self._call("detach", (self,))

    def alias(self) -> Symbol:
        """The same value as a symbol of its own, so that its gradient can be told from this one's."""
        return self._call("same", (self,))

    def zeros(self) -> Symbol:
        """Zeros of this shape, which do not read this value."""
        return self._call("zeros", (self,))

    def spread(self, like: Symbol) -> Symbol:
        """This value, broadcast with the shape of `like`."""
        return self._call("spread", (self, like.zeros()))

    def _call(self, primitive: str, args: Sequence[Other]) -> Symbol:
        return call(PRIMITIVES[primitive], args)

    def _comparable(self, other: Other) -> Other:
        return other  # nothing is rounded on its way through a kernel

    def _reduce(self, name: str, dim: Dims, keepdim: bool) -> Symbol:
        if name == "amin":
            return -(-self).amax(dim, keepdim) if self.is_floating_point() else ~(~self).amax(dim, keepdim)
        assert dim == -1 and keepdim
        result = self._call("max" if name == "amax" else "sum", (self,))
        return result / self._call("columns", (self.zeros(),)) if name == "mean" else result


def constant(number: Other, shape: Shape = ()) -> Symbol:
    """The symbol for a Python number. A symbol is returned as it is."""
    if isinstance(number, Symbol):
        return number
    if isinstance(number, np.generic):
        number = number.item()
    assert isinstance(number, int | float)
    result = Symbol(shape, OF_NUMBER[type(number)], is_number=not shape)
    result.number = number
    return result


def call(primitive: Primitive, operands: Sequence[Other]) -> Symbol:
    """The symbol for a primitive's result."""
    args = [constant(x) for x in operands]
    is_number = all(x.say == NUMBER for x in args)
    if primitive.body is None:
        try:
            dtype = primitive.dtype(*args)
        except DTypeError as error:
            raise DTypeError(f"{primitive.name}: {error}") from None
        result = Symbol(primitive.shape(primitive.name, *[x.shape for x in args]), dtype, is_number)
    else:
        broadcast(primitive.name, *[x.shape for x in args])
        body = primitive.body(*args)
        result = Symbol(body.shape, body.dtype, body.say == NUMBER)
        result.body = body
    result.primitive, result.args = primitive, args
    return result
