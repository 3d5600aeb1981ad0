import gc
import weakref

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd import Function, grad, gradgradcheck
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint


def direct(function, *args, **kwargs):
    return function(*args, **kwargs)


def leaf(*values):
    return mg.tensor(values, requires_grad=True)


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast"])
def test_same_bits_as_without_it(use_reentrant, mixed):
    layers, x, mask = (
        nn.ModuleList([nn.BertLayer(8, 2, dropout=0.3) for _ in range(2)]),
        mg.randn(2, 3, 8),
        mg.ones(2, 3),
    )

    def run(call, **options):
        mg.manual_seed(1)
        with mg.autocast(enabled=mixed):
            hidden = x  # it needs no gradient: only the captured parameters do
            for layer in layers:
                hidden = call(layer, hidden, attention_mask=mask, **options)
        return [hidden, *grad(hidden.float().sin().sum(), layers.parameters()), mg.rand(3)]

    for got, expected in zip(run(checkpoint, use_reentrant=use_reentrant), run(direct)):
        assert got.tolist() == expected.tolist()


@pytest.mark.usefixtures("no_collector")
def test_activations_are_dropped_at_once_and_recomputed_once():
    arrays = []

    def block(x):
        for _ in range(3):
            x = x.tanh()
            arrays.append(weakref.ref(x.numpy()))
            assert all(array() is None for array in arrays[:-1]) or len(arrays) > 3
        return x.sum()

    x = leaf(0.5)
    loss = checkpoint(block, x)
    assert [array() for array in arrays] == [None] * 3
    loss.backward()
    assert [array() for array in arrays] == [None] * 6
    values = np.tanh([0.5, np.tanh(0.5), np.tanh(np.tanh(0.5))])
    assert x.grad.item() == pytest.approx(np.prod(1 - values**2))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


@pytest.mark.usefixtures("no_collector")
def test_dropping_the_output_frees_the_input():
    x = leaf(0.5) * 2
    array = weakref.ref(x.numpy())
    x += checkpoint(mg.sin, x)
    del x
    assert array() is None


class Square(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, upstream):
        return 2 * upstream * ctx.saved_tensors[0]


def test_nesting_functions_edits_and_second_derivatives():
    dense = nn.Linear(3, 3)

    def inner(x):
        scratch = mg.zeros_like(x)
        scratch[1:] = Square.apply(x)[:-1]
        return F.dropout(dense(scratch), 0.2).tanh()

    def outer(x):
        (slope,) = grad(x.sin().sum(), x, create_graph=True)
        return {"y": checkpoint(inner, checkpoint(inner, x.exp()) * slope), "x": x}

    assert gradgradcheck(lambda x, _: checkpoint(outer, x), (leaf(0.1, 0.5, -0.4), dense.weight))


@pytest.mark.usefixtures("no_collector")
def test_outer_checkpoint_drops_the_inner_ones_input():
    arrays = []

    def outer(x):
        arrays.append(weakref.ref((hidden := x * 2).numpy()))
        return checkpoint(mg.sin, hidden)

    y = checkpoint(outer, leaf(1.0))
    assert y.requires_grad and arrays[0]() is None


@pytest.mark.parametrize("edited", ["argument", "captured"])
def test_edit_before_the_second_run_is_refused(edited):
    x, shift = leaf(1.0) * 1, mg.ones(1)
    y = checkpoint(lambda x: (x + shift).sin(), x)
    (x if edited == "argument" else shift).add_(1)
    with pytest.raises(RuntimeError, match="cannot be computed again"):
        y.backward()


def test_function_that_edits_its_argument_is_refused():
    with pytest.raises(RuntimeError, match="edits an argument"):
        checkpoint(lambda x: x.mul_(2).sin(), leaf(1.0) * 1)


@pytest.mark.parametrize("change", ["eval", "new mask"])
def test_second_run_that_differs_is_refused(change):
    model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5), nn.Linear(3, 1))
    y = checkpoint(model, mg.ones(3), preserve_rng_state=change == "eval")
    model.train(change != "eval")
    with pytest.raises(RuntimeError, match="must do the same both times"):
        y.backward()


def test_plain_call_under_no_grad():
    with mg.no_grad():
        assert checkpoint(lambda x: x.mul_(2), leaf(1.0)).tolist() == [2]
