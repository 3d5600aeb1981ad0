"""`flex_attention` against whole score matrices in PyTorch."""

import copy
import math
import pickle
import tracemalloc

import numpy as np
import pytest

import minigrad as mg
from minigrad.engine.mode import Observer, observing
from minigrad.formula.symbol import TraceError
from minigrad.kernels.cpu import attention
from minigrad.kernels.kernel import cpu_target
from minigrad.nn import functional as F
from minigrad.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention, or_masks
from minigrad.ops.attention import Attention
from minigrad.runtime.checks import DTypeError, ShapeError
from minigrad.runtime.host import HOST
from minigrad.utils.checkpoint import checkpoint

LONGEST = 160
LEARNED = {"slopes": (4,), "table": (4, 2 * LONGEST), "buckets": (8, 4), "keys": (2, LONGEST), "heat": ()}

# Each takes the library and the captured tensors, and then the arguments of a score or mask function.
SCORES = {
    "soft cap": lambda lib, t, s, b, h, q, k: 2 * (s / 2).tanh(),
    "fixed slopes": lambda lib, t, s, b, h, q, k: s - (q - k).abs() * 0.5 ** (h + 3),
    "learned slopes": lambda lib, t, s, b, h, q, k: s + t["slopes"].tanh()[h] * (k - q) / 32,
    "relative positions": lambda lib, t, s, b, h, q, k: s + t["table"][h, q - k],
    "a table twice": lambda lib, t, s, b, h, q, k: s * t["table"][0, q].cos() + t["table"][h, (q * k) % 7],
    "buckets": lambda lib, t, s, b, h, q, k: s + t["buckets"][((q - k).abs() + 1.5).log().long(), h],
    "by key and document": lambda lib, t, s, b, h, q, k: s + t["keys"][b, k] * t["slopes"][t["documents"][b, q] % 4],
    "temperature": lambda lib, t, s, b, h, q, k: lib.where(s > 0, s * t["heat"], lib.nn.functional.gelu(s)),
    "integers of the score": lambda lib, t, s, b, h, q, k: s + lib.where(s > 0, q, k) % 3 * 0.5,
    "no score": lambda lib, t, s, b, h, q, k: t["keys"][b, k] + t["heat"].floor(),
}
MASKS = {
    "causal": lambda t, b, h, q, k: q >= k,
    "window": lambda t, b, h, q, k: (q - k).abs() < 9 + 4 * h,
    "sinks": lambda t, b, h, q, k: (k < 2) | ((q >= k) & (q - k < 5)),
    "documents": lambda t, b, h, q, k: t["documents"][b, q] == t["documents"][b, k],
    "dilated": lambda t, b, h, q, k: (q - k) % 3 == 0,
    "blind queries": lambda t, b, h, q, k: (q > 20) & (q % 5 != 0),
    "drawn": lambda t, b, h, q, k: t["drawn"][q, k],
}


def captured(rng):
    arrays = {name: rng.standard_normal(shape) for name, shape in LEARNED.items()}
    return arrays | {"documents": (rng.random((2, LONGEST)) < 0.1).cumsum(1), "drawn": rng.random([LONGEST] * 2) < 0.1}


def whole(lib, q, k, v, score_mod=None, mask_mod=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    indices = lib.meshgrid(*map(lib.arange, scores.shape), indexing="ij")
    visible = mask_mod(*indices) if mask_mod else lib.ones(scores.shape) > 0
    scores = scores * 0 + score_mod(scores, *indices) if score_mod else scores
    weights = lib.where(visible | ~visible.any(-1, keepdim=True), scores, -math.inf).softmax(-1) * visible
    return weights @ v


def derivatives(lib, dtype, arrays, function, second):
    """The result and its gradients; for the `second` order those again with a graph, and their gradients."""
    t = {n: lib.tensor(x, dtype=dtype, requires_grad=True) if x.dtype == float else lib.tensor(x) for n, x in arrays}
    leaves = [x for x in t.values() if x.requires_grad]

    def gradients(outputs, **options):
        loss = sum((y * lib.arange(y.numel(), dtype=dtype).reshape(y.shape).cos()).sum() for y in outputs)
        return lib.autograd.grad(loss + leaves[0].sum(), leaves, materialize_grads=True, **options)

    out = function(t)
    results = [out, *gradients([out], retain_graph=True)]
    if second:
        results += [*(again := gradients([out], create_graph=True)), *gradients(again)]
    return [x.detach().double().numpy() for x in results]


def compare(torch, rng, dtype, scores, masks, lengths, block_size, heads=(4, 4), combine=and_masks):
    shapes = {"q": (2, heads[0], lengths[0], 8), "k": (2, heads[1], lengths[1], 8), "v": (2, heads[1], lengths[1], 3)}
    arrays = (captured(rng) | {name: rng.standard_normal(shape) for name, shape in shapes.items()}).items()

    def functions(lib, t):
        def score_mod(score, *indices):
            for name in scores:
                score = SCORES[name](lib, t, score, *indices)
            return score

        return score_mod, [lambda *indices, name=name: MASKS[name](t, *indices) for name in masks]

    def ours(t):
        score_mod, mask_mods = functions(mg, t)
        mask = create_block_mask(combine(*mask_mods), 2, heads[0], *lengths, BLOCK_SIZE=block_size) if masks else None
        return flex_attention(t["q"], t["k"], t["v"], score_mod, mask, enable_gqa=True)

    def theirs(t):
        score_mod, mask_mods = functions(torch, t)
        join = torch.all if combine is and_masks else torch.any
        mask_mod = (lambda *i: join(torch.stack([each(*i) for each in mask_mods]), 0)) if masks else None
        return whole(torch, t["q"], t["k"], t["v"], score_mod, mask_mod)

    tolerance, case = 1e-6 if dtype == mg.float64 else 3e-5, str((scores, masks, lengths, block_size, heads, combine))
    runs = (mg, dtype, arrays, ours), (torch, torch.float64, arrays, theirs)
    for got, want in zip(*(derivatives(*run, second=dtype == mg.float64) for run in runs), strict=True):
        assert got.shape == want.shape and np.isfinite(want).all(), case
        np.testing.assert_allclose(got, want, 0, tolerance * abs(want).max(initial=1), err_msg=case)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(HOST, "tile_size", 1 << 12)
    monkeypatch.setattr(attention, "TILE", (12, 64))
    monkeypatch.setattr(attention, "WHOLE_ROW", 64)


@pytest.mark.parametrize(
    ("scores", "masks"),
    [
        (["fixed slopes", "learned slopes", "temperature", "soft cap"], []),
        (["relative positions", "a table twice", "buckets", "by key and document"], ["sinks"]),
        (["integers of the score"], ["window"]),
        (["no score"], ["blind queries"]),
    ],
)
def test_score_functions_in_the_native_kernel(scores, masks, torch, rng, small_tiles):
    compare(torch, rng, mg.float32, scores, masks, (45, 150), 32, heads=(4, 2))


def test_random_functions_masks_and_lengths(torch, rng, small_tiles):
    with cpu_target("numpy"):
        for name in [*SCORES] * 2:
            scores, masks = (rng.choice([*table], rng.integers(3), replace=False).tolist() for table in (SCORES, MASKS))
            scores = [*scores[1:], name]
            lengths, block_size = rng.choice([0, 1, 16, 21, 37, 50], 2).tolist(), [16, (8, 3), 128][rng.integers(3)]
            heads, combine = [(4, 4), (4, 2), (3, 1)][rng.integers(3)], [and_masks, or_masks][rng.integers(2)]
            compare(torch, rng, mg.float64, scores, masks, lengths, block_size, heads, combine)


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0), (1, 1), (1, 70), (70, 1)])
def test_short_lengths_in_the_native_kernel(lengths, torch, rng):
    compare(torch, rng, mg.float32, ["relative positions"], ["causal"], lengths, 128)


def window(b, h, q, k):
    return (q >= k) & (q - k < 6)


def layer(q, k, v, slopes, table, mask):
    return flex_attention(q, k, v, lambda s, b, h, i, j: s * slopes[h] + table[h][i - j], mask)


def layer_in_whole(q, k, v, slopes, table, mask):
    return whole(mg, q, k, v, lambda s, b, h, i, j: s * slopes[h] + table[h, i - j], mask.mask_mod)


def layer_inputs(*batch, dtype=mg.float32):
    shapes = *[(1, 2, 20, 4)] * 3, (2,), (2, 20)
    return [mg.randn(*batch, *shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.fixture
def mask(monkeypatch):
    """Three tiles, the last with two runs of keys. The NumPy target saves compiling a kernel for each small op."""
    monkeypatch.setattr(HOST, "tile_size", 1 << 8)
    with cpu_target("numpy"):
        yield create_block_mask(or_masks(window, lambda b, h, q, k: k == 0), None, None, 20, 20, BLOCK_SIZE=(8, 4))


def with_gradients(function, inputs, *args):
    out = function(*inputs, *args)
    return out.detach(), *mg.autograd.grad(out.sin().sum(), inputs)


def assert_close(actual, expected, tolerance=2e-5):
    for got, want in zip(actual, expected, strict=True):
        got, want = got.detach().double().numpy(), want.detach().double().numpy()
        np.testing.assert_allclose(got, want, 0, tolerance * abs(want).max())


def test_the_gradient_checker_passes_it():
    q, k, v, slopes, table = (mg.randn(shape, requires_grad=True) for shape in [*[(1, 1, 3, 2)] * 3, (1,), (1, 3)])
    mask = create_block_mask(window, None, None, 3, 3)
    with cpu_target("numpy"):
        assert mg.autograd.gradcheck(lambda *inputs: layer(*inputs, slopes, table, mask), (q, k, v))
        assert mg.autograd.gradgradcheck(lambda *learned: layer(q, k, v, *learned, mask), (slopes, table))


def test_no_grad_checkpoint_and_forward_mode(mask):
    inputs, tangents = layer_inputs(), tuple(layer_inputs())
    expected = with_gradients(layer_in_whole, inputs, mask)
    with mg.no_grad():
        out = layer(*inputs, mask)
    assert not out.requires_grad
    assert_close([out], expected[:1])
    assert_close(with_gradients(lambda *args: checkpoint(layer, *args), inputs, mask), expected)
    assert_close(*(mg.func.jvp(lambda *x, f=f: f(*x, mask), tuple(inputs), tangents) for f in (layer, layer_in_whole)))


@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16], ids=str)
def test_autocast(dtype, mask):
    inputs = layer_inputs()
    with mg.autocast("cpu", dtype):
        results = with_gradients(layer, inputs, mask)
    assert [x.dtype for x in results] == [dtype] + [mg.float32] * 5
    assert_close(results, with_gradients(layer_in_whole, inputs, mask), 4 * mg.finfo(dtype).eps)


@pytest.mark.parametrize("mapped", [(0, 1, 2), (1,), (3, 4)])
def test_vmap(mapped, mask):
    inputs = [(x if i in mapped else y) for i, (x, y) in enumerate(zip(layer_inputs(3), layer_inputs()))]
    dims = (*(0 if i in mapped else None for i in range(5)), None)

    def both_ways(function):
        per_example = mg.func.grad(lambda *args: function(*args).sin().sum(), (0, 1, 2, 3, 4))
        return *with_gradients(mg.vmap(function, dims), inputs, mask), *mg.vmap(per_example, dims)(*inputs, mask)

    assert_close(both_ways(layer), both_ways(layer_in_whole))


@pytest.mark.parametrize("backward_inside", [False, True])
def test_compile_follows_tensors_and_masks(backward_inside, replays, monkeypatch):
    monkeypatch.setattr(HOST, "tile_size", 1 << 8)
    mask = create_block_mask(or_masks(window, lambda b, h, q, k: k == 0), None, None, 20, 20, BLOCK_SIZE=(8, 4))
    step = mg.compile(lambda *args: with_gradients(layer, args[:-1], args[-1]), fullgraph=True)
    forward = mg.compile(layer, fullgraph=True)
    for each in [mask] * 4 + [create_block_mask(window, 1, 2, 20, 20, BLOCK_SIZE=8)] * 4:
        inputs = layer_inputs()
        results = step(*inputs, each) if backward_inside else with_gradients(forward, inputs, each)
        assert_close(results, with_gradients(layer_in_whole, inputs, each))
    assert replays


def test_backward_uses_the_numbers_that_forward_saw():
    x, outs, expected = mg.randn(1, 1, 5, 4, requires_grad=True), [], []
    for factor in (2, 3, 0.5):
        outs.append(flex_attention(x, x, x, lambda s, *_: s * factor))  # noqa: B023
        expected.append(F.scaled_dot_product_attention(x, x, x, scale=factor / 2))
    assert_close(*([*each, *mg.autograd.grad(sum(each).sum(), x)] for each in (outs, expected)))


def test_nan_at_hidden_scores_reaches_no_gradient(mask):
    q, k, v, slopes, _ = inputs = layer_inputs()

    def results(distance):
        out = flex_attention(q, k, v, lambda s, b, h, i, j: s * slopes[h] * distance(i - j + 1).log(), mask)
        first = mg.autograd.grad(out.sum(), inputs[:4], retain_graph=True)
        again = mg.autograd.grad(out.sum(), inputs[:4], create_graph=True)
        return out, *first, *mg.autograd.grad(sum(x.square().sum() for x in again), inputs[:4])

    assert_close(results(lambda x: x), results(lambda x: x.clamp(min=1)))


def test_one_key_and_value_serve_the_whole_batch():
    q, k = mg.randn(3, 2, 5, 4), mg.randn(1, 2, 6, 4)
    assert_close([flex_attention(q, k, k, scale=0.3)], [F.scaled_dot_product_attention(q, k, k, scale=0.3)])


def test_positions_beyond_int16_and_their_products_are_exact():
    def visible(b, h, q, k):
        return (k * k * (q + 1)) % 1009 == 1

    for keys in (32_767, 40_000):
        q, k = mg.randn(1, 1, 2, 2), mg.randn(1, 1, keys, 2)
        out = flex_attention(q, k, k, block_mask=create_block_mask(visible, 1, 1, 2, keys))
        assert_close([out], [whole(mg, q, k, k, None, visible)])


class Scores(Observer):
    """Counts the scores that attention is asked for."""

    count = 0

    def applied(self, op, args, *_):
        self.count += isinstance(op, Attention) and args[0].shape[-2] * args[1].shape[-2]


def test_hidden_blocks_are_skipped_even_between_visible_ones():
    x = mg.randn(1, 8, 1024, 2, requires_grad=True)
    mask = create_block_mask(or_masks(window, lambda b, h, q, k: k == 0), None, None, 1024, 1024)
    with observing(scores := Scores()):
        flex_attention(x, x, x, block_mask=mask).sum().backward()
    assert scores.count == 2 * (1 + 2 + 3 * 6) * 128**2


def test_memory_is_linear_in_the_length():
    length = 4096
    x, slope = mg.randn(1, 1, length, 4, requires_grad=True), mg.randn((), requires_grad=True)
    tracemalloc.start()
    mask = create_block_mask(lambda b, h, q, k: q != k, None, None, length, length)  # no block is hidden
    creating = tracemalloc.get_traced_memory()[1]
    flex_attention(x, x, x, lambda s, b, h, q, k: s + slope * (q - k), mask).sum().backward()
    attending = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert creating < length**2 / 2 and attending < length**2  # bytes, of which the mask alone has one for each score


def test_a_block_mask_that_no_longer_holds_is_refused():
    x, settings, documents = mg.randn(2, 1, 8, 4), {"width": 3}, mg.zeros(2, 8)

    def mask_mod(b, h, q, k):
        return (documents[b, q] == documents[b, k]) & (q - k < settings["width"])

    for sizes in (None, 1, 8, 8), (2, 1, 9, 8), (2, 1, 8, 7):
        with pytest.raises(ShapeError, match=r"the block mask is for .* not \(2, 1, 8, 8\)"):
            flex_attention(x, x, x, block_mask=create_block_mask(lambda b, h, q, k: q >= k + b, *sizes))
    for change in (lambda: settings.update(width=4), lambda: documents[0, 4:].add_(1)):
        mask = create_block_mask(mask_mod, 2, None, 8, 8)
        compiled = mg.compile(lambda x, mask=mask: flex_attention(x, x, x, block_mask=mask))
        for _ in range(4):
            compiled(x)
        change()
        for function in (compiled, lambda x, mask=mask: flex_attention(x, x, x, block_mask=mask)):
            with pytest.raises(RuntimeError, match="has changed since create_block_mask"):
                function(x)


class Windowed(mg.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("width", mg.tensor(3))
        self.mask = create_block_mask(self.visible, None, None, 8, 8)

    def visible(self, b, h, q, k):
        return (q - k).abs() < self.width

    def forward(self, x):
        return flex_attention(x, x, x, block_mask=self.mask)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_module_with_a_block_mask_can_be_copied(duplicate):
    x, twin = mg.randn(1, 1, 8, 4), duplicate(Windowed())
    assert twin.mask.mask_mod.__self__ is twin
    assert_close([twin(x)], [whole(mg, x, x, x, None, twin.visible)])


TABLE = mg.ones(4, 4)


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, q, k: s if q > k else -s, TraceError, "Python `if`"),
        (lambda s, b, h, q, k: s + TABLE[q].sum(-1), TraceError, "a vector or a reduction"),
        (lambda s, b, h, q, k: s + TABLE[:, :1][q], TraceError, "index every axis"),
        (lambda s, b, h, q, k: s + TABLE[:, q][k], TraceError, "first axes"),
        (lambda s, b, h, q, k: s + TABLE[q] @ TABLE[k], TraceError, "matmul"),
        (lambda s, b, h, q, k: TABLE[0, (s > 0).long()], TraceError, "depends on the score"),
        (lambda s, b, h, q, k: s.softmax(-1), TraceError, "a vector or a reduction"),
        (lambda s, b, h, q, k: F.dropout(s), TraceError, "random numbers"),
        (lambda s, b, h, q, k: s + mg.randn(()), TraceError, "random numbers"),
        (lambda s, b, h, q, k: s + TABLE[0, q + k], IndexError, "index 4 is out of range"),
        (lambda s, b, h, q, k: q > k, TypeError, "must return a score, not bool"),
        (lambda s, b, h, q, k: None, TypeError, "must return a score, not NoneType"),
    ],
)
def test_score_functions_that_cannot_run_say_why(score_mod, error, message):
    with pytest.raises(error, match=message):
        flex_attention(*[mg.ones(1, 1, 4, 2)] * 3, score_mod)


def test_bad_arguments():
    x, three = mg.ones(1, 2, 4, 2), mg.ones(1, 3, 4, 2)
    for call, error, message in [
        (lambda: flex_attention(x[0], x[0], x[0]), ShapeError, "batch, heads, length, width"),
        (lambda: flex_attention(x, x[:, :1], x[:, :1]), ShapeError, "enable_gqa"),
        (lambda: flex_attention(three, x, x, enable_gqa=True), ShapeError, "form groups"),
        (lambda: flex_attention(x, x, x[:, :, :3]), ShapeError, "do not fit"),
        (lambda: flex_attention(x, x, x.double()), DTypeError, "float64"),
        (lambda: flex_attention(x, x, x, block_mask=window), TypeError, "create_block_mask"),
        (lambda: create_block_mask(lambda b, h, q, k: q - k, 1, 1, 4, 4), TypeError, "must return a bool"),
        (lambda: create_block_mask(window, 1, 1, 4, 4, BLOCK_SIZE=0), ValueError, "BLOCK_SIZE"),
    ]:
        with pytest.raises(error, match=message):
            call()
