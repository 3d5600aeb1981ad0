"""Attention with functions that modify and mask its scores.

It is the ordinary attention op with a formula inside, applied to one block of queries at a time and to the keys that
those may see. Backward goes through the same tiles, so nothing of the scores' size is kept.
"""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

from ..._types import UserFunction
from ...autograd.function import Function
from ...engine.guards.rules import UserObject
from ...engine.node import Arg
from ...ops.attention import Attention
from ...ops.checks import Refuse
from ...ops.shape import unbroadcast
from ...runtime.arrays import Shape
from ...runtime.checks import ShapeError
from ...runtime.devices import Device
from ...runtime.dtypes import compute_dtype, int16, int64
from ...tensors.creation import arange
from ...tensors.functions import cat
from ...tensors.tensor import Tensor
from ..functional.attention import prepared
from .tracing import trace

__all__ = ["BlockMask", "and_masks", "create_block_mask", "flex_attention", "or_masks"]
#: Stretches along the length, as (start, stop).
Runs = list[tuple[int, int]]
_STALE = "flex_attention: mask_mod, or a value that it reads, has changed since create_block_mask; call that again"


class BlockMask:
    """What `create_block_mask` returns: a mask function, and the blocks of scores that it does not hide entirely.

    It has the attributes `mask_mod`, `BLOCK_SIZE` and `shape`, which is (B, H, Q_LEN, KV_LEN).
    """

    def __init__(self, mask_mod: UserFunction, shape: Shape, BLOCK_SIZE: Shape) -> None:
        self.mask_mod, self.shape, self.BLOCK_SIZE = mask_mod, shape, BLOCK_SIZE
        #: For each block of queries, the blocks of keys that it sees in any example and head.
        self._seen: list[frozenset[int]] = []

    def __reduce__(self) -> tuple[object, ...]:
        return BlockMask, (self.mask_mod, self.shape, self.BLOCK_SIZE)  # a copy finds its blocks when it is first used

    def _find_blocks(self, device: Device) -> "BlockMask":
        b, h, queries, keys = indices = _indices(self.shape, device)
        (self._traced, tensors), (rows, columns) = trace(self.mask_mod, indices), self.BLOCK_SIZE
        self._tensors = [x.detach().clone() for x in tensors]
        masks = (self._traced.values([b, h, block, keys], self._tensors)[-1] for block in queries.split(rows))
        self._seen = [frozenset((x[None].flatten(0, -2).any(0).argwhere()[:, 0] // columns).tolist()) for x in masks]
        return self

    def to(self, device: Device) -> "BlockMask":
        """Return this mask itself, since it works on every device."""
        return self

    def _checked(self, shape: Shape, indices: Sequence[Tensor]) -> list[Tensor]:
        """The function's tensors, unless it might now hide other blocks of these scores than it did."""
        if not self._seen:
            self._find_blocks(indices[0].device)
        read = {2, 3, *(position for _, args in self._traced.steps for position in args)}
        if any(self.shape[axis] != size for axis, size in enumerate(shape) if axis in read):
            raise ShapeError(f"flex_attention: the block mask is for (B, H, Q_LEN, KV_LEN) = {self.shape}, not {shape}")
        (traced, tensors), copies = trace(self.mask_mod, indices), [x.to(indices[0].device) for x in self._tensors]
        if traced != self._traced or any(x.shape != y.shape for x, y in zip(tensors, copies)):
            raise RuntimeError(_STALE)
        for x, y in zip(tensors, copies):
            Refuse(RuntimeError, _STALE)((x != y) & ~(x.isnan() & y.isnan()))
        return copies


def _indices(shape: Shape, device: Device) -> list[Tensor]:
    """b, h, q_idx and kv_idx. Functions see int64; an int16 source lets a kernel compute with exact floats."""
    dtypes = int64, int64, *(int16 if size < 1 << 15 else int64 for size in shape[2:])
    return [arange(n, dtype=dtypes[i], device=device).view(n, *[1] * (3 - i)) for i, n in enumerate(shape)]


def create_block_mask(
    mask_mod: UserFunction,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Device = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> BlockMask:
    """Make a mask for `flex_attention`, which then skips the blocks of scores that are hidden entirely.

    Args:
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)` is True where a query may attend to a key.
        B: The batch size, or None if `mask_mod` ignores b.
        H: The number of heads, or None if `mask_mod` ignores h.
        Q_LEN: The number of queries.
        KV_LEN: The number of keys.
        device: Where to evaluate `mask_mod`.
        BLOCK_SIZE: The queries and keys in a block: one number for both, or a pair.

    Returns:
        A `BlockMask`.

    Example:
        >>> from minigrad.nn.attention.flex_attention import create_block_mask, flex_attention
        >>> causal = create_block_mask(lambda b, h, q_idx, kv_idx: q_idx >= kv_idx, None, None, 2, 2)
        >>> q = k = mg.zeros(1, 1, 2, 4)
        >>> v = mg.tensor([2.0, 4.0]).view(1, 1, 2, 1)
        >>> flex_attention(q, k, v, block_mask=causal).flatten()
        tensor([2., 3.])
    """
    shape = 1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN
    block = BLOCK_SIZE if isinstance(BLOCK_SIZE, Sequence) else (BLOCK_SIZE, BLOCK_SIZE)
    if min(shape) < 0 or min(block) < 1:
        raise ValueError(f"create_block_mask: expected sizes >= 0 and BLOCK_SIZE > 0, got {shape} and {BLOCK_SIZE}")
    return BlockMask(mask_mod, shape, block)._find_blocks(device)


def and_masks(*mask_mods: UserFunction) -> UserFunction:
    """The mask function that is true where all of these are."""
    return lambda *indices: functools.reduce(operator.and_, [each(*indices) for each in mask_mods], True)


def or_masks(*mask_mods: UserFunction) -> UserFunction:
    """The mask function that is true where any of these is."""
    return lambda *indices: functools.reduce(operator.or_, [each(*indices) for each in mask_mods], False)


def _tiles(mask: BlockMask | None, q: Tensor, keys: int) -> Iterator[tuple[Runs, Runs]]:
    """The queries and the keys of each tile. Neighbouring blocks of queries share one while it stays small."""
    rows, columns = mask.BLOCK_SIZE if mask else (128, keys)
    blocks = mask._seen if mask else [frozenset([0])] * max(-(-q.shape[3] // rows), 1)
    most, first, seen = q._backend.tile_size // max(math.prod(q.shape[:3]) * rows * columns, 1), 0, set[int]()
    for stop, block in enumerate(blocks, 1):
        seen |= block
        if stop == len(blocks) or (stop + 1 - first) * len(seen | blocks[stop]) > most:
            ends = sorted(i * columns for i in seen ^ {i + 1 for i in seen}) or [0, 0]
            yield [(first * rows, stop * rows)], list(zip(ends[::2], ends[1::2]))
            first, seen = stop, set()


def _taken(x: Tensor, runs: Runs, axis: int = 3) -> Tensor:
    return cat([x._sliced(axis, *run) for run in runs], axis) if runs[1:] else x._sliced(axis, *runs[0])


class _Call:
    """What one call's tiles share. Its q, k and v have the axes (batch, key heads, group, length, width)."""

    def __init__(self, q: Tensor, k: Tensor, score_mod: UserFunction, mask: BlockMask | None, scale: float) -> None:
        shape = len(q), math.prod(q.shape[1:3]), q.shape[3], k.shape[3]
        b, h, self.queries, self.keys = indices = _indices(shape, q.device)
        self.b, self.h = b.unsqueeze(-1), h.view(1, *q.shape[1:3], 1, 1)
        self.mask, self.mask_tensors = mask, mask._checked(shape, indices) if mask else []
        self.score, self.tensors = trace(score_mod, indices, compute_dtype(q.dtype))
        self.scale, self.op = scale, Attention(False, False, self.score.formula)

    def tiles(self, q: Tensor, k: Tensor, v: Tensor, *tensors: Tensor) -> Iterator[tuple[list[Arg], ...]]:
        """For each tile: the op's arguments, where it lies in q, k and v, and the score function's values."""
        for rows, columns in _tiles(self.mask, q, len(self.keys)):
            indices = self.b, self.h, _taken(self.queries, rows, 0), _taken(self.keys, columns, 0)
            shape, values = (*q.shape[:3], *map(len, indices[2:])), self.score.values(indices, tensors)
            mask = self.mask._traced.values(indices, self.mask_tensors)[-1] if self.mask else True
            operands, places = [values[i] for i, *_ in self.score.operands], [rows, columns, columns]
            operands = [x._wide().expand(shape) if isinstance(x, Tensor) else x for x in operands]
            yield [*map(_taken, (q, k, v), places), mask, self.scale, 0.0, 1.0, 0.0, 0.0, *operands], places, values


class FlexAttention(Function):
    """It takes the call, q, k and v, and so the score function's tensors at the numbers that they have as values."""

    @staticmethod
    def forward(ctx: UserObject, call: _Call, *inputs: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*inputs)
        return cat([call.op(*args) for args, _, _ in call.tiles(*inputs)], 3)

    @staticmethod
    def backward(ctx: UserObject, grad: Tensor) -> list[Tensor | None]:
        call, inputs = ctx.call, ctx.saved_tensors
        wanted = [(i, x) for i, x in enumerate(inputs, 1) if i < 4 or ctx.needs_input_grad[i]]
        totals: dict[int, Arg] = {i: grad.new_zeros(x.shape, dtype=compute_dtype(x.dtype)) for i, x in wanted}
        learned = [table >= 4 and table in totals for _, table, *_ in call.score.operands]
        for args, places, values in call.tiles(*inputs):
            needs = (False,) * (first := len(args) - len(learned)) + tuple(learned)
            grads = call.op.vjp(_taken(grad, places[0]), dict(enumerate(args)), needs, (args[0]._layout,))
            for total, runs, part in zip(totals.values(), places, grads):
                views = [total._sliced(3, *run) for run in runs]
                for view, piece in zip(views, part.split([x.shape[3] for x in views], 3) if runs[1:] else [part]):
                    view.add_(piece)
            for (operand, table, *at), part in zip(call.score.operands, grads[first:]):
                if part is not None:
                    totals[table].index_put_([values[i] for i in at], unbroadcast(part, values[operand].shape), True)
        return list(map(totals.get, range(len(inputs) + 1)))


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: UserFunction | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention whose scores pass through a function of yours, in memory that is linear in the length.

    Args:
        query: Shape (batch, heads, L, E).
        key: Shape (batch, heads, S, E).
        value: Shape (batch, heads, S, Ev).
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)` returns the replacement for each scaled score. It may use
            elementwise maths and index captured tensors, which get their gradients.
        block_mask: A mask from `create_block_mask`.
        scale: By default 1 / √E.
        enable_gqa: Allow fewer key and value heads, each shared by a group of query heads.

    Returns:
        A tensor of shape (batch, heads, L, Ev). A query that may attend to no key gets zeros.

    Example:
        >>> from minigrad.nn.attention.flex_attention import flex_attention
        >>> slopes = mg.tensor([0.5, 0.25])
        >>> def alibi(score, b, h, q_idx, kv_idx):
        ...     return score - slopes[h] * (q_idx - kv_idx).abs()
        >>> q = k = v = mg.randn(1, 2, 5, 4)
        >>> flex_attention(q, k, v, alibi).shape
        (1, 2, 5, 4)
    """
    if not isinstance(block_mask, BlockMask | None):
        raise TypeError(f"flex_attention: block_mask must come from create_block_mask, not be a {type(block_mask)}")
    shapes = f"query {query.shape}, key {key.shape} and value {value.shape}"
    if not query.ndim == key.ndim == value.ndim == 4 or key.shape[1:] != (*value.shape[1:3], query.shape[3]):
        raise ShapeError(f"flex_attention: {shapes} do not fit (batch, heads, length, width)")
    heads, group = key.shape[1], query.shape[1] // key.shape[1] if enable_gqa and key.shape[1] else 1
    if query.shape[1] != heads * group:
        raise ShapeError(f"flex_attention: the heads of {shapes} must be equal, or with enable_gqa form groups")
    grouped = query.unflatten(1, (heads, group)), key.unsqueeze(2), value.unsqueeze(2)
    (q, k, v), scale = prepared("flex_attention", *grouped, False, scale)
    call = _Call(q, k, score_mod or (lambda score, *_: score), block_mask, scale)
    return FlexAttention.apply(call, q, k, v, *call.tensors).flatten(1, 2)
