"""Matrix products, and the mode that runs them in lower precision."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ..backend.arrays import Array
from ..backend.devices import common_backend
from ..backend.dtypes import FLOATS, HALVES, DType, as_dtype, bfloat16, float64
from ..backend.naming import device
from .arithmetic import COPY
from .op import DTypeError, Op, ShapeError, broadcast
from .shape import Reshape, swap_axes, unbroadcast


class _Autocast(threading.local):
    def __init__(self) -> None:
        self.dtypes: dict[str, DType | None] = {}  # by device type


autocast_state = _Autocast()


@contextmanager
def autocast(device_type: str | None = None, dtype: DType = bfloat16, enabled: bool = True) -> Iterator[None]:
    """Run matrix products and attention in `dtype`, on one type of device or on all. Weights stay as they are."""
    if enabled and as_dtype(dtype) not in HALVES:
        raise DTypeError(f"autocast: dtype must be bfloat16 or float16, not {dtype}")
    types = ("cpu", "cuda") if device_type is None else (device(device_type).type,)
    before = autocast_state.dtypes
    autocast_state.dtypes = before | dict.fromkeys(types, as_dtype(dtype) if enabled else None)
    try:
        yield
    finally:
        autocast_state.dtypes = before


def autocasted(*tensors: Any) -> Sequence[Any]:
    """The operands of a product, in the dtype that `autocast` asks for. None and float64 pass as they are."""
    if not autocast_state.dtypes or not hasattr(tensors[0], "requires_grad"):
        return tensors
    dtype = autocast_state.dtypes.get(tensors[0].device.type)
    return [x if dtype is None or x is None or x.dtype not in FLOATS - {float64} else x.to(dtype) for x in tensors]


def check_same_dtype(op: str, *arrays: Array) -> None:
    """Products do not promote: a stray float64 operand would halve their speed unnoticed."""
    if any(x.dtype != arrays[0].dtype for x in arrays):
        dtypes = " and ".join(str(x.dtype) for x in arrays)
        raise DTypeError(f"{op}: operands must have one dtype, got {dtypes}; convert with .to(dtype)")


def _rows(x: Any) -> Any:
    return x if x.ndim == 2 else Reshape((math.prod(x.shape[:-1]), x.shape[-1]))(x)


class Matmul(Op):
    """The product of two matrices, or of broadcast batches of them."""

    def forward(self, a: Array, b: Array) -> Array:
        backend = common_backend("matmul", a, b)
        check_same_dtype("matmul", a, b)
        self.shapes = a.shape, b.shape
        batch, xp = broadcast("matmul (batch axes)", a.shape[:-2], b.shape[:-2]), backend.xp
        out = xp.empty((*batch, a.shape[-2], b.shape[-1]), a.dtype)
        a, b = (x if x.shape[:-2] == batch else xp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
        backend.matmul(a, b, out)
        return out

    def keeps(self, needs: tuple[bool, ...]) -> Sequence[int]:
        return [1 - position for position in (0, 1) if needs[position]]

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        return [
            unbroadcast(Matmul()(grad, swap_axes(kept[1])), self.shapes[0]) if needs[0] else None,
            unbroadcast(Matmul()(swap_axes(kept[0]), grad), self.shapes[1]) if needs[1] else None,
        ]


def matmul(a: Any, b: Any) -> Any:
    """`a @ b` by NumPy's rules for vectors and batches."""
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ShapeError(f"matmul: shapes {a.shape} and {b.shape} cannot be multiplied")
    a, b = autocasted(a, b)
    if a.ndim >= 2 and b.ndim >= 2 and (a.ndim == 2 or b.ndim > 2):
        return Matmul()(a, b)
    if b.ndim > 2:
        return Reshape(b.shape[:-2] + b.shape[-1:])(Matmul()(_rows(a), b))
    # One large product is faster than a batch of small ones.
    return Reshape(a.shape[:-1] + b.shape[1:])(Matmul()(_rows(a), b if b.ndim == 2 else Reshape((*b.shape, 1))(b)))


class Linear(Op):
    """x · weightᵀ + bias; the bias may be left out."""

    def forward(self, x: Array, weight: Array, *bias: Array) -> Array:
        backend = common_backend("linear", x, weight, *bias)
        check_same_dtype("linear", x, weight, *bias)
        if weight.ndim != 2 or x.shape[-1:] != weight.shape[1:]:
            raise ShapeError(f"linear: input of shape {x.shape} does not fit weight of shape {weight.shape}")
        if bias and bias[0].shape != weight.shape[:1]:
            raise ShapeError(f"linear: bias of shape {bias[0].shape} does not fit weight of shape {weight.shape}")
        self.source = x.shape
        out = backend.xp.empty(x.shape[:-1] + weight.shape[:1], x.dtype)
        if bias:
            COPY._update(1, out, *bias)  # BLAS would otherwise spend this pass on writing zeros
        backend.matmul(_rows(x), weight.T, _rows(out), accumulate=bool(bias))
        return out

    keeps = Matmul.keeps

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        grad = _rows(grad)
        return [
            Reshape(self.source)(Matmul()(grad, kept[1])) if needs[0] else None,
            Matmul()(swap_axes(grad), _rows(kept[0])) if needs[1] else None,
            *(unbroadcast(grad, grad.shape[1:]) if need else None for need in needs[2:]),
        ]
