"""minigrad's backend and layers for einops. It is imported with einops, also as `einops.layers.minigrad`."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from einops._backends import AbstractBackend  # type: ignore[import-not-found, unused-ignore]
from einops.layers import RearrangeMixin, ReduceMixin  # type: ignore[import-not-found, unused-ignore]

from .nn.module import Module
from .tensors.creation import arange, from_numpy
from .tensors.einsum import einsum
from .tensors.functions import cat, stack
from .tensors.tensor import Tensor

__all__ = ["Rearrange", "Reduce"]


class Rearrange(RearrangeMixin, Module):
    """`einops.rearrange` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._apply_recipe(input)


class Reduce(ReduceMixin, Module):
    """`einops.reduce` as a module."""

    def forward(self, input: Tensor) -> Tensor:
        return self._apply_recipe(input)


class _Backend(AbstractBackend):
    """einops finds its backends among the subclasses of this base."""

    framework_name = "minigrad"
    from_numpy: Any = staticmethod(from_numpy)
    arange: Any = staticmethod(arange)
    einsum: Any = staticmethod(einsum)
    concat: Any = staticmethod(cat)
    stack_on_zeroth_dimension: Any = staticmethod(stack)
    transpose: Any = staticmethod(Tensor.permute)
    tile: Any = staticmethod(Tensor.repeat)
    add_axis: Any = staticmethod(Tensor.unsqueeze)
    is_float_type: Any = staticmethod(Tensor.is_floating_point)

    def is_appropriate_type(self, tensor: object) -> bool:
        return isinstance(tensor, Tensor)

    def to_numpy(self, x: Tensor) -> np.ndarray:
        return x.numpy(force=True)

    def reduce(self, x: Tensor, operation: str, axes: Sequence[int]) -> Tensor:
        return getattr(x, {"min": "amin", "max": "amax"}.get(operation, operation))(axes)

    def layers(self) -> Any:
        return sys.modules[__name__]


sys.modules["einops.layers.minigrad"] = sys.modules[__name__]
