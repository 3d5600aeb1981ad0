"""Tasks as runs of native jobs over planned memory, with Python between them only where an op needs it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..backend.arrays import Launch, Layout, dense
from ..backend.dtypes import uint8
from ..backend.host import HOST
from ..backend.jobs import Job, Jobs, Place
from .fusing import Walk
from .passes import Task, nbytes, optimized
from .placing import Life, aligned, place
from .recording import Argument, Fixed, Given, Recorder, Ref, copied, numbers_in, window

_Prepared = tuple[Launch | None, Sequence[Argument]]


@dataclass
class _Stretch:
    """The `replayed` calls, then the jobs, then at most one op that runs in Python."""

    calls: list[tuple[Callable[..., Any], list[int]]] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    native: Launch | None = None
    python: Launch | None = None
    #: Where that op's arguments are, each with its layout if it is an array.
    args: list[tuple[int, int, Layout | None]] = field(default_factory=list)


class Schedule:
    """Runs a recording on one list of values: the inputs' arrays, new arrays, what is fixed, and the given numbers.

    Each buffer among `results` gets a new array of its own. Those that are only `saved` share one.
    """

    def __init__(self, recording: Recorder, results: Collection[int], saved: Collection[int]) -> None:
        self._inputs, layouts, kept = recording.inputs, list(recording.layouts), {*results, *saved}
        self.tasks = optimized(recording.steps, kept.union(range(self._inputs)), recording.constants)
        written = {y for task in self.tasks for y in task.writes}
        #: The inputs that are written, and those that are needed at all.
        self.written = sorted(y for y in written if y < self._inputs)
        self.used = kept.union(written, *(task.reads for task in self.tasks))
        #: The place of each buffer that outlives the call.
        self.places: dict[int, Place] = {index: (index, 0) for index in range(self._inputs)}
        arena, block = self._inputs, self._inputs + 1
        # The largest arrays are allocated first, or small ones would cut up the idle memory that fits them.
        fresh = sorted(kept - self.places.keys() - recording.constants.keys(), key=lambda x: (-nbytes(layouts[x]), x))
        self._makers: list[Callable[[], np.ndarray]] = []
        packed = 0
        for buffer in fresh:
            if buffer in results:
                self.places[buffer] = self._new(layouts[buffer].allocator()), 0
            else:
                self.places[buffer], packed = (block, packed), packed + aligned(nbytes(layouts[buffer]))
        for buffer, array in recording.constants.items():
            self.places[buffer] = self._new(partial(copied, array) if buffer in kept | written else array.view), 0

        prepared = [_with_scratch(task, layouts) for task in self.tasks]
        lives = _lives(prepared, layouts)
        outliving = {self.places[buffer]: lives[buffer] for buffer in fresh if buffer in lives}
        temporary = {buffer: life for buffer, life in lives.items() if buffer not in self.places}
        places, size = place(temporary, _heirs(self.tasks, temporary), outliving, arena)
        self._makers[:0] = _bytes(size), _bytes(packed)
        #: In bytes: the temporary buffers one by one, the array that they share, and the results.
        self.sizes = sum(x.size for x in temporary.values()), size, sum(x.size for x in outliving.values())
        self._join(prepared, places | self.places)

    def _new(self, make: Callable[[], np.ndarray]) -> int:
        self._makers.append(make)
        return self._inputs + 1 + len(self._makers)  # after the arena and the block of saved buffers

    def _join(self, prepared: Sequence[_Prepared], places: dict[int, Place]) -> None:
        def as_taken(launch: Launch | None, x: Argument) -> Argument:
            return Fixed.of(float(x.value)) if isinstance(x, Fixed) and isinstance(launch, Jobs) else x

        taken = [[as_taken(launch, x) for x in args] for launch, args in prepared]
        fixed = dict.fromkeys(x for args in taken for x in args if isinstance(x, Fixed))
        positions = {x: position for position, x in enumerate(fixed, self._inputs + len(self._makers))}
        self._fixed = [x.value for x in fixed]
        #: The position of the first given number.
        self.numbers = self._inputs + len(self._makers) + len(fixed)

        def place_of(x: Argument) -> Place:
            if isinstance(x, Ref):
                return places[x.buffer][0], places[x.buffer][1] + x.offset
            return self.numbers + x.number if isinstance(x, Given) else positions[x], 0

        self._stretches = [_Stretch()]
        for task, (launch, _), args in zip(self.tasks, prepared, taken):
            stretch, found = self._stretches[-1], list(map(place_of, args))
            if launch is None:
                assert task.step is not None
                stretch.calls.append((task.step.op, [position for position, _ in found]))
            elif isinstance(launch, Jobs):
                stretch.jobs += [job.moved(found.__getitem__) for job in launch.jobs]
            else:
                stretch.python = launch
                stretch.args = [(*at, x.layout if isinstance(x, Ref) else None) for at, x in zip(found, args)]
                self._stretches.append(_Stretch())
        for stretch in self._stretches:
            stretch.native = Jobs(stretch.jobs).launch if stretch.jobs else None

    def run(self, values: list[Any], numbers: Sequence[Any]) -> None:
        """`values` begins as the inputs' arrays, and ends as the whole list."""
        values += [make() for make in self._makers]
        values += self._fixed
        values += numbers
        for stretch in self._stretches:
            for function, positions in stretch.calls:
                values += numbers_in(function(*[values[position] for position in positions]))
            if stretch.native is not None:
                stretch.native(tuple(values))
            if stretch.python is not None:
                arrays = {
                    (at, offset, layout): values[at] if layout is None else window(values[at], offset, layout)
                    for at, offset, layout in stretch.args
                }
                stretch.python(tuple(map(arrays.__getitem__, stretch.args)))

    def describe(self) -> str:
        """A line for each task, and one for the memory."""
        lines = []
        for task in self.tasks:
            if task.names:
                kind = "kernel" if task.step is None else "native" if task.is_native else "python"
                shapes = [task.kernel.domain] if task.kernel else [y.layout.shape for y in task.step.outs]  # type: ignore[union-attr]
                lines.append(f"{kind} {' '.join(map(str, shapes))}: {', '.join(task.names)}")
        ops, (apart, arena, results) = sum(len(task.names) for task in self.tasks), self.sizes
        return "\n".join([
            *lines,
            f"{ops} ops in {len(lines)} launches",
            f"planned memory: {arena:,} bytes for temporary arrays of {apart:,} in all, and {results:,} for results",
        ])  # fmt: skip


def _bytes(size: int) -> Callable[[], np.ndarray]:
    return dense((size,), uint8, HOST).allocator()


def _with_scratch(task: Task, layouts: list[Layout]) -> _Prepared:
    """A task's launch and arguments. Its scratch memory becomes further buffers, in the order of negative positions."""
    if task.step is not None and not task.names:
        return None, task.step.args
    launch, args = task.prepared()
    scratch = launch.scratch if isinstance(launch, Jobs) else ()
    refs = [Ref(buffer, 0, layout) for buffer, layout in enumerate(scratch, len(layouts))]
    layouts += scratch
    return launch, (*args, *refs[::-1])


def _heirs(tasks: Sequence[Task], lives: Mapping[int, Life]) -> dict[int, int]:
    """For buffers that a kernel may write over one that it reads for the last time, that other one."""
    heirs = {}
    for time, task in enumerate(tasks):
        if task.kernel is not None:
            factors = [x.buffer for x in task.step.args[:2] if isinstance(x, Ref)] if task.step else []
            reads = [x for x in task.kernel.args if isinstance(x, Walk)]
            counts = Counter([*factors, *factors, *(x.buffer for x in reads), *task.writes])
            dying = [x for x in reads if x.buffer in lives and lives[x.buffer].last == time and counts[x.buffer] == 1]
            # Each element must take the place of the very one that it was computed from.
            free = {(x[1:], lives[x.buffer].size): x.buffer for x in dying}
            for index, y in enumerate(task.kernel.outs):
                is_new = y.buffer in lives and lives[y.buffer].first == time and counts[y.buffer] == 1
                if is_new and not task.kernel.is_summed(index) and (key := (y[1:], lives[y.buffer].size)) in free:
                    heirs[y.buffer] = free.pop(key)
    return heirs


def _lives(prepared: Sequence[_Prepared], layouts: Sequence[Layout]) -> dict[int, Life]:
    lives: dict[int, Life] = {}
    for time, (_, args) in enumerate(prepared):
        for x in args:
            if isinstance(x, Ref):
                first = lives[x.buffer].first if x.buffer in lives else time
                lives[x.buffer] = Life(nbytes(layouts[x.buffer]), first, time)
    return lives
