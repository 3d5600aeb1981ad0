import math

import numpy as np
import pytest

import minigrad as mg
from minigrad import distributions as D
from minigrad.kernels.kernel import cpu_target


@pytest.fixture(autouse=True, scope="module")
def without_compiling():
    with cpu_target("numpy"):
        yield


#: How to make one from a (2, 3) tensor of numbers from 0 to 1, and values that it can take.
KINDS = {
    "normal": (lambda D, x: D.Normal(x[0], x[:, :1]), [[[0.5]], [[-2.0]]]),
    "uniform": (lambda D, x: D.Uniform(-x, 1), [0.0, 0.5, 1.0]),
    "categorical": (lambda D, x: D.Categorical(x), [[0, 2], [1, 1], [2, 0]]),
    "categorical logits": (lambda D, x: D.Categorical(logits=9 * x), [2.0, 0.0]),
    "bernoulli": (lambda D, x: D.Bernoulli(x), [0.0, 1.0, 1.0]),
    "bernoulli logits": (lambda D, x: D.Bernoulli(logits=9 * x - 4), [[0.0], [1.0]]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_values_and_gradients_are_pytorchs(kind, torch):
    make, values = KINDS[kind]

    def run(lib):
        x = lib.tensor(np.random.default_rng(0).uniform(0.1, 0.9, (2, 2, 3)), requires_grad=True)
        x.data[0, 0, 0] = 0.5  # where the logit changes sign
        p, q, value = make(lib.distributions, x[0]), make(lib.distributions, x[1]), lib.tensor(np.array(values))
        found = [p.log_prob(value), p.entropy(), lib.distributions.kl_divergence(p, q)]
        found += [p.probs, p.logits] if "categorical" in kind else [p.mean, p.variance, p.stddev]
        found += [p.cdf(value)] if kind == "normal" else []
        found += [lib.autograd.grad(y[y.isfinite()].sum(), x, retain_graph=True)[0] for y in found]
        samples = [p.sample(), p.sample((4, 1))]
        facts = [(y.shape, y.numpy().dtype, y.requires_grad) for y in samples], p.batch_shape, p.has_rsample
        return [y.detach().numpy() for y in found], facts

    (actual, facts), (expected, their_facts) = run(mg), run(torch)
    assert facts == their_facts
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("p", "mean", "variance"),
    [
        (D.Normal(mg.tensor([1.0, -3.0]), 2), [1, -3], 4),
        (D.Uniform(1, mg.tensor([4.0, 7.0])), [2.5, 4], [0.75, 3]),
        (D.Bernoulli(mg.tensor([0.1, 0.5])), [0.1, 0.5], [0.09, 0.25]),
        (D.Categorical(mg.tensor([[1.0, 0, 3], [1, 1, 0]])), [1.5, 0.5], [0.75, 0.25]),
    ],
)
def test_samples_have_their_moments(p, mean, variance):
    samples = p.sample((40_000,)).numpy()
    np.testing.assert_allclose(samples.mean(0), mean, atol=0.04)
    np.testing.assert_allclose(samples.var(0), np.broadcast_to(variance, 2), rtol=0.06)


def test_rsample_passes_gradients_on():
    a, b = mg.tensor(1.0, requires_grad=True), mg.tensor(3.0, requires_grad=True)
    x = D.Normal(a, b).rsample()
    assert mg.stack(mg.autograd.grad(x, (a, b))).tolist() == pytest.approx((1, (x.item() - 1) / 3), abs=1e-6)
    x = D.Uniform(a, b).rsample()
    assert mg.stack(mg.autograd.grad(x, (a, b))).tolist() == pytest.approx(
        ((3 - x.item()) / 2, (x.item() - 1) / 2), abs=1e-6
    )


def test_impossible_outcomes():
    logits = mg.tensor([0.0, -math.inf, 0.0], requires_grad=True)
    masked, even = D.Categorical(logits=logits), D.Categorical(mg.ones(3))
    found = [masked.entropy(), D.kl_divergence(masked, even), D.kl_divergence(masked, masked)]
    assert [y.item() for y in found] == pytest.approx([math.log(2), math.log(1.5), 0])
    assert mg.autograd.grad(sum(found), logits)[0].isfinite().all()
    assert D.kl_divergence(even, masked) == math.inf
    p, q = D.Bernoulli(mg.tensor([0.5, 0.5, 0, 1, 0])), D.Bernoulli(mg.tensor([0, 1, 0, 1, 0.5]))
    assert D.kl_divergence(p, q).tolist() == pytest.approx([math.inf, math.inf, 0, 0, math.log(2)], abs=1e-5)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: D.Normal(0, -1), "scale must be positive, not -1"),
        (lambda: D.Normal(math.nan, 1), "loc must be a number"),
        (lambda: D.Uniform(2, 1), "below high"),
        (lambda: D.Uniform(0, 1).log_prob(mg.tensor(2.0)), "from low to high, not 2"),
        (lambda: D.Bernoulli(1.5), "from 0 to 1, not 1.5"),
        (lambda: D.Bernoulli(0.5, 0.5), "either"),
        (lambda: D.Bernoulli(0.5).log_prob(mg.tensor(0.5)), "0 or 1"),
        (lambda: D.Categorical(mg.tensor([2.0, -1.0])), "from 0 to 1, not -1"),
        (lambda: D.Categorical(logits=mg.tensor([0, math.nan])), "not nan"),
        (lambda: D.Categorical(mg.ones(2)).log_prob(mg.tensor(-1)), "an index, not -1"),
    ],
)
def test_bad_arguments_are_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_checks_can_be_turned_off_and_kinds_do_not_mix():
    assert D.Uniform(0, 1, validate_args=False).log_prob(mg.tensor(2.0)) == -math.inf
    with pytest.raises(NotImplementedError, match="from Uniform to Normal"):
        D.kl_divergence(D.Uniform(0, 1), D.Normal(0, 1))


def test_a_compiled_step_draws_anew(replays):
    def step(x):
        p, q = D.Categorical(logits=x), D.Normal(x, 2.0)
        return p.log_prob(p.sample((3,))) + q.log_prob(q.rsample())

    def run(function):
        mg.manual_seed(0)
        return [function(mg.arange(3.0)).tolist() for _ in range(5)]

    np.testing.assert_allclose(run(mg.compile(step, fullgraph=True)), run(step), rtol=1e-6)
    assert replays
