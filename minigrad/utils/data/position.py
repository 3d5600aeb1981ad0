"""How far an epoch has come, and the way back there."""

import itertools
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ...engine.random import default_generator
from ...engine.trees import Tree
from .snapshots import restore, snapshot
from .workers import Exhausted, States


@dataclass
class Position:
    """A place among an epoch's items, which are a sampler's indices or a stream's batches.

    An iterator cannot be stored, so it is started again from the same state and run up to this place.
    """

    #: The first worker's seed, and each worker's state after its last delivered batch.
    seed: int | None = None
    workers: States = field(default_factory=dict)
    #: The state as the epoch began.
    start: dict[str, Tree] = field(default_factory=dict)
    #: The batches that the loop has got, and the items that were read, which workers put further ahead.
    done: int = 0
    read: int = 0
    #: Items may draw from the default generator in turn with dropout. This has the number of such other draws before an
    #: item, wherever that number changes.
    gaps: dict[int, int] = field(default_factory=dict)
    #: Of items 1, 2, 4, 8 and so on, which costs next to nothing and shows an order that does not repeat.
    checksums: dict[int, int] = field(default_factory=dict)

    def rest(self, items: Iterable[Tree], attributes: dict[str, Tree]) -> Iterator[Tree]:
        """The items that the loop has yet to get. `attributes` are the loader's."""
        now, items = snapshot(attributes), self._noted(items)
        if self.read:
            try:
                restore(attributes, self.start)
                items = itertools.chain(list(itertools.islice(items, self.done, self.read)), items)
            finally:  # a second `load_state_dict` might count for the next epoch
                restore(attributes, {key: x for key, x in now.items() if not key.endswith(".state_dict")})
        else:
            self.start = now
        yield from itertools.takewhile(lambda item: item is not Exhausted, items)

    def _noted(self, items: Iterable[Tree]) -> Iterator[Tree]:
        """The items and then `Exhausted`, which counts as one since a sampler's last lines may change its state."""
        source, gap = default_generator, 0
        before = after = source._draws
        for count, item in enumerate(itertools.chain(items, [Exhausted]), 1):
            if source._draws != before:
                if before - after != gap:
                    self.gaps[count] = gap = before - after
                after = source._draws
            if (item is Exhausted and count <= self.done) or (count.bit_count() == 1 and self._differs(count, item)):
                raise ValueError(
                    f"DataLoader: cannot resume, since batch {count} is not what it was when the state was saved. "
                    "Either the data has changed, or the sampler or IterableDataset has state that was not restored; "
                    "give it a random generator of its own as an attribute, or state_dict and load_state_dict"
                )
            self.read = max(self.read, count)
            yield item
            if count < self.read:
                source._draws = after + self.gaps.get(count + 1, gap)
            before = source._draws

    def _differs(self, count: int, item: Tree) -> bool:
        checksum = zlib.crc32(re.sub(r" at 0x\w+", "", ascii(item)).encode())
        return self.checksums.setdefault(count, checksum) != checksum
