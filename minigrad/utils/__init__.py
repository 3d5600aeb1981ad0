"""Data loading, and recomputation that trades time for memory."""

import typing as _typing

from .._signatures import publish as _publish
from . import checkpoint

if _typing.TYPE_CHECKING:
    from . import data
else:

    def __getattr__(name: str) -> object:
        """`data` is loaded when it is first named, so that importing minigrad stays quick."""
        if name != "data":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import minigrad.utils.data

        return minigrad.utils.data


__all__ = ["checkpoint", "data"]
_publish(checkpoint.checkpoint)
