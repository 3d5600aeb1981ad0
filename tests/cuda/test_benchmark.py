"""The command for whoever has a GPU runs from end to end, here on the stand-in, where each call takes a fixed time."""

import importlib
from pathlib import Path

import pytest

import minigrad as mg

from .workloads import OPS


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


def test_wrong_values_are_named_and_fail_the_command(benchmark, monkeypatch, capsys):
    assert {"adamw", "vocabulary", "training as a graph"} < {name for name, *_ in benchmark.checks()}
    right = "tanh", OPS["tanh"], mg.float32
    monkeypatch.setattr(benchmark, "checks", lambda: [right])
    benchmark.main(["--only", "values"])
    assert "Values: 1 of 1 workloads agree" in capsys.readouterr().out
    wrong = "spoiled", lambda dtype, device: [mg.full((2,), float(len(device)), device=device)], mg.float32
    monkeypatch.setattr(benchmark, "checks", lambda: [right, wrong])
    with pytest.raises(SystemExit, match="1"):
        benchmark.main(["--only", "values"])
    assert "1 of 2 workloads agree with the CPU\n- spoiled, float32: AssertionError" in capsys.readouterr().out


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
