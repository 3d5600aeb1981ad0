"""Attention's softmax for one tile of a row at a time: the formulas that `kernels/cpu/attention.py` runs."""

import math
from functools import cache
from operator import itemgetter

from ..formula.derive import gradients
from ..formula.formula import Kind
from ..formula.lower import lower
from ..formula.symbol import Symbol, constant
from ..formula.value import where
from ..kernels.cpu.attention import FADE, MEAN, PEAK, SCORES, SLOPES, TOTAL, Stage
from ..runtime.dtypes import DType, bool_, float32
from .layers import column_of, dropout


def logits(scores: Symbol, query: Symbol, mask: Symbol, scale: Symbol, causal: bool) -> Symbol:
    """The scores, scaled and masked."""
    x = scores * scale
    if causal:
        x = where(column_of(x) <= query, x, -math.inf)
    return where(mask, x, -math.inf) if mask.dtype == bool_ else x + mask


@cache
def stages(causal: bool, drops: bool, mask_dtype: DType | None, backward: bool) -> list[Stage]:
    """The kernels of the forward or the backward job."""

    def results(advance: bool, *args: Symbol) -> dict[int, Symbol]:
        """All that a stage could store. If it is to `advance`, the running values do not yet include this tile."""
        scores, grad, peak, total, mean, _, query, mask, scale, *drawn = args

        def dropped(x: Symbol) -> Symbol:
            return dropout.function(x, *drawn, constant(0.0)) if drops else x

        x = logits(scores, query, constant(True) if mask_dtype is None else mask, scale, causal)
        top = peak.maximum(x.amax(-1, keepdim=True)) if advance else peak
        shift = where(top.abs() == math.inf, 0, top)
        e, earlier = (x - shift).exp(), total * (peak - shift).exp()
        total = earlier + e.sum(-1, keepdim=True) if advance else total
        inverse = where(total == 0, 0, 1 / total)  # a query that sees no key gets zeros
        if advance:
            mean = (mean * earlier + (e * dropped(grad)).sum(-1, keepdim=True)) * inverse
        weights = e * inverse
        (slopes,) = gradients([x], [weights * (dropped(grad) - mean)], [scores])
        assert slopes is not None
        return {SCORES: dropped(weights), SLOPES: slopes, PEAK: top, TOTAL: total, MEAN: mean, FADE: earlier * inverse}

    def stage(advance: bool, *outputs: int) -> Stage:
        def function(*args: Symbol) -> tuple[Symbol, ...]:
            return itemgetter(*outputs)(results(advance, *args))

        tile, row, number = Kind.of((2,), float32), Kind.of((1,), float32), Kind.of((), float32, is_number=True)
        kinds = tile, tile, *[row] * 5, Kind.of((2,), bool_ if mask_dtype is None else mask_dtype), *[number] * 5
        return Stage(*lower(function, kinds, (float32,) * len(outputs), None), outputs)

    if not backward:
        return [stage(True, SCORES, PEAK, TOTAL, FADE)]
    return [
        stage(True, SCORES, SLOPES, PEAK, TOTAL, MEAN),
        stage(True, PEAK, TOTAL, MEAN),
        stage(False, SCORES, SLOPES),
    ]
