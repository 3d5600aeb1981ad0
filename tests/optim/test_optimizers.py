import math

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.cpu import target as llvm_target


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
    ("AdamW", {"amsgrad": True, "maximize": True, "betas": (0.5, 0.5), "foreach": True}),
    ("RMSprop", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "weight_decay": 0.1, "alpha": 0.9}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.8, "weight_decay": 0.1}),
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


@pytest.mark.parametrize("norm_type", [0, 1, 2, 3, -1.5, math.inf, -math.inf])
@pytest.mark.parametrize("limit", [0.5, 100])
def test_clipping_matches_pytorch(norm_type, limit, torch):
    def run(lib):
        params = parameters(lib)
        sum(p.sin().sum() for p in params[:3]).backward()
        return lib.nn.utils.clip_grad_norm_(params, limit, norm_type).item(), *params[0].grad[0].tolist()

    np.testing.assert_allclose(run(mg), run(torch), rtol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(mg.float32, 1e30), (mg.float32, 1e-30), (mg.bfloat16, 2.0**100), (mg.float16, 2.0**13), (mg.float64, 1e200)],
)
@pytest.mark.parametrize("p", [2, 3])
def test_clipping_survives_powers_that_overflow(dtype, size, p, target):
    params = [mg.zeros(1, dtype=dtype, requires_grad=True) for _ in range(2)]
    params[0].grad, params[1].grad = (mg.tensor([n * size], dtype=dtype) for n in (3, 4))
    norm = (3**p + 4**p) ** (1 / p)
    assert mg.nn.utils.clip_grad_norm_(params, norm, p).item() / size == pytest.approx(norm)
    assert [x.grad.item() / min(size, 1) for x in params] == pytest.approx([3, 4])


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta"])
def test_options_in_a_group_are_honoured(name, torch):
    def run(lib):
        params = parameters(lib)
        options = {"maximize": True, "amsgrad": True, "decoupled_weight_decay": True, "foreach": False}
        groups = [{"params": params[:1], **options}, {"params": params[1:]}]
        return take_steps(getattr(lib.optim, name)(groups, lr=0.9, weight_decay=0.1), params, 6)

    np.testing.assert_allclose(run(mg), run(torch), rtol=1e-11)


def test_the_first_releases_state_loads():
    optimizer = mg.optim.AdamW(params := parameters(mg))
    group = {"lr": 0.5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 1, "params": [0, 1, 2, 3]}
    optimizer.load_state_dict({"state": {}, "param_groups": [group]})
    before = params[1].item()
    take_steps(optimizer, params, 1)
    assert params[1].item() == pytest.approx(before / 2 - 0.5 * np.sign(np.cos(before)))


def test_a_users_optimizer_may_keep_any_state():
    def make():
        return mg.optim.Optimizer(mg.nn.Linear(3, 2).named_parameters(), {"lr": None, "eps": (1e-30, 1e-3)})

    first, second = make(), make()
    first.state[first.param_groups[0]["params"][0]]["rows"], first.state["calls"] = mg.ones(2), 5
    second.load_state_dict(first.state_dict())
    (group,) = second.param_groups
    assert (second.state["calls"], second.state[group["params"][0]]["rows"].shape) == (5, (2,))
    assert group["param_names"] == ["weight", "bias"]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda p: mg.optim.SGD([]), "no parameters"),
        (lambda p: mg.optim.SGD(p, lr=-1), "lr must not be negative"),
        (lambda p: mg.optim.SGD([{"params": p, "differentiable": True}]), "differentiable=True is not supported"),
        (lambda p: mg.optim.SGD(p + p), "twice"),
        (lambda p: mg.optim.SGD([p[0] * 2]), "not a leaf"),
        (lambda p: mg.optim.Adam(p, betas=(0.9, 1)), "betas"),
        (lambda p: mg.optim.Adam(p).load_state_dict(mg.optim.Adam(p[:1]).state_dict()), r"\[1\].*\[4\]"),
        (lambda p: mg.optim.Adam(p).load_state_dict(mg.optim.SGD(p).state_dict()), "betas"),
    ],
)
def test_bad_settings_are_explained(action, message):
    with pytest.raises(ValueError, match=message):
        action(parameters(mg))


def test_a_schedules_constructor_takes_a_step_and_hides_no_error():
    class Logged(mg.optim.lr_scheduler.StepLR):
        def __init__(self, optimizer):
            super().__init__(optimizer, 1, 0.5)
            self.rates = []

        def step(self):
            super().step()
            self.rates += self.get_last_lr()

    with pytest.raises(AttributeError, match="rates"):
        Logged(mg.optim.SGD([mg.ones(1, requires_grad=True)], lr=1.0))


def test_adamw_stays_adamw_when_it_loads_adams_state(torch):
    def run(lib):
        p = lib.ones(2, requires_grad=True)
        p.grad = lib.tensor([0.5, -3.0])
        adam, adamw = lib.optim.Adam([p], lr=0.1, weight_decay=0.5), lib.optim.AdamW([p])
        adam.step()
        adamw.load_state_dict(adam.state_dict())
        adamw.step()
        return p.tolist()

    assert run(mg) == pytest.approx(run(torch))
    with pytest.raises(ValueError, match="always decoupled"):
        mg.optim.AdamW([mg.ones(1, requires_grad=True)], decoupled_weight_decay=False)
