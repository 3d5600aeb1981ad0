"""Jacobians, anomaly mode and drawings."""

import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.autograd import Function, detect_anomaly, gradcheck, set_detect_anomaly, to_dot
from minigrad.autograd.functional import hessian, jacobian
from minigrad.utils.checkpoint import checkpoint


def leaf(*values):
    return mg.tensor(values, requires_grad=True)


def assert_same_nest(ours, theirs):
    if isinstance(theirs, tuple):
        assert isinstance(ours, tuple) and len(ours) == len(theirs)
        for pair in zip(ours, theirs):
            assert_same_nest(*pair)
    else:
        assert not ours.requires_grad
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-12, atol=1e-14, strict=True)


@pytest.mark.parametrize(
    ("tool", "func", "shapes"),
    [
        ("jacobian", lambda x: x.softmax(-1), [(2, 3)]),
        ("jacobian", lambda x: (x.sum(), x.T.exp()), [(2, 3)]),
        ("jacobian", lambda x, y: x @ y, [(2, 3), (3,)]),
        ("jacobian", lambda x, y: (x * y, y, x.detach()), [(2,), ()]),
        ("hessian", lambda x: x.logsumexp(0).square().sum(), [(2, 3)]),
        ("hessian", lambda x, y: (x @ y).tanh().sum(), [(2, 3), (3,)]),
        ("hessian", lambda x, y: x.sum(), [(2,), (3,)]),
    ],
)
def test_matrices_match_pytorch(torch, rng, tool, func, shapes):
    arrays = [rng.standard_normal(shape) for shape in shapes]

    def run(library):
        inputs = tuple(map(library.tensor, arrays))
        return getattr(library.autograd.functional, tool)(func, inputs if len(inputs) > 1 else inputs[0])

    with mg.no_grad():
        assert_same_nest(run(mg), run(torch))


@pytest.mark.parametrize("tool", [jacobian, hessian])
def test_matrices_can_be_differentiated(tool):
    x = leaf(0.3, 0.8)
    assert tool(lambda x: x.logsumexp(0), x, create_graph=True).requires_grad
    assert gradcheck(lambda x: tool(lambda x: x.logsumexp(0), x, create_graph=True), x)


def test_one_tensor_as_two_inputs():
    x = leaf(3.0)
    assert [block.item() for block in jacobian(lambda a, b: a * b * b, (x, x), create_graph=True)] == [9, 18]
    assert x.grad is None


def test_bad_matrices():
    with pytest.raises(RuntimeError, match="does not depend on input 1"):
        jacobian(lambda x, y: x * 2, (mg.ones(2), mg.ones(2)), strict=True)
    with pytest.raises(RuntimeError, match=r"one element, not shape \(2,\)"):
        hessian(mg.exp, mg.ones(2))
    with pytest.raises(TypeError, match="must return tensors, not float"):
        jacobian(lambda x: 1.0, mg.ones(2))


def test_anomaly_in_forward_names_the_op_and_the_line():
    with detect_anomaly(), pytest.raises(RuntimeError, match="log made the first NaN, in 1 element ") as error:
        (leaf(1.0, 3.0) - 2).log().exp()
    assert "input 0: float32, shape (2,), from -1 to 1" in str(error.value)
    assert f"test_inspection.py:{error.tb.tb_lineno}\n    (leaf(1.0, 3.0) - 2).log()" in str(error.value)


def test_anomaly_in_an_edit():
    x = mg.zeros(2)
    with detect_anomaly(), pytest.raises(RuntimeError, match="div made the first NaN"):
        x /= 0


def test_anomaly_in_backward_names_the_forward_line():
    with detect_anomaly():
        root = leaf(0.0).sqrt()
        with pytest.raises(RuntimeError, match=r"(?s)backward of sqrt made the first NaN.*root = leaf\(0.0\)"):
            (root * 0).backward()


def test_anomaly_in_a_functions_backward():
    class Broken(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return mg.tensor([math.nan])

    with detect_anomaly(), pytest.raises(RuntimeError, match="backward of Broken made the first NaN"):
        Broken.apply(leaf(1.0)).backward()


def test_nan_from_outside_is_not_blamed_on_an_op():
    data, weight = mg.tensor([math.nan, 2.0]), leaf(1.0)
    with detect_anomaly():
        (mg.where(data.isnan(), 0, data) * weight).sum().backward()
        with pytest.raises(RuntimeError, match="backward of mul was given NaN"):
            (data * weight).sum().backward()


def test_anomaly_mode_is_quiet_on_a_healthy_model():
    layer, x = nn.BertLayer(8, 2), mg.randn(2, 3, 8)
    with detect_anomaly():
        checkpoint(layer, x, mg.tensor([[1, 1, 0], [0, 0, 0]])).sum().backward()
    assert all(parameter.grad is not None for parameter in layer.parameters())


def test_anomaly_mode_switches():
    set_detect_anomaly(True)
    try:
        with set_detect_anomaly(False):
            assert leaf(-1.0).log().isnan()
        with pytest.raises(RuntimeError, match="first NaN"):
            leaf(-1.0).log()
    finally:
        set_detect_anomaly(False)
    with detect_anomaly():
        pass
    assert leaf(-1.0).log().isnan()


def test_drawing_shows_what_each_node_keeps():
    x = mg.ones(2, 3).requires_grad_()
    y = x.tanh()
    assert to_dot(y * y + x, {'a "b"': x}).splitlines() == [
        "digraph {",
        '  label="kept for backward: 24 B";',
        "  node [shape=box, style=filled];",
        r'  n0 [label="a \"b\"\nfloat32 (2, 3)", fillcolor=lightblue];',
        r'  n1 [label="tanh\nkeeps result: float32 (2, 3), 24 B", fillcolor=moccasin];',
        "  n0 -> n1;",
        r'  n2 [label="mul\nkeeps input 0: float32 (2, 3), 24 B\nkeeps input 1: float32 (2, 3), 24 B", '
        "fillcolor=moccasin];",
        '  n1 -> n2 [label=" 0"];',
        '  n1 -> n2 [label=" 1"];',
        '  n3 [label="add", fillcolor=white];',
        '  n2 -> n3 [label=" 0"];',
        '  n0 -> n3 [label=" 1"];',
        r'  out0 [label="output\nfloat32 (2, 3)", fillcolor=palegreen];',
        "  n3 -> out0;",
        "}",
    ]


def test_drawing_of_checkpointed_and_freed_graphs():
    calls = []
    y = checkpoint(lambda x: calls.append(1) or x.sin(), leaf(1.0))
    assert "sin\\nrecomputes" in to_dot(y) and calls == [1]
    y.backward()
    assert "sin\\nfreed by backward" in to_dot(y)
    with pytest.raises(RuntimeError, match="to_dot: output 0 does not require grad"):
        to_dot(mg.ones(1))
