"""Initialisers. Each fills a tensor in place, unseen by the tape, and returns it."""

import math
import statistics
from contextvars import ContextVar

import numpy as np

from ..backend.dtypes import float64
from ..backend.random import Generator
from ..core.creation import empty
from ..core.tensor import Tensor

__all__ = [
    "calculate_gain", "constant_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

# Set while a model is built only to be loaded: drawing its weights would take longer than reading them.
_skipping: ContextVar[bool] = ContextVar("skipping", default=False)


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with one value."""
    tensor.detach().fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with ones."""
    return constant_(tensor, 1)


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill uniformly from `a` up to `b`."""
    if not _skipping.get():
        tensor.detach().uniform_(a, b, generator=generator)
    return tensor


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Fill from a normal distribution."""
    if not _skipping.get():
        tensor.detach().normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fill from the part of a normal distribution that lies between `a` and `b`."""
    normal = statistics.NormalDist(mean, std)
    low, high = normal.cdf(a), normal.cdf(b)
    if not low < high:
        raise ValueError(f"trunc_normal_: mean {mean} and std {std} leave no mass between {a} and {b}")
    shares = empty(tensor.shape, dtype=float64).uniform_(low, high, generator=generator).clamp(1e-300, 1 - 1e-16)
    tensor.detach().copy_(Tensor(np.vectorize(normal.inv_cdf, [float])(shares.numpy())).clamp(a, b))
    return tensor


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a layer's deviation that makes up for the activation after it."""
    slope = 0.01 if param is None else param
    gains = {
        "linear": 1,
        "sigmoid": 1,
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + slope**2)),
    }
    if nonlinearity not in gains:
        raise ValueError(f"calculate_gain: unknown nonlinearity {nonlinearity!r}; choose from {', '.join(gains)}")
    return gains[nonlinearity]


def _deviation(tensor: Tensor, mode: str, gain: float) -> float:
    if tensor.ndim < 2:
        raise ValueError(f"fan-in and fan-out need at least 2 dimensions, got shape {tensor.shape}")
    fan_out, fan_in = (size * math.prod(tensor.shape[2:]) for size in tensor.shape[:2])
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    if mode not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return gain / math.sqrt(max(fans[mode], 1))


def _uniform_with(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Uniform, with variance gain² · 2 / (fan-in + fan-out)."""
    return _uniform_with(tensor, _deviation(tensor, "fan_avg", gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with variance gain² · 2 / (fan-in + fan-out)."""
    return normal_(tensor, 0.0, _deviation(tensor, "fan_avg", gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with variance gain² / fan. `a` is leaky_relu's slope."""
    return _uniform_with(tensor, _deviation(tensor, mode, calculate_gain(nonlinearity, a)), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with variance gain² / fan. `a` is leaky_relu's slope."""
    return normal_(tensor, 0.0, _deviation(tensor, mode, calculate_gain(nonlinearity, a)), generator)
