"""A log as stretches of time, each charged to an op and to the modules and blocks that caused it."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from ..nn.module import Module
from ..runtime.cuda import CudaBackend
from .log import Log

PYTHON, COMPILING = "Python overhead", "compiling"


@dataclass(eq=False)
class Span:
    """One call of a module, or one `record_function` block."""

    owner: Any
    parent: Span | None
    #: The age of the node in whose backward it began.
    during: int | None
    start: float
    end: float = 0


@dataclass(eq=False)
class Slice:
    """A stretch of time with one use, in microseconds. The slices of a profile follow each other without a gap."""

    name: str
    start: float
    time: float
    span: Span | None
    #: In backward: the slice of the forward op, or this one itself if that came before the profile.
    cause: Slice | None = None
    calls: int = 0
    size: int = 0
    shapes: tuple[tuple[int, ...], ...] = ()
    fusable: bool = False
    #: The name of each GPU on which it queued work, and that work's start and time.
    on_gpus: Sequence[tuple[str, float, float]] = ()

    @property
    def device_time(self) -> float:
        return sum(time for _, _, time in self.on_gpus)


def chain(span: Span | None) -> Iterator[Span]:
    """A span and those around it."""
    while span:
        yield span
        span = span.parent


class Timeline:
    """A log as slices and spans."""

    def __init__(self, log: Log) -> None:
        self.slices: list[Slice] = []
        self._origins: dict[CudaBackend, tuple[Any, float]] = {}
        self.total, spans, span, before, entries = 0.0, list[Span](), None, "", iter(log.entries)
        # Ages fall, so a node was made by the first op after which the count had passed it.
        makers: list[tuple[int, Slice | None]] = []
        formulas, backward = dict[int, Slice | None](), defaultdict[int, list[Slice]](list)
        for seconds, event, subject, age in zip(*[entries] * 4):
            name = subject.__name__ if isinstance(subject, type) else getattr(subject, "name", "")
            is_work = event == "applied" and (before == "launching" or isinstance(subject, type))
            use = name if is_work else COMPILING if before == "preparing" else PYTHON
            self.slices.append(piece := Slice(use, self.total, seconds * 1e6, span, calls=use == COMPILING))
            self.total, before = self.total + piece.time, event
            # A checkpoint runs modules forward in the midst of backward.
            if age is not None and not (span and span.during == age):
                maker = bisect.bisect(makers, -age, key=itemgetter(0))
                piece.cause = (maker < len(makers) and makers[maker][1]) or piece
                backward[age].append(piece)
            if event == "applied":
                count, size, made, shapes, events = itertools.islice(entries, 5)
                piece.on_gpus = [self._on_gpu(piece, *each) for each in events]
                reads = [*iter(entries.__next__, None)]
                makers.append((-count, piece.cause or piece))
                piece.size = size if is_work and not isinstance(subject, type) else 0
                if is_work and not piece.cause:
                    piece.calls, piece.shapes, formulas[made] = 1, shapes, piece if made and reads else None
                    for other in filter(None, (formulas.get(x) for x in reads if x != made)):
                        if other.span is span:
                            other.fusable = piece.fusable = True
            elif event == "differentiated":
                self.slices.append(last := Slice(name, self.total, 0, span, piece.cause, calls=1))
                for each in *backward.pop(age, ()), last:
                    if each.name != COMPILING and (each.name != PYTHON or isinstance(subject, type)):
                        each.name, each.shapes = f"{name} backward", (each.cause or each).shapes
            elif event == "enter":
                spans.append(span := Span(subject, span, age, self.total))
            elif event == "leave" and span and span.owner is subject:  # else it began before the profile
                span.end, span = self.total, span.parent
            elif event == "start":
                makers.append((-subject, None))
        for unfinished in chain(span):
            unfinished.end = self.total
        self.names, self.on_gpu = _names(spans), bool(self._origins)
        self.device_total = sum(x.device_time for x in self.slices)

    def _on_gpu(self, piece: Slice, gpu: CudaBackend, start: object, stop: object) -> tuple[str, float, float]:
        """A GPU's first work is taken to start when it was queued."""
        origin, began = self._origins.setdefault(gpu, (start, piece.start))
        return str(gpu.device), began + gpu.microseconds(origin, start), gpu.microseconds(start, stop)


def _names(spans: Sequence[Span]) -> dict[Span, str]:
    """A block's label, or a module's path from the outermost one that holds it, with its class."""
    known, roots = dict[int, str](), Counter[str]()
    modules = {id(span.owner): span.owner for span in spans if isinstance(span.owner, Module)}.values()
    below = {id(x) for module in modules for path, x in module.named_modules() if path}
    for module in (module for module in modules if id(module) not in below):
        roots[root := type(module).__name__] += 1
        for path, x in module.named_modules(prefix=root if roots[root] == 1 else f"{root}#{roots[root]}"):
            known.setdefault(id(x), path if x is module else f"{path} ({type(x).__name__})")
    return {span: known.get(id(span.owner), getattr(span.owner, "name", "module")) for span in spans}
