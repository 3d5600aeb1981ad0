"""Functions that make tensors."""

import math
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from .._types import Data
from ..engine.random import Generator
from ..ops import sampling
from ..ops.checks import Refuse
from ..ops.indexing import Arange
from ..runtime import cuda, dlpack
from ..runtime.arrays import dense
from ..runtime.checks import check_whole
from ..runtime.devices import Device, backend_for
from ..runtime.dtypes import OF_NUMBER, DType, as_dtype, float32, float64, int64
from ..runtime.host import HOST
from .grad_mode import no_grad
from .storage import MemoryFormat, Sizes, check_tensors, filled, from_data, over_array, sizes
from .tensor import Tensor

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_dlpack", "from_numpy", "full", "full_like", "linspace",
    "logspace", "multinomial", "normal", "ones", "ones_like", "rand", "rand_like", "randint", "randint_like", "randn",
    "randn_like", "randperm", "tensor", "tril_indices", "triu_indices", "zeros", "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """The keywords that every function here takes."""

    dtype: DType | None
    device: Device
    requires_grad: bool
    memory_format: MemoryFormat
    #: Transfers to a GPU work from any host memory.
    pin_memory: bool


def tensor(
    data: Data, dtype: DType | None = None, device: Device = None, requires_grad: bool = False, pin_memory: bool = False
) -> Tensor:
    """Make a tensor from a copy of `data`.

    Args:
        data: A number, nested lists or tuples of numbers, a NumPy array or a tensor.
        dtype: By default Python floats become float32 and integers int64. An array or a tensor keeps its dtype.
        device: Such as "cpu" or "cuda".
        requires_grad: Whether autograd records operations on the result.
        pin_memory: Accepted for PyTorch's sake, and ignored.

    Returns:
        A leaf tensor with the shape of `data`.

    Example:
        >>> x = mg.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])
        >>> x.shape, x.dtype
        ((2, 3), dtype('float32'))
    """
    x = from_data(data, dtype, device)
    return x.requires_grad_() if requires_grad else x


def from_numpy(array: np.ndarray) -> Tensor:
    """Make a tensor that shares the memory of a NumPy array.

    Args:
        array: An array of floats, integers or bools.

    Returns:
        A CPU tensor with the array's shape and dtype. A change to either shows in both.

    Example:
        >>> import numpy as np
        >>> array = np.zeros(2, np.float32)
        >>> x = mg.from_numpy(array)
        >>> array[0] = 5
        >>> x
        tensor([5., 0.])
    """
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(array).__name__}")
    return over_array(array.view(np.ndarray))


def from_dlpack(source: Any) -> Tensor:
    """A tensor that shares the memory of another library's array, on the CPU or a GPU."""
    kind, index = source.__dlpack_device__()
    if kind == 2:  # kDLCUDA
        backend = cuda.backend_for(index)
        with backend.current:
            array = backend.xp.from_dlpack(source)
    else:
        array = dlpack.to_numpy(source)
    return over_array(array)


def as_tensor(data: Data, dtype: DType | None = None, device: Device = None) -> Tensor:
    """`data` as a tensor, copied only if it must be."""
    if isinstance(data, np.ndarray):
        data = from_numpy(data)
    elif cuda.is_array(data):
        data = over_array(data)
    return data.to(dtype=dtype, device=device) if isinstance(data, Tensor) else tensor(data, dtype, device)


def _finished(x: Tensor, options: Options) -> Tensor:
    """`x`, as the options ask for it."""
    if unknown := options.keys() - Options.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    x = x.to(dtype=options.get("dtype"), device=options.get("device"), memory_format=options.get("memory_format"))
    return x.requires_grad_() if options.get("requires_grad") else x


def _new(shape: Sizes, value: float | None, default: DType, options: Options) -> Tensor:
    dtype = options.get("dtype")
    return _finished(filled(shape, value, default if dtype is None else dtype, options.get("device")), options)


def empty(*shape: Sizes, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor whose elements are not set."""
    return _new(sizes(shape, size), None, float32, options)


def _with_dtype(options: Options, default: DType) -> Options:
    return options if options.get("dtype") is not None else {**options, "dtype": default}


def _from_numbers(numbers: Data, default: DType, options: Options) -> Tensor:
    return _finished(tensor(numbers, _with_dtype(options, default)["dtype"], options.get("device")), options)


@no_grad()
def full(size: Sequence[int], fill_value: float, **options: Unpack[Options]) -> Tensor:
    """Make a tensor filled with one value. The keywords are those of `zeros`.

    Args:
        size: The shape.
        fill_value: By default a float gives a float32 tensor, an integer int64, and a bool bool.

    Returns:
        A tensor of shape `size`.

    Example:
        >>> mg.full((3,), 7)
        tensor([7, 7, 7])
    """
    fill_value = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    kind = type(fill_value.dtype.type(0).item()) if isinstance(fill_value, Tensor) else type(fill_value)
    return _new(size, fill_value, OF_NUMBER.get(kind, float32), options)


def zeros(*shape: Sizes, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Make a tensor of zeros.

    Args:
        *shape: The size of each dimension, as separate integers or as one sequence.
        size: The shape, if it is given by keyword.
        dtype: By default float32.
        device: By default the CPU.
        requires_grad: Whether autograd records operations on the result.

    Returns:
        A tensor of that shape.

    Example:
        >>> mg.zeros(2, 3, dtype=mg.int64)
        tensor([[0, 0, 0],
                [0, 0, 0]])
    """
    return full(sizes(shape, size), 0.0, **options)


def ones(*shape: Sizes, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """Make a tensor of ones. The keywords are those of `zeros`.

    Args:
        *shape: The size of each dimension, as separate integers or as one sequence.

    Returns:
        A tensor of that shape, by default float32.

    Example:
        >>> mg.ones(3, requires_grad=True)
        tensor([1., 1., 1.], requires_grad=True)
    """
    return full(sizes(shape, size), 1.0, **options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """An identity matrix of `n` rows and `m` columns."""
    device, shape = options.get("device"), (n, n if m is None else m)
    if backend_for(device) is HOST or min(shape) < 0:
        return _from_numbers(np.eye(n, m), float32, options)
    rows, columns = (arange(size, device=device) for size in sizes(shape))
    return _finished(rows[:, None] == columns, _with_dtype(options, float32))


def arange(start: float = 0, end: float | None = None, step: float = 1, **options: Unpack[Options]) -> Tensor:
    """Make a range of numbers. `arange(end)` starts at 0. The keywords are those of `zeros`.

    Args:
        start: The first number.
        end: The bound, which is not included.
        step: The gap between neighbours. It may be negative.

    Returns:
        A vector of `ceil((end - start) / step)` numbers. It is int64 if all three are integers, and otherwise float32.

    Example:
        >>> mg.arange(4)
        tensor([0, 1, 2, 3])
        >>> mg.arange(1, 2, 0.5)
        tensor([1. , 1.5])
    """
    if step == 0:
        raise ValueError("arange: step must not be 0")
    start, end = (0, start) if end is None else (start, end)
    bounds = [bound.item() if isinstance(bound, Tensor) else bound for bound in (start, end, step)]
    first, count, gap = bounds[0], max(0, math.ceil((bounds[1] - bounds[0]) / bounds[2])), bounds[2]
    whole, backend = all(isinstance(bound, int | np.integer) for bound in bounds), backend_for(options.get("device"))
    if backend is HOST:
        return _from_numbers(first + gap * np.arange(count), int64 if whole else float32, options)
    numbers = Arange(dense((count,), int64 if whole else float64, backend))()
    numbers = numbers if (first, gap) == (0, 1) else first + gap * numbers
    return _finished(numbers, _with_dtype(options, int64 if whole else float32))


def linspace(start: float, end: float, steps: int, **options: Unpack[Options]) -> Tensor:
    """Make evenly spaced numbers. The keywords are those of `zeros`.

    Args:
        start: The first number.
        end: The last number, which is included.
        steps: How many numbers to make.

    Returns:
        A tensor of shape (steps,), by default float32.

    Example:
        >>> mg.linspace(0, 1, 5).tolist()
        [0.0, 0.25, 0.5, 0.75, 1.0]
    """
    return _from_numbers(np.linspace(float(start), float(end), steps), float32, options)


def logspace(start: float, end: float, steps: int, base: float = 10.0, **options: Unpack[Options]) -> Tensor:
    """`base` to the powers that `linspace` gives."""
    return _from_numbers(np.logspace(float(start), float(end), steps, base=base), float32, options)


def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows, and then the columns, of the elements that `tril` keeps."""
    return _from_numbers(np.tril_indices(row, offset, col), int64, options)


def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """The rows, and then the columns, of the elements that `triu` keeps."""
    return _from_numbers(np.triu_indices(row, offset, col), int64, options)


def randn(
    *shape: Sizes, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Draw from the standard normal distribution. The other keywords are those of `zeros`.

    Args:
        *shape: The size of each dimension, as separate integers or as one sequence.
        generator: By default the one that `manual_seed` seeds. A seed gives other numbers than in PyTorch.

    Returns:
        A tensor of that shape, by default float32.

    Example:
        >>> mg.randn(2, 3).shape
        (2, 3)
    """
    like = empty(*shape, size=size, dtype=options.get("dtype"))
    return _finished(like._normal(0.0, 1.0, generator), options)


def rand(
    *shape: Sizes, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Draw from the uniform distribution on [0, 1). The arguments are those of `randn`."""
    like = empty(*shape, size=size, dtype=options.get("dtype"))
    return _finished(like._uniform(0.0, 1.0, generator), options)


def randint(
    low: int = 0, high: Any = None, size: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Draw integers uniformly. `randint(high, size)` starts at 0. The other keywords are those of `randn`.

    Args:
        low: The smallest possible value.
        high: One more than the largest possible value.
        size: The shape, as a tuple.

    Returns:
        A tensor of shape `size`, by default int64.

    Example:
        >>> labels = mg.randint(10, (32,))
        >>> labels.shape, labels.max().item() < 10
        ((32,), True)
    """
    if size is None:
        high, size = None, high
    if high is None:
        low, high = 0, low
    if not isinstance(size, Sequence) or low >= high:
        raise ValueError(f"randint: expected low < high and a tuple as size, got {low}, {high} and {size!r}")
    check_whole("randint", low, high, as_dtype(_with_dtype(options, int64)["dtype"]))
    return _finished(sampling.draw(sampling.integers, sizes([size]), int64, generator, int(low), int(high)), options)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """The integers below `n` in a random order."""
    check_whole("randperm", 0, n or 1, as_dtype(_with_dtype(options, int64)["dtype"]))
    return _finished(sampling.draw(sampling.permutation, sizes([n]), int64, generator), options)


def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Indices drawn from each row of `input`, in proportion to its weights."""
    check_tensors("multinomial", input=input)
    return input.multinomial(num_samples, replacement, generator=generator)


@no_grad()
def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Numbers from normal distributions, in the shape of `mean` and `std` or else of `size`."""
    if not isinstance(like := mean + std, Tensor):
        return empty(size=size or (), **options).normal_(float(mean), float(std), generator=generator)
    if size is not None:
        raise TypeError("normal: give a size, or tensors as mean and std, but not both")
    Refuse(ValueError, "normal: std must not be negative")(like.new_zeros(()) > std)
    return _finished(randn(generator=generator, **_like(like._real(), {})) * std + mean, options)


def _like(input: Tensor, options: Options) -> dict[str, Any]:
    check_tensors("zeros_like and similar functions", input=input)
    return {**_with_dtype(options, input.dtype), "size": input.shape, "device": options.get("device") or input.device}


def empty_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`empty` with the shape, dtype and device of `input`."""
    return empty(**_like(input, options))._for_each_example(input)


def full_like(input: Tensor, fill_value: float, **options: Unpack[Options]) -> Tensor:
    """`full` with the shape, dtype and device of `input`."""
    if isinstance(input, Tensor) and input._layout.traced and not options and isinstance(fill_value, int | float):
        return input._constant(fill_value)
    return full(**_like(input, options), fill_value=fill_value)._for_each_example(input)


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """Make a tensor of zeros like another. The keywords are those of `zeros`.

    Args:
        input: The tensor whose dtype and device are the defaults.

    Returns:
        A tensor with the shape of `input`.

    Example:
        >>> mg.zeros_like(mg.tensor([4, 5]))
        tensor([0, 0])
    """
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


def randint_like(input: Tensor, low: int = 0, high: int | None = None, **options: Unpack[Options]) -> Tensor:
    """`randint` with the shape, dtype and device of `input`."""
    return randint(*((0, low) if high is None else (low, high)), **_like(input, options))
