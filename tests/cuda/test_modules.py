"""Layers, models, optimizers and distributions that neither the op table nor `programs` reaches."""

import pytest

import minigrad as mg
from minigrad import distributions as D
from minigrad import linalg, models, nn
from minigrad.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from .programs import differentiated, generating
from .workloads import assert_matches_cpu, on_random, with_gradients


def layer(make, *shape):
    def workload(dtype, device):
        mg.manual_seed(0)
        module, x = make().to(device), mg.randn(shape, device=device, requires_grad=True)
        return with_gradients(module, [x]) + [p.grad for p in module.parameters()]

    return workload


def continuous(a, b):
    normal, uniform = D.Normal(a, b.exp()), D.Uniform(a, a + b.exp())
    x, y = normal.rsample(), uniform.rsample()
    return x, y, normal.log_prob(y), normal.cdf(y), uniform.entropy(), D.kl_divergence(normal, D.Normal(b, 2.0))


def discrete(a, b):
    found = []
    for kind in (D.Categorical, D.Bernoulli):
        p, q = kind(logits=a), kind(logits=b)
        found += [x := p.sample((3,)), q.log_prob(x), p.entropy(), D.kl_divergence(p, q)]
    return found


def spectra(a):
    return linalg.det(a), linalg.pinv(a[:2]), linalg.svdvals(a), linalg.eigvalsh(a + a.T), linalg.matrix_norm(a, 2)


def fitted(make):
    """The change of the weights, and of their running average."""

    def workload(dtype, device):
        mg.manual_seed(0)
        model, x = nn.Linear(8, 4, bias=False).to(device), mg.randn(16, 8, device=device)
        optimizer, start = make(model.parameters()), model.weight.detach().clone()
        average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))

        def closure():
            optimizer.zero_grad()
            (loss := (model(x) - x[:, :4]).square().mean()).backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)
            average.update_parameters(model)
        return [each.weight.detach() - start for each in (model, average.module)]

    return workload


WORKLOADS = {
    "Qwen2": differentiated(models.Qwen2ForCausalLM),
    "Qwen3": differentiated(models.Qwen3ForCausalLM),
    "Qwen3.generate": generating(models.Qwen3ForCausalLM),
    "ConvTranspose2d": layer(lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), 2, 4, 3, 3),
    "GRU": layer(lambda: nn.GRU(4, 4, bidirectional=True), 3, 2, 4),
    "RNN": layer(lambda: nn.RNN(4, 4), 3, 2, 4),
    "continuous distributions": on_random(continuous, (2, 4), (2, 4)),
    "discrete distributions": on_random(discrete, (2, 4), (2, 4)),
    "spectra": on_random(spectra, (3, 3)),
    "LBFGS": fitted(lambda weights: mg.optim.LBFGS(weights, max_iter=2)),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_they_match_the_cpu(name, gpu):
    gpu.prepare(WORKLOADS, mg.float32)
    assert_matches_cpu(WORKLOADS[name], mg.float32, gpu.name)


def test_muon(gpu):
    """Its iteration runs in bfloat16, and amplifies a difference in the rounding of a product."""
    workload = fitted(lambda weights: mg.optim.Muon(weights, lr=0.1))
    gpu.prepare({"Muon": workload}, mg.float32)
    for got, want in zip(workload(mg.float32, gpu.name), workload(mg.float32, "cpu"), strict=True):
        assert got.is_cuda and (got.cpu() - want).norm() < 0.1 * want.norm()
