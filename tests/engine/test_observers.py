"""All work on tensors passes through `apply`."""

import sys
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.engine.mode import Observer, mode, observing
from minigrad.engine.op import apply
from minigrad.formula.lower import lower
from minigrad.kernels.kernel import cpu_target, prepared
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint


class Recorder(Observer):
    def __init__(self):
        self.steps = []

    def applied(self, op, args, results, node):
        self.steps.append((op, list(args), list(results), mode.differentiating))

    def replay(self, given):
        """Apply the same ops to `given`, which maps arrays by identity. Any other tensor must be an earlier result."""
        for op, args, results, _ in self.steps:
            operands = [given[id(x._array)] if mg.is_tensor(x) else x for x in args]
            out = [] if op.is_view else [given[id(y._array)] for y in results if id(y._array) in given]
            again = apply(op, operands, out)
            given |= {id(y._array): new for y, new in zip(results, again if isinstance(again, tuple) else [again])}
        return given


@pytest.mark.parametrize("mixed", [False, True], ids=["float32", "autocast"])
def test_an_observer_sees_every_op_of_a_training_step(mixed):
    """What it saw is enough to do the step again, to the bit, from the tensors that there were before."""
    embedding, layer, head = nn.Embedding(11, 8, padding_idx=0), nn.BertLayer(8, 2), nn.Linear(8, 11)
    parameters = [p for module in (embedding, layer, head) for p in module.parameters()]
    optimizer = mg.optim.AdamW(parameters, lr=0.1)

    def step():
        optimizer.zero_grad()
        ids = mg.randint(11, (3, 5))
        with mg.autocast(enabled=mixed):
            logits = head(checkpoint(layer, embedding(ids) + mg.randn(8), ids != 0))
        F.cross_entropy(logits[ids != 3], logits.argmin(-1)[ids != 3]).backward()
        nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()

    step()
    state = parameters + [x for each in optimizer.state.values() for x in each.values() if mg.is_tensor(x)]
    copies = {id(x._array): x.detach().clone() for x in state}
    with observing(recorder := Recorder()):
        step()
    assert not any(mg.equal(x, copies[id(x._array)]) for x in state)
    with mg.no_grad():
        replayed = recorder.replay(copies)
    for x in state + [p.grad for p in parameters]:
        np.testing.assert_array_equal(replayed[id(x._array)].numpy(), x.numpy())

    names = [op.name for op, *_ in recorder.steps]
    assert names.count("adam") == names.count("sum_of_squares") == len(parameters)
    assert {"integers", "normal", "argmin", "attention"} <= set(names)
    causes = {op.name: node.name() for op, _, _, node in recorder.steps if node}
    assert (causes["gelu backward"], causes["add_at"], "adam" in causes) == ("gelu", "embedding", False)


@pytest.mark.parametrize("rows", [4, 512])
def test_a_warm_step_passes_few_files(rows):
    linear, x, files = nn.Linear(64, 64), mg.randn(rows, 64), set()
    with cpu_target("llvm"):
        for profile in (None, None, lambda frame, *_: files.add(Path(frame.f_code.co_filename))):
            sys.setprofile(profile)
            F.gelu(linear(x)).sum().backward()
            sys.setprofile(None)
    ours = sorted(path.name for path in files if path.is_relative_to(Path(mg.__file__).parent))
    assert 10 < len(ours) <= 18, ours


def test_second_derivatives_are_prepared_once():
    model, x = nn.Sequential(nn.Linear(2, 5), nn.Tanh(), nn.Linear(5, 1)), mg.randn(7, 2, requires_grad=True)
    seen = []
    with cpu_target("llvm"):
        for _ in range(4):
            (slope,) = mg.autograd.grad(model(x).sum(), x, create_graph=True)
            (bend,) = mg.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
            bend.square().mean().backward()
            seen.append((len(prepared), lower.cache_info()))
    assert seen[1] == seen[3]


def test_an_op_can_be_used_on_several_shapes():
    with observing(recorder := Recorder()):
        mg.ones(6).reshape(6)
    op, leaves = recorder.steps[-1][0], [mg.ones(shape, requires_grad=True) for shape in ((2, 3), (3, 2))]
    (op(leaves[0]) * op(leaves[1])).sum().backward()
    assert [x.grad.shape for x in leaves] == [(2, 3), (3, 2)]
