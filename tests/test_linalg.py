"""What the op table leaves open about the solvers and decompositions: batches, options, other shapes and failures."""

import numpy as np
import pytest

import minigrad as mg
from minigrad import linalg
from minigrad.kernels.kernel import cpu_target
from tests.op_table import results


@pytest.fixture(autouse=True, scope="module")
def without_compiling():
    with cpu_target("numpy"):
        yield


def rebuilt(u, s, vh):
    return u[..., : s.shape[-1]] * s.unsqueeze(-2).sqrt() @ vh[..., : s.shape[-1], :]


CASES = {
    "solve with broadcasting": (lambda la, a, b: la.solve(a, b), (2, 1, 3, 3), (4, 3, 2)),
    "solve for a batch of vectors": (lambda la, a, b: la.solve(a, b), (2, 3, 3), (2, 3)),
    "solve from the right": (lambda la, a, b: la.solve(a, b, left=False), (3, 3), (2, 3)),
    "upper triangle": (lambda la, a, b: la.solve_triangular(a, b, upper=True), (3, 3, 3), (3, 3)),
    "unit triangle": (
        lambda la, a, b: la.solve_triangular(a, b, upper=True, left=False, unitriangular=True),
        *((3, 3), (2, 3)),
    ),
    "upper cholesky": (lambda la, a: la.cholesky(a @ a.mT, upper=True), (2, 3, 5)),
    "det": (lambda la, a: la.det(a), (4, 3, 3)),
    "wide qr": (lambda la, a: la.qr(a), (2, 3, 5)),
    "only q": (lambda la, a: la.qr(a).Q, (4, 2)),
    "upper eigh": (lambda la, a: (la.eigvalsh(a, "U"), la.eigh(a, "U").eigenvectors.abs()), (2, 3, 3)),
    "full svd": (lambda la, a, b: (rebuilt(*la.svd(a)), rebuilt(*la.svd(b))), (2, 4, 2), (2, 4)),
    "norms": (lambda la, a: [la.matrix_norm(a, p, (2, 0), True) for p in (2, -2, "nuc")], (3, 2, 4)),
    "lstsq": (lambda la, a, b: la.lstsq(a, b, driver="gelsd"), (2, 5, 3), (2, 5, 2)),
    "wide lstsq": (lambda la, a, b: la.lstsq(a, b), (2, 4), (2,)),
    "pinv of low rank": (lambda la, a, b: la.pinv(a @ b), (4, 2), (2, 3)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_two_derivatives_are_pytorchs(name, torch):
    function, *shapes = CASES[name]

    def run(lib):
        rng = np.random.default_rng(0)
        inputs = [lib.tensor(rng.standard_normal(shape), requires_grad=True) for shape in shapes]
        found = outputs = results(function(lib.linalg, *inputs))
        for _ in range(2):
            total = sum(y.sin().sum() for y in outputs if y.requires_grad)
            outputs = lib.autograd.grad(total, inputs, create_graph=True)
            found = [*found, *outputs]
        return [y.detach().numpy() for y in found]

    for got, want in zip(run(mg), run(torch), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-7, atol=1e-9, strict=True)


def test_equal_values_spoil_only_the_gradients_of_vectors():
    x = mg.eye(3, requires_grad=True)
    for y in linalg.eigvalsh(x), linalg.svdvals(x), -linalg.lstsq(x, mg.eye(3)).solution.diagonal():
        np.testing.assert_allclose(mg.autograd.grad(y.sum(), x)[0], np.eye(3), atol=1e-6)
    assert not mg.autograd.grad(linalg.eigh(x).eigenvectors.sum(), x)[0].isfinite().all()


def test_autocast_does_not_round_the_gradients():
    x = mg.randn(3, 3, requires_grad=True)
    (expected,) = mg.autograd.grad(linalg.inv(x).sum(), x)
    with mg.autocast("cpu"):
        assert mg.autograd.grad(linalg.inv(x).sum(), x)[0].equal(expected)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linalg.inv(mg.ones(2, 2)), linalg.LinAlgError, "singular"),
        (lambda: linalg.cholesky(-mg.eye(2)), linalg.LinAlgError, "not positive-definite"),
        (lambda: linalg.svd(mg.full((2, 2), mg.inf)), linalg.LinAlgError, "holds inf"),
        (lambda: linalg.cholesky(mg.full((2, 2), mg.nan)), linalg.LinAlgError, "holds nan"),
        (lambda: linalg.inv(mg.ones(2, 3)), ValueError, r"square matrix .* \(2, 3\)"),
        (lambda: linalg.solve(mg.eye(2), mg.ones(3, 1)), ValueError, r"\(2, 2\) and \(3, 1\)"),
        (lambda: linalg.solve(mg.eye(2), mg.ones(2).double()), TypeError, "one dtype"),
        (lambda: linalg.qr(mg.eye(2).long()), TypeError, "floating-point"),
        (lambda: linalg.qr(mg.rand(3, 2).requires_grad_(), "complete").Q.sum().backward(), RuntimeError, "no gradient"),
    ],
)
def test_errors_name_their_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_a_compiled_step_that_fails_has_changed_only_what_the_eager_one_would(replays):
    total = mg.zeros(())

    @mg.compile(fullgraph=True)
    def step(a):
        total.add_(1)
        return linalg.cholesky(a)

    for _ in range(4):
        step(mg.eye(2))
    assert replays
    with pytest.raises(linalg.LinAlgError):
        step(-mg.eye(2))
    assert total.item() == 5
