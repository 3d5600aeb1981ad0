"""The checker passes only what it has compared."""

import dataclasses
import math
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd import CoverageWarning, gradcheck, gradgradcheck
from minigrad.nn import functional as F
from tests.autograd.test_gradcheck_mistakes import planted, randn, report

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def square(factor):
    return planted(lambda x: x * x, lambda g, x: 2 * factor * g * x)


def into_a_buffer(f, x):
    out = mg.zeros(2, 3, dtype=mg.float16)
    out[:] = f(x)
    return out


NARROWED = {
    "bfloat16": lambda f, x: f(x).bfloat16(),
    "z-loss": lambda f, x: x.float().exp().sum(-1).log() + 1e-4 * f(x.float().logsumexp(-1)),
    "autocast": mg.autocast("cpu")(lambda f, x: F.linear(f(x).float(), mg.randn(2, 3), mg.tensor([1.0, 2.0]))),
    "keyword": lambda f, x: f(x).softmax(-1, dtype=mg.float32).to("cpu", mg.float16) @ mg.eye(3).half(),
    "formula": lambda f, x: mg.fuse(lambda x: x.half().sin())(f(x)),
    "buffer": into_a_buffer,
}


@pytest.mark.parametrize("name", NARROWED)
def test_casts_are_lifted(name):
    x = randn(2, 3)
    assert gradcheck(lambda x: NARROWED[name](square(1), x), x)
    for factor in 0, -1, 0.5, 1.01:
        assert "Planted.backward" in report(lambda x, f=square(factor): NARROWED[name](f, x), x)  # noqa: B008
    assert NARROWED[name](square(1), x).dtype != mg.float64


def through_numpy(dtype, factor):
    return planted(lambda x: mg.tensor(np.square(x.numpy().astype(dtype))).to(x.dtype), lambda g, x: 2 * factor * g * x)


def test_what_cannot_be_lifted_says_how_large_an_error_could_hide():
    with pytest.warns(CoverageWarning, match=r"(?s)float32.*error of up to.*0\.\d\d%"):
        assert gradcheck(through_numpy(np.float32, 1), randn(3))
    assert "constant factor" in report(through_numpy(np.float32, 2), randn(3))
    assert "Inconclusive: The values pass through bfloat16" in report(through_numpy(mg.bfloat16, 1.01), randn(3))
    assert "Inconclusive: The outputs are large" in report(lambda x: square(0)(x) + 1e20, randn(3))


def test_a_function_that_insists_on_its_dtype():
    def layer(x):
        x = x.float()
        assert x.dtype == mg.float32
        return x.exp()

    with pytest.warns(CoverageWarning, match="float32"):
        assert gradcheck(layer, randn(3))


def test_the_fields_of_a_dataclass_are_checked():
    result = dataclasses.make_dataclass("Result", ["loss", "logits"])
    assert "a wrong sign" in report(lambda x: result(x.sum(), [square(-1)(x)]), randn(3))


@pytest.mark.parametrize(
    ("function", "values", "message"),
    [
        (lambda x: None, [2.0], "returns only NoneType"),
        (lambda x: x.item(), [2.0], "returns only float"),
        (lambda x: x.numpy(), [2.0], "returns only ndarray"),
        (mg.argmax, [2.0], "no finite floating-point value"),
        (lambda x: x - math.inf, [2.0], "no finite floating-point value"),
        (mg.sum, [], "the inputs are empty"),
        (lambda x: (x, types.new_class("Box")()), [2.0], "cannot look for tensors in an output of type Box"),
    ],
)
def test_a_check_with_nothing_to_compare_is_an_error(function, values, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gradcheck(function, mg.tensor(values, requires_grad=True), raise_exception=False)


def test_what_is_passed_over_is_reported():
    with pytest.warns(CoverageWarning, match="an output of type float"):
        assert gradcheck(lambda x: (x.sin(), x.sum().item()), randn(2))
    rules = {"forward": lambda ctx, x: -x, "backward": lambda ctx, g: -g, "jvp": lambda ctx, t: t}
    with pytest.warns(CoverageWarning, match=r"Negative\.jvp"):
        assert gradcheck(type("Negative", (mg.autograd.Function,), rules).apply, randn(2))


def test_inputs_that_all_lie_on_kinks_are_checked_nearby():
    assert "a wrong sign" in report(
        planted(mg.abs, lambda g, x: -g * (2 * (x > 0) - 1)), mg.zeros(3, requires_grad=True)
    )


class Gated(nn.Module):
    def __init__(self, inner, gate):
        super().__init__()
        self.inner, self.gate = inner, nn.Parameter(mg.tensor(gate))

    def forward(self, x):
        return x + self.gate[0] * self.inner(x)


@pytest.mark.parametrize("gate", [[0.0], [0.0, 0.7]])
def test_a_gate_at_zero_hides_nothing(gate):
    model, x = Gated(square(2), gate), randn(3)
    for function in model, lambda x: model(x):
        assert "The given values hide a mistake" in report(function, x)
    assert model.gate.tolist() == pytest.approx(gate) and gradcheck(Gated(square(1), gate), x)


def test_a_weight_at_one_hides_nothing():
    scale = planted(mg.mul, lambda g, x, weight: (g, g * x))
    assert "Planted.backward" in report(scale, (randn(3), mg.ones(3, requires_grad=True)))


def test_other_values_that_the_function_refuses_are_reported():
    with pytest.warns(CoverageWarning, match="Not checked: +values near"):
        assert gradcheck(lambda x: (x - 0.99).log(), mg.ones(2, requires_grad=True))


def quantized(x, codebook):
    nearest = codebook[mg.cdist(x, codebook).argmin(1)]
    return x + (nearest - x).detach(), F.mse_loss(nearest, x.detach()) + F.mse_loss(x, nearest.data)


def distilled(x, weight):
    with mg.no_grad():
        target, row = (x @ weight.T).softmax(-1), weight[0]
    return (x @ weight.T).log_softmax(-1) * target + row.sum()


@pytest.mark.parametrize(
    "model", [quantized, distilled, lambda x, w: mg.fuse(lambda x: x + (x.round() - x).detach())(9 * x * w[0]) ** 2]
)
def test_detached_values_can_be_held(model):
    inputs = randn(2, 3), randn(4, 3)
    assert not gradcheck(model, inputs, raise_exception=False)
    assert gradgradcheck(model, inputs, hold_detached=True)
    assert "a wrong sign" in report(lambda x, w: model(square(-1)(x), w), inputs, hold_detached=True)


class Elu(mg.ops.Functor):
    def forward(self, x):
        return mg.where(x > 0, x * x, x.expm1())

    def use_x(self, x):
        return mg.where(x > 0, 2 * x, x.exp() + 0.8)


def test_a_constant_in_one_branch_is_named():
    text = report(Elu(), None)
    assert "one branch of the formula" in text and "the slope is too large by 0.8." in text


def test_a_missing_term_of_a_functor_is_named():
    class Silu(mg.ops.Functor):
        def forward(self, x):
            return 2 * x * x.sigmoid()

        def use_x(self, x):
            return 2 * x.sigmoid()

    assert "Backward leaves out the gradient that flows through forward's" in report(Silu(), None)
