"""`flex_attention` on a GPU, and the tiles that causal attention skips there."""

import pytest

import minigrad as mg
from minigrad.kernels import attention_tiles, kernel
from minigrad.kernels.cuda import product as cuda_product
from minigrad.nn import functional as F
from minigrad.nn.attention.flex_attention import create_block_mask, flex_attention
from minigrad.runtime.devices import backend_for

from .workloads import assert_matches_cpu, on_random

DOCUMENTS = mg.arange(24) // 20


def visible(b, h, i, j):
    return (DOCUMENTS[i] == DOCUMENTS[j]) & ((j == 0) | ((i > j) & (i - j < 4))) & (i > 1)


def windows_with_a_sink(q, k, v, slopes, table):
    def score_mod(score, b, h, i, j):
        return (score * slopes[h]).tanh() + table[h, (i - j).clamp(0, 5)]

    mask = create_block_mask(visible, None, None, 24, 24, BLOCK_SIZE=(12, 4))
    return flex_attention(q, k, v, score_mod, mask.to(q.device), enable_gqa=True)


def causal_with_dropout(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=0.3, is_causal=True)


WORKLOADS = {
    "flex": on_random(windows_with_a_sink, (2, 4, 24, 8), *[(2, 2, 24, 8)] * 2, (4,), (4, 6)),
    "fewer keys": on_random(causal_with_dropout, (2, 3, 14, 8), *[(2, 3, 8, 8)] * 2),
    "more keys": on_random(causal_with_dropout, (2, 3, 14, 8), *[(2, 3, 16, 8)] * 2),
}


@pytest.fixture
def small_tiles(gpu, monkeypatch):
    monkeypatch.setattr(backend_for(gpu.name), "tile_size", 400)
    monkeypatch.setattr(attention_tiles, "BAND", 4)
    kernel.prepared.clear()
    gpu.prepare(WORKLOADS, mg.float32)
    yield
    kernel.prepared.clear()


@pytest.mark.parametrize("name", WORKLOADS)
def test_tiles_give_the_values_and_the_dropout_of_whole_rows_on_the_cpu(name, gpu, small_tiles, monkeypatch):
    def workload(dtype, device):
        if device == "cpu":
            monkeypatch.setattr(attention_tiles, "BAND", 256)
        return WORKLOADS[name](dtype, device)

    assert_matches_cpu(workload, mg.float32, gpu.name)


def test_causal_attention_skips_the_tiles_above_the_diagonal(gpu, small_tiles, monkeypatch):
    scores, prepare = set(), cuda_product.prepare

    def counting(backend, a, b, c, *args):
        scores.add(c.shape[-2] * c.shape[-1] * a.shape[-1] // 8)  # each product's other axis is the width
        return prepare(backend, a, b, c, *args)

    monkeypatch.setattr(cuda_product, "prepare", counting)
    kernel.prepared.clear()
    WORKLOADS["more keys"](mg.float32, gpu.name)
    assert scores == {4 * 4, 4 * 8, 4 * 12, 2 * 16}
