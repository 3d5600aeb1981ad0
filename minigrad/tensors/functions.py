"""The tensor's methods as functions."""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Protocol, TypeVar, cast, overload

from .._signatures import publish
from ..engine.op import check_fit
from ..formula.value import result_type
from ..runtime.dtypes import OF_NUMBER, compute_dtype
from .combining import cat, stack
from .sorting import Selected
from .storage import check_tensors
from .tensor import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R", covariant=True)


def is_tensor(obj: object) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, Tensor)


class _Function(Protocol[_P, _R]):
    def __call__(self, input: Tensor | float, *args: _P.args, **kwargs: _P.kwargs) -> _R: ...


class _Extreme(Protocol):
    @overload
    def __call__(self, input: Tensor, dim: int, keepdim: bool = False) -> Selected[Tensor]: ...
    @overload
    def __call__(self, input: Tensor, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...


def _as_tensor(name: str, input: Any, *others: Any) -> Tensor:
    """A number in front of a tensor, as in `pow(2, x)`, becomes a 0-d tensor."""
    if type(input) not in OF_NUMBER or not others or not isinstance(other := others[0], Tensor):
        check_tensors(name, input=input)
    dtype = result_type(other, input)
    return other.new_full((), input, dtype=compute_dtype(dtype) if other.ndim else dtype)


def _function(method: Callable[Concatenate[Tensor, _P], _R]) -> _Function[_P, _R]:
    """`f(input, ...)` for `input.f(...)`, with the method's keywords, types and description, and with `out`."""
    name = method.__name__

    def function(input: object, *args: object, out: Tensor | None = None, **kwargs: object) -> Any:
        if not isinstance(input, Tensor):
            input = _as_tensor(name, input, *args, *kwargs.values())
        result = getattr(input, name)(*args, **kwargs)
        if out is None:
            return result
        check_tensors(name, out=out, **{"the result for out": result})
        check_fit(name, result._layout, out._layout)
        return out.copy_(result)

    publish(function, form_of=method)
    function.__name__ = function.__qualname__ = name
    function.__doc__ = method.__doc__ and method.__doc__.replace("self", "input")
    return cast("_Function[_P, _R]", function)


abs = _function(Tensor.abs)
acos = arccos = _function(Tensor.acos)
acosh = _function(Tensor.acosh)
add = _function(Tensor.add)
addcdiv = _function(Tensor.addcdiv)
addcmul = _function(Tensor.addcmul)
addmm = _function(Tensor.addmm)
addmv = _function(Tensor.addmv)
addr = _function(Tensor.addr)
all = _function(Tensor.all)
allclose = _function(Tensor.allclose)
amax = _function(Tensor.amax)
amin = _function(Tensor.amin)
any = _function(Tensor.any)
argmax = _function(Tensor.argmax)
argmin = _function(Tensor.argmin)
argsort = _function(Tensor.argsort)
argwhere = _function(Tensor.argwhere)
as_strided = _function(Tensor.as_strided)
asin = arcsin = _function(Tensor.asin)
asinh = _function(Tensor.asinh)
atan = arctan = _function(Tensor.atan)
atan2 = arctan2 = _function(Tensor.atan2)
atanh = _function(Tensor.atanh)
baddbmm = _function(Tensor.baddbmm)
bernoulli = _function(Tensor.bernoulli)
bincount = _function(Tensor.bincount)
bitwise_and = _function(Tensor.bitwise_and)
bitwise_left_shift = _function(Tensor.bitwise_left_shift)
bitwise_not = _function(Tensor.bitwise_not)
bitwise_or = _function(Tensor.bitwise_or)
bitwise_right_shift = _function(Tensor.bitwise_right_shift)
bitwise_xor = _function(Tensor.bitwise_xor)
bmm = _function(Tensor.bmm)
broadcast_to = _function(Tensor.broadcast_to)
ceil = _function(Tensor.ceil)
chunk = _function(Tensor.chunk)
clamp = clip = _function(Tensor.clamp)
clamp_max = _function(Tensor.clamp_max)
clamp_min = _function(Tensor.clamp_min)
clone = _function(Tensor.clone)
copysign = _function(Tensor.copysign)
cos = _function(Tensor.cos)
cosh = _function(Tensor.cosh)
count_nonzero = _function(Tensor.count_nonzero)
cross = _function(Tensor.cross)
cummax = _function(Tensor.cummax)
cummin = _function(Tensor.cummin)
cumprod = _function(Tensor.cumprod)
cumsum = _function(Tensor.cumsum)
deg2rad = _function(Tensor.deg2rad)
detach = _function(Tensor.detach)
diag = _function(Tensor.diag)
diag_embed = _function(Tensor.diag_embed)
diagonal = _function(Tensor.diagonal)
diff = _function(Tensor.diff)
dist = _function(Tensor.dist)
div = divide = true_divide = _function(Tensor.div)
dot = vdot = _function(Tensor.dot)
eq = _function(Tensor.eq)
equal = _function(Tensor.equal)
erf = _function(Tensor.erf)
erfc = _function(Tensor.erfc)
erfinv = _function(Tensor.erfinv)
exp = _function(Tensor.exp)
exp2 = _function(Tensor.exp2)
expm1 = _function(Tensor.expm1)
flatten = _function(Tensor.flatten)
flip = _function(Tensor.flip)
fliplr = _function(Tensor.fliplr)
flipud = _function(Tensor.flipud)
floor = _function(Tensor.floor)
floor_divide = _function(Tensor.floor_divide)
fmod = _function(Tensor.fmod)
frac = _function(Tensor.frac)
gather = _function(Tensor.gather)
ge = _function(Tensor.ge)
gt = _function(Tensor.gt)
hardshrink = _function(Tensor.hardshrink)
hypot = _function(Tensor.hypot)
index_add = _function(Tensor.index_add)
index_copy = _function(Tensor.index_copy)
index_fill = _function(Tensor.index_fill)
index_put = _function(Tensor.index_put)
index_select = _function(Tensor.index_select)
inner = _function(Tensor.inner)
is_complex = _function(Tensor.is_complex)
is_floating_point = _function(Tensor.is_floating_point)
isclose = _function(Tensor.isclose)
isfinite = _function(Tensor.isfinite)
isinf = _function(Tensor.isinf)
isnan = _function(Tensor.isnan)
isneginf = _function(Tensor.isneginf)
isposinf = _function(Tensor.isposinf)
kron = _function(Tensor.kron)
kthvalue = _function(Tensor.kthvalue)
le = _function(Tensor.le)
lerp = _function(Tensor.lerp)
log = _function(Tensor.log)
log10 = _function(Tensor.log10)
log1p = _function(Tensor.log1p)
log2 = _function(Tensor.log2)
log_softmax = _function(Tensor.log_softmax)
logaddexp = _function(Tensor.logaddexp)
logcumsumexp = _function(Tensor.logcumsumexp)
logical_and = _function(Tensor.logical_and)
logical_not = _function(Tensor.logical_not)
logical_or = _function(Tensor.logical_or)
logical_xor = _function(Tensor.logical_xor)
logit = _function(Tensor.logit)
logsumexp = _function(Tensor.logsumexp)
lt = _function(Tensor.lt)
masked_fill = _function(Tensor.masked_fill)
masked_scatter = _function(Tensor.masked_scatter)
masked_select = _function(Tensor.masked_select)
matmul = _function(Tensor.matmul)
max = cast(_Extreme, _function(Tensor.max))
maximum = _function(Tensor.maximum)
mean = _function(Tensor.mean)
median = _function(Tensor.median)
min = cast(_Extreme, _function(Tensor.min))
minimum = _function(Tensor.minimum)
mm = _function(Tensor.mm)
movedim = moveaxis = _function(Tensor.movedim)
mul = multiply = _function(Tensor.mul)
mv = _function(Tensor.mv)
nan_to_num = _function(Tensor.nan_to_num)
nanmean = _function(Tensor.nanmean)
nansum = _function(Tensor.nansum)
narrow = _function(Tensor.narrow)
ne = _function(Tensor.ne)
neg = negative = _function(Tensor.neg)
nonzero = cast(Callable[..., Any], _function(Tensor.nonzero))
norm = _function(Tensor.norm)
numel = _function(Tensor.numel)
outer = _function(Tensor.outer)
permute = _function(Tensor.permute)
pow = _function(Tensor.pow)
prod = _function(Tensor.prod)
quantile = _function(Tensor.quantile)
rad2deg = _function(Tensor.rad2deg)
ravel = _function(Tensor.ravel)
reciprocal = _function(Tensor.reciprocal)
relu = _function(Tensor.relu)
remainder = _function(Tensor.remainder)
reshape = _function(Tensor.reshape)
roll = _function(Tensor.roll)
rot90 = _function(Tensor.rot90)
round = _function(Tensor.round)
rsqrt = _function(Tensor.rsqrt)
scatter = _function(Tensor.scatter)
scatter_add = _function(Tensor.scatter_add)
select = _function(Tensor.select)
sigmoid = _function(Tensor.sigmoid)
sign = sgn = _function(Tensor.sign)
signbit = _function(Tensor.signbit)
sin = _function(Tensor.sin)
sinh = _function(Tensor.sinh)
softmax = _function(Tensor.softmax)
sort = _function(Tensor.sort)
split = split_with_sizes = _function(Tensor.split)
sqrt = _function(Tensor.sqrt)
square = _function(Tensor.square)
squeeze = _function(Tensor.squeeze)
std = _function(Tensor.std)
std_mean = _function(Tensor.std_mean)
sub = subtract = _function(Tensor.sub)
sum = _function(Tensor.sum)
t = _function(Tensor.t)
take = _function(Tensor.take)
take_along_dim = _function(Tensor.take_along_dim)
tan = _function(Tensor.tan)
tanh = _function(Tensor.tanh)
tensor_split = _function(Tensor.tensor_split)
tensordot = _function(Tensor.tensordot)
tile = _function(Tensor.tile)
topk = _function(Tensor.topk)
trace = _function(Tensor.trace)
transpose = swapaxes = swapdims = _function(Tensor.transpose)
tril = _function(Tensor.tril)
triu = _function(Tensor.triu)
trunc = _function(Tensor.trunc)
unbind = _function(Tensor.unbind)
unflatten = _function(Tensor.unflatten)
unique = _function(Tensor.unique)
unique_consecutive = _function(Tensor.unique_consecutive)
unsqueeze = _function(Tensor.unsqueeze)
var = _function(Tensor.var)
var_mean = _function(Tensor.var_mean)
xlogy = _function(Tensor.xlogy)
concat = concatenate = cat

if not TYPE_CHECKING:  # type checkers cannot read a computed list
    __all__ = ["cat", "concat", "concatenate", "is_tensor", "stack"]
    __all__ += [name for name, value in vars().items() if inspect.isfunction(value) and "__signature__" in vars(value)]
