"""Ctrl-C at each place in turn where Python can deliver it. MINIGRAD_STRESS=1000 tries more of them."""

import dis
import gc
import os
import random
import sys
import warnings

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.engine.mode import mode
from minigrad.ops.autocast import autocast_state
from minigrad.runtime import memory
from minigrad.utils.checkpoint import checkpoint

PLACES = 5 * int(os.environ.get("MINIGRAD_STRESS", 60))
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")


def run(work, target=None):
    """Raises at the start of a function, or after a native call, if that is `target`. Returns all such places."""
    places = {}

    def watch(frame, event, arg):
        code, caller = frame.f_code, frame.f_back
        starts = event == "call" and code.co_code[frame.f_lasti] == dis.opmap["RESUME"]  # a closed generator does not
        if (starts or event == "c_return") and code is not run.__code__:
            place = code, frame.f_lasti, caller.f_code, caller.f_lasti
            if place == target:
                places["struck"] = None
                raise KeyboardInterrupt
            places[place] = None

    gc.disable()  # other packages' garbage has finalizers
    sys.setprofile(watch)
    try:
        work()
    except KeyboardInterrupt as error:
        return error  # a notebook too holds on to the traceback
    finally:
        sys.setprofile(None)
        gc.enable()
    assert "struck" not in places, f"lost in {target}"
    return list(places)


class Double(mg.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def works():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.Dropout(0.1)), mg.randn(4200, 4)
    optimizer, weights = mg.optim.AdamW(model.parameters()), dict(nn.Linear(4, 4).named_parameters("0"))

    def step():
        optimizer.zero_grad()
        with mg.autocast():
            y = Double.apply(model(x))
        y.sum().backward()
        optimizer.step()

    def modes():
        with mg.no_grad(), mg.autocast(), mg.autograd.detect_anomaly():
            model(x[:2])
        with mg.autograd.detect_anomaly():
            checkpoint(model[0], x[:2]).sum().backward()

    def transforms():
        mg.vmap(mg.func.grad(lambda w, x: mg.func.functional_call(model[:2], w, x).sum()), (None, 0))(weights, x[:2])
        mg.autograd.functional.jacobian(model[0], x[0])

    def recording():
        mg.compile(step, fullgraph=True)()

    return model, {"eager": step, "replay": mg.compile(step, fullgraph=True)} | {
        work.__name__: work for work in (modes, transforms, recording)
    }


@pytest.mark.parametrize("kind", ["eager", "replay", "modes", "transforms", "recording"])
def test_an_interrupt_arrives_and_leaves_no_mode_behind(kind):
    model, kinds = works()
    work, cache = kinds[kind], memory._cache

    def state():
        return dict(vars(mode)), autocast_state.dtypes, sys.gettrace(), [*map(id, model.parameters())]

    for _ in range(6):
        work()
    before, places, struck = state(), run(work), 0
    count = min(PLACES // (20 if kind == "recording" else 1), len(places))
    with warnings.catch_warnings(action="error", category=UserWarning):
        for place in random.Random(0).sample(places, count):
            struck += isinstance(error := run(work, place), KeyboardInterrupt)
            assert state() == before, place
            del error
            assert state() == before and cache.size == sum(cache.leases.values()), place
            work()
    assert struck > count * 0.9
