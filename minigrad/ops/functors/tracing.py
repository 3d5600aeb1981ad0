"""From Python code on tensors to one `Fused` op.

The code runs on stand-ins: ordinary tensors that hold a symbol in the place of an array. So it takes the same path
through `Tensor` as it would on real ones, and only `apply` tells the difference.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from types import CodeType
from typing import NamedTuple, TypeVar, cast

import numpy as np

from ...engine.mode import Observer, mode, observing
from ...engine.node import Arg, Memory
from ...engine.op import Op, as_operands, check_fit, layout_of_arg
from ...engine.operand import Operand, wrap
from ...formula.derive import chain, gradients
from ...formula.formula import Formula
from ...formula.primitives import ALONG_ROWS, PRIMITIVES, Primitive, Pullback
from ...formula.symbol import Symbol, call, constant, untraceable
from ...kernels.program import in_order
from ...runtime.arrays import Backend, Layout, Shape, dense
from ...runtime.checks import broadcast
from ...runtime.dtypes import FLOATS, NUMBER, DType
from ...runtime.host import HOST
from ...runtime.interrupts import block
from ..fused import Fused, fused
from ..shape import Copy, Reshape, reshape

_REMEDIES = {
    "index": "index with integers and slices, or index by a tensor outside the formula",
    "argmax": "use amax(-1, keepdim=True) along a row",
    "argmin": "use amin(-1, keepdim=True) along a row",
}
_BY_POSITION = {*ALONG_ROWS, PRIMITIVES["uniform"]}
_SMALL = 255
_R = TypeVar("_R")


@lru_cache(maxsize=1024)
def _traced_layout(shape: Shape, dtype: DType, backend: Backend | None) -> Layout:
    return replace(dense(shape, dtype, backend), traced=True)


class _Held(NamedTuple):
    """What a stand-in has for an array. Its symbol is the value that the memory had at `version`."""

    trace: Trace
    symbol: Symbol
    version: int
    editable: bool

    def detached(self) -> _Held:
        return self._replace(symbol=self.symbol.detach())


class Part(NamedTuple):
    """A view that a formula takes. It is taken of the real tensor before the kernel runs, and is one more argument."""

    #: An argument's position, an attribute's name, or another view.
    source: int | str | Part
    op: Op
    result: int

    @property
    def is_of_an_argument(self) -> bool:
        return self.source.is_of_an_argument if isinstance(self.source, Part) else isinstance(self.source, int)


class Binding(NamedTuple):
    """The result of a trace."""

    op: Fused
    #: The op's arguments after the given ones: the tensors, then the numbers, that the code mentioned.
    #: A tensor that was given a name is listed by that, and a view as a `Part`.
    extra: tuple[Arg, ...]
    #: The results that lose their last axis, which a kernel keeps even where a reduction did not.
    dropped: tuple[int, ...]

    def taken_from(self, args: Sequence[Arg], attributes: Mapping[str, Arg]) -> Binding:
        """With tensors in the place of the names and parts, which come first."""
        if not self.extra or type(self.extra[0]) not in (str, Part):
            return self
        views: dict[tuple[object, Op], Arg] = {}

        def taken(x: int | str | Part) -> Arg:
            if not isinstance(x, Part):
                return attributes[x] if isinstance(x, str) else args[x]
            if (key := (x.source, x.op)) not in views:
                whole = taken(x.source)
                views[key] = reshape(whole, x.op.shape) if isinstance(x.op, Reshape) else x.op(whole)
            return views[key][x.result] if isinstance(views[key], tuple) else views[key]

        return Binding(self.op, tuple([taken(x) if type(x) in (str, Part) else x for x in self.extra]), self.dropped)


class Trace(Observer):
    """One run of some code on stand-ins."""

    def __init__(self, name: str, args: Sequence[Arg]) -> None:
        self.name, self.recording = name, mode.recording
        #: Whether the code has read numbers other than its literals, which may be others next time.
        self.has_numbers: Callable[[], bool] = lambda: True
        self.backend = next((x._layout.backend for x in args if isinstance(x, Operand) and x._layout.backend), None)
        self.inputs: list[Symbol] = []
        #: Each real tensor that the formula takes, by identity, with its version then and its symbol.
        self.read: dict[int, tuple[Operand, int, Symbol]] = {}
        #: Where the symbols come from that stand for arguments, attributes and views of those, by their identity.
        self.sources: dict[int, int | str | Part] = {}
        self.parts: dict[Part, Symbol] = {}
        #: False once the code has done something that a later call must do again.
        self.repeatable = True

    @block
    def running(self) -> Iterator[None]:
        """Take over the ops on stand-ins."""
        before, mode.tracer = mode.tracer, self.apply
        try:
            with observing(self):
                yield
        finally:
            mode.tracer = before

    def applied(self, *_: object) -> None:
        self.repeatable = False  # an op on real tensors

    def reading(self, x: Operand) -> None:
        self.repeatable = False

    def calling(self, function: Callable[..., _R]) -> Callable[..., _R]:
        self.repeatable = False  # random numbers are drawn
        return function

    def stepping(self, function: Callable[..., _R], key: object, reason: str) -> Callable[..., _R]:
        self.repeatable = False  # no guard looks into a function under `compiler.disable`
        return function

    def stand_in(self, symbol: Symbol, shape: Shape | None = None, view_of: Operand | None = None) -> Arg:
        """A tensor for a symbol. Its shape may lack the symbol's last axis."""
        shape, backend = symbol.shape if shape is None else shape, None if symbol.say == NUMBER else self.backend
        layout = _traced_layout(shape, symbol.dtype, backend)
        memory = Memory() if view_of is None else view_of._memory
        editable = view_of is None or (self._owns(view_of) and view_of._array.editable)
        return wrap(_Held(self, symbol, memory.version, editable), layout, memory, None)

    def input(self, arg: Operand | float, name: str | None = None) -> Arg:
        """A stand-in for a tensor or a number: the next argument, or else one with a name."""
        layout = layout_of_arg(arg)
        symbol = Symbol(layout.shape, layout.dtype, layout.backend is None)
        x = self.stand_in(symbol)
        x._array = _Held(self, symbol, 0, editable=False)
        self.sources[id(symbol)] = len(self.inputs) if name is None else name
        if name is None:
            self.inputs.append(symbol)
        if isinstance(arg, Operand):
            self.read[id(symbol)] = arg, arg._memory.version, symbol
            if type(arg) is not type(x):
                with suppress(TypeError):  # a subclass with slots of its own
                    x.__class__ = type(arg)
            x.__dict__.update(vars(arg))
        return x

    def symbol(self, x: Arg) -> Symbol:
        """The symbol for a stand-in, a real tensor or a number."""
        if not isinstance(x, Operand):
            (x,) = as_operands(self.name, [x])
            if not isinstance(x, Operand):
                return constant(x)
        if not self._owns(x):
            symbol, self.repeatable = Symbol(x.shape, x.dtype, x._layout.backend is None), False
            return self.read.setdefault(id(x), (x, x._memory.version, symbol))[2]
        if x._array.version != x._memory.version:
            untraceable("a view or detached alias of a value that was edited in place since", "write x = x + y")
        return x._array.symbol

    def _owns(self, x: Operand) -> bool:
        return x._layout.traced and x._array.trace is self

    def _is_dropped(self, x: Arg) -> bool:
        return isinstance(x, Operand) and self._owns(x) and x.shape != x._array.symbol.shape

    def apply(self, op: Op, args: Sequence[Arg], out: Sequence[Operand]) -> Arg:
        """What `apply` does with stand-ins."""
        symbols = [self.symbol(x) for x in args]
        if self.recording and not mode.recording:
            symbols = [x if x.say == NUMBER else x.detach() for x in symbols]
        if op.is_view:
            return self._viewed(op, args[0], symbols[0])
        if not isinstance(op, Fused | Copy):
            untraceable(op.name, *([_REMEDIES[op.name]] if op.name in _REMEDIES else []))
        result = op.function(*symbols) if isinstance(op, Fused) else symbols[0].to(op.dtype or symbols[0].dtype)
        results = result if isinstance(result, tuple) else (result,)
        dropped = any(map(self._is_dropped, args))
        if dropped:
            given = {id(x) for x in symbols}
            steps = [x for x in in_order(results, lambda x: () if id(x) in given else x.parts()) if id(x) not in given]
            if any(x.primitive in ALONG_ROWS for x in steps):
                untraceable(f"{op.name} along an axis that was not the last at first")
            if not all(self._is_dropped(x) or not symbol.shape for x, symbol in zip(args, symbols)):
                untraceable("a reduction without keepdim combined with other tensors", "pass keepdim=True")
        values = [self.stand_in(y, y.shape[:-1] if dropped else y.shape) for y in results]
        for x, value in zip(out, values):
            self._overwrite(op.name, x, value)
        return tuple(values) if isinstance(result, tuple) else values[0]

    def _viewed(self, op: Op, x: Operand, symbol: Symbol) -> Arg:
        """A view of an input is one more input. That of an elementwise result is computed from views of its inputs."""
        steps = [
            y for y in in_order([symbol], lambda y: () if id(y) in self.sources else y.args) if y.shape or y is symbol
        ]
        is_elementwise = not any(y.primitive in _BY_POSITION for y in in_order([symbol], Symbol.parts))
        is_possible = is_elementwise and all(
            y.shape == x.shape and (y.primitive or id(y) in self.sources) for y in steps
        )
        if not (id(symbol) in self.sources or (is_possible and x.ndim)) or (
            isinstance(op, Reshape) and op.shape == x.shape
        ):
            return self._reshaped(op, x, symbol)
        viewed, results = op.view(HOST, np.broadcast_to(0, x.shape)), []
        for index, array in enumerate(viewed if isinstance(viewed, tuple) else [viewed]):
            pieces: dict[int, Symbol] = {}
            for y in steps:
                if y.primitive:
                    pieces[id(y)] = call(y.primitive, [pieces.get(id(arg), arg) for arg in y.args])
                else:
                    part = Part(self.sources[id(y)], op, index)
                    pieces[id(y)] = self.parts.setdefault(part, Symbol(array.shape, y.dtype))
                    self.sources[id(pieces[id(y)])] = part
            results.append(self.stand_in(pieces[id(symbol)], view_of=x))
        return tuple(results) if isinstance(viewed, tuple) else results[0]

    def _reshaped(self, op: Op, x: Operand, symbol: Symbol) -> Arg:
        """Of any other value, only a last axis of length one can go, and come back."""
        shape = op.shape if isinstance(op, Reshape) else None
        if shape in (x.shape, symbol.shape) or (shape and symbol.shape == (*shape, 1)):
            return self.stand_in(symbol, shape, x)
        if {shape, symbol.shape} != {(), (1,)}:
            remedy = "take views of the inputs and parameters first, and compute with those"
            untraceable(f"a view ({op.name}) of a result of broadcasting, a reduction or dropout", remedy)
        resized = symbol.spread(constant(0.0, (1,))) if shape else symbol._call("scalar", (symbol,))
        return self.stand_in(resized, shape, x)

    def _overwrite(self, name: str, x: Operand, value: Operand) -> None:
        if not self._owns(x) or not x._array.editable:
            what = f"in-place {name} (by an in-place operator, or a method such as add_) of an input or captured tensor"
            untraceable(what, "use the out-of-place form")
        if self.recording and not mode.recording:
            untraceable(f"in-place {name} under no_grad", "use the out-of-place form")
        check_fit(name, value._layout, x._layout)
        x._memory.version += 1
        x._array = _Held(self, value._array.symbol.to(x.dtype), x._memory.version, editable=True)

    def results(self, returned: Arg, args: Sequence[Operand]) -> Operand | tuple[Operand, ...]:
        """What the code returned, as stand-ins. A lone number counts for each element of the arguments."""
        if returned is None:
            raise TypeError(f"{self.name}.forward returned None")
        if isinstance(returned, tuple | list):
            return tuple(self._result(x) for x in returned)
        if self.symbol(returned).say != NUMBER:
            return self._result(returned)
        symbol = self.symbol(returned)
        for x in args:
            symbol = symbol.spread(self.symbol(x))
        return self.stand_in(symbol)

    def _result(self, x: Arg) -> Operand:
        return self.stand_in(self.symbol(x), x.shape if isinstance(x, Operand) else ())

    def slope(self, function: Callable[..., Arg], args: Sequence[Operand], position: int) -> Operand:
        """The derivative of an elementwise function by one argument, derived from its steps."""
        xs = [self.symbol(x) for x in args]
        everywhere = sum(xs[1:], xs[0])._real()
        xs = [x.spread(everywhere).to(everywhere.dtype) for x in xs]
        y = self.symbol(function(*map(self.stand_in, xs)))
        (slope,) = gradients([y], [constant(1.0)], [xs[position]], xs)
        return self.stand_in((constant(0.0) if slope is None else slope).spread(xs[0]).to(y.dtype))

    def bind(
        self,
        returned: Operand | tuple[Operand, ...],
        written: tuple[Symbol, Sequence[Symbol]] | None,
        saves: bool,
        origin: type | CodeType,
    ) -> Binding:
        """The op that computes `returned`. `written` is a symbol for its result, and its slope by each argument."""
        results = returned if isinstance(returned, tuple) else (returned,)
        outputs = tuple(map(self.symbol, results))
        slopes = [] if written is None else written[1]
        nodes = in_order([*outputs, *slopes], lambda x: x.args)
        if any(x._memory.version != version for x, version, _ in self.read.values()):
            untraceable("an in-place edit of a tensor that the formula reads", "make the edit outside the formula")
        unclaimed = {id(x) for x in nodes} - {id(x) for x in self.inputs}
        extra: list[tuple[Arg, Symbol]] = [*self.parts.items()]
        extra += [(self.sources.get(id(symbol), x), symbol) for x, _, symbol in self.read.values()]
        extra = [(x, symbol) for x, symbol in extra if id(symbol) in unclaimed]
        # A number that may change is an argument, so that a new value compiles nothing.
        for x in () if self.repeatable and not self.has_numbers() else variable_numbers(nodes, [*outputs, *slopes]):
            extra.append((x.number, x))
            x.number = None
        inputs = [*self.inputs, *(symbol for _, symbol in extra)]
        formula = Formula.between(inputs, outputs if isinstance(returned, tuple) else outputs[0])
        if written is not None:
            out = written[0]
            is_reshaped = results[0].shape != broadcast(self.name, *(x.shape for x in self.inputs))
            if is_reshaped or any(isinstance(x, Part) and x.is_of_an_argument for x, _ in extra):
                what = "changes its input's shape" if is_reshaped else "takes a view of its input"
                raise TypeError(f"{self.name} {what}, so its gradient can only be derived from forward")
            grad = Symbol(out.shape, out.dtype)
            pullback = Formula.between([grad, out, *inputs], tuple(chain(grad, slope) for slope in slopes))
            primitive = Primitive(self.name, cast(Pullback, pullback), body=formula, covers=len(slopes))
            formula = Formula.between(inputs, call(primitive, inputs))
        op = fused(formula, self.name, FLOATS if saves else frozenset(), origin)
        dropped = tuple(index for index, y in enumerate(results) if self._is_dropped(y))
        return Binding(op, tuple(value for value, _ in extra), dropped)


def variable_numbers(nodes: Sequence[Symbol], roots: Sequence[Symbol]) -> list[Symbol]:
    """The numbers to pass at run time. NaN stays, and so do small integers among integers: a kernel must know those."""
    used = [(x, False) for x in roots]
    for x in nodes:
        among_integers = not any(each.dtype in FLOATS for each in (x, *x.args))
        used += [(arg, among_integers) for arg in x.args]
    found = {
        id(x): x
        for x, among_integers in used
        if x.say == NUMBER and x.number is not None and x.number == x.number
        if not (among_integers and abs(x.number) <= _SMALL)
    }
    return list(found.values())
