"""One pool of threads for kernels and matrix products.

It runs tables of jobs: see `host_jobs.py`. Waking a sleeping thread takes longer than many jobs do, so after a table
the workers poll in native code for a few milliseconds before they return to Python and sleep.

A product that is left to `np.matmul` runs on the threads of NumPy's BLAS instead.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from threadpoolctl import threadpool_limits

from . import jit
from .arrays import Array
from .cores import available_cores
from .interrupts import uninterrupted
from .locks import fork_safe

_POLLS_BEFORE_SLEEP = 4000
_Fault = ctypes.c_int64 * 2

# Chunks are claimed by counting `unclaimed` down. The caller takes them from the front and the workers
# from the back, so that from job to job each core meets the data that is already in its cache.
_POOL_IR = """
@unclaimed = global i64 0, align 64
@back = global i64 0
@unfinished = global i64 0
@job = global ptr null
@plan = global ptr null
@args = global ptr null
@busy = global i64 0, align 64

define private i1 @claim() {
  br label %look
look:
  %left = load atomic i64, ptr @unclaimed monotonic, align 8
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %take, label %none
take:
  %fewer = sub i64 %left, 1
  %swap = cmpxchg ptr @unclaimed, i64 %left, i64 %fewer acquire monotonic
  %won = extractvalue {i64, i1} %swap, 1
  br i1 %won, label %mine, label %look
mine:
  ret i1 true
none:
  ret i1 false
}

define private void @perform(i64 %chunk) {
  %job = load ptr, ptr @job
  %plan = load ptr, ptr @plan
  %args = load ptr, ptr @args
  call void %job(ptr %plan, ptr %args, i64 %chunk)
  atomicrmw sub ptr @unfinished, i64 1 release
  ret void
}

define void @share(ptr %job, ptr %plan, ptr %args, i64 %chunks) {
start:
  store ptr %job, ptr @job
  store ptr %plan, ptr @plan
  store ptr %args, ptr @args
  store i64 %chunks, ptr @back
  store i64 %chunks, ptr @unfinished
  store atomic i64 %chunks, ptr @unclaimed release, align 8
  br label %next
next:
  %front = phi i64 [0, %start], [%following, %work]
  %claimed = call i1 @claim()
  br i1 %claimed, label %work, label %wait
work:
  call void @perform(i64 %front)
  %following = add i64 %front, 1
  br label %next
wait:
  %open = load atomic i64, ptr @unfinished acquire, align 8
  %finished = icmp eq i64 %open, 0
  br i1 %finished, label %done, label %idle
idle:
  call void YIELD()
  br label %wait
done:
  ret void
}

define void @serve(i64 %patience) {
start:
  br label %next
next:
  %polls = phi i64 [0, %start], [0, %work], [%more, %idle]
  %claimed = call i1 @claim()
  br i1 %claimed, label %work, label %idle
work:
  %after = atomicrmw sub ptr @back, i64 1 monotonic
  %chunk = sub i64 %after, 1
  call void @perform(i64 %chunk)
  br label %next
idle:
  call void YIELD()
  %busy = load atomic i64, ptr @busy monotonic, align 8
  %idling = xor i64 %busy, 1
  %more = add i64 %polls, %idling
  %patient = icmp slt i64 %more, %patience
  br i1 %patient, label %next, label %done
done:
  ret void
}

define void @run(ptr %table, ptr %tuple, ptr %fault) {
  store atomic i64 1, ptr @busy monotonic, align 8
  call void @brief(ptr %table, ptr %tuple, ptr %fault)
  store atomic i64 0, ptr @busy monotonic, align 8
  ret void
}
"""

# A table is the number of jobs, the most arguments of any, and the bytes of scratch memory to take from the stack, in
# which case position -1 stands for that. Then for each job come its code, chunks, briefness, number of arguments and
# words of plan, then a position and an offset for each argument, and then the plan.
# A check that fails ends the table, and its report is copied to `fault`.
# An array's address and a float's value are both the first field of their object, where C extensions read them too.
# Asking for the address from Python would cost more than a whole small kernel.
_TABLE_IR = f"""
define void @brief(ptr %table, ptr %tuple, ptr %fault) {{
start:
  %counts = load [3 x i64], ptr %table, align 1
  %jobs = extractvalue [3 x i64] %counts, 0
  %most = extractvalue [3 x i64] %counts, 1
  %bytes = extractvalue [3 x i64] %counts, 2
  %scratch = alloca i8, i64 %bytes, align 64
  %stack = ptrtoint ptr %scratch to i64
  %room = add i64 %most, 2
  %report = alloca i64, i64 %room, align 64
  store i64 0, ptr %report
  %args = getelementptr i64, ptr %report, i64 2
  %first = getelementptr i64, ptr %table, i64 3
  %length.at = getelementptr i8, ptr %tuple, i64 {object.__basicsize__}
  %length = load i64, ptr %length.at
  %stacked = icmp sgt i64 %bytes, 0
  %items = getelementptr i8, ptr %tuple, i64 {tuple.__basicsize__}
  br label %next
next:
  %left = phi i64 [%jobs, %start], [%fewer, %finished]
  %job = phi ptr [%first, %start], [%following, %finished]
  %none = icmp eq i64 %left, 0
  br i1 %none, label %done, label %read
read:
  %head = load {{ptr, i64, i64, i64, i64}}, ptr %job, align 1
  %code = extractvalue {{ptr, i64, i64, i64, i64}} %head, 0
  %chunks = extractvalue {{ptr, i64, i64, i64, i64}} %head, 1
  %brief = extractvalue {{ptr, i64, i64, i64, i64}} %head, 2
  %count = extractvalue {{ptr, i64, i64, i64, i64}} %head, 3
  %words = extractvalue {{ptr, i64, i64, i64, i64}} %head, 4
  %places = getelementptr i64, ptr %job, i64 5
  br label %argument
argument:
  %index = phi i64 [0, %read], [%later, %fetch]
  %place.at = getelementptr [2 x i64], ptr %places, i64 %index
  %fetched = icmp eq i64 %index, %count
  br i1 %fetched, label %ready, label %fetch
fetch:
  %place = load [2 x i64], ptr %place.at, align 1
  %position = extractvalue [2 x i64] %place, 0
  %offset = extractvalue [2 x i64] %place, 1
  %negative = icmp slt i64 %position, 0
  %origin = select i1 %negative, i64 %length, i64 0
  %slot = add i64 %origin, %position
  %item.at = getelementptr ptr, ptr %items, i64 %slot
  %item = load ptr, ptr %item.at
  %field.at = getelementptr i8, ptr %item, i64 {object.__basicsize__}
  %field = load i64, ptr %field.at
  %own = and i1 %negative, %stacked
  %base = select i1 %own, i64 %stack, i64 %field
  %value = add i64 %base, %offset
  %value.at = getelementptr i64, ptr %args, i64 %index
  store i64 %value, ptr %value.at
  %later = add i64 %index, 1
  br label %argument
ready:
  %alone = icmp ne i64 %brief, 0
  br i1 %alone, label %chunk, label %shared
shared:
  call void @share(ptr %code, ptr %place.at, ptr %args, i64 %chunks)
  br label %finished
chunk:
  %number = phi i64 [0, %ready], [%higher, %work]
  %more = icmp slt i64 %number, %chunks
  br i1 %more, label %work, label %finished
work:
  call void %code(ptr %place.at, ptr %args, i64 %number)
  %higher = add i64 %number, 1
  br label %chunk
finished:
  %fewer = sub i64 %left, 1
  %following = getelementptr i64, ptr %place.at, i64 %words
  %reported = load [2 x i64], ptr %report
  %error = extractvalue [2 x i64] %reported, 0
  %passed = icmp eq i64 %error, 0
  br i1 %passed, label %next, label %failed
failed:
  store [2 x i64] %reported, ptr %fault
  br label %done
done:
  ret void
}}
"""


class _Native(NamedTuple):
    #: Runs a table. With only brief jobs it needs no lock.
    brief: jit.Code
    #: Runs the chunks of one job on all threads, from within a table.
    share: jit.Code
    run: Callable[[bytes, tuple[Array, ...], object], None]
    serve: Callable[[int], None]


@cache
def native() -> _Native:
    """The pool's entry points. They are never unloaded."""
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    source = _POOL_IR.replace("YIELD", f"inttoptr (i64 {ctypes.cast(give_way, ctypes.c_void_p).value} to ptr)")
    brief, share, run, serve = jit.compile_ir(source + _TABLE_IR, "brief", "share", "run", "serve")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(brief))
    runs = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)
    return _Native(brief, share, runs(run), ctypes.CFUNCTYPE(None, ctypes.c_int64)(serve))


def _default_size() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), available_cores())
    return available_cores()


class _Pool:
    def __init__(self) -> None:
        self.size = _default_size()
        self.lock = fork_safe(threading.RLock())
        #: One for each worker, released to wake it. An `Event` is written in Python, so Ctrl-C could leave it locked.
        self.alarms: list[threading.Lock] = []

    def run(self, table: bytes, helpers: int, args: tuple[Array, ...]) -> None:
        with self.lock:
            run, helpers = native().run, max(min(self.size - 1, helpers), 0)
            while len(self.alarms) < helpers:
                with uninterrupted():
                    alarm = threading.Lock()
                    threading.Thread(target=self._serve, args=(alarm,), name="minigrad", daemon=True).start()
                    self.alarms.append(alarm)
            for alarm in self.alarms[:helpers]:
                if alarm.locked():
                    alarm.release()
            run(table, args, fault := _Fault())
        if fault[0]:
            raise ctypes.cast(fault[0], ctypes.py_object).value(fault[1])

    @staticmethod
    def _serve(alarm: threading.Lock) -> None:
        # A worker that dozes off just as a job arrives is harmless: the caller does its chunks.
        while alarm.acquire():
            native().serve(_POLLS_BEFORE_SLEEP)
            alarm.acquire(blocking=False)


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.alarms.clear)  # the child has none of the workers


def get_num_threads() -> int:
    """How many threads CPU kernels and matrix products use."""
    return pool.size


def set_num_threads(count: int) -> None:
    """Use `count` threads. The default is the CPU affinity, capped by a container's quota and by `OMP_NUM_THREADS`."""
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"set_num_threads: expected a positive integer, got {count!r}")
    with pool.lock:
        pool.size = count
        threadpool_limits(count, user_api="blas")
