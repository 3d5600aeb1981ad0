import inspect
import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from minigrad.nn.functional.linear_loss import LinearCrossEntropyOptions

IN_PAIRS = LinearCrossEntropyOptions(batch_chunk_size=2)
LABELS = np.array([3, 0, -100, 9, 3])
#: The shapes of the input and the linear weight, the target or the shape of its probabilities, and the settings.
CASES = {
    "labels": ((5, 3), (10, 3), LABELS, {}),
    "smoothed": ((5, 3), (10, 3), LABELS.clip(0), {"label_smoothing": 0.2, "ignore_index": 3}),
    "all ignored": ((3, 3), (4, 3), np.full(3, -100), {}),
    "probabilities": ((5, 3), (4, 3), (5, 4), {"label_smoothing": 0.1}),
    "one row": ((3,), (4, 3), np.array(2), {}),
    "one row of probabilities": ((3,), (4, 3), (4,), {}),
    "several labels a row": ((3, 2), (4, 2, 2), np.array([[0, 3], [-100, 1], [2, 2]]), {}),
    "no rows": ((0, 3), (4, 3), LABELS[:0], {}),
}


def outcome(lib, case, reduction="mean", weighted=True, device="cpu"):
    """The loss and its gradients."""
    (x, w, target, settings), rng = CASES[case], np.random.default_rng(0)

    def made(shape, requires_grad=True):
        return lib.tensor(rng.random(shape), device=device, requires_grad=requires_grad)

    is_soft = isinstance(target, tuple)
    args = made(x), made(w), made(target) if is_soft else lib.tensor(target, device=device)
    named = {"linear_bias": made(w[:-1]), "weight": made(w[0], is_soft)} if weighted else {}
    options = IN_PAIRS if lib is mg else None
    loss = lib.nn.functional.linear_cross_entropy(*args, **named, reduction=reduction, options=options, **settings)
    learned = [each for each in (*args, *named.values()) if each.requires_grad]
    grads = lib.autograd.grad(loss, learned, made(tuple(loss.shape), False))
    return [each.numpy(force=True) for each in (loss, *grads)]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_pytorchs(case, reduction, weighted, torch):
    with cpu_target("numpy"):
        found = outcome(mg, case, reduction, weighted)
    for got, want in zip(found, outcome(torch, case, reduction, weighted), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12, strict=True)


def test_the_signature_is_pytorchs(torch):
    def described(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    assert described(F.linear_cross_entropy) == described(torch.nn.functional.linear_cross_entropy)
    assert described(LinearCrossEntropyOptions) == described(torch.nn.LinearCrossEntropyOptions)


def in_chunks(x, w, b):
    return F.linear_cross_entropy(x, w, mg.tensor(LABELS), linear_bias=b, options=IN_PAIRS)


def at_once(x, w, b):
    return F.cross_entropy(F.linear(x, w, b), mg.tensor(LABELS))


def operands(dtype=mg.float32):
    return [mg.randn(shape, dtype=dtype, requires_grad=True) for shape in [(5, 3), (10, 3), (10,)]]


@pytest.mark.parametrize("check", ["gradcheck", "gradgradcheck"])
def test_derivatives_in_several_chunks(check):
    with cpu_target("numpy"):
        assert getattr(mg.autograd, check)(in_chunks, operands(mg.float64))


@pytest.mark.parametrize("in_dims", [(0, None, None), (None, 0, None), (None, None, 0)], ids=str)
def test_vmap_of_the_gradients(in_dims):
    args = [x if dim is None else mg.randn(2, *x.shape) for x, dim in zip(operands(), in_dims)]
    with cpu_target("numpy"):
        ours, expected = (mg.vmap(mg.func.grad(f, (0, 1, 2)), in_dims)(*args) for f in (in_chunks, at_once))
    mg.testing.assert_close(ours, expected)


@pytest.mark.parametrize(("dtype", "enabled"), [(mg.float32, True), (mg.bfloat16, False)], ids=["autocast", "bfloat16"])
def test_half_precision_is_that_of_the_separate_functions(dtype, enabled):
    args = operands(dtype)
    with mg.autocast("cpu", enabled=enabled):
        loss, expected = in_chunks(*args), at_once(*args)
    assert loss.dtype == dtype
    mg.testing.assert_close(loss, expected)
    mg.testing.assert_close(mg.autograd.grad(loss, args), mg.autograd.grad(expected, args), rtol=0.02, atol=0.01)


def test_autocast_around_backward_alone_changes_nothing():
    args = operands()
    loss, expected = in_chunks(*args), mg.autograd.grad(at_once(*args), args)
    with mg.autocast("cpu"):
        mg.testing.assert_close(mg.autograd.grad(loss, args), expected)


def peak_of(function, calls):
    tracemalloc.start()
    try:
        return [function() for _ in range(calls)][-1], tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_logits_are_never_all_in_memory(compiled, replays):
    x, w = (mg.randn(rows, 4, requires_grad=True) for rows in (2048, 2048))
    target = mg.randint(len(w), (len(x),))

    def step(x, w):
        return mg.autograd.grad(F.linear_cross_entropy(x, w, target), (x, w))

    expected, run = step(x, w), mg.compile(step, fullgraph=True, disable=not compiled)
    grads, peak = peak_of(lambda: run(x, w), 4 if compiled else 1)
    assert 4 * 256 * len(w) < peak < 4 * len(x) * len(w) / 2  # a chunk has 256 rows
    assert bool(replays) == compiled
    mg.testing.assert_close(grads, expected)


def test_there_is_one_array_of_the_weights_size():
    x, w, target = mg.randn(8, 512), mg.randn(4096, 512, requires_grad=True), mg.arange(8)

    def step():
        w.grad = None
        F.linear_cross_entropy(x, w, target, options=IN_PAIRS).backward()

    step()
    assert w.nbytes < peak_of(step, 1)[1] < 1.5 * w.nbytes


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"input": mg.ones(2, 2, 3)}, ValueError, r"input of shape \(2, 2, 3\)"),
        ({"input": mg.ones(2, 5)}, ValueError, r"input of shape \(2, 5\)"),
        ({"input": mg.ones(2, 3).double()}, TypeError, "one dtype"),
        ({"linear_bias": mg.ones(3)}, ValueError, "linear_bias of shape"),
        ({"weight": mg.ones(3)}, ValueError, "does not fit 4 classes"),
        ({"target": mg.tensor([0])}, ValueError, r"labels of shape \(2,\)"),
        ({"target": mg.tensor([0, 4])}, IndexError, "index 4 is out of range"),
        ({"target": mg.ones(2, 4), "ignore_index": 0}, ValueError, "ignore_index cannot be given"),
        ({"reduction": "max"}, ValueError, "reduction must be"),
        ({"options": LinearCrossEntropyOptions(batch_chunk_size=0)}, ValueError, "must be positive"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    good = {"input": mg.ones(2, 3), "linear_weight": mg.ones(4, 3), "target": mg.tensor([0, 1])}
    with pytest.raises(error, match=f"linear_cross_entropy: .*{words}"):
        F.linear_cross_entropy(**good | changes)
