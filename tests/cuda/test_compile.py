"""`compile` on a GPU: replayed launches, and graphs."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from tests.compiler import test_values as values
from tests.compiler.test_values import assert_close, plain
from tests.op_table import TABLE

pytestmark = pytest.mark.filterwarnings("error:compile")
GRAPH = "reduce-overhead"
modes = pytest.mark.parametrize("mode", ["default", GRAPH])
ROWS = {row.name: row for row in TABLE if not values.depends_on_values(row)}


def inputs_of(row, scale, device):
    return [(x.detach() * scale).requires_grad_() if x.requires_grad else x for x in row.tensors(mg.float64, device)]


def as_a_graph(row):
    def workload(dtype, device):
        compiled = mg.compile(values.with_gradients(row.function), fullgraph=True, mode=GRAPH)
        given = [inputs_of(row, scale, device) for scale in (1, 1, 1, 1, 0.875)]  # each at an address of its own
        return [compiled(*inputs) for inputs in given][-1]

    return workload


GRAPHS = {f"graph of {name}": as_a_graph(row) for name, row in ROWS.items()}


@pytest.mark.parametrize("name", ROWS)
def test_the_op_table_as_graphs(name, gpu, replays):
    gpu.prepare(GRAPHS, mg.float64)
    replays.clear()
    actual = GRAPHS[f"graph of {name}"](mg.float64, gpu.name)
    assert len(replays) == 2
    assert_close(actual, values.with_gradients(ROWS[name].function)(*inputs_of(ROWS[name], 0.875, "cpu")))


@modes
@pytest.mark.parametrize("inside", [True, False], ids=["whole step", "forward"])
def test_random_programs(inside, mode, gpu, replays):
    assert values.check_random_programs(inside, replays, range(20), gpu.name, mode) > 5


@pytest.mark.parametrize("shape", [(2, 3, 40), (300, 70), (20, 1)], ids=str)
def test_fusing_changes_nothing(shape, gpu, replays):
    values.check_fusing(shape, replays, range(2), gpu.name)


@modes
@pytest.mark.parametrize("what", ["step", "module"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_training(what, autocast, mode, gpu, replays):
    strict = mg.compile(fullgraph=True, mode=mode)
    actual = values.train(*((strict, plain) if what == "step" else (plain, strict)), autocast, gpu.name)
    assert len(replays) >= (4 if what == "step" else 10)
    assert_close(actual, values.train(plain, plain, autocast, gpu.name), 1e-2 if autocast else 2e-5)


def test_a_graph_follows_a_schedule_and_draws_new_masks(gpu):
    weight = mg.zeros(512, device=gpu.name, requires_grad=True)
    optimizer = mg.optim.SGD([weight], lr=1.0)
    schedule = mg.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    @mg.compile(fullgraph=True, mode=GRAPH)
    def step():
        optimizer.zero_grad()
        F.dropout(weight, 0.5).sum().backward()
        optimizer.step()

    mg.manual_seed(3)
    masks = [F.dropout(mg.ones(512), 0.5).numpy() for _ in range(9)]
    assert len({mask.tobytes() for mask in masks}) == 9
    mg.manual_seed(3)
    for number, mask in enumerate(masks):
        before = weight.numpy(force=True)
        gpu.machine and gpu.machine.forget()
        step()
        assert gpu.machine is None or number < 3 or gpu.machine.calls == ["upload", "graph"]
        np.testing.assert_array_equal(before - weight.numpy(force=True), 0.5**number * mask)
        schedule.step()


@modes
def test_products_follow_operands_that_move(mode, gpu, replays, rng):
    data, layer = rng.integers(-4, 5, 400).astype(np.float32), nn.Linear(7, 5).to(gpu.name)
    there = mg.tensor(data, device=gpu.name)
    compiled = mg.compile(lambda x: (layer(x), x.T @ x), fullgraph=True, mode=mode)
    outputs, expected, old = [], [], []
    for start in [0] * 5 + [28, 1, 56, 3, 3]:  # at first it stays, and later it is not even aligned
        if start == 56:
            old.append(layer.weight.data)
            layer.weight.data = layer.weight.data * 2
        outputs.append(compiled(there[start : start + 28].view(4, 7)))
        x, weight, bias = data[start : start + 28].reshape(4, 7), *(p.numpy(force=True) for p in layer.parameters())
        expected.append((x @ weight.T + bias, x.T @ x))
    assert len(replays) == 7
    for got, want in zip(sum(outputs, ()), sum(expected, ())):  # no replay has overwritten an earlier result
        np.testing.assert_allclose(got.numpy(force=True), want, rtol=1e-5, atol=1e-5)


def test_a_graph_is_captured_again_only_once_for_an_input_that_moves(machine):
    compiled = mg.compile(lambda x: x @ x, fullgraph=True, mode=GRAPH)
    captures = []
    for x in mg.randn(9, 4, 4, device="cuda").unbind():
        machine.forget()
        compiled(x.detach())
        captures.append(bool(machine.products))
    assert captures == [True] * 5 + [False] * 4


@pytest.mark.usefixtures("no_garbage")
def test_graphs_share_their_temporary_memory_as_it_grows(gpu, replays):
    compiled = mg.compile(lambda x: (x @ x @ x).sum(), fullgraph=True, mode=GRAPH)
    inputs = [mg.full((size, size), 0.5, device=gpu.name) for size in (4, 64, 32)]
    used = []
    for x in [*(x for x in inputs for _ in range(4)), *inputs]:
        assert compiled(x).item() == len(x) ** 4 / 8
        used.append(mg.cuda.memory_allocated())
    assert len(replays) == 6 and used[11] - used[7] < 32 * 32 * 4


def test_a_graph_follows_the_tf32_switch(machine):
    x, compiled = mg.full((4, 4), 1 + 2**-20, device="cuda"), mg.compile(lambda x: (x @ x).mean(), mode=GRAPH)
    assert [compiled(x).item() > 4 for _ in range(5)] == [True] * 5
    mg.cuda.allow_tf32()
    assert compiled(x).item() == 4


def test_graphs_on_another_stream_wait_for_their_memory(machine):
    x, compiled = mg.ones(4, 4, device="cuda"), mg.compile(lambda x: (x @ x).sum(), mode=GRAPH)
    for _ in range(4):
        compiled(x)
    assert "wait on the device" not in machine.calls
    with machine.cupy.cuda.Stream():
        assert compiled(x).item() == (x @ x).sum().item() == 64
    assert "wait on the device" in machine.calls


@modes
def test_a_step_may_use_both_devices_and_cupys_own_work(mode, gpu, replays):
    def function(x, device):
        y = (x.tanh().to(device) * mg.tensor([1.0, 2.0, 3.0], device=device)).cumsum(0) + mg.rand(3, device=device)
        return y.sort().values.exp().cpu().sin() + x, mg.tensor([4, 5], device=device)

    compiled = mg.compile(function, fullgraph=True, mode=mode)
    for seed in range(6):
        x, state = mg.randn(3), mg.get_rng_state()
        actual = compiled(x, gpu.name)
        mg.set_rng_state(state)
        assert_close(actual, function(x, "cpu"), 1e-3)
        actual[1].add_(seed)
    assert len(replays) == 3


def test_a_layer_and_its_activation_are_two_calls(gpu):
    layer, x = nn.Sequential(nn.Linear(24, 32), nn.GELU()).to(gpu.name), mg.randn(2, 20, 24, device=gpu.name)
    compiled = mg.compile(mg.no_grad(layer.forward), fullgraph=True)
    for _ in range(4):
        gpu.machine and gpu.machine.forget()
        y = compiled(x)
    assert gpu.machine is None or gpu.machine.calls == ["product", "kernel"]
    assert_close([y], [layer(x).detach()], 1e-6)


def test_a_constant_is_uploaded_once(machine):
    compiled = mg.compile(lambda x: x * mg.tensor([1.0, 2.0], device="cuda"), fullgraph=True)
    x = mg.ones(2, device="cuda")
    for _ in range(4):
        machine.forget()
        y = compiled(x)
    assert machine.calls == ["kernel"] and y.tolist() == [1, 2]


@pytest.mark.parametrize("use", [mg.as_tensor, lambda array: float(array.get()[0])], ids=["as a tensor", "read"])
def test_a_cupy_array_is_not_frozen(use, gpu):
    array = mg.ones(2, device=gpu.name)._array
    compiled = mg.compile(lambda x: x * use(array))
    with pytest.warns(UserWarning, match="cannot be replayed"):
        for number in [1] * 5 + [2]:
            array.fill(number)
            assert compiled(mg.ones(2, device=gpu.name)).tolist() == [number] * 2


@modes
@pytest.mark.parametrize(
    ("use", "error"),
    [(lambda x, n: F.embedding(n, x), IndexError), (lambda x, n: 6 // (n - 3), ZeroDivisionError)],
    ids=["id", "divisor"],
)
def test_a_replay_still_checks_what_nothing_reads(use, error, mode, gpu, replays):
    x, compiled = mg.ones(3, 2, device=gpu.name), mg.compile(lambda x, n: (use(x, n), x + 1)[1], mode=mode)
    for _ in range(4):
        compiled(x, mg.tensor([2], device=gpu.name)).tolist()
    with pytest.raises(error):
        compiled(x, mg.tensor([3], device=gpu.name)).tolist()
    assert len(replays) == 2


@modes
def test_a_step_on_another_gpu(mode, machine):
    layer = nn.Linear(3, 3).to("cuda:1")
    compiled = mg.compile(lambda x: layer(x * mg.tensor([2.0], device=x.device)).cumsum(0).tanh(), mode=mode)
    for _ in range(6):
        x = mg.randn(2, 3, device="cuda:1")
        assert_close([compiled(x)], [layer(x * 2).cumsum(0).tanh()], 1e-6)
