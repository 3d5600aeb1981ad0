"""The operators and methods that formulas are written in, shared by tensors and traced symbols."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from ..backend import dtypes
from ..backend.arrays import Shape
from ..backend.dtypes import DType
from . import activations, elementary, piecewise, reductions, rows
from .arithmetic import (
    ADD,
    DIV,
    MUL,
    SUB,
    AtLeast,
    AtMost,
    Extreme,
    Flat,
    FloorDivide,
    Neg,
    Power,
    PowFunctor,
    Remainder,
    where,
)
from .functor import Functor
from .matmul import matmul
from .op import Operand, axes_of, axis_of
from .shape import swap_axes

Dims = int | Sequence[int] | None
_LT, _LE, _EQ, _NE = (Flat(name) for name in ("lt", "le", "eq", "ne"))


class Value(Operand):
    """What a formula may do with its inputs. Each method has PyTorch's meaning."""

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

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The same values in another dtype."""
        raise NotImplementedError

    def detach(self) -> Self:
        """The same values, through which no gradient flows."""
        raise NotImplementedError

    def _constant(self, number: float) -> Self:
        """`number`, in the place of each element."""
        raise NotImplementedError

    def _reduce(self, name: str, dim: Dims, keepdim: bool) -> Self:
        return reductions.reduce(name, self, dim, keepdim)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def dim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        """The shape, or the length of one axis."""
        return self.shape if dim is None else (self.shape or (1,))[axis_of("size", dim, self.ndim)]

    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def is_floating_point(self) -> bool:
        """Whether the dtype is one of the four float types."""
        return self.dtype in dtypes.FLOATS

    # Arithmetic

    def __add__(self, other: Any) -> Self:
        return self._apply(ADD, (self, other))

    def __radd__(self, other: Any) -> Self:
        return self._apply(ADD, (other, self))

    def __sub__(self, other: Any) -> Self:
        return self._apply(SUB, (self, other))

    def __rsub__(self, other: Any) -> Self:
        return self._apply(SUB, (other, self))

    def __mul__(self, other: Any) -> Self:
        return self._apply(MUL, (self, other))

    def __rmul__(self, other: Any) -> Self:
        return self._apply(MUL, (other, self))

    def __truediv__(self, other: Any) -> Self:
        return self._apply(DIV, (self, other))

    def __rtruediv__(self, other: Any) -> Self:
        return self._apply(DIV, (other, self))

    def __floordiv__(self, other: Any) -> Self:
        return self._apply(FloorDivide(), (self, other))

    def __rfloordiv__(self, other: Any) -> Self:
        return self._apply(FloorDivide(), (other, self))

    def __mod__(self, other: Any) -> Self:
        return self._apply(Remainder(), (self, other))

    def __rmod__(self, other: Any) -> Self:
        return self._apply(Remainder(), (other, self))

    def __pow__(self, exponent: Any) -> Self:
        if isinstance(exponent, int | float) and (self.is_floating_point() or isinstance(exponent, int)):
            # The usual powers are many times quicker without the general function.
            if exponent in (2, 3, 4):
                return Power(str(int(exponent)))(self)
            if exponent in (-1, -2, -3, -4):
                return 1 / (self if exponent == -1 else self**-exponent)
            if exponent in (0.5, -0.5):
                return self.sqrt() if exponent > 0 else self.rsqrt()
        return PowFunctor()(self, exponent)

    def __rpow__(self, base: Any) -> Self:
        return PowFunctor()(base, self)

    def __neg__(self) -> Self:
        return Neg()(self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Self:
        return self.abs()

    def __matmul__(self, other: Any) -> Self:
        return self.matmul(other)

    def add(self, other: Any, *, alpha: float = 1) -> Self:
        """self + alpha · other."""
        return self + (other if alpha == 1 else other * alpha)

    def sub(self, other: Any, *, alpha: float = 1) -> Self:
        """self - alpha · other."""
        return self - (other if alpha == 1 else other * alpha)

    def mul(self, other: Any) -> Self:
        """self · other."""
        return self * other

    def div(self, other: Any) -> Self:
        """self / other."""
        return self / other

    def pow(self, exponent: Any) -> Self:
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

    def matmul(self, other: Any) -> Self:
        """The matrix product, with NumPy's rules for vectors and batches."""
        return matmul(self, other)

    # Comparison and selection

    def _comparable(self, other: Any) -> Any:
        """A number as a half would store it, so that a half made from 0.1 equals 0.1."""
        if type(other) is float and self.dtype in dtypes.HALVES and abs(other) < 65504:
            return float(self.dtype.type(other))
        return other

    def __lt__(self, other: Any) -> Self:
        return _LT(self, self._comparable(other))

    def __le__(self, other: Any) -> Self:
        return _LE(self, self._comparable(other))

    def __gt__(self, other: Any) -> Self:
        return _LT(self._comparable(other), self)

    def __ge__(self, other: Any) -> Self:
        return _LE(self._comparable(other), self)

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _EQ(self, self._comparable(other))

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None or isinstance(other, str) else _NE(self, self._comparable(other))

    __hash__ = object.__hash__

    def __and__(self, other: Any) -> Self:
        return Flat("and")(self, other)

    def __or__(self, other: Any) -> Self:
        return Flat("or")(self, other)

    def __xor__(self, other: Any) -> Self:
        return Flat("xor")(self, other)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __invert__(self) -> Self:
        return Flat("not")(self)

    def eq(self, other: Any) -> Self:
        """self == other."""
        return self == other

    def ne(self, other: Any) -> Self:
        """self != other."""
        return self != other

    def lt(self, other: Any) -> Self:
        """self < other."""
        return self < other

    def le(self, other: Any) -> Self:
        """self <= other."""
        return self <= other

    def gt(self, other: Any) -> Self:
        """self > other."""
        return self > other

    def ge(self, other: Any) -> Self:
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

    def where(self, condition: Any, other: Any) -> Self:
        """self where `condition` is true, else `other`."""
        return where(condition, self, other)

    def masked_fill(self, mask: Any, value: Any) -> Self:
        """`value` where `mask` is true, else self."""
        if isinstance(value, float) and not self.is_floating_point():
            value = int(value)  # or every element would pass through a float
        return where(mask, value, self).to(self.dtype)

    def clamp(self, min: Any = None, max: Any = None) -> Self:
        """self, limited to the range from `min` to `max`."""
        if min is None and max is None:
            raise ValueError("clamp: give min, max or both")
        raised = self if min is None else AtLeast()(self, min)
        return raised if max is None else AtMost()(raised, max)

    clip = clamp

    def maximum(self, other: Any) -> Self:
        """The larger of each pair."""
        return Extreme(largest=True)(self, other)

    def minimum(self, other: Any) -> Self:
        """The smaller of each pair."""
        return Extreme(largest=False)(self, other)

    # Functions of one element

    def abs(self) -> Self:
        """|x|."""
        return self._apply(piecewise.AbsFunctor(), (self,))

    def relu(self) -> Self:
        """max(x, 0)."""
        return self._apply(piecewise.ReluFunctor(), (self,))

    def exp(self) -> Self:
        """eˣ."""
        return self._apply(activations.ExpFunctor(), (self,))

    def sqrt(self) -> Self:
        """√x."""
        return self._apply(activations.SqrtFunctor(), (self,))

    def sigmoid(self) -> Self:
        """1 / (1 + exp(-x))."""
        return self._apply(activations.SigmoidFunctor(), (self,))

    def tanh(self) -> Self:
        """The hyperbolic tangent."""
        return self._apply(activations.TanhFunctor(), (self,))

    def expm1(self) -> Self:
        """eˣ - 1, exact near zero."""
        return self._apply(elementary.Expm1(), (self,))

    def log(self) -> Self:
        """The natural logarithm."""
        return self._apply(elementary.Log(), (self,))

    def log1p(self) -> Self:
        """ln(1 + x), exact near zero."""
        return self._apply(elementary.Log1p(), (self,))

    def rsqrt(self) -> Self:
        """1 / √x."""
        return self._apply(elementary.Rsqrt(), (self,))

    def sin(self) -> Self:
        """The sine."""
        return self._apply(elementary.Sin(), (self,))

    def cos(self) -> Self:
        """The cosine."""
        return self._apply(elementary.Cos(), (self,))

    def erf(self) -> Self:
        """The error function."""
        return self._apply(elementary.Erf(), (self,))

    def erfc(self) -> Self:
        """1 - erf x, exact in the tail."""
        return self._apply(elementary.Erfc(), (self,))

    def hardshrink(self, lambd: float = 0.5) -> Self:
        """x where |x| is above `lambd`, else 0."""
        return piecewise.HardshrinkFunctor(lambd)(self)

    def round(self, decimals: int = 0) -> Self:
        """x rounded to `decimals` places, ties to even."""
        return piecewise.RoundFunctor(decimals)(self)

    def floor(self) -> Self:
        """The largest whole number that is not above x."""
        return Flat("floor")(self)

    def ceil(self) -> Self:
        """The smallest whole number that is not below x."""
        return -(-self).floor()

    def sign(self) -> Self:
        """-1, 0 or 1."""
        return where(self > 0, 1, where(self < 0, -1, self.floor())).to(self.dtype)

    # Reductions. Inside a formula they run along the last axis only.

    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        """The sum over `dim`, or over everything."""
        return self._as(dtype)._reduce("sum", dim, keepdim)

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
        x = self.to(dtypes.compute_dtype(self.dtype))
        for _ in range(2):  # the second time removes the rounding of a large mean
            x = x - x.mean(dim, keepdim=True)
        freedom = count - (unbiased if correction is None else correction)
        return ((x * x).sum(dim, keepdim) / max(freedom, 0)).to(self.dtype)

    def std(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> Self:
        """The square root of `var`."""
        variance = self.to(dtypes.compute_dtype(self.dtype)).var(dim, unbiased, keepdim, correction=correction)
        return variance._root().to(self.dtype)

    def norm(self, p: float = 2, dim: Dims = None, keepdim: bool = False) -> Self:
        """The p-norm over `dim`."""
        x = self.to(dtypes.compute_dtype(self.dtype)).abs()
        if p == math.inf:
            return x.amax(dim, keepdim).to(self.dtype)
        if not p > 0:
            raise ValueError(f"norm: p must be positive, not {p}")
        return (x**p).sum(dim, keepdim)._root(p).to(self.dtype)

    def _root(self, p: float = 2) -> Self:
        """The p-th root, with the gradient 0 at zero, where a norm has its corner."""
        return where(self == 0, 0, where(self == 0, 1, self) ** (1 / p))

    def softmax(self, dim: int, dtype: DType | None = None) -> Self:
        """exp x over its sum along `dim`."""
        return self._as(dtype)._along(rows.Softmax(), dim)

    def log_softmax(self, dim: int, dtype: DType | None = None) -> Self:
        """The logarithm of `softmax`, without its underflow."""
        return self._as(dtype)._along(rows.LogSoftmax(), dim)

    def logsumexp(self, dim: int | Sequence[int], keepdim: bool = False) -> Self:
        """ln of the sum of exp x over `dim`, without overflow."""
        x = self
        for axis in axes_of("logsumexp", dim, self.ndim):
            x = x._along(rows.Logsumexp(), axis)
        return x if keepdim else x.sum(dim)

    def _along(self, functor: Functor, dim: int) -> Self:
        """Apply a functor that works along the last axis to the axis `dim`."""
        if axis_of(functor._name, dim, self.ndim) >= self.ndim - 1:
            return functor(self)
        return swap_axes(functor(swap_axes(self, dim)), dim)

    # Conversions. They come last, since some of their names hide Python's own types.

    def _as(self, dtype: DType | None) -> Self:
        return self if dtype is None else self.to(dtype)

    def type_as(self, other: Value) -> Self:
        """self in the dtype of `other`."""
        return self.to(other)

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
