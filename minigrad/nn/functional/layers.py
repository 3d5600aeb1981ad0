"""The layers as functions."""

import math
from collections.abc import Sequence
from typing import Any

from ...backend.checks import DTypeError, ShapeError, broadcast
from ...backend.dtypes import FLOATS, INTEGERS, bool_, compute_dtype, finfo
from ...core.creation import arange
from ...core.tensor import Tensor
from ...ops import layers
from ...ops.attention import Attention
from ...ops.fused import Fused
from ...ops.indexing import CheckRange, Take
from ...ops.inplace import edit
from ...ops.layers import draw_dropout
from ...ops.matmul import LINEAR, autocasted, check_same_dtype
from ...ops.op import apply


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input · weightᵀ + bias."""
    if len(weight.shape) == 1:
        return linear(input, weight[None], None if bias is None else bias.reshape(-1)).squeeze(-1)
    return apply(LINEAR, autocasted(input, weight) if bias is None else autocasted(input, weight, bias))


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` that the ids in `input` name. The row `padding_idx` gets no gradient."""
    if weight.ndim != 2:
        raise ShapeError(f"embedding: the weight must be a matrix, got shape {weight.shape}")
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {len(weight)} rows")
    return Take((0,), "embedding", None if padding_idx is None else padding_idx % len(weight))(weight, input)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last axis with 1 at each id. By default it is as long as the largest id needs."""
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


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`."""
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    scale: float | None = None,
    need_weights: bool = False,
) -> tuple[Tensor, Any]:
    """Attention's result, and its weights if they are needed."""
    name = "scaled_dot_product_attention"
    operands = query, key, value = autocasted(query, key, value)
    check_same_dtype(name, *operands)
    if query.dtype not in FLOATS:
        raise DTypeError(f"{name}: expected floating-point operands, got {query.dtype}")
    if min(x.ndim for x in operands) < 2 or query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ShapeError(f"{name}: query {query.shape}, key {key.shape} and value {value.shape} do not fit")
    batch = broadcast(f"{name} (batch axes)", *(x.shape[:-2] for x in operands))
    scores = (*batch, query.shape[-2], key.shape[-2])
    if mask is not None and mask.dtype not in FLOATS | {bool_}:
        raise DTypeError(f"{name}: the mask must be bool or floating-point, not {mask.dtype}; use .bool()")
    if mask is not None and broadcast(f"{name} (mask and scores)", mask.shape, scores) != scores:
        raise ShapeError(f"{name}: a mask of shape {mask.shape} does not fit scores of shape {scores}")
    args: list[Any] = [x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in operands]
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)
    drawn = draw_dropout(name, dropout_p)
    op = Attention(bool(causal), drops=drawn[0] > 0)
    args += [True if mask is None else mask, scale, *drawn]
    if need_weights or (mask is not None and mask.requires_grad):
        return op.untiled(*args)
    return op(*args), None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query · keyᵀ · scale + mask) · value. A query that may see no key gets zeros.

    A bool mask is true where a query may look; a float mask is added. With `enable_gqa`, groups of query
    heads share a key and value head.
    """
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    return attend(query, key, value, attn_mask, dropout_p, is_causal, scale)[0]
