"""A step's ops as a graph of values, which can be evaluated on other tensors, on the tape or off it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from ...engine.guards.rules import Unreplayable
from ...engine.mode import CROSSES_STEP, Observer, mode
from ...engine.node import Arg, Differentiable, Edge, Memory, Node
from ...engine.op import Op, layout_of_arg
from ...engine.operand import wrap
from ...kernels.program import in_order
from ...ops.inplace import edit
from ...ops.shape import Reshape, reshape
from ...runtime.arrays import Launch, Layout
from ...runtime.callers import call_site
from ...runtime.interrupts import block
from ...tape import ADDED_IN_PLACE
from ...tensors.tensor import Tensor


@dataclass(eq=False)
class Value:
    """What `function` makes of `args`, which are values and numbers. An input has no function."""

    layout: Layout
    function: Callable[..., Arg] | None = None
    args: tuple[Arg, ...] = ()

    @property
    def parents(self) -> list[Value]:
        return [x for x in self.args if isinstance(x, Value)]

    @property
    def is_view(self) -> bool:
        return self.function is Tensor.detach or getattr(self.function, "is_view", False) or self._picks_view

    @property
    def _picks_view(self) -> bool:
        return isinstance(self.function, operator.itemgetter) and self.args[0].is_view


def needed_for(outputs: Iterable[Value], known: Container[Value]) -> list[Value]:
    """The values that lead to `outputs`, in order. Nothing behind a `known` one is needed."""
    return in_order(list(outputs), lambda x: () if x in known else x.parents)


def evaluate(outputs: Sequence[Value], known: dict[Value, Arg]) -> list[Arg]:
    """The tensors for `outputs`. All that is computed on the way joins `known`."""
    for x in needed_for(outputs, known):
        if x not in known:
            assert x.function is not None
            args = [known[arg] if isinstance(arg, Value) else arg for arg in x.args]
            # These tensors' strides may not allow the view that those of the recorded ones did.
            known[x] = reshape(args[0], x.function.shape) if isinstance(x.function, Reshape) else x.function(*args)
    return [known[x] for x in outputs]


def _edited(views: Sequence[Callable[..., Arg]], op: Op, base: Tensor, *others: Arg) -> Tensor:
    copy = base._batched_like(*others).clone()
    edit(functools.reduce(lambda x, view: view(x), views, copy), op, *others)
    return copy


class Tracer(Observer):
    """Notes the value of each tensor. One from outside that is not `bind`-ed first is refused."""

    def __init__(self, recording: bool) -> None:
        self.fault: Unreplayable | None = None
        #: The ops that have no result, since they only check their arguments.
        self.checks: list[Value] = []
        #: The tensors that were made from data.
        self.constants: dict[Value, Tensor] = {}
        self.differentiates, self._recording, self._is_launched = False, recording, False
        #: By the identity of each array: the tensors over it, with their values and their memory's version then.
        self._seen: dict[int, list[tuple[Tensor, Value, int]]] = {}
        #: The present value of each memory that an op has filled.
        self._contents: dict[Memory, Value] = {}
        self._nodes: list[Node] = []
        #: The edges of the inputs on which no other input can depend.
        self.fresh: set[Edge | None] = set()
        #: Those of the carry, which has a history in later iterations even if it has none now.
        self.carried: set[Edge | None] = set()

    def bind(self, x: Tensor, value: Value | None = None) -> Value:
        """Give a tensor a value, by default that of a new input."""
        value = value or Value(x._layout)
        self._seen.setdefault(id(x._array), []).insert(0, (x, value, x._memory.version))
        return value

    def distinct(self, x: Tensor) -> Tensor:
        """Bind a new input. If its array is that of another, as when the step captures its first carry, take a view."""
        x = x.view(x.shape) if id(x._array) in self._seen else x
        self.bind(x)
        return x

    def value_of(self, x: Tensor) -> Value:
        """The tape and `detach` make new tensors over known arrays, which their edges tell apart."""
        seen, edge = self._seen.get(id(x._array), []), x._current_edge()
        same = [each for each in seen if each[0] is x] or [each for each in seen if edge and each[0]._edge == edge]
        if not (same or (seen and x.is_leaf)):
            self.refuse("scan cannot track where a tensor is from", "pass it in the carry or in xs")
            return Value(x._layout)
        _, value, version = (same or seen)[0]
        if version != x._memory.version and x._memory in self._contents:  # edited since, through another view
            views, value = _views_to(value), self._contents[x._memory]
            for view in views:
                value = Value(view.layout, view.function, (value,))
        return value if same and mode.recording >= self._recording else Value(x._layout, Tensor.detach, (value,))

    def refuse(self, cause: str, remedy: str) -> None:
        """Note that the line now running cannot be recorded."""
        self.fault = self.fault or Unreplayable(call_site(), cause, remedy)

    def finish(self, inputs: Sequence[Tensor]) -> None:
        """Raise `Unreplayable` if the step, which took these views, cannot be recorded."""
        if any(node.hooks or node.owners for node in (*self._nodes, *(x.grad_fn for x in inputs if x.grad_fn))):
            self.refuse("a tensor of the step gets a hook or retains its gradient", "do that to the results")
        self.launching(None)
        if self.fault:
            raise self.fault

    def launching(self, op: Differentiable | None) -> None:
        if self._is_launched:
            self.refuse("an op's error is caught", "catch it outside")
        self._is_launched = True

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        self._is_launched = False
        if self.fault or not isinstance(op, Op):
            return
        self._nodes += [node] if node else []
        if not op.is_view and any(y._memory.version for y in results):
            return self._edit(op, args, results[0])
        taken = tuple(self.value_of(x) if isinstance(x, Tensor) else x for x in args)
        call = Value((*results, *args)[0]._layout, op, taken)
        self.checks += [] if results else [call]
        is_tuple = len(results) != 1 or isinstance(_inferred(op, args), tuple)
        for index, y in enumerate(results):
            value = self.bind(y, Value(y._layout, operator.itemgetter(index), (call,)) if is_tuple else call)
            if not op.is_view:
                self._contents[y._memory] = value

    def _edit(self, op: Op, args: Sequence[Arg], y: Tensor) -> None:
        """An edit gives a new value to the whole of a memory that the step has made."""
        base, seen = self._contents.get(y._memory), self._seen.get(id(y._array))
        views = [view.function for view in _views_to(seen[0][1]) if view.function] if seen else []
        is_tracked = mode.recording >= self._recording and Tensor.detach not in views and args[0].shape == y.shape
        # The tape adds the gradient of an index in place only where neither is on the tape.
        is_tracked |= mode.differentiating is not None and type(mode.differentiating.op) in ADDED_IN_PLACE
        if base is None or not seen or not is_tracked or (views and not base.layout.contiguous):
            return self.refuse(f"{op.name} modifies a tensor that the step did not make", "use the out-of-place form")
        version, y._memory.version = y._memory.version, y._memory.version - 1  # the arguments were read before
        others = [self.value_of(x) if isinstance(x, Tensor) else x for x in args[1:]]
        y._memory.version = version
        self._contents[y._memory] = Value(base.layout, functools.partial(_edited, views, op), (base, *others))

    def walking(self, roots: Sequence[Edge], targets: Sequence[Edge] | None) -> None:
        """In the loop a gradient follows the inputs' history too, by which one of them may depend on another."""
        self.differentiates = True
        inputs = {x._edge: x for each in self._seen.values() for x, value, _ in each if not value.function and x._edge}
        reached = {*roots}
        for edge in (stack := [*roots]):
            stack += (found := set() if edge in inputs else set(filter(None, edge[0].edges)) - reached)
            reached |= found
        outside = [
            edge for edge in (reached if targets is None else targets) if edge in inputs and edge not in self.fresh
        ]
        if any(
            edge in inputs and (edge[0].op or edge in self.carried) and edge != target
            for edge in reached
            for target in outside
        ):
            self.refuse("a gradient may reach into earlier iterations", "detach the carry, or use func.grad")

    def wrapped(self, x: Tensor) -> None:
        if x._layout.batched:
            self.refuse("vmap is called", "write it with batched ops")

    def made(self, x: Tensor) -> None:
        self.constants[self.bind(x)] = x
        if x._memory.foreign:
            self.refuse("a tensor shares the memory of an array", "make it outside")

    def reading(self, x: Arg) -> None:
        self.refuse("Python reads a tensor's values (as `.item()`, `if` and indexing by a mask do)", "use `where`")

    def calling(self, function: Callable[..., Arg]) -> Callable[..., Arg]:
        self.refuse("random numbers are drawn", "draw those of all steps beforehand, and pass them in xs")
        return function

    def stepping(self, function: Callable[..., Arg], key: object, reason: str) -> Callable[..., Arg]:
        if reason is not CROSSES_STEP:
            self.refuse(f"{getattr(key, '__name__', 'a function')} runs as Python", "use tensor ops or a Functor")
        return function


def _inferred(op: Op, args: Sequence[Arg]) -> object:
    return op.view(args[0]._backend, args[0]._array) if op.is_view else op.infer(*map(layout_of_arg, args))


def _views_to(value: Value) -> list[Value]:
    """The views that lead from the whole of a memory to a value."""
    return [*_views_to(value.args[0]), value] if value.is_view else []


class _Skipping(Observer):
    def launching(self, op: Differentiable) -> Launch:
        return lambda arrays: None


@block
def dry_run(observer: Observer, recording: bool) -> Iterator[None]:
    """Show the ops inside the block to this observer alone, and compute nothing."""
    before = mode.observers, mode.recording, mode.differentiating
    try:
        mode.observers, mode.recording = (observer, _Skipping()), recording
        yield
    finally:
        mode.observers, mode.recording, mode.differentiating = before


def hollow(layout: Layout) -> Tensor:
    """A tensor for a dry run. It has no memory behind it."""
    return wrap(layout.window(layout.like((1,)).allocator()(), 0), layout, Memory(), None)
