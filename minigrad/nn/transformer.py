"""PyTorch's attention and transformer modules. In their bool masks, true means "may not look"."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar

from .._types import Settings, UserFunction
from ..formula.value import where
from ..runtime.checks import DTypeError, ShapeError
from ..runtime.devices import Device
from ..runtime.dtypes import DType, bool_, float32
from ..tensors.creation import empty, full, zeros
from ..tensors.tensor import Tensor
from . import functional as F
from . import init
from .activations import resolve_activation
from .containers import ModuleList
from .functional.attention import attend
from .layers import Dropout, LayerNorm, Linear
from .module import Module, Parameter

__all__ = [
    "MultiheadAttention", "Transformer", "TransformerDecoder", "TransformerDecoderLayer", "TransformerEncoder",
    "TransformerEncoderLayer",
]  # fmt: skip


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
    """Multi-head attention, with learned projections of the queries, keys, values and output.

    Inputs have shape (length, batch, features). See `forward` for the masks and results.

    Args:
        embed_dim: The number of features in the queries and the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The dropout probability of the attention weights.
        bias: Whether the projections have biases.
        add_bias_kv: Must be False.
        add_zero_attn: Must be False.
        kdim: The number of features in the keys, by default `embed_dim`.
        vdim: The number of features in the values, by default `embed_dim`.
        batch_first: The inputs and the output have shape (batch, length, features).

    Example:
        >>> attention = nn.MultiheadAttention(8, num_heads=2, batch_first=True)
        >>> x = mg.randn(3, 5, 8)
        >>> output, weights = attention(x, x, x)
        >>> output.shape, weights.shape
        ((3, 5, 8), (3, 5, 5))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_heads(embed_dim, num_heads)
        self.embed_dim, self.num_heads, self.dropout, self.batch_first = (embed_dim, num_heads, dropout, batch_first)
        self.head_dim, self.kdim, self.vdim = embed_dim // num_heads, kdim or embed_dim, vdim or embed_dim
        if add_bias_kv or add_zero_attn:
            raise ValueError("MultiheadAttention: add_bias_kv and add_zero_attn are not supported")

        def weight(*shape: int) -> Parameter:
            return Parameter(init.xavier_uniform_(empty(shape, device=device, dtype=dtype)))

        self.in_proj_weight = weight(3 * embed_dim, embed_dim) if self.kdim == self.vdim == embed_dim else None
        if self.in_proj_weight is None:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                weight(embed_dim, width) for width in (embed_dim, self.kdim, self.vdim)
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
        """Attend from L queries to S keys. A bool mask is True where attention is forbidden; a float mask is added.

        Args:
            query: Shape (L, batch, embed_dim). With `batch_first`, the batch comes first in all three inputs.
            key: Shape (S, batch, kdim).
            value: Shape (S, batch, vdim).
            key_padding_mask: Shape (batch, S).
            need_weights: False is faster and needs far less memory.
            attn_mask: Shape (L, S) or (batch · num_heads, L, S).
            average_attn_weights: Average the returned weights over the heads.
            is_causal: Hide later keys from each query.

        Returns:
            The output, in the shape of `query`, and the attention weights or None. The weights have shape (batch, L,
            S), or (batch, num_heads, L, S) if they are not averaged.
        """
        packed = self.in_proj_weight
        if query is key is value and packed is not None:
            projected = F.linear(query, packed, self.in_proj_bias).chunk(3, -1)
        else:
            biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
            parts = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight) if packed is None else packed.chunk(3)
            projected = tuple(map(F.linear, (query, key, value), parts, biases))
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


class _Layer(Module):
    _attentions: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | UserFunction = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        options: Settings = {"batch_first": batch_first, "device": device, "dtype": dtype}
        for name in self._attentions:
            self.add_module(name, MultiheadAttention(d_model, nhead, dropout, bias, **options))
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        for block in range(1, len(self._attentions) + 2):
            self.add_module(f"norm{block}", LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype))
            self.add_module(f"dropout{block}", Dropout(dropout))
        self.norm_first, self.activation = norm_first, resolve_activation(activation)

    def _sa_block(self, x: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool = False) -> Tensor:
        return self.dropout1(self.self_attn(x, x, x, padding, False, mask, is_causal=is_causal)[0])

    def _ff_block(self, x: Tensor) -> Tensor:
        dropout = getattr(self, f"dropout{len(self._attentions) + 1}")
        return dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))

    def _residual(self, x: Tensor, norm: Module, block: Callable[..., Tensor], *args: object) -> Tensor:
        return x + block(norm(x), *args) if self.norm_first else norm(x + block(x, *args))


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward block, each with dropout, a residual connection and LayerNorm.

    The input and the output have shape (length, batch, d_model). Masks are as in `MultiheadAttention.forward`.

    Args:
        d_model: The number of features.
        nhead: The number of attention heads, which must divide `d_model`.
        dim_feedforward: The hidden size of the feed-forward block.
        dropout: The dropout probability.
        activation: A function, or a name such as "relu" or "gelu".
        layer_norm_eps: The `eps` of both norms.
        batch_first: The input and the output have shape (batch, length, d_model).
        norm_first: Normalise before each block, instead of after its residual connection.
        bias: Whether the linear layers and norms have biases.

    Example:
        >>> layer = nn.TransformerEncoderLayer(8, nhead=2, dim_feedforward=16, batch_first=True)
        >>> layer(mg.randn(3, 5, 8)).shape
        (3, 5, 8)
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        x = self._residual(src, self.norm1, self._sa_block, src_mask, src_key_padding_mask, is_causal)
        return self._residual(x, self.norm2, self._ff_block)


class TransformerDecoderLayer(_Layer):
    """An encoder layer with attention to the encoder's output, `memory`, between its two blocks."""

    _attentions = "self_attn", "multihead_attn"

    def _mha_block(
        self, x: Tensor, memory: Tensor, mask: Tensor | None, padding: Tensor | None, is_causal: bool = False
    ) -> Tensor:
        return self.dropout2(self.multihead_attn(x, memory, memory, padding, False, mask, is_causal=is_causal)[0])

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._residual(tgt, self.norm1, self._sa_block, tgt_mask, tgt_key_padding_mask, bool(tgt_is_causal))
        x = self._residual(
            x, self.norm2, self._mha_block, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        return self._residual(x, self.norm3, self._ff_block)


class TransformerEncoder(Module):
    """`num_layers` copies of an encoder layer, then `norm` if there is one."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        """The last two arguments only permit a shortcut that this never takes."""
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


class TransformerDecoder(Module):
    """`num_layers` copies of a decoder layer, then `norm` if there is one. It is called as the layer is."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__()
        self.layers = ModuleList(copy.deepcopy(decoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def forward(self, tgt: Tensor, memory: Tensor, *masks: Any, **named: Any) -> Tensor:
        for layer in self.layers:
            tgt = layer(tgt, memory, *masks, **named)
        return tgt if self.norm is None else self.norm(tgt)


class Transformer(Module):
    """An encoder and a decoder, each ending in LayerNorm."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | UserFunction = F.relu,
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Device = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        block = d_model, nhead, dim_feedforward, dropout, activation, layer_norm_eps, batch_first, norm_first

        def stack(whole: type[Any], layer: type[_Layer], count: int) -> Module:
            norm = LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
            return whole(layer(*block, bias, device, dtype), count, norm)

        self.encoder = custom_encoder or stack(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        self.decoder = custom_decoder or stack(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        if src.ndim == 3 and src.size(1 - self.batch_first) != tgt.size(1 - self.batch_first):
            raise ShapeError(f"Transformer: the batches of {src.shape} and {tgt.shape} differ; is batch_first right?")
        memory = self.encoder(src, src_mask, src_key_padding_mask, src_is_causal)
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: Device = None, dtype: DType | None = None) -> Tensor:
        """The mask that hides later tokens: -inf above the diagonal, and zeros elsewhere."""
        return full((sz, sz), -math.inf, dtype=float32 if dtype is None else dtype, device=device).triu(1)
