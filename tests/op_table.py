"""One table of ops, which drives the tests of values and derivatives on every target and device.

A row has a function of tensors, the same in NumPy, and its inputs: a shape stands for seeded random
floats, and an array for itself.
"""

import math
import operator
import zlib
from collections.abc import Callable
from statistics import NormalDist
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


def logit(x):
    return np.log(x / (1 - x))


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


def added_at(x, key, values):
    np.add.at(x := x.copy(), key, values)
    return x


def assigned(x, key, values):
    (x := x.copy())[key] = values
    return x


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
REPEATS = np.array([[2, 0, 2], [2, 0, 2], [1, 3, 0], [0, 3, 3]])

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

SIGNED = PROBABILITY * 2 - 1.03
for name, x in {"tan": SIGNED, "asin": SIGNED, "acos": SIGNED, "atanh": SIGNED, "acosh": POSITIVE + 1}.items():
    row(name, getattr(mg, name), getattr(np, name), x)
for name in ("atan", "sinh", "cosh", "asinh", "exp2", "trunc", "deg2rad", "rad2deg", "signbit", "square"):
    row(name, getattr(mg, name), getattr(np, name), WIDE)
for name in ("isposinf", "isneginf", "logical_not"):
    row(name, getattr(mg, name), getattr(np, name), WIDE)
for name in ("log2", "log10"):
    row(name, getattr(mg, name), getattr(np, name), POSITIVE)
for name in ("atan2", "hypot", "copysign", "fmod", "logical_and", "logical_or", "logical_xor"):
    row(name, getattr(mg, name), getattr(np, name), WIDE, (7,))
for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"):
    row(name, getattr(mg, name), getattr(np, name), IGNORING, LABELS)
row("erfinv", mg.erfinv, np.vectorize(lambda x: NormalDist().inv_cdf((x + 1) / 2) / math.sqrt(2)), SIGNED)
row("logit", lambda x: (x.logit(), x.logit(0.27)), lambda x: (logit(x), logit(x.clip(0.27, 0.73))), PROBABILITY)
row("xlogy", mg.xlogy, lambda x, y: x * np.log(y), (7,), POSITIVE)
row("isclose", lambda x, y: x.isclose(y, 0.5), lambda x, y: np.isclose(x, y, 0.5), (3, 7), (7,))
row("frac", mg.frac, lambda x: np.modf(x)[0], WIDE)
row("lerp", mg.lerp, lambda x, y, w: x + w * (y - x), (3, 7), (7,), PROBABILITY)
row("addcmul", lambda x, y, z: x.addcmul(y, z, value=2), lambda x, y, z: x + 2 * y * z, (3, 7), (7,), (3, 1))
row("addcdiv", lambda x, y, z: x.addcdiv(y, z, value=2), lambda x, y, z: x + 2 * y / z, (3, 7), (7,), POSITIVE)
row("div trunc", lambda x, y: x.div(y, rounding_mode="trunc"), lambda x, y: np.trunc(x / y), WIDE, np.array(1.7))
row("one bound", lambda x: (x.clamp_min(0), x.clamp_max(1)), lambda x: (x.clip(0), x.clip(None, 1)), WIDE)
row("number first", lambda x: (mg.pow(2, x), mg.sub(1, x)), lambda x: (2**x, 1 - x), POSITIVE)
row(
    "nan_to_num",
    lambda x, m: (mg.where(m, x, math.nan).nan_to_num(2), mg.where(m, x, -math.inf).nan_to_num(neginf=3)),
    lambda x, m: (np.where(m, x, 2), np.where(m, x, 3)),
    (3, 7),
    MASK,
)
row(
    "in place",
    edited(lambda x, y: x.addcmul_(y, y).sqrt_().lerp_(y, 0.3).addcdiv_(y, x.clone()).clamp_min_(1).pow_(2)),
    lambda x, y: np.maximum((z := 0.7 * np.sqrt(x + y * y) + 0.3 * y) + y / z, 1) ** 2,
    POSITIVE,
    PROBABILITY,
)

# Activations
row("hardtanh", F.hardtanh, lambda x: x.clip(-1, 1), WIDE)
row("hardsigmoid", F.hardsigmoid, lambda x: np.clip(x + 3, 0, 6) / 6, WIDE)
row("celu", lambda x: F.celu(x, 2), lambda x: np.where(x > 0, x, 2 * np.expm1(x / 2)), WIDE)
row("selu", F.selu, lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)), WIDE)
row("softsign", F.softsign, lambda x: x / (1 + abs(x)), WIDE)
row("softshrink", F.softshrink, lambda x: np.sign(x) * np.maximum(abs(x) - 0.5, 0), WIDE)
row("tanhshrink", F.tanhshrink, lambda x: x - np.tanh(x), WIDE)
row("softmin", lambda x: F.softmin(x, 1), lambda x: softmax(-x))
row("silu in place", lambda x: F.silu(x * 1, inplace=True), lambda x: x * sigmoid(x), WIDE)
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
row("logcumsumexp", lambda x: x.logcumsumexp(0), np.logaddexp.accumulate)
row("logsumexp", lambda x: x.logsumexp((0, 2)), lambda x: np.log(np.exp(x).sum((0, 2))), (2, 3, 7))
row("softmax", lambda x: (x.softmax(-1), x.softmax(0)), lambda x: (softmax(x), softmax(x, 0)))
row("log_softmax", lambda x: x.log_softmax(-1), lambda x: np.log(softmax(x)))
row("sort", lambda x: x.sort(0), lambda x: (np.sort(x, 0), np.argsort(x, 0)))
row("topk", lambda x: x.topk(2), lambda x: (-np.sort(-x)[:, :2], np.argsort(-x)[:, :2]))
row("all and any", lambda m: (m.all(0), m.any()), None, MASK)
row(
    "var_mean",
    lambda x: (*mg.var_mean(x, 1), *mg.std_mean(x)),
    lambda x: (x.var(1, ddof=1), x.mean(1), x.std(ddof=1), x.mean()),
)
row("prod", lambda x: (x.prod(0), x.prod(1, keepdims=True)), None, WIDE * MASK[::-1].T.reshape(3, 7) / 4)
row("cumprod", lambda x: x.cumprod(1), None, WIDE * (np.arange(7) != ROWS[:, None] + 3) / 4)
row(
    "cummax",
    lambda x: (x.cummax(1)[0], x.cummin(0)[0]),
    lambda x: (np.maximum.accumulate(x, 1), np.minimum.accumulate(x)),
)
row("diff", lambda x, y: x.diff(2, prepend=y), lambda x, y: np.diff(x, 2, prepend=y), (3, 7), (3, 2))
row("dist", mg.dist, lambda x, y: np.linalg.norm(x - y), (3, 7), (7,))
row(
    "nansum",
    lambda x, m: [f(mg.where(m, x, math.nan), 1) for f in (mg.nansum, mg.nanmean)],
    lambda x, m: [f(np.where(m, x, np.nan), 1) for f in (np.nansum, np.nanmean)],
    (3, 7),
    MASK,
)
row("count_nonzero", lambda x: x.count_nonzero(1), lambda x: np.count_nonzero(x, 1), MASK)
row("median", lambda x: (x.median(), x.median(1)[0]), lambda x: (np.median(x), np.median(x, 1)))
row("kthvalue", lambda x: x.kthvalue(2)[0], lambda x: np.sort(x)[:, 1])
row("quantile", lambda x: x.quantile(0.4, 1), lambda x: np.quantile(x, 0.4, 1))
for order in ("fro", 1, -math.inf):
    row(f"linalg.norm {order}", lambda x, p=order: mg.linalg.norm(x, p), lambda x, p=order: np.linalg.norm(x, p))
row("vector_norm", lambda x: mg.linalg.vector_norm(x, 3, 1), lambda x: np.linalg.vector_norm(x, ord=3, axis=1))
row(
    "unique",
    lambda n: (*n.unique(True, True, True), *n.unique(True, True, True, 0)),
    lambda n: (*np.unique(n, False, True, True), *np.unique(n, False, True, True, 0)),
    REPEATS,
)
row("unique_consecutive", mg.unique_consecutive, lambda n: n.ravel()[np.diff(n.ravel(), prepend=-1) != 0], REPEATS)
row("bincount", lambda n: n.bincount(minlength=2), np.bincount, REPEATS.ravel())
row("searchsorted", mg.searchsorted, np.searchsorted, POSITIVE[1], POSITIVE)
row(
    "bucketize", lambda n, m: mg.bucketize(n, m, right=True), lambda n, m: np.searchsorted(m, n, "right"), REPEATS, ROWS
)
row("isin", mg.isin, np.isin, REPEATS, LABELS)

# Shapes and indexing
row("movedim", lambda x: x.movedim((0, 1), (-1, 0)), lambda x: np.moveaxis(x, (0, 1), (-1, 0)), (2, 3, 4))
row("roll", lambda x: (x.roll(2), x.roll((1, -9), (0, 1))), lambda x: (np.roll(x, 2), np.roll(x, (1, -9), (0, 1))))
row("rot90", lambda x: [x.rot90(k) for k in range(4)], lambda x: [np.rot90(x, k) for k in range(4)])
row("flips", lambda x: (x.fliplr(), x.flipud()), lambda x: (x[:, ::-1], x[::-1]))
row("tile", lambda x: x.tile((2,)), lambda x: np.tile(x, 2))
row("ravel", lambda x: (x.ravel(), x.T.ravel()), None)
row("pieces", lambda x: (*x.chunk(2), *x.unbind()), lambda x: (x[:2], x[2:], *x))
row("unflatten", lambda x: x.t().unflatten(0, (2, -1)), lambda x: x.T.reshape(2, 2, 3), (3, 4))
row("select", lambda x: x.select(1, -2), lambda x: x[:, -2])
row(
    "tensor_split",
    lambda x: (*x.tensor_split(3, 1), *x.tensor_split([1])),
    lambda x: (*np.array_split(x, 3, 1), x[:1], x[1:]),
)
row("unfold", lambda x: x.unfold(1, 3, 2), lambda x: np.lib.stride_tricks.sliding_window_view(x, 3, 1)[:, ::2])
row("as_strided", lambda x: x.as_strided((2, 3), (1, 2)), lambda x: x[[[0, 2, 4], [1, 3, 5]]], (7,))
row("diagonal", lambda x: (x.diagonal(1, 2, 0), x.diagonal(-1)), None, (3, 2, 4))
row("diag", lambda x: (x.diag(1), x[0].diag(-1), x.trace()), lambda x: (np.diag(x, 1), np.diag(x[0], -1), x.trace()))
row("diag_embed", mg.diag_embed, lambda x: x[..., None] * np.eye(3), (2, 3))
row(
    "edit a diagonal",
    edited(lambda x, y: x.diagonal().mul_(y)),
    lambda x, y: x * (1 + np.eye(3, 7) * (y[:, None] - 1)),
    (3, 7),
    (3,),
)
row("stacks", lambda x: (mg.hstack([x, x]), mg.vstack([x, x])), lambda x: (np.hstack([x, x]), np.vstack([x, x])), (3,))
row("block_diag", mg.block_diag, lambda x, y: np.block([[x, np.zeros((2, 3))], [np.zeros(2), y]]), (2, 2), (3,))
row("meshgrid", lambda x, y: mg.meshgrid(x, y, indexing="xy"), np.meshgrid, (3,), (4,))
row("cartesian_prod", mg.cartesian_prod, lambda x, y: np.array([(a, b) for a in x for b in y]), (3,), (2,))
row("broadcast_tensors", mg.broadcast_tensors, np.broadcast_arrays, (3, 1), (4,))
for ours, theirs in {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}.items():
    row(
        f"pad {ours}",
        lambda x, mode=ours: F.pad(x, (2, 1, 0, 2), mode),
        lambda x, mode=theirs: np.pad(x, ((0, 0), (0, 2), (2, 1)), mode),
        (2, 3, 4),
    )
row(
    "pad and cut", lambda x: F.pad(x, (-2, 1), value=3), lambda x: np.pad(x[:, 2:], ((0, 0), (0, 1)), constant_values=3)
)
row("repeats by a mask", lambda x, m: x.repeat_interleave(m * 2, 1), lambda x, m: x.repeat(m * 2, 1), (3, 7), MASK[0])
row("nonzero", lambda m: (m.argwhere(), *mg.where(m)), lambda m: (np.argwhere(m), *np.where(m)), MASK)
row("masked_select", mg.masked_select, lambda x, m: x[:, m].ravel(), (3, 7), MASK[0])
row("masked_scatter", mg.masked_scatter, lambda x, m, y: assigned(x, m, y[:14]), (3, 7), MASK, (15,))
row("take", mg.take, np.take, (3, 7), REPEATS)
row(
    "take_along_dim", lambda x, n: x.take_along_dim(n, 1), lambda x, n: np.take_along_axis(x, n, 1), (3, 7), REPEATS[:1]
)
row(
    "index_add",
    lambda x, n, y: x.index_add(1, n, y),
    lambda x, n, y: added_at(x, (..., n), y),
    (3, 7),
    REPEATS[0],
    (3, 3),
)
row(
    "index_copy",
    lambda x, n, y: x.index_copy(1, n, y),
    lambda x, n, y: assigned(x, (..., n), y),
    (3, 7),
    LABELS,
    (3, 3),
)
row("index_fill", lambda x, n: x.index_fill(1, n, 2), lambda x, n: assigned(x, (..., n), 2), (3, 7), LABELS)
row("index_put", lambda x, n, y: x.index_put([n], y, True), added_at, (3, 7), REPEATS[0], (7,))
row(
    "scatter_add",
    lambda x, n, y: x.scatter_add(1, n, y),
    lambda x, n, y: added_at(x, (ROWS[:, None], n), y[:, :3]),
    (3, 7),
    REPEATS[1:],
    (3, 4),
)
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
row(
    "fixed products",
    lambda x, v: (x.mm(x), x.mv(v), v.dot(v), x[None].bmm(x[None])),
    lambda x, v: (x @ x, x @ v, v @ v, x[None] @ x),
    (4, 4),
    (4,),
)
for name, *shapes in [
    ("addmm", (5,), (3, 4), (4, 5)),
    ("addmv", (3,), (3, 4), (4,)),
    ("baddbmm", (3, 1), (2, 3, 4), (2, 4, 5)),
]:
    row(name, lambda *x, name=name: getattr(mg, name)(*x, beta=2, alpha=3), lambda x, a, b: 2 * x + 3 * a @ b, *shapes)
row("addr", mg.addr, lambda x, a, b: x + np.outer(a, b), (3, 4), (3,), (4,))
row(
    "tensordot",
    lambda x, y: mg.tensordot(x, y, ([2, 0], [0, 1])),
    lambda x, y: np.tensordot(x, y, ([2, 0], [0, 1])),
    (2, 3, 4),
    (4, 2, 5),
)
row("inner", mg.inner, np.inner, (3, 4), (2, 4))
row("kron", mg.kron, np.kron, (2, 3), (2,))
row("cross", mg.cross, np.cross, (2, 3), (2, 3))
row("vecdot", lambda x, y: mg.linalg.vecdot(x, y), np.vecdot, (3, 7), (7,))
for rows in (3, 26):
    row(f"cdist of {rows}", mg.cdist, lambda x, y: np.linalg.norm(x[:, None] - y, axis=-1), (rows, 2), (2, 2))
row(
    "cosine_similarity",
    F.cosine_similarity,
    lambda x, y: x @ y / np.linalg.norm(x, axis=1) / np.linalg.norm(y),
    (3, 7),
    (7,),
)
row("pairwise_distance", F.pairwise_distance, lambda x, y: np.linalg.norm(x - y + 1e-6, axis=1), (3, 7), (7,))
row("outer", mg.outer, np.outer, (3,), (4,))
for equation, *shapes in [("bij,bkj->bki", (2, 3, 4), (2, 5, 4)), ("...ii,i,j", (2, 3, 3), (3,), (2,))]:
    row(f"einsum {equation}", lambda *x, e=equation: mg.einsum(e, *x), lambda *x, e=equation: np.einsum(e, *x), *shapes)

# Solvers and decompositions. The signs of eigenvectors and singular vectors are arbitrary, so the rows cancel them.
SQUARE = np.array([[3.1, 0.4, -0.7], [0.9, 2.2, 0.3], [-0.5, 0.6, 4.3]])
TALL = SQUARE[:, :2]
row(
    "solve",
    lambda a, b: (mg.linalg.solve(a, b), mg.linalg.solve_triangular(a, a.mT, upper=False), mg.linalg.inv(a)),
    lambda a, b: (np.linalg.solve(a, b), np.linalg.solve(np.tril(a), a.T), np.linalg.inv(a)),
    SQUARE,
    (3,),
)
row("cholesky", lambda a: mg.linalg.cholesky(a + a.mT), lambda a: np.linalg.cholesky(a + a.T), SQUARE)
row("slogdet", lambda a: mg.linalg.slogdet(a), np.linalg.slogdet, SQUARE[::-1])
row("qr", lambda a: mg.linalg.qr(a), np.linalg.qr, TALL)
row(
    "eigh",
    lambda a: ((found := mg.linalg.eigh(a + a.mT))[0], found[1].square()),
    lambda a: ((found := np.linalg.eigh(a + a.T))[0], found[1] ** 2),
    SQUARE,
)
row(
    "svd",
    lambda a: ((found := mg.linalg.svd(a, False))[1], found[0].square(), found[2].square()),
    lambda a: ((found := np.linalg.svd(a, False))[1], found[0] ** 2, found[2] ** 2),
    TALL,
)
row("lstsq", lambda a, b: mg.linalg.lstsq(a, b).solution, lambda a, b: np.linalg.lstsq(a, b)[0], TALL, (3, 2))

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
row("nearest", lambda x: F.interpolate(x, scale_factor=2), lambda x: x.repeat(2, 2).repeat(2, 3), (1, 2, 2, 3))
row(
    "interpolate",
    lambda x: F.interpolate(x, 7, mode="linear", align_corners=True),
    lambda x: np.apply_along_axis(lambda line: np.interp(np.linspace(0, 2, 7), ROWS, line), 2, x),
    (1, 2, 3),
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
row(
    "linear_cross_entropy",
    lambda x, w, b, n: F.linear_cross_entropy(x, w, n, linear_bias=b),
    lambda x, w, b, n: -np.log(softmax(x @ w.T + b))[[0, 2], [6, 3]].mean(),
    *((3, 2), (7, 2), (7,), IGNORING),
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
