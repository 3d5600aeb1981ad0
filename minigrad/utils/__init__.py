"""Data loading, and recomputation that trades time for memory."""

from . import data

__all__ = ["data"]
