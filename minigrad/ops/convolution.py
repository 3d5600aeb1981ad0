"""Convolution as matrix products with its windows, which are copied into columns a cache-sized tile at a time."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from ..engine.node import Kept, Needs
from ..engine.op import Inputs, Op
from ..engine.operand import Operand
from ..kernels.copies import clearer, copier, through_copies
from ..kernels.cpu.blocks import even_part
from ..kernels.cpu.repeat import repeat
from ..kernels.products import is_generated, suits
from ..runtime.arrays import Backend, Launch, Layout, Shape, reshaped
from ..runtime.dtypes import compute_dtype
from ..runtime.jobs import Dispatch, Jobs, Piece, sequence
from .matmul import Matmul
from .shape import Grads, Sum
from .windows import Windows, moving

#: The three arrays of a convolution. A bias counts as a weight.
INPUT, WEIGHT, OUTPUT = range(3)
# A product with fewer columns spends its time on reading the weights, and one with fewer rows on packing.
_FEWEST = 128
_MOST_PARTS, _ALL = 16, slice(None)


class Convolution(Op):
    """One of a convolution's three arrays from the other two: the output, or the gradient of the input or the weight.

    So its gradients are convolutions too, and the one that gives the input is the transposed convolution. A third
    argument is a bias of shape (channels, 1, ...).
    """

    gives: int
    shape: Shape  # of the result
    strides: Shape
    dilations: Shape
    #: The zeros before and after each axis of the input.
    margins: tuple[tuple[int, int], ...]
    groups: int

    def roles(self, count: int = 2) -> list[int]:
        """Which arrays its `count` arguments and then its result are."""
        return [*(role for role in range(3) if role != self.gives), *[WEIGHT] * (count - 2), self.gives]

    def infer(self, *inputs: Layout) -> Layout:
        return inputs[0].like(self.shape)

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        (out,), roles = outputs, self.roles(len(inputs))
        taken = [x.like() if role == WEIGHT and not x.contiguous else x for role, x in zip(roles, inputs)]
        # Tiles add up a gradient, never in halves. That of a few filters is transposed, to read the columns in place.
        order = (*range(1, out.ndim), 0) if self.gives == WEIGHT and out.shape[0] <= _FEWEST else ()
        taken.append(out if self.gives == OUTPUT else out.like(dtype=compute_dtype(out.dtype), order=order))
        weight, (batch, _, *size) = taken[roles.index(WEIGHT)], taken[roles.index(OUTPUT)].shape
        # On the CPU a thread takes a part of the batch, so that its tiles stay in one core's cache. The parts do not
        # depend on the number of threads, so neither does the result.
        parts = [n for n in range(4, _MOST_PARTS + 1) if batch % n == 0 and batch * math.prod(size) >= _FEWEST * n]
        is_split = parts and 0 < weight.size <= backend.tile_size and is_generated(backend, inputs[0].dtype)
        launch = (is_split and self._in_parts(backend, taken, parts[-1])) or self._in_tiles(backend, taken, scale=4)
        return through_copies(backend, launch, (*inputs, out), taken, range(len(inputs)), [len(inputs)])

    def _in_parts(self, backend: Backend, layouts: Sequence[Layout], parts: int) -> Launch | None:
        """One job whose chunks are parts of the batch, if all is native. Each sums a weight's gradient on its own."""
        own, places = list(layouts), list[tuple[int, int, int, int]]()
        for i, role in enumerate(self.roles(len(layouts) - 1)):
            own[i] = x = own[i] if role == WEIGHT else own[i].viewed(lambda array: array[: len(array) // parts])
            places.append((i, 0, 0, x.shape[0] * x.strides[0] if role != WEIGHT else x.nbytes * (role == self.gives)))
        if not isinstance(jobs := self._in_tiles(backend, own, scale=1), Jobs):
            return None
        launch, sums, total = repeat(jobs, places, (), 1, parts, ()), x.like((parts, x.size)), x.like((x.size,))
        if self.gives != WEIGHT:
            return launch
        add = Sum(total.shape, total.shape).prepare(backend, (sums,), (total,))
        return sequence([(launch, [0, 1, -1]), (add, [-1, 2])], [sums])

    def _in_tiles(self, backend: Backend, layouts: Sequence[Layout], scale: int) -> Launch:
        """The launch that pads the input and goes through tiles of `scale` times what one core's cache holds."""
        *pieces, result = (Piece(*each) for each in enumerate(layouts))
        given, w, y, *bias = pieces[: self.gives] + [result] + pieces[self.gives :]
        (batch, channels, *size), (outs, *window), places = given.layout.shape, w.layout.shape, y.layout.shape[2:]
        x, steps, last, padded = given, list[Dispatch](), list[Dispatch](), list[Layout]()
        if any(map(any, self.margins)):
            padded = [x.layout.like((batch, channels, *(n + sum(both) for n, both in zip(size, self.margins))))]
            x = Piece(-3, padded[0])
            inside = x.at([_ALL, _ALL, *(slice(start, start + n) for n, (start, _) in zip(size, self.margins))])
            if self.gives == INPUT:
                last = [moving(backend, inside, given)]
            else:
                steps = [(clearer(backend, x.layout), [x]), moving(backend, given, inside)]
        if self.gives == INPUT:
            fill = copier(backend, bias[0].layout, x.layout) if bias else clearer(backend, x.layout)
            steps, bias = [(fill, [*bias, x])], []
        elif not batch:
            return sequence([(clearer(backend, result.layout), [result])])

        windows = Windows(tuple(range(2, x.layout.ndim)), tuple(window[1:]), self.strides, self.dilations)
        x = x.viewed(partial(windows.of, np)).at([_ALL, _ALL, *map(slice, places)])
        x, y = (each.viewed(lambda a: self._grouped(a.swapaxes(0, 1), batch, *a.shape[2:])) for each in (x, y))
        w, *bias = (each.viewed(lambda a: self._grouped(a, math.prod(a.shape[1:]))) for each in (w, *bias))
        depth, outs, tile = math.prod(window), outs // self.groups, list[int]()
        shape, columns = (self.groups, batch, *places), scale * max(backend.tile_size // max(2 * depth, 1), 2 * _FEWEST)
        for length in shape[::-1]:
            tile.insert(0, even_part(length, max(columns // math.prod(tile), 1), 1))
        prepared = cache(partial(self._tile, backend, windows))
        for starts in itertools.product(*map(range, [0] * len(shape), shape, tile)):
            groups, *key = (slice(start, start + length) for start, length in zip(starts, tile))
            added = [w] if self.gives == WEIGHT and any(starts[1:]) else bias
            args = [each.at([groups, _ALL, *key]) for each in (x, y)] + [each.at([groups]) for each in (w, *added)]
            steps.append((prepared(*(each.layout for each in args)), [-1, -2, *args]))
        return sequence([*steps, *last], [x.layout.like((depth, *tile)), y.layout.like((outs, *tile)), *padded])

    def _grouped(self, channels: np.ndarray, *rest: int) -> np.ndarray:
        return channels.reshape(self.groups, len(channels) // self.groups, *rest, copy=False)

    def _tile(self, backend: Backend, windows: Windows, *layouts: Layout) -> Launch:
        """The launch on two buffers, a tile of the windows and of the output, the weight, and what the product adds to.

        The tiles have the axes (group, channel, example, *size), and the windows then those of the kernel.
        """
        x, y, w, *added = (Piece(*each) for each in enumerate(layouts, 2))
        before, after, ndim = list[Dispatch](), list[Dispatch](), y.layout.ndim

        def as_matrices(part: Piece, role: int, buffer: int) -> Piece:
            own, order = part.layout, (0, 1, *range(ndim, part.layout.ndim), *range(2, ndim))
            shape = own.shape[0], own.shape[1] * math.prod(own.shape[ndim:]), math.prod(own.shape[2:ndim])
            view = reshaped(own.viewed(lambda array: array.transpose(order)), shape)
            packed = Piece(buffer, own.like(order=order))
            if role == self.gives == INPUT:
                after.extend(moving(backend, packed.viewed(key), part.viewed(key), True) for key in windows.passes())
            elif view and view.strides[-1] == own.dtype.itemsize and suits(view, 0):
                return part._replace(layout=view)
            elif role == self.gives:
                after.append(moving(backend, packed, part))
            else:
                before.append(moving(backend, part, packed))
            return Piece(buffer, own.like(shape))

        x, y, w_t = as_matrices(x, INPUT, 0), as_matrices(y, OUTPUT, 1), w.viewed(np.matrix_transpose)
        by_weight = (y, x, *added, w) if w.layout.contiguous else (x, y, *[w_t] * len(added), w_t)
        *args, out = [(w_t, y, x), by_weight, (w, x, *added, y)][self.gives]
        product = Matmul(False, self.gives == WEIGHT).prepare(backend, tuple(a.layout for a in args), (out.layout,))
        return sequence([*before, (product, [*args, out]), *after])

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return [1 - position for position in (0, 1) if needs[position]]

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        def gradient(position: int, shape: Shape) -> Operand:
            if position == 2:  # a kernel sums either the last axes or the first
                return Sum(shape[:1], shape)(Sum((self.shape[0], *shape), self.shape[:2])(grad))
            op = replace(self, gives=self.roles()[position], shape=shape)
            known = {self.gives: grad, self.roles()[1 - position]: kept[1 - position]}
            return op(*[known[role] for role in op.roles()[:2]])

        return [gradient(position, x.shape) if needs[position] else None for position, x in enumerate(inputs)]
