"""Jobs of native code, which run on the thread pool."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from . import jit, threads
from .arrays import Array, Launch
from .host import HOST
from .jobs import Job, Jobs, as_word, with_scratch

_MOST_STACK = 1 << 15  # bytes of scratch memory that are not worth an array


class _Table(bytes):
    """Jobs as the native code of `threads` reads them."""

    jobs: Sequence[Job]  # their code is freed when nothing holds it


@dataclass(frozen=True)
class HostJob(Job):
    """A call of `void code(ptr plan, ptr args, i64 chunk)` for each chunk, in any order and on any thread.

    `jit.read_argument` finds its places.
    """

    code: jit.Code
    #: Sizes, strides and the like, as 64-bit words.
    plan: bytes
    chunks: int
    #: Whether it is over before a second thread would help.
    brief: bool
    #: For a brief job that shares work among the threads itself: how many others it can use. It needs the pool then.
    helpers: int = -1
    #: For a check, what makes its error from a value. It fails by storing this object's `id` and the value in the two
    #: words before its arguments, and then no later job runs.
    error: Callable[[int], Exception] | None = None

    def link(self, jobs: Jobs) -> Launch:
        packed, stack = jobs.packed(HOST.alignment) if jobs.scratch else (jobs.jobs, 0)
        listed, scratch = (packed, ()) if 0 < stack <= _MOST_STACK else (jobs.jobs, jobs.scratch)
        parts = [struct.pack("3q", len(listed), max(len(job.places) for job in listed), 0 if scratch else stack)]
        helpers = -1
        for job in listed:
            assert isinstance(job, HostJob)
            head = job.code, job.chunks, job.brief, len(job.places), len(job.plan) // 8
            parts += [struct.pack("Q4q", *head), *(struct.pack("2q", *place) for place in job.places), job.plan]
            helpers = max(helpers, job.helpers if job.brief else max(job.chunks - 1, 0), 0 if job.checks else -1)
        table = _Table(b"".join(parts))
        table.jobs = listed
        run = _built_in()(table) if helpers < 0 else partial(threads.pool.run, table, helpers)
        if jobs.integers or jobs.words:
            run = partial(_with_floats, run, dict.fromkeys(jobs.integers, float) | dict.fromkeys(jobs.words, as_word))
        return partial(with_scratch, run, [x.allocator() for x in scratch[::-1]]) if scratch else run


def _with_floats(run: Launch, conversions: dict[int, Callable[[int], float]], arrays: tuple[Array, ...]) -> None:
    converted = list(arrays)
    for position, convert in conversions.items():
        converted[position] = convert(converted[position])
    run(tuple(converted))


# On a few elements a call through ctypes takes ten times the arithmetic, so brief jobs run as a Python built-in.
_BUILT_IN_IR = """
define ptr @launch(ptr %self, ptr %tuple) {{
  %table = getelementptr i8, ptr %self, i64 {contents}
  call void inttoptr (i64 {runner} to ptr)(ptr %table, ptr %tuple, ptr null)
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
    bind = new(_api("PyCFunction_NewEx"))
    return lambda table: bind(definition, table, None)
