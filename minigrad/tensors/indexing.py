"""Reading and writing a tensor by index."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, overload

import numpy as np

from .._types import Index
from ..engine.operand import Operand
from ..formula.value import Other, is_one, numpy_keywords
from ..ops import indexing
from ..ops.gathers import AddInto, Put, Take
from ..ops.indexing import Slice
from ..ops.inplace import edit
from ..runtime import dtypes
from ..runtime.checks import DTypeError, ShapeError, axis_of, broadcast, storable
from .storage import check_tensors, from_data
from .views import Viewed, join

_P = ParamSpec("_P")
_T = TypeVar("_T", bound=Viewed)


def _on_a_copy(method: Callable[Concatenate[Any, _P], Any]) -> Callable[Concatenate[_T, _P], _T]:
    @functools.wraps(method)
    def twin(self: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        given = [each for x in (*args, *kwargs.values()) for each in (x if isinstance(x, list | tuple) else [x])]
        return method(self._batched_like(*given).clone(), *args, **kwargs)

    twin.__name__, twin.__qualname__ = method.__name__[:-1], method.__qualname__[:-1]
    twin.__doc__ = f"{method.__doc__} The result is a copy."
    return twin


def _mask(op: str, mask: _T) -> _T:
    check_tensors(op, mask=mask)
    if mask.dtype != dtypes.bool_:
        raise DTypeError(f"{op}: the mask must be bool, not {mask.dtype}")
    return mask


class Indexed(Viewed):
    """The part of `Tensor` that picks elements."""

    __slots__ = ()

    def _parse(self, key: Index) -> tuple[Self, dict[int, Operand]]:
        """The view that a key's basic part selects, and the index tensors for its axes."""
        parts = []
        for part in key if isinstance(key, tuple) else (key,):
            if isinstance(part, (list, tuple, range, np.ndarray, bool)):
                part = from_data(part, None if np.size(part) else dtypes.int64, None)
            # One integer is read as a Python number, so it may stay where it is.
            moves = isinstance(part, Indexed) and not part.is_cuda and (part.ndim or part.dtype == dtypes.bool_)
            parts.append(part.to(self.device) if moves else part)
        basic, indices = indexing.parse_key(parts, self._layout.shape)
        return self if indices and all(part == indexing.ALL for part in basic) else Slice(basic)(self), indices

    def __getitem__(self, key: Index) -> Self:
        view, indices = self._parse(key)
        return Take(tuple(indices))(view, *indices.values()) if indices else view

    def __setitem__(self, key: Index, value: Any) -> None:
        is_number = isinstance(value, int | float | np.generic)
        if is_number and isinstance(key, Indexed) and key.dtype == dtypes.bool_ and key.shape == self.shape:
            self.copy_(self.masked_fill(key.to(self.device), value))  # no count of the mask, so no wait for a GPU
            return
        # One integer on a GPU would have to be read for a view, which an assignment can do without.
        is_unread = isinstance(key, Indexed) and key.is_cuda and not key.ndim and key.dtype in dtypes.INTEGERS
        view, indices = (self, {0: key}) if is_unread and self.is_cuda and self.ndim else self._parse(key)
        if not isinstance(value, Indexed):
            value = storable("assignment", value, self.dtype)
            value = value if is_number and not indices else self.new_tensor(value)
        if indices:
            edit(view, Put(tuple(indices)), value.to(self), *indices.values())
        elif is_number or any(size != 1 for size in value.shape[: max(value.ndim - view.ndim, 0)]):
            view.copy_(value)
        else:
            view.copy_(value if value.ndim <= view.ndim else value.reshape(value.shape[value.ndim - view.ndim :]))

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    # Reading

    @numpy_keywords
    def gather(self, dim: int, index: Indexed) -> Self:
        """The elements that `index` picks along `dim`, in the shape of `index`."""
        check_tensors("gather", index=index)
        return self._gather("gather", dim, index)

    def _gather(self, caller: str, dim: int, index: Indexed) -> Self:
        if not index.numel():
            return self.reshape(-1)[:0].reshape(index.shape).clone()
        if not self.ndim or (self.ndim == 1 and not index.ndim):
            return self.reshape(-1)._gather(caller, dim, index.reshape(index.shape or (1,))).reshape(index.shape)
        grids = indexing.along_axis("gather", self.shape, axis_of("gather", dim, self.ndim), index)
        return Take(tuple(range(self.ndim)), caller)(self, *grids)

    def take_along_dim(self, indices: Indexed, dim: int | None = None) -> Self:
        """`gather` with broadcasting, or from the flattened tensor."""
        check_tensors("take_along_dim", indices=indices)
        if dim is None:
            return self.take(indices.flatten())
        if indices.ndim != self.ndim:
            raise ShapeError(f"take_along_dim: indices of shape {indices.shape} do not fit shape {self.shape}")
        axis = axis_of("take_along_dim", dim, self.ndim)
        grids = [indices if each == axis else indexing.positions_along(self, each) for each in range(self.ndim)]
        return self[tuple(grids)] if grids else self.take(indices)

    def take(self, index: Indexed) -> Self:
        """The elements at these positions of the flattened tensor."""
        check_tensors("take", index=index)
        return Take((0,))(self.reshape(-1), index)

    def masked_select(self, mask: Indexed) -> Self:
        """The vector of the elements where `mask` is true."""
        shape = broadcast("masked_select", self.shape, _mask("masked_select", mask).shape)
        return self.expand(shape)[mask.expand(shape)]

    @overload
    def nonzero(self, *, as_tuple: Literal[False] = False) -> Self: ...
    @overload
    def nonzero(self, *, as_tuple: Literal[True]) -> tuple[Self, ...]: ...
    def nonzero(self, *, as_tuple: bool = False) -> Self | tuple[Self, ...]:
        """The positions of the elements that are not zero: a row for each, or a vector for each axis."""
        positions = indexing.nonzero(self.bool())
        return positions if as_tuple else join([x.unsqueeze(1) for x in positions], 1)[:, : self.ndim]

    def argwhere(self) -> Self:
        """`nonzero`."""
        return self.nonzero()

    def index_select(self, dim: int, index: Indexed) -> Self:
        """The entries along `dim` that the vector `index` lists."""
        check_tensors("index_select", index=index)
        if not self.ndim:
            return self.reshape(1).index_select(dim, index).reshape(())
        return Take((axis_of("index_select", dim, self.ndim),), "index_select")(self, index.flatten())

    # Writing. Each edit has a twin that works on a copy.

    def _write(self, op: Put, values: Indexed, *indices: Operand) -> Self:
        edit(self if self.ndim else self.view(1), op, values.to(self), *indices)
        return self

    def _scatter(self, put: type[Put], dim: int, index: Indexed, src: Any) -> Self:
        check_tensors("scatter", index=index)
        shape, places = self.shape or (1,), index if index.ndim or self.ndim > 1 else index.reshape(1)
        if not index.numel():
            return self
        grids = indexing.along_axis("scatter", shape, axis_of("scatter", dim, self.ndim), places)
        values = (
            src.reshape(src.shape or (1,)) if isinstance(src, Indexed) else self.new_full((), src).expand_as(places)
        )
        if values.ndim != places.ndim or any(map(operator.lt, values.shape, places.shape)):
            raise ShapeError(f"scatter: src of shape {values.shape} does not cover an index of shape {index.shape}")
        return self._write(put(tuple(range(len(shape))), "scatter"), values[tuple(map(slice, places.shape))], *grids)

    def scatter_(
        self, dim: int, index: Indexed, src: object = None, *, value: float | None = None, reduce: str | None = None
    ) -> Self:
        """Write `src`, a tensor or a number, at the places that `gather` would read; or with `reduce`, "add" it."""
        if reduce not in (None, "add") or (src is None) == (value is None):
            raise ValueError(f"scatter: give one of src and value, and as reduce None or 'add' (not {reduce!r})")
        return self._scatter(AddInto if reduce else Put, dim, index, value if src is None else src)

    def scatter_add_(self, dim: int, index: Indexed, src: Indexed) -> Self:
        """Add `src` at the positions that `gather` would read. Repeated indices accumulate."""
        return self._scatter(AddInto, dim, index, src)

    def _write_entries(self, op: str, put: type[Put], dim: int, index: Indexed, source: Indexed) -> Self:
        check_tensors(op, index=index, source=source)
        axis = axis_of(op, dim, self.ndim)
        wanted = (*self.shape[:axis], index.numel(), *self.shape[axis + 1 :])
        if index.ndim > 1 or (source.shape or (1,)) != wanted:
            raise ShapeError(f"{op}: expected a vector as index and a source of shape {wanted}, got {source.shape}")
        return self._write(put((axis,), op), source, index.flatten())

    def index_add_(self, dim: int, index: Indexed, source: Indexed, *, alpha: float = 1) -> Self:
        """Add `alpha · source` to the slices along `dim` that `index` lists. Repeated indices accumulate."""
        return self._write_entries("index_add", AddInto, dim, index, source if is_one(alpha) else source * alpha)

    def index_copy_(self, dim: int, index: Indexed, source: Indexed) -> Self:
        """Write `source` to the entries along `dim` that `index` lists."""
        return self._write_entries("index_copy", Put, dim, index, source)

    def index_fill_(self, dim: int, index: Indexed, value: Other) -> Self:
        """Fill the entries along `dim` that `index` lists."""
        check_tensors("index_fill", index=index)
        listed = self.new_zeros(self.size(dim), dtype=dtypes.bool_).index_put([index], index.new_ones((), dtype=bool))
        return self.copy_(self.masked_fill(listed.view(self.shape[dim:][:1] + (1,) * len(self.shape[dim:][1:])), value))

    def index_put_(self, indices: Sequence[Indexed], values: Indexed, accumulate: bool = False) -> Self:
        """`self[indices] = values`; or `+=`, which counts a repeated index every time."""
        view, found = self._parse(tuple(indices))
        if found:
            view._write((AddInto if accumulate else Put)(tuple(found)), values, *found.values())
        else:
            view.copy_(view + values if accumulate else values)
        return self

    def masked_scatter_(self, mask: Indexed, source: Indexed) -> Self:
        """Write the elements of `source`, in their order, where `mask` is true."""
        places = _mask("masked_scatter", mask).expand(self.shape or (1,)).nonzero(as_tuple=True)
        if source.numel() < len(places[0]):
            raise ShapeError(f"masked_scatter: {source.numel()} elements are too few for {len(places[0])} places")
        return self._write(Put(tuple(range(len(places)))), source.flatten()[: len(places[0])], *places)

    scatter, scatter_add = _on_a_copy(scatter_), _on_a_copy(scatter_add_)
    index_add, index_copy, index_fill = _on_a_copy(index_add_), _on_a_copy(index_copy_), _on_a_copy(index_fill_)
    index_put, masked_scatter = _on_a_copy(index_put_), _on_a_copy(masked_scatter_)

    # Diagonals

    def fill_diagonal_(self, fill_value: float) -> Self:
        """Fill the main diagonal of a matrix."""
        if self.ndim != 2:
            raise ShapeError(f"fill_diagonal_: expected a matrix, got shape {self.shape}")
        self.diagonal().fill_(fill_value)
        return self

    def diag_embed(self, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Self:
        """Square matrices of zeros, with the last axis on a diagonal."""
        size = self.size(-1) + abs(offset)
        matrices = self.new_zeros(*self.shape[:-1], size, size)
        matrices.diagonal(offset, -2, -1).copy_(self)
        return matrices.movedim((-2, -1), (dim1, dim2)).contiguous()

    def diag(self, diagonal: int = 0) -> Self:
        """The matrix with this vector on a diagonal, or a copy of that diagonal of this matrix."""
        if self.ndim not in (1, 2):
            raise ShapeError(f"diag: expected a vector or a matrix, got shape {self.shape}")
        return self.diag_embed(diagonal) if self.ndim == 1 else self.diagonal(diagonal).clone()

    def tril(self, diagonal: int = 0) -> Self:
        """Zeros above a diagonal of the last two axes."""
        return self.masked_fill(self._beyond("tril", diagonal), False)

    def triu(self, diagonal: int = 0) -> Self:
        """Zeros below a diagonal of the last two axes."""
        return self.masked_fill(~self._beyond("triu", diagonal - 1), False)

    def _beyond(self, op: str, diagonal: int) -> Operand:
        if self.ndim < 2:
            raise ShapeError(f"{op}: expected at least 2 dimensions, got shape {self.shape}")
        self._refuse_in_formula(op)
        return indexing.positions_along(self, -1) > indexing.positions_along(self, -2) + diagonal
