"""`grad` and `backward` for several tensors at once."""

from collections.abc import Iterable
from typing import Any

from ..engine.mode import CROSSES_STEP, python_step
from ..tape import accumulate, edge_of, gradients
from ..tensors.tensor import Tensor

Tensors = Tensor | Iterable[Tensor]


def as_tuple(tensors: Any) -> tuple[Any, ...]:
    """One tensor or several, as a tuple."""
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


@python_step(CROSSES_STEP)
def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    allow_unused: bool = False,
    materialize_grads: bool = False,
    is_grads_batched: bool = False,
) -> tuple[Any, ...]:
    """Compute the gradients of `outputs` with respect to `inputs`, without changing any `.grad`.

    Args:
        outputs: A tensor, or several whose gradients are summed.
        inputs: A tensor that requires grad, or several.
        grad_outputs: The upstream gradient of each output, in its shape. An output with one element needs none.
        retain_graph: Keep the saved tensors, so that backward can run again. By default the same as `create_graph`.
        create_graph: Record the backward pass too, for higher derivatives.
        allow_unused: Return None for an input that the outputs do not depend on, instead of raising an error.
        materialize_grads: Return zeros for such an input.
        is_grads_batched: `grad_outputs` and the results have an extra first dimension, a batch.

    Returns:
        A tuple with a gradient for each input, in that input's shape.

    Example:
        >>> x = mg.tensor(2.0, requires_grad=True)
        >>> (slope,) = mg.autograd.grad(x**3, x, create_graph=True)
        >>> (curvature,) = mg.autograd.grad(slope, x)
        >>> slope.item(), curvature.item()
        (12.0, 12.0)
    """
    outputs, inputs = as_tuple(outputs), as_tuple(inputs)
    seeds = [None] * len(outputs) if grad_outputs is None else as_tuple(grad_outputs)
    if is_grads_batched:
        from .vmap import vmap  # most programs never need it

        def one(*seeds: Tensor) -> dict[int, Tensor]:
            options = {"allow_unused": allow_unused, "materialize_grads": materialize_grads}
            found = grad(outputs, inputs, seeds, retain_graph, create_graph, **options)
            return {index: x for index, x in enumerate(found) if x is not None}

        return tuple(map(vmap(one)(*seeds).get, range(len(inputs))))
    targets = [edge_of(f"grad: input {index}", x) for index, x in enumerate(inputs)]
    found = gradients(outputs, seeds, targets, retain_graph, create_graph)
    for index, (edge, x) in enumerate(zip(targets, inputs)):
        if edge not in found and materialize_grads:
            found[edge] = x.new_zeros(x.shape)
        elif edge not in found and not allow_unused:
            raise RuntimeError(f"grad: the outputs do not depend on input {index}; pass allow_unused=True")
    return tuple(found.get(edge) for edge in targets)


def backward(
    tensors: Tensors,
    grad_tensors: Tensor | Iterable[Tensor | None] | None = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """`Tensor.backward` for several tensors in one backward pass."""
    tensors = as_tuple(tensors)
    seeds = [None] * len(tensors) if grad_tensors is None else as_tuple(grad_tensors)
    accumulate(tensors, seeds, retain_graph, create_graph, None if inputs is None else as_tuple(inputs))
