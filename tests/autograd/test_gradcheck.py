"""Right gradients must pass, kinks must be called kinks, and the user's state must survive."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, ops
from minigrad.autograd import Function, GradcheckError, KinkWarning, gradcheck, gradgradcheck
from minigrad.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error::minigrad.autograd.KinkWarning")


def leaf(values):
    return mg.tensor(values, requires_grad=True)


def randn(*shape):
    return mg.randn(shape).requires_grad_()


class Doubled(Function):
    """The identity, with a gradient that is `factor` times too large."""

    @staticmethod
    def forward(ctx, x, factor=2):
        ctx.factor = factor
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


AWKWARD = {
    "float32 exp": (mg.exp, 1.5),
    "square at 1e12": (mg.square, 1e12),
    "cube near zero": (lambda x: x**3, [0.0, 1e-12]),
    "log of tiny numbers": (mg.log, [1e-30, 1e-9, 1.0]),
    "steep exp": (mg.exp, [-700.0, 80.0, 700.0]),
    "fast wave": (lambda x: (1e6 * x).sin(), [0.3, 1.0]),
    "sin far out": (mg.sin, [1e6, 1e9]),
    "saturated": (mg.tanh, [-30.0, 10.0, 19.0]),
    "large offset": (lambda x: x + 1e9, [0.5, 2.0]),
    "cancelled offset": (lambda x: (x + 1e9) - 1e9, [0.3, 2.1]),
    "large mean": (lambda x: F.layer_norm(x, (3,)), [1e7, 1e7 + 1, 1e7 + 3]),
    "constant sum": (lambda x: x.softmax(0).sum(), [0.3, -1.2, 2.0]),
    "zero sum": (lambda x: F.layer_norm(x, (3,)).sum(), [0.3, -1.2, 2.0]),
    "zero inside a kernel": (mg.fuse(lambda x: x.exp().log() - x), [0.3, -1.2, 2.0, 0.7]),
    "near a kink": (mg.relu, [1e-7, -1e-7]),
    "near a jump": (mg.floor, [1e-7, -1e-7]),
    "smooth seam": (F.elu, [0.0]),
    "float32 inside": (lambda x: x.float().exp().sin().to(x.dtype), [0.3, -1.2, 2.0]),
    "bfloat16 inside": (lambda x: x.to(mg.bfloat16).tanh(), [0.3, -1.2, 2.0]),
    "masked outputs": (lambda x: x.masked_fill(x > 1, -math.inf), [0.3, -1.2, 2.0]),
    "masked inputs": (lambda x: x.softmax(0), [0.3, -math.inf, 2.0]),
    "in place": (lambda x: F.relu(x, inplace=True), [0.3, -1.2]),
    "integer output": (lambda x: (x.argmax(), x.exp(), x[:0]), [0.3, -1.2]),
    "own backward pass": (lambda x: mg.autograd.grad(x.sin().sum(), x, create_graph=True), [0.3, -1.2]),
}


@pytest.mark.parametrize("fast_mode", [False, True], ids=["elements", "directions"])
@pytest.mark.parametrize("case", AWKWARD)
def test_no_false_alarm(case, fast_mode, target):
    func, values = AWKWARD[case]
    assert gradcheck(func, leaf(values), fast_mode=fast_mode) is True


@pytest.mark.parametrize("case", ["log of tiny numbers", "fast wave", "large mean", "near a kink", "float32 inside"])
def test_awkward_function_is_still_checked(case):
    func, values = AWKWARD[case]
    assert not gradcheck(lambda x: func(Doubled.apply(x, 1.1)), leaf(values), raise_exception=False)


@pytest.mark.parametrize("seed", range(30))
def test_random_composites(seed):
    rng = np.random.default_rng(seed)
    steps = [mg.tanh, mg.sin, F.gelu, F.silu, mg.square, lambda x: x.softmax(-1), lambda x: F.layer_norm(x, (4,))]
    steps += [lambda x: x @ x.T @ x, lambda x: x.cumsum(0), lambda x: x - x.mean(), lambda x: F.dropout(x, 0.2) + 1]
    chosen = [steps[index] for index in rng.integers(len(steps), size=4)]

    def composite(x):
        for step in chosen:
            x = step(x)
        return x

    x = leaf(rng.standard_normal((3, 4)) * 10 ** rng.uniform(-2, 0.3))
    assert gradcheck(composite, x)
    assert not gradcheck(lambda x: composite(Doubled.apply(x, 1.01)), x, raise_exception=False)


@pytest.mark.parametrize(
    "functor", [ops.SigmoidFunctor(), ops.GeluFunctor(), ops.EluFunctor(), ops.MishFunctor()], ids=repr
)
def test_built_in_functors_in_every_form(functor):
    assert gradgradcheck(functor, leaf([-40.0, -5.0, -0.3, 0.4, 6.0, 40.0]))


@pytest.mark.parametrize(
    ("func", "values"),
    [
        (mg.relu, [1.0, 0.0]),
        (F.hardswish, [-3.0, 3.0]),
        (mg.floor, [2.0]),
        (lambda x: x.max(0), [4.0, 1.0, 4.0]),
        (mg.sort, [1.0, 1.0, 1.0]),
        (mg.sqrt, [0.0, 1.0]),
        (lambda x: x[x > 0], [0.0, 1.0]),
        (lambda x: x.relu() - (-x).relu(), [0.0]),
    ],
    ids=["relu", "hardswish", "jump", "tie", "sorted ties", "edge", "selection", "cancelling"],
)
@pytest.mark.parametrize("fast_mode", [False, True], ids=["elements", "directions"])
def test_kink_is_reported_as_a_kink(func, values, fast_mode):
    with pytest.warns(KinkWarning, match="on a kink"):
        assert gradcheck(func, leaf(values), fast_mode=fast_mode)


def test_kink_warning_shows_both_slopes_at_the_callers_line():
    with pytest.warns(KinkWarning, match="1 of 2 elements on a kink") as caught:
        gradcheck(lambda x: F.leaky_relu(x, 0.25), leaf([1.0, 0.0]))
    index, _, _, left, right = str(caught[0].message).splitlines()[-1].split()
    assert index == "[1]" and float(left) / float(right) == pytest.approx(0.25, rel=1e-5)
    assert caught[0].filename == __file__


def test_wide_bert_mlp():
    assert gradcheck(nn.BertMLP(768), randn(2, 4, 768))


def test_wide_relu_network_whose_probes_cross_kinks():
    assert gradcheck(nn.BertMLP(64, activation="relu"), randn(8, 64, 64))


def test_bert_layer_to_second_order():
    assert gradgradcheck(nn.BertLayer(8, 2), (randn(2, 3, 8), mg.tensor([[1, 1, 0], [1, 1, 1]])), fast_mode=True)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.calls = nn.Linear(3, 3), 0
        self.register_buffer("mean", mg.ones(3))

    def forward(self, x):
        self.calls += 1
        self.mean.add_(x.detach().mean(0) * 0 + 1)
        return F.dropout(self.dense(x), 0.5) * self.mean * self.calls


@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize("captured", [False, True])
def test_nothing_of_the_users_changes(check, captured):
    model, x, hooked = Stateful(), randn(2, 3), []
    x.register_hook(hooked.append)
    model.dense.bias.grad = gradient = mg.ones(3)
    pending = (x * x).sum() + (model.dense.weight**2).sum()
    tensors = [x, *model.parameters(), *model.buffers()]
    before, state = [t.numpy().copy() for t in tensors], mg.get_rng_state()
    with mg.no_grad():
        assert check((lambda x: model(x)) if captured else model, x)
    for tensor, values in zip(tensors, before):
        np.testing.assert_array_equal(tensor.numpy(), values, strict=True)
    assert (mg.get_rng_state(), model.calls, hooked) == (state, 0, [])
    assert x.grad is None and model.dense.weight.grad is None
    assert model.dense.bias.grad is gradient and gradient.tolist() == [1, 1, 1]
    pending.backward()
    np.testing.assert_array_equal(x.grad.numpy(), 2 * before[0])


def test_tensors_are_restored_after_an_exception():
    x = randn(3)
    with pytest.raises(ZeroDivisionError):
        gradcheck(lambda x: 1 / 0, x)
    assert x.dtype == mg.float32 and x.is_leaf


def test_input_that_is_only_captured_is_checked():
    layer, x = nn.Linear(3, 2), mg.randn(4, 3)
    assert gradcheck(lambda _: layer(x), layer.weight)
    assert not gradcheck(lambda _: Doubled.apply(layer(x)), layer.weight, raise_exception=False)


def test_own_generator_is_held_fixed():
    generator = mg.Generator().manual_seed(3)
    assert gradcheck(lambda x: x * mg.randn(3, generator=generator), randn(3))
    assert generator.get_state() == (3, 0)


def test_nested_and_constant_arguments_and_outputs():
    def func(pair, ids, name, constant):
        return {name: [pair[0][ids] * constant, Doubled.apply(pair[1]), ids, None]}

    failure = gradcheck(func, ([randn(3), randn(2)], mg.tensor([2, 0]), "y", mg.randn(2)), raise_exception=False)
    assert "input 0 (pair)[1], shape (2,): 2 of 2 elements wrong" in str(failure)


def test_result_of_another_graph_as_input():
    x = randn(3, 4)
    assert gradcheck(mg.exp, (x * 2).T[1:])
    assert x.grad is None


def test_given_settings_are_used():
    def slightly_wrong(x):
        return Doubled.apply(x, 1.001)

    with pytest.raises(GradcheckError):
        gradcheck(slightly_wrong, randn(3))
    assert gradcheck(slightly_wrong, randn(3), rtol=1e-2)
    assert gradcheck(slightly_wrong, randn(3), atol=1e-2)
    seen = set()
    assert gradcheck(lambda x: seen.add(x[0].item()) or x, leaf([1.5, 3.0]), eps=0.25)
    assert seen == {1.25, 1.5, 1.75}


def test_given_grad_outputs():
    assert gradgradcheck(mg.sin, randn(3), mg.ones(3))
    with pytest.raises(ValueError, match="shapes of the outputs"):
        gradgradcheck(mg.sin, randn(3), mg.ones(2))


def test_bad_calls():
    with pytest.raises(ValueError, match="requires_grad=True"):
        gradcheck(mg.exp, mg.ones(2))
    with pytest.raises(TypeError, match=r"Function's \.apply"):
        gradcheck(Doubled, randn(2))
    with pytest.raises(TypeError, match="not ndarray"):
        gradcheck(mg.exp, np.ones(2))
    with pytest.raises(ValueError, match="eps must be positive"):
        gradcheck(mg.exp, randn(2), eps=0)
    with pytest.raises(TypeError, match="check_forward_ad"):
        gradcheck(mg.exp, randn(2), check_forward_ad=True)
    with pytest.raises(TypeError, match="gradcheck runs in float64"):
        gradcheck(lambda x: x @ mg.tensor(np.ones((2, 2), "float32")), randn(2))
