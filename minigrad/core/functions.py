"""Functions of several tensors, and the tensor's methods as functions."""

import inspect
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from ..backend.checks import ShapeError, axis_of
from ..backend.dtypes import DIMENSIONED, promote
from ..ops.shape import Cat
from .tensor import Selected, Tensor, check_tensors

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


def _check_list(op: str, tensors: Sequence[Tensor]) -> None:
    if isinstance(tensors, Tensor) or len(tensors) == 0:
        raise ValueError(f"{op}: expected a list of at least one tensor")
    for index, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            check_tensors(op, **{f"tensors[{index}]": x})


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors joined along an existing axis."""
    _check_list("cat", tensors)
    dtype = promote(*{(x.dtype, DIMENSIONED) for x in tensors})
    # As in PyTorch, an empty vector may start a list that grows.
    joined = [x for x in tensors if x.shape != (0,)] or tensors
    return Cat(axis_of("cat", dim, joined[0].ndim))(*(x.to(dtype) for x in joined))


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Tensors of one shape, joined along a new axis."""
    _check_list("stack", tensors)
    shapes = list(dict.fromkeys(x.shape for x in tensors))
    if len(shapes) != 1:
        raise ShapeError(f"stack: expected tensors of one shape, got {shapes}")
    return cat([x.unsqueeze(dim) for x in tensors], dim)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of two vectors."""
    if input.ndim != 1 or vec2.ndim != 1:
        raise ShapeError(f"outer: expected two vectors, got shapes {input.shape} and {vec2.shape}")
    return input.unsqueeze(1) * vec2


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` for two batches of matrices."""
    if input.ndim != 3 or mat2.ndim != 3 or len(input) != len(mat2):
        raise ShapeError(f"bmm: expected two batches of equally many matrices, got {input.shape} and {mat2.shape}")
    return input @ mat2


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


class _Function(Protocol[_P, _R]):
    def __call__(self, input: Tensor, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...


class _Extreme(Protocol):
    @overload
    def __call__(self, input: Tensor, dim: int, keepdim: bool = False) -> Selected: ...
    @overload
    def __call__(self, input: Tensor, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...


def _function(method: Callable[Concatenate[Tensor, _P], _R]) -> _Function[_P, _R]:
    """`f(input, ...)` for `input.f(...)`, with the method's keywords, types and description."""
    name, signature = method.__name__, inspect.signature(method)

    def function(input: Tensor, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not isinstance(input, Tensor):
            check_tensors(name, input=input)
        return getattr(input, name)(*args, **kwargs)

    first, *others = signature.parameters.values()
    vars(function)["__signature__"] = signature.replace(
        parameters=[first.replace(name="input", annotation="Tensor"), *others],
        return_annotation=signature.return_annotation.replace("Self", "Tensor"),
    )
    function.__name__ = function.__qualname__ = name
    function.__doc__ = method.__doc__ and method.__doc__.replace("self", "input")
    return function


abs = _function(Tensor.abs)
add = _function(Tensor.add)
all = _function(Tensor.all)
allclose = _function(Tensor.allclose)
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
equal = _function(Tensor.equal)
erf = _function(Tensor.erf)
erfc = _function(Tensor.erfc)
exp = _function(Tensor.exp)
expm1 = _function(Tensor.expm1)
flatten = _function(Tensor.flatten)
flip = _function(Tensor.flip)
floor = _function(Tensor.floor)
gather = _function(Tensor.gather)
index_select = _function(Tensor.index_select)
isclose = _function(Tensor.isclose)
isfinite = _function(Tensor.isfinite)
isinf = _function(Tensor.isinf)
isnan = _function(Tensor.isnan)
log = _function(Tensor.log)
log1p = _function(Tensor.log1p)
log_softmax = _function(Tensor.log_softmax)
logsumexp = _function(Tensor.logsumexp)
matmul = _function(Tensor.matmul)
max = cast(_Extreme, _function(Tensor.max))
maximum = _function(Tensor.maximum)
mean = _function(Tensor.mean)
min = cast(_Extreme, _function(Tensor.min))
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
