"""Edits that NumPy makes to a tensor's memory. No version counts them, so checksums stand in."""

import weakref
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from .node import Memory, Version


def _checksum(array: np.ndarray) -> int:
    return xxh3_64_intdigest(np.ravel(array, "K").view(np.uint8).data)


class Stamp(NamedTuple):
    """What a node notes in the place of the version when it keeps an array that NumPy can edit."""

    version: int
    checksum: int | None

    def __reduce__(self) -> tuple[object, ...]:
        return Stamp, (self.version, None)  # a compiled plan makes its nodes again around other values


def stamp(memory: Memory, array: object) -> int | Stamp:
    """What a node notes of an array that it keeps."""
    if not memory.exposed:
        return memory.version
    return Stamp(memory.version, _checksum(array) if isinstance(array, np.ndarray) else None)


def expose(memory: Memory, array: np.ndarray) -> None:
    """Call this before NumPy is handed an array. For the nodes that keep some of it already, all is summed once."""
    if not memory.exposed:
        owner: object = array
        while (owner := getattr(owner, "base", None)) is not None:
            array = owner if isinstance(owner, np.ndarray) else array
        memory.exposed, memory.at_exposure = True, (weakref.ref(array), _checksum(array))


def is_unchanged(memory: Memory, array: object, noted: Version) -> bool:
    """Whether an array that a node keeps is still what it was."""
    if isinstance(noted, Stamp):
        return memory.version == noted.version if noted.checksum is None else stamp(memory, array) == noted
    reference, checksum = memory.at_exposure or (None, None)
    whole = reference and reference()
    return memory.version == noted and (whole is None or _checksum(whole) == checksum)
