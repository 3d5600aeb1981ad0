"""The losses and similarities as modules."""

from ..tensors.tensor import Tensor
from . import functional as F
from .stateless import Stateless

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CosineSimilarity", "CrossEntropyLoss", "HuberLoss", "KLDivLoss", "L1Loss",
    "MSELoss", "NLLLoss", "SmoothL1Loss",
]  # fmt: skip


class MSELoss(Stateless, function=F.mse_loss):
    """The mean squared error. Call it with an input and a target of the same shape.

    Args:
        reduction: "mean" or "sum" gives a 0-d tensor, and "none" the loss of each element.

    Example:
        >>> nn.MSELoss()(mg.tensor([1.0, 3.0]), mg.tensor([1.0, 1.0])).item()
        2.0
    """

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


class L1Loss(Stateless, function=F.l1_loss):
    """`functional.l1_loss` as a module."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


class SmoothL1Loss(Stateless, function=F.smooth_l1_loss):
    """`functional.smooth_l1_loss` as a module."""

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction, beta=beta)


class HuberLoss(Stateless, function=F.huber_loss):
    """`functional.huber_loss` as a module."""

    def __init__(self, *, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)


class KLDivLoss(Stateless, function=F.kl_div):
    """`functional.kl_div` as a module."""

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction, log_target=log_target)


class BCELoss(Stateless, function=F.binary_cross_entropy):
    """`functional.binary_cross_entropy` as a module."""

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean") -> None:
        super().__init__(weight=weight, reduction=reduction)


class BCEWithLogitsLoss(Stateless, function=F.binary_cross_entropy_with_logits):
    """The binary cross-entropy of sigmoid(input). Call it with logits, and targets from 0 to 1 of the same shape.

    Args:
        weight: A factor for each element's loss, broadcast to the input.
        reduction: "mean" or "sum" gives a 0-d tensor, and "none" the loss of each element.
        pos_weight: A factor for the positive term, broadcast to the input. Usually there is one for each class.

    Example:
        >>> nn.BCEWithLogitsLoss()(mg.zeros(2), mg.tensor([0.0, 1.0]))  # ln 2
        tensor(0.6931)
    """

    def __init__(
        self, weight: Tensor | None = None, *, reduction: str = "mean", pos_weight: Tensor | None = None
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, pos_weight=pos_weight)


class NLLLoss(Stateless, function=F.nll_loss):
    """`functional.nll_loss` as a module."""

    def __init__(self, weight: Tensor | None = None, *, reduction: str = "mean", ignore_index: int = -100) -> None:
        super().__init__(weight=weight, reduction=reduction, ignore_index=ignore_index)


class CrossEntropyLoss(Stateless, function=F.cross_entropy):
    """The cross-entropy of softmax(input) against a target.

    Call it with logits of shape (batch, classes, ...). The target holds class indices, of shape (batch, ...), or
    probabilities in the shape of the logits.

    Args:
        weight: A weight for each class, of shape (classes,).
        reduction: "mean" or "sum" gives a 0-d tensor, and "none" a loss of shape (batch, ...).
        ignore_index: A label that adds nothing to the loss and does not count in the mean.
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over all classes.

    Example:
        >>> nn.CrossEntropyLoss()(mg.zeros(3, 4), mg.tensor([0, 3, -100]))  # ln 4
        tensor(1.3863)
    """

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, ignore_index=ignore_index, label_smoothing=label_smoothing)


class CosineSimilarity(Stateless, function=F.cosine_similarity):
    """`functional.cosine_similarity` as a module."""

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__(dim=dim, eps=eps)
