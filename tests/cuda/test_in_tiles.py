"""Convolution and `linear_cross_entropy` in several tiles, beside PyTorch."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.runtime.devices import backend_for
from tests.nn import test_convolution, test_linear_cross_entropy


@pytest.mark.parametrize("dtype", [mg.float32, mg.float16], ids=str)
@pytest.mark.parametrize("case", ["strided and dilated", "transposed"])
def test_convolution_in_tiles(case, dtype, gpu, torch, monkeypatch):
    test_convolution.shrink_tiles(monkeypatch, backend_for(gpu.name), 8)
    test_convolution.assert_pytorchs(torch, case, dtype, gpu.name)


def test_linear_cross_entropy_in_chunks(gpu, torch):
    ours = test_linear_cross_entropy.outcome(mg, "labels", device=gpu.name)
    for got, want in zip(ours, test_linear_cross_entropy.outcome(torch, "labels"), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-12, strict=True)
