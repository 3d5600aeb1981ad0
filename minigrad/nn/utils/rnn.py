"""Sequences of unequal length, under the name by which programs import them."""

from collections.abc import Sequence

from ...tensors.functions import stack
from ...tensors.tensor import Tensor
from ..functional.vectors import pad

__all__ = ["pad_sequence"]


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Tensors padded to one length and stacked, as (length, batch, ...) or with `batch_first` (batch, length, ...)."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side must be 'left' or 'right', not {padding_side!r}")
    longest, side = max(map(len, sequences)), 1 if padding_side == "right" else -1
    padded = [pad(x, (0, 0) * (x.ndim - 1) + (0, longest - len(x))[::side], value=padding_value) for x in sequences]
    return stack(padded, 0 if batch_first else 1)
