"""Function transforms, with the signatures of torch.func. They nest in any order, and inside the ordinary tape."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ._signatures import publish
from ._types import UserFunction
from .autograd.vjp import Pullback, jvp, vjp
from .autograd.vmap import vmap
from .engine.operand import Origin
from .engine.trees import Tree, leaves, rebuilt
from .nn.module import Module, Parameter
from .runtime.checks import ShapeError
from .tensors.functions import stack
from .tensors.tensor import Tensor

__all__ = [
    "functional_call", "grad", "grad_and_value", "hessian", "jacfwd", "jacrev", "jvp", "stack_module_state", "vjp",
    "vmap",
]  # fmt: skip
publish(jvp, vjp, vmap)

Argnums = int | tuple[int, ...]


def _transform(
    name: str, func: UserFunction, argnums: Argnums, has_aux: bool, finish: Callable[[Pullback], Tree]
) -> UserFunction:
    """The function that calls `func` with the arguments `argnums` as its variables, and returns what `finish` gives."""

    @functools.wraps(func, updated=())
    def transformed(*args: object, **kwargs: object) -> Any:
        numbers = [argnums] if isinstance(argnums, int) else argnums
        positions = [number % len(args) for number in numbers if -len(args) <= number < len(args)]
        if not positions or len(set(positions)) < len(numbers):
            raise ValueError(f"{name}: argnums {argnums} must be distinct positions among the {len(args)} arguments")

        def function(*chosen: Tree) -> Tree:
            variables = dict(zip(positions, chosen))
            return func(*(variables.get(position, x) for position, x in enumerate(args)), **kwargs)

        return finish(Pullback(name, function, [args[position] for position in positions], has_aux, name == "jacfwd"))

    return transformed


def _by_argument(call: Pullback, argnums: Argnums, values: Sequence[Tensor]) -> Tree:
    tree = rebuilt(call.primals, values)
    return tree[0] if isinstance(argnums, int) else tree


def _gradient(func: UserFunction, argnums: Argnums, has_aux: bool, with_value: bool) -> UserFunction:
    def finish(call: Pullback) -> Tree:
        if not isinstance(call.result, Tensor) or call.result.ndim:
            got = f"shape {call.result.shape}" if isinstance(call.result, Tensor) else type(call.result).__name__
            raise ShapeError(f"grad: the function must return a 0-d tensor, not {got}; use vjp or jacrev, or has_aux")
        retain = any(isinstance(x, Tensor) and x.requires_grad for x in leaves(call.aux))
        grads = _by_argument(call, argnums, call.pull([None], retain))
        if with_value:
            return grads, (call.output, call.aux) if has_aux else call.output
        return (grads, call.aux) if has_aux else grads

    return _transform("grad", func, argnums, has_aux, finish)


def grad_and_value(func: UserFunction, argnums: Argnums = 0, has_aux: bool = False) -> UserFunction:
    """Like `grad`, but the new function returns `(gradient, value)`, or with `has_aux` `(gradient, (value, aux))`."""
    return _gradient(func, argnums, has_aux, with_value=True)


def grad(func: UserFunction, argnums: Argnums = 0, has_aux: bool = False) -> UserFunction:
    """Turn a scalar function into the function that computes its gradient.

    Args:
        func: It returns a 0-d tensor.
        argnums: The position of the argument to differentiate with respect to, or a tuple of positions. Such an
            argument may be a tensor, or tuples, lists and dicts of tensors.
        has_aux: Whether `func` returns a pair `(value, aux)`, of which only the value is differentiated.

    Returns:
        A function that takes the arguments of `func`. It returns the gradient, which has the structure and shapes of
        the argument, or with `has_aux` the pair `(gradient, aux)`.

    Example:
        >>> loss = lambda w, x: (w * x).sum() ** 2
        >>> w, batch = mg.ones(2), mg.tensor([[1.0, 0.0], [1.0, 2.0]])
        >>> mg.func.grad(loss)(w, batch[0])
        tensor([2., 0.])
        >>> mg.vmap(mg.func.grad(loss), in_dims=(None, 0))(w, batch).tolist()  # one for each example
        [[2.0, 0.0], [6.0, 12.0]]
    """
    return _gradient(func, argnums, has_aux, with_value=False)


def _jacobian(name: str, func: UserFunction, argnums: Argnums, has_aux: bool, chunk_size: int | None) -> UserFunction:
    def finish(call: Pullback) -> Tree:
        blocks = call.jacobian(chunk_size=chunk_size, forward=name == "jacfwd")
        # The outputs' containers go around the variables'.
        tree = rebuilt(call.result, [_by_argument(call, argnums, row) for row in blocks])
        return (tree, call.aux) if has_aux else tree

    return _transform(name, func, argnums, has_aux, finish)


def jacrev(
    func: UserFunction, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> UserFunction:
    """Turn a function into the function that computes its Jacobian, by one batched backward pass.

    Args:
        func: It returns a tensor, or tuples, lists and dicts of tensors.
        argnums: The position of the argument to differentiate with respect to, or a tuple of positions.
        has_aux: Whether `func` returns a pair `(output, aux)`, of which only the output is differentiated.
        chunk_size: Compute only this many rows at a time, to save memory.

    Returns:
        A function that returns the Jacobian, of shape `output.shape + input.shape`, or with `has_aux` the pair
        `(jacobian, aux)`.

    Example:
        >>> mg.func.jacrev(lambda x: x * x)(mg.tensor([1.0, 3.0])).tolist()
        [[2.0, 0.0], [0.0, 6.0]]
    """
    return _jacobian("jacrev", func, argnums, has_aux, chunk_size)


def jacfwd(
    func: UserFunction, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> UserFunction:
    """Like `jacrev`, but in forward mode, which is cheaper if there are fewer inputs than outputs.

    The function runs once, so all columns see the same random numbers, and `randomness` changes nothing.
    """
    return _jacobian("jacfwd", func, argnums, has_aux, chunk_size=None)


def hessian(func: UserFunction, argnums: Argnums = 0) -> UserFunction:
    """Turn a scalar function into the function that computes its Hessian, of shape `input.shape + input.shape`.

    `argnums` chooses the arguments, as in `grad`.
    """
    return jacrev(jacrev(func, argnums), argnums)


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Tensor] | Sequence[Mapping[str, Tensor]],
    args: Tree = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Tree:
    """Call a module with other tensors in place of its parameters and buffers.

    Args:
        module: It is unchanged afterwards.
        parameter_and_buffer_dicts: The replacements by their dotted names, in one dict or a sequence of dicts.
        args: The module's argument, or a tuple of them.
        kwargs: Its keyword arguments.
        tie_weights: Replace a tied weight under all its names.
        strict: Require a replacement for every parameter and buffer.

    Returns:
        The module's output.

    Example:
        >>> layer = nn.Linear(2, 1, bias=False)
        >>> mg.func.functional_call(layer, {"weight": mg.tensor([[1.0, 10.0]])}, mg.ones(2))
        tensor([11.])
    """
    dicts = (
        [parameter_and_buffer_dicts] if isinstance(parameter_and_buffer_dicts, Mapping) else parameter_and_buffer_dicts
    )
    given = {name: x for each in dicts for name, x in each.items()}
    if len(given) < sum(map(len, dicts)):
        raise ValueError("functional_call: a name is in more than one of the dicts")
    modules = dict(module.named_modules(remove_duplicate=False))
    own = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    places = {name: (modules.get(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in (*own, *given)}
    if unknown := [name for name, (owner, key) in places.items() if owner is None or key not in vars(owner)]:
        raise ValueError(f"functional_call: {type(module).__name__} has no parameter or buffer named {unknown}")
    if tie_weights:
        replaced = {id(own[name]): x for name, x in given.items() if name in own}
        if clashes := [name for name, x in given.items() if name in own and replaced[id(own[name])] is not x]:
            raise ValueError(f"functional_call: {clashes[0]} is tied to another name, which gets a different tensor")
        given |= {name: replaced[id(x)] for name, x in own.items() if id(x) in replaced}
    if strict and (missing := sorted(own.keys() ^ given.keys())):
        raise ValueError(f"functional_call: with strict=True the names must be the module's, but {missing} differ")
    tables, keys = [vars(places[name][0]) for name in given], [places[name][1] for name in given]
    before = {name: table[key] for name, table, key in zip(given, tables, keys)}
    parameters = {id(x): _as_parameter(x) for name, x in given.items() if isinstance(before[name], Parameter)}
    placed = {name: parameters.get(id(x), x) for name, x in given.items()}
    reads, restores = map(dict.get, tables, keys), map(dict.__setitem__, tables, keys, before.values())
    try:
        for table, key, x in zip(tables, keys, placed.values()):
            table[key] = x
        return module(*(args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    finally:
        found, _ = [*reads], [*restores]  # unlike a loop, these leave Ctrl-C no moment
        for name, now in zip(given, found):
            for each in dicts if now is not placed[name] and now is not before[name] else ():  # `forward` assigned it
                if isinstance(each, dict) and name in each:
                    each[name] = now


def _as_parameter(x: Tensor) -> Tensor:
    """The same tensor in the class by which `parameters()` finds it."""
    if not isinstance(x, Tensor) or isinstance(x, Parameter):
        return x
    alias = x._alias(x._current_edge())
    alias.__class__, alias._origin = Parameter, Origin(x, None, x._memory.history)
    return alias


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Stack the state of several modules of one class, to run them as an ensemble with `vmap`.

    It returns two dicts by name, the parameters and the buffers. Each tensor has a new first dimension for the modules.
    """
    if not models or len({(type(model), model.training) for model in models}) > 1:
        raise ValueError("stack_module_state: expected at least one module, all of one class and training mode")

    def stacked(members: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        return {
            name: stack([each[name].detach() for each in members]).requires_grad_(x.requires_grad)
            for name, x in members[0].items()
        }

    return stacked([dict(each.named_parameters()) for each in models]), stacked(
        [dict(each.named_buffers()) for each in models]
    )
