"""Six kinds of research code, in PyTorch's idiom, train alike in both libraries.

Each program takes the library as `torch`, and yields its losses. The random streams differ, so a program passes what it
draws through `shared`, and its models through `initialised`.
"""

import numpy as np
import pytest

import minigrad as mg


def initialised(torch, model):
    rng = np.random.default_rng(1)
    for p in model.parameters():
        p.data.copy_(torch.tensor(0.3 * rng.standard_normal(p.shape)))
    return model


def descend(loss, *optimizers):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()


def dcgan(torch, shared):
    nn = torch.nn
    generator = nn.Sequential(
        *(nn.ConvTranspose2d(3, 4, 2, bias=False), nn.BatchNorm2d(4), nn.ReLU(True)),
        *(nn.ConvTranspose2d(4, 1, 4, 2, 1), nn.Tanh()),
    )
    critic = nn.Sequential(nn.Conv2d(1, 4, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True), nn.Conv2d(4, 1, 2), nn.Sigmoid())
    for_generator, for_critic = (
        torch.optim.Adam(initialised(torch, model).parameters(), lr=0.01, betas=(0.5, 0.999))
        for model in (generator, critic)
    )
    criterion, ones = nn.BCELoss(), torch.ones(8)
    for _ in range(5):
        real, fake = shared(torch.rand(8, 1, 4, 4)), generator(shared(torch.randn(8, 3, 1, 1)))
        loss = criterion(critic(real).view(-1), ones) + criterion(critic(fake.detach()).view(-1), 1 - ones)
        yield descend(loss, for_critic)
        yield descend(criterion(critic(fake).view(-1), ones), for_generator)


def reinforce(torch, shared):
    """Walkers on a line choose a direction and a stride, and are rewarded for staying near the origin."""
    policy = initialised(torch, torch.nn.Linear(1, 4))
    optimizer = torch.optim.SGD(policy.parameters(), lr=0.1)
    for _ in range(10):
        position, log_probs, rewards = shared(torch.randn(32)), [], []
        for _ in range(3):
            scores = policy(position[:, None])
            direction = torch.distributions.Categorical(logits=scores[:, :3])
            stride = torch.distributions.Normal(scores[:, 3], 0.5)
            chosen, length = shared(direction.sample()), shared(stride.sample())
            position = position + (chosen - 1) * length
            log_probs.append(direction.log_prob(chosen) + stride.log_prob(length))
            rewards.append(-position.abs())
        returns = torch.stack(rewards).flip(0).cumsum(0).flip(0)
        advantages = (returns - returns.mean()) / returns.std()
        yield descend(-(torch.stack(log_probs) * advantages).mean() - 0.01 * direction.entropy().mean(), optimizer)


def physics_informed(torch, shared):
    """u'' = -u, with u(0) = 0 and u'(0) = 1."""
    nn = torch.nn
    net = initialised(torch, nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))).double()
    x = torch.linspace(0, 3, 16, dtype=torch.float64)[:, None].requires_grad_()
    optimizer = torch.optim.LBFGS(net.parameters(), max_iter=3, max_eval=8, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        u = net(x)
        (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
        (bend,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        loss = (bend + u).square().mean() + u[0, 0] ** 2 + (slope[0, 0] - 1) ** 2
        loss.backward()
        return loss

    for _ in range(10):
        yield optimizer.step(closure).item()


def reversible(torch, shared):
    """Backward computes a block's inputs from its outputs, for which it must draw the same noise again."""
    checkpoint = torch.utils.checkpoint

    class Branch(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh() * shared(torch.rand_like(x))

        def recorded(self, x):
            self.states = torch.get_rng_state(), *checkpoint.get_device_states(x)
            return self(x)

        def repeated(self, x):
            state, devices, states = self.states
            with torch.random.fork_rng(devices=devices), torch.enable_grad():
                torch.set_rng_state(state)
                checkpoint.set_device_states(devices, states)
                return self(x)

    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, branches):
            a, b = x.chunk(2, -1)
            for branch in branches:
                a, b = b, a + branch.recorded(b)
            y, ctx.branches = torch.cat([a, b], -1), branches
            ctx.save_for_backward(y)
            return y

        @staticmethod
        def backward(ctx, grad):
            (a, b), (da, db) = ctx.saved_tensors[0].detach().chunk(2, -1), grad.chunk(2, -1)
            for branch in ctx.branches[::-1]:
                a = a.detach().requires_grad_()
                added = branch.repeated(a)
                added.backward(db)
                a, b, da, db = b - added.detach(), a.detach(), db, da + a.grad
            return torch.cat([da, db], -1), None

    model = initialised(torch, torch.nn.ModuleList([torch.nn.Linear(8, 8), Branch(4, 4), Branch(4, 4)]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(10):
        x = shared(torch.randn(6, 8))
        yield descend((Reversible.apply(model[0](x), list(model)[1:]) - x).square().mean(), optimizer)


def noisy_experts(torch, shared):
    """Each token goes to two of four experts. The load is the chance of being chosen under fresh noise."""
    nn = torch.nn
    gate, spread, *experts = model = initialised(torch, nn.ModuleList(nn.Linear(4, 4) for _ in range(6)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    normal = torch.distributions.normal.Normal(torch.tensor([0.0]), torch.tensor([1.0]))
    for _ in range(10):
        x = shared(torch.randn(12, 4))
        clean, deviation = gate(x), nn.functional.softplus(spread(x)) + 0.01
        noisy = clean + shared(torch.randn_like(clean)) * deviation
        top, chosen = noisy.topk(3, dim=1)
        gates = torch.zeros_like(noisy).scatter(1, chosen[:, :2], top[:, :2].softmax(1))
        threshold = torch.where(noisy > top[:, 2:], top[:, 2:], top[:, 1:2])
        load, y = normal.cdf((clean - threshold) / deviation).sum(0), torch.zeros_like(x)
        for expert, weights in zip(experts, gates.t()):
            tokens = weights.nonzero().squeeze(1)
            y = y.index_add(0, tokens, expert(x[tokens]) * weights[tokens, None])
        yield descend((y - x).square().mean() + load.var() / load.mean() ** 2, optimizer)


def decoder(torch, shared):
    """The losses of the model, and of the moving average of its weights."""
    nn, swa_utils = torch.nn, torch.optim.swa_utils

    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
            self.qkv, self.out = nn.Linear(8, 24, bias=False), nn.Linear(8, 8, bias=False)

        def forward(self, tokens):
            x = self.embedding(tokens[:, :-1])
            mixed = nn.functional.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
            return nn.functional.cross_entropy(self.head(x + self.out(mixed)).flatten(0, 1), tokens[:, 1:].flatten())

    model = initialised(torch, Decoder())
    muon = torch.optim.Muon([model.qkv.weight, model.out.weight], lr=0.02)
    adamw = torch.optim.AdamW([model.embedding.weight, *model.head.parameters()], lr=0.01)
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    tokens = (shared(torch.randint(7, (4, 1))) + torch.arange(6)) % 7
    for _ in range(10):
        yield descend(model(tokens), muon, adamw)
        average.update_parameters(model)
        yield average(tokens).item()


@pytest.mark.parametrize("program", [dcgan, reinforce, physics_informed, reversible, noisy_experts, decoder])
def test_they_train_alike(program, torch):
    import torch.utils.checkpoint

    drawn = []

    def losses(lib):
        numbers = {}

        def shared(x):
            """What minigrad drew at this point. A draw that is repeated exactly stands for the same one again."""
            number = numbers.setdefault(x.numpy().tobytes(), len(numbers))
            if lib is mg and number == len(drawn):
                drawn.append(x.numpy().copy())
            assert (x.numpy().shape, x.numpy().dtype) == (drawn[number].shape, drawn[number].dtype)
            return lib.tensor(drawn[number])

        lib.manual_seed(0)
        found = list(program(lib, shared))
        assert len(numbers) == len(drawn)
        return found

    actual, expected = losses(mg), losses(torch)
    assert len(set(expected)) >= 10
    # Muon's updates are rounded to bfloat16 at each of many steps, so they agree to about a hundredth of their size.
    np.testing.assert_allclose(actual, expected, rtol=2e-3 if program is decoder else 1e-4)
