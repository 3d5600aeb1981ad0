"""The supported dtypes, which are NumPy's own, and PyTorch's rules for mixing them."""

from functools import cache
from types import SimpleNamespace
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
bool_: DType = np.dtype(np.bool_)

HALVES = frozenset({float16, bfloat16})
FLOATS = HALVES | {float32, float64}
INTEGERS = frozenset({uint8, uint16, int8, int16, int32, int64})
SUPPORTED = FLOATS | INTEGERS | {bool_}
OF_NUMBER: dict[type, DType] = {float: float32, int: int64, bool: bool_}

# How much say an operand has in the dtype of a result.
NUMBER, ZERO_DIM, DIMENSIONED = range(3)


def as_dtype(spec: Any) -> DType:
    """The supported dtype that `spec` names."""
    try:
        dtype = np.dtype(spec)
    except TypeError:
        raise TypeError(f"{spec!r} is not a dtype") from None
    if dtype not in SUPPORTED:
        names = ", ".join(sorted(map(str, SUPPORTED)))
        raise TypeError(f"dtype {dtype} is not supported; use one of {names}")
    return dtype


def compute_dtype(dtype: DType) -> DType:
    """The dtype that arithmetic on `dtype` runs in: the halves are only storage."""
    return float32 if dtype in HALVES else dtype


def _category(dtype: DType) -> int:
    return 2 if dtype in FLOATS else int(dtype in INTEGERS)


def finfo(dtype: DType = float32) -> SimpleNamespace:
    """The `bits`, `eps`, `min`, `max`, `tiny` and `resolution` of a float type, as Python numbers."""
    info = ml_dtypes.finfo(dtype)
    limits = {
        name: float(getattr(info, name)) for name in ("eps", "min", "max", "tiny", "smallest_normal", "resolution")
    }
    return SimpleNamespace(bits=info.bits, **limits)


def whole_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest integer between which a dtype holds them all."""
    if dtype in FLOATS:
        return -int(2 / finfo(dtype).eps), int(2 / finfo(dtype).eps)
    return (0, 1) if dtype == bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)


@cache
def promote(*operands: tuple[DType, int]) -> DType:
    """The result dtype for (dtype, say) pairs: floats beat integers, then the greatest say decides."""
    strongest = max((_category(dtype), say) for dtype, say in operands)
    rivals = {dtype for dtype, say in operands if (_category(dtype), say) == strongest}
    if len(rivals) > 1:
        rivals = {compute_dtype(dtype) for dtype in rivals}
    return np.result_type(*rivals)


def promote_types(type1: DType, type2: DType) -> DType:
    """The dtype of the result of an op on tensors of these two dtypes."""
    return promote((as_dtype(type1), DIMENSIONED), (as_dtype(type2), DIMENSIONED))
