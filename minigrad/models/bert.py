"""BERT, alone and with heads. Calls and weight names are transformers'."""

import dataclasses
from typing import Any

from ..backend.checks import ShapeError
from ..core.creation import arange
from ..core.tensor import Tensor
from ..nn import BertLayer, Dropout, Embedding, LayerNorm, Linear, Module, ModuleDict, ModuleList
from ..nn import functional as F
from .config import HIDDEN_ACTS, BertConfig
from .pretrained import PretrainedBert


@dataclasses.dataclass
class ModelOutput:
    """What a model returns; a field that it does not give is None. An index counts only those that it gives."""

    loss: Any = None
    logits: Any = None
    last_hidden_state: Any = None
    pooler_output: Any = None
    hidden_states: tuple[Tensor, ...] | None = None

    def __getitem__(self, key: int | slice | str) -> Any:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return given[key] if isinstance(key, str) else tuple(given.values())[key]


class BertEmbeddings(Module):
    """The sum of a token's word, type and position vectors, normalised."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.word_embeddings = Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.position_embeddings = Embedding(config.max_position_embeddings, config.hidden_size)
        self.token_type_embeddings = Embedding(config.type_vocab_size, config.hidden_size)
        self.LayerNorm = LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.dropout = Dropout(config.hidden_dropout_prob)

    def forward(self, input_ids: Tensor, token_type_ids: Tensor | None, position_ids: Tensor | None) -> Tensor:
        if not isinstance(input_ids, Tensor):
            raise TypeError(f"input_ids must be a tensor, not {type(input_ids).__name__}; use minigrad.tensor")
        if input_ids.ndim != 2 or not input_ids.shape[1]:
            raise ShapeError(f"input_ids must have shape (batch, tokens), not {input_ids.shape}")
        length, most = input_ids.shape[1], self.position_embeddings.num_embeddings
        if position_ids is None:
            if length > most:
                raise ShapeError(f"the input has {length} tokens, but the model takes at most {most}; truncate it")
            position_ids = arange(length, device=input_ids.device)
        if token_type_ids is None:
            token_type_ids = input_ids.new_zeros(1)
        elif token_type_ids.shape != input_ids.shape:
            raise ShapeError(f"token_type_ids has shape {token_type_ids.shape}, but input_ids has {input_ids.shape}")
        places = self.token_type_embeddings(token_type_ids) + self.position_embeddings(position_ids)
        return self.dropout(self.LayerNorm(self.word_embeddings(input_ids) + places))


class BertModel(PretrainedBert):
    """The encoder. It gives `last_hidden_state`, and `pooler_output`, a summary made from the first token."""

    def __init__(self, config: BertConfig, add_pooling_layer: bool = True) -> None:
        super().__init__(config)
        width = config.hidden_size
        layers = (
            BertLayer(
                width,
                config.num_attention_heads,
                config.intermediate_size,
                dropout=config.hidden_dropout_prob,
                attention_dropout=config.attention_probs_dropout_prob,
                activation=HIDDEN_ACTS[config.hidden_act](),
                eps=config.layer_norm_eps,
            )
            for _ in range(config.num_hidden_layers)
        )
        self.embeddings = BertEmbeddings(config)
        self.encoder = ModuleDict({"layer": ModuleList(layers)})
        self.pooler = ModuleDict({"dense": Linear(width, width)}) if add_pooling_layer else None
        self._initialize(self.modules())

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        output_hidden_states: bool = False,
    ) -> ModelOutput:
        """The inputs are (batch, tokens). `attention_mask` is 0 at padding."""
        x = self.embeddings(input_ids, token_type_ids, position_ids)
        states: tuple[Tensor, ...] | None = (x,) if output_hidden_states else None
        for layer in self.encoder.layer:
            x = layer(x, attention_mask)
            states = None if states is None else (*states, x)
        pooled = None if self.pooler is None else self.pooler.dense(x[:, 0]).tanh()
        return ModelOutput(last_hidden_state=x, pooler_output=pooled, hidden_states=states)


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


class BertForMaskedLM(PretrainedBert):
    """BERT with the head that fills in masked words. Its `logits` are (batch, tokens, vocab_size)."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.bert = BertModel(config, add_pooling_layer=False)
        self.cls = ModuleDict({"predictions": BertPredictions(config)})
        self._initialize(self.cls.modules())
        if config.tie_word_embeddings:
            self.cls.predictions.decoder.weight = self.bert.embeddings.word_embeddings.weight

    def forward(self, input_ids: Tensor, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> ModelOutput:
        """Takes `BertModel`'s arguments. `labels` holds the right ids, and -100 where no loss is wanted."""
        encoded = self.bert(input_ids, *args, **kwargs)
        logits, loss = self.cls.predictions(encoded.last_hidden_state), None
        if labels is not None:
            if labels.shape != input_ids.shape:
                raise ShapeError(f"labels has shape {labels.shape}, but input_ids has {input_ids.shape}")
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())
        return ModelOutput(loss, logits, hidden_states=encoded.hidden_states)


class BertForSequenceClassification(PretrainedBert):
    """BERT with a head that scores whole sequences. Its `logits` are (batch, num_labels)."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        dropout = config.classifier_dropout
        self.bert = BertModel(config)
        self.dropout = Dropout(config.hidden_dropout_prob if dropout is None else dropout)
        self.classifier = Linear(config.hidden_size, config.num_labels)
        self._initialize([self.classifier])

    def forward(self, input_ids: Tensor, *args: Any, labels: Tensor | None = None, **kwargs: Any) -> ModelOutput:
        """Takes `BertModel`'s arguments. `config.problem_type` chooses the loss, or else the `labels` do.

        With one label it is the squared error, for integers the cross-entropy, and for floats the binary one.
        """
        encoded = self.bert(input_ids, *args, **kwargs)
        logits = self.classifier(self.dropout(encoded.pooler_output))
        loss = None if labels is None else self._loss(logits, labels)
        return ModelOutput(loss, logits, hidden_states=encoded.hidden_states)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        problem, single = self.config.problem_type, self.config.num_labels == 1
        if problem == "regression" or (problem is None and single):
            return F.mse_loss(logits, labels.reshape(-1, 1) if single else labels)
        if problem == "multi_label_classification" or (problem is None and labels.is_floating_point()):
            return F.binary_cross_entropy_with_logits(logits, labels)
        return F.cross_entropy(logits, labels.flatten())
