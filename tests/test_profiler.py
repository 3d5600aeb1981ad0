"""The profiler, mostly on a clock that only the test moves, so that every figure is known exactly."""

import gc
import json
import threading
import time
import weakref

import pytest

import minigrad as mg
from minigrad import nn, profiler
from minigrad.autograd import Function, detect_anomaly
from minigrad.engine.mode import mode
from minigrad.engine.op import Op
from minigrad.func import vmap
from minigrad.nn import functional as F
from minigrad.profiler import ProfilerActivity, profile, record_function
from minigrad.utils.checkpoint import checkpoint

NOW = [0]


def spend(microseconds):
    NOW[0] += microseconds


@pytest.fixture
def clock(monkeypatch):
    for module in (profiler, profiler.log):
        monkeypatch.setattr(module, "perf_counter", lambda: NOW[0] / 1e6)


class Work(Op):
    """A copy that takes a given time, and ten times that in backward."""

    cost: int
    compiles: int = 0

    def infer(self, x):
        spend(self.compiles)
        return x.like()

    def run(self, backend, out, x):
        spend(self.cost)
        out[...] = x

    def vjp(self, grad, kept, needs, inputs):
        return [Work(10 * self.cost)(grad)]


class Layer(nn.Module):
    def __init__(self, cost, python=0):
        super().__init__()
        self.cost, self.python = cost, python

    def forward(self, x):
        spend(self.python)
        return Work(self.cost)(x)


def ones(*shape):
    return mg.ones(shape, requires_grad=True)


def sums(found, **options):
    rows = found.key_averages(**options)
    return {row.key: (row.count, round(row.cpu_time_total), round(row.backward_time_total)) for row in rows}


def test_every_microsecond_is_charged_to_its_cause(clock):
    model = nn.Sequential(Layer(1, python=300), nn.Sequential(Layer(2), Layer(4)))
    with profile() as found:
        spend(5000)  # loading a batch, which is not the first layer's doing
        with record_function("forward"):
            loss = Work(8, compiles=70000)(model(ones(5))).sum()
        with record_function("backward"):
            loss.backward()
    rows = sums(found)
    assert (rows["work"], rows["work backward"]) == ((4, 15, 0), (4, 150, 150))
    assert (rows["Python overhead"][1], rows["compiling"][1]) == (5300, 70000)
    assert rows["Sequential"] == (1, 377, 70) and rows["Sequential.0 (Layer)"] == (1, 311, 10)
    assert rows["Sequential.1 (Sequential)"] == (1, 66, 60) and rows["Sequential.1.1 (Layer)"] == (1, 44, 40)
    assert (rows["forward"], rows["backward"]) == ((1, 70315, 0), (1, 150, 150))
    assert sum(row.self_cpu_time_total for row in found.key_averages()) == pytest.approx(75465)
    assert "Compiling took 93%" in found.key_averages().table()


def test_rows_add_up_to_the_time_of_a_real_step():
    model, x = nn.BertLayer(32, 4), mg.randn(4, 16, 32)
    before = time.perf_counter()
    with profile() as found:
        start = time.perf_counter()
        model(x).sum().backward()
        took = time.perf_counter() - start
    most, rows = time.perf_counter() - before, found.key_averages()
    own = float(rows.notes[0].split()[-2].replace(",", "")) / 1e3
    assert took - 1e-6 <= sum(row.self_cpu_time_total for row in rows) / 1e6 + own <= most + 1e-6
    assert sums(found)["BertLayer"][2] > 0


def test_own_cost_is_in_no_row(clock, monkeypatch):
    light = profiler.log._light
    monkeypatch.setattr(profiler.log, "_light", lambda op: spend(1000) or light(op))
    with profile() as found:
        Work(7)(mg.tensor([1.0]))
    assert "Total: 0.007 ms, without the profiler's own 1.000 ms" in found.key_averages().table()


class Opaque(Function):
    @staticmethod
    def forward(ctx, x):
        spend(20)
        ctx.kept = mg.tensor(x.numpy(force=True))
        return ctx.kept

    @staticmethod
    def backward(ctx, grad):
        spend(50)
        return grad


def test_function_is_charged_its_own_python(clock):
    with profile() as found:
        Opaque.apply(ones(3)).sum().backward()
    assert (sums(found)["Opaque"], sums(found)["Opaque backward"]) == ((1, 20, 0), (1, 50, 50))


def test_no_array_is_kept_alive():
    with profile() as found:
        y = Opaque.apply(ones(3))
        array = weakref.ref(y._array)
        y.exp().sum().backward()
        del y
        gc.collect()
        assert array() is None
    assert "Opaque" in sums(found)


def test_checkpoint_and_anomaly_mode(clock):
    model = nn.Sequential(Layer(3), nn.GELU())
    with detect_anomaly(), profile() as found:
        checkpoint(model, ones(4)).sum().backward()
    assert sums(found)["work"] == (2, 6, 0) and sums(found)["Sequential.0 (Layer)"] == (2, 36, 30)


def test_second_derivative_is_charged_to_the_layer(clock):
    x, model = ones(2), nn.Sequential(Layer(1), Layer(0))
    with profile() as found:
        (slope,) = mg.autograd.grad(model(x).square().sum(), x, create_graph=True)
        slope.sum().backward()
    assert sums(found)["Sequential.0 (Layer)"] == (1, 121, 120)


def test_backward_of_an_earlier_forward_is_charged_to_no_module(clock):
    loss = Layer(1)(ones(2)).sum()
    with profile() as found:
        Layer(2)(ones(2))
        loss.backward()
    assert sums(found)["Layer"] == (1, 2, 0) and sums(found)["work backward"] == (1, 10, 10)


def test_ops_under_vmap_count_once():
    layer = nn.Tanh()
    with profile() as found:
        vmap(layer)(ones(4, 3)).sum().backward()
    assert sums(found)["tanh"][0] == sums(found)["tanh backward"][0] == 1 and sums(found)["Tanh"][2] > 0


def test_bytes_and_shapes():
    x, y = mg.ones(4, 8), mg.ones(2, dtype=mg.float64)
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True, profile_memory=True) as found:
        x.exp().T.exp().add_(1), y.exp()
    assert {row.key: row.cpu_memory_usage for row in found.key_averages() if row.cpu_memory_usage} == {"exp": 272}
    rows = found.key_averages(group_by_input_shape=True)
    assert [row.input_shapes for row in rows if row.key == "exp"] == [((4, 8),), ((8, 4),), ((2,),)]
    assert "(8, 4)" in rows.table()


def test_modules_of_one_class_are_told_apart_and_a_shared_one_is_not(clock):
    first, second = Layer(1), Layer(2)
    with profile() as found:
        first(second(first(ones(1))))
    assert (sums(found)["Layer"], sums(found)["Layer#2"]) == ((2, 2, 0), (1, 2, 0))


def test_block_as_a_decorator_and_in_recursion(clock):
    @record_function("descent")
    def descend(depth):
        spend(1)
        return depth and descend(depth - 1)

    descend(1)
    with profile() as found:
        descend(2)
    assert sums(found)["descent"] == (3, 3, 0)


def test_table_is_sorted_and_cut(clock):
    with profile() as found:
        Work(9)(mg.ones(1).exp().exp().exp())

    def first(**options):
        return found.key_averages().table(row_limit=1, **options).splitlines()[1].split()[0]

    assert first() == first(sort_by="self_cpu_time_total") == first(sort_by="cuda_time_total") == "work"
    assert first(sort_by="cpu_memory_usage") == "exp"
    assert "more" in found.key_averages().table(row_limit=1) and "more" not in found.key_averages().table(row_limit=-1)
    with pytest.raises(ValueError, match="cannot sort by 'speed'"):
        first(sort_by="speed")


def test_trace_is_trace_event_json(clock, tmp_path):
    with profile(on_trace_ready=lambda done: done.export_chrome_trace(tmp_path / "trace.json")):
        spend(100)
        with record_function('a "step"'):
            Layer(2, python=3)(ones(2)).sum().backward()
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert all(x["ph"] == "X" and type(x["pid"]) is type(x["tid"]) is int for x in events)
    spans = {x["name"]: (round(x["ts"]), round(x["dur"])) for x in events}
    assert spans == {'a "step"': (100, 25), "Layer": (100, 5), "work": (103, 2), "work backward": (105, 20)}
    assert events[-1]["args"]["in"] == "Layer"


class Swish(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.formula = wrap(lambda x: x / (1 + (-x).exp()))

    def forward(self, x):
        return self.formula(x)


def advice(monkeypatch, step, op, python):
    """What the profile says if each launch takes `op` microseconds, and the Python before it `python`."""

    def launching(self, _, original=profiler.Log.launching):
        spend(python)
        original(self, _)
        spend(op)

    for _ in range(4):
        step()
    with monkeypatch.context() as patch:
        patch.setattr(profiler.Log, "launching", launching)
        with profile() as found:
            step()
    return " ".join(found.key_averages().notes[1:])


def test_advice_is_given_only_where_it_would_help(clock, monkeypatch):
    def step(wrap):
        model, x = nn.Sequential(nn.Linear(4, 4), Swish(wrap), nn.Linear(4, 4), nn.GELU()), mg.ones(2, 4)
        return lambda: model(x).sum().backward()

    text = advice(monkeypatch, step(lambda f: f), 100, 1)
    assert "mg.fuse would help in Swish" in text and "(neg, exp, add, div)" in text and "mg.compile" not in text
    assert advice(monkeypatch, step(mg.fuse), 100, 1) == ""
    assert "mg.compile would help: 75%" in advice(monkeypatch, step(mg.fuse), 1, 3)
    assert advice(monkeypatch, mg.compile(step(mg.fuse)), 1, 3) == ""
    assert advice(monkeypatch, step(mg.fuse), 1, 10000) == ""  # the program's own work


@pytest.mark.parametrize("warm", [0, 4])
def test_compiled_step_is_one_op(warm):
    model, x = nn.Linear(3, 3), mg.ones(2, 3)

    @mg.compile(fullgraph=True)
    def step():
        with record_function("inside"):
            return F.gelu(model(x)).sum().detach()

    for _ in range(warm):
        step()
    with profile() as found:
        results = {step().item() for _ in range(8)}
    assert sums(found)["compiled step"][0] == (8 if warm else 5) and len(results) == 1


def test_backward_of_a_compiled_module_is_charged_to_it():
    model, x = nn.Sequential(mg.compile(nn.Linear(3, 3))), mg.ones(2, 3)
    for _ in range(8):
        model(x).sum().backward()
    with profile() as found:
        model(x).sum().backward()
    assert sums(found)["compiled backward"][0] == 1 and sums(found)["Sequential.0 (Linear)"][2] > 0


def test_nothing_is_left_behind_even_by_an_error():
    plain = nn.Module.__call__
    with pytest.raises(RuntimeError, match="linear"), profile() as found:
        nn.Linear(3, 3)(mg.ones(2))
    assert nn.Module.__call__ is plain and mode.observers == () and sums(found)["Linear"][0] == 1


def test_threads_have_profiles_of_their_own():
    def work():
        with other:
            nn.Tanh()(mg.ones(1))

    other, thread = profile(), threading.Thread(target=work)
    with profile() as found:
        thread.start()
        thread.join()
        nn.ReLU()(mg.ones(1))
    assert {"ReLU", "Tanh"} & sums(found).keys() == {"ReLU"} and "Tanh" in sums(other)


def test_empty_profile_has_a_table(clock):
    with profile() as found:
        found.step()
    assert "Total: 0.000 ms" in str(found.key_averages())


def test_bad_calls():
    for options in {"with_stack": True}, {"with_flops": True}, {"schedule": lambda step: 2}:
        with pytest.raises(NotImplementedError):
            profile(**options)
    with pytest.raises(TypeError, match="ProfilerActivity"):
        profile(activities=["cpu"])
    with pytest.raises(TypeError, match="expected a name"):
        record_function(print)
    with pytest.raises(RuntimeError, match="not running"):
        profile().stop()
    with profile() as found:
        with pytest.raises(RuntimeError, match="already running"):
            profile().start()
        with pytest.raises(RuntimeError, match="has not finished"):
            found.key_averages()
    with pytest.raises(ValueError, match="record_shapes"):
        found.key_averages(group_by_input_shape=True)
