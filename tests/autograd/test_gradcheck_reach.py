"""Inputs that the checker chooses, branches that given ones miss, and tensors that are only captured."""

import itertools
import math
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, ops, where
from minigrad.autograd import Function, gradcheck, gradgradcheck, once_differentiable
from minigrad.autograd.checker import CoverageWarning
from minigrad.func import grad, vmap
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F

from .test_gradcheck import Doubled, leaf, randn
from .test_gradcheck_mistakes import planted, report

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

BUILT_IN = [
    *(getattr(ops, name)() for name in ops.__all__ if name not in ("Functor", "SwishFunctor", "ThresholdFunctor")),
    ops.ThresholdFunctor(0.3, -2), ops.GeluFunctor("tanh"), ops.SoftplusFunctor(2, 20),
]  # fmt: skip
UNUSUAL = [ops.SoftplusFunctor(-1, 3), ops.EluFunctor(-2), ops.HardshrinkFunctor(1e-3), ops.RoundFunctor(2)]


def functor(forward, **forms):
    return type("Mine", (ops.Functor,), {k: staticmethod(v) for k, v in {"forward": forward, **forms}.items()})()


@pytest.mark.parametrize("built_in", BUILT_IN + UNUSUAL, ids=repr)
def test_built_in_functor_needs_no_inputs(built_in):
    assert gradcheck(built_in) is True


def branches_of(method, args):
    """The slope, and a mask for each side of each `where` and `clamp` that the method itself calls."""
    masks, call = [], mg.Tensor._call

    def noting(self, primitive, operands):
        if primitive in ("where", "at_least", "at_most"):
            first, second = operands[:2]
            masks.append(first if primitive == "where" else first < second)
        return call(self, primitive, operands)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mg.Tensor, "_call", noting)
        slope = method(*args)
    return slope, [*masks, *(~mask for mask in masks)]


class TracedOnce(ops.Functor):
    """A mutant's code is too reflective for its trace to be kept, which would make these tests ten times slower."""

    traces = {}  # noqa: RUF012

    def _bind(self, args, inplace, signature):
        if (key := (type(self), *signature)) not in self.traces:
            self.traces[key] = super()._bind(args, inplace, signature)
        return self.traces[key]


def mutants(built_in):
    """For each gradient method and each cell of its branches that a dense scan finds, a functor 1% off in that cell."""
    binary = not built_in.forms()
    line = np.sinh(np.linspace(-12, 12, 3000))
    xs = [mg.tensor(x) for x in (np.meshgrid(line[::30], line[::30] + 0.1) if binary else [line])]
    out = built_in(*xs)
    given = {"dx": xs, "dy": xs, "use_x": xs, "use_out": [out], "use_x_and_out": [*xs, out]}
    names = ["dx", "dy"] if binary else [f"use_{form}" for form in built_in.forms()]
    for name in names:
        # Arithmetic derives its slopes, which are then one op and so one cell.
        masks = branches_of(getattr(built_in, name), given[name])[1] if name in built_in._written() else []
        cells = np.stack([x.numpy().ravel() for x in (out.isfinite(), *masks)], 1)
        for cell in np.unique(cells[cells[:, 0], 1:], axis=0) if masks else [()]:

            def wrong(self, *args, name=name, cell=tuple(cell)):
                slope, masks = branches_of(getattr(built_in, name), args)
                error = 0.01 * (1 + slope.abs())
                for mask in itertools.compress(masks, cell):
                    error = where(mask, error, 0)
                return slope + error

            right = {each: getattr(built_in, each) for each in names if binary}
            yield name, type("Mutant", (TracedOnce,), {"forward": built_in.forward, **right, name: wrong})()


@pytest.mark.parametrize("built_in", BUILT_IN, ids=repr)
def test_any_one_wrong_branch_fails(built_in):
    with cpu_target("numpy"):
        for name, mutant in mutants(built_in):
            assert f"At fault: Mutant.{name}" in report(mutant, None)


def test_the_mutants_are_the_branches():
    kinds = ops.Relu6Functor, ops.HardswishFunctor, ops.GeluFunctor, ops.PreluFunctor, ops.TanhFunctor
    assert [len(list(mutants(kind()))) for kind in kinds] == [6, 3, 3, 4, 2]


RIGHT = {
    "softsign": functor(lambda x: x / (1 + x.abs()), use_out=lambda y: (1 - y.abs()) ** 2),
    "naive softplus": functor(lambda x: (1 + x.exp()).log(), use_x=mg.sigmoid),
    "logit": functor(lambda x: (x / (1 - x)).log(), use_x=lambda x: 1 / (x * (1 - x))),
    "far domain": functor(lambda x: ((x - 1000) * (1001 - x)).log(), use_x=lambda x: 1 / (x - 1000) - 1 / (1001 - x)),
    "snake": functor(lambda x: x + x.sin() ** 2, use_x=lambda x: 1 + (2 * x).sin()),
    "tan": functor(lambda x: x.sin() / x.cos(), use_out=lambda y: 1 + y * y),
    "rectified wave": functor(lambda x: x.sin().abs(), use_x=lambda x: x.sin().sign() * x.cos()),
    "sawtooth": functor(lambda x: x - x.floor(), use_x=mg.ones_like),
    "bump": functor(lambda x: (-x * x).exp(), use_x_and_out=lambda x, y: -2 * x * y),
    "asinh": functor(lambda x: x.sign() * (x.abs() + (x * x + 1).sqrt()).log(), use_x=lambda x: (x * x + 1).rsqrt()),
    "cube root": functor(lambda x: x.sign() * x.abs() ** (1 / 3), use_x=lambda x: x.abs() ** (-2 / 3) / 3),
    "erf": functor(mg.erf, use_x=lambda x: (-x * x).exp() * 2 / math.sqrt(math.pi)),
    "huber": functor(lambda x: where(x.abs() < 1, x * x / 2, x.abs() - 0.5), use_x=lambda x: x.clamp(-1, 1)),
    "maximum": functor(mg.maximum, dx=lambda x, y: where(x >= y, 1, 0), dy=lambda x, y: where(x < y, 1, 0)),
    "three inputs": functor(lambda x, low, high: x.clamp(low, high)),
    "two results": functor(lambda x: (x.relu(), x.log())),
}


@pytest.mark.parametrize("case", RIGHT)
def test_no_false_alarm_at_chosen_inputs(case):
    assert gradcheck(RIGHT[case]) is True


def wrong_where(condition):
    return functor(lambda x: where(condition(x), 2 * x, x), use_x=mg.ones_like)


WRONG = {
    "forgotten corner": functor(lambda x: x.clamp(0, 6), use_x=lambda x: where(x > 0, 1, 0)),
    "corner in the wrong place": functor(lambda x: x.clamp(max=6), use_x=lambda x: x < 6.001),
    "narrow": wrong_where(lambda x: (3 * x + 0.7).abs() < 1e-4),
    "far": wrong_where(lambda x: x > 1e30),
    "tiny": functor(mg.sin, use_x=lambda x: where((x > 1e-13) & (x < 1e-12), 0, x.cos())),
    "through a function": wrong_where(lambda x: x.sigmoid() > 1 - 1e-9),
    "one point": functor(mg.sin, use_x=lambda x: where(x == 2.5, 0, x.cos())),
    "overflow in a tail": functor(mg.sigmoid, use_x=lambda x: (-x).exp() / (1 + (-x).exp()) ** 2),
    "NaN at zero": functor(mg.abs, use_x=lambda x: x / x.abs()),
    "corner of two": functor(
        lambda x, y: x * y, dx=lambda x, y: where((x > 500) & (y < -700), 0, y), dy=lambda x, y: x
    ),
}


@pytest.mark.parametrize("case", WRONG)
def test_chosen_inputs_find_the_mistake(case):
    assert "At fault: Mine." in report(WRONG[case], None)


class Shifted(ops.Functor):
    def __init__(self, factor):
        self.shift, self.factor = nn.Parameter(mg.tensor([0.5, 2.0, -1.0])), factor

    def forward(self, x):
        return (x - self.shift).log()

    def use_x(self, x):
        return self.factor / (x - self.shift)


def test_chosen_inputs_suit_a_functors_own_tensors():
    assert gradcheck(Shifted(1)) and "is 2 times" in report(Shifted(2), None)


def test_second_derivatives_need_no_inputs():
    assert gradgradcheck(ops.MishFunctor())
    detached = functor(lambda x: where(x > 50, x * x, x), use_x=lambda x: where(x > 50, 2 * x.detach(), 1))
    assert gradcheck(detached) and "The first derivative is right" in report(detached, None, gradgradcheck)


@pytest.mark.parametrize(
    ("func", "error", "text"),
    [
        (mg.exp, TypeError, "pass inputs"),
        (functor(lambda x: x - x.mean(-1, keepdim=True)), TypeError, "reduces along a row"),
        (functor(lambda *xs: sum(xs)), TypeError, "does not name its inputs"),
        (functor(lambda x: (-1 - x * x).log()), ValueError, "found no inputs"),
    ],
)
def test_inputs_that_cannot_be_chosen(func, error, text):
    with pytest.raises(error, match=text):
        gradcheck(func)


def gaps(func, inputs):
    with pytest.warns(CoverageWarning) as caught:
        assert gradcheck(func, inputs) is True
    assert [each.filename for each in caught] == [__file__]
    return " ".join(str(caught[0].message).split())


CORNER = WRONG["forgotten corner"]


@pytest.mark.parametrize(
    "func",
    [
        CORNER,
        lambda x: CORNER(x / 2).sum(),
        mg.fuse(lambda x: CORNER(x) * x),
        planted(lambda x: x.clamp(0, 6), lambda g, x: g * (x > 0)),
        planted(lambda x: x * x, lambda g, x: g * where(x > 6, 0, 2 * x)),
    ],
    ids=["functor", "composite", "fused", "forward of a Function", "backward of a Function"],
)
def test_branch_that_no_input_took(func):
    assert "for arguments from 6 to inf Called from" in gaps(func, randn(50))


def test_branch_inside_another_must_be_taken_there():
    nested = functor(
        lambda x, y: x * y, dx=lambda x, y: where(x > 0, where(y > 0, y, -y), y), dy=lambda x, y: x
    )  # fmt: skip
    assert "Not taken" in gaps(nested, (leaf([1.0, -1.0]), leaf([1.0, -1.0])))


def test_no_warning_where_nothing_is_missed():
    right = functor(lambda x: x.clamp(0, 6), use_x=lambda x: (x > 0) & (x < 6))
    assert gradcheck(right, leaf([-1.0, 1.0, 7.0]))
    assert gradcheck(lambda x: right(x) + right(x + 7), leaf([-2.0, 1.0]))  # between them
    assert gradcheck(lambda x: F.relu6(x).clamp(max=9), randn(5))  # nobody wrote these gradients here
    assert gradcheck(functor(F.gelu, use_x=gelu_slope), randn(5))
    assert gradcheck(RIGHT["asinh"], leaf([-1.0, 2.0]))  # one point is no range
    assert gradcheck(planted(lambda x: (x * 1).clamp_(min=0), lambda g, x: g * (x > 0)), leaf([-1.0, 2.0]))


def gelu_slope(x):
    return (1 + (x / math.sqrt(2)).erf()) / 2 + x * (-x * x / 2).exp() / math.sqrt(2 * math.pi)


flipped = planted(mg.add, lambda g, x, bias: (g, -g.sum(0)))


@pytest.mark.parametrize("way", ["closure", "default", "partial", "holder", "unnamed"])
def test_captured_parameter_is_checked_and_left_alone(way):
    layer, hooked = nn.Linear(3, 3), []
    layer.bias.grad = gradient = mg.ones(3)
    layer.bias.register_hook(hooked.append)
    holder, array, before = SimpleNamespace(bias=layer.bias), layer.bias._array, layer.bias.tolist()
    hidden = type("Hidden", (), {"bias": layer.bias})
    func, name = {
        "closure": (lambda x: flipped(x, layer.bias), "layer.bias"),
        "default": (lambda x, shift=layer.bias: flipped(x, shift), "shift"),
        "partial": (partial(lambda x, net: flipped(x, net.bias), net=layer), "net.bias"),
        "holder": (lambda x: flipped(x, holder.bias), "holder.bias"),
        "unnamed": (lambda x: flipped(x, getattr(hidden, "BIAS".lower())), "tensor"),
    }[way]
    text = report(func, randn(2, 3))
    assert f"captured {name}, shape (3,): 3 of 3 elements wrong" in text and "a wrong sign" in text
    assert layer.bias._array is array and layer.bias.tolist() == before and layer.bias.is_leaf
    assert layer.bias.grad is gradient and gradient.tolist() == [1, 1, 1]
    assert layer.weight.grad is None and not hooked
    layer.requires_grad_(False)
    assert gradcheck(func, randn(2, 3))


def test_compiled_function_runs_plainly():
    bias = randn(3)
    assert gradcheck(mg.compile(lambda x: (x + bias).tanh()), randn(3))
    assert "captured bias" in report(mg.compile(lambda x: flipped(x, bias)), randn(2, 3))


def test_through_vmap():
    layer = nn.Linear(3, 3)
    assert gradcheck(vmap(grad(lambda x: layer(x).tanh().sum())), randn(2, 3))
    assert "At fault: Doubled.backward" in report(vmap(lambda x: Doubled.apply(x.exp())), randn(2, 3))
    assert "from 6 to inf" in gaps(vmap(CORNER), randn(2, 9))


def test_captured_parameters_alone_are_enough():
    layer, x = nn.Linear(3, 3), mg.randn(2, 3)
    assert gradcheck(lambda: layer(x), ())
    assert "captured layer.bias" in report(lambda: flipped(x, layer.bias), ())


def test_captured_parameter_in_a_second_derivative():
    weight, product = randn(3), planted(mg.mul, lambda g, x, w: (g * Doubled.apply(w), g * x))
    assert gradcheck(lambda x: product(x, weight), randn(3))
    text = report(lambda x: product(x, weight), randn(3), gradgradcheck)
    assert "captured weight" in text and "At fault: Doubled.backward" in text


def test_calls_that_were_right_to_pass():
    teacher, unused, weight = nn.Linear(3, 3), nn.Linear(3, 3), randn(3)

    class Once(Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(once_differentiable(lambda ctx, g: 2 * g))

    def distil(x):
        with mg.no_grad():
            target = teacher(mg.ones_like(x))
        return (x - target) * weight.detach() * unused.in_features

    assert gradcheck(distil, randn(3))
    assert gradgradcheck(lambda x: x.sin() * Once.apply(weight), randn(3))
    hidden = weight.exp()
    hidden.sum().backward()  # its graph is freed
    assert gradcheck(lambda x: x * hidden, randn(3))


def test_captured_gradient_that_differs_on_purpose_only_warns():
    weight, table = randn(3), nn.Embedding(3, 3, padding_idx=0)
    assert "captured weight" in gaps(lambda x: x * (weight + (weight.round() - weight).detach()), randn(3))
    assert "captured table.weight" in gaps(lambda x: x * table(mg.tensor([0, 2])), randn(3))
    hidden, names = type("Hidden", (), {"matrix": randn(3, 3), "vector": mg.randn(3)}), ("matrix", "vector")
    assert "fails if it is float64" in gaps(lambda x: x * mg.matmul(*(getattr(hidden, n) for n in names)), randn(3))


def test_nan_in_a_captured_gradient_fails():
    weight = leaf([-1.0, 2.0])
    assert "NaN in the gradient" in report(lambda x: x + where(weight > 0, weight.sqrt(), 0), randn(2))


@pytest.mark.parametrize(
    "func", [Doubled.apply, lambda x: x * x.detach(), lambda x: where(x > 0, x.sqrt(), 0)], ids=["op", "cut", "NaN"]
)
def test_verdict_and_cause_come_before_the_tables(func):
    text = report(func, leaf([-1.0, 2.0]))
    assert text.startswith("gradcheck failed") and text.index("Likely cause") < text.index("analytic")


def test_importing_minigrad_does_not_load_the_checker():
    code = "import sys, minigrad; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "checker.probe" not in loaded and "profiler" not in loaded
