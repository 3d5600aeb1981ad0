"""Attention's copies, and its range in halves."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.cuda import product as cuda_product
from minigrad.nn import functional as F
from minigrad.runtime.devices import backend_for

from .workloads import assert_matches_cpu, on_random


def counted(machine, *inputs):
    """The kernels of forward and backward, and the products of backward."""
    out = F.scaled_dot_product_attention(*inputs)
    upstream = out.detach().clone()
    machine.forget()
    mg.autograd.grad(F.scaled_dot_product_attention(*inputs), inputs, upstream)
    assert set(machine.calls) == {"kernel", "product"}
    return machine.calls.count("kernel"), machine.calls.count("product")


def heads(*shape):
    return [mg.ones(shape, dtype=mg.bfloat16, device="cuda").transpose(1, 2).requires_grad_() for _ in "qkv"]


def test_operands_are_copied_only_where_cublas_would_need_many_short_calls(machine, monkeypatch):
    assert counted(machine, *(x.detach().contiguous().requires_grad_() for x in heads(6, 8, 3, 4))) == (2, 7)
    assert counted(machine, *heads(6, 8, 3, 4)) == (2 + 3, 7)  # q, k and v, once for both directions
    # In the others, three kernels only give the gradients of these transposed leaves contiguous memory.
    assert counted(machine, *heads(1, 8, 3, 4)) == (2 + 3, 7)
    monkeypatch.setattr(cuda_product, "_LONG_CALL", 1)
    assert counted(machine, *heads(6, 8, 3, 4)) == (2 + 3, 7 * 3)


def outcome(torch, arrays, dtype, device, how):
    """The result and the gradients, beside PyTorch's in float64."""
    *inputs, upstream = (mg.tensor(x, dtype, device, requires_grad=True) for x in arrays)
    *wide, wide_upstream = (torch.tensor(x.double().numpy(force=True), requires_grad=True) for x in (*inputs, upstream))
    out, expected = F.scaled_dot_product_attention(*inputs), torch.nn.functional.scaled_dot_product_attention(*wide)
    grads = mg.autograd.grad(out, inputs, upstream.detach(), create_graph=how == "differentiable")
    return zip((out, *grads), (expected, *torch.autograd.grad(expected, wide, wide_upstream)))


CASES = {
    # The first feature adds 90,000 to every score.
    "large scores": lambda n: [*(n(2, 5, 4) * [0, 1, 1, 1] + [x, 0, 0, 0] for x in (3000, 30)), *n(2, 2, 5, 4)],
    # The slopes of the scores are millions, and the small q and k bring the gradients back.
    "large slopes": lambda n: [n(2, 5, 4) / 2000, n(2, 6, 4) / 2000, 3000 * n(2, 6, 4), 3000 * n(2, 5, 4)],
}


@pytest.mark.parametrize("how", ["whole", "in tiles", "differentiable"])
@pytest.mark.parametrize("case", CASES)
def test_float16_overflows_only_where_the_result_does(case, how, torch, gpu, rng, monkeypatch):
    if how == "in tiles":
        monkeypatch.setattr(backend_for(gpu.name), "tile_size", 12)
    arrays = CASES[case](lambda *shape: rng.standard_normal(shape))
    for got, want in outcome(torch, arrays, mg.float16, gpu.name, how):
        got, want = got.double().numpy(force=True), want.detach().numpy()
        np.testing.assert_allclose(got, want, atol=0.02 * np.abs(want).max())


@pytest.mark.parametrize("need_weights", [False, True])
def test_scores_are_not_rounded_to_bfloat16(need_weights, gpu):
    q, k = (mg.tensor(x, mg.bfloat16, gpu.name) for x in ([[32.0, 1.0]], [[32.0, 0.0], [32.0, 1.0]]))
    out, _ = F.attention.attend(q, k, k, None, 0.0, False, 1.0, need_weights)  # the scores are 1,024 and 1,025
    assert out[0, 1].item() == pytest.approx(1 / (1 + np.exp(-1)), abs=0.01)


def grouped_and_masked(q, k, v):
    mask = mg.arange(7, device=q.device) < mg.tensor([7, 3, 5], device=q.device).view(3, 1, 1, 1)
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, 0.2, True, enable_gqa=True)


@pytest.mark.parametrize("dtype", [mg.float32, mg.float16, mg.bfloat16], ids=str)
@pytest.mark.parametrize("tile_size", [15, 100, 1 << 25])
def test_grouped_heads_with_a_mask_in_tiles(tile_size, dtype, gpu, monkeypatch):
    monkeypatch.setattr(backend_for(gpu.name), "tile_size", tile_size)
    assert_matches_cpu(on_random(grouped_and_masked, (3, 5, 4, 8), (3, 7, 2, 8), (3, 7, 2, 8)), dtype, gpu.name)
