"""Level 2: the generated source, launched as the real launcher does it, matches the NumPy target."""

import mmap

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.cuda import target as cuda_target
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F

from .double import Array
from .workloads import FLOATS, LAYOUTS, assert_matches_cpu, layer_norm, on_random

SPECIAL = [0.0, -0.0, 1e-40, -1e-40, 1e-8, 0.5, -1, 1, 2.5, -12, 12, -100, 100, 3e38, -3e38, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layouts(name, dtype, gpu):
    gpu.prepare(LAYOUTS, dtype)
    assert_matches_cpu(LAYOUTS[name], dtype, gpu.name)


@pytest.mark.parametrize(
    "workload",
    [
        on_random(F.gelu, (5004,)),
        on_random(lambda x, b: F.dropout(x + b, 0.5), (301, 12), (12,)),
        on_random(lambda x, b: x * b, (3, 2504), (2504,)),
        on_random(layer_norm, (29, 136), (136,), (136,)),
        on_random(layer_norm, (5, 2056), (2056,), (2056,)),
    ],
    ids=["elements", "rows", "columns", "short rows", "long rows"],
)
def test_threads_stride_over_a_domain_larger_than_the_grid(workload, gpu, monkeypatch):
    monkeypatch.setattr(cuda_target, "_GRID_THREADS", 1024)
    monkeypatch.setattr(cuda_target, "_SUMMING_THREADS", 512)
    assert_matches_cpu(workload, mg.float32, gpu.name)


def test_a_long_sum_is_shared_by_many_blocks_and_loses_nothing(machine):
    x = mg.full((1 << 20,), 0.1, device="cuda")
    machine.launches.clear()
    assert x.sum().item() == pytest.approx(float(np.float32(0.1)) * 2**20, rel=2e-7)
    assert machine.launches[0].grid[0] >= 256


def test_the_largest_grids_are_legal(machine):
    """The stand-in refuses a grid that CUDA would. Expanded operands make a huge domain out of little memory."""
    with machine.rehearsal():
        x = mg.empty(1, device="cuda")
        for shape in [(1, 1 << 40), (1 << 20, 1 << 20), (1 << 22, 3)]:
            mg.fuse(lambda x: x.amax(-1))(x.expand(shape))
    assert max(launch.grid[1] for launch in machine.launches) > 1000


def test_addresses_beyond_32_bits(machine):
    gap = (1 << 32) + 64
    sparse = mmap.mmap(-1, 2 * gap + 32, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    values = np.ndarray((3, 8), np.float32, sparse, strides=(gap, 4))
    values[...] = expected = np.arange(24).reshape(3, 8)
    x = mg.Tensor._wrap(Array.of(values, mg.empty(1, device="cuda")._array._memory))
    assert (x.sum(1).tolist(), x.T.clone().tolist()) == (expected.sum(1).tolist(), expected.T.tolist())
    x.mul_(2)
    np.testing.assert_array_equal(values, 2 * expected)


@pytest.mark.parametrize(
    "function",
    [F.gelu, F.silu, F.relu, F.softplus, mg.tanh, mg.exp, mg.log, mg.log1p, mg.sqrt, mg.erfc, lambda x: x * 0.5],
    ids=lambda function: function.__name__,
)
def test_tails_infinities_nans_and_denormals(function, gpu):
    x = mg.tensor(SPECIAL)
    with cpu_target("numpy"):
        expected = function(x).numpy()
    # CUDA's functions may be a few places off, and a denormal has few.
    np.testing.assert_allclose(function(x.to(gpu.name)).cpu().numpy(), expected, rtol=1e-5, atol=1e-44)


@pytest.mark.parametrize("columns", [5, 100, 5000, 40000])
def test_a_maximum_keeps_nan_and_minus_infinity(columns, gpu):
    x = np.full((3, columns), -np.inf, np.float32)
    x[1, columns // 2], x[1, -1], x[2, -1] = np.nan, 1, -5
    np.testing.assert_array_equal(mg.tensor(x, device=gpu.name).amax(-1).tolist(), [-np.inf, np.nan, -5])


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
def test_halves_load_exactly_and_round_to_even(dtype, gpu):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = wide[:-1] / 2 + wide[1:] / 2
        near = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
        rounded = near.astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(mg.tensor(every, device=gpu.name).float().cpu().numpy(), wide)
    np.testing.assert_array_equal(mg.tensor(near, device=gpu.name).to(dtype).float().cpu().numpy(), rounded)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_one_seed_gives_one_dropout_mask_on_both_devices(dtype, gpu):
    masks = []
    for device in ("cpu", gpu.name):
        mg.manual_seed(7)
        masks.append((F.dropout(mg.ones(33, 520, dtype=dtype, device=device), 0.3) != 0).cpu().numpy())
    np.testing.assert_array_equal(*masks)
    assert masks[0].mean() == pytest.approx(0.7, abs=0.02)


def test_a_new_number_launches_the_same_kernel(machine):
    x = mg.ones(8, device="cuda")
    machine.launches.clear()
    assert [(x * factor).tolist()[0] for factor in (2.0, 3, True)] == [2, 3, 1]
    assert machine.launches[0].source == machine.launches[1].source


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (("  __syncthreads();\n  x = of_warp", "  x = of_warp"), "Not equal"),
        (("if (blockDim.x <= 32) return x;", "if (threadIdx.x < 32) return x;"), "never reach"),
        (("+ column)", "+ column + 1)"), "misaligned"),
        (("+ column) = ", "+ column + W) = "), "outside"),
    ],
    ids=["no barrier", "divergent barrier", "misaligned", "past the end"],
)
def test_the_shim_catches_faulty_kernels(mistake, complaint, machine, monkeypatch):
    run = machine.shim.launch

    def spoiled(source, *rest):
        assert mistake[0] in source
        run("// with a prelude of its own\n" + source.replace(*mistake), *rest)

    x = mg.randn(3, 256, device="cuda")
    expected = x.cpu().softmax(-1).numpy()
    monkeypatch.setattr(machine.shim, "launch", spoiled)
    with pytest.raises(AssertionError, match=complaint):
        np.testing.assert_allclose(x.softmax(-1).cpu().numpy(), expected, rtol=1e-5)


def test_explain_shows_the_source_that_runs(machine):
    x, gelu = mg.ones(8, device="cuda"), mg.ops.GeluFunctor()
    gelu(x)
    assert mg.autograd.explain(gelu, x).code == machine.launches[-1].source
