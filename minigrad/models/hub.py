"""Finding the files of a model, in a folder or on the Hugging Face Hub."""

import importlib
import json
import os
import re
from pathlib import Path
from types import ModuleType

from .._files import StrPath, replacing
from .._types import Settings


def require(package: str) -> ModuleType:
    """Import a package of the `pretrained` extra."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(f'this needs {package}: run pip install ".[pretrained]" in the minigrad checkout') from error


def find(source: StrPath, *names: str, revision: str | None = None) -> Path:
    """The first of the named files that `source` has. Any folder is local; else "name" or "owner/name" is fetched."""
    wanted, cause = " or ".join(names), ""
    if os.path.isdir(source):
        for path in (Path(source, name) for name in names):
            if path.is_file():
                return path
        raise FileNotFoundError(f"the folder {source} has no {wanted}")
    if not isinstance(source, str) or os.path.exists(source) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source):
        raise FileNotFoundError(f"{source} is not a folder")
    hub = require("huggingface_hub")
    for name in names:
        try:
            return Path(hub.hf_hub_download(source, name, revision=revision))
        except (hub.errors.EntryNotFoundError, hub.errors.HfHubHTTPError) as error:
            cause = " ".join(str(error).split())
    raise FileNotFoundError(f"{source} is not a folder, and the Hugging Face Hub gave no {wanted} for it: {cause}")


def read_json(path: Path) -> Settings:
    """The JSON object in a file."""
    try:
        settings = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{path} holds a {type(settings).__name__}, not a JSON object")
    return settings


def read_optional(source: StrPath, name: str, revision: str | None) -> Settings:
    """The JSON object in a file that a model may lack."""
    try:
        return read_json(find(source, name, revision=revision))
    except FileNotFoundError:
        return {}


def write_json(path: Path, settings: Settings) -> None:
    """Replace a file by a JSON object. Arrays are written as lists, and what JSON has no form for as text."""
    encoder = json.JSONEncoder(indent=2, ensure_ascii=False, default=lambda x: getattr(x, "tolist", lambda: str(x))())
    write_text(path, encoder.encode(settings))


def write_text(path: Path, text: str) -> None:
    """Replace a file by `text` in one step."""
    with replacing(path) as draft:
        draft.write_text(text + "\n", encoding="utf-8")
