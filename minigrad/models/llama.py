"""Llama, and models of its architecture such as SmolLM2. Calls and weight names are transformers'."""

import dataclasses
import math
from typing import Any, ClassVar

from .._types import Settings
from ..nn import Embedding, Linear, Module, ModuleDict, ModuleList, RMSNorm
from ..nn.transformer import split_heads
from ..tensors.creation import arange, eye
from ..tensors.functions import cat
from ..tensors.tensor import Tensor
from .config import HIDDEN_ACTS
from .decoder import CausalAttention, Decoder, DecoderConfig
from .generation import CausalLM

_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclasses.dataclass(kw_only=True)
class LlamaConfig(DecoderConfig):
    """The settings of a Llama model, with transformers' names and defaults."""

    model_type = "llama"
    _aliases: ClassVar = {"rope_parameters": "rope_scaling"}
    _fixed: ClassVar = {**DecoderConfig._fixed, "rope_interleaved": False, "partial_rotary_factor": 1}
    # Of the projections q, k, v and o: those that have a bias whatever `attention_bias` says, and those with a norm.
    _biased: ClassVar[str] = ""
    _normed: ClassVar[str] = ""

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    rope_scaling: Settings | None = None
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_dropout: float | None = 0.0
    tie_word_embeddings: bool = False
    eos_token_id: int | list[int] | None = 2

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            rope = dict(value)
            self.rope_theta, kind = rope.pop("rope_theta", self.rope_theta), rope.get("rope_type", rope.get("type"))
            self._check("partial_rotary_factor", rope.get("partial_rotary_factor"))
            if kind not in (None, "default") and (kind != "llama3" or not rope.keys() >= set(_LLAMA3)):
                raise ValueError(f"rope_scaling or rope_parameters is {value}; minigrad has only llama3 with {_LLAMA3}")
            value = rope if kind == "llama3" else None
        super().__setattr__(name, value)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, quarter_turn: Tensor) -> Tensor:
    """Turn each pair of a head's features, one from its first half and one from its second."""
    return x * cos + (x @ quarter_turn) * sin  # exact, and for one token quicker than slicing and joining


class LlamaLayer(Module):
    """Attention with rotary positions and grouped heads, then a gated MLP; each after an RMSNorm."""

    def __init__(self, config: LlamaConfig, head_dim: int) -> None:
        super().__init__()
        width, inner, heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.heads, self.groups = heads, config.num_key_value_heads or heads
        if heads % self.groups or head_dim % 2:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and head_dim must be even")
        wide, narrow = heads * head_dim, self.groups * head_dim
        sizes = {"q": (width, wide), "k": (width, narrow), "v": (width, narrow), "o": (wide, width)}
        biased = config._biased or "qkvo" * config.attention_bias
        self.self_attn = ModuleDict({f"{name}_proj": Linear(*sizes[name], name in biased) for name in sizes})
        self.self_attn.update({f"{name}_norm": RMSNorm(head_dim, config.rms_norm_eps) for name in config._normed})
        sizes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
        self.mlp = ModuleDict({f"{name}_proj": Linear(*sizes[name], config.mlp_bias) for name in sizes})
        self.input_layernorm, self.post_attention_layernorm = (RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.activation, self.attention_dropout = HIDDEN_ACTS[config.hidden_act](), config.attention_dropout or 0.0

    def forward(self, x: Tensor, attend: CausalAttention, *rotation: Tensor) -> Tensor:
        attention, mlp, y = self.self_attn, self.mlp, self.input_layernorm(x)
        query, key = split_heads(attention.q_proj(y), self.heads), split_heads(attention.k_proj(y), self.groups)
        if "q_norm" in attention:
            query, key = attention.q_norm(query), attention.k_norm(key)
        query, key = _rotate(query, *rotation), _rotate(key, *rotation)
        value = split_heads(attention.v_proj(y), self.groups)
        x = x + attention.o_proj(attend(self, query, key, value, self.attention_dropout))
        y = self.post_attention_layernorm(x)
        return x + mlp.down_proj(self.activation(mlp.gate_proj(y)) * mlp.up_proj(y))


class LlamaModel(Decoder):
    """The decoder. It gives `last_hidden_state`."""

    config_class, base_model_prefix, _words, _output = LlamaConfig, "model", "embed_tokens", "lm_head"

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__(config)
        self.head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = ModuleList(LlamaLayer(config, self.head_dim) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self._initialize(self.modules())

    def _parts(self, x: Tensor, positions: Tensor) -> tuple[Any, ...]:
        # Not kept in a buffer, which a cast to half precision would round.
        speeds = 1 / self.config.rope_theta ** (arange(0, self.head_dim, 2, device=x.device) / self.head_dim)
        if self.config.rope_scaling:  # Llama 3 slows down the pairs that turn least within its first context
            factor, low, high, context = (self.config.rope_scaling[name] for name in _LLAMA3)
            context = getattr(self.config, _LLAMA3[3], None) or context  # as in transformers, the config's own wins
            kept = ((speeds * (context / math.tau) - low) / (high - low)).clamp(0, 1)
            speeds = speeds * (kept + (1 - kept) / factor)
        angles = positions[..., None, :, None] * cat([speeds, speeds])
        first, second = eye(self.head_dim, dtype=x.dtype, device=x.device).chunk(2)
        return x, self.layers, (angles.cos().to(x.dtype), angles.sin().to(x.dtype), cat([second, -first])), self.norm


class LlamaForCausalLM(CausalLM, bare=LlamaModel):
    """Llama with the head that predicts the next token, and with `generate`."""
