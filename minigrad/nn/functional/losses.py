"""The losses as functions. `reduction` is "mean", "sum" or "none"."""

from typing import Any

from ...backend.checks import DTypeError, ShapeError
from ...backend.devices import common_backend
from ...backend.dtypes import FLOATS, INTEGERS, compute_dtype
from ...core.tensor import Tensor, check_tensors
from ...formula.value import where
from ...ops import LogSigmoidFunctor, layers
from ...ops.indexing import CheckRange
from ...ops.matmul import autocast_state

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss", "kl_div", "l1_loss",
    "mse_loss", "nll_loss", "smooth_l1_loss",
]  # fmt: skip

_MOST_EXACT_CLASSES = 1 << 24  # labels are compared in the kernel's float type


def _reduce(op: str, losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    return losses.sum() if reduction == "sum" else losses


def _check_pair(op: str, input: Tensor, target: Tensor) -> None:
    check_tensors(op, input=input, target=target)
    # Broadcasting (n, 1) against (n,) would train on all n² pairs without a sign of it.
    if input.shape != target.shape:
        raise ShapeError(f"{op}: input has shape {input.shape} but target has {target.shape}")


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The squared error."""
    _check_pair("mse_loss", input, target)
    return _reduce("mse_loss", (input - target) ** 2, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    _check_pair("l1_loss", input, target)
    return _reduce("l1_loss", (input - target).abs(), reduction)


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and a straight line beyond."""
    if delta <= 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}")
    _check_pair("huber_loss", input, target)
    error = input - target
    near = error.clamp(-delta, delta)
    return _reduce("huber_loss", near * (error - near / 2), reduction)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` divided by its corner `beta`."""
    return huber_loss(input, target, reduction, beta) / beta if beta else l1_loss(input, target, reduction=reduction)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """target · (ln target - input), for log-probabilities `input`. "batchmean" divides by the batch size."""
    _check_pair("kl_div", input, target)
    if log_target:
        losses = target.exp() * (target - input)
    else:
        losses = target * where(target == 0, 0, where(target == 0, 1, target).log() - input)
    return losses.sum() / len(input) if reduction == "batchmean" else _reduce("kl_div", losses, reduction)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities. As in PyTorch, a logarithm of zero counts as -100."""
    _check_pair("binary_cross_entropy", input, target)
    losses = layers.binary_cross_entropy(input, target)
    return _reduce("binary_cross_entropy", losses if weight is None else losses * weight, reduction)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of sigmoid(input). `pos_weight` scales the positive term."""
    _check_pair("binary_cross_entropy_with_logits", input, target)
    log_sigmoid, yes = LogSigmoidFunctor(), target if pos_weight is None else target * pos_weight
    losses = -(yes * log_sigmoid(input) + (1 - target) * log_sigmoid(-input))
    return _reduce("binary_cross_entropy_with_logits", losses if weight is None else losses * weight, reduction)


def _classes_last(op: str, input: Tensor, weight: Tensor | None) -> Tensor:
    if input.ndim == 0 or input.dtype not in FLOATS:
        raise DTypeError(f"{op}: expected floating-point scores for each class, got {input.dtype} {input.shape}")
    scores = input.permute(0, *range(2, input.ndim), 1) if input.ndim > 2 else input
    if weight is not None and weight.shape != scores.shape[-1:]:
        raise ShapeError(f"{op}: a weight of shape {weight.shape} does not fit {scores.shape[-1]} classes")
    return scores


def _label_weights(op: str, scores: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int) -> Tensor:
    """Check the labels, and return how much each of them counts."""
    if target.dtype not in INTEGERS:
        raise DTypeError(f"{op}: labels must be integers, not {target.dtype}; use .long()")
    if target.shape != scores.shape[:-1]:
        raise ShapeError(
            f"{op}: scores for {scores.shape[-1]} classes (dim 1) need labels of shape {scores.shape[:-1]}, "
            f"got {target.shape}"
        )
    common_backend(op, (scores._layout, target._layout))
    CheckRange(op, scores.shape[-1], ignore_index)(target)
    counted = target != ignore_index
    return counted if weight is None else where(counted, weight[where(counted, target, 0)], 0)


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """Minus the log-probability of each label. The classes are along dim 1."""
    check_tensors("nll_loss", input=input, target=target)
    scores = _classes_last("nll_loss", input, weight)
    counts = _label_weights("nll_loss", scores, target, weight, ignore_index)
    counted = target != ignore_index
    chosen = scores.gather(-1, where(counted, target, 0).unsqueeze(-1)).squeeze(-1)
    losses = where(counted, -chosen.to(compute_dtype(input.dtype)), 0) * counts
    return _reduce("nll_loss", losses, reduction, counts.sum()).to(input.dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of softmax(input), with the classes along dim 1, against labels or probabilities."""
    op = "cross_entropy"
    check_tensors(op, input=input, target=target)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be between 0 and 1, not {label_smoothing}")
    scores, count = _classes_last(op, input, weight), None

    def against(probabilities: Any) -> Tensor:
        weighted = probabilities if weight is None else probabilities * weight
        return -(scores.log_softmax(-1, compute_dtype(input.dtype)) * weighted).sum(-1)

    if target.is_floating_point() and target.shape == input.shape:
        losses = against(_classes_last(op, target, None))
    else:
        counts = _label_weights(op, scores, target, weight, ignore_index)
        exact = scores if scores.shape[-1] <= _MOST_EXACT_CLASSES else scores.double()
        losses = layers.cross_entropy(exact, target.unsqueeze(-1), ignore_index).squeeze(-1)
        losses, count = losses if weight is None else losses * counts, counts.sum()
    if label_smoothing:
        uniform = against(1 / scores.shape[-1])
        uniform = uniform if count is None else where(target == ignore_index, 0, uniform)
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform
    loss = _reduce(op, losses, reduction, count)
    # Under autocast the scores are halves only for speed, so the loss keeps its precision.
    return loss if autocast_state.dtypes.get(input.device.type) else loss.to(input.dtype)
