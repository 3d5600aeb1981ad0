"""Loading and saving BERT weights in the Hugging Face layout."""

import json
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from .._files import StrPath
from ..backend.dtypes import DType, float32
from ..core.functions import equal
from ..core.tensor import Tensor
from ..nn import Embedding, LayerNorm, Linear, Module, init
from ..serialization import load, save
from . import hub
from .config import BertConfig

_WEIGHTS = "model.safetensors"
_WORDS, _DECODER, _BIAS = "embeddings.word_embeddings.weight", "cls.predictions.decoder", "cls.predictions.bias"
# A checkpoint is of no use without these. The pooler and the heads can be trained afresh.
_BACKBONE = ("embeddings.", "encoder.")


class PretrainedBert(Module):
    """What the BERT models share: their `config`, initial weights, loading and saving."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        if not isinstance(config, BertConfig):
            raise TypeError(f"{type(self).__name__} takes a BertConfig; to load {config!r}, use from_pretrained")
        self.config = config

    def _initialize(self, modules: Iterable[Module], only: set[int] | None = None) -> None:
        """Give the parameters of `modules`, or `only` those with these ids, BERT's initial values."""
        for module in (module for module in modules if isinstance(module, Linear | Embedding | LayerNorm)):
            for name, parameter in module.named_parameters():
                if only is not None and id(parameter) not in only:
                    continue
                if name == "bias" or isinstance(module, LayerNorm):
                    init.constant_(parameter, name == "weight")
                else:
                    init.normal_(parameter, std=self.config.initializer_range)
                if isinstance(module, Embedding) and module.padding_idx is not None:
                    parameter.detach()[module.padding_idx] = 0

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: StrPath,
        *,
        revision: str | None = None,
        dtype: DType = float32,
        ignore_mismatched_sizes: bool = False,
        **overrides: Any,
    ) -> Self:
        """The model in a folder or on the Hugging Face Hub, on the CPU and in eval mode.

        `overrides` replace settings of its config, such as `num_labels`. A head that the checkpoint lacks starts
        at random, with a warning; with `ignore_mismatched_sizes`, so does a head that it has in another size.
        """
        config = BertConfig.from_pretrained(name_or_folder, revision=revision, **overrides)
        stored = _with_ties(_read_weights(name_or_folder, revision), config, name_or_folder)
        token = init._skipping.set(True)
        try:
            model = cls(config)
        finally:
            init._skipping.reset(token)
        fresh = model._adopt(stored, name_or_folder, ignore_mismatched_sizes)
        model._initialize(model.modules(), only=set(map(id, fresh.values())))
        if fresh:
            message = f"{name_or_folder} has no fitting weights for {_listed(fresh)}; they are random until trained"
            warnings.warn(message, stacklevel=2)
        if unused := [name for name in stored if name.startswith(_BACKBONE)]:
            warnings.warn(
                f"{cls.__name__} does not use the weights {_listed(unused)} of {name_or_folder}", stacklevel=2
            )
        return model.to(dtype).eval()

    def _adopt(self, stored: dict[str, Tensor], source: StrPath, ignore_mismatched_sizes: bool) -> dict[str, Tensor]:
        """Move the tensors that fit out of `stored` into the model. Returns the parameters that got none."""
        fresh: dict[str, Tensor] = {}
        for name, parameter in self.named_parameters():
            key = name.removeprefix("bert.")
            value = stored.pop(key, None)
            if value is not None and value.shape == parameter.shape:
                if not value.is_floating_point():
                    raise ValueError(f"cannot load {source}: {name} is {value.dtype}; quantised weights do not load")
                parameter.data = value
            elif value is not None and (key.startswith(_BACKBONE) or not ignore_mismatched_sizes):
                advice = "" if key.startswith(_BACKBONE) else "; pass ignore_mismatched_sizes=True for a new head"
                shapes = f"{name} has shape {value.shape}, but the config needs {parameter.shape}"
                raise ValueError(f"cannot load {source}: {shapes}{advice}")
            else:
                fresh[name] = parameter
        if missing := [name for name in fresh if name.removeprefix("bert.").startswith(_BACKBONE)]:
            raise ValueError(f"cannot load {source}: it lacks the weights {_listed(missing)}")
        return fresh

    def save_pretrained(self, save_directory: StrPath) -> None:
        """Write config.json and model.safetensors into a folder, for `from_pretrained` here or in transformers."""
        state, dtype = self.state_dict(), next(self.parameters()).dtype
        if self.config.tie_word_embeddings:
            state = {name: value for name, value in state.items() if not name.startswith(_DECODER)}
        settings = {**self.config.to_dict(), "architectures": [type(self).__name__], "dtype": str(dtype)}
        text, folder = json.dumps(settings, indent=2, ensure_ascii=False), Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        save(state, folder / _WEIGHTS)
        hub.write_text(folder / "config.json", text)


def _read_weights(source: StrPath, revision: str | None) -> dict[str, Tensor]:
    """A checkpoint's tensors under today's names, without the "bert." prefix."""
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
        for name, value in tensors.items():
            name = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", name.removeprefix("bert.")))
            stored[name] = value
    for constant in ("embeddings.position_ids", "embeddings.token_type_ids"):
        stored.pop(constant, None)
    return stored


def _with_ties(stored: dict[str, Tensor], config: BertConfig, source: StrPath) -> dict[str, Tensor]:
    """A tied weight may be stored under either of its names, or both. Give it the one that the models look for."""
    if _DECODER + ".bias" in stored:
        stored[_BIAS] = stored[_DECODER + ".bias"]
    decoder = stored.get(_DECODER + ".weight")
    if config.tie_word_embeddings and decoder is not None and not equal(stored.setdefault(_WORDS, decoder), decoder):
        raise ValueError(
            f"cannot load {source}: its config ties the decoder to the word embeddings, but their weights differ; "
            "pass tie_word_embeddings=False"
        )
    return stored


def _listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
