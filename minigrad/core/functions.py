"""Functions of several tensors, and the tensor's methods as functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from ..backend.dtypes import DIMENSIONED, promote
from ..ops.op import ShapeError
from ..ops.shape import Cat
from ..ops.value import Value
from .tensor import Tensor


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors joined along an existing axis."""
    if isinstance(tensors, Value) or len(tensors) == 0:
        raise ValueError("cat: expected a list of at least one tensor")
    dtype = promote(*{(x.dtype, DIMENSIONED) for x in tensors})
    # As in PyTorch, an empty vector may start a list that grows.
    return Cat(dim)(*(x.to(dtype) for x in [x for x in tensors if x.shape != (0,)] or tensors))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    shapes = list(dict.fromkeys(x.shape for x in tensors))
    if len(shapes) != 1:
        raise ShapeError(f"stack: expected tensors of one shape, got {shapes}")
    return cat([x.unsqueeze(dim) for x in tensors], dim)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of two vectors."""
    if input.ndim != 1 or vec2.ndim != 1:
        raise ShapeError(f"outer: expected two vectors, got shapes {input.shape} and {vec2.shape}")
    return input.unsqueeze(1) * vec2


def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Where |input - other| <= atol + rtol · |other|."""
    a, b = input.detach().double(), other.detach().double()
    close = (a == b) | (b.isfinite() & ((a - b).abs() <= atol + rtol * b.abs()))
    return close | (a.isnan() & b.isnan()) if equal_nan else close


def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and elements."""
    return input.shape == other.shape and bool((input == other).all())


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` for two batches of matrices."""
    if input.ndim != 3 or mat2.ndim != 3 or len(input) != len(mat2):
        raise ShapeError(f"bmm: expected two batches of equally many matrices, got {input.shape} and {mat2.shape}")
    return input @ mat2


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


def _function(method: Callable[..., Any]) -> Callable[..., Any]:
    """`f(x, ...)` for `x.f(...)`. It asks `x` for the method, so it works inside formulas too."""

    @functools.wraps(method)
    def function(input: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, Value):
            raise TypeError(f"{method.__name__}: expected a tensor, got {type(input).__name__}")
        return getattr(input, method.__name__)(*args, **kwargs)

    return function


abs = _function(Tensor.abs)
add = _function(Tensor.add)
all = _function(Tensor.all)
amax = _function(Tensor.amax)
amin = _function(Tensor.amin)
any = _function(Tensor.any)
argmax = _function(Tensor.argmax)
argmin = _function(Tensor.argmin)
argsort = _function(Tensor.argsort)
ceil = _function(Tensor.ceil)
chunk = _function(Tensor.chunk)
clamp = _function(Tensor.clamp)
clone = _function(Tensor.clone)
cos = _function(Tensor.cos)
cumsum = _function(Tensor.cumsum)
div = _function(Tensor.div)
erf = _function(Tensor.erf)
erfc = _function(Tensor.erfc)
exp = _function(Tensor.exp)
expm1 = _function(Tensor.expm1)
flatten = _function(Tensor.flatten)
flip = _function(Tensor.flip)
floor = _function(Tensor.floor)
gather = _function(Tensor.gather)
index_select = _function(Tensor.index_select)
isfinite = _function(Tensor.isfinite)
isinf = _function(Tensor.isinf)
isnan = _function(Tensor.isnan)
log = _function(Tensor.log)
log1p = _function(Tensor.log1p)
log_softmax = _function(Tensor.log_softmax)
logsumexp = _function(Tensor.logsumexp)
matmul = _function(Tensor.matmul)
max = _function(Tensor.max)
maximum = _function(Tensor.maximum)
mean = _function(Tensor.mean)
min = _function(Tensor.min)
minimum = _function(Tensor.minimum)
mul = _function(Tensor.mul)
narrow = _function(Tensor.narrow)
neg = _function(Tensor.neg)
norm = _function(Tensor.norm)
permute = _function(Tensor.permute)
pow = _function(Tensor.pow)
reciprocal = _function(Tensor.reciprocal)
relu = _function(Tensor.relu)
repeat_interleave = _function(Tensor.repeat_interleave)
reshape = _function(Tensor.reshape)
round = _function(Tensor.round)
rsqrt = _function(Tensor.rsqrt)
sigmoid = _function(Tensor.sigmoid)
sign = _function(Tensor.sign)
sin = _function(Tensor.sin)
softmax = _function(Tensor.softmax)
sort = _function(Tensor.sort)
split = _function(Tensor.split)
sqrt = _function(Tensor.sqrt)
square = _function(Tensor.square)
squeeze = _function(Tensor.squeeze)
std = _function(Tensor.std)
sub = _function(Tensor.sub)
sum = _function(Tensor.sum)
tanh = _function(Tensor.tanh)
topk = _function(Tensor.topk)
transpose = _function(Tensor.transpose)
tril = _function(Tensor.tril)
triu = _function(Tensor.triu)
unbind = _function(Tensor.unbind)
unsqueeze = _function(Tensor.unsqueeze)
var = _function(Tensor.var)
