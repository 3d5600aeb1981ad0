"""The operators and methods that formulas are written in, shared by tensors and symbols."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self, TypeAlias, TypeVar, overload

import numpy as np

from ..backend import dtypes
from ..backend.arrays import Shape
from ..backend.checks import Dims, DTypeError, axes_of, axis_of
from ..backend.dtypes import DType

#: What may stand beside a value in an operation.
Other: TypeAlias = "Value | float | np.ndarray"
V = TypeVar("V", bound="Value")


class Value:
    """Everything here is a line of `primitives.py`, or is composed of them. Each method has PyTorch's meaning."""

    __slots__ = ()
    __array_priority__ = 1000  # makes `array * tensor` come here

    @property
    def shape(self) -> Shape:
        """The length of each axis."""
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        """The type of the elements."""
        raise NotImplementedError

    def to(self, dtype: DType, /) -> Self:
        """The same values in another dtype."""
        raise NotImplementedError

    def detach(self) -> Self:
        """The same values, through which no gradient flows."""
        raise NotImplementedError

    def _call(self, primitive: str, args: Sequence[Other]) -> Self:
        """Apply a primitive. This value is among `args`, or is of their kind."""
        raise NotImplementedError

    def _reduce(self, name: str, dim: Dims, keepdim: bool) -> Self:
        """The "sum", "mean" or "amax" over `dim`."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def dim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @overload
    def size(self, dim: None = None) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        """The shape, or the length of one axis."""
        return self.shape if dim is None else (self.shape or (1,))[axis_of("size", dim, self.ndim)]

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        """Whether the dtype is one of the four float types."""
        return self.dtype in dtypes.FLOATS

    # Arithmetic

    def __add__(self, other: Other) -> Self:
        return self._call("add", (self, other))

    def __radd__(self, other: Other) -> Self:
        return self._call("add", (other, self))

    def __sub__(self, other: Other) -> Self:
        return self._call("sub", (self, other))

    def __rsub__(self, other: Other) -> Self:
        return self._call("sub", (other, self))

    def __mul__(self, other: Other) -> Self:
        return self._call("mul", (self, other))

    def __rmul__(self, other: Other) -> Self:
        return self._call("mul", (other, self))

    def __truediv__(self, other: Other) -> Self:
        return self._call("div", (self, other))

    def __rtruediv__(self, other: Other) -> Self:
        return self._call("div", (other, self))

    def __floordiv__(self, other: Other) -> Self:
        return self._call("floor_divide", (self, other))

    def __rfloordiv__(self, other: Other) -> Self:
        return self._call("floor_divide", (other, self))

    def __mod__(self, other: Other) -> Self:
        return self._call("remainder", (self, other))

    def __rmod__(self, other: Other) -> Self:
        return self._call("remainder", (other, self))

    def __pow__(self, exponent: Other) -> Self:
        if isinstance(exponent, int | float) and (self.is_floating_point() or isinstance(exponent, int)):
            # The usual powers are many times quicker without the general function.
            if exponent in (2, 3, 4) and self.dtype != dtypes.bool_:
                return self._call(f"pow{exponent:.0f}", (self,))
            if exponent in (-1, -2, -3, -4):
                return 1 / (self if exponent == -1 else self**-exponent)
            if exponent in (0.5, -0.5):
                return self.sqrt() if exponent > 0 else self.rsqrt()
        return self._call("pow", (self, exponent))

    def __rpow__(self, base: Other) -> Self:
        return self._call("pow", (base, self))

    def __neg__(self) -> Self:
        if self.dtype == dtypes.bool_:
            raise DTypeError("neg: a bool tensor has no negative; use ~ to invert it, or convert it first")
        return self._call("neg", (self,))

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self.abs()

    def add(self, other: Other, *, alpha: float = 1) -> Self:
        """self + alpha · other."""
        return self + (other if alpha == 1 else other * alpha)

    def sub(self, other: Other, *, alpha: float = 1) -> Self:
        """self - alpha · other."""
        return self - (other if alpha == 1 else other * alpha)

    def mul(self, other: Other) -> Self:
        """self · other."""
        return self * other

    def div(self, other: Other) -> Self:
        """self / other."""
        return self / other

    def pow(self, exponent: Other) -> Self:
        """self to a power."""
        return self**exponent

    def neg(self) -> Self:
        """-self."""
        return -self

    def square(self) -> Self:
        """self²."""
        return self**2

    def reciprocal(self) -> Self:
        """1 / self."""
        return 1 / self

    # Comparison and selection

    def _comparable(self, other: Other) -> Other:
        """A number as this dtype would store it, so that a half made from 0.1 equals 0.1."""
        if isinstance(other, float) and self.is_floating_point() and abs(other) < 65504:
            return float(self.dtype.type(other))
        return other

    def __lt__(self, other: Other) -> Self:  # type: ignore[misc]
        return self._call("lt", (self, self._comparable(other)))

    def __le__(self, other: Other) -> Self:  # type: ignore[misc]
        return self._call("le", (self, self._comparable(other)))

    def __gt__(self, other: Other) -> Self:  # type: ignore[misc]
        return self._call("lt", (self._comparable(other), self))

    def __ge__(self, other: Other) -> Self:  # type: ignore[misc]
        return self._call("le", (self._comparable(other), self))

    def __eq__(self, other: Other | None) -> Self:  # type: ignore[override]
        return (
            NotImplemented
            if other is None or isinstance(other, str)
            else self._call("eq", (self, self._comparable(other)))
        )

    def __ne__(self, other: Other | None) -> Self:  # type: ignore[override]
        return (
            NotImplemented
            if other is None or isinstance(other, str)
            else self._call("ne", (self, self._comparable(other)))
        )

    __hash__ = object.__hash__

    def __and__(self, other: Other) -> Self:
        return self._call("and", (self, other))

    def __or__(self, other: Other) -> Self:
        return self._call("or", (self, other))

    def __xor__(self, other: Other) -> Self:
        return self._call("xor", (self, other))

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Self:
        return self._call("not", (self,))

    def eq(self, other: Other) -> Self:
        """self == other."""
        return self == other

    def ne(self, other: Other) -> Self:
        """self != other."""
        return self != other

    def lt(self, other: Other) -> Self:
        """self < other."""
        return self < other

    def le(self, other: Other) -> Self:
        """self <= other."""
        return self <= other

    def gt(self, other: Other) -> Self:
        """self > other."""
        return self > other

    def ge(self, other: Other) -> Self:
        """self >= other."""
        return self >= other

    def logical_not(self) -> Self:
        """Where the value is zero."""
        return self == 0

    def isnan(self) -> Self:
        """Where the value is NaN."""
        return self != self

    def isinf(self) -> Self:
        """Where the value is infinite."""
        return self.abs() == math.inf

    def isfinite(self) -> Self:
        """Where the value is neither infinite nor NaN."""
        return self.abs() < math.inf

    def where(self, condition: Other, other: Other) -> Self:
        """self where `condition` is true, else `other`."""
        return self._call("where", (condition, self, other))

    def masked_fill(self, mask: Other, value: Other) -> Self:
        """`value` where `mask` is true, else self."""
        if isinstance(value, float) and not self.is_floating_point():
            value = int(value)  # or every element would pass through a float
        return self._call("where", (mask, value, self)).to(self.dtype)

    def clamp(self, min: Other | None = None, max: Other | None = None) -> Self:
        """self, limited to the range from `min` to `max`."""
        if min is None and max is None:
            raise ValueError("clamp: give min, max or both")
        raised = self if min is None else self._call("at_least", (self, min))
        return raised if max is None else self._call("at_most", (raised, max))

    clip = clamp

    def maximum(self, other: Other) -> Self:
        """The larger of each pair."""
        return self._call("maximum", (self, other))

    def minimum(self, other: Other) -> Self:
        """The smaller of each pair."""
        return self._call("minimum", (self, other))

    def _constant(self, number: float) -> Self:
        """`number`, in the place of each element."""
        return self._call("spread", (number, self._call("zeros", (self,)))).to(self.dtype)

    # Functions of one element

    def abs(self) -> Self:
        """|x|."""
        return self._call("abs", (self,))

    def exp(self) -> Self:
        """eˣ."""
        return self._call("exp", (self,))

    def sqrt(self) -> Self:
        """√x."""
        return self._call("sqrt", (self,))

    def tanh(self) -> Self:
        """The hyperbolic tangent."""
        return self._call("tanh", (self,))

    def expm1(self) -> Self:
        """eˣ - 1, exact near zero."""
        return self._call("expm1", (self,))

    def log(self) -> Self:
        """The natural logarithm."""
        return self._call("log", (self,))

    def log1p(self) -> Self:
        """ln(1 + x), exact near zero."""
        return self._call("log1p", (self,))

    def rsqrt(self) -> Self:
        """1 / √x."""
        return self._call("rsqrt", (self,))

    def sin(self) -> Self:
        """The sine."""
        return self._call("sin", (self,))

    def cos(self) -> Self:
        """The cosine."""
        return self._call("cos", (self,))

    def erf(self) -> Self:
        """The error function."""
        return self._call("erf", (self,))

    def erfc(self) -> Self:
        """1 - erf x, exact in the tail."""
        return self._call("erfc", (self,))

    def floor(self) -> Self:
        """The largest whole number that is not above x."""
        return self._call("floor", (self,))

    def ceil(self) -> Self:
        """The smallest whole number that is not below x."""
        return -(-self).floor() if self.is_floating_point() else self.floor()

    def sign(self) -> Self:
        """-1, 0 or 1."""
        return where(self > 0, 1, where(self < 0, -1, self.floor())).to(self.dtype)

    # Reductions. Inside a formula they run along the last axis only.

    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        """The sum over `dim`, or over everything."""
        return self._as(dtype)._reduce("sum", dim, keepdim)._as(dtype)

    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        """The mean over `dim`, or over everything."""
        return self._as(dtype)._reduce("mean", dim, keepdim)

    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """The maximum over `dim`. Ties share the gradient."""
        return self._reduce("amax", dim, keepdim)

    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """The minimum over `dim`. Ties share the gradient."""
        if self.is_floating_point():
            return -(-self).amax(dim, keepdim)
        return ~(~self).amax(dim, keepdim)

    def var(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> Self:
        """The variance over `dim`, divided by the count less `correction` (by default 1)."""
        if isinstance(dim, bool):
            return self.var(None, dim, keepdim, correction=correction)
        count = math.prod(self.shape[axis] for axis in axes_of("var", dim, self.ndim))
        x = self._wide()
        for _ in range(2):  # the second time removes the rounding of a large mean
            x = x - x.mean(dim, keepdim=True)
        freedom = count - (unbiased if correction is None else correction)
        return ((x * x).sum(dim, keepdim) / max(freedom, 0)).to(self.dtype)

    def std(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> Self:
        """The square root of `var`."""
        variance = self._wide().var(dim, unbiased, keepdim, correction=correction)
        return variance._root().to(self.dtype)

    def norm(self, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Self:
        """The p-norm over `dim`."""
        x = self._wide().abs()
        if p == math.inf:
            return x.amax(dim, keepdim).to(self.dtype)
        if not p > 0:
            raise ValueError(f"norm: p must be positive, not {p}")
        return (x**p).sum(dim, keepdim)._root(p).to(self.dtype)

    def _root(self, p: float = 2) -> Self:
        """The p-th root, with the gradient 0 at zero, where a norm has its corner."""
        return where(self == 0, 0, where(self == 0, 1, self) ** (1 / p))

    # Conversions. They come last, since some of their names hide Python's own types.

    def _as(self, dtype: DType | None) -> Self:
        return self if dtype is None else self.to(dtype)

    def _real(self) -> Self:
        """self, as float32 unless it is a float."""
        return self if self.is_floating_point() else self.float()

    def _wide(self) -> Self:
        """self in the dtype that arithmetic on it runs in."""
        return self.to(dtypes.compute_dtype(self.dtype))

    def type_as(self, other: Value) -> Self:
        """self in the dtype of `other`."""
        return self.to(other.dtype)

    def half(self) -> Self:
        """self as float16."""
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        """self as bfloat16."""
        return self.to(dtypes.bfloat16)

    def float(self) -> Self:
        """self as float32."""
        return self.to(dtypes.float32)

    def double(self) -> Self:
        """self as float64."""
        return self.to(dtypes.float64)

    def int(self) -> Self:
        """self as int32."""
        return self.to(dtypes.int32)

    def long(self) -> Self:
        """self as int64."""
        return self.to(dtypes.int64)

    def bool(self) -> Self:
        """self as bool."""
        return self.to(dtypes.bool_)


@overload
def where(condition: V, input: Other, other: Other) -> V: ...
@overload
def where(condition: Other, input: V, other: Other) -> V: ...
@overload
def where(condition: Other, input: Other, other: V) -> V: ...
def where(condition: Other, input: Other, other: Other) -> Value:
    """`input` where `condition` is true, else `other`. Either may be a number."""
    for x in (condition, input, other):
        if isinstance(x, Value):
            return x._call("where", (condition, input, other))
    raise TypeError("where: at least one operand must be a tensor")
