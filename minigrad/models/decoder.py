"""What decoders share: attention to earlier tokens only, and the cache of their keys and values."""

import dataclasses
from typing import ClassVar

from ..nn import Module
from ..nn import functional as F
from ..nn.transformer import merge_heads
from ..runtime.checks import ShapeError
from ..tensors.creation import arange
from ..tensors.functions import cat
from ..tensors.grad_mode import is_grad_enabled
from ..tensors.tensor import Tensor
from .blocks import Cache, ModelOutput, default_positions, embed, run_layers
from .config import Config
from .pretrained import Pretrained


@dataclasses.dataclass(kw_only=True)
class DecoderConfig(Config):
    """The settings that all decoders have."""

    _fixed: ClassVar = {**Config._fixed, "is_causal": True, "sliding_window": False}

    pad_token_id: int | None = None


class CausalAttention:
    """The attention of one forward pass, which all its layers call."""

    def __init__(self, x: Tensor, attention_mask: Tensor | None, cache: Cache | None) -> None:
        self.past, self.start = ((), 0) if cache is None else (cache.layers, cache.length)
        self.present: list[tuple[Tensor, ...]] | None = None if cache is None else []
        self.mask, self.stop = None, self.start + x.shape[1]
        # The cache grows by 32 tokens at a time, so that successive tokens have like shapes and share their plans.
        self.spare = -self.stop % 32 if self.start else 0
        if attention_mask is not None and attention_mask.shape != (shape := (len(x), self.stop)):
            raise ShapeError(f"attention_mask has shape {attention_mask.shape}, but the tokens so far have {shape}")
        if self.start or attention_mask is not None:
            keys = arange(self.stop + self.spare, device=x.device)
            real = True if attention_mask is None else F.pad(attention_mask, (0, self.spare)).bool()[:, None, None]
            self.mask = (keys <= keys[self.start : self.stop, None]) & real

    def __call__(self, layer: Module, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """The operands are (batch, heads, tokens, width); groups of query heads may share a key and a value."""
        if self.present is not None:
            if self.start:
                if len(self.present) == len(self.past):
                    raise ValueError(f"past_key_values has {len(self.past)} layers, but the model runs more")
                key, value = map(self._extended, self.past[len(self.present)], (key, value))
            self.present.append((key, value))
        settings = self.mask, dropout if layer.training else 0.0, self.mask is None
        return merge_heads(F.scaled_dot_product_attention(query, key, value, *settings, enable_gqa=True))

    def _extended(self, old: Tensor, new: Tensor) -> Tensor:
        if is_grad_enabled() or old.requires_grad or old.shape[2] < self.stop:  # backward may need the old as it is
            return F.pad(cat([old[:, :, : self.start], new], 2), (0, 0, 0, self.spare))
        old[:, :, self.start : self.stop] = new
        return old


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
        past_key_values: Cache | None = None,
        use_cache: bool | None = None,
    ) -> ModelOutput:
        """The inputs are (batch, tokens). `attention_mask` is 0 at padding, and also covers `past_key_values`.

        That cache is extended in place and returned. `use_cache` starts a new one, and is on except in training steps.
        """
        x, cache = embed(self.get_input_embeddings(), input_ids, inputs_embeds), past_key_values
        if not isinstance(cache, Cache | None):
            raise TypeError(f"past_key_values must be what a model returned, not a {type(cache).__name__}")
        if cache is None and (not (self.training and is_grad_enabled()) if use_cache is None else use_cache):
            cache = Cache()
        attend, most = CausalAttention(x, attention_mask, cache), self.config._most_tokens
        positions = default_positions(x, most, attend.start) if position_ids is None else position_ids
        x, layers, args, norm = self._parts(x, positions)
        output = run_layers(layers, x, attend, *args, keep=output_hidden_states)
        x, states = norm(output.last_hidden_state), output.hidden_states
        if cache is not None:  # only now, so that a pass that fails leaves it as it was
            if len(present := tuple(attend.present or ())) < len(cache.layers):
                raise ValueError(f"past_key_values has {len(cache.layers)} layers, but the model ran {len(present)}")
            cache.layers, cache.length = present, attend.stop
        return ModelOutput(last_hidden_state=x, hidden_states=states and (*states[:-1], x), past_key_values=cache)
