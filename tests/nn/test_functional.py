import math
import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.kernels import attention_tiles
from minigrad.kernels.kernel import prepared
from minigrad.nn import functional as F
from minigrad.runtime.host import HOST


def test_layer_norm_with_a_large_mean(target):
    y = F.layer_norm(1e7 + mg.tensor([0.0, 1, 3]), (3,))
    np.testing.assert_allclose(y, [-1.06904, -0.26726, 1.33630], atol=1e-5)


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_query_gets_zero(additive, target):
    q, k = mg.ones(2, 1, requires_grad=True), mg.ones(2, 1, requires_grad=True)
    v = mg.tensor([[5.0], [7.0]], requires_grad=True)
    mask = mg.tensor([[True, False], [False, False]])
    out = F.scaled_dot_product_attention(q, k, v, mg.where(mask, 0.0, -math.inf) if additive else mask)
    out.sum().backward()
    assert [x.flatten().tolist() for x in (out, q.grad, k.grad, v.grad)] == [[5, 0], [0, 0], [0, 0], [1, 0]]


@pytest.mark.parametrize("tile_size", [1, 20, 70, 200])
def test_attention_does_not_depend_on_its_tiles(tile_size, monkeypatch, target):
    inputs = [mg.randn(2, length, 3, 4, dtype=mg.float64, requires_grad=True) for length in (5, 6, 6)]
    mask = mg.rand(2, 1, 1, 6) > 0.2

    def run(create_graph):
        mg.manual_seed(1)
        out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), mask, 0.3, is_causal=True)
        return out, *mg.autograd.grad(out, inputs, mg.randn_like(out), create_graph=create_graph)

    whole = run(create_graph=True)
    monkeypatch.setattr(HOST, "tile_size", tile_size)
    for got, want in zip(run(create_graph=False), whole):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-13)


def test_causal_tiles_that_end_at_the_diagonal_keep_the_dropout_mask(monkeypatch, target):
    inputs = [mg.randn(2, 3, length, 4, dtype=mg.float64, requires_grad=True) for length in (7, 9, 9)]

    def run(create_graph):
        mg.manual_seed(1)
        out = F.scaled_dot_product_attention(*inputs, None, 0.3, is_causal=True)
        return out, *mg.autograd.grad(out, inputs, mg.randn_like(out), create_graph=create_graph)

    whole = run(create_graph=True)
    monkeypatch.setattr(attention_tiles, "BAND", 2)
    prepared.clear()
    for got, want in zip(run(create_graph=False), whole):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-13)


def test_attention_never_holds_all_the_scores():
    x = mg.randn(4096, 8, requires_grad=True)
    tracemalloc.start()
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.1).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 4096 * 4 / 4


def test_attention_on_empty_sequences(target):
    q, kv = mg.ones(2, 3, 4, requires_grad=True), mg.ones(2, 0, 4, requires_grad=True)
    assert mg.equal(F.scaled_dot_product_attention(q, kv, kv), mg.zeros(2, 3, 4))
    F.scaled_dot_product_attention(kv, q, q).sum().backward()
    assert mg.equal(q.grad, mg.zeros(2, 3, 4))


def test_dropout_masks_are_fair_fresh_and_not_stored(target):
    x = mg.ones(400, 500, requires_grad=True)
    first, second = F.dropout(x, 0.25), F.dropout(x, 0.25)
    assert not any(hasattr(kept, "shape") for kept in first.grad_fn.kept.values())
    first.sum().backward()
    assert mg.equal(x.grad, first)
    a, b = first.numpy() == 0, second.numpy() == 0
    assert first.max().item() == pytest.approx(4 / 3)
    assert a.mean() == pytest.approx(0.25, abs=0.004)
    for pair in (a & b, a[1:] & a[:-1], a[:, 1:] & a[:, :-1]):
        assert pair.mean() == pytest.approx(1 / 16, abs=0.003)
    assert F.dropout(x, 1.0).sum() == 0
    assert F.dropout(x, 0.5, training=False) is x


def test_the_mask_depends_on_neither_layout_nor_dtype(target):
    def mask(x, **options):
        mg.manual_seed(5)
        return F.dropout(x, 0.5, **options) == 0

    expected = mask(mg.ones(33, 700))
    for x in (mg.ones(700, 33).T, mg.ones(33, 700).double(), mg.ones(33, 701).half()[:, 1:]):
        assert mg.equal(mask(x), expected)
        assert mg.equal(mask(x, inplace=True), expected)


def test_cross_entropy_at_the_extremes(target):
    x = mg.tensor([[1e4, 0, -math.inf], [math.nan] * 3], requires_grad=True)
    loss = F.cross_entropy(x, mg.tensor([1, -100]))
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (1e4, [[1, -1, 0], [0, 0, 0]])


def test_the_padding_row_is_not_trained():
    table = nn.Embedding(3, 2, padding_idx=-2)
    table(mg.tensor([1, 2, 2])).sum().backward()
    assert (table.weight[1].tolist(), table.weight.grad.tolist()) == ([0, 0], [[0, 0], [0, 0], [2, 2]])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("CrossEntropyLoss", "labels", {"ignore_index": 1}),
        ("CrossEntropyLoss", "labels", {"weight": (4,), "label_smoothing": 0.2, "ignore_index": 1}),
        ("CrossEntropyLoss", "floats", {"weight": (4,), "label_smoothing": 0.2}),
        ("NLLLoss", "labels", {"weight": (4,), "ignore_index": 1}),
        ("BCELoss", "floats", {"weight": (5,)}),
        ("BCEWithLogitsLoss", "floats", {"weight": (5,), "pos_weight": (5,)}),
        ("MSELoss", "floats", {}),
        ("L1Loss", "floats", {}),
        ("SmoothL1Loss", "floats", {"beta": 0.3}),
        ("HuberLoss", "floats", {"delta": 0.3}),
        ("KLDivLoss", "floats", {"log_target": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:reduction")
def test_losses_match_pytorch(name, kind, settings, reduction, torch):
    def run(lib):
        rng = np.random.default_rng(0)
        x = lib.tensor(rng.random((3, 4, 5)), requires_grad=True)
        target = lib.tensor(rng.integers(0, 4, (3, 5)) if kind == "labels" else rng.random((3, 4, 5)))
        options = {key: lib.tensor(rng.random(v)) if isinstance(v, tuple) else v for key, v in settings.items()}
        loss = getattr(lib.nn, name)(reduction=reduction, **options)(x, target)
        loss.sum().backward()
        return loss.detach().numpy(), x.grad.numpy()

    for got, want in zip(run(mg), run(torch)):
        np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-13, strict=True)


def test_autocast_runs_products_in_bfloat16_over_float32_weights():
    layer, x = nn.BertLayer(16, 2, dropout=0.0), mg.randn(2, 5, 16)
    with mg.autocast("cpu"):
        assert layer.intermediate.dense(x).dtype == (x @ x.mT).dtype == mg.bfloat16
        y = layer(x)
    y[..., 0].sum().backward()
    assert {p.grad.dtype for p in layer.parameters()} == {y.dtype} == {mg.float32}
    assert 0 < (y - layer(x)).abs().max() < 0.03


def test_saturated_probabilities_keep_a_gradient(target):
    p = mg.tensor([0.0, 1, 0, 1], requires_grad=True)
    loss = F.binary_cross_entropy(p, mg.tensor([1.0, 0, 0, 1]), reduction="sum")
    loss.backward()
    assert [loss.item(), *p.grad.tolist()] == pytest.approx([200, -1e12, 1e12, 0, 0])
