"""`scan` gives what the Python loop gives."""

import collections
import random
import re
import warnings

import pytest

import minigrad as mg
from minigrad import nn, scan
from minigrad.compiler.loops.op import Scan
from minigrad.engine.trees import leaves, map_leaves, rebuilt
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint
from tests.compiler.test_values import assert_close

pytestmark = pytest.mark.filterwarnings("error:(scan|compile)")


def loop(step, carry, xs, dim=0, reverse=False):
    length, ys = leaves(xs)[0].shape[dim], {}
    for t in range(length)[:: -1 if reverse else 1]:
        carry, ys[t] = step(carry, map_leaves(lambda x: x.select(dim, t), xs))  # noqa: B023
    columns = zip(*(leaves(ys[t]) for t in range(length)))
    return carry, rebuilt(ys[0], [None if each[0] is None else mg.stack(each, dim) for each in columns])


@pytest.fixture
def scans(monkeypatch):
    """A list that grows with each native loop that is prepared, since the Python loop is right anyway."""
    seen, prepare = [], Scan.prepare
    monkeypatch.setattr(Scan, "prepare", lambda self, *args: (seen.append(self), prepare(self, *args))[1])
    return seen


def with_derivatives(results, inputs, orders=2):
    """The results, and the gradients of a function of them; then those of a function of these, and so on."""
    found = latest = [y for y in leaves(results) if y is not None]
    for order in range(orders):
        terms = [(y * (index + 1)).sin().sum() for index, y in enumerate(latest) if y.requires_grad]
        if terms:
            latest = mg.autograd.grad(sum(terms), inputs, create_graph=order + 1 < orders, materialize_grads=True)
            found = [*found, *(x.detach() for x in latest)]
    return found


def normal(*shape, dtype=mg.float64, device=None):
    return (mg.randn(*shape, dtype=dtype) / 2).to(device or "cpu").requires_grad_()


def random_step(rng, **where):
    """A step on the carry (h, g) and entries (a, b), all of shape (10, 3), and its parameters."""
    weight, vector, linear = normal(3, 3, **where), normal(3, **where), nn.Linear(3, 3, **where)
    order = mg.tensor([2, 0, 0], device=weight.device)

    def edited(u, v):
        y = u * 1
        y[:, 1] = v[:, 0]
        y += v
        return y[:, :] * y

    def frozen(u, v):
        with mg.no_grad():
            w = u.cos()
        return w * v

    choices = [
        lambda u, v: u * v,
        lambda u, v: (u + v).tanh(),
        lambda u, v: u.sigmoid() * vector.exp() - v,
        lambda u, v: u @ weight,
        lambda u, v: F.gelu(linear(u)) + v @ weight.T,
        lambda u, v: u.detach() * v,
        lambda u, v: F.softmax(u, -1) + v.mean(0),
        lambda u, v: F.layer_norm(u, (3,), vector),
        lambda u, v: mg.cat([u, v], 1).chunk(6, 1)[4] * u.flip(1),
        lambda u, v: mg.where(u > v, u, v * mg.tensor([1, 2, 3], **where)),
        lambda u, v: (u[:, :, None] * v[:, None]).sum(1),
        lambda u, v: (u.T @ v / 4)[0].expand(10, 3),
        lambda u, v: u[:, order] + u.T.reshape(10, 3),
        edited,
        frozen,
    ]
    count = rng.randrange(1, 5)
    lines = [(rng.choice(choices), rng.randrange(4 + index), rng.randrange(4 + index)) for index in range(count)]
    outputs = [3 + count, *(rng.randrange(4 + count) for _ in range(3))]
    rng.shuffle(outputs)

    def step(carry, x):
        values = [*carry, x["a"], x["b"]]
        for function, first, second in lines:
            values.append(function(values[first], values[second]))
        h, g, y, z = (values[index] for index in outputs)
        return (h, g), [y, None, {"z": z}]

    return step, [weight, vector, *linear.parameters()]


def check_random_step(seed, tolerance=1e-9, dtype=mg.float64, device=None):
    rng, where = random.Random(seed), {"dtype": dtype, "device": device}
    mg.manual_seed(seed)
    step, parameters = random_step(rng, **where)
    length, dim, reverse = rng.choice([1, 2, 3, 5, 6]), rng.choice([0, 1, -1]), rng.random() < 0.5
    carry = tuple(normal(10, 3, **where).requires_grad_(rng.random() < 0.6) for _ in range(2))
    inputs = [normal(length, 10, 3, **where).requires_grad_(rng.random() < 0.7) for _ in range(2)]
    wanted = [x for x in (*carry, *inputs, *parameters) if x.requires_grad]

    def results(function, orders):
        xs = {name: x.movedim(0, dim) for name, x in zip("ab", inputs)}
        return [y.detach() for y in with_derivatives(function(step, carry, xs, dim, reverse), wanted, orders)]

    for orders in (0, 0, 1, 2):  # the first calls run iterations in Python, to record the step
        expected, actual = results(loop, orders), results(scan, orders)
        zeros = [mg.zeros_like(y) for y in actual[len(expected) :]]
        assert_close(actual, expected + zeros, tolerance, f"order {orders}")


@pytest.mark.parametrize("seed", range(10))
def test_random_steps(seed, scans):
    check_random_step(seed, *[(), (2e-3, mg.float32)][seed % 2])
    assert scans


def gated(h, x):
    h = x.sigmoid() * h + x
    return h, h


def against_the_loop(step, carry, xs, *parameters, tolerance=1e-10, **options):
    wanted = [x for x in (*leaves((carry, xs)), *parameters) if x is not None and x.requires_grad]
    expected = with_derivatives(loop(step, carry, xs, **options), wanted, 1)
    for _ in range(2):
        assert_close(with_derivatives(scan(step, carry, xs, **options), wanted, 1), expected, tolerance)


@pytest.mark.parametrize("shape", [(6, 5, 256), (1, 4, 1024), (3, 4, 9000)])
def test_wide_steps_are_shared_among_threads(shape):
    def normalized(h, x):
        return F.layer_norm(h, shape[-1:]) + x, (h * h.flip(0)).sum(0)

    h, xs = normal(shape[0], shape[2], dtype=mg.float32), normal(*shape, dtype=mg.float32)
    against_the_loop(gated, h, xs, dim=1, reverse=True, tolerance=1e-4)
    against_the_loop(normalized, h, xs.transpose(0, 1), tolerance=2e-2)


def test_batched_products_are_shared_among_threads():
    def step(state, x):
        k, v = x[0][..., None], x[1][..., None]
        state = state + (v - state @ k) @ k.mT / 8
        return state, (state @ k)[..., 0]

    state, *xs = (normal(*shape, dtype=mg.float32) for shape in [(4, 2, 16, 16), (4, 5, 2, 16), (4, 5, 2, 16)])
    against_the_loop(step, state, xs, dim=1, tolerance=1e-3)


def test_modules_integers_and_named_containers(scans):
    State = collections.namedtuple("State", "h count nothing")
    table, cell = nn.Embedding(7, 3).double(), nn.GRUCell(3, 7).double()

    def step(state, ids):
        h = cell(table(ids) + table(state.h.argmax(-1)), state.h) / (state.count + 1)
        return State(h, state.count + 1, None), F.cross_entropy(h, ids)

    first, ids = State(normal(2, 7), mg.tensor(0), None), mg.randint(7, (5, 2))
    against_the_loop(step, first, ids, *table.parameters(), *cell.parameters())
    assert scans and type(scan(step, first, ids)[0]) is State
    ids[3, 1] = 7
    with pytest.raises(IndexError, match="7"):
        scan(step, first, ids)


def test_results_require_grad_as_in_the_loop():
    def step(carry, x):
        return (carry[1] * 2, carry[0] + x, carry[2] + 1), (carry[0].detach(), x.cos())

    for _ in range(2):
        results = scan(step, (normal(2), mg.zeros(2).double(), mg.zeros(2)), normal(5, 2).detach())
        assert [y.requires_grad for y in leaves(results)][1:] == [True, False, False, False]


def test_no_steps():
    norm, h, xs = nn.BatchNorm1d(3).double(), normal(2, 3), normal(2, 0, 3)
    carry, ys = scan(lambda h, x: (h + x, {"y": norm(h), "index": h.argmax(1)}), h, xs, dim=1)
    assert carry is h and (ys["y"].shape, ys["index"].shape, ys["index"].dtype) == ((2, 0, 3), (2, 0), mg.int64)
    assert mg.autograd.grad(ys["y"].sum(), xs)[0].shape == xs.shape and not norm.running_mean.any()


def test_a_part_of_the_carry_that_is_not_used_passes_no_gradient():
    weight, h = normal(3), mg.zeros(3, dtype=mg.float64, requires_grad=True)

    def step(carry, x):
        return (carry[0] * x, carry[1] + weight * carry[0].square().sum().sqrt()), None

    for _ in range(2):
        (last, _), _ = scan(step, (h, h.detach()), mg.full((5, 3), 2.0).double())
        grads = mg.autograd.grad(last.sum(), (h, weight), allow_unused=True)
    assert grads[0].tolist() == [32] * 3 and grads[1] is None


def test_a_step_that_is_recorded_on_every_call_says_so():
    with pytest.warns(UserWarning, match="again and again, since rate changes"):
        for rate in range(66):
            assert scan(lambda h, x: (h + rate * x, None), mg.zeros(()), mg.ones(3))[0] == 3 * rate  # noqa: B023


def test_changes_between_calls_are_followed():
    settings, xs = {"rate": 0.5}, normal(4, 3)
    for settings["rate"], weight in [(0.5, normal(3)), (0.5, normal(3)), (0.25, normal(3)), (0.5, normal(1))]:
        against_the_loop(lambda h, x: (h * settings["rate"] + x * weight, h), xs[0], xs, weight)  # noqa: B023


def test_a_gradient_by_one_part_of_the_carry_follows_the_history_of_another():
    def step(carry, x):
        q = carry[0] + x * mg.autograd.grad((carry[0] * carry[1]).sum(), carry[0], create_graph=True)[0]
        return (q, carry[1] + q), None

    with pytest.warns(UserWarning, match="earlier iterations"):
        against_the_loop(step, (normal(1), normal(1)), normal(3, 1))


def test_a_carry_that_starts_as_one_tensor_which_the_step_captures_too():
    h = normal(3)
    against_the_loop(
        lambda c, x: ((c[0] * x + h, c[1] + c[2].detach(), c[2] * 2), None), (h, h, h.detach()), normal(4, 3)
    )


def test_a_gradient_inside_the_step():
    def step(weight, x):
        weight = weight - 0.1 * mg.func.grad(lambda weight: (x * weight).sin().sum())(weight)
        return weight, x * weight

    against_the_loop(step, mg.ones(3).double(), normal(5, 3))


@pytest.mark.parametrize("key", [0, slice(1, None), (0, 0, 2)], ids=str)
def test_a_gradient_through_indices_inside_the_step(key, scans):
    key = mg.tensor(key) if isinstance(key, tuple) else key

    def step(weight, x):
        grad = mg.func.grad(lambda w: w[key].sin().sum() + w[1] * w[key].sum() + (w * x.detach()).sum())(weight)
        return weight - 0.1 * grad, x * weight

    against_the_loop(step, mg.ones(3).double(), normal(5, 3))
    assert scans
    xs = normal(2, 5, 3).detach()
    ours, expected = (mg.vmap(lambda x: run(step, mg.ones(3).double(), x)[0])(xs) for run in (scan, loop))  # noqa: B023
    assert_close([ours], [expected], 1e-9, "vmap")


def test_no_grad_autocast_vmap_checkpoint_and_gradcheck(scans):
    linear, h, xs = nn.Linear(3, 3), mg.zeros(2, 3), normal(5, 2, 3, dtype=mg.float32)

    def step(h, x):
        return gated(linear(h), x)[0].tanh().to(linear(h).dtype), h.float()

    with mg.no_grad():
        against_the_loop(step, h, xs.detach(), tolerance=1e-6)
    with mg.autocast("cpu"):
        against_the_loop(step, h, xs, *linear.parameters(), tolerance=0.05)
    assert len(scans) > 2
    expected = with_derivatives(loop(step, h, xs), [xs], 1)
    assert_close(with_derivatives(checkpoint(scan, step, h, xs), [xs], 1), expected, 1e-5)
    assert_close(with_derivatives(mg.vmap(scan, (None, 0, 1), (0, 1))(step, h, xs), [xs], 1), expected, 1e-5)
    for transform in (mg.func.jacrev, mg.func.jacfwd):
        jacobians = [transform(lambda xs: run(step, h, xs)[1])(xs) for run in (scan, scan, loop)]  # noqa: B023
        assert_close(jacobians[:2], jacobians[2:] * 2, 1e-5)
    assert mg.autograd.gradgradcheck(lambda xs: scan(step, h, xs), xs)


@pytest.mark.parametrize("whole", [True, False], ids=["whole step", "forward"])
def test_under_compile(whole, replays):
    linear, settings = nn.Linear(3, 3), {"rate": 0.5}

    def run(scan, xs):
        results = scan(lambda h, x: gated(linear(h) * settings["rate"], x), xs[0], xs)
        return [y.detach() for y in with_derivatives(results, [xs, linear.weight], 1)] if whole else results

    compiled = mg.compile(lambda xs: run(scan, xs), fullgraph=True)
    for settings["rate"] in [0.5] * 7 + [0.25]:
        xs = normal(6, 2, 3, dtype=mg.float32)
        assert_close(*(with_derivatives(each, [xs], 1) for each in (compiled(xs), run(loop, xs))), 1e-5)
    assert len(replays) >= 4 and re.search("native .*: scan", str(mg.autograd.explain(compiled)))


def unrecordable():
    log, total, rng, norm = [], mg.zeros(3), random.Random(0), nn.BatchNorm1d(3)
    weight = mg.ones(3, requires_grad=True)
    counted = mg.compiler.disable(lambda x: log.append(1) or x * len(log))
    return {
        "reads a tensor's values": lambda h, x: (h + x if x.sum() > 0 else h, h),
        "changes log": lambda h, x: (h + x * len(log), log.append(1) or h),
        "uses rng": lambda h, x: (h + rng.random(), h),
        "random numbers": lambda h, x: (F.dropout(h + x), h),
        "modifies a tensor": lambda h, x: (h + total.add_(x[0].detach()), h),
        "did not make": lambda h, x: (norm(h + x), norm.running_mean.clone()),
        "runs as Python": lambda h, x: (counted(h + x), h),
        "earlier iterations": lambda h, x: (
            h - mg.autograd.grad((h * weight).sin().sum(), weight, retain_graph=True)[0],
            h,
        ),
        "vmap": lambda h, x: (mg.vmap(mg.sin)(h + x), h),
        "gets a hook": lambda h, x: (y := h + x, y.register_hook(lambda grad: grad * 2) and y),
    }


@pytest.mark.parametrize("cause", unrecordable())
def test_a_step_that_cannot_be_recorded_runs_as_the_loop(cause):
    h, xs, results = normal(2, 3, dtype=mg.float32), normal(7, 2, 3, dtype=mg.float32), []
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for function in (scan, loop):
            mg.manual_seed(0)
            step = unrecordable()[cause]
            results.append([y for _ in range(2) for y in with_derivatives(function(step, h, xs), [h], 1)])
    assert_close(*results, 1e-6)
    assert len(seen) == 2
    assert all(re.search(rf"scan: at \S*test_scan.py:\d+, .*{cause}.*Python loop", str(each.message)) for each in seen)


@pytest.mark.parametrize(
    ("step", "carry", "xs", "message"),
    [
        (lambda c, x: ({"h": c["h"] + x}, x), {"h": mg.ones(1)}, mg.ones(3, 2), r"carry\['h'\] from \(1,\) to \(2,\)"),
        (lambda c, x: ((c, c), x), mg.ones(1), mg.ones(3), r"takes carry, but returns carry\[0\], carry\[1\]"),
        (lambda c, x: c, mg.ones(1), mg.ones(3), r"pair \(carry, y\)"),
        (gated, 0.0, mg.ones(3), "carry must be a tensor, not float"),
        (gated, mg.ones(1), (mg.ones(3), mg.ones(4)), r"xs\[0\] has shape \(3,\), xs\[1\] has shape \(4,\)"),
        (gated, mg.ones(1), None, "it has none"),
    ],
)
def test_bad_arguments(step, carry, xs, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        scan(step, carry, xs)
