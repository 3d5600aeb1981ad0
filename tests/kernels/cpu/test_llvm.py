"""The LLVM target against the NumPy one, over lengths, layouts, vector widths and processors."""

import sys
from pathlib import Path

import numpy as np
import pytest
from llvmlite import binding as llvm

import minigrad as mg
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from minigrad.runtime import jit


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


@pytest.mark.skipif("sse" not in jit.cpu_features(), reason="only x86 flushes denormals")
def test_denormals_are_flushed_only_inside_kernels_with_an_exponential():
    tiny = np.full(100_000, 1e-38, np.float32)
    expected = tiny / 100
    assert expected.min() > 0
    with cpu_target("llvm"):
        assert mg.fuse(lambda x: x * x.exp() / 100)(mg.tensor(tiny)).max() == 0
        # Every thread that took part has its own setting back.
        np.testing.assert_array_equal((mg.tensor(tiny) / 100).numpy().view(np.int32), expected.view(np.int32))
    assert (tiny / 100).view(np.int32).min() > 0


AVX2 = frozenset({"sse", "avx", "avx2", "fma", "f16c"})
PROCESSORS = {
    "AVX-512": ("x86_64-unknown-linux-gnu", AVX2 | {"avx512f"}, "zmm", 32),
    "AVX2": ("x86_64-unknown-linux-gnu", AVX2, "ymm", 16),
    "NEON": ("aarch64-unknown-linux-gnu", frozenset({"neon"}), ".4s", 8),
}


def pretend(monkeypatch, features):
    # The code also runs here. With "sse" it sets an x86 register, at which LLVM aborts on any other processor.
    features -= {"sse"} - jit.cpu_features()
    monkeypatch.setattr(jit, "cpu_features", lambda: features)


def block_inputs():
    return [mg.randn(shape, requires_grad=True) for shape in ((3, 71), (71,), (3, 1))]


@pytest.mark.parametrize("name", PROCESSORS)
def test_other_processors_get_their_own_vectors(name, monkeypatch):
    triple, features, register, lanes = PROCESSORS[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        machine = llvm.Target.from_triple(triple).create_target_machine(features=",".join(f"+{f}" for f in features))
    except RuntimeError:
        pytest.skip(f"this build of LLVM cannot compile for {triple}")
    inputs = block_inputs()
    pretend(monkeypatch, features)
    with cpu_target("llvm"):
        code = mg.autograd.explain(block, *inputs, backward=True).code
    assert f"<{lanes} x float>" in code
    module = llvm.parse_assembly(code)
    module.triple, module.data_layout = triple, str(machine.target_data)
    assert register in machine.emit_assembly(module)


@pytest.mark.parametrize("name", PROCESSORS)
def test_every_vector_width_gives_the_same_numbers_here(name, monkeypatch):
    inputs = block_inputs()
    pretend(monkeypatch, PROCESSORS[name][1])
    assert_targets_agree(mg.fuse(block), *inputs)


def python_files_run_by(function):
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(Path(frame.f_code.co_filename)) if event == "call" else None)
    try:
        function()
    finally:
        sys.setprofile(None)
    return files


def test_a_small_kernel_is_launched_without_python():
    def launching(size):
        x = mg.ones(size)
        x * x
        folders = [Path(mg.__file__).with_name(name) for name in ("kernels", "runtime")]
        return {path.name for path in python_files_run_by(lambda: x * x) if any(map(path.is_relative_to, folders))}

    with cpu_target("llvm"):
        assert launching(16) == set()
        assert "threads.py" in launching(100_000)


def test_launches_follow_layouts_and_number_types_and_leak_nothing():
    array, number = np.arange(32.0).reshape(4, 8), 2.5
    views = [array[:, :4], array[:, ::2], array[:, 4:].T, array[::-1, 4:]]
    tensors = [mg.from_numpy(view) for view in views]
    with cpu_target("llvm"):
        for x, view in [*zip(tensors, views)] * 2:
            for other in (number, number, 3, 3, True):
                np.testing.assert_array_equal(x * other, view * other)
        held = tensors[0].numpy()
        before = sys.getrefcount(held), sys.getrefcount(number), sys.getrefcount(None)
        for _ in range(5000):
            result = (tensors[0] * number).numpy()
        after = sys.getrefcount(held), sys.getrefcount(number), sys.getrefcount(None)
        assert sys.getrefcount(result) == 2
        assert after[:2] == before[:2] and abs(after[2] - before[2]) < 1000
        with pytest.raises(OverflowError):
            tensors[-1] * 10**400
