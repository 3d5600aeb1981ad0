import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn


@pytest.fixture
def threads():
    before = mg.get_num_threads()
    yield mg.set_num_threads
    mg.set_num_threads(before)


def python(code, **environment):
    environment = {key: value for key, value in (os.environ | environment).items() if value is not None}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=120)
    return done.stdout.strip() if done.returncode == 0 else done.stderr


def test_kernels_give_the_same_bits_on_any_number_of_threads(threads):
    norm, x = nn.LayerNorm(300), mg.randn(500, 300)
    results = []
    for count in (1, 2, 5):
        threads(count)
        results.append(mg.autograd.grad(norm(x).tanh().sum(), norm.weight)[0])
    assert all(mg.equal(result, results[0]) for result in results)


@pytest.mark.parametrize(
    "shapes", [((300, 90), (90, 70)), ((70, 90), (90, 300)), ((2, 150, 90), (2, 90, 99)), ((7, 1, 9, 5), (3, 5, 4))]
)
def test_float64_products_in_any_layout(shapes, rng):
    a, b = (rng.standard_normal(shape) for shape in shapes)
    for layout in (np.asarray, np.asfortranarray, lambda x: x[..., ::-1, ::-1], lambda x: x.repeat(2, -2)[..., ::2, :]):
        np.testing.assert_allclose(
            mg.from_numpy(layout(a)) @ mg.from_numpy(layout(b)), layout(a) @ layout(b), atol=1e-12
        )


def test_several_python_threads_train_at_once(threads):
    threads(2)
    block, inputs = nn.BertMLP(48, dropout=0.0), [mg.randn(400 + index, 48) for index in range(8)]

    def gradient(x):
        return mg.autograd.grad(block(x)[:, 0].sum(), block.intermediate.dense.weight)[0]

    with ThreadPoolExecutor(4) as executor:
        together = list(executor.map(gradient, inputs * 5))
    assert all(map(mg.equal, together, [gradient(x) for x in inputs] * 5))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_computes_while_its_parent_does():
    code = """
import os, threading, minigrad as mg
mg.set_num_threads(2)
x = mg.ones(300, 300)
def work():
    while True:
        (x @ x + mg.rand(1)).tanh()
threading.Thread(target=work, daemon=True).start()
for _ in range(5):
    if os.fork() == 0:
        os._exit(int((x @ x + mg.rand(1) * 0).sigmoid().sum().item() != 90000))
    print(os.wait()[1], end="")
"""
    assert python(code) == "00000"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_the_default_follows_the_environment():
    report = "import minigrad; print(minigrad.get_num_threads())"
    assert python(report, OMP_NUM_THREADS=None) == str(len(os.sched_getaffinity(0)))
    assert python(report, OMP_NUM_THREADS="1") == "1"
    pinned = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    assert python(pinned + report, OMP_NUM_THREADS=None) == "1"
    with pytest.raises(ValueError, match="got 0"):
        mg.set_num_threads(0)


def test_the_target_follows_the_environment():
    code = "import minigrad as mg; print('define void' in mg.autograd.explain(mg.exp, mg.ones(2)).code)"
    assert [python(code, MINIGRAD_KERNELS=name) for name in (None, "numpy")] == ["True", "False"]
    assert "must be 'llvm' or 'numpy'" in python(code, MINIGRAD_KERNELS="fast")


def test_numpy_stands_in_for_a_missing_llvmlite():
    code = "import sys; sys.modules['llvmlite'] = None; import minigrad as mg; x = mg.ones(3, 3); print((x @ x).sum())"
    assert python(code, MINIGRAD_KERNELS=None) == "tensor(27.)"
