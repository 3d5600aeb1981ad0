import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F


def leaf(data):
    return mg.tensor(data, mg.float32, requires_grad=True)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_a_long_chain_differentiates_and_frees():
    x = y = leaf(1)
    for _ in range(100_000):
        y = y + 1
    y.backward()
    del y
    assert x.grad.item() == 1


def test_a_long_chain_of_views_frees():
    x = y = leaf([1, 2])
    for _ in range(30_000):
        y = y.view(2)
    y.sum().backward()
    del y
    assert x.grad.tolist() == [1, 1]


def test_a_shared_graph_is_walked_once():
    x = y = leaf(1)
    for _ in range(40):
        y = y + y
    y.backward()
    assert x.grad.item() == 2**40


def test_dropping_an_output_frees_its_arrays_at_once(no_collector):
    x = leaf([[1, 2, 3]])
    hidden = F.gelu(x).sigmoid()
    hidden.retain_grad()
    hidden.register_hook(lambda grad: None)
    out = mg.fuse(lambda a: a * hidden)(hidden.T.T).softmax(-1)
    arrays = [weakref.ref(each._array) for each in (x, hidden, out)]
    hidden = out = x = None
    assert [ref() for ref in arrays] == [None] * 3


def test_backward_frees_what_was_kept_unless_asked_not_to():
    x = leaf([3])
    loss = (x * x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match=r"mul a second time.*retain_graph"):
        loss.backward()
    assert x.grad.item() == 12


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[1:], lambda x: x.detach(), lambda x: x.data])
def test_editing_a_kept_array_names_the_op_and_loses_no_gradient(alias):
    w, other, x = leaf([1, 2]), leaf(1), mg.ones(2)
    loss = (w * x).sum() + other
    alias(x).fill_(5)
    with pytest.raises(RuntimeError, match=r"mul.*modified by an in-place"):
        loss.backward()
    assert other.grad is None


def test_an_optimizer_step_counts_as_an_edit():
    w = leaf([1, 2])
    loss = (w * w).sum()
    loss.backward(retain_graph=True)
    mg.optim.SGD([w], lr=0.1).step()
    with pytest.raises(RuntimeError, match="in-place"):
        loss.backward()


def test_a_bare_array_operand_is_not_read_again():
    w, array = leaf([1, 2]), np.array([3, 4], np.float32)
    loss = (array * w).sum()
    array[:] = 0
    loss.backward()
    assert w.grad.tolist() == [3, 4]


def test_gradients_share_memory_with_nothing(target):
    a, b, c, seed = leaf([1, 2]), leaf([1, 2]), leaf([[1, 2]]), mg.ones(2)
    for upstream in (lambda y: y, lambda y: y * 2):
        a.grad = b.grad = c.grad = None
        upstream(a + b + c.view(2)).backward(seed)
        arrays = [x.numpy() for x in (a.grad, b.grad, c.grad, seed)]
        assert not any(np.shares_memory(x, y) for i, x in enumerate(arrays) for y in arrays[:i])
    (grad,) = mg.autograd.grad(a.sum(), a)
    assert grad.add_(1).tolist() == [2, 2]


def test_grad_runs_only_what_it_needs():
    x, y = leaf(2), leaf(3)
    hidden, aside = x * x, y * y
    assert [g.item() for g in mg.autograd.grad(hidden * aside, [hidden, x])] == [9, 36]
    aside.backward()  # it was not freed
    assert (x.grad, y.grad.item()) == (None, 6)
    with pytest.raises(RuntimeError, match="allow_unused"):
        mg.autograd.grad(x * 2, y)
    assert mg.autograd.grad(x * 2, y, allow_unused=True) == (None,)


def test_backward_into_chosen_inputs_and_with_a_graph():
    x, y = leaf(2), leaf(3)
    (x**3 * y).backward(inputs=[x], create_graph=True)
    assert (x.grad.item(), y.grad) == (36, None)
    assert mg.autograd.grad(x.grad, y)[0].item() == 12


def test_grad_mode_is_per_thread():
    x, seen = leaf(1), []
    with mg.no_grad():
        thread = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        seen.append((x * 2).requires_grad)
        with mg.enable_grad():
            seen.append((x * 2).requires_grad)
    assert seen == [True, False, True]


@pytest.mark.parametrize("decorator", [mg.no_grad, mg.no_grad(), mg.inference_mode, mg.inference_mode()])
def test_grad_mode_decorates_functions_and_generators(decorator):
    @decorator
    def modes():
        yield mg.is_grad_enabled()
        yield mg.is_grad_enabled()

    assert decorator(mg.is_grad_enabled)() is False
    assert [(inside, mg.is_grad_enabled()) for inside in modes()] == [(False, True)] * 2


def test_hooks_and_retain_grad():
    x = leaf([1, 2])
    hidden = x * 3
    hidden.retain_grad()
    handle = hidden.register_hook(lambda grad: grad * 10)
    x.register_hook(lambda grad: grad + 1)
    loss = hidden.sum()
    loss.backward(retain_graph=True)
    assert (hidden.grad.tolist(), x.grad.tolist()) == ([10, 10], [31, 31])
    handle.remove()
    loss.backward()
    assert x.grad.tolist() == [35, 35]


def test_a_hook_that_edits_its_gradient_affects_no_other_tensor():
    a, b = leaf([1]), leaf([1])
    b.register_hook(lambda grad: grad.mul_(5))
    (a + b).sum().backward()
    assert (a.grad.item(), b.grad.item()) == (1, 5)


def test_repeated_indices_ties_and_degenerate_shapes(target):
    def gradient(function, data):
        x = leaf(data)
        function(x).sum().backward()
        return x.grad.tolist()

    assert gradient(lambda x: x[[2, 0, 2, 2]], [1, 1, 1]) == [1, 0, 3]
    assert gradient(lambda x: x.sum() + x * x, 3) == 7
    assert gradient(lambda x: x + mg.ones(2, 0), [[1], [1]]) == [[0], [0]]
    assert gradient(lambda x: x.max(), [4, 1, 4]) == [0.5, 0, 0.5]
    assert gradient(lambda x: x.max(0).values, [4, 1, 4]) == [1, 0, 0]
    assert gradient(lambda x: x.norm() + x.std(), [0, 0]) == [0, 0]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: leaf([1, 2]).backward(), r"shape \(2,\) is not a scalar"),
        (lambda: leaf([1, 2]).backward(mg.ones(3)), r"\(3,\).*\(2,\)"),
        (lambda: mg.ones(1).backward(), "does not require grad"),
        (lambda: mg.tensor([1], requires_grad=True), "int64"),
        (lambda: leaf([1]).add_(1), "leaf"),
        (lambda: leaf([1, 2])[0].add_(1), "leaf"),
        (lambda: (leaf([1]) * 2).expand(3).add_(1), "expanded"),
        (lambda: (leaf([1, 2]) * 2).chunk(2)[0].add_(1), "split"),
        (lambda: (leaf([1]) * 2).requires_grad_(False), "detach"),
    ],
)
def test_misuse_is_explained(action, message):
    with pytest.raises(RuntimeError, match=message):
        action()


def test_training_leaves_nothing_behind(no_collector):
    layer, x = mg.nn.BertLayer(8, 2), mg.randn(2, 3, 8)
    optimizer = mg.optim.AdamW(layer.parameters())
    schedule = mg.optim.lr_scheduler.WarmupDecayLR(optimizer, 5, 300)

    def held_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            layer(x)[..., 0].mean().backward()
            optimizer.step()
            schedule.step()
        # Collecting also empties the interpreter's free lists, which would count as growth.
        return gc.collect(), tracemalloc.get_traced_memory()[0]

    held_after(10)
    tracemalloc.start()
    (_, before), (in_cycles, after) = held_after(10), held_after(100)
    tracemalloc.stop()
    assert in_cycles == 0
    assert after - before < 100 * 50


def test_a_parameters_hook_outlives_freezing_and_conversion():
    layer = mg.nn.Linear(1, 1)
    handle = layer.bias.register_hook(lambda grad: grad * 5)
    layer.requires_grad_(False).double().requires_grad_(True)
    for expected in (5, 6):
        layer(mg.ones(1).double()).backward()
        assert layer.bias.grad.item() == expected
        handle.remove()


def test_the_second_derivative_of_low_powers_at_zero(target):
    x = leaf(0)
    (slope,) = mg.autograd.grad(x**0 + x**1 + x**2 + x**5, x, create_graph=True)
    assert (slope.item(), mg.autograd.grad(slope, x)[0].item()) == (1, 2)


def test_grad_runs_no_hook_of_a_tensor_that_it_was_not_asked_about():
    x, other, heard = mg.ones(2, requires_grad=True), mg.ones(2, requires_grad=True), []
    other.register_hook(heard.append)
    assert mg.autograd.grad(mg.cat([x, other]).sum(), x)[0].tolist() == [1, 1] and not heard


def test_the_mixed_derivative_of_a_power_at_exponent_zero():
    x, y = mg.tensor([4.0, 0.0], requires_grad=True), mg.zeros(2, requires_grad=True)
    (slope,) = mg.autograd.grad((x**y).sum(), x, create_graph=True)
    assert slope.tolist() == [0, 0] and mg.autograd.grad(slope[0], y)[0][0].item() == 0.25
