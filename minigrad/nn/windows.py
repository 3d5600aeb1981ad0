"""Convolution and pooling as modules."""

from collections.abc import Sequence
from typing import ClassVar

from ..runtime.devices import Device
from ..runtime.dtypes import DType
from ..tensors.creation import empty
from ..tensors.tensor import Tensor
from . import functional as F
from . import init
from .functional.windows import Ints, _conv, _conv_transpose, for_each_axis, margins_of
from .module import Module, Parameter
from .stateless import Stateless

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AvgPool1d", "AvgPool2d", "Conv1d", "Conv2d", "ConvTranspose1d",
    "ConvTranspose2d", "MaxPool1d", "MaxPool2d",
]  # fmt: skip


class _Conv(Module):
    _axes: ClassVar[int]
    transposed = False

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
        first, second = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        self.weight = Parameter(empty(first, second // groups, *self.kernel_size, device=device, dtype=dtype))
        self.bias = Parameter(empty(out_channels, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and bias uniformly from ±1/√fan-in."""
        init._reset_linear(self.weight, self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`forward` with other weights, for subclasses that mask or standardize them."""
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            margins = margins_of(padding, self.kernel_size, self.stride, self.dilation)
            input, padding = F.pad(input, sum(margins[::-1], ()), self.padding_mode), 0
        return _conv(self._axes, input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        names = "kernel_size", "stride", "padding", *["output_padding"] * self.transposed, "dilation", "groups"
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return f"{self.in_channels}, {self.out_channels}, {settings}, bias={self.bias is not None}"


class Conv1d(_Conv):
    """`Conv2d` for sequences: it maps (batch, in_channels, length) to (batch, out_channels, new length)."""

    _axes = 1


class Conv2d(_Conv):
    """A 2-D convolution with a learned weight and bias.

    It maps (batch, in_channels, H, W) to (batch, out_channels, H', W'), where H' = (H + 2 · padding - dilation ·
    (kernel_size - 1) - 1) // stride + 1, and likewise W'. The batch is optional. `weight` has shape (out_channels,
    in_channels / groups, *kernel_size).

    Args:
        in_channels: The number of channels in the input.
        out_channels: The number of channels in the output.
        kernel_size: The size of the window. This and the next three take one integer, or a pair for H and W.
        stride: The step between windows.
        padding: The amount added on each side. It may also be "valid" for none, or at stride 1 "same".
        dilation: The spacing between the window's elements.
        groups: The number of groups of channels that are convolved separately.
        bias: Whether to learn a bias, of shape (out_channels,).
        padding_mode: "zeros", "reflect", "replicate" or "circular".

    Example:
        >>> conv = nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1)
        >>> conv(mg.ones(2, 3, 8, 8)).shape
        (2, 16, 4, 4)
    """

    _axes = 2


class _ConvTranspose(_Conv):
    transposed = True
    padding: tuple[int, ...]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        if padding_mode != "zeros" or isinstance(padding, str):
            raise ValueError(f"{type(self).__name__} takes only numbers as padding, and padding_mode='zeros'")
        windows = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *windows, groups, bias, padding_mode, device, dtype)
        self.output_padding = for_each_axis("output_padding", output_padding, self._axes, 0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, if given, takes the place of `output_padding`."""
        count, extras = self._axes, self.output_padding
        if output_size is not None:
            settings = self.kernel_size, self.stride, self.padding, self.dilation
            axes = zip(output_size[-count:], input.shape[-count:], *settings, strict=True)
            extras = tuple(size - (n - 1) * step + 2 * cut - gap * (k - 1) - 1 for size, n, k, step, cut, gap in axes)
        weights = self.weight, self.bias
        return _conv_transpose(count, input, *weights, self.stride, self.padding, extras, self.groups, self.dilation)


class ConvTranspose1d(_ConvTranspose):
    """`functional.conv_transpose1d` with a learned weight and bias."""

    _axes = 1


class ConvTranspose2d(_ConvTranspose):
    """`functional.conv_transpose2d` with a learned weight and bias."""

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
        windows = {"kernel_size": kernel_size, "stride": stride or kernel_size, "padding": padding}
        super().__init__(**windows, dilation=dilation, ceil_mode=ceil_mode, return_indices=return_indices)


class MaxPool1d(_MaxPool, function=F.max_pool1d):
    """`functional.max_pool1d` as a module."""


class MaxPool2d(_MaxPool, function=F.max_pool2d):
    """Take the maximum of each window of (batch, channels, H, W). The output's size is as for `Conv2d`.

    Args:
        kernel_size: The size of the window. This and the next three take one integer, or a pair for H and W.
        stride: The step between windows, by default `kernel_size`.
        padding: The amount of -inf added on each side.
        dilation: The spacing between the window's elements.
        return_indices: Also return the position of each maximum in its flattened channel.
        ceil_mode: Round the output's size up instead of down.

    Example:
        >>> nn.MaxPool2d(2)(mg.arange(8.0).view(1, 1, 2, 4))
        tensor([[[[5., 7.]]]])
    """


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
