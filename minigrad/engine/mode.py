"""What a thread does with the ops that it applies: whether the tape records them, and who observes them."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, ParamSpec, TypeVar, TypeVarTuple

from ..formula.symbol import untraceable
from ..runtime.arrays import Launch
from ..runtime.dtypes import FLOATS, DType, float64
from ..runtime.interrupts import block
from .node import Arg, Differentiable, Edge, Node

_Args = TypeVarTuple("_Args")
_P = ParamSpec("_P")
_R = TypeVar("_R")
#: The reasons of functions that are Python steps only sometimes: a backward pass, and those that use `.grad`.
USES_GRADIENTS = "which parameters get a gradient changes from call to call"
CROSSES_STEP = "the backward pass reaches ops that ran before a Python step, or before the call"


class Observer:
    """Watches the ops of one thread, be they forward, backward or an update: see `observing`."""

    #: Whether it must see even the ops that are hidden from the others.
    stays = False
    #: If False, a compiled function may be replayed while it watches, and then counts as one op.
    needs_ops = True
    #: If False, it sees a `Function` as one op, and not the ops of its `forward`.
    enters_functions = True
    #: Whether it makes sure that no gradient is lost where NumPy is given a tensor that requires grad.
    follows_reads = False

    def preparing(self, op: Differentiable) -> None:
        """Called before an op is checked and compiled for layouts that it has not met."""

    def launching(self, op: Differentiable) -> Launch | None:
        """Called just before the work of each op but a view. A launch that it returns is run instead."""

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        """Called after each op, with its node if the tape recorded it."""

    def walking(self, roots: Sequence[Edge], targets: Sequence[Edge] | None) -> None:
        """Called before a backward pass. Without `targets` it fills `.grad`."""

    def differentiated(self, node: Node, grads: Sequence[Arg], results: Sequence[Arg]) -> None:
        """Called after the ops of each node's backward, with the gradients that went in and came out."""

    def made(self, x: Arg) -> None:
        """Called when a tensor has been made from data."""

    def wrapped(self, x: Arg) -> None:
        """Called when a tensor has been made without an op, over memory that exists, as by `detach`."""

    def reading(self, x: Arg) -> None:
        """Called before Python reads a tensor's values."""

    def reading_attribute(self, owner: object, name: str) -> None:
        """Called when minigrad reads an attribute on behalf of its caller, whose code need not name it."""

    def assigning(self, owner: object, name: str) -> None:
        """Called before an attribute of a module, or the `data` of a tensor, is set."""

    def detaching(self, x: Arg) -> None:
        """Called with what `detach` is about to return for a tensor that requires grad."""

    def calling(self, function: Callable[..., _R]) -> Callable[..., _R]:
        """Called before a `replayed` function. What it returns is called instead."""
        return function

    def speculating(self, function: Callable[..., int]) -> Callable[..., int]:
        """Called before a `speculated` function. What it returns is called instead."""
        return function

    def stepping(self, function: Callable[..., _R], key: object, reason: str) -> Callable[..., _R]:
        """Called before a function that is, or may become, a `python_step`. What it returns is called instead."""
        return function


def _left_over(*call: object) -> NoReturn:
    untraceable("a value left over from another call", "do not store a formula's inputs or results")


class Checking(NamedTuple):
    """How the gradient checker runs a function."""

    #: Whether float64 takes the place of the narrower floats.
    lifts: bool
    #: Whether detached values stay those of the first call.
    holds: bool


class _Mode(threading.local):
    """What this thread does with the ops that it applies."""

    def __init__(self) -> None:
        self.recording = True
        self.observers: tuple[Observer, ...] = ()
        #: For observers: the node whose backward is running.
        self.differentiating: Node | None = None
        #: Whether the running backward pass keeps the graph for another.
        self.retaining = False
        #: The name of the forward-mode transform, such as `jvp`, on whose behalf the running backward pass is made.
        self.pushing: str | None = None
        #: What to call when the running backward pass has filled `.grad`.
        self.then: dict[Callable[[], object], None] | None = None
        self.checking: Checking | None = None
        #: Whether a compiled function is running.
        self.compiling = False
        #: The `vmap` calls that are running, outermost first.
        self.levels: tuple[Any, ...] = ()
        #: Takes over the ops on tensors that only stand for a formula's values.
        self.tracer: Callable[..., Arg] = _left_over


mode = _Mode()


def lifted(dtype: DType) -> DType:
    """The dtype to make or cast a tensor in, when code asks for this one."""
    return float64 if mode.checking and mode.checking.lifts and dtype in FLOATS else dtype


@block
def observing(*observers: Observer, instead: bool = False) -> Iterator[None]:
    """Show every op that this thread applies inside the block to `observers`, besides or `instead` of the others."""
    before = mode.observers
    mode.observers = (*(each for each in before if each.stays or not instead), *observers)
    try:
        yield
    finally:
        mode.observers = before


def replayed(function: Callable[[*_Args], _R]) -> Callable[[*_Args], _R]:
    """Mark a function that a compiled step calls again on every replay, as for random keys or Adam's corrections.

    It returns None, a large integer, or nested tuples of numbers. The integer, the tuples and their floats stay
    current where they reach an op or another such function as they are. Anything computed from them does not.

    It may change only the attributes or items of its arguments, which a failed replay restores. One that takes no
    mutable argument is assumed to act outside the process, which cannot be undone.
    """

    @functools.wraps(function)
    def call(*args: *_Args) -> _R:
        observed: Callable[..., _R] = function
        for observer in mode.observers:
            observed = observer.calling(observed)
        return observed(*args)

    return call


def speculated(function: Callable[[], int]) -> int:
    """A count that depends on a tensor's values. A replay assumes that it is as recorded, so an op must check that."""
    for observer in mode.observers:
        function = observer.speculating(function)
    return function()


def as_step(function: Callable[_P, _R], key: object, reason: str = "") -> Callable[_P, _R]:
    """`function` as `python_step` would call it. Functions with the same `key` become Python steps together."""
    for observer in mode.observers:
        function = observer.stepping(function, key, reason)
    return function


def python_step(reason: str = "") -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Mark a function that each replay of a compiled function calls as Python, between two recorded segments.

    Without a `reason` its ops are recorded like any others, until something in it turns out not to be replayable.
    """

    def mark(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            return as_step(function, function, reason)(*args, **kwargs)

        return call

    return mark
