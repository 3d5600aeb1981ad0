"""The backend that owns the arrays of each device."""

from collections.abc import Iterable

import numpy as np

from . import cuda
from .arrays import NUMBER_LAYOUTS, Array, Backend, Layout, make_layout
from .host import HOST
from .naming import device

Device = str | int | device | None
#: The index of the GPU that "cuda" means.
current_gpu = [0]


def backend_for(where: Device) -> Backend:
    """The backend of a named device; None is the CPU."""
    if where is None:
        return HOST
    place = device(where)
    return HOST if place.type == "cpu" else cuda.backend_for(current_gpu[0] if place.index is None else place.index)


def backend_of(array: Array) -> Backend:
    """The backend that owns `array`."""
    return HOST if isinstance(array, np.ndarray) else cuda.backend_of(array)


def layout_of(array: Array) -> Layout:
    """The layout of an array or a Python number."""
    if type(array) in NUMBER_LAYOUTS:
        return NUMBER_LAYOUTS[type(array)]
    backend, shape, strides = backend_of(array), array.shape, array.strides
    repeats = 0 in strides and 0 not in shape and any(size > 1 and not step for size, step in zip(shape, strides))
    return make_layout(shape, array.dtype, strides, backend, getattr(array.flags, "writeable", True) and not repeats)


def common_backend(op: str, layouts: Iterable[Layout]) -> Backend:
    """The one backend that owns all the arrays among `layouts`."""
    backends = list(dict.fromkeys(x.backend for x in layouts if x.backend is not None))
    if not backends:
        raise TypeError(f"{op}: at least one operand must be a tensor")
    if len(backends) > 1:
        first, other = (backend.device for backend in backends[:2])
        raise RuntimeError(
            f"{op}: operands are on different devices, {first} and {other}; move one with .to('{first}')"
        )
    return backends[0]
