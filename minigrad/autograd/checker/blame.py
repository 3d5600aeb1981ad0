"""Finding the op at fault, by checking each recorded op alone at the values that it was given."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import numpy as np

from ..._types import UserFunction
from ...engine.mode import Checking
from ...engine.node import OUT, Arg, Node
from ...engine.trees import Tree
from ...formula.formula import Formula
from ...formula.primitives import Primitive
from ...kernels.program import in_order
from ...ops.functors.functor import Functor
from ...ops.fused import Fused, primitive_op
from ...runtime.callers import Site, definition, is_ours
from ...tensors.tensor import Tensor
from ..call import Call, FunctionCtx
from .probe import Probe
from .subject import Subject, example
from .trace import Applied


class Suspect(NamedTuple):
    """One op of a composite."""

    node: Node
    step: Applied

    @property
    def origin(self) -> Any:
        """The class or code that defines the op."""
        op = self.step.op
        return op.function if isinstance(op, Call) else getattr(op, "origin", None) or type(op)

    @property
    def built_in(self) -> bool:
        """Whether the op is the library's."""
        return isinstance(self.origin, type) and is_ours(self.origin.__module__)

    def alone(self, checking: Checking, opened: bool = False) -> Subject:
        """The op as a function of the arguments that wanted a gradient. If `opened`, the tape records its steps."""
        op = self.step.op
        args = [
            example(x).requires_grad_(need) if isinstance(x, Tensor) else x
            for x, need in zip(self.step.args, self.node.needs)
        ]
        func: UserFunction = op.function.apply if isinstance(op, Call) else op
        return Subject.of(partial(_step_by_step, op) if opened else func, args, checking._replace(holds=False))

    def method(self, variable: str, form: str | None) -> tuple[str, Site | None]:
        """The name and place of the code that gives the gradient of one of `alone`'s variables."""
        origin, names = self.origin, ["backward"]
        if isinstance(origin, type) and issubclass(origin, Functor):
            kept = self.node.kept
            names = [f"use_{form}"] if form else ["dx" if variable.split()[1] == "0" else "dy"]
            names += ["use_x_and_out"] * (OUT in kept and 0 in kept) + ["use_out"] * (OUT in kept)
            names += ["use_x", "use_out", "use_x_and_out", "forward"]
        for name in names:
            if getattr(origin, name, None) not in (None, getattr(Functor, name, None)):
                return f"{origin.__name__}.{name}", definition(getattr(origin, name))
        return self.step.op.name, definition(origin)


def _step_by_step(op: Call | Fused, *args: Arg) -> Tree:
    """The `forward` of a `Function` or a functor as ordinary ops, whose gradient is derived."""
    if isinstance(op, Call):
        ctx = [] if hasattr(op.function, "setup_context") else [FunctionCtx(op.ctx.needs_input_grad)]
        return op.function.forward(*ctx, *args)

    def tensor(x: Arg, *_: object) -> Tensor:
        return x if isinstance(x, Tensor) else like.new_tensor(x, dtype=np.dtype(type(x)))

    def step(primitive: Primitive, values: Sequence[Arg]) -> Arg:
        is_whole = primitive.name == op.name and isinstance(primitive.body, Formula)
        return cast(Formula, primitive.body).run(values, step, tensor) if is_whole else primitive_op(primitive)(*values)

    like = next(x for x in args if isinstance(x, Tensor))
    return cast(Formula, op.function).run([*map(tensor, args)], step, tensor)


def suspects(probe: Probe) -> list[Suspect]:
    """The ops that the outputs depend on: the user's own first, and the later before the earlier."""
    nodes = in_order([y.grad_fn for y in probe.outputs if y.grad_fn], Node.parents)
    found = [Suspect(node, probe.trace.steps[node]) for node in nodes if node in probe.trace.steps]
    return sorted(found, key=lambda each: (each.built_in, each.node.age))
