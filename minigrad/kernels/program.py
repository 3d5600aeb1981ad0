"""The kernel language: expressions, and the straight-line programs that targets compile.

A program describes one element of a domain that all operands are broadcast to. Its primitives are

    load, number     the argument at position `value`: an array, or a Python number
    word             a number argument read as 32 bits. A load of bits reads the low 32 of an int64
    const            the literal `value`
    column, columns  the index along the last axis, and that axis's length
    position         the low 32 bits of the index in the flattened domain
    add sub mul div neg abs sqrt floor rint copysign pow
    muladd           a * b + c, in one rounding where the processor can
    pow2             2 ** n for a whole n in the exponent range; 0 just below it. Unless it has a `value`, the
                     kernel may round denormals to zero
    exponent, mantissa   e and m in [1, 2) of a positive normal m * 2 ** e
    lt le eq ne, and or xor not, where
    shr, real        a right shift of bits, and an integer or bits below 2 ** 31 as a number
    narrow           its argument as the dtype `value` would store it
    whole            a number truncated to a 64-bit integer
    floor_divide remainder fmod right_shift   of integers. These divisions and pow raise for a bad second operand
    patched          a value, but where a condition holds the C library's function `value` of the other arguments
    costly           its argument, marked as better stored than computed twice
    sum prod max     along the last axis; the result is the same for the whole row
    cumsum cumprod cummax   the same up to and including each element. On a GPU, CuPy computes programs with these

and `composites.py` writes everything else in terms of them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ..runtime.dtypes import DType, int64

NUMBER, BOOL, BITS, WHOLE = "number", "bool", "bits", "whole"
REDUCTIONS = frozenset({"sum", "prod", "max"})
SCANS = frozenset({"cumsum", "cumprod", "cummax"})
COMPARISONS = frozenset({"lt", "le", "eq", "ne"})

_Node = TypeVar("_Node")


def in_order(roots: Iterable[_Node], parents: Callable[[_Node], Sequence[_Node]]) -> list[_Node]:
    """Every node that `roots` depend on, each after its parents. Nodes are told apart by identity."""
    order, seen = [], set()
    stack = [(root, False) for root in roots][::-1]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif id(node) not in seen:
            seen.add(id(node))
            stack.append((node, True))
            stack += [(parent, False) for parent in reversed(parents(node))]
    return order


@dataclass(eq=False, slots=True)
class Expr:
    """One value of a kernel: a number in the kernel's precision, a truth value, 32 bits, or an integer."""

    op: str
    args: tuple[Expr, ...] = ()
    value: Any = None
    kind: str = NUMBER

    def __add__(self, other: Expr | float) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Expr | float) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return call("mul", self, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return call("div", other, self)

    def __xor__(self, other: Expr) -> Expr:
        return call("xor", self, other)

    def __rshift__(self, count: int) -> Expr:
        return call("shr", self, count)

    def __lt__(self, other: Expr | float) -> Expr:
        return call("lt", self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return call("lt", other, self)


def where(condition: Expr, yes: Expr | float, no: Expr | float) -> Expr:
    """`yes` where the condition holds, else `no`."""
    return call("where", condition, yes, no)


def call(op: str, *operands: Expr | float) -> Expr:
    """Apply a primitive or a composite. A Python number becomes a literal."""
    kind = BITS if any(isinstance(x, Expr) and x.kind == BITS for x in operands) else NUMBER
    args = [x if isinstance(x, Expr) else Expr("const", value=x, kind=kind) for x in operands]
    return Expr(op, tuple(args), kind=BOOL if op in COMPARISONS else NUMBER if op == "real" else kind)


def converted(x: Expr, kind: str) -> Expr:
    """A value as one of another kind."""
    if x.kind == kind:
        return x
    if kind == BOOL:
        return Expr("ne", (x, Expr("const", value=0, kind=x.kind)), kind=BOOL)
    if x.kind == BOOL:
        return Expr("where", (x, *(Expr("const", value=value, kind=kind) for value in (1, 0))), kind=kind)
    return Expr("whole" if kind == WHOLE else "real", (x,), kind=kind)


class Instruction(NamedTuple):
    """One line of a program. `args` are the numbers of earlier lines."""

    op: str
    args: tuple[int, ...]
    value: Any
    kind: str

    def is_integer(self, precision: DType) -> bool:
        """Whether it gives a 64-bit integer. In a kernel without floats, every number is one."""
        return self.kind == WHOLE or (self.kind == NUMBER and precision == int64)


class Program:
    """Expressions in order of evaluation, with equal ones computed once."""

    def __init__(self, outputs: Sequence[Expr]) -> None:
        steps: dict[Instruction, int] = {}
        line: dict[int, int] = {}
        for x in in_order(outputs, lambda x: x.args):
            step = Instruction(x.op, tuple(line[id(arg)] for arg in x.args), x.value, x.kind)
            line[id(x)] = steps.setdefault(step, len(steps))
        self.steps = tuple(steps)
        self.outputs = tuple(line[id(x)] for x in outputs)
        self.ops = frozenset(step.op for step in steps)
        self.has_integers = any(step.kind == WHOLE for step in steps)
        self._hash = hash((self.steps, self.outputs))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and (self.steps, self.outputs) == (other.steps, other.outputs)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def arrays(self) -> tuple[int, ...]:
        """The positions of the arguments that are read as arrays."""
        return tuple(sorted(step.value for step in self.steps if step.op == "load"))

    def needed_for(self, lines: Iterable[int], known: Iterable[int] = ()) -> list[int]:
        """The lines to evaluate, in order, to get `lines` when the lines `known` are at hand."""
        wanted, have = set(lines), set(known)
        for line in reversed(range(len(self.steps))):
            if line in wanted and line not in have:
                wanted.update(self.steps[line].args)
        return sorted(wanted - have)

    def expressions(self) -> list[Expr]:
        """The value of each line, to build other programs from."""
        values: list[Expr] = []
        for op, lines, value, kind in self.steps:
            values.append(Expr(op, tuple(values[line] for line in lines), value, kind))
        return values

    @cached_property
    def passes(self) -> list[list[int]]:
        """The reductions, grouped so that those of one group can share a sweep along the row."""
        depth: list[int] = []
        groups: dict[int, list[int]] = {}
        for line, step in enumerate(self.steps):
            depth.append(max((depth[arg] for arg in step.args), default=0) + (step.op in REDUCTIONS))
            if step.op in REDUCTIONS:
                groups.setdefault(depth[line], []).append(line)
        return [groups[level] for level in sorted(groups)]

    def __str__(self) -> str:
        lines = [
            f"v{line} = {op}({', '.join([f'v{arg}' for arg in args] + [str(value)] * (value is not None))})"
            for line, (op, args, value, _) in enumerate(self.steps)
        ]
        return "\n".join([*lines, "return " + ", ".join(f"v{line}" for line in self.outputs)])
