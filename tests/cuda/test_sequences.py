"""`scan`, the recurrent layers and Python steps on a GPU, against the CPU."""

import copy

import pytest

import minigrad as mg
from minigrad import nn
from tests.compiler.test_python_steps import CountingAdam, route
from tests.compiler.test_scan import check_random_step
from tests.compiler.test_values import assert_close

pytestmark = pytest.mark.filterwarnings("error:(scan|compile)")


def test_a_random_step(gpu):
    check_random_step(7, 2e-3, mg.float32, gpu.name)


def test_an_lstm_on_packed_sequences(gpu):
    layer, sequences, found = nn.LSTM(3, 4), [mg.randn(length, 3) for length in (2, 5, 4)], []
    for device in ("cpu", gpu.name, gpu.name):
        moved = copy.deepcopy(layer).to(device)
        output, (h, c) = moved(nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False).to(device))
        found.append([output.data, h, *mg.autograd.grad(output.data.sum() + c.sum(), list(moved.parameters()))])
    assert_close(found[1] + found[2], found[0] * 2, 1e-5)


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_python_steps_split_the_graph(gpu, mode):
    def train(model, compile):
        optimizer = CountingAdam(model.parameters(), 0.1)

        @compile
        def step(x):
            optimizer.zero_grad()
            loss = route(model(x).tanh()).square().sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return step, [step(x.to(model.weight.device)) for _ in range(12)]

    model, x = nn.Linear(3, 3), mg.randn(4, 3)
    step, losses = train(copy.deepcopy(model).to(gpu.name), mg.compile(fullgraph=True, mode=mode))
    assert_close(losses, train(model, lambda step: step)[1], 1e-4)
    assert str(mg.autograd.explain(step)).count("replayed in") == 4
