"""RoBERTa: BERT with other positions and other heads."""

import dataclasses

from ..nn import Dropout, LayerNorm, Linear, ModuleDict
from ..nn import functional as F
from ..tensors.tensor import Tensor
from .bert import BertEmbeddings, BertModel
from .blocks import ModelOutput, default_positions
from .config import BertConfig
from .tasks import MaskedLM, SequenceClassifier, TokenClassifier


@dataclasses.dataclass(kw_only=True)
class RobertaConfig(BertConfig):
    """The settings of a RoBERTa model, with transformers' names and defaults."""

    model_type = "roberta"

    vocab_size: int = 50265
    pad_token_id: int = 1

    @property
    def _most_tokens(self) -> int:
        return self.max_position_embeddings - self.pad_token_id - 1


class RobertaEmbeddings(BertEmbeddings):
    """Padding has its own id as its position, and the other tokens count on from there."""

    def __init__(self, config: RobertaConfig) -> None:
        super().__init__(config)
        self.pad = self.position_embeddings.padding_idx = config.pad_token_id

    def _positions(self, x: Tensor, input_ids: Tensor | None) -> Tensor:
        counted = default_positions(x, self.position_embeddings.num_embeddings - self.pad - 1) + 1
        return self.pad + (counted if input_ids is None else (real := input_ids != self.pad).cumsum(1) * real)


class RobertaModel(BertModel):
    """The encoder. It is called as `BertModel` is."""

    config_class, base_model_prefix, _output = RobertaConfig, "roberta", "lm_head.decoder"
    _embeddings = RobertaEmbeddings


class RobertaForMaskedLM(MaskedLM, bare=RobertaModel, add_pooling_layer=False):
    """RoBERTa with the head that fills in masked words."""

    def __init__(self, config: RobertaConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        head = {"dense": Linear(width, width), "layer_norm": LayerNorm(width, config.layer_norm_eps)}
        self.lm_head = ModuleDict({**head, "decoder": Linear(width, config.vocab_size)})
        self.lm_head.bias = self.lm_head.decoder.bias  # checkpoints know it by this name
        self._initialize(self.lm_head.modules())
        self._tie()

    def _logits(self, encoded: ModelOutput) -> Tensor:
        return self.lm_head.decoder(self.lm_head.layer_norm(F.gelu(self.lm_head.dense(encoded.last_hidden_state))))


class RobertaForSequenceClassification(SequenceClassifier, bare=RobertaModel, add_pooling_layer=False):
    """RoBERTa with a head that scores whole sequences."""

    def __init__(self, config: RobertaConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        head = {"dense": Linear(width, width), "dropout": Dropout(config._head_dropout)}
        self.classifier = ModuleDict({**head, "out_proj": Linear(width, config.num_labels)})
        self._initialize(self.classifier.modules())

    def _logits(self, encoded: ModelOutput) -> Tensor:
        head = self.classifier
        return head.out_proj(head.dropout(head.dense(head.dropout(encoded.last_hidden_state[:, 0])).tanh()))


class RobertaForTokenClassification(TokenClassifier, bare=RobertaModel, add_pooling_layer=False):
    """RoBERTa with a head that labels each token."""
