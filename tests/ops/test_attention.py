"""Attention's native jobs against float64, on every kind of processor whose code runs here."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels import kernel
from minigrad.kernels.cpu import attention
from minigrad.nn import functional as F
from minigrad.ops import layers
from minigrad.ops.attention import Attention, AttentionBackward
from minigrad.runtime.checks import ShapeError
from minigrad.runtime.devices import layout_of
from minigrad.runtime.jobs import Jobs
from tests.guarded import DTYPES, HOST, Guarded, processor  # noqa: F401

pytestmark = pytest.mark.skipif(not kernel.compiles_for(HOST, DTYPES), reason="needs the LLVM target")


def reference(q, k, v, grad, mask, causal, scale, kept):
    """The result and the three gradients, from all the scores at once."""
    x = q @ k.mT * scale + mask
    x = np.where(np.tri(*x.shape[-2:], dtype=bool), x, -np.inf) if causal else x
    peak = x.max(-1, keepdims=True, initial=-np.inf)
    e = np.exp(x - np.where(peak == -np.inf, 0, peak))
    weights = e / np.maximum(e.sum(-1, keepdims=True), 1e-300)
    upstream = grad @ v.mT * kept
    slopes = weights * (upstream - (weights * upstream).sum(-1, keepdims=True)) * scale
    return (weights * kept) @ v, slopes @ k, slopes.mT @ q, (weights * kept).mT @ grad


def check_attention(rng, dtype, batch, queries, keys, features, values, mask_dtype, causal, p):
    shapes = [(queries, features), (keys, features), (keys, values), (queries, values)]
    q, k, v, grad = inputs = [Guarded(rng, (*batch, *shape), dtype) for shape in shapes]
    outputs = [Guarded(rng, x.array.shape, dtype, written=True) for x in (grad, q, k, v)]
    scores, mask, added = (*batch, queries, keys), True, 0.0
    if mask_dtype is not None:
        guarded = Guarded(rng, tuple(size if rng.random() < 0.7 else 1 for size in scores), mask_dtype)
        mask, added = guarded.array, np.where(guarded.array, 0, -np.inf) if mask_dtype == mg.bool else guarded.wide
    numbers = 0.3, *layers.draw_dropout("attention", p)
    kept = layers.dropout(mg.ones(scores, dtype=mg.float64), *numbers[1:], 0.0).numpy()
    arguments = q.array, k.array, v.array, mask, *numbers
    for op, ins, outs in (
        (Attention, arguments, outputs[:1]),
        (AttentionBackward, (*arguments, grad.array), outputs[1:]),
    ):
        jobs = op(causal, p > 0).prepare(HOST, tuple(map(layout_of, ins)), tuple(y.layout for y in outs))
        assert isinstance(jobs, Jobs)
        jobs((*ins, *(y.array for y in outs)))
    case = str((mask_dtype, causal, p, [(x.array.shape, x.array.strides) for x in inputs + outputs]))
    for got, want in zip(outputs, reference(*(x.wide for x in inputs), added, causal, 0.3, kept)):
        slack = 1e-5 * abs(want).max(initial=1)
        np.testing.assert_allclose(got.wide, want, mg.finfo(dtype).eps / 2, slack, err_msg=case)
    assert all(x.intact() for x in inputs + outputs), case
    return jobs


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_shapes_and_strides(dtype, processor, rng, monkeypatch):  # noqa: F811
    monkeypatch.setattr(attention, "TILE", (12, 64))
    monkeypatch.setattr(attention, "WHOLE_ROW", 128)
    for _ in range(25):
        batch = [(), (2,), (2, 3), (1,), (0, 2)][rng.integers(5)]
        lengths, widths = rng.choice([0, 1, 2, 7, 16, 33, 70, 150], 2), rng.choice([0, 1, 3, 16, 24, 65], 2)
        check_attention(rng, dtype, batch, *lengths.tolist(), *widths.tolist(), None, True, 0)


@pytest.mark.parametrize(
    ("mask_dtype", "causal", "p"),
    [(None, False, 0.3), (mg.bool, True, 0.3), (mg.bool, False, 0), (mg.bfloat16, False, 0), (mg.float64, True, 0)],
)
def test_masks_and_dropout(mask_dtype, causal, p, rng):
    for queries, keys, width in [
        (1, 700, 64),
        (5, 1, 8),
        (16, 16, 16),
        (200, 130, 160),
        (600, 1100, 8),
        (100, 2100, 8),
    ]:
        check_attention(rng, mg.float32, (2, 1 + (keys < 1000)), queries, keys, width, width, mask_dtype, causal, p)


@pytest.mark.parametrize(
    ("cores", "batch", "chunks"), [(2, (), 2), (5, (1, 1), 5), (4, (2, 3), 12), (64, (2,), 14), (2, (4,), 4)]
)
def test_backward_splits_few_heads_among_the_cores(cores, batch, chunks, rng, monkeypatch):
    monkeypatch.setattr(attention, "TILE", (12, 128))
    monkeypatch.setattr(attention, "_CORES", cores)
    for dtype, keys, features, mask_dtype, causal, p in [
        (mg.float32, 100, 24, None, True, 0),
        (mg.bfloat16, 100, 24, None, True, 0),
        (mg.float32, 128, 0, mg.bool, False, 0.3),
    ]:
        backward = check_attention(rng, dtype, batch, 80, keys, features, 16, mask_dtype, causal, p)
        assert backward.jobs[0].chunks == chunks


def results_of(inputs, *args, **settings):
    inputs = [x.detach().requires_grad_() for x in inputs]
    mg.manual_seed(1)
    out = F.scaled_dot_product_attention(*inputs, *args, **settings)
    upstream = mg.arange(out.numel()).reshape(out.shape).sin()
    return out, *mg.autograd.grad(out, inputs, upstream.to(out.dtype))


@pytest.mark.parametrize("hidden", [-np.inf, -1e4, float(np.finfo(np.float32).min)])
def test_whole_tiles_may_be_hidden(hidden):
    inputs, mask = [mg.randn(size, 8) for size in (4, 2300, 2300)], mg.zeros(4, 2300)
    mask[0, :2000] = mask[1, 100:] = mask[2, 1:-1] = hidden
    mask[3] = -np.inf
    for got, want in zip(results_of(inputs, mask), results_of([x.double() for x in inputs], mask)):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=2e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("key", [0, 2299])
def test_a_bad_score_spoils_its_own_query(bad, key):
    inputs, mask = [mg.randn(size, 8) for size in (3, 2300, 2300)], mg.zeros(3, 2300)
    mask[1, key] = bad
    for result in results_of(inputs, mask)[:2]:
        assert np.isnan(result.numpy()).tolist() == [[False] * 8, [True] * 8, [False] * 8]


def test_nan_and_inf_in_the_operands_reach_the_result(rng):
    for queries, keys in [(1, 40), (20, 40), (20, 700)] * 5:
        q, k, v = (Guarded(rng, (4, size, 8), mg.float32, special=True) for size in (queries, keys, keys))
        got = F.scaled_dot_product_attention(*(mg.tensor(x.array) for x in (q, k, v)), scale=0.3)
        with np.errstate(invalid="ignore"):
            want = reference(q.wide, k.wide, v.wide, q.wide, 0.0, False, 0.3, 1.0)[0]
        np.testing.assert_allclose(got.numpy(), want, atol=1e-5)


@pytest.mark.parametrize("heads", [(2, 2), (1, 1), (2, 3), (6, 6)])
@pytest.mark.parametrize(("queries", "mask_shape"), [(5, (5, 7)), (5, (6, 5, 7)), (1, (2, 1, 1, 7)), (1, (6, 1, 7))])
def test_grouped_heads_equal_repeated_ones(heads, queries, mask_shape):
    inputs, mask = (
        [mg.randn(2, 6, queries, 4), *(mg.randn(2, count, 7, 4) for count in heads)],
        mg.rand(mask_shape) > 0.3,
    )
    repeated = results_of([x.repeat_interleave(6 // x.shape[1], 1) for x in inputs], mask, 0.3)
    for got, want in zip(results_of(inputs, mask, 0.3, enable_gqa=True), repeated):
        np.testing.assert_allclose(got.numpy(), want.unflatten(1, (got.shape[1], -1)).sum(2).numpy(), atol=2e-6)


def test_heads_that_form_no_groups_are_refused():
    with pytest.raises(ShapeError, match="must divide"):
        F.scaled_dot_product_attention(mg.ones(6, 2, 2), *[mg.ones(4, 2, 2)] * 2, enable_gqa=True)
    with pytest.raises(ShapeError, match="does not fit 6 heads"):
        F.scaled_dot_product_attention(mg.ones(6, 2, 2), *[mg.ones(3, 2, 2)] * 3, enable_gqa=True)


def test_the_bits_do_not_depend_on_the_threads():
    before, inputs, results = mg.get_num_threads(), [mg.randn(3, 600, 16) for _ in range(3)], []
    try:
        for count in (1, 2, 5):
            mg.set_num_threads(count)
            results.append(results_of(inputs, None, 0.3))
    finally:
        mg.set_num_threads(before)
    assert all(mg.equal(got, want) for result in results for got, want in zip(result, results[0]))
