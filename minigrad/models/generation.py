"""Predicting the next token, and generating text with that."""

import dataclasses
import warnings
from collections.abc import Iterator
from types import SimpleNamespace

from .._types import Settings
from ..nn import Linear
from ..runtime.checks import ShapeError
from ..tensors.creation import multinomial
from ..tensors.functions import cat, stack
from ..tensors.grad_mode import no_grad
from ..tensors.tensor import Tensor
from .blocks import ModelOutput, check_ids
from .config import check_type
from .decoder import Cache, DecoderConfig
from .tasks import Task

# transformers' other settings pass where they change no token: with any value, or with the one given here.
_HARMLESS = {"bos_token_id", "use_cache", "cache_implementation", "transformers_version", "_from_model_config"}
_NEUTRAL = dict.fromkeys(("num_beams", "num_return_sequences", "repetition_penalty", "length_penalty", "typical_p"), 1)


@dataclasses.dataclass
class _Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None


class CausalLM(Task):
    """Scores each word as the next one. `labels` are the input's own ids, which the loss shifts."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self._initialize([self.lm_head])
        self._tie()
        #: The model's own defaults for `generate`, as in its generation_config.json.
        self.generation_config = SimpleNamespace()

    def _logits(self, encoded: ModelOutput) -> Tensor:
        return self.lm_head(encoded.last_hidden_state)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super()._loss(logits.float(), cat([labels[..., 1:], labels.new_full((len(labels), 1), -100)], -1))

    def generate(self, input_ids: Tensor, *, attention_mask: Tensor | None = None, **settings: object) -> Tensor:
        """`input_ids`, padded on the left, with new tokens after them. A row that ends early is padded.

        The settings are transformers' `max_new_tokens`, `max_length`, `do_sample`, `temperature`, `top_k`, `top_p`,
        `eos_token_id` and `pad_token_id`.
        """
        steps = self.stream(input_ids, attention_mask=attention_mask, **settings)
        return cat([input_ids, stack(list(steps), 1)], 1)

    def stream(
        self, input_ids: Tensor, *, attention_mask: Tensor | None = None, **settings: object
    ) -> Iterator[Tensor]:
        """What `generate` adds, one step at a time: each is a tensor with a token for each row."""
        check_ids(input_ids)
        stored = {"eos_token_id": self.config.eos_token_id, "pad_token_id": self.config.pad_token_id}
        chosen = _checked(stored | vars(self.generation_config) | settings)
        if not chosen.do_sample and any(settings.get(name) for name in ("temperature", "top_k", "top_p")):
            warnings.warn("temperature, top_k and top_p have no effect without do_sample=True", stacklevel=3)
        length, most = input_ids.shape[1], self.config._most_tokens
        total = length + chosen.max_new_tokens if chosen.max_new_tokens else chosen.max_length or min(length + 20, most)
        if not length < total <= most:
            raise ValueError(f"cannot go from {length} tokens to {total}; the model's context length is {most}")
        pad, ends = chosen.pad_token_id, chosen.eos_token_id
        ends = [ends] if isinstance(ends, int) else ends or []
        if attention_mask is None:  # as in transformers, the padding shows unless its id also ends a text
            attention_mask = input_ids != (-1 if pad is None or pad in ends else pad)
        if attention_mask.shape != input_ids.shape:
            raise ShapeError(f"attention_mask has shape {attention_mask.shape}, but input_ids has {input_ids.shape}")
        if not attention_mask[:, -1].all():
            raise ValueError("a row ends in padding, which the model would continue; pad on the left")
        mask = cat([attention_mask.bool(), attention_mask.new_ones(len(input_ids), total - length).bool()], 1)
        return self._steps(input_ids, mask, chosen, ends)

    @no_grad()
    def _steps(self, tokens: Tensor, mask: Tensor, chosen: _Settings, ends: list[int]) -> Iterator[Tensor]:
        cache, ended = Cache(mask.shape[1]), mask.new_zeros(len(mask))
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        while (stop := cache.length + tokens.shape[1]) < cache.capacity and not (ends and ended.all()):
            hidden = self.base_model(tokens, mask, positions[:, cache.length : stop], _cache=cache).last_hidden_state
            best = _choose(self.lm_head(hidden[:, -1]).float(), chosen)
            if ends:
                best = best.masked_fill(ended, ends[0] if chosen.pad_token_id is None else chosen.pad_token_id)
                ended = ended | stack([best == end for end in ends]).any(0)
            cache.length, tokens = stop, best.clamp(min=0)[:, None]  # the id for padding may be -1
            yield best


def _checked(settings: Settings) -> _Settings:
    chosen, kinds = _Settings(), _Settings.__annotations__
    for name, value in settings.items():
        if value is None or name in _HARMLESS:
            continue
        if name in kinds:
            check_type(name, kinds[name], value)
            setattr(chosen, name, value)
        elif not isinstance(value, int | float) or value != _NEUTRAL.get(name, 0):
            raise ValueError(f"generate does not implement {name}={value!r}; pass {name}=None to do without")
    if chosen.do_sample and (chosen.temperature == 0 or chosen.top_p > 1):
        raise ValueError(f"sampling needs temperature > 0 and top_p from 0 to 1: {chosen}")
    return chosen


def _choose(logits: Tensor, chosen: _Settings) -> Tensor:
    """A token for each row of logits."""
    if not chosen.do_sample:
        return logits.argmax(-1)
    best, tokens = logits.topk(min(chosen.top_k or logits.shape[1], logits.shape[1]))
    shares = (best / chosen.temperature).softmax(-1)
    if chosen.top_p < 1:  # the likeliest tokens stay until together they reach it
        shares = shares.masked_fill(shares.cumsum(-1) - shares > chosen.top_p, 0)
    return tokens.gather(1, multinomial(shares, 1))[:, 0]
