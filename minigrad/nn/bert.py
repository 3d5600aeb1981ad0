"""The blocks of BERT. Their parts have the names that Hugging Face checkpoints use."""

from collections.abc import Iterable

from .._types import UserFunction
from ..runtime.checks import ShapeError
from ..tensors.tensor import Tensor
from . import functional as F
from .activations import resolve_activation
from .containers import ModuleDict
from .layers import Dropout, LayerNorm, Linear
from .module import Module
from .transformer import check_heads, merge_heads, split_heads

Activation = str | UserFunction


def self_attention(x: Tensor, projections: Iterable[Module], heads: int, mask: Tensor | None, dropout: float) -> Tensor:
    """Attention among the tokens of `x`, with the layers that make its queries, keys and values."""
    if mask is not None and mask.ndim != 4:
        if mask.shape != x.shape[:-1]:
            raise ShapeError(f"an attention_mask of shape {mask.shape} does not fit input {x.shape}")
        mask = mask.bool()[..., None, None, :]
    query, key, value = (split_heads(project(x), heads) for project in projections)
    return merge_heads(F.scaled_dot_product_attention(query, key, value, mask, dropout))


class BertOutput(Module):
    """The end of a layer's attention block and of its MLP block: Linear, dropout, residual, LayerNorm."""

    def __init__(self, in_features: int, hidden_size: int, dropout: float, eps: float) -> None:
        super().__init__()
        self.dense = Linear(in_features, hidden_size)
        self.dropout = Dropout(dropout)
        self.LayerNorm = LayerNorm(hidden_size, eps)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.LayerNorm(self.dropout(self.dense(x)) + residual)


class BertMLP(Module):
    """Linear, activation, Linear, dropout, residual, LayerNorm.

    `intermediate_size` defaults to four times `hidden_size`. `activation` is a name such as "gelu",
    "gelu_tanh" or "relu", or any functor, function or module.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int | None = None,
        *,
        dropout: float = 0.1,
        activation: Activation = "gelu",
        eps: float = 1e-12,
    ) -> None:
        super().__init__()
        width = 4 * hidden_size if intermediate_size is None else intermediate_size
        self.intermediate = ModuleDict({"dense": Linear(hidden_size, width)})
        self.activation = resolve_activation(activation)
        self.output = BertOutput(width, hidden_size, dropout, eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.activation(self.intermediate.dense(x)), x)


class BertAttention(Module):
    """Self-attention over (batch, tokens, hidden_size), then Linear, dropout, residual, LayerNorm."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        *,
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        eps: float = 1e-12,
    ) -> None:
        super().__init__()
        check_heads(hidden_size, num_heads)
        self.num_heads = num_heads
        self.attention_dropout = dropout if attention_dropout is None else attention_dropout
        self.self = ModuleDict({name: Linear(hidden_size, hidden_size) for name in ("query", "key", "value")})
        self.output = BertOutput(hidden_size, hidden_size, dropout, eps)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """`attention_mask` is (batch, tokens), non-zero for real tokens, or a 4-D mask as attention takes it."""
        projections = self.self.query, self.self.key, self.self.value
        dropout = self.attention_dropout if self.training else 0.0
        return self.output(self_attention(x, projections, self.num_heads, attention_mask, dropout), x)


class BertLayer(BertMLP):
    """An encoder layer: `BertAttention`, then the MLP block."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        intermediate_size: int | None = None,
        *,
        dropout: float = 0.1,
        attention_dropout: float | None = None,
        activation: Activation = "gelu",
        eps: float = 1e-12,
    ) -> None:
        super().__init__(hidden_size, intermediate_size, dropout=dropout, activation=activation, eps=eps)
        self.attention = BertAttention(
            hidden_size, num_heads, dropout=dropout, attention_dropout=attention_dropout, eps=eps
        )

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        return super().forward(self.attention(x, attention_mask))
