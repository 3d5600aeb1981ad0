"""How each op is done for a whole batch at once. An op without a rule is done for one example after another."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, singledispatch
from typing import NamedTuple

from ...engine.node import Arg
from ...engine.op import Inputs, Op
from ...formula.formula import SymbolFunction
from ...formula.symbol import Symbol
from ...runtime.arrays import Shape
from ...runtime.checks import broadcast
from ..attention import Attention
from ..checks import CheckRange, Refuse
from ..convolution import WEIGHT, Convolution
from ..fused import Fused, Outline, fused, outline_of
from ..gathers import AddAt, Put, Take
from ..indexing import ALL, Slice, Unslice, positions_along
from ..linalg import Routine
from ..matmul import Matmul
from ..reductions import Argsort, Cumsum, Position
from ..sampling import Draw
from ..shape import Cat, Copy, Move, Sum, reshape
from ..windows import Fold


class Call(NamedTuple):
    """An op's arguments, of which the `mapped` tensors have the batch as a first axis, and one example's layouts.

    A mapped number is a random key from which each example is to draw something else.
    """

    args: Sequence[Arg]
    mapped: tuple[bool, ...]
    size: int
    inputs: Inputs
    outputs: Inputs

    def padded(self, position: int, ndim: int) -> Arg:
        """An argument that broadcasts with others of `ndim` axes after the batch."""
        x, layout = self.args[position], self.inputs[position]
        if not self.mapped[position] or layout.backend is None or layout.ndim == ndim:
            return x
        return reshape(x, (self.size, *_padded(layout.shape, ndim)))

    def whole(self, position: int) -> Arg:
        """A tensor with the batch axis, whether it is mapped or not."""
        x = self.args[position]
        return x if self.mapped[position] else x.expand(self.size, *x.shape)

    @property
    def draws_anew(self) -> bool:
        return any(is_mapped and x.backend is None for x, is_mapped in zip(self.inputs, self.mapped))


def _padded(shape: Shape, ndim: int) -> Shape:
    return (1,) * (ndim - len(shape)) + shape


def run_batched(op: Op, call: Call) -> list[Arg]:
    """The results, each with the batch as its first axis."""
    results = _rule(op, call)
    shapes = [(call.size, *y.shape) for y in call.outputs]
    listed = results if isinstance(results, tuple | list) else [results]
    return [y if y.shape == shape else reshape(y, shape) for y, shape in zip(listed, shapes)]


def keeps_its_form(op: object, mapped: Sequence[bool], inputs: Inputs) -> bool:
    """Whether the op takes a batch just as it is, as a linear layer does its rows and an embedding its ids."""
    if isinstance(op, Matmul):
        return mapped[0] and not any(mapped[1:]) and op._takes_rows(inputs[1])
    return isinstance(op, Take) and op.axes == (0,) and mapped[1] and not mapped[0]


def loop(op: Op, call: Call) -> list[Arg]:
    """The op on each example in turn."""

    def example(x: Arg, index: int) -> Arg:
        return x + index if isinstance(x, int | float) else x[index]

    rows = [
        op(*[example(x, i) if mapped else x for x, mapped in zip(call.args, call.mapped)]) for i in range(call.size)
    ]
    columns = zip(*(row if isinstance(row, tuple) else (row,) for row in rows))
    return [Cat(0)(*(y.unsqueeze(0) for y in column)) for column in columns]


@singledispatch
def _rule(op: Op, call: Call) -> Arg:
    return loop(op, call)


@_rule.register
def _as_it_is(op: Copy | Move | CheckRange | Refuse | Argsort | Routine, call: Call) -> Arg:
    return op(*map(call.whole, range(len(call.args))))


@_rule.register
def _along_axis(op: Cat | Cumsum | Position, call: Call) -> Arg:
    return replace(op, axis=op.axis + 1)(*map(call.whole, range(len(call.args))))


@_rule.register
def _sum(op: Sum, call: Call) -> Arg:
    kept = (call.size, *_padded(op.kept, call.inputs[0].ndim))
    return replace(op, kept=kept, result=(call.size, *op.result))(*call.args)


@_rule.register
def _unslice(op: Unslice, call: Call) -> Arg:
    return Unslice(Slice((ALL, *op.read.key)), (call.size, *op.shape))(*call.args)


@_rule.register
def _fold(op: Fold, call: Call) -> Arg:
    windows = replace(op.windows, axes=tuple(axis + 1 for axis in op.windows.axes))
    return Fold(windows, (call.size, *op.shape))(*call.args)


@_rule.register
def _convolution(op: Convolution, call: Call) -> Arg:
    """With one weight the examples' batches become one. Otherwise each example's channels are further groups."""
    roles, (first, second, *rest) = op.roles(len(call.args)), op.shape
    if op.gives != WEIGHT and not any(mapped and role == WEIGHT for mapped, role in zip(call.mapped, roles)):
        args = [x.flatten(0, 1) if mapped else x for x, mapped in zip(call.args, call.mapped)]
        return replace(op, shape=(call.size * first, second, *rest))(*args)
    axes = [int(role != WEIGHT) for role in roles]  # that of the channels
    args = [call.whole(i).transpose(0, axis).flatten(axis, axis + 1) for i, axis in enumerate(axes[:-1])]
    shape = (first, call.size * second, *rest) if axes[-1] else (call.size * first, second, *rest)
    result = replace(op, shape=shape, groups=op.groups * call.size)(*args)
    return result.unflatten(axes[-1], (call.size, op.shape[axes[-1]])).transpose(0, axes[-1]).contiguous()


@_rule.register
def _draw(op: Draw, call: Call) -> Arg:
    if any(x.backend for x in call.inputs) or op.name == "permutation":
        return loop(op, call)
    return replace(op, layout=op.layout.like((call.size, *op.layout.shape)))(*call.args)


@_rule.register
def _fused(op: Fused, call: Call) -> Arg:
    batched, ndim, is_random = _over_batch(op, call.inputs, call.mapped, call.size)
    # A random number depends on its place in the kernel's domain, so equal masks take a kernel each.
    if is_random and not call.draws_anew:
        return loop(op, call)
    return batched(*[call.padded(position, ndim) for position in range(len(call.args))])


@lru_cache(maxsize=1024)
def _over_batch(op: Fused, inputs: Inputs, mapped: tuple[bool, ...], size: int) -> tuple[Fused, int, bool]:
    outline = outline_of(op, inputs)
    ndim = max(len(outline.domain), 1)  # so that the batch is never taken for a row
    outputs = tuple(y._replace(shape=(size, *_padded(y.shape, ndim))) for y in outline.outputs)
    fixed = Outline((size, *_padded(outline.domain, ndim)), outputs, True, outline.precision)
    scalars = tuple(is_mapped and x.backend is not None and not x.ndim for x, is_mapped in zip(inputs, mapped))
    function = _with_scalars(op.function, scalars) if any(scalars) else op.function
    is_random = "uniform" in op.spec(inputs, [y.dtype for y in outputs]).program.ops
    return fused(function, op.name, fixed=fixed), ndim, is_random


@lru_cache(maxsize=1024)
def _with_scalars(function: SymbolFunction, scalars: tuple[bool, ...]) -> SymbolFunction:
    """A batch of 0-d tensors must have no more say in the dtype than each of them has."""

    def call(*args: Symbol) -> Arg:
        return function(*(x._call("scalar", (x,)) if is_scalar else x for x, is_scalar in zip(args, scalars)))

    return call


@_rule.register
def _matmul(op: Matmul, call: Call) -> Arg:
    if keeps_its_form(op, call.mapped, call.inputs):
        return op(*call.args)
    (a, b, *bias), (out,), product = call.inputs, call.outputs, Matmul(op.transpose_a, op.transpose_b)
    if op._takes_rows(b):
        rows = reshape(call.whole(0), (call.size, math.prod(a.shape[:-1]), a.shape[-1]))
        result = reshape(product(rows, call.args[1]), (call.size, *out.shape))
    else:
        result = product(call.padded(0, out.ndim), call.padded(1, out.ndim))
    return result + call.padded(2, out.ndim) if bias else result


@_rule.register
def _attention(op: Attention, call: Call) -> Arg:
    if op.drops and not call.draws_anew:
        return loop(op, call)
    ndim, mask = call.inputs[0].ndim, 3
    return op(*[call.whole(i) if x.backend and i != mask else call.padded(i, ndim) for i, x in enumerate(call.inputs)])


@_rule.register
def _indexed(op: Take | AddAt | Put, call: Call) -> Arg:
    """The batch gets an index of its own. That puts the indices' axes first, wherever one example has them."""
    if keeps_its_form(op, call.mapped, call.inputs):
        return op(*call.args)
    start = len(call.args) - len(op.axes)
    ndim = len(broadcast(op.name, *(x.shape for x in call.inputs[start:])))
    examples = reshape(positions_along(call.whole(0), 0), (call.size, *[1] * ndim))
    indices = [examples, *(call.padded(position, ndim) for position in range(start, len(call.args)))]
    batched = replace(op, axes=(0, *(axis + 1 for axis in op.axes)))
    selected = op.selected(op.shape if isinstance(op, AddAt) else call.inputs[0].shape, call.inputs[start:])
    place = op.place
    # Where each axis of the batch's selection is in that of the examples.
    order = [0, *range(1 + place, 1 + place + ndim), *range(1, 1 + place), *range(1 + place + ndim, 1 + len(selected))]
    if isinstance(op, Take):
        return batched(call.whole(0), *indices).permute([*map(order.index, range(len(order)))]).contiguous()
    shape = call.inputs[start - 1].shape
    values = reshape(
        call.whole(start - 1), (call.size, *_padded(shape[max(len(shape) - len(selected), 0) :], len(selected)))
    )
    if isinstance(batched, AddAt):
        return replace(batched, shape=(call.size, *batched.shape))(values.permute(order), *indices)
    return batched(call.whole(0), values.permute(order), *indices)
