"""A formula as a value: equal ones hash alike, whatever shapes they were traced with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ..kernels.program import in_order
from ..runtime.arrays import Shape
from ..runtime.dtypes import DType
from .primitives import Primitive
from .symbol import Symbol, call, constant

#: From symbols to a symbol, or to a tuple of them. It is hashable, and reads nothing but its arguments.
SymbolFunction = Callable[..., Any]
_T = TypeVar("_T")
_SHORT_ROW, _ANY_ROW = 1 << 16, 1 << 40


class Kind(NamedTuple):
    """As much of an argument as derivation and lowering depend on, so that most shapes share their work."""

    shape: Shape
    dtype: DType
    is_number: bool = False

    @classmethod
    def of(cls, shape: Shape, dtype: DType, is_number: bool = False) -> Kind:
        """The rows become one, of length one or of a length that stands for many."""
        width = shape and (1 if shape[-1] == 1 else _SHORT_ROW if shape[-1] <= _SHORT_ROW else _ANY_ROW,)
        return cls(width, dtype, is_number)


class _Literal(NamedTuple):
    kind: type
    text: str | int  # a float is spelled out, since -0.0 equals 0.0 and NaN equals nothing
    shape: Shape


@dataclass(frozen=True)
class Formula:
    """The steps that lead from some symbols to others. Calling it takes the same steps from new ones.

    Lines are numbered from the inputs on. A step is a literal, or a primitive with the lines of its arguments.
    """

    inputs: int
    steps: tuple[_Literal | tuple[Primitive, tuple[int, ...]], ...]
    outputs: tuple[int, ...]
    several: bool

    @classmethod
    def between(cls, inputs: Sequence[Symbol], outputs: Symbol | tuple[Symbol, ...]) -> Formula:
        """The formula by which `outputs` were made from `inputs` and constants."""
        line = {id(x): position for position, x in enumerate(inputs)}
        listed = outputs if isinstance(outputs, tuple) else (outputs,)
        steps: list[_Literal | tuple[Primitive, tuple[int, ...]]] = []
        for x in in_order(listed, lambda x: () if id(x) in line else x.args):
            if id(x) not in line:
                line[id(x)] = len(inputs) + len(steps)
                if x.primitive is not None:
                    steps.append((x.primitive, tuple(line[id(arg)] for arg in x.args)))
                else:
                    assert x.number is not None
                    text = x.number if isinstance(x.number, int) else repr(x.number)
                    steps.append(_Literal(type(x.number), text, x.shape))
        return cls(len(inputs), tuple(steps), tuple(line[id(x)] for x in listed), isinstance(outputs, tuple))

    def uses(self, line: int) -> bool:
        """Whether a line is an output, or an argument of a step."""
        return line in self.outputs or any(line in step[1] for step in self.steps if not isinstance(step, _Literal))

    @cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.outputs))

    def __hash__(self) -> int:
        return self._hash

    def __call__(self, *inputs: Symbol) -> Symbol | tuple[Symbol, ...]:
        return self.run(inputs, call, constant)

    def run(
        self, inputs: Sequence[_T], apply: Callable[[Primitive, Sequence[_T]], _T], number: Callable[[float, Shape], _T]
    ) -> _T | tuple[_T, ...]:
        """Take the steps on any kind of value, given how to `apply` a primitive and how to make a `number`."""
        values = list(inputs)
        for step in self.steps:
            if isinstance(step, _Literal):
                values.append(number(step.kind(step.text), step.shape))
            else:
                values.append(apply(step[0], [values[line] for line in step[1]]))
        return tuple(values[line] for line in self.outputs) if self.several else values[self.outputs[0]]


def evaluate(function: SymbolFunction, kinds: Sequence[Kind]) -> tuple[list[Symbol], tuple[Symbol, ...]]:
    """The inputs and the outputs of `function`, for arguments of these kinds."""
    inputs = [Symbol(*kind) for kind in kinds]
    outputs = function(*inputs)
    return inputs, outputs if isinstance(outputs, tuple) else (outputs,)
