"""From a score or mask function to a formula for attention's kernel, and the ops that compute its operands.

The function runs once, on 0-d stand-ins. Kernels cannot index and have no fast integers, so ordinary ops compute the
lookups and the integer arithmetic, for one tile of scores at a time. The formula does the rest.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from ..._types import UserFunction
from ...engine.node import Arg
from ...engine.op import Op, described
from ...formula.formula import Formula
from ...formula.primitives import ALONG_ROWS, cast
from ...formula.symbol import Symbol, untraceable
from ...kernels.program import in_order
from ...ops.functors.tracing import Trace, variable_numbers
from ...ops.fused import Fused, fused
from ...ops.gathers import Take
from ...runtime.dtypes import FLOATS, INTEGERS, NUMBER, DType, bool_, compute_dtype, int64
from ...tensors.tensor import Tensor


class Traced(NamedTuple):
    """A function's values are numbered: the four indices, its tensors, its numbers, and the result of each step."""

    numbers: tuple[float, ...]
    steps: tuple[tuple[Op, tuple[int, ...]], ...]
    #: It takes the score and then the operands. A mask needs none of this: it is the last value.
    formula: Fused
    #: Each operand's number, and those of the table and the indices that it is read from. Others are their own table.
    operands: tuple[tuple[int, ...], ...]

    def values(self, indices: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Arg]:
        """All the values, for indices that broadcast to a tile."""
        values: list[Arg] = [*indices, *tensors, *self.numbers]
        for op, args in self.steps:
            values.append(op(*[values[position] for position in args]))
        return values


class _Trace(Trace):
    """A lookup is a symbol without a primitive, whose `args` are the table and the indices."""

    def apply(self, op: Op, args: Sequence[Arg], out: Sequence[Arg]) -> Arg:
        if not isinstance(op, Take):
            return super().apply(op, args, out)
        table, *indices = map(self.symbol, args)
        if table.primitive or op != Take(tuple(range(len(indices)))) or any(x.shape for x in indices):
            untraceable(f"this {op.name} in {self.name}", "index a captured tensor's first axes, as in table[h, q_idx]")
        lookup = Symbol(op.infer(*(x._layout for x in args)).shape, table.dtype)
        lookup.args = [*(table.args or [table]), *indices]  # table[h][q_idx] is table[h, q_idx]
        return self.stand_in(lookup)

    def calling(self, function: object) -> NoReturn:
        untraceable(f"random numbers in {self.name}", "draw them outside, and index them")


def trace(function: UserFunction, indices: Sequence[Tensor], dtype: DType = bool_) -> tuple[Traced, list[Tensor]]:
    """A mask function or one for scores of `dtype`, and the tensors that it captures, on the device of the indices."""
    is_mask, score, given = dtype == bool_, Symbol((), dtype), [Symbol((), x.dtype) for x in indices]
    tracer = _Trace(name := "mask_mod" if is_mask else "score_mod", indices)
    with tracer.running():
        returned = function(*map(tracer.stand_in, [score] * (not is_mask) + [x.to(int64) for x in given]))
    if not isinstance(returned, Tensor | int | float) or (tracer.symbol(returned).dtype == bool_) != is_mask:
        got = returned.dtype if isinstance(returned, Tensor) else described(returned)
        raise TypeError(f"{name} must return a {'bool' if is_mask else 'score'}, not {got}")
    result = tracer.symbol(returned).spread(given[-1] if is_mask else score)
    result = result.float() != 0 if is_mask else result  # a formula without any float would be left to NumPy
    if any(x.primitive in ALONG_ROWS or (x.primitive and x.shape) for x in in_order([result], Symbol.parts)):
        untraceable(f"a vector or a reduction in {name}, which sees one score", "index every axis of a captured tensor")
    nodes, scored = in_order([result], lambda x: x.args), {id(score)}

    def is_integer(x: Symbol) -> bool:
        return x.dtype in INTEGERS and x.say != NUMBER and id(x) not in scored

    for x in nodes:
        scored.update(id(x) for arg in x.args if id(arg) in scored)
        if x.args and not x.primitive and id(x) in scored:
            untraceable(f"an index that depends on the score in {name}", "choose with where")
        if x.dtype in FLOATS and x.primitive and not x.body:  # converted once, and not by the kernel for each head
            x.args = [y.to(compute_dtype(x.dtype)) if is_integer(y) else y for y in x.args]

    captured: dict[int, Arg] = {id(symbol): x for x, _, symbol in tracer.read.values()}
    variables = variable_numbers(nodes, [result])
    numbers, steps = tuple(x.number or 0 for x in variables), list[tuple[Op, tuple[int, ...]]]()
    places = {key: place for place, key in enumerate([*map(id, given), *captured, *map(id, variables)])}
    for x in variables:  # they become arguments, so that a new value compiles nothing
        x.number = None

    def is_given(x: Symbol) -> bool:
        return not x.primitive and x.number is None

    def is_operand(x: Symbol) -> bool:
        """Whether the kernel loads it: a lookup, or what integers and bools give without the score."""
        is_exact = x.dtype not in FLOATS or (x.primitive is cast(x.dtype) and is_integer(x.args[0]))
        return id(x) not in scored and (is_given(x) or (is_exact and x.say != NUMBER))

    def cut(root: Symbol, is_input: Callable[[Symbol], bool], *first: Symbol) -> tuple[Fused, Sequence[Symbol]]:
        """The op that computes `root` from the nearest inputs, and those."""
        inputs = [x for x in in_order([root], lambda x: () if is_input(x) else x.args) if is_input(x)]
        return fused(Formula.between([*first, *inputs], root), name), inputs

    def place(x: Symbol) -> int:
        """A value's number. The steps that compute it are added first."""
        if id(x) not in places:
            op, args = cut(x, is_given) if x.primitive else (Take(tuple(range(len(x.args) - 1))), x.args)
            steps.append((op, tuple(map(place, args))))
            places[id(x)] = len(places)
        return places[id(x)]

    formula, inputs = cut(result, is_operand, score)
    operands = tuple(tuple(map(place, [x, *(x.args if x.args and not x.primitive else [x])])) for x in inputs)
    return Traced(numbers, tuple(steps), formula, operands), [x.to(indices[0].device) for x in captured.values()]
