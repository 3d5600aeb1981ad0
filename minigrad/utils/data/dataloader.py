"""Batching."""

import copy
import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from ... import distributed
from ..._pickles import completed
from ...engine.random import Generator, default_generator
from ...engine.trees import Tree, children, with_children
from ...ops.gathers import Take
from ...runtime.dtypes import float64, int64
from ...tensors.creation import from_numpy, tensor
from ...tensors.functions import stack
from ...tensors.tensor import Tensor
from .dataset import Dataset as Dataset
from .dataset import IterableDataset, Subset, TensorDataset
from .distributed import DistributedSampler
from .position import Position
from .sampler import BatchSampler, RandomSampler, SequentialSampler
from .snapshots import restore, snapshot
from .workers import Exhausted, States, Workers

T_co = TypeVar("T_co", covariant=True)
_ROWS = Take((0,))
_SETTINGS = ("batch_size", "drop_last", "shuffle", "replacement", "num_replicas", "num_samples")  # of samplers


def default_collate(batch: Sequence[Tree]) -> Tree:
    """Combine a list of samples into a batch.

    Args:
        batch: Samples of one structure: tensors, arrays and numbers, also inside tuples, lists, dicts and dataclasses.

    Returns:
        That structure, with the values stacked along a new first dimension. Strings stay a list. Python floats become
        float64, as in PyTorch.

    Example:
        >>> mg.utils.data.default_collate([{"id": 1, "text": "a"}, {"id": 2, "text": "b"}])
        {'id': tensor([1, 2]), 'text': ['a', 'b']}
    """
    first = batch[0]
    if isinstance(first, Tensor | np.ndarray):
        # Plain data is brought in by one call, where `stack` would apply an op to each sample.
        arrays = [x._on_host() if isinstance(x, Tensor) and not (x.requires_grad or x.is_cuda) else x for x in batch]
        if all(type(x) is np.ndarray and x.shape == first.shape and x.dtype == first.dtype for x in arrays):
            return tensor(np.array(arrays))
        return stack([x if isinstance(x, Tensor) else tensor(x) for x in batch])
    if isinstance(first, str | bytes):
        return list(batch)
    if isinstance(first, int | float | np.generic):
        return tensor(list(batch), dtype=float64 if isinstance(first, float) else None)
    if all(type(x) is tuple and len(x) == len(first) for x in batch):  # the usual case needs no dict for each sample
        return [default_collate(field) for field in zip(*batch)]
    samples = [children(list(x) if isinstance(x, Sequence) else x) or {} for x in batch]
    is_container = isinstance(first, Sequence) or children(first) is not None
    if not is_container or (not isinstance(first, Mapping) and any(x.keys() != samples[0].keys() for x in samples)):
        raise TypeError(f"cannot batch samples of type {type(first).__name__} or of unequal length; pass collate_fn")
    return _like(first, {key: default_collate([sample[key] for sample in samples]) for key in samples[0]})


def _convert(sample: Tree) -> Tree:
    """A sample that is not batched, with its arrays as tensors."""
    if isinstance(sample, np.ndarray | np.generic) and sample.dtype.kind not in "OUS":
        return tensor(sample)
    found = children(sample)
    return sample if found is None else _like(sample, {key: _convert(value) for key, value in found.items()})


def _like(sample: Tree, fields: Mapping[Tree, Tree]) -> Tree:
    """As in PyTorch, a plain tuple becomes a list."""
    is_plain = isinstance(sample, Sequence) and not hasattr(sample, "_fields")
    return list(fields.values()) if is_plain else with_children(sample, fields)


class _Fetch:
    """Makes a batch from a list of indices, or for a stream from the number of the epoch."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.batched, self.epoch = loader.batch_sampler is not None, None

    def __call__(self, task: Any) -> Any:
        dataset = self.dataset
        if isinstance(dataset, IterableDataset):
            if task != self.epoch:
                items = BatchSampler(dataset, self.batch_size, self.drop_last) if self.batch_size else dataset
                self.epoch, self.stream = task, map(self.collate, items)
            return next(self.stream, Exhausted)
        if not self.batched:
            return self.collate(dataset[task])
        while type(dataset) is Subset:
            dataset, task = dataset.dataset, [dataset.indices[index] for index in task]
        whole = type(dataset).__getitem__ is TensorDataset.__getitem__ and self.collate is default_collate
        if whole and isinstance(task[0], int | np.integer) and all(isinstance(x, Tensor) for x in dataset.tensors):
            index = from_numpy(np.fromiter(map(operator.index, task), int64))
            return [_ROWS(x, index.to(x.device) if x.is_cuda else index) for x in dataset.tensors]
        several = getattr(dataset, "__getitems__", None)
        return self.collate(several(task) if several else [dataset[index] for index in task])


@completed
class DataLoader(Generic[T_co]):
    """Iterate over a dataset in batches.

    A batch has the structure of a sample, with a new first dimension of size `batch_size`. A `TensorDataset`, or a
    `Subset` of one, is read with one gather for each tensor. `state_dict` saves the position within an epoch.

    Args:
        dataset: Anything with `__getitem__` and `__len__`, or an `IterableDataset`.
        batch_size: The number of samples in a batch. None yields single samples.
        shuffle: Use a new random order in each epoch.
        sampler: The indices of an epoch, instead of `shuffle`.
        batch_sampler: A list of indices for each batch, instead of `batch_size`, `shuffle`, `sampler` and `drop_last`.
        num_workers: The number of processes that load batches. With 0, this process does. Batches always arrive in
            order. A worker's exception is raised here, with the worker's traceback.
        collate_fn: Makes a batch from a list of samples. By default `default_collate`.
        pin_memory: Accepted for PyTorch's sake, and ignored.
        drop_last: Leave out a last batch that is not full.
        timeout: The seconds to wait for a worker's batch. 0 means no limit.
        worker_init_fn: Called in each worker with its id, before it loads anything.
        multiprocessing_context: How workers start, such as "spawn". By default as `multiprocessing` chooses.
        generator: The source of the shuffled order and of the workers' seeds. By default the global generator.
        prefetch_factor: How many batches each worker loads ahead. None means 2.
        persistent_workers: Keep the workers alive between epochs.

    Example:
        >>> dataset = mg.utils.data.TensorDataset(mg.zeros(5, 3), mg.arange(5))
        >>> for x, y in mg.utils.data.DataLoader(dataset, batch_size=3):
        ...     print(x.shape, y)
        (3, 3) tensor([0, 1, 2])
        (2, 3) tensor([3, 4])
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
    ) -> None:
        orders = [bool(shuffle), sampler is not None, batch_sampler is not None, isinstance(dataset, IterableDataset)]
        if sum(orders) > 1:
            raise ValueError("DataLoader: shuffle, sampler, batch_sampler and an IterableDataset exclude each other")
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError("DataLoader: batch_sampler cannot be combined with batch_size or drop_last")
        if num_workers < 0 or timeout < 0 or (prefetch_factor is not None and prefetch_factor < 1):
            raise ValueError("DataLoader: num_workers and timeout must be at least 0, and prefetch_factor at least 1")
        self.dataset, self.shuffle, self.drop_last, self.generator = dataset, bool(shuffle), drop_last, generator
        self.batch_size = batch_size if batch_sampler is None else None
        self._sampler, self._batch_sampler, self.pin_memory = sampler, batch_sampler, pin_memory
        default = _convert if self.batch_sampler is None else default_collate
        self.collate_fn = collate_fn or default
        self.num_workers, self.worker_init_fn, self.timeout = num_workers, worker_init_fn, timeout
        self.multiprocessing_context, self.prefetch_factor = multiprocessing_context, prefetch_factor or 2
        self.persistent_workers, self._epochs = persistent_workers, 0
        self._idle: Workers | None = None
        # Where the latest loop is, and whether the next one goes on from there.
        self._position, self._continues = Position(), False

    @property
    def sampler(self) -> Any:
        """The order of the samples."""
        if self._sampler is not None:
            return self._sampler
        return (
            RandomSampler(self.dataset, generator=self.generator) if self.shuffle else SequentialSampler(self.dataset)
        )

    @sampler.setter
    def sampler(self, sampler: Any) -> None:
        self._sampler = sampler

    @property
    def batch_sampler(self) -> Any:
        """The indices of each batch; None if samples are not batched."""
        if self.batch_size is None:
            return self._batch_sampler
        return BatchSampler(self.sampler, self.batch_size, self.drop_last)

    def _order(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        return len(self._order())

    def __iter__(self) -> Iterator[Any]:
        self._position, self._continues = self._position if self._continues else Position(), False
        return self._epoch(self._position)

    def _epoch(self, position: Position) -> Iterator[Any]:
        # A loop that is left early finalizes these generators, and a Ctrl-C there would be lost. So none has `finally`.
        self._epochs += 1
        is_stream, fetch = isinstance(self.dataset, IterableDataset), _Fetch(self)
        tasks = itertools.repeat(self._epochs) if is_stream else position.rest(self._order(), vars(self))
        # A stream is read again from its start, so its workers' later states are of no use before the epoch ends.
        states, first = (dict(position.workers), 0) if is_stream else (position.workers, position.done)
        # A generator, unlike `map`, does not take a dataset's stray StopIteration for the end.
        batches = self._in_workers(tasks, position, states, first) if self.num_workers else (fetch(x) for x in tasks)
        for batch in position.rest(batches, vars(self)) if is_stream else batches:
            position.done += 1
            yield batch
        if self._position is position:
            self._position, self._continues = Position(position.seed, states) if self._idle else Position(), True

    def _in_workers(self, tasks: Iterator[Tree], position: Position, states: States, first: int) -> Iterator[Tree]:
        source, resumed = self.generator or default_generator, position.read > 0
        before, head = source.get_state(), list(itertools.islice(tasks, 1))
        # A shuffle has moved the generator on already. Leaving it there gives the batches that no workers would give.
        seed = hash(source.get_state()) if resumed or source.get_state() != before else source._next_word()
        position.seed = seed if position.seed is None else position.seed
        workers, self._idle = self._idle or Workers(), None
        try:
            workers.start(self, _Fetch(self), position.seed, states)
            yield from workers.map(itertools.chain(head, tasks), states, first, self.prefetch_factor, self.timeout)
        except (Exception, KeyboardInterrupt):  # its traceback would keep the workers alive
            workers.stop()
            raise
        if self.persistent_workers:
            self._idle = workers
        else:
            workers.stop()

    def _settings(self) -> dict[str, object]:
        """What gives a position its meaning."""
        order, is_stream = self._order(), isinstance(self.dataset, IterableDataset)
        sampler = getattr(order, "sampler", order)
        found = {"dataset length": operator.length_hint(self.dataset), "sampler": type(sampler).__name__}
        found |= {"generator": self.generator is not None, "num_workers": self.num_workers if is_stream else None}
        found |= {"rank": distributed.get_rank()} | dict.fromkeys(_SETTINGS)
        pairs = itertools.product((order, sampler), ("rank", *_SETTINGS))
        return found | {name: x for part, name in pairs if isinstance(x := getattr(part, name, None), int)}

    def state_dict(self) -> dict[str, Tree]:
        """Save the position within the current epoch, so that a run can resume there.

        Returns:
            A dict for `minigrad.save`. It holds the position of the latest loop over this loader, and the random state
            that the remaining batches depend on.

        Example:
            >>> loader = mg.utils.data.DataLoader(range(6), batch_size=2)
            >>> next(iter(loader))
            tensor([0, 1])
            >>> state = loader.state_dict()
            >>> resumed = mg.utils.data.DataLoader(range(6), batch_size=2)
            >>> resumed.load_state_dict(state)
            >>> list(resumed)
            [tensor([2, 3]), tensor([4, 5])]
        """
        position = copy.deepcopy(vars(self._position or Position()))
        return {"settings": self._settings(), "position": position, "random": snapshot(vars(self))}

    def load_state_dict(self, state_dict: Mapping[str, Tree]) -> None:
        """Make the next loop over this loader continue from a saved position.

        It also restores the global random state of minigrad, NumPy and Python. See `state_dict` for an example.

        Args:
            state_dict: What `state_dict` returned, for a loader with the same dataset length, batch size and sampler.
        """
        if not isinstance(state_dict, Mapping) or state_dict.keys() != {"settings", "position", "random"}:
            raise ValueError("DataLoader: expected what DataLoader.state_dict() returned")
        position, now, order = Position(**copy.deepcopy(state_dict["position"])), state_dict["random"], self._order()
        for name, value in self._settings().items():
            if (saved := state_dict["settings"].get(name)) == value:
                continue
            if name != "rank" or not isinstance(getattr(order, "sampler", order), DistributedSampler):
                raise ValueError(f"DataLoader: the state was saved with {name} {saved}, but this loader has {value}")
            # Ranks share the place and the order, but have other indices and maybe other seeds.
            position.checksums, now = {}, {key: x for key, x in now.items() if "sampler" in key}
        restore(vars(self), now)
        self._position, self._continues, self._idle = position, True, None
