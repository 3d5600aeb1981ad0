"""Initialisers. Each fills a tensor in place, unseen by the tape, and returns it."""

import math
from contextvars import ContextVar

import numpy as np

from ..engine.random import Generator
from ..formula.symbol import Symbol
from ..formula.value import where
from ..ops import sampling
from ..ops.fused import fused
from ..runtime.dtypes import float64
from ..tensors.creation import empty, eye
from ..tensors.tensor import Tensor

__all__ = [
    "calculate_gain", "constant_", "eye_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_", "orthogonal_",
    "trunc_normal_", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

# Set while a model is built only to be loaded: drawing its weights would take longer than reading them.
_skipping: ContextVar[bool] = ContextVar("skipping", default=False)
_DEEPEST = 36  # deviations from the mean, beyond which the mass of a tail is too small for float64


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
    if not (std > 0 and a < b):
        raise ValueError(f"trunc_normal_: mean {mean} and std {std} leave no mass between {a} and {b}")
    if _skipping.get():
        return tensor
    shares = empty(tensor.shape, dtype=float64).uniform_(generator=generator)
    low, high = (a - mean) / std, (b - mean) / std
    if low > 0:  # only the lower tail of the distribution function keeps its digits
        low, high, std, shares = -high, -low, -std, 1 - shares
    if high > -_DEEPEST:
        first, last = (math.erfc(-bound / math.sqrt(2)) / 2 for bound in (low, high))
        values = _quantile(first + shares * (last - first))
    else:  # that function underflows here, and is exp(-x² / 2) times a factor that hardly changes
        values = -(high**2 - 2 * (shares + (1 - shares) * math.exp((high - low) * (high + low) / 2)).log()).sqrt()
    bounds = sampling.stored_range(a, math.nextafter(b, math.inf), tensor.dtype)
    tensor.detach().copy_((mean + std * values).clamp(*bounds))
    return tensor


@fused
def _quantile(share: Symbol) -> Symbol:
    """The inverse of the normal distribution function: Abramowitz and Stegun's 26.2.23, then Halley's method."""
    tail = share.minimum(1 - share).clamp(min=where(share < 0.5, 1e-300, share * 1e-16))
    t = (-2 * tail.log()).sqrt()
    x = (2.515517 + t * (0.802853 + t * 0.010328)) / (1 + t * (1.432788 + t * (0.189269 + t * 0.001308))) - t
    for _ in range(2):
        step = ((x * -math.sqrt(0.5)).erfc() / 2 - tail) * math.sqrt(2 * math.pi) * (x * x / 2).exp()
        x = x - step / (1 + x * step / 2)
    return where(share < 0.5, x, -x)


def _orthonormal(source: "np.random.Generator", out: np.ndarray) -> None:
    q, r = np.linalg.qr(source.standard_normal(sorted(out.shape, reverse=True)))
    q *= np.sign(np.diag(r))  # or some directions would be likelier than others
    out[...] = q if q.shape == out.shape else q.T


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Fill with orthonormal rows, or columns if those are fewer, times `gain`. Later axes count as one."""
    if tensor.ndim < 2:
        raise ValueError(f"orthogonal_: expected at least 2 dimensions, got shape {tensor.shape}")
    matrix = sampling.draw(_orthonormal, (len(tensor), math.prod(tensor.shape[1:])), float64, generator)
    tensor.detach().copy_((matrix * gain).view(tensor.shape))
    return tensor


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with ones on the diagonal and zeros elsewhere."""
    if tensor.ndim != 2:
        raise ValueError(f"eye_: expected a matrix, got shape {tensor.shape}")
    tensor.detach().copy_(eye(*tensor.shape))
    return tensor


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The recommended factor on the standard deviation of a layer's weights, for the activation that follows it."""
    slope = 0.01 if param is None else param
    gains = {
        **dict.fromkeys(("linear", "conv1d", "conv2d", "sigmoid"), 1),
        "selu": 3 / 4,
        "tanh": 5 / 3,
        "relu": math.sqrt(2),
        "leaky_relu": math.sqrt(2 / (1 + slope**2)),
    }
    if nonlinearity not in gains:
        raise ValueError(f"calculate_gain: unknown nonlinearity {nonlinearity!r}; choose from {', '.join(gains)}")
    return gains[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:  # programs call it by this name
    if tensor.ndim < 2:
        raise ValueError(f"fan-in and fan-out need at least 2 dimensions, got shape {tensor.shape}")
    fan_out, fan_in = (size * math.prod(tensor.shape[2:]) for size in tensor.shape[:2])
    return fan_in, fan_out


def _deviation(tensor: Tensor, mode: str, gain: float) -> float:
    fan_in, fan_out = _calculate_fan_in_and_fan_out(tensor)
    fans = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}
    if mode not in fans:
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return gain / math.sqrt(max(fans[mode], 1))


def _uniform_with(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def _reset_linear(weight: Tensor, bias: Tensor | None) -> None:
    bound = _deviation(weight, "fan_in", 1.0)
    for parameter in [weight] if bias is None else [weight, bias]:
        uniform_(parameter, -bound, bound)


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
