"""Text for the examples: a user's file, or the language reference that ships with Python."""

import re
import sys
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import chardet

UTF_8 = ["ascii", "utf-8", "utf-8-sig"]
COMMON = [*UTF_8, *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be"))]
COMMON += ["cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "gb18030", "big5", "cp932", "cp949"]


def note(message):
    print(f"note: {message}", file=sys.stderr)


def read_text(path, encoding=None):
    """The text of a file, with accents composed and any line ends as "\\n". Without an encoding, chardet finds it."""
    try:
        data = Path(path).read_bytes()
        found = encoding or likeliest_encoding(data)
        if "\0" in (text := data.decode(found).removeprefix("\ufeff")):
            raise UnicodeError("it has NUL characters")
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from None
    except (LookupError, UnicodeError) as error:
        raise ValueError(f"{path} is not text, or needs another --encoding: {error}") from None
    if not text.strip():
        raise ValueError(f"{path} is empty")
    if not encoding and found not in UTF_8:
        sample = re.search(r"\S{0,15}[^\0-\x7f]\S{0,15}", text) or re.search(r"\S{1,30}", text)
        note(f"{path} is read as {found}, as in {sample[0]!r}; if that is wrong, give --encoding")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")


def likeliest_encoding(data):
    guesses = chardet.detect_all(data, True, max_bytes=len(data) + 1, include_encodings=COMMON, compat_names=False)
    # A few accents fit many code pages, of which Windows-1252 is by far the most used. "BMW..." passes for a picture.
    return max(guesses, key=lambda g: g["confidence"] * (3 if g["encoding"] == "cp1252" else 1))["encoding"] or "utf-8"


def python_reference():
    """The Python language reference. Its topics overlap, so each paragraph is taken only once."""
    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(filter(None, paragraphs)))
