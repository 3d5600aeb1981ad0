"""A model's tokenizer, from the `tokenizers` library."""

import json
from pathlib import Path
from typing import Any

from .._files import StrPath
from . import hub
from .config import BertConfig


def load_tokenizer(name_or_folder: StrPath, *, max_length: int | None = None, revision: str | None = None) -> Any:
    """The `tokenizers.Tokenizer` of a model. Whatever its file says, it pads a batch to its longest text.

    It cuts texts at `max_length` tokens, or at as many as the model takes if that is fewer.
    """
    tokenizers = hub.require("tokenizers")
    most = BertConfig.from_pretrained(name_or_folder, revision=revision).max_position_embeddings
    if max_length is not None and max_length < 3:
        raise ValueError(f"max_length must be at least 3, for a word and the marks around it, not {max_length}")
    path = hub.find(name_or_folder, "tokenizer.json", "vocab.txt", revision=revision)
    try:
        settings = hub.read_json(hub.find(name_or_folder, "tokenizer_config.json", revision=revision))
    except FileNotFoundError:
        settings = {}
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
    pad = "<pad>" if tokenizer.token_to_id("[PAD]") is None else "[PAD]"
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(pad) or 0, pad_token=pad)
    tokenizer.enable_truncation(min(most, max_length or most))
    return tokenizer


def save_tokenizer(tokenizer: Any, save_directory: StrPath) -> None:
    """Write a tokenizer into a model's folder, for `load_tokenizer` or transformers' `AutoTokenizer`."""
    # Without a class named here, transformers would assume BERT's defaults and lower-case a cased model's text.
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "token_type_ids", "attention_mask"],
    }
    for token in tokenizer.get_added_tokens_decoder().values():
        if (role := token.content.strip("[]<>").lower()) in ("pad", "unk", "cls", "sep", "mask"):
            settings[f"{role}_token"] = token.content
    if tokenizer.truncation:
        settings["model_max_length"] = tokenizer.truncation["max_length"]
    folder = Path(save_directory)
    folder.mkdir(parents=True, exist_ok=True)
    hub.write_text(folder / "tokenizer.json", tokenizer.to_str())
    hub.write_text(folder / "tokenizer_config.json", json.dumps(settings, indent=2))
