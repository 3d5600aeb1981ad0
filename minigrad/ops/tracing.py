"""From a call of a functor to the `Fused` op that runs it.

The numbers and tensors that a formula mentions become arguments of its kernel. Two calls whose traces
differ only in those share one `Formula`, so a new value neither recompiles nor serves a stale result.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ..backend.dtypes import FLOATS, NUMBER, OF_NUMBER, bool_
from ..kernels.program import in_order
from ..kernels.spec import Output
from .derive import gradients
from .formula import Formula
from .functor import Functor
from .fused import Fused
from .op import DTypeError, ShapeError, broadcast, mode
from .symbol import Symbol, inline, untraceable

_MOST_REMEMBERED = 2048
_formulas: dict[Hashable, Formula] = {}
_ops: dict[Hashable, Fused] = {}


def _remembered(table: dict[Hashable, Any], key: Hashable, make: Callable[[], Any]) -> Any:
    found = table.get(key)
    if found is None:
        if len(table) >= _MOST_REMEMBERED:
            table.clear()
        found = table[key] = make()
    return found


def _trace(functor: Functor, inputs: Sequence[Symbol], writes: int) -> tuple[Any, Symbol | None]:
    """The functor's outputs, and the symbol by which its gradient reads the result, if it does."""
    usual = functor._form(inputs[0].dtype)
    form = "out" if writes and "out" in functor.forms() else usual
    reads_result = (form or functor.saves) in ("out", "x_and_out")
    if functor._identity() is None or functor._several or form != usual:
        out = inline(functor, inputs, form)
        return out, out if reads_result and form else None
    out = inputs[0]._apply(functor, inputs)
    return out, out if reads_result else None


def _lift(nodes: Sequence[Symbol], inputs: list[Symbol]) -> list[Any]:
    """Turn the numbers and tensors that the formula mentioned into more inputs, and return them."""
    extra, given = [], {id(x) for x in inputs}
    for x in nodes:
        if x.op == "outside" and x._say == NUMBER and x.value != x.value:
            x.value = math.nan  # stays a literal, which `derive` knows to keep out of products
        elif x.op == "outside":
            extra.append(x.value)
            inputs.append(x)
            x.op, x.value = "input", None
        elif x.op == "input" and id(x) not in given:
            untraceable("a value left over from another call", "do not store a formula's inputs or results")
    return extra


def _structure(nodes: Sequence[Symbol], inputs: Sequence[Symbol], marked: Sequence[Symbol | None]) -> Hashable:
    """A key that is equal for traces which compute the same from their inputs."""
    number = {id(x): index for index, x in enumerate((*nodes, *inputs))}
    steps = tuple(
        (x.op if isinstance(x.op, str) else x.op._identity(), x.value, x.dtype, x._say, x.wide, len(x.slopes))
        + tuple(number[id(arg)] for arg in x.mentions())
        for x in (*nodes, *inputs)
    )
    return steps, tuple(number[id(x)] for x in nodes), tuple(number.get(id(x)) for x in marked)


def bind(functor: Functor, arrays: Sequence[Any], writes: int) -> tuple[Fused, Sequence[Any]]:
    """Trace `functor` for these arguments. Returns its op, and the further arguments that the op takes."""
    name = functor._name
    inputs = [Symbol.of(array, "input") for array in arrays]
    before, mode.tracing = mode.tracing, mode.recording and not functor._built_in
    try:
        traced, result = _trace(functor, inputs, writes)
    finally:
        mode.tracing = before
    several = isinstance(traced, tuple)
    symbols = [Symbol.of(x) for x in (traced if several else [traced])]
    nodes = in_order(symbols, Symbol.mentions)
    extra = [] if functor._identity() and functor._several else _lift(nodes, inputs)
    args = [*arrays, *extra]
    if all(type(arg) in OF_NUMBER for arg in args):
        raise TypeError(f"{name}: at least one operand must be a tensor")

    domain = broadcast(name, *(x.extent for x in nodes))
    outputs = [Output(x.extent, x.dtype, x.wide) for x in symbols]
    shapes = tuple(x.shape for x in symbols)
    for x in symbols:
        if math.prod(x.extent[:-1]) != math.prod(domain[:-1]):
            untraceable(f"a result of shape {x.shape} beside values of shape {domain}", "return it separately")
    for x in nodes:
        x.dropped = False  # from here on every reduced axis is kept, and `Fused` drops it at the end
        if isinstance(x.op, Functor) and x.op._random and x.extent != domain:
            untraceable(f"dropout of shape {x.shape} that is then broadcast to {domain}")
    for index, destination in enumerate(arrays[:writes]):
        outputs[index] = _overwriting(name, outputs[index], destination)

    key = _structure(nodes, inputs, [*symbols, result])
    formula = _remembered(_formulas, key, lambda: Formula(inputs, symbols, result))
    if formula.outputs is not symbols:
        for x in nodes:
            x.slopes = ()  # this trace is done with, and slopes that read their own node would keep it alive
    signatures = tuple(None if x._say == NUMBER else (x.extent, x.dtype) for x in inputs)
    origin = getattr(functor, "_origin", type(functor))
    op = _remembered(
        _ops,
        (name, formula, signatures, domain, *outputs, shapes, several),
        lambda: Fused(name, formula, signatures, domain, outputs, several, shapes),
    )
    op.origin = origin
    return op, extra


def _overwriting(name: str, output: Output, destination: Any) -> Output:
    if output.shape != destination.shape:
        raise ShapeError(f"in-place {name}: a result of shape {output.shape} does not fit {destination.shape}")
    if (output.dtype in FLOATS and destination.dtype not in FLOATS) or (destination.dtype == bool_ != output.dtype):
        raise DTypeError(f"in-place {name}: a {output.dtype} result cannot be stored in a {destination.dtype} tensor")
    return output._replace(dtype=destination.dtype)


class Traced(Functor):
    """A plain function as a functor, for one call."""

    def __init__(self, function: Callable[..., Any], origin: Any) -> None:
        self.forward, self._origin = function, origin

    @property
    def _name(self) -> str:
        return getattr(self._origin, "__name__", type(self._origin).__name__)


Traced._built_in = False  # the function is the user's


def derived_slope(functor: Functor, x: Any) -> Any:
    """dy/dx of an elementwise functor, derived from its `forward`."""

    def slope(x: Symbol) -> Symbol:
        x = x.recast()
        y = Symbol.of(functor.forward(x))
        return gradients([y], [Symbol.of(1.0)], [x])[0].recast(x.extent, x.dtype)

    return Traced(slope, type(functor))(x)
