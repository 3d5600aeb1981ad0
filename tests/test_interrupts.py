"""Training goes on after Ctrl-C, and beside a thread that saves. MINIGRAD_STRESS=1000 gives the long versions."""

import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import minigrad as mg
from minigrad import nn
from minigrad.runtime.interrupts import uninterrupted

SIGNALS = int(os.environ.get("MINIGRAD_STRESS", 60))
SAVES = SIGNALS // 10
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

# It says "ready" from inside the `try`, and gets one signal for each time that it does.
TRAINING = """
import gc, os, signal, sys, threading, warnings, minigrad as mg
from minigrad import nn
from minigrad.utils.data import DataLoader, TensorDataset
signal.signal(signal.SIGINT, signal.default_int_handler)
warnings.simplefilter("error", UserWarning)
kind, count = sys.argv[1], int(sys.argv[2])
mg.manual_seed(0)
mg.set_num_threads(2)
model = nn.Sequential(*[m for _ in range(5) for m in (nn.Linear(32, 32), nn.GELU())], nn.Linear(32, 1))
optimizer = mg.optim.AdamW(model.parameters())
x = mg.randn(4096, 32)
data = TensorDataset(x, x[:, :1] * x[:, 1:2])
loader = DataLoader(data, 1024, shuffle=True, num_workers=2 * (kind == "workers"))
def plain(x, y):
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    return loss
def epoch():
    return [step(*batch) for batch in loader][-1].item()
if kind == "workers":
    list(loader)
import numpy.random  # Python itself may lose a signal during an import
for number in range(count):
    if number % 20 == 0:  # so that signals meet recordings too
        step = mg.compile(plain, fullgraph=True, disable=kind != "compiled")
    try:
        os.write(1, b"ready\\n")
        while True:
            epoch()
    except KeyboardInterrupt:
        assert mg.is_grad_enabled() and sys.gettrace() is None and gc.isenabled()
# Another thread finds no lock taken, even those for compiling.
other = threading.Thread(target=lambda: mg.randn(300, 300).sinh().sum().item())
other.start()
other.join()
for _ in range(200):
    step(*data[:1024])
loss = epoch()
if kind == "compiled":
    mg.autograd.explain(step)  # raises unless it replays
print(loss)
"""


@posix
@pytest.mark.parametrize("kind", ["eager", "compiled", "workers"])
def test_every_signal_arrives_and_training_goes_on(kind, tmp_path):
    choice, lines, errors = random.Random(0), queue.SimpleQueue(), tmp_path / "errors"
    command = [sys.executable, "-c", TRAINING, kind, str(SIGNALS)]
    with errors.open("w") as file, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=file, text=True) as child:
        threading.Thread(target=lambda: [*map(lines.put, child.stdout), lines.put("")], daemon=True).start()
        try:
            for number in range(SIGNALS):
                assert lines.get(timeout=120) == "ready\n", (number, errors.read_text())
                time.sleep(choice.uniform(0, choice.choice([0.005, 0.02, 0.02, 0.1])))
                child.send_signal(signal.SIGINT)
            loss = lines.get(timeout=300)
            assert child.wait(60) == 0, errors.read_text()
        except queue.Empty:
            pytest.fail(f"signal {number} was lost, or the process hangs\n{errors.read_text()}")
        finally:
            child.kill()
    assert errors.read_text() == ""
    assert float(loss) < 0.2  # 1 before training


@posix
def test_a_signal_that_is_held_back_arrives_afterwards():
    code = """
import signal
from minigrad.runtime.interrupts import uninterrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    with uninterrupted():
        with uninterrupted():
            signal.raise_signal(signal.SIGINT)
        print("finished")
except KeyboardInterrupt:
    print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["finished", "True"]
    with ThreadPoolExecutor(1) as executor:  # where Python allows no handlers
        assert executor.submit(uninterrupted()(abs), -1).result() == 1


@posix
def test_a_signal_that_is_held_back_in_one_module_arrives_as_soon_as_that_returns():
    code = """
import signal
from minigrad.runtime.interrupts import uninterrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
inner = {"__name__": "inner", "signal": signal}
is_inner = lambda frame: frame.f_globals is inner
try:
    with uninterrupted(is_inner), uninterrupted(is_inner):
        exec("signal.raise_signal(signal.SIGINT); [abs(1) for _ in range(9)]; print('finished')", inner)
        print("too late")
except KeyboardInterrupt:
    print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["finished", "True"]


@pytest.mark.parametrize("compiled", [False, True])
def test_saves_beside_training_load_and_hold_whole_tensors(compiled, tmp_path):
    # All elements get the same updates, so a tensor is whole if they are equal, and the file if all tensors are.
    weights = [nn.Parameter(mg.zeros(size)) for size in (10, 3000, 100_000, 1_000_000, 2_000_000)]
    optimizer, path = mg.optim.SGD(weights, lr=1), tmp_path / "state"

    @mg.compile(disable=not compiled)
    def step():
        optimizer.zero_grad()
        sum(x.sum() for x in weights).backward()
        optimizer.step()

    for _ in range(4):
        step()
    with ThreadPoolExecutor(1) as executor:
        for _ in range(SAVES):
            with warnings.catch_warnings(record=True, action="always") as caught:
                saving = executor.submit(mg.save, weights, path)
                while not saving.done():
                    step()
                saving.result()
            values = [{x.min().item(), x.max().item()} for x in mg.load(path)]
            assert all(len(each) == 1 for each in values)
            assert caught or len(set.union(*values)) <= 2  # it may have come between two updates of one step
