"""The work that is timed, written once for both libraries. `lib` is `minigrad` or `torch`.

Each workload takes a `Setup` and returns a function that does one step and returns a number by which
the libraries can be compared.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Setup(NamedTuple):
    lib: Any
    scale: int = 1  # multiplies the batch
    dropout: float = 0.1
    compile: Callable = lambda function: function  # for the forward pass, which is how torch.compile is used
    compile_step: Callable = lambda function: function

    @property
    def ours(self):
        return self.lib.__name__ == "minigrad"


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def forward_and_backward(setup, function, *shapes):
    lib, function = setup.lib, setup.compile(function)
    inputs = [lib.tensor(normal(seed, *shape), requires_grad=True) for seed, shape in enumerate(shapes)]
    upstream = lib.tensor(normal(9, *shapes[0]))

    @setup.compile_step
    def both():
        result = function(*inputs)
        grads = lib.autograd.grad(result, inputs, upstream)
        return grads[0].reshape(-1)[-16:].sum(), result.detach(), *grads  # or a compiler would drop them

    return lambda: both()[0]


ACTIVATIONS = ("relu", "sigmoid", "tanh", "gelu", "gelu_tanh", "silu", "mish", "elu")


def activation(name, setup):
    F = setup.lib.nn.functional
    function = functools.partial(F.gelu, approximate="tanh") if name == "gelu_tanh" else getattr(F, name)
    return forward_and_backward(setup, function, (1024 * setup.scale, 3072))


def rms_norm(setup):
    def function(x, weight):
        return x * setup.lib.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight

    fused = setup.lib.fuse(function) if setup.ours else function
    return forward_and_backward(setup, fused, (1024 * setup.scale, 3072), (3072,))


def swiglu(setup):
    def function(x, gate):
        return x * setup.lib.nn.functional.silu(gate)

    fused = setup.lib.fuse(function) if setup.ours else function
    return forward_and_backward(setup, fused, *[(1024 * setup.scale, 3072)] * 2)


def chain(setup):
    def function(x, weight):
        for _ in range(100):
            x = (x * weight + 0.5).tanh()
        return x + weight

    return forward_and_backward(setup, lambda weight, x: function(x, weight), *[(16 * setup.scale,)] * 2)


def attention(setup):
    function = functools.partial(setup.lib.nn.functional.scaled_dot_product_attention, is_causal=True)
    return forward_and_backward(setup, function, *[(2 * setup.scale, 6, 1024, 64)] * 3)


def scanned(setup, step, carry, xs):
    """The outputs of a recurrence along dim 1. PyTorch's fastest eager form is a loop over `unbind`."""
    if setup.ours:
        return setup.lib.scan(step, carry, xs, dim=1)[1]
    ys = []
    for x in zip(*(each.unbind(1) for each in xs), strict=True):
        carry, y = step(carry, x)
        ys.append(y)
    return setup.lib.stack(ys, 1)


def decay(h, x):
    h = x[0] * h + x[1]
    return h, h


def recurrence(setup):
    """h = a * h + b. The factors are normally distributed, which shrinks h on average."""
    shape = 8 * setup.scale, 1024, 256
    return forward_and_backward(
        setup, lambda a, b: scanned(setup, decay, a.new_zeros(a[:, 0].shape), (a, b)), shape, shape
    )


def indexed_loop(setup):
    """A recurrence that indexes its input at each step."""
    z = setup.lib.tensor(normal(0, 8 * setup.scale, 1024, 64), requires_grad=True)

    @setup.compile
    def function(z):
        h = z.new_zeros(len(z), 64)
        for t in range(z.shape[1]):
            h = 0.9 * h + z[:, t]
        return h

    @setup.compile_step
    def both():
        h = function(z)
        (grad,) = setup.lib.autograd.grad(h.square().sum(), z)
        return grad[0, -8:].sum(), grad

    return lambda: both()[0]


def selective_scan(setup):
    """Mamba's recurrence, with a state of 16 numbers for each of 128 channels."""
    batch, F = 4 * setup.scale, setup.lib.nn.functional

    def function(x, delta, b, c, log_a):
        a = -log_a.exp()

        def step(h, inputs):
            x, delta, b, c = inputs
            h = (delta[..., None] * a).exp() * h + (delta * x)[..., None] * b[:, None]
            return h, (h * c[:, None]).sum(-1)

        return scanned(setup, step, x.new_zeros(batch, 128, 16), (x, F.softplus(delta), b, c))

    return forward_and_backward(setup, function, *[(batch, 256, 128)] * 2, *[(batch, 256, 16)] * 2, (128, 16))


def delta_step(state, inputs):
    q, k, v = (each[..., None] for each in inputs)
    state = state + 0.5 * (v - state @ k) @ k.mT
    return state, (state @ q)[..., 0]


def delta_rule(setup):
    """DeltaNet's recurrence, with a 32 × 32 matrix for each of 4 heads."""
    shape = 4 * setup.scale, 256, 4, 32

    def function(q, k, v):
        k = setup.lib.nn.functional.normalize(k, dim=-1)
        return scanned(setup, delta_step, q.new_zeros(shape[0], 4, 32, 32), (q, k, v))

    return forward_and_backward(setup, function, shape, shape, shape)


def lstm(setup):
    lib, model = setup.lib, setup.lib.nn.LSTM(128, 128)
    seed_matrices(lib, model, 0.05)
    x, upstream = (lib.tensor(normal(seed, 128, 32 * setup.scale, 128)) for seed in (100, 101))
    inputs, forward = [x.requires_grad_(), *model.parameters()], setup.compile(model)

    @setup.compile_step
    def both():
        grads = lib.autograd.grad(forward(x)[0], inputs, upstream)
        return grads[0][0, 0].sum(), *grads

    return lambda: both()[0]


def window(setup):
    """Each token sees the last 128. PyTorch's flex_attention has no backward on a CPU, so it gets the whole mask."""

    def recent(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) & (q_idx - kv_idx < 128)

    if setup.ours:
        from minigrad.nn.attention.flex_attention import create_block_mask, flex_attention

        function = functools.partial(flex_attention, block_mask=create_block_mask(recent, None, None, 2048, 2048))
    else:
        mask = recent(0, 0, setup.lib.arange(2048)[:, None], setup.lib.arange(2048))
        function = functools.partial(setup.lib.nn.functional.scaled_dot_product_attention, attn_mask=mask)
    return forward_and_backward(setup, function, *[(setup.scale, 6, 2048, 64)] * 3)


def blocks(setup):
    """BERT's blocks as a user would write them, from `nn` and `functional` alone."""
    nn, F = setup.lib.nn, setup.lib.nn.functional

    class Mlp(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
            self.dropout, self.norm = nn.Dropout(setup.dropout), nn.LayerNorm(width)

        def forward(self, x):
            return self.norm(x + self.dropout(self.down(F.gelu(self.up(x)))))

    class Attention(nn.Module):
        def __init__(self, width, heads):
            super().__init__()
            self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
            self.dropout, self.norm, self.heads = nn.Dropout(setup.dropout), nn.LayerNorm(width), heads

        def forward(self, x):
            projections = (self.query, self.key, self.value)
            q, k, v = (each(x).view(*x.shape[:2], self.heads, -1).transpose(1, 2) for each in projections)
            context = F.scaled_dot_product_attention(q, k, v, dropout_p=setup.dropout)
            return self.norm(x + self.dropout(self.out(context.transpose(1, 2).reshape(x.shape))))

    return Mlp, Attention


def training(setup, model, loss):
    optimizer, loss = setup.lib.optim.AdamW(model.parameters(), lr=1e-4, fused=True), setup.compile(loss)

    @setup.compile_step
    def step():
        optimizer.zero_grad()
        value = loss()
        value.backward()
        optimizer.step()
        return value

    return step


def seed_matrices(lib, module, deviation=0.02):
    with lib.no_grad():
        for seed, p in enumerate(module.parameters()):
            p.copy_(lib.tensor(normal(seed, *p.shape) * (deviation if p.ndim >= 2 else 0.5)))


def regression(setup, model, batch, width, tokens=128, halves=False):
    seed_matrices(setup.lib, model)
    x = setup.lib.tensor(normal(100, batch * setup.scale, tokens, width), requires_grad=True)
    target = setup.lib.tensor(normal(101, *x.shape))

    def loss():
        x.grad = None  # inside a model a block passes a gradient on, so the input gets one here too
        with setup.lib.autocast("cpu", setup.lib.bfloat16) if halves else contextlib.nullcontext():
            return setup.lib.nn.functional.mse_loss(model(x), target)

    return training(setup, model, loss)


def mlp(width, setup, halves=False):
    return regression(setup, blocks(setup)[0](width), 8, width, halves=halves)


def encoder(setup, width=128, batch=16, tokens=128):
    Mlp, Attention = blocks(setup)
    model = setup.lib.nn.Sequential(Attention(width, 2), Mlp(width), Attention(width, 2), Mlp(width))
    return regression(setup, model, batch, width, tokens)


def own_optimizer(setup):
    """`encoder32` with an optimizer that is written by hand and counts its steps, and a schedule inside the step."""
    lib, (Mlp, Attention) = setup.lib, blocks(setup)

    class Momentum(lib.optim.Optimizer):
        def __init__(self, params, lr):
            super().__init__(params, {"lr": lr})
            self.count = 0

        @lib.no_grad()
        def step(self):
            self.count += 1
            for group in self.param_groups:
                for p in group["params"]:
                    if "mean" not in (state := self.state[p]):
                        state["mean"] = lib.zeros_like(p)
                    state["mean"].mul_(0.9).add_(p.grad, alpha=0.1)
                    p.add_(state["mean"], alpha=-group["lr"] / (1 - 0.9**self.count))

    model = lib.nn.Sequential(Attention(32, 2), Mlp(32), Attention(32, 2), Mlp(32))
    seed_matrices(lib, model)
    x, target = (lib.tensor(normal(seed, 4 * setup.scale, 16, 32)) for seed in (100, 101))
    optimizer, forward = Momentum(model.parameters(), 1e-3), setup.compile(model)
    schedule = lib.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100_000)

    @setup.compile_step
    def step():
        optimizer.zero_grad()
        loss = lib.nn.functional.mse_loss(forward(x), target)
        loss.backward()
        optimizer.step()
        schedule.step()
        return loss

    return step


def second_order(setup):
    """The residual of Burgers' equation for a small network u(x, t), which takes second derivatives."""
    lib, nn = setup.lib, setup.lib.nn
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    seed_matrices(lib, model, 0.3)
    points = lib.tensor(normal(100, 256 * setup.scale, 2), requires_grad=True)

    def gradient(y):
        return lib.autograd.grad(y.sum(), points, create_graph=True)[0]

    def loss():
        points.grad = None
        u = model(points)
        slopes = gradient(u)
        u_x, u_t = slopes[:, :1], slopes[:, 1:]
        return (u_t + u * u_x - 0.01 * gradient(u_x)[:, :1]).square().mean()

    return training(setup, model, loss)


def per_sample(setup):
    lib, nn = setup.lib, setup.lib.nn
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    seed_matrices(lib, model, 0.2)
    parameters = {name: p.detach() for name, p in model.named_parameters()}
    x, y = (lib.tensor(normal(100 + width, 256 * setup.scale, width)) for width in (32, 1))

    def loss(parameters, x, y):
        return (lib.func.functional_call(model, parameters, x) - y).square().sum()

    grads = setup.compile_step(setup.compile(lib.func.vmap(lib.func.grad(loss), (None, 0, 0))))
    return lambda: grads(parameters, x, y)["0.bias"][0].sum()


def jacobian(setup):
    lib, nn = setup.lib, setup.lib.nn
    model = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128)).requires_grad_(False)
    seed_matrices(lib, model, 0.1)
    x, matrix = lib.tensor(normal(100, 128)), setup.compile_step(setup.compile(lib.func.jacrev(model)))
    return lambda: matrix(x)[0].sum()


def conv(setup):
    nn = setup.lib.nn
    model = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(64, 64, 3, padding=1))
    seed_matrices(setup.lib, model)
    images = setup.lib.tensor(normal(100, 32 * setup.scale, 32, 28, 28))
    return training(setup, model, lambda: model(images).square().mean())


def experts(setup):
    """Each of 1,024 tokens goes to 2 of 8 MLPs. The tokens change from step to step, and so do the routes."""
    lib, nn = setup.lib, setup.lib.nn
    gate = nn.Linear(128, 8, bias=False)
    mlps = [nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)) for _ in range(8)]
    model = nn.ModuleList([gate, *mlps])
    seed_matrices(lib, model)
    pool, starts = lib.tensor(normal(100, 4096 * setup.scale, 128)), itertools.cycle(range(0, 3072, 7))
    optimizer = lib.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step():
        x = pool.narrow(0, next(starts), 1024 * setup.scale)
        weights, chosen = gate(x).softmax(-1).topk(2)
        weights, result = weights / weights.sum(-1, keepdim=True), lib.zeros_like(x)
        for number, expert in enumerate(mlps):
            token, place = lib.where(chosen == number)
            result.index_add_(0, token, expert(x[token]) * weights[token, place, None])
        loss = nn.functional.mse_loss(result, x)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def minilm(setup):
    if setup.ours:
        from minigrad.models import BertForSequenceClassification
    else:
        from transformers import BertForSequenceClassification
    settings = {"hidden_dropout_prob": setup.dropout, "attention_probs_dropout_prob": setup.dropout}
    model = BertForSequenceClassification.from_pretrained(MINILM, num_labels=2, **settings).train()
    seed_matrices(setup.lib, model.classifier)
    rng, batch = np.random.default_rng(0), 32 * setup.scale
    ids, labels = rng.integers(1000, 20_000, (batch, 40)), rng.integers(0, 2, batch)
    mask = (np.arange(40) < rng.integers(8, 41, (batch, 1))).astype(np.int64)
    ids, mask, labels = map(setup.lib.tensor, (ids, mask, labels))
    return training(setup, model, lambda: model(ids, attention_mask=mask, labels=labels).loss)


TRAINING = {
    "encoder32": functools.partial(encoder, width=32, batch=4, tokens=16),
    "own_optimizer": own_optimizer,
    "second_order": second_order,
    "mlp_128": functools.partial(mlp, 128),
    "mlp_768": functools.partial(mlp, 768),
    "mlp_768_bf16": functools.partial(mlp, 768, halves=True),
    "encoder": encoder,
    "conv": conv,
    "experts": experts,
    "minilm": minilm,
}
WORKLOADS = {
    **{name: functools.partial(activation, name) for name in ACTIVATIONS},
    "rms_norm": rms_norm,
    "swiglu": swiglu,
    "chain": chain,
    "attention": attention,
    "recurrence": recurrence,
    "indexed_loop": indexed_loop,
    "selective_scan": selective_scan,
    "delta_rule": delta_rule,
    "lstm": lstm,
    "window": window,
    "per_sample": per_sample,
    "jacobian": jacobian,
    **TRAINING,
}
