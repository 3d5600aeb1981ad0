"""The GPU benchmark runs from end to end, here on the stand-in with fixed readings of time and memory."""

import importlib
from contextlib import contextmanager
from pathlib import Path

import pytest

import minigrad as mg


@pytest.fixture
def benchmark(machine, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("gpu")
    for name, value in {"ELEMENTS": 256, "BATCH": 2, "TOKENS": 4, "WIDTH": 8, "WARMUPS": 1, "ROUNDS": 1}.items():
        monkeypatch.setattr(module, name, value)

    def instance(path, **methods):
        checked = {name: machine.checked(f"{path}.{name}", method) for name, method in methods.items()}
        return type(path, (), checked)()

    @contextmanager
    def using_allocator(allocator):
        with monkeypatch.context() as patch:
            patch.setattr(machine, "allocator", allocator)
            yield

    pool = instance(
        "cuda.MemoryPool",
        malloc=lambda _, size: machine.allocate(size),
        used_bytes=lambda _: 3 << 20,
        free_all_blocks=lambda _: None,
    )
    machine.share("__version__")
    machine.place("cuda.Event", lambda: instance("cuda.Event", record=lambda _: None, synchronize=lambda _: None))
    machine.expose("cuda.get_elapsed_time", lambda start, stop: 1.0)
    machine.expose("cuda.using_allocator", using_allocator)
    machine.expose("cuda.runtime.getDeviceProperties", lambda index: {"name": b"Stand-in"})
    machine.expose("get_default_memory_pool", lambda: pool)
    machine.expose("copyto", lambda destination, source: machine.set_item(destination, ..., source))
    return module


def test_alone(benchmark, monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "torch_with_cuda", lambda: None)
    benchmark.main()
    report = capsys.readouterr().out
    assert report.startswith("Stand-in, CuPy") and "no PyTorch" in report
    assert report.count("| gelu backward | 0.100 | - | 150% | met |") == 2
    assert "| bfloat16, MiB | 3.00 | - | - |" in report


@pytest.fixture
def whole_torch(torch):
    importlib.import_module("torch._dynamo")  # an optimizer would, and it must not meet the stand-in for CuPy
    return torch


def test_beside_pytorch(whole_torch, torch, benchmark, monkeypatch, capsys):
    def on_cpu(function):
        return lambda cupy, library, dtype, device: function(cupy, library, dtype, device if library is mg else "cpu")

    for name in ("activation_milliseconds", "step_figures"):
        monkeypatch.setattr(benchmark, name, on_cpu(getattr(benchmark, name)))
    for name, result in {"reset_peak_memory_stats": None, "empty_cache": None, "max_memory_allocated": 2 << 20}.items():
        monkeypatch.setattr(torch.cuda, name, lambda result=result: result)
    monkeypatch.setattr(benchmark, "torch_with_cuda", lambda: torch)
    benchmark.main()
    report = capsys.readouterr().out
    assert "| float32, ms | 0.10 | 0.10 | met |" in report and "| float32, MiB | 3.00 | 2.00 | missed |" in report
