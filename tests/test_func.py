"""`vmap` against a loop, `jvp` against finite differences, and nested transforms against torch.func."""

import itertools
import random

import numpy as np
import pytest

import minigrad as mg
from minigrad import func, nn
from minigrad.autograd import functional
from minigrad.engine.trees import leaves
from minigrad.nn import functional as F
from minigrad.ops.batching import rules as batch_rules
from minigrad.utils.checkpoint import checkpoint
from tests.compiler.test_values import Cube, Softsign, assert_close, depends_on_values
from tests.op_table import TABLE, results

DIFFERENTIABLE = [row for row in TABLE if any(x.requires_grad for x in results(row.function(*row.tensors())))]
every_row = pytest.mark.parametrize("row", DIFFERENTIABLE, ids=lambda row: row.name)


def gradients(outputs, inputs):
    terms = [(y * y.detach().cos()).sum() for y in outputs if y.requires_grad]
    return mg.autograd.grad(sum(terms), [x for x in inputs if x.requires_grad], materialize_grads=True)


def check_vmap(row, device="cpu"):
    """All inputs mapped, and then each alone; the gradients come from the tape around it."""
    examples = row.tensors(device=device)
    count = len(examples)
    for mapped in dict.fromkeys([tuple(range(count)), *((index,) for index in range(count))]):
        inputs = [
            mg.stack([x.detach(), x.detach() * 0.875 if x.requires_grad else x]).requires_grad_(x.requires_grad)
            if index in mapped
            else x
            for index, x in enumerate(examples)
        ]
        rows = [results(row.function(*(x[i] if at in mapped else x for at, x in enumerate(inputs)))) for i in (0, 1)]
        expected = [mg.stack(column) for column in zip(*rows)]
        dims = tuple(0 if index in mapped else None for index in range(count))
        try:
            actual = results(func.vmap(row.function, dims, randomness="same")(*inputs))
        except RuntimeError as error:
            edits_shared = "in-place" in str(error) and len(mapped) < count
            assert edits_shared or ("reads a batched tensor" in str(error) and depends_on_values(row)), error
            continue
        got, want = ([x.cpu() for x in (*ys, *gradients(ys, inputs))] for ys in (actual, expected))
        assert_close(got, want, 1e-6 if any(y.dtype == mg.float32 for y in got) else 1e-11, f"mapped {mapped}")


def check_jvp(row, device="cpu"):
    inputs = row.tensors(device=device)
    places = [index for index, x in enumerate(inputs) if x.requires_grad]
    primals = tuple(inputs[index].detach() for index in places)
    tangents = tuple(mg.randn_like(x) for x in primals)

    def function(*xs):
        given = dict(zip(places, xs))
        return [
            y for y in results(row.function(*(given.get(i, x) for i, x in enumerate(inputs)))) if y.dtype == mg.float64
        ]

    ahead, behind = (function(*(x + step * t for x, t in zip(primals, tangents))) for step in (1e-6, -1e-6))
    expected = [((a - b) / 2e-6).cpu() for a, b in zip(ahead, behind)]
    assert_close([y.cpu() for y in func.jvp(function, primals, tangents)[1]], expected, 1e-6)


@every_row
def test_vmap_is_a_loop(row, target):
    check_vmap(row)


@every_row
def test_jvp_is_the_finite_difference(row, target):
    check_jvp(row)


def standardised(x):
    """PyTorch's own layer_norm has a third derivative that disagrees with finite differences."""
    return (x - x.mean()) * (x.var(correction=0) + 1e-5).rsqrt()


def program(lib, choice):
    """A random function from a vector of 3 to one of 3, under two or three random transforms."""
    F, weight = lib.nn.functional, lib.tensor(np.random.default_rng(0).standard_normal((3, 3)), requires_grad=True)
    steps = choice.choices(
        [
            lambda x: F.linear(x, weight, weight[0]).tanh(),
            lambda x: F.gelu(x) * x.flip(0),
            lambda x: (F.layer_norm(x, (3,)) if lib is mg else standardised(x)) * weight[1] + x,
            lambda x: x.softmax(0) * x.sum(),
            lambda x: lib.cat([x[1:].sin(), x[:1] ** 2]),
            lambda x: (x[:, None] * x @ weight).cumsum(1)[[2, 0, 2], 1],
            lambda x: x * F.cross_entropy(x * weight, lib.tensor([2, 0, 1])),
            lambda x: (x * 1).mul_(x.cos()) if lib is mg else x * x.cos(),  # which PyTorch refuses
        ],
        k=2,
    )
    wrappers = [
        lambda f: lib.func.grad(lambda x: f(x).sin().sum()),
        lambda f: lambda x: lib.func.jvp(f, (x,), (x.cos(),))[1],
        lambda f: lambda x: lib.func.vjp(f, x)[1](x.sin())[0],
        lambda f: lambda x: lib.func.vmap(f, 1, 1)(x[:, None] * weight[:, :2]).square().sum(1),
        lambda f: lambda x: lib.func.vmap(lambda w: f(x) * f(w))(weight).sum(0),
        lambda f: lambda x: lib.func.jacrev(f)(x) @ x,
        lambda f: lambda x: x @ lib.func.jacfwd(f)(x),
        lambda f: lambda x: lib.func.hessian(lambda x: f(x).sum())(x)[1],
    ]
    function = lambda x: steps[1](steps[0](x))  # noqa: E731
    for wrap in choice.choices(wrappers, k=2):
        function = wrap(function)
    return function, weight


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:There is a performance drop")
def test_nested_transforms_match_pytorch(torch):
    for seed in range(40):

        def run(lib, seed=seed):
            function, weight = program(lib, random.Random(seed))
            x = lib.tensor([0.3, -0.8, 0.5], dtype=lib.float64, requires_grad=True)
            y = function(x)
            return [y.detach(), *lib.autograd.grad(y.sum() + (x @ weight).sum(), [x, weight])]

        for got, want in zip(run(mg), run(torch)):
            np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-7, atol=1e-8, err_msg=f"seed {seed}")


@pytest.fixture
def no_loops(monkeypatch):
    monkeypatch.setattr(batch_rules, "loop", lambda op, call: pytest.fail(f"{op.name} has no batching rule"))


@pytest.mark.parametrize("compiled", [False, True])
def test_per_sample_gradients_of_bert(compiled, no_loops, replays):
    sizes = {
        "vocab_size": 20,
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    model = mg.models.BertForSequenceClassification(mg.models.BertConfig(**sizes)).eval()
    parameters = {name: p.detach() for name, p in model.named_parameters()}

    def loss(parameters, ids, mask, label):
        inputs = {"attention_mask": mask[None], "labels": label[None]}
        return func.functional_call(model, parameters, ids[None], inputs).loss

    per_sample = mg.compile(func.vmap(func.grad(loss), (None, 0, 0, 0)), fullgraph=True, disable=not compiled)
    for _ in range(4):
        batch = mg.randint(20, (3, 5)), (mg.arange(5) < mg.tensor([[5], [2], [4]])).long(), mg.randint(2, (3,))
        actual = per_sample(parameters, *batch)
    assert bool(replays) == compiled
    for index, example in enumerate(zip(*batch)):
        expected = mg.autograd.grad(loss(dict(model.named_parameters()), *example), model.parameters())
        assert_close([grad[index] for grad in actual.values()], expected, 1e-5)


def test_custom_layers_need_no_rule():
    weight, x = mg.randn(3, dtype=mg.float64, requires_grad=True), mg.randn(4, 3, dtype=mg.float64, requires_grad=True)

    class Scale(mg.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            assert grad.shape == (3,)
            return 2 * grad * ctx.saved_tensors[1], grad * ctx.saved_tensors[0]

    class Cube(mg.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.save_for_backward(x)
            ctx.scale, ctx.signs = scale, x.sign()
            return scale * x.abs() ** 3

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.scale * 3 * ctx.signs * ctx.saved_tensors[0] ** 2, None

    def function(x):
        hidden = checkpoint(lambda x: Softsign()(Cube.apply(x, 0.5)), x)
        return mg.fuse(lambda a, b: (a * b).sum(-1))(Scale.apply(hidden, weight), x)

    for transform in (lambda f: f, func.grad):
        actual, expected = func.vmap(transform(function))(x), mg.stack([transform(function)(row) for row in x])
        assert_close([actual, *gradients([actual], [x, weight])], [expected, *gradients([expected], [x, weight])])


def test_a_function_written_in_numpy_loops():
    class Scale(mg.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return mg.tensor(x.detach().numpy() * weight.detach().numpy())

        @staticmethod
        def backward(ctx, grad):
            return [mg.tensor(grad.numpy() * x.detach().numpy()) for x in ctx.saved_tensors[::-1]]

    x, weight = mg.randn(2, 4, 3, requires_grad=True), mg.randn(3, requires_grad=True)

    def everything(f):
        y = func.vmap(func.vmap(lambda x: f(x, weight)))(x)
        per_sample = func.vmap(func.grad(lambda weight, x: f(x, weight).sin().sum()), (None, 0))(
            weight.detach(), x[0].detach()
        )
        return [y, *gradients([y], [x, weight]), per_sample, func.jacrev(f)(x[0, 0].detach(), weight.detach())]

    assert_close(everything(Scale.apply), everything(mg.mul), 1e-5)


def test_an_op_without_a_rule_loops():
    class Roll(mg.engine.op.Op):
        def infer(self, x):
            return x.like()

        def run(self, backend, out, x):
            out[...] = np.roll(x, 1)

    assert func.vmap(Roll())(mg.arange(6).view(2, 3)).tolist() == [[2, 0, 1], [5, 3, 4]]


def test_containers_axes_and_chunks():
    x, y = mg.randn(2, 5, 3), mg.randn(5)

    def function(pair, scale, *, shift):
        return {"sum": pair["x"].sum(0) * pair["y"][0] * scale + shift, "same": (mg.ones(2), "text")}

    for chunk_size in (None, 2, 9):
        mapped = func.vmap(function, ({"y": 0, "x": -2}, None), {"sum": 1, "same": None}, chunk_size=chunk_size)
        result = mapped({"x": x, "y": [y]}, 2.0, shift=1)
        assert_close([result["sum"]], [(x.sum(0) * y[:, None] * 2 + 1).T], 1e-6)
        assert result["same"][0].shape == (2,) and result["same"][1] == "text"


def test_indices_and_dtypes_of_each_example():
    x, labels, scale = mg.randn(4, 3), mg.tensor([2, 0, 1, 2]), mg.rand(4, dtype=mg.float64)

    def function(x, label, scale):
        marked = x.new_zeros(3)
        marked[label] = x[label]
        return x * scale + marked + mg.zeros(3).scatter(0, label[None], 1.0) + mg.zeros_like(x).add_(x)

    assert_close([func.vmap(function)(x, labels, scale)], [mg.stack([*map(function, x, labels, scale)])], 1e-6)


SAMPLERS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout of what is shared": lambda x: F.dropout(mg.ones(8, 8), 0.5) * x,
    "randn": lambda x: x * mg.randn(8, 8),
    "rand_like": lambda x: x * mg.rand_like(x),
    "randperm": lambda x: x * mg.randperm(8),
    "attention": lambda x: F.scaled_dot_product_attention(mg.eye(8), mg.eye(8), x * mg.eye(8), dropout_p=0.5),
}


@pytest.mark.parametrize("name", SAMPLERS)
@pytest.mark.parametrize("randomness", ["same", "different"])
def test_randomness(name, randomness):
    x, function = mg.ones(4, 8, 8, requires_grad=True), SAMPLERS[name]
    with pytest.raises(RuntimeError, match=r"test_func.py:\d+ draws random numbers"):
        func.vmap(function)(x)
    y = func.vmap(function, randomness=randomness, chunk_size=3)(x)
    for a, b in itertools.combinations(y, 2):
        assert mg.equal(a, b) == (randomness == "same")
    # Each is linear, so its gradient tells whether backward made the same masks.
    np.testing.assert_allclose(
        mg.autograd.grad(y.sum(), x)[0].sum((1, 2)), y.detach().sum((1, 2)), rtol=1e-5, atol=1e-5
    )
    slopes, values = func.vmap(func.grad_and_value(lambda x: function(x).sum()), randomness=randomness)(x.detach())
    np.testing.assert_allclose(slopes.sum((1, 2)), values, rtol=1e-5, atol=1e-5)


def test_a_jacobian_has_one_dropout_mask():
    jacobian, y = func.jacrev(lambda x: (y := F.dropout(x, 0.5), y), has_aux=True)(mg.ones(20))
    assert mg.equal(jacobian, mg.eye(20) * y)


def test_refusals():
    x, total = mg.ones(2, 3), mg.zeros(3)
    for function, message in [
        (lambda x: x if x.sum() > 0 else -x, r"test_func.py:\d+ reads a batched tensor"),
        (lambda x: total.add_(x), "in-place add"),
        (lambda x: (x * mg.ones(3, requires_grad=True)).sum().backward(), "use func.grad"),
        (lambda x: 1.0, "must return tensors"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            func.vmap(function)(x)
    with pytest.raises(ValueError, match=r"one length.*\[2, 3\]"):
        func.vmap(mg.add)(x, x.T)
    with pytest.raises(ValueError, match="in_dims is"):
        func.vmap(mg.add, (0,))(x, x)
    with pytest.raises(ValueError, match="differs between"):
        func.vmap(mg.exp, out_dims=None)(x)
    with pytest.raises(ValueError, match=r"0-d tensor, not shape \(2, 3\)"):
        func.grad(mg.exp)(x)
    with pytest.raises(TypeError, match="int64"):
        func.grad(mg.sum)(x.long())
    with pytest.raises(RuntimeError, match="in-place"):
        func.vmap(lambda x: x)(mg.ones(2, 3, requires_grad=True) * 1).mul_(2)


def test_a_backward_that_the_tape_cannot_follow_has_no_jvp():
    class Double(mg.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: mg.tensor(grad.detach().numpy() * 2))

    with pytest.raises(RuntimeError, match=r"Double\.backward uses a value that the tape did not record"):
        func.jvp(lambda x: Double.apply(x) + x, (mg.ones(2),), (mg.ones(2),))


def test_a_backward_that_is_not_linear_has_no_jvp():
    class Clip(mg.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, grad: grad.clamp(-0.1, 0.1))

    with pytest.raises(RuntimeError, match="Clip is not linear"):
        func.jvp(Clip.apply, (mg.ones(2),), (mg.ones(2),))


def test_a_module_finds_the_tensors_that_replace_its_parameters():
    class Penalty(nn.Linear):
        def forward(self):
            return sum(p.square().sum() for p in self.parameters())

    given = {"weight": mg.ones(1, 1), "bias": mg.full((1,), 3.0)}
    grads = func.grad(lambda given: func.functional_call(Penalty(1, 1), given))(given)
    assert (grads["weight"].item(), grads["bias"].item()) == (2, 6)


def test_results_are_on_the_tape_only_where_it_needs_them():
    weight, x = mg.ones(2, requires_grad=True), mg.ones(2)
    assert not any(y.requires_grad for y in func.grad_and_value(lambda x: x.square().sum())(x))
    assert all(y.requires_grad for y in func.grad_and_value(lambda x: (x * weight).square().sum())(x))
    assert not func.grad(lambda w: func.grad(lambda x: (x * w).square().sum())(x).sum())(x).requires_grad
    with mg.no_grad():
        slope = func.grad(lambda x: (x * weight).square().sum())(weight)
    assert slope.tolist() == [2, 2] and not slope.requires_grad and weight.grad is None


def test_an_ensemble():
    models, x = [nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(3)], mg.randn(5, 3)
    parameters, buffers = func.stack_module_state(models)
    y = func.vmap(lambda *state: func.functional_call(models[0], state, x, strict=True))(parameters, buffers)
    y.square().sum().backward()
    for index, model in enumerate(models):
        (expected := model(x)).square().sum().backward()
        assert_close([y[index], parameters["0.weight"].grad[index]], [expected, model[0].weight.grad], 1e-4)
        assert_close([buffers["1.running_mean"][index]], [model[1].running_mean], 1e-6)
    with pytest.raises(ValueError, match="'weigth'"):
        func.functional_call(models[0], {"weigth": x}, x)


def test_tied_weights_are_replaced_together():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    own = model[1].weight = model[0].weight
    assert func.functional_call(model, {"0.weight": mg.full((1, 1), 3.0)}, mg.ones(1)).item() == 9
    assert model[0].weight is model[1].weight is own


@pytest.mark.parametrize("create_graph", [False, True])
def test_autograd_functional_matches_pytorch(create_graph, torch):
    def run(lib, functional):
        x, y = (lib.tensor(values, dtype=lib.float64, requires_grad=True) for values in ([0.5, -1.0], [2.0, 0.25]))
        pair, scalar, v = lambda x, y: (x * y.sin(), x.exp()), lambda x, y: (x * y.sin()).square().sum(), (y * 2, x + 1)
        return leaves([
            functional.vjp(pair, (x, y), v, create_graph),
            functional.jvp(pair, (x, y), v, create_graph),
            functional.hvp(scalar, (x, y), v, create_graph),
            functional.vjp(lambda x: x.square().sum(), x, create_graph=create_graph),
            functional.jacobian(pair, (x, y), create_graph, vectorize=True)[0],
            functional.hessian(scalar, (x, y), create_graph, vectorize=True),
            lib.autograd.grad(x * y.sin(), [x, y], lib.stack(v), create_graph=create_graph, is_grads_batched=True),
        ])  # fmt: skip

    for got, want in zip(run(mg, functional), run(torch, torch.autograd.functional), strict=True):
        assert got.requires_grad == want.requires_grad
        np.testing.assert_allclose(got.detach().numpy(), want.detach().numpy(), atol=1e-12)


@pytest.mark.parametrize("inside", [True, False])
def test_transforms_under_compile(inside, replays):
    layer = nn.Linear(3, 3).double()

    def function(x):
        y = func.vmap(func.jacfwd(lambda x: F.dropout(Cube.apply(layer(x), 0.5), 0.3)), randomness="different")(x)
        return [y, *gradients([y], layer.parameters())] if inside else [y]

    compiled = mg.compile(function, fullgraph=True)
    for _ in range(8):
        x, state = mg.randn(4, 3, dtype=mg.float64), mg.get_rng_state()
        actual = compiled(x)
        mg.set_rng_state(state)
        expected = function(x)
        if not inside:
            actual, expected = ([*each, *gradients(each, layer.parameters())] for each in (actual, expected))
        assert_close(actual, expected)
    assert len(replays) >= 5


def test_the_backward_of_a_replayed_vmap_reads_that_calls_values(replays):
    function = mg.compile(mg.vmap(lambda x: (x.sin() * x).sin()), fullgraph=True)
    for _ in range(6):
        x = mg.randn(3, 4, dtype=mg.float64, requires_grad=True)
        expected = (x.sin() * x).cos() * (x.cos() * x + x.sin())
        np.testing.assert_allclose(mg.autograd.grad(function(x).sum(), x)[0].numpy(), expected.detach().numpy())
    assert replays
