from collections import Counter

import numpy as np
import pytest

import minigrad as mg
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
