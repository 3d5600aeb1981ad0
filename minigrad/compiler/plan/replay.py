"""A recorded call with all that it left behind, and the replay that leaves the same."""

from __future__ import annotations

import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ...engine.guards.coverage import Coverage
from ...engine.guards.guard import Found, Guard
from ...engine.guards.reads import Write, changes, place_on_tape
from ...engine.guards.rules import Unreplayable
from ...engine.node import Memory
from ...engine.operand import Origin, wrap
from ...engine.trees import Tree
from ...ops.inplace import overlap
from ...ops.shape import Full
from ...runtime.arrays import Array
from ...tensors.tensor import Tensor
from .recording import Fixed, Given, Recorder, Ref
from .schedule import CheckFailed, Schedule
from .suspended import Suspended, parts_of, share_state
from .template import Template


class _Made(NamedTuple):
    """A tensor that the call made and that outlives it."""

    ref: Ref
    is_leaf: bool


class _Store(NamedTuple):
    """An entry or attribute that the call sets. Each of `args`, its owner, key and value, may be a tensor's number."""

    write: Write
    args: tuple[int | tuple[int, ...] | Given | Fixed, ...]


class _Before(NamedTuple):
    """An input as the call found it. Nothing here keeps an old gradient alive."""

    tensor: weakref.ref[Tensor]
    array: weakref.ref[Array]
    grad: weakref.ref[Tensor] | None
    on_tape: object
    version: int
    has_attributes: bool

    @staticmethod
    def of(x: Tensor) -> _Before:
        grad = None if x._grad is None else weakref.ref(x._grad)
        return _Before(weakref.ref(x), weakref.ref(x._array), grad, _on_tape(x), x._memory.version, bool(vars(x)))


def _on_tape(x: Tensor) -> object:
    kind = place_on_tape(x)
    return (x._edge, len(x._edge[0].hooks), len(x._edge[0].owners)) if kind is True and x._edge else kind


def _overlap(tensors: Sequence[Any], written: Collection[int]) -> bool:
    """Whether a tensor that is written overlaps another through another library, so that two buffers are really one."""
    foreign = [x for x in tensors if x is not None and x._memory.foreign] if written else []
    return bool(foreign) and any(
        x is not None and x._memory is not y._memory and overlap(x, y)
        for y in map(tensors.__getitem__, written)
        if y is not None
        for x in (tensors if y._memory.foreign else foreign)
    )


class Recording:
    """One call. Its tensors are numbered: first the inputs, and then those that it `made`."""

    def __init__(
        self, guard: Guard, roots: list[Tree], found: Found, coverage: Coverage, numbers: Sequence[object], strict: bool
    ) -> None:
        self.guard, self._coverage = guard, coverage
        tensors, objects = found
        self.recorder = recorder = Recorder(tensors, [*objects, *numbers], strict)
        #: How many of the given values are the guard's objects. The numbers follow.
        self.objects = len(objects)
        self._reads = reads = [x for x in guard.reads(roots, found) if not isinstance(x.args[0], Tensor) or x.write]
        recorder.has_changed = lambda owners: any(changes(read for read in reads if id(read.args[0]) in owners))
        self._before = list(map(_Before.of, tensors))
        numbered = {id(x): index for index, x in enumerate(tensors)}
        #: For each input that has a gradient, that one's number.
        self.old_grads = {index: numbered[id(x._grad)] for index, x in enumerate(tensors) if id(x._grad) in numbered}
        #: For each of those that the call frees, how many steps it has made by then.
        self.freed: dict[int, int] = {}
        self._callbacks = [weakref.ref(tensors[grad], self._on_free(grad)) for grad in self.old_grads.values()]

    def alive(self) -> list[Tensor]:
        """The inputs that still exist."""
        return [x for was in self._before if (x := was.tensor()) is not None]

    def _on_free(self, number: int) -> Callable[[object], object]:
        """`freed[number] = len(steps)` as a native callback. One written in Python would swallow a Ctrl-C."""
        return partial(next, map(self.freed.setdefault, [number], map(len, [self.recorder.steps])))

    def finish(self, result: Tree) -> None:
        """Note the result and the changes. Raises `Unreplayable`."""
        recorder, before = self.recorder, self._before
        recorder.check_finished()
        inputs = {index: x for index, was in enumerate(before) if (x := was.tensor()) is not None}
        self._tensors: list[Any] = [inputs.get(index) for index in range(len(before))]
        self._numbers = {id(x): index for index, x in inputs.items()}
        try:
            self._note_changes()
            self._note_tensors(inputs, before)
            self._note_result(result, inputs)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
            recorder.refuse(f"the result holds something that cannot be copied ({error})", "return tensors")
        finally:
            del self._tensors, self._numbers, self._reads, self._before, self._callbacks, self._coverage
            del recorder.has_changed, recorder.values
        if recorder.fault:
            raise recorder.fault

    def _number(self, x: Tensor) -> int:
        if id(x) not in self._numbers:
            self._numbers[id(x)] = len(self._tensors)
            self._tensors.append(x)
        return self._numbers[id(x)]

    def _hole(self, value: object) -> int | Given | None:
        return self._number(value) if isinstance(value, Tensor) else self.recorder.given(value)

    def _note_changes(self) -> None:
        self.stores: list[_Store] = []
        for path, write, args in changes(self._reads):
            is_state = args and type(args[-1]) is tuple and all(isinstance(x, Tensor) for x in args[-1])  # an LSTM's
            if write and (is_state or isinstance(args[-1], Tensor | bool | None)):
                holes = [Fixed.of(x) if (hole := self._hole(x)) is None else hole for x in args]
                self.stores.append(
                    _Store(write, (*holes[:-1], tuple(map(self._number, args[-1])) if is_state else holes[-1]))
                )
            elif self.recorder.fault is None:
                remedy = "change it outside or in a function under compiler.disable, or make it one tensor"
                self.recorder.fault = Unreplayable(self._coverage.site_of(path), f"the call changes {path}", remedy)

    def _note_tensors(self, inputs: dict[int, Tensor], before: Sequence[_Before]) -> None:
        #: The tensors whose `.grad` or `.data` is set, each with the number of its value, and whose `requires_grad` is.
        self.grads: list[tuple[int, int | None]] = []
        self.data: list[tuple[int, int]] = []
        self.tracked: list[tuple[int, bool]] = []
        written = {y.buffer for step in self.recorder.steps for y in step.outs}
        arrays = [x for x in self.recorder.values if isinstance(x, np.ndarray)]
        for index, x in inputs.items():
            was, now = before[index], _on_tape(x)
            if (
                x._array is was.array()
                and x._memory.version != was.version
                and self.recorder.buffer(x._memory) not in written
            ):
                self.recorder.refuse("a tensor is edited by another thread, or through NumPy", "do that outside")
            if vars(x) and not was.has_attributes:
                self.recorder.refuse("a tensor from outside gets an attribute", "set it outside")
            if (
                self.recorder.buffer(x._memory) in written
                and x.is_cpu
                and any(np.may_share_memory(each, x._array) for each in arrays)
            ):
                self.recorder.refuse(
                    "a tensor is modified in place whose memory the code also uses as a NumPy array", "use the tensor"
                )
            if x._grad is not (was.grad and was.grad()) or (x._grad is None and was.grad is not None):
                self.grads.append((index, None if x._grad is None else self._number(x._grad)))
            if x._array is not was.array():
                self.data.append((index, self._number(x.detach())))
                if (x.shape, x.dtype) != (self.recorder.layouts[index].shape, self.recorder.layouts[index].dtype):
                    self.recorder.refuse(".data is set to another shape or dtype", "set it outside")
            if now != was.on_tape:
                self.tracked.append((index, now is not None))
                if now or was.on_tape:
                    cause = "a tensor from outside gets a hook, or an in-place edit that backward must follow"
                    self.recorder.refuse(cause, "do that outside, or to a .clone()")

    def _note_result(self, result: Tree, inputs: dict[int, Tensor]) -> None:
        recorder, tensors = self.recorder, self._tensors
        is_tensor = isinstance(result, Tensor)
        self.result = self._number(result) if is_tensor else Template(result, self.guard.pinned, self._hole)
        self.made: list[_Made] = []
        self._note_made()
        #: The new views whose memory the caller can reach another way, with the number of their base and their steps.
        self.views: list[tuple[int, int | None, Any]] = []
        buffers = Counter(x.ref.buffer for x in self.made)
        for index, (ref, _) in enumerate(self.made, recorder.inputs):
            origin = tensors[index]._origin
            if origin is not None and (ref.buffer < recorder.inputs or buffers[ref.buffer] > 1):
                is_known = origin.steps is not None and (
                    ref.buffer >= recorder.inputs or id(origin.base) in self._numbers
                )
                self.views.append((index, self._number(origin.base), origin.steps) if is_known else (index, None, None))
        self._note_made()
        edges = [(x._current_edge(), index) for index, x in enumerate(tensors) if x is not None]
        owners = {edge: index for edge, index in reversed(edges) if edge is not None}
        #: The tensors that have the place of another on the tape.
        self.aliases = [(i, owners[edge]) for edge, i in edges if edge and i >= recorder.inputs and owners[edge] != i]
        if any(edge[0].age > recorder.age and index >= recorder.inputs for edge, index in owners.items()):
            recorder.refuse("a result is a tensor that compile cannot see", "pass it as an argument")
        numbers = {id(x): index for index, x in inputs.items()}
        self.parts = [
            Suspended(part, recorder, self.guard.pinned, numbers, self.objects) for part in parts_of(recorder, owners)
        ]
        templates = [x for x in (self.result, *(part.template for part in self.parts)) if isinstance(x, Template)]
        if share_state(self.parts, self.result.copied if isinstance(self.result, Template) else ()):
            cause = "a hook or a Function shares a mutable object, such as a list, with the caller or another result"
            recorder.refuse(cause, "compile the backward pass with it")
        for template in templates:
            template.copied.clear()
        written = {y.buffer for step in recorder.steps for y in step.outs}
        if written & recorder.consulted:
            recorder.refuse("an optimizer's setting is a tensor that the call computes", "set it outside")
        if _overlap(tensors[: recorder.inputs], [index for index in written if index < recorder.inputs]):
            recorder.refuse("a tensor that is edited shares a NumPy or CuPy array with another", "pass a .clone()")
        if recorder.foreign & {*written, *(x.ref.buffer for x in self.made)}:
            recorder.refuse("the memory of a NumPy array is written or returned", "make its tensor outside")

    def _note_made(self) -> None:
        recorder, tensors = self.recorder, self._tensors
        while (index := len(self.made) + recorder.inputs) < len(tensors):
            x, kind = tensors[index], place_on_tape(tensors[index])
            self.made.append(_Made(recorder.ref(x), kind == ()))
            self.grads += [] if x._grad is None else [(index, self._number(x._grad))]
            if type(x) is not Tensor or vars(x) or x._layout.batched or kind not in (None, True, ()):
                recorder.refuse("a new tensor has a class, attributes or hooks of its own", "add them outside")

    def compare(self, other: Recording) -> None:
        """Raise unless both calls did the same."""
        a, b, remedy = self.recorder, other.recorder, "pass what changes as a tensor, or change it outside"
        for first, second in zip(a.steps, b.steps):
            if first != second:
                name = getattr(second.op, "name", None) or second.op.__name__
                if first.op is second.op is int:
                    raise Unreplayable(second.line, "a mask has a different number of true elements", "use `where`")
                what = f"{name} gets other arguments" if first.op == second.op else "another op runs"
                raise Unreplayable(second.line, f"{what} than in the previous call", remedy)
        for buffer, array in b.constants.items():
            if buffer not in a.constants or a.constants[buffer].tobytes() != array.tobytes():
                raise Unreplayable(b.lines[buffer], "a tensor is made from different data each call", remedy)
        if self._outline() != other._outline():
            b.refuse("the call returns or stores something different from the previous call", remedy)
            raise b.fault or AssertionError

    def _outline(self) -> object:
        parts = [(part.outputs, part.sources) for part in self.parts]
        effects = self.stores, self.grads, self.data, self.tracked, self.aliases, self.views
        return len(self.recorder.steps), self.result, self.made, effects, parts


class Replay:
    """Does what a recording did, to other tensors of the same kinds."""

    def __init__(self, call: Recording, graphs: bool) -> None:
        self.call, self.inputs = call, call.recorder.inputs
        results, saved = {x.ref.buffer for x in call.made}, set().union(*(part.buffers for part in call.parts))
        self.schedule = Schedule(call.recorder, results, saved, call.objects, graphs)

    def finish(self, compile: Callable[..., Callable[..., Any]]) -> None:
        """Compile the kernels. `compile` will make the replay of each later backward pass."""
        call, recorder, schedule = self.call, self.call.recorder, self.schedule
        schedule.finish()
        for part in call.parts:
            part.place(schedule.places, compile)
        #: For each new tensor its array's position, where in that it lies (None for all of it), and its layout.
        self._made = [
            (schedule.places[buffer][0], None if not offset and layout is recorder.layouts[buffer] else offset, layout)
            for (buffer, offset, layout), *_ in call.made
        ]
        numbered = list(enumerate(call.made, self.inputs))
        self._leaves = [index for index, x in numbered if x.is_leaf]
        returned = call.result.holes if isinstance(call.result, Template) else [call.result]
        mentioned: set[object] = {x for x in returned if type(x) is int} | schedule.used
        mentioned.update(*call.grads, *call.data, *call.tracked, *call.aliases)
        mentioned.update(*(store.args for store in call.stores), *(view[:2] for view in call.views))
        mentioned.update(*(store.args[-1] for store in call.stores if type(store.args[-1]) is tuple))
        mentioned.update(*(part.sources + part.tensors for part in call.parts))
        self._unused = [index for index in range(self.inputs) if index not in mentioned]
        # If a check may fail, a gradient goes early only where the eager call drops it unread before any check.
        first = next((index for index, step in enumerate(recorder.steps) if step.can_raise), 0)
        dropped = {grad for grad, time in call.freed.items() if time <= first and grad not in mentioned}
        early = {index for index, grad in call.old_grads.items() if grad in dropped or not schedule.checked}
        self._cleared = [index for index, _ in call.grads if index in early]
        self._at_risk = [index for index, buffer in enumerate(recorder.buffers) if buffer in schedule.at_risk]
        self._kept = {position for position, *_ in self._made}.union(*(part.kept for part in call.parts))
        recorder.steps.clear()

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether it is safe for these inputs."""
        return not _overlap(tensors, self.schedule.written)

    def _undoing(self, tensors: list[Any], given: Sequence[Tree]) -> Callable[[], None]:
        """A function that restores all that a replay changes before its last check."""
        schedule, layouts = self.schedule, self.call.recorder.layouts
        for gpu in schedule.awaited:
            gpu.synchronize()  # so that an earlier call's error is not taken for this one's
        copies = [(x._array, x._array.copy()) for index in self._at_risk if (x := tensors[index])._layout.writeable]
        objects = [given[x.number] if isinstance(x, Given) else x.value for x in schedule.objects_at_risk]
        tables = [(table, table.copy()) for table in (x if isinstance(x, dict) else vars(x) for x in objects)]

        def undo() -> None:
            for array, copy in copies:
                array[...] = copy
            for table, copy in tables:
                table.update(copy)
            for index in schedule.written:
                tensors[index]._memory.version -= 1
            for index in self._cleared:  # the eager call will drop it unread, but may ask whether there is one
                tensors[index]._grad = Full(layouts[self.call.old_grads[index]].like())(0.0)

        return undo

    def __call__(self, found: Found, numbers: Sequence[Tree], answers: list[object]) -> Tree:
        """Raises `CheckFailed` if an op finds a bad value, and leaves everything as it was."""
        call, schedule, inputs, (tensors, objects) = self.call, self.schedule, self.inputs, found
        given = [*objects, *numbers]
        undo = self._undoing(tensors, given) if schedule.checked else None
        # The old gradients go first, as they did in the eager call, so that the new ones can take their memory.
        for index in self._cleared:
            tensors[index]._grad = None
        for index in self._unused:
            tensors[index] = None
        for index in schedule.written:
            tensors[index]._memory.version += 1
        values: list[Any] = [None if x is None else x._array for x in tensors]
        try:
            schedule.run(values, given, answers)
        except CheckFailed:
            assert undo is not None
            undo()
            raise

        memories = {position: tensors[position]._memory if position < inputs else Memory() for position in self._kept}
        for position, offset, layout in self._made:
            array = values[position] if offset is None else layout.window(values[position], offset)
            tensors.append(wrap(array, layout, memories[position], None))
        for index, wanted in call.tracked:
            tensors[index].requires_grad = wanted
        for index in self._leaves:
            tensors[index].requires_grad = True
        for part in call.parts:
            part.record(tensors, values, memories, schedule.numbers)
        for index, owner in call.aliases:
            tensors[index]._edge = tensors[owner]._edge
        for index, base, steps in call.views:
            x = tensors[index]
            x._origin = Origin(x.detach() if base is None else tensors[base], steps, x._memory.history)
        for index, value in call.grads:
            tensors[index]._grad = None if value is None else tensors[value]
        for index, value in call.data:
            tensors[index].data = tensors[value]

        def fill(hole: Any) -> object:
            if type(hole) is int:
                return tensors[hole]
            if type(hole) is tuple:
                return tuple(map(tensors.__getitem__, hole))
            return values[schedule.numbers + hole.number] if type(hole) is Given else hole.value

        for write, args in call.stores:
            write(*map(fill, args))
        return call.result.filled(fill) if isinstance(call.result, Template) else tensors[call.result]
