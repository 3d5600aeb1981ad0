"""Choosing a model's class by its config."""

from typing import Any

from .._files import StrPath
from . import bert, distilbert, gpt2, llama, qwen, roberta
from .config import Config, read_config
from .generation import CausalLM
from .pretrained import Pretrained
from .tasks import MaskedLM, SequenceClassifier, TokenClassifier


class _Auto:
    """Stands for one model of each family, and chooses among them by the config."""

    def __init__(self, kinds: list[Any]) -> None:
        self._kinds: dict[str, type[Pretrained]] = {kind.config_class.model_type: kind for kind in kinds}

    def from_pretrained(self, name_or_folder: StrPath, *, revision: str | None = None, **options: Any) -> Any:
        """The model in a folder or on the Hugging Face Hub; the arguments are those of each model's own method."""
        return self._find(name_or_folder, revision).from_pretrained(name_or_folder, revision=revision, **options)

    def from_config(self, config: Config) -> Any:
        """A model with random weights."""
        return self._choose(config.model_type, f"a {type(config).__name__}")(config)

    def _find(self, source: StrPath, revision: str | None) -> type[Pretrained]:
        return self._choose(str(read_config(source, revision)["model_type"]), source)

    def _choose(self, model_type: str, source: StrPath) -> type[Pretrained]:
        if model_type not in self._kinds:
            known = ", ".join(kind.__name__ for kind in self._kinds.values())
            raise ValueError(f"cannot load {source}: its architecture is {model_type!r}, which is none of {known}")
        return self._kinds[model_type]


class AutoConfig:
    """Chooses the class of a model's settings by its config.json."""

    @staticmethod
    def from_pretrained(name_or_folder: StrPath, *, revision: str | None = None, **overrides: object) -> Config:
        """The settings of the model in a folder or on the Hugging Face Hub, with `overrides` in place of some."""
        kind = AutoModel._find(name_or_folder, revision).config_class
        return kind.from_pretrained(name_or_folder, revision=revision, **overrides)


_ENCODERS = [bert.BertModel, roberta.RobertaModel, distilbert.DistilBertModel]
AutoModel = _Auto([*_ENCODERS, gpt2.GPT2Model, llama.LlamaModel, qwen.Qwen2Model, qwen.Qwen3Model])
AutoModelForCausalLM = _Auto(CausalLM.__subclasses__())
AutoModelForMaskedLM = _Auto(MaskedLM.__subclasses__())
AutoModelForSequenceClassification = _Auto(SequenceClassifier.__subclasses__())
AutoModelForTokenClassification = _Auto(TokenClassifier.__subclasses__())
