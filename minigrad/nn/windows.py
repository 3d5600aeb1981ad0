"""Convolution and pooling as modules."""

from collections.abc import Sequence
from typing import ClassVar

from ..runtime.devices import Device
from ..runtime.dtypes import DType
from ..tensors.creation import empty
from ..tensors.tensor import Tensor
from . import functional as F
from . import init
from .functional.windows import Ints, convolve, for_each_axis, padded
from .module import Module, Parameter
from .stateless import Stateless

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AvgPool1d", "AvgPool2d", "Conv1d", "Conv2d", "MaxPool1d", "MaxPool2d",
]  # fmt: skip


class _Conv(Module):
    _axes: ClassVar[int]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(f"{in_channels} and {out_channels} channels cannot both be divided into {groups} groups")
        if padding_mode not in ("zeros", "reflect", "replicate", "circular"):
            raise ValueError(
                f"padding_mode must be 'zeros', 'reflect', 'replicate' or 'circular', not {padding_mode!r}"
            )
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = for_each_axis("kernel_size", kernel_size, self._axes)
        self.stride = for_each_axis("stride", stride, self._axes)
        self.dilation = for_each_axis("dilation", dilation, self._axes)
        self.padding = padding if isinstance(padding, str) else for_each_axis("padding", padding, self._axes, 0)
        self.padding_mode = padding_mode
        self.weight = Parameter(
            empty(out_channels, in_channels // groups, *self.kernel_size, device=device, dtype=dtype)
        )
        self.bias = Parameter(empty(out_channels, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly from ±1/√fan-in."""
        init._reset_linear(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            input, padding = padded(input, padding, self.kernel_size, self.stride, self.dilation, self.padding_mode), 0
        return convolve(self._axes, input, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", "dilation", "groups"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class Conv1d(_Conv):
    """`functional.conv1d` with a learned weight and bias."""

    _axes = 1


class Conv2d(_Conv):
    """`functional.conv2d` with a learned weight and bias."""

    _axes = 2


class _MaxPool(Stateless):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        windows = {
            "kernel_size": kernel_size,
            "stride": stride or kernel_size,
            "padding": padding,
            "dilation": dilation,
        }
        super().__init__(**windows, ceil_mode=ceil_mode, return_indices=return_indices)


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """`functional.max_pool1d` as a module."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """`functional.max_pool2d` as a module."""


class _AvgPool(Stateless):
    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        windows = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
        divisor = {} if divisor_override is None else {"divisor_override": divisor_override}
        super().__init__(**windows, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **divisor)


class AvgPool1d(_AvgPool, function=F.avg_pool1d):
    """`functional.avg_pool1d` as a module."""


class AvgPool2d(_AvgPool, function=F.avg_pool2d):
    """`functional.avg_pool2d` as a module."""


class AdaptiveAvgPool1d(Stateless, function=F.adaptive_avg_pool1d):
    """`functional.adaptive_avg_pool1d` as a module."""

    def __init__(self, output_size: Ints) -> None:
        super().__init__(output_size=output_size)


class AdaptiveAvgPool2d(Stateless, function=F.adaptive_avg_pool2d):
    """`functional.adaptive_avg_pool2d` as a module."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__(output_size=output_size)
