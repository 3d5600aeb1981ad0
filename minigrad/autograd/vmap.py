"""`vmap`: a function of one example as a function of a batch."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from ..engine.mode import mode
from ..engine.op import described
from ..engine.operand import Origin
from ..engine.random import get_rng_state, set_rng_state
from ..engine.trees import Tree, leaves, matched, rebuilt
from ..ops.batching.batched import Level, enter, leave
from ..runtime.checks import ShapeError, axis_of
from ..tensors.functions import cat
from ..tensors.tensor import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")
_numbers = itertools.count()


def vmap(
    func: Callable[_P, _R],
    in_dims: Tree = 0,
    out_dims: Tree = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[_P, _R]:
    """Turn a function of one example into a function of a batch, without a Python loop.

    Args:
        func: It takes and returns tensors, or tuples, lists and dicts of them. It cannot read a batched tensor's values
            in Python, as `if` and `.item()` do.
        in_dims: The batch dimension of the arguments: one for all, or nested as the arguments are. None marks an
            argument that all examples share.
        out_dims: Where the batch dimension goes in the results: one for all, or nested as the results are.
        randomness: What random ops do: raise an "error", or draw "different" or the "same" numbers for each example.
        chunk_size: Process only this many examples at a time, to save memory.

    Returns:
        The batched function.

    Example:
        >>> rows, weights = mg.tensor([[1.0, 2.0], [3.0, 4.0]]), mg.tensor([10.0, 1.0])
        >>> mg.vmap(mg.dot, in_dims=(0, None))(rows, weights)
        tensor([12., 34.])
    """
    if randomness not in ("error", "different", "same"):
        raise ValueError(f"vmap: randomness must be 'error', 'different' or 'same', not {randomness!r}")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap: chunk_size must be positive or None, not {chunk_size}")

    @functools.wraps(func, updated=())
    def mapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        given, dims = leaves(args), matched("vmap: in_dims", in_dims, args)
        batches = {index: _batch_first(x, dim) for index, (x, dim) in enumerate(zip(given, dims)) if dim is not None}
        sizes = sorted({len(x) for x in batches.values()})
        if len(sizes) != 1 or not sizes[0]:
            raise ShapeError(f"vmap: the mapped axes must have one length above zero, but have {sizes or 'none'}")
        (size,), chunks = sizes, []
        step = min(chunk_size or size, size)
        state = get_rng_state() if randomness == "same" else None
        for start in range(0, size, step):
            if state is not None:
                set_rng_state(state)
            level = Level(next(_numbers), min(step, size - start), randomness)
            examples = {
                i: _guarded(enter(x if step == size else x[start : start + step], level, is_argument=True), x)
                for i, x in batches.items()
            }
            mode.levels += (level,)
            try:
                result = func(*rebuilt(args, [examples.get(i, x) for i, x in enumerate(given)]), **kwargs)
            finally:
                mode.levels = mode.levels[:-1]
            places = matched("vmap: out_dims", _single(out_dims, result), result)
            chunks.append([_whole(y, dim, level) for y, dim in zip(leaves(result), places)])
        results = [
            parts[0] if dim is None else _batch_at(cat(parts) if step < size else parts[0], dim)
            for dim, *parts in zip(places, *chunks)
        ]
        return rebuilt(result, _guard_aliases(results, given))

    return mapped


def _single(out_dims: Tree, result: Tree) -> Tree:
    return (
        out_dims[0] if isinstance(result, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1 else out_dims
    )


def _batch_first(x: Tree, dim: int) -> Tensor:
    if not isinstance(x, Tensor) or not x.ndim:
        what = "a 0-d tensor" if isinstance(x, Tensor) else described(x)
        raise ValueError(f"vmap: cannot map over {what}; give None as its in_dims")
    axis = axis_of("vmap (in_dims)", dim, x.ndim)
    return x.permute(axis, *range(axis), *range(axis + 1, x.ndim)) if axis else x


def _batch_at(y: Tensor, dim: int) -> Tensor:
    axis = axis_of("vmap (out_dims)", dim, y.ndim)
    return y.permute(*range(1, axis + 1), 0, *range(axis + 1, y.ndim)) if axis else y


def _whole(y: Tree, dim: int | None, level: Level) -> Tree:
    if dim is not None and isinstance(y, Tensor):
        return leave(y, level)
    if dim is not None:
        raise ValueError(f"vmap: the function must return tensors, not {described(y)}; give None as its out_dims")
    if isinstance(y, Tensor) and y._layout.batched and level in y._array.strides:
        raise ValueError("vmap: out_dims is None for a result that differs between the examples")
    return y


def _guarded(view: Tensor, base: Tensor) -> Tensor:
    """The tape cannot carry an edit between an example and its batch, so one that backward must follow raises."""
    view._origin = Origin(base, None, base._memory.history)
    return view


def _guard_aliases(results: Sequence[Tree], given: Sequence[Tree]) -> Sequence[Tree]:
    owners = {x._memory: x for x in (*results[::-1], *given) if isinstance(x, Tensor)}
    for y in results:
        if (
            isinstance(y, Tensor)
            and owners[y._memory] is not y
            and y._layout.writeable
            and not any(y is x for x in given)
        ):
            _guarded(y, owners[y._memory])
    return results
