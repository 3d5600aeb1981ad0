"""GPT-2. Calls and weight names are transformers'."""

import dataclasses
import math
from typing import Any, ClassVar

from ..nn import Dropout, Embedding, LayerNorm, Module, ModuleDict, ModuleList, init
from ..nn.transformer import check_heads, split_heads
from ..tensors.tensor import Tensor
from .blocks import Conv1D
from .config import HIDDEN_ACTS
from .decoder import CausalAttention, Decoder, DecoderConfig
from .generation import CausalLM


@dataclasses.dataclass(kw_only=True)
class GPT2Config(DecoderConfig):
    """The settings of a GPT-2 model, with transformers' names and defaults."""

    model_type = "gpt2"
    _aliases: ClassVar = {"hidden_size": "n_embd", "max_position_embeddings": "n_positions"}
    _aliases |= {"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"}
    _fixed: ClassVar = {**DecoderConfig._fixed, "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    resid_pdrop: float = 0.1
    embd_pdrop: float = 0.1
    attn_pdrop: float = 0.1
    layer_norm_epsilon: float = 1e-5
    eos_token_id: int | list[int] | None = 50256


class GPT2Block(Module):
    """Attention and an MLP, each after a LayerNorm and added to its input."""

    def __init__(self, config: GPT2Config) -> None:
        super().__init__()
        width, inner = config.n_embd, config.n_inner or 4 * config.n_embd
        check_heads(width, config.n_head)
        self.heads, self.attention_dropout = config.n_head, config.attn_pdrop
        self.ln_1, self.ln_2 = (LayerNorm(width, config.layer_norm_epsilon) for _ in range(2))
        self.attn = ModuleDict({"c_attn": Conv1D(width, 3 * width), "c_proj": Conv1D(width, width)})
        self.mlp = ModuleDict({"c_fc": Conv1D(width, inner), "c_proj": Conv1D(inner, width)})
        self.activation, self.dropout = HIDDEN_ACTS[config.activation_function](), Dropout(config.resid_pdrop)

    def forward(self, x: Tensor, attend: CausalAttention) -> Tensor:
        query, key, value = split_heads(self.attn.c_attn(self.ln_1(x)), 3 * self.heads).chunk(3, 1)
        x = x + self.dropout(self.attn.c_proj(attend(self, query, key, value, self.attention_dropout)))
        return x + self.dropout(self.mlp.c_proj(self.activation(self.mlp.c_fc(self.ln_2(x)))))


class GPT2Model(Decoder):
    """The decoder. It gives `last_hidden_state`."""

    config_class, base_model_prefix, _words, _output = GPT2Config, "transformer", "wte", "lm_head"

    def __init__(self, config: GPT2Config) -> None:
        super().__init__(config)
        self.wte, self.wpe = Embedding(config.vocab_size, config.n_embd), Embedding(config.n_positions, config.n_embd)
        self.drop, self.h = Dropout(config.embd_pdrop), ModuleList(GPT2Block(config) for _ in range(config.n_layer))
        self.ln_f = LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self._initialize(self.modules())
        for layer in (part.c_proj for block in self.h for part in (block.attn, block.mlp)):  # their results add up
            init.normal_(layer.weight, std=config.initializer_range / math.sqrt(2 * config.n_layer))

    def _parts(self, x: Tensor, positions: Tensor) -> tuple[Any, ...]:
        return self.drop(x + self.wpe(positions)), self.h, (), self.ln_f


class GPT2LMHeadModel(CausalLM, bare=GPT2Model):
    """GPT-2 with the head that predicts the next token, and with `generate`."""
