"""The losses as functions. `reduction` is "mean", "sum" or "none"."""

import math

from ...formula.value import where
from ...ops import losses
from ...ops.autocast import autocast_state
from ...ops.checks import CheckRange, Refuse
from ...runtime.checks import DTypeError, ShapeError, broadcast
from ...runtime.devices import common_backend
from ...runtime.dtypes import FLOATS, HALVES, INTEGERS
from ...tensors.storage import check_tensors
from ...tensors.tensor import Tensor

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss", "kl_div", "l1_loss",
    "mse_loss", "nll_loss", "smooth_l1_loss",
]  # fmt: skip

_MOST_EXACT_CLASSES = 1 << 24  # labels are compared in the kernel's float type


def _reduce(op: str, each: Tensor, reduction: str, *sources: Tensor, count: Tensor | int | None = None) -> Tensor:
    """The loss from its terms, which are at least float32. It gets the dtype of its `sources` if they share one."""
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"{op}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if reduction == "mean":
        loss = each.mean() if count is None else each.sum() / count
    else:
        loss = each.sum() if reduction == "sum" else each
    dtype = sources[0].dtype
    if any(x.dtype != dtype and x.dtype in FLOATS for x in sources) or dtype not in FLOATS:
        return loss
    # Under autocast the operands are in half precision only for speed, so the loss keeps its precision.
    return loss if dtype in HALVES and autocast_state.dtypes.get(loss.device.type) else loss.to(dtype)


def _check_pair(op: str, input: Tensor, target: Tensor) -> None:
    check_tensors(op, input=input, target=target)
    # Broadcasting (n, 1) against (n,) would train on all n² pairs without a sign of it.
    if input.shape != target.shape:
        raise ShapeError(f"{op}: input has shape {input.shape} but target has {target.shape}")


def _factor(op: str, input: Tensor, **named: Tensor | None) -> Tensor | float:
    """The one named weight, or 1 for None."""
    ((name, weight),) = named.items()
    if isinstance(weight, Tensor) and broadcast(op, weight.shape, input.shape) != input.shape:
        raise ShapeError(f"{op}: a {name} of shape {weight.shape} does not fit input of shape {input.shape}")
    return 1.0 if weight is None else weight


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The mean squared error.

    Args:
        input: The predictions, of any shape.
        target: The true values, of the same shape.
        reduction: "mean", "sum" or "none".

    Returns:
        A 0-d tensor, or with `reduction="none"` the loss of each element.

    Example:
        >>> F.mse_loss(mg.tensor([1.0, 3.0]), mg.tensor([1.0, 1.0]), reduction="none")
        tensor([0., 4.])
    """
    _check_pair("mse_loss", input, target)
    return _reduce("mse_loss", losses.mse_loss(input, target), reduction, input, target)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The absolute error."""
    _check_pair("l1_loss", input, target)
    return _reduce("l1_loss", losses.l1_loss(input, target), reduction, input, target)


def huber_loss(input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0) -> Tensor:
    """Half the squared error where the error is below `delta`, and linear in the error beyond."""
    if delta <= 0:
        raise ValueError(f"huber_loss: delta must be positive, not {delta}")
    _check_pair("huber_loss", input, target)
    return _reduce("huber_loss", losses.huber_loss(input, target, delta, 1.0), reduction, input, target)


def smooth_l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0) -> Tensor:
    """`huber_loss` with `delta=beta`, divided by `beta`."""
    if beta < 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, not {beta}")
    _check_pair("smooth_l1_loss", input, target)
    each = losses.huber_loss(input, target, beta, beta) if beta else losses.l1_loss(input, target)
    return _reduce("smooth_l1_loss", each, reduction, input, target)


def kl_div(input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False) -> Tensor:
    """target · (ln target - input), for log-probabilities `input`. "batchmean" divides by the batch size."""
    _check_pair("kl_div", input, target)
    each = (losses.kl_div_of_logs if log_target else losses.kl_div)(input, target)
    if reduction == "batchmean":
        return _reduce("kl_div", each, "mean", input, target, count=input.size(0))
    return _reduce("kl_div", each, reduction, input, target)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities. As in PyTorch, a logarithm of zero counts as -100."""
    op = "binary_cross_entropy"
    _check_pair(op, input, target)
    factor = _factor(op, input, weight=weight)
    each = losses.binary_cross_entropy(input, target, factor)
    if each._layout.traced:  # a kernel cannot raise, and only a bad input makes NaN by itself
        each = each * where(losses.improbable(target, factor), math.nan, 1.0)
    else:
        for x, name, advice in (input, "input", f"; for logits use {op}_with_logits"), (target, "target", ""):
            message = f"{op}: {name} must be from 0 to 1, but holds {{}}{advice}"
            Refuse(ValueError, message)(losses.improbable(x, factor), x)
    return _reduce(op, each, reduction, input, target)


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The cross-entropy of sigmoid(input). `pos_weight` scales the positive term."""
    op = "binary_cross_entropy_with_logits"
    _check_pair(op, input, target)
    factors = _factor(op, input, weight=weight), _factor(op, input, pos_weight=pos_weight)
    return _reduce(op, losses.binary_cross_entropy_with_logits(input, target, *factors), reduction, input, target)


def _classes_last(op: str, input: Tensor, weight: Tensor | None) -> Tensor:
    if input.ndim == 0 or input.dtype not in FLOATS:
        raise DTypeError(f"{op}: expected floating-point scores for each class, got {input.dtype} {input.shape}")
    scores = input.permute(0, *range(2, input.ndim), 1) if input.ndim > 2 else input
    if weight is not None:
        check_tensors(op, weight=weight)
        if weight.shape != scores.shape[-1:]:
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
    return counted if weight is None else where(counted, weight._wide()[where(counted, target.long(), 0)], 0)


def nll_loss(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The negative log-likelihood of each label, from log-probabilities with the classes along dim 1."""
    check_tensors("nll_loss", input=input, target=target)
    scores = _classes_last("nll_loss", input, weight)
    counts = _label_weights("nll_loss", scores, target, weight, ignore_index)
    counted = counts != 0
    chosen = scores.gather(-1, where(counted, target, 0).unsqueeze(-1)).squeeze(-1)
    each = where(counted, -chosen._wide() * counts, 0) if weight is not None else where(counted, -chosen._wide(), 0)
    return _reduce("nll_loss", each, reduction, input, count=counts.sum())


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of softmax(input) against class indices or probabilities.

    Args:
        input: Logits of shape (batch, classes, ...), or (classes,) for one example.
        target: Class indices of shape (batch, ...), or probabilities in the shape of `input`.
        weight: A weight for each class, of shape (classes,).
        ignore_index: A label that adds nothing to the loss and does not count in the mean.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target, from 0 to 1, that is spread evenly over all classes.

    Returns:
        A 0-d tensor, or with `reduction="none"` a loss of shape (batch, ...).

    Example:
        >>> F.cross_entropy(mg.tensor([[0.0, 0.0], [0.0, 100.0]]), mg.tensor([0, 0]), reduction="none")
        tensor([  0.6931, 100.    ])
    """
    op = "cross_entropy"
    check_tensors(op, input=input, target=target)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be between 0 and 1, not {label_smoothing}")
    scores, factor = _classes_last(op, input, weight), 1.0 if weight is None else weight
    share = label_smoothing / max(scores.shape[-1], 1)
    if target.is_floating_point() and target.shape == input.shape:
        wanted = _classes_last(op, target, None)
        wanted = wanted._wide() * (1 - label_smoothing) + share if share else wanted
        return _reduce(op, losses.soft_cross_entropy(scores, wanted, factor).squeeze(-1), reduction, input)
    counts = _label_weights(op, scores, target, weight, ignore_index)
    labels = target if weight is None else where(counts == 0, ignore_index, target.long())
    exact = scores if scores.shape[-1] <= _MOST_EXACT_CLASSES else scores.double()
    each = losses.cross_entropy(exact, labels.unsqueeze(-1), ignore_index).squeeze(-1)
    each = each if weight is None else each * counts
    if share:
        uniform = losses.soft_cross_entropy(scores, (target != ignore_index).unsqueeze(-1), factor).squeeze(-1)
        each = losses.weighted(each, 1.0 - label_smoothing) + share * uniform
    return _reduce(op, each, reduction, input, count=counts.sum())
