"""The stand-in for a tensor while a formula is traced."""

from __future__ import annotations

import builtins
import copy
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..backend.arrays import Shape
from ..backend.dtypes import DIMENSIONED, FLOATS, NUMBER, OF_NUMBER, ZERO_DIM, DType, as_dtype, bool_, float32, promote
from ..kernels.program import in_order
from .arithmetic import Detach
from .functor import Functor
from .op import Applicable, axes_of, broadcast, mode
from .reductions import RowMax, RowMean, RowSum
from .value import Dims, Value

_ALLOWED = "a formula may use elementwise maths, functors, broadcasting and reductions along the last axis"


class TraceError(TypeError, RuntimeError):
    """A construct that cannot be part of one kernel."""


def untraceable(what: str, remedy: str = "do that outside the formula and pass the result in") -> NoReturn:
    """Refuse a construct, and say what to do."""
    raise TraceError(f"cannot trace {what}: {_ALLOWED}; {remedy}")


class _Same(Functor):
    """Its argument under another shape or dtype. In a kernel nothing is rounded until it is stored."""

    def forward(self, x: Any) -> Any:
        return x


class WithSlopes(Functor):
    """A value that was traced inline, then its inputs, then what else it read. See `Symbol.slopes`."""

    def forward(self, value: Any, *sources: Any) -> Any:
        return value


class Symbol(Value):
    """A node of a traced formula.

    `op` is a built-in functor applied to `args`, or a string: "input", "outside" for a number or tensor
    that the formula mentioned (held in `value`), or the name of a primitive that has no gradient.
    """

    __slots__ = ("_body", "_dtype", "_say", "args", "dropped", "extent", "op", "slopes", "value")

    def __init__(
        self, op: Functor | str, args: Sequence[Symbol], extent: Shape, dtype: DType, number: builtins.bool = False
    ) -> None:
        self.op, self.args, self._dtype = op, args, dtype
        #: The shape, with a reduced last axis kept. `dropped` says that the formula asked not to keep it.
        self.extent, self.dropped = extent, False
        self._say = NUMBER if number else DIMENSIONED if extent else ZERO_DIM
        self.value: Any = None
        #: For `WithSlopes`, the derivative by each input. They are no `args`, as they may read this very node.
        self.slopes: Sequence[Symbol] = ()
        self._body: Symbol | None = None

    @staticmethod
    def of(operand: Any, op: str = "outside") -> Symbol:
        """The symbol for a number, an array or a tensor."""
        if isinstance(operand, Symbol):
            return operand
        if isinstance(operand, np.generic):
            operand = operand.item()
        if type(operand) in OF_NUMBER:
            symbol = Symbol(op, (), (), OF_NUMBER[type(operand)], number=True)
        elif hasattr(operand, "shape") and hasattr(operand, "dtype"):
            symbol = Symbol(op, (), tuple(operand.shape), as_dtype(operand.dtype))
        else:
            raise TypeError(f"a formula takes tensors and numbers, not {type(operand).__name__}")
        symbol.value = operand if op == "outside" else None
        return symbol

    @property
    def shape(self) -> Shape:
        return self.extent[:-1] if self.dropped else self.extent

    @property
    def dtype(self) -> DType:
        return self._dtype

    def mentions(self) -> Sequence[Symbol]:
        """The nodes that this one or its gradient reads."""
        return [*self.args, *self.slopes] if self.slopes else self.args

    @property
    def wide(self) -> builtins.bool:
        """Whether the value changes along the last axis."""
        return self.extent[-1:] not in ((), (1,))

    @property
    def body(self) -> Symbol:
        """What the functor of this node computes, traced when it is first needed."""
        if self._body is None:
            assert isinstance(self.op, Functor)
            body = Symbol.of(self.op.forward(*self.args))
            if self._body is None:  # another thread may have been quicker, and be using its own
                self._body = body
        return self._body

    def _apply(self, op: Applicable, args: Sequence[Any]) -> Any:
        if not isinstance(op, Functor):
            untraceable(op._name)
        symbols = [Symbol.of(arg) for arg in args]
        if mode.tracing and not mode.recording and not isinstance(op, Detach):
            symbols = [x if x._say == NUMBER else x.detach() for x in symbols]
        if op._identity() is None or op._several:
            return inline(op, symbols, op._form(symbols[0].dtype))
        extent = broadcast(op._name, *(x.extent for x in symbols))
        dtype = op._result_dtype(promote(*((x.dtype, x._say) for x in symbols)), symbols)
        extent = (*extent[:-1], 1) if op._reduces and extent else extent
        number = all(x._say == NUMBER for x in symbols)
        result = Symbol(copy.copy(op) if vars(op) else op, symbols, extent, dtype, number)
        result.dropped = any(x.dropped for x in symbols)
        if result.dropped and not all(x.dropped or not x.extent for x in symbols):
            untraceable("a reduction without keepdim beside other tensors", "pass keepdim=True")
        return result

    def recast(self, extent: Shape | None = None, dtype: DType | None = None) -> Symbol:
        """The same value, counted as having another shape or dtype."""
        result = Symbol(
            _Same(), [self], self.extent if extent is None else extent, self.dtype if dtype is None else dtype
        )
        result.dropped = self.dropped
        return result

    def _leaf(self, primitive: str, *args: Symbol) -> Symbol:
        """A primitive that depends on where an element of this value is, but not on what it is."""
        if not self.wide and primitive != "uniform":
            return Symbol.of(builtins.int(primitive == "columns"))
        return Symbol(primitive, args, () if primitive == "columns" else self.extent, float32)

    def _constant(self, number: builtins.float) -> Symbol:
        return Symbol.of(number)

    def _comparable(self, other: Any) -> Any:
        return super()._comparable(other) if self.op == "input" else other  # only an input was ever rounded

    def _reduce(self, name: str, dim: Dims, keepdim: builtins.bool) -> Symbol:
        # A built-in is traced once for all shapes, and always says -1.
        if self.dropped or (dim != -1 and axes_of(name, dim, self.ndim) not in ((), (self.ndim - 1,))):
            untraceable(f"{name} over dim={dim} of shape {self.shape}")
        functor = {"sum": RowSum, "mean": RowMean, "amax": RowMax}[name]()
        result = functor(self)
        result.dropped = not keepdim and self.ndim > 1
        result.extent = () if not keepdim and self.ndim == 1 else result.extent
        return result

    def _along(self, functor: Functor, dim: builtins.int) -> Symbol:
        if self.dropped or axes_of(functor._name, dim, self.ndim) not in ((), (self.ndim - 1,)):
            untraceable(f"{functor._name} over dim={dim} of shape {self.shape}")
        return functor(self)

    def unsqueeze(self, dim: builtins.int) -> Symbol:
        """Put back the axis that a reduction dropped."""
        if not self.dropped or dim not in (-1, self.ndim):
            untraceable("unsqueeze")
        result = self.recast()
        result.dropped = False
        return result

    def to(self, dtype: Any) -> Symbol:
        dtype = as_dtype(dtype.dtype if isinstance(dtype, Value) else dtype)
        if dtype == self.dtype:
            return self
        if dtype == bool_:
            return self != 0
        return self.recast(dtype=dtype) if dtype in FLOATS or self.dtype not in FLOATS else self._truncated(dtype)

    def _truncated(self, dtype: DType) -> Symbol:
        return self.floor().where(self >= 0, self.ceil()).recast(dtype=dtype)

    def detach(self) -> Symbol:
        return Detach()(self)

    def matmul(self, other: Any) -> NoReturn:
        untraceable("matmul (@)")

    __rmatmul__ = matmul

    def _editable(self, other: Any) -> Any:
        """`x += y` may rename an intermediate value, but the caller's tensor would stay as it was."""
        if self.op == "input" or (isinstance(self.op, _Same) and self.args[0].op == "input"):
            untraceable("an in-place operator on an input", "write x = x + y")
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = _editable

    def _edit(self, op: Applicable, *others: Any) -> NoReturn:
        untraceable(f"in-place {op._name}", "use the out-of-place form")

    def __bool__(self) -> NoReturn:
        untraceable("a Python `if`, `and`, `or`, min or max on a tensor's value", "use where(condition, a, b)")

    def __float__(self) -> NoReturn:
        untraceable("a tensor used as a Python number, as by `math` functions", "use its methods, like x.exp()")

    __index__ = __float__

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        untraceable("a NumPy function", "use the tensor's methods, like x.exp()")

    def __getitem__(self, key: Any) -> NoReturn:
        untraceable("indexing")

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        untraceable("item assignment", "use where(condition, a, b)")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("max", "min"):
            untraceable(f".{name}", f"use a{name}(-1, keepdim=True) along a row, or {name}imum for pairs")
        untraceable(f".{name}", *(["use the out-of-place form"] if name.endswith("_") else []))


def inline(functor: Functor, args: Sequence[Symbol], form: str | None) -> Any:
    """Trace a functor's `forward` and its gradient `form`, while its attributes are as they are now."""
    if not hasattr(functor, "forward"):
        raise TypeError(f"{functor._name} must define forward")
    written = form is not None or functor._defines("dx") or functor._defines("dy")
    # Aliases tell a value read as an input from the same value read through an attribute.
    args = [x.recast() if written and x._say != NUMBER else x for x in args]
    result = functor.forward(*args)
    if isinstance(result, tuple):
        return result
    if result is None:
        raise TypeError(f"{functor._name}.forward returned None")
    value = Symbol.of(result)
    value = value.recast(broadcast(functor._name, *(x.extent for x in args)) if value._say == NUMBER else None)
    if not written:
        return value
    if value.shape != broadcast(functor._name, *(x.shape for x in args)):
        raise TypeError(f"{functor._name} changes its input's shape, so its gradient can only be derived from forward")
    inputs = {id(x) for x in args}
    read = in_order([value], lambda x: () if id(x) in inputs else x.args)
    captured = [x for x in read if x.op in ("input", "outside") and x._say != NUMBER and id(x) not in inputs]
    out = Symbol(WithSlopes(), [value, *args, *captured], value.extent, value.dtype)
    out.dropped = value.dropped
    slopes = functor._slopes(args, out, form)
    if slopes is None or any(slope is None for slope in slopes):
        raise TypeError(f"the gradient forms of {functor._name} do not give a derivative for each of its inputs")
    out.slopes = [Symbol.of(slope) for slope in slopes]
    return out
