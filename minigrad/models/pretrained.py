"""What all models share: initial weights, and loading and saving in the Hugging Face layout."""

import re
import warnings
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self

from .._files import StrPath
from ..engine.random import get_rng_state, set_rng_state
from ..nn import Embedding, LayerNorm, Linear, Module, RMSNorm, init
from ..runtime.callers import is_ours
from ..runtime.dtypes import DType, float32
from ..runtime.memory import empty_cache
from ..serialization import load, save
from ..tensors.functions import equal
from ..tensors.tensor import Tensor
from . import hub
from .blocks import Conv1D
from .config import Config, read_config

_Weights = dict[str, Tensor]
_WEIGHTS, _GENERATION = "model.safetensors", "generation_config.json"
# Older checkpoints store these, although they follow from the config.
_CONSTANTS = re.compile(r"\.(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias)$")
# Their heads have the same names and shapes, so only the config tells them apart.
_CLASSIFIERS = re.compile("For(SequenceClassification|TokenClassification|MultipleChoice)$")


class Pretrained(Module):
    """A model with a `config`. A family's bare model, which has no head, names its parts."""

    config_class: ClassVar[type[Config]]
    base_model_prefix: ClassVar[str]  # the attribute under which a model with a head has the bare one
    _words: ClassVar[str]  # the word embeddings, within the bare model
    _output: ClassVar[str]  # the layer that scores words, and may share their weight

    def __init__(self, config: object) -> None:
        super().__init__()
        if getattr(config, "model_type", None) != self.config_class.model_type or not isinstance(config, Config):
            wanted, given = self.config_class.__name__, type(config).__name__
            raise TypeError(f"{type(self).__name__} takes a {wanted}, not a {given}; to load one, use from_pretrained")
        self.config: Any = config

    @property
    def base_model(self) -> Any:
        """The model without its head."""
        return vars(self).get(self.base_model_prefix, self)

    def get_input_embeddings(self) -> Any:
        """The `Embedding` that turns `input_ids` into `inputs_embeds`."""
        return attrgetter(self._words)(self.base_model)

    def _tie(self) -> None:
        if self.config.tie_word_embeddings:
            self.get_submodule(self._output).weight = self.get_input_embeddings().weight

    def _initialize(self, modules: Iterable[Module], only: set[int] | None = None) -> None:
        """Give the parameters of `modules`, or `only` those with these ids, the initial values of transformers."""
        for module in (each for each in modules if isinstance(each, Linear | Conv1D | Embedding | LayerNorm | RMSNorm)):
            for name, parameter in module.named_parameters():
                if only is not None and id(parameter) not in only:
                    continue
                if parameter.ndim == 1:
                    init.constant_(parameter, name == "weight")
                else:
                    init.normal_(parameter, std=self.config.initializer_range)
                if isinstance(module, Embedding) and module.padding_idx is not None:
                    parameter.detach()[module.padding_idx] = 0

    @classmethod
    def _blank(cls, config: Config) -> Self:
        """A model whose weights are about to be replaced. Only our own layers are sure to be initialised later."""
        token, state = init._skipping.set(is_ours(cls.__module__)), get_rng_state()
        try:
            return cls(config)
        finally:
            init._skipping.reset(token)
            set_rng_state(state)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: StrPath,
        *,
        revision: str | None = None,
        dtype: DType = float32,
        ignore_mismatched_sizes: bool = False,
        **overrides: object,
    ) -> Self:
        """The model in a folder or on the Hugging Face Hub, on the CPU and in eval mode.

        `overrides` replace settings of its config, such as `num_labels`. A head that the checkpoint lacks starts
        at random, with a warning; with `ignore_mismatched_sizes`, so does a head that it has in another size.
        """
        source = name_or_folder
        model = cls._blank(cls.config_class.from_pretrained(source, revision=revision, **overrides))
        stored = _read_weights(source, revision, f"{cls.base_model_prefix}.", dtype)
        empty_cache()  # of the file's own tensors, where they were cast
        # A checkpoint is of no use without these. The pooler, the heads and a subclass's layers can be trained afresh.
        parts = (model if is_ours(cls.__module__) else cls._architecture()._blank(model.config)).base_model
        backbone = tuple(f"{name}." for name, _ in parts.named_children() if name != "pooler")
        fresh = model._adopt(stored, backbone, source, ignore_mismatched_sizes)
        model._initialize(model.modules(), only=set(map(id, fresh.values())))
        if fresh:
            message = f"{source} has no fitting weights for {_listed(fresh)}; they are random until trained"
            warnings.warn(message, stacklevel=2)
        if unused := [name for name in sorted(stored) if name.startswith(backbone)]:
            warnings.warn(f"{cls.__name__} does not use the weights {_listed(unused)} of {source}", stacklevel=2)
        ours = model._architecture().__name__
        if _CLASSIFIERS.search(ours) and not any(name.startswith("classifier") for name in fresh):
            for other in map(str, read_config(source, revision).get("architectures") or ()):
                if (task := _CLASSIFIERS.search(other)) and not ours.endswith(task[0]):
                    message = f"{source} has the head of a {other}; in a {ours} it is as good as random until trained"
                    warnings.warn(message, stacklevel=2)
        if hasattr(model, "generation_config"):
            stated = hub.read_optional(source, _GENERATION, revision).items()
            model.generation_config = SimpleNamespace(**{name: x for name, x in stated if name not in overrides})
        return model.to(dtype).eval()

    @classmethod
    def _architecture(cls) -> Any:
        """The library's class that this model is, or derives from."""
        return next(kind for kind in cls.__mro__ if is_ours(kind.__module__))

    def _adopt(self, stored: _Weights, backbone: tuple[str, ...], source: StrPath, lenient: bool) -> _Weights:
        """Move the tensors that fit out of `stored` into the model. Returns the parameters that got none."""
        output, prefix = stored.get(f"{self._output}.weight"), f"{self.base_model_prefix}."
        tied = self.config.tie_word_embeddings
        if tied and output is not None and not equal(stored.setdefault(f"{self._words}.weight", output), output):
            problem = f"its config ties {self._output} to the word embeddings, but their weights differ"
            raise ValueError(f"cannot load {source}: {problem}; pass tie_word_embeddings=False")
        # A shared parameter may be stored under any of its names.
        names = [(name.removeprefix(prefix), x) for name, x in self.named_parameters(remove_duplicate=False)]
        values = {id(parameter): stored.pop(key) for key, parameter in names if key in stored}
        fresh: _Weights = {}
        for name, parameter in self.named_parameters():
            value, needed = values.pop(id(parameter), None), name.removeprefix(prefix).startswith(backbone)
            if value is not None and value.shape == parameter.shape:
                if not value.is_floating_point():
                    raise ValueError(f"cannot load {source}: {name} is {value.dtype}; quantised weights do not load")
                parameter.data = value
            elif value is not None and (needed or not lenient):
                advice = "" if needed else "; pass ignore_mismatched_sizes=True for a new head"
                shapes = f"{name} has shape {value.shape}, but the config needs {parameter.shape}"
                raise ValueError(f"cannot load {source}: {shapes}{advice}")
            else:
                fresh[name] = parameter
        if missing := [name for name in fresh if name.removeprefix(prefix).startswith(backbone)]:
            raise ValueError(f"cannot load {source}: it lacks the weights {_listed(missing)}")
        return fresh

    def save_pretrained(self, save_directory: StrPath) -> None:
        """Write config.json and model.safetensors into a folder, for `from_pretrained` here or in transformers."""
        state, distinct = self.state_dict(), dict(self.named_parameters())
        settings = {**self.config.to_dict(), "architectures": [self._architecture().__name__]}
        settings["dtype"] = str(next(self.parameters()).dtype)
        if f"{self._output}.weight" in state:  # the weights say whether they are tied, whatever the config does
            settings["tie_word_embeddings"] = f"{self._output}.weight" not in distinct
        if settings["tie_word_embeddings"]:
            state = {name: x for name, x in state.items() if name in distinct or not name.startswith(self._output)}
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        save(state, folder / _WEIGHTS)
        hub.write_json(folder / "config.json", settings)
        if hasattr(self, "generation_config"):
            tokens = {name: value for name, value in settings.items() if name.endswith("_token_id")}
            hub.write_json(folder / _GENERATION, tokens | vars(self.generation_config))
        # After the writing, since a warning may be raised, and trained weights must not be lost to it.
        wanted = self._architecture()._blank(self.config_class.from_pretrained(folder)).named_parameters()
        unfit = [name for name, x in wanted if name not in state or state[name].shape != x.shape]
        if unfit := [name for name in unfit if "pooler." not in name]:
            message = f"{folder} will not load as it was: its config needs {_listed(unfit)}, which the model lacks"
            warnings.warn(f"{message} or has in another shape", stacklevel=2)


def _read_weights(source: StrPath, revision: str | None, prefix: str, dtype: DType) -> _Weights:
    """A checkpoint's tensors under today's names, without the family's prefix."""
    try:
        paths = [hub.find(source, _WEIGHTS, _WEIGHTS + ".index.json", revision=revision)]
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{error} (a pytorch_model.bin is a pickle, and is never read)") from None
    if paths[0].suffix == ".json":
        shards = hub.read_json(paths[0]).get("weight_map")
        if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
            raise ValueError(f"{paths[0]} needs a weight_map that names files beside it")
        paths = [hub.find(source, name, revision=revision) for name in sorted(set(shards.values()))]
    stored = {}
    for path in paths:
        tensors = load(path)
        if not isinstance(tensors, dict) or not all(isinstance(value, Tensor) for value in tensors.values()):
            raise ValueError(f"{path} holds nested state, not just a model's weights")
        while tensors:  # cast one at a time and the newest first, so that each takes the memory that others left
            name, value = tensors.popitem()
            name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name.removeprefix(prefix)))
            if not _CONSTANTS.search(name):
                stored[name] = value.to(dtype) if value.is_floating_point() else value
    return stored


def _listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
