"""A run of jobs as one CUDA graph.

A graph keeps the arguments that it was captured with. So its kernels read theirs, addresses and numbers alike, from a
table in device memory that each replay fills. cuBLAS cannot: it gets a copy of each array whose address changes.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from ...kernels.copies import copier
from ...kernels.cuda import product as cuda_product
from ...runtime import cublas
from ...runtime.arrays import Array, Launch, Layout
from ...runtime.cuda import CudaBackend
from ...runtime.cuda_jobs import ProductJob, Queue, Run, Table
from ...runtime.dtypes import int64, uint8
from ...runtime.jobs import Dispatch, Job, Jobs, Piece, in_place, sequence

_WORKSPACE_BYTES = 32 << 20  # what cuBLAS's manual advises for the largest GPUs


@cache
def _capturing(backend: CudaBackend) -> tuple[Any, cublas.Handle, Array]:
    """A stream to capture on, which the default one cannot be, a handle for it, and that handle's workspace."""
    stream, handle = backend.xp.cuda.Stream(non_blocking=True), cublas.Handle()
    workspace = backend.allocator((_WORKSPACE_BYTES,), uint8)()
    handle.use_stream(stream.ptr)
    handle.use_workspace(workspace.data.ptr, _WORKSPACE_BYTES)
    return stream, handle, workspace


class Arena:
    """The temporary memory of all graphs on one GPU. It must stay where it is between replays."""

    def __init__(self, backend: CudaBackend) -> None:
        self.backend = backend
        self._stream: Any = None
        self._array = backend.allocator((0,), uint8)()

    @staticmethod
    def of(backend: CudaBackend) -> Arena:
        """The one that there is, as long as any plan holds it."""
        arena = (_arenas[backend]() if backend in _arenas else None) or Arena(backend)
        _arenas[backend] = weakref.ref(arena)
        return arena

    def take(self, size: int) -> Array:
        """At least `size` bytes for one replay, which must hold the backend's lock."""
        with self.backend.current:
            stream, before = self.backend.xp.cuda.get_current_stream(), self._stream
            if before is not None and before.ptr != stream.ptr:
                stream.wait_event(before.record())
        self._stream = stream
        if size > self._array.size:
            self._array = self.backend.allocator((size,), uint8)()
        return self._array


_arenas: dict[CudaBackend, weakref.ref[Arena]] = {}


class _Captured(Queue):
    """Launches its jobs as a graph. The products' operands must stay where they were at the first call."""

    def prepare(self, values: np.ndarray, skewed: tuple[int, ...]) -> Run:
        stream, handle, _ = _capturing(self.backend)
        table = Table(self, skewed, handle)
        words = self.backend.allocator((table.uploaded,), int64)()
        table.fill(values)
        with stream:
            stream.begin_capture()
            try:
                table.queue(words.data.ptr)
            finally:
                graph = stream.end_capture()

        backend = self.backend  # the run must not hold the queue that holds it

        def run(values: np.ndarray) -> None:
            table.fill(values)
            backend.receive(words, table.words[: table.uploaded])
            graph.launch()

        return run


def _staged(job: Job, moving: Collection[int]) -> Launch:
    """The job, with a product's operands at the positions `moving` in scratch memory."""
    if not isinstance(job, ProductJob) or all(position not in moving for position, _ in job.places):
        return Jobs([job])
    matrices = job.gemm.a, job.gemm.b
    given = [Piece(position, layout, offset) for (position, offset), layout in zip(job.places, job.layouts)]
    taken, scratch, before, after = list(given), list[Layout](), list[Dispatch](), list[Dispatch]()
    for index, x in enumerate(given):
        if x.position in moving:
            scratch.append(x.layout.like(order=(0, 2, 1) if index < 2 and matrices[index].transposed else ()))
            copy = taken[index] = Piece(-len(scratch), scratch[-1])
            if index != 2 or (job.gemm.accumulate and not job.fill):
                before.append((copier(job.backend, x.layout, copy.layout), (x, copy)))
            if index == 2:
                after.append((copier(job.backend, copy.layout, x.layout), (copy, x)))
    if job.fill:  # its operands are dense, so their copies have the same layouts
        return sequence([*before, (Jobs([replace(job, places=in_place(len(taken)))]), taken), *after], scratch)
    a, b, c = (x.layout for x in taken)
    product = cuda_product.prepare(job.backend, a, b, c, job.gemm.accumulate, job.gemm.coarse)
    return sequence([*before, (product, taken), *after], scratch)


class Graph:
    """The launch of jobs whose temporary buffers lie in the `Arena` at the position `arena`.

    Arrays are taken to stay where they are until they are seen to move, except those known to be `moving`.
    """

    def __init__(self, jobs: Sequence[Job], backend: CudaBackend, arena: int | None, moving: Collection[int]) -> None:
        self._jobs, self._backend, self._arena, self._moving = jobs, backend, arena, set(moving)
        multiplied = {position for job in jobs if isinstance(job, ProductJob) for position, _ in job.places}
        self._fixed = sorted(multiplied - self._moving)
        self._addresses: list[int] | None = None

    def __call__(self, operands: tuple[Array, ...]) -> None:
        addresses = [operands[position].data.ptr for position in self._fixed]
        if addresses != self._addresses:
            moved = zip(self._fixed, addresses, self._addresses or addresses)
            self._moving.update(position for position, now, was in moved if now != was and position != self._arena)
            self._fixed, self._addresses = [position for position in self._fixed if position not in self._moving], None
            self._prepare()
            self._addresses = [operands[position].data.ptr for position in self._fixed]
        self._captured((*operands, self._copies))

    def _prepare(self) -> None:
        jobs, most = list[Job](), 0
        for job in self._jobs:
            launch = _staged(job, self._moving)
            assert isinstance(launch, Jobs)
            packed, size = launch.packed(self._backend.alignment)
            jobs += packed
            most = max(most, size)
        self._copies = self._backend.allocator((most,), uint8)()
        self._captured = _Captured(Jobs(jobs), self._backend)
