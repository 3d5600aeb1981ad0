"""The losses as modules."""

from ..core.tensor import Tensor
from . import functional as F
from .stateless import Stateless


class MSELoss(Stateless):
    """`functional.mse_loss` as a module."""

    _function = staticmethod(F.mse_loss)

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


class L1Loss(Stateless):
    """`functional.l1_loss` as a module."""

    _function = staticmethod(F.l1_loss)

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


class SmoothL1Loss(Stateless):
    """`functional.smooth_l1_loss` as a module."""

    _function = staticmethod(F.smooth_l1_loss)

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction, beta=beta)


class HuberLoss(Stateless):
    """`functional.huber_loss` as a module."""

    _function = staticmethod(F.huber_loss)

    def __init__(self, *, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)


class KLDivLoss(Stateless):
    """`functional.kl_div` as a module."""

    _function = staticmethod(F.kl_div)

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction, log_target=log_target)


class BCELoss(Stateless):
    """`functional.binary_cross_entropy` as a module."""

    _function = staticmethod(F.binary_cross_entropy)

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(weight=weight, reduction=reduction)


class BCEWithLogitsLoss(Stateless):
    """`functional.binary_cross_entropy_with_logits` as a module."""

    _function = staticmethod(F.binary_cross_entropy_with_logits)

    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, pos_weight=pos_weight)


class NLLLoss(Stateless):
    """`functional.nll_loss` as a module."""

    _function = staticmethod(F.nll_loss)

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean", ignore_index: int = -100) -> None:
        super().__init__(weight=weight, reduction=reduction, ignore_index=ignore_index)


class CrossEntropyLoss(Stateless):
    """`functional.cross_entropy` as a module."""

    _function = staticmethod(F.cross_entropy)

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, ignore_index=ignore_index, label_smoothing=label_smoothing)
