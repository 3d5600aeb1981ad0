import copy
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F

DTYPES = ["bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"]


def same(ours, theirs):
    if isinstance(theirs, tuple | list):
        assert len(ours) == len(theirs)
        for pair in zip(ours, theirs):
            same(*pair)
    else:
        assert (ours.shape, f"torch.{ours.dtype}") == (theirs.shape, str(theirs.dtype))
        np.testing.assert_allclose(ours.double().numpy(), theirs.double().numpy(), rtol=1e-5, atol=1e-6)


def same_as_pytorch(compute):
    """A test that `compute(lib, x, n)` gives the same tensors in both libraries, for floats x and integers n."""

    def test(torch, target, rng):
        x, n = rng.standard_normal((2, 3, 4), np.float32), np.array([1, -2, 1])
        same(*(compute(lib, lib.tensor(x), lib.tensor(n)) for lib in (mg, torch)))

    return test


@same_as_pytorch
def test_tensor_from_python(lib, x, n):
    return lib.tensor([1, 2.5]), lib.tensor([[1], [2]]), lib.tensor(True), lib.tensor([]), lib.tensor(np.ones(2))


@same_as_pytorch
def test_tensor_from_tensors_and_arrays(lib, x, n):
    return lib.tensor([x[0, 0, 0], x[1, 1, 1]]), lib.as_tensor(np.arange(3)), lib.from_numpy(np.ones(2, "int32"))


@same_as_pytorch
def test_ranges(lib, x, n):
    return lib.arange(5), lib.arange(1, 2, 0.25), lib.arange(9, 0, -2, dtype=lib.float32), lib.linspace(0, 1, 5)


@same_as_pytorch
def test_filled_tensors(lib, x, n):
    return lib.full((2,), 3), lib.full((), 3.0), lib.eye(2, 3), lib.zeros(2, 0), lib.ones((2, 3), dtype=lib.bool)


@same_as_pytorch
def test_tensors_like_others(lib, x, n):
    return lib.zeros_like(n), lib.ones_like(x, dtype=lib.long), lib.full_like(x, 2), x.new_zeros(2), n.new_ones((1,))


@same_as_pytorch
def test_integer_arithmetic(lib, x, n):
    return n / 2, n * 1.5, n // 2, n % -3, -n, n**2, n**2.0, 2 ** n.abs(), n.abs(), n.relu(), n.exp(), n.clamp(0, 1)


@same_as_pytorch
def test_rounding_powers_and_bools(lib, x, n):
    return x // 0.3, x % 0.3, x**0, x**1, x**-1, x.sign(), x.long(), x.bool(), (x > 0) * 2, (x > 0) + (x < 1)


@same_as_pytorch
def test_large_integers_and_halves(lib, x, n):
    return lib.tensor([2**60]) + 1, lib.tensor([2**60 + 1]) == 2**60, lib.tensor([0.1]).half() == 0.1


@same_as_pytorch
def test_integer_reductions(lib, x, n):
    return (x > 0).sum(), n.sum(0), n.int().sum(), n.max(), n.amin(0), n.cumsum(0), (x > 0).cumsum(1), (n > 0).any(0)


@same_as_pytorch
def test_positions_of_extremes(lib, x, n):
    return x.argmax(), x.argmax(1, True), x.argmin(-1), x.max(1, keepdim=True), x.min(), lib.max(x, -x)


@same_as_pytorch
def test_moments(lib, x, n):
    return x.var(), x.var(False), x.std((0, 1), keepdim=True), x.var(1, unbiased=False), x.mean((0, -1)), x.norm(dim=1)


@same_as_pytorch
def test_sorting(lib, x, n):
    return x.sort(1, descending=True), x.topk(2, 1, largest=False), n.sort(descending=True, stable=True), x.argsort()


@same_as_pytorch
def test_zero_dimensional_reductions(lib, x, n):
    return x[0, 0, 0].sum(0), x[0, 0, 0].max(0), x[0, 0, 0].softmax(0), x[0, 0, 0].flatten(), x[0, 0, 0].cumsum(0)


@same_as_pytorch
def test_empty_reductions(lib, x, n):
    return x[:0].sum(0), x[:, :0].sum(), x[..., :0].sum(-1), x[:0].softmax(-1), x[..., :0] @ x[..., :0].mT


@same_as_pytorch
def test_integer_indices(lib, x, n):
    return x[0, :, n], x[:, n, 1], x[n[:2], :, n[:2]], x[..., n[None]], x[None, 1, ..., None], x[[]], x[n[0]], x[True]


@same_as_pytorch
def test_masks_and_nested_indices(lib, x, n):
    return x[x > 0], x[x[..., 0] > 0], x[:, x[0, :, 0] > 0, 1], x[[[0], [1]], [0, 2]], x[: n[0]], x[np.array([1])]


@same_as_pytorch
def test_gathering(lib, x, n):
    return (
        x.gather(1, n.abs().view(1, 3, 1)),
        x.index_select(2, n.abs()),
        x.narrow(2, -3, 2),
        x.masked_fill(x[0] > 0, -9),
    )


@same_as_pytorch
def test_reshaping(lib, x, n):
    return (
        x.view(-1, 4),
        x.flatten(1),
        x[:1].squeeze(),
        x[:1].squeeze(1),
        x.unsqueeze(-1),
        x[0].t(),
        n.t(),
        x.transpose(0, -1),
    )


@same_as_pytorch
def test_splitting_and_repeating(lib, x, n):
    return x.chunk(2, 1), x.split([1, 3], -1), x.unbind(1), list(x), n.expand_as(x[..., 0]), n.repeat(2, 2)


@same_as_pytorch
def test_joining_and_triangles(lib, x, n):
    return lib.cat([n, x[0, 0]]), lib.cat([lib.tensor([]), x]), lib.stack([x, x], -1), x.tril(-1), (x > 0).triu(1)


@same_as_pytorch
def test_selection(lib, x, n):
    return lib.where(x > 0, 1, 0), lib.where(x > 0, 1.0, 0.0), lib.where(n > 0, n, 0.5), x.where(x > 0, n[0])


@same_as_pytorch
def test_einsum(lib, x, n):
    return (
        lib.einsum("ijk,ilk->ijl", x, x),
        lib.einsum("ii", x[0, :, :3]),
        lib.einsum("...k,k", x, x[0, 0]),
        n[None] @ n,
    )


@same_as_pytorch
def test_einsum_of_several_operands(lib, x, n):
    return lib.einsum("ijk->kj", x), lib.einsum("ij,jk,kl->il", x[0], x[0].T, x[1]), lib.einsum("ijk,ijk->j", x, x[:1])


@same_as_pytorch
def test_float_edits(lib, x, n):
    return x.clone().clamp_(0, 1), x.clone().add_(x[0], alpha=2), x.clone().div_(2)


@same_as_pytorch
def test_integer_edits(lib, x, n):
    return n.clone().fill_(7), n.clone().copy_(x[0, 0, :3])


@same_as_pytorch
def test_flips_and_comparisons(lib, x, n):
    return x.flip(0, 2), x.unflatten(2, (2, -1)), lib.bmm(x, x.mT), x.gt(0).logical_not(), x.le(0), n.type(lib.float64)


@same_as_pytorch
def test_scattering(lib, x, n):
    return (
        x.scatter(2, x.argsort(), x),
        x.scatter(1, n.abs()[:2].view(1, 2, 1), 5),
        lib.zeros(size=(2,)),
        lib.arange(end=3),
    )


@same_as_pytorch
def test_augmented_operators(lib, x, n):
    return n.clone().__ipow__(2), n.clone().__imod__(2), (n > 0).__ior__(n < 0), (n + 2**60).masked_fill(n < 0, 0.0) % 7


@same_as_pytorch
def test_empty_chunks_and_membership(lib, x, n):
    return x[:0].chunk(2), lib.tensor([-2 in n[None], 5 in n[None]])


@same_as_pytorch
def test_closeness_and_logarithmic_sums(lib, x, n):
    return lib.isclose(x, x + 1e-7), x.isfinite(), x.logsumexp(1), x.log_softmax(1), lib.outer(n, n), x.type_as(n)


def test_promotion_matches_pytorch(torch):
    for first, second, shape in itertools.product(DTYPES, DTYPES, [(), (2,)]):
        same(
            *(
                lib.ones(2, dtype=getattr(lib, first)) * lib.ones(shape, dtype=getattr(lib, second))
                for lib in (mg, torch)
            )
        )


def test_nothing_widens_float32():
    x = mg.ones(2)
    results = [x * 0.1, x * np.float64(0.1), np.float64(0.1) * x, x + mg.tensor(1.0, mg.float64), x / mg.tensor([3])]
    assert {result.dtype for result in results} == {mg.float32}


@pytest.mark.parametrize("dtype", [mg.float16, mg.bfloat16], ids=str)
def test_halves_accumulate_in_float32(dtype, target):
    x = mg.ones(4096, 3, 2, dtype=dtype, requires_grad=True)
    column = x[:, 0, 0]
    totals = [column.sum(), x.sum(0)[0, 0], x.sum((0, 1))[0] / 3, column @ column, column.cumsum(0)[-1]]
    assert [(total.dtype, total.item()) for total in totals] == [(dtype, 4096)] * 5
    assert (x * 100).mean().item() == 100
    x[mg.zeros(4096, dtype=mg.long)].sum().backward()
    assert x.grad[0, 0, 0].item() == 4096


def test_long_sums_lose_nothing(target):
    x = mg.full((2_000_000, 2), 0.1)
    np.testing.assert_allclose([x.sum().item() / 2, *x.sum(0).tolist()], 200_000, rtol=3e-6)


def test_assignment_matches_numpy():
    x, array = mg.zeros(3, 4), np.zeros((3, 4), np.float32)
    for key, value in [(0, 1), ((slice(None), 1), [1, 2, 3]), (([0, 2], [3, 3]), 7), (2, np.ones((1, 1, 4)))]:
        x[key] = array[key] = value
    x[x == 0], array[array == 0] = mg.arange(3.0), np.arange(3.0)
    np.testing.assert_array_equal(x, array)


def test_conversions():
    x = mg.tensor([[1.5, 2]], requires_grad=True)
    assert (f"{x[0, 0]:.2f}", float(x[0, 0]), int(x[0, 1]), len(x), x.size(), x.size(-1)) == (
        "1.50",
        1.5,
        2,
        1,
        (1, 2),
        2,
    )
    assert repr(x) == "tensor([[1.5, 2. ]], requires_grad=True)"
    assert repr((x * 2).bfloat16()) == "tensor([[3., 4.]], dtype=bfloat16, grad_fn=<cast>)"
    assert np.shares_memory(np.asarray(x.detach()), x.numpy())
    assert not np.shares_memory(mg.tensor(x.numpy()).numpy(), x.numpy())
    assert x.device == "cpu" == mg.device("cpu")
    assert x.to("cpu", mg.float32) is x
    assert mg.tensor(np.arange(2, dtype=">i4")).tolist() == [0, 1]


def test_dlpack_shares_memory_both_ways(torch):
    x, theirs = mg.zeros(2), torch.zeros(2)
    torch.from_dlpack(x).add_(1)
    mg.from_dlpack(theirs).add_(2)
    assert (x.tolist(), theirs.tolist()) == ([1, 1], [2, 2])


@pytest.mark.parametrize(("duplicate", "grad"), [(copy.deepcopy, 3), (lambda x: pickle.loads(pickle.dumps(x)), 4)])
def test_copies_are_independent_leaves(duplicate, grad):
    x = nn.Parameter(mg.ones(2, dtype=mg.bfloat16))
    x.grad, x.note = mg.ones_like(x), "mine"
    y = duplicate(x)
    y.data.add_(1)
    (y * 3).sum().backward()
    assert (type(y), y.dtype, y.note, y.tolist()) == (nn.Parameter, x.dtype, "mine", [2, 2])
    assert y.grad.tolist() == [grad, grad]
    assert (x.tolist(), x.grad.tolist()) == ([1, 1], [1, 1])


def test_data_can_be_replaced():
    x = nn.Parameter(mg.ones(2))
    x.data -= 0.5
    assert x.tolist() == [0.5, 0.5]
    x.data = mg.ones(3, dtype=mg.float64)
    x.sum().backward()
    assert (x.grad.shape, x.grad.dtype) == ((3,), mg.float64)


def test_random_numbers_follow_the_seed_and_their_distributions():
    def draw():
        weights = mg.tensor([1.0, 0, 3])
        return [mg.randn(20_000), mg.rand(20_000), mg.randint(3, 9, (20_000,)), mg.multinomial(weights, 20_000, True)]

    state = mg.get_rng_state()
    first, second = draw(), draw()
    mg.set_rng_state(state)
    assert all(map(mg.equal, first, draw()))
    assert not any(map(mg.equal, first, second))
    moments = [(x.float().mean().item(), x.float().var().item()) for x in first]
    np.testing.assert_allclose(moments, [(0, 1), (0.5, 1 / 12), (5.5, 35 / 12), (1.5, 0.75)], rtol=0.03, atol=0.02)
    assert sorted(mg.randperm(9).tolist()) == list(range(9))
    assert sorted(mg.multinomial(mg.tensor([[1.0, 0, 3]]), 2)[0].tolist()) == [0, 2]
    assert mg.rand(20_000, dtype=mg.bfloat16).max() < 1


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda x: x + mg.ones(4), ValueError, r"add: shapes \(2, 3\) and \(4,\)"),
        (lambda x: x @ x, RuntimeError, r"matmul: shapes \(2, 3\) and \(2, 3\)"),
        (lambda x: x @ x.T.double(), TypeError, "matmul.*float32 and float64"),
        (lambda x: x.reshape(4), ValueError, r"reshape.*\(2, 3\).*\(4,\)"),
        (lambda x: x.T.view(6), ValueError, "view.*use reshape"),
        (lambda x: x.sum(2), IndexError, "sum: dim 2"),
        (lambda x: x.permute(0, 0), ValueError, r"permute.*\(0, 0\)"),
        (lambda x: x.expand(4, 3), ValueError, r"expand.*\(2, 3\).*\(4, 3\)"),
        (lambda x: mg.cat([x, x.T]), ValueError, r"cat.*\(2, 3\), \(3, 2\)"),
        (lambda x: mg.stack([x, x.T]), ValueError, r"stack.*\(3, 2\)"),
        (lambda x: x[2], IndexError, "index 2 is out of range for size 2"),
        (lambda x: x[:, [0, -4]], IndexError, "index -4"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: x[x], IndexError, "float32"),
        (lambda x: x[x[0].to(mg.uint8)], IndexError, "mask or positions"),
        (lambda x: F.elu(x, nn.Parameter(x[0, 0])), TypeError, "alpha.*no gradient"),
        (lambda x: x[1.0], IndexError, "1.0"),
        (lambda x: x[mg.ones(3).bool()], IndexError, r"mask of shape \(3,\)"),
        (lambda x: x.gather(1, mg.tensor([[3]])), IndexError, "gather: index 3"),
        (lambda x: x[0].add_(x), ValueError, r"in-place add.*\(2, 3\).*\(3,\)"),
        (lambda x: x.long().mul_(0.5), TypeError, "mul.*float32.*int64"),
        (lambda x: x.long().mean(), TypeError, "mean.*int64"),
        (lambda x: x.long() // 0, ZeroDivisionError, "by zero"),
        (lambda x: x[:0].max(), ValueError, "empty"),
        (lambda x: x + "a", TypeError, "add.*str"),
        (lambda x: x & x, TypeError, "and.*float32"),
        (lambda x: mg.where(x, 1, 2), TypeError, "where.*bool"),
        (lambda x: bool(x), ValueError, r"\(2, 3\)"),
        (lambda x: x.to("gpu"), ValueError, "unknown device 'gpu'"),
        (lambda x: mg.tensor(["a"]), TypeError, "real numbers"),
        (lambda x: mg.tensor(np.ones(1, np.uint64)), TypeError, "uint64"),
        (lambda x: mg.einsum("ij,ij", x, x.T), ValueError, r"einsum.*\(3, 2\)"),
        (lambda x: F.embedding(mg.tensor([3]), x.T), IndexError, "embedding: index 3"),
        (lambda x: F.embedding(mg.tensor([-1]), x.T), IndexError, "embedding: index -1"),
        (lambda x: F.cross_entropy(x, mg.tensor([0, -1])), IndexError, "cross_entropy: index -1"),
        (lambda x: F.cross_entropy(x, mg.tensor([0])), ValueError, r"cross_entropy.*\(2,\).*\(1,\)"),
        (lambda x: F.mse_loss(x, x[0]), ValueError, r"mse_loss.*\(2, 3\).*\(3,\)"),
        (lambda x: F.linear(x, x.T), ValueError, r"linear.*\(2, 3\).*\(3, 2\)"),
        (lambda x: F.layer_norm(x, (2,)), ValueError, r"layer_norm.*\(2, 3\).*\(2,\)"),
        (lambda x: F.dropout(x, 1.5), ValueError, "1.5"),
        (lambda x: F.gelu(x, "fast"), ValueError, "'fast'"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, x.long()), TypeError, "mask.*int64"),
        (lambda x: F.scaled_dot_product_attention(x, x.T, x), ValueError, r"key \(3, 2\)"),
    ],
)
def test_errors_name_the_op_and_the_values(action, error, message):
    with pytest.raises(error, match=message):
        action(mg.ones(2, 3))


def test_tensors_pickled_by_the_first_release_load():
    weight, half = pickle.loads((Path(__file__).parents[1] / "fixtures" / "tensors-v1.pickle").read_bytes())
    assert (type(weight), weight.requires_grad, weight.tolist()) == (nn.Parameter, True, [[1.5, -2]])
    assert (weight.grad.tolist(), half.dtype, half.item()) == ([[1, 1]], mg.bfloat16, 3)


@pytest.mark.parametrize("dtype", [mg.float32, mg.bfloat16, mg.int64, mg.bool], ids=str)
@pytest.mark.parametrize("largest", [True, False])
def test_topk_is_the_start_of_the_stable_order(dtype, largest, rng):
    for spread, nans in [(1000, 0), (3, 0), (1000, 2), (1000, 198)]:
        array = (rng.standard_normal((3, 200)) * spread).astype(np.int64 if spread == 3 else float).astype(dtype)
        if dtype in (mg.float32, mg.bfloat16):
            array[1, rng.permutation(200)[:nans]] = np.nan
        keys = np.nan_to_num(array.astype(float), nan=np.inf)
        expected = np.argsort(-keys if largest else keys, kind="stable")[:, :5]
        assert mg.tensor(array).topk(5, largest=largest).indices.tolist() == expected.tolist()
        assert mg.tensor(array.T).topk(5, 0, largest).indices.tolist() == expected.T.tolist()
