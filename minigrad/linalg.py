"""Norms, products, solvers and decompositions.

The solvers and decompositions compute in float64, as NumPy's do, and round their results. Their gradients are written
with tensor ops, so higher derivatives, `vmap` and `compile` need nothing more.
"""

import functools
import math
from collections import namedtuple
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .formula.value import numpy_keywords, result_type
from .ops.checks import Refuse
from .ops.linalg import LinAlgError, Routine
from .ops.matmul import check_same_dtype
from .ops.shape import Grads
from .runtime.checks import Dims, DTypeError, ShapeError, axes_of, broadcast
from .runtime.dtypes import DType, compute_dtype, finfo
from .runtime.imports import missing
from .tensors.creation import eye, zeros_like
from .tensors.functions import matmul
from .tensors.storage import check_tensors
from .tensors.tensor import Tensor

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "eigh", "eigvalsh", "inv", "lstsq", "matmul", "matrix_norm", "multi_dot",
    "norm", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals", "vecdot", "vector_norm",
]  # fmt: skip
if not TYPE_CHECKING:
    __getattr__ = functools.partial(missing, f"module {__name__!r}")

Slogdet = namedtuple("Slogdet", "sign logabsdet")
QR = namedtuple("QR", "Q R")
Eigh = namedtuple("Eigh", "eigenvalues eigenvectors")
SVD = namedtuple("SVD", "U S Vh")
Lstsq = namedtuple("Lstsq", "solution residuals rank singular_values")


@numpy_keywords
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The norm of order `ord` over `dim`, or over everything."""
    check_tensors("vector_norm", x=x)
    return x.norm(ord, dim, keepdim, dtype)


def matrix_norm(
    input: Tensor,
    ord: float | str = "fro",
    dim: Sequence[int] = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The Frobenius norm, or the sum of the singular values ("nuc").

    Or the largest singular value (2), absolute column sum (1) or absolute row sum (inf); if negative, the smallest.
    """
    check_tensors("matrix_norm", input=input)
    if len(axes := axes_of("matrix_norm", dim, input.ndim)) != 2:
        raise ShapeError(f"matrix_norm: dim {dim} must be two axes of shape {input.shape}")
    if ord == "fro":
        return input.norm(2, dim, keepdim, dtype)
    if ord not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"matrix_norm: ord must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    if isinstance(ord, str) or abs(ord) == 2:
        values = svdvals(input._as_float("matrix_norm", dtype).movedim(dim, (-2, -1)))
        pick = Tensor.sum if ord == "nuc" or not values.size(-1) else Tensor.amax if ord == 2 else Tensor.amin
        result = pick(values, -1)[..., None, None].movedim((-2, -1), dim)
    else:
        summed, compared = dim if abs(ord) == 1 else dim[::-1]
        result = input.norm(1, summed, True, dtype).norm(ord * math.inf, compared, True)
    return result if keepdim else result.squeeze(axes)


@numpy_keywords
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`vector_norm` over one axis or `matrix_norm` over two. Without `ord` and `dim`, the 2-norm of everything."""
    check_tensors("norm", input=input)
    axes = dim if isinstance(dim, Sequence) else range(input.ndim) if dim is None else [dim]
    if ord is None or (len(axes) < 2 and not isinstance(ord, str)):
        return input.norm(ord, dim, keepdim, dtype)
    return matrix_norm(input, ord, tuple(axes), keepdim, dtype=dtype)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The sum of products along `dim`."""
    check_tensors("vecdot", x=x, y=y)
    return (x._wide() * y._wide()).sum(dim).to(result_type(x, y))


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along `dim`."""
    return input.cross(other, dim)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of several matrices, from left to right."""
    return functools.reduce(matmul, tensors)


def _matrices(op: str, A: Tensor, square: bool = True) -> Tensor:
    """A matrix or a batch of them, checked and in float64."""
    check_tensors(op, A=A)
    if not A.is_floating_point():
        raise DTypeError(f"{op}: expected a floating-point tensor, got {A.dtype}; call .float() first")
    if A.ndim < 2 or (square and A.size(-2) != A.size(-1)):
        raise ShapeError(f"{op}: expected a {'square ' * square}matrix or a batch of them, got shape {A.shape}")
    if op in ("svd", "pinv", "cholesky"):  # LAPACK's SVD may never return from inf, and its Cholesky overlooks NaN
        Refuse(LinAlgError, f"linalg.{op}: the matrix holds {{}}")(~A.isfinite(), A)
    return A.double()


def _system(op: str, A: Tensor, B: Tensor, left: bool = True) -> tuple[Tensor, Tensor, bool]:
    """The two sides of A·X = B as matrices of one batch shape, and whether B was a vector or a batch of them."""
    a = _matrices(op, A, square=op != "lstsq")
    check_tensors(op, B=B)
    check_same_dtype(op, A, B)
    is_vector = left and op != "solve_triangular" and (B.ndim == 1 or B.shape == A.shape[:-1])
    b = _matrices(op, B.unsqueeze(-1) if is_vector else B, square=False)
    a, b = (a, b) if left else (a.mT, b.mT)
    if a.size(-2) != b.size(-2):
        raise ShapeError(f"{op}: shapes {A.shape} and {B.shape} do not fit {'A·X' if left else 'X·A'} = B")
    batch = broadcast(f"{op} (batch axes)", a.shape[:-2], b.shape[:-2])
    return a.expand(*batch, -1, -1), b.expand(*batch, -1, -1), is_vector


def _identity(like: Tensor) -> Tensor:
    return eye(like.size(-1), dtype=like.dtype, device=like.device)


def _solved(a: Tensor, b: Tensor) -> Tensor:
    return Routine("solve", (b.shape[-2:],), _solve_pullback)(a, b)[0]


def _solve_pullback(a: Tensor, b: Tensor, x: Tensor, dx: Tensor) -> Grads:
    db = _solved(a.mT, dx)
    return [-db @ x.mT, db]


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X for which A·X = B, or with `left=False` X·A = B. A singular A raises `LinAlgError`."""
    a, b, is_vector = _system("solve", A, B, left)
    x = _solved(a, b).to(A.dtype)
    return x.squeeze(-1) if is_vector else x if left else x.mT.contiguous()


def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """`solve` with only one triangle of A. With `unitriangular` its diagonal counts as ones."""
    a, b, _ = _system("solve_triangular", A, B, left)
    # Reversing both axes makes a lower triangle an upper one, for which `solve` is back substitution without pivoting.
    rows, both = ((), ()) if upper == left else ((-2,), (-2, -1))
    a = a.flip(both).triu(unitriangular)
    x = _solved(a + _identity(a) if unitriangular else a, b.flip(rows)).flip(rows).to(A.dtype)
    return x if left else x.mT.contiguous()


def inv(A: Tensor) -> Tensor:
    """The inverse. A singular A raises `LinAlgError`."""
    a = _matrices("inv", A)
    return _solved(a, _identity(a).expand_as(a)).to(A.dtype)


def _mirrored(x: Tensor) -> Tensor:
    """The symmetric matrix with the lower triangle of `x`."""
    return x.tril() + x.tril(-1).mT


def _cholesky_pullback(a: Tensor, lower: Tensor, grad: Tensor) -> Grads:
    return [_solved(lower.mT, _solved(lower.mT, _mirrored(lower.mT @ grad) / 2).mT)]


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L for which L·Lᵀ = A, or its transpose. Raises `LinAlgError` if there is none."""
    a = _matrices("cholesky", A)
    lower = Routine("cholesky", (a.shape[-2:],), _cholesky_pullback)(a.mT if upper else a)[0].to(A.dtype)
    return lower.mT.contiguous() if upper else lower


def _slogdet_pullback(a: Tensor, sign: Tensor, log: Tensor, dsign: Tensor | None, dlog: Tensor | None) -> Grads:
    return [zeros_like(a) if dlog is None else dlog[..., None, None] * inv(a).mT]


def slogdet(A: Tensor) -> Slogdet:
    """The sign of the determinant, and the logarithm of its absolute value."""
    sign, log = Routine("slogdet", ((), ()), _slogdet_pullback)(_matrices("slogdet", A))
    return Slogdet(sign.to(A.dtype), log.to(A.dtype))


def det(A: Tensor) -> Tensor:
    """The determinant. At a singular matrix its gradient raises `LinAlgError`."""
    sign, log = slogdet(_matrices("det", A))
    return (sign * log.exp()).to(A.dtype)


def _qr_pullback(a: Tensor, q: Tensor, r: Tensor, dq: Tensor | None, dr: Tensor | None) -> Grads:
    if r.size(-2) > r.size(-1):
        raise RuntimeError("qr: with more rows than columns, mode='complete' has no gradient; use mode='reduced'")
    dq, dr = zeros_like(q) if dq is None else dq, zeros_like(r) if dr is None else dr
    return [_solved(r, (dq + q @ _mirrored(r @ dr.mT - dq.mT @ q)).mT).mT]


def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Orthonormal columns Q and an upper triangular R with Q·R = A. "complete" makes Q square, and "r" empty."""
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    a = _matrices("qr", A, square=False)
    rows, rank = a.size(-2), min(a.shape[-2:])
    inner, how = (rows, "complete") if mode == "complete" else (rank, "reduced")
    q, r = Routine("qr", ((rows, inner), (inner, rank)), _qr_pullback, (how,))(a[..., :rank])
    r = r if rank == a.size(-1) else (q.mT @ a).triu()  # the columns beyond a square do not change Q
    return QR(A.new_empty(0) if mode == "r" else q.to(A.dtype), r.to(A.dtype))


def _rotation(vectors: Tensor, grad: Tensor, values: Tensor) -> Tensor:
    """The part of a gradient that turns orthonormal columns into each other. It is infinite for equal values."""
    inner = vectors.mT @ grad
    return (inner - inner.mT) / (values.unsqueeze(-2) - values.unsqueeze(-1) + _identity(values))


def _eigh_pullback(a: Tensor, w: Tensor, v: Tensor, dw: Tensor | None, dv: Tensor | None) -> Grads:
    inner = (zeros_like(w) if dw is None else dw).unsqueeze(-1) * _identity(w)
    return [v @ (inner if dv is None else inner + _rotation(v, dv, w) / 2) @ v.mT]


def eigh(A: Tensor, UPLO: str = "L") -> Eigh:
    """The ascending eigenvalues and the eigenvectors (columns) of the symmetric matrix with A's "L" or "U" triangle."""
    if UPLO.upper() not in ("L", "U"):
        raise ValueError(f"eigh: UPLO must be 'L' or 'U', not {UPLO!r}")
    a = _matrices("eigh", A)
    op = Routine("eigh", (a.shape[-1:], a.shape[-2:]), _eigh_pullback, (UPLO.upper(),))
    return Eigh(*(y.to(A.dtype) for y in op(a)))


def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`. Their gradient is finite even where some are equal."""
    return eigh(A, UPLO).eigenvalues


def _svd_pullback(a: Tensor, u: Tensor, s: Tensor, vh: Tensor, *grads: Tensor | None) -> Grads:
    (du, ds, dvh), rank, row = grads, s.size(-1), s.unsqueeze(-2)
    u, v = u[..., :rank], vh.mT[..., :rank]  # any others are not unique, and pass no gradient on

    def through(own: Tensor, grad: Tensor, other: Tensor) -> Tensor:
        within = own @ (_rotation(own, grad, s * s) * row)
        return (within + (grad - own @ (own.mT @ grad)) / row if own.size(-2) > rank else within) @ other.mT

    total = zeros_like(a) if ds is None else (u * ds.unsqueeze(-2)) @ v.mT
    total = total if du is None else total + through(u, du[..., :rank], v)
    return [total if dvh is None else total + through(v, dvh.mT[..., :rank], u).mT]


def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    """The singular value decomposition A = U·diag(S)·Vh, with S descending. `full_matrices=False` reduces it."""
    a = _matrices("svd", A, square=False)
    (m, n), k = a.shape[-2:], min(a.shape[-2:])
    shapes = ((m, m), (k,), (n, n)) if full_matrices else ((m, k), (k,), (k, n))
    return SVD(*(y.to(A.dtype) for y in Routine("svd", shapes, _svd_pullback, (bool(full_matrices),))(a)))


def svdvals(A: Tensor) -> Tensor:
    """The singular values, in descending order."""
    return svd(A, False).S


def _pinv_pullback(a: Tensor, p: Tensor, dp: Tensor) -> list[Tensor]:
    if a.size(-2) > a.size(-1):  # so that no product is larger than the matrix
        return [_pinv_pullback(a.mT, p.mT, dp.mT)[0].mT]
    left, right = dp.mT @ p @ p.mT, p.mT @ p @ dp.mT
    return [left - a @ p @ left + right - right @ p @ a - p.mT @ dp @ p.mT]


def pinv(A: Tensor, *, rtol: float | None = None) -> Tensor:
    """The pseudoinverse. Singular values up to `rtol` times the largest count as zero."""
    a = _matrices("pinv", A, square=False)
    return Routine("pinv", (a.shape[:-3:-1],), _pinv_pullback, (_cutoff(A, rtol),))(a)[0].to(A.dtype)


def _cutoff(A: Tensor, given: float | None) -> float:
    return finfo(compute_dtype(A.dtype)).eps * max(A.shape[-2:]) if given is None else float(given)


def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> Lstsq:
    """The X of least norm that minimises ‖A·X − B‖. Singular values up to `rcond` times the largest count as zero.

    It always uses the SVD. As in PyTorch, `driver` decides which of the other results are empty.
    """
    if driver not in (None, "gels", "gelsy", "gelsd", "gelss"):
        raise ValueError(f"lstsq: driver must be 'gels', 'gelsy', 'gelsd' or 'gelss', not {driver!r}")
    a, b, is_vector = _system("lstsq", A, B)
    (m, n), s, rcond = a.shape[-2:], svdvals(a.detach()), _cutoff(A, rcond)
    x, rank = pinv(a, rtol=rcond) @ b, (s > rcond * s[..., :1]).sum(-1)
    has_residuals = m > n and driver not in (None, "gelsy") and bool((rank == n).all())
    residuals = (a @ x - b).square().sum(-2) if has_residuals else x.flatten()[:0]
    x, s = x.squeeze(-1) if is_vector else x, s if driver in ("gelsd", "gelss") else s.new_empty(0)
    return Lstsq(x.to(A.dtype), residuals.to(A.dtype), rank.new_empty(0) if driver == "gels" else rank, s.to(A.dtype))
