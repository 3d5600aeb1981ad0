"""What decoders share: attention to earlier tokens only, and the cache of their keys and values."""

import dataclasses
from typing import ClassVar

from ..nn import Module
from ..nn import functional as F
from ..nn.transformer import merge_heads
from ..runtime.checks import ShapeError
from ..tensors.creation import arange
from ..tensors.tensor import Tensor
from .blocks import ModelOutput, default_positions, embed, run_layers
from .config import Config
from .pretrained import Pretrained


@dataclasses.dataclass(kw_only=True)
class DecoderConfig(Config):
    """The settings that all decoders have."""

    _fixed: ClassVar = {**Config._fixed, "is_causal": True, "sliding_window": False}

    pad_token_id: int | None = None


@dataclasses.dataclass
class Cache:
    """Each layer's keys and values for the first `length` tokens, in tensors made once for `capacity` of them."""

    capacity: int
    length: int = 0
    stored: dict[Module, list[Tensor]] = dataclasses.field(default_factory=dict)

    def extend(self, layer: Module, visible: int, *new: Tensor) -> list[Tensor]:
        """Add a layer's new keys and values, and give the first `visible` of each."""
        if layer not in self.stored:
            self.stored[layer] = [x.new_zeros(*x.shape[:2], self.capacity, x.shape[3]) for x in new]
        for stored, x in zip(self.stored[layer], new):
            stored[:, :, self.length : self.length + x.shape[2]] = x
        return [stored[:, :, :visible] for stored in self.stored[layer]]


class CausalAttention:
    """The attention of one forward pass, which all its layers call."""

    def __init__(self, x: Tensor, attention_mask: Tensor | None, cache: Cache | None) -> None:
        self.cache, self.mask, start = cache, None, 0 if cache is None else cache.length
        if attention_mask is not None:
            if cache is None and attention_mask.shape != x.shape[:2]:
                raise ShapeError(f"attention_mask has shape {attention_mask.shape}, but the input has {x.shape[:2]}")
            # Cached keys are taken in blocks of 32, so that successive tokens have like shapes and share their plans.
            stop = start + x.shape[1]
            real = attention_mask[:, None, None, : stop + -stop % 32].bool()
            queries, keys = arange(start, stop, device=x.device), arange(real.shape[-1], device=x.device)
            self.mask = real & (keys <= queries[:, None])

    def __call__(self, layer: Module, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """The operands are (batch, heads, tokens, width); groups of query heads may share a key and a value."""
        if self.cache is not None and self.mask is not None:
            key, value = self.cache.extend(layer, self.mask.shape[-1], key, value)
        settings = self.mask, dropout if layer.training else 0.0, self.mask is None
        return merge_heads(F.scaled_dot_product_attention(query, key, value, *settings, enable_gqa=True))


class Decoder(Pretrained):
    """A family gives `_parts`: the first layer's input, the layers, their further arguments and the last norm."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool = False,
        _cache: Cache | None = None,
    ) -> ModelOutput:
        """The inputs are (batch, tokens). `attention_mask` is 0 at padding."""
        x = embed(self.get_input_embeddings(), input_ids, inputs_embeds)
        positions = default_positions(x, self.config._most_tokens) if position_ids is None else position_ids
        x, layers, args, norm = self._parts(x, positions)
        output = run_layers(layers, x, CausalAttention(x, attention_mask, _cache), *args, keep=output_hidden_states)
        x, states = norm(output.last_hidden_state), output.hidden_states
        return ModelOutput(last_hidden_state=x, hidden_states=states and (*states[:-1], x))
