"""What the op table cannot show of the tensor's functions: their keywords, edge values, in-place forms and errors."""

import inspect
import math
import pickle
import subprocess
import sys

import mpmath as mp
import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from tests.tensors.test_tensor import same, same_as_pytorch

INF, NAN = math.inf, math.nan
EDGES = [-INF, -3e38, -89, -1, -0.5, -0.0, 0.0, 1e-30, 1, 2, 89, 1e10, INF, NAN]
SMALL, LARGE, UNIT = np.logspace(-30, 0, 31), np.logspace(0.1, 38, 39), np.linspace(-0.999, 0.999, 41)


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64], ids=str)
@pytest.mark.parametrize(
    ("name", "x"),
    [
        *[(name, [*SMALL[:-1], *UNIT]) for name in ("asin", "acos", "atanh", "tan")],
        *[(name, [*SMALL, *-LARGE, *3 * UNIT]) for name in ("atan", "asinh")],
        *[(name, [*SMALL, *89.2 * UNIT]) for name in ("sinh", "cosh")],
        ("acosh", [*LARGE, *1 + SMALL]),
        ("log10", [*SMALL, *LARGE, *1 + UNIT]),
        ("erfinv", [*SMALL[:-1], *UNIT, 0.0999, *1 - SMALL[-8:]]),
    ],
)
def test_accuracy(name, x, dtype, target):
    x = mg.tensor(np.array(x), dtype)
    with mp.workdps(40):
        expected = [float(getattr(mp, name)(each)) for each in x.tolist()]
    np.testing.assert_allclose(getattr(x, name)(), expected, rtol=8 * mg.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [mg.float32, mg.float64], ids=str)
def test_whole_logarithms_are_exact(dtype, target):
    assert mg.tensor([2.0**n for n in range(-140, 127)], dtype).log2().tolist() == list(range(-140, 127))
    assert mg.tensor([10.0**n for n in range(11)], dtype).log10().tolist() == list(range(11))


def test_edge_values_are_pytorchs(torch):
    unary = ["asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "log2", "log10", "erfinv", "logit"]
    for name in [*unary, "trunc", "frac", "nan_to_num", "isposinf", "isneginf", "signbit"]:
        got, want = (getattr(lib, name)(lib.tensor(EDGES).double()).numpy() for lib in (mg, torch))
        np.testing.assert_allclose(got, want, rtol=1e-12, err_msg=name)
    for name in ("atan2", "hypot", "copysign", "xlogy", "logaddexp", "fmod"):
        got, want = (
            getattr(lib, name)(*lib.meshgrid([lib.tensor(EDGES).double()] * 2, indexing="ij")) for lib in (mg, torch)
        )
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-12, err_msg=name)


@pytest.mark.parametrize("name", ["hardtanh", "hardsigmoid", "celu", "selu", "softsign", "softshrink", "tanhshrink"])
def test_derived_activations_at_their_corners_and_limits(name, torch):
    def run(lib, points):
        x = lib.tensor(points, requires_grad=True)
        y = getattr(lib.nn, {"celu": "CELU", "selu": "SELU"}.get(name, name.title()))()(x)
        return y.detach(), lib.autograd.grad(y.sum(), x)[0]

    points = [-100, -3, -1, -0.5, 0, 0.5, 1, 3, 100.0]
    same(run(mg, points), run(torch, points))
    for limit, far in zip(run(mg, [-INF, INF]), run(mg, [-1e30, 1e30])):
        np.testing.assert_allclose(limit.clamp(-1e29, 1e29), far.clamp(-1e29, 1e29))
    assert run(mg, [NAN])[0].isnan()


IN_PLACE = [
    name for name in dir(mg.Tensor) if name[0] != "_" == name[-1] and callable(getattr(mg.Tensor, name[:-1], 0))
]
NOT_OF_FLOATS = ("bitwise", "index", "scatter", "masked", "squeeze", "detach", "bernoulli", "addmv", "addr", "badd")


@pytest.mark.parametrize("name", [name for name in IN_PLACE if not any(part in name for part in NOT_OF_FLOATS)])
def test_an_in_place_form_gives_the_values_and_gradients_of_the_plain_one(name):
    plain, leaves = getattr(mg.Tensor, name[:-1]), [mg.rand(3, 3, requires_grad=True) for _ in range(3)]
    needed = [p.name for p in inspect.signature(plain).parameters.values() if p.default is p.empty][1:]
    others = [0] if needed == ["dim"] else leaves[1 : 1 + (len(needed) or name in ("clamp_", "clip_"))]

    def outcome(y):
        grads = mg.autograd.grad((y + 0 * leaves[0]).sum(), leaves, materialize_grads=True)
        return [each.float().numpy() for each in (y, *grads)]

    with cpu_target("numpy"):
        x = leaves[0] * 1
        assert getattr(x, name)(*others) is x
        np.testing.assert_allclose(outcome(x), outcome(plain(leaves[0], *others)), rtol=1e-6)


@pytest.mark.parametrize(
    "module",
    [nn.SiLU, nn.Mish, nn.Hardswish, nn.Hardsigmoid, nn.Hardtanh, nn.SELU, nn.CELU]
    + [lambda inplace: nn.LeakyReLU(-1, inplace), lambda inplace: nn.Threshold(0, 5, inplace)],
)
def test_inplace_works_wherever_pytorch_takes_it(module):
    x = mg.linspace(-4, 4, 10, requires_grad=True)
    inner, expected = x * 1, module(inplace=False)(x)
    assert module(inplace=True)(inner) is inner and mg.equal(inner, expected)
    assert mg.equal(*(mg.autograd.grad(y.sum(), x)[0] for y in (inner, expected)))


def test_elementwise_functions_fuse():
    def function(x, y):
        z = mg.atan2(x, y).lerp(y.sinh(), 0.3).addcmul_(x, y).sign_() + mg.pow(2, x).log2_().nan_to_num()
        z = z + F.selu(x) + F.hardtanh(y * 1, inplace=True) + x.div(y, rounding_mode="trunc") + x.logical_xor(y)
        return z * F.normalize(x, dim=-1) + x.var(-1, keepdim=True) + F.mse_loss(x, y, reduction="none")

    inputs = [mg.randn(3, 5, requires_grad=True) for _ in range(2)]
    plain, fused = ((y := f(*inputs), *mg.autograd.grad(y.sum(), inputs)) for f in (function, mg.fuse(function)))
    np.testing.assert_allclose([x.numpy() for x in fused], [x.numpy() for x in plain], rtol=1e-4, atol=1e-5)


@same_as_pytorch
def test_second_spellings(lib, x, n):
    joined = (
        lib.concatenate([x, x], axis=1),
        lib.stack([n, n], axis=1),
        lib.flip(x, dims=[0]),
        x.permute(dims=(2, 0, 1)),
    )
    return *joined, x.sum(axis=1, keepdims=True), lib.max(x, axis=0), x.argmax(axis=1), x.norm("fro"), x.to(float)


@same_as_pytorch
def test_results_into_out(lib, x, n):
    out = lib.empty(2, 3, 4)
    assert lib.mul(x, 2, out=out) is out
    return out


@same_as_pytorch
def test_integer_division(lib, x, n):
    m = n * 7
    return (
        m.div(2, rounding_mode="trunc"),
        m.div(-2, rounding_mode="floor"),
        m.fmod(4),
        m << 2,
        m >> 1,
        lib.pow(2, m.abs()),
    )


@same_as_pytorch
def test_old_constructors(lib, x, n):
    made = lib.FloatTensor([1, 2]), lib.LongTensor(np.arange(3)), lib.BoolTensor([1, 0]), lib.Tensor(), x.new([1, 2])
    empty = lib.Tensor(2, 3), lib.LongTensor(2), lib.FloatTensor(x.shape), x.new(x.shape[1:]), n.new_empty(2), x.new()
    assert isinstance(n, lib.LongTensor) and not isinstance(x, lib.LongTensor)
    return *made, *(each.zero_() for each in empty), x.type(lib.LongTensor), n.new_tensor([2.5])


@same_as_pytorch
def test_more_ranges_and_uint16(lib, x, n):
    ids = lib.from_numpy(np.array([1, 50_000], np.uint16))
    return ids.long(), ids.float(), lib.logspace(0, 2, 3), lib.tril_indices(3, 4, 1), lib.triu_indices(3, 3)


@same_as_pytorch
def test_edits_of_shape_and_diagonal(lib, x, n):
    return x.clone().unsqueeze_(1), x[:1].clone().squeeze_(), x[0].clone().fill_diagonal_(7), x[0].clone().triu_(1)


@same_as_pytorch
def test_orders_with_nans_and_zeros(lib, x, n):
    y = lib.tensor([0.0, NAN, -0.0, -INF, -NAN, INF, 0.0, -1])
    return y.sort(stable=True), y.sort(descending=True, stable=True), y.median(), y.cummax(0), y.quantile(0.1)


@same_as_pytorch
def test_long_rows_and_negative_positions_accumulate(lib, x, n):
    rows = lib.ones(3, 600).index_add_(0, n.abs(), x.flatten().repeat(75).view(3, 600))
    return rows, x.index_put((n, n, n), x[0, 0, 0], accumulate=True)


@same_as_pytorch
def test_interpolation(lib, x, n):
    images, resize = x.view(1, 2, 3, 4), lib.nn.functional.interpolate
    smooth = [
        resize(images, (5, 3), None, mode, corners) for mode in ("bilinear", "bicubic") for corners in (True, False)
    ]
    return *smooth, lib.nn.Upsample(scale_factor=1.7)(images), resize(x, 7, mode="nearest-exact")


@same_as_pytorch
def test_a_number_shifted_by_a_tensor(lib, x, n):
    return 1 << n.abs()


@same_as_pytorch
def test_tensors_in_the_place_of_numbers(lib, x, n):
    two = n[0] * 2
    return x.topk(two), x.unfold(2, two, two), x.diagonal(n[0]), lib.full((2,), two)


def test_functions_and_methods_can_be_pickled():
    members = [getattr(owner, name) for owner in (mg, mg.Tensor) for name in dir(owner) if name[0] != "_"]
    functions = [*filter(inspect.isfunction, members)]
    assert len(functions) > 400 and pickle.loads(pickle.dumps(functions)) == functions


def test_uint16_is_unsigned_in_kernels(target):
    assert (mg.tensor([50_000], mg.uint16) * 0.5).item() == 25_000


def test_a_shape_is_a_size_and_a_tuple():
    shape = mg.ones(2, 3, 4).shape
    assert isinstance(shape, mg.Size) and shape == (2, 3, 4) == mg.Size([2, 3, 4]) == pickle.loads(pickle.dumps(shape))
    assert (shape.numel(), shape[1:].numel(), shape[-1], str(shape)) == (24, 12, 4, "(2, 3, 4)")


def test_facts_about_memory():
    x = mg.zeros_like(mg.ones(2, 3, 4, 5), memory_format=mg.preserve_format)
    assert (x.stride(), x.to(memory_format=mg.channels_last).stride(1), x.element_size()) == ((60, 20, 5, 1), 1, 4)
    assert x[1].data_ptr() - x.data_ptr() == 240


def test_more_samplers_follow_their_distributions():
    n = 20_000
    draws = [mg.full((n,), 0.3).bernoulli(), mg.empty(n).exponential_(2), mg.normal(mg.ones(n), 3)]
    draws += [mg.normal(1, 3, (n,)), mg.empty(n).random_(2, 8), mg.randint_like(mg.empty(n), 6)]
    draws.append(F.gumbel_softmax(mg.tensor([0.3, 0.7]).log().expand(n, 2), hard=True)[:, 0])
    expected = [(0.3, 0.21), (0.5, 0.25), (1, 9), (1, 9), (4.5, 35 / 12), (2.5, 35 / 12), (0.3, 0.21)]
    np.testing.assert_allclose([(x.mean().item(), x.var().item()) for x in draws], expected, rtol=0.06)
    assert mg.empty(n).half().exponential_(1e5).min() > 0


def test_switches_are_honoured_or_raise():
    from minigrad.backends import cudnn
    from minigrad.cuda.amp import GradScaler, autocast

    mg.set_float32_matmul_precision("high")
    assert mg.cuda.is_tf32_allowed() and mg.backends.cuda.matmul.allow_tf32
    mg.backends.cuda.matmul.allow_tf32 = False
    assert mg.get_float32_matmul_precision() == "highest" and not (
        cudnn.is_available() or mg.backends.mps.is_available()
    )
    with autocast():
        assert mg.is_autocast_enabled() and mg.get_autocast_dtype("cuda") == mg.float16
        assert (mg.ones(1, 1) @ mg.ones(1, 1)).dtype == mg.get_default_dtype() == mg.float32
    assert GradScaler(4.0).scale(mg.ones(())) == 4
    mg.cuda.manual_seed_all(5)
    assert mg.initial_seed() == (5 if mg.accelerator.is_available() else 0)
    for switch, value in (mg.set_default_dtype, mg.float64), (mg.set_default_device, "cuda"):
        with pytest.raises(NotImplementedError, match="always"):
            switch(value)


def test_every_export_exists():
    assert len(set(mg.__all__)) == len(mg.__all__) and all(hasattr(mg, name) for name in mg.__all__)


@pytest.mark.parametrize("order", ["einops, minigrad", "minigrad, einops", "minigrad, einops.layers.minigrad"])
def test_einops_works_whichever_is_imported_first(order):
    pytest.importorskip("einops", reason="needs the 'reference' extra")
    code = f"import {order}; print(einops.rearrange(minigrad.ones(2, 3), 'a b -> b a').shape)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "(3, 2)\n"


def test_einops_gives_numpys_results(rng):
    einops = pytest.importorskip("einops", reason="needs the 'reference' extra")
    from einops.layers.minigrad import Rearrange, Reduce

    def run(x):
        yield einops.rearrange([x, x], "n a (b c) d -> (n c) a b d", c=2)
        yield einops.repeat(x, "a b c -> a (r b) c k", r=2, k=3)
        yield from (einops.reduce(x, "a b c -> b", how) for how in ("sum", "mean", "min", "max", "prod"))
        yield einops.einsum(x, x, "a b one, a b other -> one other")
        packed, shapes = einops.pack([x, x[:, 0]], "a * c")
        yield from einops.unpack(packed, shapes, "a * c")

    array = rng.standard_normal((2, 4, 3))
    for got, want in zip(run(mg.tensor(array)), run(array), strict=True):
        np.testing.assert_allclose(got, want, strict=True)
    model = pickle.loads(pickle.dumps(nn.Sequential(Rearrange("a b c -> c (a b)"), Reduce("c n -> c", "sum"))))
    np.testing.assert_allclose(model(mg.tensor(array)), array.sum((0, 1)))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda x: x.mm(x[0]), r"mm.*\(2, 3\) and \(3,\)"),
        (lambda x: x.addmm(x, x.T), r"addmm.*\(2, 3\).*\(2, 2\)"),
        (lambda x: mg.tensordot(x, x, 1), "tensordot.*differ"),
        (lambda x: x.div(2, rounding_mode="up"), "'up'"),
        (lambda x: x.long().sqrt_(), "sqrt.*float32.*int64"),
        (lambda x: x[0].lerp_(x, 0.5), r"lerp.*\(2, 3\).*\(3,\)"),
        (lambda x: x.long().fmod(0), "by zero"),
        (lambda x: x.long() ** x.long().neg(), "negative power"),
        (lambda x: x.index_add(0, mg.tensor([2]), x[:1]), "index_add: index 2"),
        (lambda x: x.index_add(0, mg.tensor([1]), x), r"index_add.*\(1, 3\)"),
        (lambda x: x.scatter_add(1, mg.tensor([[-1]]), x), "scatter: index -1"),
        (lambda x: x.scatter(1, x.long(), x[:1]), r"src of shape \(1, 3\)"),
        (lambda x: mg.tensor([-1]).bincount(), "index -1"),
        (lambda x: x.repeat_interleave(mg.tensor([1, -1]), 0), "-1 times"),
        (lambda x: x.quantile(2), "q.*2"),
        (lambda x: (x * 2).bernoulli(), "p.*2"),
        (lambda x: x.roll((1, 1), 0), "the same length"),
        (lambda x: x.diagonal(0, 1, 1), "once"),
        (lambda x: x.sum(dim=0, axis=1), "dim"),
        (lambda x: x.requires_grad_().unsqueeze_(0), r"x = x.unsqueeze"),
        (lambda x: mg.linalg.norm(x, 3), "ord must be"),
        (lambda x: F.pad(x, (3, 0), "reflect"), r"pad.*\(3, 0\).*reflect"),
        (lambda x: F.pad(x, (1,)), "pair"),
        (lambda x: F.pad(x, (1, 1), "edge"), "'edge'"),
        (lambda x: F.interpolate(x, 2), "interpolate.*size"),
    ],
)
def test_errors(action, message):
    with pytest.raises((TypeError, ValueError, IndexError, ZeroDivisionError), match=message):
        action(mg.ones(2, 3))
