"""Text for the examples: a user's file, or the language reference that ships with Python."""

import json
import re
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics


def read_text(path):
    """The text of a file in UTF-8, UTF-16 or Windows-1252, with accents composed and any line ends as "\\n"."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)  # knows the BOMs, and UTF-16 without one
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace") if encoding == "utf-8" else "\0"
    if "\0" in text or len(re.findall("[\x01-\x08\x0e-\x1f\ufffd]", text)) > len(text) / 50:
        raise ValueError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def python_reference():
    """The Python language reference. Its topics overlap, so each paragraph is taken only once."""
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(filter(None, paragraphs)))
