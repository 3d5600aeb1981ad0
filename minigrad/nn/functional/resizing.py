"""Resizing sequences, images and volumes, one axis at a time."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...runtime.checks import ShapeError
from ...runtime.dtypes import int64
from ...tensors.storage import check_tensors
from ...tensors.tensor import Tensor

__all__ = ["interpolate"]


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys's kernel with a = -0.75."""
    near, far = (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far)


#: For each smooth mode: how many neighbours on each side count, and their weight by distance.
_KERNELS: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    **dict.fromkeys(["linear", "bilinear", "trilinear"], (1, lambda distance: 1 - distance)),
    "bicubic": (2, _cubic),
}
_NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """Resize the axes after the batch and the channels to `size`, or by `scale_factor`."""
    check_tensors("interpolate", input=input)
    if mode not in _KERNELS and (mode not in _NEAREST or align_corners is not None):
        raise ValueError(f"interpolate: mode must be one of {[*_KERNELS]}, or without align_corners of {[*_NEAREST]}")
    given, old = scale_factor if size is None else size, input.shape[2:]
    amounts: Any = given if isinstance(given, Sequence) else [given] * len(old)
    if (size is None) == (scale_factor is None) or len(amounts) != len(old) or not old or min(*old, *amounts) <= 0:
        raise ShapeError(f"interpolate: give a positive size or scale_factor for {input.shape}[2:], not {given}")
    x = input if mode in _NEAREST else input._real()._wide()
    for dim, length, amount in zip(range(2, input.ndim), old, amounts):
        new = int(amount) if size is not None else math.floor(length * amount)
        step = length / max(new, 1) if size is not None or recompute_scale_factor or new == length else 1 / amount
        places = np.arange(new)
        if mode in _NEAREST:  # in float32, so that a place on a border goes to the side that it does in PyTorch
            nearest = ((places + _NEAREST[mode]).astype(np.float32) * np.float32(step)).astype(int64)
            x = x.index_select(dim, x.new_tensor(nearest.clip(max=length - 1), dtype=int64))
            continue
        centres = places * ((length - 1) / max(new - 1, 1)) if align_corners else (places + 0.5) * step - 0.5
        (reach, weight), terms = _KERNELS[mode], []
        for neighbours in np.floor(centres).astype(int64) + np.arange(1 - reach, 1 + reach)[:, None]:
            weights = x.new_tensor(weight(abs(centres - neighbours))).view(-1, *[1] * (x.ndim - 1 - dim))
            terms.append(x.index_select(dim, x.new_tensor(neighbours.clip(0, length - 1), dtype=int64)) * weights)
        x = sum(terms[1:], terms[0])
    return x if mode in _NEAREST else x.to(input._real().dtype)
