"""Integers, models, generation and compiled training give the CPU's results."""

import pytest

import minigrad as mg
from minigrad import models

from .programs import PROGRAMS, batch, bert_step, built
from .workloads import assert_matches_cpu


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_the_cpu(name, gpu):
    gpu.prepare({name: PROGRAMS[name]}, mg.float32)
    assert_matches_cpu(PROGRAMS[name], mg.float32, gpu.name)


def test_training_resumes_from_a_checkpoint(gpu, tmp_path):
    def make():
        model = built(models.BertForMaskedLM, gpu.name).train()
        return model, mg.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    (model, optimizer), inputs = make(), batch(gpu.name)
    bert_step(model, optimizer, False)(*inputs)
    model.save_pretrained(tmp_path / "model")
    mg.save({"optimizer": optimizer.state_dict(), "random": mg.get_rng_state()}, tmp_path / "state.safetensors")
    expected = [bert_step(model, optimizer, False)(*inputs).item() for _ in range(2)]

    model = models.BertForMaskedLM.from_pretrained(tmp_path / "model").to(gpu.name).train()
    optimizer, state = mg.optim.AdamW(model.parameters()), mg.load(tmp_path / "state.safetensors")
    optimizer.load_state_dict(state["optimizer"])
    mg.set_rng_state(state["random"])
    assert [bert_step(model, optimizer, False)(*inputs).item() for _ in range(2)] == pytest.approx(expected, rel=1e-5)
