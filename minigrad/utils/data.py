"""Datasets, and a loader that batches them in this process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ..backend.random import Generator
from ..core.creation import randperm
from ..core.functions import stack
from ..core.tensor import Tensor

__all__ = ["DataLoader", "Dataset", "TensorDataset", "default_collate"]

_Sample = TypeVar("_Sample", covariant=True)


class Dataset(Generic[_Sample]):
    """Samples by number. Define `__getitem__` and `__len__`."""

    def __getitem__(self, index: int) -> _Sample:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """Sample i is entry i of each tensor."""

    def __init__(self, *tensors: Tensor) -> None:
        if len({len(x) for x in tensors}) != 1:
            raise ValueError(f"TensorDataset: expected tensors of one length, got {[len(x) for x in tensors]}")
        self.tensors = tensors

    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        return tuple(x[index] for x in self.tensors)

    def __len__(self) -> int:
        return len(self.tensors[0])


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers, also inside tuples, lists and dicts. Strings stay a list."""
    first = batch[0]
    if isinstance(first, Tensor | np.ndarray):
        return stack([x if isinstance(x, Tensor) else Tensor(x) for x in batch])
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, int | float | np.generic):
        return Tensor(list(batch))
    if isinstance(first, Mapping):
        return {key: default_collate([sample[key] for sample in batch]) for key in first}
    if not isinstance(first, Sequence) or len({len(sample) for sample in batch}) > 1:
        raise TypeError(f"cannot batch samples of type {type(first).__name__} or of unequal length; pass collate_fn")
    fields = [default_collate(field) for field in zip(*batch)]
    return type(first)(*fields) if hasattr(first, "_fields") else fields


class DataLoader:
    """Iterates over a dataset in batches, with `shuffle` in a new order each time."""

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        shuffle: bool = False,
        *,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        generator: Generator | None = None,
    ) -> None:
        if pin_memory:
            raise ValueError("DataLoader cannot pin memory; pass pin_memory=False")
        if num_workers:
            raise ValueError(f"DataLoader runs in this process, so num_workers must be 0, not {num_workers}")
        if not isinstance(batch_size, int) or batch_size < 1:
            raise ValueError(f"DataLoader: batch_size must be a positive integer, not {batch_size!r}")
        self.dataset, self.batch_size, self.shuffle, self.drop_last = dataset, batch_size, shuffle, drop_last
        self.collate_fn, self.generator = collate_fn or default_collate, generator

    def __len__(self) -> int:
        whole, rest = divmod(len(self.dataset), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        count = len(self.dataset)
        order = randperm(count, generator=self.generator).tolist() if self.shuffle else range(count)
        for start in range(0, len(self) * self.batch_size, self.batch_size):
            yield self.collate_fn([self.dataset[index] for index in order[start : start + self.batch_size]])
