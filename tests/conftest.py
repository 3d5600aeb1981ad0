import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.kernel import cpu_target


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
