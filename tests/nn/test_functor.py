"""Functors with parameters, and formulas that take views."""

import copy
import pickle

import pytest

import minigrad as mg
from minigrad import func, nn, ops
from minigrad.autograd import grad, gradcheck, gradgradcheck
from minigrad.engine.mode import Observer, observing
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint


class Snake(nn.Functor):
    def __init__(self, width):
        super().__init__()
        self.alpha = nn.Parameter(mg.linspace(0.5, 1.5, width))
        self.register_buffer("gain", mg.tensor(2.0))

    def forward(self, x):
        return self.gain * x + (self.alpha * x).sin() ** 2 / self.alpha

    def use_x(self, x):
        return self.gain + (2 * self.alpha * x).sin()


class Polynomial(nn.Functor):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(mg.tensor([0.3, -0.7, 0.2]))

    def forward(self, x):
        return sum(w * x ** (power + 1) for power, w in enumerate(self.weight))

    def use_x(self, x):
        return self.weight[0] + 2 * self.weight[1] * x + 3 * self.weight[2] * x * x


class Straight(nn.Functor):
    def forward(self, x):
        return x.round()

    def use_x(self, x):
        return 1.0


class Launches(Observer):
    def __init__(self):
        self.names = []

    def launching(self, op):
        self.names.append(op.name)


def test_it_is_one_kernel_each_way_and_is_not_traced_again(monkeypatch):
    snake, x = Snake(4), mg.randn(3, 4, requires_grad=True)
    for _ in range(3):
        snake(x)
    monkeypatch.setattr(ops.Functor, "_trace", None)
    with observing(launches := Launches()):
        grad(snake(x), [x, snake.alpha], x.detach())
    assert launches.names == ["Snake", "Snake backward"]


@pytest.mark.parametrize("make", [lambda: Snake(4), Polynomial])
def test_its_gradients(make, target):
    assert gradcheck(make())
    assert gradgradcheck(make(), mg.randn(2, 4, requires_grad=True))


def test_it_is_an_ordinary_module():
    snake, x, seen = Snake(4), mg.randn(3, 4, requires_grad=True), []
    assert list(snake.state_dict()) == ["alpha", "gain"] and repr(snake) == "Snake()"
    expected = snake.forward(x)
    for twin in copy.deepcopy(snake), pickle.loads(pickle.dumps(snake)), snake:
        assert mg.allclose(twin(x), expected, atol=1e-6)
    assert mg.allclose(func.functional_call(snake, {"gain": mg.tensor(3.0)}, x), expected + x, atol=1e-5)
    snake.register_forward_hook(lambda module, args, output: output * 2)
    snake.register_full_backward_hook(lambda module, inputs, outputs: seen.append(inputs[0]))
    snake(x).sum().backward()
    assert mg.allclose(seen[0], 2 * snake.use_x(x), atol=1e-5)
    assert snake.double()(x).dtype == mg.float64


@pytest.mark.parametrize("wrap", [lambda f: f, mg.compile, mg.vmap, mg.fuse, lambda f: mg.compile(nn.Sequential(f))])
def test_its_gradient_form_is_used(wrap):
    function, x = wrap(Straight()), mg.randn(3, requires_grad=True)
    assert [grad(function(x).sum(), x)[0].tolist() for _ in range(6)] == [[1, 1, 1]] * 6


def test_it_trains_as_an_activation_in_a_compiled_step(replays):
    def train(compiled):
        mg.manual_seed(0)
        model, x = nn.BertMLP(4, activation=Polynomial()), mg.randn(5, 4)
        optimizer = mg.optim.SGD(model.parameters(), lr=1.0)

        @mg.compile(fullgraph=True, disable=not compiled)
        def step():
            optimizer.zero_grad()
            (model(x) * x.flip(1)).sum().backward()
            optimizer.step()

        for _ in range(6):
            step()
        return model.state_dict()["activation.weight"]

    eager = train(False)
    assert mg.allclose(train(True), eager, rtol=1e-2) and not mg.allclose(eager, Polynomial().weight) and replays


class Mixed(Polynomial):
    def forward(self, x, gate=1.0):
        return x * gate * self.weight.softmax(0)[0]


@pytest.mark.parametrize("make", [Polynomial, Mixed, lambda: Snake(7)])
def test_it_runs_under_checkpoint_from_the_first_call(make):
    layer, x = make(), mg.randn(7, requires_grad=True)
    grads = [grad(checkpoint(layer, x).sum(), layer.parameters())[0] for _ in range(4)]
    assert all(mg.allclose(each, grad(layer.forward(x).sum(), layer.parameters())[0], atol=1e-4) for each in grads)


def test_inputs_by_keyword():
    layer, x = Mixed(), mg.randn(3)
    assert mg.allclose(layer(x, gate=x), layer(x) * x)


class Scaled(ops.Functor):
    def __init__(self, held):
        self.held = held


@pytest.mark.parametrize("hold", [lambda p: p, lambda p: [p], Scaled, lambda p: nn.ParameterList([p])])
def test_a_parameter_of_a_plain_functor_must_belong_to_the_model(hold):
    model, slope = nn.Sequential(nn.Linear(1, 1)), nn.Parameter(mg.ones(1))
    model[0].activation = Scaled(hold(slope))
    with pytest.raises(TypeError, match=r"Linear\.activation holds a Parameter .* nn\.Functor"):
        mg.optim.SGD(model.parameters(), lr=1)
    model.slope = slope
    assert len(list(model.parameters())) == 3


@pytest.mark.parametrize(
    ("bases", "members", "message"),
    [
        ((ops.Functor,), {"backward": lambda self, g: g}, "defines backward, which a functor would never call"),
        ((nn.Functor,), {"jvp": lambda self, g: g}, "defines jvp"),
        ((nn.Module, ops.Functor), {}, r"subclass nn\.Functor"),
        ((ops.Functor, nn.Module), {}, r"subclass nn\.Functor"),
        ((ops.Functor,), {"dx": lambda self, x, y: y}, "takes two inputs, not 1"),
        ((ops.Functor,), {"use_x": lambda self, x: x, "forward": lambda self, x: (x, x)}, "several results"),
        ((ops.Functor,), {"use_x": lambda self, x: x, "forward": lambda self, x: x * x[0]}, "a view of its input"),
        ((ops.Functor,), {"saves": "out"}, "has no use_out"),
    ],
)
def test_what_would_be_ignored_is_refused(bases, members, message):
    with pytest.raises((TypeError, NotImplementedError), match=message):
        type("Mine", bases, {"forward": lambda self, x: x * 2} | members)()(mg.ones(2))


def test_a_form_that_is_set_on_the_object_is_used():
    functor, x = Straight(), mg.ones(1, requires_grad=True)
    functor.use_x = lambda x: 5.0
    assert grad(functor(x), x)[0].item() == 5


def gated(x, w):
    a, b = x.chunk(2, -1)
    return F.silu(a) * b * w[:3]


VIEWS = [
    gated,
    lambda x, w: gated(x.double().tanh() * w[0], F.softplus(w)).float(),
    lambda x, w: x * w[0] + x**2 * w[-1] + w[0],
    lambda x, w: x[:, ::2] * x[:, 1::2].detach() - x.detach()[1, :3],
    lambda x, w: x.view(4, 2, 3) * w.view(2, 3),
    lambda x, w: (x.t().reshape(4, 6) * w).softmax(-1),
    lambda x, w: x.unsqueeze(-1) * w[None, :2] + w.select(0, 3),
    lambda x, w: sum(a * b for a, b in zip(x.unbind(), w)),
    lambda x, w: (x[..., 1:] - x[..., :-1]).square().sum(-1),
    lambda x, w: Polynomial()(x[0]) * w.expand_as(x)[1],
]


@pytest.mark.parametrize("formula", VIEWS)
def test_a_formula_may_take_views(formula, target):
    x, w = mg.randn(2, 4, 6, requires_grad=True), mg.randn(6, requires_grad=True)

    def results(function):
        y = function(x[0], w) + mg.vmap(function, (0, None))(x, w)
        first = grad(y.sin().sum(), [x, w], create_graph=True, materialize_grads=True)
        return [y, *first, *grad(sum(g.square().sum() for g in first), [x, w], materialize_grads=True)]

    for _ in range(2):  # the later calls use the cached trace
        for got, expected in zip(results(mg.fuse(formula)), results(formula)):
            assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("formula", VIEWS[:3])
def test_the_checker_takes_a_formula_with_views(formula):
    assert gradcheck(mg.fuse(formula), (mg.randn(2, 6, requires_grad=True), mg.randn(6, requires_grad=True)))


def test_views_of_a_captured_tensor():
    w, x = mg.tensor([2.0, 3.0], requires_grad=True), mg.ones(2)
    function = mg.fuse(lambda x: x * w[1])
    assert [grad(function(x).sum(), w)[0].tolist() for _ in range(4)] == [[0, 2]] * 4


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda x: x.softmax(0)[0], "take views of the inputs and parameters first"),
        (lambda x: F.dropout(x)[0], "a view .* dropout"),
        (lambda x: x[0].mul_(2), "of an input or captured tensor"),
        (lambda x: x[x.long()], "index by a tensor outside"),
    ],
)
def test_views_that_are_refused(formula, message):
    with pytest.raises(TypeError, match=message):
        mg.fuse(formula)(mg.ones(2))
