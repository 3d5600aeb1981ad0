"""Compiled functions give the plain values and gradients."""

import random
import warnings

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint
from tests.op_table import TABLE, results
from tests.tensors.test_random_programs import STEPS

pytestmark = pytest.mark.filterwarnings("error:compile")


def assert_close(actual, expected, tolerance=1e-12, note=""):
    assert len(actual) == len(expected), note
    for got, want in zip(actual, expected):
        assert (got is None) == (want is None), note
        if got is not None:
            assert (got.shape, got.dtype, got.requires_grad) == (want.shape, want.dtype, want.requires_grad), note
            np.testing.assert_allclose(got.cpu().double(), want.cpu().double(), tolerance, tolerance, err_msg=note)


def with_gradients(function):
    def both(*inputs):
        outputs, wanted = results(function(*inputs)), [x for x in inputs if x.requires_grad]
        terms = [(y * y.detach().cos()).sum() for y in outputs if y.requires_grad]
        return [*outputs, *(mg.autograd.grad(sum(terms), wanted, allow_unused=True) if terms else ())]

    return both


def depends_on_values(row):
    """Whether the shape of the row's result does."""
    return "mask" in row.name or row.name.startswith(("nonzero", "unique", "bincount", "one_hot"))


@pytest.mark.parametrize("row", TABLE, ids=lambda row: row.name)
def test_the_op_table(row, replays):
    def inputs(scale):
        return [(x.detach() * scale).requires_grad_() if x.requires_grad else x for x in row.tensors()]

    whole = mg.compile(with_gradients(row.function), fullgraph=True)
    forward = with_gradients(mg.compile(row.function, fullgraph=True))
    try:
        for compiled in (whole, forward):
            for scale in [1] * 5 + [0.875]:
                replays.clear()
                actual = compiled(*inputs(scale))
            assert replays
            assert_close(actual, with_gradients(row.function)(*inputs(scale)))
    except RuntimeError as error:  # the shape of the result depends on the data
        assert "reads a tensor's values" in str(error)
        assert depends_on_values(row)


def program(seed):
    choice = random.Random(seed)
    steps = [
        (choice.choice(STEPS), choice.randrange(n), choice.randrange(n + 2)) for n in range(3, 3 + choice.randint(2, 8))
    ]

    def run(a, b, c):
        values = [a * 1, b + 0, c]
        for step, first, second in steps:
            values.append(step(mg, values[first], [*values, a, b][second]))
        return sum((x * (index + 1)).sin().sum() for index, x in enumerate(values)), values[-1]

    return run


def outcome(function, seed, call, device="cpu"):
    """The results, the gradients, and the argument that may have been edited."""
    a, b, c = (mg.tensor(x, device=device) for x in np.random.default_rng([seed, call]).standard_normal((3, 3, 3)))
    loss, last = function(a.requires_grad_(), b.requires_grad_(), c)
    if a.grad is None:
        loss.backward()
    return loss, last, a.grad, b.grad, c


@pytest.mark.parametrize("inside", [True, False], ids=["whole step", "forward"])
def test_random_programs(inside, replays):
    assert check_random_programs(inside, replays, range(120)) > 50


def check_random_programs(inside, replays, seeds, device="cpu", mode=None):
    """Returns how many were replayed."""
    warnings.filterwarnings("ignore", "compile: .*an in-place edit that backward must follow")
    replayed = 0
    for seed in seeds:

        def function(*args, run=program(seed)):  # noqa: B008
            loss, last = run(*args)
            if inside:
                loss.backward()
            return loss, last

        try:
            expected = outcome(function, seed, 5)
        except RuntimeError:
            continue
        compiled, before = mg.compile(function, mode=mode), len(replays)
        for call in range(6):
            actual = outcome(compiled, seed, call, device)
        assert_close(actual, expected, note=f"seed {seed}")
        replayed += len(replays) > before
    return replayed


ELEMENTWISE = [
    lambda x, y: x * y,
    lambda x, y: (x + y).tanh(),
    lambda x, y: x.softmax(-1) - y,
    lambda x, y: x - y.mean(-1, keepdim=True),
    lambda x, y: x * y.sum(0),
    lambda x, y: x / (1 + y.square().mean()),
    lambda x, y: x * (y.square().sum(-1, keepdim=True) + 1).rsqrt(),
    lambda x, y: mg.where(x > y, x, y * 0.5),
    lambda x, y: F.dropout(x, 0.25),
    lambda x, y: x.flatten().sin().view(x.shape),
    lambda x, y: x.flip(0) + y[:1],
    lambda x, y: mg.cat([x[..., 1:], y[..., :1]], -1),
    lambda x, y: x.clone().mul_(y).add_(1),
    lambda x, y: x.transpose(0, -1).cos().transpose(0, -1) * y,
    lambda x, y: F.linear(x, y.reshape(-1, y.shape[-1])[:1].expand(y.shape[-1], -1), y.flatten()[: y.shape[-1]]).tanh(),
]


@pytest.mark.parametrize("shape", [(3, 5), (2, 3, 40), (300, 70), (20, 1), (1, 33)], ids=str)
def test_fusing_changes_nothing(shape, replays):
    check_fusing(shape, replays, range(4))


def check_fusing(shape, replays, seeds, device="cpu"):
    for seed in seeds:
        choice = random.Random(f"{seed} {shape}")
        steps = [(choice.choice(ELEMENTWISE), choice.choice([-2, -1]), choice.randrange(n)) for n in range(2, 9)]

        def function(*values, steps=steps):
            for step, first, second in steps:
                values += (step(values[first], values[second]),)
            return values[-1], values[4]

        compiled = mg.compile(with_gradients(function), fullgraph=True)
        for _ in range(4):
            inputs, state = [mg.randn(shape, dtype=mg.float64, requires_grad=True) for _ in "xy"], mg.get_rng_state()
            actual = compiled(*(x.detach().to(device).requires_grad_() for x in inputs))
        mg.set_rng_state(state)
        assert_close(actual, with_gradients(function)(*inputs), 1e-9, f"seed {seed}")
    assert len(replays) == len(seeds)


@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16], ids=str)
def test_a_fused_kernel_rounds_where_the_plain_ops_do(dtype):
    def function(x, y):
        return (x * y + x).tanh() * 3.3 - y

    compiled = mg.compile(function, fullgraph=True)
    for _ in range(4):
        x, y = mg.randn(2, 1000).to(dtype).clone().unbind()
        assert mg.equal(compiled(x, y), function(x, y))
    assert "5 ops in 1 launches" in str(mg.autograd.explain(compiled, x, y))


class Cube(mg.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale, ctx.square = scale, x * x
        return scale * x**3

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.scale * (2 * ctx.square + ctx.saved_tensors[0] ** 2), None


class Softsign(mg.ops.Functor):
    def forward(self, x):
        return x / (1 + x.abs())

    def use_out(self, out):
        return (1 - out.abs()) ** 2


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(11, 8), nn.BertLayer(8, 2, dropout=0.2)
        self.head, self.norm = nn.Linear(8, 11), nn.RMSNorm(8)
        self.head.weight = self.embedding.weight
        self.register_buffer("mean", mg.zeros(8))
        self.norm.register_full_backward_hook(lambda module, inputs, outputs: (inputs[0] * 0.5,))

    def forward(self, ids):
        x = self.embedding(ids) + mg.arange(ids.shape[1], device=ids.device)[:, None] * 0.1
        x = x + 0.01 * mg.randn(8, device=ids.device)
        gate = x.sigmoid()
        x = checkpoint(lambda x: self.layer(x) * gate, x)
        x.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1))
        return {"logits": self.head(Softsign()(Cube.apply(self.norm(x - self.mean), 0.5)))}


def plain(function):
    return function


def train(compile_step, compile_module, autocast=False, device="cpu"):
    mg.manual_seed(0)
    model = compile_module(Everything().to(device))
    optimizer = mg.optim.AdamW(model.parameters(), lr=0.01)
    schedule = mg.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    @compile_step
    def step(ids, other):
        optimizer.zero_grad()
        with mg.autocast(enabled=autocast):
            logits = model(ids)["logits"] + model(other)["logits"]  # twice before one backward
            loss = F.cross_entropy(logits.transpose(1, 2), ids)
        loss.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss, norm

    history = []
    for _ in range(7):
        history += step(mg.randint(11, (2, 5), device=device), mg.randint(11, (2, 5), device=device))
        schedule.step()
    return [*history, *model.state_dict().values(), *(p.grad for p in model.parameters()), mg.rand(1)]


@pytest.mark.parametrize("what", ["step", "module"])
@pytest.mark.parametrize("mode", ["llvm", "numpy", "autocast"])
def test_training(what, mode, replays):
    strict, autocast = mg.compile(fullgraph=True), mode == "autocast"
    with cpu_target("numpy" if mode == "numpy" else "llvm"):
        actual = train(strict, plain, autocast) if what == "step" else train(plain, strict, autocast)
        assert len(replays) >= (4 if what == "step" else 10)
        assert_close(actual, train(plain, plain, autocast), 1e-2 if autocast else 2e-5)


@pytest.mark.parametrize("inside", [True, False])
def test_second_derivatives(inside, replays):
    net = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1)).double()

    def penalty(net, x):
        (slope,) = mg.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        return mg.autograd.grad(slope.square().sum(), [x, *net.parameters()], allow_unused=True)

    compiled = (mg.compile(penalty, fullgraph=True), net) if inside else (penalty, mg.compile(net, fullgraph=True))
    for _ in range(5):
        x = mg.randn(4, 2, dtype=mg.float64)
        assert_close(compiled[0](compiled[1], x), penalty(net, x.detach()))
        assert x.requires_grad
    assert replays


def test_the_gradient_at_one_result_counts_what_others_made_of_it(replays):
    def function(x):
        hidden = x.tanh()
        return hidden, (hidden * x).sum(), x

    compiled = mg.compile(function, fullgraph=True)
    for _ in range(8):
        x = mg.randn(3, requires_grad=True)
        hidden, total, same = compiled(x)
        hidden.retain_grad()
        (total + hidden.sum()).backward()
        assert same is x
        assert_close([hidden.grad, x.grad], [x.detach() + 1, ((x + 1) * (1 - x.tanh() ** 2) + x.tanh()).detach()], 1e-6)
    assert len(replays) >= 8


def test_results_that_share_nothing_are_differentiated_apart(replays):
    compiled = mg.compile(lambda x, y: (x.exp().sum(), y.sin().sum()), fullgraph=True)
    for _ in range(5):
        x, y = mg.randn(3, requires_grad=True), mg.randn(3, requires_grad=True)
        for loss in compiled(x, y):
            loss.backward()
        assert_close([x.grad, y.grad], [x.detach().exp(), y.detach().cos()], 1e-6)
    assert replays


def test_results_that_are_views_can_be_edited(replays):
    def halves(x):
        y = x * x
        return y[:2], y[1:]

    def edited(function, x):
        first, second = function(x.requires_grad_())
        second.mul_(x[:2])
        return first, mg.autograd.grad(first.sum() + second.square().sum(), x)[0]

    compiled = mg.compile(halves, fullgraph=True)
    for _ in range(5):
        x = mg.randn(3, dtype=mg.float64)
        assert_close(edited(compiled, x), edited(halves, x.detach()))
    assert replays


def test_the_tapes_guards_hold(replays):
    layer = mg.compile(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    for _ in range(6):
        y = layer(mg.randn(2, 3, requires_grad=True)).sum()
        y.backward(retain_graph=True)
        y.backward()
    assert replays
    with pytest.raises(RuntimeError, match="second time"):
        y.backward()
    y = layer(mg.randn(2, 3, requires_grad=True))
    layer[0].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="in-place"):
        y.sum().backward()


def test_an_edit_inside_is_seen_by_an_older_graph(replays):
    x, w, double = mg.ones(2), mg.ones(2, requires_grad=True), mg.compile(lambda x: x.mul_(2))
    for _ in range(4):
        y = (x * w).sum()
        double(x)
    assert replays
    with pytest.raises(RuntimeError, match="in-place"):
        y.backward()


def test_earlier_results_are_never_overwritten(replays):
    compiled = mg.compile(lambda x: (x * 2, mg.tensor([1.0, 2.0]), (x + 1)[1:]))
    outputs = []
    for number in range(7):
        outputs.append(compiled(mg.full((20_000,), float(number))))
        outputs[-1][1].add_(number)
    assert len(replays) == 4
    for number, (doubled, constant, shifted) in enumerate(outputs):
        assert (doubled == 2 * number).all() and (shifted == number + 1).all()
        assert constant.tolist() == [1 + number, 2 + number]


def test_bad_ids_raise_and_change_nothing(replays):
    table = nn.Embedding(5, 3)
    optimizer = mg.optim.Adam(table.parameters())

    @mg.compile
    def step(ids, labels):
        optimizer.zero_grad()
        F.cross_entropy(table(ids), labels).backward()
        optimizer.step()

    good = mg.tensor([0, 2])
    for bad in ([mg.tensor([0, 5]), good.clone()], [good, mg.tensor([3, 0])]):
        for _ in range(4):
            step(good, good.clone())
        before, count, replayed = table.weight.detach().clone(), optimizer.state[table.weight]["step"], len(replays)
        with pytest.raises(IndexError, match="out of range"):
            step(*bad)
        assert len(replays) == replayed + 1
        assert mg.equal(table.weight, before) and optimizer.state[table.weight]["step"] == count
