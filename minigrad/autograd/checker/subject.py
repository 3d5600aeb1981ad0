"""The function under test, run on float64 copies so that nothing of the user's changes."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from ...engine.guards.coverage import StaticCoverage
from ...engine.guards.reach import Reach
from ...engine.mode import Checking, mode, observing
from ...engine.node import Edge, Node
from ...engine.random import Generator, default_generator
from ...engine.trees import Tree, leaves, leaves_with_paths
from ...kernels.program import in_order
from ...ops.batching.batched import leave
from ...runtime.checks import DTypeError
from ...runtime.dtypes import float64
from ...runtime.interrupts import block
from ...tape import gradients
from ...tensors.grad_mode import enable_grad
from ...tensors.tensor import Tensor
from ..grad import grad
from .frameworks import Framework, framework_of
from .holding import Holding
from .restoring import restoring


def host(x: Tensor) -> np.ndarray:
    """A tensor as float64 in host memory. One from inside `vmap` gives all its examples."""
    while x._layout.batched:
        x = leave(x.detach(), max(x._array.strides))
    return np.asarray(x._on_host(), float64)


def example(x: object) -> Any:
    """An op's argument, detached. One from inside `vmap` gives its first example."""
    while isinstance(x, Tensor) and x._layout.batched:
        x = leave(x.detach(), max(x._array.strides))[0]
    return x.detach() if isinstance(x, Tensor) else x


def tensors_in(tree: Tree, path: str = "") -> list[tuple[str, Tensor]]:
    """The floating-point tensors in nested containers, each with the indexing that leads to it."""
    return [(name, x) for name, x in leaves_with_paths(tree, path) if isinstance(x, Tensor) and x.is_floating_point()]


class Conditions(NamedTuple):
    """What a subject hands on to those that are derived from it."""

    checking: Checking
    #: Values in the place of some tensors' own, by their identity.
    values: Mapping[int, np.ndarray] = {}
    #: Set if the function is another framework's.
    framework: Framework | None = None


class Subject:
    """A function of `variables`, which are tensors by the names that a report calls them.

    While it runs, every tensor that `roots` lead to has a float64 copy in place of its contents. Exchanging
    the contents and not the tensors also reaches those that the function captures.
    """

    def __init__(
        self, call: Callable[[], Tree], variables: dict[str, Tensor], roots: object, conditions: Conditions
    ) -> None:
        self.call, self.variables, self.roots, self.conditions = call, variables, roots, conditions
        self.values = {name: conditions.values.get(id(x), host(x)).copy() for name, x in variables.items()}
        #: What the last run returned besides tensors.
        self.others: list[object] = []
        self._held: dict[object, Tensor] = {}
        self._paths = Reach(StaticCoverage(), {"": [roots, variables, default_generator]}, lenient=True).found
        found = [x for _, x in self._paths.values() if type(x) not in weakref.ProxyTypes]
        self._tensors = [x for x in found if isinstance(x, Tensor)]
        # New leaves, so that neither the user's hooks nor the graphs behind these tensors are reached.
        tracked = [*variables.values(), *(x for x in self._tensors if x._edge)]
        self._edges: dict[int, Edge] = {id(x): (Node.of(None), 0) for x in tracked}
        self._generators = [x for x in found if isinstance(x, Generator)]
        self._modules = [x for x in found if _is_module(x)]
        self._copies: dict[int, Tensor] = {}

    @classmethod
    def of(cls, func: Callable[..., object], args: Sequence[object], checking: Checking) -> Subject:
        """`func(*args)` as a function of the arguments and parameters that require grad."""
        labels = _labels(func, len(args))
        if framework := framework_of(func, args, labels):
            return cls(framework, framework.variables, (), Conditions(checking, framework=framework))
        named = [pair for label, arg in zip(labels, args) for pair in tensors_in(arg, label)]
        if _is_module(func):
            named += [(f"parameter {name}", x) for name, x in func.named_parameters()]  # type: ignore[attr-defined]
        unique = {id(x): (name, x) for name, x in named if x.requires_grad}

        def call() -> Any:
            clones = {id(arg): arg.clone() for arg in args if isinstance(arg, Tensor)}  # `func` may edit them
            return func(*(clones.get(id(arg), arg) for arg in args))

        return cls(call, dict(unique.values()), [func, args], Conditions(checking))

    def gradient(self, upstream: Sequence[Tensor] | None) -> Subject:
        """This function's backward, as a function of the variables and of the upstream gradients."""
        call, variables, rng = self.call, self.variables, np.random.default_rng(1)
        outputs = [y for y in self.run() if y.requires_grad]
        if upstream is not None and self.conditions.framework:
            upstream = [*map(self.conditions.framework.ours, upstream)]
        if upstream is None:
            upstream = [Tensor(rng.standard_normal(y.shape), dtype=y.dtype, device=y.device) for y in outputs]
        if [each.shape for each in upstream] != [y.shape for y in outputs]:
            raise ValueError(f"grad_outputs must have the shapes of the outputs, {[y.shape for y in outputs]}")
        seeds = {f"grad_output {index}": each.detach() for index, each in enumerate(upstream)}

        def backward() -> Any:
            outputs = [y for _, y in tensors_in(call()) if y.requires_grad]
            if not outputs:
                return ()
            return grad(outputs, variables.values(), seeds.values(), create_graph=True, materialize_grads=True)

        return Subject(backward, variables | seeds, self.roots, self.conditions)

    def captured(self) -> Subject:
        """The same call as a function of the other tensors that backward gives a gradient to."""
        nodes = set(in_order([y._edge[0] for y in self.run() if y._edge], Node.parents))
        known = [x for x in self._tensors if id(x) in self._edges and self._edges[id(x)][0] in nodes]
        # No name led to these, so they are still the user's own leaves.
        leaves = sorted((node for node in nodes if node.op is None), key=lambda node: -node.age)
        others = [x for node in leaves for _, owner in node.owners if isinstance(x := owner(), Tensor)]
        given, variables = set(map(id, self.variables.values())), dict[str, Tensor]()
        for x in {id(x): x for x in (*known, *others) if id(x) not in given}.values():
            name = f"captured {self._paths.get(id(x), [''])[0] or 'tensor'}"
            variables[f"{name} #{len(variables) + 1}" if name in variables else name] = x
        return Subject(self.call, variables, [self.roots, self.variables], self.conditions)

    def nudged(self) -> Subject:
        """The same function at a point nearby."""
        rng, values = np.random.default_rng(2), zip(self.variables.values(), self.values.values())
        return self._at({id(x): np.asarray(value + 1e-3 * rng.standard_normal(x.shape)) for x, value in values})

    def perturbed(self) -> Subject | None:
        """The same function away from values such as a gate's 0 or a weight's 1, which can hide a wrong gradient.

        In a parameter each such element moves. An input moves only if it has no others.
        """
        rng, moved = np.random.default_rng(3), dict[int, np.ndarray]()
        inputs = {id(x) for name, x in self.variables.items() if name.startswith("input")}
        for x in (each for each in self._tensors if id(each) in self._edges and each.numel()):
            value = host(x)
            special = np.isfinite(value) & (np.isin(value, (-1, 0, 1)) | (value == value.flat[0]).all())
            if special.all() or (special.any() and id(x) not in inputs):
                share = rng.uniform(0.1, 0.4, value.shape)
                moved[id(x)] = np.where(special, np.where(value == 0, share, value * (1 - share)), value)
        return self._at(moved) if moved else None

    def _at(self, values: Mapping[int, np.ndarray]) -> Subject:
        conditions = self.conditions._replace(values={**self.conditions.values, **values})
        return Subject(self.call, self.variables, self.roots, conditions)

    def run(self, moved: Mapping[str, np.ndarray] | None = None) -> list[Tensor]:
        """The floating-point outputs, with other values for the variables in `moved`."""
        holding = [Holding(self._held)] if self.conditions.checking.holds else []
        with self._on_copies(moved or {}), enable_grad(), observing(*holding):
            try:
                result = self.call()
            except DTypeError as error:
                error.add_note("gradcheck runs in float64: make new tensors with dtype=x.dtype, or pass them as inputs")
                raise
            self.others = [y for y in leaves(result) if not isinstance(y, Tensor)]
            # An output may be one of the user's tensors, which is about to get its contents back.
            return [y._alias(y._current_edge()) for _, y in tensors_in(result)]

    def pull_back(self, outputs: list[Tensor], upstream: list[np.ndarray], recorded: bool) -> dict[str, np.ndarray]:
        """What backward gives each variable: zeros if it gives nothing."""
        roots = [y for y in outputs if y.requires_grad]
        seeds = [Tensor(each, dtype=float64, device=y.device) for y, each in zip(outputs, upstream) if y.requires_grad]
        edges = {name: self._edges[id(x)] for name, x in self.variables.items()}
        with self._on_copies({}):
            found = gradients(roots, seeds, list(edges.values()), True, recorded) if roots else {}
        return {name: host(found[e]) if e in found else np.zeros_like(self.values[name]) for name, e in edges.items()}

    @block
    def _on_copies(self, moved: Mapping[str, np.ndarray]) -> Iterator[None]:
        values, checking = self.conditions.values, mode.checking
        for x in self._tensors:
            if id(x) not in self._copies or self._copies[id(x)]._memory.version:
                start = Tensor._wrap(values[id(x)]) if id(x) in values else x._alias(None)
                self._copies[id(x)] = start.to(x.device, float64 if x.is_floating_point() else x.dtype, copy=True)
        copies = dict(self._copies)
        for name, value in moved.items():
            copies[id(self.variables[name])] = Tensor._wrap(value).to(self.variables[name].device)
        names = "_array", "_layout", "_memory", "_edge", "_origin", "_grad"
        restores = starmap(setattr, [(x, name, getattr(x, name)) for x in self._tensors for name in names])
        try:
            mode.checking = self.conditions.checking
            for x in self._tensors:
                x._share(copies[id(x)])
                x._edge, x._origin, x._grad = self._edges.get(id(x)), None, None
            with restoring(self._modules, self._generators):
                yield
        finally:
            mode.checking = checking
            _ = [*restores]  # unlike a loop, this leaves Ctrl-C no moment


def _is_module(x: object) -> bool:
    return hasattr(type(x), "named_parameters")


def _labels(func: Any, count: int) -> list[str]:
    """What to call the arguments: by position, and by name where the signature tells it."""
    function = getattr(func, "__self__", func) if getattr(func, "__name__", "") == "apply" else func
    try:
        parameters = list(inspect.signature(getattr(function, "forward", func)).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    takes_ctx = function is not func and (
        not hasattr(function, "setup_context") or "ctx" in [p.name for p in parameters]
    )
    names = [f" ({p.name})" * (p.name != "self") for p in parameters[takes_ctx:] if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [f"input {index}{name}" for index, name in zip(range(count), names + [""] * count)]
