"""Random programs with views, in-place edits and reuse give PyTorch's gradient or a refusal."""

import functools
import random
import re

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.kernel import cpu_target
from minigrad.utils.checkpoint import checkpoint


def assign(x, key, value):
    x[key] = value
    return x


def add_to_row(lib, x, y):
    x[1] += y[0] * 1  # PyTorch leaves operands that partly overlap undefined
    return x


def quietly(lib, x, y):
    with lib.no_grad():
        x.mul_(0.5)
    return x


# Every value has two axes of length 3, so that any step fits any operands.
STEPS = [
    lambda lib, x, y: x * y,
    lambda lib, x, y: x + y,
    lambda lib, x, y: x @ y,
    lambda lib, x, y: x.tanh(),
    lambda lib, x, y: x.clone().contiguous(),
    lambda lib, x, y: x.t(),
    lambda lib, x, y: x[None][0],
    lambda lib, x, y: x[:, 1:2].expand(3, 3) * 1,
    lambda lib, x, y: x.detach(),
    lambda lib, x, y: x[[2, 0, 2]],
    lambda lib, x, y: x.add_(y.sin()),
    lambda lib, x, y: x.mul_(y.cos()),
    lambda lib, x, y: x.mul_(1.5),
    lambda lib, x, y: x.copy_(y * 2),
    lambda lib, x, y: x.relu_(),
    lambda lib, x, y: (x[1:].mul_(y[:2].sigmoid()), x)[1],
    lambda lib, x, y: (x[:, 0].zero_(), x)[1],
    lambda lib, x, y: (x.t()[0].unsqueeze(0).sub_(y[2] + 1), x)[1],
    lambda lib, x, y: (x.split(2)[1].mul_(3), x)[1],
    lambda lib, x, y: assign(x, (slice(None), 2), y[0] * 1),
    lambda lib, x, y: assign(x, y > 0.3, 0.25),
    lambda lib, x, y: assign(x, [2, 0], y[:2] * 1),
    add_to_row,
    quietly,
]


def run(lib, seed, arrays):
    choice = random.Random(seed)
    leaves = [lib.tensor(array, requires_grad=True) for array in arrays[:2]]
    values = [leaves[0] * 1, leaves[1] + 0, lib.tensor(arrays[2])]
    for _ in range(choice.randint(2, 8)):
        values.append(choice.choice(STEPS)(lib, choice.choice(values), choice.choice(values + leaves)))
    loss = sum((x * lib.tensor(arrays[3] + index)).sum() for index, x in enumerate(values))
    loss.backward()
    return [loss.item(), *(x.grad.numpy() for x in leaves)]


@pytest.mark.parametrize("block", range(4))
def test_pytorchs_gradient_or_a_refusal(block, torch, target):
    agreed = refused = 0
    for seed in range(250 * block, 250 * (block + 1)):
        arrays = np.random.default_rng(seed).standard_normal((4, 3, 3))
        try:
            expected = run(torch, seed, arrays)
        except RuntimeError:
            continue
        try:
            actual = run(mg, seed, arrays)
        except RuntimeError as error:
            assert "in-place" in str(error) or "in place" in str(error), seed
            refused += 1
            continue
        for got, want in zip(actual, expected):
            np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11, err_msg=f"seed {seed}")
        agreed += 1
    assert agreed > 100
    assert refused < agreed / 10


# What a formula can hold: edits through aliases, detaching, grad mode, integers and masks.
ELEMENTWISE = [
    *(STEPS[index] for index in (0, 1, 3, 4, 8, 10, 11, 12, 13, 14, 23)),
    lambda lib, x, y: x,
    lambda lib, x, y: x.view(3, 3),
    lambda lib, x, y: x - y.mean(-1, keepdim=True),
    lambda lib, x, y: lib.where(x > y, x, 2) if lib.is_tensor(y) else x,
    lambda lib, x, y: x * (y * 3).long() + (x > 0),
    lambda lib, x, y: x.masked_fill_(y > 0.3, 0.25),
    lambda lib, x, y: lib.nn.functional.dropout(x, 0.3),
    lambda lib, x, y: x.float().double() * y.softmax(-1),
]


def wrapped_outcome(wrap, steps, seed):
    def function(a, b, c):
        choice = random.Random(seed)
        values = [a * 1, b + 0, c * 1, *[c] * (seed % 4 == 0)]
        for _ in range(choice.randint(1, 6)):
            values.append(choice.choice(steps)(mg, choice.choice(values), choice.choice([*values, a, b, captured])))
        return tuple(values[-3:])

    mg.manual_seed(seed)
    a, b, c, captured = (mg.randn(3, 3, dtype=mg.float64, requires_grad=index != 2) for index in range(4))
    outputs = wrap(function)(a, b, c)
    (sum((y * (index + 1)).sin().sum() for index, y in enumerate(outputs)) + a.sum()).backward()
    return [*outputs, c, mg.rand(1), *(x.grad for x in (a, b, captured))]


WRAPPERS = {
    "fuse": (mg.fuse, ELEMENTWISE, "cannot trace"),
    "fuse of anything": (mg.fuse, STEPS, "cannot trace"),
    "checkpoint": (lambda function: functools.partial(checkpoint, function), STEPS + ELEMENTWISE, "in.place"),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapped_program_gives_the_plain_result_or_a_refusal(name):
    (wrap, steps, refusal), agreed = WRAPPERS[name], 0
    for seed in range(300):
        try:
            with cpu_target("numpy"):  # or most of the time would go to compiling
                expected = wrapped_outcome(lambda function: function, steps, seed)
        except RuntimeError:
            continue
        try:
            with cpu_target("llvm" if seed < 30 else "numpy"):
                actual = wrapped_outcome(wrap, steps, seed)
        except RuntimeError as error:
            assert re.search(refusal, str(error)), seed
            continue
        for got, want in zip(actual, expected):
            assert (got is None) == (want is None), seed
            if got is not None:
                assert (got.dtype, got.requires_grad) == (want.dtype, want.requires_grad), seed
                # A gradient that passes through float32 is rounded there only in the plain function.
                np.testing.assert_allclose(got.detach(), want.detach(), rtol=1e-6, atol=1e-6, err_msg=f"seed {seed}")
        agreed += 1
    assert agreed > 25


def test_an_operand_that_overlaps_the_destination_is_read_first(target):
    array = np.arange(1600.0).reshape(40, 40)
    x = mg.tensor(array)
    x += x.T
    x[1:] = x[:-1]
    np.testing.assert_array_equal(x[1:], (array + array.T)[:-1])


def test_squaring_in_place(target):
    x = mg.tensor([3.0], requires_grad=True)
    y = x * 1
    y *= y
    y.backward()
    assert (y.item(), x.grad.item()) == (9, 6)


def test_repeated_assignment_has_no_gradient():
    values = mg.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="index is repeated"):
        assign(mg.zeros(3), [1, 1], values).sum().backward()
