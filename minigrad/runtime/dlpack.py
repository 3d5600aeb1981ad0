"""DLPack for NumPy arrays of bfloat16, which NumPy itself refuses. They travel through it as 16-bit integers."""

import ctypes
from typing import Any

import numpy as np

from . import cuda
from .dtypes import bfloat16

_UNSIGNED, _BFLOAT = 1, 4
# Where the type code lies in the structure that a capsule of each name points at: see dlpack.h.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


def _type_code(capsule: object) -> ctypes.c_uint8:
    api, function = ctypes.pythonapi, ctypes.PYFUNCTYPE
    name = function(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    address = function(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))(capsule, name)
    return ctypes.c_uint8.from_address(address + _CODE_OFFSETS[name])


def export(array: Any, **options: Any) -> object:
    """The capsule for an array on any device."""
    if cuda.is_array(array):
        with cuda.backend_of(array).current:  # CuPy makes the consumer wait for the current GPU's stream
            return array.__dlpack__(**options)
    if array.dtype != bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _AsIntegers:
    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        if (code := _type_code(capsule)).value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        return capsule


def to_numpy(source: object) -> np.ndarray:
    """A NumPy array over another library's host memory."""
    array = np.from_dlpack(integers := _AsIntegers(source))
    return array.view(bfloat16) if integers.is_bfloat else array
