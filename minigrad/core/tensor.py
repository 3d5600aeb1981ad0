"""The tensor: short methods that apply ops. Its arithmetic is `Value`'s, and its place on the tape `Operand`'s."""

from __future__ import annotations

import copy
import math
import operator
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple, Never, Self, overload

import numpy as np

from .. import tape
from ..backend import dlpack, dtypes, naming
from ..backend.arrays import Shape, dense
from ..backend.checks import Dims, DTypeError, ShapeError, axes_of, axis_of, storable
from ..backend.devices import Device, backend_for
from ..backend.dtypes import DType, as_dtype
from ..backend.random import Generator
from ..formula.value import Other
from ..ops import activations, indexing, layers, reductions, sampling
from ..ops.fused import PRIMITIVE_OPS, fused
from ..ops.indexing import Put, Slice, Take
from ..ops.inplace import edit
from ..ops.matmul import matmul
from ..ops.op import apply, described
from ..ops.operand import Operand
from ..ops.piecewise import HardshrinkFunctor, RoundFunctor
from ..ops.reductions import Argsort, Cumsum, Position, along, count_over, over, reduce
from ..ops.shape import Copy, Expand, Full, Move, Permute, Split, reshape, summing, swap_axes

#: Sizes or axes, given one by one or as one sequence.
Sizes = int | Sequence[int]
# The old values get a gradient of zeros.
_ASSIGN = fused(lambda x, y: x._call("spread", (y.to(x.dtype), x)), "copy")


class Selected(NamedTuple):
    """What `max`, `min`, `sort` and `topk` return."""

    values: Tensor
    indices: Tensor


def sizes(shape: Sequence[Any], keyword: Sequence[int] | None = None) -> Shape:
    """A shape given as `f(2, 3)`, as `f((2, 3))` or by keyword."""
    if keyword is not None and shape:
        raise TypeError(f"the size is given twice, as {shape} and {keyword}")
    given: Sequence[Any] = shape if keyword is None else [keyword]
    return tuple(map(operator.index, given[0] if len(given) == 1 and isinstance(given[0], Sequence) else given))


def check_tensors(op: str, **arguments: object) -> None:
    """Refuse the first of the named arguments that is no tensor."""
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, not {described(value)}")


def _to_host(data: Any) -> Any:
    if isinstance(data, Tensor):
        return data.detach().cpu().numpy()
    return [_to_host(item) for item in data] if isinstance(data, list | tuple) else data


def from_data(data: Any, dtype: DType | None, device: Device) -> Tensor:
    """A tensor with a copy of `data`. Python floats make float32; arrays keep their dtype."""
    if isinstance(data, Tensor):
        return data.detach().to(device=device, dtype=dtype).clone()
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    array = np.array(_to_host(data) if isinstance(first, Tensor) else data, order="C")
    if array.dtype.kind in "OUSc":
        raise TypeError(f"cannot make a tensor from data of dtype {array.dtype}; it takes real numbers")
    if dtype is None:
        from_python = array.dtype == np.float64 and not isinstance(first, np.ndarray | np.generic | Tensor)
        dtype = (
            dtypes.float32 if from_python else array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        )
    elif as_dtype(dtype) in dtypes.INTEGERS and array.size and not isinstance(first, np.ndarray | Tensor):
        for extreme in array.min(), array.max():
            storable("tensor", extreme, as_dtype(dtype))
    with np.errstate(all="ignore"):
        return Tensor._wrap(backend_for(device).from_host(array.astype(as_dtype(dtype), copy=False)))


def _augmented(compute: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The method for an operator such as `|=`, which must edit its operand and not merely rename it."""

    def method(self: Tensor, other: Any) -> Tensor:
        result = compute(self.clone(), other)
        if result.is_floating_point() and not self.is_floating_point():
            raise DTypeError(f"in-place {compute.__name__}: a {result.dtype} result does not fit a {self.dtype} tensor")
        return self.copy_(result)

    return method


class Tensor(Operand):
    """An array on a device, whose ops the tape can record. `Tensor(data)` is `minigrad.tensor(data)`."""

    __slots__ = ()

    def __init__(
        self, data: Any, *more: Never, dtype: DType | None = None, device: Device = None, requires_grad: bool = False
    ) -> None:
        if more:
            raise TypeError(f"Tensor takes data, not sizes; use minigrad.empty{(data, *more)}")
        self._share(from_data(data, dtype, device))
        self._edge = self._grad = self._origin = None
        if dtype is None and not self.is_floating_point() and not isinstance(data, Tensor):
            warnings.warn(
                f"Tensor(data) makes {self.dtype} data here, where PyTorch takes integers as sizes or makes float32; "
                "say which you mean with minigrad.empty(sizes) or minigrad.tensor(data, dtype)",
                stacklevel=2,
            )
        if requires_grad:
            self.requires_grad = True

    @property
    def device(self) -> naming.device:
        """Where the elements are."""
        return self._backend.device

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
        for x in (self, other):
            x._refuse_in_formula("assigning .data")
        if (other.shape, other.dtype, other.device) != (self.shape, self.dtype, self.device):
            # Graphs recorded so far would deliver gradients that no longer fit.
            wanted, self._edge, self._grad, self._origin = self.requires_grad, None, None, None
            self._share(other)
            self.requires_grad = wanted and other.is_floating_point()
        self._share(other)
        self._origin = None

    # Gradients

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated, or None."""
        if self._grad is None:
            self._refuse_in_formula(".grad")
        return self._grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            tape.check_gradient("assigning .grad", grad, self._layout)
        self._grad = grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Set `requires_grad` and return this tensor."""
        self.requires_grad = requires_grad
        return self

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Sequence[Tensor] | Tensor | None = None,
    ) -> None:
        """Add this tensor's gradient to `.grad` of every leaf that it depends on, or only of `inputs`."""
        tape.accumulate(
            [self], [gradient], retain_graph, create_graph, [inputs] if isinstance(inputs, Tensor) else inputs
        )

    def retain_grad(self) -> None:
        """Have `backward` fill `.grad` although this tensor is no leaf."""
        tape.retain_grad(self)

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> tape.Handle:
        """Call `hook(grad)` when this tensor's gradient is known. If it returns a tensor, that is used instead."""
        return tape.add_hook(self, hook)

    # Maths that is more than a primitive

    def _call(self, primitive: str, args: Sequence[Other]) -> Self:
        return apply(PRIMITIVE_OPS[primitive], args)

    def _reduce(self, name: str, dim: Dims, keepdim: bool) -> Self:
        dim = tuple(dim) if isinstance(dim, list) else dim
        if name == "sum" and not self._layout.traced:
            return apply(summing(name, self._layout.shape, dim, keepdim), (self,))
        return reduce(name, self, dim, keepdim)

    def matmul(self, other: Tensor) -> Self:
        """The matrix product, with NumPy's rules for vectors and batches."""
        return matmul(self, other)

    __matmul__ = matmul

    def relu(self) -> Self:
        """max(x, 0)."""
        return activations.relu(self)

    def sigmoid(self) -> Self:
        """1 / (1 + exp(-x))."""
        return activations.sigmoid(self)

    def hardshrink(self, lambd: float = 0.5) -> Self:
        """x where |x| is above `lambd`, else 0."""
        return HardshrinkFunctor(lambd)(self)

    def round(self, decimals: int = 0) -> Self:
        """x rounded to `decimals` places, ties to even."""
        return RoundFunctor(decimals)(self)

    def _as_float(self, op: str, dtype: DType | None) -> Self:
        if dtype is not None and as_dtype(dtype) not in dtypes.FLOATS:
            raise DTypeError(f"{op}: dtype must be a floating-point type, not {dtype}")
        return self._as(dtype)

    def softmax(self, dim: int, dtype: DType | None = None) -> Self:
        """exp x over its sum along `dim`."""
        return along(layers.softmax, self._as_float("softmax", dtype), dim)

    def log_softmax(self, dim: int, dtype: DType | None = None) -> Self:
        """The logarithm of `softmax`, without its underflow."""
        return along(layers.log_softmax, self._as_float("log_softmax", dtype), dim)

    def logsumexp(self, dim: int | Sequence[int], keepdim: bool = False) -> Self:
        """ln of the sum of exp x over `dim`, without overflow."""
        return over(layers.logsumexp, self, dim, keepdim)

    def _freedom(self, dim: Dims, unbiased: bool, correction: float | None) -> float:
        return float(max(count_over("var", self, dim) - (unbiased if correction is None else correction), 0))

    def var(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> Self:
        """The variance over `dim`, divided by the count less `correction` (by default 1)."""
        if isinstance(dim, bool):
            return self.var(None, dim, keepdim, correction=correction)
        freedom = self._freedom(dim, unbiased, correction)
        return over(reductions.var, self, dim, keepdim, freedom, 0.5 ** int(freedom).bit_length())

    def std(
        self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: float | None = None
    ) -> Self:
        """The square root of `var`."""
        if isinstance(dim, bool):
            return self.std(None, dim, keepdim, correction=correction)
        return over(reductions.std, self, dim, keepdim, self._freedom(dim, unbiased, correction))

    def norm(
        self, p: float | str | None = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
    ) -> Self:
        """The p-norm over `dim`. "fro" is 2."""
        if isinstance(p, str) and p != "fro":
            raise ValueError(f"norm: p must be a number or 'fro', not {p!r}; there are no matrix decompositions")
        op = reductions.norm(2.0 if p is None or p == "fro" else float(p))
        return over(op, self._as_float("norm", dtype), dim, keepdim)

    def isclose(self, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Self:
        """Where |self - other| <= atol + rtol · |other|."""
        check_tensors("isclose", other=other)
        a, b = self.detach().double(), other.detach().double()
        close = (a == b) | (b.isfinite() & ((a - b).abs() <= atol + rtol * b.abs()))
        return close | (a.isnan() & b.isnan()) if equal_nan else close

    def allclose(self, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
        """Whether `isclose` holds everywhere."""
        return bool(self.isclose(other, rtol, atol, equal_nan).all())

    def equal(self, other: Tensor) -> bool:
        """Whether two tensors have the same shape and elements."""
        return self.shape == other.shape and bool((self == other).all())

    # Leaving minigrad

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The elements as a NumPy array that shares this memory. `force` also copies from a GPU."""
        if self.is_cuda and not force:
            raise TypeError(f"numpy: the tensor is on {self.device}; call .cpu() first")
        return self._on_host()

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self._on_host().tolist()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **kwargs: Any) -> Any:
        self._refuse_in_formula("DLPack")
        return dlpack.export(self._exposed(), **kwargs)

    def __dlpack_device__(self) -> Any:
        self._refuse_in_formula("DLPack")
        return self._array.__dlpack_device__()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        if not self._layout.traced and (self.is_floating_point() or self.numel() != 1):
            raise TypeError(f"only one integer can be an index, not {self.dtype} of shape {self.shape}")
        return int(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec or not self.ndim else repr(self)

    def __repr__(self) -> str:
        if self._layout.traced:
            return f"tensor(<traced>, shape={self.shape}, dtype={self.dtype})"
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
        array = state["array"]
        Tensor.__init__(self, array, dtype=array.dtype, device=state["device"], requires_grad=state["requires_grad"])
        self._grad = copy.deepcopy(state["grad"])
        self.__dict__.update(state["attributes"])

    # Copies

    def to(
        self, *args: Any, dtype: Any = None, device: Device = None, non_blocking: bool = False, copy: bool = False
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
        if device is not None and backend_for(device) is not self._backend:
            result = Move(backend_for(device))(result)
        if dtype is not None and as_dtype(dtype) != self.dtype:
            result = Copy(as_dtype(dtype))(result)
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
        return Copy()(self)

    def is_contiguous(self) -> bool:
        """Whether the elements lie in row-major order without gaps."""
        self._refuse_in_formula("a question about memory, such as is_contiguous")
        return self._layout.contiguous

    def contiguous(self) -> Self:
        """This tensor if it is contiguous, else a copy that is."""
        return self if self.is_contiguous() else self.clone()

    def new_full(
        self, size: Sequence[int], fill_value: float, *, dtype: DType | None = None, device: Device = None
    ) -> Self:
        """A tensor filled with one value, by default with this one's dtype and device."""
        return filled(
            size, fill_value, self.dtype if dtype is None else dtype, self.device if device is None else device
        )

    def new_zeros(self, *size: Sizes, **options: Any) -> Self:
        """`new_full` with 0."""
        return self.new_full(sizes(size), 0, **options)

    def new_ones(self, *size: Sizes, **options: Any) -> Self:
        """`new_full` with 1."""
        return self.new_full(sizes(size), 1, **options)

    def _constant(self, number: float) -> Self:
        return super()._constant(number) if self._layout.traced else self.new_full(self.shape, number)

    # Views

    def reshape(self, *shape: Sizes) -> Self:
        """The elements in another shape, as a view where possible. One size may be -1."""
        return reshape(self, sizes(shape))

    def view(self, *shape: Sizes) -> Self:
        """`reshape`, but an error where that would copy."""
        return reshape(self, sizes(shape), must_view=True)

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
        axes = () if dim in ((), []) else axes_of("squeeze", dim, self.ndim)
        return self.reshape([size for axis, size in enumerate(self.shape) if size != 1 or axis not in axes])

    def unsqueeze(self, dim: int) -> Self:
        """A view with a new axis of length one."""
        axis = axis_of("unsqueeze", dim, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def permute(self, *dims: Sizes) -> Self:
        """A view with the axes in the order `dims`."""
        axes = tuple([axis_of("permute", dim, self.ndim) for dim in sizes(dims)])
        if sorted(axes) != list(range(self.ndim)):
            raise ShapeError(f"permute: dims {sizes(dims)} are not an order of the axes of shape {self.shape}")
        return Permute(axes)(self)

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

    def expand(self, *shape: Sizes) -> Self:
        """A read-only view that repeats axes of length one. A size of -1 keeps an axis."""
        wanted = sizes(shape)
        own = (-1,) * (len(wanted) - self.ndim) + self.shape
        full = tuple(old if new == -1 else new for old, new in zip(own, wanted))
        if len(own) != len(full) or any(new < 0 or abs(old) not in (1, new) for old, new in zip(own, full)):
            raise ShapeError(f"expand: cannot expand shape {self.shape} to {wanted}")
        return Expand(full)(self)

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
        if not self.ndim or sum(split_size) != self.size(dim) or min(split_size, default=0) < 0:
            raise ShapeError(f"split: sizes {list(split_size)} do not add up to dim {dim} of shape {self.shape}")
        return Split(axis_of("split", dim, self.ndim), sizes([split_size]))(self)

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

    def _parse(self, key: Any) -> tuple[Self, dict[int, Operand]]:
        """The view that a key's basic part selects, and the index tensors for its axes."""
        self._refuse_in_formula("indexing")
        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, list | tuple | range | np.ndarray | bool):
                part = from_data(part, None if np.size(part) else dtypes.int64, None)
            # One integer is read as a Python number, so it may stay where it is.
            moves = isinstance(part, Tensor) and not part.is_cuda and (part.ndim or part.dtype == dtypes.bool_)
            parts.append(part.to(self.device) if moves else part)
        basic, indices = indexing.parse_key(parts, self.shape)
        return self if indices and all(part == indexing.ALL for part in basic) else Slice(basic)(self), indices

    def __getitem__(self, key: Any) -> Self:
        view, indices = self._parse(key)
        return Take(tuple(indices))(view, *indices.values()) if indices else view

    def __setitem__(self, key: Any, value: Any) -> None:
        is_number = isinstance(value, int | float | np.generic)
        if is_number and isinstance(key, Tensor) and key.dtype == dtypes.bool_ and key.shape == self.shape:
            self.masked_fill_(key.to(self.device), value)  # needs no count of the mask, so no wait for a GPU
            return
        view, indices = self._parse(key)
        if not isinstance(value, Tensor):
            value = storable("assignment", value, self.dtype)
            value = value if is_number and not indices else Tensor(value, dtype=self.dtype, device=self.device)
        if indices:
            edit(view, Put(tuple(indices)), value.to(self), *indices.values())
        elif is_number or any(size != 1 for size in value.shape[: max(value.ndim - view.ndim, 0)]):
            view.copy_(value)
        else:
            view.copy_(value if value.ndim <= view.ndim else value.reshape(value.shape[value.ndim - view.ndim :]))

    def gather(self, dim: int, index: Tensor) -> Self:
        """The elements that `index` picks along `dim`, in the shape of `index`."""
        check_tensors("gather", index=index)
        if not self.ndim or (self.ndim == 1 and not index.ndim):
            return self.reshape(-1).gather(dim, index.reshape(index.shape or (1,))).reshape(index.shape)
        grids = indexing.along_axis("gather", self.shape, axis_of("gather", dim, self.ndim), index)
        return Take(tuple(range(self.ndim)), "gather")(self, *grids)

    def index_select(self, dim: int, index: Tensor) -> Self:
        """The entries along `dim` that the vector `index` lists."""
        check_tensors("index_select", index=index)
        if not self.ndim:
            return self.reshape(1).index_select(dim, index).reshape(())
        return Take((axis_of("index_select", dim, self.ndim),), "index_select")(self, index.flatten())

    def scatter_(self, dim: int, index: Tensor, src: Tensor | float) -> Self:
        """Write `src`, a tensor or a number, at the places that `gather` would read."""
        check_tensors("scatter", index=index)
        x, places = self if self.ndim else self.view(1), index if index.ndim or self.ndim > 1 else index.reshape(1)
        grids = indexing.along_axis("scatter", x.shape, axis_of("scatter", dim, self.ndim), places)
        if isinstance(src, Tensor):
            values = src.reshape(src.shape or (1,))[tuple(map(slice, places.shape))].to(self)
        else:
            values = self.new_full((), src)
        edit(x, Put(tuple(range(x.ndim)), "scatter"), values, *grids)
        return self

    def scatter(self, dim: int, index: Tensor, src: Tensor | float) -> Self:
        """`scatter_` on a copy."""
        return self.clone().scatter_(dim, index, src)

    def flip(self, *listed: Sizes, dims: Sequence[int] | None = None) -> Self:
        """A copy with the axes `dims` reversed."""
        axes = (dims := sizes(listed, dims)) and axes_of("flip", dims, self.ndim)
        return self[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(self.ndim))].clone()

    def repeat(self, *repeats: Sizes) -> Self:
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

    def _diagonals(self, op: str) -> Operand:
        if self.ndim < 2:
            raise ShapeError(f"{op}: expected at least 2 dimensions, got shape {self.shape}")
        self._refuse_in_formula(op)
        return indexing.positions_along(self, -1) - indexing.positions_along(self, -2)

    # Order

    def all(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Whether every element over `dim` is non-zero."""
        return self != 0 if dim in ((), []) else (self == 0).sum(dim, keepdim) == 0

    def any(self, dim: Dims = None, keepdim: bool = False) -> Self:
        """Whether some element over `dim` is non-zero."""
        return self != 0 if dim in ((), []) else (self != 0).sum(dim, keepdim) != 0

    def cumsum(self, dim: int, *, dtype: DType | None = None) -> Self:
        """Running sums along `dim`."""
        x = self._as(dtype).reshape(self.shape or (1,))
        return Cumsum(axis_of("cumsum", dim, self.ndim))(x).reshape(self.shape)._as(dtype)

    def _position(self, op: str, dim: int | None, keepdim: bool) -> Self:
        x = self.flatten() if dim is None or not self.ndim else self
        axis = axis_of(op, dim or 0, x.ndim)
        found = Position(op, axis)(x)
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

    @overload
    def max(self, dim: int, keepdim: bool = False) -> Selected: ...
    @overload
    def max(self, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...
    def max(self, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | Selected:
        """The maximum of all; with `dim`, (values, indices) along it; with a tensor, `maximum`."""
        if isinstance(dim, Tensor):
            return self.maximum(dim)
        return self.amax(None, keepdim) if dim is None else self._selected(self.argmax(dim, True), dim, keepdim)

    @overload
    def min(self, dim: int, keepdim: bool = False) -> Selected: ...
    @overload
    def min(self, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...
    def min(self, dim: int | Tensor | None = None, keepdim: bool = False) -> Tensor | Selected:
        """The minimum of all; with `dim`, (values, indices) along it; with a tensor, `minimum`."""
        if isinstance(dim, Tensor):
            return self.minimum(dim)
        return self.amin(None, keepdim) if dim is None else self._selected(self.argmin(dim, True), dim, keepdim)

    def argsort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Self:
        """The indices that sort along `dim`. The order is always stable."""
        return self._order(dim, descending, self.size(dim))

    def _order(self, dim: int, descending: bool, count: int) -> Self:
        order = along(Argsort(descending, count), self if self.ndim else self.view(1), dim)
        return order if self.ndim else order.view(())

    def sort(self, dim: int = -1, descending: bool = False, stable: bool = True) -> Selected:
        """(values, indices), sorted along `dim`."""
        return self._selected(self.argsort(dim, descending), dim)

    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Selected:
        """(values, indices) of the `k` largest or smallest along `dim`, always in order."""
        if not 0 <= k <= self.size(dim):
            raise ShapeError(f"topk: k={k} is out of range for dim {dim} of shape {self.shape}")
        return self._selected(self._order(dim, largest, k if self.ndim else 1), dim)

    # In-place edits

    def copy_(self, src: Other, non_blocking: bool = False) -> Self:
        """Overwrite with `src`, broadcast and converted."""
        return edit(self, _ASSIGN, src.to(self) if isinstance(src, Tensor) else storable("fill", src, self.dtype))

    def fill_(self, value: Other) -> Self:
        """Set every element to `value`."""
        return self.copy_(value)

    def zero_(self) -> Self:
        """Set every element to zero."""
        return self.copy_(0)

    def add_(self, other: Other, *, alpha: float = 1) -> Self:
        """Add `alpha * other` in place."""
        if alpha == 1:
            return edit(self, PRIMITIVE_OPS["add"], other)
        return edit(self, PRIMITIVE_OPS["addcmul"], other, 1, alpha)

    def sub_(self, other: Other, *, alpha: float = 1) -> Self:
        """Subtract `alpha * other` in place."""
        return edit(self, PRIMITIVE_OPS["sub"], other) if alpha == 1 else self.add_(other, alpha=-alpha)

    def mul_(self, other: Other) -> Self:
        """Multiply in place."""
        return edit(self, PRIMITIVE_OPS["mul"], other)

    def div_(self, other: Other) -> Self:
        """Divide in place."""
        return edit(self, PRIMITIVE_OPS["div"], other)

    __iadd__, __isub__, __imul__, __itruediv__ = add_, sub_, mul_, div_
    __ipow__, __ifloordiv__, __imod__ = map(_augmented, (operator.pow, operator.floordiv, operator.mod))
    __iand__, __ior__, __ixor__ = map(_augmented, (operator.and_, operator.or_, operator.xor))

    def clamp_(self, min: Other | None = None, max: Other | None = None) -> Self:
        """`clamp` in place."""
        return self.copy_(self.clone().clamp(min, max))

    def masked_fill_(self, mask: Tensor, value: Other) -> Self:
        """`masked_fill` in place."""
        return self.copy_(self.masked_fill(mask, value))

    def relu_(self) -> Self:
        """`relu` in place."""
        return activations.relu(self, inplace=True)

    def normal_(self, mean: float = 0.0, std: float = 1.0, *, generator: Generator | None = None) -> Self:
        """Fill from a normal distribution."""
        if not std >= 0:
            raise ValueError(f"normal_: std must not be negative, not {std}")
        return self._fill_random(sampling.normal, generator, float(mean), float(std))

    def uniform_(self, a: float = 0.0, b: float = 1.0, *, generator: Generator | None = None) -> Self:
        """Fill uniformly from `a` up to but without `b`."""
        if self.is_floating_point() and not max(abs(a), abs(b)) <= dtypes.finfo(self.dtype).max:
            raise ValueError(f"uniform_: the range from {a} to {b} does not fit {self.dtype}")
        bounds = sampling.stored_range(float(a), float(b), self.dtype) if self.is_floating_point() else ()
        return self._fill_random(sampling.uniform, generator, float(a), float(b), *bounds)

    def _fill_random(self, fill: Callable[..., None], generator: Generator | None, *parameters: float) -> Self:
        if not self.is_floating_point():
            raise TypeError(f"random floats cannot fill a tensor of dtype {self.dtype}; use randint")
        return self.copy_(sampling.draw(fill, self.shape, dtypes.compute_dtype(self.dtype), generator, *parameters))


Operand._result_class = Tensor
# The first release pickled a method such as `Tensor.tanh` by the base class that had it.
for _module, _name in {"ops.value": "Value", "core.tracked": "Tracked"}.items():
    vars(sys.modules.setdefault(f"minigrad.{_module}", ModuleType(f"minigrad.{_module}")))[_name] = Tensor


def filled(size: Sizes, value: Other | None, dtype: DType, device: Device) -> Any:
    """A new tensor full of one value, or with None not set."""
    shape, dtype = sizes([size]), as_dtype(dtype)
    if min(shape, default=0) < 0:
        raise ShapeError(f"cannot make a tensor of shape {shape}: sizes must not be negative")
    op, value = Full(dense(shape, dtype, backend_for(device))), storable("full", value, dtype)
    if isinstance(value, int | float):
        return op(value)
    return op() if value is None else op().fill_(value)
