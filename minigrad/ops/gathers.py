"""Reading and writing at the places that integer tensors name."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..engine.node import Kept, Needs
from ..engine.op import Inputs, Op
from ..engine.operand import Operand
from ..formula.value import where
from ..kernels.cuda import indexing as cuda_indexing
from ..runtime.arrays import Array, Backend, Launch, Layout, Shape
from ..runtime.checks import InplaceError, ShapeError, broadcast
from ..runtime.cuda import CudaBackend
from ..runtime.dtypes import FLOATS, INTEGERS, compute_dtype, float32, int64
from ..runtime.host import HOST
from ..runtime.jobs import Dispatch, sequence
from .checks import Refuse
from .shape import Expand, Full, Grads, clearer, copier, reshape, through_copies, unbroadcast

_LONG_ROW = 512  # from here on, a call for each row is quicker than an index for each element


class _Indexed(Op):
    """An op whose last arguments are integer tensors, one for each of `axes`."""

    axes: tuple[int, ...]
    caller: str = "index"  # only plain indexing counts from the back

    @property
    def name(self) -> str:
        return self.caller

    def selected(self, shape: Shape, indices: Sequence[Layout]) -> Shape:
        """The shape that the indices select: theirs, in the place of their axes if those are neighbours."""
        for index in indices:
            if index.dtype not in INTEGERS:
                raise IndexError(f"{self.name}: indices must be integers, not {index.dtype}")
        others = tuple(size for axis, size in enumerate(shape) if axis not in self.axes)
        return others[: self.place] + broadcast(self.name, *(index.shape for index in indices)) + others[self.place :]

    @property
    def place(self) -> int:
        """Where the indices' own axes start in what they select."""
        return self.axes[0] if self.axes[-1] - self.axes[0] == len(self.axes) - 1 else 0

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        if isinstance(backend, CudaBackend):
            return self.on_gpu(backend, inputs, *outputs)
        return super().prepare(backend, inputs, outputs)

    def on_gpu(self, backend: CudaBackend, inputs: Inputs, out: Layout) -> Launch:
        """What `run` does on the CPU."""
        raise NotImplementedError

    def indices(self, inputs: Inputs) -> range:
        """The positions of the indices."""
        return range(len(inputs) - len(self.axes), len(inputs))

    def bounds(self, shape: Shape) -> list[tuple[int, int]]:
        """For each index, the least that it may hold and the first that is too large."""
        return [(-shape[axis] if self.caller == "index" else 0, shape[axis]) for axis in self.axes]

    def checks(self, backend: CudaBackend, inputs: Inputs) -> list[Dispatch]:
        """The steps that check the indices against the first argument."""
        pairs = zip(self.indices(inputs), self.bounds(inputs[0].shape))
        return [(cuda_indexing.check_range(backend, self.name, inputs[at], *bounds), [at]) for at, bounds in pairs]

    def moves(self, backend: CudaBackend, how: str, layouts: Inputs, x: int, values: int) -> Dispatch:
        """The step that takes, puts or adds between the arrays at two positions of the arguments and the result."""
        at = self.indices(layouts[:-1])
        indices = dict(zip(self.axes, layouts[at.start :]))
        shape = self.selected(layouts[x].shape, [*indices.values()])
        launch = cuda_indexing.move(backend, how, layouts[x], layouts[values], indices, shape, self.place)
        return launch, [x, values, *at]

    def adds(self, backend: CudaBackend, inputs: Inputs, out: Layout, starts_from_x: bool) -> Launch:
        """Add the values to x or to zeros, in a dtype that has atomic sums. Halves are rounded once."""
        wide, result = compute_dtype(out.dtype) if out.dtype in FLOATS else int64, len(inputs)
        total = out if wide == out.dtype else out.like(dtype=wide)
        if not starts_from_x:
            start: Dispatch = clearer(backend, total), [result]
        else:
            start = (cuda_indexing.copy_unless_same if total is out else copier)(backend, inputs[0], total), [0, result]
        launch = sequence([start, self.moves(backend, "add", (*inputs, total), result, int(starts_from_x))])
        return through_copies(backend, launch, (*inputs, out), (*inputs, total), (), [result])

    def key(self, indices: Sequence[Array]) -> tuple[Any, ...]:
        by_axis = dict(zip(self.axes, indices))
        return tuple(by_axis.get(axis, slice(None)) for axis in range(max(self.axes) + 1))

    def located(self, x: Array, indices: Sequence[Array]) -> tuple[Array, tuple[Any, ...]]:
        """An array over the memory of x, and the key for it. NumPy follows one flat index sooner than several."""
        if not (1 < len(indices) == x.ndim and x.flags.c_contiguous and x.size):
            return x, self.key(indices)
        flat: Array = 0
        for size, index in zip(x.shape, indices):
            flat = flat * size + (index if index.min(initial=0) >= 0 else index.astype(int64) % size).astype(
                int64, copy=False
            )
        return x.reshape(-1), (flat,)

    def check(self, x: Array, indices: Sequence[Array]) -> None:
        for index, bounds in zip(indices, self.bounds(x.shape)):
            HOST.check_range(self.name, index, *bounds)

    def add(self, out: Array, start: Array, values: Array, indices: Sequence[Array]) -> None:
        """Store `start` with the values added at the indices. Halves are rounded once."""
        wide = compute_dtype(out.dtype)
        total = out if wide == out.dtype and out.flags.c_contiguous else HOST.allocator(out.shape, wide)()
        if total is not start:
            total[...] = start
        values = values.astype(wide, copy=False)
        if self.axes == (0,) and math.prod(out.shape[1:]) >= _LONG_ROW:
            with np.errstate(all="ignore"):
                for index, row in zip(indices[0].ravel().tolist(), values.reshape(-1, *out.shape[1:])):
                    np.add(target := total[index], row, out=target)
        else:
            HOST.add_at(*self.located(total, indices), values)
        if total is not out:
            HOST.store(out, total)

    def can_raise(self, inputs: Inputs) -> bool:
        return not isinstance(self, AddAt)

    def keeps(self, needs: Needs, inputs: Inputs) -> Sequence[int]:
        return range(len(needs) - len(self.axes), len(needs))


class Take(_Indexed):
    """`x[indices]`. What is read at the index `padding` of the first axis gets no gradient."""

    padding: int | None = None

    def infer(self, x: Layout, *indices: Layout) -> Layout:
        return x.like(self.selected(x.shape, indices))

    def run(self, backend: Backend, out: Array, x: Array, *indices: Array) -> None:
        self.check(x, indices)
        x, key = self.located(x, indices)
        out[...] = x[key]

    def on_gpu(self, backend: CudaBackend, inputs: Inputs, out: Layout) -> Launch:
        return sequence([*self.checks(backend, inputs), self.moves(backend, "take", (*inputs, out), 0, len(inputs))])

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        if self.padding is not None:
            grad = where(reshape(kept[1], (*kept[1].shape, 1)) == self.padding, 0, grad)
        return [AddAt(self.axes, "add_at", inputs[0].shape)(grad, *kept.values()), *[None] * len(kept)]


class AddAt(_Indexed):
    """Zeros of `shape`, with the operand added at the indices, repeated ones every time."""

    shape: Shape = ()

    def infer(self, values: Layout, *indices: Layout) -> Layout:
        return values.like(self.shape)

    def run(self, backend: Backend, out: Array, values: Array, *indices: Array) -> None:
        self.add(out, 0, values, indices)

    def on_gpu(self, backend: CudaBackend, inputs: Inputs, out: Layout) -> Launch:
        return self.adds(backend, inputs, out, starts_from_x=False)

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        return [Take(self.axes)(grad, *kept.values()), *[None] * len(kept)]


class Put(_Indexed):
    """x with `x[indices] = values`."""

    def infer(self, x: Layout, values: Layout, *indices: Layout) -> Layout:
        target = self.selected(x.shape, indices)
        if any(size not in (1, other) for size, other in zip(values.shape[::-1], target[::-1] + (1,) * values.ndim)):
            raise ShapeError(f"assignment: shape {values.shape} does not fit the selected {target}")
        return x.like()

    def run(self, backend: Backend, out: Array, x: Array, values: Array, *indices: Array) -> None:
        self.check(x, indices)
        if out is not x:
            out[...] = x
        out, key = self.located(out, indices)
        out[key] = values

    def on_gpu(self, backend: CudaBackend, inputs: Inputs, out: Layout) -> Launch:
        copy = cuda_indexing.copy_unless_same(backend, inputs[0], out), [0, len(inputs)]
        put = self.moves(backend, "put", (*inputs, out), len(inputs), 1)
        return sequence([*self.checks(backend, inputs), copy, put])

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        (x, values, *_), indices = inputs, list(kept.values())
        rest = Put(self.axes)(grad, Full(grad._layout.like(()))(0.0), *indices) if needs[0] else None
        written = None
        if needs[1]:
            written = Take(self.axes)(grad, *indices)
            counts = AddAt(self.axes, "add_at", x.shape)(Full(x.like(written.shape, float32))(1.0), *indices)
            Refuse(InplaceError, "assignment: an index is repeated, so the values' gradient is not defined")(counts > 1)
        return [rest, None if written is None else _summed(written, values), *[None] * len(indices)]


class AddInto(Put):
    """x with `x[indices] += values`, at repeated indices every time."""

    def run(self, backend: Backend, out: Array, x: Array, values: Array, *indices: Array) -> None:
        self.check(x, indices)
        shape = self.selected(x.shape, indices)
        values = values.reshape(values.shape[max(values.ndim - len(shape), 0) :])
        self.add(out, x, np.broadcast_to(values, shape), indices)

    def on_gpu(self, backend: CudaBackend, inputs: Inputs, out: Layout) -> Launch:
        add = self.adds(backend, inputs, out, starts_from_x=True)
        return sequence([*self.checks(backend, inputs), (add, range(len(inputs) + 1))])

    def vjp(self, grad: Operand, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        added = _summed(Take(self.axes)(grad, *kept.values()), inputs[1]) if needs[1] else None
        return [grad, added, *[None] * len(kept)]


def _summed(grad: Operand, values: Layout) -> Operand:
    """The gradient of assigned values, which may have had more axes of length one."""
    return unbroadcast(Expand((1,) * (values.ndim - grad.ndim) + grad.shape)(grad), values.shape)
