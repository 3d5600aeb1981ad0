"""Level 1: the real NVRTC compiles what is generated."""

import itertools
import re
import sys

import pytest

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.ops.checks import CheckRange
from minigrad.runtime.nvrtc import compile_source

from .programs import PROGRAMS
from .shim import as_one_source
from .workloads import FLOATS, LAYOUTS, OPS

FUTURE_GPU = 990  # newer than any NVRTC, so it gets PTX, which is text
TABLES = {"ops": OPS, "layouts": LAYOUTS, "programs": PROGRAMS}


@pytest.fixture
def nvrtc(cupy, machine, monkeypatch):
    def compile_with_real_cupy(source, capability=90):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "cupy", cupy)
            return compile_source(cupy, source, capability)

    return compile_with_real_cupy


def source_of(machine, function, *args):
    with machine.rehearsal() as sources:
        function(*args)
    (source,) = sources
    return source


@pytest.mark.parametrize(
    ("table", "dtype"), [*itertools.product(["ops", "layouts"], FLOATS), ("programs", mg.float32)], ids=str
)
def test_every_kernel_compiles_for_sm_90(table, dtype, machine, nvrtc):
    sources = machine.sources(workloads := TABLES[table], dtype)
    assert len(sources) > len(workloads)
    code = nvrtc(as_one_source(sources))
    assert code.startswith(b"\x7fELF") and f"kernel{len(sources) - 1}".encode() in code


@pytest.mark.parametrize("capability", [75, 80, 90, 120])
def test_kernels_compile_alone_for_other_gpus(capability, machine, nvrtc):
    halves = [mg.empty(4, 768, dtype=dtype, device="cuda") for dtype in (mg.float16, mg.bfloat16)]
    check = source_of(machine, CheckRange("embedding", 8), mg.empty(4, dtype=mg.int64, device="cuda"))
    for source in (check, *(source_of(machine, F.layer_norm, x, (768,)) for x in halves)):
        assert nvrtc(source, capability).startswith(b"\x7fELF")


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_activations_move_16_bytes_at_a_time(dtype, machine, nvrtc):
    source = source_of(machine, F.gelu, mg.empty(64, 64, dtype=dtype, device="cuda"))
    moves = re.findall(r"\b(ld|st)\.global(?:\.v(\d))?\.[a-z](\d+)", nvrtc(source, FUTURE_GPU).decode())
    assert [(op, int(count or 1) * int(bits) // 8) for op, count, bits in moves] == [("ld", 16), ("st", 16)]


def test_products_are_not_fused_and_denormals_not_flushed(machine, nvrtc):
    x = mg.empty(64, device="cuda")
    ptx = nvrtc(source_of(machine, mg.fuse(lambda x, y: x * y + y), x, x.clone()), FUTURE_GPU).decode()
    # With an explicit rounding mode, the assembler may not fuse them either.
    assert "mul.rn.f32" in ptx and "add.rn.f32" in ptx and "fma." not in ptx and ".ftz" not in ptx


def test_errors_say_why(nvrtc):
    with pytest.raises(RuntimeError, match=r'(?s)sm_90.*"missing" is undefined'):
        nvrtc("__global__ void kernel() { missing(); }")
    with pytest.raises(RuntimeError, match=r"compute capability 3\.5"):
        nvrtc("", 35)
