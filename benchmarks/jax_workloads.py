"""The same work under `jax.jit`, which cannot run model code written for PyTorch."""

import functools

import jax
import jax.numpy as jnp
from workloads import decay, delta_step, normal


def forward_and_backward(function, *shapes):
    inputs = [jnp.asarray(normal(seed, *shape)) for seed, shape in enumerate(shapes)]
    upstream = jnp.asarray(normal(9, *shapes[0]))

    @jax.jit
    def both(inputs, upstream):
        result, pull_back = jax.vjp(function, *inputs)
        grads = pull_back(upstream)
        return grads[0].reshape(-1)[-16:].sum(), result, grads

    return lambda: jax.block_until_ready(both(inputs, upstream))[0]


def chain(weight, x):
    for _ in range(100):
        x = jnp.tanh(x * weight + 0.5)
    return x + weight


def scanned(step, carry, xs):
    return jax.lax.scan(step, carry, [x.swapaxes(0, 1) for x in xs])[1].swapaxes(0, 1)


def selective_scan(x, delta, b, c, log_a):
    a = -jnp.exp(log_a)

    def step(h, inputs):
        x, delta, b, c = inputs
        h = jnp.exp(delta[..., None] * a) * h + (delta * x)[..., None] * b[:, None]
        return h, (h * c[:, None]).sum(-1)

    return scanned(step, jnp.zeros((len(x), *a.shape)), (x, jax.nn.softplus(delta), b, c))


def delta_rule(q, k, v):
    k = k / jnp.linalg.norm(k, axis=-1, keepdims=True)
    return scanned(delta_step, jnp.zeros((len(q), 4, 32, 32)), (q, k, v))


def training(loss, params, x, target):
    @functools.partial(jax.jit, donate_argnums=0)
    def update(state, x, target, step):
        value, (grads, x_grad) = jax.value_and_grad(loss, (0, 1))(state[0], x, target, jax.random.key(step))
        means = [0.9 * mean + 0.1 * grad for mean, grad in zip(state[1], grads)]
        squares = [0.999 * square + 0.001 * grad**2 for square, grad in zip(state[2], grads)]
        moves = [m / (1 - 0.9**step) / (jnp.sqrt(s / (1 - 0.999**step)) + 1e-8) for m, s in zip(means, squares)]
        return ([w - 1e-4 * (move + 0.01 * w) for w, move in zip(state[0], moves)], means, squares), value, x_grad

    state, count = (params, *([jnp.zeros_like(w) for w in params] for _ in range(2))), 0

    def step():
        nonlocal state, count
        count += 1
        state, value, _ = jax.block_until_ready(update(state, x, target, count))
        return value

    return step


def regression(layers, batch, width, p, tokens=128):
    def drop(x, key):
        return jnp.where(jax.random.bernoulli(key, 1 - p, x.shape), x / (1 - p), 0)

    def loss(params, x, target, key):
        params, keys = iter(params), iter(jax.random.split(key, 2 * len(layers)))

        def linear(x):
            return x @ next(params).T + next(params)

        for layer in layers:
            if layer == "mlp":
                y = linear(jax.nn.gelu(linear(x), approximate=False))
            else:
                q, k, v = (linear(x).reshape(*x.shape[:2], 2, -1).swapaxes(1, 2) for _ in range(3))
                weights = drop(jax.nn.softmax(q @ k.mT / q.shape[-1] ** 0.5), next(keys))
                y = linear((weights @ v).swapaxes(1, 2).reshape(x.shape))
            x = jax.nn.standardize(x + drop(y, next(keys))) * next(params) + next(params)
        return ((x - target) ** 2).mean()

    sizes = {"mlp": [(4 * width, width), (width, 4 * width)], "attention": [(width, width)] * 4}
    shapes = [s for layer in layers for s in [*(s for m in sizes[layer] for s in (m, m[:1])), (width,), (width,)]]
    params = [jnp.asarray(normal(seed, *s) * (0.02 if len(s) == 2 else 0.5)) for seed, s in enumerate(shapes)]
    return training(loss, params, *(jnp.asarray(normal(seed, batch, tokens, width)) for seed in (100, 101)))


def second_order(batch):
    def model(params, x):
        for weight, bias in zip(params[:4:2], params[1::2]):
            x = jnp.tanh(x @ weight.T + bias)
        return x @ params[4].T + params[5]

    def loss(params, points, target, key):
        slopes = jax.grad(lambda x: model(params, x).sum())
        u_x, u_t = jnp.split(slopes(points), 2, 1)
        u_xx = jax.grad(lambda x: slopes(x)[:, 0].sum())(points)[:, :1]
        return ((u_t + model(params, points) * u_x - 0.01 * u_xx) ** 2).mean()

    shapes = [(32, 2), (32,), (32, 32), (32,), (1, 32), (1,)]
    params = [jnp.asarray(normal(seed, *s) * (0.3 if len(s) == 2 else 0.5)) for seed, s in enumerate(shapes)]
    return training(loss, params, jnp.asarray(normal(100, batch, 2)), None)


def build(name, setup):
    large = 1024 * setup.scale, 3072
    match name:
        case "mlp_128" | "mlp_768":
            return regression(["mlp"], 8 * setup.scale, int(name[4:]), setup.dropout)
        case "encoder":
            return regression(["attention", "mlp"] * 2, 16 * setup.scale, 128, setup.dropout)
        case "encoder32":
            return regression(["attention", "mlp"] * 2, 4 * setup.scale, 32, setup.dropout, tokens=16)
        case "second_order":
            return second_order(256 * setup.scale)
        case "chain":
            return forward_and_backward(chain, *[(16 * setup.scale,)] * 2)
        case "recurrence":
            shape = 8 * setup.scale, 1024, 256
            return forward_and_backward(lambda a, b: scanned(decay, jnp.zeros_like(a[:, 0]), (a, b)), shape, shape)
        case "selective_scan":
            shapes = [(4 * setup.scale, 256, width) for width in (128, 128, 16, 16)]
            return forward_and_backward(selective_scan, *shapes, (128, 16))
        case "delta_rule":
            return forward_and_backward(delta_rule, *[(4 * setup.scale, 256, 4, 32)] * 3)
        case "rms_norm":
            return forward_and_backward(
                lambda x, weight: x * jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + 1e-6) * weight, large, large[1:]
            )
        case "swiglu":
            return forward_and_backward(lambda x, gate: x * jax.nn.silu(gate), large, large)
        case "gelu" | "gelu_tanh":
            return forward_and_backward(functools.partial(jax.nn.gelu, approximate=name == "gelu_tanh"), large)
    return forward_and_backward(getattr(jax.nn, name), large)
