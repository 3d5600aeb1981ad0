"""PyTorch's attention and encoder modules. In their bool masks, true means "may not look"."""

import copy
import math
from collections.abc import Callable
from typing import Any

from ..backend.checks import DTypeError, ShapeError
from ..backend.dtypes import bool_
from ..core.creation import empty, zeros
from ..core.tensor import Tensor
from ..formula.value import where
from . import functional as F
from . import init
from .activations import resolve_activation
from .containers import ModuleList
from .functional.attention import attend
from .layers import Dropout, LayerNorm, Linear
from .module import Module, Parameter

__all__ = ["MultiheadAttention", "TransformerEncoder", "TransformerEncoderLayer"]


def check_heads(width: int, heads: int) -> None:
    """Refuse a width that the heads cannot share."""
    if heads < 1 or width % heads:
        raise ValueError(f"a width of {width} cannot be divided among {heads} attention heads")


def split_heads(x: Tensor, heads: int) -> Tensor:
    """(..., tokens, width) as (..., heads, tokens, width / heads)."""
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).transpose(-2, -3)


def merge_heads(x: Tensor) -> Tensor:
    """The inverse of `split_heads`."""
    return x.transpose(-2, -3).flatten(-2)


def _additive(mask: Tensor) -> Tensor:
    if mask.dtype != bool_ and not mask.is_floating_point():
        raise DTypeError(f"MultiheadAttention: a mask must be bool or floating-point, not {mask.dtype}")
    return where(mask, -math.inf, 0.0) if mask.dtype == bool_ else mask


class MultiheadAttention(Module):
    """Attention with several heads over (tokens, batch, width), or with `batch_first` (batch, tokens, width)."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        check_heads(embed_dim, num_heads)
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = (embed_dim, num_heads, dropout, batch_first)
        self.in_proj_weight = Parameter(
            init.xavier_uniform_(empty(3 * embed_dim, embed_dim, device=device, dtype=dtype))
        )
        self.in_proj_bias = Parameter(zeros(3 * embed_dim, device=device, dtype=dtype)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the attention weights. `need_weights=False` is faster and needs far less memory."""
        if query is key is value:
            projected = F.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
            projected = tuple(map(F.linear, (query, key, value), self.in_proj_weight.chunk(3), biases))
        swapped = query.ndim == 3 and not self.batch_first
        q, k, v = (split_heads(x.transpose(0, 1) if swapped else x, self.num_heads) for x in projected)
        mask = None if attn_mask is None else _additive(attn_mask)
        if mask is not None and mask.ndim == 3:
            mask = mask.reshape(*q.shape[:-2], *mask.shape[1:])
        if key_padding_mask is not None:
            if key_padding_mask.shape != (expected := (*k.shape[:-3], k.shape[-2])):
                raise ShapeError(f"MultiheadAttention: key_padding_mask is {key_padding_mask.shape}, not {expected}")
            padding = _additive(key_padding_mask)[..., None, None, :]
            mask = padding if mask is None else mask + padding
        dropout = self.dropout if self.training else 0.0
        context, weights = attend(q, k, v, mask, dropout, is_causal, need_weights=need_weights)
        merged = merge_heads(context)
        result = self.out_proj(merged.transpose(0, 1) if swapped else merged)
        if not need_weights:
            return result, None
        return result, weights.mean(-3) if average_attn_weights else weights


class TransformerEncoderLayer(Module):
    """Self-attention and a feed-forward block, each with dropout, a residual and LayerNorm."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[..., Any] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
        )
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.norm_first, self.activation = norm_first, resolve_activation(activation)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attention(x: Tensor) -> Tensor:
            return self.dropout1(self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0])

        def feed_forward(x: Tensor) -> Tensor:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        for block, norm in ((attention, self.norm1), (feed_forward, self.norm2)):
            src = src + block(norm(src)) if self.norm_first else norm(src + block(src))
        return src


class TransformerEncoder(Module):
    """`num_layers` copies of an encoder layer, then `norm` if there is one."""

    def __init__(self, encoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__()
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, bool(is_causal))
        return src if self.norm is None else self.norm(src)
