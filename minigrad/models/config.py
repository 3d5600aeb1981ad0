"""The settings of a model, as in a Hugging Face config.json."""

import copy
import dataclasses
import math
import typing
import warnings
from collections.abc import Callable, Mapping
from types import NoneType, UnionType
from typing import Any, ClassVar, Self

from .._files import StrPath
from .._types import Settings
from ..nn.activations import ACTIVATIONS
from ..runtime.callers import is_ours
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

_CHOICES = {
    **dict.fromkeys(("hidden_act", "activation", "activation_function"), tuple(HIDDEN_ACTS)),
    "problem_type": (None, "regression", "single_label_classification", "multi_label_classification"),
}
_UNIMPLEMENTED = ("add_cross_attention", "pruned_heads", "per_layer_config", "quantization_config", "auto_map")
# Settings that describe one file or repeat others, and are worked out afresh for each save.
_DERIVED = ("model_type", "architectures", "label2id", "dtype", "torch_dtype", "transformers_version", "_name_or_path")


def _quick_gelu(x: Any) -> Any:
    return x * (1.702 * x).sigmoid()


@dataclasses.dataclass(kw_only=True)
class Config:
    """What the settings of all models share. Each is checked whenever it is set.

    `num_labels`, `id2label` and `label2id` follow from each other. `extra` keeps the entries of a config.json
    that minigrad has no use for, so that saving writes them back.
    """

    model_type: ClassVar[str]
    _aliases: ClassVar[Mapping[str, str]] = {}
    # Settings with the one value that is implemented. Ignoring another would give wrong numbers without a sign.
    _fixed: ClassVar[Mapping[str, Any]] = dict.fromkeys((*_UNIMPLEMENTED, "transformers_weights"), False)

    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    problem_type: str | None = None
    id2label: dict[int, str] = dataclasses.field(default_factory=dict)
    num_labels: int = 0  # 0: as many as id2label has, or else two
    extra: Settings = dataclasses.field(default_factory=dict)

    def __setattr__(self, name: str, value: Any) -> None:
        name = self._aliases.get(name, name)
        self._check(name, value)
        if name == "num_labels":
            if value and value != self.num_labels:
                if self.id2label != _unnamed(self.num_labels):
                    warnings.warn(f"num_labels is {value}, so the names in id2label are dropped", stacklevel=2)
                self.id2label = _unnamed(value)
        elif name == "id2label":
            labels = dict(sorted((int(index), label) for index, label in value.items())) or _unnamed(2)
            vars(self).update(id2label=labels, num_labels=len(labels))
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> Any:
        extra = vars(self).get("extra", {})
        return extra[name] if name in extra else object.__getattribute__(self, self._aliases.get(name, name))

    def _check(self, name: str, value: Any) -> None:
        if name in self._fixed and value is not None and (value or False) != self._fixed[name]:
            raise ValueError(f"the config sets {name} to {value!r}, which minigrad does not implement")
        if name in self.__dataclass_fields__ and not self._added(name):
            check_type(name, self.__dataclass_fields__[name].type, value)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(map(str, _CHOICES[name]))}")
        if name == "id2label" and not all(str(index).removeprefix("-").isdecimal() for index in value):
            raise ValueError(f"id2label must have numbers as its keys, not {list(value)}")

    def _added(self, name: str) -> bool:
        """Whether a setting is one that a subclass has added."""
        ours: type[Config] = next(kind for kind in type(self).__mro__ if is_ours(kind.__module__))
        return name in dir(self) and name not in {*dir(ours), *ours.__dataclass_fields__}

    @property
    def label2id(self) -> dict[str, int]:
        """`id2label` reversed."""
        return {name: index for index, name in self.id2label.items()}

    @label2id.setter
    def label2id(self, ids: Mapping[str, int]) -> None:
        if ids != self.label2id:  # which has fewer entries than id2label if a name repeats
            self.id2label = {index: name for name, index in ids.items()}

    @property
    def _most_tokens(self) -> int:
        return self.max_position_embeddings

    @classmethod
    def from_pretrained(cls, name_or_folder: StrPath, *, revision: str | None = None, **overrides: object) -> Self:
        """The settings in a model's config.json, with `overrides` in place of those that they name."""
        stored = read_config(name_or_folder, revision)
        known = {field.name for field in dataclasses.fields(cls)} - {"extra"}
        if unknown := overrides.keys() - {*known, *cls._aliases, "label2id", "extra"}:
            raise TypeError(f"{cls.__name__} has no setting {min(unknown)}")
        settings = {name: value for name, value in stored.items() if name in known}
        settings |= {own: stored[name] for name, own in cls._aliases.items() if stored.get(name) is not None}
        extra = {name: value for name, value in stored.items() if name not in {*known, *cls._aliases, *_DERIVED}}
        try:
            if stored["model_type"] != cls.model_type:
                raise ValueError(f"its architecture is {stored['model_type']!r}, not {cls.model_type!r}")
            config = cls(**{**settings, "id2label": settings.get("id2label") or {}}, extra=extra)
            for name, value in extra.items():  # a subclass's default would hide an entry of `extra`
                (config.__setattr__ if config._added(name) else config._check)(name, value)
        except ValueError as error:
            raise ValueError(f"cannot load {name_or_folder}: {error}") from None
        if overrides.get("num_labels", config.num_labels) != config.num_labels:
            config.id2label = {}  # the stored labels are for another task
        for name in sorted(overrides):  # so that num_labels comes after the labels' names
            setattr(config, name, overrides[name])
        return config

    def to_dict(self) -> Settings:
        """The settings as config.json holds them."""
        settings = {name: value for name, value in vars(self).items() if name not in ("num_labels", "extra")}
        return copy.deepcopy({**self.extra, **settings, "label2id": self.label2id, "model_type": self.model_type})


@dataclasses.dataclass(kw_only=True)
class BertConfig(Config):
    """The settings of a BERT model, with transformers' names. The defaults are BERT-base's."""

    model_type = "bert"
    _fixed: ClassVar = {**Config._fixed, "is_decoder": False, "is_causal": False, "position_embedding_type": "absolute"}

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
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0

    @property
    def _head_dropout(self) -> float:
        return self.hidden_dropout_prob if self.classifier_dropout is None else self.classifier_dropout


def read_config(source: StrPath, revision: str | None) -> Settings:
    """A model's config.json, with the `model_type` that the first BERT checkpoints lack."""
    stored = hub.read_json(hub.find(source, "config.json", revision=revision))
    if stored.get("rope_scaling"):  # as in transformers, the older entry replaces the newer
        stored.pop("rope_parameters", None)
    return {"model_type": "bert" if "num_attention_heads" in stored else "unknown", **stored}


def _unnamed(count: int) -> dict[int, str]:
    return {index: f"LABEL_{index}" for index in range(count)}


def check_type(name: str, kind: Any, value: Any) -> None:
    """Refuse a setting that its annotation does not allow, or a size that no model has."""
    kinds = [typing.get_origin(each) or each for each in (kind.__args__ if isinstance(kind, UnionType) else [kind])]
    if kinds[0] is float:
        fits, wanted = isinstance(value, int | float) and 0 <= value < math.inf, "a number of at least 0"
    elif kinds[0] is int and not name.endswith("token_id"):
        least = 0 if name in ("num_labels", "top_k", "min_new_tokens") or "layer" in name else 1
        fits, wanted = type(value) is int and value >= least, f"a whole number of at least {least}"
    else:
        fits, wanted = isinstance(value, tuple(kinds)), "a whole number" if int in kinds else f"a {kinds[0].__name__}"
    if not fits and not (value is None and NoneType in kinds):
        raise ValueError(f"{name} must be {wanted}, not {value!r}")
