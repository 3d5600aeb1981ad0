"""One table of ops, which drives the tests of values and derivatives on every target and device.

A row has a function of tensors, the same in NumPy, and its inputs: a shape stands for seeded random
floats, and an array for itself.
"""

import math
import operator
import zlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import minigrad as mg
from minigrad import ops
from minigrad.nn import functional as F
from tests import window_table


class Row(NamedTuple):
    name: str
    function: Callable
    reference: Callable
    inputs: tuple

    def arrays(self):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [rng.standard_normal(x) if isinstance(x, tuple) else x for x in self.inputs]

    def tensors(self, dtype=mg.float64, device="cpu"):
        """The inputs, with the floating-point ones in `dtype` and requiring grad."""
        return [
            mg.tensor(x, dtype, device, requires_grad=True) if x.dtype.kind == "f" else mg.tensor(x, device=device)
            for x in map(np.asarray, self.arrays())
        ]


TABLE = []


def row(name, function, reference, *inputs):
    TABLE.append(Row(name, function, reference or function, inputs or ((3, 7),)))


def results(value):
    """A row's result as a list."""
    return list(value) if isinstance(value, tuple | list) else [value]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def standardised(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


def attention(q, k, v, mask=0):
    return softmax(q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1]) + mask) @ v


def seeded(function):
    def call(*args):
        mg.manual_seed(1)
        return function(*args)

    return call


def dropped(shape, p):
    """The factors that `seeded` dropout applies, read off the CPU's mask for ones."""
    return seeded(F.dropout)(mg.ones(shape, dtype=mg.float64), p).numpy()


def edited(edit):
    def call(x, *others):
        x = x * 1
        edit(x, *others)
        return x

    return call


erf, erfc = np.vectorize(math.erf), np.vectorize(math.erfc)
POSITIVE = np.linspace(0.3, 2.9, 21).reshape(3, 7)
WIDE = np.linspace(-7.13, 7.31, 21).reshape(3, 7)
PROBABILITY = POSITIVE / 3
MASK = np.arange(21).reshape(3, 7) % 3 != 1
LABELS = np.array([6, 0, 3])
IGNORING = np.array([6, -100, 3])
QKV = (2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 3)
ROWS = np.arange(3)

# Arithmetic
row("add", lambda x, y: x + y, None, (3, 7), (7,))
row("add 0-d", lambda x, y: x + y, None, (3, 7), ())
row("sub", lambda x, y: 1 - x - y, None, (2, 1, 7), (3, 1))
row("mul", lambda x, y: x * y * 3, None, (2, 3, 7), (2, 1, 7))
row("div", lambda x, y: x / y + 2 / y, None, (3, 1), POSITIVE)
row("pow", lambda x, y: x**y + 2**y + x**1.7, None, POSITIVE, (7,))
row("small powers", lambda x: x**2 + x**3 - x**4 + x**-2 + x**0.5 + x**-0.5, None, POSITIVE)
for name in ("add", "sub", "mul", "div", "pow"):
    row(
        f"{name} functor",
        getattr(ops, f"{name.title()}Functor")(),
        getattr(operator, name.replace("div", "truediv")),
        POSITIVE,
        PROBABILITY[0],
    )
row(
    "unary functors",
    lambda x: [f()(x) for f in (ops.ExpFunctor, ops.SqrtFunctor, ops.AbsFunctor, ops.TanhFunctor)],
    lambda x: [f(x) for f in (np.exp, np.sqrt, np.abs, np.tanh)],
    POSITIVE,
)
row("neg", lambda x: -x, None)
row("remainder", lambda x, y: x % y, None, WIDE, np.array(-1.7))
row("floor_divide", lambda x, y: x // y, None, WIDE, np.array(1.7))
row("maximum", mg.maximum, np.maximum, (3, 7), (7,))
row("minimum", mg.minimum, np.minimum, (3, 7), (3, 1))
row("logaddexp", lambda x, y: x.logaddexp(y), np.logaddexp, (3, 7), (7,))
row("alpha", lambda x, y: (x.add(y, alpha=3), x.sub(y, alpha=2)), lambda x, y: (x + 3 * y, x - 2 * y), (3, 7), (7,))
row("clamp", lambda x, low: x.clamp(low, 0.9), lambda x, low: np.clip(x, low, 0.9), (3, 7), np.full(7, -0.4))
row("where", mg.where, np.where, MASK, (3, 7), (7,))
row("masked_fill", lambda x, m: x.masked_fill(m, 2), lambda x, m: np.where(m, 2, x), (3, 7), MASK)
row("comparisons", lambda x, y: (x < y) & ~(x >= 1) | (x == y) ^ (y > 0), None, (3, 7), (7,))
row("integers", lambda x, y: (x * 3 - y) // 2 % 5 + (x & 6), None, LABELS, IGNORING)
for name, reference in {"sin": np.sin, "cos": np.cos, "erf": erf, "erfc": erfc, "expm1": np.expm1}.items():
    row(name, getattr(mg, name), reference)
for name in ("log", "log1p", "sqrt", "reciprocal"):
    row(name, getattr(mg, name), getattr(np, name), POSITIVE)
for name in ("floor", "ceil", "sign", "abs", "tanh"):
    row(name, getattr(mg, name), getattr(np, name), WIDE)
row("rsqrt", mg.rsqrt, lambda x: x**-0.5, POSITIVE)

# Activations
row("exp", mg.exp, np.exp)
row("scale", ops.ScaleFunctor(2.5), lambda x: 2.5 * x)
row("relu", F.relu, lambda x: np.maximum(x, 0), WIDE)
row("relu6", F.relu6, lambda x: np.clip(x, 0, 6), WIDE)
row("sigmoid", F.sigmoid, sigmoid, WIDE)
row("gelu", F.gelu, lambda x: x * erfc(-x / math.sqrt(2)) / 2, WIDE)
row(
    "gelu tanh",
    lambda x: F.gelu(x, "tanh"),
    lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    WIDE,
)
row("silu", F.silu, lambda x: x * sigmoid(x), WIDE)
row("mish", F.mish, lambda x: x * np.tanh(np.logaddexp(0, x)), WIDE)
row("elu", lambda x: F.elu(x, 1.3), lambda x: np.where(x > 0, x, 1.3 * np.expm1(x)), WIDE)
row("leaky_relu", lambda x: F.leaky_relu(x, 0.2), lambda x: np.where(x > 0, x, 0.2 * x), WIDE)
row("leaky_relu falling", lambda x: F.leaky_relu(x, -2), lambda x: np.where(x > 0, x, -2 * x), WIDE)
row("hardswish", F.hardswish, lambda x: x * np.clip(x + 3, 0, 6) / 6, WIDE)
row("softplus", lambda x: F.softplus(x, 2), lambda x: np.logaddexp(0, 2 * x) / 2, WIDE)
row("logsigmoid", F.logsigmoid, lambda x: -np.logaddexp(0, -x), WIDE)
row("threshold", lambda x: F.threshold(x, 0.5, 3), lambda x: np.where(x > 0.5, x, 3), WIDE)
row("hardshrink", lambda x: F.hardshrink(x, 1), lambda x: np.where(abs(x) > 1, x, 0), WIDE)
row("round", lambda x: x.round(decimals=1), lambda x: x.round(1), WIDE)
row("prelu", F.prelu, lambda x, w: np.where(x > 0, x, w[:, None] * x), (2, 3, 5), (3,))
row("glu", F.glu, lambda x: x[:, :4] * sigmoid(x[:, 4:]), (3, 8))

# Reductions
row("sum", lambda x: (x.sum(), x.sum(0), x.sum(-1), x.sum(1), x.sum((0, 1)), x.sum((0, 2))), None, (2, 3, 7))
row("mean", lambda x: (x.mean(), x.mean(1)), None, (2, 3, 7))
row("amax", lambda x: (x.max(), x.amax(0), x.amin((1, 2))), lambda x: (x.max(), x.max(0), x.min((1, 2))), (2, 3, 7))
row("max with indices", lambda x: (*x.max(1), *x.min(0)), lambda x: (x.max(1), x.argmax(1), x.min(0), x.argmin(0)))
row("var", lambda x: (x.var(0), x.std(correction=0)), lambda x: (x.var(0, ddof=1), x.std()))
row("norm", lambda x: (x.norm(), x.norm(1, 1)), lambda x: (np.linalg.norm(x), abs(x).sum(1)))
row(
    "p-norms",
    lambda x: [x.norm(p, 0) for p in (3, 0.5, -2, math.inf, -math.inf, 0)],
    lambda x: [np.linalg.norm(x, p, 0) for p in (3, 0.5, -2, math.inf, -math.inf, 0)],
)
row("cumsum", lambda x: x.cumsum(1), None)
row("logsumexp", lambda x: x.logsumexp((0, 2)), lambda x: np.log(np.exp(x).sum((0, 2))), (2, 3, 7))
row("softmax", lambda x: (x.softmax(-1), x.softmax(0)), lambda x: (softmax(x), softmax(x, 0)))
row("log_softmax", lambda x: x.log_softmax(-1), lambda x: np.log(softmax(x)))
row("sort", lambda x: x.sort(0), lambda x: (np.sort(x, 0), np.argsort(x, 0)))
row("topk", lambda x: x.topk(2), lambda x: (-np.sort(-x)[:, :2], np.argsort(-x)[:, :2]))
row("all and any", lambda m: (m.all(0), m.any()), None, MASK)

# Shapes and indexing
row("reshape", lambda x: (x.reshape(7, -1), x.T.reshape(-1), x.flatten()), None)
row("permute", lambda x: x.permute(2, 0, 1), lambda x: x.transpose(2, 0, 1), (2, 3, 4))
row("expand", lambda x: x.expand(2, -1, 4), lambda x: np.broadcast_to(x, (2, 3, 4)), (3, 1))
row(
    "repeat",
    lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 0)),
    lambda x: (np.tile(x, (2, 1, 2)), x.repeat(2, 0)),
)
row("contiguous", lambda x: x.T.contiguous(), lambda x: x.T)
row("cast", lambda x, n: x.double() * n.to(x.dtype), lambda x, n: x * n, (3,), LABELS)
row("cat", lambda x, y: mg.cat([x, y, x], 1), lambda x, y: np.hstack([x, y, x]), (3, 2), (3, 4))
row("stack", lambda x, y: mg.stack([x, y], 1), lambda x, y: np.stack([x, y], 1), (3, 2), (3, 2))
row("split", lambda x: x.split(3, 1)[::2], lambda x: (x[:, :3], x[:, 6:]))
row("triangles", lambda x: (x.tril(), x.triu(2)), lambda x: (np.tril(x), np.triu(x, 2)))
row("slice", lambda x: (x[1, ::2], x[..., None, -2], x[2, 3]), None)
row("index", lambda x, n: (x[:, n], x[[2, 0, 2]], x[[0, 0, 1], n]), None, (3, 7), LABELS)
row("mask", lambda x, m: x[m], None, (3, 7), MASK)
row("gather", lambda x, n: x.gather(1, n[:, None]), lambda x, n: x[ROWS, n][:, None], (3, 7), LABELS)
row("assign slice", edited(lambda x, y: x.__setitem__((slice(1, None), 2), y)), None, (3, 7), (2,))
row("assign index", edited(lambda x, n, y: x.__setitem__((slice(None), n), y)), None, (3, 7), LABELS, (3,))
row("assign mask", edited(lambda x, m: x.__setitem__(m, 2)), None, (3, 7), MASK)
row("edit a view", edited(lambda x, y: x.T[1:].__imul__(y)), None, (3, 7), (3,))

# Products
row("matmul", lambda x, y: x @ y, None, (3, 4), (4, 5))
row("matmul batch", lambda x, y: x @ y, None, (2, 1, 3, 4), (3, 4, 2))
row("matmul rows", lambda x, y: x @ y.T, None, (2, 3, 4), (5, 4))
row("matmul vectors", lambda x, v: (x @ v, v @ x, v @ v), None, (2, 4, 4), (4,))
row("outer", mg.outer, np.outer, (3,), (4,))
for equation, *shapes in [("bij,bkj->bki", (2, 3, 4), (2, 5, 4)), ("...ii,i,j", (2, 3, 3), (3,), (2,))]:
    row(f"einsum {equation}", lambda *x, e=equation: mg.einsum(e, *x), lambda *x, e=equation: np.einsum(e, *x), *shapes)

# Layers
row("linear", F.linear, lambda x, w, b: x @ w.T + b, (2, 3, 4), (5, 4), (5,))
row("embedding", F.embedding, lambda n, w: w[n], np.array([[1, 3], [1, 0]]), (4, 5))
row("one_hot", lambda n: F.one_hot(n, 7), lambda n: np.eye(7)[n], LABELS)
row(
    "layer_norm",
    lambda x, w, b: F.layer_norm(x, (7,), w, b),
    lambda x, w, b: standardised(x) * w + b,
    (3, 7),
    (7,),
    (7,),
)
row("layer_norm 2-d", lambda x: F.layer_norm(x, (3, 4)), lambda x: standardised(x, (1, 2)), (2, 3, 4))
row(
    "rms_norm",
    lambda x, w: F.rms_norm(x, (7,), w, 1e-5),
    lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w,
    (3, 7),
    (7,),
)
row("normalize", F.normalize, lambda x: x / np.linalg.norm(x, axis=1, keepdims=True))
row("dropout", seeded(lambda x: F.dropout(x, 0.3)), lambda x: x * dropped(x.shape, 0.3))
row("attention", F.scaled_dot_product_attention, attention, *QKV)
row("attention bias", F.scaled_dot_product_attention, attention, *QKV, (3, 5))
row(
    "attention mask",
    F.scaled_dot_product_attention,
    lambda q, k, v, m: attention(q, k, v, np.where(m, 0, -np.inf)),
    (2, 3, 4),
    (5, 4),
    (5, 3),
    MASK[:, :5],
)
row(
    "attention causal dropout",
    seeded(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, None, 0.3, True)),
    lambda q, k, v: attention(q, k, np.eye(5), np.where(np.tri(3, 5), 0, -np.inf)) * dropped((2, 2, 3, 5), 0.3) @ v,
    *QKV,
)
row(
    "fuse",
    mg.fuse(lambda x, w, s: (F.silu(x + w) * (x * s).amax(-1, keepdim=True), (x * w).sum(-1))),
    lambda x, w, s: ((x + w) * sigmoid(x + w) * (x * s).max(-1, keepdims=True), (x * w).sum(-1)),
    (2, 3, 7),
    (7,),
    (3, 1),
)
row("fuse to 0-d", mg.fuse(lambda x: x / (x * x).sum()), lambda x: x / (x * x).sum(), (7,))
row("noise", seeded(lambda x: x + mg.rand(3, 7).to(x)), lambda x: x + seeded(mg.rand)(3, 7).numpy())

# Losses
row("cross_entropy", F.cross_entropy, lambda x, n: -np.log(softmax(x))[[0, 2], [6, 3]].mean(), (3, 7), IGNORING)
row("soft labels", F.cross_entropy, lambda x, p: -(p * np.log(softmax(x))).sum(1).mean(), (3, 7), PROBABILITY)
row(
    "smoothed labels",
    lambda x, n: F.cross_entropy(x, n, label_smoothing=0.3),
    lambda x, n: -(np.log(softmax(x)) * (0.7 * np.eye(7)[n] + 0.3 / 7)).sum(1).mean(),
    (3, 7),
    LABELS,
)
row("nll_loss", F.nll_loss, lambda x, n: -x[ROWS, n].mean(), (3, 7), LABELS)
row("mse_loss", F.mse_loss, lambda x, y: ((x - y) ** 2).mean(), (3, 7), (3, 7))
row("l1_loss", F.l1_loss, lambda x, y: abs(x - y).mean(), (3, 7), (3, 7))
row(
    "huber_loss",
    F.huber_loss,
    lambda x, y: np.where(abs(x - y) < 1, (x - y) ** 2 / 2, abs(x - y) - 0.5).mean(),
    (3, 7),
    (3, 7),
)
row(
    "kl_div of logarithms",
    lambda x, y: F.kl_div(x, -1.0 * y, log_target=True),
    lambda x, y: (np.exp(-y) * (-y - x)).mean(),
    (3, 7),
    POSITIVE,
)
row("kl_div", F.kl_div, lambda x, p: (p * (np.log(p) - x)).mean(), (3, 7), PROBABILITY)
row(
    "binary_cross_entropy",
    lambda x, p: (F.binary_cross_entropy(x.sigmoid(), p), F.binary_cross_entropy_with_logits(x, p)),
    lambda x, p: [(np.logaddexp(0, x) - p * x).mean()] * 2,
    (3, 7),
    PROBABILITY,
)

for each in window_table.ROWS:
    row(*each)
