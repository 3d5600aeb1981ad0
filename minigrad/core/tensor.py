"""The tensor: short methods that apply ops. Its elementwise maths and reductions are `ops.value.Value`'s."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Never, Self

import numpy as np

from ..backend import dtypes, naming
from ..backend.arrays import Array, Shape
from ..backend.devices import backend_for, backend_of
from ..backend.dtypes import DType, as_dtype
from ..backend.random import Generator, default_generator
from ..ops import indexing
from ..ops.arithmetic import ADD, COPY, DIV, MUL, SUB
from ..ops.indexing import Cumsum, Put, Slice, Take
from ..ops.op import DTypeError, ShapeError, axes_of, axis_of
from ..ops.piecewise import ReluFunctor
from ..ops.shape import Cast, Clone, Expand, Move, Permute, Reshape, Split, swap_axes
from ..ops.value import Dims
from ..tape import Memory
from .differentiable import Differentiable


class Selected(NamedTuple):
    """What `max`, `min`, `sort` and `topk` return."""

    values: Tensor
    indices: Tensor


def sizes(shape: Sequence[Any], keyword: Sequence[int] | None = None) -> Shape:
    """A shape given as `f(2, 3)`, as `f((2, 3))` or by keyword."""
    if keyword is not None:
        if shape:
            raise TypeError(f"the size is given twice, as {shape} and {keyword}")
        return tuple(keyword)
    return tuple(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)


def _to_host(data: Any) -> Any:
    if isinstance(data, Tensor):
        return data.detach().cpu().numpy()
    return [_to_host(item) for item in data] if isinstance(data, list | tuple) else data


def array_from(data: Any, dtype: DType | None, device: str | naming.device | None) -> Array:
    """A new array with the contents of `data`. Python floats make float32; arrays keep their dtype."""
    if isinstance(data, Tensor):
        return Clone()(data.detach().to(device=device, dtype=dtype)._array)
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    array = np.array(_to_host(data) if isinstance(first, Tensor) else data, order="C")
    if array.dtype.kind in "OUSc":
        raise TypeError(f"cannot make a tensor from data of dtype {array.dtype}; it takes real numbers")
    if dtype is None:
        from_python = array.dtype == np.float64 and not isinstance(first, np.ndarray | np.generic | Tensor)
        dtype = (
            dtypes.float32
            if from_python
            else array.dtype.newbyteorder("=")
            if not array.dtype.isnative
            else array.dtype
        )
    if array.dtype != as_dtype(dtype):
        array = backend_of(array).cast(array, as_dtype(dtype))
    return backend_for(device).from_host(array)


def _augmented(compute: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The method for an operator such as `|=`, which must edit its operand and not merely rename it."""

    def method(self: Tensor, other: Any) -> Tensor:
        result = compute(self.clone(), other)
        if result.is_floating_point() and not self.is_floating_point():
            raise DTypeError(f"in-place {compute.__name__}: a {result.dtype} result does not fit a {self.dtype} tensor")
        return self.copy_(result)

    return method


class Tensor(Differentiable, plain=True):
    """An array on a device, whose ops the tape can record. `Tensor(data)` is `minigrad.tensor(data)`."""

    __slots__ = ()

    def __init__(
        self,
        data: Any,
        *more: Never,
        dtype: DType | None = None,
        device: str | naming.device | None = None,
        requires_grad: bool = False,
    ) -> None:
        if more:
            raise TypeError(f"Tensor takes data, not sizes; use minigrad.empty{(data, *more)}")
        self._array, self._memory = array_from(data, dtype, device), Memory()
        self._edge = self._grad = self._origin = None
        self.requires_grad = requires_grad

    @property
    def device(self) -> naming.device:
        """Where the elements are."""
        return backend_of(self._array).device

    @property
    def is_cuda(self) -> bool:
        """Whether the elements are on a GPU."""
        return self.device.type == "cuda"

    @property
    def data(self) -> Tensor:
        """`detach()`. Assigning a tensor to it swaps the contents, and the tape does not see that."""
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, Tensor):
            raise TypeError(f"assigning .data: expected a tensor, got {type(other).__name__}")
        if (other.shape, other.dtype, other.device) != (self.shape, self.dtype, self.device):
            # Graphs recorded so far would deliver gradients that no longer fit.
            wanted, self._edge, self._grad, self._origin = self.requires_grad, None, None, None
            self._array = other._array
            self.requires_grad = wanted and other.is_floating_point()
        self._array, self._memory, self._origin = other._array, other._memory, None

    # Leaving minigrad

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The elements as a NumPy array that shares this memory. `force` also copies from a GPU."""
        if self.is_cuda and not force:
            raise TypeError(f"numpy: the tensor is on {self.device}; call .cpu() first")
        return backend_of(self._array).to_host(self._array)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.numel() != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number; reduce it, as by .sum() or .all()")
        return self.numpy(force=True).item()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self.numpy(force=True).tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **kwargs: Any) -> Any:
        return self._array.__dlpack__(**kwargs)

    def __dlpack_device__(self) -> Any:
        return self._array.__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if self.is_floating_point() or self.numel() != 1:
            raise TypeError(f"only one integer can be an index, not {self.dtype} of shape {self.shape}")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self) -> str:
        array = self.numpy(force=True).astype(dtypes.compute_dtype(self.dtype), copy=False)
        parts = [np.array2string(array, precision=4, separator=", ", prefix="tensor(")]
        parts += [f"shape={self.shape}"] * (array.size == 0 or array.size > np.get_printoptions()["threshold"])
        parts += [f"dtype={self.dtype}"] * (self.dtype not in dtypes.OF_NUMBER.values())
        parts += [f"device='{self.device}'"] * self.is_cuda
        if self._edge is not None:
            parts.append("requires_grad=True" if self._edge[0].op is None else f"grad_fn={self._edge[0]}")
        return f"tensor({', '.join(parts)})"

    def __getstate__(self) -> dict[str, Any]:
        return {
            "array": self.numpy(force=True),
            "device": str(self.device),
            "requires_grad": self.requires_grad,
            "grad": None if self._grad is None else self._grad.detach(),
            "attributes": self.__dict__,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        Tensor.__init__(self, state["array"], device=state["device"], requires_grad=state["requires_grad"])
        self._grad = copy.deepcopy(state["grad"])
        self.__dict__.update(state["attributes"])

    # Copies

    def to(
        self, *args: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False, copy: bool = False
    ) -> Self:
        """This tensor in a dtype, on a device, or like another tensor. It is copied only if that is a change."""
        for arg in args:
            if isinstance(arg, Tensor):
                dtype, device = arg.dtype, arg.device
            elif isinstance(arg, naming.device) or (isinstance(arg, str) and not hasattr(dtypes, arg)):
                device = arg
            else:
                dtype = arg
        result = self
        if device is not None and backend_for(device) is not backend_of(self._array):
            result = Move(backend_for(device))(result)
        if dtype is not None and as_dtype(dtype) != self.dtype:
            result = Cast(as_dtype(dtype))(result)
        return self.clone() if copy and result is self else result

    def type(self, dtype: DType) -> Self:
        """`to(dtype)`."""
        return self.to(dtype=dtype)

    def cpu(self) -> Self:
        """This tensor in host memory."""
        return self.to("cpu")

    def cuda(self, device: int | None = None) -> Self:
        """This tensor on a GPU."""
        return self.to(naming.device("cuda", device))

    def clone(self) -> Self:
        """A contiguous copy, through which gradients flow."""
        return Clone()(self)

    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order without gaps."""
        return bool(self._array.flags.c_contiguous)

    def contiguous(self) -> Self:
        """This tensor if it is contiguous, else a copy that is."""
        return self if self.is_contiguous() else self.clone()

    def new_full(
        self, size: Sequence[int], fill_value: float, *, dtype: DType | None = None, device: Any = None
    ) -> Self:
        """A tensor filled with one value, by default with this one's dtype and device."""
        backend = backend_of(self._array) if device is None else backend_for(device)
        array = backend.xp.empty(size, self.dtype if dtype is None else as_dtype(dtype))
        return self._wrap(array).fill_(fill_value)

    def new_zeros(self, *size: Any, **options: Any) -> Self:
        """`new_full` with 0."""
        return self.new_full(sizes(size), 0, **options)

    def new_ones(self, *size: Any, **options: Any) -> Self:
        """`new_full` with 1."""
        return self.new_full(sizes(size), 1, **options)

    def _constant(self, number: float) -> Self:
        return self.new_full(self.shape, number)

    # Views

    def reshape(self, *shape: Any) -> Self:
        """The elements in another shape, as a view where possible. One size may be -1."""
        return Reshape(sizes(shape))(self)

    def view(self, *shape: Any) -> Self:
        """`reshape`, but an error where that would copy."""
        return Reshape(sizes(shape), must_view=True)(self)

    def view_as(self, other: Tensor) -> Self:
        """A view in the shape of `other`."""
        return self.view(other.shape)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """The axes from `start_dim` to `end_dim` merged into one."""
        start, stop = axis_of("flatten", start_dim, self.ndim), axis_of("flatten", end_dim, self.ndim) + 1
        if start >= stop:
            raise ShapeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
        return self.reshape(*self.shape[:start], math.prod(self.shape[start:stop]), *self.shape[stop:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """The axis `dim` split into several."""
        axis = axis_of("unflatten", dim, self.ndim)
        return self.reshape(*self.shape[:axis], *sizes, *self.shape[axis + 1 :])

    def squeeze(self, dim: Dims = None) -> Self:
        """A view without the axes of length one, or without those among `dim`."""
        axes = axes_of("squeeze", dim, self.ndim)
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def unsqueeze(self, dim: int) -> Self:
        """A view with a new axis of length one."""
        axis = axis_of("unsqueeze", dim, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def permute(self, *dims: Any) -> Self:
        """A view with the axes in the order `dims`."""
        return Permute(sizes(dims))(self)

    def transpose(self, dim0: int, dim1: int) -> Self:
        """A view with two axes exchanged."""
        return swap_axes(self, dim0, dim1)

    def t(self) -> Self:
        """The transpose of a tensor of at most two axes."""
        if self.ndim > 2:
            raise ShapeError(f"t: expected at most 2 dimensions, got shape {self.shape}; use transpose")
        return self.T

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Self:
        """A view with the last two axes exchanged."""
        return swap_axes(self)

    def expand(self, *shape: Any) -> Self:
        """A read-only view that repeats axes of length one. A size of -1 keeps an axis."""
        return Expand(sizes(shape))(self)

    def expand_as(self, other: Tensor) -> Self:
        """`expand` to the shape of `other`."""
        return self.expand(other.shape)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A view of `length` entries along `dim`, from `start` on."""
        axis, size = axis_of("narrow", dim, self.ndim), self.size(dim)
        first = start + size if start < 0 else start
        if not 0 <= first <= first + length <= size:
            raise IndexError(f"narrow: start {start} and length {length} do not fit size {size} of dim {dim}")
        return self[(slice(None),) * axis + (slice(first, first + length),)]

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Views of pieces along `dim`: of one size and a remainder, or of the listed sizes."""
        if not isinstance(split_size, Sequence):
            if split_size < 1:
                raise ShapeError(f"split: the size must be positive, not {split_size}")
            total = self.size(dim)
            split_size = [min(split_size, total - start) for start in range(0, max(total, 1), split_size)]
        return Split(list(split_size), dim)(self)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """`split` into at most `chunks` pieces."""
        if chunks < 1:
            raise ShapeError(f"chunk: the number of chunks must be positive, not {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """A view of each entry along `dim`."""
        return tuple(piece.squeeze(dim) for piece in self.split([1] * self.size(dim), dim))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length; use .item()")
        return self.shape[0]

    def __contains__(self, element: Any) -> bool:
        return bool((self == element).any())

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    # Indexing

    def _parse(self, key: Any) -> tuple[Self, dict[int, Any]]:
        """The view that a key's basic part selects, and the index tensors for its axes."""
        parts, tensors = [], {}
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, list | tuple | range | np.ndarray | bool):
                part = Tensor(part, dtype=None if np.size(part) else dtypes.int64)
            if isinstance(part, Tensor):
                part = part if part.is_cuda else part.to(self.device)
                tensors[id(part._array)], part = part, part._array
            parts.append(part)
        basic, arrays = indexing.parse_key(parts, self.shape)
        view = self if arrays and all(part == slice(None) for part in basic) else Slice(basic)(self)
        return view, {axis: tensors.get(id(array), array) for axis, array in arrays.items()}

    def __getitem__(self, key: Any) -> Self:
        view, indices = self._parse(key)
        return Take(list(indices))(view, *indices.values()) if indices else view

    def __setitem__(self, key: Any, value: Any) -> None:
        is_number = isinstance(value, int | float | np.generic)
        if is_number and isinstance(key, Tensor) and key.dtype == dtypes.bool_ and key.shape == self.shape:
            self.masked_fill_(key.to(self.device), value)  # needs no count of the mask, so no wait for a GPU
            return
        view, indices = self._parse(key)
        if not isinstance(value, Tensor):
            value = value if is_number and not indices else Tensor(value, dtype=self.dtype, device=self.device)
        if indices:
            view._edit(Put(list(indices)), value.to(self), *indices.values())
        elif is_number or any(size != 1 for size in value.shape[: max(value.ndim - view.ndim, 0)]):
            view.copy_(value)
        else:
            view.copy_(value if value.ndim <= view.ndim else value.reshape(value.shape[value.ndim - view.ndim :]))

    def gather(self, dim: int, index: Tensor) -> Self:
        """The elements that `index` picks along `dim`, in the shape of `index`."""
        grids = indexing.along_axis("gather", self.shape, axis_of("gather", dim, self.ndim), index._array)
        if not grids:
            return self.clone()
        return Take(range(self.ndim), "gather", negative=False)(self, *(index if g is None else g for g in grids))

    def index_select(self, dim: int, index: Tensor) -> Self:
        """The entries along `dim` that the vector `index` lists."""
        return Take([axis_of("index_select", dim, self.ndim)], "index_select", negative=False)(self, index.flatten())

    def scatter_(self, dim: int, index: Tensor, src: Any) -> Self:
        """Write `src`, a tensor or a number, at the places that `gather` would read."""
        grids = indexing.along_axis("scatter", self.shape, axis_of("scatter", dim, self.ndim), index._array)
        values = src[tuple(map(slice, index.shape))].to(self) if isinstance(src, Tensor) else self.new_full((), src)
        put = Put(range(self.ndim), "scatter", negative=False)
        return self._edit(put, values, *(index if g is None else g for g in grids))

    def scatter(self, dim: int, index: Tensor, src: Any) -> Self:
        """`scatter_` on a copy."""
        return self.clone().scatter_(dim, index, src)

    def flip(self, *dims: Any) -> Self:
        """A copy with the axes `dims` reversed."""
        axes = axes_of("flip", sizes(dims), self.ndim)
        return self[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(self.ndim))].clone()

    def repeat(self, *repeats: Any) -> Self:
        """A copy tiled `repeats` times along each axis."""
        counts = sizes(repeats)
        if len(counts) < self.ndim:
            raise ShapeError(f"repeat: {counts} has fewer entries than shape {self.shape}")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self.shape))
        tiled = self.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
        return tiled.clone().reshape([count * size for count, size in pairs])

    def repeat_interleave(self, repeats: int, dim: int | None = None) -> Self:
        """A copy in which each entry along `dim` stands `repeats` times in a row."""
        x = self.flatten() if dim is None else self
        axis = axis_of("repeat_interleave", dim or 0, x.ndim)
        repeated = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
        return repeated.clone().flatten(axis, axis + 1)

    def tril(self, diagonal: int = 0) -> Self:
        """Zeros above a diagonal of the last two axes."""
        return self.masked_fill(self._diagonals("tril") > diagonal, False)

    def triu(self, diagonal: int = 0) -> Self:
        """Zeros below a diagonal of the last two axes."""
        return self.masked_fill(self._diagonals("triu") < diagonal, False)

    def _diagonals(self, op: str) -> Self:
        if self.ndim < 2:
            raise ShapeError(f"{op}: expected at least 2 dimensions, got shape {self.shape}")
        xp = backend_of(self._array).xp
        return self._wrap(xp.arange(self.shape[-1]) - xp.arange(self.shape[-2]).reshape(-1, 1))

    # Order

    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Whether every element over `dim` is non-zero."""
        return (self == 0).sum(dim, keepdim) == 0

    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Whether some element over `dim` is non-zero."""
        return (self != 0).sum(dim, keepdim) != 0

    def cumsum(self, dim: int, *, dtype: DType | None = None) -> Self:
        """Running sums along `dim`."""
        x = self._as(dtype).reshape(self.shape or (1,))
        return Cumsum(axis_of("cumsum", dim, self.ndim))(x).reshape(self.shape)

    def _position(self, op: str, dim: int | None, keepdim: bool) -> Self:
        x = self.flatten() if dim is None or not self.ndim else self
        axis = axis_of(op, dim or 0, x.ndim)
        if x.shape[axis] == 0:
            raise ShapeError(f"{op}: cannot reduce an empty axis of shape {self.shape}")
        array = x.detach().to(dtypes.compute_dtype(x.dtype))._array
        found = self._wrap(getattr(backend_of(array).xp, op)(array, axis=axis, keepdims=True))
        if x is not self:
            return found.reshape((1,) * self.ndim if keepdim else ())
        return found if keepdim else found.squeeze(axis)

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Self:
        """The index of the first maximum along `dim`, or in the flattened tensor."""
        return self._position("argmax", dim, keepdim)

    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Self:
        """The index of the first minimum along `dim`, or in the flattened tensor."""
        return self._position("argmin", dim, keepdim)

    def _selected(self, indices: Tensor, dim: int, keepdim: bool = True) -> Selected:
        values = self.gather(dim, indices)
        return Selected(values, indices) if keepdim else Selected(values.squeeze(dim), indices.squeeze(dim))

    def max(self, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
        """The maximum of all; with `dim`, (values, indices) along it; with a tensor, `maximum`."""
        if isinstance(dim, Tensor):
            return self.maximum(dim)
        return self.amax(None, keepdim) if dim is None else self._selected(self.argmax(dim, True), dim, keepdim)

    def min(self, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
        """The minimum of all; with `dim`, (values, indices) along it; with a tensor, `minimum`."""
        if isinstance(dim, Tensor):
            return self.minimum(dim)
        return self.amin(None, keepdim) if dim is None else self._selected(self.argmin(dim, True), dim, keepdim)

    def argsort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Self:
        """The indices that sort along `dim`. The order is always stable."""
        array = self._array.reshape(self.shape or (1,))
        return self._wrap(indexing.argsort(array, axis_of("sort", dim, self.ndim), descending).reshape(self.shape))

    def sort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Selected:
        """(values, indices), sorted along `dim`."""
        return self._selected(self.argsort(dim, descending), dim)

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selected:
        """(values, indices) of the `k` largest or smallest along `dim`, always in order."""
        if not 0 <= k <= self.size(dim):
            raise ShapeError(f"topk: k={k} is out of range for dim {dim} of shape {self.shape}")
        return self._selected(self.argsort(dim, largest).narrow(dim, 0, k).contiguous(), dim)

    # In-place edits

    def copy_(self, src: Any, non_blocking: bool = False) -> Self:
        """Overwrite with `src`, broadcast and converted."""
        return self._edit(COPY, src.to(self) if isinstance(src, Tensor) else src)

    def fill_(self, value: Any) -> Self:
        """Set every element to `value`."""
        return self.copy_(value)

    def zero_(self) -> Self:
        """Set every element to zero."""
        return self.copy_(0)

    def add_(self, other: Any, *, alpha: float = 1) -> Self:
        """Add `alpha * other` in place."""
        return self._edit(ADD, other if alpha == 1 else other * alpha)

    def sub_(self, other: Any, *, alpha: float = 1) -> Self:
        """Subtract `alpha * other` in place."""
        return self._edit(SUB, other if alpha == 1 else other * alpha)

    def mul_(self, other: Any) -> Self:
        """Multiply in place."""
        return self._edit(MUL, other)

    def div_(self, other: Any) -> Self:
        """Divide in place."""
        return self._edit(DIV, other)

    __iadd__, __isub__, __imul__, __itruediv__ = add_, sub_, mul_, div_
    __ipow__, __ifloordiv__, __imod__ = map(_augmented, (operator.pow, operator.floordiv, operator.mod))
    __iand__, __ior__, __ixor__ = map(_augmented, (operator.and_, operator.or_, operator.xor))

    def clamp_(self, min: Any = None, max: Any = None) -> Self:
        """`clamp` in place."""
        return self.copy_(self.clone().clamp(min, max))

    def masked_fill_(self, mask: Tensor, value: Any) -> Self:
        """`masked_fill` in place."""
        return self.copy_(self.masked_fill(mask, value))

    def relu_(self) -> Self:
        """`relu` in place."""
        return ReluFunctor()(self, inplace=True)

    def normal_(self, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Self:
        """Fill from a normal distribution."""
        return self._fill_random("standard_normal", mean, std, generator)

    def uniform_(self, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> Self:
        """Fill uniformly from `a` up to `b`."""
        return self._fill_random("random", a, b - a, generator)

    def _fill_random(self, method: str, shift: float, scale: float, generator: Generator | None) -> Self:
        if not self.is_floating_point():
            raise TypeError(f"random floats cannot fill a tensor of dtype {self.dtype}; use randint")
        # Drawn on the host, so that one seed gives the same numbers on every device.
        sampler = (generator or default_generator)._next_sampler()
        sample = np.asarray(getattr(sampler, method)(self.shape, dtypes.compute_dtype(self.dtype)))
        if method == "random" and self.dtype in dtypes.HALVES:
            np.minimum(sample, 1 - 2.0**-8, out=sample)  # a half must not round up to the open end
        sample *= scale
        sample += shift
        return self.copy_(self._wrap(sample))
