"""Data loading, and recomputation that trades time for memory."""

from . import checkpoint, data

__all__ = ["checkpoint", "data"]
