import copy
import operator
import pickle
import random

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn, ops
from minigrad.kernels.cpu import target as llvm_target
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F


class Softsign(ops.Functor):
    def forward(self, x):
        return x / (1 + x.abs())


class SoftsignWithForms(Softsign):
    def use_x(self, x):
        return 1 / (1 + x.abs()) ** 2

    def use_out(self, out):
        return (1 - out.abs()) ** 2


class Leaky(ops.Functor):
    def __init__(self, alpha):
        self.alpha = alpha

    def forward(self, x):
        return mg.where(x > 0, x, self.alpha * x)


def leaf(*values):
    return mg.tensor(values, mg.float64, requires_grad=True)


@pytest.mark.parametrize("functor", [Softsign(), SoftsignWithForms()], ids=repr)
def test_a_users_functor_is_one_node_with_derivatives_of_any_order(functor, target):
    x = leaf(-3, 1)
    y = functor(x)
    assert y.tolist() == [-0.75, 0.5]
    assert y.grad_fn.parents()[0].op is None
    assert functor.use_x(x).tolist() == pytest.approx([1 / 16, 1 / 4])
    for expected in ([1 / 16, 1 / 4], [2 / 64, -2 / 8], [6 / 256, 6 / 16]):
        (y,) = mg.autograd.grad(y.sum(), x, create_graph=True)
        assert y.tolist() == pytest.approx(expected)


def test_the_declared_gradient_is_the_one_that_runs_also_inside_fuse(target):
    class StraightThrough(ops.Functor):
        def forward(self, x):
            return x.round()

        def use_x(self, x):
            return 1

    for function in (StraightThrough(), mg.fuse(lambda x: StraightThrough()(x) * 1)):
        x = leaf(0.4, 1.7)
        function(x).sum().backward()
        assert x.grad.tolist() == [1, 1]


def test_replacing_a_built_ins_forward_drops_its_gradient(target):
    class Doubled(ops.TanhFunctor):
        def forward(self, x):
            return 2 * super().forward(x)

    x = leaf(0.0)
    Doubled()(x).backward()
    assert x.grad.item() == 2


def test_a_binary_functor_uses_dx_and_dy(target):
    class Hypot(ops.Functor):
        def forward(self, x, y):
            return (x * x + y * y).sqrt()

        def dx(self, x, y):
            return x / self.forward(x, y)

        def dy(self, x, y):
            return self.dx(y, x)

    x, y = leaf(3, -3), leaf(4)
    Hypot()(x, y).sum().backward()
    assert x.grad.tolist() + y.grad.tolist() == pytest.approx([0.6, -0.6, 1.6])


@pytest.mark.parametrize("make", [Leaky, ops.LeakyReluFunctor])
def test_a_new_attribute_neither_recompiles_nor_goes_stale(make):
    functor = make(0.5)
    (name,) = vars(functor)
    compiled = []
    for alpha in (0.5, 0.25, 0.0, 1.0, 3.0):
        setattr(functor, name, alpha)
        x = leaf(-2, 3)
        y = functor(x)
        setattr(functor, name, 99.0)  # backward belongs to the value that forward saw
        y.sum().backward()
        assert (y.tolist(), x.grad.tolist()) == ([-2 * alpha, 3], [alpha, 1])
        compiled.append(llvm_target._compile.cache_info().misses)
    assert len(set(compiled)) == 1


def test_captured_values_stay_current_and_get_gradients(target):
    captured = {"scale": 2.0, "square": False}

    @mg.fuse
    def function(x):
        y = x * captured["weight"].exp() * captured["scale"]
        return y * y if captured["square"] else y

    for scale, square, value, slope in [(2.0, False, 6, 6), (5.0, False, 15, 15), (1.0, True, 9, 18)]:
        captured.update(scale=scale, square=square, weight=leaf(0.0))
        y = function(leaf(3.0))
        y.backward()
        assert (y.item(), captured["weight"].grad.item()) == (value, slope)


def test_fuse_decorates_methods_and_takes_keywords(target):
    class Norm(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(mg.full((4,), 2.0))

        @mg.fuse
        def forward(self, x, *, eps):
            wide = x.float()
            return (wide * mg.rsqrt(wide.pow(2).sum(-1, keepdim=True) / x.shape[-1] + eps)).type_as(x) * self.weight

    norm = Norm().bfloat16()
    y = norm(x=mg.full((3, 4), 3.0, dtype=mg.bfloat16), eps=7.0)
    y.sum().backward()
    assert (y.dtype, y[0].tolist(), norm.weight.grad.tolist()) == (mg.bfloat16, [1.5] * 4, [2.25] * 4)


def test_only_the_inputs_are_kept():
    x, gate = mg.randn(4, 9, requires_grad=True), mg.randn(4, 9, requires_grad=True)
    node = mg.fuse(lambda x, gate: (x * F.silu(gate)).tanh().softmax(-1))(x, gate).grad_fn
    assert {id(kept) for kept in node.kept.values()} == {id(x._array), id(gate._array)}


def test_dropout_and_layer_norm_fuse(target):
    def block(x, residual):
        mg.manual_seed(3)
        return F.layer_norm(F.dropout(x, 0.4) + residual, (9,))

    x, residual = mg.randn(4, 9), mg.randn(4, 9)
    np.testing.assert_allclose(mg.fuse(block)(x, residual), block(x, residual), atol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.amax(-1) > 0 else -x, r"`if`.*where\("),
        (lambda x: x @ x, "matmul.*outside"),
        (lambda x: mg.ones(3, 3) @ x, "matmul.*outside"),
        (lambda x: F.linear(x, mg.ones(3, 3)), "linear.*outside"),
        (lambda x: x.sum(0), "sum over dim=0"),
        (lambda x: x.sum(), "sum over dim=None"),
        (lambda x: x.softmax(0), "softmax over dim=0"),
        (lambda x: x - x.mean(-1), "keepdim=True"),
        (lambda x: x.softmax(-1).reshape(-1), "reshape.*views of the inputs"),
        (lambda x: x[x.long()], "index by a tensor outside"),
        (lambda x: x.max(-1), "amax"),
        (lambda x: x.add_(1), "add_.*out-of-place"),
        (lambda x: operator.iadd(x, 1), "in-place operator"),
        (lambda x: F.relu(x, inplace=True), "in-place relu"),
        (lambda x: np.exp(x), "NumPy"),
        (lambda x: float(x), "Python number"),
        (lambda x: (x, mg.ones(3) * 2), "result of shape"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(TypeError, match=message):
        mg.fuse(function)(mg.ones(3, 3))


def test_explain_shows_primitives_and_code(target):
    x = mg.ones(4, 8, requires_grad=True)
    forward = mg.autograd.explain(lambda x, bias: F.gelu(x + bias), x, x[0])
    assert "muladd" in forward.primitives
    assert "ndtr" not in forward.primitives
    assert ("define void" in forward.code) == (target == "llvm")
    assert "abs" in str(mg.autograd.explain(Softsign(), x, backward=True))


UNARY = [
    F.gelu, F.silu, mg.tanh, F.elu, F.softplus, mg.sin, Softsign(), SoftsignWithForms(), Leaky(0.2),
    lambda x: x**2, lambda x: 1.5 - x, lambda x: x.clamp(-0.7, 0.9), lambda x: x.softmax(-1),
    lambda x: x.sum(-1, keepdim=True), lambda x: x.mean(-1, keepdim=True), lambda x: x.amax(-1, keepdim=True),
    lambda x: x.logsumexp(-1, keepdim=True), lambda x: x.var(-1, False, True),
]  # fmt: skip
BINARY = [mg.add, mg.sub, mg.mul, mg.maximum, lambda a, b: a / (1 + b * b), lambda a, b: mg.where(a > 0.1, a, b)]


def random_expression(choice, depth):
    if depth == 0:
        position = choice.randrange(3)
        return lambda *inputs: inputs[position]
    parts = [random_expression(choice, choice.randrange(depth)) for _ in range(choice.choice([1, 2]))]
    op = choice.choice(UNARY if len(parts) == 1 else BINARY)
    return lambda *inputs: op(*(part(*inputs) for part in parts))


def random_operand(choice, domain):
    shape = [choice.choice([size, size, 1]) for size in domain][choice.randrange(len(domain) + 1) :]
    layout = choice.choice(["contiguous", "transposed", "stepped"]) if shape else "contiguous"
    if layout == "transposed":
        return mg.randn(shape[::-1], dtype=mg.float64).T
    wide = mg.randn([2 * size for size in shape], dtype=mg.float64)
    return wide[(slice(None, None, 2),) * len(shape)] if layout == "stepped" else mg.randn(shape, dtype=mg.float64)


@pytest.mark.parametrize("seed", range(60))
def test_random_expressions_agree_fused_and_unfused(seed, target):
    choice = random.Random(seed)
    domain = [choice.choice([1, 2, 3, 5]) for _ in range(choice.randrange(3))] + [choice.choice([1, 7, 16, 37])]
    first, second = random_expression(choice, 5), random_expression(choice, 4)
    inputs = [random_operand(choice, domain).requires_grad_() for _ in range(3)]

    def function(*inputs):
        return first(*inputs) * second(*inputs)

    def derivatives(function):
        mg.manual_seed(seed)
        found = [function(*inputs)]
        for _ in range(2):
            loss = sum((x * mg.randn_like(x)).sum() for x in [*found[-3:], *inputs])
            found += mg.autograd.grad(loss, inputs, create_graph=True)
        return [*found, *mg.autograd.grad(found[0], inputs, mg.randn_like(found[0]), materialize_grads=True)]

    with cpu_target("numpy"):
        expected = derivatives(function)
    for got, want in zip(derivatives(mg.fuse(function)), expected, strict=True):
        assert got.shape == want.shape
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-9, atol=1e-11)


class LearnedTanh(ops.Functor):
    def __init__(self, gain, saves):
        self.gain, self.saves = gain, saves

    def forward(self, x):
        return (self.gain * x).tanh()

    def use_out(self, out):
        return self.gain * (1 - out * out)


@pytest.mark.parametrize("shape", [(), (3,), (2, 1)])
@pytest.mark.parametrize("how", ["x", "out", "inplace", "fused"])
def test_a_tensor_captured_beside_written_forms_gets_its_gradients(shape, how, target):
    def function(x, gain):
        return LearnedTanh(gain, "x" if how == "x" else "out")(x * 1, inplace=how == "inplace")

    inputs = [mg.randn(each, requires_grad=True) for each in ((2, 3), shape)]
    assert mg.autograd.gradgradcheck(mg.fuse(function) if how == "fused" else function, inputs)


def test_use_out_gives_every_order_inside_fuse(target):
    class OpaqueExp(ops.Functor):
        def forward(self, x):
            return x.detach().exp()

        def use_out(self, out):
            return out

    x = leaf(1.0)
    y = mg.fuse(lambda x: 2 * OpaqueExp()(x))(x)
    for _ in range(3):
        (y,) = mg.autograd.grad(y, x, create_graph=True)
        assert y.item() == pytest.approx(2 * np.e)


@pytest.mark.parametrize("base", [ops.SigmoidFunctor, ops.ReluFunctor])
def test_a_surrogate_gradient_replaces_a_built_ins(base):
    class Surrogate(base):
        def use_x(self, x):
            return 7

    x = leaf(-1.0)
    Surrogate()(x).backward()
    assert x.grad.item() == 7


def test_no_grad_holds_inside_a_formula(target):
    @mg.fuse
    def scaled(x):
        with mg.no_grad():
            peak = x.abs().amax()
        return x / peak

    x = leaf(0.5, -1, 2)
    scaled(x).sum().backward()
    assert x.grad.tolist() == [0.5] * 3


def test_large_integers_stay_exact_beside_floats(target):
    assert mg.fuse(lambda n, x: x * (n % 2))(mg.tensor([2**24 + 1]), mg.ones(1)).item() == 1


@mg.fuse
def doubled(x):
    return 2 * x


def test_a_fused_function_can_be_pickled():
    assert pickle.loads(pickle.dumps(mg.fuse(F.gelu)))(mg.tensor(9.0)).item() == 9
    assert copy.deepcopy(doubled) is doubled


def test_comparisons_and_truncation_see_the_stored_values(target):
    assert mg.fuse(lambda x: (x * 10).long())(mg.tensor(0.7)).item() == 7
    for dtype in (mg.float32, mg.float16):
        assert mg.fuse(lambda x: (x == 0.1).sum(-1))(mg.tensor([0.1, 0.3], dtype)).item() == 1
