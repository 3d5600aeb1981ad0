"""BERT, alone and with heads. Calls and weight names are transformers'."""

from typing import ClassVar

from ..nn import BertLayer, Dropout, Embedding, LayerNorm, Linear, Module, ModuleDict, ModuleList
from ..runtime.checks import ShapeError
from ..runtime.dtypes import int64
from ..tensors.tensor import Tensor
from .blocks import ModelOutput, default_positions, embed, run_layers
from .config import HIDDEN_ACTS, BertConfig, Config
from .pretrained import Pretrained
from .tasks import MaskedLM, SequenceClassifier, TokenClassifier


class BertEmbeddings(Module):
    """The sum of a token's word, type and position vectors, normalised."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        width, types = config.hidden_size, config.type_vocab_size
        self.word_embeddings = Embedding(config.vocab_size, width, config.pad_token_id)
        self.position_embeddings = Embedding(config.max_position_embeddings, width)
        self.token_type_embeddings = Embedding(types, width) if types else None
        self.LayerNorm = LayerNorm(width, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(
        self,
        input_ids: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        x = embed(self.word_embeddings, input_ids, inputs_embeds)
        places = self.position_embeddings(self._positions(x, input_ids) if position_ids is None else position_ids)
        if token_type_ids is not None and token_type_ids.shape != x.shape[:2]:
            raise ShapeError(f"token_type_ids has shape {token_type_ids.shape}, but the input has {x.shape[:2]}")
        if (types := self.token_type_embeddings) is not None:
            places = types(x.new_zeros(1, dtype=int64) if token_type_ids is None else token_type_ids) + places
        return self.dropout(self.LayerNorm(x + places))

    def _positions(self, x: Tensor, input_ids: Tensor | None) -> Tensor:
        return default_positions(x, self.position_embeddings.num_embeddings)


class BertModel(Pretrained):
    """The encoder. It gives `last_hidden_state`, and `pooler_output`, a summary made from the first token."""

    config_class: ClassVar[type[Config]] = BertConfig
    base_model_prefix, _words, _output = "bert", "embeddings.word_embeddings", "cls.predictions.decoder"
    _embeddings: ClassVar[type[BertEmbeddings]] = BertEmbeddings
    _encoder = "encoder"

    def __init__(self, config: Config, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        self.embeddings, width = self._embeddings(config), config.hidden_size
        layers = ModuleList(self._layer(config) for _ in range(config.num_hidden_layers))
        self.add_module(self._encoder, ModuleDict({"layer": layers}))
        self.pooler = ModuleDict({"dense": Linear(width, width)}) if add_pooling_layer else None
        self._initialize(self.modules())

    def _layer(self, config: Config) -> Module:
        return BertLayer(
            config.hidden_size,
            config.num_attention_heads,
            config.intermediate_size,
            dropout=config.hidden_dropout_prob,
            attention_dropout=config.attention_probs_dropout_prob,
            activation=HIDDEN_ACTS[config.hidden_act](),
            eps=config.layer_norm_eps,
        )

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool = False,
    ) -> ModelOutput:
        """The inputs are (batch, tokens). `attention_mask` is 0 at padding."""
        x = self.embeddings(input_ids, token_type_ids, position_ids, inputs_embeds)
        output = run_layers(getattr(self, self._encoder).layer, x, attention_mask, keep=output_hidden_states)
        if self.pooler is not None:
            output.pooler_output = self.pooler.dense(output.last_hidden_state[:, 0]).tanh()
        return output


class BertPredictions(Module):
    """Scores every word of the vocabulary at every position."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.transform = ModuleDict(
            {"dense": Linear(width, width), "LayerNorm": LayerNorm(width, config.layer_norm_eps)}
        )
        self.activation = HIDDEN_ACTS[config.hidden_act]()
        self.decoder = Linear(width, config.vocab_size)
        self.bias = self.decoder.bias  # checkpoints know it by this name

    def forward(self, x: Tensor) -> Tensor:
        return self.decoder(self.transform.LayerNorm(self.activation(self.transform.dense(x))))


class BertForMaskedLM(MaskedLM, bare=BertModel, add_pooling_layer=False):
    """BERT with the head that fills in masked words. Its `logits` are (batch, tokens, vocab_size)."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.cls = ModuleDict({"predictions": BertPredictions(config)})
        self._initialize(self.cls.modules())
        self._tie()

    def _logits(self, encoded: ModelOutput) -> Tensor:
        return self.cls.predictions(encoded.last_hidden_state)


class BertForSequenceClassification(SequenceClassifier, bare=BertModel):
    """BERT with a head that scores whole sequences. Its `logits` are (batch, num_labels)."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.dropout, self.classifier = Dropout(config._head_dropout), Linear(config.hidden_size, config.num_labels)
        self._initialize([self.classifier])

    def _logits(self, encoded: ModelOutput) -> Tensor:
        return self.classifier(self.dropout(encoded.pooler_output))


class BertForTokenClassification(TokenClassifier, bare=BertModel, add_pooling_layer=False):
    """BERT with a head that labels each token. Its `logits` are (batch, tokens, num_labels)."""
