"""Orders in which to read a dataset."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ...engine.random import Generator
from ...runtime.dtypes import float64
from ...tensors.creation import as_tensor, multinomial, randint, randperm
from ...tensors.tensor import Tensor

T_co = TypeVar("T_co", covariant=True)
_DRAWN_AT_ONCE = 1024  # an endless run asks for billions of samples


class Sampler(Generic[T_co]):
    """The indices of one epoch. Define `__iter__`, and `__len__` if the loader is to have a length."""

    def __iter__(self) -> Iterator[T_co]:
        raise NotImplementedError(f"{type(self).__name__} must define __iter__")


@dataclass(eq=False)
class SequentialSampler(Sampler[int]):
    """Every index in order."""

    data_source: Sized

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` indices, by default one for each sample: from permutations, or drawn with `replacement`."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples

    @property
    def num_samples(self) -> int:
        """The length of an epoch."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size, total, source = len(self.data_source), self.num_samples, self.generator
        if total and not size:
            raise ValueError(f"RandomSampler: cannot draw {total} samples from an empty dataset")
        for done in range(0, total, _DRAWN_AT_ONCE if self.replacement else size or 1):
            if self.replacement:
                yield from randint(0, size, (_DRAWN_AT_ONCE,), generator=source).tolist()[: total - done]
            else:
                yield from randperm(size, generator=source).tolist()[: total - done]

    def __len__(self) -> int:
        return self.num_samples


@dataclass(eq=False)
class SubsetRandomSampler(Sampler[int]):
    """The given indices in a random order."""

    indices: Sequence[int]
    generator: Generator | None = None

    def __iter__(self) -> Iterator[int]:
        return (self.indices[each] for each in RandomSampler(self.indices, generator=self.generator))

    def __len__(self) -> int:
        return len(self.indices)


@dataclass(eq=False)
class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, drawn in proportion to their weights."""

    weights: Sequence[float] | Tensor
    num_samples: int
    replacement: bool = True
    generator: Generator | None = None

    def __iter__(self) -> Iterator[int]:
        weights = as_tensor(self.weights, dtype=float64)
        return iter(multinomial(weights, self.num_samples, self.replacement, generator=self.generator).tolist())

    def __len__(self) -> int:
        return self.num_samples


@dataclass(eq=False)
class BatchSampler(Sampler[list[Any]]):
    """Another sampler's indices in lists of `batch_size`."""

    sampler: Iterable[Any]
    batch_size: int
    drop_last: bool

    def __post_init__(self) -> None:
        if not isinstance(self.batch_size, int) or self.batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, not {self.batch_size!r}")

    def __iter__(self) -> Iterator[list[Any]]:
        items = iter(self.sampler)
        while len(batch := list(itertools.islice(items, self.batch_size))) >= (
            self.batch_size if self.drop_last else 1
        ):
            yield batch

    def __len__(self) -> int:
        whole, rest = divmod(len(self.sampler), self.batch_size)  # type: ignore[arg-type]
        return whole + bool(rest and not self.drop_last)
