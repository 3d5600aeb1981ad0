"""The reference target: evaluate a program one whole array at a time.

It also serves running totals on a GPU, and sums over nothing on every device.
"""

import math
from collections.abc import Callable, Sequence
from types import ModuleType

import numpy as np

from ..runtime.arrays import Array, Backend, Launch, Layout, Shape
from ..runtime.dtypes import FLOATS, DType, bool_, float64, int64
from .composites import expand
from .program import BITS, BOOL, WHOLE, Instruction, Program
from .spec import Spec

_NATIVE = ("exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "exp2", "sin", "cos", "fmod")
_RENAMED = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negative",
    "lt": "less",
    "le": "less_equal",
    "eq": "equal",
    "ne": "not_equal",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    "not": "invert",
    "shr": "right_shift",
}


def zero_divisor(value: int = 0) -> ZeroDivisionError:
    """The error of an integer division."""
    return ZeroDivisionError("integer division or remainder by zero")


def negative_power(value: int = 0) -> ValueError:
    """The error of an integer power."""
    return ValueError("pow: a negative power of an integer is not an integer; call .float() first")


def summed_axes(source: Shape, shape: Shape) -> Shape:
    """The axes along which `shape` was broadcast to `source`."""
    padded = (1,) * (len(source) - len(shape)) + shape[max(len(shape) - len(source), 0) :]
    return tuple(axis for axis, size in enumerate(source) if padded[axis] != size)


def sum_to(xp: ModuleType, array: Array, shape: Shape) -> Array:
    """Sum away the axes along which `shape` was broadcast. Floats are accumulated in float64."""
    wide = float64 if array.dtype in FLOATS else None
    total = xp.sum(array, axis=summed_axes(array.shape, shape), dtype=wide, keepdims=True)
    return xp.asarray(total).reshape(shape)  # NumPy sums a 0-d array to a scalar


def _operations(xp: ModuleType, shape: Shape, dtype: DType) -> dict[str, Callable[..., Array]]:
    """The primitives that are not one function of NumPy's."""
    columns = shape[-1] if shape else 1

    def rows(x: Array) -> Array:
        return xp.broadcast_to(x, (*x.shape[:-1], columns))

    def pow2(n: Array) -> Array:
        return xp.where(n < np.finfo(dtype).minexp, 0, xp.ldexp(xp.ones_like(n), n.astype(np.int32)))

    def checking(divide: Callable[..., Array]) -> Callable[..., Array]:
        def checked(a: Array, b: Array) -> Array:
            if xp is np and not b.all():
                raise zero_divisor()
            return divide(a, b)

        return checked

    def power(a: Array, b: Array) -> Array:
        if xp is np and b.dtype == int64 and (b < 0).any():
            raise negative_power()
        return xp.power(a, b)

    def cummax(x: Array) -> Array:
        """Over stretches that double in length, since CuPy has no `maximum.accumulate`."""
        x = rows(x).copy()
        for span in (1 << bit for bit in range((columns - 1).bit_length())):
            x[..., span:] = xp.maximum(x[..., :-span], x[..., span:])
        return x

    return {
        "pow": power,
        "log10": lambda x: xp.log10(x.astype(float64)).astype(dtype),  # in float32 it may miss a whole number
        "floor_divide": checking(xp.floor_divide),
        "fmod": lambda a, b: (checking(xp.fmod) if b.dtype == int64 else xp.fmod)(a, b),
        "remainder": checking(xp.remainder),
        "column": lambda: xp.arange(columns, dtype=dtype),
        "columns": lambda: xp.full((), columns, dtype),
        "position": lambda: xp.arange(math.prod(shape)).astype(np.uint32).reshape(shape),
        "muladd": lambda a, b, c: a * b + c,
        "pow2": pow2,
        "real": lambda x: x.astype(dtype),
        "whole": lambda x: x.astype(int64),
        "costly": lambda x: x,
        "sum": lambda x: sum_to(xp, rows(x), (*x.shape[:-1], 1)).astype(x.dtype),
        "prod": lambda x: xp.prod(rows(x), axis=-1, keepdims=True),
        "cumsum": lambda x: xp.cumsum(rows(x), axis=-1),
        "cumprod": lambda x: xp.cumprod(rows(x), axis=-1),
        "cummax": cummax,
        "max": lambda x: rows(x).max(axis=-1, keepdims=True) if columns else xp.full((), -math.inf, dtype),
    }


def _evaluate(xp: ModuleType, program: Program, spec: Spec, args: Sequence[object]) -> list[Array]:
    operations = _operations(xp, spec.shape, spec.dtype)

    def compute(step: Instruction, operands: list[Array]) -> Array:
        dtype = {BOOL: bool_, BITS: np.uint32, WHOLE: int64}.get(step.kind, spec.dtype)
        if step.op == "load":
            return args[step.value].astype(dtype, copy=False)
        if step.op in ("const", "number", "word"):
            number = step.value if step.op == "const" else args[step.value]
            return xp.full((), int(number) if step.kind == BITS else number, dtype)
        if step.op == "narrow":
            return operands[0].astype(step.value).astype(dtype)
        return (operations.get(step.op) or getattr(xp, _RENAMED.get(step.op, step.op)))(*operands)

    last_use = {arg: line for line, step in enumerate(program.steps) for arg in step.args}
    values: dict[int, Array] = {}
    for line, step in enumerate(program.steps):
        values[line] = compute(step, [values[arg] for arg in step.args])
        for arg in set(step.args).difference(program.outputs):
            if last_use[arg] == line:
                del values[arg]
    return [values[line] for line in program.outputs]


def prepare(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> Launch:
    """The launch for arguments and outputs of these layouts."""
    program, xp = expand(spec.program, spec.dtype, _NATIVE), backend.xp

    def launch(operands: tuple[Array, ...]) -> None:
        with np.errstate(all="ignore"):
            values = _evaluate(xp, program, spec, operands)
            if len(values) > 1:  # a value may be an argument as it stands, which another output overwrites
                values = [value.copy() for value in values]
            for value, output, out in zip(values, spec.outputs, operands[len(args) :]):
                value = xp.broadcast_to(value, spec.natural_shape(output))
                out[...] = (sum_to(xp, value, output.shape) if spec.is_summed(output) else value).reshape(out.shape)

    return backend.selecting(launch)


def source(spec: Spec, backend: Backend, args: Sequence[Layout], outs: Sequence[Layout]) -> str:
    """What this target evaluates."""
    return str(expand(spec.program, spec.dtype, _NATIVE))
