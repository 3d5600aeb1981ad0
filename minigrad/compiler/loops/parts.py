"""Cut a loop's body along the batch, so that each thread takes its examples through all iterations without waiting."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...ops.indexing import ALL, Unslice
from ...ops.matmul import Matmul
from ...ops.shape import Cat
from ...runtime.arrays import Shape
from ...runtime.cores import available_cores
from ...runtime.host import HOST
from ..plan.fusing import PRODUCT, Walk
from ..plan.passes import Task
from ..plan.recording import Argument, Ref, layouts_of

#: The fewest elements in a part; and the most bytes of weights, which each thread reads in every iteration.
_SMALLEST_PART, _MOST_WEIGHTS = 256, 1 << 19


class _Inseparable(Exception):
    """The parts of a task would depend on each other."""


class Cut:
    """The `tasks` for the first of `count` parts, and for each buffer how many bytes `apart` its parts lie."""

    def __init__(self, tasks: Sequence[Task], count: int) -> None:
        self.count, self.apart = count, dict[int, int]()
        self._written = {buffer for task in tasks for buffer in task.writes}
        self.tasks = list(tasks if count == 1 else map(self._of_task, tasks))

    def _shortened(self, shape: Shape) -> tuple[int, Shape]:
        """The first axis that is longer than one, and the shape of a part."""
        axis = next((axis for axis, size in enumerate(shape) if size > 1), None)
        if axis is None or shape[axis] % self.count:
            raise _Inseparable
        return axis, (*shape[:axis], shape[axis] // self.count, *shape[axis + 1 :])

    def _note(self, buffer: int, offset: int, shape: Shape, strides: Shape, apart: int) -> None:
        """All tasks must agree on where a part lies, and one that is written must lie clear of the next."""
        ends = [offset + sum(limit(0, (size - 1) * step) for size, step in zip(shape, strides)) for limit in (min, max)]
        if self.apart.setdefault(buffer, apart) != apart or (
            buffer in self._written and not 0 <= ends[0] <= ends[1] < apart
        ):
            raise _Inseparable

    def _of_array(self, x: Argument, is_cut: bool = True) -> Argument:
        if not isinstance(x, Ref):
            return x
        axis, shape = self._shortened(x.layout.shape) if is_cut else (0, x.layout.shape)
        if axis:
            raise _Inseparable
        self._note(x.buffer, x.offset, shape, x.layout.strides, is_cut and shape[0] * x.layout.strides[0])
        return x._replace(layout=replace(x.layout, shape=shape))

    def _of_task(self, task: Task) -> Task:
        kernel, step = task.kernel, task.step
        if kernel is not None:
            axis, domain = self._shortened(kernel.domain)
            if "position" in kernel.program.ops or (axis == len(domain) - 1 and not kernel.is_elementwise):
                raise _Inseparable
            for x in (x for x in (*kernel.args, *kernel.outs) if isinstance(x, Walk) and x.buffer != PRODUCT):
                self._note(x.buffer, x.offset, domain, x.strides, x.strides[axis] * domain[axis])
            kernel = replace(kernel, domain=domain)
        if step is None:
            return replace(task, kernel=kernel)
        op, shapes = step.op, [x.shape for x in layouts_of((*step.args, *step.outs))]
        if isinstance(op, Matmul) and kernel is not None:
            is_batched = not op._takes_rows(layouts_of(step.args)[1])
            if (is_batched and {len(shape) for shape in shapes} & {1, 2}) or shapes[0][0] != shapes[-1][0]:
                raise _Inseparable
            factors = self._of_array(step.args[0]), self._of_array(step.args[1], is_batched)
            return replace(task, step=replace(step, args=factors), kernel=kernel, launch=None)
        if not ((isinstance(op, Cat) and op.axis) or (isinstance(op, Unslice) and op.read.key[:1] == (ALL,))):
            raise _Inseparable
        step = replace(step, args=tuple(map(self._of_array, step.args)), outs=tuple(map(self._of_array, step.outs)))  # type: ignore[arg-type]
        return replace(task, step=step, launch=op.prepare(HOST, layouts_of(step.args), layouts_of(step.outs)))


def cuts(tasks: Sequence[Task]) -> Iterator[Cut]:
    """The ways to cut the tasks that are possible and worthwhile, the best first. The last leaves them whole."""
    kernels = [task.kernel for task in tasks if task.kernel and task.kernel.backend is HOST]
    weights = [layouts_of(task.step.args)[1] for task in tasks if task.step and isinstance(task.step.op, Matmul)]
    most = max((math.prod(kernel.domain) for kernel in kernels), default=0) // _SMALLEST_PART
    # Many parts read memory in long runs. But a product is quicker for more rows.
    counts = range(min(most, 64), 1, -1) if not weights else [available_cores()] * (most >= available_cores())
    for count in counts if sum(x.nbytes for x in weights if x.ndim == 2) <= _MOST_WEIGHTS else ():
        try:
            yield Cut(tasks, count)
        except _Inseparable:
            continue
    yield Cut(tasks, 1)
