"""The one op behind all solvers and decompositions. `minigrad/linalg.py` has their gradients."""

from collections.abc import Callable, Sequence

import numpy as np

from ..engine.node import OUT, Kept, Needs
from ..engine.op import Inputs, Op
from ..kernels.linalg import call
from ..runtime.arrays import Array, Backend, Layout, Shape
from .shape import Grads

_CAUSES = {"solve": "the matrix is singular", "cholesky": "the matrix is not positive-definite"}


class LinAlgError(RuntimeError):
    """A matrix that a solver or a decomposition fails on."""


class Routine(Op):
    """`linalg.<routine>(*matrices, *options)` of NumPy or CuPy, for float64 matrices of one batch shape."""

    routine: str
    #: The shape of each result after the batch axes.
    shapes: tuple[Shape, ...]
    #: From the arguments, the results and their gradients (None for zeros) to the arguments' gradients.
    pullback: Callable[..., Grads]
    options: tuple[object, ...] = ()

    @property
    def name(self) -> str:
        return f"linalg.{self.routine}"

    def infer(self, a: Layout, *others: Layout) -> tuple[Layout, ...]:
        return tuple(a.like(a.shape[:-2] + shape) for shape in self.shapes)

    def can_raise(self, inputs: Inputs) -> bool:
        return True

    def run(self, backend: Backend, out: Array, *arrays: Array) -> None:
        try:
            with np.errstate(all="ignore"):
                results = call(backend, self.routine, *arrays, *self.options)
        except np.linalg.LinAlgError as error:
            cause = _CAUSES.get(self.routine, "it did not converge; does the matrix hold NaN or inf?")
            raise LinAlgError(f"{self.name}: {cause}") from error
        for each, values in zip(out if len(results) > 1 else [out], results):
            each[...] = values

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return [*range(len(inputs)), *(OUT - index for index in range(len(self.shapes)))]

    def vjp(self, grad: Grads, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return self.pullback(*kept.values(), *grad)
