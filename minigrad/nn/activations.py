"""The activations as modules."""

import math
from collections.abc import Callable

from .._types import UserFunction
from ..runtime.devices import Device
from ..runtime.dtypes import DType
from ..tensors.creation import full
from ..tensors.tensor import Tensor
from . import functional as F
from .module import Module, Parameter
from .stateless import Stateless

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyReLU",
    "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid", "Softmax", "Softmin", "Softplus",
    "Softshrink", "Softsign", "Tanh", "Tanhshrink", "Threshold",
]  # fmt: skip


class _Activation(Stateless):
    def __init__(self, inplace: bool = False, **_settings: object) -> None:
        super().__init__(**_settings, inplace=inplace)


class ReLU(_Activation, function=F.relu):
    """max(x, 0), elementwise.

    Args:
        inplace: Overwrite the input.

    Example:
        >>> nn.ReLU()(mg.tensor([-1.0, 2.0]))
        tensor([0., 2.])
    """


class ReLU6(_Activation, function=F.relu6):
    """x clamped to [0, 6]."""


class Sigmoid(_Activation, function=F.sigmoid):
    """1 / (1 + exp(-x))."""


class Tanh(_Activation, function=F.tanh):
    """The hyperbolic tangent."""


class GELU(_Activation, function=F.gelu):
    """x · Φ(x), elementwise, where Φ is the standard normal distribution function.

    Args:
        approximate: "none" for the exact function, or "tanh" for the approximation that GPT-2 uses.
        inplace: Overwrite the input. It saves no memory, since backward needs a copy.

    Example:
        >>> nn.GELU()(mg.tensor([0.0, 1.0]))
        tensor([0.    , 0.8413])
    """

    def __init__(self, approximate: str = "none", inplace: bool = False) -> None:
        super().__init__(inplace, approximate=approximate)


class SiLU(_Activation, function=F.silu):
    """x · sigmoid(x), also called swish."""


class Mish(_Activation, function=F.mish):
    """x · tanh(softplus(x))."""


class ELU(_Activation, function=F.elu):
    """x above zero, else alpha · (exp x - 1)."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace, alpha=alpha)


class LeakyReLU(_Activation, function=F.leaky_relu):
    """x above zero, else negative_slope · x."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(inplace, negative_slope=negative_slope)


class Hardswish(_Activation, function=F.hardswish):
    """x · relu6(x + 3) / 6."""


class Softplus(_Activation, function=F.softplus):
    """ln(1 + exp(beta · x)) / beta, or x where beta · x > `threshold`. It cannot overflow, so the default is inf."""

    def __init__(self, beta: float = 1.0, threshold: float = math.inf, inplace: bool = False) -> None:
        super().__init__(inplace, beta=beta, threshold=threshold)


class LogSigmoid(_Activation, function=F.logsigmoid):
    """ln sigmoid(x)."""


class Threshold(_Activation, function=F.threshold):
    """x above `threshold`, else `value`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(inplace, threshold=threshold, value=value)


class Hardshrink(_Activation, function=F.hardshrink):
    """x where |x| is above `lambd`, else 0."""

    def __init__(self, lambd: float = 0.5, inplace: bool = False) -> None:
        super().__init__(inplace, lambd=lambd)


class Hardtanh(_Activation, function=F.hardtanh):
    """x clamped to [min_val, max_val]."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(inplace, min_val=min_val, max_val=max_val)


class Hardsigmoid(_Activation, function=F.hardsigmoid):
    """relu6(x + 3) / 6."""


class CELU(ELU, function=F.celu):
    """x above zero, else alpha · (exp(x / alpha) - 1)."""


class SELU(_Activation, function=F.selu):
    """1.0507 · elu(x) with alpha = 1.6733, which preserves a mean of 0 and a variance of 1."""


class Softsign(Stateless, function=F.softsign):
    """x / (1 + |x|)."""


class Softshrink(Stateless, function=F.softshrink):
    """x - lambd above `lambd`, x + lambd below `-lambd`, and 0 in between."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__(lambd=lambd)


class Tanhshrink(Stateless, function=F.tanhshrink):
    """x - tanh x."""


class GLU(Stateless, function=F.glu):
    """The first half along `dim` times the sigmoid of the second."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim=dim)


class Softmax(Stateless, function=F.softmax):
    """exp x over its sum along `dim`."""

    def __init__(self, dim: int) -> None:
        super().__init__(dim=dim)


class LogSoftmax(Softmax, function=F.log_softmax):
    """The logarithm of `Softmax`."""


class Softmin(Softmax, function=F.softmin):
    """`Softmax` of -x."""


class PReLU(Module):
    """x above zero, else a learned slope times x: one slope, or one for each channel along dim 1."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, device: Device = None, dtype: DType | None = None
    ) -> None:
        super().__init__()
        self.num_parameters = num_parameters
        self.weight = Parameter(full((num_parameters,), float(init), device=device, dtype=dtype))

    def forward(self, input: Tensor) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


_NAMED = ELU, GELU, Hardswish, LeakyReLU, Mish, ReLU, ReLU6, Sigmoid, SiLU, Softplus, Tanh
#: The activations that a name selects, as in a model's configuration. Most go by the name of their function.
ACTIVATIONS: dict[str, Callable[[], Module]] = {kind._function.__name__: kind for kind in _NAMED}
ACTIVATIONS |= {"gelu_tanh": lambda: GELU("tanh"), "swish": SiLU}


def resolve_activation(activation: str | UserFunction) -> UserFunction:
    """The module that a name selects; a function, functor or module is returned as it is."""
    if callable(activation):
        return activation
    if activation not in ACTIVATIONS:
        raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(sorted(ACTIVATIONS))}")
    return ACTIVATIONS[activation]()
