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
    """BERT's feed-forward block: Linear, activation, Linear, dropout, residual connection, LayerNorm.

    The input and the output have shape (..., hidden_size).

    Args:
        hidden_size: The number of features.
        intermediate_size: The size between the two linear layers, by default 4 · hidden_size.
        dropout: The dropout probability.
        activation: A name such as "gelu", "gelu_tanh" or "relu", or any functor, function or module.
        eps: The `eps` of the LayerNorm.

    Example:
        >>> nn.BertMLP(8, activation="relu")(mg.randn(3, 5, 8)).shape
        (3, 5, 8)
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
    """BERT's attention block: self-attention, Linear, dropout, residual connection, LayerNorm.

    The input and the output have shape (batch, tokens, hidden_size). The optional second input, `attention_mask`, has
    shape (batch, tokens), and is non-zero for real tokens and zero for padding.

    Args:
        hidden_size: The number of features.
        num_heads: The number of heads, which must divide `hidden_size`.
        dropout: The dropout probability after the linear layer.
        attention_dropout: The dropout probability of the attention weights, by default `dropout`.
        eps: The `eps` of the LayerNorm.

    Example:
        >>> attention_mask = mg.tensor([[1, 1, 1], [1, 1, 0]])
        >>> nn.BertAttention(8, num_heads=2)(mg.randn(2, 3, 8), attention_mask).shape
        (2, 3, 8)
    """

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
        """`attention_mask` is (batch, tokens), or a 4-D mask as for `scaled_dot_product_attention`."""
        projections = self.self.query, self.self.key, self.self.value
        dropout = self.attention_dropout if self.training else 0.0
        return self.output(self_attention(x, projections, self.num_heads, attention_mask, dropout), x)


class BertLayer(BertMLP):
    """A BERT encoder layer: `BertAttention`, then `BertMLP`. Its parameters have Hugging Face's names.

    The input and the output have shape (batch, tokens, hidden_size). The optional second input, `attention_mask`, has
    shape (batch, tokens), and is non-zero for real tokens and zero for padding.

    Args:
        hidden_size: The number of features.
        num_heads: The number of heads, which must divide `hidden_size`.
        intermediate_size: The hidden size of the feed-forward block, by default 4 · hidden_size.
        dropout: The dropout probability at the end of each block.
        attention_dropout: The dropout probability of the attention weights, by default `dropout`.
        activation: A name such as "gelu", "gelu_tanh" or "relu", or any functor, function or module.
        eps: The `eps` of both norms.

    Example:
        >>> nn.BertLayer(8, num_heads=2)(mg.randn(3, 5, 8)).shape
        (3, 5, 8)
    """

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
