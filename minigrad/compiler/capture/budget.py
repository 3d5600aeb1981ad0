"""When a signature is worth recording.

Everything is counted in calls and nothing is timed, so that two runs of a program round alike.
"""

from collections import deque
from collections.abc import Iterable

from ..plan.passes import Task

#: A function with no more signatures than this has each recorded at once.
_FEW_SIGNATURES = 8
#: Otherwise a signature must have come this often,
_FEWEST_CALLS = 8
#: and earlier eager calls must have paid for the work. So it takes about a tenth of their time, and ends with them.
_RECORDING, _PLANNING, _KERNEL, _MOST_CREDIT = 25, 20, 22, 25


class Budget:
    """The account of one function."""

    def __init__(self) -> None:
        self.signatures = self._credit = 0
        self._programs: set[int] = set()
        self._waiting: deque[Task] = deque()

    @property
    def is_limited(self) -> bool:
        """Whether the function has met many signatures."""
        return self.signatures > _FEW_SIGNATURES

    def earn(self, replays: bool) -> None:
        """Count a call, and compile a kernel that is waiting if there is credit for it."""
        self._credit = min(self._credit + (not replays), _MOST_CREDIT)
        if self._waiting and self._credit >= 0:
            self._credit -= _KERNEL
            self._waiting.popleft().prepared()

    def pay_for_recording(self, calls: int) -> bool:
        """Pay for recording a signature that has come so many times, if that is worthwhile and there is credit."""
        is_allowed = not self.is_limited or (calls >= _FEWEST_CALLS and self._credit >= 0 and not self._waiting)
        self._credit -= _RECORDING * (is_allowed and self.is_limited)
        return is_allowed

    def plan(self, tasks: Iterable[Task]) -> None:
        """Pay for a plan. Its new kernels are compiled one at a time, between later calls."""
        new = {hash(task.kernel.program): task for task in tasks if task.kernel and len(task.names) > 1}
        if self.is_limited:
            self._credit -= _PLANNING
            self._waiting += [task for key, task in new.items() if key not in self._programs]
        self._programs.update(new)

    @property
    def has_waiting_kernels(self) -> bool:
        """Whether a plan must wait before it can be finished."""
        return bool(self._waiting)
