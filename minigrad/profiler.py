"""Where a step's time goes: by op and by module, with backward charged to the layer that caused it."""

from __future__ import annotations

import bisect
import enum
import itertools
import json
import os
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ContextDecorator
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from time import perf_counter
from typing import Any, Self

from . import cuda
from .autograd.function import Call
from .backend.host import HOST
from .nn.module import Module
from .ops.fused import Fused
from .ops.op import Observer, mode
from .ops.operand import Differentiable, Node, Operand

__all__ = ["ProfilerActivity", "profile", "record_function"]
_PYTHON, _COMPILING = "Python overhead", "compiling"
_LONGEST_DISPATCH = 50  # microseconds. A longer wait between two ops is the program's own work.


class ProfilerActivity(enum.Enum):
    """For PyTorch's sake: the ops on every device are timed, whichever of these are given."""

    CPU = 0
    CUDA = 2


class _Log(Observer):
    """Notes each event with the time since it last returned, so its own time is in no entry.

    The list is flat and nothing is worked out yet: an object for each event would slow the program itself.
    """

    stays, needs_ops = True, False

    def __init__(self, shapes: bool) -> None:
        self.entries: list[Any] = []
        self.shapes, self.on_gpu, self.resumed = shapes, False, perf_counter()

    def note(self, at: float, event: str, subject: object) -> None:
        node = mode.differentiating
        self.entries += at - self.resumed, event, subject, node and node.age
        self.resumed = perf_counter()

    def preparing(self, op: Differentiable) -> None:
        self.note(perf_counter(), "preparing", None)

    def launching(self, op: Differentiable) -> None:
        self.note(perf_counter(), "launching", None)

    def applied(self, op: Differentiable, args: Sequence[Any], results: Sequence[Any], node: Node | None) -> None:
        at, size, made = perf_counter(), 0, None
        for y in results:
            if isinstance(y, Operand):
                if y._layout.backend is not HOST:
                    cuda.synchronize(y._backend.device)
                    at, self.on_gpu = perf_counter(), True
                if not y._memory.version:  # else it was written in place
                    size, made = size + y._layout.size * y._layout.dtype.itemsize, id(y._memory)
        shapes = tuple([x.shape for x in args if isinstance(x, Operand)]) if self.shapes else ()
        self.entries += at - self.resumed, "applied", _light(op), (node := mode.differentiating) and node.age
        self.entries += Node.of(None).age, size, made, shapes
        for x in args if type(op) is Fused else ():
            if isinstance(x, Operand):
                self.entries.append(id(x._memory))
        self.entries.append(None)
        self.resumed = perf_counter()

    def differentiated(self, node: Node, grads: Sequence[Any], results: Sequence[Any]) -> None:
        self.note(perf_counter(), "differentiated", _light(node.op))


def _light(op: Any) -> Any:
    """An op; or for a `Function` its class, which keeps no array alive."""
    return op.function if type(op) is Call else op


@dataclass(eq=False)
class _Span:
    """One call of a module, or one `record_function` block."""

    owner: Any
    parent: _Span | None
    #: The age of the node in whose backward it began.
    during: int | None
    start: float
    end: float = 0


@dataclass(eq=False)
class _Slice:
    """A stretch of time with one use, in microseconds. The slices of a profile follow each other without a gap."""

    name: str
    start: float
    time: float
    span: _Span | None
    #: In backward: the slice of the forward op, or this one itself if that came before the profile.
    cause: _Slice | None = None
    calls: int = 0
    size: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()
    fusable: bool = False


def _chain(span: _Span | None) -> Iterator[_Span]:
    while span:
        yield span
        span = span.parent


class _Timeline:
    """A log as slices and spans."""

    def __init__(self, log: _Log) -> None:
        self.slices: list[_Slice] = []
        self.total, spans, span, before, entries = 0.0, list[_Span](), None, "", iter(log.entries)
        # Ages fall, so a node was made by the first op after which the count had passed it.
        makers: list[tuple[int, _Slice | None]] = []
        formulas, backward = dict[int, _Slice | None](), defaultdict[int, list[_Slice]](list)
        for seconds, event, subject, age in zip(*[entries] * 4):
            name = subject.__name__ if isinstance(subject, type) else getattr(subject, "name", "")
            is_work = event == "applied" and (before == "launching" or isinstance(subject, type))
            use = name if is_work else _COMPILING if before == "preparing" else _PYTHON
            self.slices.append(piece := _Slice(use, self.total, seconds * 1e6, span, calls=use == _COMPILING))
            self.total, before = self.total + piece.time, event
            # A checkpoint runs modules forward in the midst of backward.
            if age is not None and not (span and span.during == age):
                maker = bisect.bisect(makers, -age, key=itemgetter(0))
                piece.cause = (maker < len(makers) and makers[maker][1]) or piece
                backward[age].append(piece)
            if event == "applied":
                count, size, made, shapes = itertools.islice(entries, 4)
                reads = [*iter(entries.__next__, None)]
                makers.append((-count, piece.cause or piece))
                piece.size = size if is_work and not isinstance(subject, type) else 0
                if is_work and not piece.cause:
                    piece.calls, piece.shapes, formulas[made] = 1, shapes, piece if made and reads else None
                    for other in filter(None, (formulas.get(x) for x in reads if x != made)):
                        if other.span is span:
                            other.fusable = piece.fusable = True
            elif event == "differentiated":
                self.slices.append(last := _Slice(name, self.total, 0, span, piece.cause, calls=1))
                for each in *backward.pop(age, ()), last:
                    if each.name != _COMPILING and (each.name != _PYTHON or isinstance(subject, type)):
                        each.name, each.shapes = f"{name} backward", (each.cause or each).shapes
            elif event == "enter":
                spans.append(span := _Span(subject, span, age, self.total))
            elif event == "leave" and span and span.owner is subject:  # else it began before the profile
                span.end, span = self.total, span.parent
            elif event == "start":
                makers.append((-subject, None))
        for unfinished in _chain(span):
            unfinished.end = self.total
        self.names, self.on_gpu = _names(spans), log.on_gpu


def _names(spans: Sequence[_Span]) -> dict[_Span, str]:
    """A block's label, or a module's path from the outermost one that holds it, with its class."""
    known, roots = dict[int, str](), Counter[str]()
    modules = {id(span.owner): span.owner for span in spans if isinstance(span.owner, Module)}.values()
    below = {id(x) for module in modules for path, x in module.named_modules() if path}
    for module in (module for module in modules if id(module) not in below):
        roots[root := type(module).__name__] += 1
        for path, x in module.named_modules(prefix=root if roots[root] == 1 else f"{root}#{roots[root]}"):
            known.setdefault(id(x), path if x is module else f"{path} ({type(x).__name__})")
    return {span: known.get(id(span.owner), getattr(span.owner, "name", "module")) for span in spans}


class record_function(ContextDecorator):
    """Give a block or a function a row of its own in any profile that is running."""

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


_running: dict[int, _Log] = {}  # by thread
_lock = threading.Lock()
_plain_call: Callable[..., Any] = Module.__call__


def _timed_call(self: Module, /, *args: Any, **kwargs: Any) -> Any:
    """`Module.__call__` while a profile runs. A test in the real one would cost every program something."""
    at = perf_counter()
    if (log := _running.get(threading.get_ident())) is None:
        return _plain_call(self, *args, **kwargs)
    log.note(at, "enter", self)
    try:
        return _plain_call(self, *args, **kwargs)
    finally:
        log.note(perf_counter(), "leave", self)


@dataclass
class Row:
    """The sums for one op, module or block, under PyTorch's names. Times are in microseconds."""

    key: str
    is_op: bool
    input_shapes: tuple[tuple[int, ...], ...] = ()
    count: int = 0
    cpu_time_total: float = 0
    #: The part of the total that was spent in backward.
    backward_time_total: float = 0
    #: The bytes of all new results, whether or not they were freed again.
    cpu_memory_usage: int = 0

    @property
    def self_cpu_time_total(self) -> float:
        """Zero for a module or a block, whose time is in the ops' rows too."""
        return self.cpu_time_total if self.is_op else 0

    @property
    def cpu_time(self) -> float:
        """The mean of a call."""
        return self.cpu_time_total / max(self.count, 1)


class Rows(list[Row]):
    """What `key_averages` gives."""

    notes: Sequence[str] = ()

    def table(
        self,
        sort_by: str | None = None,
        row_limit: int = 100,
        *,
        max_name_column_width: int = 55,
        header: str | None = None,
    ) -> str:
        """The ops, slowest first; the modules and blocks, in order; and what would help. -1 lifts the limit."""
        key = (sort_by or "").removeprefix("self_").replace("cuda", "cpu").replace("device", "cpu")
        if sort_by and key not in (keys := ("cpu_time", "cpu_time_total", "cpu_memory_usage", "count")):
            raise ValueError(f"table: cannot sort by {sort_by!r}; choose from {', '.join(keys)}")
        total, parts = sum(row.self_cpu_time_total for row in self), [header] if header else []
        width = max(max_name_column_width, 4)
        for is_op, title in (True, "Op"), (False, "Module or block"):
            rows = [row for row in self if row.is_op == is_op]
            if key or is_op:
                rows.sort(key=lambda row: -getattr(row, key or "cpu_time_total"))
            shown = rows if row_limit < 0 else rows[:row_limit]
            cells = [[title, "Calls", "Time", "Share", "" if is_op else "Backward", "Allocated", ""]]
            for row in shown:
                name = row.key if len(row.key) <= width else f"...{row.key[3 - width :]}"
                time = [_ms(row.cpu_time_total), f"{row.cpu_time_total / (total or 1):.1%}"]
                rest = ["" if is_op else _ms(row.backward_time_total), f"{row.cpu_memory_usage / 1000:,.1f} kB"]
                cells.append([name, str(row.count or ""), *time, *rest, " ".join(map(str, row.input_shapes))])
            first, *widths = (max(map(len, column)) for column in zip(*cells))
            lines = [a.ljust(first) + "".join(x.rjust(n and n + 3) for x, n in zip(b, widths)) for a, *b in cells]
            parts += ["\n".join(lines + [f"and {len(rows) - len(shown)} more"] * (shown != rows))] * bool(rows)
        return "\n\n".join([*parts, "\n".join(self.notes)])

    def __str__(self) -> str:
        return self.table()


def _ms(microseconds: float) -> str:
    return f"{microseconds / 1000:,.3f} ms"


class profile:
    """Time what this thread does inside a `with` block, or between `start` and `stop`.

    All `activities`, bytes and modules are always recorded. `on_trace_ready` is called with the profile at its end.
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
        self._log: _Log | None = None

    def start(self) -> None:
        """Begin, and forget what an earlier run recorded."""
        if threading.get_ident() in _running:
            raise RuntimeError("a profile is already running in this thread")
        with _lock:
            Module.__call__ = _timed_call  # type: ignore[method-assign, assignment]
            self._log = _running[threading.get_ident()] = log = _Log(self._shapes)
        mode.observers = (log, *mode.observers)  # first, since another may apply ops when it is told of one
        self._began, self._thread = log.resumed, threading.get_native_id()
        log.note(log.resumed, "start", Node.of(None).age)

    def stop(self) -> None:
        """End, in the thread that began."""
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
        """Nothing, as in PyTorch without a schedule."""

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _finished(self) -> _Timeline:
        if self._log is None or self._log in _running.values():
            raise RuntimeError("the profile has not finished; read it after its with block, or after stop()")
        return _Timeline(self._log)

    def key_averages(self, group_by_input_shape: bool = False) -> Rows:
        """A row for each op, for compiling, for Python's overhead, and for each module and block."""
        if group_by_input_shape and not self._shapes:
            raise ValueError("key_averages: group_by_input_shape needs profile(record_shapes=True)")
        timeline, ops = self._finished(), dict[object, Row]()
        names, own = timeline.names, _ms(self._lasted - timeline.total)
        scopes = {name: Row(name, False, count=count) for name, count in Counter(names.values()).items()}
        for piece in timeline.slices:
            shapes = piece.shapes if group_by_input_shape else ()
            row = ops.setdefault((piece.name, shapes), Row(piece.name, True, shapes))
            row.count += piece.calls
            caused = [span for span in _chain((piece.cause or piece).span) if isinstance(span.owner, Module)]
            for each in row, *map(scopes.__getitem__, {names[span] for span in (*_chain(piece.span), *caused)}):
                each.cpu_time_total += piece.time
                each.backward_time_total += piece.time if piece.cause else 0
                each.cpu_memory_usage += piece.size
        rows = Rows([*ops.values(), *scopes.values()])
        rows.notes = [f"Total: {_ms(timeline.total)}, without the profiler's own {own}.", *_advice(timeline)]
        return rows

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write Trace Event JSON, which Perfetto and chrome://tracing open."""
        timeline = self._finished()
        names, common = timeline.names, {"ph": "X", "pid": os.getpid(), "tid": self._thread}
        events = [{"name": names[x], "cat": "scope", "ts": x.start, "dur": x.end - x.start, **common} for x in names]
        for x in timeline.slices:
            if x.name != _PYTHON and x.time:
                span = (x.cause or x).span
                args = {"in": span and names[span], "bytes": x.size, "shapes": x.shapes}
                events.append({"name": x.name, "cat": "op", "ts": x.start, "dur": x.time, "args": args, **common})
        Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}), encoding="utf-8")


def _advice(timeline: _Timeline) -> Iterator[str]:
    slices, total = timeline.slices, timeline.total or 1
    if (share := sum(x.time for x in slices if x.name == _COMPILING) / total) > 0.2:
        yield f"Compiling took {share:.0%}, and happens once: run a few steps before the profile."
        return
    places: dict[str, list[_Slice]] = {}
    for x in slices:
        if (forward := x.cause or x).fusable and x.name != _PYTHON:
            owner = forward.span and forward.span.owner
            place = type(owner).__name__ if isinstance(owner, Module) else owner.name if owner else "the outermost code"
            places.setdefault(place, []).append(x)
    for place, found in places.items():
        if (share := sum(x.time for x in found) / total) > 0.1:
            names = ", ".join(dict.fromkeys(x.name for x in found if not x.cause))
            yield f"mg.fuse would help in {place}: {share:.0%} goes to elementwise ops that feed each other ({names})."
    waits = [min(x.time, _LONGEST_DISPATCH) for x in slices if x.name == _PYTHON]
    could = not timeline.on_gpu and not any(x.name.startswith("compiled ") for x in slices)
    if (share := sum(waits) / total) > 0.25 and could and sum(x.calls for x in slices) >= 10:
        yield f"mg.compile would help: {share:.0%} goes to Python between small ops."
