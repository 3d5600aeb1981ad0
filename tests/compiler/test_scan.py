"""`scan` gives what the Python loop gives."""

import os
import random

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.compiler.loops.op import Scan
from minigrad.compiler.loops.scan import scan
from minigrad.engine.trees import leaves, map_leaves, rebuilt
from minigrad.nn import functional as F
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


@pytest.mark.parametrize("seed", range(int(os.environ.get("N", 8))))
def test_random_steps(seed, scans):
    check_random_step(seed, *[(), (2e-3, mg.float32)][seed % 2])
    assert scans
