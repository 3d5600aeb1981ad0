import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.kernels.kernel import cpu_target


@pytest.fixture(autouse=True, scope="module")
def without_compiling():
    with cpu_target("numpy"):
        yield


@pytest.mark.parametrize("seed", range(12))
def test_random_settings_give_pytorchs_values_and_gradients(seed, torch):
    def run(lib):
        rng, count = np.random.default_rng(seed), 1 + seed % 2
        kernel, stride, dilation = (tuple(each) for each in rng.integers(1, 4, (3, count)).tolist())
        extra, groups = [rng.integers(step).item() for step in stride], 1 + seed % 3
        settings = kernel, stride, seed % 4 // 2, extra, groups, seed < 8, dilation
        layer = getattr(lib.nn, f"ConvTranspose{count}d")(2 * groups, 3 * groups, *settings, dtype=lib.float64)
        for p in layer.parameters():
            p.data.copy_(lib.tensor(rng.standard_normal(p.shape)))
        x = lib.tensor(rng.standard_normal([2] * (seed > 1) + [2 * groups, 4, 3][: count + 1]), requires_grad=True)
        y = layer(x)
        smallest = layer(x, output_size=[size - more for size, more in zip(y.shape[-count:], extra)])
        assert y.is_contiguous()
        return [z.detach().numpy() for z in (y, smallest, *lib.autograd.grad(y.sin().sum(), [x, *layer.parameters()]))]

    for got, want in zip(run(mg), run(torch), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12, strict=True)


def test_autocast_narrows_the_result():
    with mg.autocast("cpu"):
        assert nn.ConvTranspose2d(1, 2, 2)(mg.ones(1, 1, 2, 2)).dtype == mg.bfloat16


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"in_channels": 3}, "does not fit weight"),
        ({"output_padding": 1}, "must be less than stride"),
        ({"padding": 3}, "leaves nothing"),
        ({"padding_mode": "reflect"}, "padding_mode='zeros'"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(ValueError, match=words):
        nn.ConvTranspose1d(**{"in_channels": 2, "out_channels": 1, "kernel_size": 2} | settings)(mg.ones(1, 2, 4))


def test_a_subclass_convolves_with_other_weights():
    layer, x = nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"), mg.randn(1, 1, 3, 3)
    np.testing.assert_allclose(layer._conv_forward(x, 2 * layer.weight, 2 * layer.bias), 2 * layer(x), atol=1e-6)
