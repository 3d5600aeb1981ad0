"""Writing to a path or a file object. A file is replaced in one step."""

import contextlib
import glob
import io
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

StrPath = str | os.PathLike[str]
File = StrPath | IO[bytes]

_ABANDONED_AFTER = 3600  # seconds; a younger draft may be another process's save in progress


@contextlib.contextmanager
def writing(target: File) -> Iterator[IO[bytes]]:
    """Give a file to write and seek in. `target` gets its contents only once they are whole."""
    if isinstance(target, str | os.PathLike):
        with replacing(target) as draft, draft.open("wb") as file:
            yield file
    else:
        yield (buffer := io.BytesIO())
        target.write(buffer.getbuffer())
        target.flush()


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Give a draft file to write. It takes the place of `path` only once it is whole and on the disk."""
    target = Path(os.path.realpath(path))  # write through a link, as `open` does
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it is a folder or a device, not a file")
    prefix = f".{target.name[:40]}.draft-"
    _remove_abandoned(target.parent, prefix)
    try:
        # A folder, because a writer may make temporary files of its own next to the draft.
        with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as folder:
            draft = Path(folder, "draft")
            draft.touch()
            mode = stat.S_IMODE((target if target.exists() else draft).stat().st_mode)
            yield draft
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            with contextlib.suppress(PermissionError):  # FAT and some network shares have no modes
                draft.chmod(mode)
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) if error.errno else error from None
    _sync(target.parent)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Delete the drafts that killed processes left behind."""
    for draft in folder.glob(glob.escape(prefix) + "*"):
        with contextlib.suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(draft)


def _sync(folder: Path) -> None:
    """Make a rename outlast a power cut, where the system lets a folder be synced."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
