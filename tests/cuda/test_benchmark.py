"""The command for whoever has a GPU runs from end to end, here on the stand-in, where each call takes a fixed time."""

import importlib
from contextlib import nullcontext
from pathlib import Path

import pytest

import minigrad as mg


@pytest.fixture
def benchmark(machine, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("gpu")
    bert = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes = {"ELEMENTS": 256, "BATCH": 2, "TOKENS": 4, "WIDTH": 8, "BERT_BATCH": 2, "BERT_TOKENS": 4}
    for name, value in (sizes | {"BERT": bert | {"intermediate_size": 8}, "ROUNDS": 1, "CALLS": 1}).items():
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(module, "torch_with_cuda", lambda: None)
    machine.share("__version__")
    machine.expose("cuda.runtime.getDeviceProperties", lambda index: {"name": b"Stand-in"})
    machine.expose("cuda.runtime.driverGetVersion", lambda: 13000)
    machine.expose("empty", lambda size, dtype: machine.empty((size,), dtype))
    machine.expose("copyto", lambda destination, source: machine.set_item(destination, ..., source))
    return module


SAMPLE = """
import os, pytest, minigrad.cuda
from tests.cuda.conftest import gpu

@pytest.fixture
def cupy(monkeypatch):
    monkeypatch.setattr(minigrad.cuda, "is_available", lambda: True)

def test_right(gpu):
    assert gpu.machine is None and os.environ["CUDA_VISIBLE_DEVICES"] == "5"

def test_other(gpu):
    {}

def test_without_the_fixture():
    assert False
"""


@pytest.mark.parametrize(
    ("body", "status", "expected"),
    [
        ("pytest.skip('needs two')", 0, "1 tests passed, 0 failed, 1 skipped (exit status 0)\n- 1 skipped: needs two"),
        ("assert 1 == 2", 1, "test_other[real_gpu]: assert 1 == 2"),
        ("os._exit(0)", 1, "0 tests passed, 0 failed"),
    ],
    ids=["skipped", "wrong", "cut short"],
)
def test_it_runs_any_test_that_takes_a_gpu(body, status, expected, benchmark, monkeypatch, tmp_path, capsys):
    (tmp_path / "test_sample.py").write_text(SAMPLE.format(body))
    monkeypatch.setattr(benchmark, "TESTS", tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    with pytest.raises(SystemExit, match="1") if status else nullcontext():
        benchmark.main(["--only", "values", "--device", "cuda:0"])
    assert expected in capsys.readouterr().out


def rows(report):
    return {cells[0]: cells[1:] for line in report.splitlines() if (cells := line.strip("| ").split(" | "))[1:]}


def test_alone(benchmark, machine, capsys):
    with machine.rehearsal():
        benchmark.main(["--only", "activations", "mlp"])
    report = capsys.readouterr().out
    assert report.startswith("Stand-in, driver 13000, CuPy") and "no PyTorch" in report
    assert report.count("| gelu backward | 0.250 | - | 150% | met |") == 2
    assert rows(report)["bfloat16, graph"][0] == "0.50" and rows(report)["float32, eager"][-2:] == ["-", "-"]


@pytest.fixture
def whole_torch(torch):
    # They must not meet the stand-in for CuPy as they are imported.
    importlib.import_module("torch._dynamo")
    assert pytest.importorskip("transformers").BertForMaskedLM
    return torch


def test_beside_pytorch(whole_torch, benchmark, machine, monkeypatch, capsys):
    def on_cpu(make):
        def made(library, dtype, device):
            step = make(library, dtype, device if library is mg else "cpu")
            return step if library is mg else lambda: (step(), setattr(machine, "clock", machine.clock + 10))

        return made

    for name in ("mlp_step", "bert_step"):
        monkeypatch.setattr(benchmark, name, on_cpu(getattr(benchmark, name)))
    for name, result in {"reset_peak_memory_stats": None, "empty_cache": None, "max_memory_allocated": 2 << 20}.items():
        monkeypatch.setattr(whole_torch.cuda, name, lambda result=result: result)
    monkeypatch.setattr(benchmark, "torch_with_cuda", lambda: whole_torch)
    with machine.rehearsal():
        benchmark.main(["--only", "mlp", "bert"])
    mlp, bert = map(rows, capsys.readouterr().out.split("| BERT-base step"))
    assert (mlp["float32, eager"][-1], bert["float32, compiled"][-1]) == ("met", "missed")
    assert bert["bfloat16, PyTorch"][3:] == ["2", "1.00", "-"]
