"""What a model is for, whatever its family: how its head is called, and its loss."""

from functools import partial
from typing import Any, ClassVar

from ..nn import Dropout, Linear
from ..nn import functional as F
from ..runtime.checks import ShapeError
from ..tensors.tensor import Tensor
from .blocks import ModelOutput
from .config import Config
from .pretrained import Pretrained


class Task(Pretrained):
    """A bare model and a head, which is its `_logits`. Unless a task has its own loss, each token has a label."""

    _bare: ClassVar[Any]

    def __init_subclass__(cls, bare: Any = None, **options: bool) -> None:
        """A family's class names its `bare` model, and the `options` to build that with."""
        if bare is not None:
            cls._bare, cls._prefix = partial(bare, **options), f"{bare.base_model_prefix}."
            for name in ("config_class", "base_model_prefix", "_words", "_output"):
                setattr(cls, name, getattr(bare, name))

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.add_module(self.base_model_prefix, type(self)._bare(config))

    def forward(
        self, input_ids: Tensor | None = None, *args: Any, labels: Tensor | None = None, **kwargs: Any
    ) -> ModelOutput:
        """Takes the base model's arguments. `labels` adds a `loss`; a label of -100 does not count."""
        return self._scored(self.base_model(input_ids, *args, **kwargs), labels)

    def _scored(self, encoded: ModelOutput, labels: Tensor | None) -> ModelOutput:
        logits = self._logits(encoded)
        loss = None if labels is None else self._loss(logits, labels)
        return ModelOutput(loss, logits, hidden_states=encoded.hidden_states, past_key_values=encoded.past_key_values)

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.shape != logits.shape[:-1]:
            raise ShapeError(f"labels has shape {labels.shape}, but the input has {logits.shape[:-1]}")
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


class MaskedLM(Task):
    """Scores each word of the vocabulary for each position."""


class TokenClassifier(Task):
    """Scores each label for each token."""

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.dropout, self.classifier = Dropout(config._head_dropout), Linear(config.hidden_size, config.num_labels)
        self._initialize([self.classifier])

    def _logits(self, encoded: ModelOutput) -> Tensor:
        return self.classifier(self.dropout(encoded.last_hidden_state))


class SequenceClassifier(Task):
    """Scores each label for each sequence. `config.problem_type` chooses the loss, or else the `labels` do.

    With one label it is the squared error, for integers the cross-entropy, and for floats the binary one.
    """

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        problem, single = self.config.problem_type, logits.shape[-1] == 1
        if problem == "regression" or (problem is None and single):
            return F.mse_loss(logits, labels.reshape(-1, 1) if single else labels)
        if problem == "multi_label_classification" or (problem is None and labels.is_floating_point()):
            return F.binary_cross_entropy_with_logits(logits, labels)
        if single:  # the cross-entropy of one class is always zero
            raise ValueError(f"{problem} needs at least two labels, but the head has one")
        return F.cross_entropy(logits, labels.flatten())
