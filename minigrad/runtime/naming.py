"""The names of devices."""

from __future__ import annotations

import re


class device:
    """Where a tensor lives: `device("cpu")`, `device("cuda")` or `device("cuda:1")`."""

    def __init__(self, type: str | int | device, index: int | None = None) -> None:
        type = f"cuda:{type}" if isinstance(type, int) else type
        name = str(type) if index is None else f"{type}:{index}"
        match = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
        if match is None:
            note = " (minigrad leaves out the meta device; build the model on the CPU)" * (name == "meta")
            raise ValueError(f"unknown device {name!r}{note}; use 'cpu', 'cuda' or 'cuda:N'")
        self.type: str = name.partition(":")[0]
        self.index: int | None = None if match[1] is None else int(match[1])

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device('{self}')"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str | device) and str(other) == str(self)

    def __hash__(self) -> int:
        return hash(str(self))


def gpu(op: str, name: str | int | device | None) -> device:
    """The GPU of this name or number, by default the first."""
    place = device("cuda" if name is None else name)
    if place.type != "cuda":
        raise ValueError(f"{op}: expected a CUDA device, got {place}")
    return place
