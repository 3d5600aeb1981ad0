"""When a formula is traced again, and that it means what the plain code means."""

import dataclasses
import math
import random
import sys
import types

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, ops
from minigrad.nn import functional as F
from minigrad.ops.functors.tracing import Trace
from minigrad.utils.checkpoint import checkpoint
from tests.activation_table import ACTIVATIONS

SCALE, TABLE, settings = 2.0, {"scale": 2.0}, types.ModuleType("settings")


def leaf(*values):
    return mg.tensor(values, requires_grad=True)


@pytest.fixture
def traces(monkeypatch):
    """The names of the formulas that have been traced."""
    names, start = [], Trace.__init__
    monkeypatch.setattr(Trace, "__init__", lambda self, name, *a, **k: names.append(name) or start(self, name, *a, **k))
    return names


class Mixed(ops.Functor):
    order = 2

    def __init__(self):
        self.gain, self.shifts, self.inner = nn.Parameter(mg.tensor(0.5)), [1.0, 2.0], ops.EluFunctor(0.3)

    def polynomial(self, x):
        return sum(x**self.order + shift for shift in self.shifts)

    def forward(self, x):
        return mg.where(x > 0, self.polynomial(x), self.inner(x)) * F.softplus(self.gain) * math.sqrt(np.pi)


@dataclasses.dataclass
class Sloped(ops.Functor):
    slope: float = 0.5

    def forward(self, x):
        return x * self.slope


@mg.fuse
def scaled(x, by=2.0):
    return mg.tanh(x) * by


@pytest.mark.parametrize("formula", [Mixed(), Sloped(), scaled, *(each.functor for each in ACTIVATIONS)])
def test_a_formula_of_its_arguments_and_attributes_is_not_traced_again(formula, traces):
    if not type(formula).__module__.startswith("minigrad.ops"):
        formula(leaf(1.0, -2.0))  # a user's code runs once more, to learn what it reads
    formula(leaf(1.0, -2.0))
    traces.clear()
    formula(leaf(3.0, 4.0)).sum().backward()
    assert traces == []


def test_attributes_of_every_kind_stay_current(traces, monkeypatch):
    functor, x = Mixed(), mg.tensor([1.5, -2.0])
    changes = [
        lambda: functor.gain.data.fill_(2),
        lambda: setattr(functor, "gain", nn.Parameter(mg.tensor(-1.0))),
        lambda: setattr(functor, "gain", nn.Parameter(mg.tensor([1.0, 3.0]))),
        lambda: functor.shifts.append(7.0),
        lambda: setattr(functor.inner, "alpha", 0.9),
        lambda: monkeypatch.setattr(Mixed, "order", 3),
        lambda: monkeypatch.setattr(Mixed, "polynomial", lambda self, x: 5 * x),
        lambda: setattr(functor, "forward", lambda x: x * functor.gain),
    ]
    for change in changes:
        before = functor(x)
        change()
        got, want = functor(x), functor.forward(x)
        assert not mg.equal(got, before)
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-6)
        np.testing.assert_allclose(*(mg.autograd.grad(y.sum(), functor.gain)[0] for y in (got, want)), rtol=1e-6)


def helper(x):
    return x * SCALE


def test_globals_and_closures_stay_current(monkeypatch):
    closed, holder, array, tensor = 2.0, types.SimpleNamespace(scale=2.0), np.array([2.0]), mg.tensor(2.0)
    settings.scale = helper.scale = 2.0

    def imports(x):
        import tests.ops.functors.test_tracing as this

        return x * vars(sys.modules[__name__] if this else this)["SCALE"]

    functions = [
        *(lambda x: x * SCALE, lambda x: helper(x), lambda x: x * TABLE["scale"], lambda x: x * settings.scale),
        *(lambda x: x * closed, lambda x: x * holder.scale, lambda x: x * array[0], lambda x: x * tensor.item()),
        *(lambda x: x * globals()["SCALE"], lambda x: sum(x * SCALE for _ in range(1)), lambda x: x * helper.scale),
        *(mg.no_grad(lambda x: x * SCALE), lambda x, table=TABLE: x * table["scale"], imports),
    ]
    fused = [mg.fuse(function) for function in functions]
    for value in (2.0, 2.0, 3.0, -0.0, 0.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        monkeypatch.setitem(TABLE, "scale", value)
        closed = settings.scale = holder.scale = helper.scale = array[0] = value
        tensor.fill_(value)
        assert [each(mg.ones(1)).item() for each in fused] == [value] * len(fused)


def test_the_sign_of_a_zero_is_not_lost():
    assert [(1 / Sloped(zero)(mg.ones(1))).item() for zero in (0.0, -0.0)] == [math.inf, -math.inf]
    assert mg.fuse(lambda x: 1 / (x * 0.0) - 1 / (x * -0.0))(mg.ones(1)).item() == math.inf


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: x + mg.rand(64),
        lambda x: x + mg.rand(1).item(),
        lambda x: x + random.random(),
        lambda x: x + np.random.rand(),
    ],
)
def test_random_numbers_are_drawn_at_every_call(function):
    fused = mg.fuse(function)
    assert len({tuple(fused(mg.ones(64)).tolist()) for _ in range(4)}) == 4


def test_side_effects_happen_once_in_every_call(capsys):
    class Counting(ops.Functor):
        def __init__(self):
            self.calls, self.total = 0, mg.zeros(())

        def forward(self, x):
            self.calls += 1
            return x * self.calls

    counting, noisy = Counting(), mg.fuse(lambda x: print("called") or x)
    assert [counting(noisy(mg.ones(1))).item() for _ in range(3)] == [1, 2, 3]
    assert capsys.readouterr().out.count("called") == 3


def test_an_attribute_may_be_used_in_ways_that_no_kernel_can():
    class Polynomial(ops.Functor):
        def __init__(self):
            self.weights = nn.Parameter(mg.tensor([2.0, 3.0]))

        def forward(self, x):
            return self.weights[0] * x + self.weights[1].item()

    functor = Polynomial()
    for expected in (5, 10):
        y = functor(mg.ones(1))
        assert (y.item(), mg.autograd.grad(y, functor.weights)[0].tolist()) == (expected, [1, 0])
        functor.weights.data.mul_(2)


def edits_through_a_second_name(x):
    h = x * 2
    skip = h
    h *= 3
    return h + skip


def edits_with_methods(x):
    h = x.clone().add_(1, alpha=2)
    peak = h.detach().amax(-1, keepdim=True) * 1
    return F.relu(h.sub_(peak / 2).clamp_(-1, 5).masked_fill_(x > 1, 4), inplace=True)


@pytest.mark.parametrize(
    "function",
    [
        edits_through_a_second_name,
        edits_with_methods,
        lambda x, b: x + b if mg.is_tensor(b) else x,
        lambda x, b: x + b if isinstance(b, mg.Tensor) and not isinstance(x, nn.Parameter) else x,
        lambda x, b: x + b if isinstance(b, nn.Parameter) else x,
        lambda x, b: (x.detach() * 2, x * b),
        lambda x, b: x * b.detach(),
        lambda x, b: mg.ones_like(b) * x + (b > 0),
        lambda x: mg.where(x > 0, 2**24 + 1, 0),
        lambda x: (x * 1001).half().float() - x * 1001,
        lambda x: (x * 1e9).long() * 3_000_001 % 7 + x,
        lambda x: ((x * 50).to(mg.int8) * 5) // 2 * x,
        lambda x: ((x > 0).to(mg.uint8) - 1) * x,
        lambda x: ((x * 10).long() & 6) * x,
        lambda x: x.clamp(math.nan, 1),
        lambda x: (x == 0.3) * x.double(),
        lambda x: F.softplus(x.sum(-1)).unsqueeze(-1) * x,
        lambda x: x * mg.is_grad_enabled(),
    ],
)
@pytest.mark.parametrize("recording", [True, False])
def test_fuse_means_what_the_plain_function_means(function, recording, target):
    def run(function):
        inputs = [leaf([1.0, -2.2, 0.3], [0.7, 2.5, -0.1]), nn.Parameter(mg.tensor([1.0, -3.0, 2.0]))][:count]
        with mg.set_grad_enabled(recording):
            outputs = function(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for y in outputs:
            if y.requires_grad:
                y.sum().backward(retain_graph=True)
        return [(y.dtype, y.requires_grad) for y in outputs], [*outputs, *(x.grad for x in inputs)]

    count = function.__code__.co_argcount
    (kinds, got), (expected_kinds, expected) = run(mg.fuse(function)), run(function)
    assert kinds == expected_kinds and [x is None for x in got] == [x is None for x in expected]
    for ours, theirs in zip(got, expected):
        if ours is not None:
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-6 * ours.is_floating_point())


def test_the_values_of_some_of_those():
    one = mg.ones(1)
    assert mg.fuse(edits_through_a_second_name)(one).item() == 12
    assert mg.fuse(lambda x: mg.where(x > 0, 2**24 + 1, 0))(one).item() == 16777217
    assert [mg.fuse(lambda a, b: a * (2 if a is b else 3))(one, other).item() for other in (one, one + 0)] == [2, 3]


def edits_an_alias(x):
    h = x * 2
    alias = h.detach()
    h += 1
    return alias


def edits_unrecorded(x):
    h = x * 2
    with mg.no_grad():
        h *= 3
    return h


def edits_what_it_has_read(x, buffer=mg.ones(2, 2)):  # noqa: B008
    y = x * buffer
    buffer += 1
    return y


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (edits_an_alias, "edited in place since"),
        (edits_unrecorded, "under no_grad"),
        (edits_what_it_has_read, "edit of a tensor that the formula reads"),
        (lambda x: x.detach().mul_(2), "of an input"),
        (lambda x: mg.zeros(2, 2).add_(x), "captured tensor"),
        (lambda x: x.sum(-1).softmax(-1), "not the last at first"),
        (lambda x: x * x.requires_grad, "requires_grad"),
        (lambda x: x * (x.grad is None), r"\.grad"),
        (lambda x: 2.0, "type float"),
    ],
)
def test_or_it_raises(function, message):
    with pytest.raises(TypeError, match=message):
        mg.fuse(function)(leaf([1.0, 2.0], [3.0, 4.0]))


def test_a_stand_in_that_outlives_its_call_is_refused():
    stash = []
    mg.fuse(lambda x: stash.append(x) or x)(mg.ones(1))
    for use in (lambda: stash[0] + 1, lambda: mg.fuse(lambda x: x + stash[0])(mg.ones(1))):
        with pytest.raises(TypeError, match="left over"):
            use()


class Square(ops.Functor):
    def forward(self, x):
        return x * x

    def use_x(self, x):
        return 2 * x

    def use_out(self, out):
        return 2 * out.sqrt()


def slope_at_three(functor):
    return mg.autograd.grad(functor(x := leaf(3.0)), x)[0].item()


def test_a_subclass_runs_only_a_gradient_that_was_written_for_it():
    class Cube(Square):
        def forward(self, x):
            return x * x * x

    class Damped(Square):
        def use_x(self, x):
            return super().use_x(x) / 4

    class Through(ops.Functor):
        def use_x(self, x):
            return 1

    class Rounded(Through):
        def forward(self, x):
            return x.round()

    class Renamed(Square):
        pass

    assert [slope_at_three(cls()) for cls in (Cube, Damped, Rounded, Renamed)] == [27, 1.5, 1, 6]
    assert [cls().forms() for cls in (Cube, Damped, Renamed)] == [(), ("x",), ("x", "out")]
    assert Cube().use_x(mg.tensor(3.0)).item() == 27


def test_one_partial_derivative_can_be_replaced():
    class Frozen(ops.GluFunctor):
        def dx(self, x, y):
            return 0

    x, y = leaf(2.0), leaf(0.0)
    assert [g.item() for g in mg.autograd.grad(Frozen()(x, y), (x, y))] == [0, 0.5]
    assert ops.PowFunctor().dy(x, 3).item() == pytest.approx(8 * math.log(2))


def test_checkpoint_refuses_a_function_that_computes_something_else_the_second_time():
    mean, state = mg.ones(1), {"factor": 2, "weight": mg.ones(2)}

    def normalised(x):
        y = x / (mean * 1)
        mean.add_(1)
        return y

    functions = [normalised, lambda x: (x * state["factor"]).square(), lambda x: x * state["weight"]]
    losses = [checkpoint(function, leaf(1.0)).sum() for function in functions]
    state.update(factor=7, weight=mg.tensor([0.0, 2.0]))
    for loss in losses:
        with pytest.raises(RuntimeError, match="the same both times"):
            loss.backward()


def test_checkpoint_allows_an_update_that_the_result_does_not_read():
    total, x = mg.zeros(()), leaf(2.0)
    checkpoint(lambda x: (total.add_(x.detach().sum()), x * x)[1], x).backward()
    assert x.grad.item() == 4
