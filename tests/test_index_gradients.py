"""The gradient of `x[key]` is added to that of `x` in place, and never into an array that anything else can see."""

import random

import numpy as np
import pytest

import minigrad as mg
from minigrad.engine.mode import Observer, observing
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint

KEYS = [*np.s_[1, -1, 1:3, ::2, None], np.s_[:, 2], np.s_[2, 1], np.s_[..., :0], [0, 0, -1], np.s_[:, [2, 2]]]
WEIGHTS = np.arange(12.0).reshape(4, 3) / 8


def random_loss(seed, watch=lambda y: None):
    """Many readers of a few tensors, among which sums hand one gradient to both of their operands."""
    rng = random.Random(seed)
    lines = [(rng.randrange(5), rng.choice(KEYS), rng.choice([0, 1, 1, 1, 2, 3, 3, 3, 4])) for _ in range(12)]

    def loss(x):
        a, b = x.sin(), x * x
        tensors, total = [x, a, b, a + b, (a + x).view(4, 3)], 0
        for y in tensors[1:]:
            watch(y)
        for index, key, kind in lines:
            y = tensors[index]
            watch(part := y[key] if kind % 2 else y + a if kind == 4 else y.T)
            total = total + (part if kind < 2 else part.sin()).sum()
        return total

    return loss


def gradient(loss, lib, x):
    x = x.detach().requires_grad_()
    return lib.autograd.grad(loss(x), x)[0]


@pytest.mark.parametrize("seed", range(30))
def test_hooks_and_retained_gradients_are_pytorchs(seed, torch):
    def run(lib):
        x, watched, heard = lib.tensor(WEIGHTS, requires_grad=True), [], {}

        def watch(y):
            watched.append(y)
            y.retain_grad()
            if (place := len(watched)) % 3 == seed % 4:
                y.register_hook(lambda grad: heard.setdefault(place, grad))

        random_loss(seed, watch)(x).backward()
        return [x.grad, *(y.grad for y in watched if y.grad is not None), *(heard[key] for key in sorted(heard))]

    for ours, theirs in zip(run(mg), run(torch), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)


@pytest.mark.parametrize("key", [1, [1]], ids=str)
def test_an_array_of_the_users_is_left_alone(key):
    x, upstream, replacement = mg.zeros(3, requires_grad=True), mg.ones(3), mg.ones(3)
    part, whole = x[key].sum(), x + 1
    assert mg.autograd.grad([part, whole], x, [None, upstream], retain_graph=True)[0].tolist() == [1, 2, 1]
    whole.register_hook(lambda grad: replacement)
    assert mg.autograd.grad(part + whole.sum(), x)[0].tolist() == [1, 2, 1]
    assert upstream.tolist() == replacement.tolist() == [1, 1, 1]


def test_the_padding_row_gets_nothing():
    weight, ids = mg.zeros(3, 1, requires_grad=True), mg.tensor([0, 1, 1])
    sum(F.embedding(ids, weight, padding_idx=0).sum() for _ in range(3)).backward()
    assert weight.grad.flatten().tolist() == [0, 6, 0]


@pytest.mark.parametrize("key", [lambda t: t, lambda t: [t]], ids=["integer", "list"])
def test_a_loop_over_indices_allocates_the_whole_gradient_once(key):
    z, whole = mg.ones(2, 50, 3, requires_grad=True), set()

    class Allocations(Observer):
        def applied(self, op, args, results, node):
            whole.update(y._memory for y in results if y.shape == z.shape)

    loss = sum(t * z[:, key(t)].sum() for t in range(50))
    with observing(Allocations()):
        loss.backward()
    assert len(whole) == 1 and z.grad[1, :, 2].tolist() == list(range(50))


@pytest.mark.parametrize("seed", range(2))
def test_under_transforms(seed, torch):
    loss = random_loss(seed)

    def results(lib):
        xs, func = lib.tensor(np.stack([WEIGHTS, -WEIGHTS])), lib.func
        x = xs[0].clone().requires_grad_()
        parts = x[1], x[1:], x[2]  # only the first gets a batched gradient, which arrives last
        pull = func.vmap(lambda v: lib.autograd.grad(parts, x, [v, x[1:], x[0]], retain_graph=True)[0])
        return func.vmap(func.grad(loss))(xs), func.jacrev(func.grad(loss))(xs[0]), pull(xs[:, 0])

    for ours, theirs in zip(results(mg), results(torch)):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-12)
    assert mg.autograd.gradcheck(loss, (mg.tensor(WEIGHTS, requires_grad=True),))


@pytest.mark.parametrize("seed", range(2))
def test_under_compile_and_checkpoint(seed, torch, replays):
    loss = random_loss(seed)
    whole, forward = mg.compile(lambda x: gradient(loss, mg, x), fullgraph=True), mg.compile(loss, fullgraph=True)
    for scale in range(8):
        x, expected = mg.tensor(WEIGHTS * scale), gradient(loss, torch, torch.tensor(WEIGHTS * scale))
        for ours in (whole(x), gradient(forward, mg, x), gradient(lambda x: checkpoint(loss, x), mg, x)):
            np.testing.assert_allclose(ours.numpy(), expected.numpy(), atol=1e-12)
    assert len(set(replays)) >= 2


def test_anomaly_mode_finds_the_op_among_indices():
    x = mg.zeros(3, requires_grad=True)
    with mg.autograd.detect_anomaly():
        (x[0] + x[1] + x[[1, 2]].sum()).backward()
        assert x.grad.tolist() == [1, 2, 1]
        with pytest.raises(RuntimeError, match="backward of sqrt made the first NaN"):
            (x[0].sqrt() * 0 + x[1] + x[2]).backward()
