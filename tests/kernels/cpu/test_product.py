"""The generated matrix product against float64, on every kind of processor whose code runs here."""

import ctypes
import itertools
import mmap
import sys

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.cpu import product
from minigrad.kernels.kernel import cpu_target
from minigrad.kernels.products import is_generated
from minigrad.nn import functional as F
from minigrad.ops import layers
from minigrad.ops.fused import fused
from minigrad.ops.matmul import LINEAR, Matmul
from minigrad.runtime.devices import layout_of
from minigrad.runtime.jobs import Jobs
from tests.guarded import DTYPES, HOST, Guarded, processor  # noqa: F401

pytestmark = pytest.mark.skipif(not is_generated(HOST, mg.float32), reason="float32 products are NumPy's here")
SIZES = [0, 1, 1, 2, 3, 5, 6, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 64, 65, 100, 131]
LARGE = [
    (270, 70, 300),
    (40, 1100, 70),
    (1, 4200, 9),
    (3, 40, 2100),
    (1, 70, 887),
    (2, 70, 887),
    (2100, 40, 1),
    (12, 1, 600),
    (300, 600, 140),
]


def launch(jobs, *arrays):
    assert isinstance(jobs, Jobs)
    jobs(arrays)


def check_product(rng, dtype, m, k, n):
    ta, tb, biased, special = rng.random(4) < (0.5, 0.5, 0.5, 0.2)
    batches = [((), ()), ((), ()), ((3,), ()), ((2, 1), (3,)), ((), (2,)), ((0,), (1,))]
    a_batch, b_batch = batches[rng.integers(len(batches) if m * k * n < 1 << 19 else 1)]
    a = Guarded(rng, (*a_batch, *((k, m) if ta else (m, k))), dtype, special=special)
    b = Guarded(rng, (*b_batch, *((n, k) if tb else (k, n))), dtype, special=special)
    bias = [Guarded(rng, (n,), dtype)] * int(biased)
    left, right = a.wide.mT if ta else a.wide, b.wide.mT if tb else b.wide
    with np.errstate(all="ignore"):
        want = np.einsum("...ik,...kj->...ij", left, right) + sum(x.wide for x in bias)
        size = np.einsum("...ik,...kj->...ij", abs(left), abs(right)) + sum(abs(x.wide) for x in bias)
    out, inputs = Guarded(rng, want.shape, dtype, written=True), [a, b, *bias]
    jobs = Matmul(bool(ta), bool(tb)).prepare(HOST, tuple(x.layout for x in inputs), (out.layout,))
    launch(jobs, *(x.array for x in (*inputs, out)))
    case = ta, tb, *((x.array.shape, x.array.strides) for x in (*inputs, out))
    finite = np.isfinite(want)
    np.testing.assert_array_equal(out.wide[~finite], want[~finite], str(case))
    # Sums in float32, and then one rounding.
    bound = 4e-7 * size[finite] + mg.finfo(dtype).eps / 2 * np.maximum(abs(want[finite]), mg.finfo(dtype).tiny)
    assert (abs(out.wide[finite] - want[finite]) <= bound).all(), case
    assert all(x.intact() for x in (*inputs, out)), case


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_products(dtype, processor, rng):  # noqa: F811
    for m, k, n in [*rng.choice(SIZES, (100, 3)).tolist(), *LARGE]:
        check_product(rng, dtype, m, k, n)


@pytest.mark.parametrize("dtype", [mg.bfloat16, mg.float16], ids=str)
@pytest.mark.parametrize("rows", [1, 20])
def test_halves_are_rounded_once(dtype, rows):
    # The sum and the bias are each too fine for a half, and only together reach the next one.
    eps = mg.finfo(dtype).eps
    x = mg.tensor([1.0] + [eps / 4096] * 1024 * 2).to(dtype) * 64
    y = F.linear(x.expand(rows, -1), mg.ones(3, len(x), dtype=dtype), mg.full((3,), 16 * eps, dtype=dtype))
    assert y.flatten().tolist() == [64 * (1 + eps)] * (3 * rows)


def test_long_sums_are_added_up_in_parts():
    # Each small term is lost if it is added to the large one, and only those in the first part of the sum are.
    eps = mg.finfo(mg.float32).eps
    x = mg.tensor([1.0] + [eps / 4] * 511).repeat(20, 1)
    assert ((x @ mg.ones(512, 70) - 1) / (eps / 4) >= 512 - 192).all()


@pytest.mark.parametrize("columns", [1, 70, 300])
@pytest.mark.parametrize("flat", [False, True])
def test_any_elementwise_kernel_is_an_epilogue(columns, flat):
    @fused
    def after(y, bias, residual, gain, *drawn):
        hidden = (y + bias).to(mg.bfloat16)
        return hidden, layers.dropout.function(hidden.float().tanh() * gain, *drawn) + residual

    x, weight, bias = mg.randint(-4, 5, (3, 100, 40)) / 8, mg.randint(-4, 5, (columns, 40)) / 8, mg.randn(columns)
    y = F.linear(x, weight).reshape(-1, columns) if flat else F.linear(x, weight)
    residual = mg.randn(columns, 300).T if flat else mg.randn(3, 1, columns)
    args = bias, residual, 3, *layers.draw_dropout("dropout", 0.25), 0.0
    want = after(y, *args)
    arrays = [
        each._array if isinstance(each, mg.Tensor) else each for each in (x, weight, *args, *map(mg.zeros_like, want))
    ]
    a, b, *layouts = map(layout_of, arrays)
    spec = after.spec((y._layout, *layouts[:-2]), [each.dtype for each in want])
    launch(LINEAR.prepare_with(spec, a, b, layouts[:-2], layouts[-2:]), *arrays)
    assert all(mg.equal(mg.Tensor._wrap(got), each) for got, each in zip(arrays[-2:], want))


def test_numpy_keeps_the_products_that_it_is_better_at(monkeypatch):
    def generated():
        layouts = {dtype: mg.ones(4, 4, dtype=dtype)._layout for dtype in (*DTYPES, mg.float64, mg.int64)}
        return [dtype for dtype, x in layouts.items() if isinstance(LINEAR.prepare(HOST, (x, x), (x,)), Jobs)]

    assert generated() == DTYPES
    monkeypatch.setattr(sys.modules[is_generated.__module__], "_ACCELERATE", True)
    assert generated() == [mg.bfloat16, mg.float16]


def test_what_cannot_be_an_epilogue_is_refused():
    x = mg.ones(4, 4)._layout
    assert LINEAR.prepare_with(layers.softmax.spec((x,), [mg.float32]), x, x, [], [x]) is None
    plain, wide = LINEAR.epilogue((x, x), (x,)), x.like(dtype=mg.float64)
    assert LINEAR.prepare_with(plain, x.like((5, 4)), x, [], [x]) is None
    assert LINEAR.prepare_with(plain, wide, wide, [], [x]) is None
    with cpu_target("numpy"):
        assert LINEAR.prepare_with(plain, x, x, [], [x]) is None
    assert LINEAR.prepare_with(plain, x, x, [], [x]) is not None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_bits_depend_on_neither_threads_nor_cores(dtype, monkeypatch):
    before = mg.get_num_threads()
    try:
        for m, k, n in [(302, 600, 520), (2, 700, 3000)]:
            a, b, results = mg.randn(k, m).to(dtype).T, mg.randn(k, n).to(dtype), []
            for count in (1, 2, 5):
                mg.set_num_threads(count)
                monkeypatch.setattr(product, "_CORES", count**2)
                with cpu_target("llvm"):  # which forgets the plans
                    results.append(a @ b)
            assert all(mg.equal(result, results[0]) for result in results)
    finally:
        mg.set_num_threads(before)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_nothing_is_read_beyond_an_operand(dtype, processor):  # noqa: F811
    # A stray read that is never used spreads no NaN, but here it ends the process.
    def before_a_forbidden_page(rows, columns, transposed):
        pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE * 8), np.uint8).reshape(2, -1)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages[1].ctypes.data), ctypes.c_size_t(pages[1].size), 0) == 0
        x = pages[0].view(dtype)[-rows * columns :]
        x[...] = 1
        return mg.from_numpy(x.reshape(columns, rows).T if transposed else x.reshape(rows, columns))

    for m, k, n, ta, tb in itertools.product((1, 3, 13), (5, 34, 67), (1, 7, 83), (False, True), (False, True)):
        result = before_a_forbidden_page(m, k, ta) @ before_a_forbidden_page(k, n, tb)
        assert (result.numpy() == k).all()
