"""A model's tokenizer, from the `tokenizers` library."""

from pathlib import Path
from typing import Any

from .._files import StrPath
from .._types import Settings
from . import hub
from .auto import AutoModel
from .decoder import DecoderConfig

_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>")


def load_tokenizer(name_or_folder: StrPath, *, max_length: int | None = None, revision: str | None = None) -> Any:
    """The `tokenizers.Tokenizer` of a model. Whatever its file says, it pads a batch to its longest text.

    A decoder's pads on the left, as `generate` needs. It cuts texts at `max_length` tokens, or at as many as the model
    takes if that is fewer.
    """
    tokenizers = hub.require("tokenizers")
    if not tokenizers.__version__.startswith("0."):
        raise ImportError(f'tokenizers {tokenizers.__version__} has another interface: run pip install "tokenizers<1"')
    config = AutoModel._find(name_or_folder, revision).config_class.from_pretrained(name_or_folder, revision=revision)
    most = config._most_tokens
    if max_length is not None and max_length < 3:
        raise ValueError(f"max_length must be at least 3, for a word and the marks around it, not {max_length}")
    path = hub.find(name_or_folder, "tokenizer.json", "vocab.txt", revision=revision)
    settings = hub.read_optional(name_or_folder, "tokenizer_config.json", revision)
    try:
        if path.suffix == ".txt":
            wordpiece = tokenizers.BertWordPieceTokenizer(
                str(path),
                lowercase=settings.get("do_lower_case", True),
                strip_accents=settings.get("strip_accents"),
                handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            )
            tokenizer = tokenizers.Tokenizer.from_str(wordpiece.to_str())
        else:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"cannot read the tokenizer {path}: {error}") from None
    # Most decoders have no mark for padding, and use that for the end of a text.
    marks = ["[PAD]", "<pad>", str(settings.get("pad_token")), *_ENDS]
    pad = next((mark for mark in marks if tokenizer.token_to_id(mark) is not None), tokenizer.id_to_token(0))
    side = "left" if isinstance(config, DecoderConfig) else "right"
    tokenizer.enable_padding(direction=side, pad_id=tokenizer.token_to_id(pad), pad_token=pad)
    tokenizer.enable_truncation(min(most, max_length or most))
    return tokenizer


def save_tokenizer(tokenizer: Any, save_directory: StrPath) -> None:
    """Write a tokenizer into a model's folder, for `load_tokenizer` or transformers' `AutoTokenizer`."""
    # Without a class named here, transformers would assume BERT's defaults and lower-case a cased model's text.
    settings: Settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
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
