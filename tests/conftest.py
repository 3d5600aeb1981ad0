from collections import Counter

import numpy as np
import pytest

import minigrad as mg
from minigrad.compiler.plan.replay import Replay
from minigrad.kernels.kernel import cpu_target


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where `-rs` gives one for each place."""
    reasons = Counter(skip.longrepr[2].removeprefix("Skipped: ") for skip in terminalreporter.stats.get("skipped", []))
    for reason, count in reasons.most_common():
        terminalreporter.line(f"{count:5} skipped: {reason}")


@pytest.fixture(autouse=True)
def seeded():
    mg.manual_seed(0)


@pytest.fixture(params=["llvm", "numpy"])
def target(request):
    """Run the test on each CPU target."""
    with cpu_target(request.param):
        yield request.param


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs the 'reference' extra")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def replays(monkeypatch):
    """A list that grows with every replay, since a call that falls back to the plain function is right anyway."""
    seen, original = [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda self, *args: (seen.append(self), original(self, *args))[1])
    return seen
