"""The older spellings of `minigrad.amp`, for GPUs."""

from contextlib import AbstractContextManager
from typing import Any

from .. import amp
from ..runtime.dtypes import DType, float16

__all__ = ["GradScaler", "autocast"]


def autocast(enabled: bool = True, dtype: DType = float16, cache_enabled: bool = True) -> AbstractContextManager[None]:
    """`minigrad.autocast("cuda", ...)`, by default in float16."""
    return amp.autocast("cuda", dtype, enabled)


class GradScaler(amp.GradScaler):
    """`minigrad.amp.GradScaler`, without its first argument."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)
