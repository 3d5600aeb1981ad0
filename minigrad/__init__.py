"""minigrad: a small autograd framework whose formulas compile to CPU and CUDA kernels."""

import functools as _functools
import importlib as _importlib
import typing as _typing
from math import e, inf, nan, pi

from numpy import dtype, iinfo

from . import _pickles, ops  # noqa: F401
from ._signatures import publish as _publish
from .runtime.dtypes import bfloat16, finfo, float16, float32, float64, int8, int16, int32, int64, uint8, uint16
from .runtime.dtypes import bool_ as bool, promote_types
from .runtime.imports import after_import as _after_import, missing as _missing
from .runtime.memory import empty_cache
from .runtime.naming import device
from .engine.random import Generator, get_rng_state, initial_seed, manual_seed, seed, set_rng_state
from .runtime.threads import get_num_threads, set_num_threads
from .tensors import combining as _combining, creation as _creation, functions as _functions, settings as _settings
from .tensors.combining import *
from .tensors.creation import *
from .tensors.einsum import einsum
from .tensors.functions import *
from .tensors.grad_mode import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from .tensors.settings import *
from .tensors.storage import MemoryFormat as _MemoryFormat, Size
from .tensors.tensor import Tensor, legacy_class as _legacy_class
from .formula.value import result_type, where
from .ops.autocast import autocast

if _typing.TYPE_CHECKING:
    from . import amp, autograd, backends, cuda, distributed, func, linalg, models, nn, optim, profiler, special, utils
    from . import compiler, distributions, jit, random, testing
    from .amp import GradScaler
    from .autograd.fuse import fuse
    from .cuda import accelerator
    from .func import vmap
    from .nn.functional import conv1d, conv2d, cosine_similarity, max_pool2d
    from .serialization import load, save
    from .compiler.compile import compile
    from .compiler.loops.scan import scan
else:
    _HOMES = dict.fromkeys(["conv1d", "conv2d", "cosine_similarity", "max_pool2d"], "nn.functional")
    _HOMES |= {"GradScaler": "amp", "accelerator": "cuda", "compile": "compiler.compile", "vmap": "func"}
    _HOMES |= {"fuse": "autograd.fuse", "load": "serialization", "save": "serialization", "scan": "compiler.loops.scan"}

    def __getattr__(name: str) -> object:
        """Whatever is built on the tensor is loaded when it is first named."""
        method = name.removeprefix("_foreach_")
        if method != name and (hasattr(Tensor, method) or hasattr(Tensor, method.removesuffix("_"))):
            foreach = _importlib.import_module(".tensors.foreach", __name__).foreach
            return globals().setdefault(name, _functools.partial(foreach, method))
        if name not in __all__:
            _missing(f"module {__name__!r}", name)
        module = _importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"
half, float, double, short, int, long = float16, float32, float64, int16, int32, int64
preserve_format, contiguous_format, channels_last = _MemoryFormat
HalfTensor, FloatTensor = _legacy_class("HalfTensor", half), _legacy_class("FloatTensor", float)
DoubleTensor, BoolTensor = _legacy_class("DoubleTensor", double), _legacy_class("BoolTensor", bool)
ByteTensor, IntTensor = _legacy_class("ByteTensor", uint8), _legacy_class("IntTensor", int)
LongTensor = _legacy_class("LongTensor", long)

__all__ = [
    "BoolTensor",
    "ByteTensor",
    "DoubleTensor",
    "FloatTensor",
    "Generator",
    "GradScaler",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "Size",
    "Tensor",
    "accelerator",
    "amp",
    "autocast",
    "autograd",
    "backends",
    "bfloat16",
    "bool",
    "channels_last",
    "compile",
    "compiler",
    "contiguous_format",
    "conv1d",
    "conv2d",
    "cosine_similarity",
    "cuda",
    "device",
    "distributed",
    "distributions",
    "double",
    "dtype",
    "e",
    "einsum",
    "empty_cache",
    "enable_grad",
    "finfo",
    "float",
    "float16",
    "float32",
    "float64",
    "func",
    "fuse",
    "get_num_threads",
    "get_rng_state",
    "half",
    "iinfo",
    "inf",
    "inference_mode",
    "initial_seed",
    "int",
    "int8",
    "int16",
    "int32",
    "int64",
    "is_grad_enabled",
    "jit",
    "linalg",
    "load",
    "long",
    "manual_seed",
    "max_pool2d",
    "models",
    "nan",
    "nn",
    "no_grad",
    "ops",
    "optim",
    "pi",
    "preserve_format",
    "profiler",
    "promote_types",
    "random",
    "result_type",
    "save",
    "scan",
    "seed",
    "set_grad_enabled",
    "set_num_threads",
    "set_rng_state",
    "short",
    "special",
    "testing",
    "uint8",
    "uint16",
    "utils",
    "vmap",
    "where",
]  # fmt: skip
__all__ += _combining.__all__
__all__ += _creation.__all__
__all__ += _functions.__all__  # type: ignore[attr-defined]
__all__ += _settings.__all__

_publish(*map(globals().get, [*_creation.__all__, *_combining.__all__]), Size, Tensor, autocast, result_type)
_publish(*map(vars(ops).get, ops.__all__), enable_grad, inference_mode, no_grad, set_grad_enabled, type(LongTensor))
_after_import("einops", lambda: _importlib.import_module(".einops", __name__))
