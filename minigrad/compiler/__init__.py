"""What controls `minigrad.compile`.

`capture/` decides whether a call can be replayed, `plan/` records and replays it, and `loops/` has `scan`.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = ["disable", "is_compiling", "reset"]

if TYPE_CHECKING:
    from .compile import disable, is_compiling, reset
else:

    def __getattr__(name: str) -> object:
        """They are loaded when they are first named, since they need `nn`, which in turn needs `scan`."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(".compile", __name__), name)
