"""A model's tokenizer, from the `tokenizers` library."""

from itertools import product
from pathlib import Path
from types import ModuleType
from typing import Any

from .._files import StrPath
from .._types import Settings
from . import hub
from .auto import AutoConfig
from .decoder import DecoderConfig

_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>")
_WORDPIECE = ("", "Bert", "ConvBert", "DistilBert", "Electra", "MobileBert", "SqueezeBert")  # in a tokenizer_class
#: For each option of a tokenizer's normalizer or pre-tokenizer, the entry of tokenizer_config.json that overrides it.
_OPTIONS = {"lowercase": "do_lower_case", "handle_chinese_chars": "tokenize_chinese_chars"}
_OPTIONS |= {"strip_accents": "strip_accents", "add_prefix_space": "add_prefix_space"}


def load_tokenizer(name_or_folder: StrPath, *, max_length: int | None = None, revision: str | None = None) -> Any:
    """Load a model's tokenizer from a folder or from the Hugging Face Hub.

    Args:
        name_or_folder: A local folder, or a model's name on the Hub.
        max_length: Texts are truncated to this many tokens, or to the model's limit if that is lower.
        revision: A branch, tag or commit on the Hub.

    Returns:
        A `tokenizers.Tokenizer` that pads a batch to its longest text, whatever its file says. For a decoder it pads on
        the left, as `generate` needs.
    """
    tokenizers = hub.require("tokenizers")
    if not tokenizers.__version__.startswith("0."):
        raise ImportError(f'tokenizers {tokenizers.__version__} has another interface: run pip install "tokenizers<1"')
    config = AutoConfig.from_pretrained(name_or_folder, revision=revision)
    most = config._most_tokens
    if max_length is not None and max_length < 3:
        raise ValueError(f"max_length must be at least 3, for one token and the special tokens, not {max_length}")
    path = hub.find(name_or_folder, "tokenizer.json", "vocab.txt", revision=revision)
    settings, added = hub.read_optional(name_or_folder, "tokenizer_config.json", revision), {}
    if "added_tokens_decoder" not in settings:  # older versions of transformers keep these in files of their own
        settings |= hub.read_optional(name_or_folder, "special_tokens_map.json", revision)
        added = hub.read_optional(name_or_folder, "added_tokens.json", revision)
    try:
        tokenizer = _configured(tokenizers, path, settings, added)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"cannot read the tokenizer {path} with the settings beside it: {error}") from None
    # Most decoders have no mark for padding, and use that for the end of a text.
    marks = [_text(settings.get("pad_token")), "[PAD]", "<pad>", *_ENDS]
    pad = next((mark for mark in marks if tokenizer.token_to_id(mark) is not None), tokenizer.id_to_token(0))
    side = "left" if isinstance(config, DecoderConfig) else "right"
    tokenizer.enable_padding(direction=side, pad_id=tokenizer.token_to_id(pad), pad_token=pad)
    cut = settings.get("truncation_side") or (tokenizer.truncation or {}).get("direction", "right")
    tokenizer.enable_truncation(min(most, max_length or most), direction=cut)
    return tokenizer


def _text(token: object) -> str:
    return token["content"] if isinstance(token, dict) else str(token or "")


def _configured(tokenizers: ModuleType, path: Path, settings: Settings, added: dict[str, int]) -> Any:
    """The tokenizer in a file, changed as transformers does by the `settings` and the `added` words beside it."""
    kind = settings.get("tokenizer_class") or ""
    marks = {name: _text(x) for name, x in settings.items() if name.endswith("_token") and isinstance(x, str | dict)}
    if path.suffix == ".json":
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    elif kind.partition("Tokenizer")[0] in _WORDPIECE:
        roles = {name: marks[name] for name in marks.keys() & {"unk_token", "sep_token", "cls_token"}}
        tokenizer = tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(str(path), **roles).to_str())
    else:
        raise ValueError(f"its tokenizer_class is {kind}, which minigrad does not implement")
    if kind not in ("PreTrainedTokenizerFast", "TokenizersBackend"):  # which go by their file
        for part, (option, name) in product((tokenizer.normalizer, tokenizer.pre_tokenizer), _OPTIONS.items()):
            if settings.get(name) is not None and hasattr(part, option):
                setattr(part, option, settings[name])
        if settings.get("add_prefix_space") is False and "\u2581" in "".join(tokenizer.encode("a").tokens):
            raise ValueError("it adds a space before a text, but tokenizer_config.json sets add_prefix_space to False")
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or ()
    special = [*marks.values(), *map(_text, extra.values() if isinstance(extra, dict) else extra)]
    words = {i: {"content": word, "special": word in special} for word, i in added.items() if word not in known}
    for index, word in sorted({int(i): x for i, x in settings.get("added_tokens_decoder", words).items()}.items()):
        tokenizer.add_tokens([tokenizers.AddedToken(**word)])
        if tokenizer.token_to_id(word["content"]) != index:
            raise ValueError(f"the added token {word['content']!r} cannot have the id {index} in this vocabulary")
        known.add(word["content"])
    tokenizer.add_special_tokens([mark for mark in special if mark not in known])
    tokenizer.encode_special_tokens = settings.get("split_special_tokens", False)
    return tokenizer


def save_tokenizer(tokenizer: Any, save_directory: StrPath) -> None:
    """Write a tokenizer into a model's folder, for `load_tokenizer` or transformers' `AutoTokenizer`."""
    # Without a class named here, transformers would assume BERT's defaults and lower-case a cased model's text.
    # With `added_tokens_decoder`, the files of an older tokenizer in the folder are not read.
    settings: Settings = {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": {}}
    settings["split_special_tokens"] = tokenizer.encode_special_tokens  # which tokenizer.json has no place for
    types = [] if tokenizer.token_to_id("[SEP]") is None else ["token_type_ids"]  # which GPT-2 would add as words
    settings["model_input_names"] = ["input_ids", *types, "attention_mask"]
    if tokenizer.padding:
        settings |= {"pad_token": tokenizer.padding["pad_token"], "padding_side": tokenizer.padding["direction"]}
    for token in tokenizer.get_added_tokens_decoder().values():
        role = "eos" if token.content in _ENDS else token.content.strip("[]<>").lower()
        if role in ("pad", "unk", "cls", "sep", "mask", "eos"):
            settings[f"{role}_token"] = token.content
    if tokenizer.truncation:
        settings["model_max_length"] = tokenizer.truncation["max_length"]
    folder = Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    hub.write_text(folder / "tokenizer.json", tokenizer.to_str())
    hub.write_json(folder / "tokenizer_config.json", settings)
