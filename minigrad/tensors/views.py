"""A tensor's elements in other shapes and orders."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Self, TypeVar

from ..formula.value import numpy_keywords
from ..ops.indexing import ALL, Diagonal, Slice
from ..ops.shape import Cat, Expand, Permute, Split, reshape, swap_axes
from ..ops.windows import Windows
from ..runtime.checks import Dims, ShapeError, axes_of, axis_of
from .storage import Sizes, Stored, sizes

_T = TypeVar("_T", bound=Stored)


def join(tensors: Sequence[_T], dim: int) -> _T:
    """`cat`, for tensors of one dtype."""
    return Cat(axis_of("cat", dim, tensors[0].ndim))(*tensors)


class Viewed(Stored):
    """The part of `Tensor` that rearranges."""

    __slots__ = ()

    def reshape(self, *listed: Sizes, shape: Sequence[int] | None = None) -> Self:
        """Give the elements another shape.

        Args:
            *shape: The new sizes, as separate integers or as one sequence. One may be -1, and is then inferred.

        Returns:
            A view of the same memory where the strides allow it, and otherwise a copy.

        Example:
            >>> mg.arange(6).reshape(2, -1)
            tensor([[0, 1, 2],
                    [3, 4, 5]])
        """
        return reshape(self, sizes(listed, shape))

    def view(self, *listed: Sizes, size: Sequence[int] | None = None) -> Self:
        """Like `reshape`, but it raises an error where that would copy."""
        return reshape(self, sizes(listed, size), must_view=True)

    def view_as(self, other: Viewed) -> Self:
        """A view in the shape of `other`."""
        return self.view(other.shape)

    def reshape_as(self, other: Viewed) -> Self:
        """`reshape` to the shape of `other`."""
        return self.reshape(other.shape)

    def ravel(self) -> Self:
        """All the elements as a contiguous vector."""
        return self.reshape(-1).contiguous()

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Self:
        """The axes from `start_dim` to `end_dim` merged into one."""
        start, stop = axis_of("flatten", start_dim, self.ndim), axis_of("flatten", end_dim, self.ndim) + 1
        if start >= stop:
            raise ShapeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
        shape = self._layout.shape
        return self.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Self:
        """The axis `dim` split into several."""
        axis = axis_of("unflatten", dim, self.ndim)
        if self.size(axis) and sizes.count(-1) == 1:  # another axis may be empty
            sizes = [self.size(axis) // (-math.prod(sizes) or 1) if n == -1 else n for n in sizes]
        return self.reshape(*self._layout.shape[:axis], *sizes, *self._layout.shape[axis + 1 :])

    @numpy_keywords
    def squeeze(self, dim: Dims = None) -> Self:
        """A view without the axes of length one, or without those among `dim`."""
        axes = () if dim in ((), []) else axes_of("squeeze", dim, self.ndim)
        return self.reshape([size for axis, size in enumerate(self._layout.shape) if size != 1 or axis not in axes])

    @numpy_keywords
    def unsqueeze(self, dim: int) -> Self:
        """A view with a new axis of length one."""
        axis = axis_of("unsqueeze", dim, self.ndim + 1)
        return self.reshape(*self._layout.shape[:axis], 1, *self._layout.shape[axis:])

    def permute(self, *listed: Sizes, dims: Sequence[int] | None = None) -> Self:
        """A view with the axes in the order `dims`."""
        axes = tuple([axis_of("permute", dim, self.ndim) for dim in sizes(listed, dims)])
        if sorted(axes) != list(range(self.ndim)):
            raise ShapeError(f"permute: dims {sizes(listed, dims)} do not permute the axes of shape {self.shape}")
        return Permute(axes)(self)

    def transpose(self, dim0: int, dim1: int) -> Self:
        """A view with two axes exchanged."""
        return swap_axes(self, dim0, dim1)

    swapaxes = swapdims = transpose

    def movedim(self, source: Sizes, destination: Sizes) -> Self:
        """A view with the axes `source` at the places `destination`, and the others in their order."""
        old, new = ([axis_of("movedim", dim, self.ndim) for dim in sizes([dims])] for dims in (source, destination))
        if not len(old) == len(new) == len(set(old)) == len(set(new)):
            raise ShapeError(f"movedim: {source} and {destination} must name equally many axes, each once")
        others = (axis for axis in range(self.ndim) if axis not in old)
        return self.permute([old[new.index(axis)] if axis in new else next(others) for axis in range(self.ndim)])

    moveaxis = movedim

    def t(self) -> Self:
        """The transpose of a tensor of at most two axes."""
        if self.ndim > 2:
            raise ShapeError(f"t: expected at most 2 dimensions, got shape {self.shape}; use transpose")
        return self.T

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Self:
        """A view with the last two axes exchanged."""
        return swap_axes(self)

    H, mH = T, mT  # the conjugate transposes of real matrices

    def expand(self, *listed: Sizes, size: Sequence[int] | None = None) -> Self:
        """A read-only view that repeats axes of length one. A size of -1 keeps an axis."""
        wanted = sizes(listed, size)
        own = (-1,) * (len(wanted) - self.ndim) + self._layout.shape
        full = tuple(old if new == -1 else new for old, new in zip(own, wanted))
        if len(own) != len(full) or any(new < 0 or abs(old) not in (1, new) for old, new in zip(own, full)):
            raise ShapeError(f"expand: cannot expand shape {self.shape} to {wanted}")
        return Expand(full)(self)

    def expand_as(self, other: Viewed) -> Self:
        """`expand` to the shape of `other`."""
        return self.expand(other.shape)

    def broadcast_to(self, size: Sequence[int]) -> Self:
        """`expand`."""
        return self.expand(size)

    def _sliced(self, axis: int, start: int | None, stop: int | None) -> Self:
        return Slice((ALL,) * axis + ((start, stop, None),))(self)

    def narrow(self, dim: int, start: int, length: int) -> Self:
        """A view of `length` entries along `dim`, from `start` on."""
        axis, size = axis_of("narrow", dim, self.ndim), self.size(dim)
        first = start + size if start < 0 else start
        if not self.ndim or not 0 <= first <= first + length <= size:
            raise IndexError(f"narrow: start {start} and length {length} do not fit size {size} of dim {dim}")
        return self._sliced(axis, operator.index(first), operator.index(first + length))

    def select(self, dim: int, index: int) -> Self:
        """A view of the entry `index` along `dim`."""
        return self.narrow(dim, index, 1).squeeze(dim)

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Self:
        """A view of a diagonal of two axes, as the last axis. A positive `offset` lies above the main one."""
        matrices = self.movedim((dim1, dim2), (-2, -1))
        corner = tuple((max(operator.index(n), 0), None, None) for n in (-offset, offset))
        return Diagonal()(Slice((ALL,) * (self.ndim - 2) + corner)(matrices))

    def unfold(self, dimension: int, size: int, step: int) -> Self:
        """A view of windows along an axis, `step` apart, with their elements on a new last axis."""
        if not self.ndim:
            return self.view(1).narrow(0, 0, size)
        return Windows((axis_of("unfold", dimension, self.ndim),), sizes([size]), sizes([step]), (1,))(self)

    def as_strided(self, size: Sequence[int], stride: Sequence[int], storage_offset: None = None) -> Self:
        """A view with these sizes and strides, within the memory of a tensor that has no gaps."""
        if storage_offset is not None:  # it would count from the start of the memory, which a view may not know
            raise NotImplementedError("as_strided: there is no storage_offset; use x.view(-1)[offset:].as_strided(...)")
        shape, steps, flat = sizes([size]), sizes([stride]), self.permute(self._layout.order)
        if not flat.is_contiguous():
            raise ShapeError(f"as_strided: the strides {self.stride()} have gaps or repeats; call .contiguous() first")
        span = 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, steps))
        if len(shape) != len(steps) or min((0, *shape, *steps)) < 0 or span > self.numel():
            raise ShapeError(f"as_strided: size {shape} and stride {steps} do not fit within shape {self.shape}")
        x, order = flat.view(-1).narrow(0, 0, span), sorted(range(len(shape)), key=lambda axis: -steps[axis])
        for axis in order if span else ():  # the longest stride first, which keeps the gradients on the way small
            x = Windows((0,), (shape[axis] if steps[axis] else 1,), (1,), (steps[axis] or 1,))(x)
        return x.squeeze(0).permute([*map(order.index, range(len(order)))]).expand(shape) if span else x.view(shape)

    @numpy_keywords
    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Self, ...]:
        """Views of pieces along `dim`: of one size and a remainder, or of the listed sizes."""
        if not isinstance(split_size, Sequence):
            if split_size < 1:
                raise ShapeError(f"split: the size must be positive, not {split_size}")
            total = self.size(dim)
            split_size = [min(split_size, total - start) for start in range(0, max(total, 1), split_size)]
        if not self.ndim or sum(split_size) != self.size(dim) or min(split_size, default=0) < 0:
            raise ShapeError(f"split: sizes {list(split_size)} do not add up to dim {dim} of shape {self.shape}")
        return Split(axis_of("split", dim, self.ndim), sizes([split_size]))(self)

    split_with_sizes = split

    @numpy_keywords
    def chunk(self, chunks: int, dim: int = 0) -> tuple[Self, ...]:
        """`split` into at most `chunks` pieces."""
        if chunks < 1:
            raise ShapeError(f"chunk: the number of chunks must be positive, not {chunks}")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    def tensor_split(self, indices_or_sections: Sizes | Viewed, dim: int = 0) -> tuple[Self, ...]:
        """Views of a number of nearly equal pieces along `dim`, or of those between the listed positions."""
        cuts = indices_or_sections.tolist() if isinstance(indices_or_sections, Viewed) else indices_or_sections
        if not self.ndim or not (isinstance(cuts, Sequence) or cuts > 0):
            raise ShapeError(f"tensor_split: cannot split shape {self.shape} by {cuts}")
        if not isinstance(cuts, Sequence):
            size, rest = divmod(self.size(dim), cuts)
            cuts = [piece * size + min(piece, rest) for piece in range(1, cuts)]
        axis = axis_of("tensor_split", dim, self.ndim)
        return tuple(self._sliced(axis, *bounds) for bounds in itertools.pairwise([None, *cuts, None]))

    @numpy_keywords
    def unbind(self, dim: int = 0) -> tuple[Self, ...]:
        """A view of each entry along `dim`."""
        return tuple(piece.squeeze(dim) for piece in self.split([1] * self.size(dim), dim))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("a 0-d tensor has no length; use .item()")
        return self._layout.shape[0]

    # Copies in another order

    def flip(self, *listed: Sizes, dims: Sequence[int] | None = None) -> Self:
        """A copy with the axes `dims` reversed."""
        axes = (dims := sizes(listed, dims)) and axes_of("flip", dims, self.ndim)
        return Slice(tuple((None, None, -1 if axis in axes else 1) for axis in range(self.ndim)))(self).clone()

    def flipud(self) -> Self:
        """`flip` along dim 0."""
        return self.flip(0)

    def fliplr(self) -> Self:
        """`flip` along dim 1."""
        return self.flip(1)

    def roll(self, shifts: Sizes, dims: Sizes | None = None) -> Self:
        """A copy shifted cyclically along `dims`. Without `dims`, the flattened tensor is shifted."""
        if dims is None or not sizes([dims]):
            return self.reshape(-1).roll(shifts, 0).view(self.shape)
        if len(sizes([shifts])) != len(sizes([dims])):
            raise ShapeError(f"roll: shifts {shifts} and dims {dims} must have the same length")
        x = self
        for shift, dim in zip(sizes([shifts]), sizes([dims])):
            cut = -shift % max(x.size(dim), 1)
            x = join(x.split([cut, x.size(dim) - cut], dim)[::-1], dim)
        return x

    def rot90(self, k: int = 1, dims: Sequence[int] = (0, 1)) -> Self:
        """A copy turned `k` times by a right angle, from the first of `dims` towards the second."""
        if len(axes_of("rot90", dims, self.ndim)) != 2:
            raise ShapeError(f"rot90: dims {dims} must be two axes of shape {self.shape}")
        x = self.transpose(*dims) if k % 2 else self
        return x.flip([(), dims[:1], dims, dims[1:]][k % 4])

    def repeat(self, *listed: Sizes, repeats: Sequence[int] | None = None) -> Self:
        """A copy tiled `repeats` times along each axis."""
        counts = sizes(listed, repeats)
        if len(counts) < self.ndim:
            raise ShapeError(f"repeat: {counts} has fewer entries than shape {self.shape}")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self._layout.shape))
        tiled = self.reshape([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
        return tiled.clone().reshape([count * size for count, size in pairs])

    def tile(self, *listed: Sizes, dims: Sequence[int] | None = None) -> Self:
        """Like `repeat`, but leading dimensions without a count are repeated once."""
        counts = sizes(listed, dims)
        return self.repeat((1,) * (self.ndim - len(counts)) + counts)
