"""Launches that are nothing but native jobs. One op's are few; `compile` joins those of a whole step."""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from . import jit, threads
from .arrays import Array, Launch, Layout

#: Where a job's argument is: its position in a launch's tuple, and for an array how many bytes further on.
#: A negative position is that of scratch memory, of which -1 is the first.
Place = tuple[int, int]
_MOST_STACK = 1 << 15  # bytes of scratch memory that are not worth an array


@dataclass(frozen=True)
class Job:
    """A call of `void code(ptr plan, ptr args, i64 chunk)` for each chunk, in any order and on any thread."""

    code: jit.Code
    #: Sizes, strides and the like, as 64-bit words.
    plan: bytes
    chunks: int
    #: Whether it is over before a second thread would help.
    brief: bool
    #: What `jit.read_argument` finds at each position.
    places: tuple[Place, ...]

    def moved(self, place_of: Callable[[int], Place]) -> Job:
        """The job for a tuple in which its arguments lie elsewhere."""
        found = [(place_of(position), offset) for position, offset in self.places]
        return replace(self, places=tuple((position, start + offset) for (position, start), offset in found))


def in_place(count: int) -> tuple[Place, ...]:
    """The places of a job that takes the first `count` entries of the tuple as they come."""
    return tuple((position, 0) for position in range(count))


class _Table(bytes):
    """Jobs as the native code of `threads` reads them."""

    jobs: Sequence[Job]  # their code is freed when nothing holds it


@dataclass(frozen=True, eq=False)
class Jobs:
    """A launch that runs jobs one after another. They learn only where each array starts."""

    jobs: Sequence[Job]
    #: Arrays that only these jobs use. Their elements are not set.
    scratch: Sequence[Layout] = ()
    #: The positions of the numbers that may be Python integers, since a job reads every number as a float.
    integers: Sequence[int] = ()

    def __call__(self, arrays: tuple[Array, ...]) -> None:
        self.launch(arrays)

    @cached_property
    def launch(self) -> Launch:
        """The same launch, with the least Python around it."""
        jobs, scratch = self.jobs, self.scratch
        *starts, stack = itertools.accumulate((-(-x.size * x.dtype.itemsize // 64) * 64 for x in scratch), initial=0)
        if 0 < stack <= _MOST_STACK:
            jobs, scratch = [job.moved(lambda at: (at, 0) if at >= 0 else (-1, starts[~at])) for job in jobs], ()
        parts = [
            struct.pack("3q", len(jobs), max((len(job.places) for job in jobs), default=0), 0 if scratch else stack)
        ]
        for job in jobs:
            head = job.code, job.chunks, job.brief, len(job.places), len(job.plan) // 8
            parts += [struct.pack("Q4q", *head), *(struct.pack("2q", *place) for place in job.places), job.plan]
        table = _Table(b"".join(parts))
        table.jobs = self.jobs
        helpers = max((job.chunks - 1 for job in self.jobs if not job.brief), default=None)
        run = _built_in()(table) if helpers is None else partial(threads.pool.run, table, helpers)
        if self.integers:
            run = partial(_with_floats, run, self.integers)
        return partial(_with_scratch, run, [x.allocator() for x in scratch[::-1]]) if scratch else run


def _with_floats(run: Launch, integers: Sequence[int], arrays: tuple[Array, ...]) -> None:
    converted = list(arrays)
    for position in integers:
        converted[position] = float(converted[position])
    run(tuple(converted))


def _with_scratch(run: Launch, makers: Sequence[Callable[[], Array]], arrays: tuple[Array, ...]) -> None:
    run((*arrays, *[make() for make in makers]))


def sequence(steps: Sequence[tuple[Launch, Sequence[int]]], scratch: Sequence[Layout] = ()) -> Launch:
    """Launches one after another, each on the entries of the tuple that it lists. It is `Jobs` if they all are."""
    jobs, arrays, integers = [], list(scratch), []
    for launch, positions in steps:
        if not isinstance(launch, Jobs):
            return partial(_with_scratch, partial(_in_turn, steps), [x.allocator() for x in scratch[::-1]])
        own = [*positions, *range(-len(arrays) - len(launch.scratch), -len(arrays))]
        jobs += [job.moved([(position, 0) for position in own].__getitem__) for job in launch.jobs]
        arrays += launch.scratch
        integers += [positions[position] for position in launch.integers]
    return Jobs(jobs, arrays, integers)


def shifted(launch: Launch, position: int, offset: int) -> Launch:
    """`Jobs` for which the array at `position` starts `offset` bytes further on. Any other launch is left as it is."""
    if not isinstance(launch, Jobs):
        return launch
    jobs = [job.moved(lambda at: (at, offset if at == position else 0)) for job in launch.jobs]
    return Jobs(jobs, launch.scratch, launch.integers)


def _in_turn(steps: Sequence[tuple[Launch, Sequence[int]]], arrays: tuple[Array, ...]) -> None:
    for launch, positions in steps:
        launch(tuple([arrays[position] for position in positions]))


# On a few elements a call through ctypes takes ten times the arithmetic, so brief jobs run as a Python built-in.
_BUILT_IN_IR = """
define ptr @launch(ptr %self, ptr %tuple) {{
  %table = getelementptr i8, ptr %self, i64 {contents}
  call void inttoptr (i64 {runner} to ptr)(ptr %table, ptr %tuple)
  %none = call ptr inttoptr (i64 {new_reference} to ptr)(ptr inttoptr (i64 {none} to ptr))
  ret ptr %none
}}
"""


def _api(name: str) -> int:
    """The address of a function of CPython's stable interface."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


@cache
def _built_in() -> Callable[[bytes], Launch]:
    """A function that binds the native code to a table."""
    addresses = {"runner": threads.native().brief, "new_reference": _api("Py_NewRef"), "none": id(None)}
    (code,) = jit.compile_ir(_BUILT_IN_IR.format(contents=bytes.__basicsize__ - 1, **addresses), "launch")
    # A PyMethodDef (name, code, METH_O, doc). Built-ins point at it until the process ends, so it is never freed.
    name = ctypes.create_string_buffer(b"launch")
    definition = (ctypes.c_void_p * 4)(ctypes.addressof(name), code, 8, None)
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(_api("Py_IncRef"))((name, definition, code))
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    return lambda table: new(_api("PyCFunction_NewEx"))(definition, table, None)
