"""What decoders share: attention to earlier tokens only, and the cache of their keys and values."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import ClassVar

from ..compiler.implicit import compile_implicitly, may_replay
from ..nn import Module, ModuleList
from ..nn import functional as F
from ..nn.transformer import merge_heads
from ..runtime.checks import ShapeError
from ..runtime.dtypes import bool_
from ..tensors.creation import arange
from ..tensors.functions import cat
from ..tensors.grad_mode import is_grad_enabled
from ..tensors.tensor import Tensor
from .blocks import Cache, ModelOutput, Pairs, default_positions, embed, run_layers
from .config import Config
from .pretrained import Pretrained


@dataclasses.dataclass(kw_only=True)
class DecoderConfig(Config):
    """The settings that all decoders have."""

    _fixed: ClassVar = {**Config._fixed, "is_causal": True, "sliding_window": False}

    pad_token_id: int | None = None


class CausalAttention:
    """The attention that layers call, for the tokens from `start` on. Without a `past`, nothing is cached."""

    def __init__(self, mask: Tensor | None, past: Pairs | None, start: int) -> None:
        self.mask, self.past, self.start = mask, past, start
        self.present: list[tuple[Tensor, ...]] = []

    def __call__(self, layer: Module, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
        """The operands are (batch, heads, tokens, width); groups of query heads may share a key and a value."""
        if self.past is not None:
            if self.start:
                if len(self.present) == len(self.past):
                    raise ValueError(f"past_key_values has {len(self.past)} layers, but the model runs more")
                key, value = map(self._extended, self.past[len(self.present)], (key, value))
            self.present.append((key, value))
        settings = self.mask, dropout if layer.training else 0.0, self.mask is None
        return merge_heads(F.scaled_dot_product_attention(query, key, value, *settings, enable_gqa=True))

    def _extended(self, old: Tensor, new: Tensor) -> Tensor:
        size = _capacity(stop := self.start + new.shape[2])
        if is_grad_enabled() or old.requires_grad or old.shape[2] != size:  # backward may need the old as it is
            return F.pad(cat([old[:, :, : self.start], new], 2), (0, 0, 0, size - stop))
        old[:, :, self.start : stop] = new
        return old

    def check_finished(self) -> None:
        """Raise if a cached layer was left out."""
        if self.past is not None and len(self.present) < len(self.past):
            raise ValueError(f"past_key_values has {len(self.past)} layers, but the model ran {len(self.present)}")


def _capacity(tokens: int) -> int:
    """The size of a cache. It grows by 64 tokens or up to an eighth, so that successive tokens share their plans."""
    return tokens + -tokens % (1 << max(tokens.bit_length() - 4, 6))


def _run(
    layers: ModuleList, x: Tensor, args: list[Tensor], real: Tensor | None, cache: Cache | None, keep: bool
) -> ModelOutput:
    """The tokens of `x` through the layers. `real` is false at padding."""
    start, mask, uses = 0 if cache is None else cache.length, None, list[int]()
    stop = start + x.shape[1]
    if start or real is not None:
        keys = arange(_capacity(stop) if start else stop, device=x.device)
        mask = (keys <= keys[start:stop, None]) & (real is None or F.pad(real, (0, len(keys) - stop))[:, None, None])
    attend = CausalAttention(mask, None if cache is None else cache.layers, start)

    def counted() -> Iterator[Module]:
        for layer in layers:
            yield layer
            uses.append(len(attend.present) - sum(uses))

    output = run_layers(counted(), x, attend, *args, keep=keep)
    attend.check_finished()
    if cache is not None:  # only now, so that a pass that fails leaves it as it was
        cache.layers, cache.length, cache.uses = tuple(attend.present), stop, tuple(uses)
    return output


def _step(
    layers: ModuleList, x: Tensor, args: list[Tensor], real: Tensor | None, cache: Cache, keep: bool
) -> ModelOutput:
    """The same for one token, with ops that do not depend on its position, so that they can be replayed.

    Its keys and values go into the cache's last slot. One copy then moves those of all layers to where they belong.
    """
    start, size, block = cache.length, _capacity(cache.length + 1), cache.layers
    if not isinstance(block, Tensor) or block.shape[-2] != size:
        batch, heads, _, width = block[0][0].shape
        block = block[0][0].new_zeros(len(block), 2, batch, heads, size, width)
        for new, old in zip(chain(*block), chain(*cache.layers)):
            new[:, :, :start] = old[:, :, :start]
    real = x.new_ones(1, start + 1, dtype=bool_) if real is None else real
    mask = cat([real[:, :start], real.new_zeros(len(real), size - start - 1), real[:, start:]], 1)[:, None, None]
    output = _step_layers(layers, block, cache.uses, keep, x, mask, *args)
    block[..., start, :] = block[..., -1, :]
    cache.layers, cache.length = block, start + 1
    return output


@compile_implicitly
def _step_layers(layers: ModuleList, block: Tensor, uses: tuple[int, ...], keep: bool, *inputs: Tensor) -> ModelOutput:
    # Recording all the layers takes long. Until that pays, they replay the plan of a single one, which they can share
    # because they are passed as methods: a module would be a signature of its own.
    parts = block.flatten(0, 2).split([2 * block.shape[2] * count for count in uses])
    steps = [partial(_step_layer, layer.__call__, part, block.shape[2]) for layer, part in zip(layers, parts)]
    return run_layers(steps, *inputs, keep=keep)


@compile_implicitly
def _step_layer(
    layer: Callable[..., Tensor], part: Tensor, batch: int, x: Tensor, mask: Tensor, *args: Tensor
) -> Tensor:
    views = part.split(batch)  # keys and values in turn; one op is quicker than indexing
    x = layer(x, attend := CausalAttention(mask, tuple(zip(views[::2], views[1::2])), mask.shape[-1] - 1), *args)
    attend.check_finished()
    for old, new in zip(views, chain(*attend.present)):
        if new is not old:  # the layer has turned gradients on
            old.copy_(new)
    return x


def _can_step(layers: ModuleList, x: Tensor, cache: Cache) -> bool:
    """Whether `_step` applies. It needs all keys and values to fit one tensor."""
    if x.shape[1] != 1 or not cache.length or len(cache.uses) != len(layers) or is_grad_enabled() or not may_replay():
        return False
    return isinstance(cache.layers, Tensor) or len({(y.shape, y.dtype, y.device) for y in chain(*cache.layers)}) == 1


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
        start, real = 0 if cache is None else cache.length, None if attention_mask is None else attention_mask.bool()
        if real is not None and real.shape != (shape := (len(x), start + x.shape[1])):
            raise ShapeError(f"attention_mask has shape {real.shape}, but the tokens so far have {shape}")
        positions = default_positions(x, self.config._most_tokens, start) if position_ids is None else position_ids
        x, layers, args, norm = self._parts(x, positions)
        run: Callable[..., ModelOutput] = _step if cache and _can_step(layers, x, cache) else _run
        output = run(layers, x, [*args], real, cache, output_hidden_states)
        x, states = norm(output.last_hidden_state), output.hidden_states
        return ModelOutput(last_hidden_state=x, hidden_states=states and (*states[:-1], x), past_key_values=cache)
