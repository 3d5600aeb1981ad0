"""From recorded steps to fewer tasks: drop what nothing reads, merge what is computed twice, and fuse kernels."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from ...engine.op import Inputs, Op, backend_of_call, launch_of
from ...kernels import kernel
from ...kernels.spec import KernelJobs
from ...ops.matmul import Matmul
from ...ops.shape import Full, Move
from ...runtime import memory
from ...runtime.arrays import Array, Backend, Launch
from ...runtime.dtypes import float32
from ...runtime.host import HOST
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Jobs, sequence
from .fusing import PRODUCT, Kernel, Walk, spliced
from .recording import Argument, Ref, Step, layouts_of


@dataclass(frozen=True)
class Task:
    """A step, or a kernel for the ops that `names` lists. A product has both, the kernel being its epilogue.

    Or it is several independent kernels, its `members`.
    """

    names: tuple[str, ...]
    step: Step | None = None
    launch: Launch | None = None
    kernel: Kernel | None = None
    members: tuple[Task, ...] = ()

    @cached_property
    def reads(self) -> list[int]:
        args = [*(self.step.args if self.step else ()), *(self.kernel.args if self.kernel else ())]
        return [x.buffer for x in args if isinstance(x, Ref | Walk)] + [x for each in self.members for x in each.reads]

    @cached_property
    def writes(self) -> list[int]:
        outs = self.kernel.outs if self.kernel else self.step.outs if self.step else ()
        return [y.buffer for y in outs] + [y for each in self.members for y in each.writes]

    @property
    def is_native(self) -> bool:
        """Whether it needs no Python."""
        return self.step is None or isinstance(self.launch, Jobs)

    @property
    def is_pure(self) -> bool:
        """Whether it is sure to do nothing but write its outputs."""
        checks = isinstance(self.launch, Jobs) and any(job.checks for job in self.launch.jobs)
        return self.is_native and not checks

    @property
    def checks_on_host(self) -> bool:
        """Whether it has a job that raises at once, and not at the next read as one on a GPU does."""
        return isinstance(self.launch, Jobs) and any(job.checks and type(job) is HostJob for job in self.launch.jobs)

    def prepared(self) -> tuple[Launch, Sequence[Argument]]:
        """The launch, and what it takes."""
        if self.members:
            steps, taken = [], list[Argument]()
            for launch, own in map(Task.prepared, self.members):
                steps.append((launch, range(len(taken), len(taken) + len(own))))
                taken += own
            return sequence(steps, independent=True), taken
        if self.step is not None and self.launch is not None and len(self.names) == 1:
            return self.launch, (*self.step.args, *self.step.outs)
        assert self.kernel is not None
        spec, args, outs = self.kernel.placed()
        if self.step is None:
            layouts = layouts_of(args), layouts_of(outs)
            key = spec.program, spec.shape, spec.dtype, spec.outputs, *layouts  # layers and plans have many in common
            launch = kernel.prepared.get(key) or kernel.prepare(spec, self.kernel.backend, *layouts)
            return kernel.prepared.setdefault(key, launch), (*args, *outs)
        factors = self.step.args[:2]
        launch = self.step.op.prepare_with(spec, *layouts_of(factors), layouts_of(args[1:]), layouts_of(outs))
        return launch, (*factors, *args[1:], *outs)


class Order:
    """The places of the tasks that have been put in a list, as far as later ones must wait for them."""

    def __init__(self) -> None:
        self._last_write: dict[int, int] = {}
        self._last_use: dict[int, int] = {}

    def waits_for(self, task: Task) -> int:
        """The last place that writes what the task reads or uses what it writes, or -1."""
        written = [self._last_write.get(x, -1) for x in task.reads]
        return max([-1, *written, *(self._last_use.get(y, -1) for y in task.writes)])

    def put(self, task: Task, place: int) -> None:
        """Note where a task has gone."""
        self._last_write.update(dict.fromkeys(task.writes, place))
        self._last_use.update({x: max(place, self._last_use.get(x, 0)) for x in (*task.reads, *task.writes)})


def optimized(steps: Sequence[Step], kept: Collection[int], constants: Collection[int]) -> list[Task]:
    """Tasks that leave in the buffers `kept` what the steps do."""
    tasks = _alive(_tasks(_merged(steps, {*kept, *constants})), kept)
    return _alive(_fused(tasks, kept), kept)


def folded(steps: Sequence[Step], constants: Mapping[int, Array]) -> tuple[list[Step], dict[int, Array]]:
    """Without the steps that send a constant to a GPU, and with their results among the constants."""
    written, known, rest = {y.buffer for step in steps for y in step.outs}, dict(constants), []
    for step in steps:
        x = step.args[0] if isinstance(step.op, Move) else None
        if isinstance(x, Ref) and x.buffer in constants and x.buffer not in written:
            known[step.outs[0].buffer] = step.op.to.from_host(x.layout.window(constants[x.buffer], x.offset))
        else:
            rest.append(step)
    return rest, known


def _merged(steps: Sequence[Step], kept: Collection[int]) -> list[Step]:
    """Without the steps that repeat an earlier one."""
    writes = Counter(y.buffer for step in steps for y in step.outs)
    last_read = {x.buffer: index for index, step in enumerate(steps) for x in step.args if isinstance(x, Ref)}
    edits: Counter[int] = Counter()
    same: dict[int, int] = {}
    earlier: dict[object, Step] = {}
    result = []
    for index, step in enumerate(steps):
        args = tuple(x._replace(buffer=same.get(x.buffer, x.buffer)) if isinstance(x, Ref) else x for x in step.args)
        step = replace(step, args=args)
        if step.outs and all(writes[y.buffer] == 1 and y.buffer not in kept for y in step.outs):
            key = step.op, args, tuple(edits[x.buffer] for x in args if isinstance(x, Ref)), layouts_of(step.outs)
            first = earlier.get(key)
            # Keeping a large result for longer would undo what `checkpoint` saves.
            if first and all(
                y.layout.nbytes < memory.SMALLEST or last_read.get(y.buffer, 0) > index for y in first.outs
            ):
                same.update((y.buffer, old.buffer) for y, old in zip(step.outs, first.outs))
                continue
            earlier[key] = step
        edits.update(y.buffer for y in step.outs)
        result.append(step)
    return result


def _tasks(steps: Iterable[Step]) -> list[Task]:
    @cache
    def prepare(op: Op, inputs: Inputs, outputs: Inputs) -> tuple[Backend, Launch]:
        backend = backend_of_call(op, inputs, outputs)
        return backend, launch_of(op, backend, inputs, outputs)

    tasks = []
    for step in steps:
        if not isinstance(step.op, Op):
            tasks.append(Task((), step))
        elif step.args or not isinstance(step.op, Full):
            backend, launch = prepare(step.op, layouts_of(step.args), layouts_of(step.outs))
            if isinstance(launch, KernelJobs) and not any(job.checks for job in launch.jobs):
                given = zip((*step.args, *step.outs), (*launch.args, *launch.outs))
                seen = [x._replace(layout=layout) if isinstance(x, Ref) else x for x, layout in given]
                made = Kernel.of(launch.spec, backend, seen[: len(step.args)], seen[len(step.args) :])  # type: ignore[arg-type]
                tasks.append(Task((step.op.name,), kernel=made))
            else:
                has_epilogue = isinstance(launch, Jobs) and backend is HOST
                tasks.append(Task((step.op.name,), step, launch, _epilogue(step) if has_epilogue else None))
    return tasks


def _epilogue(step: Step) -> Kernel | None:
    if not isinstance(step.op, Matmul) or not step.outs[0].layout.size:
        return None
    product = Ref(PRODUCT, 0, step.outs[0].layout.like(dtype=float32))
    spec = step.op.epilogue(layouts_of(step.args), layouts_of(step.outs))
    return Kernel.of(spec, HOST, [product, *step.args[2:]], step.outs)


def _alive(tasks: Sequence[Task], kept: Collection[int]) -> list[Task]:
    """Without the results that nothing reads."""
    wanted, result = set(kept), []
    for task in reversed(tasks):
        indices = [index for index, buffer in enumerate(task.writes) if buffer in wanted]
        if indices or not task.is_pure:
            if task.kernel is not None and len(indices) < len(task.writes):
                task = replace(task, kernel=task.kernel.giving(indices))
            wanted.update(task.reads)
            result.append(task)
    return result[::-1]


def _fused(tasks: Sequence[Task], kept: Collection[int]) -> list[Task]:
    """Each kernel joins the last task that it must wait for, or else a sibling just before it."""
    result: list[Task] = []
    order = Order()
    floor = 0  # nothing moves across an op that may raise at once
    for task in tasks:
        place = len(result)
        if task.step is None:
            is_sibling = place > floor and _are_siblings(result[-1], task, kept)
            for index in dict.fromkeys([order.waits_for(task), *[place - 1] * is_sibling]):
                if index >= floor and (joined := _joined(result[index], task)):
                    place, result[index] = index, joined
                    break
        if place == len(result):
            result.append(task)
            floor = len(result) if task.launch is not None and (not task.is_native or task.checks_on_host) else floor
        order.put(task, place)
    return result


def _are_siblings(first: Task, second: Task, kept: Collection[int]) -> bool:
    """Whether two kernels read the same array, or the results of both may be about to meet in a third."""
    if (
        first.kernel is None
        or first.step is not None
        or second.kernel is None
        or math.prod(first.kernel.domain) != math.prod(second.kernel.domain)
    ):
        return False
    if first.kernel.backend is not HOST:  # there, like kernels share a launch as they are
        return any(isinstance(x, Walk) and any(x.strides) and x in second.kernel.args for x in first.kernel.args)
    return not set(first.reads).isdisjoint(second.reads) or not any(y in kept for y in first.writes + second.writes)


def _joined(first: Task, second: Task) -> Task | None:
    if first.step is not None and any(isinstance(x, Ref) and x.buffer in second.writes for x in first.step.args[:2]):
        return None  # the product reads its factors until its last tile
    both = first.kernel and second.kernel and spliced(first.kernel, second.kernel)
    return None if both is None else replace(first, names=first.names + second.names, kernel=both)
