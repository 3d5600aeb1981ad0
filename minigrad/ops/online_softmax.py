"""Attention's softmax for one tile of a row at a time: the formulas that `kernels/cpu/attention.py` runs."""

import math
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter

from ..formula.derive import gradients
from ..formula.formula import Kind
from ..formula.lower import lower
from ..formula.primitives import Primitive
from ..formula.symbol import Symbol, call, constant
from ..formula.value import where
from ..kernels.cpu.attention import FADE, MASK, MEAN, PEAK, SCORES, SLOPES, TOTAL, Stage
from ..runtime.dtypes import FLOATS, NUMBER, bool_, float32
from .fused import Fused
from .layers import column_of, dropout

#: Its argument, which a kernel keeps from one sweep along the row to the next instead of computing it again.
_STORED = Primitive("costly", lambda grad, *_: (grad,))


def logits(scores: Symbol, query: Symbol, own: Sequence[Symbol], causal: bool, modify: Fused | None) -> Symbol:
    """The scores, scaled, modified and masked. `own` are the op's arguments from the mask on."""
    mask, scale, operands = own[0], own[1], own[6:]
    x = scores * scale
    if modify:
        # Masking the arguments too keeps a NaN at a hidden score out of their gradients.
        args = [where(mask, y, 0) if y.dtype in FLOATS and y.say != NUMBER else y for y in (x, *operands)]
        x = modify.function(*args).to(x.dtype).spread(x)
    if causal:
        x = where(column_of(x) <= query, x, -math.inf)
    return where(mask, x, -math.inf) if mask.dtype == bool_ else x + mask


def slopes_of(y: Symbol, grad: Symbol, inputs: Sequence[Symbol]) -> list[Symbol]:
    """The gradient of each input, for each score. A modified score need not depend on all of them."""
    found = gradients([y], [grad], inputs)
    return [constant(0.0 if each is None else each).spread(y).to(x.dtype) for each, x in zip(found, inputs)]


@lru_cache(maxsize=256)
def stages(
    causal: bool, drops: bool, modify: Fused | None, kinds: tuple[Kind, ...], learned: tuple[int, ...] | None
) -> list[Stage]:
    """The kernels of the forward job, or of the backward job that also gives the `learned` arguments their gradients.

    `kinds` and `learned` count from the mask on.
    """
    # After those arguments come the result's gradient, and those of q, k and v.
    further = range(MASK + len(kinds) + 4, MASK + len(kinds) + 4 + len(learned or ()))

    def results(advance: bool, *args: Symbol) -> dict[int, Symbol]:
        """All that a stage could store. If it is to `advance`, the running values do not yet include this tile."""
        scores, grad, peak, total, mean, _, query, *own = args

        def dropped(x: Symbol) -> Symbol:
            return dropout.function(x, *own[2:6], constant(0.0)) if drops else x

        x = logits(scores, query, [constant(True), *own[1:]] if kinds[0].is_number else own, causal, modify)
        x = call(_STORED, [x])
        top = peak.maximum(x.amax(-1, keepdim=True)) if advance else peak
        shift = where(top.abs() == math.inf, 0, top)
        e, earlier = (x - shift).exp(), total * (peak - shift).exp()
        total = earlier + e.sum(-1, keepdim=True) if advance else total
        inverse = where(total == 0, 0, 1 / total)  # a query that sees no key gets zeros
        if advance:
            mean = (mean * earlier + (e * dropped(grad)).sum(-1, keepdim=True)) * inverse
        weights = e * inverse
        slopes = slopes_of(x, weights * (dropped(grad) - mean), [scores, *(own[i] for i in learned or ())])
        running = {PEAK: top, TOTAL: total, MEAN: mean, FADE: earlier * inverse}
        return {SCORES: dropped(weights), **dict(zip((SLOPES, *further), slopes)), **running}

    def stage(advance: bool, *outputs: int) -> Stage:
        def function(*args: Symbol) -> tuple[Symbol, ...]:
            return itemgetter(*outputs)(results(advance, *args))

        tile, row = Kind.of((2,), float32), Kind.of((1,), float32)
        return Stage(*lower(function, (tile, tile, *[row] * 5, *kinds), (float32,) * len(outputs), None), outputs)

    if learned is None:
        return [stage(True, SCORES, PEAK, TOTAL, FADE)]
    return [
        stage(True, SCORES, SLOPES, PEAK, TOTAL, MEAN, *further),
        stage(True, PEAK, TOTAL, MEAN),
        stage(False, SCORES, SLOPES, *further),
    ]
