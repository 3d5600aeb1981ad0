"""Einstein summation, from views, sums and matrix products."""

import math
import re
from collections import Counter
from typing import Any

from ..runtime.checks import ShapeError
from .creation import arange
from .tensor import Tensor

#: A tensor with a label for each axis: a letter, or for an axis under the ellipsis its place from the end.
#: A letter, or the number of an axis within "...".
_Label = str | int
_Term = tuple[Tensor, list[_Label]]


def _labels(subscripts: str, ndim: int) -> list[_Label]:
    before, dots, after = subscripts.partition("...")
    return [*before, *(range(len(before) + len(after) - ndim, 0) if dots else ()), *after]


def _diagonal(x: Tensor, labels: list[_Label]) -> _Term:
    """Merge the axes that share a label."""
    distinct = list(dict.fromkeys(labels))
    if len(distinct) == len(labels):
        return x, labels
    grids = {
        label: arange(x.shape[labels.index(label)], device=x.device).reshape(-1, *[1] * (len(distinct) - 1 - axis))
        for axis, label in enumerate(distinct)
    }
    return x[tuple(grids[label] for label in labels)], distinct


def _keep(x: Tensor, labels: list[_Label], wanted: list[_Label]) -> _Term:
    """Sum over the axes that are not wanted."""
    axes = [axis for axis, label in enumerate(labels) if label not in wanted]
    return x.sum(axes) if axes else x, [label for label in labels if label in wanted]


def _contract(left: _Term, right: _Term, later: list[_Label], size: dict[_Label, int]) -> _Term:
    """The product of two terms as one batched matrix product."""
    left, right = _keep(*left, later + right[1]), _keep(*right, later + left[1])
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = ([label for label in shared if label in later], [label for label in shared if label not in later])
    rows, columns = ([label for label in labels if label not in shared] for _, labels in (left, right))

    def matrices(term: _Term, *groups: list[_Label]) -> Tensor:
        x = term[0].permute([term[1].index(label) for group in groups for label in group])
        return x.reshape([math.prod(size[label] for label in group) for group in groups])

    product = matrices(left, batch, rows, inner) @ matrices(right, batch, inner, columns)
    return product.reshape([size[label] for label in batch + rows + columns]), batch + rows + columns


def einsum(equation: str, *operands: Any) -> Tensor:
    """Multiply tensors and sum over the dimensions that an equation leaves out of its result.

    Args:
        equation: A letter for each dimension of each operand and of the result, such as "bij,bjk->bik".
        *operands: The tensors. They are contracted from left to right.

    Returns:
        A tensor with the dimensions that follow "->".

    Example:
        >>> mg.einsum("bij,bjk->bik", mg.ones(8, 2, 3), mg.ones(8, 3, 4)).shape
        (8, 2, 4)
    """
    tensors = list(operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands)
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    parts = inputs.split(",")
    if len(parts) != len(tensors) or not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", p) for p in [*parts, output]):
        raise ValueError(f"einsum: {equation!r} is not an equation for {len(tensors)} operands")
    labelled = [_labels(part, x.ndim) for part, x in zip(parts, tensors)]
    size: dict[_Label, int] = {}
    for x, labels in zip(tensors, labelled):
        if len(labels) != x.ndim or any(n != 1 and size.setdefault(label, n) != n for label, n in zip(labels, x.shape)):
            raise ShapeError(f"einsum: {equation!r} does not fit shapes {', '.join(str(x.shape) for x in tensors)}")
    counts = Counter(label for labels in labelled for label in labels)
    size = {label: size.get(label, 1) for label in counts}
    if not arrow:
        output = "..." + "".join(sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str)))
    result = _labels(output, len(output.replace("...", "")) + sum(isinstance(label, int) for label in counts))
    if len(set(result)) < len(result) or not set(result) <= set(counts):
        raise ValueError(f"einsum: the output of {equation!r} repeats a label, or has one that no operand has")
    terms = [_diagonal(x.expand([size[label] for label in labels]), labels) for x, labels in zip(tensors, labelled)]
    total = terms[0]
    for index in range(1, len(terms)):
        later = result + [label for _, labels in terms[index + 1 :] for label in labels]
        total = _contract(total, terms[index], later, size)
    x, labels = _keep(*total, result)
    x = x.permute([labels.index(label) for label in result])
    return x.contiguous() if len(terms) > 1 else x
