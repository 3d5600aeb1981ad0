"""Predicting the next token, and generating text with that."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

from .._types import Settings
from ..nn import Linear
from ..runtime.checks import ShapeError
from ..tensors.creation import multinomial
from ..tensors.functions import cat, stack
from ..tensors.grad_mode import no_grad
from ..tensors.tensor import Tensor
from .blocks import Cache, ModelOutput, check_ids
from .config import check_type
from .decoder import DecoderConfig
from .tasks import Task

# transformers' other settings pass where they change no token: with any value, or with the one given here.
# For one that is not listed, that value is 0, False or an empty list.
_HARMLESS = {
    "_commit_hash", "_from_model_config", "assistant_confidence_threshold", "assistant_lookbehind",
    "cache_implementation", "disable_compile", "early_stopping", "length_penalty", "num_assistant_tokens",
    "num_assistant_tokens_schedule", "renormalize_logits", "target_lookbehind", "transformers_version",
}  # fmt: skip
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale", "typical_p"), 1),
    **dict.fromkeys(("min_p", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "remove_invalid_values"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"), 0),
    **{"min_length": 0, "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1},
    **dict.fromkeys(("forced_bos_token_id", "exponential_decay_length_penalty", "max_time")),
}


@dataclasses.dataclass
class _Settings:
    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int = 0
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 50
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    eos_token_id: int | list[int] | None = None
    forced_eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    use_cache: bool = True
    #: Each is called with the tokens so far and the scores of the next one.
    logits_processor: Sequence[Callable[[Tensor, Tensor], Tensor]] = ()
    stopping_criteria: Sequence[Callable[[Tensor, Tensor], Tensor | bool]] = ()


class CausalLM(Task):
    """Scores each word as the next one. `labels` are the input's own ids, which the loss shifts."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=False)
        self._initialize([self.lm_head])
        self._tie()
        #: The model's own defaults for `generate`, as in its generation_config.json.
        self.generation_config = SimpleNamespace()

    def forward(self, *args: Any, labels: Tensor | None = None, logits_to_keep: int = 0, **kwargs: Any) -> ModelOutput:
        """Takes the base model's arguments. `labels` adds a `loss`. `logits_to_keep=n` scores only the last n."""
        encoded = self.base_model(*args, **kwargs)
        if logits_to_keep:
            encoded = dataclasses.replace(encoded, last_hidden_state=encoded.last_hidden_state[:, -logits_to_keep:])
        return self._scored(encoded, labels)

    def _logits(self, encoded: ModelOutput) -> Tensor:
        return self.lm_head(encoded.last_hidden_state)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return super()._loss(logits.float(), cat([labels[..., 1:], labels.new_full((len(labels), 1), -100)], -1))

    def _for_generation(self, config: Settings) -> Settings:
        """The entries of a model's config that `generate` reads. Its `use_cache` is often left over from training."""
        names = {*vars(_Settings()), *_NEUTRAL, "bos_token_id"} - {"use_cache"}
        return {name: value for name, value in config.items() if name in names}

    def generate(self, input_ids: Tensor, *, attention_mask: Tensor | None = None, **settings: object) -> Tensor:
        """Continue each prompt, greedily or by sampling.

        Args:
            input_ids: The prompts, of shape (batch, tokens), padded on the left.
            attention_mask: Of the same shape, and 0 at padding.
            **settings: As in transformers: `max_new_tokens`, `max_length`, `min_new_tokens`, `do_sample`,
                `temperature`, `top_k`, `top_p`, `repetition_penalty`, `eos_token_id`, `forced_eos_token_id`,
                `pad_token_id`, `use_cache`, `logits_processor` and `stopping_criteria`.

        Returns:
            The prompts and their new tokens, of shape (batch, tokens + new tokens). A row that ends early is padded.

        Example:
            >>> model = mg.models.GPT2LMHeadModel(mg.models.GPT2Config(n_embd=8, n_layer=1, n_head=2)).eval()
            >>> model.generate(mg.tensor([[1, 2, 3]]), min_new_tokens=2, max_new_tokens=2).shape
            (1, 5)
        """
        steps = self.stream(input_ids, attention_mask=attention_mask, **settings)
        return cat([input_ids, stack(list(steps), 1)], 1)

    def stream(
        self, input_ids: Tensor, *, attention_mask: Tensor | None = None, **settings: object
    ) -> Iterator[Tensor]:
        """Like `generate`, but yield the new tokens as they are made, in one tensor of shape (batch,) per step.

        Example:
            >>> model = mg.models.GPT2LMHeadModel(mg.models.GPT2Config(n_embd=8, n_layer=1, n_head=2)).eval()
            >>> [tokens.shape for tokens in model.stream(mg.tensor([[1, 2, 3]]), min_new_tokens=2, max_new_tokens=2)]
            [(1,), (1,)]
        """
        check_ids(input_ids)
        limit = {"max_new_tokens": None} if settings.get("max_length") else {}  # or a stored one would beat the call's
        chosen = _checked(self._for_generation(vars(self.config)) | vars(self.generation_config) | limit | settings)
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
    def _steps(self, ids: Tensor, mask: Tensor, chosen: _Settings, ends: list[int]) -> Iterator[Tensor]:
        parameters = inspect.signature(self.forward).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        # A subclass's `forward` is given only what it names or padding needs, since it may pass the rest to anything.
        for_padding = ["attention_mask", "position_ids"] if takes_all else ["attention_mask"]
        names = {*parameters, *([] if mask.all() else for_padding)}
        positions, ended, prompt = (mask.cumsum(1) - 1).clamp(min=0), mask.new_zeros(len(mask)), ids.shape[1]
        cache = Cache() if chosen.use_cache and (takes_all or "past_key_values" in parameters) else None

        def logits(cache: Cache | None) -> Tensor:
            start, stop = 0 if cache is None else cache.length, ids.shape[1]
            given = {"attention_mask": mask[:, :stop], "position_ids": positions[:, start:stop], "logits_to_keep": 1}
            inputs: Settings = {name: x for name, x in given.items() if name in names}
            output = self(ids[:, start:], **(inputs if cache is None else inputs | {"past_key_values": cache}))
            return getattr(output, "logits", output)[:, -1].float()  # type: ignore[index]

        while ids.shape[1] < mask.shape[1] and not ((ends or chosen.stopping_criteria) and ended.all()):
            scores = logits(cache)
            if cache is not None and cache.length != ids.shape[1]:  # `forward` dropped it, or put in other tokens
                cache, scores = None, logits(None)
            barred = ends if ids.shape[1] - prompt < chosen.min_new_tokens else []
            best = _choose(scores := _processed(scores.clone(), ids, mask, chosen, barred), chosen)
            if ends:
                best = best.masked_fill(ended, ends[0] if chosen.pad_token_id is None else chosen.pad_token_id)
                ended = ended | stack([best == end for end in ends]).any(0)
            ids = cat([ids, best.clamp(min=0)[:, None]], 1)  # the id for padding may be -1
            for criterion in chosen.stopping_criteria:
                ended = ended | criterion(ids, scores)
            yield best


def _checked(settings: Settings) -> _Settings:
    chosen, kinds = _Settings(), _Settings.__annotations__
    for name, value in settings.items():
        unused = name.endswith("_token_id") and name not in {*kinds, *_NEUTRAL}  # such as `bos_token_id`
        if value is None or unused or (name in _HARMLESS and value != "quantized"):
            continue
        if name in kinds:
            check_type(name, kinds[name], value)
            setattr(chosen, name, value)
        elif not isinstance(value, int | float | list) or (value or 0) != _NEUTRAL.get(name, 0):
            raise ValueError(f"generate does not implement {name}={value!r}; pass {name}=None to do without")
    if chosen.repetition_penalty == 0 or (chosen.do_sample and (chosen.temperature == 0 or chosen.top_p > 1)):
        raise ValueError(f"generate needs repetition_penalty > 0, temperature > 0 and top_p from 0 to 1: {chosen}")
    return chosen


def _processed(scores: Tensor, ids: Tensor, mask: Tensor, chosen: _Settings, barred: list[int]) -> Tensor:
    """The logits after the settings that change them, in transformers' order. `scores` is overwritten."""
    if (penalty := chosen.repetition_penalty) != 1:
        text = ids.long().where(mask[:, : ids.shape[1]].cumsum(1) > 0, ids[:, -1:])  # without the padding on the left
        seen = scores.gather(1, text)
        scores.scatter_(1, text, (seen * penalty).where(seen < 0, seen / penalty))
    for token in barred:
        scores[:, token : token + 1] = float("-inf")  # a slice, since a small vocabulary may lack the default end
    if chosen.forced_eos_token_id is not None and ids.shape[1] + 1 == mask.shape[1]:
        scores.fill_(float("-inf"))[:, chosen.forced_eos_token_id] = 0
    for processor in chosen.logits_processor:
        if not isinstance(scores := processor(ids, scores), Tensor):
            raise TypeError(f"the logits_processor {processor} must return the scores, not a {type(scores).__name__}")
    return scores


def _choose(logits: Tensor, chosen: _Settings) -> Tensor:
    """A token for each row of logits."""
    if not chosen.do_sample:
        return logits.argmax(-1)
    best, tokens = logits.topk(min(chosen.top_k or logits.shape[1], logits.shape[1]))
    least = best[:, -1:]
    if (count := int((logits >= least).sum(-1).max())) > best.shape[1]:  # those that tie with the last one stay too
        best, tokens = logits.topk(count)
    shares = (best / chosen.temperature).masked_fill(best < least, float("-inf")).softmax(-1)
    if chosen.top_p < 1:  # the least likely tokens go while the others still reach it
        shares[:, 1:].masked_fill_(shares.flip(1).cumsum(1).flip(1)[:, 1:] <= 1 - chosen.top_p, 0)
    return tokens.gather(1, multinomial(shares, 1))[:, 0]
