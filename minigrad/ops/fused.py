"""The op that runs a formula: one kernel forward, and one for all the gradients."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from operator import itemgetter
from types import CodeType
from typing import NamedTuple

from ..engine.node import OUT, Arg, Kept, Needs
from ..engine.op import Inputs, Op, apply
from ..formula.derive import Gradient, dependence, gradient
from ..formula.formula import Kind, SymbolFunction
from ..formula.lower import lower
from ..formula.primitives import PRIMITIVES, Primitive
from ..formula.symbol import Symbol, TraceError, call, untraceable
from ..kernels import kernel
from ..kernels.loops import memory_order
from ..kernels.program import in_order
from ..kernels.spec import Output, Spec
from ..runtime.arrays import Backend, Launch, Layout, Shape, dense
from ..runtime.checks import ShapeError, broadcast
from ..runtime.devices import common_backend
from ..runtime.dtypes import FLOATS, HALVES, DType
from ..runtime.locks import fork_safe


class Outline(NamedTuple):
    """The shape that a kernel's arguments are broadcast to, its results, and the least that it computes in."""

    domain: Shape
    outputs: tuple[Output, ...]
    several: bool
    precision: DType | None = None


class Fused(Op, eq=False):
    """A function of symbols as one kernel. `fused` makes equal ones the same object, which is quick to hash."""

    label: str
    function: SymbolFunction
    #: The dtypes for which the gradient reads the result, instead of computing it again from the inputs.
    saves: frozenset[DType]
    #: The functor class or the code that was traced, for reports.
    origin: type | CodeType | None
    #: Given for a gradient, whose results are summed to the shapes of the arguments that they are for.
    fixed: Outline | None
    #: Whether the results lie in memory as the first argument does, even if that makes their rows strided.
    in_order: bool

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: Layout) -> Layout | tuple[Layout, ...]:
        backend, outline = common_backend(self.name, inputs), outline_of(self, inputs)
        spec = self.spec(inputs, [y.dtype for y in outline.outputs])
        order = memory_order(spec, [inputs[position] for position in spec.program.arrays])
        order = inputs[0].order if self.in_order else order
        results = tuple(dense(y.shape, y.dtype, backend, order if y.shape == spec.shape else ()) for y in spec.outputs)
        return results if outline.several else results[0]

    def spec(self, inputs: Inputs, stored: Sequence[DType]) -> Spec:
        """The kernel, for results that are stored in these dtypes."""
        outline = outline_of(self, inputs)
        program, precision = lower(self.function, _kinds(inputs), tuple(stored), outline.precision)
        outputs = tuple([Output(y.shape, dtype, y.wide) for y, dtype in zip(outline.outputs, stored)])
        return Spec(program, outline.domain, precision, outputs)

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return kernel.prepare(self.spec(inputs, [y.dtype for y in outputs]), backend, inputs, outputs)

    def can_raise(self, inputs: Inputs) -> bool:
        spec = self.spec(inputs, [y.dtype for y in outline_of(self, inputs).outputs])
        on_integers = spec.dtype not in FLOATS or spec.program.has_integers
        return on_integers and not spec.program.ops.isdisjoint(("floor_divide", "remainder", "fmod", "pow"))

    def depends(self, result: int, inputs: Inputs) -> Collection[int]:
        return dependence(self.function, _kinds(inputs))[result]

    def is_flat(self, result: int, position: int, inputs: Inputs) -> bool:
        """Whether a result's derivative by one argument is always zero, as that of `sign` is."""
        needs, count = tuple(each == position for each in range(len(inputs))), len(outline_of(self, inputs).outputs)
        formula = self._gradient(inputs, needs, tuple(each == result for each in range(count))).formula
        return not formula.uses(formula.inputs - 1)  # the upstream gradient

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        given = tuple(y.dtype in FLOATS for y in outline_of(self, inputs).outputs)
        return _kept(self._gradient(inputs, needs, given), len(inputs))

    def vjp(self, grad: Arg, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Arg]:
        if type(grad) is tuple:
            plan = backward_of(self, inputs, needs, *[each if each is None else each._layout for each in grad])
            values = [*map(kept.__getitem__, plan.reads), *map(grad.__getitem__, plan.upstream)]
        else:
            plan, values = backward_of(self, inputs, needs, grad._layout), []
            for position in plan.reads:
                values.append(kept[position])
            values.append(grad)
        results = () if plan.op is None else apply(plan.op, values)
        return results if plan.route is None else plan.route([*values, *results, None])

    def _gradient(self, inputs: Inputs, needs: Needs, given: tuple[bool, ...]) -> Gradient:
        saves = outline_of(self, inputs).outputs[0].dtype in self.saves
        return gradient(self.function, _kinds(inputs), needs, given, saves)


_made: dict[tuple[object, ...], weakref.ref[Fused]] = {}
_lock = fork_safe(threading.RLock())


def fused(
    function: SymbolFunction,
    name: str = "",
    saves: frozenset[DType] = frozenset(),
    origin: type | CodeType | None = None,
    fixed: Outline | None = None,
    in_order: bool = False,
) -> Fused:
    """The op for a function of symbols. It serves as a decorator too."""
    fields = name or function.__name__, function, saves, origin, fixed, in_order
    with _lock:
        known = _made.get(fields)
        if known is None or (op := known()) is None:
            op = Fused(*fields)
            _made[fields] = weakref.ref(op, partial(_made.pop, fields))
        return op


def primitive_op(primitive: Primitive, saves: frozenset[DType] = frozenset()) -> Fused:
    """The op for one primitive."""
    return fused(lambda *args: call(primitive, args), primitive.name, saves)


# The next layer keeps these results anyway. Rounded to a half, they no longer tell the slope to the last place.
_SAVES = dict.fromkeys(("exp", "sqrt", "tanh"), FLOATS - HALVES)
PRIMITIVE_OPS = {name: primitive_op(each, _SAVES.get(name, frozenset())) for name, each in PRIMITIVES.items()}


@lru_cache(maxsize=256)
def _kinds(inputs: Inputs) -> tuple[Kind, ...]:
    return tuple([Kind.of(x.shape, x.dtype, x.backend is None) for x in inputs])


@lru_cache(maxsize=256)
def outline_of(op: Fused, inputs: Inputs) -> Outline:
    """The domain and the results for arguments of these layouts."""
    if op.fixed is not None:
        return op.fixed
    # Broadcasting asks only which sizes are equal, so they are numbered, and other sizes need no new evaluation.
    numbers = {0: 0, 1: 1}
    shapes = tuple([tuple([numbers.setdefault(size, len(numbers)) for size in x.shape]) for x in inputs])
    try:
        outline = _evaluated(op, shapes, _kinds(inputs))
    except (ShapeError, TraceError):  # the message must have the real sizes
        return _evaluated(op, tuple([x.shape for x in inputs]), _kinds(inputs))
    size = dict(enumerate(numbers)).get
    outputs = tuple([Output(tuple(map(size, y.shape, y.shape)), y.dtype, y.wide) for y in outline.outputs])
    return Outline(tuple(map(size, outline.domain, outline.domain)), outputs, outline.several)


@lru_cache(maxsize=256)
def _evaluated(op: Fused, shapes: tuple[Shape, ...], kinds: tuple[Kind, ...]) -> Outline:
    result = op.function(*(Symbol(shape, x.dtype, x.is_number) for shape, x in zip(shapes, kinds)))
    outputs = result if isinstance(result, tuple) else (result,)
    nodes = in_order(outputs, Symbol.parts)
    domain = broadcast(op.name, *(x.shape for x in nodes))
    for y in outputs:
        if math.prod(y.shape[:-1]) != math.prod(domain[:-1]):
            untraceable(f"a result of shape {y.shape} beside values of shape {domain}", "return it separately")
    for x in nodes:
        if x.primitive is PRIMITIVES["uniform"] and x.shape != domain:
            untraceable(f"dropout of shape {x.shape} that is then broadcast to {domain}")
    return Outline(domain, tuple(Output(y.shape, y.dtype, y.wide) for y in outputs), isinstance(result, tuple))


def _kept(derived: Gradient, count: int) -> list[int]:
    return [OUT if place == count else place for place in derived.reads if place <= count]


@dataclass(slots=True)
class Backward:
    """`op` takes the kept values at `reads`, then the gradients of the results `upstream`."""

    op: Fused | None
    reads: list[int]
    upstream: list[int]
    #: Picks each argument's gradient from those values, the op's results and a last None. None if that is all the
    #: op's results as they come.
    route: Callable[[Sequence[Arg]], Sequence[Arg]] | None


_with_outputs = lru_cache(maxsize=256)(replace)  # a new formula would have to be hashed and compared


@lru_cache(maxsize=4096)
def backward_of(op: Fused, inputs: Inputs, needs: Needs, *grads: Layout | None) -> Backward:
    """How to compute the gradients that `needs` marks from upstream ones of the layouts `grads`."""
    derived, outline = op._gradient(inputs, needs, tuple(grad is not None for grad in grads)), outline_of(op, inputs)
    reads = _kept(derived, len(inputs))
    upstream = [place - len(inputs) - 1 for place in derived.reads[len(reads) :]]
    # An upstream gradient that is already right is passed on without a kernel.
    places = {
        (line, grad.shape, grad.dtype): line
        for line, index in enumerate(upstream, len(reads))
        if (grad := grads[index]) is not None and grad.shape == outline.domain
    }
    lines: list[int] = []
    outputs, routes = [], [-1] * len(inputs)
    for position, line in zip(derived.targets, derived.formula.outputs):
        shape, dtype = inputs[position].shape, inputs[position].dtype
        if (line, shape, dtype) not in places:
            places[line, shape, dtype] = len(derived.reads) + len(lines)
            lines.append(line)
            outputs.append(Output(shape, dtype, wide=shape[-1:] not in ((), (1,))))
        routes[position] = places[line, shape, dtype]
    # Forward and backward compute in one precision, so that they take the same branches.
    fixed = Outline(outline.domain, tuple(outputs), True, op.spec(inputs, [y.dtype for y in outline.outputs]).dtype)
    formula = _with_outputs(derived.formula, outputs=tuple(lines))
    backward = fused(formula, f"{op.name} backward", fixed=fixed, in_order=op.in_order)
    route = itemgetter(*routes) if len(routes) > 1 else itemgetter(slice(routes[0], routes[0] + 1 or None))
    direct = routes == [len(derived.reads) + index for index in range(len(inputs))]
    return Backward(backward if lines else None, reads, upstream, None if direct else route)
