"""Parts of a compiled function that run as Python on every call, between replayed segments."""

import collections
import gc
import random
import re
import sys
import types
import warnings
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad import compiler, nn
from minigrad.compiler.capture.segments import Capture
from minigrad.nn import functional as F
from minigrad.optim import lr_scheduler
from minigrad.utils.checkpoint import checkpoint
from tests.compiler.test_following import Lion, settled
from tests.compiler.test_values import assert_close

pytestmark = pytest.mark.filterwarnings("error:compile")


def runs_its_code(compiled, *args):
    """Whether this call runs the function's own Python, and its result."""
    codes = []
    sys.setprofile(lambda frame, *_: codes.append(frame.f_code))
    try:
        result = compiled(*args)
    finally:
        sys.setprofile(None)
    return compiled.__wrapped__.__code__ in codes, result


def agree(make, calls=10, **keywords):
    """`make` gives a function, and another that gives its state as tensors and plain values. Returns the compiled."""
    histories = []
    for disable in (True, False):
        mg.manual_seed(0)
        function, state = make()
        function, history = mg.compile(function, disable=disable, **{"fullgraph": True, **keywords}), []
        for _ in range(calls):
            try:
                result = function(mg.randn(4, 3, dtype=mg.float64))
            except LookupError as error:
                result = repr(error)
            history += [x.detach().clone() if isinstance(x, mg.Tensor) else repr(x) for x in (result, *state())]
        histories.append(history)
    for index, (want, got) in enumerate(zip(*histories, strict=True)):
        assert_close([got], [want], 1e-9, f"item {index}") if isinstance(want, mg.Tensor) else np.testing.assert_equal(
            got, want
        )
    return function


def is_replayed(compiled):
    return not runs_its_code(compiled, mg.randn(4, 3, dtype=mg.float64))[0]


def network(*middle):
    return nn.Sequential(nn.Linear(3, 5), *middle, nn.Dropout(0.2), nn.Tanh(), nn.Linear(5, 1)).double()


class CountingAdam(mg.optim.Optimizer):
    steps_of_all = 0

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.count = 0

    @mg.no_grad()
    def step(self):
        self.count += 1
        type(self).steps_of_all += 1
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["step"] = state.get("step", 0) + 1
                state["norms"] = [*state.get("norms", []), self.count]
                state["mean"] = 0.9 * state.get("mean", 0) + 0.1 * p.grad
                p.sub_(state["mean"], alpha=group["lr"] / (1 - 0.9 ** state["step"]))


class Warmup(lr_scheduler.LRScheduler):
    def get_lr(self):
        return [base * min(1, self.last_epoch / 7) for base in self.base_lrs]


OPTIMIZERS = {"own": CountingAdam, "own without counters": Lion, "built-in": mg.optim.AdamW}
OPTIMIZERS["Muon"] = lambda parameters, lr: mg.optim.Muon([p for p in parameters if p.ndim == 2], lr)


@pytest.mark.parametrize("inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_schedules(name, inside):
    def make():
        model = network()
        optimizer = OPTIMIZERS[name](model.parameters(), 0.1)
        schedule = Warmup(optimizer)

        def step(x):
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            if inside:
                schedule.step()
            optimizer.zero_grad()
            return loss

        def state():
            if not inside:
                schedule.step()
            return *model.parameters(), getattr(optimizer, "count", 0), schedule.last_epoch, schedule.get_last_lr()

        return step, state

    assert is_replayed(agree(make))


class Lookahead(mg.optim.Optimizer):
    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, collections.defaultdict(dict)
        self.param_groups[0]["counter"] = 0

    def step(self):
        self.inner.step()
        group = self.param_groups[0]
        group["counter"] = (group["counter"] + 1) % 3
        for p in [] if group["counter"] else group["params"]:
            p.data.mul_(0.9)


def noam(inner):
    class Noam:
        count = 0
        zero_grad = inner.zero_grad

        @mg.no_grad()
        def step(self):
            self.count += 1
            inner.param_groups[0]["lr"] = self.count**-0.5 / 10
            inner.step()

    return Noam()


@pytest.mark.parametrize("wrap", [Lookahead, noam])
def test_optimizers_that_wrap_another(wrap):
    def make():
        model = network()
        optimizer = wrap(mg.optim.Adam(model.parameters()))
        return lambda x: (optimizer.zero_grad(), model(x).sum().backward(), optimizer.step())[2], model.parameters

    assert is_replayed(agree(make, calls=14))


@pytest.mark.parametrize("clears_first", [True, False])
def test_experts_that_are_sometimes_idle(clears_first):
    def make():
        model, experts = network(), nn.ModuleList(nn.Linear(3, 3).double() for _ in range(6))
        both = nn.ModuleList([model, experts])
        optimizer = mg.optim.AdamW(both.parameters())

        @compiler.disable
        def routed(x):
            return mg.stack([experts[int(row.abs().sum() * 100) % 6](row) for row in x])

        def step(x):
            if clears_first:
                both.zero_grad()
            model(routed(x.sin())).square().sum().backward()
            nn.utils.clip_grad_norm_(both.parameters(), 1.0)
            optimizer.step()
            if not clears_first:
                optimizer.zero_grad()

        return step, both.parameters

    assert is_replayed(agree(make, calls=20))


def test_state_in_a_tuple_and_a_moving_average():
    def make():
        cell, held = nn.LSTMCell(3, 2).double(), types.SimpleNamespace(state=None)
        average = mg.optim.swa_utils.AveragedModel(cell)

        def step(x):
            h, c = cell(x, held.state)
            held.state = h.detach(), c.detach()
            average.update_parameters(cell)
            return h

        return step, lambda: [*held.state, average.n_averaged]

    assert is_replayed(agree(make))


def test_an_optimizer_that_can_be_recorded_is():
    model = network()
    optimizer = Lion(model.parameters(), 0.1)
    compiled = settled(lambda x: (model(x).sum().backward(), optimizer.step())[1], mg.ones(3).double())
    assert "Python step" not in str(mg.autograd.explain(compiled))


def test_factors_that_are_tensors_need_no_new_recording():
    def update(p, g, rate):
        p.add_(g, alpha=rate).sub_(g.sub(p, alpha=rate), alpha=rate).addcmul_(g, g, value=rate).lerp_(g, rate)
        return p.addcdiv_(g, g + 1, value=rate).index_add_(0, mg.tensor([1, 1]), g, alpha=rate)

    g = mg.tensor([2.0, 3.0])
    compiled = settled(update, mg.ones(2), g, mg.tensor(1.0), fullgraph=True)
    is_eager, result = runs_its_code(compiled, mg.ones(2), g, mg.tensor(0.25))
    assert not is_eager and mg.allclose(result, update(mg.ones(2), g, 0.25))


def test_a_warmup_from_zero_needs_no_new_recording():
    model, x = network(), mg.ones(3).double()
    optimizer = mg.optim.SGD(model.parameters(), 0.0)
    compiled = settled(lambda x: (model(x).sum().backward(), optimizer.step())[1], x)
    before, optimizer.param_groups[0]["lr"] = model[0].bias.clone(), 0.1
    assert not runs_its_code(compiled, x)[0] and not mg.equal(before, model[0].bias)


@pytest.mark.parametrize("clips", [False, True])
def test_a_grad_scaler_skips_and_grows_as_it_does_eagerly(clips):
    def make():
        model, scaler, gain = network(), mg.GradScaler(init_scale=4.0, growth_interval=2), mg.ones(())
        optimizer, gains = mg.optim.Adam(model.parameters()), iter([1, np.inf, 1, 1, 1, 1, np.inf, 1, 1, 1])

        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            scaler.scale(loss * gain).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            return loss

        return step, lambda: (gain.fill_(next(gains)), *model.parameters(), scaler.state_dict())

    assert is_replayed(agree(make))


class Sine(mg.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Sine.calls += 1
        ctx.array = x.detach().numpy().copy()
        return mg.from_numpy(np.sin(ctx.array))

    @staticmethod
    def backward(ctx, grad):
        return mg.from_numpy(grad.numpy() * np.cos(ctx.array))


class NumpyInBackward(mg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return mg.from_numpy(np.clip(grad.numpy(), -0.01, 0.01))


class Layer(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x + self.function(x.tanh() * 3)


@compiler.disable
def route(x):
    chosen = x.sum(1) > 0
    return x.index_put([chosen], x[chosen].sin() * chosen.sum().item())


@pytest.mark.parametrize("whole", [True, False], ids=["whole step", "forward"])
@pytest.mark.parametrize("function", [Sine.apply, NumpyInBackward.apply, route], ids=["numpy", "backward", "router"])
def test_gradients_flow_through(function, whole):
    def make():
        model, results = network(Layer(function), nn.Linear(5, 5), Layer(function)), []

        def step(x):
            loss = model(x).square().mean()
            if whole:
                loss.backward()
            return loss

        def state():
            if not whole:
                results[-1].backward()
            return [p.grad for p in model.parameters()]

        return step, state, results

    histories = []
    for disable in (True, False):
        mg.manual_seed(0)
        step, state, results = make()
        step = mg.compile(step, fullgraph=True, disable=disable)
        for _ in range(14):
            results.append(step(mg.randn(4, 3, dtype=mg.float64)))
            grads = state()
        histories.append([*results, *grads])
    assert_close(*histories)
    assert is_replayed(step) and "Python step" in str(mg.autograd.explain(step))


def test_logging_sees_the_state_of_its_moment():
    def make():
        model, lines = network(), []
        model.last = mg.zeros(4, 1).double()

        @compiler.disable
        def log(metrics, *, note):
            grad = model[0].bias.grad
            modes = mg.is_grad_enabled(), compiler.is_compiling()
            lines.append((note, f"{metrics['loss'].item():.8f}", f"{model.last.sum():.8f}", grad is None, modes))

        def step(x):
            model.zero_grad()
            y = model(x)
            model.last = y.detach()
            log({"loss": y.sum()}, note="before")
            y.sum().backward()
            with mg.no_grad():
                log({"loss": y.mean()}, note=compiler.is_compiling() or "eager")
            return y

        return step, lambda: [str(lines).replace("'eager'", "True")]

    assert is_replayed(agree(make))


def test_a_disabled_hook_runs_in_each_backward_pass():
    def make():
        model, seen = network(), []
        note = compiler.disable(lambda grad: seen.append(f"{grad.sum():.8f}"))
        model[0].bias.register_hook(note)

        def step(x):
            y = model(x)
            y.register_hook(note)
            y.square().sum().backward()

        return step, lambda: [seen]

    assert is_replayed(agree(make, calls=12))


def test_backward_reaches_ops_from_before_the_call():
    weight = mg.ones(3, requires_grad=True)
    compiled = mg.compile(lambda x: (x * x).sum().backward(), fullgraph=True)
    for _ in range(8):
        compiled(weight * 2)
    assert weight.grad.tolist() == [64] * 3 and not runs_its_code(compiled, weight * 2)[0]


def random_program(seed):
    """Statements over `x`, of which the Python steps do something unusual on one call."""
    rng = random.Random(seed)
    weight, total = mg.randn(3, dtype=mg.float64, requires_grad=True), mg.zeros(3, dtype=mg.float64)
    settings = types.SimpleNamespace(gain=0.5, kept=mg.zeros(()), table={"shift": 1}, offsets=[0.25], layer=None)
    settings.layer, other = nn.Linear(3, 3).double(), nn.Linear(3, 3).double()
    counts, log = collections.Counter(), []

    def step(usual, unusual=None):
        when, name = rng.randrange(4, 10), object()

        @compiler.disable
        def function(*args):
            counts[name] += 1
            return (unusual if unusual and counts[name] == when else usual)(*args)

        return function

    def nothing(*args):
        log.append(f"{sum(x.sum() for x in args if isinstance(x, mg.Tensor)):.7f}")

    def raising(x):
        raise KeyError(len(log))

    def reading_around(change):
        def statement(x):
            gain, count, layer, names = settings.gain, len(settings.offsets), settings.layer, list(settings.table)
            return (
                layer(x * gain + (change(x) or count)) * settings.gain
                + sum(settings.offsets)
                + len(names) * len(settings.table)
            )

        return statement

    def catching(function):
        def statement(x):
            try:
                return function(x.sin()) * x
            except KeyError:
                return x * 2
            finally:
                total.add_(1)

        return statement

    def with_a_list(function):
        def statement(x):
            parts = [x.cos()]
            function(parts)
            return sum(parts) + x

        return statement

    def with_a_leaf(function):
        def statement(x):
            leaf = x.detach().requires_grad_()
            y = leaf.sin()
            function(y)
            (y * y).sum().backward()
            return x * leaf.grad

        return statement

    def storing(x):
        settings.kept, old = x.detach().mean(), settings.kept
        return x + old

    def updating(x):
        x.square().mean().backward() if x.requires_grad else None
        with mg.no_grad():
            total.add_(x.sum(0), alpha=0.1)
        return x.detach() * total.cos()

    changes = [
        lambda x: setattr(settings, "gain", settings.gain + 1),
        lambda x: settings.offsets.append(1),
        lambda x: settings.table.update({len(log): 2}),
        lambda x: setattr(settings, "layer", other),
        lambda x: weight.requires_grad_(not weight.requires_grad) is None or None,
        lambda x: 3,
    ]
    makers = [
        lambda: lambda x: (x * weight).tanh(),
        lambda: lambda x: F.dropout(x, 0.25) + settings.layer(x),
        lambda: lambda x: x * (weight.grad is None) + x[:, :1],
        lambda: storing,
        lambda: updating,
        lambda: Sine.apply,
        lambda: step(lambda x: x * weight * len(log), lambda x: x.t().contiguous().t().detach()),
        lambda: step(lambda x: x, raising),
        lambda: reading_around(step(nothing, rng.choice(changes))),
        lambda: catching(step(mg.tanh, raising)),
        lambda: with_a_list(step(nothing, lambda parts: parts.append(parts[0] * weight))),
        lambda: with_a_leaf(step(nothing, lambda y: "other")),
    ]
    statements = [rng.choice(makers)() for _ in range(rng.randrange(3, 7))]

    def program(x):
        for statement in statements:
            x = statement(x)
        return x

    def state():
        return log, [*counts.values()], total, settings.kept, weight.grad, other.bias.grad, mg.get_rng_state()

    return program, state


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(seed, replays):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # something unusual may fall on a recording
        agree(lambda: random_program(seed), calls=12, fullgraph=False)
    assert replays


def test_a_step_whose_result_keeps_changing_runs_eagerly_and_says_so():
    read = compiler.disable(lambda x: x.item())
    compiled = mg.compile(lambda x: x * read(x))
    with pytest.warns(UserWarning, match="leaves the result of a Python step different"):
        assert [compiled(mg.tensor(float(i))).item() for i in range(14)] == [i * i for i in range(14)]
    assert "runs eagerly" in str(mg.autograd.explain(compiled))


def test_a_plan_that_can_no_longer_be_completed_is_recorded_again():
    size = [2]
    repeat = compiler.disable(lambda x: x.repeat(size[0]))
    compiled, size[0] = settled(lambda x: repeat(x + 1) * 2, mg.ones(1), fullgraph=True), 3
    assert [compiled(mg.ones(1)).tolist() for _ in range(8)] == [[4] * 3] * 8
    assert not runs_its_code(compiled, mg.ones(1))[0]


@pytest.mark.parametrize("change", ["array", "weight decay", "strides", "hook"])
def test_rare_changes_by_a_step(change):
    def make():
        model, array, calls = network(), np.ones(1), []
        optimizer, weight = mg.optim.SGD(model.parameters(), 0.1), model[0].weight
        changes = {
            "array": lambda: array.fill(2),
            "weight decay": lambda: optimizer.param_groups[0].update(weight_decay=0.1),
            "strides": lambda: setattr(weight, "data", weight.data.t().contiguous().t()),
            "hook": lambda: weight.register_hook(lambda grad: grad * 2) and None,
        }
        callback = compiler.disable(lambda: calls.append(1) or (changes[change]() if len(calls) == 7 else None))

        def step(x):
            before = float(array[0])
            model(x).sum().backward()
            optimizer.step()
            callback()
            return x * before + float(array[0])

        return step, model.parameters

    agree(make)


def test_a_change_that_cannot_be_traced_back_is_an_error():
    weight, edits = mg.ones(1), []
    edit = compiler.disable(lambda: setattr(weight, "data", mg.ones(2)) if edits else None)
    compiled = settled(lambda x: (x * weight, edit())[0], mg.ones(1))
    edits.append(True)
    with pytest.raises(RuntimeError, match=r"test_python_steps.py:\d+.*has changed the shape.* of weight"):
        compiled(mg.ones(1))
    assert compiled(mg.ones(1)).tolist() == [1, 1]


def test_a_step_inside_a_checkpoint_is_refused():
    with pytest.raises(RuntimeError, match="route is inside checkpoint"):
        settled(lambda x: checkpoint(route, x), mg.ones(2, 2, requires_grad=True), fullgraph=True)


def test_explain_gives_each_part_with_its_reason_and_time():
    model = network(Layer(route))
    optimizer = CountingAdam(model.parameters(), 0.1)
    compiled = mg.compile(lambda x: (model(x).sum().backward(), optimizer.step())[1], fullgraph=True)
    for _ in range(8):
        compiled(mg.ones(4, 3).double())
    text = str(mg.autograd.explain(compiled))
    steps = re.findall(r"Python step (\S+) at \S*test_python_steps.py:\d+ in [\d,]+ µs: (.*)", text)
    assert [name for name, _ in steps] == ["route", "backward", "CountingAdam.step"]
    assert "compiler.disable" in steps[0][1] and re.search("the call changes .*(count|steps_of_all)", steps[2][1])
    assert len(re.findall(r"replayed in [\d,]+ µs", text)) == 4 and "tanh" in text


def test_disable_takes_modules_methods_and_native_functions(capsys):
    class Meter:
        total = 0

        @compiler.disable()
        def add(self, x):
            self.total += x.item()

    meter, show, layer = Meter(), compiler.disable(print), compiler.disable(nn.Linear(1, 1))
    compiled = mg.compile(lambda x: (meter.add(x), show("x", end=""), layer(x))[2], fullgraph=True)
    assert all(mg.equal(compiled(mg.ones(1)), layer(mg.ones(1))) for _ in range(6))
    assert (meter.total, capsys.readouterr().out, len(list(layer.parameters()))) == (6, "x" * 6, 2)
    assert not runs_its_code(compiled, mg.ones(1))[0]
    with pytest.raises(TypeError, match="function or a module"):
        compiler.disable(Meter)


def test_is_compiling_and_reset():
    compiled, x = settled(lambda x: x + compiler.is_compiling(), mg.ones(1)), mg.ones(1)
    assert not compiler.is_compiling() and runs_its_code(compiled, x) == (False, 2)
    compiler.reset()
    assert runs_its_code(compiled, x) == (True, 2)


def test_plans_with_python_steps_keep_no_model_or_optimizer_alive():
    def step(model, optimizer, x):
        model(x).sum().backward()
        optimizer.step()

    compiled, model = mg.compile(step, fullgraph=True), network(Layer(route))
    optimizer = CountingAdam(model.parameters(), 0.1)
    for _ in range(10):
        compiled(model, optimizer, mg.ones(4, 3).double())
    refs = [weakref.ref(x) for x in (model, optimizer, model[0].weight)]
    del model, optimizer
    gc.collect()
    assert [ref() for ref in refs] == [None] * 3


@pytest.mark.parametrize("values", [0.5, mg.arange(2.0), mg.arange(6.0).view(3, 2)], ids=["number", "row", "each"])
def test_a_mask_replays_while_it_selects_as_many_elements(values):
    def assign(x, mask):
        y = x.clone()
        y[:, mask] = values
        return y, x[:, mask].sum()

    x, masks = mg.randn(3, 4), [mg.tensor(each).bool() for each in ([1, 0, 1, 0], [0, 1, 1, 0], [1, 1, 1, 0])]
    compiled = settled(assign, x, masks[0], fullgraph=True)
    is_eager, result = runs_its_code(compiled, x, masks[1])
    assert not is_eager
    assert_close(result, assign(x, masks[1]), 1e-6)
    if isinstance(values, float):
        assert_close(compiled(x, masks[2]), assign(x, masks[2]), 1e-6)


def test_a_mask_that_selects_more_each_time_runs_eagerly():
    compiled = mg.compile(lambda x, bound: x[x < bound])
    with pytest.warns(UserWarning, match="different number of true elements"):
        assert [len(compiled(mg.arange(9), mg.tensor(i))) for i in range(9)] == [*range(9)]


def test_of_many_shapes_only_those_that_recur_are_recorded_and_each_once(monkeypatch, replays):
    recorded, run = [], Capture.run
    monkeypatch.setattr(Capture, "run", lambda self, call: (recorded.append(size), run(self, call))[1])
    compiled, rng = mg.compile(lambda x: (x + 1) * 2), random.Random(0)
    for count, size in enumerate(
        [*range(9), *(rng.choice([10, 11, 12, 13, rng.randrange(20, 2000)]) for _ in range(600))]
    ):
        assert compiled(mg.zeros(size)).sum() == 2 * size
        assert len(recorded) <= 3 + count // 30
    assert set(recorded[1:]) == {10, 11, 12, 13} and len(recorded) <= 9 and len(replays) > 250
