"""Give each temporary buffer a place, which it shares with those that are alive at other times."""

import bisect
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ...runtime import memory
from ...runtime.jobs import Place, aligned


class Life(NamedTuple):
    """How many bytes a buffer takes, and the first and the last task that use it."""

    size: int
    first: int
    last: int


class _Region:
    """Memory that is free until a given time."""

    def __init__(self, place: Place, size: float, until: float) -> None:
        self.place, self.until, self.top = place, until, 0
        self.holes: list[tuple[int, float]] = [(0, size)]

    def take(self, size: int) -> int | None:
        fits = [(stop - start, index) for index, (start, stop) in enumerate(self.holes) if stop - start >= size]
        if not fits:
            return None
        index = min(fits)[1]
        start, stop = self.holes[index]
        self.holes[index : index + 1] = [(start + size, stop)] if start + size < stop else []
        self.top = max(self.top, start + size)
        return start

    def give_back(self, start: int, stop: float) -> None:
        index = bisect.bisect(self.holes, (start, stop))
        if index < len(self.holes) and self.holes[index][0] == stop:
            stop = self.holes.pop(index)[1]
        if index and self.holes[index - 1][1] == start:
            index -= 1
            start = self.holes.pop(index)[0]
        self.holes.insert(index, (start, stop))


def place(
    temporary: Mapping[int, Life], heirs: Mapping[int, int], results: Mapping[Place, Life], arena: int, alignment: int
) -> tuple[dict[int, Place], int]:
    """The place of each temporary buffer, and how many bytes they need of the array at the position `arena`.

    The results are allocated before the first task, so their memory serves too until they are written. Each of
    `heirs`, which come in the order of time, takes the place of another buffer.
    """
    lives, owners = dict(temporary), dict[int, int]()
    for heir, buffer in heirs.items():
        owner = owners[heir] = owners.get(buffer, buffer)
        lives[owner] = lives[owner]._replace(last=lives.pop(heir).last)
    lenders = [_Region(at, life.size, life.first) for at, life in results.items() if life.size >= memory.SMALLEST]
    regions = [*sorted(lenders, key=lambda region: region.holes[0][1]), _Region((arena, 0), math.inf, math.inf)]
    places: dict[int, Place] = {}
    ending: defaultdict[int, list[tuple[_Region, int, int]]] = defaultdict(list)
    now = 0
    for buffer, life in sorted(lives.items(), key=lambda item: (item[1].first, -item[1].size)):
        for time in range(now, life.first):
            for region, start, stop in ending.pop(time, ()):
                region.give_back(start, stop)
        now, size = life.first, aligned(life.size or 1, alignment)
        for region in regions if size >= memory.SMALLEST else regions[-1:]:
            if life.last < region.until and (offset := region.take(size)) is not None:
                places[buffer] = region.place[0], region.place[1] + offset
                ending[life.last].append((region, offset, offset + size))
                break
    return places | {heir: places[owner] for heir, owner in owners.items()}, regions[-1].top
