"""Convolution in tiles. The operands are small integers, so every dtype must give PyTorch's sums exactly."""

import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.kernels.kernel import prepared
from minigrad.nn import functional as F
from minigrad.ops import convolution
from minigrad.runtime.host import HOST

#: The function, the shapes of its input and weight, and its settings.
CASES = {
    "padded": ("conv2d", (8, 3, 5, 19), (4, 3, 3, 3), {"padding": (1, 2)}),
    "strided and dilated": ("conv2d", (3, 4, 9, 8), (6, 2, 2, 3), {"stride": (3, 2), "dilation": (2, 1), "groups": 2}),
    "depthwise": ("conv2d", (4, 3, 7, 7), (3, 1, 3, 3), {"padding": "same", "groups": 3}),
    "1 × 1": ("conv2d", (4, 3, 2, 5), (2, 3, 1, 1), {}),
    "long rows": ("conv1d", (1, 1, 300), (2, 1, 4), {}),
    "transposed": ("conv_transpose2d", (4, 4, 3, 5), (4, 3, 4, 3), {"stride": 2, "padding": 1, "groups": 2}),
    "upsampling": ("conv_transpose1d", (2, 2, 5), (2, 3, 16), {"stride": 8, "output_padding": 3}),
    "no examples": ("conv2d", (0, 2, 4, 4), (3, 2, 3, 3), {"padding": 1}),
}


def outcome(lib, case, dtype, device="cpu"):
    """The result and the three gradients, as float64 arrays."""
    name, x, w, settings = CASES[case]
    rng, channels = np.random.default_rng(0), w[1] * settings.get("groups", 1) if "transpose" in name else w[0]
    args = [lib.tensor(rng.integers(-2, 3, shape), dtype=dtype, device=device) for shape in (x, w, channels)]
    y = getattr(lib.nn.functional, name)(*(each.requires_grad_() for each in args), **settings)
    assert y.is_contiguous()
    grads = lib.autograd.grad(y, args, lib.tensor(rng.integers(-1, 2, tuple(y.shape)), dtype=dtype, device=device))
    assert {each.dtype for each in (y, *grads)} == {dtype}
    return [each.double().numpy(force=True) for each in (y, *grads)]


def assert_pytorchs(torch, case, dtype, device="cpu"):
    for got, want in zip(outcome(mg, case, dtype, device), outcome(torch, case, torch.float64), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


def shrink_tiles(monkeypatch, backend, size):
    monkeypatch.setattr(backend, "tile_size", size)
    monkeypatch.setattr(convolution, "_FEWEST", 3)
    prepared.clear()


@pytest.mark.parametrize("tile_size", [None, 8, 200])  # the weights fit in 200, so threads take parts of a batch
@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16, mg.float64], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_pytorchs(case, dtype, tile_size, torch, monkeypatch):
    prepared.clear()
    if tile_size:
        shrink_tiles(monkeypatch, HOST, tile_size)
    assert_pytorchs(torch, case, dtype)


def test_strided_operands_and_an_expanded_gradient(torch, rng):
    arrays = rng.integers(-2, 3, (8, 9, 9, 3)), rng.integers(-2, 3, (4, 3, 3, 3))

    def run(lib):
        args = [lib.tensor(each, dtype=lib.float32, requires_grad=True) for each in arrays]
        y = lib.nn.functional.conv2d(*(each.permute(0, 3, 1, 2) for each in args))
        return [each.detach().numpy() for each in (y, *lib.autograd.grad(y.sum(), args))]

    for got, want in zip(run(mg), run(torch)):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("in_dims", [(0, None, None), (None, 0, None), (None, None, 0), (0, 0, 0)], ids=str)
@pytest.mark.parametrize("name", ["conv1d", "conv_transpose1d"])
def test_vmap_of_the_gradients(name, in_dims, torch, rng):
    shapes = (2, 4, 6), (4, 2, 3), (4,)
    arrays = [rng.standard_normal(shape if dim is None else (3, *shape)) for shape, dim in zip(shapes, in_dims)]

    def run(lib):
        def loss(*args):
            return getattr(lib.nn.functional, name)(*args, stride=2, padding=1, groups=2).sin().sum()

        return lib.vmap(lib.func.grad(loss, (0, 1, 2)), in_dims)(*map(lib.tensor, arrays))

    for got, want in zip(run(mg), run(torch), strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), atol=1e-12, strict=True)


def test_bits_depend_on_neither_the_threads_nor_compiling(replays):
    layer, x, threads = nn.Conv2d(3, 5, 3, padding=1), mg.randn(8, 3, 16, 16, requires_grad=True), mg.get_num_threads()

    def gradients(x):
        return mg.autograd.grad(F.max_pool2d(layer(x), 2).square().sum(), [x, layer.weight])

    compiled = mg.compile(gradients, fullgraph=True)
    replayed = [compiled(x) for _ in range(4)][-1]
    try:
        mg.set_num_threads(1)
        assert replays and all(map(mg.equal, replayed, gradients(x)))
    finally:
        mg.set_num_threads(threads)


@pytest.mark.parametrize("shape", [(16, 8, 96, 96), (1, 8, 384, 384)], ids=["a batch", "one image"])
def test_the_windows_are_never_all_in_memory(shape):
    layer, x = nn.Conv2d(8, 8, 5, padding=2), mg.randn(shape, requires_grad=True)
    layer(x).sum().backward()  # compiles
    x.grad = None
    prepared.clear()
    tracemalloc.start()
    try:
        loss = layer(x).sum()
        kept = tracemalloc.get_traced_memory()[0]
        loss.backward()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert kept < x.nbytes / 2 and x.nbytes < peak < 6 * x.nbytes  # the windows are 25 times the input
