"""Replay a call: each segment after its guard, and the Python steps between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from time import perf_counter

from ...engine.guards.guard import Found
from ...engine.trees import Tree
from ..plan.replay import Replay
from ..plan.schedule import CheckFailed
from .resuming import Progress, Resumption
from .segments import Capture
from .signature import modes, set_modes

#: A replay that has to be finished or repeated eagerly costs about as much as this many save.
_COST_OF_MISS = 4


class Plan:
    """The replay of a whole call."""

    def __init__(self, capture: Capture, graphs: bool) -> None:
        self.replays, self._steps = [Replay(segment, graphs) for segment in capture.segments], capture.steps
        self._promoted = capture.promoted.copy()
        #: Grows with each replay that could not be completed, and shrinks with each that could.
        self.misses = 0
        #: When the last complete replay began, and when each of its parts ended.
        self._times: list[float] = []

    def __call__(self, roots: list[Tree], found: Found, numbers: Sequence[Tree], eager: Callable[[], Tree]) -> Tree:
        times, done = [perf_counter()], list[Progress]()
        for replay, step in zip(self.replays, [*self._steps, None]):
            if done:
                if (again := replay.call.guard.check(roots)) is None or not replay.accepts(again[0]):
                    break
                found = again
            progress = Progress(replay.call, roots, found, [x._edge for x in found[0]] if step else [])
            try:
                result = replay(found, numbers, progress.answers)
            except CheckFailed:  # the segment has been undone, and the eager code raises where it can be caught
                break
            times.append(perf_counter())
            if step is None:
                self.misses, self._times = max(self.misses - 1, 0), times
                return result
            progress.handover, before = result, modes()
            done.append(progress)
            try:
                set_modes(step.modes)
                progress.result = result.run()
            except BaseException as error:
                progress.error = error
            finally:
                progress.modes = modes()
                set_modes(before)
            times.append(perf_counter())
            if progress.error is not None or progress.modes != step.modes:
                break
            roots = result.roots(roots, found, progress.result)
        self.misses += _COST_OF_MISS
        return Resumption(done, self._promoted).run(eager, self._steps[len(done) - 1]) if done else eager()

    def describe(self) -> str:
        """The launches of each segment and the reason for each Python step, with their times in the last replay."""
        times = (f" in {(stop - start) * 1e6:,.0f} µs" for start, stop in itertools.pairwise(self._times))
        parts = []
        for replay, step in itertools.zip_longest(self.replays, self._steps):
            parts.append(f"{replay.schedule.description}\nreplayed{next(times, '')}")
            if step is not None:
                parts.append(f"Python step {step.name} at {step.line}{next(times, '')}: {step.reason}")
        return "\n\n".join(parts)
