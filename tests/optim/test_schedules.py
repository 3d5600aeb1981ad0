import itertools
import math

import numpy as np
import pytest

import minigrad as mg
from minigrad.optim import lr_scheduler

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about the order of steps

CHAINABLE = {
    "linear": lambda s, o, **k: s.LinearLR(o, 0.1, 0.9, 4, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.5, 3, **k),
    "polynomial": lambda s, o, **k: s.PolynomialLR(o, 9, 2.0, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "step": lambda s, o, **k: s.StepLR(o, 3, 0.5, **k),
    "multi-step": lambda s, o, **k: s.MultiStepLR(o, [0, 7, 2, 7], 0.5, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 5, 0.02, **k),
}
SINGLE = CHAINABLE | {
    "lambda": lambda s, o, **k: s.LambdaLR(o, [lambda step: 1 / (step + 1), math.cos], **k),
    "one cycle": lambda s, o, **k: s.OneCycleLR(o, [1.0, 3.0], 12, **k),
    "three phases": lambda s, o, **k: s.OneCycleLR(o, 1.0, None, 3, 4, 0.4, "linear", three_phase=True, **k),
}
ALL = SINGLE | {
    "restarts": lambda s, o: s.CosineAnnealingWarmRestarts(o, 2, 2, 0.1),
    "sequential": lambda s, o: s.SequentialLR(o, [ALL["linear"](s, o), ALL["cosine"](s, o), ALL["step"](s, o)], [3, 8]),
    "chained": lambda s, o: s.ChainedScheduler([ALL["linear"](s, o), ALL["step"](s, o)]),
    "nested": lambda s, o: s.SequentialLR(o, [ALL["chained"](s, o), ALL["cosine"](s, o)], [5]),
}


def optimizer_of(lib):
    groups = [{"params": [lib.ones(1, requires_grad=True)], "lr": rate} for rate in (2.0, 0.5)]
    return lib.optim.SGD(groups, momentum=0.5)


def run(optimizer, schedules, count=12, meddle=lambda step, groups: None):
    seen = []
    for step in range(count):
        meddle(step, optimizer.param_groups)
        seen += [group[name] for group in optimizer.param_groups for name in ("lr", "momentum")]
        for schedule in schedules:
            schedule.step()
    return seen


def assert_same(torch, makers, **options):
    def rates(lib):
        optimizer = optimizer_of(lib)
        return run(optimizer, [make(lib.optim.lr_scheduler, optimizer) for make in makers], **options)

    np.testing.assert_allclose(rates(mg), rates(torch), rtol=1e-11, atol=1e-15)


def test_a_warm_up_survives_a_second_schedule():
    optimizer = mg.optim.SGD([mg.ones(1, requires_grad=True)], lr=1)
    schedules = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=9), lr_scheduler.StepLR(optimizer, 1, 0.5)
    assert run(optimizer, schedules, 3)[::2] == pytest.approx([0.1, 0.1, 0.075])


@pytest.mark.parametrize("name", ALL)
def test_alone_and_with_rates_set_by_hand(name, torch):
    def meddle(step, groups):
        groups[step % 2]["lr"] = 0.7 if step in (1, 5, 10) else groups[step % 2]["lr"]

    assert_same(torch, [ALL[name]])
    assert_same(torch, [ALL[name]], meddle=meddle)


def test_every_pair_composes(torch):
    for pair in itertools.product([*CHAINABLE, "lambda", "restarts"], repeat=2):
        assert_same(torch, [ALL[name] for name in pair])


@pytest.mark.parametrize("name", sorted(CHAINABLE.keys() - {"cosine"}))
def test_groups_may_come_and_go(name, torch):
    def meddle(step, groups):
        if step == 2:
            groups.append({"params": [], "lr": 0.3, "momentum": 0})
        if step == 6:
            del groups[0]

    assert_same(torch, [ALL[name]], meddle=meddle)


@pytest.mark.parametrize("name", SINGLE)
@pytest.mark.parametrize("done", [2, 3])
def test_last_epoch_resumes(name, done, torch):
    def rates(lib):
        optimizer = optimizer_of(lib)
        run(optimizer, [ALL[name](lib.optim.lr_scheduler, optimizer)], done)
        return run(optimizer, [ALL[name](lib.optim.lr_scheduler, optimizer, last_epoch=done - 1)], 6)

    np.testing.assert_allclose(rates(mg), rates(torch), rtol=1e-11)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("order", ["make first", "load the optimizer first", "without the optimizer"])
def test_stored_state_resumes_exactly(name, order, tmp_path):
    def make(optimizer):
        return [ALL[name](lr_scheduler, optimizer), lr_scheduler.ConstantLR(optimizer, 0.5, 8)]

    schedules = make(optimizer := optimizer_of(mg))
    run(optimizer, schedules, 6)
    mg.save([each.state_dict() for each in (optimizer, *schedules)], tmp_path / "state")
    expected, (saved, *states) = run(optimizer, schedules, 5), mg.load(tmp_path / "state")
    optimizer = optimizer_of(mg)
    if order == "load the optimizer first":
        optimizer.load_state_dict(saved)
    schedules = make(optimizer)
    if order == "make first":
        optimizer.load_state_dict(saved)
    for schedule, state in zip(schedules, states):
        schedule.load_state_dict(state)
    assert run(optimizer, schedules, 5)[::2] == expected[::2]


@pytest.mark.parametrize("name", ["linear", "step", "cosine", "lambda", "sequential"])
def test_the_first_releases_state_resumes(name):
    optimizer, other = optimizer_of(mg), optimizer_of(mg)
    expected, resumed = run(optimizer, [ALL[name](lr_scheduler, optimizer)]), ALL[name](lr_scheduler, other)
    resumed.load_state_dict({"last_epoch": 4, "base_lrs": [2.0, 0.5]})
    assert run(other, [resumed], 8) == expected[16:]


def test_alone_no_rounding_builds_up_and_zero_is_no_dead_end():
    optimizer = optimizer_of(mg)
    assert run(optimizer, [lr_scheduler.ExponentialLR(optimizer, 0.9)], 99)[::4] == [2 * 0.9**n for n in range(99)]
    optimizer = optimizer_of(mg)
    assert run(optimizer, [lr_scheduler.LinearLR(optimizer, 0, total_iters=2)], 4)[::4] == [0, 1, 2, 2]


def test_warm_up_and_decay():
    optimizer = optimizer_of(mg)
    assert run(optimizer, [lr_scheduler.WarmupDecayLR(optimizer, 2, 6)], 8)[::4] == [1, 2, 2, 1.5, 1, 0.5, 0, 0]
    resumed = lr_scheduler.WarmupDecayLR(optimizer, 2, 6, "cosine")
    resumed.load_state_dict(lr_scheduler.WarmupDecayLR(optimizer_of(mg), 0, 99).state_dict() | {"last_epoch": 3})
    resumed.step()
    assert resumed.get_last_lr() == pytest.approx([1, 0.25])


@pytest.mark.parametrize("mode", ["min", "max"])
@pytest.mark.parametrize("threshold_mode", ["rel", "abs"])
def test_plateaus(mode, threshold_mode, torch):
    def rates(lib):
        optimizer, seen, state = optimizer_of(lib), [], None
        for metric in np.random.default_rng(0).standard_normal(40).cumsum():
            settings = mode, 0.5, 1, 0.3, threshold_mode, 2, [0.1, 0.001]
            schedule = lib.optim.lr_scheduler.ReduceLROnPlateau(optimizer, *settings)
            schedule.load_state_dict(state or schedule.state_dict())
            schedule.step(lib.tensor(metric))
            seen, state = seen + schedule.get_last_lr(), schedule.state_dict()
        return seen

    assert rates(mg) == rates(torch)


def test_a_plateau_can_be_stored_before_its_first_step(tmp_path):
    mg.save(lr_scheduler.ReduceLROnPlateau(optimizer_of(mg)).state_dict(), tmp_path / "state")
    assert mg.load(tmp_path / "state")["best"] == math.inf


def test_a_users_schedule_keeps_its_own_state(torch):
    def rates(lib):
        class Halving(lib.optim.lr_scheduler._LRScheduler):
            def __init__(self, optimizer, last_epoch=-1):
                self.wait = 1
                super().__init__(optimizer, last_epoch)

            def get_lr(self):
                self.wait *= 1 + (due := self._step_count > self.wait)
                return [group["lr"] / (1 + due) for group in self.optimizer.param_groups]

        optimizer = optimizer_of(lib)
        second, first = Halving(optimizer), Halving(optimizer)
        seen = run(optimizer, [first], 5)
        second.load_state_dict(first.state_dict())
        return seen + run(optimizer, [second])

    assert rates(mg) == rates(torch)


def test_mistakes_are_explained():
    with pytest.raises(KeyError, match="load the optimizer first"):
        lr_scheduler.StepLR(optimizer_of(mg), 2, last_epoch=3)
    with pytest.raises(ValueError, match="same optimizer"):
        lr_scheduler.SequentialLR(optimizer_of(mg), [lr_scheduler.StepLR(optimizer_of(mg), 2)], [])
    schedule = lr_scheduler.LambdaLR(optimizer := optimizer_of(mg), math.cos)
    optimizer.add_param_group({"params": []})
    with pytest.raises(ValueError, match="2 groups, the optimizer 3"):
        schedule.step()
