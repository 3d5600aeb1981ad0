"""`fuse`: a plain function as one kernel, and the means to look inside kernels."""

import inspect
import itertools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from .._types import UserFunction
from ..engine.op import as_operands, layout_of_arg, results_of
from ..formula.symbol import untraceable
from ..kernels import kernel
from ..kernels.composites import expand
from ..ops.functors.functor import Functor
from ..ops.fused import backward_of
from ..runtime.devices import common_backend
from ..runtime.dtypes import FLOATS
from ..tensors.tensor import Tensor
from .decorator import Decorator, P, R


class _Call(Functor):
    """One call of a plain function as a functor of its distinct tensors. Its other arguments are attributes."""

    def __init__(
        self, function: UserFunction, keywords: tuple[str, ...], places: str, others: tuple[object, ...]
    ) -> None:
        #: For each argument, the character whose code is its place among the tensors and then the others.
        self.places = places
        self.function, self.keywords, self.others = function, keywords, others

    @classmethod
    def of(cls, function: UserFunction, args: tuple[object, ...], kwargs: dict[str, Any]) -> tuple[Self, list[Tensor]]:
        """The functor, and its arguments."""
        given = (*args, *kwargs.values())
        tensors = list({id(x): x for x in given if isinstance(x, Tensor)}.values())
        others = tuple([x for x in given if not isinstance(x, Tensor)])
        place, rest = {id(x): index for index, x in enumerate(tensors)}, itertools.count(len(tensors))
        places = "".join([chr(place[id(x)] if isinstance(x, Tensor) else next(rest)) for x in given])
        return cls(function, tuple(kwargs), places, others), tensors

    @property
    def _name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def _origin(self) -> type | types.CodeType:
        return getattr(inspect.unwrap(self.function), "__code__", type(self.function))

    def forward(self, *tensors: Tensor) -> Any:
        values = [(*tensors, *self.others)[ord(place)] for place in self.places]
        count = len(values) - len(self.keywords)
        result = self.function(*values[:count], **dict(zip(self.keywords, values[count:])))
        for x in result if isinstance(result, tuple | list) else [result]:
            if not isinstance(x, Tensor):
                untraceable(f"a result of type {type(x).__name__}", "return a tensor or a tuple of them")
        return result


class fuse(Decorator[P, R]):
    """Make a function run as one kernel forward and one backward. Use it as a decorator, or call it.

    Only the function's inputs are saved for backward.

    Args:
        function: It takes tensors and Python scalars, and returns a tensor or a tuple of them. It may use elementwise
            maths, functors, broadcasting and reductions along the last dimension. It cannot branch on a tensor's
            values; use `where`.

    Example:
        >>> @mg.fuse
        ... def scaled_relu(x, scale):
        ...     return scale * mg.where(x > 0, x, 0)
        >>> x = mg.tensor([-1.0, 2.0], requires_grad=True)
        >>> scaled_relu(x, 3.0).sum().backward()
        >>> x.grad
        tensor([0., 3.])
    """

    def __init__(self, function: Callable[P, R]) -> None:
        if not callable(function):
            raise TypeError(f"fuse: expected a function, got {type(function).__name__}")
        super().__init__(function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        functor, tensors = _Call.of(self._function, args, kwargs)
        # Inside another formula this one is simply a part of it.
        if not tensors or any(x._layout.traced for x in tensors):
            return self._function(*args, **kwargs)
        return functor(*tensors)  # type: ignore[return-value]


class KernelText(NamedTuple):
    """A kernel's expanded primitives, and the code that its target generates. Printing shows both."""

    primitives: str
    code: str

    def __str__(self) -> str:
        return f"{self.primitives}\n\n{self.code}".rstrip()


def explain(formula: UserFunction, *args: object, backward: bool = False, **kwargs: object) -> KernelText:
    """Show the kernel that a functor or fused function runs, or the plan of a compiled function.

    Args:
        formula: A functor, a function that `fuse` accepts, or a compiled function or module that has been called three
            times.
        *args: Example arguments. Without any, a compiled function shows the plan that it used last.
        backward: Show the backward kernel of a functor or fused function.
        **kwargs: Example keyword arguments.

    Returns:
        An object to print. Its `primitives` lists the kernel's operations, and its `code` is the generated source. For
        a compiled function, `primitives` lists each launch with the ops fused into it and the planned memory, or says
        why the function runs eagerly.

    Example:
        >>> kernel = mg.autograd.explain(lambda x, y: x * y + x, mg.ones(4), mg.ones(4))
        >>> print(kernel.primitives)
        v0 = load(0)
        v1 = load(1)
        v2 = mul(v0, v1)
        v3 = add(v2, v0)
        return v3
    """
    compiled = getattr(formula, "forward", formula)
    if hasattr(compiled, "_explain"):
        owner = [compiled.__self__] if inspect.ismethod(compiled) and (args or kwargs) else []
        return KernelText(compiled._explain([*owner, *args], kwargs), "")
    if not isinstance(formula, Functor):
        formula, tensors = _Call.of(formula._function if isinstance(formula, fuse) else formula, args, kwargs)
        args = tuple(tensors)
    operands = as_operands("explain", args)
    op, extra, _ = formula._settled(operands).taken_from(operands, vars(formula))
    inputs = tuple(map(layout_of_arg, (*operands, *extra)))
    if backward:
        needs, results = tuple(x.backend is not None and x.dtype in FLOATS for x in inputs), results_of(op, inputs)
        plan = backward_of(op, inputs, needs, *(y if y.dtype in FLOATS else None for y in results))
        if plan.op is None:
            return KernelText("the upstream gradient is passed on as it is", "")
        op, inputs = plan.op, (*((*inputs, results[0])[i] for i in plan.reads), *(results[i] for i in plan.upstream))
    results = results_of(op, inputs)
    spec = op.spec(inputs, [y.dtype for y in results])
    code = kernel.source(spec, common_backend(op.name, inputs), inputs, results)
    return KernelText(str(expand(spec.program, spec.dtype)), code)
