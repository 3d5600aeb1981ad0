"""Finish a call eagerly when its replay cannot go on after a Python step.

The step may have raised, returned something else than when it was recorded, or changed what later code reads. No Python
frames exist to continue in, so the function is called again, on the state that it first had. Up to that step nothing is
computed and no step is called: the tensors take the replay's values, and the steps give the results that they gave.
"""

from __future__ import annotations

import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import numpy as np

from ...engine.guards.guard import Found
from ...engine.guards.reads import IS_ZERO, ON_TAPE, Read, changes, place_on_tape, reader
from ...engine.guards.rules import MISSING, same
from ...engine.mode import mode, observing
from ...engine.node import Differentiable, Edge
from ...engine.trees import Tree
from ...ops.functors.functor import forget_traces
from ...ops.shape import Full
from ...runtime.arrays import Launch
from ...runtime.interrupts import uninterrupted
from ...tensors.tensor import Tensor
from ..plan.replay import Recording
from .segments import Follower, Handover, Promoted, PythonStep
from .signature import Signature, set_modes

_CONTAINERS = dict, list, set, deque
_slots = operator.attrgetter("_array", "_layout", "_memory", "_edge", "_origin", "_grad")


@dataclass
class Progress:
    """A segment that has been replayed: the state that it found, and how the Python step after it ended."""

    call: Recording
    roots: list[Tree]
    found: Found
    edges: list[Edge | None]
    #: What the `replayed` functions gave.
    answers: list[object] = field(default_factory=list)
    handover: Handover = field(init=False)
    modes: Signature = ()
    result: Tree = None
    error: BaseException | None = None


class _Lost(BaseException):
    """The function does not reach the step as the replay did. Its own `except Exception` must not catch this."""


class Resumption(Follower):
    """One such call."""

    def __init__(self, done: Sequence[Progress], promoted: Promoted) -> None:
        super().__init__(promoted)
        self._done, self._passed, self._stack = done, 0, ExitStack()
        #: Each tensor or other object that the replay made, with the one that this call has made in its place.
        self._twins: dict[int, tuple[Tree, Tree]] = {}
        for each in done:  # a replay lets go of the tensors that the call drops, whose values are not needed
            tensors = zip(each.found[0], each.call.recorder.layouts[: each.call.recorder.inputs])
            each.found = [Full(layout)(0.0) if x is None else x for x, layout in tensors], each.found[1]
        self._reads = [each.call.guard.reads(each.roots, each.found) for each in done]

    def run(self, call: Callable[[], Tree], step: PythonStep) -> Tree:
        """Make the call. `step` is the last one that the replay has called."""
        try:
            with observing(), self._stack:
                self._stack.enter_context(uninterrupted())
                self._stack.callback(self._undoing())
                forget_traces()  # as when the call was recorded, so that it makes the same tensors
                self._rewind()
                result = call()
                if self._passed < len(self._done):
                    raise _Lost("something that decides which code runs")
                return result
        except _Lost as lost:
            raise RuntimeError(
                f"compile: at {step.line}, the replay cannot go on after {step.name}, since a Python step has changed "
                f"{lost} in a way that cannot be traced back; change that outside the compiled function"
            ) from self._done[-1].error

    def launching(self, op: Differentiable) -> Launch:
        return lambda arrays: None

    def calling(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        return lambda *args: next(self._answers)

    speculating = calling

    def _undoing(self) -> Callable[[], None]:
        """A function that returns to the present state."""
        reads = [read for reads in self._reads for read in reads]
        owners = {id(read.args[0]): read.args[0] for read in reads if read.keys is not None}
        contents = [(x, _contents(x)) for x in owners.values() if isinstance(x, _CONTAINERS)]
        entries = [read._replace(values=(_present(read),)) for read in reads if read.keys is None and read.write]
        others = [
            read
            for read in reads
            if read.how == ON_TAPE or (isinstance(read.args[0], np.ndarray) and read.keys is not None)
        ]
        others = [
            read._replace(values=(_present(read),) if read.keys is None else tuple(_present(read))) for read in others
        ]
        tensors = [x for each in self._done for x in (*each.found[0], *each.handover.made)]
        states = [(x, _slots(x), dict(vars(x._memory))) for x in tensors]

        def undo() -> None:
            for container, items in contents:
                _refill(container, items)
            for read in entries:
                _store(read._replace(values=(self._twins.get(id(read.values[0]), read.values)[-1],)))
            for x, values, memory in states:
                _set_slots(x, values)
                _refill(vars(x._memory), memory)
            for read in others:
                _store(read)
            self._update_twins()
            for x, twin in self._twins.values():
                if isinstance(x, Tensor) and isinstance(place_on_tape(x), tuple):  # a leaf, which gets a `.grad`
                    twin._leaf, x._leaf.owners = x._leaf, [(0, weakref.ref(twin))]

        return undo

    def _rewind(self) -> None:
        """Restore all that the next segment can read."""
        segment = self._done[self._passed]
        tensors, grads = segment.found[0], segment.call.old_grads
        for index, (x, edge) in enumerate(zip(tensors, segment.edges)):
            x._edge, x._grad = edge, tensors[grads[index]] if index in grads else None
        for read in self._reads[self._passed]:
            with suppress(LookupError):  # the guard will tell
                _store(read)
        guard, layouts = segment.call.guard, segment.call.recorder.layouts
        is_reshaped = any(x._layout.like() is not layout.like() for x, layout in zip(tensors, layouts))
        if is_reshaped or not guard.check_for(None, segment.roots):  # strides do not matter where nothing is computed
            raise _Lost(guard.difference(segment.roots))
        self._update_twins()
        self._answers = iter(segment.answers)
        self._start_segment()

    def _update_twins(self) -> None:
        for x, twin in self._twins.values():
            if isinstance(x, Tensor):
                _set_slots(twin, _slots(x))
            elif isinstance(x, _CONTAINERS):
                _refill(twin, _contents(x))
            elif isinstance(x, types.CellType):
                twin.cell_contents = x.cell_contents
            elif hasattr(x, "__dict__"):
                _refill(vars(twin), vars(x))

    def _step(self, step: PythonStep, handover: Handover) -> Tree:
        done, mode.observers = self._done[self._passed], self._outer
        known = [*done.found[0], *done.found[1], *(twin for _, twin in self._twins.values())]
        handover = self._completed(handover, (), {*done.call.guard.pinned, *map(id, known)})
        theirs, ours = ([*each.made, *each.objects] for each in (done.handover, handover))
        if [getattr(x, "shape", type(x)) for x in theirs] != [getattr(x, "shape", type(x)) for x in ours]:
            raise _Lost("something that decides which code runs")
        self._twins.update(zip(map(id, theirs), zip(theirs, ours)))
        self._passed += 1
        if self._passed < len(self._done):
            self._rewind()
            return done.result
        self._stack.close()
        set_modes(done.modes)
        if done.error is not None:
            raise done.error
        return done.result


def _set_slots(x: Tensor, values: Sequence[Tree]) -> None:
    x._array, x._layout, x._memory, x._edge, x._origin, x._grad = values


def _present(read: Read) -> Tree:
    try:
        return reader(read.how)(*read.args)
    except (KeyError, IndexError):
        return MISSING


def _store(read: Read) -> None:
    """Make a read give its values again, where that is possible."""
    owner = read.args[0]
    if read.how == IS_ZERO:
        owner[read.args[1]] = owner[read.args[1]] if _present(read) is read.values[0] else int(not read.values[0])
    elif read.how == ON_TAPE:
        if isinstance(read.values[0], tuple) and owner._edge and owner.is_leaf:  # its hooks
            owner._leaf.hooks[:] = read.values[0]
    elif isinstance(owner, np.ndarray):
        if read.keys is not None and any(changes([read])):
            owner.flat[:] = np.frombuffer(read.values[-1], owner.dtype)
    elif read.keys is None:
        if read.write and not same(_present(read), read.values[0]):
            is_deleted = read.values[0] is MISSING and isinstance(owner, dict)
            owner.pop(read.args[1], None) if is_deleted else read.write(owner, read.args[1], read.values[0])
    elif isinstance(owner, _CONTAINERS) and any(changes([read])):
        if isinstance(owner, dict):  # its keys are read first, and then its values
            _refill(owner, dict(zip(read.keys, read.values)) if read.write else {x: owner.get(x) for x in read.values})
        else:
            _refill(owner, read.values[: len(read.values) - isinstance(owner, deque)])


def _contents(container: Tree) -> Tree:
    return dict(container) if isinstance(container, dict) else list(container)


def _refill(container: Tree, items: Iterable[Tree]) -> None:
    """Nothing is written if nothing differs, since other threads may be reading."""
    now, wanted = ([*x, *(x.values() if isinstance(x, dict) else ())] for x in (container, items))
    if list(map(id, now)) != list(map(id, wanted)):
        container.clear()
        (container.extend if hasattr(container, "extend") else container.update)(items)
