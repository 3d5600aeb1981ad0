"""The process stays within its container's CPU quota, and its kernels within a bound."""

import math
import sys
from pathlib import Path

import pytest

from minigrad.runtime import cores, jit

V1, V2 = "sys/fs/cgroup/cpu,cpuacct", "sys/fs/cgroup"
SYSTEMS = {
    "no control groups": ("", {}, math.inf),
    "no quota": ("0::/\n", {f"{V2}/cpu.max": "max 100000\n"}, math.inf),
    "docker": ("0::/\n", {f"{V2}/cpu.max": "200000 100000\n"}, 2),
    "an ancestor's quota": (
        "0::/pod/app\n",
        {f"{V2}/pod/cpu.max": "150000 100000", f"{V2}/pod/app/cpu.max": "max 100000"},
        1.5,
    ),
    "version 1, under the host's path": (
        "5:memory:/docker/1\n4:cpu,cpuacct:/docker/1\n",
        {f"{V1}/cpu.cfs_quota_us": "50000\n", f"{V1}/cpu.cfs_period_us": "100000\n"},
        0.5,
    ),
    "version 1, no quota": (
        "4:cpu,cpuacct:/\n",
        {f"{V1}/cpu.cfs_quota_us": "-1", f"{V1}/cpu.cfs_period_us": "100000"},
        math.inf,
    ),
}


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_cpu_quota(name, tmp_path, monkeypatch):
    groups, files, expected = SYSTEMS[name]
    for path, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    quota = cores.cpu_quota(tmp_path)
    assert quota == expected
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cores.available_cores() == math.ceil(min(expected, 64))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_that_nothing_holds_is_unloaded():
    def make(number):
        return jit.compile_ir(f"define i64 @f() {{\n  ret i64 {number}\n}}", "f")

    def executable_bytes():
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [line[0].split("-") for line in lines if "x" in line[1] and len(line) == 5]
        return sum(int(stop, 16) - int(start, 16) for start, stop in spans)

    make(0)
    before, held = executable_bytes(), [*map(make, range(50))]
    grown = executable_bytes() - before
    held.clear()
    make(0)
    assert executable_bytes() - before < grown / 10
