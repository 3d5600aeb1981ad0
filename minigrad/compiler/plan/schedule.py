"""Tasks as runs of native jobs over planned memory, with Python between them only where an op needs it."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...engine.guards.rules import Unreplayable, is_plain
from ...ops.shape import Move
from ...runtime.arrays import Array, Backend, Launch, Layout
from ...runtime.cuda import CudaBackend
from ...runtime.cuda_jobs import GpuJob
from ...runtime.dtypes import uint8
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Job, Jobs, Place, aligned, as_word
from .fusing import Walk
from .gathering import gathered
from .graphs import Arena, Graph
from .passes import Task, folded, optimized
from .placing import Life, place
from .recording import Argument, Fixed, Given, Recorder, Ref, copied, numbers_in

_Prepared = tuple[Launch | None, Sequence[Argument]]


@dataclass
class _Stretch:
    """The `replayed` calls, then the jobs, then at most one op that runs in Python."""

    calls: list[tuple[Callable[..., Any], list[int]]] = field(default_factory=list)
    jobs: list[Job] = field(default_factory=list)
    #: The launch of each run of jobs on one device.
    native: list[Launch] = field(default_factory=list)
    python: Launch | None = None
    #: Where that op's arguments are, each with its layout if it is an array.
    args: list[tuple[int, int, Layout | None]] = field(default_factory=list)


class CheckFailed(Exception):
    """An op found a bad value, such as an index out of range, before anything was done that cannot be undone."""


class Schedule:
    """Runs a recording on one list of values: the inputs' arrays, new arrays, what is fixed, and the given numbers.

    Each buffer among `results` gets a new array of its own. Those that are only `saved` share one on each device.
    With `graphs`, each run of jobs on a GPU is one CUDA graph. The first `objects` of the given values are no numbers.
    """

    def __init__(
        self, recording: Recorder, results: Collection[int], saved: Collection[int], objects: int, graphs: bool
    ) -> None:
        """Only the `tasks` are chosen here. Compiling them takes longer, and is left to `finish`."""
        self._inputs, self._layouts, self._objects = recording.inputs, list(recording.layouts), objects
        self._results, self._kept, self._graphs = results, {*results, *saved}, graphs
        steps, self._constants = folded(recording.steps, recording.constants)
        lasting = self._kept.union(range(self._inputs))
        self.tasks = gathered(optimized(steps, lasting, self._constants), self._layouts, lasting)

    def finish(self) -> None:
        """Compile the tasks and plan their memory."""
        layouts, results, kept, constants = self._layouts, self._results, self._kept, self._constants
        written = {y for task in self.tasks for y in task.writes}
        #: The inputs that are written, and those that are needed at all.
        self.written = sorted(y for y in written if y < self._inputs)
        self.used = kept.union(written, *(task.reads for task in self.tasks))
        #: The place of each buffer that outlives the call.
        self.places: dict[int, Place] = {index: (index, 0) for index in range(self._inputs)}
        #: In bytes: the temporary buffers one by one, the arrays that they share, and the results.
        self.sizes = [0, 0, 0]
        self._makers: list[Callable[[], Array]] = []
        #: The position of the arena of each GPU that runs graphs.
        self._arenas: dict[CudaBackend, int] = {}

        prepared = [_with_scratch(task, layouts) for task in self.tasks]
        lives = _lives(prepared, layouts)
        new = sorted((lives.keys() | kept) - self.places.keys() - constants.keys())
        places: dict[int, Place] = {}
        for backend in filter(None, dict.fromkeys(layouts[buffer].backend for buffer in new)):
            own = [buffer for buffer in new if layouts[buffer].backend is backend]
            fresh, temporary = {x: layouts[x] for x in own if x in kept}, {x: lives[x] for x in own if x not in kept}
            places |= self._place(backend, fresh, temporary, lives, results)
        for buffer, array in constants.items():
            self.places[buffer] = self._inputs + len(self._makers), 0
            self._makers.append(partial(_copy, layouts[buffer], array) if buffer in kept | written else array.view)
        checks = [index for index, task in enumerate(self.tasks, 1) if _raises_at_once(task)]
        before, new_results = self.tasks[: max(checks, default=0)], {self.places[x][0] for x in new if x in results}
        self._join(prepared, places | self.places, new_results, len(before))
        self._find_checks(before, self._objects)
        self.description, self.tasks = self._describe(), []

    def _find_checks(self, before: Sequence[Task], objects: int) -> None:
        """Note what a replay changes up to the last op that may raise, since it must be able to undo that."""
        self.at_risk = {y for task in before for y in task.writes}
        self.objects_at_risk: set[Given | Fixed] = set()
        for step in (task.step for task in before if task.step and not task.names):
            mutable = [
                x
                for x in step.args
                if (type(x) is Given and x.number < objects) or (type(x) is Fixed and not is_plain(x.value))
            ]
            if not mutable and step.op is not int:
                cause = "ranks exchange data before an op that checks its values, as an embedding or a loss does"
                raise Unreplayable(step.line, cause, "exchange it outside the function, or last")
            self.objects_at_risk.update(mutable)
        moves = [task.step.args[0] for task in before if task.step and isinstance(task.step.op, Move)]
        self.awaited = {x.layout.backend for x in moves if type(x) is Ref and isinstance(x.layout.backend, CudaBackend)}

    def _place(
        self,
        backend: Backend,
        fresh: Mapping[int, Layout],
        temporary: Mapping[int, Life],
        lives: Mapping[int, Life],
        results: Collection[int],
    ) -> dict[int, Place]:
        """Add one device's arrays: its arena, the block of saved buffers, and the results. Returns temporary places."""
        arena, packed, makers = self._inputs + len(self._makers), 0, list[Callable[[], Array]]()
        # The largest arrays are allocated first, or small ones would cut up the idle memory that fits them.
        for buffer in sorted(fresh, key=lambda x: -fresh[x].nbytes):
            if buffer in results:
                self.places[buffer] = arena + 2 + len(makers), 0
                makers.append(fresh[buffer].allocator())
            else:
                self.places[buffer] = arena + 1, packed
                packed += aligned(fresh[buffer].nbytes, backend.alignment)
        outliving = {self.places[buffer]: lives[buffer] for buffer in fresh if buffer in lives}
        shared = Arena.of(backend) if self._graphs and isinstance(backend, CudaBackend) else None
        # A result lies somewhere else in each replay, so in a graph it lends no memory.
        lenders = outliving if shared is None else {}
        places, size = place(temporary, _heirs(self.tasks, temporary), lenders, arena, backend.alignment)
        if shared is not None:
            self._arenas[shared.backend] = arena
        make_arena = backend.allocator((size,), uint8) if shared is None else partial(shared.take, size)
        self._makers += [make_arena, backend.allocator((packed,), uint8), *makers]
        totals = sum(x.size for x in temporary.values()), size, sum(x.size for x in outliving.values())
        self.sizes = [a + b for a, b in zip(self.sizes, totals)]
        return places

    def _join(
        self, prepared: Sequence[_Prepared], places: dict[int, Place], results: Collection[int], checked: int
    ) -> None:
        def as_taken(launch: Launch | None, args: Sequence[Argument]) -> Sequence[Argument]:
            if not (isinstance(launch, Jobs) and any(isinstance(job, HostJob) for job in launch.jobs)):
                return args
            return [_as_float(x, at in launch.words) if isinstance(x, Fixed) else x for at, x in enumerate(args)]

        taken = list(itertools.starmap(as_taken, prepared))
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
        #: How many stretches there are up to the last op that may raise.
        self.checked = 0
        for count, (task, (launch, _), args) in enumerate(zip(self.tasks, prepared, taken), 1):
            stretch, found = self._stretches[-1], list(map(place_of, args))
            if launch is None:
                assert task.step is not None
                stretch.calls.append((task.step.op, [position for position, _ in found]))
            elif isinstance(launch, Jobs):
                stretch.jobs += [job.moved(found.__getitem__) for job in launch.jobs]
            else:
                stretch.python = launch
                stretch.args = [(*at, x.layout if isinstance(x, Ref) else None) for at, x in zip(found, args)]
            if count == checked:  # a stretch ends here, since its calls come before all of its jobs
                self.checked = len(self._stretches)
            if count == checked or stretch.python is not None:
                self._stretches.append(_Stretch())
        for stretch in self._stretches:
            for gpu, run in itertools.groupby(
                stretch.jobs, lambda job: job.backend if isinstance(job, GpuJob) else None
            ):
                if gpu is not None and self._graphs:
                    stretch.native.append(Graph(list(run), gpu, self._arenas.get(gpu), results))
                else:
                    stretch.native.append(Jobs(list(run)).launch)

    def run(self, values: list[Any], numbers: Sequence[object], answers: list[object]) -> None:
        """`values` begins as the inputs' arrays, and ends as the whole list. `answers` gets each call's result."""
        if not self._arenas:
            return self._run(values, numbers, answers)
        with ExitStack() as stack:
            for gpu in sorted(self._arenas, key=id):
                stack.enter_context(gpu.lock)
            self._run(values, numbers, answers)

    def _run(self, values: list[Any], numbers: Sequence[object], answers: list[object]) -> None:
        values += [make() for make in self._makers]
        values += self._fixed
        values += numbers
        for number, stretch in enumerate(self._stretches):
            for function, positions in stretch.calls:
                answers.append(function(*[values[position] for position in positions]))
                values += numbers_in(answers[-1])
            try:
                for launch in stretch.native:
                    launch(tuple(values))
                if stretch.python is not None:
                    arrays = {
                        (at, offset, layout): values[at] if layout is None else layout.window(values[at], offset)
                        for at, offset, layout in stretch.args
                    }
                    stretch.python(tuple(map(arrays.__getitem__, stretch.args)))
            except Exception as error:
                if number < self.checked:
                    raise CheckFailed from error
                raise

    def _describe(self) -> str:
        """A line for each task, and one for the memory."""
        lines = []
        for task in self.tasks:
            if task.members:
                lines.append(f"{len(task.members)} kernels together: {', '.join(task.members[0].names)}")
            elif task.names:
                kind = "kernel" if task.step is None else "native" if task.is_native else "python"
                shapes = [task.kernel.domain] if task.kernel else [y.layout.shape for y in task.step.outs]  # type: ignore[union-attr]
                lines.append(f"{kind} {' '.join(map(str, shapes))}: {', '.join(task.names)}")
        ops, (apart, arena, results) = sum(len(task.names) for task in self.tasks), self.sizes
        return "\n".join([
            *lines,
            f"{ops} ops in {len(lines)} launches",
            f"planned memory: {arena:,} bytes for temporary arrays of {apart:,} in all, and {results:,} for results",
        ])  # fmt: skip


def _raises_at_once(task: Task) -> bool:
    return task.checks_on_host if task.is_native else task.step is not None and task.step.can_raise


def _as_float(x: Fixed, is_word: bool) -> Fixed:
    return Fixed(("word", x.key), as_word(x.value)) if is_word else Fixed.of(float(x.value))


def _copy(layout: Layout, constant: Array) -> Array:
    if not isinstance(layout.backend, CudaBackend):
        return copied(constant)
    with layout.backend.current:
        return constant.copy()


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
                lives[x.buffer] = Life(layouts[x.buffer].nbytes, first, time)
    return lives
