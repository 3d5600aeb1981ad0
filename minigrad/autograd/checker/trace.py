"""A record of the ops that one run of the function applied."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...engine.mode import Observer, mode, observing
from ...engine.node import Arg, Differentiable, Memory, Node
from ...runtime.callers import Site, call_site, frames
from ...runtime.dtypes import DType, finfo, float64
from ...tensors.tensor import Tensor
from ..function import Function
from .subject import host


def size_of(array: np.ndarray) -> float:
    """The Euclidean norm of the finite elements, without overflow."""
    sizes = np.abs(array[np.isfinite(array)])
    top = sizes.max(initial=0)
    return float(top and top * np.linalg.norm(sizes / top))


def in_function() -> bool:
    """Whether a `Function`'s forward is running."""
    return any(frame.f_code is Function.apply.__code__ for frame in frames())


class Applied(NamedTuple):
    """One recorded op."""

    op: Any
    args: list[Arg]
    results: list[Arg]
    site: Site


class Trace(Observer):
    """Watches a forward pass, and then its backward passes."""

    def __init__(self, narrowest: DType = float64) -> None:
        self.steps: dict[Node, Applied] = {}
        #: The narrowest dtype that the values pass through, its machine epsilon, and where they first do.
        self.narrowest, self.precision, self.narrowed = narrowest, finfo(narrowest).eps, call_site()
        self._has_read = False
        #: Ops that use a tracked value without passing a gradient on to it.
        self.cuts: list[tuple[str, Site]] = []
        #: Each intermediate result times its gradient: how much its rounding moves the weighted outputs.
        self.exposure: list[float] = []
        #: The first op whose backward gave NaN.
        self.first_nan: Applied | None = None
        self._tracked: set[Memory] = set()

    def reading(self, x: Tensor) -> None:
        self._has_read |= x.dtype == float64

    def made(self, x: Tensor) -> None:
        if self._has_read and x.is_floating_point():  # as from NumPy
            self._passes_through(x.dtype)

    def _passes_through(self, dtype: DType) -> None:
        if dtype != float64 and finfo(dtype).eps > self.precision:
            self.narrowest, self.precision, self.narrowed = dtype, finfo(dtype).eps, call_site()

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        inputs, outputs = (
            [x for x in values if isinstance(x, Tensor) and x.is_floating_point()] for values in (args, results)
        )
        if node is not None or any(x.dtype == float64 for x in inputs):
            for y in outputs:
                self._passes_through(y.dtype)
        self._tracked.update(x._memory for x in inputs + outputs if x._edge)
        cut = [x for x in inputs if x._memory in self._tracked and not (node and x._edge)]
        in_backward = node is None and mode.differentiating is not None
        if cut and outputs and not in_backward and not in_function():
            self.cuts.append(
                (f"{op.name} {'runs under no_grad' if cut[0]._edge else 'uses a detached tensor'}", call_site())
            )
        if node is not None:
            self.steps[node] = Applied(op, _detached(args), _detached(results), call_site())

    def differentiated(self, node: Node, grads: Sequence[Arg], results: Sequence[Arg]) -> None:
        if node in self.steps:
            pairs = zip(grads, self.steps[node].results)
            with observing(instead=True):
                for g, y in (pair for pair in pairs if pair[0] is not None):
                    is_batched = g._layout.batched or y._layout.batched  # perhaps not by the same calls of vmap
                    self.exposure.append(size_of(host(g * y) if is_batched else host(g) * host(y)))
                if self.first_nan is None and any(np.isnan(host(each)).any() for each in results if each is not None):
                    self.first_nan = self.steps[node]


def _detached(values: Sequence[Arg]) -> list[Arg]:
    return [x._alias(None) if isinstance(x, Tensor) else x for x in values]
