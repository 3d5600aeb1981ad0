"""`Linear`'s bias as cuBLASLt's epilogue, and the kernel that stands in where that cannot be used."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.runtime import cublas, cuda
from minigrad.runtime.devices import backend_for

from .blas import COMPUTE_32F, COMPUTE_32F_FAST_TF32
from .workloads import FLOATS

pytestmark = pytest.mark.filterwarnings("error:compile")
modes = pytest.mark.parametrize("mode", [None, "default", "reduce-overhead"])


def whole(x):
    return x


def shifted(x):
    """The same values, one element after an aligned address."""
    return mg.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


def by_columns(x):
    return x.mT.contiguous().mT


def padded(x):
    return mg.cat([x, x], -1)[..., : x.shape[-1]]


def operands(rng, rows, outputs, inputs, dtype, device):
    """x, weight, bias and the result, which is exact in every dtype."""
    x, weight, bias = (rng.integers(-3, 4, shape) for shape in [(*rows, inputs), (outputs, inputs), outputs])
    return [mg.tensor(each, dtype, device) for each in (x, weight, bias)], (x @ weight.T + bias).tolist()


def linear(mode):
    return mg.compile(F.linear, fullgraph=True, mode=mode, disable=mode is None)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_cublaslt_takes_the_layers_of_a_transformer(dtype, gpu, monkeypatch, rng):
    """A refusal would otherwise go unnoticed, since the result is right all the same."""
    if dtype == mg.bfloat16 and not mg.cuda.is_bf16_supported():
        pytest.skip("needs a GPU with bfloat16")
    statuses, with_bias = [], cublas.Handle.with_bias

    def watched(*args):
        call = with_bias(*args)
        return call and (lambda: statuses.append(call()) or statuses[-1])

    monkeypatch.setattr(cuda, "_backends", {})  # a new one has prepared no product yet
    monkeypatch.setattr(cublas.Handle, "with_bias", watched)
    given, expected = operands(rng, (2, 64), 96, 24, dtype, gpu.name)
    assert (F.linear(*given).tolist(), statuses) == (expected, [0])


@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("sizes", "views", "joins"),
    [
        (((2, 3), 5, 7), (whole, whole, whole), True),
        (((), 5, 7), (whole, whole, whole), True),
        (((6,), 5, 7), (by_columns, whole, whole), True),
        (((6,), 5, 7), (whole, by_columns, whole), True),
        (((2, 3), 5, 7), (by_columns, whole, whole), True),  # x is copied
        (((6,), 1, 7), (whole, whole, whole), False),
        (((6,), 5, 1), (whole, whole, whole), False),
        (((6,), 5, 0), (whole, whole, whole), False),
        (((0,), 5, 7), (whole, whole, whole), False),
        (((6,), 8, 8), (shifted, whole, whole), False),
        (((6,), 8, 8), (whole, shifted, whole), False),
        (((6,), 8, 8), (whole, whole, shifted), False),
        (((6,), 5, 7), (padded, whole, whole), False),
        (((6,), 5, 7), (whole, padded, whole), False),
        (((6,), 5, 7), (whole, whole, lambda x: mg.stack([x, x + 1], 1)[:, 0]), False),
    ],
)
def test_which_operands_it_gets(sizes, views, joins, dtype, gpu, rng):
    given, expected = operands(rng, *sizes, dtype, gpu.name)
    assert F.linear(*(view(x) for view, x in zip(views, given))).tolist() == expected
    assert gpu.machine is None or any(call.bias for call in gpu.machine.products) == joins


@modes
@pytest.mark.parametrize("dtype", [mg.float32, mg.float16], ids=str)
def test_it_is_one_call_that_follows_its_operands(dtype, mode, gpu, replays, rng):
    function, kept = linear(mode), []
    for step in range(9):
        if step in (0, 5, 6, 7):
            given, expected = operands(rng, (6,), 8, 16, dtype, gpu.name)
            kept.append(given := [*given[:2], shifted(given[2])] if step == 6 else given)
        gpu.machine and gpu.machine.forget()
        y = function(*given)
        if gpu.machine and step in (4, 8):
            assert gpu.machine.calls == (["upload", "graph"] if mode == "reduce-overhead" else ["product"])
        assert y.tolist() == expected
    assert len(replays) == 6 * bool(mode)


@modes
@pytest.mark.parametrize("stage", ["search", "launch"])
def test_a_kernel_adds_the_bias_if_cublaslt_refuses(stage, mode, machine, monkeypatch, rng):
    monkeypatch.setattr(cuda, "_backends", {})
    monkeypatch.setattr(machine.cublas, "refuses", stage)
    function, kept = linear(mode), []
    for _ in range(7):
        kept.append(given := operands(rng, (6,), 8, 16, mg.float32, "cuda"))
        assert function(*given[0]).tolist() == given[1]
    assert machine.products and not any(call.bias for call in machine.products)


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
def test_half_precision_is_rounded_once(dtype, gpu):
    x = mg.tensor([[2048.0, 1.0] + [0.0] * 6] * 8, dtype, gpu.name)  # the dtype cannot hold their sum
    y = F.linear(x, mg.ones_like(x), mg.full((8,), -2048.0, dtype=dtype, device=gpu.name))
    np.testing.assert_array_equal(y.tolist(), np.ones((8, 8)))


def test_it_follows_the_tf32_switch_the_stream_and_the_gpu(machine, rng):
    given, expected = operands(rng, (6,), 8, 16, mg.float32, "cuda:1")
    for enabled, precision in [(False, COMPUTE_32F), (True, COMPUTE_32F_FAST_TF32), (False, COMPUTE_32F)]:
        mg.cuda.allow_tf32(enabled)
        with machine.cupy.cuda.Stream():
            assert F.linear(*given).tolist() == expected
        assert (machine.products[-1].precision, machine.products[-1].bias) == (precision, given[2].data_ptr())


def test_bfloat16_before_ampere_does_without(machine, monkeypatch, rng):
    monkeypatch.setattr(cuda, "_backends", {})
    backend_for("cuda").capability = 75
    given, expected = operands(rng, (6,), 8, 16, mg.bfloat16, "cuda")
    assert F.linear(*given).tolist() == expected and not machine.products[-1].bias
