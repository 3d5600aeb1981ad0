"""The checker on functions and modules of PyTorch and JAX."""

import numpy as np
import pytest

from minigrad.autograd import CoverageWarning, KinkWarning, gradcheck, gradgradcheck
from tests.autograd.layers import Mistake
from tests.autograd.test_gradcheck_mistakes import report
from tests.autograd.test_gradcheck_mutations import SETTINGS, is_explained, verdict

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def torch_square(torch, factor):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return (2 * factor * grad.half() * ctx.saved_tensors[0]).to(torch.bfloat16)

    return Square.apply


@pytest.mark.parametrize("setting", SETTINGS)
def test_pytorch_functions(torch, setting):
    assert verdict(Mistake("prelu"), setting, lib=torch) is True
    mistake = Mistake("prelu", "factor", "gradient", 1, 1.01)
    assert is_explained(mistake, verdict(mistake, setting, lib=torch))


@pytest.mark.parametrize("captured", [False, True])
def test_a_pytorch_module_is_checked_and_left_as_it_was(torch, captured):
    class Gated(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.gate, self.square, self.calls = torch.nn.Parameter(torch.zeros(3)), torch_square(torch, factor), 0

        def forward(self, x):
            self.calls += 1
            return x + self.square(self.gate) * x

    def model(factor):
        return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(), Gated(factor))

    def function(net):
        return (lambda x: net(x).float()) if captured else net

    right, x, calls = model(1), torch.randn(4, 3, requires_grad=True), []
    right[0].weight.register_hook(calls.append)
    before, state = {name: each.clone() for name, each in right.state_dict().items()}, torch.get_rng_state()
    assert gradcheck(function(right), x)
    torch.testing.assert_close(dict(right.state_dict()), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and torch.get_default_dtype() == torch.float32
    assert not calls and not right[3].calls and all(p.grad is None for p in (x, *right.parameters()))
    text = report(function(model(2)), x)
    assert ("captured net.3.gate" if captured else "parameter 3.gate") in text and "is 2 times" in text


def test_pytorch_kinks_second_derivatives_and_gaps(torch):
    x = torch.tensor([-0.7, 0.0, 2.0], requires_grad=True)
    with pytest.warns(KinkWarning, match="1 of 3"):
        assert gradcheck(torch.relu, x)
    assert gradgradcheck(lambda x: {"y": torch_square(torch, 1)(x).sin()}, x, torch.ones(3))
    with pytest.raises(TypeError, match="complex"):
        gradcheck(lambda x: (x, torch.fft.fft(x)), x)
    with pytest.raises(ValueError, match="returns only float"):
        gradcheck(lambda x: x.sum().item(), x)


@pytest.mark.parametrize("factor", [1, 0.5])
def test_other_references_to_pytorch_tensors(torch, factor):
    square, linear, free = torch_square(torch, factor), torch.nn.Linear(2, 2), torch.randn(2, requires_grad=True)
    x, weight = torch.randn(2, requires_grad=True), linear.weight
    for function in lambda _: square(x), lambda x: linear(x) @ square(weight), lambda x: x * square(free) * free:
        assert bool(gradcheck(function, x, raise_exception=False)) == (factor == 1)


def test_a_pytorch_modules_caches_and_generators_stay_as_they_were(torch):
    class Caching(torch.nn.Module):
        def forward(self, x):
            return x @ self.cache.setdefault(3, torch.eye(3)) * torch.rand(3, generator=self.generator)

    model = Caching()
    model.cache, model.generator = {}, torch.Generator()
    state = model.generator.get_state()
    assert gradcheck(model, torch.randn(3, requires_grad=True))
    assert not model.cache and torch.equal(model.generator.get_state(), state)


def test_float32_from_numpy_in_pytorch_limits_the_verdict(torch):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(np.sin(x.detach().numpy().astype(np.float32)))

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    with pytest.warns(CoverageWarning, match="float32"):
        assert gradcheck(lambda x: Sine.apply(x) * 2, torch.tensor([0.3, -0.8], requires_grad=True))


def jax_square(jax, factor):
    square = jax.custom_vjp(lambda x: x * x)
    square.defvjp(lambda x: (x * x, x), lambda x, grad: (2 * factor * grad * x,))
    return square


def test_jax_functions(jax):
    def model(factor):
        def apply(parameters, x, key):
            keep = jax.random.bernoulli(key, 0.8, x.shape)
            return x * keep + parameters["gate"] * jax_square(jax, factor)(x)

        return jax.jit(apply)

    inputs = {"gate": jax.numpy.zeros(3)}, jax.numpy.array([0.5, -1.2, 2.0]), jax.random.key(0)
    assert gradgradcheck(model(1), inputs)
    assert "input 1 (x)" in report(model(-1), inputs)
    assert "is 1/2 times" in report(jax_square(jax, 0.5), inputs[1])
    assert jax.numpy.ones(1).dtype == "float32"


def test_a_cast_in_jax_limits_the_verdict(jax):
    x = jax.numpy.array([0.5, -1.2, 2.0])
    with pytest.warns(CoverageWarning, match="float32"):
        assert gradcheck(lambda x: x.astype("float32") ** 2, x)
    assert "Inconclusive" in report(lambda x: jax_square(jax, 1.01)(x).astype("bfloat16"), x)
