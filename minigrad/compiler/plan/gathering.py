"""Bring like kernels on a GPU together, such as the casts or updates of all weights, so that they share launches."""

from collections.abc import Callable, Collection, Sequence

from ...runtime.arrays import Layout
from ...runtime.host import HOST
from .fusing import Walk
from .passes import Order, Task

#: How many bytes of temporary buffers one group may keep alive for longer than they would be.
_MOST_HELD = 1 << 26


def gathered(tasks: Sequence[Task], layouts: Sequence[Layout], kept: Collection[int]) -> list[Task]:
    """Kernels move forward to an earlier one of their kind, and then those that are left back to a later one."""

    def temporary(buffers: Sequence[int]) -> int:
        return sum(layouts[buffer].nbytes for buffer in set(buffers) if buffer not in kept)

    early = _swept(tasks, lambda task: temporary(task.writes))
    return _swept(early[::-1], lambda task: temporary(task.reads))[::-1]


def _kind(task: Task) -> object:
    kernel = (task.members[0] if task.members else task).kernel
    if kernel is None or kernel.backend is HOST:
        return None
    dtypes = tuple(x.dtype for x in (*kernel.args, *kernel.outs) if isinstance(x, Walk))
    return kernel.program, kernel.dtype, kernel.backend, dtypes


def _swept(tasks: Sequence[Task], held: Callable[[Task], int]) -> list[Task]:
    """Each task joins the latest group of its kind, if it can pass all that lies between."""
    groups: list[list[Task]] = []
    latest: dict[object, tuple[int, int]] = {}  # the group's place, and the bytes that it holds
    order = Order()
    floor = -1  # nothing moves across a return to Python
    for task in tasks:
        kind, size = _kind(task), held(task)
        place, total = latest.get(kind, (-1, 0))
        if kind is None or place <= max(floor, order.waits_for(task)) or total + size > _MOST_HELD:
            place, total, size = len(groups), 0, 0
            groups.append([])
            floor = place if task.names and not task.is_native else floor
        groups[place].append(task)
        latest[kind] = place, total + size
        order.put(task, place)
    return [group[0] if len(group) == 1 else _joint(group) for group in groups]


def _joint(group: Sequence[Task]) -> Task:
    members = tuple(member for task in group for member in task.members or (task,))
    return Task(tuple(name for member in members for name in member.names), members=members)
