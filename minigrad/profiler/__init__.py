"""Where a step's time goes: by op and by module, with backward charged to the layer that caused it."""

from __future__ import annotations

import enum
import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ContextDecorator
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from ..nn.module import Module
from ..engine.mode import mode
from ..engine.node import Node
from .log import Log
from .rows import Row, Rows, advice, milliseconds
from .timeline import PYTHON, Timeline, chain

__all__ = ["ProfilerActivity", "profile", "record_function"]


class ProfilerActivity(enum.Enum):
    """Accepted for PyTorch's sake. Ops on every device are timed, whichever of these are given."""

    CPU = 0
    CUDA = 2


class record_function(ContextDecorator):
    """Give a `with` block or a decorated function its own row in any profile that is running."""

    def __init__(self, name: str, args: str | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"record_function: expected a name, got {type(name).__name__}")
        self.name = name

    def __enter__(self) -> Self:
        if log := _running.get(threading.get_ident()):
            log.note(perf_counter(), "enter", self)
        return self

    def __exit__(self, *exception: object) -> None:
        if log := _running.get(threading.get_ident()):
            log.note(perf_counter(), "leave", self)


_running: dict[int, Log] = {}  # by thread
_lock = threading.Lock()
_plain_call: Callable[..., Any] = Module.__call__


def _timed_call(self: Module, /, *args: object, **kwargs: object) -> Any:
    """`Module.__call__` while a profile runs. A test in the real one would cost every program something."""
    at = perf_counter()
    if (log := _running.get(threading.get_ident())) is None:
        return _plain_call(self, *args, **kwargs)
    log.note(at, "enter", self)
    try:
        return _plain_call(self, *args, **kwargs)
    finally:
        log.note(perf_counter(), "leave", self)


class profile:
    """Time the ops that this thread runs inside a `with` block, or between `start()` and `stop()`.

    There is one cycle, so `schedule`, `with_stack` and `with_flops` are not supported.

    Args:
        activities: Accepted for PyTorch's sake. Ops on every device are timed.
        on_trace_ready: Called with the profile when it ends.
        record_shapes: Record each op's input shapes, for `key_averages(group_by_input_shape=True)`.
        profile_memory: Accepted for PyTorch's sake. Allocations are always recorded.
        with_modules: Accepted for PyTorch's sake. Modules are always recorded.
        acc_events: Accepted for PyTorch's sake, and ignored.

    Example:
        >>> with mg.profiler.profile() as profile:
        ...     y = mg.ones(8).exp().exp()
        >>> [row.count for row in profile.key_averages() if row.key == "exp"]
        [2]
        >>> print(profile.key_averages().table(row_limit=5))
        Op ... Calls ... Time ... Share ... Allocated...
    """

    def __init__(
        self,
        *,
        activities: Iterable[ProfilerActivity] | None = None,
        on_trace_ready: Callable[[profile], object] | None = None,
        record_shapes: bool = False,
        profile_memory: bool = False,
        with_modules: bool = False,
        acc_events: bool = False,
        schedule: None = None,
        with_stack: bool = False,
        with_flops: bool = False,
    ) -> None:
        if schedule is not None:
            raise NotImplementedError("profile takes no schedule; call start() and stop() around the steps to time")
        if with_stack or with_flops:
            raise NotImplementedError("profile records neither stacks nor flops; record_function gives a block a row")
        if not all(isinstance(each, ProfilerActivity) for each in activities or ()):
            raise TypeError(f"profile: activities must be members of ProfilerActivity, not {activities!r}")
        self._ready, self._shapes = on_trace_ready, record_shapes
        self._log: Log | None = None

    def start(self) -> None:
        """Start profiling, and discard what an earlier run recorded."""
        if threading.get_ident() in _running:
            raise RuntimeError("a profile is already running in this thread")
        with _lock:
            Module.__call__ = _timed_call  # type: ignore[method-assign, assignment]
            self._log = _running[threading.get_ident()] = log = Log(self._shapes)
        mode.observers = (log, *mode.observers)  # first, since another may apply ops when it is told of one
        self._began, self._thread = log.resumed, threading.get_native_id()
        log.note(log.resumed, "start", Node.of(None).age)

    def stop(self) -> None:
        """Stop profiling. Call it in the thread that called `start`."""
        at, log = perf_counter(), _running.get(threading.get_ident())
        if log is None or log is not self._log:
            raise RuntimeError("stop: this profile is not running in this thread")
        log.note(at, "stop", None)
        self._lasted = (at - self._began) * 1e6
        mode.observers = tuple(each for each in mode.observers if each is not log)
        with _lock:
            del _running[threading.get_ident()]
            if not _running:
                Module.__call__ = _plain_call  # type: ignore[method-assign]
        if self._ready:
            self._ready(self)

    def step(self) -> None:
        """Do nothing, as in PyTorch without a schedule."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _finished(self) -> Timeline:
        if self._log is None or self._log in _running.values():
            raise RuntimeError("the profile has not finished; read it after its with block, or after stop()")
        return Timeline(self._log)

    def key_averages(self, group_by_input_shape: bool = False) -> Rows:
        """Sum up the profile: a row for each op, module and labelled block, for compiling, and for Python's overhead.

        A row has `key`, `count`, `cpu_time`, `cpu_time_total`, `self_cpu_time_total`, `backward_time_total`,
        `cpu_memory_usage` and `input_shapes`. For GPU work it has `device_time`, `device_time_total` and
        `self_device_time_total`. Times are in microseconds.

        The result's `table(sort_by=, row_limit=, max_name_column_width=, header=)` formats the ops and the modules as
        two tables, and sorts and cuts both. By default the ops are sorted by time, which is GPU time if there is any.
        In `sort_by`, the prefix `self_` is ignored, and without GPU work the `cuda_` and `device_` keys sort as the
        `cpu_` ones.

        Args:
            group_by_input_shape: Give an op a row for each set of input shapes. It needs `record_shapes`.

        Returns:
            A list of rows, which prints as its `table()`.
        """
        if group_by_input_shape and not self._shapes:
            raise ValueError("key_averages: group_by_input_shape needs profile(record_shapes=True)")
        timeline, ops = self._finished(), dict[object, Row]()
        names, own = timeline.names, milliseconds(self._lasted - timeline.total)
        scopes = {name: Row(name, False, count=count) for name, count in Counter(names.values()).items()}
        for piece in timeline.slices:
            shapes = piece.shapes if group_by_input_shape else ()
            row = ops.setdefault((piece.name, shapes), Row(piece.name, True, shapes))
            row.count += piece.calls
            caused = [span for span in chain((piece.cause or piece).span) if isinstance(span.owner, Module)]
            for each in row, *map(scopes.__getitem__, {names[span] for span in (*chain(piece.span), *caused)}):
                each.cpu_time_total += piece.time
                each.device_time_total += piece.device_time
                each.backward_time_total += piece.time if piece.cause else 0
                each.cpu_memory_usage += piece.size
        rows = Rows([*ops.values(), *scopes.values()])
        total = f"Total: {milliseconds(timeline.total)}, without the profiler's own {own}."
        total += f" On GPUs: {milliseconds(timeline.device_total)}." * timeline.on_gpu
        rows.notes = [total, *advice(timeline)]
        return rows

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write Trace Event JSON, which Perfetto and chrome://tracing open. Each GPU has its own track."""
        timeline = self._finished()
        names, common = timeline.names, {"ph": "X", "pid": os.getpid(), "tid": self._thread}
        events = [{"name": names[x], "cat": "scope", "ts": x.start, "dur": x.end - x.start, **common} for x in names]
        for x in timeline.slices:
            if x.name != PYTHON and x.time:
                span = (x.cause or x).span
                args = {"in": span and names[span], "bytes": x.size, "shapes": x.shapes}
                events.append({"name": x.name, "cat": "op", "ts": x.start, "dur": x.time, "args": args, **common})
                for gpu, start, time in x.on_gpus:
                    events.append(events[-1] | {"cat": "kernel", "ts": start, "dur": time, "tid": gpu})
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")
