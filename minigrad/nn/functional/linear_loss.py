"""A linear layer and the cross-entropy after it, a chunk of rows at a time."""

import math
from dataclasses import dataclass

from ...autograd.vjp import vjp
from ...engine.node import Kept, Needs
from ...engine.op import Inputs, Op
from ...kernels.copies import copier
from ...ops.matmul import LINEAR, Matmul, autocasted, check_same_dtype
from ...runtime.arrays import Backend, Launch, Layout, Shape
from ...runtime.checks import ShapeError
from ...runtime.dtypes import DType
from ...runtime.jobs import sequence
from ...tensors.grad_mode import no_grad
from ...tensors.storage import check_tensors
from ...tensors.tensor import Tensor
from ...tensors.views import join
from .losses import _classes_last, _label_weights, _reduce, cross_entropy

_FEWEST_ROWS = 256  # of a chunk, since each reads the whole weight


@dataclass(frozen=True)
class LinearCrossEntropyOptions:
    """`batch_chunk_size` is how many rows of logits `linear_cross_entropy` holds. PyTorch's others have no effect."""

    allow_retain_graph: bool = False
    batch_chunk_size: int | None = None
    chunking_method: str | None = "auto"
    acc_policy: str = "auto"
    acc_dtype: DType | None = None


class LinearCrossEntropy(Op):
    """Puts losses that were computed off the tape on it. Backward computes each chunk's logits again.

    It takes the losses, the input, the target, the class weights or a number for none, the weight and any bias.
    """

    rows: int  # of a chunk
    classes: Shape
    ignored: int
    smoothing: float

    def losses(self, logits: Tensor, target: Tensor, weight: Tensor | float) -> Tensor:
        """The unreduced loss of a chunk, in at least float32."""
        args = logits._wide().unflatten(1, self.classes), target, weight if isinstance(weight, Tensor) else None
        return cross_entropy(*args, ignore_index=self.ignored, reduction="none", label_smoothing=self.smoothing)

    def infer(self, losses: Layout, *rest: Layout) -> Layout:
        return losses.like()

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return sequence([(copier(backend, inputs[0], *outputs), (0, len(inputs)))])

    def keeps(self, needs: Needs, inputs: Inputs) -> range:
        return range(1, len(inputs))

    def vjp(self, grad: Tensor, kept: Kept, needs: Needs, inputs: Inputs) -> list[Tensor | None]:
        (x, target, weight, w, *bias), needs = kept.values(), needs[1:]
        dw, block = grad.new_zeros(w.shape if needs[3] else ()), len(w) // 8 + 1

        def chunk(xs: Tensor, ts: Tensor, upstream: Tensor) -> tuple[Tensor | None, ...]:
            args = dict(enumerate([LINEAR(xs, w, *bias), ts, weight]))
            # Under `vmap` each example needs its own gradient, even of logits that all share.
            varied = {i: args[i]._batched_like(upstream) for i in args if i == 0 or needs[i]}
            (found,) = vjp(lambda given: self.losses(*(args | given).values()), varied)[1](upstream)
            for start in range(0, len(w) * needs[3], block):  # in blocks, to hold no second array of the weight's size
                dw[start : start + block].add_(Matmul(transpose_a=True)(found[0][:, start : start + block], xs))
            db = [found[0].sum(0, dtype=dw.dtype) if need else None for need in needs[4:]]
            return Matmul()(found[0], w) if needs[0] else None, found.get(1), found.get(2), *db

        parts = zip(*map(chunk, *(each.split(self.rows) for each in (x, target, grad))))
        grads = [None if p[0] is None else join(p, 0) if i < 2 else sum(p[1:], p[0]) for i, p in enumerate(parts)]
        grads = [None, *grads[:3], dw if needs[3] else None, *grads[3:]]
        return [None if each is None else each.to(like.dtype) for each, like in zip(grads, inputs)]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: LinearCrossEntropyOptions | None = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, holding only some rows of logits at a time.

    `input` is (rows, features) or (features,). `linear_weight` is (classes, features), or (classes, *size, features)
    for a target of (rows, *size).
    """
    op, biases = "linear_cross_entropy", {} if linear_bias is None else {"linear_bias": linear_bias}
    check_tensors(op, input=input, linear_weight=linear_weight, target=target, **biases)
    shape, classes = linear_weight.shape, linear_weight.shape[:-1]
    if input.ndim > 2 or not classes or input.shape[-1:] != shape[-1:] or (classes[1:] and input.ndim == 1):
        raise ShapeError(f"{op}: input of shape {input.shape} is no (rows, features) for a linear_weight of {shape}")
    if linear_bias is not None and linear_bias.shape != classes:
        raise ShapeError(f"{op}: linear_bias of shape {linear_bias.shape} does not fit a linear_weight of {shape}")
    x, w, *bias = autocasted(input, linear_weight, *biases.values())
    check_same_dtype(op, x, w, *bias)
    logits = x.new_zeros(()).expand(*x.shape[:-1], *classes)  # only its shape and dtype are read
    scores, ignored, count = _classes_last(op, logits, weight), -100 if ignore_index is None else ignore_index, None
    if not (target.is_floating_point() and target.shape == logits.shape):
        count = _label_weights(op, scores, target, weight, ignored).sum()
    elif ignore_index is not None:
        raise ValueError(f"{op}: ignore_index cannot be given for a target of probabilities")
    rows = None if options is None else options.batch_chunk_size
    if rows is None:
        rows = max(x._backend.tile_size // max(math.prod(classes), 1), _FEWEST_ROWS)
    elif rows < 1:
        raise ValueError(f"{op}: batch_chunk_size must be positive, not {rows}")
    x, target = (x, target) if x.ndim == 2 else (x[None], target[None])
    layer = [w.flatten(0, -2), *(b.flatten() for b in bias)] if classes[1:] else [w, *bias]
    node, factor = LinearCrossEntropy(rows, classes, ignored, label_smoothing), 1.0 if weight is None else weight
    with no_grad():
        chunks = [node.losses(LINEAR(xs, *layer), ts, factor) for xs, ts in zip(x.split(rows), target.split(rows))]
    each = node(join(chunks, 0), x, target, factor, *layer)
    return _reduce(op, each.view(scores.shape[:-1]), reduction, x, count=count)
