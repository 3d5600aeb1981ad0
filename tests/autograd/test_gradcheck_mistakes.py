"""Planted mistakes: each must be caught, traced to its code and diagnosed."""

import inspect
import re

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd import Function, GradcheckError, gradcheck, gradgradcheck
from minigrad.nn import functional as F
from minigrad.ops import Functor


def randn(*shape):
    return mg.randn(shape).requires_grad_()


def planted(forward_rule, backward_rule):
    class Planted(Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward_rule(*inputs)

        @staticmethod
        def backward(ctx, grad):
            return backward_rule(grad, *ctx.saved_tensors)

    return Planted.apply


def report(func, inputs, check=gradcheck, **settings):
    """The report of a check that must fail, on one line."""
    result = check(func, inputs, raise_exception=False, **settings)
    assert not result
    return " ".join(str(result).split())


def line_of(function):
    lines, first = inspect.getsourcelines(function)
    return f"test_gradcheck_mistakes.py:{first + lines[0].lstrip().startswith('@')}"


def scattered(grad, x):
    out = mg.zeros_like(x)
    out[[2, 0, 2, 3]] = grad
    return out


MATRIX, SQUARE, ROW = (3, 4), (4, 4), (4,)
MISTAKES = {
    "sign": (mg.cos, lambda g, x: g * x.sin(), [MATRIX], "a wrong sign"),
    "factor": (lambda x: x**3, lambda g, x: g * x**2, [MATRIX], "a constant factor. The gradient is 1/3 times"),
    "mean as sum": (mg.mean, lambda g, x: g.expand(x.shape), [MATRIX], "a constant factor. The gradient is 12 times"),
    "transposed result": (mg.matmul, lambda g, x, w: (g @ w.T, g.T @ x), [MATRIX, SQUARE], "a transpose"),
    "transposed and reshaped": (mg.exp, lambda g, x: (g * x.exp()).T.reshape(3, 4), [MATRIX], "a transpose"),
    "transposed shape": (mg.exp, lambda g, x: (g * x.exp()).T, [MATRIX], "it looks transposed"),
    "weight not transposed": (mg.matmul, lambda g, x, w: (g @ w, x.T @ g), [MATRIX, SQUARE], "a missing transpose"),
    "scan not reversed": (lambda x: x.cumsum(0), lambda g, x: g.cumsum(0), [ROW], "a missing transpose"),
    "constant": (mg.sin, lambda g, x: g * (x.cos() + 0.25), [MATRIX], "a constant added to the slope. Adding -1/4"),
    "first row only": (mg.add, lambda g, x, b: (g, g[0]), [MATRIX, ROW], "a missing broadcast sum. Backward reads one"),
    "broadcast mean": (
        mg.add,
        lambda g, x, b: (g, g.mean(0)),
        [MATRIX, ROW],
        "a missing broadcast sum. The gradient is 1/3",
    ),
    "ignored upstream": (mg.sin, lambda g, x: x.cos(), [MATRIX], "an ignored upstream gradient"),
    "ignored by a loss": (lambda x: (x * x).sum(), lambda g, x: 2 * x, [MATRIX], "an ignored upstream gradient"),
    "upstream added": (mg.sin, lambda g, x: g + x.cos(), [MATRIX], "backward is not linear"),
    "upstream clipped": (mg.sum, lambda g, x: g.clamp(-2, 2).expand(x.shape), [ROW], "backward is not linear"),
    "NaN": (mg.relu, lambda g, x: g * x.relu() / x.relu(), [MATRIX], "NaN in the gradient"),
    "infinity": (mg.relu, lambda g, x: g * x / x.relu(), [MATRIX], "infinity in the gradient"),
    "softmax of zeros": (lambda x: x.softmax(-1), lambda g, x: g * 0, [MATRIX], "no gradient"),
    "None": (mg.mul, lambda g, x, y: (g * y, None), [ROW, ROW], "no gradient"),
    "swapped": (mg.mul, lambda g, x, y: (g * x, g * y), [ROW, ROW], "gradients in the wrong order"),
    "residual": (
        lambda x: x + x.sin(),
        lambda g, x: g * x.cos(),
        [MATRIX],
        "a missing term, or a constant added to the slope. Adding 1 times",
    ),
    "branch": (F.leaky_relu, lambda g, x: g * (x > 0), [MATRIX], "one branch of the formula"),
    "other GELU": (
        lambda x: F.gelu(x, "tanh"),
        lambda g, x: g * mg.ops.GeluFunctor().use_x(x),
        [ROW],
        "an approximation",
    ),
    "overwritten": (lambda x: x[[2, 0, 2, 3]], scattered, [(5, 2)], "overwriting instead of adding"),
    "straight through": (mg.round, lambda g, x: g, [MATRIX], "a gradient where the function is flat"),
    "count": (mg.mul, lambda g, x, y: g * y, [ROW, ROW], "returned 1 gradient, but forward took 2 arguments"),
    "input for output": (mg.tanh, lambda g, x: g * (1 - x * x), [MATRIX], "the input in place of the output"),
    "output for input": (mg.sin, lambda g, x: g * x.sin().cos(), [MATRIX], "the output in place of the input"),
    "dropped row": (mg.sin, lambda g, x: (g * x.cos()).tril(), [MATRIX], "no gradient for some elements"),
    "no pattern": (mg.sin, lambda g, x: g * x.tanh(), [MATRIX], "unknown"),
}


@pytest.mark.parametrize("fast_mode", [False, True], ids=["elements", "directions"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_is_diagnosed(mistake, fast_mode):
    forward, backward, shapes, cause = MISTAKES[mistake]
    text = report(planted(forward, backward), [randn(*shape) for shape in shapes], fast_mode=fast_mode)
    assert "At fault: Planted.backward" in text
    assert cause in text.partition("ause: ")[2]


@pytest.mark.parametrize("mistake", ["sign", "factor", "weight not transposed", "first row only", "NaN", "swapped"])
def test_mistake_is_diagnosed_inside_a_composite(mistake):
    forward, backward, shapes, cause = MISTAKES[mistake]
    faulty, innocent = planted(forward, backward), planted(mg.sin, lambda g, x: g * x.cos())

    def composite(*inputs):
        middle = faulty(*(innocent(x * 1.5) for x in inputs))
        return innocent(F.dropout(middle, 0.1) + inputs[0]).softmax(-1)

    text = report(composite, [randn(*shape) for shape in shapes])
    assert cause in text.partition("Likely cause: ")[2]
    assert re.search(r"Called from: \S*test_gradcheck_mistakes.py:\d+ middle = faulty\(", text)


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * mg.where(x > 1, 2 * x**2, 3 * x**2)


def test_report_lists_the_worst_elements_and_the_code():
    x = mg.tensor([[0.5, 2.0, -1.0], [4.0, 0.25, 3.0]], requires_grad=True)
    with pytest.raises(GradcheckError) as error:
        gradcheck(lambda scale, x: Cube.apply(x).sum() * scale, (randn(), x))
    text = str(error.value)
    assert "input 1 (x), shape (2, 3): 3 of 6 elements wrong" in text
    rows = re.findall(r"(\[\d, \d\]) +(\S+) +(\S+) +(\S+) +(\S+)", text)
    assert [(index, value) for index, value, *_ in rows] == [("[1, 0]", "4"), ("[1, 2]", "3"), ("[0, 1]", "2")]
    upstream = float(rows[0][3]) / 48
    for _, value, analytic, numeric, ratio in rows:
        expected = [2 * float(value) ** 2 * upstream, 3 * float(value) ** 2 * upstream, 2 / 3]
        assert [float(analytic), float(numeric), float(ratio)] == pytest.approx(expected, rel=2e-5)
    assert re.search(r"Right: +input 0 \(scale\)", text)
    assert line_of(Cube.backward) in text


class Sigmoid(Functor):
    def forward(self, x):
        return x.sigmoid()

    def use_x(self, x):
        return x * (1 - x)

    def use_out(self, out):
        return out * (1 - out)


def test_every_form_of_a_functor_is_checked(target):
    functor = Sigmoid()
    assert gradcheck(lambda x: functor(x), randn(5))  # the default form is right
    text = report(functor, randn(5))
    assert "failed for Sigmoid.use_x" in text and "passed for Sigmoid.use_out" in text
    assert line_of(Sigmoid.use_x) in text
    assert functor.saves is None


def test_faulty_side_of_a_binary_functor_is_named():
    class Ratio(Functor):
        def forward(self, x, y):
            return x / y

        def dx(self, x, y):
            return 1 / y

        def dy(self, x, y):
            return x / y**2

    text = report(lambda a, b: Ratio()(a, b.exp()).tanh(), (randn(3, 4), randn(4)))
    assert "At fault: Ratio.dy" in text and line_of(Ratio.dy) in text and "a wrong sign" in text


class Scaled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.dense, self.gain = nn.Linear(width, width), nn.Parameter(mg.randn(width))

    def forward(self, x):
        return planted(mg.mul, lambda g, x, w: (g * w, 2 * (g * x).sum(0)))(self.dense(x), self.gain)


@pytest.mark.parametrize("width", [4, 200])
def test_wrong_gradient_of_a_parameter(width):
    text = report(Scaled(width), mg.randn(3, width))
    assert f"parameter gain, shape ({width},)" in text and "is 2 times" in text
    assert "Right: parameter dense.weight, parameter dense.bias" in text


@pytest.mark.parametrize("factor", [1.05, np.nan])
def test_one_wrong_element_among_many_is_found(factor):
    def backward(grad, x):
        grad[123, 45] *= factor
        return grad * x.exp()

    text = report(planted(mg.exp, backward), randn(200, 150))
    assert "1 of 24 probed elements wrong" in text and "[123, 45]" in text


@pytest.mark.parametrize("x", [[1e-20, 3e-20], [1e-6, 3e-6], [1e12, 3e12], [1e100, 3e100]])
@pytest.mark.parametrize("gain", [1e-20, 1, 1e20])
def test_small_mistake_is_caught_at_any_scale(x, gain):
    square = planted(lambda x: gain * x * x, lambda g, x: 2.002 * gain * g * x)
    assert "is 1.001 times" in report(square, mg.tensor(x, mg.float64, requires_grad=True))


def test_large_output_does_not_hide_a_small_one():
    square = planted(mg.square, lambda g, x: g * mg.where(x > 10, 2 * x, x))
    assert "1 of 2 elements wrong" in report(square, mg.tensor([1e12, 1.5], requires_grad=True))


@pytest.mark.parametrize("size", [6, 3000])
def test_kink_does_not_hide_a_mistake(size):
    x = mg.randn(size)
    x[::3] = 0
    assert "a wrong sign" in report(planted(mg.abs, lambda g, x: -g * x.sign()), x.requires_grad_())


def test_kink_does_not_excuse_a_bypassed_tape():
    x = mg.tensor([0.0, 1.0], requires_grad=True)
    assert "bypasses autograd" in report(lambda x: x.relu() + mg.tensor(x.tolist(), x.dtype), x)


def test_detached_factor_is_located():
    def square(x):
        return x * x.detach()

    text = report(square, randn(3))
    assert "no single op" in text
    assert re.search(r"mul uses a detached tensor, \S+ return x \* x.detach\(\)", text)


def test_op_under_no_grad_is_located():
    def layer(x):
        with mg.no_grad():
            return x.exp()

    assert "exp runs under no_grad" in report(layer, randn(3))


def test_nan_in_a_branch_not_taken():
    text = report(lambda x: mg.where(x > 0, x * x.clamp(0).log(), 0), mg.tensor([-1.0, 2.0], requires_grad=True))
    assert "NaN in the gradient" in text and "First NaN: in the backward of mul" in text


def test_function_that_gives_nan():
    text = report(lambda x: x.log() + 1, mg.tensor([-1.0, 2.0], requires_grad=True))
    assert "NaN, in 1 of 2 outputs" in text and "in the result of log" in text


def test_function_that_is_not_repeatable(rng):
    assert "not repeatable" in report(lambda x: x * rng.random(), randn(3))


def test_saved_intermediate_breaks_only_the_second_derivative():
    class Sine(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def layer(x):
        return Sine.apply(x * 2).tanh()

    assert gradcheck(layer, randn(3))
    text = report(layer, randn(3), gradgradcheck)
    assert "The first derivative is right" in text and "At fault: Sine.backward" in text
    assert "uses a value that the tape did not record" in text


def test_faulty_function_inside_a_backward():
    cosine = planted(mg.cos, lambda g, x: g * x.sin())
    text = report(planted(mg.sin, lambda g, x: g * cosine(x)), randn(3), gradgradcheck)
    assert "The first derivative is right" in text and "a wrong sign" in text


def test_gradgradcheck_refuses_a_wrong_first_derivative():
    text = report(planted(mg.cos, lambda g, x: g * x.sin()), randn(3), gradgradcheck)
    assert "The first derivative is wrong" in text and "a wrong sign" in text
