import math

import mpmath
import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import init


@pytest.mark.parametrize(("a", "b"), [(-2, 2), (8, 9), (-9, -8), (5, math.inf), (-35.5, -35), (40, 41), (-300, -200)])
def test_truncated_normals_have_the_right_quantiles(a, b, target):
    drawn = (init.trunc_normal_(mg.empty(50, dtype=mg.float64), 1, 2, 1 + 2 * a, 1 + 2 * b) - 1) / 2
    mg.manual_seed(0)

    def mass(low, high):
        return mpmath.ncdf(-low) - mpmath.ncdf(-high) if low > 0 else mpmath.ncdf(high) - mpmath.ncdf(low)

    shares = [float(mass(a, x) / mass(a, b)) for x in drawn.tolist()]
    np.testing.assert_allclose(shares, mg.rand(50, dtype=mg.float64), atol=1e-11 if abs(a) < 36 else 3e-4)


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16, mg.float32])
def test_rounding_leaves_no_range(dtype):
    x = init.trunc_normal_(mg.empty(50_000, dtype=dtype), 0, 1, 0.1003, 0.1103).double()
    assert 0.1003 <= x.min() < x.max() <= 0.1103
    assert init.xavier_uniform_(mg.empty(300, 211, dtype=dtype)).double().abs().max() <= math.sqrt(6 / 511)
    assert init.normal_(mg.empty(200_000, dtype=dtype)).abs().max() > 4


@pytest.mark.parametrize("shape", [(4, 4), (3, 2, 4), (6, 2)])
def test_orthogonal(shape):
    x = init.orthogonal_(mg.empty(shape), gain=2).flatten(1)
    np.testing.assert_allclose(np.linalg.svd(x.numpy()).S, 2, rtol=1e-6)
    assert init.eye_(x).tolist() == np.eye(*x.shape).tolist()
