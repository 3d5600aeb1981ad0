"""What controls `minigrad.compile`. `capture/` decides whether a call can be replayed, and `plan/` replays it."""

from .compile import disable, is_compiling, reset

__all__ = ["disable", "is_compiling", "reset"]
