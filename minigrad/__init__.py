"""minigrad: a small autograd framework whose formulas compile to CPU and CUDA kernels."""

import importlib as _importlib
import typing as _typing
from math import inf, pi

from numpy import dtype, iinfo

from . import autograd, cuda, nn, ops, optim, utils
from .autograd.fusion import fuse
from .backend.dtypes import bfloat16, finfo, float16, float32, float64, int8, int16, int32, int64, uint8
from .backend.dtypes import bool_ as bool
from .backend.memory import empty_cache
from .backend.naming import device
from .backend.random import Generator, get_rng_state, manual_seed, set_rng_state
from .backend.threads import get_num_threads, set_num_threads
from .core.creation import (
    arange, as_tensor, empty, empty_like, eye, from_dlpack, from_numpy, full, full_like, linspace, multinomial,
    ones, ones_like, rand, rand_like, randint, randn, randn_like, randperm, tensor, zeros, zeros_like,
)  # fmt: skip
from .core.einsum import einsum
from .core.functions import (
    abs, add, all, allclose, amax, amin, any, argmax, argmin, argsort, bmm, cat, ceil, chunk, clamp, clone, cos,
    cumsum, div, equal, erf, erfc, exp, expm1, flatten, flip, floor, gather, index_select, is_tensor, isclose,
    isfinite, isinf, isnan, log, log1p, log_softmax, logsumexp, matmul, max, maximum, mean, min, minimum, mul,
    narrow, neg, norm, outer, permute, pow, reciprocal, relu, repeat_interleave, reshape, round, rsqrt, sigmoid,
    sign, sin, softmax, sort, split, sqrt, square, squeeze, stack, std, sub, sum, tanh, topk, transpose, tril, triu,
    unbind, unsqueeze, var,
)  # fmt: skip
from .core.grad_mode import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from .core.tensor import Tensor
from .formula.value import where
from .ops.matmul import autocast
from .serialization import load, save

if _typing.TYPE_CHECKING:
    from . import distributed, models
    from .transforms.compiling import compile
else:

    def __getattr__(name: str) -> object:
        """The packages that most programs never use are loaded when they are first named."""
        if name == "compile":
            return _importlib.import_module(".transforms.compiling", __name__).compile
        if name not in ("distributed", "models"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(f".{name}", __name__)


__version__ = "0.1.0"
half, float, double, int, long = float16, float32, float64, int32, int64

__all__ = [
    "Generator", "Tensor", "abs", "add", "all", "allclose", "amax", "amin", "any", "arange", "argmax", "argmin",
    "argsort", "as_tensor", "autocast", "autograd", "bfloat16", "bmm", "bool", "cat", "ceil", "chunk", "clamp", "clone",
    "compile", "cos", "cuda", "cumsum", "device", "distributed", "div", "double", "dtype", "einsum", "empty",
    "empty_cache", "empty_like", "enable_grad", "equal", "erf", "erfc", "exp", "expm1", "eye", "finfo", "flatten",
    "flip", "float", "float16", "float32", "float64", "floor", "from_dlpack", "from_numpy", "full", "full_like", "fuse",
    "gather", "get_num_threads", "get_rng_state", "half", "iinfo", "index_select", "inf", "inference_mode", "int",
    "int8", "int16", "int32", "int64", "is_grad_enabled", "is_tensor", "isclose", "isfinite", "isinf", "isnan",
    "linspace", "load", "log", "log1p", "log_softmax", "logsumexp", "long", "manual_seed", "matmul", "max", "maximum",
    "mean", "min", "minimum", "models", "mul", "multinomial", "narrow", "neg", "nn", "no_grad", "norm", "ones",
    "ones_like", "ops", "optim", "outer", "permute", "pi", "pow", "rand", "rand_like", "randint", "randn", "randn_like",
    "randperm", "reciprocal", "relu", "repeat_interleave", "reshape", "round", "rsqrt", "save", "set_grad_enabled",
    "set_num_threads", "set_rng_state", "sigmoid", "sign", "sin", "softmax", "sort", "split", "sqrt", "square",
    "squeeze", "stack", "std", "sub", "sum", "tanh", "tensor", "topk", "transpose", "tril", "triu", "uint8", "unbind",
    "unsqueeze", "utils", "var", "where", "zeros", "zeros_like",
]  # fmt: skip
