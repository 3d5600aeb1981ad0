"""Masks, limits and halves: a result that fits is not lost on the way."""

import functools
import math
import pickle

import numpy as np
import pytest

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F

INF, NAN, LOG2 = math.inf, math.nan, math.log(2)
T = mg.tensor


def assert_gives(function, x, value, gradient, dtype=mg.float32):
    x = T(x, dtype, requires_grad=True)
    y = function(x)
    y.sum().backward()
    tolerance = 4 * mg.finfo(dtype).eps
    np.testing.assert_allclose(y.double(), value, rtol=tolerance, equal_nan=False)
    np.testing.assert_allclose(x.grad.double(), gradient, rtol=tolerance, equal_nan=False)


def test_infinite_logits_cost_nothing_where_they_are_right(target):
    loss = functools.partial(F.binary_cross_entropy_with_logits, reduction="none")
    assert_gives(lambda x: loss(x, T([0.0, 1, 1, 0])), [-INF, INF, -INF, INF], [0, 0, INF, INF], [0, 0, -1, 1])
    assert_gives(lambda x: loss(x, T([1.0, 1]), pos_weight=T([0.0, 2])), [-INF, 0], [0, 2 * LOG2], [0, -1])


@pytest.mark.parametrize("masked", [-INF, INF, NAN])
def test_what_has_no_weight_adds_nothing(masked, target):
    weight, labels = T([0.0, 1]), T([0, 1])
    ones = mg.ones(2)
    assert_gives(lambda x: F.binary_cross_entropy_with_logits(x, ones, weight), [masked, 0], LOG2 / 2, [0, -0.25])
    assert_gives(lambda x: F.binary_cross_entropy(x, ones, weight), [masked, 0.5], LOG2 / 2, [0, -1])
    assert_gives(lambda x: F.binary_cross_entropy(x, T([masked, 1]), weight), [0.5, 0.5], LOG2 / 2, [0, -1])
    assert_gives(lambda x: F.kl_div(x, weight, reduction="sum"), [masked, -2], 2, [0, -1])
    assert_gives(lambda x: F.kl_div(x, weight.log(), reduction="sum", log_target=True), [masked, -2], 2, [0, -1])
    rows, slopes = [[masked, masked], [0, 0]], [[0, 0], [0.5, -0.5]]
    assert_gives(lambda x: F.nll_loss(x, labels, weight), rows, 0, [[0, 0], [0, -1]])
    assert_gives(lambda x: F.cross_entropy(x, labels, weight), rows, LOG2, slopes)
    assert_gives(lambda x: F.cross_entropy(x, T([[0.0, 0], [0, 1]]), reduction="sum"), rows, LOG2, slopes)
    smoothed = functools.partial(F.cross_entropy, ignore_index=0, label_smoothing=0.5)
    assert_gives(lambda x: smoothed(x, labels), rows, LOG2, [[0, 0], [0.25, -0.25]])


def test_a_masked_class_costs_nothing_unless_it_is_wanted(target):
    x, weight = [[-INF, 0, 0]], T([0.0, 1, 1])
    assert_gives(lambda x: F.cross_entropy(x, T([[0, 0.5, 0.5]])), x, LOG2, [[0, 0, 0]])
    assert_gives(lambda x: F.cross_entropy(x, T([[0.5, 0.25, 0.25]]), weight), x, LOG2 / 2, [[0, 0, 0]])
    assert_gives(lambda x: F.cross_entropy(x, T([1]), weight, label_smoothing=1), x, LOG2 * 2 / 3, [[0, 0, 0]])
    assert F.cross_entropy(T(x), T([[0.5, 0.5, 0]])) == INF


def test_a_masked_teacher_gets_a_finite_gradient(target):
    student = T([[-INF, 0, 0]])
    assert_gives(lambda x: F.cross_entropy(student, x.softmax(1)), [[-INF, 0, 0]], LOG2, [[0, 0, 0]])
    for log_target, wanted in (False, mg.softmax), (True, mg.log_softmax):
        loss = functools.partial(F.kl_div, student.log_softmax(1), log_target=log_target)
        assert_gives(lambda x, f=loss, g=wanted: f(g(x, 1)), [[-INF, 0, 0]], 0, [[0, 0, 0]])


def test_a_masked_row_inside_a_logarithmic_sum(target):
    x, slopes = [[-INF, -INF], [0, 0]], [[0, 0], [0.5, 0.5]]
    assert_gives(lambda x: x.logsumexp(1).logsumexp(0), x, LOG2, slopes)
    assert_gives(lambda x: x.logsumexp((0, 1)), x, LOG2, slopes)
    assert_gives(lambda x: x[:, 0].logaddexp(x[:, 1]).logsumexp(0), x, LOG2, slopes)


@pytest.mark.parametrize(
    ("dtype", "unit"),
    [(mg.float32, 2.0**63), (mg.float32, 2.0**-90), (mg.float64, 2.0**700), (mg.bfloat16, 2.0**63), (mg.float16, 128)],
    ids=str,
)
def test_squares_may_overflow_where_the_result_does_not(dtype, unit, target):
    check = functools.partial(assert_gives, x=[3 * unit, 4 * unit], dtype=dtype)
    check(mg.norm, value=5 * unit, gradient=[0.6, 0.8])
    check(lambda x: x.norm(3), value=91 ** (1 / 3) * unit, gradient=np.array([9, 16]) / 91 ** (2 / 3))
    check(mg.std, value=unit / 2**0.5, gradient=[-(0.5**0.5), 0.5**0.5])
    if unit > 1:  # else eps decides
        x, tolerance = T([3 * unit, 4 * unit], dtype), max(mg.finfo(dtype).eps, 1e-6)
        np.testing.assert_allclose(F.normalize(x, dim=0).double(), [0.6, 0.8], rtol=tolerance)
        np.testing.assert_allclose(F.rms_norm(x, (2,)).double(), np.array([3, 4]) / 12.5**0.5, rtol=tolerance)
        np.testing.assert_allclose(F.layer_norm(x, (2,)).double(), [-1, 1], rtol=tolerance)


@pytest.mark.parametrize("norm", [F.rms_norm, F.layer_norm])
@pytest.mark.parametrize("unit", [1e14, 1e19, 1e30])
def test_the_norms_gradients_scale_with_their_input(norm, unit, target):
    def gradient(unit):
        x = T([3 * unit, 4 * unit, -unit], requires_grad=True)
        return mg.autograd.grad(norm(x, (3,), eps=0)[0], x)[0] * unit

    np.testing.assert_allclose(gradient(unit), gradient(1.0), rtol=1e-5)


def test_a_mean_or_a_variance_may_fit_where_the_sum_does_not(target):
    x = mg.full((4, 3, 2), 3e38)
    for dim in (None, 0, 1, 2, (0, 1)):
        assert (x.mean(dim) == 3e38).all()
    assert T([1e19, -1e19] * 8).var(correction=0).item() == pytest.approx(1e38)
    assert T([200, -200] * 8, mg.float16).var(correction=0).item() == 40_000


def test_eps_and_counts_of_halves_are_float32(target):
    zeros = mg.zeros(2, 3, dtype=mg.float16)
    assert F.normalize(zeros).tolist() == F.rms_norm(zeros, (3,), eps=1e-12).tolist() == zeros.tolist()
    x, labels = mg.zeros(70_000, 2, dtype=mg.float16), mg.zeros(70_000, dtype=mg.long)
    assert F.cross_entropy(x, labels, mg.ones(2).half()).item() == pytest.approx(LOG2, rel=1e-3)
    assert F.nll_loss(x - 1, labels, mg.ones(2).half()) == F.kl_div(x - 0.5, x + 1, reduction="batchmean") == 1
    assert T(300.0).half().pow(-2).item() == pytest.approx(1 / 90_000, rel=0.01)
    assert T(-60_000.0).half().add(T(100.0).half(), alpha=1000) == 40_000


@pytest.mark.parametrize(
    ("loss", "expected"),
    [(F.mse_loss, 90_000), (F.l1_loss, 300), (functools.partial(F.huber_loss, delta=1000), 45_000)]
    + [(functools.partial(F.smooth_l1_loss, beta=1000), 45), (F.binary_cross_entropy_with_logits, 300), (F.kl_div, 0)],
)
def test_losses_of_halves_are_float32_under_autocast(loss, expected, target):
    x, y = T([300.0]).half(), T([0.0]).half()
    assert loss(x, y).dtype == mg.float16
    with mg.autocast("cpu", mg.float16):
        assert (loss(x, y).dtype, loss(x, y).item()) == (mg.float32, pytest.approx(expected))
        assert F.nll_loss(x[None], T([0])).dtype == F.cross_entropy(x[None], T([0])).dtype == mg.float32


def test_a_bound_of_nan_gives_nan(target):
    x = T([1.0, 2])
    for bound in (NAN, T(NAN), T([NAN, NAN])):
        assert all(y.isnan().all() for y in (x.clamp(bound), x.clamp(max=bound), x.clone().clamp_(0, bound)))


@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16, mg.float32], ids=str)
@pytest.mark.parametrize(("low", "high"), [(1, 2), (-3, -2.9), (0.3, 0.4), (-6e4, 6e4)])
def test_uniform_numbers_keep_to_their_range(dtype, low, high):
    x = mg.empty(100_000, dtype=dtype).uniform_(low, high).double()
    assert low <= x.min() and x.max() < high
    assert abs(x.mean() - (low + high) / 2) < 0.02 * (high - low)


def test_samplers_at_the_ends_of_their_dtypes():
    x = mg.empty(10_000).uniform_(-3e38, 3e38).double() / 3e38
    assert (x.mean().item(), x.var().item()) == pytest.approx((0, 1 / 3), abs=0.02)
    drawn = mg.multinomial(T([1e308, 0, 1e308], mg.float64).expand(4000, 3), 1)
    assert (drawn == 1).sum() == 0 and drawn.float().mean().item() == pytest.approx(1, abs=0.06)
    assert mg.randint(256, (5000,), dtype=mg.uint8).max() == mg.randperm(256, dtype=mg.bfloat16).max() == 255
    assert (mg.randn(1_000_000).abs() > 4).sum().item() == pytest.approx(1e6 * math.erfc(4 / 2**0.5), rel=0.4)


def test_dtypes_and_corners():
    true, zero = T([True]), T(2)
    assert true.sigmoid().item() == pytest.approx(0.7310586)
    results = [true.sum(dtype=mg.int32), true**3, zero.logsumexp(0), T([1, 1]).norm()]
    assert [x.dtype for x in results] == [mg.int32, mg.int64, mg.float32, mg.float32]
    assert mg.linspace(T(0.0), 1, 4, dtype=mg.float64)[1].item() == 1 / 3
    assert zero.clone().scatter_(0, T(0), 5) == 5 and zero.topk(1).values == zero.index_select(0, T([0])) == 2
    assert F.linear(mg.ones(2, 3), mg.ones(3)).tolist() == [3, 3]
    assert mg.eye(3)[:, [0, 2]].view(-1).tolist() == [1, 0, 0, 0, 0, 1]


def test_a_long_chain_of_views_follows_an_edit_of_its_base():
    x = mg.ones(1102, requires_grad=True)
    y = base = x * 1
    for _ in range(1100):
        y = y[1:]
    base *= 3
    y.sum().backward()
    assert x.grad.tolist() == [0] * 1100 + [3, 3]


def test_bfloat16_passes_through_dlpack(torch):
    ours, theirs = mg.zeros(2, 3, dtype=mg.bfloat16), torch.zeros(2, 3, dtype=torch.bfloat16)
    torch.from_dlpack(ours.T)[1].add_(1.5)
    torch.from_dlpack(ours.__dlpack__())[0, 0] = 3  # the older kind of capsule
    mg.from_dlpack(theirs.T)[1].add_(2.5)
    assert (ours.tolist(), theirs.tolist()) == ([[3, 1.5, 0], [0, 1.5, 0]], [[0, 2.5, 0]] * 2)
    assert mg.from_dlpack(ours).dtype == mg.bfloat16


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("data", [(2, 3), [1, 2, 3], np.arange(2), np.ones(2), [True], []], ids=repr)
def test_the_class_makes_float32_data_as_in_pytorch(data, torch):
    assert (mg.Tensor(data).dtype, mg.Tensor(data).tolist()) == (mg.float32, torch.Tensor(data).tolist())


@pytest.mark.filterwarnings("error")
def test_the_class_takes_integers_for_sizes():
    assert [mg.Tensor(*sizes).shape for sizes in ([3], [2, 3], [mg.Size([4, 1])], [])] == [(3,), (2, 3), (4, 1), (0,)]
    assert mg.Tensor(3).dtype == mg.float32 and mg.Tensor(T([1])).dtype == mg.int64
    assert mg.Tensor([1.5]).dtype == mg.Tensor([1], dtype=mg.float32).dtype == mg.float32
    assert pickle.loads(pickle.dumps(T([1, 2])))[[1]].tolist() == [2]


SMALL = T([1], mg.int8)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: SMALL.clone().fill_(300), "300 does not fit int8"),
        (lambda: SMALL.clone().__setitem__([0], 300), "300 does not fit int8"),
        (lambda: SMALL.masked_fill(SMALL > 0, 300), "300 does not fit int8"),
        (lambda: SMALL.masked_fill(SMALL > 0, -INF), "-inf does not fit int8"),
        (lambda: SMALL.clamp(min=300), "300 does not fit int8"),
        (lambda: mg.where(SMALL > 0, 300, SMALL), "300 does not fit int8"),
        (lambda: mg.full_like(SMALL, 300), "300 does not fit int8"),
        (lambda: T([1, 300], mg.int8), "300 does not fit int8"),
        (lambda: T([NAN], mg.long), "nan does not fit int64"),
        (lambda: mg.randint(300, (1,), dtype=mg.uint8), "uint8 holds.*not 0 to 299"),
        (lambda: mg.randperm(300, dtype=mg.bfloat16), "bfloat16 holds.*not 0 to 299"),
        (lambda: mg.empty(1).half().uniform_(0, 1e5), "100000.0 does not fit float16"),
        (lambda: mg.empty(1).normal_(0, -1), "std.*-1"),
        (lambda: mg.multinomial(T([1, -0.5]), 1), "not negative.*-0.5"),
        (lambda: mg.multinomial(T([1.0, 0]), 2), "too few"),
        (lambda: -T([True]), "neg.*~"),
        (lambda: F.binary_cross_entropy(T([0.5, 1.5]), mg.ones(2)), "input.*1.5.*with_logits"),
        (lambda: F.binary_cross_entropy(T([0.5]), T([-1.0])), "target.*-1.0"),
        (lambda: F.binary_cross_entropy(T([0.5]), T([1.0]), mg.ones(3)), r"weight of shape \(3,\)"),
        (lambda: F.cross_entropy(mg.ones(1, 2), np.array([0])), "target.*ndarray.*minigrad.tensor"),
        (lambda: F.cross_entropy(mg.ones(1, 2), T([0]), [1, 2]), "weight.*list.*minigrad.tensor"),
        (lambda: F.mse_loss([1.0], T([1.0])), "input.*list.*minigrad.tensor"),
        (lambda: mg.cat([mg.ones(1), np.ones(1)]), r"tensors\[1\].*minigrad.tensor"),
        (lambda: F.softmax([1.0], 0), "input.*list.*minigrad.tensor"),
        (lambda: mg.zeros_like([1.0]), "input.*list.*minigrad.tensor"),
        (lambda: nn.Linear(1, 1)(T(np.ones(1))), r"float64.*\.float\(\)"),
        (lambda: mg.ones(2, requires_grad=True).backward(), r"\(2,\).*sum"),
    ],
)
def test_errors_name_the_value_and_the_remedy(action, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        action()


def test_a_tensor_of_pytorch_is_named_as_one(torch):
    with pytest.raises(TypeError, match=r"torch\.Tensor.*from_dlpack"):
        mg.ones(1).copy_(torch.ones(1))


@pytest.mark.parametrize(("p", "y"), [(1.5, 1.0), (-0.5, 0.0), (0.5, 2.0), (0.5, -1.0)])
def test_what_is_no_probability_gives_nan_where_a_kernel_cannot_raise(p, y):
    loss = mg.fuse(lambda p, y: F.binary_cross_entropy(p, y, reduction="none"))
    np.testing.assert_allclose(loss(T([p, 0.5]), T([y, 1.0])).numpy(), [np.nan, LOG2], rtol=1e-6)
