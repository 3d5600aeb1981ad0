"""Reverse-mode differentiation of a formula, which gives another formula."""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from ..kernels.program import in_order
from ..runtime.dtypes import FLOATS, NUMBER
from .formula import Formula, Kind, SymbolFunction, evaluate
from .primitives import PRIMITIVES
from .symbol import Symbol, constant
from .value import where


def chain(grad: Symbol, slope: Symbol, in_branch: bool = False) -> Symbol:
    """grad · slope. A flat piece passes nothing back, even if `grad` is infinite."""
    inner = slope
    while inner.primitive is not None and inner.primitive.name in ("same", "spread", "cast") and inner.dtype in FLOATS:
        inner = inner.args[0]
    slope = inner if inner.say == NUMBER else slope  # as in `ones_like(x)`
    if slope.primitive is PRIMITIVES["where"]:
        condition, yes, no = slope.args
        return where(condition, chain(grad, yes, in_branch=True), chain(grad, no, in_branch=True))
    if inner.primitive is PRIMITIVES["zeros"]:
        return slope.to(grad.dtype)
    if slope.number is not None and (slope.number in (0, 1) or math.isnan(slope.number)):
        return grad if slope.number == 1 else slope.to(grad.dtype)
    return where(slope == 0, 0.0, grad * slope) if slope.say == NUMBER and in_branch else grad * slope


def _sources(x: Symbol) -> Sequence[Symbol]:
    """The symbols that `x` passes its gradient on to."""
    if x.primitive is None or x.dtype not in FLOATS:
        return ()
    if x.body is not None and x.primitive.covers is not None:
        return [*x.args[: x.primitive.covers], x.body]
    return () if x.primitive.pullback is None else x.args


def _fit(grad: Symbol, source: Symbol, target: Symbol) -> Symbol:
    """Turn a gradient that `source` gives to `target` into one with a value for each of `target`'s."""
    if source.wide and not grad.wide:
        grad = grad.spread(source)
    if grad.wide and not target.wide:
        return grad.sum(-1, keepdim=True)
    return grad.spread(target) if target.wide and not grad.wide else grad


def gradients(
    outputs: Sequence[Symbol], upstream: Sequence[Symbol], inputs: Sequence[Symbol], stops: Collection[Symbol] = ()
) -> list[Symbol | None]:
    """The gradient of each input, not yet summed over the rows that it was broadcast to, or None if it has none.

    The walk ends at `inputs` and `stops`, whatever they were computed from.
    """
    ends, wanted = {id(x) for x in (*inputs, *stops)}, {id(x) for x in inputs}
    order = in_order(outputs, lambda x: () if id(x) in ends else _sources(x))
    for x in order:
        if id(x) not in ends and any(id(source) in wanted for source in _sources(x)):
            wanted.add(id(x))
    totals: dict[int, Symbol] = {}

    def add(x: Symbol, grad: Symbol) -> None:
        totals[id(x)] = totals[id(x)] + grad if id(x) in totals else grad

    for x, grad in zip(outputs, upstream):
        add(x, _fit(grad, grad, x))
    for x in reversed(order):
        if id(x) in ends or id(x) not in wanted or id(x) not in totals:
            continue
        assert x.primitive is not None
        pullback, body, covers = x.primitive.pullback, x.primitive.body, x.primitive.covers
        for arg, part in zip(x.args, pullback(totals[id(x)], x, *x.args) if pullback else ()):
            if part is not None and id(arg) in wanted:
                add(arg, _fit(constant(part), x, arg))
        if body is not None and covers is not None and any(id(arg) in wanted for arg in x.args[covers:]):
            aliases = [arg.alias() if arg.number is None else arg for arg in x.args]
            derived = gradients([body(*aliases)], [totals[id(x)]], aliases[covers:], aliases)
            for arg, part in zip(x.args[covers:], derived):
                if part is not None and id(arg) in wanted:
                    add(arg, part)
    return [totals.get(id(x)) for x in inputs]


@lru_cache(maxsize=2048)
def dependence(function: SymbolFunction, kinds: tuple[Kind, ...]) -> list[frozenset[int]]:
    """For each output, the positions of the inputs that it passes a gradient to."""
    inputs, outputs = evaluate(function, kinds)
    reached = [{id(x) for x in in_order([y], _sources) if x.dtype in FLOATS} for y in outputs]
    return [frozenset(position for position, x in enumerate(inputs) if id(x) in found) for found in reached]


class Gradient(NamedTuple):
    """A formula for the gradients of the inputs `targets`.

    `reads` places its own inputs in the list of the original inputs, the result and the upstream gradients.
    """

    formula: Formula
    reads: tuple[int, ...]
    targets: tuple[int, ...]


@lru_cache(maxsize=2048)
def gradient(
    function: SymbolFunction, kinds: tuple[Kind, ...], needs: tuple[bool, ...], given: tuple[bool, ...], saves: bool
) -> Gradient:
    """The gradients that `needs` marks from those that `given` marks. It may read a result that is saved."""
    inputs, outputs = evaluate(function, kinds)
    upstream = [Symbol(y.shape, y.dtype) for y in outputs]
    wanted = [position for position, need in enumerate(needs) if need]
    seeds = [index for index, present in enumerate(given) if present]
    found = gradients([outputs[i] for i in seeds], [upstream[i] for i in seeds], [inputs[i] for i in wanted], inputs)
    results = tuple(grad for grad in found if grad is not None)

    offered = [*inputs, outputs[0] if saves and outputs[0].primitive else Symbol((), outputs[0].dtype), *upstream]
    ends = {id(x) for x in offered}

    def parents(x: Symbol) -> Sequence[Symbol]:
        if x.primitive is PRIMITIVES["zeros"]:  # its shape is known by now, so its argument need not be kept
            x.primitive, x.args, x.number = None, (), 0.0
        return () if id(x) in ends else x.args

    # Even a constant gradient reads an upstream one, which tells the device.
    read = {id(x) for x in in_order([*results, upstream[seeds[0]]], parents)}
    reads = tuple(place for place, x in enumerate(offered) if id(x) in read)
    targets = tuple(position for position, grad in zip(wanted, found) if grad is not None)
    return Gradient(Formula.between([offered[place] for place in reads], results), reads, targets)
