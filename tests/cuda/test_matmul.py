"""Levels 3 and 4: products through cuBLAS, TF32 and autocast."""

import itertools

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.products import by_cublas
from minigrad.nn import functional as F
from minigrad.runtime import cuda
from minigrad.runtime.devices import backend_for, layout_of

from .blas import COMPUTE_32F, COMPUTE_32F_FAST_TF32, COMPUTE_64F

#: Ways to lay a (2, 3, rows, columns) operand out: the shape to allocate, and the view to take of it.
LAYOUTS = {
    "dense": lambda r, c: ((2, 3, r, c), lambda x: x),
    "transposed": lambda r, c: ((2, 3, c, r), lambda x: x.swapaxes(2, 3)),
    "heads": lambda r, c: ((2, r, 3, c), lambda x: x.swapaxes(1, 2)),
    "transposed heads": lambda r, c: ((2, c, 3, r), lambda x: x.transpose(0, 2, 3, 1)),
    "padded": lambda r, c: ((2, 3, r + 1, c + 2), lambda x: x[..., 1:, 1:-1]),
    "gaps": lambda r, c: ((2, 3, r, 2 * c), lambda x: x[..., ::2]),
    "reversed": lambda r, c: ((2, 3, r, c), lambda x: x[::-1, ::-1]),
}


@pytest.mark.parametrize(
    "sizes", [(4, 5, 6), (1, 5, 6), (4, 1, 6), (4, 5, 1), (1, 1, 1), (4, 0, 6), (0, 5, 6)], ids=str
)
@pytest.mark.parametrize("part", [np.s_[...], np.s_[1], np.s_[1, 2]], ids=["two batch axes", "one", "none"])
def test_any_strides(sizes, part, gpu, rng):
    backend, (m, k, n) = backend_for(gpu.name), sizes
    for names, accumulate in zip(itertools.product(LAYOUTS, repeat=3), itertools.cycle([False, True])):
        layouts = [LAYOUTS[name](*shape) for name, shape in zip(names, [(m, k), (k, n), (m, n)])]
        hosts = [rng.integers(-4, 5, shape).astype(np.float32) for shape, _ in layouts]
        arrays = [backend.from_host(x) for x in hosts]
        views = tuple(view(x)[part] for x, (_, view) in zip(arrays, layouts))
        by_cublas(backend, *map(layout_of, views), accumulate)(views)
        a, b, out = (view(x)[part] for x, (_, view) in zip(hosts, layouts))
        out[...] = a @ b + out * accumulate
        np.testing.assert_array_equal(backend.to_host(arrays[2]), hosts[2], err_msg=str(names))


@pytest.mark.parametrize("shape", [(1, 4, 5), (3, 1, 5), (3, 4, 1), (1, 1, 1)], ids=str)
def test_expanded_operands(shape, gpu, rng):
    a, b = rng.standard_normal(shape), rng.standard_normal((3, 5, 4))
    x, y = mg.tensor(a, device=gpu.name).expand(3, 4, 5), mg.tensor(b, device=gpu.name)
    np.testing.assert_allclose((x @ y).tolist(), np.broadcast_to(a, (3, 4, 5)) @ b, atol=1e-12)
    np.testing.assert_allclose((y @ x).tolist(), b @ np.broadcast_to(a, (3, 4, 5)), atol=1e-12)


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
def test_a_batch_of_halves_is_one_call_without_copies(dtype, machine):
    a, b = mg.ones(2, 3, 4, 1000, dtype=dtype, device="cuda"), mg.ones(5, 1000, dtype=dtype, device="cuda")
    out = a @ b.expand(2, 3, 5, 1000).mT
    (call,) = machine.products
    assert (call.dtype, call.count, call.precision) == (dtype, 6, COMPUTE_32F)
    assert [call.b, call.a, call.c] == [x._array.data.ptr for x in (a, b, out)]
    assert out.float().flatten().tolist() == [1000] * 120


@pytest.mark.parametrize(("capability", "multiplied"), [(75, mg.float32), (80, mg.bfloat16)])
def test_bfloat16_is_multiplied_in_float32_before_ampere(capability, multiplied, machine, monkeypatch):
    def run(device):
        mg.manual_seed(0)
        x, weight, bias = (mg.randn(shape).to(device, mg.bfloat16) for shape in [(2, 3, 5, 8), (8, 8), (8,)])
        y = F.linear(x.requires_grad_(), weight.requires_grad_(), bias)
        z = F.scaled_dot_product_attention(y, x, x, is_causal=True)
        return y, z, *mg.autograd.grad(z, (x, weight), x.detach())

    monkeypatch.setattr(cuda, "_backends", {})
    backend_for("cuda").capability = capability
    for got, want in zip(run("cuda"), run("cpu")):
        assert got.dtype == mg.bfloat16
        got, want = (x.float().numpy(force=True) for x in (got, want))
        np.testing.assert_allclose(got, want, atol=2**-6 * np.abs(want).max())
    assert {call.dtype for call in machine.products} == {multiplied}


def test_tf32_is_a_switch_for_float32_only(machine):
    for enabled, single in [(True, COMPUTE_32F_FAST_TF32), (False, COMPUTE_32F)]:
        mg.cuda.allow_tf32(enabled)
        assert mg.cuda.is_tf32_allowed() is enabled
        for dtype, precision in [(mg.float32, single), (mg.float64, COMPUTE_64F)]:
            for shape in [(4, 4), (2, 4, 4)]:
                x = mg.ones(shape, dtype=dtype, device="cuda")
                x @ x
                assert machine.products[-1].precision == precision
    with pytest.raises(TypeError, match="True or False"):
        mg.cuda.allow_tf32("false")


def test_float32_products_keep_all_their_bits_by_default(gpu):
    x = mg.full((256, 256), 1 + 2**-20, device=gpu.name)
    assert (x @ mg.eye(256, device=gpu.name) == x).all()


@pytest.mark.parametrize("on_gpu", [False, True], ids=["cpu", "cuda"])
def test_autocast_multiplies_in_bfloat16_over_float32_weights(on_gpu, gpu, rng):
    device, other = (gpu.name, "cpu") if on_gpu else ("cpu", "cuda")
    arrays = [rng.standard_normal(shape, np.float32) for shape in [(6, 32), (8, 32)]]
    x, weight = (mg.tensor(each, device=device, requires_grad=True) for each in arrays)
    with mg.autocast(other):
        assert F.linear(x, weight).dtype == mg.float32
    with mg.autocast(device):
        y = F.linear(x, weight)
    y.float().sum().backward()
    assert (y.dtype, weight.dtype, weight.grad.dtype) == (mg.bfloat16, mg.float32, mg.float32)
    a, b = (each.astype(mg.bfloat16).astype(np.float64) for each in arrays)
    np.testing.assert_allclose(y.float().tolist(), a @ b.T, rtol=2**-8, atol=1e-5)
    np.testing.assert_allclose(weight.grad.tolist(), np.ones((8, 6)) @ a, rtol=2**-8, atol=1e-5)
