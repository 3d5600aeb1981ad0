"""Jobs for a GPU: kernels and cuBLAS products.

All that a job takes is a run of 64-bit words. Those of a whole list of jobs lie in one table, which each call fills
from the addresses and numbers that it is given. A kernel gets its words by value, or reads them from a copy of the
table on the device: so one launch can serve many jobs, and a graph can follow what changes.
"""

import ctypes
import operator
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np

from . import cublas
from .arrays import Array, Launch, Layout
from .cuda import CudaBackend
from .dtypes import int64, uint8
from .jobs import Job, Jobs

#: What a place holds: an array, one that is moved in aligned packs, a float, an integer.
ARRAY, PACKED, FLOAT, INTEGER = "array", "packed", "float", "integer"
PACK_BYTES = 16
#: The largest block. It leaves each thread 128 registers.
MOST_THREADS = 512
_FEWEST_IN_BATCH = 4  # for fewer jobs the upload of their words costs more than their launches
_MOST_TABLES = 16  # of one queue: it has one for each way in which its arrays have been misaligned
#: Queues jobs for their values: addresses, and the bits of numbers.
Run = Callable[[np.ndarray], None]
_Call = tuple[Callable[..., int | None], tuple[object, ...]]

PRELUDE = """\
typedef long long i64;
typedef unsigned long long u64;
// A job's own grid: the place of this block in it, and its size.
struct Grid { unsigned x, y, along, across; };
template <int N> struct Words { i64 at[N]; };

__device__ inline char* array_at(i64 word) { return (char*)__cvta_global_to_generic(word); }

// Keeps the first check that fails, with its value.
__device__ inline void report(i64 address, i64 check, i64 value) {
  u64* const fault = (u64*)array_at(address);
  if (atomicCAS(fault, 0ULL, (u64)check) == 0) fault[1] = value;
}
"""
_HEAD = f'extern "C" __global__ void __launch_bounds__({MOST_THREADS})'
_BY_VALUE = """{head} kernel(const Words<{words}> words) {{
  body<{aligned}>(words.at, {{blockIdx.x, blockIdx.y, gridDim.x, gridDim.y}});
}}
"""
# It takes the table's address and its number of rows. A row is a job's first block, its grid and its words.
_FROM_TABLE = """{head} kernel(const Words<2> words) {{
  constexpr int ROW = 3 + {words};
  const i64* const table = (const i64*)array_at(words.at[0]);
  int low = 0;
  for (int high = words.at[1]; high - low > 1;) {{
    const int middle = (low + high) / 2;
    if (table[middle * ROW] <= blockIdx.x) low = middle; else high = middle;
  }}
  const i64* const row = table + low * ROW;
  const unsigned block = blockIdx.x - row[0], along = row[1];
  body<{aligned}>(row + 3, {{block % along, block / along, along, (unsigned)row[2]}});
}}
"""


@dataclass(frozen=True, kw_only=True)
class GpuJob(Job):
    """Its words are its places, each as its entry of `kinds` says, and then any others."""

    backend: CudaBackend
    kinds: tuple[str, ...]

    def link(self, jobs: Jobs) -> Launch:
        return Queue(jobs, self.backend)


@dataclass(frozen=True, kw_only=True)
class KernelJob(GpuJob):
    """`code` defines `template <bool ALIGNED> void body(const i64* word, Grid grid)`."""

    code: str
    grid: tuple[int, int]
    block: tuple[int, int]
    #: The words after the places, and the constants that were `given` for places, by their index among all words.
    words: tuple[int, ...]
    constants: tuple[tuple[int, int], ...] = ()

    def given(self, position: int, number: float) -> Self:
        if (position, 0) not in self.places:
            return self
        index = self.places.index((position, 0))
        assert self.kinds[index] == FLOAT and not self.constants
        places, kinds = ((*x[:index], *x[index + 1 :]) for x in (self.places, self.kinds))
        return replace(self, places=places, kinds=kinds, constants=((index, int(np.float64(number).view(int64))),))

    def source(self, aligned: bool = True, from_table: bool = False) -> str:
        """The CUDA C++ of a function `kernel`."""
        words = len(self.places) + len(self.constants) + len(self.words)
        entry = (_FROM_TABLE if from_table else _BY_VALUE).format(head=_HEAD, words=words, aligned=str(aligned).lower())
        return f"{PRELUDE}{self.code}\n{entry}"


@dataclass(frozen=True, kw_only=True)
class ProductJob(GpuJob):
    """A call of cuBLAS on the places of a, b and c, which have these layouts.

    With a `fill`, a bias and a workspace follow, and cuBLASLt adds the bias in the same launch. Where it cannot, `fill`
    copies the bias to c's rows first. That kernel's places count the product's.
    """

    gemm: cublas.Gemm
    layouts: tuple[Layout, ...]
    fill: KernelJob | None = None


class Queue:
    """The launch that queues jobs on CuPy's current stream."""

    def __init__(self, jobs: Jobs, backend: CudaBackend) -> None:
        listed, size = jobs.packed(backend.alignment) if jobs.scratch else (jobs.jobs, 0)
        self.backend, self.jobs = backend, [job for job in listed if isinstance(job, GpuJob)]
        assert all(job.backend is backend for job in self.jobs) and len(self.jobs) == len(listed)
        self._scratch = backend.allocator((size,), uint8) if jobs.scratch else None
        self._checks = any(job.checks for job in self.jobs)
        taken = dict.fromkeys(_slot(at, kind) for job in self.jobs for (at, _), kind in zip(job.places, job.kinds))
        #: The positions that are read, by kind. Their values come in this order, and then a zero.
        self._arrays, floats, integers = ([at for at, own in taken if own == kind] for kind in (ARRAY, FLOAT, INTEGER))
        self._numbers = floats + integers
        self._pack = struct.Struct(f"{len(self._arrays)}Q{len(floats)}d{len(integers)}q8x").pack
        order = sorted(taken, key=lambda slot: (ARRAY, FLOAT, INTEGER).index(slot[1]))
        self.slots = {slot: index for index, slot in enumerate(order)}
        self._runs: dict[object, Run] = {}

    def __call__(self, operands: tuple[Array, ...]) -> None:
        backend = self.backend
        if self._scratch is not None:
            operands = (*operands, self._scratch())
        addresses = [operands[position].data.ptr for position in self._arrays]
        try:
            values = np.frombuffer(self._pack(*addresses, *[operands[position] for position in self._numbers]), int64)
        except struct.error:
            raise OverflowError("a Python integer is too large for the dtype that it is computed in") from None
        # A view may start anywhere, which its strides do not tell.
        skewed: tuple[int, ...] = ()
        if reduce(operator.or_, addresses, 0) % PACK_BYTES:
            skewed = tuple([at for at, address in zip(self._arrays, addresses) if address % PACK_BYTES])
        with backend.lock, backend.current:
            key = skewed, cublas.allow_tf32
            if key not in self._runs:
                if len(self._runs) >= _MOST_TABLES:
                    self._runs.clear()
                self._runs[key] = self.prepare(values, skewed)
            self._runs[key](values)
            backend.has_checked |= self._checks

    def prepare(self, values: np.ndarray, skewed: tuple[int, ...]) -> Run:
        """What queues the jobs for values like these, whose addresses at the positions `skewed` are not aligned."""
        return Table(self, skewed).run


def _slot(position: int, kind: str) -> tuple[int, str]:
    return position, ARRAY if kind == PACKED else kind


def _is_aligned(job: GpuJob, skewed: Collection[int]) -> bool:
    packed = (place for place, kind in zip(job.places, job.kinds) if kind == PACKED)
    return not any(position in skewed or offset % PACK_BYTES for position, offset in packed)


def _batches(jobs: Sequence[GpuJob], skewed: Collection[int], fewest: int) -> Iterator[list[GpuJob]]:
    """The jobs of each launch. Those that are beside each other share one if they have the same code and block."""
    runs: list[dict[object, list[GpuJob]]] = []
    for job in jobs:
        runs += [] if job.beside else [{}]
        key = (job.code, job.block, _is_aligned(job, skewed)) if isinstance(job, KernelJob) else len(runs[-1])
        runs[-1].setdefault(key, []).append(job)
    for batch in (batch for run in runs for batch in run.values()):
        yield from [batch] if len(batch) >= fewest else ([job] for job in batch)


class Table:
    """The words of a queue's jobs, and the calls that take them. For a graph every kernel reads them on the device."""

    def __init__(self, queue: Queue, skewed: Collection[int], graph_blas: cublas.Handle | None = None) -> None:
        self.backend, self._slots = queue.backend, queue.slots
        multiplies = any(isinstance(job, ProductJob) for job in queue.jobs)
        self._blas = (graph_blas or self.backend.blas) if multiplies else None
        batches = list(_batches(queue.jobs, skewed, _FEWEST_IN_BATCH if graph_blas is None else 1))
        tabled = [isinstance(x[0], KernelJob) and (len(x) > 1 or graph_blas is not None) for x in batches]
        # Each word is one of the queue's values plus a constant.
        terms: list[tuple[int, int]] = []
        rows = [self._add_rows(terms, batch) if is_tabled else None for batch, is_tabled in zip(batches, tabled)]
        #: How many words the device must get.
        self.uploaded = len(terms)
        starts = []
        for batch, row in zip(batches, rows):
            starts.append(len(terms))
            terms += self._words_of(batch[0]) if row is None else [(-1, 8 * row[0]), (-1, len(batch))]
        self._sources, self._constants = np.array(terms, int64).T.copy()
        self.words = np.empty(len(terms), int64)
        self._pointers = np.array([start for start, row in zip(starts, rows) if row is not None], int64)
        self._calls = [
            self._call(batch[0], start, row and row[1], _is_aligned(batch[0], skewed))
            for batch, start, row in zip(batches, starts, rows)
        ]

    def _words_of(self, job: GpuJob) -> list[tuple[int, int]]:
        terms = [(self._slots[_slot(at, kind)], offset) for (at, offset), kind in zip(job.places, job.kinds)]
        if isinstance(job, KernelJob):
            for index, word in job.constants:
                terms.insert(index, (-1, word))
            terms += [(-1, word) for word in job.words]
        elif isinstance(job, ProductJob) and job.fill:
            terms += self._words_of(job.fill.moved(job.places.__getitem__))
        return terms

    def _add_rows(self, terms: list[tuple[int, int]], batch: Sequence[GpuJob]) -> tuple[int, int]:
        """Returns where they start, and how many blocks the jobs have together."""
        start, blocks = len(terms), 0
        for job in batch:
            assert isinstance(job, KernelJob)
            terms += [(-1, blocks), (-1, job.grid[0]), (-1, job.grid[1]), *self._words_of(job)]
            blocks += job.grid[0] * job.grid[1]
        return start, blocks

    def _call(self, job: GpuJob, start: int, blocks: int | None, aligned: bool) -> _Call:
        address = self.words.ctypes.data + 8 * start
        if isinstance(job, ProductJob):
            assert self._blas is not None
            addresses = [ctypes.c_void_p.from_address(address + 8 * i) for i in range(len(job.places))]
            product = self._blas.call(job.gemm, *addresses)
            if job.fill is None:
                return product
            fused = self._blas.with_bias(job.gemm, *addresses) if aligned else None
            apart = self._call(job.fill, start + len(addresses), None, aligned), product
            # cuBLASLt may refuse even the algorithm that it chose. An error of the device comes up again in `apart`.
            return lambda: _make(*apart) if fused is None or fused() else None, ()
        assert isinstance(job, KernelJob)
        function = self.backend.function(job.source(aligned, from_table=blocks is not None))
        words = self.backend.xp.cuda.function.CPointer(address)
        return function, (job.grid if blocks is None else (blocks, 1), job.block, (words,))

    def run(self, values: np.ndarray) -> None:
        """Fill it, upload what the device must get, and make the calls."""
        self.fill(values)
        # The memory of an upload is not given out again before the launches that read it, which share its stream.
        uploaded = self.backend.from_host(self.words[: self.uploaded]) if self.uploaded else None
        self.queue(0 if uploaded is None else uploaded.data.ptr)

    def fill(self, values: np.ndarray) -> None:
        """Work out the words."""
        np.add(values.take(self._sources), self._constants, self.words)

    def queue(self, address: int) -> None:
        """Make the calls, once after each `fill`. The first `uploaded` words are at `address` on the device."""
        if self.uploaded:
            self.words[self._pointers] += address
        if self._blas is not None:
            self._blas.use_stream(self.backend.xp.cuda.get_current_stream().ptr)
        _make(*self._calls)


def _make(*calls: _Call) -> None:
    for function, args in calls:
        if status := function(*args):
            cublas.check(status)
