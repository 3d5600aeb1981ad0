"""`vjp` and `jvp`, of which all the other transforms are made."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from contextlib import nullcontext

from .._types import UserFunction
from ..engine.mode import mode, observing
from ..engine.node import Edge, Node
from ..engine.op import described
from ..engine.trees import Tree, leaves, map_leaves, matched, rebuilt
from ..runtime.checks import DTypeError, ShapeError
from ..tape import edge_of, gradients
from ..tensors.creation import eye
from ..tensors.functions import stack
from ..tensors.grad_mode import enable_grad
from ..tensors.tensor import Tensor
from .forward_mode import ForwardMode, WithoutHooks
from .vmap import vmap

#: A Jacobian, by output and then by variable.
Blocks = list[list[Tensor]]
#: The leaves that transforms have made for themselves, once no function can ask for their gradients any more.
_private: set[weakref.ref[Node]] = set()


def _retire(tensors: Sequence[Tensor]) -> None:
    _private.update(weakref.ref(e[0], _private.discard) for x in tensors if (e := x._edge) and e[0].op is None)


def _is_needed(tensors: Sequence[Tree]) -> bool:
    """Whether the tape around a transform needs to know how these tensors were made."""
    nodes = list({edge[0] for x in tensors if isinstance(x, Tensor) and (edge := x._current_edge())})
    seen = set(nodes)
    for node in nodes if mode.recording else ():
        if node.op is None and weakref.ref(node) not in _private:
            return True
        fresh = set(node.parents()) - seen
        seen |= fresh
        nodes += fresh
    return False


class Pullback:
    """One call of a function on variables of its own, whose gradients can then be asked for.

    Its results are on the ordinary tape only if they depend on something that was on it before.
    """

    def __init__(
        self, name: str, function: UserFunction, primals: Sequence[Tree], has_aux: bool = False, forward: bool = False
    ) -> None:
        """With `forward` it is for forward derivatives, which `no_grad` does not stop."""
        self.name, self.primals, self._recording = name, tuple(primals), mode.recording
        with enable_grad():
            self.variables = [self._variable(x) for x in leaves(self.primals)]
            self._targets = [edge_of(name, x) for x in self.variables]
            with observing(ForwardMode(name, self._targets)) if forward else nullcontext():
                result = function(*rebuilt(self.primals, self.variables))
        _retire(self.variables)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError(f"{name}: with has_aux=True the function must return a pair (output, aux)")
        self.result, aux = result if has_aux else (result, None)
        self.outputs = leaves(self.result)
        for y in self.outputs:
            if not isinstance(y, Tensor):
                raise TypeError(f"{name}: the function must return tensors, not {described(y)}")
        self.output, self.aux = map_leaves(self.released, (self.result, aux))

    def _variable(self, x: Tree) -> Tensor:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            what = f"a tensor of {x.dtype}" if isinstance(x, Tensor) else described(x)
            raise DTypeError(f"{self.name}: can only differentiate with respect to floating-point tensors, not {what}")
        return x.view(x.shape) if self._recording and x.requires_grad else x.detach().requires_grad_()

    def released(self, x: Tree) -> Tree:
        """A result as the caller gets it."""
        return x.detach() if isinstance(x, Tensor) and x.requires_grad and not _is_needed([x]) else x

    def pull(
        self, cotangents: Sequence[Tensor | None], retain_graph: bool = True, create_graph: bool | None = None
    ) -> list[Tensor]:
        """The gradient of each variable, for these gradients of the outputs."""
        if create_graph is None:
            create_graph = _is_needed([*self.outputs, *cotangents])
        return _gradients(self.outputs, cotangents, self.variables, self._targets, retain_graph, create_graph)

    def push(self, tangents: Sequence[Tensor], strict: bool = False) -> list[Tensor]:
        """The change of each output for these changes of the variables.

        `pull` is linear in its cotangents, so that its own gradient by them is this.
        """
        for x, tangent in zip(self.variables, tangents):
            if not isinstance(tangent, Tensor) or tangent.shape != x.shape:
                got = tangent.shape if isinstance(tangent, Tensor) else described(tangent)
                raise ShapeError(f"{self.name}: a tangent must have its primal's shape {x.shape}, not {got}")
        if strict and not all(y.requires_grad for y in self.outputs):
            raise RuntimeError(f"{self.name}: an output does not depend on the inputs; pass strict=False for zeros")
        create_graph = _is_needed([*self.outputs, *tangents])
        dummies = [y.new_ones(y.shape).requires_grad_() if y.requires_grad else y for y in self.outputs]
        with observing(WithoutHooks()):
            pulled = _gradients(self.outputs, dummies, self.variables, self._targets, True, True, self.name)
        _retire(dummies)
        return _gradients(pulled, tangents, dummies, [x._current_edge() for x in dummies], True, create_graph)

    def jacobian(self, vectorize: bool = True, chunk_size: int | None = None, forward: bool = False) -> Blocks:
        """For each output and variable, the derivatives in the shape `output.shape + variable.shape`.

        It takes one batched pass, backward or `forward`, or without `vectorize` a backward pass for each element.
        """
        rows, columns = ([x.numel() for x in each] for each in (self.outputs, self.variables))
        found: Sequence[Sequence[Tensor]]
        if forward:
            found = [each.split(columns, -1) for each in vmap(self.push, out_dims=-1)(_basis(self.variables))]
        elif vectorize and any(rows):
            found = [*zip(*(each.split(rows) for each in vmap(self.pull, chunk_size=chunk_size)(_basis(self.outputs))))]
        else:
            found = [*map(self._element_by_element, self.outputs)]
        return [
            [block.reshape(y.shape + x.shape) for block, x in zip(blocks, self.variables)]
            for blocks, y in zip(found, self.outputs)
        ]

    def _element_by_element(self, y: Tensor) -> list[Tensor]:
        create_graph = _is_needed([y])
        with enable_grad():
            elements = list(y.flatten())
        rows = [_gradients([each], [None], self.variables, self._targets, True, create_graph) for each in elements]
        return [stack(column) for column in zip(*rows)] or [x.new_zeros(0) for x in self.variables]


def _basis(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each tensor a batch, with one entry for each element of them all, in which just that element is 1."""
    sizes = [x.numel() for x in tensors]
    blocks = eye(sum(sizes), dtype=tensors[0].dtype, device=tensors[0].device).split(sizes, 1)
    return [block.to(x.dtype).reshape(sum(sizes), *x.shape) for block, x in zip(blocks, tensors)]


def _gradients(
    outputs: Sequence[Tensor],
    grads: Sequence[Tensor | None],
    inputs: Sequence[Tensor],
    targets: Sequence[Edge | None],
    retain_graph: bool,
    create_graph: bool,
    pushing: str | None = None,
) -> list[Tensor]:
    """Gradients of `outputs` with respect to `targets`; zeros for a target that they do not depend on."""
    roots = [index for index, y in enumerate(outputs) if y.requires_grad]
    wanted = [edge for edge in targets if edge is not None]
    taken, seeds = [outputs[i] for i in roots], [grads[i] for i in roots]
    found = gradients(taken, seeds, wanted, retain_graph or create_graph, create_graph, pushing=pushing)
    return [found[edge] if edge in found else x.new_zeros(x.shape) for x, edge in zip(inputs, targets)]


def vjp(func: UserFunction, *primals: Tree, has_aux: bool = False) -> tuple[Tree, ...]:
    """Call a function, and return its output with a function for vector-Jacobian products (reverse mode).

    Args:
        func: It takes and returns tensors, or tuples, lists and dicts of them.
        *primals: Its arguments.
        has_aux: Whether `func` returns a pair `(output, aux)`, of which only the output is differentiated.

    Returns:
        `(output, vjp_fn)`, or with `has_aux` `(output, vjp_fn, aux)`. `vjp_fn` takes a gradient in the shape of the
        output, and returns a tuple with the gradient of each primal.

    Example:
        >>> y, vjp_fn = mg.func.vjp(lambda x: x * x, mg.tensor([1.0, 3.0]))
        >>> vjp_fn(mg.ones(2))
        (tensor([2., 6.]),)
    """
    call = Pullback("vjp", func, primals, has_aux)

    def pull(cotangents: Tree, retain_graph: bool = True, create_graph: bool | None = None) -> tuple[Tree, ...]:
        return rebuilt(
            primals,
            call.pull(matched("vjp: the cotangent", cotangents, call.result, exact=True), retain_graph, create_graph),
        )

    return (call.output, pull, call.aux) if has_aux else (call.output, pull)


def jvp(
    func: UserFunction, primals: Tree, tangents: Tree, *, strict: bool = False, has_aux: bool = False
) -> tuple[Tree, ...]:
    """Call a function, and compute its directional derivative, the Jacobian-vector product (forward mode).

    Args:
        func: It takes and returns tensors, or tuples, lists and dicts of them.
        primals: A tuple of its arguments.
        tangents: The direction, as a tuple with the same structure and shapes.
        strict: Raise an error if an output does not depend on the inputs, instead of returning zeros.
        has_aux: Whether `func` returns a pair `(output, aux)`, of which only the output is differentiated.

    Returns:
        `(output, derivative)`, both of one shape, or with `has_aux` `(output, derivative, aux)`.

    Example:
        >>> mg.func.jvp(lambda x: x * x, (mg.tensor([1.0, 3.0]),), (mg.ones(2),))
        (tensor([1., 9.]), tensor([2., 6.]))
    """
    if not isinstance(primals, tuple):
        raise TypeError(f"jvp: primals must be a tuple of the function's arguments, not {type(primals).__name__}")
    call = Pullback("jvp", func, primals, has_aux, forward=True)
    changes = rebuilt(call.result, call.push(matched("jvp: tangents", tangents, primals, exact=True), strict))
    return (call.output, changes, call.aux) if has_aux else (call.output, changes)
