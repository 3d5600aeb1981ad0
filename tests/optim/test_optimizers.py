import math

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels import llvm_target
from minigrad.optim import lr_scheduler


def parameters(lib):
    rng = np.random.default_rng(0)
    return [lib.tensor(rng.standard_normal(shape), requires_grad=True) for shape in [(5, 7), (1,), (), (2,)]]


def take_steps(optimizer, params, count):
    for _ in range(count):
        optimizer.zero_grad()
        sum(p.sin().sum() for p in params[:3]).backward()  # the last one never gets a gradient
        optimizer.step()
    return np.concatenate([p.detach().numpy().ravel() for p in params])


SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
    ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9)}),
    ("Adam", {}),
    ("AdamW", {}),
]


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_steps_match_pytorch(name, settings, torch, target):
    def run(lib):
        params = parameters(lib)
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.3, "weight_decay": 0}]
        return take_steps(getattr(lib.optim, name)(groups, lr=0.05, **settings), params, 6)

    np.testing.assert_allclose(run(mg), run(torch), rtol=1e-12)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_state_restores_exactly_and_shares_nothing(name, settings):
    params = parameters(mg)
    optimizer = getattr(mg.optim, name)(params, lr=0.05, **settings)
    take_steps(optimizer, params, 3)
    state, saved = optimizer.state_dict(), [p.detach().clone() for p in params]
    expected = take_steps(optimizer, params, 3)
    for _ in range(2):
        others = [p.clone().requires_grad_() for p in saved]
        resumed = getattr(mg.optim, name)(others, lr=9)
        resumed.load_state_dict(state)
        np.testing.assert_array_equal(take_steps(resumed, others, 3), expected)


def test_half_parameters_get_float32_state(target):
    p = mg.ones(3, dtype=mg.float16, requires_grad=True)
    optimizer = mg.optim.Adam([p], lr=0.25)
    p.grad = mg.full_like(p, 1e-4)  # its square underflows in float16
    optimizer.step()
    assert (p.tolist(), optimizer.state[p]["exp_avg_sq"].dtype) == ([0.75] * 3, mg.float32)


def test_a_new_learning_rate_compiles_nothing():
    params, compiled = parameters(mg), set()
    optimizer = mg.optim.AdamW(params)
    for rate in (1e-3, 0, 0.5):
        optimizer.param_groups[0]["lr"] = rate
        take_steps(optimizer, params, 1)
        compiled.add(llvm_target._compile.cache_info().misses)
    assert len(compiled) == 1


@pytest.mark.parametrize("norm_type", [1, 2, math.inf])
@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping_matches_pytorch(norm_type, limit, torch):
    def run(lib):
        params = parameters(lib)
        sum(p.sin().sum() for p in params[:3]).backward()
        return lib.nn.utils.clip_grad_norm_(params, limit, norm_type).item(), *params[0].grad[0].tolist()

    np.testing.assert_allclose(run(mg), run(torch), rtol=1e-12)


def rates(lib, make, count=12):
    optimizer = lib.optim.SGD(parameters(lib), lr=2.0)
    schedule, seen = make(lib.optim.lr_scheduler, optimizer), []
    for _ in range(count):
        seen += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    return seen


@pytest.mark.parametrize(
    "make",
    [
        lambda s, o: s.LambdaLR(o, lambda step: 1 / (step + 1)),
        lambda s, o: s.LinearLR(o, 0.1, 0.9, 4),
        lambda s, o: s.StepLR(o, 5),
        lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, 9, 0.2)], [3]),
    ],
)
def test_schedules_match_pytorch(make, torch):
    np.testing.assert_allclose(rates(mg, make), rates(torch, make), rtol=1e-12)


def test_warm_up_and_decay():
    assert rates(mg, lambda s, o: s.WarmupDecayLR(o, 2, 6), 8) == [1, 2, 2, 1.5, 1, 0.5, 0, 0]
    resumed = lr_scheduler.WarmupDecayLR(mg.optim.SGD(parameters(mg), lr=9), 2, 6, "cosine")
    resumed.load_state_dict({"last_epoch": 4, "base_lrs": [2.0]})
    assert resumed.get_last_lr() == pytest.approx([1])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda p: mg.optim.SGD([]), "no parameters"),
        (lambda p: mg.optim.SGD(p, lr=-1), "lr must not be negative"),
        (lambda p: mg.optim.SGD(p + p), "twice"),
        (lambda p: mg.optim.SGD([p[0] * 2]), "no leaf"),
        (lambda p: mg.optim.Adam(p, betas=(0.9, 1)), "betas"),
        (lambda p: mg.optim.Adam(p).load_state_dict(mg.optim.Adam(p[:1]).state_dict()), r"\[1\].*\[4\]"),
        (lambda p: mg.optim.Adam(p).load_state_dict(mg.optim.SGD(p).state_dict()), "betas"),
    ],
)
def test_bad_settings_are_explained(action, message):
    with pytest.raises(ValueError, match=message):
        action(parameters(mg))
