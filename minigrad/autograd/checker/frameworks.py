"""A function of PyTorch or JAX as a `Function` of ours, so that the same checks apply. Neither is imported here."""

import functools
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TypeAlias

import numpy as np

from ..._types import UserFunction
from ...engine.guards.coverage import StaticCoverage
from ...engine.guards.reach import Reach
from ...engine.guards.rules import UserObject
from ...engine.trees import Tree, leaves, leaves_with_paths, map_leaves
from ...runtime.dtypes import DType, as_dtype, finfo, float64
from ...tensors.tensor import Tensor
from ..function import Function
from .restoring import restoring

#: Tensors or arrays of the other framework.
Values: TypeAlias = Sequence[UserObject]


class Framework:
    """A function and its arguments in another framework. Its variables are listed by the names that reports use."""

    variables: dict[str, Tensor]
    #: The narrowest dtype that the values still pass through.
    narrowest: DType = float64
    #: Those of the last call's outputs that are no tensors.
    others: Values = ()
    #: The settings for one call. Afterwards all is as before, the random state too.
    in_float64: Callable[..., AbstractContextManager[object]]
    #: From a NumPy array to one of the framework's own, by which it can differentiate.
    converted: UserFunction

    def call(self, values: Values) -> Values:
        """The floating-point outputs for these values of the variables."""
        raise NotImplementedError

    def vjp(self, function: Callable[[Values], Values], values: Values, upstream: Values, again: bool) -> Values:
        """The gradient of each of the values. With `again` they will be differentiated in turn."""
        raise NotImplementedError

    def ours(self, value: UserObject, requires_grad: bool = False) -> Tensor:
        """One of the framework's arrays as a tensor in host memory."""
        if np.iscomplexobj(value):
            raise TypeError("gradcheck cannot check complex inputs or outputs; use their real and imaginary parts")
        return Tensor(np.asarray(value, float64), dtype=float64, requires_grad=requires_grad)

    def passes_through(self, name: str) -> None:
        """Note a dtype to which values are rounded."""
        self.narrowest = max(self.narrowest, as_dtype(name), key=lambda dtype: finfo(dtype).eps)

    def derivative(self, counts: Sequence[int], values: Values, again: bool = True) -> Values:
        """The function, or for each of `counts` one more backward pass, whose upstream gradients end `values`."""
        if not counts:
            return self.call(values)
        inner, start = functools.partial(self.derivative, counts[:-1]), len(values) - counts[-1]
        return self.vjp(inner, values[:start], values[start:], again)

    def __call__(self) -> Tree:
        return _Foreign.apply(self, (), *self.variables.values()), self.others


class _Foreign(Function):
    @staticmethod
    def forward(ctx: UserObject, framework: Framework, counts: tuple[int, ...], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*tensors)
        ctx.framework, ctx.counts = framework, counts
        with framework.in_float64():
            values = [framework.converted(x._on_host()) for x in tensors]
            return tuple(map(framework.ours, framework.derivative(counts, values, again=False)))

    @staticmethod
    def backward(ctx: UserObject, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_Foreign.apply(ctx.framework, (*ctx.counts, len(grads)), *ctx.saved_tensors, *grads)


def framework_of(func: UserFunction, args: Sequence[Tree], labels: Sequence[str]) -> Framework | None:
    """The adapter for these arguments, if they hold another framework's tensors."""
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if any(isinstance(x, Tensor) for x in leaves(args)):
        return None
    if torch and any(isinstance(x, torch.Tensor | torch.nn.Module) for x in (func, *leaves(args))):
        return _Torch(func, args, labels)
    return _Jax(func, args, labels) if jax and any(isinstance(x, jax.Array) for x in jax.tree.leaves(args)) else None


class _Torch(Framework):
    """Each call runs on copies, which take the originals' places in the arguments, the modules and every op."""

    def __init__(self, func: UserObject, args: Sequence[Tree], labels: Sequence[str]) -> None:
        self.torch, self.func, self.args = sys.modules["torch"], func, args
        self.converted = functools.partial(self.torch.tensor, requires_grad=True)
        found = list(Reach(StaticCoverage(), {"": [func, args]}, lenient=True).found.values())
        roots = [(path, x) for path, x in found if issubclass(type(x), self.torch.nn.Module)]
        self.modules = list({id(each): each for _, root in roots for each in root.modules()}.values())
        given = [pair for label, arg in zip(labels, args) for pair in leaves_with_paths(arg, label)]
        given += [(f"parameter {name}", x) for _, root in roots if root is func for name, x in root.named_parameters()]
        captured = [pair for path, root in roots for pair in root.named_parameters(f"captured {path or 'module'}")]
        self.gpus = {x.device for _, x in found if issubclass(type(x), self.torch.Tensor) and x.is_cuda}
        captured += [(f"captured {path}", x) for path, x in found if self._wants_grad(x) and x.is_leaf]
        self.generators = [x for _, x in found if issubclass(type(x), self.torch.Generator)]
        self.copies: dict[int, UserObject] = {}
        self._choose(given + captured)
        # As with our own tensors, a captured one that backward does not reach is a constant.
        with self.in_float64():
            values = [self.converted(x._on_host()) for x in self.variables.values()]
            outputs = self.call(values)
            grads = self._gradients(outputs, values, [*map(self.torch.ones_like, outputs)], again=False)
        self._choose(given + [pair for pair, grad in zip(self.named, grads) if grad is not None])

    def _wants_grad(self, x: UserObject) -> bool:
        return issubclass(type(x), self.torch.Tensor) and x.requires_grad

    def _choose(self, named: Sequence[tuple[str, UserObject]]) -> None:
        unique: dict[int, tuple[str, UserObject]] = {}
        for name, x in (pair for pair in named if self._wants_grad(pair[1])):
            unique.setdefault(id(x), (name, x))
        self.named = list(unique.values())
        self.edges = [self.torch.autograd.graph.get_gradient_edge(x) for _, x in self.named]
        self.variables = {name: self.ours(x, requires_grad=True) for name, x in self.named}

    def ours(self, value: UserObject, requires_grad: bool = False) -> Tensor:
        return super().ours((value if value.is_complex() else value.double()).numpy(force=True), requires_grad)

    @contextmanager
    def in_float64(self) -> Iterator[None]:
        torch, restored = self.torch, restoring(self.modules, self.generators)
        default, members = torch.get_default_dtype(), {"__torch_function__": lambda _, *call: self._dispatch(*call)}
        lifting = type("Lifting", (torch.overrides.TorchFunctionMode,), members)()
        try:
            torch.set_default_dtype(torch.float64)
            with torch.random.fork_rng(self.gpus), torch.enable_grad(), restored, lifting:
                yield
        finally:
            torch.set_default_dtype(default)
            self.copies = {}

    def _dispatch(self, function: UserFunction, types: object, args: Values = (), kwargs: Tree = None) -> Tree:
        """One of PyTorch's functions, on the copies and with float64 for each narrower dtype."""
        kind = self.torch.Tensor
        function = kind.double if function in (kind.float, kind.half, kind.bfloat16) else function
        return function(*self._lifted(args), **{name: self._lifted(x) for name, x in (kwargs or {}).items()})

    def _lifted(self, x: UserObject) -> UserObject:
        torch = self.torch
        if type(x) in (tuple, list):
            return type(x)(map(self._lifted, x))
        if isinstance(x, torch.dtype) and x.is_floating_point:
            return torch.float64
        if id(x) not in self.copies and isinstance(x, torch.Tensor) and x.is_floating_point() and x.itemsize < 8:
            self.copies[id(x)] = x, x.double()  # the original is kept, so that no other takes its id
            if x.grad_fn is not None:  # as from NumPy, inside a Function
                self.passes_through(str(x.dtype).removeprefix("torch."))
        return self.copies.get(id(x), (x, x))[1]

    def call(self, values: Values) -> Values:
        # Clones, since the function may edit its arguments.
        self.copies = {id(x): (x, value.to(x.device).clone()) for (_, x), value in zip(self.named, values)}

        def copied(x: UserObject) -> UserObject:
            if isinstance(x, self.torch.Tensor) and id(x) not in self.copies:
                self.copies[id(x)] = x, x.detach().clone()
            return self._lifted(x) if isinstance(x, self.torch.Tensor) else x

        for module, table in ((module, table) for module in self.modules for table in ("_parameters", "_buffers")):
            vars(module)[table] = {name: copied(x) for name, x in vars(module)[table].items()}
        outputs = leaves(self.func(*map_leaves(copied, self.args)))
        self.others = [y for y in outputs if not isinstance(y, self.torch.Tensor)]
        return [y for y in outputs if isinstance(y, self.torch.Tensor) and (y.is_floating_point() or y.is_complex())]

    def _gradients(self, outputs: Values, values: Values, upstream: Values, again: bool) -> Values:
        # Given tensors, PyTorch would leave the mode of `_dispatch` for the backward pass. Given edges, it does not.
        edge_of = self.torch.autograd.graph.get_gradient_edge
        seeds = [grad.to(y) for y, grad in zip(outputs, upstream) if y.requires_grad]
        if not (seeds and values):
            return [None] * len(values)
        edges = [edge_of(y) for y in outputs if y.requires_grad]
        # No mode sees the arguments of a Function, so the gradient of an original may go to that.
        targets = [*map(edge_of, values), *self.edges]
        grads = [*self.torch.autograd.grad(edges, targets, seeds, create_graph=again, allow_unused=True)]
        for index, grad in enumerate(grads[len(values) :]):
            if grad is not None:
                grads[index] = grad.to(values[index]) + (0 if grads[index] is None else grads[index])
        return grads[: len(values)]

    def vjp(self, function: Callable[[Values], Values], values: Values, upstream: Values, again: bool) -> Values:
        grads = self._gradients(function(values), values, upstream, again)
        return [self.torch.zeros_like(x) if grad is None else grad for x, grad in zip(values, grads)]


class _Jax(Framework):
    """Every floating-point array among the arguments is a variable. Casts stay, so the verdict allows for them."""

    def __init__(self, func: UserFunction, args: Sequence[Tree], labels: Sequence[str]) -> None:
        self.jax = jax = sys.modules["jax"]
        self.func, self.converted, self.in_float64 = func, jax.numpy.array, functools.partial(jax.enable_x64, True)
        found, self.structure = jax.tree_util.tree_flatten_with_path(list(args))
        self.leaves = [x for _, x in found]
        self.positions = [index for index, x in enumerate(self.leaves) if self._is_float(x)]
        names = [labels[path[0].idx] + jax.tree_util.keystr(path[1:]) for path, _ in found]
        self.variables = {names[i]: self.ours(self.leaves[i], requires_grad=True) for i in self.positions}
        # JAX cannot trace a function that branches on values in Python. Its casts then show as wrong gradients.
        with self.in_float64(), suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            program = jax.make_jaxpr(self.call)([self.converted(x._on_host()) for x in self.variables.values()])
            for name in re.findall(r"(?:new_dtype|preferred_element_type)=(b?float(?:16|32))", str(program)):
                self.passes_through(name)

    def _is_float(self, x: UserObject) -> bool:
        return isinstance(x, self.jax.Array) and self.jax.numpy.issubdtype(x.dtype, np.inexact)

    def call(self, values: Values) -> Values:
        given = dict(zip(self.positions, values))
        args = self.structure.unflatten([given.get(index, x) for index, x in enumerate(self.leaves)])
        outputs = self.jax.tree.leaves(self.func(*args))
        self.others = [y for y in outputs if not isinstance(y, self.jax.Array)]
        return [y.astype(np.result_type(y.dtype, float64)) for y in outputs if self._is_float(y)]

    def vjp(self, function: Callable[[Values], Values], values: Values, upstream: Values, again: bool) -> Values:
        return self.jax.vjp(function, list(values))[1](list(upstream))[0]
