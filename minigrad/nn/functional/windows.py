"""Convolution and pooling. Results are contiguous, with the channels first."""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import numpy as np

from ...formula.symbol import Symbol
from ...formula.value import where
from ...ops.convolution import INPUT, OUTPUT, Convolution
from ...ops.fused import fused
from ...ops.matmul import autocasted, check_same_dtype
from ...ops.windows import CopyWindows, Windows
from ...runtime.arrays import Shape
from ...runtime.checks import ShapeError
from ...runtime.dtypes import bool_
from ...tensors.creation import arange
from ...tensors.functions import stack
from ...tensors.storage import check_tensors
from ...tensors.tensor import Tensor
from .vectors import pad

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "avg_pool1d", "avg_pool2d", "conv1d", "conv2d", "conv_transpose1d",
    "conv_transpose2d", "max_pool1d", "max_pool2d",
]  # fmt: skip

#: One number for all the axes of an image or a sequence, or one for each.
Ints: TypeAlias = int | Sequence[int]
_P = ParamSpec("_P")
_R = TypeVar("_R")
_MOST_OPERANDS = 8  # for one kernel; a longer window is reduced as a row


def for_each_axis(name: str, value: Ints, count: int, least: int = 1) -> Shape:
    """A setting as a tuple with an entry for each axis."""
    values = tuple(map(operator.index, value if isinstance(value, Sequence) else [value]))
    if len(values) not in (1, count) or min(values) < least:
        raise ValueError(f"{name} must be one integer of at least {least}, or {count} of them; got {value}")
    return values * (count // len(values))


def _over(count: int, general: Callable[Concatenate[int, _P], _R]) -> Callable[_P, _R]:
    """The public form of a function whose first argument is the number of axes, such as `conv2d` of `_conv`."""

    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        return general(count, *args, **kwargs)

    function.__name__ = function.__qualname__ = f"{general.__name__.lstrip('_')}{count}d"
    function.__doc__, vars(function)["__signature__"] = general.__doc__, inspect.signature(partial(general, count))
    return function


def _check_input(op: str, input: Tensor, count: int) -> None:
    check_tensors(op, input=input)
    if input.ndim not in (count + 1, count + 2):
        axes = "channels, length" if count == 1 else "channels, height, width"
        raise ShapeError(f"{op}: expected an input of ({axes}) or a batch of them, got shape {input.shape}")


def margins_of(padding: Ints | str, kernel: Shape, stride: Shape, dilation: Shape) -> tuple[tuple[int, int], ...]:
    """How much a convolution adds before and after each axis of its input."""
    if padding == "same" and max(stride) == 1:
        return tuple((d * (k - 1) // 2, (d * (k - 1) + 1) // 2) for k, d in zip(kernel, dilation))
    if isinstance(padding, str) and padding != "valid":
        raise ValueError(f"padding must be numbers, 'valid', or at stride 1 'same'; got {padding!r} at {stride}")
    return tuple((n, n) for n in for_each_axis("padding", 0 if isinstance(padding, str) else padding, len(kernel), 0))


def _operands(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Sequence[Tensor]:
    """The input, the weight and any bias as `Convolution` takes them, in the dtype that `autocast` asks for."""
    channels = math.prod(weight.shape[:1]), math.prod(weight.shape[1:2]) * groups
    ins, outs = channels if "transpose" in op else channels[::-1]
    if weight.ndim != x.ndim or x.shape[1] != ins or groups < 1 or len(weight) % groups:
        raise ShapeError(f"{op}: input of shape {x.shape} does not fit weight of shape {weight.shape}, groups={groups}")
    if bias is not None and bias.shape != (outs,):
        raise ShapeError(f"{op}: bias of shape {bias.shape} does not fit weight of shape {weight.shape}")
    operands = autocasted(x, weight, *[] if bias is None else [bias])
    check_same_dtype(op, *operands)
    return *operands[:2], *(b.view(outs, *[1] * (x.ndim - 2)) for b in operands[2:])


def _conv(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> Tensor:
    """Slide a weight of (out_channels, in_channels / groups, *kernel) over (batch, in_channels, *size)."""
    _check_input(op := f"conv{count}d", input, count)
    if input.ndim == count + 1:
        return _conv(count, input[None], weight, bias, stride, padding, dilation, groups)[0]
    x, weight, *biases = _operands(op, input, weight, bias, groups)
    strides, dilations = for_each_axis("stride", stride, count), for_each_axis("dilation", dilation, count)
    margins = margins_of(padding, kernel := weight.shape[2:], strides, dilations)
    padded = tuple(n + sum(both) for n, both in zip(x.shape[2:], margins))
    size = [(n - gap * (k - 1) - 1) // step + 1 for n, k, step, gap in zip(padded, kernel, strides, dilations)]
    if min(size) < 1:
        raise ShapeError(f"{op}: a kernel of {kernel} at dilation {dilations} exceeds the padded {padded}")
    return Convolution(OUTPUT, (len(x), len(weight), *size), strides, dilations, margins, groups)(x, weight, *biases)


def _conv_transpose(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> Tensor:
    """The adjoint of the convolution, with a weight of (in_channels, out_channels / groups, *kernel)."""
    _check_input(op := f"conv_transpose{count}d", input, count)
    if input.ndim == count + 1:
        return _conv_transpose(count, input[None], weight, bias, stride, padding, output_padding, groups, dilation)[0]
    x, weight, *biases = _operands(op, input, weight, bias, groups)
    strides, dilations = for_each_axis("stride", stride, count), for_each_axis("dilation", dilation, count)
    cuts = for_each_axis("padding", padding, count, 0)
    extras = for_each_axis("output_padding", output_padding, count, 0)
    if any(map(operator.ge, extras, map(max, strides, dilations))):
        raise ValueError(f"{op}: output_padding {extras} must be less than stride {strides} or dilation {dilations}")
    axes = zip(x.shape[2:], weight.shape[2:], strides, dilations, cuts, extras)
    size = [(n - 1) * step + gap * (k - 1) + 1 - 2 * cut + extra for n, k, step, gap, cut, extra in axes]
    if 0 in x.shape[2:] or min(size) < 1:
        raise ShapeError(f"{op}: padding {cuts} leaves nothing of the result for an input of shape {x.shape}")
    shape = len(x), weight.size(1) * groups, *size
    return Convolution(INPUT, shape, strides, dilations, tuple(zip(cuts, cuts)), groups)(weight, x, *biases)


class _Pooling:
    """The windows of a pooling over the last `count` axes, and the margins that they reach into."""

    def __init__(self, x: Tensor, count: int, size: Ints, stride: Any, padding: Ints, dilation: Ints, ceil: bool):
        _check_input(f"pool{count}d", x, count)
        self.axes, self.sizes = tuple(range(x.ndim - count, x.ndim)), for_each_axis("kernel_size", size, count)
        self.strides = self.sizes if stride in (None, (), []) else for_each_axis("stride", stride, count)
        self.dilations = for_each_axis("dilation", dilation, count)
        margins = for_each_axis("padding", padding, count, 0)
        #: As `pad` takes them: the margins asked for, and what the last windows of `ceil_mode` need beyond those.
        self.margins: list[int] = []
        self.beyond: list[int] = []
        for length, k, step, d, margin in zip(x.shape[-count:], self.sizes, self.strides, self.dilations, margins):
            if margin > k // 2:
                raise ValueError(f"padding {padding} must be at most half of kernel_size {size}")
            room = length + 2 * margin - d * (k - 1) - 1
            self.margins[:0] = margin, margin
            self.beyond[:0] = 0, -room % step if ceil and room + -room % step < length + margin else 0

    def padded(self, x: Tensor, value: float) -> Tensor:
        margins = list(map(operator.add, self.margins, self.beyond))
        return pad(x, margins, value=value) if any(margins) else x

    def reduced(self, x: Tensor, few: Any, many: Any) -> Tensor:
        """Reduce a small window at once, and another by axes, the last first: the first of equal maxima then wins."""
        settings = self.axes, self.sizes, self.strides, self.dilations
        is_small = math.prod(self.sizes) <= _MOST_OPERANDS
        for key in [slice(None)] if is_small else [slice(i, i + 1) for i in reversed(range(len(self.axes)))]:
            windows = Windows(*(each[key] for each in settings))(x)
            if math.prod(self.sizes[key]) > _MOST_OPERANDS:
                x = many(windows)
            else:
                taps = CopyWindows()(windows.permute(*range(x.ndim, windows.ndim), *range(x.ndim)))
                x = few(*taps.flatten(0, -x.ndim - 1).split(1)).squeeze(0)
        return x


@fused
def first_maximum(*xs: Symbol) -> Symbol:
    return reduce(lambda best, x: where((x > best) | x.isnan(), x, best), xs)


@fused
def window_sum(*xs: Symbol) -> Symbol:
    return reduce(operator.add, xs)


def _max_pool(
    count: int,
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The maximum of each window over the last axes. The first of equal ones gets the gradient."""
    x, pooling = input, _Pooling(input, count, kernel_size, stride, padding, dilation, ceil_mode)
    lowest = -math.inf if x.is_floating_point() else False if x.dtype == bool_ else np.iinfo(x.dtype).min
    if not return_indices:
        return pooling.reduced(pooling.padded(x, lowest), first_maximum, lambda windows: windows.max(-1).values)
    image = x.shape[pooling.axes[0] :]
    windows = Windows(pooling.axes, pooling.sizes, pooling.strides, pooling.dilations)
    values, chosen = windows(pooling.padded(x, lowest)).flatten(x.ndim).max(-1, True)
    positions = pooling.padded(arange(math.prod(image), device=x.device).view(image).expand(x.shape), 0)
    return values.squeeze(-1), windows(positions).flatten(x.ndim).gather(-1, chosen).squeeze(-1)


def _avg_pool(
    count: int,
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window over the last axes."""
    x, pooling = input, _Pooling(input, count, kernel_size, stride, padding, 1, ceil_mode)

    def totals(values: Tensor) -> Tensor:
        return pooling.reduced(values, window_sum, lambda windows: windows.sum(-1))

    wide = x._wide() if x.is_floating_point() else x.long()
    counts: Any = divisor_override or math.prod(pooling.sizes)
    if not divisor_override and (any(pooling.beyond) or not count_include_pad):
        counted = wide.new_ones((1,) * pooling.axes[0] + x.shape[pooling.axes[0] :])
        counts = totals(pad(pad(counted, pooling.margins, value=int(count_include_pad)), pooling.beyond))
    total = totals(pooling.padded(wide, 0))
    return (total / counts if x.is_floating_point() else total.sign() * (total.abs() // counts)).to(x.dtype)


def _adaptive_avg_pool(count: int, input: Tensor, output_size: Any) -> Tensor:
    """The means of `output_size` windows that together cover each of the last axes. A size of None keeps an axis."""
    _check_input(f"adaptive_avg_pool{count}d", x := input, count)
    if isinstance(output_size, Sequence) and len(output_size) == count:
        output_size = [own if size is None else size for size, own in zip(output_size, x.shape[-count:])]
    sizes = for_each_axis("output_size", output_size, count)
    if max(sizes) == 1:
        return x.mean(tuple(range(-count, 0)), keepdim=True)
    result = x._wide()
    for axis, size in enumerate(sizes, x.ndim - count):
        bounds = [(n * x.shape[axis] // size, -(-(n + 1) * x.shape[axis] // size)) for n in range(size)]
        if x.shape[axis] % size:
            result = stack([result.narrow(axis, start, stop - start).mean(axis) for start, stop in bounds], axis)
        else:
            result = result.unflatten(axis, (size, x.shape[axis] // size)).mean(axis + 1)
    return result.to(x.dtype)


conv1d, conv2d = _over(1, _conv), _over(2, _conv)
conv_transpose1d, conv_transpose2d = _over(1, _conv_transpose), _over(2, _conv_transpose)
max_pool1d, max_pool2d = _over(1, _max_pool), _over(2, _max_pool)
avg_pool1d, avg_pool2d = _over(1, _avg_pool), _over(2, _avg_pool)
adaptive_avg_pool1d, adaptive_avg_pool2d = _over(1, _adaptive_avg_pool), _over(2, _adaptive_avg_pool)
