"""One pool of threads for kernels and matrix products.

A job is a native function `void job(plan, args, chunk)` to be called once for each chunk. Waking a
sleeping thread takes longer than many jobs do, so after a job the workers poll in native code for a
few milliseconds before they return to Python and sleep.
"""

import ctypes
import os
import sys
import threading
from functools import cache, partial
from typing import Any

from threadpoolctl import threadpool_limits

from . import jit
from .arrays import Array, Launch
from .locks import fork_safe
from .shortcut import shortcut

_POLLS_BEFORE_SLEEP = 4000

# Chunks are claimed by counting `unclaimed` down. The caller takes them from the front and the workers
# from the back, so that from job to job each core meets the data that is already in its cache.
_POOL_IR = """
@unclaimed = global i64 0, align 64
@back = global i64 0
@unfinished = global i64 0
@job = global ptr null
@plan = global ptr null
@args = global ptr null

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

define void @pool_run(ptr %job, ptr %plan, ptr %args, i64 %chunks, ptr %yield) {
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
  call void %yield()
  br label %wait
done:
  ret void
}

define void @pool_serve(i64 %patience, ptr %yield) {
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
  call void %yield()
  %more = add i64 %polls, 1
  %patient = icmp slt i64 %more, %patience
  br i1 %patient, label %next, label %done
done:
  ret void
}
"""

_POINTER, _WORD = ctypes.c_void_p, ctypes.c_int64


@cache
def _native() -> tuple[Any, Any, Any]:
    """The pool's two entry points, and the system call that gives up a time slice."""
    run, serve = jit.compile_ir(_POOL_IR, "pool_run", "pool_serve")
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    return (
        ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_char_p, ctypes.py_object, _WORD, _POINTER)(run),
        ctypes.CFUNCTYPE(None, _WORD, _POINTER)(serve),
        ctypes.cast(give_way, _POINTER).value,
    )


def available_cores() -> int:
    """How many cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _default_size() -> int:
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), available_cores())
    return available_cores()


class _Pool:
    def __init__(self) -> None:
        self.size = _default_size()
        self.lock = fork_safe(threading.RLock())
        self.alarms: list[threading.Event] = []  # one for each worker; set while it is awake

    def run(self, job: int, plan: bytes, chunks: int, args: tuple[Array, ...]) -> None:
        with self.lock:
            run, _, give_way = _native()
            helpers = min(self.size, chunks) - 1
            while len(self.alarms) < helpers:
                alarm = threading.Event()
                threading.Thread(target=self._serve, args=(alarm,), name="minigrad", daemon=True).start()
                self.alarms.append(alarm)
            for alarm in self.alarms[:helpers]:
                if not alarm.is_set():
                    alarm.set()
            run(job, plan, args, chunks, give_way)

    @staticmethod
    def _serve(alarm: threading.Event) -> None:
        _, serve, give_way = _native()
        # A worker that dozes off just as a job arrives is harmless: the caller does its chunks.
        while alarm.wait():
            serve(_POLLS_BEFORE_SLEEP, give_way)
            alarm.clear()


pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.alarms.clear)  # the child has none of the workers


def bind(job: int, plan: bytes, chunks: int, brief: bool) -> Launch:
    """Runs every chunk of `job` on a tuple of arrays and floats. A `brief` job is over before a second thread helps."""
    return shortcut(job, plan, chunks) if brief else partial(pool.run, job, plan, chunks)


def get_num_threads() -> int:
    """How many threads CPU kernels and matrix products use."""
    return pool.size


def set_num_threads(count: int) -> None:
    """Use `count` threads. The default is the CPU affinity, capped by `OMP_NUM_THREADS`."""
    if not isinstance(count, int) or count < 1:
        raise ValueError(f"set_num_threads: expected a positive integer, got {count!r}")
    with pool.lock:
        pool.size = count
        threadpool_limits(count, user_api="blas")
