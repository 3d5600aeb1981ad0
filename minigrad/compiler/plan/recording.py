"""One call as a list of steps over buffers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ...autograd.function import Call
from ...engine.guards.guard import address
from ...engine.guards.rules import Unreplayable, is_plain, spelled
from ...engine.mode import Observer
from ...engine.node import Arg, Differentiable, Memory, Node
from ...engine.op import Op
from ...engine.operand import Operand, wrap
from ...runtime.arrays import NUMBER_LAYOUTS, Layout
from ...runtime.callers import Site, call_site
from ...runtime.host import HOST


class Ref(NamedTuple):
    """An array within a buffer. Buffers are numbered, and the first ones are the inputs."""

    buffer: int
    offset: int
    layout: Layout


class Given(NamedTuple):
    """A number or an object that is only known at run time, by its place among those."""

    number: int


@dataclass(frozen=True)
class Fixed:
    """Anything else that a step takes. Numbers are compared by value, and objects by identity."""

    key: object
    value: Any = field(compare=False)

    @staticmethod
    def of(value: object) -> Fixed:
        def key(x: object) -> object:
            return spelled(x) if is_plain(x) else tuple(map(key, x)) if type(x) is tuple else id(x)

        return Fixed(key(value), value)


Argument = Ref | Given | Fixed


@dataclass(frozen=True)
class Step:
    """An op; or a `replayed` function, or `int` for a `speculated` count, which gives the next `Given` numbers."""

    op: Any
    args: tuple[Argument, ...]
    outs: tuple[Ref, ...]
    line: Site | None = field(compare=False)

    @property
    def can_raise(self) -> bool:
        """Whether it checks the values of its arguments."""
        return isinstance(self.op, Op) and self.op.can_raise(layouts_of(self.args))


def layouts_of(args: Iterable[Argument]) -> tuple[Layout, ...]:
    """The layouts of an op's arguments or results."""

    def layout(x: Argument) -> Layout:
        return x.layout if isinstance(x, Ref) else NUMBER_LAYOUTS[type(x.value) if isinstance(x, Fixed) else float]

    return tuple(map(layout, args))


def numbers_in(result: Any) -> list[Any]:
    """What a `replayed` function gave: the result itself, then level by level all that its tuples hold."""
    found, level = [], [result]
    while level and type(level[0]) is tuple:
        found += level
        level = list(itertools.chain.from_iterable(level))
    return found + level


def _renewed(result: object) -> Any:
    """An equal value whose floats are new objects, so that they can be told from all others."""
    return tuple(map(_renewed, result)) if type(result) is tuple else result * 1.0 if type(result) is float else result


class Rebased(Memory):
    """Stands for `real` on a tape that was recorded when its version was another."""

    def __init__(self, real: Memory, version: int) -> None:
        self.real, self.shift = real, version - real.version

    @property
    def version(self) -> int:
        return self.real.version + self.shift

    @version.setter
    def version(self, version: int) -> None:
        self.real.version = version - self.shift


class Recorder(Observer):
    """Notes the steps. It holds no array, so a recorded call needs no more memory than a plain one."""

    stays = True

    def __init__(self, inputs: Sequence[Operand], given: Sequence[object], strict: bool) -> None:
        self.steps: list[Step] = []
        self.layouts = [x._layout for x in inputs]
        self.inputs = len(inputs)
        #: The first contents of the tensors that were made from data, and those of them that NumPy can see.
        self.constants: dict[int, np.ndarray] = {}
        self.foreign: set[int] = set()
        self._launched: Site | None = None  # the line of the op that is running
        #: The buffers that `replayed` functions read, which they do before any step of a replay has written them.
        self.consulted: set[int | None] = set()
        #: Whether the call has so far changed what one of these objects, given by identity, holds.
        self.has_changed: Callable[[set[int]], bool] = lambda owners: False
        self.lines: dict[int, Site] = {}
        self.fault: Unreplayable | None = None
        self.age, self.strict = Node.of(None).age, strict
        self._buffers = {x._memory: (index, address(x)) for index, x in reversed(list(enumerate(inputs)))}
        #: The buffer of each input, which is that of the first one with the same memory.
        self.buffers = [self._buffers[x._memory][0] for x in inputs]
        #: What `Given` stands for in this call. It is cleared afterwards, since a plan must keep no object alive.
        self.values, self._calling = list(given), False
        self._given = {id(value): index for index, value in enumerate(given)}

    def refuse(self, cause: str, remedy: str) -> None:
        """Note that the line now running cannot be replayed."""
        self.fault = self.fault or Unreplayable(call_site(), cause, remedy)

    def reading(self, x: Operand) -> None:
        if self._calling:
            self._consult([x])
            return
        self.refuse(
            "Python reads a tensor's values (as `.item()`, `if` and printing do)",
            "return the tensor and read it outside, use `where`, or read it in a function under compiler.disable",
        )
        if self.strict and self.fault:
            raise self.fault

    def made(self, x: Operand) -> None:
        if x._backend is HOST and not self._calling:
            index = self._add(x)
            self.constants[index], self.lines[index] = copied(x._array), call_site()
            self.foreign.update([index] * x._memory.foreign)

    def calling(self, function: Callable[..., object]) -> Callable[..., Any]:
        return function if self._calling else lambda *args: self._call(function, args)

    def _call(self, function: Callable[..., object], args: tuple[object, ...]) -> Any:
        if self.has_changed(set(map(id, args))):  # a replay makes its stores last
            self.refuse("an optimizer's setting is changed before its step", "set it outside")
        self.steps.append(Step(function, tuple(map(self.argument, args)), (), call_site()))
        # What it reads and changes, it reads and changes again on each replay.
        self._calling = True
        try:
            result = _renewed(function(*args))
        finally:
            self._calling = False
        for value in numbers_in(result):
            if type(value) is float or (value is result and value) or (type(value) is tuple and value):
                self._given[id(value)] = len(self.values)
            self.values.append(value)
        return result

    def speculating(self, function: Callable[..., int]) -> Callable[..., int]:
        def count() -> int:
            consulted, self._calling = set(self.consulted), True
            try:
                self.values.append(found := function())
            finally:
                self.consulted, self._calling = consulted, False
            self.steps.append(Step(int, (Fixed.of(found),), (), call_site()))
            return found

        return function if self._calling else count

    def launching(self, op: Differentiable) -> None:
        self.check_finished()
        self._launched = call_site()

    def check_finished(self) -> None:
        """An op that raised has no step, and whether it does depends on its values."""
        if self._launched and not self.fault:
            self.fault = Unreplayable(self._launched, "an op's error is caught", "catch it outside")

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        line, self._launched = self._launched, None
        if self._calling:
            self._consult(args)
            return
        # A `Function`, or an op on batched tensors, has been seen already as the ops that it came to.
        is_batched = any(isinstance(x, Operand) and x._layout.batched for x in (*args, *results))
        if isinstance(op, Op) and not (op.is_view or is_batched or isinstance(op, Call)):
            taken = tuple(map(self.argument, args))
            for y in results:
                if self.buffer(y._memory) is None and y._memory.version == 0:  # else it is written in place
                    self._add(y)
            self.steps.append(Step(op, taken, tuple(map(self.ref, results)), line))

    def differentiated(self, node: Node, grads: Sequence[Arg], results: Sequence[Arg]) -> None:
        if any(each.op and each.age > self.age for each in (node, *node.parents())):
            self.refuse("backward reaches ops that ran before the call", "call backward or autograd.grad itself")

    def _consult(self, args: Sequence[object]) -> None:
        self.consulted.update(self.buffer(x._memory) for x in args if isinstance(x, Operand))

    def _add(self, x: Operand) -> int:
        self._buffers[x._memory] = len(self.layouts), address(x)
        self.layouts.append(x._layout)
        return len(self.layouts) - 1

    def buffer(self, memory: Memory) -> int | None:
        """The number of a memory's buffer, if it has been met."""
        found = self._buffers.get(getattr(memory, "real", memory))
        return found and found[0]

    def ref(self, x: Operand) -> Ref:
        """Where a tensor lies, or of a batched one the first example."""
        if x._layout.batched:
            x = wrap(x._array.first, x._array.layout, x._memory, None)
        if self.buffer(x._memory) is None:
            self.refuse("a tensor comes from a source that compile cannot track", "pass it as an argument")
            self._add(x)
        index, start = self._buffers[getattr(x._memory, "real", x._memory)]
        return Ref(index, address(x) - start if x._layout.size else 0, x._layout)

    def given(self, value: object) -> Given | None:
        """The run-time value that this very object is."""
        return Given(self._given[id(value)]) if id(value) in self._given else None

    def argument(self, value: object) -> Argument:
        """What stands for a value in a step."""
        return self.ref(value) if isinstance(value, Operand) else self.given(value) or Fixed.of(value)


def copied(array: np.ndarray) -> np.ndarray:
    """A copy with the same strides, so that offsets into the original hold for it too."""
    low, high = np.lib.array_utils.byte_bounds(array)
    memory = np.zeros(max(high - low, 0), np.uint8)
    if not array.size:
        return array.copy()
    copy = np.ndarray(array.shape, array.dtype, memory, HOST.address(array) - low, array.strides)
    copy[...] = array
    return copy
