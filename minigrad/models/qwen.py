"""Qwen2 and Qwen3, which differ from Llama only in their attention. Calls and weight names are transformers'."""

import dataclasses
from typing import ClassVar

from .._types import Settings
from .generation import CausalLM
from .llama import LlamaConfig, LlamaModel


@dataclasses.dataclass(kw_only=True)
class Qwen2Config(LlamaConfig):
    """The settings of a Qwen2 or Qwen2.5 model, with transformers' names and defaults."""

    model_type, _biased = "qwen2", "qkv"
    # Checkpoints state a `sliding_window` whether they use it or not.
    _fixed: ClassVar = {**LlamaConfig._fixed, "use_sliding_window": False}
    del _fixed["sliding_window"]

    vocab_size: int = 151936
    intermediate_size: int = 22016
    num_key_value_heads: int | None = 32
    max_position_embeddings: int = 32768
    eos_token_id: int | list[int] | None = None

    def to_dict(self) -> Settings:
        """The settings as config.json holds them."""
        # transformers fails on a `head_dim` of None, and on `layer_types` for another number of layers.
        derived = ["layer_types", *([] if self.head_dim else ["head_dim"])]
        return {name: value for name, value in super().to_dict().items() if name not in derived}


@dataclasses.dataclass(kw_only=True)
class Qwen3Config(Qwen2Config):
    """The settings of a Qwen3 model, with transformers' names and defaults."""

    model_type, _biased, _normed = "qwen3", "", "qk"

    head_dim: int | None = 128


class Qwen2Model(LlamaModel):
    """Llama with biases in its queries, keys and values."""

    config_class = Qwen2Config


class Qwen3Model(LlamaModel):
    """Llama with an RMSNorm over each head's queries and keys."""

    config_class = Qwen3Config


class Qwen2ForCausalLM(CausalLM, bare=Qwen2Model):
    """Qwen2 with the head that predicts the next token, and with `generate`."""


class Qwen3ForCausalLM(CausalLM, bare=Qwen3Model):
    """Qwen3 with the head that predicts the next token, and with `generate`."""
