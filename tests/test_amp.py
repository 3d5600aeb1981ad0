import math
from unittest import mock

import pytest

import minigrad as mg
from minigrad import amp


def test_the_scaler_skips_shrinks_grows_and_resumes_as_pytorchs(torch):
    def run(lib, library):
        p, seen, state = lib.ones(2, requires_grad=True), [], None
        optimizer = lib.optim.SGD([p], lr=0.5, momentum=0.5)
        for step, factor in enumerate([1, 1, 1, 1e38, 1, math.nan, 1, 1, 1]):
            scaler = library.GradScaler("cpu", 8.0, growth_interval=2)
            scaler.load_state_dict(state or scaler.state_dict())
            optimizer.zero_grad()
            scaler.scale((p * factor).sum()).backward()
            if step % 2:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            seen.append((p.tolist(), state := scaler.state_dict()))
        return seen

    assert run(mg, amp) == run(torch, torch.amp)


@pytest.mark.parametrize("enabled", [True, False])
def test_scaling_saves_gradients_that_underflow_in_float16(enabled):
    layer, scaler = mg.nn.Linear(1, 1), amp.GradScaler(enabled=enabled)
    with amp.autocast("cpu", mg.float16):
        loss = layer(mg.ones(1, 1)).float().sum() * 2.0**-30
    scaler.scale(loss).backward()
    scaler.step(mg.optim.SGD(layer.parameters()))
    assert layer.bias.grad.item() == enabled * 2.0**-30


def test_a_run_of_bad_batches_is_survived_or_named():
    p, scaler = mg.ones(1, requires_grad=True), amp.GradScaler()
    optimizer = mg.optim.SGD([p], lr=1)

    def step(factor):
        optimizer.zero_grad()
        scaler.scale((p * factor).sum()).backward()
        scaler.step(optimizer)
        scaler.update()

    for _ in range(30):
        step(math.nan)
    for _ in range(140):
        with pytest.raises(FloatingPointError, match=r"NaN or infinite even at a scale of 6\.1e-05"):
            step(math.nan)
    step(3.0)
    assert (p.item(), scaler.get_scale()) == (-2, 2.0**-14)


def test_after_an_interrupted_step_the_next_gradients_are_unscaled():
    p, scaler = mg.ones(1, requires_grad=True), amp.GradScaler()
    optimizer = mg.optim.SGD([p], lr=1)
    scaler.scale(p.sum()).backward()
    with mock.patch.object(optimizer, "step", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        scaler.step(optimizer)
    optimizer.zero_grad()
    scaler.scale(p.sum()).backward()
    scaler.step(optimizer)
    assert p.item() == 0


def test_calls_out_of_order_are_refused():
    scaler, optimizer = amp.GradScaler(), mg.optim.SGD(mg.nn.Linear(1, 1).parameters())
    with pytest.raises(RuntimeError, match="must follow step"):
        scaler.update()
    scaler.step(optimizer)
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match="already"):
            call(optimizer)
    with pytest.raises(RuntimeError, match="disabled"):
        scaler.load_state_dict(amp.GradScaler(enabled=False).state_dict())
