"""What all models share: initial weights, and loading and saving in the Hugging Face layout."""

import copy
import re
import warnings
import weakref
from collections.abc import Iterable
from operator import attrgetter, index
from pathlib import Path
from typing import Any, ClassVar, Self

from .._files import StrPath
from .._types import StateDict
from ..engine.random import get_rng_state, set_rng_state
from ..nn import Embedding, LayerNorm, Linear, Module, RMSNorm, init
from ..nn.state import overrides as has_own
from ..optim.optimizer import order_checks
from ..runtime.callers import is_ours
from ..runtime.dtypes import DType, float32
from ..serialization import load_cast, save
from ..tensors.functions import cat, equal
from ..tensors.tensor import Tensor
from . import hub
from .blocks import Conv1D
from .config import Config, read_config

_WEIGHTS, _GENERATION = "model.safetensors", "generation_config.json"
# What a checkpoint may hold beyond a model's weights: the heads of other tasks, and constants of older versions.
_SPARE = re.compile(
    r"^(cls|lm_head|(pre_)?classifier|vocab_\w+|qa_outputs|score|multiple_choice_head|(\w+\.)?pooler)\."
    r"|\.(position_ids|token_type_ids|inv_freq|attn\.(masked_)?bias)$"
)
# Their heads have the same names and shapes, so only the config tells them apart.
_CLASSIFIERS = re.compile("For(SequenceClassification|TokenClassification|MultipleChoice)$")
# Two parts of one layer that we list in this order, and transformers in the other. Stored states rely on ours.
_SWAPPED = re.compile(r" (\S+\.\d+\.)(intermediate|output|ffn|ln_2)\..* \1(attention|sa_layer_norm|attn)\.")
_models: "weakref.WeakValueDictionary[int, Pretrained]" = weakref.WeakValueDictionary()


class Pretrained(Module):
    """A model with a `config`. A family's bare model, which has no head, names its parts."""

    config_class: ClassVar[type[Config]]
    base_model_prefix: ClassVar[str]  # the attribute under which a model with a head has the bare one
    _prefix: ClassVar[str] = ""  # that and a dot, in a model with a head
    _words: ClassVar[str]  # the word embeddings, within the bare model
    _output: ClassVar[str]  # the layer that scores words, and may share their weight

    def __new__(cls, *args: object, **kwargs: object) -> Self:  # copies and unpickled models come this way too
        model = super().__new__(cls)
        _models[id(model)] = model
        return model

    def __init__(self, config: object) -> None:
        super().__init__()
        if getattr(config, "model_type", None) != self.config_class.model_type or not isinstance(config, Config):
            wanted, given = self.config_class.__name__, type(config).__name__
            raise TypeError(f"{type(self).__name__} takes a {wanted}, not a {given}; to load one, use from_pretrained")
        self.config: Any = config

    @property
    def base_model(self) -> Any:
        """The model without its head."""
        return getattr(self, self.base_model_prefix) if self._prefix else self

    def get_input_embeddings(self) -> Any:
        """The `Embedding` that turns `input_ids` into `inputs_embeds`."""
        return attrgetter(self._words)(self.base_model)

    def num_parameters(self, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
        """The number of elements in the parameters. A tied weight counts once."""
        skipped = {id(each.weight) for each in self.modules() if exclude_embeddings and isinstance(each, Embedding)}
        counted = (x for x in self.parameters() if id(x) not in skipped and (x.requires_grad or not only_trainable))
        return sum(map(Tensor.numel, counted))

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> Embedding:
        """Grow or cut the vocabulary, in the embeddings, the head and the config. Returns the embeddings.

        A new token starts as the mean of the others, or without `mean_resizing` as in a new model.
        """
        words, head = self.get_input_embeddings(), dict(self.named_modules()).get(self._output)
        if not isinstance(words, Embedding) or not isinstance(head, Linear | None):
            raise TypeError("cannot resize embeddings or a head that another module has replaced; resize them first")
        count = words.num_embeddings if new_num_tokens is None else new_num_tokens
        count = index(count + -count % (pad_to_multiple_of or 1))
        if count <= (words.padding_idx or 0):
            raise ValueError(f"{count} tokens are too few: the vocabulary must include the id {words.padding_idx or 0}")
        for x in (x for module in (words, head) if module for x in module.parameters() if len(x) != count):
            added = x.new_zeros(max(0, count - len(x)), *x.shape[1:])
            if mean_resizing:
                added += x.detach().float().mean(0)
            elif x.ndim == 2:
                init.normal_(added, std=self.config.initializer_range)
            x.data = cat([x.detach()[:count], added])
        self.config.vocab_size = words.num_embeddings = count
        if head:
            head.out_features = count
        return words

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
        """A model whose weights are about to be replaced. A subclass's constructor runs in full: it may read them."""
        token = init._skipping.set(is_ours(cls.__module__))
        try:
            return cls(config)
        finally:
            init._skipping.reset(token)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: StrPath,
        *,
        config: Config | None = None,
        revision: str | None = None,
        dtype: DType = float32,
        ignore_mismatched_sizes: bool = False,
        **overrides: object,
    ) -> Self:
        """Load a model from a folder or from the Hugging Face Hub.

        A head that the checkpoint lacks is initialised at random, with a warning.

        Args:
            name_or_folder: A local folder, or a model's name on the Hub.
            config: A config to use instead of the model's config.json.
            revision: A branch, tag or commit on the Hub.
            dtype: The dtype of the parameters.
            ignore_mismatched_sizes: Also initialise a head at random if the checkpoint has it in another size.
            **overrides: Settings that replace those of the config, such as `num_labels`.

        Returns:
            The model, on the CPU and in evaluation mode.

        Example:
            >>> config = mg.models.GPT2Config(n_embd=8, n_layer=1, n_head=2)
            >>> mg.models.GPT2LMHeadModel(config).save_pretrained("tiny")
            >>> model = mg.models.GPT2LMHeadModel.from_pretrained("tiny")
            >>> model(mg.tensor([[1, 2, 3]])).logits.shape
            (1, 3, 50257)
        """
        source, random_state = name_or_folder, get_rng_state()
        if config is not None and overrides:
            raise TypeError(f"from_pretrained got both a config and {min(overrides)}; set that in the config")
        config = copy.deepcopy(config) or cls.config_class.from_pretrained(source, revision=revision, **overrides)
        model = cls._blank(config)
        fresh, unused = model._adopt(source, revision, dtype, ignore_mismatched_sizes)
        if fresh:
            start = "random" if is_ours(cls.__module__) else "as the constructor made them"
            message = f"{source} has no matching weights for {_listed(fresh)}; they are {start} until trained"
            warnings.warn(message, stacklevel=2)
        else:  # nothing that the constructor drew is left
            set_rng_state(random_state)
        if unused:
            warnings.warn(f"{cls.__name__} does not use the weights {_listed(unused)} of {source}", stacklevel=2)
        kind = model._architecture().__name__
        if _CLASSIFIERS.search(kind) and not any(name.startswith("classifier.") for name in fresh):
            for other in map(str, read_config(source, revision).get("architectures") or ()):
                if (task := _CLASSIFIERS.search(other)) and not kind.endswith(task[0]):
                    message = f"{source} has the head of a {other}; in a {kind} it is as good as random until trained"
                    warnings.warn(message, stacklevel=2)
        if hasattr(model._architecture(), "generate"):  # older models keep these settings in config.json
            stated = hub.read_optional(source, _GENERATION, revision) or model._for_generation(model.config.extra)
            # A `use_cache` that transformers copied from the config is left over from training.
            skipped = {*overrides, *(("use_cache", "_from_model_config") if stated.get("_from_model_config") else ())}
            vars(model.generation_config).update({name: x for name, x in stated.items() if name not in skipped})
        return model.eval()

    @classmethod
    def _architecture(cls) -> Any:
        """The library's class that this model is, or derives from."""
        return next(kind for kind in cls.__mro__ if is_ours(kind.__module__))

    def _named_tensors(self) -> dict[str, Tensor]:
        return dict([*self.named_parameters(remove_duplicate=False), *self.named_buffers(remove_duplicate=False)])

    def _adopt(self, source: StrPath, revision: str | None, dtype: DType, lenient: bool) -> tuple[list[str], list[str]]:
        """Take a checkpoint's state. Returns the names that got nothing from it, and those of its that went unused."""
        own, ours, family = self._named_tensors(), is_ours(type(self).__module__), f"{self.base_model_prefix}."
        # `dtype` takes the place of float32. A tensor that the constructor gave another dtype keeps that.
        dtypes = {name: dtype if x.dtype == float32 else x.dtype for name, x in own.items() if x.is_floating_point()}
        casts = {each + name.removeprefix(family): x for name, x in dtypes.items() for each in ("", family)} | dtypes
        stored = self._renamed(_read_weights(source, revision, casts))
        # A checkpoint is of no use without these. The pooler, the heads and a subclass's layers can be trained afresh.
        bare = (self if ours else self._architecture()._blank(self.config)).base_model
        needed = {self._prefix + name for name, _ in bare.named_parameters() if not name.startswith("pooler.")}
        self._check_fit(stored, needed, source, lenient)
        # Taking over the memory saves a copy, but an override may not know how.
        options = {} if has_own(self, Module, "load_state_dict") else {"assign": True}
        missing, unused = self.load_state_dict(stored, strict=False, **options) or ([], [])
        # A layer that a subclass has wrapped would be left random, while its weights go unused.
        wrapped = tuple(name.rpartition(".")[0] + "." for name in unused if name in needed)
        if lacking := [name for name in own if name not in stored and (name in needed or name.startswith(wrapped))]:
            raise ValueError(f"cannot load {source}: it lacks the weights {_listed(lacking)}")
        if ours:
            self._initialize(self.modules(), only={id(own[name]) for name in missing})
        for name, x in self._named_tensors().items():
            if name in dtypes and x.is_floating_point():
                x.data = x.detach().to(dtypes[name])
        return missing, sorted(name.removeprefix(family) for name in unused if not _SPARE.search(name))

    def _renamed(self, stored: StateDict) -> StateDict:
        """A checkpoint's entries under this model's names."""
        own, ours, family = self._named_tensors(), self._prefix, f"{self.base_model_prefix}."
        # The prefix is decided once for all names, since a subclass's `norm` and the bare model's differ only by it.
        bare = [name.removeprefix(ours) for name in own if name.startswith(ours)]
        theirs = max((ours, "", family), key=lambda prefix: sum(prefix + name in stored for name in bare))
        parts = tuple({f"{theirs}{name.partition('.')[0]}." for name in bare})
        stored |= {ours + key[len(theirs) :]: stored.pop(key) for key in list(stored) if f"{key}.".startswith(parts)}
        for old in stored.keys() - own.keys():  # the first BERT checkpoints have other names in a LayerNorm
            new = re.sub(r"\.gamma$", ".weight", re.sub(r"\.beta$", ".bias", old))
            if new in own and new not in stored:
                stored[new] = stored.pop(old)
        words, output = f"{ours}{self._words}.weight", f"{self._output}.weight"
        if self.config.tie_word_embeddings and output in stored:
            stored.setdefault(words, stored[output])
        # A shared tensor may be stored under any of its names.
        values = {id(x): stored[name] for name, x in own.items() if name in stored}
        return {name: values[id(x)] for name, x in own.items() if id(x) in values} | stored

    def _check_fit(self, stored: StateDict, needed: set[str], source: StrPath, lenient: bool) -> None:
        """Raise for a stored tensor that does not fit, or if `lenient` and it is not `needed`, take it out."""
        own, words, output = self._named_tensors(), f"{self._prefix}{self._words}.weight", f"{self._output}.weight"
        twice = output in own and own[output] is own.get(words) and stored.get(output) is not stored.get(words)
        if twice and not equal(stored[words], stored[output]):
            problem = f"its config ties {self._output} to the word embeddings, but their weights differ"
            raise ValueError(f"cannot load {source}: {problem}; pass tie_word_embeddings=False")
        for name, x, value in [(name, x, stored[name]) for name, x in own.items() if name in stored]:
            if x.requires_grad and not value.is_floating_point():
                raise ValueError(f"cannot load {source}: {name} is {value.dtype}; quantised weights do not load")
            owner = name.rpartition(".")[0]  # which may know how to take another shape
            if value.shape != x.shape and not has_own(self.get_submodule(owner), Module, "_load_from_state_dict"):
                if name in needed or not lenient:
                    advice = "" if name in needed else "; pass ignore_mismatched_sizes=True for a new head"
                    shapes = f"{name} has shape {value.shape}, but the config needs {x.shape}"
                    raise ValueError(f"cannot load {source}: {shapes}{advice}")
                del stored[name]

    def save_pretrained(self, save_directory: StrPath) -> None:
        """Write config.json and model.safetensors into a folder, for `from_pretrained` here or in transformers."""
        state, own, kind = self.state_dict(), self._named_tensors(), self._architecture()
        settings = {**self.config.to_dict(), "architectures": [kind.__name__]}
        settings["dtype"] = str(max(self.parameters(), key=Tensor.numel).dtype)
        output, distinct = f"{self._output}.weight", dict([*self.named_parameters(), *self.named_buffers()])
        if output in own:  # the weights say whether they are tied, whatever the config does
            settings["tie_word_embeddings"] = any(x is own[output] for x in self.get_input_embeddings().parameters())
        repeated = {output, f"{self._output}.bias"} - distinct.keys() if settings["tie_word_embeddings"] else ()
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        save({name: x for name, x in state.items() if name not in repeated}, folder / _WEIGHTS)
        hub.write_json(folder / "config.json", settings)
        if hasattr(kind, "generate"):
            hub.write_json(folder / _GENERATION, self._for_generation(vars(self.config)) | vars(self.generation_config))
        # After the writing, since a warning may be raised, and trained weights must not be lost to it.
        if not has_own(self, kind, "__init__"):  # what a subclass's constructor builds is not known without running it
            wanted = kind._blank(self.config_class.from_pretrained(folder)).state_dict()
            unfit = [name for name, x in wanted.items() if name not in own or own[name].shape != x.shape]
            if unfit := [name for name in [*unfit, *sorted(state.keys() - wanted)] if "pooler." not in name]:
                message = f"{folder} will not load as it was: the model differs from its config in {_listed(unfit)}"
                warnings.warn(f"{message}; make such changes in the constructor of a subclass", stacklevel=2)


def _check_order(params: list[Tensor]) -> None:
    """Refuse parameters that are in a model's own order where transformers has another. Their shapes may not tell."""
    places = {id(x): place for place, x in enumerate(params)}
    for model in list(_models.values()):
        found = {name: places[id(x)] for name, x in model.named_parameters() if id(x) in places}
        if list(found.values()) == sorted(found.values()) and (pair := _SWAPPED.search(" ".join(["", *found]))):
            raise ValueError(
                f"the state is PyTorch's and is matched by position, but transformers lists {pair[1]}{pair[3]} before "
                f"{pair[1]}{pair[2]}. Give the optimizer each group's parameters in the order of the checkpoint's "
                "model state, as dict.fromkeys(map(model.get_parameter, model_state)) has them"
            )


order_checks.append(_check_order)


def _read_weights(source: StrPath, revision: str | None, dtypes: dict[str, DType]) -> StateDict:
    """A checkpoint's entries. Floating-point tensors are cast to the `dtypes` of their names."""
    names = [name + suffix for name in (_WEIGHTS, "pytorch_model.bin") for suffix in ("", ".index.json")]
    paths = [hub.find(source, *names, revision=revision)]
    shards = hub.read_json(paths[0]).get("weight_map") if paths[0].suffix == ".json" else {}
    if not isinstance(shards, dict) or any(Path(str(name)).name != name for name in shards.values()):
        raise ValueError(f"{paths[0]} needs a weight_map that names files beside it")
    stored: StateDict = {}
    for path in [hub.find(source, name, revision=revision) for name in sorted(set(shards.values()))] or paths:
        entries = load_cast(path, dtypes)
        if not isinstance(entries, dict) or not any(isinstance(value, Tensor) for value in entries.values()):
            raise ValueError(f"{path} holds nested state, not just a model's weights")
        stored |= {name: value for name, value in entries.items() if shards.get(name, path.name) == path.name}
    return stored


def _listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
