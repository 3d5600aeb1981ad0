"""Matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engine.node import Kept, Needs
from ..engine.op import Inputs, Op, apply, as_operands, layout_of_arg
from ..engine.operand import Operand
from ..formula.symbol import untraceable
from ..kernels import kernel
from ..kernels.cpu import product
from ..kernels.cuda import product as cuda_product
from ..kernels.program import Expr, Program
from ..kernels.spec import Output, Spec
from ..runtime.arrays import Array, Backend, Launch, Layout, Shape, reshaped
from ..runtime.checks import DTypeError, ShapeError, broadcast
from ..runtime.cuda import CudaBackend
from ..runtime.dtypes import FLOATS, HALVES, DType, float32, float64
from ..runtime.jobs import Jobs, sequence
from .autocast import autocast_state, narrowed
from .shape import Grads, clearer, copier, reshape, through_copies, unbroadcast

_ACCELERATE = np.show_config("dicts")["Build Dependencies"]["blas"].get("name") == "accelerate"
_BIASED = Program([Expr("load", value=0) + Expr("load", value=1)])


def autocasted(*tensors: Any) -> Sequence[Any]:
    """The operands of a product, in the dtype that `autocast` asks for."""
    if not autocast_state.dtypes or not all(isinstance(x, Operand) for x in tensors):
        return tensors
    dtype = autocast_state.dtypes.get(tensors[0]._backend.device.type)
    return tensors if dtype is None else [narrowed(x, dtype) for x in tensors]


def check_same_dtype(op: str, *operands: Layout | Operand) -> None:
    """Products do not promote: a stray float64 operand would halve their speed unnoticed."""
    if any(x.dtype != operands[0].dtype for x in operands):
        dtypes = " and ".join(str(x.dtype) for x in operands)
        advice = " (NumPy's floats are float64: .float() makes them float32)" * any(
            x.dtype == float64 for x in operands
        )
        raise DTypeError(f"{op}: operands must have one dtype, got {dtypes}; convert with .to(dtype){advice}")


def _rows(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


def is_generated(backend: Backend, dtype: DType) -> bool:
    """Whether products run on our own code. Otherwise they are the array library's."""
    # Accelerate has the use of Apple's matrix unit, which no vector code can match.
    return (dtype in HALVES or (dtype == float32 and not _ACCELERATE)) and kernel.compiles_for(backend, [dtype])


def by_cublas(
    backend: CudaBackend, a: Layout, b: Layout, out: Layout, accumulate: bool, coarse: bool = False
) -> Launch:
    """`cuda_product.prepare` for any sizes and strides."""
    if not out.size or not a.shape[-1]:
        return Jobs([]) if accumulate or not out.size else sequence([(clearer(backend, out), [2])])
    work, batch = out.size * a.shape[-1], out.shape[:-2]
    given = [x.viewed(lambda array: np.broadcast_to(array, batch + array.shape[-2:])) for x in (a, b)] + [out]
    left, right, result = (x if cuda_product.suits(x, work, index == 2) else x.like() for index, x in enumerate(given))
    launch = cuda_product.prepare(backend, left, right, result, accumulate, coarse)
    return through_copies(backend, launch, given, (left, right, result), range(2 + accumulate), [2])


class Matmul(Op):
    """a · b for matrices or broadcast batches of them, each transposed first if its flag says so, plus any bias.

    If b is one matrix, a may be rows of any shape: one large product is faster than a batch of small ones.
    """

    transpose_a: bool = False
    transpose_b: bool = False

    def _takes_rows(self, b: Layout) -> bool:
        return b.ndim == 2 and not self.transpose_a

    def infer(self, a: Layout, b: Layout, *bias: Layout) -> Layout:
        check_same_dtype(self.name, a, b, *bias)
        columns = b.shape[-2 if self.transpose_b else -1]
        if self._takes_rows(b):
            return a.like((*a.shape[:-1], columns))
        batch = broadcast("matmul (batch axes)", a.shape[:-2], b.shape[:-2])
        return a.like((*batch, a.shape[-1 if self.transpose_a else -2], columns))

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        (a, b, *bias), (out,) = inputs, outputs
        if jobs := self.prepare_with(self.epilogue(inputs, outputs), a, b, bias, outputs):
            return jobs
        if isinstance(backend, CudaBackend) and out.dtype in FLOATS:
            multiply = self._by_cublas(backend, a, b, out, bool(bias))
        else:
            multiply = self._by_library(backend, b, out, bool(bias))
        if not bias:
            return multiply
        fill = copier(backend, bias[0], out)  # BLAS would otherwise spend this pass on writing zeros
        return sequence([(fill, (2, 3)), (multiply, (0, 1, 3))])

    def _by_cublas(self, backend: CudaBackend, a: Layout, b: Layout, out: Layout, accumulate: bool) -> Launch:
        right = b.viewed(np.matrix_transpose) if self.transpose_b else b
        if not self._takes_rows(b):
            return by_cublas(backend, a.viewed(np.matrix_transpose) if self.transpose_a else a, right, out, accumulate)
        rows = reshaped(a, _rows(a.shape))
        launch = by_cublas(backend, rows or a.like(_rows(a.shape)), right, out.like(_rows(out.shape)), accumulate)
        return launch if rows else through_copies(backend, launch, (a, b, out), (a.like(), b, out), [0], ())

    def _by_library(self, backend: Backend, b: Layout, out: Layout, accumulate: bool) -> Launch:
        takes_rows, batch = self._takes_rows(b), out.shape[:-2]

        def matrices(x: Array, transposed: bool) -> Array:
            if takes_rows:
                x = x.reshape(_rows(x.shape))
            elif x.shape[:-2] != batch:
                x = backend.xp.broadcast_to(x, batch + x.shape[-2:])
            return x.swapaxes(-1, -2) if transposed else x

        def launch(arrays: tuple[Array, ...]) -> None:
            a, b, out = map(matrices, arrays, (self.transpose_a, self.transpose_b, False))
            backend.matmul(a, b, out, accumulate)

        return backend.selecting(launch)

    def epilogue(self, inputs: Inputs, outputs: Inputs) -> Spec:
        """The kernel that makes the result from the float32 product, and from the bias if there is one."""
        (out,) = outputs
        program = _BIASED if inputs[2:] else product.PLAIN
        return Spec(program, out.shape, float32, (Output(out.shape, out.dtype, wide=True),))

    def prepare_with(
        self, spec: Spec, a: Layout, b: Layout, args: Sequence[Layout], outs: Sequence[Layout]
    ) -> Jobs | None:
        """The launch on `(a, b, *args, *outs)` of an elementwise kernel whose argument 0 is the float32 product.

        The kernel's domain is the result's shape, or its rows and columns. None if they cannot be one job.
        """
        backend, shape = a.backend, self.infer(a, b).shape
        if backend is None or not is_generated(backend, a.dtype) or not product.takes(spec, _rows(shape)):
            return None
        if not kernel.compiles_for(backend, {x.dtype for x in (*args, *outs)} | product.roundings(spec)):
            return None
        if not self._takes_rows(b):
            left = a.viewed(np.matrix_transpose) if self.transpose_a else a
        elif (rows := reshaped(a, _rows(a.shape))) is not None:
            left = rows
        else:
            jobs, rest = self.prepare_with(spec, a.like(), b, args, outs), (b, *args, *outs)
            assert jobs is not None
            copied = through_copies(backend, jobs, (a, *rest), (a.like(), *rest), [0], ())
            assert isinstance(copied, Jobs)
            return copied
        return product.prepare(spec, left, b.viewed(np.matrix_transpose) if self.transpose_b else b, args, outs)

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return [1 - position for position in (0, 1) if needs[position]]

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        # The second operand's gradient comes first, so that the first's can take the memory of what that one read.
        db = self._second_gradient(grad, kept.pop(0), inputs) if needs[1] else None
        da = self._first_gradient(grad, kept[1], inputs) if needs[0] else None
        return [da, db, unbroadcast(grad, inputs[2].shape) if needs[2:] == (True,) else None][: len(needs)]

    def _first_gradient(self, grad: Operand, b: Operand, inputs: Inputs) -> Operand:
        ta, tb = self.transpose_a, self.transpose_b
        da = apply(_PRODUCTS[tb, True], (b, grad)) if ta else apply(_PRODUCTS[False, not tb], (grad, b))
        return unbroadcast(da, inputs[0].shape)

    def _second_gradient(self, grad: Operand, a: Operand, inputs: Inputs) -> Operand:
        ta, tb = self.transpose_a, self.transpose_b
        if len(inputs[0].shape) != 2 and self._takes_rows(inputs[1]):
            a, grad = reshape(a, _rows(a._layout.shape)), reshape(grad, _rows(grad._layout.shape))
        db = apply(_PRODUCTS[True, ta], (grad, a)) if tb else apply(_PRODUCTS[not ta, False], (a, grad))
        return unbroadcast(db, inputs[1].shape)


_PRODUCTS = {(ta, tb): Matmul(ta, tb) for ta in (False, True) for tb in (False, True)}


class Linear(Matmul):
    """x · weightᵀ + bias; the bias may be left out."""

    transpose_b: bool = True

    def infer(self, a: Layout, b: Layout, *bias: Layout) -> Layout:
        if b.ndim != 2 or a.shape[-1:] != b.shape[1:]:
            raise ShapeError(f"linear: input of shape {a.shape} does not fit weight of shape {b.shape}")
        if bias and bias[0].shape != b.shape[:1]:
            raise ShapeError(f"linear: bias of shape {bias[0].shape} does not fit weight of shape {b.shape}")
        return super().infer(a, b, *bias)


LINEAR = Linear()


def matmul(*operands: Any) -> Any:
    """`a @ b` by NumPy's rules for vectors and batches."""
    a, b = autocasted(*as_operands("matmul", operands))
    left, right = layout_of_arg(a), layout_of_arg(b)
    if left.traced or right.traced:
        untraceable("matmul (@)")
    if not left.shape or not right.shape or left.shape[-1] != right.shape[-min(right.ndim, 2)]:
        raise ShapeError(f"matmul: shapes {left.shape} and {right.shape} cannot be multiplied")
    product = _PRODUCTS[False, False]
    if right.ndim == 1:
        return reshape(product(a, reshape(b, (*b.shape, 1))), a.shape[:-1])
    if left.ndim == 1 and right.ndim > 2:
        return reshape(product(reshape(a, (1, *a.shape)), b), b.shape[:-2] + b.shape[-1:])
    return apply(product, (a, b))
