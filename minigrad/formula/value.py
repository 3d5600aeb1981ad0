"""The operators and methods that formulas are written in, shared by tensors and symbols."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias, TypeVar, cast, overload

import numpy as np

from ..runtime import dtypes
from ..runtime.arrays import Shape
from ..runtime.checks import Dims, DTypeError, axis_of, storable
from ..runtime.dtypes import DType

#: What may stand beside a value in an operation.
Other: TypeAlias = "Value | float | np.ndarray"
V = TypeVar("V", bound="Value")
_F = TypeVar("_F", bound=Callable[..., Any])
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}
_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}


def numpy_keywords(function: _F) -> _F:
    """Let a function take `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch's do."""

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Any:
        if "axis" in kwargs or "keepdims" in kwargs:
            renamed = {new: kwargs.pop(old) for old, new in _NUMPY_KEYWORDS.items() if old in kwargs}
            return function(*args, **kwargs, **renamed)
        return function(*args, **kwargs)

    return cast(_F, call)


def _unary(primitive: str, description: str, dtype: DType | None = None) -> Callable[[V], V]:
    """The method for a primitive of one argument, or for the conversion to `dtype`."""

    def method(self: V) -> V:
        return self._call(primitive, (self,)) if dtype is None else self.to(dtype)

    method.__name__, method.__qualname__, method.__doc__ = primitive, f"Value.{primitive}", description
    return method


def _binary(primitive: str, description: str, name: str = "") -> Callable[[V, Other], V]:
    """The method for a primitive of two arguments."""

    def method(self: V, other: Other) -> V:
        return self._call(primitive, (self, other))

    method.__name__, method.__qualname__, method.__doc__ = name or primitive, f"Value.{name or primitive}", description
    return method


def _operator(primitive: str) -> Callable[[V, Other], V]:
    return lambda self, other: self._call(primitive, (self, other))


def _reflected(primitive: str) -> Callable[[V, Other], V]:
    return lambda self, other: self._call(primitive, (other, self))


def is_one(factor: Other) -> bool:
    """Whether a factor can be left out. A tensor is not read for that, so that a compiled step can take it."""
    return not isinstance(factor, Value) and factor == 1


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
        """The "sum", "mean", "amax" or "amin" over `dim`."""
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

    nelement, ndimension = numel, dim

    def is_floating_point(self) -> bool:
        """Whether the dtype is one of the four float types."""
        return self.dtype in dtypes.FLOATS

    # Arithmetic

    __add__, __radd__ = _operator("add"), _reflected("add")
    __sub__, __rsub__ = _operator("sub"), _reflected("sub")
    __mul__, __rmul__ = _operator("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operator("div"), _reflected("div")
    __rfloordiv__, __rmod__ = _reflected("floor_divide"), _reflected("remainder")
    floor_divide = __floordiv__ = _binary("floor_divide", "self / other, rounded down.")
    remainder = __mod__ = _binary("remainder", "What `floor_divide` leaves, with the sign of `other`.")
    fmod = _binary("fmod", "What a division that truncates leaves, with the sign of self.")
    bitwise_and = __and__ = __rand__ = _binary("and", "self & other.", "bitwise_and")
    bitwise_or = __or__ = __ror__ = _binary("or", "self | other.", "bitwise_or")
    bitwise_xor = __xor__ = __rxor__ = _binary("xor", "self ^ other.", "bitwise_xor")
    bitwise_right_shift = __rshift__ = _binary("whole_right_shift", "self >> other.", "bitwise_right_shift")

    def bitwise_left_shift(self, other: Other) -> Self:
        """self << other."""
        return (self & self) * 2**other

    def __rlshift__(self, other: Other) -> Self:
        return 2 ** (self & self) * other

    def bitwise_not(self) -> Self:
        """~self."""
        return self._call("not", (self,))

    __lshift__, __invert__ = bitwise_left_shift, bitwise_not

    def pow(self, exponent: Other) -> Self:
        """self to a power."""
        if isinstance(exponent, int | float) and (self.is_floating_point() or isinstance(exponent, int)):
            # The usual powers are many times quicker without the general function.
            if exponent in (2, 3, 4) and self.dtype != dtypes.bool_:
                return self._call(f"pow{exponent:.0f}", (self,))
            if exponent in (-1, -2, -3, -4):
                return 1 / self if exponent == -1 else ((1 / self._wide()) ** -exponent).to(self._real().dtype)
            if exponent in (0.5, -0.5):
                return self.sqrt() if exponent > 0 else self.rsqrt()
        return self._call("pow", (self, exponent))

    __pow__, __rpow__ = pow, _reflected("pow")

    def neg(self) -> Self:
        """-self."""
        if self.dtype == dtypes.bool_:
            raise DTypeError("neg: a bool tensor has no negative; use ~ to invert it, or convert it first")
        return self._call("neg", (self,))

    __neg__ = neg

    def __pos__(self) -> Self:
        return self

    def add(self, other: Other, *, alpha: Other = 1) -> Self:
        """self + alpha · other."""
        return self + other if is_one(alpha) else self._call("addcmul", (self, other, 1, alpha))

    def sub(self, other: Other, *, alpha: Other = 1) -> Self:
        """self - alpha · other."""
        return self - other if is_one(alpha) else self.add(other, alpha=-alpha)

    def mul(self, other: Other) -> Self:
        """self · other."""
        return self * other

    def div(self, other: Other, *, rounding_mode: str | None = None) -> Self:
        """self / other, which `rounding_mode` may round down ("floor") or towards zero ("trunc")."""
        if rounding_mode not in _DIVISIONS:
            raise ValueError(f"div: rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
        return self._call(_DIVISIONS[rounding_mode], (self, other))

    negative, subtract, multiply, divide, true_divide = neg, sub, mul, div, div

    def addcmul(self, tensor1: Other, tensor2: Other, *, value: Other = 1) -> Self:
        """self + value · tensor1 · tensor2."""
        return self._call("addcmul", (self, tensor1, tensor2, value))

    def addcdiv(self, tensor1: Other, tensor2: Other, *, value: Other = 1) -> Self:
        """self + value · tensor1 / tensor2."""
        return self._call("addcdiv", (self, tensor1, tensor2, value))

    def lerp(self, end: Other, weight: Other) -> Self:
        """self + weight · (end - self)."""
        return self._call("lerp", (self, end, weight))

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

    def lt(self, other: Other) -> Self:
        """self < other."""
        return self._call("lt", (self, self._comparable(other)))

    def le(self, other: Other) -> Self:
        """self <= other."""
        return self._call("le", (self, self._comparable(other)))

    def gt(self, other: Other) -> Self:
        """self > other."""
        return self._call("lt", (self._comparable(other), self))

    def ge(self, other: Other) -> Self:
        """self >= other."""
        return self._call("le", (self._comparable(other), self))

    def eq(self, other: Other | None) -> Self:
        """self == other."""
        return NotImplemented if isinstance(other, str | None) else self._call("eq", (self, self._comparable(other)))

    def ne(self, other: Other | None) -> Self:
        """self != other."""
        return NotImplemented if isinstance(other, str | None) else self._call("ne", (self, self._comparable(other)))

    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = lt, le, gt, ge, eq, ne  # type: ignore[assignment]
    __hash__ = object.__hash__

    def logical_not(self) -> Self:
        """Where the value is zero."""
        return self == 0

    def logical_and(self, other: Value) -> Self:
        """Where neither value is zero."""
        return (self != 0) & (other != 0)

    def logical_or(self, other: Value) -> Self:
        """Where either value is not zero."""
        return (self != 0) | (other != 0)

    def logical_xor(self, other: Value) -> Self:
        """Where just one of the values is zero."""
        return (self != 0) ^ (other != 0)

    def signbit(self) -> Self:
        """Where the sign is negative, as that of -0.0 is."""
        return self._call("copysign", (1.0, self)) < 0

    def isposinf(self) -> Self:
        """Where the value is +inf."""
        return self == math.inf

    def isneginf(self) -> Self:
        """Where the value is -inf."""
        return self == -math.inf

    def nan_to_num(self, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Self:
        """Replace NaN and the infinities: by default with 0, and with the dtype's largest and lowest numbers."""
        if not self.is_floating_point():
            return self.where(self == self, self)
        largest = dtypes.finfo(self.dtype).max
        high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
        return self._call("nan_to_num", (self, nan or 0.0, high, low))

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
        return self._call("where", (mask, storable("masked_fill", value, self.dtype), self)).to(self.dtype)

    def clamp(self, min: Other | None = None, max: Other | None = None) -> Self:
        """self, limited to the range from `min` to `max`."""
        if min is None and max is None:
            raise ValueError("clamp: give min, max or both")
        if self.dtype in dtypes.INTEGERS:
            for bound, sign in (min, 1), (max, -1):
                if isinstance(bound, int) and bound * sign > 0 and storable("clamp", bound, self.dtype) != bound:
                    raise DTypeError(f"clamp: {bound} does not fit {self.dtype}")
        raised = self if min is None else self._call("at_least", (self, min))
        return raised if max is None else self._call("at_most", (raised, max))

    clip = clamp

    def clamp_min(self, min: Other) -> Self:
        """The elementwise maximum of self and `min`."""
        return self.clamp(min=min)

    def clamp_max(self, max: Other) -> Self:
        """The elementwise minimum of self and `max`."""
        return self.clamp(max=max)

    maximum = _binary("maximum", "The larger of each pair.")
    minimum = _binary("minimum", "The smaller of each pair.")
    copysign = _binary("copysign", "|self| with the sign of `other`.")
    logaddexp = _binary("logaddexp", "ln(exp self + exp other), without overflow.")
    hypot = _binary("hypot", "√(self² + other²), without overflow.")
    atan2 = _binary("atan2", "The angle of the point (other, self).")
    xlogy = _binary("xlogy", "self · ln other, which is 0 where self is.")

    def _constant(self, number: float) -> Self:
        """`number`, in the place of each element."""
        return self._call("spread", (number, self._call("zeros", (self,)))).to(self.dtype)

    # Functions of one element

    abs = __abs__ = _unary("abs", "|x|.")
    exp = _unary("exp", "eˣ.")
    sqrt = _unary("sqrt", "√x.")
    tanh = _unary("tanh", "The hyperbolic tangent.")
    expm1 = _unary("expm1", "eˣ - 1, exact near zero.")
    log = _unary("log", "The natural logarithm.")
    log1p = _unary("log1p", "ln(1 + x), exact near zero.")
    rsqrt = _unary("rsqrt", "1 / √x.")
    sin = _unary("sin", "The sine.")
    cos = _unary("cos", "The cosine.")
    tan = _unary("tan", "The tangent.")
    asin = _unary("asin", "The inverse sine.")
    acos = _unary("acos", "The inverse cosine.")
    atan = _unary("atan", "The inverse tangent.")
    sinh = _unary("sinh", "The hyperbolic sine.")
    cosh = _unary("cosh", "The hyperbolic cosine.")
    asinh = _unary("asinh", "The inverse hyperbolic sine.")
    acosh = _unary("acosh", "The inverse hyperbolic cosine.")
    atanh = _unary("atanh", "The inverse hyperbolic tangent.")
    log2 = _unary("log2", "The logarithm to the base 2.")
    log10 = _unary("log10", "The logarithm to the base 10.")
    erfinv = _unary("erfinv", "The inverse of the error function.")
    sign = sgn = _unary("sign", "-1, 0 or 1.")
    trunc = _unary("trunc", "x rounded towards zero.")
    erf = _unary("erf", "The error function.")
    erfc = _unary("erfc", "1 - erf x, exact in the tail.")
    floor = _unary("floor", "The largest whole number that is not above x.")
    ceil = _unary("ceil", "The smallest whole number that is not below x.")
    frac = _unary("frac", "The fractional part, x - trunc(x).")
    exp2 = _unary("exp2", "2ˣ.")

    def deg2rad(self) -> Self:
        """Degrees as radians."""
        return self * (math.pi / 180)

    def rad2deg(self) -> Self:
        """Radians as degrees."""
        return self * (180 / math.pi)

    def logit(self, eps: float | None = None) -> Self:
        """ln(x / (1 - x)), the inverse of sigmoid. With `eps`, x is first clamped to [eps, 1 - eps]."""
        x = self if eps is None else self._wide().clamp(eps, 1 - eps)
        return x._call("logit", (x,)).to(self._real().dtype)

    # Reductions. Inside a formula they run along the last axis only.

    @numpy_keywords
    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        """The sum over `dim`, or over everything."""
        return self._as(dtype)._reduce("sum", dim, keepdim)._as(dtype)

    @numpy_keywords
    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        """The mean over `dim`, or over everything."""
        return self._as(dtype)._reduce("mean", dim, keepdim)

    @numpy_keywords
    def amax(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """The maximum over `dim`. Ties share the gradient."""
        return self._reduce("amax", dim, keepdim)

    @numpy_keywords
    def amin(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """The minimum over `dim`. Ties share the gradient."""
        return self._reduce("amin", dim, keepdim)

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

    half = _unary("half", "self as float16.", dtypes.float16)
    bfloat16 = _unary("bfloat16", "self as bfloat16.", dtypes.bfloat16)
    float = _unary("float", "self as float32.", dtypes.float32)
    double = _unary("double", "self as float64.", dtypes.float64)
    byte = _unary("byte", "self as uint8.", dtypes.uint8)
    char = _unary("char", "self as int8.", dtypes.int8)
    short = _unary("short", "self as int16.", dtypes.int16)
    int = _unary("int", "self as int32.", dtypes.int32)
    long = _unary("long", "self as int64.", dtypes.int64)
    bool = _unary("bool", "self as bool.", dtypes.bool_)


def result_type(*operands: Value | float) -> DType:
    """The dtype of the result of an op on these tensors and numbers."""
    return dtypes.promote(
        *[
            (x.dtype, dtypes.DIMENSIONED if x.ndim else dtypes.ZERO_DIM)
            if isinstance(x, Value)
            else (dtypes.OF_NUMBER[type(x)], dtypes.NUMBER)
            for x in operands
        ]
    )


@overload
def where(condition: V) -> tuple[V, ...]: ...
@overload
def where(condition: V, input: Other, other: Other) -> V: ...
@overload
def where(condition: Other, input: V, other: Other) -> V: ...
@overload
def where(condition: Other, input: Other, other: V) -> V: ...
def where(condition: Any, input: Any = None, other: Any = None) -> Any:
    """Choose each element from one of two tensors.

    Args:
        condition: A bool tensor. If it is the only argument, the result is `condition.nonzero(as_tuple=True)`.
        input: The values where `condition` is true, as a tensor or a number.
        other: The values where it is false, as a tensor or a number.

    Returns:
        A tensor in the shape that all three broadcast to.

    Example:
        >>> x = mg.tensor([-1.0, 2.0])
        >>> mg.where(x > 0, x, 0)
        tensor([0., 2.])
    """
    if input is None and other is None and isinstance(condition, Value):
        return condition.nonzero(as_tuple=True)  # type: ignore[attr-defined]  # a symbol has no positions
    for x in (condition, input, other):
        if isinstance(x, Value):
            for number, beside in (input, other), (other, input):
                if type(number) is int and isinstance(beside, Value) and beside.dtype in dtypes.INTEGERS:
                    storable("where", number, beside.dtype)
            return x._call("where", (condition, input, other))
    raise TypeError("where: at least one operand must be a tensor")
