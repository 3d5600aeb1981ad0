"""Launches that are nothing but jobs for a device. One op's are few; `compile` joins those of a whole step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple, Self

import numpy as np

from .arrays import Array, Launch, Layout

#: Where a job's argument is: its position in a launch's tuple, and for an array how many bytes further on.
#: A negative position is that of scratch memory, of which -1 is the first.
Place = tuple[int, int]


@cache
def in_place(count: int) -> tuple[Place, ...]:
    """The places of a job that takes the first `count` entries of the tuple as they come."""
    return tuple((position, 0) for position in range(count))


def as_word(number: int) -> float:
    """The float with the bits of an int64."""
    return np.int64(number).view(np.float64)


def aligned(size: int, alignment: int) -> int:
    """The size that keeps the next buffer aligned."""
    return size + -size % alignment


@dataclass(frozen=True, kw_only=True)
class Job:
    """Work that needs no Python. It learns only where each array starts."""

    places: tuple[Place, ...]
    #: Whether it is independent of the job before, and of those which that one is beside in turn.
    beside: bool = False
    #: Whether it checks its arguments, and so matters even if nothing reads what it writes.
    checks: bool = False

    def moved(self, place_of: Callable[[int], Place]) -> Self:
        """The job for a tuple in which its arguments lie elsewhere."""
        places = tuple([((place := place_of(position))[0], place[1] + offset) for position, offset in self.places])
        job = object.__new__(type(self))  # `replace` takes four times as long
        job.__dict__.update(self.__dict__, places=places)
        return job

    def given(self, position: int, number: float) -> Self:
        """The job with a constant for the number at `position`."""
        raise NotImplementedError

    def link(self, jobs: Jobs) -> Launch:
        """The launch of jobs on this one's device."""
        raise NotImplementedError


@dataclass(eq=False)
class Jobs:
    """A launch that runs jobs one after another."""

    jobs: Sequence[Job]
    #: Arrays that only these jobs use. Their elements are not set.
    scratch: Sequence[Layout] = ()
    #: The positions of the numbers that may be Python integers, since a job on the host reads every number as a float.
    integers: Sequence[int] = ()
    #: The positions of the integers that it reads exactly, from a float with their bits: see `as_word`.
    words: Sequence[int] = ()

    def __call__(self, arrays: tuple[Array, ...]) -> None:
        self.launch(arrays)

    @cached_property
    def launch(self) -> Launch:
        """The same launch, with the least Python around it."""
        return self.jobs[0].link(self) if self.jobs else lambda arrays: None

    def packed(self, alignment: int) -> tuple[list[Job], int]:
        """The jobs for scratch memory that is one array, and its size in bytes."""
        *starts, size = itertools.accumulate((aligned(x.nbytes, alignment) for x in self.scratch), initial=0)
        return [job.moved(lambda at: (at, 0) if at >= 0 else (-1, starts[~at])) for job in self.jobs], size


class Piece(NamedTuple):
    """An array within the one at a position of a launch's tuple."""

    position: int
    layout: Layout
    offset: int = 0

    def viewed(self, view: Callable[[np.ndarray], np.ndarray]) -> Piece:
        """What `view` makes of it."""
        return Piece(self.position, self.layout.viewed(view), self.offset + self.layout.offset_of(view))

    def at(self, key: Sequence[int | slice]) -> Piece:
        """What integers and slices select along the first axes."""
        return self.viewed(lambda x: x[(*key, ...)])


#: A launch and its arguments: the entries at positions, pieces of them, or constants.
Dispatch = tuple[Launch, Sequence[int | Piece | float]]


def sequence(steps: Sequence[Dispatch], scratch: Sequence[Layout] = (), independent: bool = False) -> Launch:
    """Launches one after another, as `Jobs` if they all are. Those that are `independent` may run together."""
    native = [(launch, args) for launch, args in steps if isinstance(launch, Jobs)]
    if len(native) < len(steps):
        return partial(with_scratch, partial(_in_turn, steps), [x.allocator() for x in scratch[::-1]])
    members, arrays, integers, words = [], list(scratch), [], []
    for launch, args in native:
        jobs, places = launch.jobs, {~index: (~(len(arrays) + index), 0) for index in range(len(launch.scratch))}
        for position, x in enumerate(args):
            if isinstance(x, float):
                jobs = [job.given(position, x) for job in jobs]
            else:
                places[position] = (x.position, x.offset) if isinstance(x, Piece) else (x, 0)
        members.append([job.moved(places.__getitem__) for job in jobs])
        arrays += launch.scratch
        integers += [places[position][0] for position in launch.integers]
        words += [places[position][0] for position in launch.words]
    if independent:
        stages = [list(filter(None, stage)) for stage in itertools.zip_longest(*members)]
        members = [[replace(job, beside=index > 0) for index, job in enumerate(stage)] for stage in stages]
    return Jobs(list(itertools.chain.from_iterable(members)), arrays, integers, words)


def with_scratch(run: Launch, makers: Sequence[Callable[[], Array]], arrays: tuple[Array, ...]) -> None:
    """Run a launch with new arrays at the end of its tuple."""
    run((*arrays, *[make() for make in makers]))


def _in_turn(steps: Sequence[Dispatch], arrays: tuple[Array, ...]) -> None:
    def found(x: int | Piece | float) -> Array:
        if isinstance(x, Piece):
            return x.layout.window(arrays[x.position], x.offset)
        return arrays[x] if isinstance(x, int) else x

    for launch, args in steps:
        launch(tuple(map(found, args)))
