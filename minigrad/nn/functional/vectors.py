"""Padding, and the lengths of vectors and the angles between them."""

from collections.abc import Sequence

from ...formula.value import result_type
from ...ops.indexing import Slice, Unslice
from ...runtime.checks import ShapeError
from ...tensors.combining import broadcast_tensors
from ...tensors.storage import check_tensors, sizes
from ...tensors.tensor import Tensor
from ...tensors.views import join

__all__ = ["cosine_similarity", "normalize", "pad", "pairwise_distance"]


def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pad the last dimensions of a tensor.

    Args:
        input: The tensor.
        pad: The amounts before and after the last dimension, then the one before it, and so on. Negative ones crop.
        mode: "constant", "reflect", "replicate" or "circular".
        value: The constant, by default 0.

    Returns:
        A tensor in which each padded dimension is longer by its two amounts.

    Example:
        >>> F.pad(mg.tensor([1, 2]), (1, 2))
        tensor([0, 1, 2, 0, 0])
    """
    check_tensors("pad", input=input)
    amounts = sizes([pad])
    if mode not in ("constant", "reflect", "replicate", "circular") or (value and mode != "constant"):
        raise ValueError(
            f"pad: mode must be 'constant', or without a value 'reflect', 'replicate' or 'circular', not {mode!r}"
        )
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim:
        raise ShapeError(f"pad: {amounts} must be a pair for each of the last axes of shape {input.shape}")
    if mode == "constant" and not value and min(amounts, default=0) >= 0:  # in one pass for all the axes
        margins = [(0, 0)] * (input.ndim - len(amounts) // 2) + [*zip(amounts[::2], amounts[1::2])][::-1]
        inside = Slice(tuple((before, before + size, None) for (before, _), size in zip(margins, input.shape)))
        return Unslice(inside, tuple(size + sum(both) for both, size in zip(margins, input.shape)))(input)
    x = input
    for dim, before, after in zip(range(-1, -input.ndim - 1, -1), amounts[::2], amounts[1::2]):
        size = x.size(dim)
        longest = {
            "reflect": size - 1,
            "circular": size + min(before, after, 0),
            "replicate": size and max(before, after),
        }
        if size + before + after < 0 or max(before, after) > longest.get(mode, max(before, after)):
            raise ShapeError(
                f"pad: cannot pad dim {dim} of shape {input.shape} by ({before}, {after}) in mode {mode!r}"
            )
        if mode == "circular":  # it wraps around what the cuts leave
            x = x.narrow(dim, -min(before, 0), size + min(before, 0) + min(after, 0))
        if max(before, after) > 0:
            x = join(
                [_border(x, dim, max(before, 0), 0, mode, value), x, _border(x, dim, max(after, 0), -1, mode, value)],
                dim,
            )
        if mode != "circular" and min(before, after) < 0:
            x = x.narrow(dim, -min(before, 0), size + before + after)
    return x.clone() if x is input or min(amounts) < 0 else x


def _border(x: Tensor, dim: int, width: int, end: int, mode: str, value: float | None) -> Tensor:
    """What goes beside the entry `end`, which is 0 or -1."""
    shape, size = (*x.shape[:dim], width, *x.shape[dim:][1:]), x.size(dim)
    if mode == "constant":
        return x.new_full((), value or 0).expand(shape)
    if mode == "replicate":
        return x.narrow(dim, end, 1).expand(shape)
    if mode == "reflect":
        return x.narrow(dim, size - 1 - width if end else 1, width).flip(dim)
    return x.narrow(dim, 0 if end else size - width, width)


def normalize(input: Tensor, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the p-norm along `dim`, or by `eps` if that is larger."""
    check_tensors("normalize", input=input)
    x = input._real()
    wide = x._wide()
    return (wide / wide.norm(p, dim, keepdim=True).clamp(min=eps)).to(x.dtype)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. A length below `eps` counts as `eps`."""
    shape = broadcast_tensors(x1, x2)[0].shape
    # Only `dim` has to be repeated before the lengths are taken.
    wanted = [size if axis == dim % len(shape) else -1 for axis, size in enumerate(shape)]
    a, b = (normalize(x[(None,) * (len(shape) - x.ndim)].expand(wanted)._real()._wide(), 2, dim, eps) for x in (x1, x2))
    return (a * b).sum(dim).to(result_type(x1, x2, 1.0))


def pairwise_distance(x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    """The p-norm of x1 - x2 + eps along the last axis."""
    check_tensors("pairwise_distance", x1=x1, x2=x2)
    return (x1._real()._wide() - x2._real()._wide() + eps).norm(p, -1, keepdim).to(result_type(x1, x2, 1.0))
