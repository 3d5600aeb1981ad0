"""Sequences of unequal length, under the name by which programs import them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

from ...engine.trees import Tree
from ...runtime.checks import ShapeError
from ...runtime.devices import Device
from ...runtime.dtypes import DType, int64
from ...tensors.creation import arange, as_tensor
from ...tensors.functions import stack
from ...tensors.tensor import Tensor
from ..functional.vectors import pad

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "pad_sequence",
    "unpack_sequence", "unpad_sequence",
]  # fmt: skip


class PackedSequence(NamedTuple):
    """Sequences of unequal length without padding: step 0 of all, longest first, then step 1, and so on."""

    data: Tensor
    #: On the CPU: how many sequences have an entry at each time.
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Device | DType, **kwargs: Tree) -> Self:
        """With the data converted as by `Tensor.to`, and the indices on the same device."""
        data = self.data.to(*args, **kwargs)
        return type(self)(data, self.batch_sizes, *(x if x is None else x.to(data.device) for x in self[2:]))

    def _places(self) -> tuple[Tensor, Tensor]:
        """For each entry of the data, its time and the position of its sequence in the batch."""
        times, ranks = (arange(int(self.batch_sizes[0])) < self.batch_sizes[:, None]).nonzero(as_tuple=True)
        return times, ranks if self.sorted_indices is None else self.sorted_indices[ranks]

    def _with_data_of(self, padded: Tensor) -> Self:
        return self._replace(data=padded[self._places()])


def pack_padded_sequence(
    input: Tensor, lengths: Tensor | Sequence[int], batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Pack padded sequences for an RNN. With `enforce_sorted` they must come in order of decreasing length."""
    padded, lengths = input.transpose(0, 1) if batch_first else input, as_tensor(lengths, dtype=int64, device="cpu")
    if lengths.shape != padded.shape[1:2] or not len(lengths) or lengths.min() < 1 or lengths.max() > len(padded):
        wanted = f"{padded.shape[1]} lengths from 1 to {len(padded)}"
        raise ShapeError(f"pack_padded_sequence: expected {wanted} for shape {input.shape}, got {lengths.tolist()}")
    ordered, order = lengths.sort(descending=True, stable=True)
    if enforce_sorted and (ordered != lengths).any():
        raise RuntimeError(
            "pack_padded_sequence: the lengths must be sorted in decreasing order; pass enforce_sorted=False"
        )
    indices = () if enforce_sorted else (order.to(input.device), order.argsort().to(input.device))
    batch_sizes = (arange(int(ordered[0]))[:, None] < lengths).sum(1)
    return PackedSequence(input, batch_sizes, *indices)._with_data_of(padded)


def pad_packed_sequence(
    sequence: PackedSequence, batch_first: bool = False, padding_value: float = 0.0, total_length: int | None = None
) -> tuple[Tensor, Tensor]:
    """The inverse of `pack_padded_sequence`: the padded sequences in their original order, and their lengths."""
    data, sizes, _, order = sequence
    if total_length is not None and total_length < len(sizes):
        raise ValueError(
            f"pad_packed_sequence: total_length is {total_length}, but a sequence has {len(sizes)} entries"
        )
    padded = data.new_full((total_length or len(sizes), int(sizes[0]), *data.shape[1:]), padding_value)
    padded[sequence._places()] = data
    lengths = (arange(padded.shape[1]) < sizes[:, None]).sum(0)
    return padded.transpose(0, 1) if batch_first else padded, lengths if order is None else lengths[order.cpu()]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    """Tensors of unequal length, packed."""
    return pack_padded_sequence(pad_sequence(sequences), list(map(len, sequences)), enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The inverse of `pack_sequence`."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))


def unpad_sequence(padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False) -> list[Tensor]:
    """The inverse of `pad_sequence`."""
    return [x[:length] for x, length in zip(padded_sequences.unbind(0 if batch_first else 1), lengths, strict=True)]


def pad_sequence(
    sequences: Sequence[Tensor], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Tensors padded to one length and stacked, as (length, batch, ...) or with `batch_first` (batch, length, ...)."""
    if padding_side not in ("left", "right"):
        raise ValueError(f"pad_sequence: padding_side must be 'left' or 'right', not {padding_side!r}")
    longest, side = max(map(len, sequences)), 1 if padding_side == "right" else -1
    padded = [pad(x, (0, 0) * (x.ndim - 1) + (0, longest - len(x))[::side], value=padding_value) for x in sequences]
    return stack(padded, 0 if batch_first else 1)
