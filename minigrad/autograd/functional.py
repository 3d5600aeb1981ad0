"""Whole matrices of derivatives, at the price of one backward pass for each row."""

from collections.abc import Callable
from typing import Any

from ..backend.checks import ShapeError
from ..core.functions import stack
from ..core.grad_mode import enable_grad
from ..core.tensor import Tensor
from .walks import as_tuple, grad

__all__ = ["hessian", "jacobian"]


@enable_grad()
def jacobian(func: Callable[..., Any], inputs: Any, create_graph: bool = False, strict: bool = False) -> Any:
    """The derivative of each output element by each input element, in the shape `output.shape + input.shape`.

    For a tuple of outputs or of inputs the result is a tuple; for both, `result[output][input]`.
    With `strict`, an output that does not depend on an input is an error and not zeros.
    """
    # A clone is a variable of its own, even if the same tensor is passed twice or captured by `func`.
    xs = [
        (x if create_graph and x.requires_grad else x.detach().requires_grad_()).clone()
        for x in _tensors("the inputs", inputs)
    ]
    outputs = func(*(x.clone() for x in xs))  # which `func` may edit
    blocks = [_blocks(y, xs, create_graph, strict) for y in _tensors("the outputs of func", outputs)]
    rows = [row[0] if isinstance(inputs, Tensor) else row for row in blocks]
    return rows[0] if isinstance(outputs, Tensor) else tuple(rows)


def hessian(func: Callable[..., Any], inputs: Any, create_graph: bool = False, strict: bool = False) -> Any:
    """The second derivatives of a scalar function. For a tuple of inputs, `result[i][j]` is by inputs i and j."""

    def gradient(*xs: Tensor) -> Any:
        y = func(*(x.clone() for x in xs))
        if not isinstance(y, Tensor) or y.numel() != 1:
            got = f"shape {y.shape}" if isinstance(y, Tensor) else type(y).__name__
            raise ShapeError(f"hessian: func must return a tensor of one element, not {got}")
        grads = _blocks(y.reshape(()), list(xs), True, strict)
        return grads[0] if isinstance(inputs, Tensor) else grads

    return jacobian(gradient, inputs, create_graph, strict)


def _tensors(what: str, value: Any) -> tuple[Tensor, ...]:
    if not all(isinstance(x, Tensor) for x in (value if isinstance(value, tuple) else [value])):
        raise TypeError(f"{what} must be a tensor or a tuple of tensors, not {type(value).__name__}")
    return as_tuple(value)


def _blocks(y: Tensor, xs: list[Tensor], create_graph: bool, strict: bool) -> tuple[Tensor, ...]:
    """The Jacobian of one output by each input."""
    elements = y.flatten() if y.requires_grad else ()
    rows = [grad(element, xs, None, True, create_graph, allow_unused=True) for element in elements]
    blocks = []
    for index, x in enumerate(xs):
        if rows and rows[0][index] is not None:
            blocks.append(stack([row[index] for row in rows]).reshape(y.shape + x.shape))
        elif strict and y.numel():
            raise RuntimeError(f"an output does not depend on input {index}; with strict=False its derivative is zero")
        else:
            blocks.append(x.new_zeros(y.shape + x.shape))
    return tuple(blocks)
