"""The settings of a BERT model, as in a Hugging Face config.json."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

from .._files import StrPath
from ..nn.activations import ACTIVATIONS
from . import hub

_TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
_SHARED_NAMES = ("gelu", "hardswish", "leaky_relu", "mish", "relu", "relu6", "sigmoid", "silu", "swish", "tanh")

#: The activation for each `hidden_act` that transformers knows too.
HIDDEN_ACTS: dict[str, Callable[[], Any]] = {
    **{name: ACTIVATIONS[name] for name in _SHARED_NAMES},
    **dict.fromkeys(_TANH_GELUS, ACTIVATIONS["gelu_tanh"]),
    "gelu_python": ACTIVATIONS["gelu"],
    "quick_gelu": lambda: _quick_gelu,
}

_PROBLEM_TYPES = (None, "regression", "single_label_classification", "multi_label_classification")
# Settings that would make it a different network. Ignoring them would give wrong numbers without a sign.
_UNSUPPORTED = ("is_decoder", "add_cross_attention", "pruned_heads", "quantization_config", "auto_map")
# Settings that describe one file or repeat others, and are worked out afresh for each save.
_DERIVED = ("model_type", "architectures", "label2id", "dtype", "torch_dtype", "transformers_version", "_name_or_path")


def _quick_gelu(x: Any) -> Any:
    return x * (1.702 * x).sigmoid()


@dataclasses.dataclass(kw_only=True)
class BertConfig:
    """The settings of a BERT model, with transformers' names. The defaults are BERT-base's.

    `num_labels` and `id2label` each follow from the other. `extra` keeps the entries of a config.json that
    minigrad has no use for, so that saving writes them back.
    """

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    problem_type: str | None = None
    num_labels: int = 0  # 0: as many as id2label has, or else two
    id2label: dict[int, str] = dataclasses.field(default_factory=dict)
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            _check(field.name, field.type, getattr(self, field.name))
        for name, choices in (("hidden_act", HIDDEN_ACTS), ("problem_type", _PROBLEM_TYPES)):
            if getattr(self, name) not in choices:
                raise ValueError(f"unknown {name} {getattr(self, name)!r}; choose from {', '.join(map(str, choices))}")
        self.num_labels = self.num_labels or len(self.id2label) or 2
        names = {str(index): name for index, name in self.id2label.items()}  # JSON keys are strings
        if names and names.keys() != set(map(str, range(self.num_labels))):
            raise ValueError(f"id2label must name the labels 0 to {self.num_labels - 1}, but has {', '.join(names)}")
        self.id2label = {index: names.get(str(index), f"LABEL_{index}") for index in range(self.num_labels)}

    @property
    def label2id(self) -> dict[str, int]:
        """`id2label` reversed."""
        return {name: index for index, name in self.id2label.items()}

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath, *, revision: str | None = None, **overrides: Any) -> Self:
        """The settings in a model's config.json, with `overrides` in place of those that they name."""
        path = hub.find(name_or_folder, "config.json", revision=revision)
        stored = hub.read_json(path)
        known = {field.name for field in dataclasses.fields(cls)} - {"extra"}
        settings = {name: value for name, value in stored.items() if name in known}
        extra = {name: value for name, value in stored.items() if name not in known and name not in _DERIVED}
        if settings.get("id2label") is None:
            settings["id2label"] = {}
        try:
            _check_architecture(stored)
            config = cls(**settings)
        except ValueError as error:
            raise ValueError(f"cannot load {name_or_folder}: {error}") from None
        if "id2label" in overrides or overrides.get("num_labels", config.num_labels) != config.num_labels:
            overrides = {"num_labels": 0, "id2label": {}, **overrides}  # the stored labels are for another task
        return dataclasses.replace(config, **{"extra": extra, **overrides})

    def to_dict(self) -> dict[str, Any]:
        """The settings as config.json holds them."""
        settings = dataclasses.asdict(self)
        del settings["num_labels"]
        return {**settings.pop("extra"), **settings, "label2id": self.label2id, "model_type": "bert"}


def _check(name: str, kind: Any, value: Any) -> None:
    if value is None and kind in (int | None, float | None, str | None):
        return
    if kind in (int, int | None):
        least = 0 if name in ("num_labels", "num_hidden_layers", "pad_token_id") else 1
        fits, wanted = type(value) is int and value >= least, f"a whole number of at least {least}"
    elif kind in (float, float | None):
        fits, wanted = isinstance(value, int | float) and 0 <= value < math.inf, "a number of at least 0"
    else:
        kind = getattr(kind, "__origin__", str if kind == str | None else kind)
        fits, wanted = isinstance(value, kind), f"a {kind.__name__}"
    if not fits:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


def _check_architecture(stored: Mapping[str, Any]) -> None:
    # The first BERT checkpoints have no model_type.
    kind = stored.get("model_type", "bert" if "num_attention_heads" in stored else "unknown")
    if kind != "bert":
        raise ValueError(f"its architecture is {kind!r}, and minigrad.models has only 'bert'")
    for name in _UNSUPPORTED:
        if stored.get(name):
            raise ValueError(f"its config.json sets {name}, which minigrad's BERT does not support")
    if (positions := stored.get("position_embedding_type") or "absolute") != "absolute":
        raise ValueError(f"its position_embedding_type is {positions!r}, and only 'absolute' is supported")
