"""The layers as functions."""

from collections.abc import Sequence

from ...engine.op import apply
from ...formula.primitives import Primitive
from ...formula.value import where
from ...ops import layers
from ...ops.checks import CheckRange
from ...ops.fused import Fused, primitive_op
from ...ops.gathers import AddAt, Take
from ...ops.inplace import edit
from ...ops.layers import draw_dropout
from ...ops.matmul import LINEAR, autocasted
from ...runtime.checks import DTypeError, ShapeError
from ...runtime.dtypes import INTEGERS, compute_dtype, finfo, float32
from ...tensors.creation import arange
from ...tensors.tensor import Tensor

__all__ = ["dropout", "embedding", "layer_norm", "linear", "one_hot", "rms_norm"]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input · weightᵀ + bias."""
    if weight.ndim == 1:
        return linear(input, weight[None], None if bias is None else bias.reshape(-1)).squeeze(-1)
    return apply(LINEAR, autocasted(input, weight) if bias is None else autocasted(input, weight, bias))


_gradient_over = primitive_op(Primitive("gradient_over", lambda g, out, x, n: [g / n], body=lambda x, n: x, covers=1))


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Look up the rows of `weight` at the indices in `input`. The other arguments are those of `nn.Embedding`."""
    if sparse:
        raise ValueError("embedding: there are no sparse gradients; pass sparse=False")
    if weight.ndim != 2:
        raise ShapeError(f"embedding: the weight must be a matrix, got shape {weight.shape}")
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {len(weight)} rows")
    take = Take((0,), "embedding", None if padding_idx is None else padding_idx % len(weight))
    if max_norm is not None:
        rows = take(weight.detach(), input)
        norms = rows._wide().norm(norm_type, -1, keepdim=True)
        weight.detach()[input] = rows * where(norms > max_norm, max_norm / (norms + 1e-7), 1)
    rows = take(weight, input)
    if scale_grad_by_freq:
        counts = AddAt((0,), "embedding", (len(weight),))(input.new_ones(input.shape, dtype=float32), input)
        return _gradient_over(rows, counts[input].unsqueeze(-1))
    return rows


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """One-hot encode integers along a new last dimension. By default its size is the largest integer plus one."""
    if tensor.dtype not in INTEGERS:
        raise DTypeError(f"one_hot: expected integer ids, got {tensor.dtype}")
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    CheckRange("one_hot", count)(tensor)
    return (tensor.unsqueeze(-1) == arange(count, device=tensor.device)).long()


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and scale the rest by 1 / (1 - p)."""
    settings = draw_dropout("dropout", p, training)
    if settings[0] == 0:
        return input
    return edit(input, layers.dropout, *settings, 0.0) if inplace else layers.dropout(input, *settings, 0.0)


def _normalise(op: Fused, input: Tensor, normalized_shape: int | Sequence[int], *rest: Tensor | float) -> Tensor:
    shape = (normalized_shape,) if isinstance(normalized_shape, int) else tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ShapeError(f"{op.name}: input of shape {input.shape} does not end in {shape}")
    for parameter in rest:
        if isinstance(parameter, Tensor) and parameter.shape != shape:
            raise ShapeError(f"{op.name}: a weight or bias of shape {parameter.shape} is not {shape}")
    if len(shape) == 1:
        return op(input, *rest)
    flat = [x.flatten(-len(shape)) if isinstance(x, Tensor) else x for x in (input, *rest)]
    return op(*flat).reshape(input.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise the trailing axes to mean 0 and variance 1, then scale and shift."""
    affine = 1.0 if weight is None else weight, 0.0 if bias is None else bias
    return _normalise(layers.layer_norm, input, normalized_shape, *affine, float(eps))


def rms_norm(
    input: Tensor, normalized_shape: int | Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """Divide the trailing axes by their root mean square, then scale. `eps` defaults to the machine epsilon."""
    eps = finfo(compute_dtype(input.dtype)).eps if eps is None else eps
    return _normalise(layers.rms_norm, input, normalized_shape, 1.0 if weight is None else weight, float(eps))
