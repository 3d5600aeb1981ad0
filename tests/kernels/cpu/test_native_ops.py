"""Integer arithmetic, reductions along any axis, running totals, gathers and checks as native code, beside PyTorch."""

import mpmath
import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.kernel import cpu_target

LEAST, MOST = -(1 << 63), (1 << 63) - 1


@pytest.fixture(autouse=True)
def compiled_kernels():
    with cpu_target("llvm"):
        yield


@pytest.fixture
def threads():
    before = mg.get_num_threads()
    yield mg.set_num_threads
    mg.set_num_threads(before)


def assert_same(function, torch, *arrays, rtol=0):
    ours, theirs = (function(*map(lib.tensor, arrays)) for lib in (mg, torch))
    for got, want in zip(*(y if isinstance(y, tuple) else (y,) for y in (ours, theirs)), strict=True):
        np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=rtol, atol=rtol, strict=True)


def wrapped(number):
    return (number - LEAST) % (1 << 64) + LEAST


def test_integers_are_exact_and_wrap():
    pairs = [(a, b) for a in (LEAST, -7, -1, 0, 6, (1 << 53) + 1, MOST) for b in (LEAST, -3, -1, 1, 3, 64, MOST)]
    a, b = mg.tensor(pairs).T
    assert (a // b).tolist() == [wrapped(x // y) for x, y in pairs]
    assert (a % b).tolist() == [x % y for x, y in pairs]
    assert (a ** (b & MOST)).tolist() == [wrapped(pow(x, y & MOST, 1 << 64)) for x, y in pairs]


def test_a_large_python_integer_stays_exact_in_replays_and_loops(replays):
    def following(state):
        return state * 6364136223846793005 + -1442695040888963407 ^ -1 ^ -2

    states, compiled = [1], mg.compile(following, fullgraph=True)
    for _ in range(6):
        states.append(wrapped(following(states[-1])))
        assert compiled(mg.tensor(states[-2:-1])).item() == states[-1]
    assert replays
    looped = mg.scan(lambda state, _: (following(state), state), mg.tensor(1), mg.zeros(7))[1]
    assert looped.tolist() == states


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_reductions_and_running_totals_along_each_axis(dim, torch, rng):
    x = rng.integers(-3, 4, (37, 5, 141)) / 2
    x.flat[rng.integers(x.size, size=9)] = [np.nan, np.inf, -np.inf] * 3

    def exact(x):
        return x.amin(dim), x.cumsum(dim), x.nansum(dim), *x.max(dim), *x.cummax(dim), *x.cummin(dim)

    assert_same(exact, torch, x.astype(np.float32))
    assert_same(
        lambda x: (x.prod(dim), x.cumprod(dim), x.log_softmax(dim), x.var(dim)), torch, x.clip(-2, 2), rtol=1e-12
    )
    whole = rng.integers(LEAST, MOST, x.shape)
    assert_same(lambda x: (x.sum(dim), x.prod(dim), x.cumsum(dim), x.argmin(dim), x.sum((0, 2))), torch, whole)


def test_many_short_rows(torch, rng):
    x = rng.integers(-9, 9, (1500, 3)).astype(np.float32)
    assert_same(lambda x: (x.sum(1), x.argmax(1), (x > 7).any(1), x.cumsum(1), x.flip(1), x.flip(0, 1)), torch, x)


@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_products_have_two_derivatives_at_zeros(name):
    x = mg.tensor([[2, 0, 3, -1, 0.5], [0, 4, 0, 2, 1], [1, 2, 3, 4, 5]], dtype=mg.float64, requires_grad=True)
    assert mg.autograd.gradcheck(lambda x: getattr(x, name)(1), (x,))
    assert mg.autograd.gradgradcheck(lambda x: getattr(x, name)(1), (x,))


@pytest.mark.parametrize("dim", [0, 1])
def test_repeated_indices_apply_in_order_on_any_number_of_threads(dim, threads, rng):
    x, values = rng.standard_normal((2, 300, 301), np.float32)
    ids, rows = rng.integers(0, 20, x.shape), rng.integers(0, 300, x.shape[dim])
    grid = list(np.indices(x.shape))
    grid[dim] = ids
    expected = [x.copy(), x.copy(), x.copy(), x[tuple(grid)]]
    np.add.at(expected[0], tuple(grid), values)
    np.add.at(expected[1], (slice(None),) * dim + (rows,), values)
    expected[2][tuple(grid)] = values
    x, values, ids, rows = map(mg.tensor, (x, values, ids, rows))
    for count in (1, 2, 3):
        threads(count)
        results = x.scatter_add(dim, ids, values), x.index_add(dim, rows, values), x.scatter(dim, ids, values)
        np.testing.assert_array_equal(mg.stack([*results, x.gather(dim, ids)]), expected)


def test_a_failed_check_names_the_first_bad_value_and_writes_nothing():
    x, ids = mg.arange(300_000), mg.zeros(300_000, dtype=mg.int32)
    for place, value in (299_999, 400_000), (200_000, -5), (70_000, 300_000):
        ids[place] = value
        with pytest.raises(IndexError, match=f"scatter: index {value} is out of range for size 300000"):
            x.scatter_(0, ids, 7)
    with pytest.raises(ZeroDivisionError):
        x //= (x - 299_999) * 2
    assert x.equal(mg.arange(300_000))


@pytest.mark.parametrize(("last", "divisor", "error"), [(9, 1, IndexError), (3, 0, ZeroDivisionError)])
def test_a_replay_checks_without_python_and_is_undone_when_a_check_fails(last, divisor, error, replays):
    table, calls = mg.nn.Embedding(9, 4), mg.zeros(())
    optimizer = mg.optim.Adam(table.parameters())

    @mg.compile(fullgraph=True)
    def step(ids, divisor):
        calls.add_(1)
        optimizer.zero_grad()
        table(ids // divisor).cumsum(0).prod(1).cummax(0).values.sum().backward()
        optimizer.step()

    for _ in range(6):
        step(mg.tensor([3, 8, 3]), mg.tensor(1))
    assert "python" not in replays[-1].schedule.description
    weight, count = table.weight.detach().clone(), len(replays)
    with pytest.raises(error):
        step(mg.tensor([3, 8, last]), mg.tensor(divisor))
    assert len(replays) == count + 1
    assert calls == 7 and table.weight.equal(weight) and optimizer.state[table.weight]["step"] == 6


def test_a_loop_stops_at_its_first_bad_index():
    table = mg.arange(5.0)
    with pytest.raises(IndexError, match="index 7 is"):
        mg.scan(lambda total, ids: (total + table[ids], total), mg.zeros(1), mg.tensor([[1], [7], [9], [2]]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sines_and_remainders_of_any_size(dtype, rng):
    x = np.concatenate([10 ** rng.uniform(-3, 20, 200), rng.integers(1, 1 << 17, 100) * -np.pi / 2]).astype(dtype)
    with mpmath.workprec(200):
        for name in ("sin", "cos"):
            expected = [float(getattr(mpmath, name)(float(each))) for each in x]
            np.testing.assert_allclose(getattr(mg.tensor(x), name)(), expected, rtol=2 * np.finfo(dtype).eps)
    divisors = np.concatenate([x[:150] / rng.integers(1, 99, 150), x[:148], [np.inf, 0]]).astype(dtype)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(mg.tensor(x).fmod(mg.tensor(divisors)), np.fmod(x, divisors))
    powers = np.arange(np.finfo(dtype).minexp - np.finfo(dtype).nmant, np.finfo(dtype).maxexp)
    np.testing.assert_array_equal(mg.tensor(powers.astype(dtype)).exp2(), np.ldexp(dtype(1), powers))
