"""Ways in which a gradient could be lost or changed without a word."""

import contextlib
import copy
import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import func, nn
from minigrad.autograd import grad
from minigrad.autograd.functional import hessian
from minigrad.utils.checkpoint import checkpoint


def leaf(*values):
    return mg.tensor(values, requires_grad=True)


NUMPY = [np.exp, np.asarray, np.sum, np.mean, np.max, np.std, np.linalg.norm, np.cumsum, np.argmax, np.sort]
NUMPY += [lambda x: np.concatenate([x, x]), lambda x: np.array([x, x]), lambda x: np.max(x, axis=0, keepdims=True)]


@pytest.mark.parametrize("function", NUMPY)
def test_numpy_takes_only_tensors_whose_gradient_it_cannot_lose(function):
    x, expected = leaf(1.0, 4.0, 2.0), function(np.float32([1, 4, 2]))
    with pytest.raises(RuntimeError, match=r"requires grad.*tensor\.detach\(\)"):
        function(x)
    np.testing.assert_array_equal(function(x.detach()), expected, strict=True)
    np.testing.assert_array_equal(mg.no_grad(function)(x), expected, strict=True)


def test_a_view_whose_base_has_come_to_require_grad():
    view = (base := mg.zeros(2))[:1]
    base += leaf(1.0, 2.0)
    with pytest.raises(RuntimeError, match="requires grad"):
        np.exp(view)


def test_scipy_cannot_cut_the_tape():
    special, signal = (pytest.importorskip(f"scipy.{name}") for name in ("special", "signal"))
    for function in special.erf, special.logsumexp, lambda x: signal.convolve(x, [1, 1]):
        with pytest.raises(RuntimeError, match="requires grad"):
            function(leaf(1.0, 2.0))


def test_reading_stays_easy():
    from matplotlib.figure import Figure

    x, axes = leaf(1.0, 2.0), Figure().subplots()
    assert axes.plot(x, x * 2)[0].get_xydata().tolist() == [[1, 2], [2, 4]]
    assert axes.imshow(x.outer(x)).get_array().tolist() == [[1, 2], [2, 4]]
    assert x.numpy().tolist() == [1, 2] and f"{x[0]:.1f}" == "1.0" and np.shape(x) == (2,)
    assert (np.ones(2) * x).requires_grad and mg.tensor([0.0, x[1]]).tolist() == [0, 2]
    np.testing.assert_allclose(x, [1, 2])


ARRAYS = [mg.Tensor.numpy, lambda y: np.asarray(y.data), lambda y: y[1:].numpy(), lambda y: np.from_dlpack(y.detach())]


@pytest.mark.parametrize("array_of", ARRAYS)
@pytest.mark.parametrize("early", [False, True])
def test_an_edit_through_numpy_is_noticed(array_of, early):
    x = leaf(1.0, 2.0) * 1
    if early:
        array = array_of(x)
    loss = x.sin().sum()
    array = array if early else array_of(x)
    np.testing.assert_allclose(grad(loss, x, retain_graph=True)[0], np.cos([1, 2]), rtol=1e-6)
    if array.flags.writeable:  # older NumPy gives a read-only array for DLPack
        array /= 2
        with pytest.raises(RuntimeError, match=r"input 0 of sin .* through NumPy"):
            loss.backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_edits_through_numpy_between_steps_are_fine(compiled):
    batch, weight = np.ones(2, np.float32), leaf(1.0, 2.0)
    x, loss = mg.from_numpy(batch), mg.compile(lambda x: (x * weight**2).sum(), disable=not compiled, fullgraph=True)
    for step in range(1, 8):
        batch[:], weight.numpy()[:] = step, step
        assert grad(loss(x), weight)[0].tolist() == [2 * step**2] * 2
    result = loss(x)
    batch[0] = 0
    with pytest.raises(RuntimeError, match="through NumPy"):
        result.backward()


def test_a_view_from_no_grad_cannot_be_edited_outside():
    hidden = leaf(1.0, 2.0) * 1
    with mg.no_grad():
        view = hidden[:1]
    for each in view, view[:]:
        with pytest.raises(RuntimeError, match="a no_grad block"):
            each.mul_(5)
    assert hidden.tolist() == [1, 2]


def test_a_chain_of_views_takes_no_more_and_more_memory():
    x = mg.ones(2, 2)
    for _ in range(1000):
        x = x.t()
    tracemalloc.start()
    for _ in range(5000):
        x = x.t()
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 50_000 and x.add_(1).sum() == 8
    with pytest.raises(RuntimeError, match="a chain of over 256 views"):
        x.add_(leaf(1.0))


def under_no_grad(lib, x):
    with lib.no_grad():
        y = (x * x).flip(0)[:2].softmax(0)[0] * x.chunk(1)[0]
    return y * x


@pytest.mark.parametrize(
    "transform",
    [
        lambda t, f, x: t.jvp(f, (x,), (x + 1,))[1],
        lambda t, f, x: t.jacfwd(f)(x),
        lambda t, f, x: t.jacrev(f)(x),
        lambda t, f, x: t.jvp(t.vmap(f), (x.outer(x),), (x.outer(x + 1),))[1],
        lambda t, f, x: t.jacfwd(t.grad(lambda x: f(x).sum()))(x),
    ],
)
def test_no_grad_stops_gradients_but_not_forward_derivatives(torch, transform):
    ours, theirs = (
        transform(lib.func, lambda x, lib=lib: under_no_grad(lib, x), lib.tensor(np.array([0.5, 1, 2])))
        for lib in (mg, torch)
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_forward_mode_refuses_an_edit_under_no_grad_but_not_batch_norm():
    x = mg.tensor([[3.0], [1.0]])
    assert func.jvp(lambda x: mg.no_grad(mg.square)(x) + x, (x,), (x / x,))[1].tolist() == [[7], [3]]
    assert func.jvp(nn.BatchNorm1d(1), (x,), (x / x,))[1].abs().max() < 1e-6
    with pytest.raises(RuntimeError, match="in-place edit under no_grad"):
        func.jvp(mg.no_grad(lambda x: mg.zeros(2, 1).copy_(x)), (x,), (x,))


def test_a_backward_hook_runs_once_for_a_second_derivative_and_not_for_jvp():
    loss, x, target = nn.MSELoss(), leaf(3.0), mg.zeros(1)
    loss.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 2, None))
    (first,) = grad(loss(x, target), x, create_graph=True)
    assert (first.item(), grad(first, x)[0].item()) == (12, 4)
    assert func.jvp(lambda x: loss(x, target), (x,), (mg.ones(1),))[1].item() == 6


@pytest.mark.parametrize(
    "end", [lambda items: items.close(), lambda items: next(items), lambda items: items.throw(KeyError)]
)
def test_a_generator_ends_under_its_own_grad_mode(end):
    seen = []

    @mg.no_grad()
    def generate():
        try:
            yield 1
        except KeyError:
            pass
        finally:
            seen.append(mg.is_grad_enabled())

    next(items := generate())
    with contextlib.suppress(StopIteration):
        end(items)
    assert seen == [False] and mg.is_grad_enabled()


def test_inference_mode_can_be_turned_off():
    with mg.inference_mode(), mg.inference_mode(False):
        assert mg.is_grad_enabled()


def test_a_copy_of_a_model_has_no_gradients():
    model = nn.Sequential(*[nn.Linear(2, 2)] * 2)
    model(mg.ones(2)).sum().backward()
    model[0].weight.tag = [model[0].bias]
    twin = copy.deepcopy(model)
    assert [p.grad for p in twin.parameters()] == [None, None] and twin[0].weight.tag[0] is twin[1].bias
    assert mg.equal(twin[0].weight, model[0].weight) and twin[0].weight.data_ptr() != model[0].weight.data_ptr()


class Counting(nn.BatchNorm1d):
    def forward(self, x):
        self.calls, self.total = self.calls + 1, self.total + x.detach().sum()
        self.twice.data = self.twice + 2
        return super().forward(x)


@pytest.mark.parametrize("nested", [False, True])
def test_side_effects_under_checkpoint_happen_once(nested):
    norm = Counting(1, momentum=0.5)
    norm.calls, norm.total, norm.twice = 0, mg.zeros(()), mg.zeros(())
    function = (lambda x: checkpoint(norm, x * 1).sin()) if nested else norm
    checkpoint(function, leaf([2.0], [6.0])).sum().backward()
    assert (norm.running_mean.item(), norm.num_batches_tracked.item(), norm.calls, norm.total.item()) == (2, 1, 1, 8)
    assert norm.twice == 2


@pytest.mark.parametrize("whole_step", [False, True])
def test_side_effects_under_checkpoint_happen_once_in_a_replay(whole_step, replays):
    norm, x = nn.BatchNorm1d(1), leaf([2.0], [6.0])
    loss = mg.compile(lambda: checkpoint(norm, x).sum(), disable=whole_step)
    step = mg.compile(lambda: loss().backward(), disable=not whole_step)
    for _ in range(8):
        step()
    assert replays and norm.num_batches_tracked == 8
    assert norm.running_mean.item() == pytest.approx(4 * (1 - 0.9**8))


@pytest.mark.parametrize("length", [mg.norm, mg.std, lambda x: x.norm(3)])
def test_the_hessian_of_a_squared_norm_at_the_origin_is_not_zero(length):
    assert hessian(lambda x: length(x) ** 2, mg.zeros(2)).isnan().any()


def test_a_zero_distance_to_itself_leaves_second_derivatives_finite():
    def energy(x):
        return (-mg.cdist(x, x)).exp().sum()

    assert mg.autograd.gradgradcheck(energy, mg.randn(3, 2, requires_grad=True))
