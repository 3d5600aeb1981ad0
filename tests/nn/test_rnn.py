"""The recurrent layers and packed sequences against PyTorch's."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.engine.trees import leaves

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error:(scan|compile)")


def pair(name, *args, dtype="float64", **kwargs):
    theirs = getattr(torch.nn, name)(*args, **kwargs, dtype=getattr(torch, dtype))
    ours = getattr(nn, name)(*args, **kwargs, dtype=getattr(mg, dtype))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return {mg: ours, torch: theirs}


def compare(layers, call, *shapes, tolerance=1e-10):
    arrays, found = [np.random.default_rng(seed).standard_normal(shape) for seed, shape in enumerate(shapes)], []
    for lib in (torch, mg, mg):
        parameters = list(layers[lib].parameters())
        inputs = [lib.tensor(array, dtype=parameters[0].dtype, requires_grad=True) for array in arrays]
        results = [y for y in leaves(call(lib, layers[lib], *inputs)) if y is not None]
        grads = lib.autograd.grad(sum(y.sin().sum() for y in results if y.requires_grad), inputs + parameters)
        found.append([y.detach().numpy() for y in (*results, *grads)])
    for want, *got in zip(*found, strict=True):
        np.testing.assert_allclose(got, [want, want], tolerance, tolerance, strict=True)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("RNN", {"num_layers": 2}),
        ("RNN", {"nonlinearity": "relu", "bias": False, "batch_first": True}),
        ("GRU", {"num_layers": 2, "bidirectional": True}),
        ("LSTM", {"batch_first": True}),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}),
    ],
)
def test_layers(name, settings):
    layers, batch_first = pair(name, 3, 4, **settings), settings.get("batch_first", False)
    count = settings.get("num_layers", 1) * (1 + settings.get("bidirectional", 0))
    states = [(count, 5, size) for size in (settings.get("proj_size", 4), 4)[: 1 + (name == "LSTM")]]

    def packed(lib, layer, x, *state):
        x = lib.nn.utils.rnn.pack_padded_sequence(x, [2, 5, 1, 4, 3], batch_first, enforce_sorted=False)
        output, last = layer(x, state if name == "LSTM" else state[0])
        return output, last, lib.nn.utils.rnn.pad_packed_sequence(output, batch_first, -1.0, total_length=6)

    compare(layers, lambda lib, layer, x: layer(x), (6, 5, 3))
    compare(layers, lambda lib, layer, x: layer(x), (4, 3))
    compare(layers, packed, (5, 5, 3), *states)
    assert "RNN" in name or repr(layers[mg]) == repr(layers[torch])


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_float32_runs_as_native_code_on_all_threads(name):
    compare(pair(name, 8, 32, dtype="float32"), lambda lib, layer, x: layer(x), (5, 24, 8), tolerance=1e-4)


@pytest.mark.parametrize("name", ["RNNCell", "GRUCell", "LSTMCell"])
def test_cells(name):
    compare(pair(name, 3, 4), lambda lib, cell, x: cell(x, cell(x.cos())), (2, 3))
    compare(pair(name, 3, 4, False), lambda lib, cell, x: cell(x), (3,))


def test_dropout_lies_between_the_layers_while_training():
    layer, x = nn.GRU(3, 4, 2, dropout=1.0), mg.randn(3, 2, 3)
    (output, last), (other, other_last) = layer(x), layer(x + 1)
    assert mg.equal(output, other) and output.all() and not mg.equal(last[0], other_last[0])
    assert not mg.allclose(layer.eval()(x)[0], layer(x + 1)[0])


def test_a_training_step_replays(replays):
    layer, x = nn.LSTM(3, 4, bidirectional=True), mg.randn(5, 2, 3)

    def gradients(x):
        return mg.autograd.grad(layer(x)[0].square().sum(), list(layer.parameters()))

    compiled = mg.compile(gradients, fullgraph=True)
    for _ in range(5):
        assert all(map(mg.allclose, compiled(x), gradients(x), [1e-4] * 8, [1e-6] * 8))
    assert replays


def test_lists_of_sequences():
    sequences = [mg.randn(length, 2) for length in (2, 3, 1)]
    packed = nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False).to(mg.float64)
    assert packed.batch_sizes.tolist() == [3, 2, 1] and packed.data.dtype == mg.float64
    assert [x.tolist() for x in nn.utils.rnn.unpack_sequence(packed)] == [x.tolist() for x in sequences]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.GRU(3, 4)(mg.ones(5, 2, 4)), "the last of size 3"),
        (lambda: nn.LSTM(3, 4)(mg.ones(5, 2, 3), mg.ones(1, 2, 4)), r"\(1, 2, 4\) and \(1, 2, 4\), not \(1, 2, 4\)"),
        (lambda: nn.GRU(3, 4, proj_size=2), "only an LSTM"),
        (lambda: nn.RNN(3, 4, nonlinearity="gelu"), "'gelu'"),
        (lambda: nn.LSTM(3, 4, dropout=2), "dropout"),
        (lambda: nn.utils.rnn.pack_padded_sequence(mg.ones(3, 2), [1, 3]), "enforce_sorted=False"),
        (lambda: nn.utils.rnn.pack_padded_sequence(mg.ones(3, 2), [4, 0]), r"from 1 to 3 .* got \[4, 0\]"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, RuntimeError), match=message):
        call()
