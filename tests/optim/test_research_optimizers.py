"""L-BFGS, Muon and the averages of weights, beside PyTorch's."""

import copy
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad.engine.trees import map_leaves
from minigrad.kernels.kernel import cpu_target


@pytest.fixture(autouse=True, scope="module")
def without_compiling():
    with cpu_target("numpy"):
        yield


LOSSES = {
    "rosenbrock": lambda x: (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(),
    "ripples": lambda x: (0.5 * x * x + (3 * x).sin()).sum(),
    "far away": lambda x: ((x - 50) ** 2 + 1).sqrt().sum(),
}


def minimise(lib, loss, start, settings, steps=3, state=None):
    """The points at which L-BFGS evaluates, and the optimizer."""
    params, visited = [lib.tensor(x, requires_grad=True) for x in (start[:1], start[1:], np.ones(2))], []
    optimizer = lib.optim.LBFGS(params, **settings)
    if state:
        optimizer.load_state_dict(state)

    def closure():
        optimizer.zero_grad()
        x = lib.cat(params[:2])  # the last one never gets a gradient
        visited.append(x.tolist())
        (y := loss(x)).backward()
        return y.detach()

    for _ in range(steps):
        optimizer.step(closure)
    return np.array([*visited, lib.cat(params[:2]).tolist()]), optimizer


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_visits_the_points_that_pytorch_does(loss, search, torch, rng):
    for history_size, max_eval in (1, 4), (3, 9), (100, 6):
        settings = {"max_iter": 4, "max_eval": max_eval, "history_size": history_size, "line_search_fn": search}
        settings["lr"] = rng.choice([0.01, 1, 10]).item() if search else 0.01
        start = rng.standard_normal(4)
        actual, expected = (minimise(lib, LOSSES[loss], start, settings)[0] for lib in (mg, torch))
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_lbfgs_resumes_from_its_own_state_and_from_pytorchs(torch, rng):
    start, settings = rng.standard_normal(4), {"max_iter": 3, "line_search_fn": "strong_wolfe"}
    expected = minimise(torch, LOSSES["rosenbrock"], start, settings, 2)[0][-1]
    for lib in mg, torch:
        visited, optimizer = minimise(lib, LOSSES["rosenbrock"], start, settings, 1)
        state = map_leaves(lambda x: mg.tensor(x.numpy()) if torch.is_tensor(x) else x, optimizer.state_dict())
        np.testing.assert_allclose(minimise(mg, LOSSES["rosenbrock"], visited[-1], {}, 1, state)[0][-1], expected)


def test_the_line_search_backs_away_from_nan_and_survives_a_straight_line():
    settings = {"lr": 50, "line_search_fn": "strong_wolfe"}
    visited = minimise(mg, lambda x: (x - x.log()).sum(), np.array([3.0, 5.0]), settings, 10)[0]
    assert visited.min() < 0
    np.testing.assert_allclose(visited[-1], 1, atol=1e-3)
    assert np.isfinite(minimise(mg, lambda x: x.sum(), np.zeros(2), settings, 1)[0]).all()


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_moves_as_pytorchs_does(settings, torch):
    def moves(lib):
        rng = np.random.default_rng(0)
        params = [lib.ones(shape, requires_grad=True) for shape in [(6, 3), (3, 6), (2, 2)]]
        optimizer = lib.optim.Muon(params, lr=0.1, **settings)
        for _ in range(3):
            for p in params[:2]:
                p.grad = lib.tensor(rng.standard_normal(p.shape)).float()
            optimizer.step()
        buffers = [state["momentum_buffer"] for state in optimizer.state_dict()["state"].values()]
        return [(p.detach() - 1).numpy() for p in params], [x.numpy() for x in buffers]

    (actual, buffers), (expected, their_buffers) = moves(mg), moves(torch)
    for got, want in zip(buffers, their_buffers, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)
    for got, want in zip(actual, expected):  # fifteen products in bfloat16, which has 8 bits, lie between
        assert np.linalg.norm(got - want) <= 0.03 * np.linalg.norm(want)


def test_a_compiled_muon_step_follows_its_settings(replays):
    def run(wrap):
        p = mg.eye(3, 2).requires_grad_()
        optimizer = mg.optim.Muon([p], lr=0.1)

        @wrap
        def step():
            optimizer.zero_grad()
            p.sin().sum().backward()
            optimizer.step()

        for change in {}, {"lr": 0.2}, {"ns_steps": 1}:
            optimizer.param_groups[0].update(change)
            for _ in range(5):
                step()
        return p.detach()

    np.testing.assert_allclose(run(mg.compile(fullgraph=True)), run(lambda step: step), rtol=1e-5)
    assert replays


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda p: mg.optim.Muon([p]), r"shape \(2,\) is not a matrix"),
        (lambda p: mg.optim.Muon([p], lr=-1), "lr must not be negative"),
        (lambda p: mg.optim.Muon([p], adjust_lr_fn="rms"), "adjust_lr_fn"),
        (lambda p: mg.optim.LBFGS([p], line_search_fn="armijo"), "strong_wolfe"),
        (lambda p: mg.optim.LBFGS([p]).step(), "needs a closure"),
        (lambda p: mg.optim.swa_utils.get_ema_avg_fn(1.5), "from 0 to 1"),
    ],
)
def test_bad_settings_are_named(make, words):
    with pytest.raises(ValueError, match=words):
        make(mg.ones(2, requires_grad=True))


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("kind", [None, "ema_avg_fn", "ema_multi_avg_fn", "swa_avg_fn", "swa_multi_avg_fn"])
def test_averages_are_pytorchs(kind, use_buffers, torch):
    def run(lib):
        rng, model = np.random.default_rng(0), lib.nn.BatchNorm1d(3, track_running_stats=True)
        if use_buffers and kind == "swa_multi_avg_fn":
            model.num_batches_tracked = None  # PyTorch's cannot average integers
        function = {kind[4:]: getattr(lib.optim.swa_utils, f"get_{kind}")(*[0.75] * ("ema" in kind))} if kind else {}
        average = lib.optim.swa_utils.AveragedModel(model, use_buffers=use_buffers, **function)
        for _ in range(4):
            for x in model.state_dict().values():
                x.copy_(lib.tensor(rng.uniform(0, 50, x.shape)))
            average.update_parameters(model)
            average = pickle.loads(pickle.dumps(average)) if lib is mg else copy.deepcopy(average)
        return {name: x.numpy() for name, x in average.state_dict().items()}

    actual, expected = run(mg), run(torch)
    assert actual.keys() == expected.keys()
    for name, want in expected.items():
        np.testing.assert_allclose(actual[name], want, rtol=1e-6, strict=True)
