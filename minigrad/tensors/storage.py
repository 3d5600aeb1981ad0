"""A tensor's elements: where and in what dtype they are, and how they are made, copied and overwritten."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from .._types import Data, Index
from ..engine.exposure import expose
from ..engine.mode import lifted
from ..engine.op import apply, described
from ..engine.operand import Operand
from ..formula.value import Other
from ..ops.fused import PRIMITIVE_OPS, fused
from ..ops.inplace import edit
from ..ops.shape import Copy, Full, Move, Permute
from ..runtime import cuda, dtypes, naming
from ..runtime.arrays import Array, Shape, dense
from ..runtime.checks import ShapeError, storable
from ..runtime.devices import Device, backend_for
from ..runtime.dtypes import DType, as_dtype
from ..runtime.imports import missing

#: Sizes or axes, given one by one or as one sequence.
Sizes = int | Sequence[int]
# The old values get a gradient of zeros.
_ASSIGN = fused(lambda x, y: x._call("spread", (y.to(x.dtype), x)), "copy")


class Size(tuple[int, ...]):
    """A shape: a tuple that can also count its elements."""

    __slots__ = ()

    def __getitem__(self, key: Index) -> Any:
        return Size(tuple.__getitem__(self, key)) if type(key) is slice else tuple.__getitem__(self, key)

    def numel(self) -> int:
        """The product of the sizes."""
        return math.prod(self)


class MemoryFormat(enum.Enum):
    """The order of the axes in memory. It never changes a value."""

    preserve_format, contiguous_format, channels_last = range(3)


def sizes(shape: Sequence[object], keyword: Sequence[int] | None = None) -> Shape:
    """A shape given as `f(2, 3)`, as `f((2, 3))` or by keyword."""
    if keyword is not None and shape:
        raise TypeError(f"the size is given twice, as {shape} and {keyword}")
    given: Sequence[Any] = shape if keyword is None else [keyword]
    listed = len(given) == 1 and isinstance(given[0], (tuple, list, Sequence))  # the first two are quicker to test
    return tuple(map(operator.index, given[0] if listed else given))


def check_tensors(op: str, **arguments: object) -> None:
    """Refuse the first of the named arguments that is no tensor."""
    for name, value in arguments.items():
        if not isinstance(value, Stored):
            raise TypeError(f"{op}: {name} must be a tensor, not {described(value)}")


def _to_host(data: Data) -> Any:
    if isinstance(data, Stored):
        return data._on_host()
    return [_to_host(item) for item in data] if isinstance(data, list | tuple) else data


def over_array(array: Array) -> Any:
    """A tensor over the memory of a NumPy or CuPy array, whose dtype must be one of ours."""
    as_dtype(array.dtype)
    x = Stored._wrap(array)
    x._memory.exposed = isinstance(array, np.ndarray) and array.flags.writeable
    return x


def from_data(data: Data, dtype: DType | None, device: Device) -> Any:
    """A tensor with a copy of `data`. Python floats make float32; arrays keep their dtype."""
    if cuda.is_array(data):
        data = over_array(data)
    if isinstance(data, Stored):
        return data.detach().to(device=device, dtype=dtype).clone()
    first = data
    while isinstance(first, list | tuple) and first:
        first = first[0]
    array = np.array(_to_host(data) if isinstance(first, Stored) else data, order="C")
    if array.dtype.kind in "OUSc":
        raise TypeError(f"cannot make a tensor from data of dtype {array.dtype}; it takes real numbers")
    if dtype is None:
        from_python = array.dtype == np.float64 and not isinstance(first, np.ndarray | np.generic | Stored)
        dtype = (
            dtypes.float32 if from_python else array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
        )
    elif as_dtype(dtype) in dtypes.INTEGERS and array.size and not isinstance(first, np.ndarray | Stored):
        for extreme in array.min(), array.max():
            storable("tensor", extreme, as_dtype(dtype))
    with np.errstate(all="ignore"):
        x = Stored._wrap(array.astype(as_dtype(dtype) if array.dtype == dtype else lifted(as_dtype(dtype)), copy=False))
    return x if device is None else x.to(device=device)


def filled(size: Sizes, value: Other | None, dtype: DType, device: Device) -> Any:
    """A new tensor full of one value, or with None not set."""
    shape, dtype = sizes([size]), lifted(as_dtype(dtype))
    if min(shape, default=0) < 0:
        raise ShapeError(f"cannot make a tensor of shape {shape}: sizes must not be negative")
    op, value = Full(dense(shape, dtype, backend_for(device))), storable("full", value, dtype)
    if isinstance(value, int | float):
        return op(value)
    return op() if value is None else op().fill_(value)


def from_sizes_or_data(args: Sequence[object], dtype: DType, device: Device) -> Any:
    """What PyTorch's constructors make: an unset tensor for integers or a `Size`, else a copy of the data."""
    if len(args) == 1 and not isinstance(args[0], int | np.integer | Size):
        return from_data(args[0], dtype, device)
    return filled(sizes(args or [0]), None, dtype, device)


class Stored(Operand):
    """The part of `Tensor` that all the others build on."""

    __slots__ = ()

    def _call(self, primitive: str, args: Sequence[Other]) -> Self:
        return apply(PRIMITIVE_OPS[primitive], args)

    @property
    def shape(self) -> Shape:
        """The length of each axis, as a `Size`."""
        return Size(self._layout.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of all the elements."""
        return self._layout.nbytes

    @property
    def device(self) -> naming.device:
        """Where the elements are."""
        return self._backend.device

    @property
    def is_cuda(self) -> bool:
        """Whether the elements are on a GPU."""
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:
        """Whether the elements are in host memory."""
        return not self.is_cuda

    is_sparse = False
    to_sparse = property(lambda self: missing("Tensor", "to_sparse"))

    def is_complex(self) -> bool:
        """False: there are no complex dtypes."""
        return False

    def element_size(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    def is_contiguous(self, memory_format: MemoryFormat | None = None) -> bool:
        """Whether the elements lie in row-major order without gaps."""
        self._refuse_in_formula("a query of the memory layout, such as is_contiguous")
        if memory_format is MemoryFormat.channels_last:
            return self.ndim == 4 and Permute((0, 2, 3, 1))(self).is_contiguous()
        return self._layout.contiguous

    def stride(self, dim: int | None = None) -> Any:
        """The number of elements in memory between neighbours along each dimension, or along `dim`."""
        self._refuse_in_formula("a query of the memory layout, such as stride")
        steps = tuple(step // self.dtype.itemsize for step in self._layout.strides)
        return steps if dim is None else steps[dim]

    def data_ptr(self) -> int:
        """The address of the first element."""
        self._refuse_in_formula("a query of the memory layout, such as data_ptr")
        return self._backend.address(self._exported())

    def _exported(self) -> Array:
        """The array, for another library. That one may edit it unseen, and would not raise what a GPU's checks find."""
        array = self._exposed()
        if isinstance(backend := self._backend, cuda.CudaBackend):
            self._memory.foreign = True
            backend.raise_fault()
        else:
            expose(self._memory, array)
        return array

    def numpy(self, *, force: bool = False) -> np.ndarray:
        """The elements as a NumPy array that shares this memory. `force` also copies from a GPU."""
        if self.is_cuda and not force:
            raise TypeError(f"numpy: the tensor is on {self.device}; call .cpu() first")
        array = self._on_host()
        if not self.is_cuda:
            expose(self._memory, array)
        return array

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self._on_host().tolist()

    # Copies

    def to(
        self,
        *args: Any,
        dtype: Any = None,
        device: Device = None,
        non_blocking: bool = False,
        copy: bool = False,
        memory_format: MemoryFormat | None = None,
    ) -> Self:
        """Convert this tensor to a dtype, move it to a device, or both.

        It takes a dtype, a device, both, or another tensor whose dtype and device to match. Gradients flow through it.

        Returns:
            This tensor itself if nothing changes and `copy` is not set, and otherwise a copy.

        Example:
            >>> mg.tensor([1, 2]).to("cpu", mg.float64)
            tensor([1., 2.], dtype=float64)
        """
        for place, arg in enumerate(args):
            if type(arg) is bool:  # non_blocking, and then copy
                copy = arg if place and type(args[place - 1]) is bool else copy
            elif isinstance(arg, Stored):
                dtype, device = arg.dtype, arg.device
            elif type(arg) in (naming.device, int) or (isinstance(arg, str) and not hasattr(dtypes, arg)):
                device = arg
            else:
                dtype = arg
        result = self
        if device is not None and backend_for(device) is not self._backend:
            result = Move(backend_for(device))(result)
        if dtype is not None and dtype is not self._layout.dtype and (dtype := lifted(as_dtype(dtype))) != self.dtype:
            result = Copy(dtype)(result)
        result = self.clone() if copy and result is self else result
        return result if memory_format is None else result.contiguous(memory_format)

    def type(self, dtype: DType, non_blocking: bool = False) -> Self:
        """`to(dtype)`."""
        return self.to(dtype=dtype)

    def cpu(self) -> Self:
        """This tensor in host memory."""
        return self.to("cpu")

    def cuda(self, device: Device = None, non_blocking: bool = False) -> Self:
        """This tensor on a GPU."""
        return self.to(naming.gpu("cuda", device))

    def pin_memory(self) -> Self:
        """A copy. Transfers to a GPU work from any host memory."""
        return self.clone()

    def clone(self, *, memory_format: MemoryFormat | None = None) -> Self:
        """A contiguous copy, through which gradients flow."""
        return Copy()(self) if memory_format is None else self.clone().contiguous(memory_format)

    def contiguous(self, memory_format: MemoryFormat = MemoryFormat.contiguous_format) -> Self:
        """This tensor if it is contiguous, else a copy that is."""
        if MemoryFormat(memory_format) is MemoryFormat.channels_last and self.ndim == 4:
            return Permute((0, 3, 1, 2))(Permute((0, 2, 3, 1))(self).contiguous())
        return self if memory_format is MemoryFormat.preserve_format or self.is_contiguous() else self.clone()

    def copy_(self, src: Other, non_blocking: bool = False) -> Self:
        """Overwrite with `src`, broadcast and converted."""
        return edit(self, _ASSIGN, src.to(self) if isinstance(src, Stored) else storable("fill", src, self.dtype))

    def fill_(self, value: Other) -> Self:
        """Set every element to `value`."""
        return self.copy_(value)

    def zero_(self) -> Self:
        """Set every element to zero."""
        return self.copy_(0)

    # New tensors, by default with this one's dtype and device

    def _new(
        self, make: Callable[..., Self], dtype: DType | None = None, device: Device = None, requires_grad: bool = False
    ) -> Self:
        x = make(self.dtype if dtype is None else dtype, self.device if device is None else device)
        if requires_grad:
            x.requires_grad = True
        return x._for_each_example(self)

    def _for_each_example(self, like: Stored) -> Self:
        """Under `vmap`, a copy of this new tensor for each example of `like`."""
        return self._batched_like(like).clone() if like._layout.batched else self

    def new_tensor(self, data: Data, **options: Any) -> Self:
        """Like `minigrad.tensor`, but `dtype` and `device` default to this tensor's."""
        return self._new(functools.partial(from_data, data), **options)

    def new_full(self, size: Sequence[int], fill_value: Other | None, **options: Any) -> Self:
        """Like `minigrad.full`, but `dtype` and `device` default to this tensor's."""
        return self._new(functools.partial(filled, size, fill_value), **options)

    def new_empty(self, *shape: Sizes, size: Sequence[int] | None = None, **options: object) -> Self:
        """Like `minigrad.empty`, but `dtype` and `device` default to this tensor's."""
        return self.new_full(sizes(shape, size), None, **options)

    def new_zeros(self, *shape: Sizes, size: Sequence[int] | None = None, **options: object) -> Self:
        """Like `minigrad.zeros`, but `dtype` and `device` default to this tensor's."""
        return self.new_full(sizes(shape, size), 0, **options)

    def new_ones(self, *shape: Sizes, size: Sequence[int] | None = None, **options: object) -> Self:
        """Like `minigrad.ones`, but `dtype` and `device` default to this tensor's."""
        return self.new_full(sizes(shape, size), 1, **options)

    def new(self, *args: object, device: Device = None) -> Self:
        """PyTorch's old constructor: `new_empty` for integers or a `Size`, else `new_tensor`."""
        return self._new(functools.partial(from_sizes_or_data, args), device=device)

    def _constant(self, number: float) -> Self:
        return super()._constant(number) if self._layout.traced else self.new_full(self.shape, number)
