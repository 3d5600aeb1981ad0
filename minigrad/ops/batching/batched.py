"""Tensors that stand for one example of a batch, as a function under `vmap` sees them.

They are on the tape like any others, so gradients, hooks and `Function`s need nothing special. Only `apply` tells the
difference: it has `rules.py` do the op for all examples at once.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple, NoReturn

from ...engine.mode import mode
from ...engine.node import Arg, Differentiable, Edge, Kept, Memory, Needs, Node, new_node
from ...engine.op import Inputs, Op, apply, checked, layout_of_arg, save, tape_plan
from ...engine.operand import Operand, wrap
from ...runtime.arrays import NUMBER_LAYOUTS, Array, Layout, make_layout
from ...runtime.callers import call_site
from ...runtime.checks import BatchedReadError, InplaceError
from ..shape import Cat, Copy
from .rules import Call, keeps_its_form, run_batched


class Level(NamedTuple):
    """One call of `vmap`. Later calls have higher numbers."""

    number: int
    size: int
    randomness: str

    def drawn(self, number: Arg) -> Arg:
        """A random key or seed as this level takes it: if each example is to have its own, it counts as batched."""
        if self.randomness == "error":
            raise RuntimeError(
                f"vmap: {call_site()} draws random numbers; pass randomness='different' or 'same', or call eval()"
            )
        return number if self.randomness == "same" else _with(number, {**levels_of(number), self: 0}, None)


class Batch(NamedTuple):
    """What such a tensor has for an array: the first example's, and for each level the bytes to the next example."""

    first: Array
    layout: Layout
    strides: dict[Level, int]
    #: A level, with the array and layout of all its examples, where those are at hand. NumPy is slow to make them.
    whole: tuple[Level, Array, Layout] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Batch, self[:3]  # `compile` pickles a tape in order to put other arrays in it, and knows only `first`

    def around(self, first: Array, layout: Layout) -> tuple[Batch, Layout]:
        """The array and the layout of a view, from those of the first example's."""
        return Batch(first, layout, self.strides), _flagged(layout)

    def refuse_reading(self) -> NoReturn:
        raise BatchedReadError(
            f"vmap: {call_site()} reads a batched tensor in Python, but each example has its own value; "
            "use where(condition, a, b) instead of an `if`, and avoid .item() and indexing by a mask"
        )

    @staticmethod
    def spread(x: Operand, others: Sequence[Operand]) -> Arg:
        """`x`, as if each example of the others' levels had its own. They all share its memory."""
        return _spread(x, [level for other in others for level in levels_of(other)])

    @staticmethod
    def on_tape(op: Differentiable, args: Sequence[Arg], results: Sequence[Arg]) -> Differentiable:
        """The op as the node for these tensors must have it."""
        return Mapped(op, tuple(map(frozenset, map(levels_of, args))), tuple(map(frozenset, map(levels_of, results))))

    @staticmethod
    def looped(function: Callable[..., Arg], args: Sequence[Arg]) -> Arg:
        """What a function that must read its arguments gives, from a call for each example of the latest level."""
        level = max(level for x in args for level in levels_of(x))
        columns = [
            leave(_spread(x, [level]), level).unbind() if isinstance(x, Operand) else [x] * level.size for x in args
        ]
        rows = [function(*example) for example in zip(*columns)]

        def joined(*ys: Arg) -> Arg:
            return enter(Cat(0)(*(y.unsqueeze(0) for y in ys)), level) if isinstance(ys[0], Operand) else ys[0]

        return tuple(map(joined, *rows)) if isinstance(rows[0], tuple | list) else joined(*rows)

    @staticmethod
    def apply(op: Op, args: Sequence[Arg], out: Sequence[Operand]) -> Arg:
        """What `apply` does with batched tensors: it takes off the latest level, which leaves ordinary ops."""
        recording, inputs = mode.recording, tuple(map(layout_of_arg, args))
        edges = [x._current_edge() if recording and isinstance(x, Operand) else None for x in args]
        needs = tuple([edge is not None for edge in edges])
        outputs, several, tracked, keeps = _planned(op, inputs, needs, tuple([y._layout for y in out]))
        levels = set().union(*map(levels_of, (*args, *out)))
        if out and any(not levels <= levels_of(y).keys() for y in out):
            raise InplaceError(
                f"vmap: in-place {op.name} at {call_site()} would store each example's values in one tensor; "
                "use the out-of-place form, or make the tensor from a batched one, as by x.new_zeros. "
                "For BatchNorm's statistics, call eval() or use GroupNorm"
            )
        level, mapped = max(levels), tuple([max(levels) in levels_of(x) for x in args])
        mode.recording = False
        try:
            whole = [_opened(x, level, None) if is_mapped else _untracked(x) for x, is_mapped in zip(args, mapped)]
            computed = run_batched(op, Call(whole, mapped, level.size, inputs, outputs))
            for y, destination in zip(computed, out):
                apply(Copy(), (y,), (_opened(destination, level, None),))
        finally:
            mode.recording = recording
        results = [y._alias(None) for y in out] or [_closed(y, level, None) for y in computed]
        node = None
        if keeps is not None:
            node = new_node(Batch.on_tape(op, args, results), inputs, needs, edges)
            node.results, node.saved = len(results) * several, save(keeps, args, results) or ()
            for index, y in enumerate(results):
                y._edge = (node, index) if tracked[index] else None
        for observer in mode.observers:
            observer.applied(op, args, results, node)
        return tuple(results) if several else results[0]


@lru_cache(maxsize=4096)
def _planned(
    op: Op, inputs: Inputs, needs: Needs, out: Inputs
) -> tuple[Inputs, bool, list[bool], Sequence[int] | None]:
    outputs, several = checked(op, inputs, out)
    return outputs, several, *tape_plan(op, inputs, needs, out or outputs)


@lru_cache(maxsize=4096)
def _flagged(layout: Layout) -> Layout:
    return replace(layout, batched=True)


def levels_of(x: Arg) -> dict[Level, int]:
    """The calls of `vmap` that batch a value, each with the bytes to its next example."""
    return x._array.strides if isinstance(x, Operand) and x._layout.batched else {}


def _untracked(x: Arg) -> Arg:
    return x._alias(None) if isinstance(x, Operand) and x._edge else x


def _first(x: Arg) -> tuple[Array, Layout]:
    if not isinstance(x, Operand):
        return x, NUMBER_LAYOUTS[type(x)]
    return x._array[:2] if x._layout.batched else (x._array, x._layout)


def _with(x: Arg, strides: dict[Level, int], edge: Edge | None, first: tuple[Array, Layout] | None = None) -> Arg:
    """A tensor over the memory of `x` with these levels, and perhaps another first example."""
    array, layout = first or _first(x)
    memory = x._memory if isinstance(x, Operand) else Memory()
    if strides:
        return wrap(Batch(array, layout, strides), _flagged(layout), memory, edge)
    return array if layout.backend is None else wrap(array, layout, memory, edge)


def _opened(x: Operand, level: Level, edge: Edge | None) -> Arg:
    """All of a level's examples, along a new first axis."""
    (first, layout), others = _first(x), dict(levels_of(x))
    stride = others.pop(level, 0)
    if stride and (whole := x._array.whole) and whole[0] == level:
        _, first, layout = whole
    elif layout.backend is not None:
        shape, strides = (level.size, *layout.shape), (stride, *layout.strides)
        writeable = layout.writeable and (stride != 0 or level.size == 1 or not layout.size)
        first = layout.backend.xp.lib.stride_tricks.as_strided(first, shape, strides)
        layout = make_layout(shape, layout.dtype, strides, layout.backend, writeable)
    return _with(x, others, edge, (first, layout))


def _closed(x: Operand, level: Level, edge: Edge | None) -> Arg:
    """The first axis as a level's examples."""
    array, whole = _first(x)
    layout = make_layout(whole.shape[1:], whole.dtype, whole.strides[1:], whole.backend, whole.writeable)
    batch = Batch(array[0, ...], layout, {**levels_of(x), level: whole.strides[0]}, (level, array, whole))
    return wrap(batch, _flagged(layout), x._memory, edge)


def _edge_through(op: Differentiable, x: Operand) -> Edge | None:
    edge = x._current_edge() if mode.recording else None
    return edge and (Node.of(op, [x._layout], [edge]), 0)


def enter(x: Operand, level: Level, is_argument: bool = False) -> Arg:
    """One example of a tensor whose first axis is the batch."""
    return _closed(x, level, _edge_through(_Enter(level, is_argument), x))


def leave(x: Operand, level: Level) -> Arg:
    """The whole batch of a tensor, be it batched or the same for all."""
    if level not in levels_of(x):
        return x.expand(level.size, *x.shape)  # type: ignore[attr-defined]
    return _opened(x, level, _edge_through(_Leave(level), x))


def _spread(x: Operand, levels: Collection[Level]) -> Arg:
    own = levels_of(x)
    if all(level in own for level in levels):
        return x
    strides = dict.fromkeys(levels, 0) | own
    return _with(x, strides, _edge_through(Mapped(_SAME, (frozenset(own),), (frozenset(strides),)), x))


class _Enter(Op):
    level: Level
    is_argument: bool

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Operand]:
        if self.is_argument and self.level in mode.levels:
            raise RuntimeError("vmap: backward inside the function cannot reach the batched input; use func.grad")
        return [leave(grad, self.level)]


class _Leave(Op):
    level: Level

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Operand]:
        return [enter(grad, self.level)]


class Same(Op):
    """The node of a tensor that is its argument, but is told apart from it on the tape."""

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Operand]:
        return [grad]


_SAME = Same()


class Mapped(Op, eq=False):
    """An op on batched tensors, with the levels of its arguments and results.

    While a level's `vmap` runs, each example has a gradient of its own for an argument that all share. Once it has
    returned, that argument was in effect broadcast, so they are summed.
    """

    op: Differentiable
    given: tuple[frozenset[Level], ...]
    made: tuple[frozenset[Level], ...]

    @property
    def name(self) -> str:
        return self.op.name

    def vjp(self, grad: Arg, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Arg]:
        if type(grad) is tuple:
            grad = tuple([each if each is None else _spread(each, levels) for each, levels in zip(grad, self.made)])
        else:
            grad = _spread(grad, self.made[0])
        ended = sorted(frozenset().union(*self.given, *self.made).difference(mode.levels))
        for level in ended:
            if keeps_its_form(self.op, [level in each for each in self.given], inputs):
                return self._at_once(level, grad, kept, needs, inputs)
        grads = list(self.op.vjp(grad, kept, needs, inputs))
        for position, own in enumerate(self.given[: len(grads)]):
            for level in ended if needs[position] and grads[position] is not None else ():
                grads[position] = grads[position] if level in own else leave(grads[position], level).sum(0)
        return grads

    def _at_once(self, level: Level, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Arg]:
        """The gradients of the same op on the whole batch, which never holds a weight's gradient for each example."""
        mapped = [level in each for each in self.given]
        rest = Mapped(self.op, *(tuple(each - {level} for each in side) for side in (self.given, self.made)))
        whole = {position: leave(x, level) if mapped[position] else x for position, x in kept.items()}
        layouts = tuple(x.like((level.size, *x.shape)) if is_mapped else x for x, is_mapped in zip(inputs, mapped))
        grads = rest.vjp(leave(grad, level), whole, needs, layouts)
        return [enter(x, level) if is_mapped and x is not None else x for x, is_mapped in zip(grads, mapped)]
