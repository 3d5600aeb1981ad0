"""The op that runs a formula: one kernel forward, and one for all the gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from ..backend.arrays import Shape
from ..backend.dtypes import FLOATS, DType
from ..kernels.kernel import Kernel
from ..kernels.spec import Output, Spec
from .formula import Formula, Source
from .op import Op, Operand
from .shape import Reshape, unbroadcast

#: The shape and dtype of an array argument; None for a number.
Signature = tuple[Shape, DType] | None


@dataclass(frozen=True, slots=True)
class _Backward:
    formula: Formula
    sources: list[Source]
    kernel: Kernel | None
    targets: list[int]  # the arguments that get a gradient, in the order of the formula's outputs
    route: Callable[[Sequence[Any]], Sequence[Any]]  # each argument's gradient, from sources + kernel results + None


class Fused(Op):
    """A formula for arguments of fixed shapes and dtypes. It holds no state, so all calls share it."""

    def __init__(
        self,
        name: str,
        formula: Formula,
        signatures: Sequence[Signature],
        domain: Shape,
        outputs: Sequence[Output],
        several: bool,
        shapes: Sequence[Shape] = (),
    ) -> None:
        self.name, self.formula, self.signatures = name, formula, signatures
        self.domain, self.outputs, self.several = domain, tuple(outputs), several
        #: The results' shapes, if a reduction without keepdim made them differ from the outputs'.
        self.shapes = shapes if any(shape != output.shape for shape, output in zip(shapes, outputs)) else ()
        #: The class of the functor, or the function, that was traced.
        self.origin: Any = None
        self._backwards: dict[tuple[Any, ...], _Backward] = {}
        self.kernel, self.is_view = self._kernel(formula, dict(enumerate(outputs))), False
        self._usual: dict[tuple[bool, ...], _Backward] = {}  # those for one result, by `needs` alone
        self._keeps: dict[tuple[bool, ...], list[int]] = {}

    @property
    def _name(self) -> str:
        return self.name

    def _kernel(self, formula: Formula, outputs: dict[int, Output]) -> Kernel:
        stored = [output.dtype for output in outputs.values()]
        program = formula.program(stored, list(outputs))
        # Forward and backward compute in one precision, so that they take the same branches.
        dtype = self.formula.compute_dtype([output.dtype for output in self.outputs])
        return Kernel(Spec(self.name, program, self.domain, dtype, tuple(outputs.values())))

    def forward(self, *arrays: Any) -> Any:
        results = self.kernel.run(arrays)
        if self.shapes:
            results = tuple(result.reshape(shape) for result, shape in zip(results, self.shapes))
        return results if self.several else results[0]

    def overwrite(self, *arrays: Any) -> None:
        self.kernel.run(arrays, arrays[: len(self.outputs)])

    def keeps(self, needs: tuple[bool, ...]) -> Sequence[int]:
        positions = self._keeps.get(needs)
        if positions is None:
            sources = self.plan(needs, tuple(output.dtype in FLOATS for output in self.outputs)).sources
            positions = self._keeps[needs] = [position for upstream, position in sources if not upstream]
        return positions

    def plan(self, needs: tuple[bool, ...], given: tuple[bool, ...]) -> _Backward:
        """How to compute the gradients that `needs` marks from the upstream ones that `given` marks."""
        plan = self._backwards.get((needs, given))
        if plan is not None:
            return plan
        targets = [position for position in self.formula.reads if needs[position]]
        formula, sources = self.formula.gradient(tuple(i in targets for i in range(len(needs))), given)
        places = {
            (id(x), self._signature(source)): place
            for place, (x, source) in enumerate(zip(formula.inputs, sources))
            # An upstream gradient that is already right is passed on without a kernel.
            if source[0] and self.outputs[source[1]].shape == self.domain
        }
        outputs: dict[int, Output] = {}
        routes = [-1] * len(needs)
        for index, (position, x) in enumerate(zip(targets, formula.outputs)):
            signature = self.signatures[position]
            if (id(x), signature) not in places:
                places[id(x), signature] = len(sources) + len(outputs)
                outputs[index] = self._gradient_output(position)
            routes[position] = places[id(x), signature]
        kernel = self._kernel(formula, outputs) if outputs else None
        route = itemgetter(*routes) if len(routes) > 1 else lambda values: [values[routes[0]]]
        plan = self._backwards[needs, given] = _Backward(formula, sources, kernel, targets, route)
        if not self.several and not self.shapes:
            self._usual[needs] = plan
        return plan

    def _gradient_output(self, position: int) -> Output:
        signature = self.signatures[position]
        assert signature is not None
        return Output(*signature, self.formula.inputs[position].wide)

    def _signature(self, source: Source) -> Signature:
        upstream, position = source
        return self.outputs[position][:2] if upstream or position < 0 else self.signatures[position]

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        plan = self._usual.get(needs)
        if plan is not None and len(kept) + 1 == len(plan.sources) and not isinstance(grad, Operand):
            # What was kept is what the kernel reads, in its order. Small tensors feel every line saved here.
            values = (*kept.values(), grad) if kept else (grad,)
            return plan.route(values + (plan.kernel.run(values) if plan.kernel else ()) + (None,))
        if self.several:
            grads, plan = grad, self.plan(needs, tuple(each is not None for each in grad))
        else:
            grads, plan = (grad,), self.plan(needs, (True,))
        if self.shapes:
            grads = [g if g is None else Reshape(output.shape)(g) for g, output in zip(grads, self.outputs)]
        args = [grads[position] if upstream else kept[position] for upstream, position in plan.sources]
        if plan.kernel is not None:
            if isinstance(args[-1], Operand):
                return self._recorded_backward(plan, args)
            args += plan.kernel.run(args)
        return plan.route([*args, None])

    def _recorded_backward(self, plan: _Backward, args: list[Any]) -> Sequence[Any]:
        """Run the gradient formula as an op of its own, so that it can be differentiated in turn."""
        assert plan.kernel is not None
        summed = [self._gradient_output(position) for position in plan.targets]
        outputs = [output._replace(shape=plan.kernel.spec.natural_shape(output)) for output in summed]
        signatures = [self._signature(source) for source in plan.sources]
        results = Fused(f"{self.name} backward", plan.formula, signatures, self.domain, outputs, several=True)(*args)
        grads: list[Any] = [None] * len(self.signatures)
        for position, result, output in zip(plan.targets, results, summed):
            grads[position] = unbroadcast(result, output.shape)
        return grads
