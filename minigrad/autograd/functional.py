"""Jacobians, Hessians and their products with vectors, with the signatures of torch.autograd.functional."""

from collections.abc import Sequence

from .._types import UserFunction
from ..engine.trees import Tree
from ..runtime.checks import ShapeError
from ..tensors.grad_mode import enable_grad, no_grad
from ..tensors.tensor import Tensor
from .grad import as_tuple, grad
from .vjp import Pullback

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vjp"]


def jacobian(
    func: UserFunction, inputs: Tree, create_graph: bool = False, strict: bool = False, vectorize: bool = False
) -> Tree:
    """Compute the derivative of each output element with respect to each input element.

    Args:
        func: It takes tensors, and returns a tensor or a tuple of them.
        inputs: A tensor, or a tuple of them.
        create_graph: Make the result differentiable.
        strict: Raise an error if an output does not depend on an input, instead of returning zeros.
        vectorize: Use one batched backward pass, instead of one for each output element.

    Returns:
        A tensor of shape `output.shape + input.shape`. For a tuple of outputs or of inputs it is a tuple of those, and
        for both it is indexed as `result[output][input]`.

    Example:
        >>> mg.autograd.functional.jacobian(lambda v: v * v.sum(), mg.tensor([1.0, 2.0])).tolist()
        [[4.0, 1.0], [2.0, 5.0]]
    """
    with enable_grad() if create_graph else no_grad():
        call = _called("jacobian", func, inputs, strict=False)
        for y in call.outputs if strict else ():
            _gradient(y, call.variables, strict)
        return _like(call.output, [_like(inputs, row) for row in call.jacobian(vectorize)])


def hessian(
    func: UserFunction, inputs: Tree, create_graph: bool = False, strict: bool = False, vectorize: bool = False
) -> Tree:
    """Compute the second derivatives of a scalar function. The other arguments are those of `jacobian`.

    Args:
        func: It takes tensors, and returns a tensor with one element.
        inputs: A tensor, or a tuple of them.

    Returns:
        A tensor of shape `input.shape + input.shape`. For a tuple, `result[i][j]` is with respect to inputs i and j.

    Example:
        >>> mg.autograd.functional.hessian(lambda v: (v**3).sum(), mg.tensor([1.0, 2.0])).tolist()
        [[6.0, 0.0], [0.0, 12.0]]
    """

    def gradient(*xs: Tensor) -> Tree:
        return _like(inputs, _gradient(_scalar("hessian", func(*(x.clone() for x in xs))), xs, strict))

    return jacobian(gradient, inputs, create_graph, strict, vectorize)


def vjp(func: UserFunction, inputs: Tree, v: Tree = None, create_graph: bool = False, strict: bool = False) -> Tree:
    """`func(inputs)`, and the product of `v` with its Jacobian. `v` is optional if the output has one element."""
    with enable_grad() if create_graph else no_grad():
        call = _called("vjp", func, inputs, strict)
        return call.output, _like(inputs, call.pull(_vectors("vjp", v, call.outputs)))


def jvp(func: UserFunction, inputs: Tree, v: Tree = None, create_graph: bool = False, strict: bool = False) -> Tree:
    """`func(inputs)`, and the product of its Jacobian with `v`. `v` is optional if the input has one element."""
    with enable_grad() if create_graph else no_grad():
        call = _called("jvp", func, inputs, strict)
        return call.output, _like(call.output, call.push(_vectors("jvp", v, call.variables)))


def hvp(func: UserFunction, inputs: Tree, v: Tree = None, create_graph: bool = False, strict: bool = False) -> Tree:
    """A scalar function's value, and the product of its Hessian with `v`."""

    def gradient(*xs: Tensor) -> Tree:
        y = func(*(x.clone() for x in xs))
        return _gradient(_scalar("hvp", y), xs, strict), y

    with enable_grad() if create_graph else no_grad():
        call = Pullback("hvp", gradient, _tensors("the inputs", inputs), has_aux=True)
        return call.aux, _like(inputs, call.pull(_vectors("hvp", v, call.variables)))  # a Hessian is symmetric


def _called(name: str, func: UserFunction, inputs: Tree, strict: bool) -> Pullback:
    # `func` may edit its arguments.
    call = Pullback(name, lambda *xs: func(*(x.clone() for x in xs)), _tensors("the inputs", inputs))
    _tensors("the outputs of func", call.result)
    if strict:  # this raises for an input or an output that is not connected to the others
        grad(call.outputs, call.variables, [y.new_ones(y.shape) for y in call.outputs], retain_graph=True)
    return call


def _vectors(name: str, v: Tree, like: Sequence[Tensor]) -> Sequence[Tensor]:
    if v is None and sum(x.numel() for x in like) != 1:
        raise ValueError(f"{name}: v may only be left out where it would have one element")
    vectors = [x.new_ones(x.shape) for x in like] if v is None else _tensors("v", v)
    if [x.shape for x in vectors] != [x.shape for x in like]:
        raise ShapeError(f"{name}: v has the shapes {[x.shape for x in vectors]}, not {[x.shape for x in like]}")
    return vectors


def _like(given: Tree, values: Sequence[Tensor]) -> Tree:
    return values[0] if isinstance(given, Tensor) else tuple(values)


def _scalar(name: str, y: object) -> Tensor:
    if not isinstance(y, Tensor) or y.numel() != 1:
        got = f"shape {y.shape}" if isinstance(y, Tensor) else type(y).__name__
        raise ShapeError(f"{name}: func must return a tensor of one element, not {got}")
    return y.reshape(())


def _tensors(what: str, value: Tree) -> tuple[Tensor, ...]:
    if not all(isinstance(x, Tensor) for x in (value if isinstance(value, tuple) else [value])):
        raise TypeError(f"{what} must be a tensor or a tuple of tensors, not {type(value).__name__}")
    return as_tuple(value)


def _gradient(y: Tensor, xs: Sequence[Tensor], strict: bool) -> tuple[Tensor, ...]:
    """The gradients of the sum of `y`, which can be differentiated again."""
    found = grad(y, xs, y.new_ones(y.shape), True, True, allow_unused=True) if y.requires_grad else [None] * len(xs)
    if strict and y.numel() and (unused := [index for index, each in enumerate(found) if each is None]):
        raise RuntimeError(f"an output does not depend on input {unused[0]}; with strict=False its derivative is zero")
    return tuple(x.new_zeros(x.shape) if each is None else each for x, each in zip(xs, found))
