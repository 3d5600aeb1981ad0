"""Attention as a function."""

import math
from typing import Any

from ...ops.attention import Attention, stacked
from ...ops.layers import draw_dropout
from ...ops.matmul import autocasted, check_same_dtype
from ...runtime.checks import DTypeError, ShapeError, broadcast
from ...runtime.dtypes import FLOATS, bool_
from ...tensors.tensor import Tensor

_NAME = "scaled_dot_product_attention"


def prepared(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None) -> tuple[list[Any], float]:
    """The checked operands as the op takes them, and the scale."""
    operands = autocasted(q, k, v)
    check_same_dtype(name, *operands)
    if q.dtype not in FLOATS:
        raise DTypeError(f"{name}: expected floating-point operands, got {q.dtype}")
    if min(x.ndim for x in operands) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(f"{name}: query {q.shape}, key {k.shape} and value {v.shape} do not fit")
    batch = broadcast(f"{name} (batch axes)", *(x.shape[:-2] for x in operands))
    expanded = [x if x.shape[:-2] == batch else x.expand(*batch, -1, -1) for x in stacked(operands, causal)]
    return expanded, 1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else float(scale)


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
    args, scale = prepared(_NAME, query, key, value, causal, scale)
    scores = (*args[0].shape[:-1], key.shape[-2])
    if mask is not None and mask.dtype not in FLOATS | {bool_}:
        raise DTypeError(f"{_NAME}: the mask must be bool or floating-point, not {mask.dtype}; use .bool()")
    if mask is not None and broadcast(f"{_NAME} (mask and scores)", mask.shape, scores) != scores:
        raise ShapeError(f"{_NAME}: a mask of shape {mask.shape} does not fit scores of shape {scores}")
    drawn = draw_dropout(_NAME, dropout_p)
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
    """Compute softmax(query · keyᵀ · scale + mask) · value, for L queries and S keys.

    Args:
        query: Shape (..., heads, L, E).
        key: Shape (..., heads, S, E).
        value: Shape (..., heads, S, Ev).
        attn_mask: Broadcasts to (..., heads, L, S). A bool mask is True where a query may attend, and a float mask is
            added to the scores.
        dropout_p: The dropout probability of the attention weights. Pass 0 for evaluation.
        is_causal: Query i attends only to keys 0 to i.
        scale: By default 1 / √E.
        enable_gqa: Allow fewer key and value heads, each shared by a group of query heads.

    Returns:
        A tensor of shape (..., heads, L, Ev). A query that may attend to no key gets zeros.

    Example:
        >>> q = k = mg.zeros(1, 1, 2, 4)
        >>> v = mg.tensor([2.0, 4.0]).view(1, 1, 2, 1)
        >>> F.scaled_dot_product_attention(q, k, v, is_causal=True).flatten()
        tensor([2., 3.])
    """
    if not enable_gqa or query.shape[-3:-2] == key.shape[-3:-2] == value.shape[-3:-2]:
        return attend(query, key, value, attn_mask, dropout_p, is_causal, scale)[0]
    heads = [x.shape[-3] if x.ndim > 2 else 0 for x in (query, key, value)]
    if 0 in heads or heads[0] % heads[1] or heads[0] % heads[2]:
        raise ShapeError(
            f"{_NAME}: with enable_gqa the heads (axis -3) of key {key.shape} and value "
            f"{value.shape} must divide those of query {query.shape}"
        )
    groups = math.lcm(*heads[1:])
    key, value = (x if n == groups else x.repeat_interleave(groups // n, -3) for x, n in zip((key, value), heads[1:]))
    if query.shape[-2] == 1 and not is_causal and (attn_mask is None or math.prod(attn_mask.shape[-3:-1]) == 1):
        # In decoding, the heads of a group are so many queries of one head, whose cache is then read once.
        rows = query.reshape(*query.shape[:-3], groups, heads[0] // groups, query.shape[-1])
        out = attend(rows, key, value, attn_mask, dropout_p, False, scale)[0]
        return out.reshape(*out.shape[:-3], heads[0], 1, out.shape[-1])
    # A group gets an axis of its own, along which its key and value are broadcast and not copied.
    if attn_mask is not None and attn_mask.ndim > 2:
        if attn_mask.shape[-3] not in (1, heads[0]):
            raise ShapeError(f"{_NAME}: a mask of shape {attn_mask.shape} does not fit {heads[0]} heads")
        attn_mask = attn_mask.unflatten(-3, (1, 1) if attn_mask.shape[-3] == 1 else (groups, -1))
    grouped = query.unflatten(-3, (groups, -1)), key.unsqueeze(-3), value.unsqueeze(-3)
    return attend(*grouped, attn_mask, dropout_p, is_causal, scale)[0].flatten(-4, -3)
