"""Small names of PyTorch's that scripts call, and the errors for those that are left out on purpose."""

import itertools
import math
import subprocess
import sys

import mpmath
import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.kernel import cpu_target


@pytest.fixture(autouse=True, scope="module")
def without_compiling():
    with cpu_target("numpy"):
        yield


def test_pytorchs_module_paths_can_be_imported_and_nothing_is_loaded_before():
    code = """
import sys, minigrad
assert not {f"minigrad.{name}" for name in ("linalg", "distributions", "optim", "nn", "testing")} & set(sys.modules)
from minigrad.nn.modules.batchnorm import _BatchNorm
from minigrad.distributions.categorical import Categorical
assert issubclass(minigrad.nn.BatchNorm2d, _BatchNorm) and Categorical is minigrad.distributions.Categorical
assert minigrad.nn.modules.module.Module is minigrad.nn.modules.Module is minigrad.nn.Module
assert not minigrad.jit.is_scripting()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("owner", "name", "words"),
    [
        (mg, "complex64", "complex numbers; keep"),
        (mg.linalg, "eig", "linalg.eigh"),
        (mg, "fft", "numpy.fft"),
        (mg, "sparse_coo_tensor", "use dense ones"),
        (mg.ones(1), "to_sparse", "use dense ones"),
        (mg, "onnx", "state_dict"),
        (mg.jit, "script", "minigrad.compile"),
        (mg, "unknown", "no attribute 'unknown'$"),
        (mg, "_foreach_unknown", "no attribute '_foreach_unknown'$"),
    ],
)
def test_a_name_that_is_left_out_says_what_to_use(owner, name, words):
    with pytest.raises(AttributeError, match=words):
        getattr(owner, name)


def test_the_meta_device_says_what_to_do():
    with pytest.raises(ValueError, match="leaves out the meta device; build the model on the CPU"):
        mg.empty(1, device="meta")


FOREACH = {
    "add": lambda f, xs, ys: f(xs, ys, alpha=2),
    "mul_": lambda f, xs, ys: f(xs, [2, 3]),
    "div_": lambda f, xs, ys: f(xs, ys[0].sum()),
    "lerp_": lambda f, xs, ys: f(xs, ys, 0.25),
    "addcdiv_": lambda f, xs, ys: f(xs, ys, ys[::1], [2, 3]),
    "addcmul": lambda f, xs, ys: f(xs, ys, ys, ys[0].detach()[:2]),
    "addcmul_": lambda f, xs, ys: f(xs, ys, ys, value=2),
    "maximum_": lambda f, xs, ys: f(xs, ys),
    "maximum": lambda f, xs, ys: f(xs, 0.5),
    "pow": lambda f, xs, ys: f(2, xs),
    "norm": lambda f, xs, ys: f(xs, ord=1),
    "copy_": lambda f, xs, ys: f(xs, ys),
    "zero_": lambda f, xs, ys: f(xs),
}


@pytest.mark.parametrize("name", FOREACH)
def test_foreach_is_pytorchs(name, torch):
    def run(lib):
        rng = np.random.default_rng(0)
        xs, ys = ([lib.tensor(rng.standard_normal(shape)) for shape in [(3,), (2, 2)]] for _ in range(2))
        found = FOREACH[name](getattr(lib, f"_foreach_{name}"), xs, ys)
        return [x.numpy() for x in (*xs, *(() if name.endswith("_") else found))]

    for got, want in zip(run(mg), run(torch), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-12, strict=True)


def test_foreach_edits_nothing_if_the_lists_differ():
    xs = [mg.ones(1), mg.ones(1)]
    with pytest.raises(ValueError, match=r"lengths \[1, 2\]"):
        mg._foreach_add_(xs, xs[:1])
    assert mg.cat(xs).tolist() == [1, 1]


def test_fork_rng_restores_the_state_unless_it_is_disabled():
    with pytest.raises(KeyError), mg.random.fork_rng(devices=[]):
        inside = mg.rand(3)
        raise KeyError
    with mg.random.fork_rng(enabled=False):
        assert mg.rand(3).equal(inside)
    assert not mg.rand(3).equal(inside)


def test_promote_types_and_nbytes_are_pytorchs(torch):
    names = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"
    for pair in itertools.product(names, names):
        ours, theirs = (lib.promote_types(*(getattr(lib, name) for name in pair)) for lib in (mg, torch))
        assert f"torch.{ours}" == str(theirs)
        assert mg.ones(3, 1, dtype=ours).expand(3, 2).nbytes == torch.ones(3, 1, dtype=theirs).expand(3, 2).nbytes


def test_as_strided_is_pytorchs_view(torch, rng):
    for ndim in [0, 1, 2, 3] * 5:
        size, stride = rng.integers(0, 4, ndim).tolist(), rng.integers(0, 4, ndim).tolist()
        found = []
        for lib in mg, torch:
            x = lib.arange(30.0, requires_grad=True)
            y = x[5:].view(5, 5).T.as_strided(size, stride)
            y.square().sum().backward()
            found.append((y.shape, y.tolist(), x.grad.tolist(), np.shares_memory(x.detach(), y.detach())))
        assert found[0] == found[1], (size, stride)


def test_as_strided_stays_within_the_tensor():
    x = mg.arange(6)
    for view, size, stride in (x, [4], [2]), (x, [2], [-1]), (x, [2], [1, 1]), (x[::2], [2], [1]):
        with pytest.raises(ValueError, match="as_strided"):
            view.as_strided(size, stride)
    with pytest.raises(NotImplementedError, match="storage_offset"):
        x.as_strided([2], [1], 1)


def test_logcumsumexp_of_extreme_and_masked_numbers():
    numbers = [-math.inf, -math.inf, -1e4, -math.inf, 1e4, 1e4 + 1, 0]
    x = mg.tensor(numbers, requires_grad=True)
    totals = list(itertools.accumulate(map(mpmath.exp, numbers)))
    y = mg.logcumsumexp(x, 0)
    np.testing.assert_allclose(y.detach(), [float(mpmath.log(total)) for total in totals], rtol=1e-7)
    (grad,) = mg.autograd.grad(y[2:].sum(), x, create_graph=True)
    shares = [float(sum(mpmath.exp(n) / total for total in totals[max(i, 2) :])) for i, n in enumerate(numbers)]
    np.testing.assert_allclose(grad.detach(), shares, atol=1e-6)
    share = 1 / (1 + math.e)
    bend = 2 * share * (1 - share)
    np.testing.assert_allclose(mg.autograd.grad(grad[4], x)[0], [0, 0, 0, 0, bend, -bend, 0], atol=1e-6)


def test_print_options():
    x, many = mg.tensor([0.123456, 2.5]), mg.arange(2000)
    before = repr(x), repr(many)
    try:
        mg.set_printoptions(sci_mode=True, threshold=3, edgeitems=1)
        mg.set_printoptions(precision=2)
        assert repr(x) == "tensor([1.23e-01, 2.50e+00])"
        assert repr(mg.arange(4)) == "tensor([0, ..., 3], shape=(4,))"
        mg.set_printoptions(profile="full", linewidth=10**5)
        assert len(repr(many).split(",")) == 2000 and "\n" not in repr(many)
    finally:
        mg.set_printoptions(profile="default")
    assert (repr(x), repr(many)) == before


CLOSE = [
    lambda lib: (lib.ones(2), lib.ones(2) + 1e-6, {}),
    lambda lib: (lib.ones(2), lib.ones(2) + 1e-4, {}),
    lambda lib: (lib.ones(2), lib.ones(2) + 1e-4, {"rtol": 0, "atol": 1e-3}),
    lambda lib: (lib.ones(2).double(), lib.ones(2).double() + 1e-6, {}),
    lambda lib: (lib.ones(2), lib.ones(1), {}),
    lambda lib: (lib.ones(2).half(), lib.ones(2) + 1e-4, {}),
    lambda lib: (lib.ones(2).half(), lib.ones(2) + 1e-4, {"check_dtype": False}),
    lambda lib: (lib.tensor(math.nan), lib.tensor(math.nan), {}),
    lambda lib: (lib.tensor([math.nan, math.inf]), lib.tensor([math.nan, math.inf]), {"equal_nan": True}),
    lambda lib: (lib.tensor(2**60), lib.tensor(2**60 + 1), {}),
    lambda lib: ({"a": [lib.ones(1), None], "b": 2.0}, {"b": 2.0, "a": (lib.ones(1), None)}, {}),
    lambda lib: ([lib.ones(1)], [lib.ones(1), lib.ones(1)], {}),
    lambda lib: (1.0, 1.00001, {}),
    lambda lib: (np.ones(2), np.ones(2), {}),
]


@pytest.mark.parametrize("case", CLOSE)
def test_assert_close_decides_as_pytorch_does(case, torch):
    def passes(lib):
        actual, expected, settings = case(lib)
        try:
            lib.testing.assert_close(actual, expected, **settings)
        except AssertionError:
            return False
        return True

    assert passes(mg) == passes(torch)


def test_assert_close_says_where():
    with pytest.raises(AssertionError, match=r"^step 3: 1 of 2 elements of actual\[0\] .* at \(1,\), is 5 and not 2$"):
        mg.testing.assert_close([mg.tensor([1, 5])], [mg.tensor([1, 2])], msg=lambda text: f"step 3: {text}")
