"""Finding the op at fault, by checking each recorded op alone at the values that it was given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ...engine.node import OUT, Node
from ...kernels.program import in_order
from ...ops.functors.functor import Functor
from ...runtime.callers import Site, definition, is_ours
from ...tensors.tensor import Tensor
from ..function import Call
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

    def alone(self) -> Subject:
        """The op as a function of the arguments that wanted a gradient."""
        op = self.step.op
        args = [
            example(x).requires_grad_(need) if isinstance(x, Tensor) else x
            for x, need in zip(self.step.args, self.node.needs)
        ]
        func: Callable[..., Any] = op.function.apply if isinstance(op, Call) else op
        return Subject.of(func, args)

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


def suspects(probe: Probe) -> list[Suspect]:
    """The ops that the outputs depend on: the user's own first, and the later before the earlier."""
    nodes = in_order([y.grad_fn for y in probe.outputs if y.grad_fn], Node.parents)
    found = [Suspect(node, probe.trace.steps[node]) for node in nodes if node in probe.trace.steps]
    return sorted(found, key=lambda each: (each.built_in, each.node.age))
