"""A recorded call with all that it left behind, and the replay that leaves the same."""

from __future__ import annotations

import pickle
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...engine.node import Memory
from ...engine.operand import Origin, wrap
from ...ops.inplace import overlap
from ...runtime.arrays import Array
from ...runtime.memory import SMALLEST, empty_cache
from ...tensors.tensor import Tensor
from ..capture.census import Census, Unreplayable
from ..capture.reach import Place
from ..capture.watch import Watch, place_on_tape
from .recording import Given, Recorder, Ref
from .schedule import Schedule
from .suspended import Suspended, parts_of, share_state
from .template import Template


class _Made(NamedTuple):
    """A tensor that the call made and that outlives it."""

    ref: Ref
    is_leaf: bool


class _Container(NamedTuple):
    """A hole for a list, dict or batch among the arguments."""

    number: int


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

    def __init__(self, watch: Watch, inputs: Sequence[Tensor], numbers: Sequence[Any], strict: bool) -> None:
        self.watch, self.recorder = watch, Recorder(inputs, numbers, strict)
        self._values, self._draws = watch.read(), watch.draws()
        self.recorder.has_changed = partial(watch.has_changed, self._values)
        self._before = list(map(_Before.of, inputs))

    def finish(self, result: Any, census: Census, containers: Sequence[object]) -> None:
        """Note the result and the changes. Raises `Unreplayable`."""
        recorder, values, before = self.recorder, self._values, self._before
        del self._values, self._before, recorder.has_changed
        recorder.check_finished()
        inputs = {index: x for index, was in enumerate(before) if (x := was.tensor()) is not None}
        self._tensors: list[Any] = [inputs.get(index) for index in range(len(before))]
        self._numbers = {id(x): index for index, x in inputs.items()}
        try:
            self._note_changes(values, census)
            self._note_tensors(inputs, before)
            self._note_result(result, inputs, containers)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
            recorder.refuse(f"the result holds something that cannot be copied ({error})", "return tensors")
        finally:
            del self._tensors, self._numbers
        if recorder.fault:
            raise recorder.fault

    def _number(self, x: Tensor) -> int:
        if id(x) not in self._numbers:
            self._numbers[id(x)] = len(self._tensors)
            self._tensors.append(x)
        return self._numbers[id(x)]

    def _note_changes(self, values: Sequence[Any], census: Census) -> None:
        def refuse(name: str, cause: str, remedy: str) -> None:
            if self.recorder.fault is None and (line := census.line_of(name)):
                self.recorder.fault = Unreplayable(line, cause, remedy)
            self.recorder.refuse(cause, remedy)

        #: The places that get a tensor, by its number, or else a flag.
        self.stores: list[tuple[Place, int | None, object]] = []
        for place, value in self.watch.changes(values):
            if place.is_writeable and isinstance(value, Tensor | bool | None):
                self.stores.append(
                    (place, self._number(value), None) if isinstance(value, Tensor) else (place, None, value)
                )
            else:
                refuse(place.name, f"the call changes {place.name}", "change it outside, or make it one tensor")
        for (name, first), (_, second) in zip(self._draws, self.watch.draws()):
            if first != second:
                refuse(
                    name,
                    f"random numbers in Python are drawn from {name}",
                    "draw them with minigrad.rand, or pass them in",
                )

    def _note_tensors(self, inputs: dict[int, Tensor], before: Sequence[_Before]) -> None:
        #: The tensors whose `.grad` or `.data` is set, each with the number of its value, and whose `requires_grad` is.
        self.grads: list[tuple[int, int | None]] = []
        self.data: list[tuple[int, int]] = []
        self.tracked: list[tuple[int, bool]] = []
        written = {y.buffer for step in self.recorder.steps for y in step.outs}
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
            if self.recorder.buffer(x._memory) in written and self.watch.sees(x):
                self.recorder.refuse(
                    "a tensor is edited whose memory the code names as a NumPy array", "use the tensor"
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

    def _note_result(self, result: Any, inputs: dict[int, Tensor], containers: Sequence[object]) -> None:
        recorder, tensors = self.recorder, self._tensors
        given = {id(each): _Container(index) for index, each in enumerate(containers)}

        def hole(value: Any) -> object:
            return self._number(value) if isinstance(value, Tensor) else recorder.given(value) or given.get(id(value))

        is_tensor = isinstance(result, Tensor)
        self.result = self._number(result) if is_tensor else Template(result, self.watch.objects, hole)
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
        self.parts = [Suspended(part, recorder, self.watch.objects, numbers) for part in parts_of(recorder, owners)]
        templates = [x for x in (self.result, *(part.template for part in self.parts)) if isinstance(x, Template)]
        if share_state(self.parts, [*given, *(self.result.copied if isinstance(self.result, Template) else ())]):
            cause = "a hook or a Function shares a list or the like with the caller, or with another result's"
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
                what = f"{name} gets other arguments" if first.op == second.op else "another op runs"
                raise Unreplayable(second.line, f"{what} than in the call before", remedy)
        for buffer, array in b.constants.items():
            if buffer not in a.constants or a.constants[buffer].tobytes() != array.tobytes():
                raise Unreplayable(b.lines[buffer], "a tensor is made from other data than in the call before", remedy)
        if self._outline() != other._outline():
            b.refuse("the call returns or stores something else than the call before", remedy)
            raise b.fault or AssertionError

    def _outline(self) -> object:
        stores = [(id(place), *rest) for place, *rest in self.stores]
        parts = [(part.outputs, part.sources) for part in self.parts]
        effects = stores, self.grads, self.data, self.tracked, self.aliases, self.views
        return len(self.recorder.steps), self.result, self.made, effects, parts


class Replay:
    """Does what a recording did, to other tensors of the same kinds."""

    def __init__(self, call: Recording, compile: Callable[..., Callable[..., Any]], graphs: bool) -> None:
        recorder, buffers = call.recorder, Counter(x.ref.buffer for x in call.made)
        self.call, self.inputs = call, recorder.inputs
        saved = set().union(*(part.buffers for part in call.parts))
        self.schedule = schedule = Schedule(recorder, buffers, saved, graphs)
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
        mentioned = {*(x for x in returned if type(x) is int), *(value for _, value, _ in call.stores)}
        mentioned.update(
            *call.grads, *call.data, *call.tracked, *call.aliases, *(view[:2] for view in call.views), schedule.used
        )
        mentioned.update(*(part.sources + part.tensors for part in call.parts))
        self._unused = [index for index in range(self.inputs) if index not in mentioned]
        self._cleared = [index for index, _ in call.grads if index < self.inputs]
        self._kept = {position for position, *_ in self._made}.union(*(part.kept for part in call.parts))
        recorder.steps.clear()
        if schedule.sizes[1] >= SMALLEST:
            empty_cache()  # what the plain calls left lies in pieces, and the plan needs its memory in one

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether it is safe for these inputs."""
        return not _overlap(tensors, self.schedule.written)

    def __call__(self, tensors: list[Any], numbers: Sequence[Any], containers: Sequence[object]) -> Any:
        call, schedule, inputs = self.call, self.schedule, self.inputs
        # The old gradients go first, as they did in the plain call, so that the new ones can take their memory.
        for index in self._cleared:
            tensors[index]._grad = None
        for index in self._unused:
            tensors[index] = None
        for index in schedule.written:
            tensors[index]._memory.version += 1
        values: list[Any] = [None if x is None else x._array for x in tensors]
        schedule.run(values, numbers)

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
        for place, value, flag in call.stores:
            place.write(flag if value is None else tensors[value])
        if not isinstance(call.result, Template):
            return tensors[call.result]
        sources: dict[type, Sequence[Any]] = {Given: values[schedule.numbers :], _Container: containers}
        return call.result.filled(lambda x: tensors[x] if type(x) is int else sources[type(x)][x.number])
