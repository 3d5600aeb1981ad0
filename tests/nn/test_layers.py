"""Each layer beside PyTorch's: its state's names, its results, its gradients and its state afterwards."""

import statistics

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.amp import GradScaler
from minigrad.nn import functional as F

IMAGE, SEQUENCE = (2, 4, 7, 10), (2, 4, 11)
IDS = np.array([[1, 3, 1], [0, 1, 4]])
LAYERS = [
    ("Conv2d(4, 3, 3)", IMAGE),
    ("Conv2d(4, 6, (2, 3), (3, 2), (1, 2), (2, 1), 2, False)", IMAGE),
    ("Conv2d(4, 8, (2, 4), padding='same', dilation=(3, 1), groups=4)", IMAGE[1:]),
    ("Conv2d(4, 2, 1, 2, 'valid')", IMAGE),
    ("Conv2d(4, 2, 3, padding=(1, 2), padding_mode='reflect')", IMAGE),
    ("Conv1d(4, 2, 4, padding='same', padding_mode='circular')", SEQUENCE[1:]),
    ("Conv1d(4, 2, 8, 8)", (2, 4, 17)),
    ("Conv1d(4, 2, 10, 8, 3)", (2, 4, 30)),
    ("Conv1d(4, 2, 3, 4, 1, 2)", SEQUENCE),
    ("Conv1d(4, 2, 3)", (0, 4, 5)),
    ("MaxPool2d(2)", IMAGE),
    ("MaxPool2d(3, 2, 1, ceil_mode=True)", IMAGE),
    ("MaxPool2d((2, 9), 1, dilation=(2, 1))", IMAGE[1:]),
    ("MaxPool2d(2, 3, 1, ceil_mode=True, return_indices=True)", IMAGE),
    ("MaxPool1d(3, 2, 1, 2, True, True)", SEQUENCE),
    ("AvgPool2d(2)", IMAGE),
    ("AvgPool2d(3, 2, 1, True)", IMAGE),
    ("AvgPool2d((3, 9), 2, 1, True, False)", IMAGE),
    ("AvgPool2d(2, divisor_override=3)", IMAGE),
    ("AvgPool1d(4, 3, 2, count_include_pad=False)", SEQUENCE),
    ("AdaptiveAvgPool2d(1)", IMAGE),
    ("AdaptiveAvgPool2d((3, 5))", IMAGE),
    ("AdaptiveAvgPool2d((9, None))", IMAGE[1:]),
    ("AdaptiveAvgPool1d(4)", SEQUENCE),
    ("BatchNorm2d(4)", IMAGE),
    ("BatchNorm1d(4, momentum=None)", SEQUENCE),
    ("BatchNorm1d(4, affine=False)", (5, 4)),
    ("BatchNorm1d(4, track_running_stats=False)", (5, 4)),
    ("GroupNorm(2, 4)", IMAGE),
    ("GroupNorm(1, 4, affine=False)", (3, 4)),
    ("Unflatten(1, (2, 2))", IMAGE),
    ("Embedding(5, 3, 0, 1.5, 1.0, True)", IDS),
    ("MultiheadAttention(4, 2, kdim=3, vdim=5)", (3, 2, 4), (6, 2, 3), (6, 2, 5)),
    ("TransformerDecoderLayer(4, 2, 6, 0.0, 'gelu', norm_first=True, bias=False)", (3, 2, 4), (6, 2, 4)),
    ("Transformer(4, 2, 1, 2, 6, 0.0, batch_first=True)", (2, 5, 4), (2, 3, 4)),
]


@pytest.mark.parametrize("case", LAYERS, ids=lambda case: case[0])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_layers_match_pytorch(case, torch, target):
    def run(lib):
        layer, rng, found = eval(case[0], vars(lib.nn)).double(), np.random.default_rng(0), {}
        layer.load_state_dict({k: lib.tensor(rng.random(x.shape)) for k, x in layer.state_dict().items()})
        for turn, training in enumerate((True, True, False)):
            # Whole numbers make ties, of which max pooling must choose the first.
            inputs = [
                lib.tensor(rng.integers(-3, 3, x) * 1.0, requires_grad=True) if isinstance(x, tuple) else lib.tensor(x)
                for x in case[1:]
            ]
            outputs = layer.train(training)(*inputs)
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            assert outputs[0].is_contiguous() or len(inputs) > 1
            outputs[0].backward(lib.tensor(rng.standard_normal(outputs[0].shape)))
            found |= {(turn, i): x for i, x in enumerate([*outputs, *(x.grad for x in inputs if x.requires_grad)])}
        found |= layer.state_dict() | {f"{name}.grad": p.grad for name, p in layer.named_parameters()}
        return {name: x.detach().numpy() for name, x in found.items()}

    ours, theirs = run(mg), run(torch)
    assert list(ours) == list(theirs)
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-8, atol=1e-9, err_msg=str(name), strict=True)


def test_batch_norm_keeps_its_digits_beside_a_large_mean(rng):
    x = (rng.standard_normal((64, 2, 9)) + 1e4).astype(np.float32)
    exact = (x - x.mean((0, 2), np.float64, keepdims=True)) / x.std((0, 2), np.float64, keepdims=True)
    np.testing.assert_allclose(nn.BatchNorm1d(2, eps=0)(mg.tensor(x)).numpy(), exact, atol=1e-5)


@pytest.mark.parametrize("shape", [(64, 2, 500), (32000, 2), (32000, 1)], ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_batch_norm_keeps_its_digits_if_the_first_element_is_an_outlier(dtype, shape, rng):
    x = rng.standard_normal(shape).astype(dtype)
    x[(0, slice(None), 0)[: len(shape)]] = 1e4
    variance = mg.zeros(shape[1], dtype=x.dtype)
    F.batch_norm(mg.tensor(x), None, variance, training=True, momentum=1.0)
    exact = [statistics.variance(channel.ravel().tolist()) for channel in x.swapaxes(0, 1)]
    np.testing.assert_allclose(variance.numpy(), exact, rtol=2e-7 if dtype == np.float32 else 1e-13)


@pytest.mark.parametrize("layer", ["BatchNorm2d(2)", "GroupNorm(1, 2)", "AvgPool2d(4)", "AdaptiveAvgPool2d(3)"])
def test_sums_of_halves_do_not_overflow(layer):
    x, layer = (mg.rand(2, 2, 4, 4) * 6e4).half(), eval(layer, vars(nn))
    result = layer(x)
    assert result.dtype == mg.float16
    np.testing.assert_allclose(result.numpy(), layer(x.float()).numpy(), rtol=1e-3, atol=1e-3)


def test_max_pooling_passes_nan_on_and_takes_integers():
    assert F.max_pool1d(mg.tensor([[np.nan, 1, 2, np.nan]]), 2).isnan().all()
    assert F.max_pool1d(mg.tensor([[-5, -2, -(2**60) - 1]]), 2, 2, 1).tolist() == [[-5, -2]]


def test_averages_of_integers_are_truncated(torch):
    ours, theirs = (lib.nn.AvgPool2d(2, 1, 1)(lib.arange(-9, 3).view(1, 3, 4)) for lib in (mg, torch))
    assert (ours.tolist(), ours.dtype) == (theirs.tolist(), mg.int64)


@pytest.mark.parametrize("options", [(), (True, -1, "left")])
def test_pad_sequence(options, torch):
    ours, theirs = (lib.nn.utils.rnn.pad_sequence(lib.arange(8).view(4, 2).split(3), *options) for lib in (mg, torch))
    assert ours.tolist() == theirs.tolist()


def test_convolution_follows_autocast():
    layer = nn.Conv2d(2, 3, 3)
    with mg.autocast("cpu"):
        result = layer(x := mg.randn(1, 2, 5, 5))
    result.sum().backward()
    assert (result.dtype, layer.weight.grad.dtype) == (mg.bfloat16, mg.float32)
    np.testing.assert_allclose(result.float().numpy(), layer(x).numpy(), atol=0.03)


def test_dropout2d_drops_whole_channels():
    result = nn.Dropout2d(0.75)(mg.ones(50, 40, 2, 3)).flatten(2)
    assert set(result.sum(-1).flatten().tolist()) == {0, 24}
    assert result.mean().item() == pytest.approx(1, abs=0.1)
    assert nn.Dropout2d().eval()(mg.ones(2, 9, 1, 1)).all()


def test_a_pretrained_table_is_frozen_and_keeps_its_padding_row():
    table = nn.Embedding.from_pretrained(mg.ones(3, 2), padding_idx=0)
    assert (table(mg.tensor([0])).tolist(), table.weight.requires_grad) == ([[1, 1]], False)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: nn.Conv2d(3, 1, 1)(x), r"conv2d: input of shape \(1, 2, 3, 3\) does not fit weight"),
        (lambda x: nn.Conv2d(2, 1, 4)(x), r"kernel of \(4, 4\).*padded \(3, 3\)"),
        (lambda x: nn.Conv2d(2, 1, 1)(x.double()), "one dtype"),
        (lambda x: nn.Conv1d(2, 1, 1)(x), "channels, length"),
        (lambda x: nn.Conv2d(2, 1, 2, 2, "same")(x), "at stride 1"),
        (lambda x: nn.Conv2d(2, 3, 1, groups=2), "2 groups"),
        (lambda x: nn.MaxPool2d(2, padding=2)(x), "at most half"),
        (lambda x: nn.BatchNorm2d(3)(x), "channels"),
        (lambda x: nn.BatchNorm1d(2)(x[..., 0, 0]), "more than 1 value"),
        (lambda x: nn.Embedding(2, 2, sparse=True)(x.long()), "sparse"),
    ],
)
def test_what_does_not_fit_is_explained(action, message):
    with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
        action(mg.ones(1, 2, 3, 3))


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "Adagrad", "Adadelta"])
def test_a_convolutional_step_replays(name):
    def run(wrap):
        mg.manual_seed(0)
        layers = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4, momentum=None), nn.MaxPool2d(3, 2, 1)
        model = nn.Sequential(*layers, nn.Dropout2d(), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(2)).double()
        optimizer = getattr(mg.optim, name)(model.parameters(), lr=0.01, maximize=True)
        schedule = mg.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 8, cycle_momentum=name in ("SGD", "Adam"))
        scaler = GradScaler(enabled=False)

        @wrap
        def step(x):
            optimizer.zero_grad()
            scaler.scale(model(x).sin().sum()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()

        for x in mg.randn(7, 3, 2, 5, 5, dtype=mg.float64):
            step(x)
            schedule.step()
        return np.concatenate([x.numpy().ravel() for x in model.state_dict().values()])

    np.testing.assert_allclose(run(lambda step: mg.compile(step, fullgraph=True)), run(lambda step: step), rtol=1e-9)
