"""Layers with a written backward, for `lib`, which is minigrad or PyTorch, and the mistakes to plant in them.

A backward marks each place where people go wrong: `m.term` a summand, `m.branch` a condition, `m.pair` two inputs.
"""

import itertools
import math
from typing import NamedTuple

X, ROW = (4, 5), (5,)
LAYERS = {}


def layer(forward, *shapes):
    return lambda backward: LAYERS.setdefault(backward.__name__, (forward, backward, shapes))


def row_sum(x):
    return x.sum(-1, keepdim=True)


def row_mean(x):
    return x.mean(-1, keepdim=True)


@layer(lambda lib, x: x * x.sigmoid(), X)
def silu(lib, m, g, x):
    s = x.sigmoid()
    return [g * (m.term(s) + m.term(x * s * (1 - s)))]


@layer(lambda lib, x: 0.5 * x * (1 + (0.79788 * (x + 0.044715 * x**3)).tanh()), X)
def gelu(lib, m, g, x):
    t = (0.79788 * (x + 0.044715 * x**3)).tanh()
    return [g * (m.term(0.5 * (1 + t)) + 0.5 * x * (1 - t * t) * 0.79788 * (m.term(1) + m.term(0.134145 * x * x)))]


@layer(lambda lib, x, up, down: lib.where(x > 0, up * x * x, down * (x.expm1() - x)) + 0.5 * x, X, ROW, ROW)
def xielu(lib, m, g, x, up, down):
    a, b = m.pair(up, down)
    slope = lib.where(m.branch(x, 0), m.term(2 * a * x), b * x.expm1()) + m.term(0.5)
    return g * slope, (g * x * x * (x > 0)).sum(0), (g * (m.term(x.expm1()) - m.term(x)) * (x <= 0)).sum(0)


@layer(lambda lib, x, slope: lib.where(x > 0, x, slope * x), X, ROW)
def prelu(lib, m, g, x, slope):
    return lib.where(m.branch(x, 0), g, g * slope), (g * x * (x <= 0)).sum(0)


@layer(lambda lib, x: x * (2 * x + 1).clamp(0, 2) / 2, X)
def hard_swish(lib, m, g, x):
    return [g * lib.where(m.branch(x, 0.5), 1.0, lib.where(m.branch(x, -0.5), 2 * x + 0.5, 0.0))]


@layer(lambda lib, a, b: lib.where((a - b).abs() > 1, (a - b).abs() - 0.5, (a - b) ** 2 / 2), X, X)
def huber(lib, m, g, a, b):
    a, b = m.pair(a, b)
    grad = g * lib.where(m.branch((a - b).abs(), 1), (a - b).sign(), a - b)
    return grad, -grad


@layer(lambda lib, a, b: lib.where(a > b, a, b), X, X)
def maxout(lib, m, g, a, b):
    a, b = m.pair(a, b)
    return g * m.branch(a - b, 0), g * m.branch(b - a, 0)


@layer(lambda lib, x, alpha: x + (alpha * x).sin() ** 2 / (2 + alpha**2), X, ROW)
def snake(lib, m, g, x, alpha):
    wave, scale = (2 * alpha * x).sin(), 1 / (2 + alpha**2)
    by_alpha = m.term(x * wave * scale) - m.term((alpha * x).sin() ** 2 * 2 * alpha * scale**2)
    return g * (m.term(1) + m.term(alpha * wave * scale)), (g * by_alpha).sum(0)


@layer(lambda lib, x, a, b: a * x + b * x**2 + x**3, X, ROW, ROW)
def polynomial(lib, m, g, x, a, b):
    a, b = m.pair(a, b)
    return g * (m.term(a) + m.term(2 * b * x) + m.term(3 * x * x)), (g * x).sum(0), (g * x * x).sum(0)


@layer(lambda lib, a, b: a * a.sigmoid() * b, X, X)
def swiglu(lib, m, g, a, b):
    a, b = m.pair(a, b)
    s = a.sigmoid()
    return g * b * (m.term(s) + m.term(a * s * (1 - s))), g * a * s


@layer(lambda lib, z, h, new: z.sigmoid() * h + (1 - z.sigmoid()) * new.tanh(), X, X, X)
def gru_update(lib, m, g, z, h, new):
    (h, new), s = m.pair(h, new), z.sigmoid()
    return g * s * (1 - s) * (m.term(h) - m.term(new.tanh())), g * s, g * (1 - s) * (1 - new.tanh() ** 2)


def standardised(x):
    centred = x - row_mean(x)
    scale = (row_mean(centred**2) + 1e-5).rsqrt()
    return centred * scale, scale


@layer(lambda lib, x, weight, bias: standardised(x)[0] * weight + bias, X, ROW, ROW)
def layer_norm(lib, m, g, x, weight, bias):
    (y, scale), h = standardised(x), g * m.pair(weight, bias)[0]
    return scale * (h - m.term(row_mean(h)) - m.term(y * row_mean(h * y))), (g * y).sum(0), g.sum(0)


@layer(lambda lib, x, weight: x * (row_mean(x**2) + 1e-5).rsqrt() * weight, X, ROW)
def rms_norm(lib, m, g, x, weight):
    scale, h = (row_mean(x * x) + 1e-5).rsqrt(), g * weight
    return m.term(scale * h) - m.term(x * scale**3 * row_mean(h * x)), (g * x * scale).sum(0)


def softmax(x):
    powers = x.exp()
    return powers / row_sum(powers)


@layer(lambda lib, x, weight: softmax(x @ weight), X, (5, 3))
def router(lib, m, g, x, weight):
    p = softmax(x @ weight)
    h = p * (m.term(g) - m.term(row_sum(g * p)))
    return h @ weight.T, x.T @ h


@layer(lambda lib, q, k, v: softmax(q @ k.T / math.sqrt(5)) @ v, X, X, X)
def attention(lib, m, g, q, k, v):
    p, (q, k) = softmax(q @ k.T / math.sqrt(5)), m.pair(q, k)
    h = p * (g @ v.T - m.term(row_sum(g @ v.T * p))) / math.sqrt(5)
    return h @ k, h.T @ q, p.T @ g


@layer(lambda lib, a, b: row_sum(a * b) * row_sum(a**2).rsqrt() * row_sum(b**2).rsqrt(), X, X)
def cosine(lib, m, g, a, b):
    a, b = m.pair(a, b)
    dot, scale = row_sum(a * b), g * (row_sum(a * a) * row_sum(b * b)).rsqrt()
    return [scale * (m.term(y) - m.term(x * dot / row_sum(x * x))) for x, y in ((a, b), (b, a))]


def states(lib, decay, x):
    found = [x[0]]
    for t in range(1, len(x)):
        found.append(decay[t].sigmoid() * found[-1] + x[t])
    return lib.stack(found)


@layer(states, X, X)
def selective_scan(lib, m, g, decay, x):
    decay, x = m.pair(decay, x)
    h, gate, keep, carried = states(lib, decay, x), decay.sigmoid(), m.term(1), [g[-1]]
    for t in reversed(range(len(x) - 1)):
        carried.insert(0, g[t] + keep * gate[t + 1] * carried[0])
    total = lib.stack(carried)
    return total * lib.cat([h[:1] * 0, h[:-1]]) * gate * (1 - gate), total


@layer(lambda lib, state, k, v: state + 0.5 * k.T @ (v - k @ state), (5, 5), X, X)
def delta_rule(lib, m, g, state, k, v):
    k, v = m.pair(k, v)
    by_error = 0.5 * k @ g
    return (
        m.term(g) - m.term(k.T @ by_error),
        m.term(0.5 * (v - k @ state) @ g.T) - m.term(by_error @ state.T),
        by_error,
    )


@layer(lambda lib, x, centre, weight: weight * (-((x - centre) ** 2)).exp() + x.tanh(), X, ROW, ROW)
def kan(lib, m, g, x, centre, weight):
    centre, weight = m.pair(centre, weight)
    bump = (-((x - centre) ** 2)).exp()
    slope = -2 * (x - centre) * weight * bump
    return g * (m.term(slope) + m.term(1 - x.tanh() ** 2)), -(g * slope).sum(0), (g * bump).sum(0)


class Mistake(NamedTuple):
    """What is done to the `number`-th of a layer's marked places, or of its gradients."""

    layer: str
    kind: str = "none"
    place: str = "nowhere"
    number: int = 0
    amount: float = 0.0


class Planter:
    def __init__(self, mistake):
        self.mistake, self.counts = mistake, dict.fromkeys(["gradient", "term", "branch", "pair"], 0)

    def is_here(self, place):
        self.counts[place] += 1
        return (place, self.counts[place] - 1) == (self.mistake.place, self.mistake.number)

    def gradient(self, x):
        return x * self.mistake.amount if self.is_here("gradient") else x

    def term(self, x):
        return x * self.mistake.amount if self.is_here("term") else x

    def branch(self, x, edge):
        return x > edge + self.mistake.amount * self.is_here("branch")

    def pair(self, a, b):
        return (b, a) if self.is_here("pair") else (a, b)


def planted(lib, mistake):
    """The layer as a `Function`."""
    forward_rule, backward_rule, _ = LAYERS[mistake.layer]

    class Planted(lib.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward_rule(lib, *inputs)

        @staticmethod
        def backward(ctx, grad):
            planter = Planter(mistake)
            return tuple(map(planter.gradient, backward_rule(lib, planter, grad, *ctx.saved_tensors)))

    return Planted.apply


def mistakes(lib):
    """Each kind of mistake at each place where it fits."""
    factors = itertools.cycle([2, 0.5, 1.01, 3])
    for name, (forward, backward, shapes) in LAYERS.items():
        planter, inputs = Planter(Mistake(name)), [lib.ones(shape) for shape in shapes]
        planter.counts["gradient"] = len(backward(lib, planter, forward(lib, *inputs), *inputs))
        for place, count in planter.counts.items():
            for number in range(count):
                scaled = [("factor", next(factors)), ("sign", -1)]
                kinds = {
                    "gradient": scaled,
                    "term": [*scaled, ("missing term", 0)],
                    "branch": [("wrong branch", shift) for shift in (-math.inf, -0.9, 0.9, math.inf)],
                    "pair": [("swapped inputs", 0)],
                }
                yield from (Mistake(name, kind, place, number, amount) for kind, amount in kinds[place])
