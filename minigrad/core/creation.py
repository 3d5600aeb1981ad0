"""Functions that make tensors."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from ..backend import dlpack
from ..backend.checks import DTypeError, ShapeError
from ..backend.devices import Device, backend_for
from ..backend.dtypes import FLOATS, OF_NUMBER, DType, as_dtype, bool_, finfo, float32, int64
from ..backend.random import Generator
from ..ops import sampling
from .grad_mode import no_grad
from .tensor import Sizes, Tensor, check_tensors, filled, from_data, sizes


class Options(TypedDict, total=False):
    """The keywords that every function here takes."""

    dtype: DType | None
    device: Device
    requires_grad: bool


def tensor(data: Any, dtype: DType | None = None, device: Device = None, requires_grad: bool = False) -> Tensor:
    """A tensor with a copy of `data`. Python floats make float32; arrays keep their dtype."""
    x = from_data(data, dtype, device)
    return x.requires_grad_() if requires_grad else x


def from_numpy(array: np.ndarray) -> Tensor:
    """A tensor that shares the memory of a NumPy array. The tape cannot see edits made through NumPy."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}")
    as_dtype(array.dtype)
    return Tensor._wrap(array.view(np.ndarray))


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of another library's array, on the CPU or a GPU."""
    kind, index = source.__dlpack_device__()
    on_gpu = kind == 2  # kDLCUDA
    array = backend_for(f"cuda:{index}").xp.from_dlpack(source) if on_gpu else dlpack.to_numpy(source)
    as_dtype(array.dtype)
    return Tensor._wrap(array)


def as_tensor(data: Any, dtype: DType | None = None, device: Device = None) -> Tensor:
    """`data` as a tensor, copied only if it must be."""
    if isinstance(data, np.ndarray):
        data = from_numpy(data)
    return data.to(dtype=dtype, device=device) if isinstance(data, Tensor) else tensor(data, dtype, device)


def _finished(x: Tensor, options: Options) -> Tensor:
    """`x`, as the options ask for it."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    x = x.to(dtype=options.get("dtype"), device=options.get("device"))
    return x.requires_grad_() if options.get("requires_grad") else x


def _new(shape: Sizes, value: float | None, default: DType, options: Options) -> Tensor:
    dtype = options.get("dtype")
    return _finished(filled(shape, value, default if dtype is None else dtype, options.get("device")), options)


def empty(*shape: Sizes, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor whose elements are not set."""
    return _new(sizes(shape, size), None, float32, options)


def _with_dtype(options: Options, default: DType) -> Options:
    return options if options.get("dtype") is not None else {**options, "dtype": default}


@no_grad()
def full(size: Sequence[int], fill_value: float, **options: Unpack[Options]) -> Tensor:
    """A tensor filled with one value, whose type is the default dtype."""
    fill_value = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    return _new(size, fill_value, OF_NUMBER.get(type(fill_value), float32), options)


def zeros(*shape: Sizes, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros."""
    return full(sizes(shape, size), 0.0, **options)


def ones(*shape: Sizes, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones."""
    return full(sizes(shape, size), 1.0, **options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """An identity matrix of `n` rows and `m` columns."""
    return Tensor(np.eye(n, m), **_with_dtype(options, float32))


def arange(start: float = 0, end: float | None = None, step: float = 1, **options: Unpack[Options]) -> Tensor:
    """The numbers from `start` (or 0) up to but without `end`."""
    if step == 0:
        raise ValueError("arange: step must not be 0")
    start, end = (0, start) if end is None else (start, end)
    bounds = [bound.item() if isinstance(bound, Tensor) else bound for bound in (start, end, step)]
    numbers = bounds[0] + bounds[2] * np.arange(max(0, math.ceil((bounds[1] - bounds[0]) / bounds[2])))
    whole = all(isinstance(bound, int | np.integer) for bound in bounds)
    return Tensor(numbers, **_with_dtype(options, int64 if whole else float32))


def linspace(start: float, end: float, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`."""
    return Tensor(np.linspace(float(start), float(end), steps), **_with_dtype(options, float32))


@no_grad()
def randn(
    *shape: Sizes, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Numbers from the standard normal distribution."""
    return empty(*shape, size=size, **options).normal_(generator=generator)


@no_grad()
def rand(
    *shape: Sizes, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Numbers from the uniform distribution on [0, 1)."""
    return empty(*shape, size=size, **options).uniform_(generator=generator)


def _whole(op: str, x: Tensor, low: int, high: int, options: Options) -> Tensor:
    """Integers from `low` to below `high` as the options ask for them, if the dtype holds them all."""
    dtype = as_dtype(_with_dtype(options, int64)["dtype"])
    if dtype in FLOATS:
        least, most = -(exact := int(2 / finfo(dtype).eps)), exact
    else:
        least, most = (0, 1) if dtype == bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if low < least or high - 1 > most:
        raise DTypeError(f"{op}: {dtype} holds the integers from {least} to {most}, not {low} to {high - 1}")
    return _finished(x, options)


def randint(
    low: int = 0, high: Any = None, size: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Integers from `low` up to but without `high`. `randint(high, size)` starts at 0."""
    if size is None:
        high, size = None, high
    if high is None:
        low, high = 0, low
    if not isinstance(size, Sequence) or low >= high:
        raise ValueError(f"randint: expected low < high and a tuple as size, got {low}, {high} and {size!r}")
    drawn = sampling.draw(sampling.integers, sizes([size]), int64, generator, int(low), int(high))
    return _whole("randint", drawn, low, high, options)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n` in a random order."""
    return _whole("randperm", sampling.draw(sampling.permutation, sizes([n]), int64, generator), 0, n, options)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn from each row of `input`, in proportion to its weights."""
    check_tensors("multinomial", input=input)
    if input.ndim not in (1, 2):
        raise ShapeError(f"multinomial: expected a vector or a matrix of weights, got shape {input.shape}")
    weights = input.detach().double().cpu()
    shape = sizes([*weights.shape[:-1], num_samples])
    return sampling.draw(sampling.choices, shape, int64, generator, weights, bool(replacement)).to(input.device)


def _like(input: Tensor, options: Options) -> dict[str, Any]:
    check_tensors("making a tensor like another", input=input)
    return {**_with_dtype(options, input.dtype), "size": input.shape, "device": options.get("device") or input.device}


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`empty` with the shape, dtype and device of `input`."""
    return empty(**_like(input, options))


def full_like(input: Tensor, fill_value: float, **options: Unpack[Options]) -> Tensor:
    """`full` with the shape, dtype and device of `input`."""
    if isinstance(input, Tensor) and input._layout.traced and not options and isinstance(fill_value, int | float):
        return input._constant(fill_value)
    return full(**_like(input, options), fill_value=fill_value)


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`zeros` with the shape, dtype and device of `input`."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`ones` with the shape, dtype and device of `input`."""
    return full_like(input, 1, **options)


def randn_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`randn` with the shape, dtype and device of `input`."""
    return randn(**_like(input, options))


def rand_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`rand` with the shape, dtype and device of `input`."""
    return rand(**_like(input, options))
