"""From a formula to a kernel program."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ..kernels import program
from ..kernels.program import BITS, BOOL, COMPARISONS, REDUCTIONS, WHOLE, Expr, Program, converted, in_order
from ..runtime.dtypes import FLOATS, INTEGERS, NUMBER, DType, bool_, float32, float64, int64
from .formula import Kind, SymbolFunction, evaluate
from .primitives import promoted
from .symbol import Symbol

_EXACT = 1 << 24  # float32 holds every integer below this
_UNCHANGED = frozenset({"same", "detach", "spread", "scalar"})
_LOGIC = frozenset({"and", "or", "xor", "not"})
_PLACES = frozenset({"zeros", "column", "columns", "uniform"})


def _name(x: Symbol) -> str:
    """What computes a symbol: an instruction, "same" for its first operand, "input" or "const"."""
    if x.primitive is None:
        return "input" if x.number is None else "const"
    name = x.primitive.name
    rounds_nothing = name in ("floor", "rint") and x.dtype not in FLOATS
    sums_nothing = name in REDUCTIONS and not x.args[0].wide
    return "same" if x.body is not None or name in _UNCHANGED or rounds_nothing or sums_nothing else name


def _operands(x: Symbol) -> Sequence[Symbol]:
    if _name(x) == "same":
        return x.args[:1] if x.body is None else [x.body]
    return x.args[1:] if _name(x) in _PLACES else x.args


def _floats_suffice(nodes: Sequence[Symbol]) -> bool:
    """Whether every integer that is computed or compared is sure to be small, so that a float kernel is exact."""
    largest: dict[int, float] = {}
    for x in nodes:
        name, sizes = _name(x), [largest[id(arg)] for arg in _operands(x)]
        if x.dtype == bool_ or name in ("const", "zeros"):
            size = 1.0 if x.dtype == bool_ else abs(x.number or 0)
        elif x.dtype in FLOATS:
            size = math.inf
        elif name == "input":
            size = np.iinfo(x.dtype).max + 1
        elif name in ("same", "where", "neg", "abs", "max", "cast"):
            size = max(sizes)
        elif name in ("add", "sub", "mul", "sum"):
            size = (
                sizes[0] * x.args[0].shape[-1] if name == "sum" else math.prod(sizes) if name == "mul" else sum(sizes)
            )
        else:
            size = math.inf
        largest[id(x)] = size
        if x.dtype in INTEGERS and (name in _LOGIC or name.startswith("whole_") or (name, size) == ("cast", math.inf)):
            return False
        if x.say == NUMBER or name in ("input", "same"):
            continue
        if x.dtype in INTEGERS and (x.dtype.kind == "u" or size > min(_EXACT, np.iinfo(x.dtype).max)):
            return False
        if name in COMPARISONS and promoted(*x.args) in INTEGERS and min(sizes) >= _EXACT:
            return False
    return True


class _Lowering:
    """Floats are computed in one precision, and rounded only by a cast. Integers wrap as their dtype does."""

    def __init__(self, inputs: Sequence[Symbol], precision: DType, integers: bool) -> None:
        self.position = {id(x): position for position, x in enumerate(inputs)}
        self.precision, self.integers = precision, integers
        self.values: dict[int, Expr] = {}

    def kind(self, dtype: DType) -> str:
        return BOOL if dtype == bool_ else WHOLE if self.integers and dtype in INTEGERS else program.NUMBER

    def value(self, x: Symbol, kind: str) -> Expr:
        return converted(self.values[id(x)], kind)

    def add(self, x: Symbol) -> None:
        self.values[id(x)] = converted(self.expression(x), self.kind(x.dtype))

    def expression(self, x: Symbol) -> Expr:
        name, kind, operands = _name(x), self.kind(x.dtype), _operands(x)
        match name:
            case "input":
                return Expr("number" if x.say == NUMBER else "load", value=self.position[id(x)], kind=kind)
            case "const" | "zeros":
                return _literal(0 if x.number is None else x.number, kind)
            case "same":
                return self.values[id(operands[0])]
            case "cast":
                return self.cast(operands[0], x.dtype)
            case "column" | "columns":
                return Expr(name) if x.args[0].wide else _literal(name == "columns", kind)
            case "uniform":
                return Expr(name, tuple(_word(self.values[id(key)]) for key in operands))
        inner = self.kind(promoted(*operands)) if name in COMPARISONS else kind
        inner = program.NUMBER if inner == BOOL and name not in _LOGIC else inner
        kinds = [BOOL, inner, inner] if name == "where" else [inner] * len(operands)
        args = tuple(map(self.value, operands, kinds))
        result = Expr(name.removeprefix("whole_"), args, kind=BOOL if name in COMPARISONS else inner)
        return Expr("narrow", (result,), x.dtype, WHOLE) if kind == WHOLE and x.dtype != int64 else result

    def cast(self, x: Symbol, dtype: DType) -> Expr:
        value = self.value(x, self.kind(dtype))
        widens = x.dtype == bool_ or (x.dtype in FLOATS and x.say != NUMBER and x.dtype.itemsize < dtype.itemsize)
        if dtype in FLOATS:
            return value if widens or dtype in (self.precision, float64) else Expr("narrow", (value,), dtype)
        return Expr("narrow", (value,), dtype, WHOLE) if value.kind == WHOLE and dtype != int64 else value


def _literal(number: float, kind: str) -> Expr:
    if number == 0 and math.copysign(1, number) < 0:  # a program would take it for the same line as 0.0
        return Expr("neg", (Expr("const", value=0),))
    return Expr("const", value=math.nan if number != number else number, kind=kind)


def _word(number: Expr) -> Expr:
    return Expr("word" if number.op == "number" else number.op, value=number.value, kind=BITS)


@lru_cache(maxsize=2048)
def lower(
    function: SymbolFunction, kinds: tuple[Kind, ...], stored: tuple[DType, ...], least: DType | None
) -> tuple[Program, DType]:
    """The program for outputs that are `stored` in these dtypes, and its precision.

    The precision is at least `least`, and is int64 if there are no floats.
    """
    inputs, outputs = evaluate(function, kinds)
    nodes = in_order(outputs, _operands)
    dtypes = {x.dtype for x in nodes} | {dtype for dtype in (*stored, least) if dtype is not None}
    precision = float64 if float64 in dtypes else float32 if dtypes & FLOATS else int64
    lowering = _Lowering(inputs, precision, integers=precision == int64 or not _floats_suffice(nodes))
    for x in nodes:
        lowering.add(x)
    values = [(lowering.value(y, lowering.kind(dtype)), dtype) for y, dtype in zip(outputs, stored)]
    # Storing rounds anyway.
    return Program([y.args[0] if y.op == "narrow" and y.value == dtype else y for y, dtype in values]), precision
