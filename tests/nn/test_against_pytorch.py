from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn


def ported(name, torch):
    """A model of `ported_models` in both libraries, with the same weights."""
    source, models = Path(__file__).with_name("ported_models.py").read_text(), []
    torch.manual_seed(0)
    for library in ("minigrad", "torch"):
        namespace = {"__name__": f"ported_to_{library}"}
        exec(source.replace("torch", library), namespace)
        models.append(namespace[name]().double())
    models[0].load_state_dict({key: value.numpy() for key, value in models[1].state_dict().items()})
    return models


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours.numpy(), theirs.detach().numpy(), rtol=1e-8, atol=1e-10)


def loss_of(lib, model, ids):
    return lib.nn.functional.cross_entropy(model(lib.tensor(ids)).flatten(0, 1), lib.tensor(ids[::-1].flatten()))


@pytest.mark.parametrize("name", ["Gpt", "Llama", "lora_model", "encoder", "pre_norm_encoder"])
def test_outputs_and_gradients(name, torch, rng, target):
    ours, theirs = ported(name, torch)
    ids = rng.integers(0, 11, (3, 6))
    loss_of(mg, ours, ids).backward()
    loss_of(torch, theirs, ids).backward()
    for (key, mine), (their_key, other) in zip(ours.named_parameters(), theirs.named_parameters(), strict=True):
        assert (key, mine.grad is None) == (their_key, other.grad is None)
        if other.grad is not None:
            assert_close(mine.grad, other.grad)
    assert_close(ours.eval()(mg.tensor(ids)), theirs.eval()(torch.tensor(ids)))


def test_generation(torch):
    ours, theirs = ported("Gpt", torch)
    assert ours.generate(mg.tensor([[1], [7]]), 8).tolist() == theirs.generate(torch.tensor([[1], [7]]), 8).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_ten_adamw_steps_of_a_bert_encoder(dtype, torch, rng, target):
    torch.manual_seed(0)
    layers = [torch.nn.TransformerEncoderLayer(16, 2, 64, 0.0, "gelu", 1e-12, batch_first=True) for _ in range(2)]
    theirs = torch.nn.Sequential(torch.nn.Embedding(11, 16), *layers, torch.nn.Linear(16, 11)).to(getattr(torch, dtype))
    blocks = [nn.BertLayer(16, 2, dropout=0.0) for _ in range(2)]
    ours = nn.Sequential(nn.Embedding(11, 16), *blocks, nn.Linear(16, 11)).to(dtype)
    renamed = {
        "self_attn.out_proj": "attention.output.dense",
        "norm1": "attention.output.LayerNorm",
        "linear1": "intermediate.dense",
        "linear2": "output.dense",
        "norm2": "output.LayerNorm",
    }

    def their_state():
        state = {}
        for key, value in theirs.state_dict().items():
            for old, new in renamed.items():
                key = key.replace(old, new)
            parts = zip(("query", "key", "value"), value.chunk(3)) if "in_proj" in key else [("", value)]
            state |= {key.replace("self_attn.in_proj_", f"attention.self.{name}."): x.numpy() for name, x in parts}
        return state

    ours.load_state_dict(their_state())
    batches, losses = rng.integers(0, 11, (10, 4, 6)), []
    for lib, model in ((mg, ours), (torch, theirs)):
        # The keys' biases have no true gradient, and a smaller eps would blow their rounding noise up.
        optimizer = lib.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-5)
        for ids in batches:
            optimizer.zero_grad()
            loss = loss_of(lib, model, ids)
            loss.backward()
            lib.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            losses.append(loss.item())
    tolerance = 1e-5 if dtype == "float32" else 1e-11
    np.testing.assert_allclose(losses[:10], losses[10:], rtol=tolerance)
    for key, expected in their_state().items():
        np.testing.assert_allclose(ours.state_dict()[key], expected, atol=tolerance)


@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize(("batch_first", "batch"), [(True, (2,)), (False, (2,)), (False, ())])
@pytest.mark.parametrize("mask_shape", ["shared", "by head"])
def test_multihead_attention(need_weights, batch_first, batch, mask_shape, torch, rng):
    theirs = torch.nn.MultiheadAttention(8, 2, batch_first=batch_first).double()
    ours = nn.MultiheadAttention(8, 2, batch_first=batch_first).double()
    ours.load_state_dict({key: value.numpy() for key, value in theirs.state_dict().items()})
    q, k, v = (rng.standard_normal((*batch, n, 8) if batch_first else (n, *batch, 8)) for n in (3, 5, 5))
    padding, mask = (
        rng.random((*batch, 5)) < 0.3,
        rng.random((3, 5) if mask_shape == "shared" else (2 * max(batch or [1]), 3, 5)) < 0.3,
    )
    padding[..., 0] = mask[..., 0] = False
    got, want = (
        module(*map(lib.tensor, (q, k, v, padding)), need_weights, lib.tensor(mask))
        for lib, module in ((mg, ours), (torch, theirs))
    )
    assert_close(got[0], want[0])
    assert (got[1] is None) == (want[1] is None)
    if need_weights:
        assert_close(got[1], want[1])
