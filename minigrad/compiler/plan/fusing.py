"""Splice the programs of two kernels into one, so that what the first gives the second never leaves the registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from ...engine.trees import Tree
from ...kernels.loops import broadcast_strides
from ...kernels.program import REDUCTIONS, Expr, Program, converted
from ...kernels.spec import Output, Spec
from ...runtime.arrays import Backend, Shape, make_layout, reshaped
from ...runtime.dtypes import FLOATS, INTEGERS, DType
from .recording import Argument, Fixed, Given, Ref

# Larger kernels compile slowly, and a deep model would never meet the same one twice.
_MOST_STEPS, _MOST_ARRAYS = 96, 16
_SHORT_ROW = 16
#: The buffer of an epilogue's first argument, the product, which is never stored.
PRODUCT = -1
_READS = ("load", "number", "word")
_ALONG_ROWS = REDUCTIONS | {"column", "columns"}


class Walk(NamedTuple):
    """An array as it is visited over a kernel's domain. An output is summed along the axes without a stride."""

    buffer: int
    offset: int
    dtype: DType
    strides: Shape

    def over(self, old: Shape, new: Shape) -> Walk | None:
        """The same visits over another shape of the domain, if strides can describe them."""
        layout = reshaped(make_layout(old, self.dtype, self.strides, None, True), new)
        return None if layout is None else self._replace(strides=broadcast_strides(new, layout.strides, new))

    def ref(self, domain: Shape, backend: Backend) -> Ref:
        shape = tuple(size if stride else 1 for size, stride in zip(domain, self.strides))
        return Ref(self.buffer, self.offset, make_layout(shape, self.dtype, self.strides, backend, True))


@dataclass(frozen=True)
class Kernel:
    """A program with its arguments. An output that is not `wide` has one value for each row."""

    program: Program
    domain: Shape
    dtype: DType
    args: tuple[Walk | Given | Fixed, ...]
    outs: tuple[Walk, ...]
    wide: tuple[bool, ...]
    backend: Backend

    @staticmethod
    def of(spec: Spec, backend: Backend, args: Sequence[Argument], outs: Sequence[Ref]) -> Kernel:
        """The kernel that runs a spec."""
        domain = spec.shape or (1,)

        def walk(x: Ref) -> Walk:
            strides = broadcast_strides(x.layout.shape, x.layout.strides, domain)
            return Walk(x.buffer, x.offset, x.layout.dtype, strides)

        taken = tuple(walk(x) if isinstance(x, Ref) else x for x in args)
        wide = tuple(y.wide or domain[-1] == 1 for y in spec.outputs)
        whole = Kernel(spec.program, domain, spec.dtype, taken, tuple(map(walk, outs)), wide, backend)
        return whole.giving(range(len(outs)))

    def placed(self) -> tuple[Spec, list[Argument], list[Ref]]:
        """The spec, and its arguments and outputs."""
        outs = [y.ref(self.domain, self.backend) for y in self.outs]
        outputs = tuple(Output(y.layout.shape, y.layout.dtype, wide) for y, wide in zip(outs, self.wide))
        args = [x.ref(self.domain, self.backend) if isinstance(x, Walk) else x for x in self.args]
        return Spec(self.program, self.domain, self.dtype, outputs), args, outs

    def is_summed(self, index: int) -> bool:
        """Whether several values go into each element of an output."""
        axes = zip(self.domain if self.wide[index] else self.domain[:-1], self.outs[index].strides)
        return any(size > 1 and not stride for size, stride in axes)

    @property
    def is_elementwise(self) -> bool:
        """Whether the last axis is like any other."""
        sums = any(map(self.is_summed, range(len(self.outs))))
        return all(self.wide) and not sums and self.program.ops.isdisjoint(_ALONG_ROWS)

    @property
    def is_epilogue(self) -> bool:
        return bool(self.args) and isinstance(self.args[0], Walk) and self.args[0].buffer == PRODUCT

    def _first_args(self) -> dict[Walk | Given | Fixed, int]:
        return {self.args[0]: 0} if self.is_epilogue else {}

    def giving(self, indices: Sequence[int]) -> Kernel:
        """The kernel for some of the outputs, which takes only what they need."""
        return _for_any_arrays(_giving, [self], tuple(indices))

    def _evaluate(
        self, lines: Sequence[int], args: dict[Walk | Given | Fixed, int], known: dict[Walk, Expr]
    ) -> list[Expr]:
        """The expressions for some lines. They number their arguments in `args`, unless their value is `known`."""
        values: dict[int, Expr] = {}
        for line in self.program.needed_for(lines):
            op, operands, value, kind = self.program.steps[line]
            if op not in _READS:
                values[line] = Expr(op, tuple(values[each] for each in operands), value, kind)
            elif isinstance(arg := self.args[value], Walk) and arg in known:
                values[line] = converted(known[arg], kind)
            else:
                values[line] = Expr(op, (), args.setdefault(arg, len(args)), kind)
        return [values[line] for line in lines]

    def over(self, domain: Shape) -> Kernel | None:
        """The same work over another domain: of as many elements, or with as many rows as this one has elements."""
        if domain == self.domain:
            return self
        size, steps = math.prod(self.domain), self.program.steps
        if self.is_epilogue and (math.prod(domain), domain[-1]) != (size, self.domain[-1]):
            return None
        is_total = len(steps) == 2 and steps[1].op == "sum" and size == self.domain[-1] and len(self.outs) == 1
        if size == math.prod(domain):
            shape, wide = domain, self.wide
            if not (self.is_elementwise or is_total or domain[-1] == self.domain[-1]):
                return None
        elif size == math.prod(domain[:-1]) and self.is_elementwise and "uniform" not in self.program.ops:
            shape, wide = (*domain[:-1], 1), (False,) * len(self.outs)
        else:
            return None
        moved = [x.over(self.domain, shape) if isinstance(x, Walk) else x for x in (*self.args, *self.outs)]
        if None in moved:
            return None
        count = len(self.args)
        return replace(self, domain=domain, args=tuple(moved[:count]), outs=tuple(moved[count:]), wide=wide)  # type: ignore[arg-type]


def spliced(first: Kernel, second: Kernel) -> Kernel | None:
    """One kernel that does what the two do in turn, or None if there is none or it would be slower."""
    if (first.dtype, first.backend) != (second.dtype, second.backend):
        return None
    if len(first.program.steps) + len(second.program.steps) > _MOST_STEPS:
        return None
    for domain in dict.fromkeys((first.domain, second.domain)):
        a, b = first.over(domain), second.over(domain)
        if a and b and (joined := _spliced(a, b)) and _pays(joined, first, second):
            return joined
    return None


def _pays(joined: Kernel, *parts: Kernel) -> bool:
    if sum(isinstance(x, Walk) for x in (*joined.args, *joined.outs)) > _MOST_ARRAYS:
        return False
    if joined.is_epilogue:
        return joined.is_elementwise and not joined.program.has_integers  # it sees a tile at a time
    # A kernel that works on rows gives each a vector of its own, and never shares one among threads.
    *outer, columns = joined.domain
    rows, size = math.prod(outer), math.prod(joined.domain)
    awkward = (columns < _SHORT_ROW < rows) or (rows < _SHORT_ROW and size > 1 << 15)
    return joined.is_elementwise or not awkward or not any(part.is_elementwise for part in parts)


def _spliced(a: Kernel, b: Kernel) -> Kernel | None:
    whole = {y for kernel in (a, b) for index, y in enumerate(kernel.outs) if not kernel.is_summed(index)}
    # Each element must meet only itself: no transposed read of a result, and no sum that is not yet complete.
    for written, others in ((a.outs, (*b.args, *b.outs)), (b.outs, a.args)):
        for y, x in ((y, x) for y in written for x in others if isinstance(x, Walk) and x.buffer == y.buffer):
            if x != y or y not in whole or y.dtype in INTEGERS:
                return None
    return _for_any_arrays(_in_turn, [a, b])


def _for_any_arrays(build: Callable[..., Kernel], kernels: Sequence[Kernel], *options: Hashable) -> Kernel:
    """Build a program for stand-ins of the arrays and numbers, so that other layers and other shapes can reuse it."""
    names: dict[Walk | Given | Fixed, Walk | Given] = {}
    for x in (x for kernel in kernels for x in (*kernel.args, *kernel.outs) if x not in names):
        names[x] = Walk(min(x.buffer, 0), len(names), x.dtype, ()) if isinstance(x, Walk) else Given(len(names))
    result = build(*(_renamed(kernel, (), names) for kernel in kernels), *options)
    return _renamed(result, kernels[0].domain, {name: x for x, name in names.items()})


def _renamed(kernel: Kernel, domain: Shape, names: Mapping[Tree, Tree]) -> Kernel:
    args, outs = (tuple(map(names.__getitem__, each)) for each in (kernel.args, kernel.outs))
    return Kernel(kernel.program, domain, kernel.dtype, args, outs, kernel.wide, kernel.backend)


@lru_cache(maxsize=1024)
def _giving(kernel: Kernel, indices: Sequence[int]) -> Kernel:
    args, lines = kernel._first_args(), [kernel.program.outputs[index] for index in indices]
    values = kernel._evaluate(lines, args, {})
    outs, wide = (tuple(each[index] for index in indices) for each in (kernel.outs, kernel.wide))
    return replace(kernel, program=Program(values), args=tuple(args), outs=outs, wide=wide)  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _in_turn(a: Kernel, b: Kernel) -> Kernel:
    args = a._first_args()
    outs = dict(zip(a.outs, zip(a._evaluate(a.program.outputs, args, {}), a.wide)))
    # A value is rounded as storing would have rounded it.
    known = {
        y: Expr("narrow", (value,), y.dtype) if y.dtype in FLOATS and y.dtype.itemsize < a.dtype.itemsize else value
        for y, (value, _) in outs.items()
    }
    outs.update(zip(b.outs, zip(b._evaluate(b.program.outputs, args, known), b.wide)))
    values, wide = zip(*outs.values())
    return replace(a, program=Program(values), args=tuple(args), outs=tuple(outs), wide=wide)
