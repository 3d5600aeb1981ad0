"""Sums, products, moments and tests over a tensor's axes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

from ..engine.op import Op, apply
from ..formula.value import numpy_keywords, result_type
from ..ops import layers, reductions
from ..ops.reductions import along, count_over, over
from ..ops.shape import summing
from ..runtime import dtypes
from ..runtime.checks import Dims, DTypeError, ShapeError, axes_of, axis_of
from ..runtime.dtypes import DType, as_dtype
from .indexing import Indexed
from .storage import check_tensors
from .views import join


class Reduced(Indexed):
    """The part of `Tensor` that combines elements."""

    __slots__ = ()

    def _reduce(self, name: str, dim: Dims, keepdim: bool) -> Self:
        dim = tuple(dim) if isinstance(dim, list) else dim
        if name == "sum" and not self._layout.traced:
            return apply(summing(name, self._layout.shape, dim, keepdim), (self,))
        return reductions.reduce(name, self, dim, keepdim)

    def _as_float(self, op: str, dtype: DType | None) -> Self:
        if dtype is not None and as_dtype(dtype) not in dtypes.FLOATS:
            raise DTypeError(f"{op}: dtype must be a floating-point type, not {dtype}")
        return self._as(dtype)

    @numpy_keywords
    def softmax(self, dim: int, dtype: DType | None = None) -> Self:
        """exp x over its sum along `dim`."""
        return along(layers.softmax, self._as_float("softmax", dtype), dim)

    @numpy_keywords
    def log_softmax(self, dim: int, dtype: DType | None = None) -> Self:
        """The logarithm of `softmax`, without its underflow."""
        return along(layers.log_softmax, self._as_float("log_softmax", dtype), dim)

    @numpy_keywords
    def logsumexp(self, dim: int | Sequence[int], keepdim: bool = False) -> Self:
        """ln of the sum of exp x over `dim`, without overflow."""
        return over(layers.logsumexp, self, dim, keepdim)

    def _freedom(self, dim: Dims, unbiased: bool, correction: float | None) -> float:
        return float(max(count_over("var", self, dim) - (unbiased if correction is None else correction), 0))

    @numpy_keywords
    def var(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> Self:
        """The variance over `dim`, divided by the count less `correction` (by default 1)."""
        if isinstance(dim, bool):
            return self.var(None, dim, keepdim, correction=correction)
        freedom = self._freedom(dim, unbiased, correction)
        return over(reductions.var, self, dim, keepdim, freedom, 0.5 ** int(freedom).bit_length())

    @numpy_keywords
    def std(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> Self:
        """The square root of `var`."""
        if isinstance(dim, bool):
            return self.std(None, dim, keepdim, correction=correction)
        return over(reductions.std, self, dim, keepdim, self._freedom(dim, unbiased, correction))

    @numpy_keywords
    def var_mean(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> tuple[Self, Self]:
        """`var` and `mean`."""
        mean = self.mean(None if isinstance(dim, bool) else dim, keepdim)
        return self.var(dim, unbiased, keepdim, correction=correction), mean

    @numpy_keywords
    def std_mean(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> tuple[Self, Self]:
        """`std` and `mean`."""
        mean = self.mean(None if isinstance(dim, bool) else dim, keepdim)
        return self.std(dim, unbiased, keepdim, correction=correction), mean

    @numpy_keywords
    def norm(
        self, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
    ) -> Self:
        """The p-norm over `dim`. "fro" is 2."""
        if isinstance(p, str) and p != "fro":
            raise ValueError(f"norm: p must be a number or 'fro', not {p!r}; see linalg.matrix_norm")
        op = reductions.norm(2.0 if p is None or p == "fro" else float(p))
        return over(op, self._as_float("norm", dtype), dim, keepdim)

    def dist(self, other: Reduced, p: float = 2) -> Self:
        """The p-norm of the difference."""
        return (self._real()._wide() - other._real()._wide()).norm(p).to(result_type(self, other, 1.0))

    @numpy_keywords
    def nansum(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        """`sum` without the NaNs."""
        if dtype is None and self.is_floating_point():
            return self._reduce("nansum", dim, keepdim)
        return self.masked_fill(self.isnan(), 0).sum(dim, keepdim, dtype=dtype)

    @numpy_keywords
    def nanmean(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        """`mean` without the NaNs."""
        x = self._as_float("nanmean", dtype)._real()
        return (x.double().nansum(dim, keepdim) / (~x.isnan()).sum(dim, keepdim)).to(x.dtype)

    # Products and running totals

    @numpy_keywords
    def prod(self, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None) -> Self:
        """The product over `dim`, or over everything."""
        rows = reductions.as_rows("prod", self._as(dtype), dim)
        shape = summing("prod", self.shape, axes_of("prod", dim, self.ndim), keepdim).result
        return reductions.Prod(rows.ndim - 1)(rows).reshape(shape)._as(dtype)

    def _running_total(self, name: str, op: Callable[[int], Op], dim: int, dtype: DType | None) -> Self:
        x = self._as(dtype).reshape(self.shape or (1,))
        return op(axis_of(name, dim, self.ndim))(x).reshape(self.shape)._as(dtype)

    @numpy_keywords
    def cumsum(self, dim: int, *, dtype: DType | None = None) -> Self:
        """Running sums along `dim`."""
        return self._running_total("cumsum", reductions.Cumsum, dim, dtype)

    @numpy_keywords
    def cumprod(self, dim: int, *, dtype: DType | None = None) -> Self:
        """Running products along `dim`."""
        return self._running_total("cumprod", reductions.Cumprod, dim, dtype)

    def logcumsumexp(self, dim: int) -> Self:
        """ln of the running sums of exp x along `dim`, without overflow."""
        x, axis, size = self._real().double(), axis_of("logcumsumexp", dim, self.ndim), self.size(dim)
        for span in (1 << bit for bit in range(max(size - 1, 0).bit_length())):  # stretches that double in length
            later = x.narrow(axis, 0, size - span).logaddexp(x._sliced(axis, span, None))
            x = join([x.narrow(axis, 0, span), later], axis)
        return x.clone() if x is self else x.to(self._real().dtype)

    def diff(self, n: int = 1, dim: int = -1, prepend: Reduced | None = None, append: Reduced | None = None) -> Self:
        """The differences of neighbours along `dim`, taken `n` times."""
        if n < 0 or not self.ndim:
            raise ShapeError(f"diff: cannot take n={n} differences of shape {self.shape}")
        parts: list[Any] = [each for each in (prepend, self, append) if each is not None and (n or each is self)]
        x = self if n and len(parts) == 1 else join([each.to(result_type(*parts)) for each in parts], dim)
        axis = axis_of("diff", dim, self.ndim)
        for _ in range(n):
            later, earlier = x._sliced(axis, 1, None), x._sliced(axis, None, -1)
            x = later ^ earlier if x.dtype == dtypes.bool_ else later - earlier
        return x

    # Tests

    @numpy_keywords
    def count_nonzero(self, dim: Dims = None) -> Self:
        """How many elements over `dim` are not zero."""
        return self.bool().sum(dim)

    @numpy_keywords
    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Whether every element over `dim` is non-zero."""
        return self != 0 if dim in ((), []) else (~self.bool()).sum(dim, keepdim) == 0

    @numpy_keywords
    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Whether some element over `dim` is non-zero."""
        return self != 0 if dim in ((), []) else self.bool().sum(dim, keepdim) != 0

    def __contains__(self, element: Any) -> bool:
        return bool((self == element).any())

    def isclose(self, other: Reduced, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Self:
        """Where |self - other| <= atol + rtol · |other|."""
        check_tensors("isclose", other=other)
        a, b = self.detach().double(), other.detach().double()
        close = (a == b) | (b.isfinite() & ((a - b).abs() <= atol + rtol * b.abs()))
        return close | (a.isnan() & b.isnan()) if equal_nan else close

    def allclose(self, other: Reduced, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
        """Whether `isclose` holds everywhere."""
        return bool(self.isclose(other, rtol, atol, equal_nan).all())

    def equal(self, other: Reduced) -> bool:
        """Whether two tensors have the same shape and elements."""
        return self.shape == other.shape and bool((self == other).all())
