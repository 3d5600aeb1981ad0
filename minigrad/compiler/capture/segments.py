"""Record a call as segments, with a Python step between each two.

Each segment is recorded as if it were a call of its own, with its own guard. Its result is all that the next Python
step and the later segments can use: the step's arguments, and every tensor that is still alive.
"""

from __future__ import annotations

import contextlib
import functools
import pickle
import types
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ...engine.guards.coverage import Coverage
from ...engine.guards.guard import Found, Guard
from ...engine.guards.reach import Reach
from ...engine.guards.rules import Unreplayable
from ...engine.mode import CROSSES_STEP, USES_GRADIENTS, Observer, mode
from ...engine.node import Arg, Differentiable, Node
from ...engine.trees import Tree, leaves
from ...ops.functors.functor import forget_traces
from ...runtime.callers import Site, call_site
from ...tensors.tensor import Tensor
from ..plan.replay import Recording
from ..plan.template import Template
from .signature import Signature, modes

#: The functions and `Function`s that have turned out to need Python, each with the reason.
Promoted: TypeAlias = weakref.WeakKeyDictionary[object, str]
_ROOTS = ("", "args", "kwargs", "the result of a Python step", "variables")


class Gradients:
    """The key by which all functions that use `.grad` are promoted together."""


@dataclass(frozen=True)
class PythonStep:
    """Where and why a replay calls a function, and under which grad mode and autocast."""

    name: str
    modes: Signature
    reason: str = field(compare=False)
    line: Site = field(compare=False)


class Handover(NamedTuple):
    """The result of a segment that a Python step follows."""

    call: tuple[Callable[..., Tree], tuple[Tree, ...], tuple[tuple[str, Tree], ...]]
    #: The lists, closures and other mutable objects among the arguments that the segment has made.
    objects: tuple[Tree, ...]
    #: The tensors that are alive: those that the segment has made, and those that it found.
    made: tuple[Tensor, ...]
    older: tuple[Tensor, ...]

    def run(self) -> Tree:
        """Call the Python step."""
        function, args, kwargs = self.call
        return function(*args, **dict(kwargs))

    def roots(self, before: Sequence[Tree], found: Found, result: Tree) -> list[Tree]:
        """What the next segment's guard starts from."""
        return [*before[:3], result, [*found[1], *self.objects, *self.made, *self.older]]


class Follower(Observer):
    """Watches a call for its Python steps, and for the tensors that it makes."""

    stays = True

    def __init__(self, promoted: Promoted) -> None:
        self.promoted, self._outer = promoted, mode.observers

    def _start_segment(self, *observers: Observer) -> None:
        self._tensors, self._age = list[weakref.ref[Tensor]](), Node.of(None).age
        mode.observers = self._observers = (*self._outer, *observers, self)

    def wrapped(self, x: Arg) -> None:
        self._tensors.append(weakref.ref(x))

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        self._tensors += [weakref.ref(y) for y in results if isinstance(y, Tensor)]

    def stepping(self, function: Callable[..., Tree], key: object, reason: str) -> Callable[..., Tree]:
        def call(*args: Tree, **kwargs: Tree) -> Tree:
            if not (why := self._reason(key, reason, (args, kwargs))):
                return self._inside(key, reason, functools.partial(function, *args, **kwargs))
            if reason is USES_GRADIENTS:  # `parameters()` gives a generator, which cannot be copied
                args = tuple(list(x) if isinstance(x, types.GeneratorType) else x for x in args)
            name = getattr(key, "__qualname__", type(key).__name__).replace("._", ".").rpartition("<locals>.")[2]
            step = PythonStep("backward" if name == "accumulate" else name, modes(), why, call_site())
            return self._step(step, Handover((function, args, tuple(kwargs.items())), (), (), ()))

        return call

    def _reason(self, key: object, reason: str, arguments: Tree) -> str | None:
        """Why this call is a Python step, if it is one."""
        is_certain = reason is not USES_GRADIENTS and (
            reason is not CROSSES_STEP or self._reaches_older_ops(leaves(arguments))
        )
        if key in self.promoted or (reason and is_certain):
            return self.promoted.get(key, reason)
        return None if isinstance(key, type) else self.promoted.get(Gradients)

    def _reaches_older_ops(self, outputs: Sequence[object]) -> bool:
        nodes = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn]
        seen = set(nodes)
        for node in nodes:
            if node.age > self._age:
                return True
            parents = {parent for parent in node.parents() if parent.op} - seen
            seen |= parents
            nodes += parents
        return False

    def _completed(self, handover: Handover, older: Sequence[Tensor], existing: Container[object]) -> Handover:
        """With all that the segment has made. `existing` has the identities of the objects that it has not."""
        found = {id(x): x for each in self._tensors if (x := each()) is not None and not x._layout.traced}
        made = [x for key, x in found.items() if key not in existing]
        copied = Template(handover.call, (), lambda x: isinstance(x, Tensor) or id(x) in existing or None).copied
        return Handover(handover.call, tuple(copied.values()), tuple(made), tuple(older))

    def _inside(self, key: object, reason: str, call: Callable[[], Tree]) -> Tree:
        """Make a call that could have been a Python step."""
        return call()

    def _step(self, step: PythonStep, handover: Handover) -> Tree:
        """Make a call that is one."""
        raise NotImplementedError


class Capture(Follower):
    """Records one call. `known` has guards that may fit its segments, and `expected` an earlier recording of it."""

    def __init__(
        self, coverage: Coverage, promoted: Promoted, known: Sequence[Guard], expected: Capture | None, strict: bool
    ) -> None:
        super().__init__(promoted)
        self.segments: list[Recording] = []
        self.steps: list[PythonStep] = []
        #: The first thing that cannot be replayed, and the first state that is not as the earlier recording found it.
        self.fault: Unreplayable | None = None
        self.changed: Unreplayable | None = None
        self._coverage, self._known, self._strict = coverage, known, strict
        self._expected = [segment.guard for segment in expected.segments] if expected else []
        self._running: list[object] = []
        self.has_other_gradients = False

    def start(self, roots: list[Tree], numbers: Sequence[Tree] = ()) -> None:
        """Begin a segment. Raises `Unreplayable`."""
        index, coverage = len(self.segments), self._coverage
        guard = next((each for each in self._known[index : index + 1] if each.size == coverage.size), None)
        found = guard and guard.check_for(None, roots)
        if guard and found:
            guard = guard.for_tensors(found[0])
        else:
            reach = Reach(coverage, dict(zip(_ROOTS, roots)), held=index > 0)
            guard = Guard(reach)
            if (found := guard.check(roots)) is None:
                raise Unreplayable(
                    call_site(), f"{guard.difference(roots)} changes while it is read", "read it outside"
                )
        if 0 < index < len(self._expected) and not self.changed and (name := self._expected[index].difference(roots)):
            self.has_other_gradients = name.endswith(".grad")
            cause = f"{self.steps[-1].name} leaves {name} different on each call, and the code after it can read that"
            self.changed = Unreplayable(call_site(), cause, "keep it in a tensor, or use it only inside Python steps")
        self._roots, self._objects = roots, found[1]
        self.segments.append(Recording(guard, roots, found, coverage, numbers, self._strict and not self._running))

    def run(self, call: Callable[[], Tree]) -> Tree:
        """Make the call, after `start`."""
        forget_traces()  # so that the code of functors runs, and is seen
        before, self._differentiating = modes(), mode.differentiating
        with self._coverage.taking():
            self._start_segment(self.segments[-1].recorder, self._coverage)
            result = call()
        if modes() != before:
            self._refuse(Unreplayable(call_site(), "the call changes grad mode or autocast", "use a with block"))
        with self._noting_faults():
            if not self.fault:
                self.segments[-1].finish(result)
        del self._roots, self._objects, self._known, self._observers, self._outer, self._differentiating
        return result

    def _refuse(self, fault: Unreplayable) -> None:
        self.fault = self.fault or self.segments[-1].recorder.fault or fault

    @contextlib.contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Unreplayable as fault:
            self._refuse(fault.with_traceback(None))
        except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
            cause = f"a Python step takes something that cannot be copied ({error})"
            self._refuse(Unreplayable(call_site(), cause, "pass it tensors, or objects that were made outside"))

    def _inside(self, key: object, reason: str, call: Callable[[], Tree]) -> Tree:
        outer, strict = self._coverage.inside, self.segments[-1].recorder.strict
        self._running.append(key)
        try:
            if not reason:  # a fault in here will make it a Python step
                self._coverage.inside, self.segments[-1].recorder.strict = key, False
            return call()
        finally:
            self._running.pop()
            self._coverage.inside, self.segments[-1].recorder.strict = outer, strict

    def _step(self, step: PythonStep, handover: Handover) -> Tree:
        observers = mode.observers
        if observers is not self._observers or mode.levels or mode.differentiating is not self._differentiating:
            # The library is in the middle of something that no segment can end in.
            cause = f"the Python step {step.name} is inside checkpoint, a transform, a functor or a backward pass"
            self._refuse(Unreplayable(step.line, cause, "call it outside that"))
            if self._running:
                self.promoted.setdefault(self._running[-1], f"it calls {step.name}")
        self.steps.append(step)
        try:
            with self._coverage.paused():
                mode.observers = self._outer if not self.fault else tuple(x for x in observers if not x.stays)
                with self._noting_faults():
                    if not self.fault:
                        segment, older = self.segments[-1], self.segments[-1].alive()
                        existing = {*segment.guard.pinned, *map(id, self._objects), *map(id, older)}
                        segment.finish(handover := self._completed(handover, older, existing))
                result = handover.run()
                if modes() != step.modes:
                    self._refuse(
                        Unreplayable(step.line, f"{step.name} changes grad mode or autocast", "use a with block")
                    )
                with self._noting_faults():
                    if not self.fault:
                        self.start(handover.roots(self._roots, ([], self._objects), result))
        except BaseException:
            self._refuse(Unreplayable(step.line, f"an error of {step.name} is caught", "catch it inside, or outside"))
            raise
        finally:
            mode.observers = observers
            if observers is self._observers:
                self._start_segment(*([] if self.fault else [self.segments[-1].recorder]), self._coverage)
        return result

    def compare(self, other: Capture) -> None:
        """Raise unless the later recording `other` did the same."""
        if other.changed:
            raise other.changed
        for first, second in zip(self.segments, other.segments):
            first.compare(second)
        if self.steps != other.steps:
            raise Unreplayable(call_site(), "the Python steps differ from the last call's", "branch inside them")
