import itertools
import json

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.profiler import profile

from .double import MILLISECONDS


def test_device_time_comes_from_events_and_is_charged_like_the_hosts(gpu, tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(gpu.name), mg.ones(2, 4, device=gpu.name)
    for _ in range(2):
        gpu.machine and gpu.machine.forget()
        with profile() as found:
            model(x).sum().backward()
            mg.ones(3).exp()
    assert gpu.machine is None or "wait" not in gpu.machine.calls
    work = gpu.machine and len(gpu.machine.calls) * MILLISECONDS * 1000
    rows = found.key_averages()
    times = {row.key: row.device_time_total for row in rows}
    assert times["exp"] == times["Python overhead"] == 0 < times["tanh"]
    assert times["Sequential.1 (Tanh)"] == pytest.approx(times["tanh"] + times["tanh backward"])
    if gpu.machine:
        assert times["linear"] == times["tanh"] == 1000 * MILLISECONDS
        assert sum(row.self_device_time_total for row in rows) == work
        assert rows.table(sort_by="cuda_time_total").splitlines()[1].startswith("linear backward")
    assert "GPU" in rows.table().splitlines()[0] and "On GPUs: " in rows.table()

    found.export_chrome_trace(tmp_path / "trace.json")
    kernels = [x for x in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if x["cat"] == "kernel"]
    assert [x["name"] for x in kernels[:2]] == ["linear", "tanh"] and kernels[0]["tid"] == gpu.name
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1 for a, b in itertools.pairwise(kernels))


def test_a_replay_that_returns_nothing_is_timed_too(gpu):
    x, double = mg.ones(4, device=gpu.name), mg.compile(lambda x: x.mul_(2) is None)
    for _ in range(3):
        double(x)
    with profile() as found:
        double(x)
    assert [row.device_time > 0 for row in found.key_averages() if row.key.startswith("compiled")] == [True]
