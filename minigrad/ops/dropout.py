"""Dropout. The mask is a function of two keys and the position, so backward makes it again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..backend.random import default_generator
from .arithmetic import where
from .functor import Functor

if TYPE_CHECKING:
    from .value import Value


class Dropout(Functor):
    """Zero where a uniform number falls below p, else x times `scale`."""

    _random = True

    def forward(self, x: Any, p: Value, scale: Value, key: Value, other_key: Value, offset: Value) -> Value:
        return where(x._leaf("uniform", key, other_key, offset) >= p, x * scale, 0)


def draw_dropout(op: str, p: float, training: bool = True) -> tuple[float, float, float, float]:
    """`Dropout`'s arguments from p to the keys, for a new mask. With p = 0 nothing is drawn."""
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: the dropout probability must be between 0 and 1, not {p}")
    p = p if training else 0
    keys = default_generator._next_keys() if p else (0.0, 0.0)
    return float(p), 1 / (1 - p) if p < 1 else 0.0, *keys
