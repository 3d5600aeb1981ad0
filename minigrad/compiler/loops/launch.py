"""A body's ops, fused as `compile` fuses them, as the launch of a whole loop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...engine.op import apply
from ...engine.trees import Tree
from ...kernels.cpu.repeat import repeat
from ...kernels.kernel import prepared
from ...ops.shape import Copy
from ...runtime.arrays import Array, Launch, Layout
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Jobs, Piece, sequence
from ..plan.passes import Task, optimized
from ..plan.recording import Argument, Recorder, Ref
from .body import Body
from .graph import dry_run, evaluate, hollow
from .parts import Cut, cuts


def repeated(body: Body, arrays: Sequence[tuple[Piece, int]], count: int) -> Launch:
    """`count` iterations on the arrays for the inputs and ys, each with its step in bytes. It overwrites the carry."""
    layouts = [piece.layout for piece, _ in arrays]
    key = body, *layouts  # which is the same for all lengths, if time is the first axis
    cut, launch, numbers, temporary = prepared.get(key) or prepared.setdefault(key, _iteration(body, layouts))
    if _is_native(launch):
        places = [(x.position, x.offset, step, cut.apart.get(buffer, 0)) for buffer, (x, step) in enumerate(arrays)]
        return repeat(launch, places, numbers, count, cut.count, [cut.apart.get(x, 0) for x in temporary])

    def loop(given: tuple[Array, ...]) -> None:
        for index in range(count):
            launch((*[x.layout.window(given[x.position], x.offset + index * step) for x, step in arrays], *numbers))

    return loop


def _is_native(launch: Launch) -> bool:
    return isinstance(launch, Jobs) and all(isinstance(job, HostJob) for job in launch.jobs)


def _iteration(body: Body, layouts: Sequence[Layout]) -> tuple[Cut, Launch, list[float], list[int]]:
    """The best cut whose parts need no Python, or else the whole, with what `_joined` makes of its tasks."""
    tensors = list(map(hollow, layouts))
    with dry_run(recorder := Recorder(tensors, (), strict=False), recording=False):
        results = evaluate([*body.new, *body.ys, *body.checks], dict(zip(body.inputs, tensors)))
        # A view of the old carry must be read before any part of that is overwritten.
        old = {x._memory for x in tensors[: len(body.new)]}
        new = [x.clone() if x._memory in old else x for x in results[: len(body.new)]]
        moved: dict[int, int] = {}  # the buffers that are computed straight into their stack
        for position, x in enumerate(results[len(new) : len(new) + len(body.ys)], len(body.inputs)):
            buffer, offset, layout = recorder.ref(x)
            is_whole = buffer >= len(tensors) and not offset and layout is recorder.layouts[buffer] is layouts[position]
            if not (is_whole and moved.setdefault(buffer, position) == position):
                apply(Copy(), (x,), (tensors[position],))
        for x, out in zip(new, tensors):
            apply(Copy(), (x,), (out,))

    def renamed(args: Sequence[Argument]) -> Tree:
        return tuple(x._replace(buffer=moved.get(x.buffer, x.buffer)) if isinstance(x, Ref) else x for x in args)

    steps = [replace(step, args=renamed(step.args), outs=renamed(step.outs)) for step in recorder.steps]
    for cut in cuts(optimized(steps, range(len(tensors)), ())):
        launch, numbers, temporary = _joined(cut.tasks, len(tensors), recorder.layouts)
        if _is_native(launch):
            break
    return cut, launch, numbers, temporary


def _joined(tasks: Sequence[Task], inputs: int, layouts: Sequence[Layout]) -> tuple[Launch, list[float], list[int]]:
    """The launch on the first `inputs` buffers and some numbers; those numbers; and its temporary buffers."""
    numbers, scratch = list[float](), dict[int, int]()

    def place(x: Argument) -> int | Piece:
        if not isinstance(x, Ref):
            numbers.append(x.value)  # type: ignore[union-attr]
            return inputs + len(numbers) - 1
        position = x.buffer if x.buffer < inputs else ~scratch.setdefault(x.buffer, len(scratch))
        return Piece(position, x.layout, x.offset)

    steps = [(launch, list(map(place, args))) for launch, args in map(Task.prepared, tasks)]
    return sequence(steps, [layouts[buffer] for buffer in scratch]), numbers, list(scratch)
