"""The backend that owns the arrays of each device."""

import importlib
from typing import Any

import numpy as np

from .arrays import Array, Backend
from .host import HOST
from .naming import device


def _cuda() -> Any:
    return importlib.import_module(".cuda", __package__)


def backend_for(where: str | device | None) -> Backend:
    """The backend of a named device; None is the CPU."""
    if where is None:
        return HOST
    place = device(where)
    return HOST if place.type == "cpu" else _cuda().backend_for(place.index or 0)


def backend_of(array: Array) -> Backend:
    """The backend that owns `array`."""
    return HOST if isinstance(array, np.ndarray) else _cuda().backend_of(array)


def common_backend(op: str, *arrays: Array) -> Backend:
    """The one backend that owns all of `arrays`."""
    backend = backend_of(arrays[0])
    for array in arrays[1:]:
        other = backend_of(array)
        if other is not backend:
            raise RuntimeError(
                f"{op}: operands are on different devices, {backend.device} and {other.device}; "
                f"move one with .to('{backend.device}')"
            )
    return backend
