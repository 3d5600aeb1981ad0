"""What a loop does in each iteration, what is taken out of it, and the body of its backward loop."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from ... import tape
from ...engine.mode import Observer
from ...engine.node import Needs
from ...kernels.cpu.blocks import SKINNY
from ...kernels.program import in_order
from ...ops.batching.rules import keeps_its_form
from ...ops.fused import PRIMITIVE_OPS
from ...ops.matmul import Matmul
from ...ops.shape import Cat, Permute, Reshape
from ...runtime.dtypes import FLOATS, compute_dtype
from ...tensors.tensor import Tensor
from .graph import Tracer, Value, dry_run, evaluate, hollow, needed_for

Values = tuple[Value, ...]


@dataclass(eq=False)
class Body:
    """From the carry, an entry of each of `xs` and the `constants` to the `new` carry and an entry of each of `ys`."""

    carry: Values
    xs: Values
    constants: Values
    new: Values
    ys: Values
    checks: Values
    #: The inputs and the products among `ys` that the backward loop reads.
    saved: Collection[Value] = ()
    _derived: dict[object, Body | Backward] = field(default_factory=dict, init=False)

    @staticmethod
    def of(carry: Values, xs: Values, given: Values, new: Values, ys: Values, checks: Values) -> Body:
        """The loop over those values that need one. The rest become its `xs` and `constants`."""
        varying, stacked = {*carry, *xs}, set(xs)
        for x in needed_for((*new, *ys, *checks), {*varying, *given}):
            if x not in varying and x not in given and not varying.isdisjoint(x.parents):
                mapped, layouts = [arg in varying for arg in x.parents], tuple(arg.layout for arg in x.parents)
                # One product for all iterations is quicker than one in each.
                if stacked.issuperset(varying & {*x.parents}) and keeps_its_form(x.function, mapped, layouts):
                    stacked.add(x)
                elif isinstance(x.function, Matmul) and not mapped[1]:
                    _lay_out_weight(x, x.function)
                varying.add(x)
        inside = varying - stacked - {*carry}
        inputs = [x for x in in_body((*new, *ys, *checks), inside) if x not in inside and x not in carry]
        xs, constants = (tuple(x for x in inputs if (x in stacked) == wanted) for wanted in (True, False))
        return Body(carry, xs, constants, new, ys, checks)

    @property
    def inputs(self) -> Values:
        return *self.carry, *self.xs, *self.constants

    @cached_property
    def sources(self) -> list[set[int]]:
        """For each result of the whole loop, the positions of the inputs to which it passes its gradient."""
        found = {x: {position} for position, x in enumerate(self.inputs)}
        for x in needed_for((*self.new, *self.ys), found):
            passes = x.function is not Tensor.detach and (x.layout.dtype in FLOATS or len(x.args) != 1 or x.is_view)
            found.setdefault(x, set().union(*(found[arg] for arg in x.parents if passes and arg in found)))
        results = [found[x] for x in (*self.new, *self.ys)]
        for _ in self.carry:
            results = [own.union(*(results[i] for i in own if i < len(self.carry))) for own in results]
        return results

    def saving(self, needs: Needs) -> Body:
        """The body that also stacks the carries and products that its backward loop reads. That recomputes the rest."""
        if needs not in self._derived:
            values = needed_for((*self.new, *self.ys), self.inputs)
            products = [x for x in values if isinstance(x.function, Matmul) and x not in self.inputs]
            full = replace(
                self, ys=tuple(dict.fromkeys((*self.ys, *self.new, *products))), saved=(*self.inputs, *products)
            )
            backward = full.backward(needs, (True,) * len(full.sources), (0,) * len(self.xs)).body
            saved = {*needed_for((*backward.xs, *backward.constants), full.saved)} & {*full.saved}
            extra = [
                *(new for old, new in zip(self.carry, self.new) if old in saved),
                *filter(saved.__contains__, products),
            ]
            ys = *self.ys, *dict.fromkeys(y for y in extra if y not in self.ys)
            self._derived[needs] = replace(self, ys=ys, saved=saved)
        return self._derived[needs]  # type: ignore[return-value]

    def backward(self, needs: Needs, given: Needs, axes: tuple[int, ...]) -> Backward:
        """For the inputs that `needs` marks, from the gradients of the `given` results. The xs lie along `axes`."""
        if (key := (needs, given, axes)) not in self._derived:
            self._derived[key] = _differentiated(self, needs, given, axes)
        return self._derived[key]  # type: ignore[return-value]


def in_body(outputs: Sequence[Value], inside: Collection[Value]) -> list[Value]:
    """The values that lead to `outputs` through those `inside`."""
    return in_order(outputs, lambda x: x.parents if x in inside else ())


def _lay_out_weight(product: Value, op: Matmul) -> None:
    """Transpose a weight once before the loop, if each of its products would do that."""
    a, b, *bias = product.args
    is_by_rows = (b.layout.strides[-1] == b.layout.dtype.itemsize) != op.transpose_b
    if op._takes_rows(b.layout) and not is_by_rows and a.layout.size > SKINNY * a.layout.shape[-1]:
        b = Value(b.layout.like(b.layout.shape[::-1]), Tensor.t, (b,)) if op.transpose_b else b
        product.function, product.args = Matmul(), (a, Value(b.layout.like(), _by_rows, (b,)), *bias)


def _by_rows(weight: Tensor) -> Tensor:
    """A copy with contiguous rows. Rows that lie a large power of two apart would compete for a few lines of cache."""
    columns = weight.shape[1]
    return weight.contiguous() if columns % 128 else Cat(1)(weight, weight[:, :16])[:, :columns]


class Backward(NamedTuple):
    """A loop in the other direction, whose carry is the gradients of some of the carry, and then running sums."""

    body: Body
    #: The positions of those parts of the carry, and the values for the gradients of the ys.
    carried: list[int]
    upstream: list[Value | None]
    #: The axis along which to stack each of its ys.
    axes: list[int]
    #: Inputs that stand for its results, and in terms of those the gradients of the forward loop's inputs, by position.
    results: Values
    grads: dict[int, Value]


def _differentiated(body: Body, needs: Needs, given: Needs, axes: tuple[int, ...]) -> Backward:
    count, wanted = len(body.carry), {position for position, need in enumerate(needs) if need}
    carried = [i for i, x in enumerate(body.carry) if x.layout.dtype in FLOATS and wanted & {i, *body.sources[i]}]
    # A gradient of zeros is not the same as none: it would turn an infinite slope into NaN.
    reached = set().union(*itertools.compress(body.sources, given))
    carried = [i for i in carried if given[i] or i in reached]
    with dry_run(tracer := Tracer(recording=True), recording=True):
        known = {x: hollow(x.layout).requires_grad_(i in wanted or i in carried) for i, x in enumerate(body.inputs)}
        with dry_run(Observer(), recording=True):
            outputs = evaluate([*(body.new[i] for i in carried), *body.ys], known)
        for value, x in reversed(known.items()):  # so that a tensor which an op passed on keeps its first value
            if isinstance(x, Tensor):
                tracer.bind(x, value)
        is_given = [True] * len(carried) + list(given[count:])
        seeds = [
            hollow(y._layout.like()).requires_grad_() if y.dtype in FLOATS and is_there else None
            for y, is_there in zip(outputs, is_given)
        ]
        upstream = [None if seed is None else tracer.bind(seed) for seed in seeds]
        roots = [(edge, seed) for y, seed in zip(outputs, seeds) if (edge := y._current_edge()) and seed is not None]
        edges = [known[x]._edge for x in body.inputs]
        found = tape.walk([edge for edge, _ in roots], [seed for _, seed in roots], set(filter(None, edges)), True)
        zeros = {i: known[body.carry[i]].new_zeros(body.carry[i].layout.shape) for i in carried}
        tensors = [found[edge] if edge in found else zeros.get(i) for i, edge in enumerate(edges)]
        grads = {i: tracer.value_of(grad) for i, grad in enumerate(tensors) if grad is not None}
    tracer.finish(())

    results = _Results()
    totals = {i: results.carried(seed, grads[i]) for i, seed in zip(carried, filter(None, upstream))}
    totals |= {i: results.stacked(grads[i], axis) for i, axis in enumerate(axes, count) if i in grads}
    totals |= {i: results.summed(grad) for i, grad in grads.items() if i not in totals}
    upstream = upstream[len(carried) :]
    xs = *(x for x in body.saved if x not in body.constants), *filter(None, upstream)
    ys = tuple(y for y, _ in results.stacks)
    loop = Body.of(tuple(results.carry), xs, body.constants, tuple(results.new), ys, tuple(tracer.checks))
    ends = *results.finals, *results.stacks.values()
    return Backward(loop, carried, upstream, [axis for _, axis in results.stacks], ends, totals)


class _Results:
    """Collects the results of a backward loop. Each method gives the value that is left when the loop has ended."""

    def __init__(self) -> None:
        self.carry, self.new, self.finals = list[Value](), list[Value](), list[Value]()
        self.stacks: dict[tuple[Value, int], Value] = {}

    def carried(self, old: Value, new: Value) -> Value:
        self.carry.append(old)
        self.new.append(new)
        self.finals.append(Value(old.layout))
        return self.finals[-1]

    def stacked(self, x: Value, axis: int = 0) -> Value:
        return self.stacks.setdefault((x, axis), Value(x.layout))

    def summed(self, x: Value) -> Value:
        """The sum over all iterations. That of a weight's gradient is one product after the loop."""
        op, is_elementwise = (
            x.function,
            all(isinstance(arg, Value) and arg.layout.shape == x.layout.shape for arg in x.args),
        )
        if isinstance(op, Permute | Reshape) or (op is PRIMITIVE_OPS["add"] and is_elementwise):
            return Value(x.layout, op, tuple(map(self.summed, x.args)))
        if op == Matmul(True, False) and all(arg.layout.ndim == 2 for arg in x.args):
            rows = [Value(arg.layout, partial(Tensor.flatten, end_dim=1), (self.stacked(arg),)) for arg in x.args]
            return Value(x.layout, op, tuple(rows))
        total = Value(x.layout.like(dtype=compute_dtype(x.layout.dtype)))
        final = self.carried(total, Value(total.layout, _plus, (total, x)))
        return Value(x.layout, operator.methodcaller("to", x.layout.dtype), (final,))


def _plus(total: Tensor, x: Tensor) -> Tensor:
    return total + x.to(total.dtype)
