"""What the tests run on each device. A workload takes (dtype, device) and returns tensors to compare."""

import ml_dtypes
import numpy as np

import minigrad as mg
from minigrad import ops
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from minigrad.utils.checkpoint import checkpoint
from tests.op_table import TABLE, results

FLOATS = [mg.float64, mg.float32, mg.float16, mg.bfloat16]


def with_gradients(function, inputs):
    """The results, then the gradients of a fixed random mix of them."""
    rng = np.random.default_rng(1)
    outputs = results(function(*inputs))
    tracked = [y for y in outputs if y.requires_grad]
    if tracked:
        mg.autograd.backward(tracked, [mg.tensor(rng.standard_normal(y.shape), y.dtype, y.device) for y in tracked])
    return [y.detach() for y in outputs] + [x.grad for x in inputs if x.grad is not None]


def of_row(row):
    return lambda dtype, device: with_gradients(row.function, row.tensors(dtype, device))


def on_random(function, *shapes):
    def workload(dtype, device):
        mg.manual_seed(2)
        rng = np.random.default_rng(3)
        inputs = [mg.tensor(rng.standard_normal(shape), dtype, device, requires_grad=True) for shape in shapes]
        return with_gradients(function, inputs)

    return workload


def optimizing(make):
    def workload(dtype, device):
        rng = np.random.default_rng(4)
        shapes = [(5, 8), (), (8,), (300, 8), (2, 2, 8), (7, 8), (16,), (3, 8), (3,)]  # enough to share launches
        weights = [mg.tensor(rng.standard_normal(shape), dtype, device, requires_grad=True) for shape in shapes]
        optimizer = make(weights)
        for _ in range(3):
            for weight in weights:
                weight.grad = mg.tensor(rng.standard_normal(weight.shape), dtype, device)
            mg.nn.utils.clip_grad_value_(weights, 1.5)
            mg.nn.utils.clip_grad_norm_(weights, 20.0)
            optimizer.step()
        return [weight.detach() for weight in weights]

    return workload


class Softsign(ops.Functor):
    def __init__(self, width):
        self.width = width

    def forward(self, x):
        return x / (self.width + x.abs())

    def use_x(self, x):
        return self.width / (self.width + x.abs()) ** 2


@mg.fuse
def gated_and_its_peak(x, w):
    return x.sigmoid() * w, (x * w).amax(-1)


def layer_norm(x, weight, bias):
    return F.layer_norm(x, weight.shape, weight, bias)


def cross_entropy(x):
    return F.cross_entropy(x, mg.arange(len(x), device=x.device) * 7919 % x.shape[1])


def edited_in_place(x):
    y = x * 1
    y[1:, 1:].mul_(3)
    y.T.add_(1)
    return y.relu_()


def second_derivative(x):
    return mg.autograd.grad((F.gelu(x).softmax(-1) * x).sum(), [x], create_graph=True)[0]


def attention_over_heads(q, k, v):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), dropout_p=0.2, is_causal=True)


@mg.fuse
def scaled_and_counted(x, n):
    return x * n, mg.where(x > 0, n, 3), x < n


def beside_integers(x):
    numbers = mg.arange(-16, 16, device=x.device).reshape(x.shape)
    kinds = mg.uint8, mg.int8, mg.int16, mg.int32, mg.int64
    return [y for kind in kinds for y in scaled_and_counted(x, numbers.to(kind))]


def integer_products(dtype, device):
    n = mg.arange(24, device=device).reshape(2, 3, 4)
    return [n @ n.mT, n[0] @ n[1].T, F.linear(n, n[0], n[0, :, 0]), (n + 2**60) % 7, (-n - 2**60) // 7]


def autocast_block(dtype, device):
    mg.manual_seed(5)
    is_half = dtype.itemsize == 2
    stored = mg.float32 if is_half else dtype
    block, x = mg.nn.BertMLP(16).to(device, stored), mg.randn(2, 4, 16, dtype=stored, device=device, requires_grad=True)
    with mg.autocast(dtype=dtype, enabled=is_half):
        results = with_gradients(block, [x])
    return results + [p.grad for p in block.parameters()]


OPS = {row.name: of_row(row) for row in TABLE}
OPS |= {
    "sgd": optimizing(lambda weights: mg.optim.SGD(weights, 0.1)),
    "sgd nesterov": optimizing(lambda weights: mg.optim.SGD(weights, 0.1, 0.9, weight_decay=0.1, nesterov=True)),
    "adam": optimizing(lambda weights: mg.optim.Adam(weights, 0.1, weight_decay=0.1)),
    "adamw": optimizing(lambda weights: mg.optim.AdamW(weights, 0.1)),
    "rmsprop": optimizing(lambda weights: mg.optim.RMSprop(weights, momentum=0.5, centered=True)),
    "adagrad": optimizing(lambda weights: mg.optim.Adagrad(weights, 0.1)),
    "adadelta": optimizing(mg.optim.Adadelta),
    "user's functor": on_random(lambda x: Softsign(1.5)(x) + Softsign(0.5)(x), (4, 8)),
    "every integer dtype": on_random(beside_integers, (4, 8)),
    "integer products": integer_products,
    "casts": on_random(lambda x: [y.to(each) for each in FLOATS for y in (x, x.T)], (4, 8)),
    "autocast": autocast_block,
    "checkpoint": on_random(lambda x: checkpoint(lambda x: F.dropout(x.tanh(), 0.5), x), (4, 8)),
    "second derivative": on_random(second_derivative, (3, 8)),
    "attention over heads": on_random(attention_over_heads, *[(2, 5, 3, 8)] * 3),
    "empty": on_random(lambda x, w: (F.gelu(x), x.softmax(-1), x.sum(0), x.T @ x, F.linear(x, w)), (0, 4), (3, 4)),
}

#: Shapes and strides that reach each way of laying threads over a domain.
LAYOUTS = {
    "one element": on_random(F.gelu, ()),
    "whole packs": on_random(F.gelu, (40, 104)),
    "half packs": on_random(F.gelu, (3, 22)),
    "odd length": on_random(F.gelu, (1031,)),
    "misaligned start": on_random(lambda x: (x[8:].tanh(), x[1:-7].tanh(), x[2:-6].tanh()), (72,)),
    "misaligned rows": on_random(lambda x: x[:, :16].tanh(), (5, 19)),
    "strided": on_random(lambda x, y: x[:, ::2] * y.T, (24, 32), (16, 24)),
    "reversed": on_random(lambda x: x[::-1].tanh() * x[:, ::-1], (6, 16)),
    "transposed": on_random(lambda x: x.permute(2, 0, 1).tanh(), (4, 6, 8)),
    "four loops": on_random(lambda x, y: x * y, (3, 1, 5, 8), (4, 1, 8)),
    "in place": on_random(edited_in_place, (9, 17)),
    "bias": on_random(lambda x, b: (x + b).tanh(), (37, 24), (24,)),
    "bias of many blocks": on_random(lambda x, b: x + b, (3, 2600), (2600,)),
    "scale for each row": on_random(lambda x, s: x * s, (37, 200), (37, 1)),
    "one scale": on_random(lambda x, s: x * s, (7, 24), ()),
    "one column": on_random(lambda x, s: (x * s).softmax(-1) + x * s, (300, 1), (1,)),
    "dropout": on_random(lambda x: (F.dropout(x, 0.4), F.dropout(x.T, 0.4), F.dropout(x[:, :16], 0.4)), (24, 40)),
    "rows within a warp": on_random(layer_norm, (67, 24), (24,), (24,)),
    "rows of some warps": on_random(layer_norm, (7, 768), (768,), (768,)),
    "rows with idle threads": on_random(layer_norm, (5, 264), (264,), (264,)),
    "rows longer than a block": on_random(layer_norm, (3, 5000), (5000,), (5000,)),
    "strided rows": on_random(lambda x: x.softmax(0), (70, 5)),
    "wide and narrow results": on_random(gated_and_its_peak, (5, 264), (264,)),
    "vocabulary": on_random(cross_entropy, (3, 30522)),
    "sums over any axes": on_random(
        lambda x: [x.sum(axes) for axes in [1, (0, 2), (1, 3), (0, 2, 3)]] + [x.mT.mean((0, 3))], (5, 3, 70, 4)
    ),
    "long columns": on_random(lambda x, b: (x * b, x.mT.sum(-1), x.amax(0), x.argmax(0)), (4200, 3), (3,)),
    "gradient of a middle axis": on_random(lambda x, y: x * y, (6, 5, 7, 8), (5, 1, 8)),
    "few long rows": on_random(lambda x: (x.sum(), x.amax(-1), x.log_softmax(-1)), (2, 33000)),
    "few long rows with weights": on_random(layer_norm, (2, 32776), (32776,), (32776,)),
}


def assert_matches_cpu(workload, dtype, device):
    """Compare with the NumPy target: to two places of a half, else as closely as the op table does."""
    actual = workload(dtype, device)
    with cpu_target("numpy"):
        expected = workload(dtype, "cpu")
    tolerance = {mg.float64: 1e-12, mg.float32: 1e-5}.get(dtype) or 2 * float(ml_dtypes.finfo(dtype).eps)
    for got, want in zip(actual, expected, strict=True):
        assert (got.device, got.shape, got.dtype) == (device, want.shape, want.dtype)
        got, want = got.cpu(), want.numpy()
        if got.is_floating_point():
            got, want = got.numpy().astype(np.float64), want.astype(np.float64)
            assert np.isfinite(want).all()
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * np.abs(want).max(initial=0))
        else:
            np.testing.assert_array_equal(got.numpy(), want)
