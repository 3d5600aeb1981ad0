"""DistilBERT: BERT under other names, without token types and the pooler."""

import dataclasses
from typing import ClassVar

from ..nn import Dropout, LayerNorm, Linear, Module, ModuleDict
from ..nn.bert import self_attention
from ..nn.transformer import check_heads
from ..tensors.tensor import Tensor
from .bert import BertModel
from .blocks import ModelOutput
from .config import HIDDEN_ACTS, BertConfig, Config
from .tasks import MaskedLM, SequenceClassifier, TokenClassifier


@dataclasses.dataclass(kw_only=True)
class DistilBertConfig(Config):
    """The settings of a DistilBERT model, with transformers' names and defaults."""

    model_type, type_vocab_size, layer_norm_eps = "distilbert", 0, 1e-12
    _aliases: ClassVar = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
    _fixed: ClassVar = {**BertConfig._fixed, "sinusoidal_pos_embds": False}

    vocab_size: int = 30522
    dim: int = 768
    n_layers: int = 6
    n_heads: int = 12
    hidden_dim: int = 3072
    activation: str = "gelu"
    dropout: float = 0.1
    attention_dropout: float = 0.1
    seq_classif_dropout: float = 0.2
    max_position_embeddings: int = 512
    pad_token_id: int | None = 0

    hidden_dropout_prob = _head_dropout = property(lambda self: self.dropout)  # as BERT's parts ask for it


class DistilBertLayer(Module):
    """`BertLayer`, but for its names and for no dropout after the attention."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads, self.attention_dropout = config.dim, config.n_heads, config.attention_dropout
        check_heads(width, self.heads)
        self.attention = ModuleDict({f"{name}_lin": Linear(width, width) for name in ("q", "k", "v", "out")})
        self.ffn = ModuleDict({"lin1": Linear(width, config.hidden_dim), "lin2": Linear(config.hidden_dim, width)})
        self.sa_layer_norm, self.output_layer_norm = (LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.activation, self.dropout = HIDDEN_ACTS[config.activation](), Dropout(config.dropout)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        *projections, out = (self.attention[f"{name}_lin"] for name in ("q", "k", "v", "out"))
        context = self_attention(x, projections, self.heads, attention_mask, self.attention_dropout * self.training)
        x = self.sa_layer_norm(out(context) + x)
        return self.output_layer_norm(self.dropout(self.ffn.lin2(self.activation(self.ffn.lin1(x)))) + x)


class DistilBertModel(BertModel):
    """The encoder. It is called as `BertModel` is, and has no use for `token_type_ids`."""

    config_class, base_model_prefix, _output = DistilBertConfig, "distilbert", "vocab_projector"
    _encoder = "transformer"

    def __init__(self, config: DistilBertConfig) -> None:
        super().__init__(config, add_pooling_layer=False)

    def _layer(self, config: Config) -> Module:
        return DistilBertLayer(config)


class DistilBertForMaskedLM(MaskedLM, bare=DistilBertModel):
    """DistilBERT with the head that fills in masked words."""

    def __init__(self, config: DistilBertConfig) -> None:
        super().__init__(config)
        self.vocab_transform, self.activation = Linear(config.dim, config.dim), HIDDEN_ACTS[config.activation]()
        self.vocab_layer_norm = LayerNorm(config.dim, config.layer_norm_eps)
        self.vocab_projector = Linear(config.dim, config.vocab_size)
        self._initialize([self.vocab_transform, self.vocab_projector])
        self._tie()

    def _logits(self, encoded: ModelOutput) -> Tensor:
        x = self.activation(self.vocab_transform(encoded.last_hidden_state))
        return self.vocab_projector(self.vocab_layer_norm(x))


class DistilBertForSequenceClassification(SequenceClassifier, bare=DistilBertModel):
    """DistilBERT with a head that scores whole sequences."""

    def __init__(self, config: DistilBertConfig) -> None:
        super().__init__(config)
        self.pre_classifier, self.classifier = Linear(config.dim, config.dim), Linear(config.dim, config.num_labels)
        self.dropout = Dropout(config.seq_classif_dropout)
        self._initialize([self.pre_classifier, self.classifier])

    def _logits(self, encoded: ModelOutput) -> Tensor:
        return self.classifier(self.dropout(self.pre_classifier(encoded.last_hidden_state[:, 0]).relu()))


class DistilBertForTokenClassification(TokenClassifier, bare=DistilBertModel):
    """DistilBERT with a head that labels each token."""
