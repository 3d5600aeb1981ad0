"""The mode that runs matrix products in lower precision, and its casts.

On a GPU, the first weight that a block uses casts all the weights that it used last time, under one node.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ..engine.mode import mode
from ..engine.node import Edge, Memory
from ..engine.operand import Operand
from ..runtime.arrays import Array
from ..runtime.checks import DTypeError
from ..runtime.dtypes import FLOATS, HALVES, DType, as_dtype, bfloat16, float64
from ..runtime.interrupts import block
from ..runtime.naming import device
from .shape import Copy
from .together import apply_to_each, can_share_launches

_NARROWED = FLOATS - {float64}


@dataclass
class _Cast:
    """A weight as it was when it was cast."""

    array: weakref.ref[Array]
    version: int
    edge: Edge | None
    #: None once the tape has it. Each use gets a cast of its own, so that its gradients are not summed in 16 bits.
    result: Operand | None

    def is_of(self, x: Operand) -> bool:
        return self.array() is x._array and self.version == x._memory.version and self.edge is x._edge


class _Weights:
    """Casts weights on a GPU: with the first, all those that were cast in the same block as it the last time."""

    def __init__(self) -> None:
        self.companions = weakref.WeakKeyDictionary[Memory, weakref.WeakValueDictionary[int, Operand]]()
        self.end_block()

    def end_block(self) -> None:
        self.used = weakref.WeakValueDictionary[int, Operand]()
        self.casts = weakref.WeakKeyDictionary[Memory, _Cast]()

    def _current(self, x: Operand) -> _Cast | None:
        cast = self.casts.get(x._memory)
        return cast if cast is not None and cast.is_of(x) else None

    def cast(self, x: Operand, dtype: DType) -> Operand:
        self.used[id(x)] = x
        if self._current(x) is None:
            others = [each for each in self.companions.get(x._memory, {}).values() if _is_weight(each, dtype)]
            others = [each for each in others if each._backend is x._backend and self._current(each) is None]
            weights = [*(each for each in others if each is not x), x]
            for each, result in zip(weights, apply_to_each(Copy(dtype), [[each] for each in weights])):
                self.casts[each._memory] = _Cast(weakref.ref(each._array), each._memory.version, each._edge, result)
        self.companions[x._memory], cast = self.used, self.casts[x._memory]
        result = cast.result
        if result is not None and result._edge is not None:
            cast.result = None
        return x.to(dtype) if result is None else result


def _is_weight(x: Operand, dtype: DType) -> bool:
    """Whether it is a parameter, or another leaf that requires grad, that needs a cast. No edit of it goes unseen."""
    layout, edge = x._layout, x._edge
    is_leaf = type(x) is not Operand._result_class if edge is None else edge[0].op is None
    is_plain = x._origin is None and not (layout.batched or layout.traced or x._memory.foreign)
    return is_leaf and is_plain and x._backend.shares_launches and layout.dtype != dtype and layout.dtype in _NARROWED


class _Autocast(threading.local):
    def __init__(self) -> None:
        self.dtypes: dict[str, DType | None] = {}  # by device type
        self.weights = defaultdict[tuple[DType, bool], _Weights](_Weights)  # by dtype and grad mode


autocast_state = _Autocast()


@block
def autocast(device_type: str | None = None, dtype: DType = bfloat16, enabled: bool = True) -> Iterator[None]:
    """Run matrix products and attention in half precision, for a `with` block or a decorated function.

    The parameters and their gradients keep their own dtype.

    Args:
        device_type: "cpu" or "cuda". None means both.
        dtype: bfloat16 or float16. With float16, use a `GradScaler` too.
        enabled: False turns autocast off, also inside an outer block.

    Example:
        >>> layer = nn.Linear(4, 2)
        >>> with mg.autocast("cpu", mg.bfloat16):
        ...     y = layer(mg.ones(3, 4))
        >>> print(y.dtype, layer.weight.dtype)
        bfloat16 float32
    """
    if enabled and as_dtype(dtype) not in HALVES:
        raise DTypeError(f"autocast: dtype must be bfloat16 or float16, not {dtype}")
    types = ("cpu", "cuda") if device_type is None else (device(device_type).type,)
    before = autocast_state.dtypes
    autocast_state.dtypes = before | dict.fromkeys(types, as_dtype(dtype) if enabled else None)
    try:
        yield
    finally:
        autocast_state.dtypes = before
        for weights in () if before else autocast_state.weights.values():
            weights.end_block()


def narrowed(x: Operand, dtype: DType) -> Operand:
    """An operand of a product under `autocast`. float64 passes as it is."""
    if _is_weight(x, dtype) and can_share_launches():
        return autocast_state.weights[dtype, mode.recording].cast(x, dtype)
    return x.to(dtype) if x.dtype in _NARROWED else x
