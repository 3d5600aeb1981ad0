"""The reference target: evaluate a program one whole array at a time.

It also serves integer arithmetic on every device, through that device's NumPy-like module.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backend.arrays import Array, Backend, Shape
from ..backend.dtypes import FLOATS, DType, float64
from . import layout
from .composites import expand
from .program import BITS, BOOL, Program, Step
from .spec import Launch, Spec

_NATIVE = ("exp", "expm1", "log", "log1p", "tanh")
_RENAMED = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "neg": "negative",
    "pow": "power",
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


def sum_to(xp: Any, array: Array, shape: Shape) -> Array:
    """Sum away the axes along which `shape` was broadcast. Floats are accumulated in float64."""
    padded = (1,) * (array.ndim - len(shape)) + shape[max(len(shape) - array.ndim, 0) :]
    axes = tuple(axis for axis in range(array.ndim) if padded[axis] != array.shape[axis])
    with np.errstate(all="ignore"):
        total = xp.sum(array, axis=axes, dtype=float64 if array.dtype in FLOATS else None, keepdims=True)
    return xp.asarray(total).reshape(shape)  # NumPy sums a 0-d array to a scalar


def _operations(xp: Any, shape: Shape, dtype: DType) -> dict[str, Callable[..., Array]]:
    """The primitives that are not one function of NumPy's."""
    columns = shape[-1] if shape else 1

    def rows(x: Array) -> Array:
        return xp.broadcast_to(x, (*x.shape[:-1], columns))

    def pow2(n: Array) -> Array:
        return xp.where(n < np.finfo(dtype).minexp, 0, xp.ldexp(xp.ones_like(n), n.astype(np.int32)))

    def whole(divide: Callable[..., Array]) -> Callable[..., Array]:
        def checked(a: Array, b: Array) -> Array:
            if xp is np and not b.all():  # a device would have to be waited for
                raise ZeroDivisionError("integer division or remainder by zero")
            return divide(a, b)

        return checked

    # CuPy's `fmod` takes integers through float64.
    fmod = whole(lambda a, b: xp.remainder(xp.abs(a), xp.abs(b)) * xp.sign(a))
    integer = {} if dtype in FLOATS else {"div": whole(xp.floor_divide), "fmod": fmod}
    return integer | {
        "column": lambda: xp.arange(columns, dtype=dtype),
        "columns": lambda: xp.full((), columns, dtype),
        "position": lambda: xp.arange(math.prod(shape)).astype(np.uint32).reshape(shape),
        "muladd": lambda a, b, c: a * b + c,
        "pow2": pow2,
        "real": lambda x: x.astype(dtype),
        "costly": lambda x: x,
        "sum": lambda x: sum_to(xp, rows(x), (*x.shape[:-1], 1)).astype(dtype),
        "max": lambda x: rows(x).max(axis=-1, keepdims=True) if columns else xp.full((), -math.inf, dtype),
    }


def _evaluate(xp: Any, program: Program, spec: Spec, args: Sequence[Any]) -> list[Array]:
    operations = _operations(xp, spec.shape, spec.dtype)

    def compute(step: Step, operands: list[Array]) -> Array:
        if step.op == "load":
            array = args[step.value]
            return array if step.kind == BOOL else array.astype(spec.dtype, copy=False)
        if step.op in ("const", "number", "word"):
            number = step.value if step.op == "const" else args[step.value]
            if step.kind == BITS:
                return xp.full((), int(number), np.uint32)
            return xp.full((), number, np.bool_ if step.kind == BOOL else spec.dtype)
        return (operations.get(step.op) or getattr(xp, _RENAMED.get(step.op, step.op)))(*operands)

    last_use = {arg: line for line, step in enumerate(program.steps) for arg in step.args}
    values: dict[int, Array] = {}
    for line, step in enumerate(program.steps):
        values[line] = compute(step, [values[arg] for arg in step.args])
        for arg in set(step.args).difference(program.outputs):
            if last_use[arg] == line:
                del values[arg]
    return [values[line] for line in program.outputs]


def prepare(spec: Spec, backend: Backend, args: Sequence[Any], out: Sequence[Array] | None) -> Launch:
    """The launch for arguments laid out like `args`."""
    program = expand(spec.program, spec.dtype, _NATIVE)
    order = layout.memory_order(spec, [args[position] for position in program.arrays])

    def launch(args: Sequence[Any], out: Sequence[Array] | None) -> Sequence[Array]:
        xp, results = backend.xp, []  # asking for `xp` also selects the GPU
        with np.errstate(all="ignore"):
            for value, output in zip(_evaluate(xp, program, spec, args), spec.outputs):
                value = xp.broadcast_to(value, spec.natural_shape(output))
                value = sum_to(xp, value, output.shape) if spec.is_summed(output) else value
                results.append(layout.empty(xp, output.shape, output.dtype, order))
                results[-1][...] = value.reshape(output.shape)
        # Written only now, because one result may be an argument that another result reads.
        for destination, result in zip(out or (), results):
            destination[...] = result
        return out or results

    return launch


def source(spec: Spec, backend: Backend, args: Sequence[Any]) -> str:
    """What this target evaluates."""
    return str(expand(spec.program, spec.dtype, _NATIVE))
