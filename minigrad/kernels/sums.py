"""The kernel that sums arrays along any axes."""

from collections.abc import Sequence

from ..runtime.arrays import Layout, make_layout
from ..runtime.dtypes import FLOATS, float64, int64
from .loops import broadcast_strides, merged_axes
from .program import NUMBER, WHOLE, Expr, Program
from .spec import Output, Spec


def summation(
    terms: Sequence[Layout], totals: Sequence[Layout], divisor: int = 1
) -> tuple[Spec, list[Layout], list[Layout]]:
    """Sum arrays of one shape, in 64 bits, along the axes where their `totals` broadcast to them, and divide.

    The kernel takes the longest such axis for its rows. The others are summed as any output's are. Returns it with the
    layouts in which it sees the terms and the totals.
    """
    shape, arrays = terms[0].shape, [*terms, *totals]
    strides = [broadcast_strides(x.shape, x.strides, shape) for x in arrays]
    axes = merged_axes(shape, strides, terms[0].order)
    summed = [index for index, (_, steps) in enumerate(axes) if not steps[-1]]
    axes.append(axes.pop(max(summed, key=lambda index: axes[index][0])) if summed else (1, [0] * len(arrays)))
    domain, kept = tuple(size for size, _ in axes), tuple(size if steps[-1] else 1 for size, steps in axes)
    seen = [
        make_layout(domain if i < len(terms) else kept, x.dtype, tuple(steps[i] for _, steps in axes), x.backend)
        for i, x in enumerate(arrays)
    ]
    kind, dtype = (NUMBER, float64) if totals[0].dtype in FLOATS else (WHOLE, int64)
    sums = [Expr("sum", (Expr("load", value=index, kind=kind),), kind=kind) for index in range(len(terms))]
    program = Program(sums if divisor == 1 else [x / divisor for x in sums])
    spec = Spec(program, domain, dtype, tuple(Output(kept, y.dtype, wide=False) for y in totals))
    return spec, seen[: len(terms)], seen[len(terms) :]
