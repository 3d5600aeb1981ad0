"""Text for the examples: a user's file, or the language reference that ships with Python."""

import json
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics


def note(message):
    print(f"note: {message}", file=sys.stderr)


def read_text(path, encoding=None):
    """The text of a file, by default in UTF-8, -16 or -32, with accents composed and any line ends as "\\n"."""
    try:
        data = Path(path).read_bytes()
        text = data.decode(encoding or json.detect_encoding(data)).removeprefix("\ufeff")
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from None
    except LookupError:
        raise ValueError(f"--encoding {encoding} is an unknown encoding") from None
    except UnicodeDecodeError as error:
        found = f"it is not {error.encoding} at {error.object[max(error.start - 15, 0) : error.end + 5]}"
        raise ValueError(f"{path} is not text, or needs another --encoding, such as Excel's cp1252: {found}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not text, or needs another --encoding: it has NUL characters")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def python_reference():
    """The Python language reference. Its topics overlap, so each paragraph is taken only once."""
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(filter(None, paragraphs)))
