"""A body's ops, fused as `compile` fuses them, as the launch of a whole loop."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from ...engine.op import apply
from ...kernels.cpu.repeat import repeat
from ...ops.shape import Copy
from ...runtime.arrays import Array, Launch
from ...runtime.host import HOST
from ...runtime.host_jobs import HostJob
from ...runtime.jobs import Jobs, Piece, sequence
from ..plan.fusing import Walk
from ..plan.passes import Task, optimized
from ..plan.recording import Argument, Recorder, Ref
from .body import Body
from .graph import dry_run, evaluate, hollow

#: The fewest elements for which a loop of their own is worthwhile.
_SMALLEST_PART = 256


def repeated(body: Body, arrays: Sequence[tuple[Piece, int]], count: int) -> Launch:
    """`count` iterations on the arrays for the inputs and ys, each with its step in bytes. It overwrites the carry."""
    tensors = [hollow(piece.layout) for piece, _ in arrays]
    with dry_run(recorder := Recorder(tensors, (), strict=False), recording=False):
        results = evaluate([*body.new, *body.ys, *body.checks], dict(zip(body.inputs, tensors)))
        # The old carry is read to the end. Fusion removes these copies where that is safe.
        new = [x.clone() for x in results[: len(body.new)]]
        for x, out in (*zip(results[len(new) :], tensors[len(body.inputs) :]), *zip(new, tensors)):
            apply(Copy(), (x,), (out,))
    tasks, parts, apart = _in_parts(optimized(recorder.steps, range(len(tensors)), ()))
    numbers, scratch = list[float](), dict[int, int]()

    def place(x: Argument) -> int | Piece:
        if not isinstance(x, Ref):
            numbers.append(x.value)  # type: ignore[union-attr]
            return len(tensors) + len(numbers) - 1
        position = x.buffer if x.buffer < len(tensors) else ~scratch.setdefault(x.buffer, len(scratch))
        return Piece(position, x.layout, x.offset)

    steps = [(launch, list(map(place, args))) for launch, args in map(Task.prepared, tasks)]
    launch = sequence(steps, [recorder.layouts[buffer] for buffer in scratch])
    if isinstance(launch, Jobs) and all(isinstance(job, HostJob) for job in launch.jobs):
        places = [(x.position, x.offset, step, apart.get(buffer, 0)) for buffer, (x, step) in enumerate(arrays)]
        return repeat(launch, places, numbers, count, parts)

    def loop(given: tuple[Array, ...]) -> None:
        for index in range(count):
            launch((*[x.layout.window(given[x.position], x.offset + index * step) for x, step in arrays], *numbers))

    return loop


def _in_parts(tasks: list[Task]) -> tuple[list[Task], int, dict[int, int]]:
    """One kernel whose examples never meet is cut into parts, each of which one thread takes through all iterations.

    Gives the tasks for the first part, the number of parts, and for each buffer how far apart its parts lie.
    """
    kernel = tasks[0].kernel if len(tasks) == 1 and tasks[0].step is None else None
    if kernel is None or kernel.backend is not HOST or any(map(kernel.is_summed, range(len(kernel.outs)))):
        return tasks, 1, {}
    domain, walks = kernel.domain, [x for x in (*kernel.args, *kernel.outs) if isinstance(x, Walk)]
    axis = next((axis for axis, size in enumerate(domain) if size > 1), 0)
    most = min(domain[axis], math.prod(domain) // _SMALLEST_PART, 64)
    parts = max((n for n in range(1, most + 1) if domain[axis] % n == 0), default=1)
    apart = {x.buffer: x.strides[axis] * domain[axis] // parts for x in walks}
    is_even = all(apart[x.buffer] * parts == x.strides[axis] * domain[axis] for x in walks)
    is_native = isinstance(launch := tasks[0].prepared()[0], Jobs) and not launch.scratch
    if (
        not (is_even and is_native)
        or "position" in kernel.program.ops
        or (axis == len(domain) - 1 and not kernel.is_elementwise)
    ):
        return tasks, 1, {}
    domain = *domain[:axis], domain[axis] // parts, *domain[axis + 1 :]
    return [replace(tasks[0], kernel=replace(kernel, domain=domain))], parts, apart
