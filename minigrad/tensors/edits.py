"""The in-place forms of a tensor's methods, and its random fills."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ..engine.mode import mode
from ..engine.op import check_fit
from ..engine.random import Generator
from ..formula.value import Other, Value, is_one
from ..ops import sampling
from ..ops.checks import Refuse
from ..ops.functors import activations
from ..ops.functors.piecewise import HardshrinkFunctor, RoundFunctor
from ..ops.fused import PRIMITIVE_OPS
from ..ops.inplace import edit
from ..runtime import dtypes
from ..runtime.checks import InplaceError, check_whole
from .products import Multiplied
from .storage import Stored, sizes

_P = ParamSpec("_P")
_T = TypeVar("_T", bound=Stored)


def overwrite(name: str, function: Callable[..., Any], x: _T, /, *args: Any, **kwargs: Any) -> _T:
    """Store `function(x, ...)` in x."""
    # The gradient may read the old values.
    tensors = [each for each in (x, *args, *kwargs.values()) if isinstance(each, Stored) and not each._layout.traced]
    result = function(
        x.clone() if mode.recording and any(each.requires_grad for each in tensors) else x, *args, **kwargs
    )
    check_fit(name, result._layout, x._layout)
    return x.copy_(result)


def _in_place(method: Callable[Concatenate[Any, _P], Any]) -> Callable[Concatenate[_T, _P], _T]:
    name = method.__name__

    @functools.wraps(method)
    def edited(self: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        return overwrite(name, method, self, *args, **kwargs)

    edited.__name__, edited.__qualname__, edited.__doc__ = f"{name}_", f"Edited.{name}_", f"`{name}` in place."
    edited.__module__ = __name__
    return edited


class Edited(Multiplied):
    """The part of `Tensor` that overwrites, and the activations that are methods."""

    __slots__ = ()

    def relu(self) -> Self:
        """max(x, 0)."""
        return activations.relu(self)

    def sigmoid(self) -> Self:
        """1 / (1 + exp(-x))."""
        return activations.sigmoid(self)

    def hardshrink(self, lambd: float = 0.5) -> Self:
        """x where |x| is above `lambd`, else 0."""
        return HardshrinkFunctor(lambd)(self)

    def round(self, decimals: int = 0) -> Self:
        """x rounded to `decimals` places, ties to even."""
        return RoundFunctor(decimals)(self)

    # These take one pass over the memory, where `overwrite` takes two.

    def add_(self, other: Other, *, alpha: Other = 1) -> Self:
        """Add `alpha * other` in place."""
        if is_one(alpha):
            return edit(self, PRIMITIVE_OPS["add"], other)
        return edit(self, PRIMITIVE_OPS["addcmul"], other, 1, alpha)

    def sub_(self, other: Other, *, alpha: Other = 1) -> Self:
        """Subtract `alpha * other` in place."""
        return edit(self, PRIMITIVE_OPS["sub"], other) if is_one(alpha) else self.add_(other, alpha=-alpha)

    def mul_(self, other: Other) -> Self:
        """Multiply in place."""
        return edit(self, PRIMITIVE_OPS["mul"], other)

    def div_(self, other: Other, *, rounding_mode: str | None = None) -> Self:
        """Divide in place."""
        if rounding_mode is None:
            return edit(self, PRIMITIVE_OPS["div"], other)
        return overwrite("div", Value.div, self, other, rounding_mode=rounding_mode)

    def addcmul_(self, tensor1: Other, tensor2: Other, *, value: Other = 1) -> Self:
        """Add value · tensor1 · tensor2 in place."""
        return edit(self, PRIMITIVE_OPS["addcmul"], tensor1, tensor2, value)

    def addcdiv_(self, tensor1: Other, tensor2: Other, *, value: Other = 1) -> Self:
        """Add value · tensor1 / tensor2 in place."""
        return edit(self, PRIMITIVE_OPS["addcdiv"], tensor1, tensor2, value)

    def relu_(self) -> Self:
        """`relu` in place."""
        return activations.relu(self, inplace=True)

    abs_ = _in_place(Value.abs)
    bitwise_and_ = _in_place(Value.bitwise_and)
    bitwise_left_shift_ = _in_place(Value.bitwise_left_shift)
    bitwise_not_ = _in_place(Value.bitwise_not)
    bitwise_or_ = _in_place(Value.bitwise_or)
    bitwise_right_shift_ = _in_place(Value.bitwise_right_shift)
    bitwise_xor_ = _in_place(Value.bitwise_xor)
    ceil_ = _in_place(Value.ceil)
    clamp_ = _in_place(Value.clamp)
    clamp_max_ = _in_place(Value.clamp_max)
    clamp_min_ = _in_place(Value.clamp_min)
    copysign_ = _in_place(Value.copysign)
    cos_ = _in_place(Value.cos)
    eq_ = _in_place(Value.eq)
    erf_ = _in_place(Value.erf)
    erfinv_ = _in_place(Value.erfinv)
    exp_ = _in_place(Value.exp)
    expm1_ = _in_place(Value.expm1)
    floor_ = _in_place(Value.floor)
    floor_divide_ = _in_place(Value.floor_divide)
    fmod_ = _in_place(Value.fmod)
    frac_ = _in_place(Value.frac)
    ge_ = _in_place(Value.ge)
    gt_ = _in_place(Value.gt)
    le_ = _in_place(Value.le)
    lerp_ = _in_place(Value.lerp)
    log_ = _in_place(Value.log)
    log1p_ = _in_place(Value.log1p)
    log2_ = _in_place(Value.log2)
    log10_ = _in_place(Value.log10)
    logical_and_ = _in_place(Value.logical_and)
    logical_not_ = _in_place(Value.logical_not)
    logical_or_ = _in_place(Value.logical_or)
    logical_xor_ = _in_place(Value.logical_xor)
    logit_ = _in_place(Value.logit)
    lt_ = _in_place(Value.lt)
    masked_fill_ = _in_place(Value.masked_fill)
    nan_to_num_ = _in_place(Value.nan_to_num)
    ne_ = _in_place(Value.ne)
    neg_ = _in_place(Value.neg)
    pow_ = _in_place(Value.pow)
    reciprocal_ = _in_place(Value.reciprocal)
    remainder_ = _in_place(Value.remainder)
    rsqrt_ = _in_place(Value.rsqrt)
    sign_ = _in_place(Value.sign)
    sin_ = _in_place(Value.sin)
    sqrt_ = _in_place(Value.sqrt)
    square_ = _in_place(Value.square)
    tanh_ = _in_place(Value.tanh)
    trunc_ = _in_place(Value.trunc)
    round_ = _in_place(round)
    sigmoid_ = _in_place(sigmoid)
    addmm_ = _in_place(Multiplied.addmm)
    addmv_ = _in_place(Multiplied.addmv)
    addr_ = _in_place(Multiplied.addr)
    baddbmm_ = _in_place(Multiplied.baddbmm)
    cumprod_ = _in_place(Multiplied.cumprod)
    cumsum_ = _in_place(Multiplied.cumsum)
    tril_ = _in_place(Multiplied.tril)
    triu_ = _in_place(Multiplied.triu)
    clip_, sgn_ = clamp_, sign_

    __iadd__, __isub__, __imul__, __itruediv__ = add_, sub_, mul_, div_
    __ipow__, __ifloordiv__, __imod__ = pow_, floor_divide_, remainder_
    __iand__, __ior__, __ixor__ = bitwise_and_, bitwise_or_, bitwise_xor_
    __ilshift__, __irshift__ = bitwise_left_shift_, bitwise_right_shift_

    def _become(self, op: str, view: Self) -> Self:
        self._refuse_in_formula(op)
        if self.requires_grad:
            raise InplaceError(f"{op}_ cannot reshape a tensor that requires grad; write x = x.{op}(...)")
        self._share(view)
        self._origin = self._origin and view._origin
        return self

    def squeeze_(self, dim: int | None = None) -> Self:
        """`squeeze` in place."""
        return self._become("squeeze", self.squeeze(dim))

    def unsqueeze_(self, dim: int) -> Self:
        """`unsqueeze` in place."""
        return self._become("unsqueeze", self.unsqueeze(dim))

    # Random fills

    def normal_(self, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Self:
        """Fill from a normal distribution."""
        return self.copy_(self._normal(mean, std, generator))

    def _normal(self, mean: float, std: float, generator: Generator | None) -> Self:
        if not std >= 0:
            raise ValueError(f"normal_: std must not be negative, not {std}")
        return self._drawn(sampling.normal, generator, float(mean), float(std))

    def uniform_(self, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> Self:
        """Fill uniformly from `a` up to but without `b`."""
        return self.copy_(self._uniform(a, b, generator))

    def _uniform(self, a: float, b: float, generator: Generator | None) -> Self:
        if self.is_floating_point() and not max(abs(a), abs(b)) <= dtypes.finfo(self.dtype).max:
            raise ValueError(f"uniform_: the range from {a} to {b} does not fit {self.dtype}")
        bounds = sampling.stored_range(float(a), float(b), self.dtype) if self.is_floating_point() else ()
        return self._drawn(sampling.uniform, generator, float(a), float(b), *bounds)

    def exponential_(self, lambd: float = 1.0, *, generator: Generator | None = None) -> Self:
        """Fill from the exponential distribution of rate `lambd`. No number rounds to zero."""
        if not lambd > 0:
            raise ValueError(f"exponential_: lambd must be positive, not {lambd}")
        least = dtypes.finfo(self._real().dtype).tiny * (2.0**-10 if self.dtype == dtypes.float16 else 1)
        return self.copy_(self._drawn(sampling.exponential, generator, float(lambd), least))

    def bernoulli_(self, p: Edited | float = 0.5, *, generator: Generator | None = None) -> Self:
        """Fill with 1 with the probability `p`, else with 0."""
        shares = p if isinstance(p, Edited) else self.new_full((), p, dtype=dtypes.float64, device="cpu")
        Refuse(ValueError, "bernoulli: p must be from 0 to 1, not {}")(~((shares >= 0) & (shares <= 1)), shares)
        drawn = sampling.draw(sampling.uniform, tuple(self.shape), dtypes.float64, generator, 0.0, 1.0, 0.0, 1.0)
        return self.copy_(drawn.to(shares.device) < shares)

    def bernoulli(self, p: float | None = None, *, generator: Generator | None = None) -> Self:
        """1 with the probability that each element gives, or with `p`; else 0."""
        return self.new_empty(self.shape).bernoulli_(self if p is None else p, generator=generator)

    def random_(self, low: int = 0, to: int | None = None, *, generator: Generator | None = None) -> Self:
        """Fill with integers from [low, to).

        A single bound is taken as `to`. Without any, it is 0 up to the largest integer that the dtype holds exactly.
        """
        if to is None:
            low, to = 0, low or dtypes.whole_range(self.dtype)[1] + 1
        check_whole("random_", low, to, self.dtype)
        return self.copy_(sampling.draw(sampling.integers, tuple(self.shape), dtypes.int64, generator, low, to))

    def multinomial(self, num_samples: int, replacement: bool = False, *, generator: Generator | None = None) -> Self:
        """Indices drawn from each row, in proportion to its weights."""
        if self.ndim not in (1, 2) or num_samples < 0:
            raise ValueError(f"multinomial: cannot draw {num_samples} from shape {self.shape}, only from 1 or 2 axes")
        shape, weights = sizes([*self.shape[:-1], num_samples]), self.detach().double().cpu()
        return sampling.draw(sampling.choices, shape, dtypes.int64, generator, weights, bool(replacement)).to(
            self.device
        )

    def _drawn(self, fill: Callable[..., None], generator: Generator | None, *parameters: float) -> Self:
        if not self.is_floating_point():
            raise TypeError(f"random floats cannot fill a tensor of dtype {self.dtype}; use randint")
        return sampling.draw(fill, self._layout.shape, dtypes.compute_dtype(self.dtype), generator, *parameters)
