"""A compiled call follows all that changes between calls, or runs plainly and says why."""

import copy
import cProfile
import dataclasses
import functools
import pickle
import random
import re
import sys
import types
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from profile import Profile

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.kernels.cpu import target as llvm_target
from minigrad.nn import functional as F
from tests.compiler.test_values import assert_close
from tests.op_table import results

pytestmark = pytest.mark.filterwarnings("error:compile")
SCALE, WEIGHT = 1.0, mg.ones(3, requires_grad=True)


class Lion(mg.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "weight_decay": 0.1})

    @mg.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", mg.zeros_like(p))
                p.data = p.data * (1 - group["lr"] * group["weight_decay"])
                p.add_((0.9 * mean + 0.1 * p.grad).tanh(), alpha=-group["lr"])
                self.state[p]["mean"] = 0.99 * mean + 0.01 * p.grad


class Scaled(mg.ops.Functor):
    def forward(self, x):
        return (x * SCALE).tanh()


class Net(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.first, self.last, self.dropout = nn.Linear(4, 4), nn.Linear(4, 2), nn.Dropout(0.2)
        self.middle = nn.Sequential(nn.Linear(4, 4), nn.LeakyReLU(0.1))
        self.settings = types.SimpleNamespace(shift=0.0, skips=[False])

    def forward(self, x):
        hidden = Scaled()(self.dropout(self.first(x))) * self.gain + self.settings.shift
        return self.last(self.middle(hidden) + (x if self.settings.skips[0] else 0))


class Run:
    """A training loop, and the things that its user may do between two steps."""

    def __init__(self, compile_step, compile_module, monkeypatch):
        mg.manual_seed(0)
        self.patch, self.hooks, self.rows, self.weight = monkeypatch.setattr, [], 3, 1
        self.patch(sys.modules[__name__], "SCALE", 1.0)
        self.patch(Net, "gain", 1.0)
        model = self.model = compile_module(Net().double())
        first = self.first = mg.optim.AdamW([*model.first.parameters(), *model.last.parameters()], lr=0.01)
        second = self.second = Lion(model.middle.parameters(), lr=0.01)
        self.schedule = mg.optim.lr_scheduler.LambdaLR(first, lambda step: 0.99**step)
        offset, clears = mg.zeros(2, dtype=mg.float64), True

        def set_closure(**values):
            nonlocal offset, clears
            offset, clears = values.get("offset", offset), values.get("clears", clears)

        @compile_step
        def step(x, weight):
            if clears:
                model.zero_grad()
            loss = (model(x) - offset).square().mean() * weight
            loss.backward()
            first.step()
            second.step()
            return loss

        self.step, self.set_closure = step, set_closure

    def change(self, choice):
        model, number, flag = self.model, choice.choice([0.25, 0.5, 2.0]), choice.random() < 0.5
        group, p = self.first.param_groups[0], choice.choice([*model.first.parameters(), model.middle[0].bias])
        changes = [
            lambda: model.train(flag),
            lambda: setattr(model.dropout, "p", number / 4),
            lambda: setattr(model, "gain", number),
            lambda: self.patch(Net, "gain", number),
            lambda: self.patch(sys.modules[__name__], "SCALE", number),
            lambda: setattr(model.settings, "shift", number),
            lambda: model.settings.skips.__setitem__(0, flag),
            lambda: model.middle.__setitem__(1, nn.LeakyReLU(number)),
            lambda: self.hooks.append(model.first.register_forward_hook(lambda module, args, y: y * number)),
            lambda: self.hooks.append(model.last.weight.register_hook(lambda grad: grad * number)),
            lambda: self.hooks and self.hooks.pop().remove(),
            lambda: p.requires_grad_(flag),
            lambda: p.detach().mul_(number),
            lambda: setattr(p, "data", mg.randn_like(p)),
            lambda: setattr(p, "grad", mg.randn_like(p) if flag else None),
            lambda: setattr(model.last, "bias", nn.Parameter(mg.randn(2, dtype=mg.float64)) if flag else None),
            lambda: setattr(model.middle[0], "weight", model.first.weight),
            lambda: model.load_state_dict({name: x * number for name, x in model.state_dict().items()}),
            lambda: self.first.load_state_dict(self.first.state_dict()),
            lambda: self.first.state.clear(),
            lambda: self.first.zero_grad(set_to_none=flag),
            lambda: group.update(weight_decay=number * flag, betas=(number / 4, 0.9)),
            lambda: self.second.param_groups[0].update(lr=number / 100),
            lambda: self.set_closure(offset=mg.randn(2 if flag else (), dtype=mg.float64)),
            lambda: self.set_closure(clears=flag),
            lambda: mg.manual_seed(7),
            lambda: setattr(self, "rows", 3 + flag),
            lambda: setattr(self, "weight", number),
        ]
        changes[self.turn % len(changes)]()

    def history(self, seed):
        choice, found = random.Random(seed), []
        for self.turn in choice.sample(range(28), 28):
            for _ in range(5):
                found.append(self.step(mg.randn(self.rows, 4, dtype=mg.float64), self.weight))
                self.schedule.step()
            self.change(choice)
        return found + [*self.model.parameters()]


@pytest.mark.parametrize("what", ["step", "module"])
@pytest.mark.parametrize("seed", range(2))
def test_random_changes_between_steps(what, seed, monkeypatch, replays):
    def plain(function):
        return function

    strict = mg.compile(fullgraph=True)
    actual = Run(*((strict, plain) if what == "step" else (plain, strict)), monkeypatch).history(seed)
    assert len(replays) > 50
    assert_close(actual, Run(plain, plain, monkeypatch).history(seed), 1e-9)


def settled(function, *args, **options):
    compiled = mg.compile(function, **options)
    for _ in range(4):
        compiled(*args)
    return compiled


def test_a_schedule_needs_no_new_recording(replays):
    model = nn.Linear(2, 2)
    optimizer = mg.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    step = settled(lambda: (optimizer.zero_grad(), model(mg.ones(2)).sum().backward(), optimizer.step()))
    for rate in (0.3, 0.2, 0.7):
        before, optimizer.param_groups[0]["lr"] = model.bias.detach().clone(), rate
        step()
        assert_close([before - model.bias.detach()], [rate * optimizer.state[model.bias]["momentum_buffer"]], 1e-6)
    assert len(replays) == 4


def test_a_rate_that_the_function_reads_is_followed():
    optimizer = mg.optim.SGD([mg.ones(1, requires_grad=True)], lr=0.5)
    group = optimizer.param_groups[0]
    for read in (lambda: optimizer.param_groups[0]["lr"], lambda: group["lr"]):
        compiled = settled(lambda read=read: (optimizer.step(), mg.ones(1) * read())[1])
        group["lr"] /= 2
        assert compiled().item() == group["lr"]


def test_arguments(replays):
    def function(x, y, number=2):
        x.add_(y)
        return x * number + y

    def cases():
        x = mg.arange(6.0)
        yield from [(x[:4].clone(), x[:4].clone()), (x[:4].clone(), x[1:5].clone(), 2.5), (x.long(), x.long(), 2.0)]
        yield from [(x.long(), x.long(), 2), (x.clone(), x.clone(), -0.0), (x.clone(), x.clone(), 0.0)]
        yield from [(x[:4], x[:4]), (x[1:5], x[:4]), (x[:4], x[2:]), (x, x), (x.view(2, 3).T, x[:2].clone())]

    compiled = mg.compile(function, fullgraph=True)
    for _ in range(6):
        for given, same in zip(cases(), cases()):
            actual, expected = compiled(*given), function(*same)
            assert_close([actual, *given[:2]], [expected, *same[:2]])
    assert len(replays) >= 22
    array = np.arange(6.0, dtype=np.float32)
    compiled(mg.from_numpy(array[1:5]), mg.from_numpy(array[:4]))
    assert array.tolist() == [0, 1, 3, 5, 7, 5]


def test_modes():
    layer, x = nn.Linear(2, 2), mg.ones(1, 2)
    compiled = settled(layer, x)
    for _ in range(5):
        with mg.no_grad():
            assert not compiled(x).requires_grad
        with mg.autocast("cpu"):
            assert compiled(x).dtype == mg.bfloat16
        assert compiled(x).requires_grad and compiled(x).dtype == mg.float32


@dataclasses.dataclass
class Batch:
    x: mg.Tensor
    extras: dict


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.steps_done = nn.Linear(2, 1), 0

    def forward(self, x):
        return self.layer(x)


class Trainer:
    def __init__(self):
        self.model, self.step, self.losses = Regression(), 0, []
        self.optimizer = mg.optim.Adam(self.model.parameters())

    @mg.compile(fullgraph=True)
    def train(self, batch):
        self.optimizer.zero_grad()
        self.model.train()
        loss = F.mse_loss(self.model(batch.x), batch.extras["y"])
        loss.backward()
        self.optimizer.step()
        return Batch(loss, {"sizes": [len(batch.x)]})


def test_a_method_is_not_disturbed_by_what_it_does_not_read(replays):
    trainer = Trainer()
    for trainer.step in range(8):
        result = trainer.train(Batch(mg.randn(3, 2), {"y": mg.randn(3, 1)}))
        assert trainer.model.training and result.extras == {"sizes": [3]}
        trainer.losses.append(result.x.item())
        trainer.model.eval().steps_done = trainer.step
    assert len(replays) >= 4 and len(set(trainer.losses)) == 8


def test_arrays_and_cached_tensors(replays):
    array, cached = np.ones(2, np.float32), functools.cache(lambda: mg.zeros(2))
    compiled = settled(lambda: mg.tensor(array) + cached(), fullgraph=True)
    compiled(), cached().add_(1), replays.clear()
    assert compiled().tolist() == [2, 2] and replays
    array[0] = 5
    assert compiled().tolist() == [6, 2]


class Settings:
    scale = 1.0


class Batchlike(dict):
    pass


def roundabout_ways():
    """For each way in which a function may come by a number: the function, an argument, and how the number changes."""
    settings, table, child, batch = Settings(), {"scale": 1.0}, type("Child", (Settings,), {}), Batchlike(x=mg.ones(1))
    reference, values, layer, batch.scale = weakref.ref(settings), table.values(), nn.Identity(), 1.0
    optimizer = mg.optim.SGD([mg.ones(1, requires_grad=True)], lr=1.0)
    group, one = optimizer.param_groups[0], mg.ones(1)

    def doubled():
        settings.scale = 2.0

    def helper():
        return getattr(helper, "scale", 1.0)

    doubling = type("Doubling", (nn.Identity,), {"forward": lambda self, x: x * 2})
    return {
        "a weak reference": (lambda x: x * reference().scale, one, doubled),
        "a view of a dict": (lambda x: x * sum(values), one, lambda: table.update(scale=2.0)),
        "a subclass": (lambda x: x * child.scale, one, lambda: setattr(child, "scale", 2.0)),
        "a missing attribute": (lambda x: x * helper(), one, lambda: setattr(helper, "scale", 2.0)),
        "a computed name": (lambda x: x * getattr(settings, "SCALE".lower()), one, doubled),
        "a batch's attribute": (lambda batch: batch["x"] * batch.scale, batch, lambda: setattr(batch, "scale", 2.0)),
        "another class": (lambda x: layer(x) * 1, one, lambda: setattr(layer, "__class__", doubling)),
        "a state dict": (
            lambda x: x * optimizer.state_dict()["param_groups"][0]["lr"], one, lambda: group.update(lr=2.0)
        ),
    }  # fmt: skip


@pytest.mark.parametrize("way", roundabout_ways())
def test_roundabout_ways_to_a_number(way, replays):
    function, argument, change = roundabout_ways()[way]
    compiled = settled(function, argument, fullgraph=True)
    assert compiled(argument).item() == 1 and replays
    change()
    assert compiled(argument).item() == 2


def test_a_dict_by_the_id_of_a_tensor():
    first, second = mg.ones(1), mg.ones(1)
    scales = {id(second): 2.0}
    compiled = settled(lambda x: x * scales.get(id(x), 1.0), first, fullgraph=True)
    assert (compiled(first).item(), compiled(second).item()) == (1, 2)


def test_a_rate_in_a_tensor(replays):
    p, rate = mg.zeros(1, requires_grad=True), mg.tensor(1.0)
    optimizer = mg.optim.SGD([p], lr=rate)
    step = settled(lambda: (optimizer.zero_grad(), p.sum().backward(), optimizer.step()), fullgraph=True)
    rate.fill_(10)
    step()
    assert p.item() == -14 and len(replays) == 2


def test_a_rate_that_is_changed_for_one_step_is_refused():
    p = mg.zeros(1, requires_grad=True)
    optimizer = mg.optim.SGD([p], lr=1.0)

    def step():
        p.grad, optimizer.param_groups[0]["lr"] = mg.ones(1), 0.5
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 1.0

    with pytest.warns(UserWarning, match="changed before its step"):
        settled(step)()
    assert p.item() == -2.5


def test_a_compiled_modules_class_makes_modules_of_their_own():
    compiled, x = mg.compile(nn.Linear(2, 2)), mg.ones(2)
    other = type(compiled)(2, 2)
    assert mg.equal(other(x), F.linear(x, other.weight, other.bias))


def catching(x):
    try:
        return x[mg.tensor([7])]
    except IndexError:
        return x


def hooking(x):
    grads, y = [], x * WEIGHT
    y.register_hook(grads.append)
    return y.sum(), grads


def unreplayable():
    log, counts, items, clock = [], {"calls": 0}, iter(range(99)), functools.partial(next, iter(range(99)))
    rng = np.random.default_rng(0)
    return {
        "reads a tensor's values": lambda x: x * x.sum().item(),
        "changes log": lambda x: log.append(x) or x,
        "changes counts": lambda x: counts.update(calls=counts["calls"] + 1) or x * counts["calls"],
        "uses items .a range_iterator": lambda x: x * next(items),
        "uses clock": lambda x: x * clock(),
        "uses random.random .*minigrad.rand": lambda x: x * 2 if random.random() < 2 else x,
        "uses rng .a Generator": lambda x: x + mg.tensor(rng.random(3)),
        "error is caught": catching,
        "shares a mutable object": hooking,
    }


@pytest.mark.parametrize("cause", unreplayable())
def test_what_cannot_be_replayed_warns_once_or_raises(cause, replays):
    compiled, plain = mg.compile(unreplayable()[cause]), unreplayable()[cause]
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(40):
            x = mg.randn(3)
            assert_close(results(compiled(x))[:1], results(plain(x))[:1])
    (message,) = [str(each.message) for each in seen]
    assert re.search(cause, message) and re.search(r"test_following.py:\d+", message) and not replays
    with pytest.raises(RuntimeError, match=cause):
        settled(unreplayable()[cause], mg.ones(3), fullgraph=True)


def test_two_recordings_that_differ_name_the_line():
    def function(x):
        y = x + 1
        return y * (id(x) % 2**20)  # which no guard can tell

    def called(function):
        compiled = mg.compile(function)
        return [compiled(x) for x in [mg.ones(1) for _ in range(4)]]

    line = function.__code__.co_firstlineno + 2
    with pytest.warns(UserWarning, match=f"test_following.py:{line}, mul gets other arguments"):
        called(function)
    with pytest.warns(UserWarning, match="made from different data"):
        called(lambda x: mg.tensor([id(x)]))
    with pytest.warns(UserWarning, match="NumPy array"):
        settled(lambda array: mg.tensor(array), np.ones(2))


def test_changing_shapes_are_cached_within_a_bound(replays):
    compiled = mg.compile(lambda x: x + 1)
    for size in [1, 2, 3, 4, 5] * 6:
        assert compiled(mg.zeros(size)).tolist() == [1] * size
    assert len(replays) == 15
    with pytest.warns(UserWarning, match="seldom replayed.*shapes.*argument 0") as seen:
        for size in range(400):
            assert compiled(mg.zeros(size)).tolist() == [1] * size
    assert len(seen) == 1 and len(compiled._replays.signatures) <= 256
    replays.clear()
    assert compiled(mg.zeros(3)).tolist() == [1] * 3 and replays  # shapes that came once have pushed out no plan


def test_a_number_that_always_changes_warns():
    compiled = mg.compile(lambda x: x * warmth)
    with pytest.warns(UserWarning, match="seldom replayed.*warmth"):
        for warmth in range(30):
            assert compiled(mg.ones(1)).item() == warmth


def test_a_compiled_module_is_the_same_module(replays):
    model, x = Net().eval(), mg.randn(3, 4)
    compiled = settled(model, x, mode="reduce-overhead", dynamic=True)
    assert isinstance(compiled, Net) and compiled._orig_mod is model and repr(compiled) == repr(model)
    assert list(compiled.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(compiled.parameters(), model.parameters(), strict=True))
    for twin in (copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert twin.first.weight is not model.first.weight
        replays.clear()
        assert all(mg.allclose(twin(x), model(x)) for _ in range(4)) and replays
    compiled.gain = 3.0
    assert model.gain == 3 and mg.allclose(compiled(x), model(x))


def test_bad_arguments():
    with pytest.raises(ValueError, match="'fast'"):
        mg.compile(abs, mode="fast")
    with pytest.raises(TypeError, match="function or a module"):
        mg.compile(nn.ReLU)
    with pytest.raises(RuntimeError, match="no plan"):
        mg.autograd.explain(mg.compile(abs))


def test_observers_and_profilers_go_on_working():
    with cProfile.Profile() as profile:
        compiled = settled(lambda x: x.sqrt() * 0, mg.ones(1, requires_grad=True))
        copy.copy(1)
    assert any(getattr(entry.code, "co_name", "") == "copy" for entry in profile.getstats())
    with pytest.raises(RuntimeError, match="sqrt"), mg.autograd.detect_anomaly():
        compiled(mg.zeros(1, requires_grad=True)).backward()


def test_the_profiler_that_is_written_in_python_goes_on_working(replays):
    double = mg.compile(lambda x: x * 2)
    assert Profile().runcall(lambda: [double(mg.ones(1)).item() for _ in range(5)]) == [2] * 5
    assert replays


def test_threads_replay_at_once(replays):
    compiled, inputs = settled(lambda x: (x @ x).tanh().sum(0), mg.ones(150, 150)), mg.randn(12, 150, 150) / 50
    with ThreadPoolExecutor(3) as executor:
        assert_close(list(executor.map(compiled, inputs)), [(x @ x).tanh().sum(0) for x in inputs], 1e-6)
    assert len(replays) == 13


def test_more_layers_need_no_more_kernels_and_share_their_memory():
    def plan(depth):
        model = nn.Sequential(*(nn.BertMLP(24, dropout=0.1) for _ in range(depth)))
        with mg.no_grad():
            inference = settled(model, mg.randn(5, 24))
        training = settled(lambda x: model(x).square().mean().backward(), mg.randn(5, 24))
        return llvm_target._compile.cache_info().misses, *(str(mg.autograd.explain(f)) for f in (inference, training))

    shallow, deep = plan(3), plan(12)
    assert deep[0] == shallow[0]
    assert re.search(r"dropout, add, layer_norm|add\n.*: layer_norm", deep[2])
    assert len({re.search(r"planned memory: ([\d,]+)", each[1])[1] for each in (shallow, deep)}) == 1
