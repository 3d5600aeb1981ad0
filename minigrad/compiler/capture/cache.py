"""The plans of one function, and the decision for each call: to replay it, to record it or to run it eagerly."""

from __future__ import annotations

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...engine.guards.coverage import Coverage
from ...engine.guards.guard import Found, Guard
from ...engine.guards.reach import Reach
from ...engine.guards.rules import Unreplayable
from ...engine.mode import mode, observing
from ...engine.op import Op
from ...engine.trees import Tree
from ...ops.functors.functor import forget_traces
from ...runtime.callers import call_site
from ...tensors.tensor import Tensor
from ..plan.replay import Recording, Replay
from ..plan.schedule import CheckFailed
from .signature import Signature, differing, modes, signature_of

#: How many signatures are remembered, and for each how many variants, such as train and eval.
_MOST_SIGNATURES, _MOST_VARIANTS = 64, 8
_MOST_NEW_IN_A_ROW, _MOST_WASTED, _MOST_INCOMPLETE = 16, 4, 16
_FIRST_REST = 32


class Options(NamedTuple):
    """What the keywords of `compile` come to."""

    strict: bool
    graphs: bool


@dataclasses.dataclass
class _Variant:
    """One state of what the function can read: at first with a recording, and then with the replay."""

    guard: Guard
    first: Recording | None = None
    replay: Replay | None = None


@dataclasses.dataclass
class _Entry:
    """All that is known for one signature."""

    #: How many calls are to run eagerly before the next try.
    rest: int
    variants: list[_Variant] = dataclasses.field(default_factory=list)
    #: Since the last success: the recordings that could not be replayed, those whose state never came again, and
    #: those that ran new code.
    failures: int = 0
    wasted: int = 0
    incomplete: int = 0


class _Replayed(Op):
    """What observers are shown for a replay."""

    label: str

    @property
    def name(self) -> str:
        return self.label


class Cache:
    """Calls `function`. Its guards start from the arguments and from `root`, which is by default the function."""

    def __init__(self, function: Callable[..., Tree], root: object = None, *, options: Options) -> None:
        self.function, self.root, self.options = function, function if root is None else root, options
        self.coverage = Coverage()
        self.signatures: dict[Signature, _Entry] = {}
        self.new_in_a_row = 0
        self.warned: set[str] = set()

    def __call__(self, args: Sequence[Tree], kwargs: Mapping[str, Tree], numbers: Sequence[Tree] = ()) -> Tree:
        """`function(*args, *numbers, **kwargs)`, where the numbers may change without a new recording."""
        observers = mode.observers  # such as anomaly mode, or the recorder of an enclosing function
        if mode.levels or (observers and any(observer.needs_ops for observer in observers)):
            return self.function(*args, *numbers, **kwargs)
        key, roots = signature_of(args, kwargs), [self.root, args, kwargs]
        entry = self.signatures.pop(key, None) or self._new_entry(key)
        self.signatures[key] = entry
        matching = None
        for variant in entry.variants:
            if (found := variant.guard.check(roots)) is not None:
                if variant is not entry.variants[0]:
                    entry.variants = [variant, *(other for other in entry.variants if other is not variant)]
                if variant.replay is not None and variant.replay.accepts(found[0]):
                    self.new_in_a_row = 0
                    try:
                        return (
                            self._observed(variant.replay, found, numbers)
                            if observers
                            else variant.replay(found, numbers)
                        )
                    except CheckFailed:
                        pass  # all has been undone, and the eager call raises where the function can catch it
                matching, found = variant, None
                break
        if entry.rest > 0 or (matching and matching.replay):
            entry.rest -= 1
            return self.function(*args, *numbers, **kwargs)
        return self._record(key, entry, matching, roots, numbers)

    def _observed(self, replay: Replay, found: Found, numbers: Sequence[Tree]) -> Tree:
        op = _Replayed(f"compiled {getattr(self.function, '__name__', 'function')}")
        for observer in mode.observers:
            observer.launching(op)
        result = replay(found, numbers)
        node = result.grad_fn if isinstance(result, Tensor) else None
        for observer in mode.observers:
            observer.applied(op, (), found[0][replay.inputs :], node)
        return result

    def _new_entry(self, key: Signature) -> _Entry:
        self.new_in_a_row += 1
        is_full = len(self.signatures) >= _MOST_SIGNATURES
        oldest = self.signatures.pop(next(iter(self.signatures))).variants if is_full else []
        if self.new_in_a_row >= _MOST_NEW_IN_A_ROW or (is_full and not any(variant.replay for variant in oldest)):
            what = f"the shapes, Python values or objects of {differing(key, next(reversed(self.signatures), key))}"
            self._thrashes(what, "pad to a few shapes, pass numbers as tensors, and leave out what is not read")
        # Arguments that never come again should cost nothing.
        return _Entry(rest=int(self.coverage.size > 0))

    def _record(
        self, key: Signature, entry: _Entry, variant: _Variant | None, roots: list[Tree], numbers: Sequence[Tree]
    ) -> Tree:
        """Make the call. If `variant` has a recording that this one agrees with, the next call is a replay."""
        self.new_in_a_row, coverage = 0, self.coverage
        eager = functools.partial(self.function, *roots[1], *numbers, **roots[2])
        try:
            if any(part is np.ndarray for part in key):
                raise Unreplayable(call_site(), "an argument is a NumPy array", "pass minigrad.from_numpy(array)")
            reach = Reach(coverage, dict(zip(("", "args", "kwargs"), roots)))
            call, known = Recording(reach, numbers, self.options.strict), reach.size
            del reach  # it holds the old gradients
        except Unreplayable as fault:
            self._fail(entry, fault, tolerated=not entry.failures)
            return eager() if entry.rest > 0 else self._record(key, entry, None, roots, numbers)
        forget_traces()  # so that the code of functors runs, and is seen
        with observing(call.recorder), coverage.taking():
            result = eager()
        entry.variants = [other for other in entry.variants if other is not variant]
        try:
            if coverage.fault:
                raise coverage.fault
            if coverage.size > known:  # code has run that the guard did not allow for
                entry.incomplete += 1
                if entry.incomplete > _MOST_INCOMPLETE:
                    raise Unreplayable(call_site(), "each call runs new code", "define classes and functions outside")
                return result
            if modes() != key[0]:
                call.recorder.refuse("the call changes grad mode or autocast", "use a with block")
            call.finish(result)
            if variant is None or variant.first is None or variant.guard.source != call.guard.source:
                self._remember(entry, _Variant(call.guard, first=call), roots)
            else:
                variant.first.compare(call)
                self._remember(entry, _Variant(call.guard, replay=self._planned(call)), roots)
                entry.failures = entry.wasted = entry.incomplete = 0
        except Unreplayable as fault:
            self._fail(entry, fault, tolerated=variant is None and not entry.failures)
        return result

    def _planned(self, call: Recording) -> Replay:
        op = _Replayed("plan")
        for observer in mode.observers:
            observer.preparing(op)
        replay = Replay(call, functools.partial(Cache, options=self.options), self.options.graphs)
        for observer in mode.observers:
            observer.applied(op, (), (), None)
        return replay

    def _remember(self, entry: _Entry, variant: _Variant, roots: list[Tree]) -> None:
        entry.variants = [variant, *entry.variants]
        if len(entry.variants) > _MOST_VARIANTS:
            entry.wasted += entry.variants.pop().replay is None
        if entry.wasted >= _MOST_WASTED:
            name = entry.variants[1].guard.difference(roots) or "its state"
            self._thrashes(name, "keep it in a tensor, or read it outside the function")
            entry.variants, entry.wasted = [each for each in entry.variants if each.replay], 0
            self._rest(entry)

    def _fail(self, entry: _Entry, fault: Unreplayable, tolerated: bool) -> None:
        """One call that cannot be replayed may have been a first of its kind, such as one that fills a cache."""
        self.coverage = Coverage()  # later calls may not run the lines that are at fault
        if tolerated:
            entry.failures += 1
            return
        if self.options.strict:
            raise fault
        self._rest(entry)
        self._warn("cannot be replayed", f"{fault}. The function runs uncompiled.")

    def _rest(self, entry: _Entry) -> None:
        entry.rest = _FIRST_REST << min(entry.failures, 8)
        entry.failures += 1

    def _thrashes(self, what: str, remedy: str) -> None:
        message = f"compile: the function called at {call_site()} is seldom replayed, because of changes to {what}"
        self._warn("thrashes", f"{message}; {remedy}")

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self.warned:
            self.warned.add(kind)
            warnings.warn(message, stacklevel=2)
