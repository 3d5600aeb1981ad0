"""The op that runs a loop. Its gradient is the same op on another body, so it has derivatives of any order."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ...engine.mode import mode
from ...engine.node import OUT, Arg, Kept, Needs
from ...engine.op import Inputs, Op
from ...kernels.copies import copier
from ...ops.shape import Cat, Full, Grads
from ...runtime.arrays import Backend, Launch, Layout
from ...runtime.jobs import Dispatch, Piece, sequence
from ...tensors.tensor import Tensor
from .body import Body
from .graph import Value, evaluate, needed_for
from .launch import repeated


class Stack(NamedTuple):
    """A tensor with an entry for each iteration. With a `last`, each reads that of the next, and the last one this."""

    tensor: Tensor
    axis: int
    last: Tensor | None = None

    def whole(self, reverse: bool) -> Tensor:
        """What the iterations read, along the first axis."""
        x = self.tensor.movedim(self.axis, 0)
        if self.last is None:
            return x
        return Cat(0)(self.last[None], x[:-1]) if reverse else Cat(0)(x[1:], self.last[None])


def run_loop(
    body: Body, carry: Sequence[Tensor], known: dict[Value, Arg], length: int, reverse: bool, axes: Sequence[int]
) -> tuple[Tensor, ...]:
    """The last carry, and then the ys stacked along `axes`. `known` has all that leads to the other inputs."""
    for x in needed_for((*body.xs, *body.constants), known):
        if x not in known:
            stacks = {arg: known[arg].whole(reverse) for arg in x.parents if isinstance(known[arg], Stack)}
            (result,) = evaluate([x], {arg: known[arg] for arg in x.parents} | stacks)
            known[x] = Stack(result, 0) if stacks else result
    xs, constants, count = [known[x] for x in body.xs], [known[x] for x in body.constants], len(body.ys)
    tensors = [*carry, *constants, *(each for x in xs for each in (x.tensor, x.last) if each is not None)]
    if mode.recording and any(x.requires_grad for x in tensors):
        xs = [x if x.last is None else Stack(x.whole(reverse), 0) for x in xs]
        body = body.saving(tuple(x.requires_grad for x in (*carry, *(x.tensor for x in xs), *constants)))
    lasts = {position: x.last for position, x in enumerate(xs) if x.last is not None}
    axes = *axes, *[0] * (len(body.ys) - count)
    op = Scan(body, length, reverse, tuple(x.axis for x in xs), tuple(axes), tuple(lasts))
    return op(*carry, *(x.tensor for x in xs), *constants, *lasts.values())[: len(carry) + count]


class Scan(Op):
    """Takes the first carry, the xs and the constants, and then the `last` of each of the xs that are `shifted`."""

    body: Body
    length: int
    reverse: bool
    x_axes: tuple[int, ...]
    y_axes: tuple[int, ...]
    shifted: tuple[int, ...]

    def infer(self, *inputs: Layout) -> tuple[Layout, ...]:
        layouts = zip([y.layout for y in self.body.ys], self.y_axes)
        stacks = [y.like((*y.shape[:axis], self.length, *y.shape[axis:])) for y, axis in layouts]
        return *(x.layout.like() for x in self.body.carry), *stacks

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        layouts, carried, first = (*inputs, *outputs), len(self.body.carry), len(inputs)
        direction, ys = -1 if self.reverse else 1, range(first + carried, len(layouts))
        xs, taken = range(carried, carried + len(self.x_axes)), len(self.body.inputs)
        axes = dict(zip([*xs, *ys], self.x_axes + self.y_axes))
        lasts = {carried + index: position for position, index in enumerate(self.shifted, taken)}

        def piece(position: int, iteration: int) -> tuple[Piece, int]:
            """The entry of one iteration, and how many bytes on that of the next lies."""
            iteration += position in lasts
            position = lasts.get(position, position) if iteration == self.length else position
            whole = Piece(position, layouts[position])
            if (axis := axes.get(position)) is None:
                return whole, 0
            entry = whole.at([*[slice(None)] * axis, ~iteration if self.reverse else iteration])
            return entry, direction * whole.layout.strides[axis]

        steps: list[Dispatch] = [(copier(backend, inputs[i], outputs[i]), (i, first + i)) for i in range(carried)]
        places, main = [*range(first, first + carried), *range(carried, taken), *ys], self.length - bool(lasts)
        for start, count in ((0, main), (main, self.length - main)):
            if count:
                launch = repeated(self.body, [piece(position, start) for position in places], count)
                steps.append((launch, range(len(layouts))))
        return sequence(steps)

    def can_raise(self, inputs: Inputs) -> bool:
        return True

    def depends(self, result: int, inputs: Inputs) -> Collection[int]:
        return self.body.sources[result]

    def _saved_stacks(self) -> dict[int, list[tuple[Value, int | None]]]:
        """By the position of each stack that is saved: its values, a carry's with the position of the first carry."""
        body, found = self.body, {}
        for index, y in enumerate(body.ys, len(body.carry)):
            values = [(old, i) for i, old in enumerate(body.carry) if body.new[i] is y and old in body.saved]
            found[OUT - index] = [*values, *[(y, None)] * (y in body.saved and y not in body.inputs)]
        return {position: values for position, values in found.items() if values}

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return [*(i for i, x in enumerate(self.body.inputs) if x in self.body.saved), *self._saved_stacks()]

    def vjp(self, grad: Sequence[Tensor | None], kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        body, count = self.body, len(self.body.carry)
        backward = body.backward(needs, tuple(each is not None for each in grad), self.x_axes)
        known = {x: kept[i] for i, x in enumerate(body.constants, count + len(body.xs)) if i in kept}
        known |= {x: Stack(kept[i], axis) for i, (x, axis) in enumerate(zip(body.xs, self.x_axes), count) if i in kept}
        known |= {
            x: Stack(g, axis) for x, g, axis in zip(backward.upstream, grad[count:], self.y_axes) if x and g is not None
        }
        for position, values in self._saved_stacks().items():
            axis = self.y_axes[OUT - position - count]
            known |= {x: Stack(kept[position], axis, None if i is None else kept[i]) for x, i in values}
        given = [grad[i] for i in backward.carried] + [None] * (len(backward.body.carry) - len(backward.carried))
        carry = [Full(x.layout.like())(0.0) if g is None else g for x, g in zip(backward.body.carry, given)]
        if not (carry or backward.body.ys):
            return [None] * len(needs)
        results = run_loop(backward.body, carry, known, self.length, not self.reverse, backward.axes)
        known = dict(zip(backward.results, results))
        return [evaluate([backward.grads[i]], known)[0] if i in backward.grads else None for i in range(len(needs))]
