"""Matrix products."""

from collections.abc import Sequence

from ..engine.node import Arg, Kept, Needs
from ..engine.op import Inputs, Op, apply, as_operands, layout_of_arg
from ..engine.operand import Operand
from ..formula.symbol import untraceable
from ..kernels.cpu.product import PLAIN
from ..kernels.products import Product, as_matrix, with_bias
from ..kernels.program import Expr, Program
from ..kernels.spec import Output, Spec
from ..runtime.arrays import Backend, Launch, Layout
from ..runtime.checks import DTypeError, ShapeError, broadcast
from ..runtime.dtypes import float32, float64
from .autocast import autocast_state, narrowed
from .shape import Grads, reshape, unbroadcast

_BIASED = Program([Expr("load", value=0) + Expr("load", value=1)])


def autocasted(*tensors: Arg) -> Sequence[Arg]:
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
        if jobs := self._product(b).generated(self.epilogue(inputs, outputs), out.shape, a, b, bias, outputs):
            return jobs
        multiply = self._product(b).by_library(backend, a, b, out, bool(bias))
        return with_bias(backend, multiply, bias[0], out) if bias else multiply

    def _product(self, b: Layout) -> Product:
        return Product(self.transpose_a, self.transpose_b, self._takes_rows(b))

    def epilogue(self, inputs: Inputs, outputs: Inputs) -> Spec:
        """The kernel that makes the result from the float32 product, and from the bias if there is one."""
        (out,) = outputs
        program = _BIASED if inputs[2:] else PLAIN
        return Spec(program, out.shape, float32, (Output(out.shape, out.dtype, wide=True),))

    def prepare_with(
        self, spec: Spec, a: Layout, b: Layout, args: Sequence[Layout], outs: Sequence[Layout]
    ) -> Launch | None:
        """The launch of the product with an elementwise kernel after it, if they can be one job."""
        return self._product(b).generated(spec, self.infer(a, b).shape, a, b, args, outs)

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
            a, grad = reshape(a, as_matrix(a._layout.shape)), reshape(grad, as_matrix(grad._layout.shape))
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


def matmul(*operands: Arg) -> Arg:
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
