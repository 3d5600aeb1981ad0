"""The LLVM target against the NumPy one, over lengths, layouts, vector widths and processors."""

import sys

import numpy as np
import pytest
from llvmlite import binding as llvm

import minigrad as mg
from minigrad.backend import jit
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from minigrad.ops.arithmetic import MUL


def block(x, weight, rows):
    return F.layer_norm(F.gelu(x * rows + weight), x.shape[-1:], weight).softmax(-1) * x


def assert_targets_agree(function, *inputs):
    def run():
        mg.manual_seed(0)
        y = function(*inputs)
        return y, *mg.autograd.grad(y, inputs, mg.randn_like(y))

    with cpu_target("llvm"):
        compiled = run()
    with cpu_target("numpy"):
        for got, want in zip(compiled, run()):
            np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-4, atol=1e-5 * want.abs().max().item())


@pytest.mark.parametrize("shape", [(3, 2), (3, 15), (3, 16), (3, 17), (2, 3, 65), (700, 50), (5, 4097), (2, 40_001)])
def test_any_length(shape):
    # LayerNorm turns any two numbers into ±1, so in float32 their gradient would be only rounding.
    dtype = mg.float64 if shape[-1] == 2 else mg.float32
    inputs = [mg.randn(each, dtype=dtype, requires_grad=True) for each in (shape, shape[-1:], (*shape[:-1], 1))]
    assert_targets_agree(mg.fuse(block), *inputs)
    assert_targets_agree(lambda x, w, r: F.dropout(x.mT.tanh().mT * w + r, 0.3), *inputs)


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16, mg.float32, mg.float64], ids=str)
@pytest.mark.parametrize("length", [1, 5, 16, 37])
def test_a_kernel_writes_nothing_beside_its_output(dtype, length):
    for key in (np.s_[1:3, 2 : 2 + length], np.s_[1:3, 2 : 2 + 2 * length : 2], np.s_[2:0:-1, length:0:-1]):
        x, expected = mg.zeros(4, 90, dtype=dtype), np.zeros((4, 90))
        x[key] += mg.arange(1, length + 1)
        expected[key] += np.arange(1, length + 1)
        np.testing.assert_array_equal(x.double(), expected)


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
def test_halves_round_to_nearest_even(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        between = np.concatenate([wide[1:] / 2 + wide[:-1] / 2, wide * 1.001])
        np.testing.assert_array_equal(mg.tensor(every).float(), wide)
        np.testing.assert_array_equal(mg.tensor(between).to(dtype).float(), between.astype(dtype).astype(np.float32))


def test_denormals_are_flushed_only_inside_kernels_with_an_exponential():
    F.gelu(mg.randn(100_000) * 28)
    tiny = np.full(100_000, 1e-38, np.float32)
    assert (tiny / 100).min() > 0
    np.testing.assert_array_equal(mg.tensor(tiny) / 100, tiny / 100)


@pytest.mark.parametrize(
    ("triple", "features", "register"),
    [
        ("x86_64-unknown-linux-gnu", {"sse", "avx", "avx2", "fma", "f16c", "avx512f"}, "zmm"),
        ("x86_64-unknown-linux-gnu", {"sse", "avx", "avx2", "fma", "f16c"}, "ymm"),
        ("aarch64-unknown-linux-gnu", {"neon"}, ".4s"),
    ],
)
def test_other_processors_get_their_own_vectors(triple, features, register, monkeypatch):
    """The code for each instruction set compiles to its registers, and at its width gives the same numbers here."""
    host = jit.cpu_features()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(features=",".join(f"+{f}" for f in features))
    except RuntimeError:
        machine = None  # this build of LLVM lacks the architecture
    inputs = [mg.randn(shape, requires_grad=True) for shape in ((3, 70 + len(features)), (70 + len(features),), (3, 1))]
    monkeypatch.setattr(jit, "cpu_features", lambda: features)
    with cpu_target("llvm"):
        code = mg.autograd.explain(block, *inputs, backward=True).code
    assert machine is None or register in machine.emit_assembly(llvm.parse_assembly(code))
    monkeypatch.setattr(jit, "cpu_features", lambda: features - ({"sse"} - host))
    assert_targets_agree(mg.fuse(block), *inputs)


def test_the_shortcut_follows_layouts_and_number_types_and_leaks_nothing():
    array, number = np.arange(32.0).reshape(4, 8), 2.5
    views = [array[:, :4], array[:, ::2], array[:, 4:].T, array[::-1, 4:]]
    before = sys.getrefcount(views[0]), sys.getrefcount(number)
    with cpu_target("llvm"):
        for view in views * 2:
            for other in (number, number, 3, 3, True):
                np.testing.assert_array_equal(MUL(view, other), view * other)
        for _ in range(5000):
            result = MUL(views[0], number)
        assert sys.getrefcount(result) == 2
        with pytest.raises(OverflowError):
            MUL(views[-1], 10**400)
    del view, other
    after = sys.getrefcount(views[0]), sys.getrefcount(number)
    assert after == before
