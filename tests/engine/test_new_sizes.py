"""What does not depend on the sizes is not done again for new ones."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.ops import Functor, fused
from minigrad.ops.functors.tracing import Trace


def test_an_activation_is_traced_once_for_all_sizes(monkeypatch, rng):
    traces, bind = [], Trace.bind
    F.leaky_relu(mg.ones(2, 3), 0.375)
    monkeypatch.setattr(Trace, "bind", lambda *args: (traces.append(args), bind(*args))[1])
    for shape in ((5, 7), (2,), (3, 1, 4)):
        data = rng.standard_normal(shape, np.float32)
        np.testing.assert_array_equal(F.leaky_relu(mg.tensor(data), 0.375).numpy(), np.maximum(data, 0.375 * data))
    assert not traces


def test_formulas_that_read_a_size_follow_it():
    class PerColumn(Functor):
        def forward(self, x):
            return x / x.shape[-1]

        def use_x(self, x):
            return 1 / x.shape[-1]

    functor, variance = PerColumn(), mg.fuse(mg.Tensor.var)
    for size in (2, 2, 2, 4, 8):
        x = mg.arange(2.0 * size).view(2, size)
        assert functor(x)[0, 1].item() == 1 / size
        assert variance(x, -1).tolist() == pytest.approx(x.numpy().var(-1, ddof=1))


def test_a_formula_is_evaluated_once_for_shapes_that_broadcast_alike():
    calls = []
    op = fused.fused(lambda x, y: (calls.append(1), (x * y, (x + y).sum(-1, keepdim=True)))[1], "pair")
    op(mg.ones(2, 1, 4), mg.ones(3, 4))
    calls.clear()
    assert [y.shape for y in op(mg.ones(9, 1, 6), mg.ones(5, 6))] == [(9, 5, 6), (9, 5, 1)] and not calls
    assert [y.shape for y in op(mg.ones(5, 1, 5), mg.ones(0, 5))] == [(5, 0, 5), (5, 0, 1)]
    with pytest.raises(RuntimeError, match=r"shapes \(9, 1, 6\) and \(5, 7\) cannot be broadcast"):
        op(mg.ones(9, 1, 6), mg.ones(5, 7))
