"""Reverse-mode differentiation of a traced formula, which gives another traced formula."""

import math
from collections.abc import Sequence
from typing import Any

from ..backend.dtypes import FLOATS, NUMBER
from ..kernels.program import in_order
from .arithmetic import Where, where
from .functor import Functor
from .reductions import RowSum
from .symbol import Symbol


def _chain(grad: Symbol, slope: Any, in_branch: bool = False) -> Any:
    """grad · slope, or None for zero. A flat piece passes nothing back, even if `grad` is infinite."""
    slope = Symbol.of(slope)
    if isinstance(slope.op, Where):
        condition, *branches = slope.args
        yes, no = (_chain(grad, branch, in_branch=True) for branch in branches)
        return where(condition, 0.0 if yes is None else yes, 0.0 if no is None else no)
    if slope._say == NUMBER and slope.op == "outside":
        if slope.value == 0:
            return None
        if slope.value == 1 or math.isnan(slope.value):
            return grad if slope.value == 1 else slope
    elif slope._say == NUMBER and in_branch:
        return where(slope == 0, 0.0, grad * slope)
    return grad * slope


def _fit(grad: Symbol, source: Symbol, target: Symbol) -> Symbol:
    """Turn a gradient that `source` gives to `target` into one with a value for each of `target`'s."""
    if source.wide and not grad.wide:
        grad = grad.recast(source.extent)
    if grad.wide and not target.wide:
        return RowSum()(grad)
    return grad.recast(target.extent) if target.wide and not grad.wide else grad


def gradients(
    outputs: Sequence[Symbol], upstream: Sequence[Symbol], inputs: Sequence[Symbol], stops: Sequence[Symbol] = ()
) -> list[Symbol]:
    """The gradient of each input, not yet summed over the rows that it was broadcast to.

    The walk ends at `inputs` and `stops`, whatever they were computed from.
    """
    ends = {id(x) for x in (*inputs, *stops)}
    # For each node, those that it passes gradients to and its slope by each; no slopes means `_pullback`.
    rules: dict[int, tuple[Sequence[Symbol], Sequence[Any] | None]] = {}

    def parents(x: Symbol) -> Sequence[Symbol]:
        if id(x) in ends or not isinstance(x.op, Functor) or x.dtype not in FLOATS:
            return ()
        if x.slopes:
            rules[id(x)] = x.args[1:], x.slopes
        elif type(x.op)._pullback is not Functor._pullback:
            rules[id(x)] = x.args, None
        else:
            slopes = x.op._slopes(x.args, x, x.op._form(x.args[0].dtype))
            rules[id(x)] = ([x.body], [1]) if slopes is None else (x.args, slopes)
        return rules[id(x)][0]

    order = in_order(outputs, parents)
    wanted = {id(x) for x in inputs}
    for x in order:
        if id(x) in rules and any(id(parent) in wanted for parent in rules[id(x)][0]):
            wanted.add(id(x))

    totals: dict[int, Symbol] = {}

    def add(x: Symbol, grad: Symbol) -> None:
        totals[id(x)] = totals[id(x)] + grad if id(x) in totals else grad

    for x, grad in zip(outputs, upstream):
        add(x, _fit(grad, grad, x))
    for x in reversed(order):
        if id(x) in rules and id(x) in totals:
            assert isinstance(x.op, Functor)
            grad, (sources, slopes) = totals[id(x)], rules[id(x)]
            parts = x.op._pullback(grad, x.args, x) if slopes is None else [_chain(grad, s) for s in slopes]
            for parent, part in zip(sources, parts or ()):
                if part is not None and id(parent) in wanted:
                    add(parent, _fit(part, x, parent))
            # A written gradient covers only the inputs. That of a captured tensor is derived.
            if x.slopes and (captured := [y for y in sources[len(x.slopes) :] if id(y) in wanted]):
                for parent, part in zip(captured, gradients(x.args[:1], [grad], captured, sources)):
                    add(parent, part)
    return [totals[id(x)] if id(x) in totals else Symbol.of(0.0).recast(x.extent) for x in inputs]
