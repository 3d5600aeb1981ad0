"""The sampler that shares a dataset among processes."""

import itertools
from collections.abc import Iterator, Sized

from ... import distributed
from ...engine.random import Generator
from .sampler import RandomSampler, Sampler


class DistributedSampler(Sampler[int]):
    """This rank's share of the indices. To make the shares equal, a few are repeated, or with `drop_last` dropped."""

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        self.num_replicas = distributed.get_world_size() if num_replicas is None else num_replicas
        self.rank = distributed.get_rank() if rank is None else rank
        if not 0 <= self.rank < self.num_replicas:
            raise ValueError(f"DistributedSampler: there is no rank {self.rank} among {self.num_replicas}")
        self.dataset, self.shuffle, self.seed, self.drop_last, self.epoch = dataset, shuffle, seed, drop_last, 0
        self.num_samples = (len(dataset) + (0 if drop_last else self.num_replicas - 1)) // self.num_replicas
        self.total_size = self.num_samples * self.num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch that seeds the shuffle. Without this call, every epoch has the same order."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[int]:
        source = Generator().manual_seed(self.seed + self.epoch)
        order = RandomSampler(self.dataset, generator=source) if self.shuffle else range(len(self.dataset))
        return itertools.islice(itertools.cycle(order), self.rank, self.total_size, self.num_replicas)

    def __len__(self) -> int:
        return self.num_samples
