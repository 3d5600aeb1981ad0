"""The plans of one function, and the decision for each call: to replay it, to record it or to run it eagerly."""

from __future__ import annotations

import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...engine.guards.coverage import Coverage
from ...engine.guards.guard import Found, Guard
from ...engine.guards.rules import Unreplayable
from ...engine.mode import USES_GRADIENTS, mode
from ...engine.op import Op
from ...engine.trees import Tree
from ...runtime.callers import call_site
from ...runtime.memory import SMALLEST, empty_cache
from ...tensors.tensor import Tensor
from .budget import Budget
from .promoting import promote_for_change, promote_for_fault
from .running import Plan
from .segments import Capture, Gradients, Promoted
from .signature import Signature, differing, signature_of

#: How many signatures are remembered, and for each how many variants, such as train and eval.
_MOST_SIGNATURES, _MOST_VARIANTS = 256, 8
_MOST_NEW_IN_A_ROW, _MOST_WASTED, _MOST_INCOMPLETE, _MOST_MISSES, _MOST_DROPPED = 64, 4, 16, 10, 3
_FIRST_REST = 32
#: A signature that gets a plan counts as having come this many more times, so that rare ones do not push it out.
_WORTH_OF_PLAN = 64
#: All that exist.
caches: weakref.WeakSet[Cache] = weakref.WeakSet()


class Options(NamedTuple):
    """What the keywords of `compile` come to."""

    strict: bool
    graphs: bool


@dataclasses.dataclass(eq=False)
class _Variant:
    """One state of what the function can read: at first with a recording, and then with the plan."""

    guard: Guard
    first: Capture | None = None
    plan: Plan | None = None
    #: Whether the plan's kernels have been compiled.
    is_ready: bool = False


@dataclasses.dataclass
class _Entry:
    """All that is known for one signature."""

    #: How many calls are to run eagerly before the next try, and why.
    rest: int
    reason: str = ""
    calls: int = 0
    variants: list[_Variant] = dataclasses.field(default_factory=list)
    #: Since the last success: the recordings that could not be replayed, those whose state never came again, and
    #: those that ran new code.
    failures: int = 0
    wasted: int = 0
    incomplete: int = 0
    #: How many plans were given up because their replays could seldom be completed.
    dropped: int = 0


class _Replayed(Op):
    """What observers are shown for a replay."""

    label: str

    @property
    def name(self) -> str:
        return self.label


class Cache:
    """Calls `function`. Its guards start from the arguments and from `root`, which is by default the function.

    The cache of a later backward pass shares `promoted` with that of the function.
    """

    def __init__(
        self, function: Callable[..., Tree], root: object = None, *, options: Options, promoted: Promoted | None = None
    ) -> None:
        self.function, self.root, self.options = function, function if root is None else root, options
        self._is_backward = promoted is not None
        self.promoted = Promoted() if promoted is None else promoted
        self.reset()
        caches.add(self)

    def reset(self) -> None:
        """Forget all plans."""
        self.signatures: dict[Signature, _Entry] = {}
        self.latest: _Entry | None = None
        self._budget, self._new_in_a_row, self._warned = Budget(), 0, set[str]()
        self._promotions = len(self.promoted)
        self._forget_coverage()

    def _forget_coverage(self) -> None:
        self.coverage = Coverage()
        self.coverage.watches_gradients = Gradients not in self.promoted
        #: The guards of the last recording, and the coverage's size when two recordings last agreed.
        self._guards, self._confirmed = list[Guard](), -1

    def __call__(self, args: Sequence[Tree], kwargs: Mapping[str, Tree], numbers: Sequence[Tree] = ()) -> Tree:
        """`function(*args, *numbers, **kwargs)`, where the numbers may change without a new recording."""
        eager = functools.partial(self.function, *args, *numbers, **kwargs)
        observers = mode.observers  # such as anomaly mode, or the recorder of an enclosing function
        if mode.levels or (observers and any(observer.needs_ops for observer in observers)):
            return eager()
        if len(self.promoted) != self._promotions:  # the plans have recorded what is now a Python step
            self.reset()
        key, roots = signature_of(args, kwargs), [self.root, args, kwargs]
        entry = self.latest = self.signatures.get(key) or self._new_entry(key)
        self._new_in_a_row = 0 if entry.calls else self._new_in_a_row
        entry.calls += 1
        matching = None
        for variant in entry.variants:
            if (found := variant.guard.check(roots)) is not None:
                if variant is not entry.variants[0]:
                    entry.variants = [variant, *(other for other in entry.variants if other is not variant)]
                if variant.plan and self._is_ready(entry, variant) and variant.plan.replays[0].accepts(found[0]):
                    self._budget.earn(replays=True)
                    if observers:
                        return self._observed(variant.plan, roots, found, numbers, eager)
                    return variant.plan(roots, found, numbers, eager)
                matching, found = variant, None
                break
        self._budget.earn(replays=False)
        entry.rest -= 1
        if entry.rest >= 0 or (matching and matching.plan) or not self._budget.pay_for_recording(entry.calls):
            return eager()
        return self._record(key, entry, matching, roots, numbers, eager)

    def _is_ready(self, entry: _Entry, variant: _Variant) -> bool:
        assert variant.plan is not None
        if variant.plan.misses > _MOST_MISSES:
            entry.variants = entry.variants[1:]
            entry.rest, entry.dropped = (_FIRST_REST << min(entry.dropped, 8)) - _FIRST_REST, entry.dropped + 1
            if entry.dropped == _MOST_DROPPED:
                what = "what a Python step returns or stores, or to how many elements a mask selects"
                entry.reason = self._thrashes(
                    what, "move all that depends on it into a function under compiler.disable"
                )
            return False
        if not (variant.is_ready or self._budget.has_waiting_kernels):
            try:
                self._finish(variant)
            except Unreplayable as fault:
                entry.variants = entry.variants[1:]
                self._fail(entry, fault, tolerated=False)
        return variant.is_ready

    def _observed(
        self, plan: Plan, roots: list[Tree], found: Found, numbers: Sequence[Tree], eager: Callable[[], Tree]
    ) -> Tree:
        op = _Replayed(f"compiled {getattr(self.function, '__name__', 'function')}")
        for observer in mode.observers:
            observer.launching(op)
        result = plan(roots, found, numbers, eager)
        node = result.grad_fn if isinstance(result, Tensor) else None
        for observer in mode.observers:
            observer.applied(op, (), found[0][plan.replays[0].inputs :], node)
        return result

    def _new_entry(self, key: Signature) -> _Entry:
        self._new_in_a_row += 1
        self._budget.signatures += 1
        if self._new_in_a_row >= _MOST_NEW_IN_A_ROW:
            what = f"the shapes, Python values or objects of {differing(key, next(reversed(self.signatures), key))}"
            self._thrashes(what, "pad to a few shapes, pass numbers as tensors, and leave out unused arguments")
        while len(self.signatures) >= _MOST_SIGNATURES:  # halve all counts, and forget those that reach zero
            for entry in self.signatures.values():
                entry.calls //= 2
            self.signatures = {other: entry for other, entry in self.signatures.items() if entry.calls}
        # Arguments that never come again should cost nothing.
        return self.signatures.setdefault(key, _Entry(rest=int(self.coverage.size > 0)))

    def _record(
        self,
        key: Signature,
        entry: _Entry,
        variant: _Variant | None,
        roots: list[Tree],
        numbers: Sequence[Tree],
        eager: Callable[[], Tree],
    ) -> Tree:
        """Make the call. If `variant` has a recording that this one agrees with, the next call is a replay."""
        coverage, first = self.coverage, variant.first if variant else None
        changed = entry.variants[0].guard.difference(roots) or "" if entry.variants and not variant else ""
        # Two variants are usual, with and without earlier gradients. More come from a Python step, such as a router.
        if changed.endswith(".grad") and len(entry.variants) > 2 and len(self._guards) > 1:
            self.promoted.setdefault(Gradients, USES_GRADIENTS)
        if promote_for_change(self.promoted, coverage, changed):
            self.reset()
            return eager()
        capture = Capture(coverage, self.promoted, self._guards, first, self.options.strict)
        try:
            if any(part is np.ndarray for part in key):
                raise Unreplayable(call_site(), "an argument is a NumPy array", "pass minigrad.from_numpy(array)")
            capture.start(roots, numbers)
        except Unreplayable as fault:
            if promote_for_fault(self.promoted, coverage, fault):
                self.reset()
                return eager()
            self._fail(entry, fault, tolerated=not entry.failures)
            return eager() if entry.rest > 0 else self._record(key, entry, None, roots, numbers, eager)
        result, guard = capture.run(eager), capture.segments[0].guard
        entry.variants = [other for other in entry.variants if other is not variant]
        # An optimizer's state grows when a parameter gets its first gradient.
        is_growing = capture.steps and capture.fault and capture.fault.cause.endswith(".state")
        if capture.has_other_gradients or (is_growing and coverage.size == guard.size):
            self.promoted.setdefault(Gradients, USES_GRADIENTS)
        try:
            if len(self.promoted) != self._promotions:
                return result
            if self._is_backward and capture.steps:  # of a hook
                entry.rest = _FIRST_REST << 8
                return result
            if coverage.fault:
                raise coverage.fault
            if coverage.size > guard.size:  # code has run that the guard did not allow for
                entry.incomplete += 1
                if entry.incomplete > _MOST_INCOMPLETE:
                    raise Unreplayable(call_site(), "each call runs new code", "define classes and functions outside")
                return result
            if capture.fault:
                raise capture.fault
            self._guards = [segment.guard for segment in capture.segments]
            if first and first.segments[0].guard.source == guard.source:
                first.compare(capture)
                self._confirmed = coverage.size
            # Of many signatures only one is recorded twice, which shows that the code does the same each time.
            elif not (self._budget.is_limited and self._confirmed == coverage.size):
                self._remember(entry, _Variant(guard, first=capture), roots)
                return result
            self._remember(entry, self._planned(capture), roots)
            entry.failures = entry.wasted = entry.incomplete = 0
            entry.calls += _WORTH_OF_PLAN
        except Unreplayable as fault:
            if promote_for_fault(self.promoted, coverage, fault):
                self.reset()
            else:  # what a Python step does only now and then may just have fallen on one of two recordings
                self._fail(entry, fault, entry.failures < (3 if first and capture.steps else variant is None))
        return result

    def _planned(self, capture: Capture) -> _Variant:
        plan = Plan(capture, self.options.graphs)
        variant = _Variant(capture.segments[0].guard, plan=plan)
        self._budget.plan(task for replay in plan.replays for task in replay.schedule.tasks)
        if not self._budget.has_waiting_kernels:
            self._finish(variant)
        return variant

    def _finish(self, variant: _Variant) -> None:
        assert variant.plan is not None
        op, replays = _Replayed("plan"), variant.plan.replays
        for observer in mode.observers:
            observer.preparing(op)
        for replay in replays:
            replay.finish(functools.partial(Cache, options=self.options, promoted=self.promoted))
        for observer in mode.observers:
            observer.applied(op, (), (), None)
        variant.is_ready = True
        if not self._budget.is_limited and any(replay.schedule.sizes[1] >= SMALLEST for replay in replays):
            empty_cache()  # the eager calls left many blocks, and the plan needs its memory in one

    def _remember(self, entry: _Entry, variant: _Variant, roots: list[Tree]) -> None:
        entry.variants = [variant, *entry.variants]
        if len(entry.variants) > _MOST_VARIANTS:
            entry.wasted += entry.variants.pop().plan is None
        if entry.wasted >= _MOST_WASTED:
            name = entry.variants[1].guard.difference(roots) or "its state"
            entry.reason = self._thrashes(name, "keep it in a tensor, or read it outside the function")
            entry.variants, entry.wasted = [each for each in entry.variants if each.plan], 0
            self._rest(entry)

    def _fail(self, entry: _Entry, fault: Unreplayable, tolerated: bool) -> None:
        """One call that cannot be replayed may have been a first of its kind, such as one that fills a cache."""
        self._forget_coverage()  # later calls may not run the lines that are at fault
        entry.reason = str(fault)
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

    def _thrashes(self, what: str, remedy: str) -> str:
        message = f"compile: the function called at {call_site()} is seldom replayed, because of changes to {what}"
        self._warn("thrashes", message := f"{message}; {remedy}")
        return message

    def _warn(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            warnings.warn(message, stacklevel=2)
