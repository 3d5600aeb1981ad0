"""Resizing as a module."""

from collections.abc import Sequence

from . import functional as F
from .stateless import Stateless

__all__ = ["Upsample"]


class Upsample(Stateless, function=F.interpolate):
    """`functional.interpolate` as a module."""

    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        super().__init__(size=size, scale_factor=scale_factor, mode=mode, align_corners=align_corners)
