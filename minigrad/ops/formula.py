"""A traced formula, independent of shapes: its kernel program, and its gradient as another formula."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ..backend.dtypes import FLOATS, INTEGERS, NUMBER, DType, bool_, float32, float64, int64
from ..kernels import program
from ..kernels.program import BITS, BOOL, Expr, Program, in_order
from .derive import gradients
from .functor import Functor
from .op import OUT
from .symbol import Symbol, untraceable

#: Where a gradient formula's input comes from: (is it an upstream gradient, which one or which kept value).
Source = tuple[bool, int]


class Formula:
    """`outputs` as a function of `inputs`. If the gradient may read the result, `result` is its symbol."""

    def __init__(self, inputs: Sequence[Symbol], outputs: Sequence[Symbol], result: Symbol | None = None) -> None:
        self.inputs, self.outputs, self.result = inputs, outputs, result
        self._position = {id(x): position for position, x in enumerate(inputs)}
        self._nodes = in_order(outputs, lambda x: () if id(x) in self._position else x.mentions())
        #: The positions of the inputs that the outputs mention.
        self.reads = sorted(self._position[id(x)] for x in self._nodes if id(x) in self._position)
        self._gradients: dict[tuple[tuple[bool, ...], ...], tuple[Formula, list[Source]]] = {}

    def compute_dtype(self, stored: Sequence[DType]) -> DType:
        """What a kernel that reads or writes the dtypes `stored` computes in."""
        dtypes = {x.dtype for x in self._nodes}.union(stored)
        if not dtypes & FLOATS:
            return int64
        # Float32 holds too few integers to do arithmetic on those of a tensor.
        whole = [
            y for x in self._nodes if x.dtype not in FLOATS for y in x.args if y.op == "input" and y._say != NUMBER
        ]
        return float64 if float64 in dtypes or any(x.dtype in INTEGERS for x in whole) else float32

    @cached_property
    def expressions(self) -> list[Expr]:
        """The outputs in the kernel language."""

        def parents(x: Symbol) -> Sequence[Symbol]:
            if id(x) in self._position:
                return ()
            return [x.body] if isinstance(x.op, Functor) and x.op._primitive is None else x.args

        lowered: dict[int, Expr] = {}
        for x in in_order(self.outputs, parents):
            value = self._lower(x, [lowered[id(parent)] for parent in parents(x)])
            lowered[id(x)] = program.as_bool(value) if x.dtype == bool_ else program.as_number(value)
        return [lowered[id(x)] for x in self.outputs]

    def _lower(self, x: Symbol, args: list[Expr]) -> Expr:
        kind = BOOL if x.dtype == bool_ else program.NUMBER
        if id(x) in self._position:
            return Expr("number" if x._say == NUMBER else "load", value=self._position[id(x)], kind=kind)
        if x.op == "outside":
            return Expr("const", value=x.value, kind=kind)
        if x.op == "uniform":
            return program.call("uniform", *(Expr("word", value=arg.value, kind=BITS) for arg in args))
        if isinstance(x.op, str):
            return Expr(x.op)
        primitive = x.op._primitive
        if primitive is None or (primitive in program.REDUCTIONS and not x.args[0].wide):
            return args[0]
        if primitive in ("floor", "rint") and x.dtype not in FLOATS:
            return args[0]
        if primitive in ("and", "or", "xor", "not") and x.dtype != bool_ and self.compute_dtype(()) in FLOATS:
            untraceable("bitwise operations on integers beside floats")
        return program.call(primitive, *args)

    def program(self, stored: Sequence[DType], outputs: Sequence[int]) -> Program:
        """The program for some of the outputs, to be stored in the dtypes `stored`."""
        converted = [program.as_bool if dtype == bool_ else program.as_number for dtype in stored]
        return Program([convert(self.expressions[index]) for convert, index in zip(converted, outputs)])

    def gradient(self, needs: tuple[bool, ...], given: tuple[bool, ...]) -> tuple[Formula, list[Source]]:
        """The gradients of the inputs that `needs` marks, from those of the outputs that `given` marks.

        The sources list just the values that the new formula reads, which is all that the tape must keep.
        """
        if (needs, given) not in self._gradients:
            indices = [index for index, present in enumerate(given) if present]
            outputs = [self.outputs[index] for index in indices]
            upstream = [Symbol("input", (), x.extent, x.dtype) for x in outputs]
            wanted = [x for x, need in zip(self.inputs, needs) if need]
            results = gradients(outputs, upstream, wanted, self.inputs)
            offered = {(False, position): x for position, x in enumerate(self.inputs)}
            offered |= {(True, index): x for index, x in zip(indices, upstream)}
            if self.result is not None:
                offered[False, OUT] = self.result
            sources = [list(offered)[position] for position in Formula(list(offered.values()), results).reads]
            # The last source is always an upstream gradient: even zeros need an array to tell the device.
            sources = [source for source in sources if source != (True, indices[0])] + [(True, indices[0])]
            self._gradients[needs, given] = Formula([offered[source] for source in sources], results), sources
        return self._gradients[needs, given]
