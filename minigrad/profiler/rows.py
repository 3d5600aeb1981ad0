"""A timeline summed up: its rows, their table, and what would help."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..nn.module import Module
from .timeline import COMPILING, PYTHON, Slice, Timeline

_LONGEST_DISPATCH = 50  # microseconds. A longer wait between two ops is the program's own work.
_KEYS = "cpu_time", "cpu_time_total", "device_time", "device_time_total", "cpu_memory_usage", "count"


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
    #: The time that GPUs spent on its work.
    device_time_total: float = 0

    @property
    def self_cpu_time_total(self) -> float:
        """Zero for a module or a block, whose time is in the ops' rows too."""
        return self.cpu_time_total if self.is_op else 0

    @property
    def cpu_time(self) -> float:
        """The mean of a call."""
        return self.cpu_time_total / max(self.count, 1)

    @property
    def self_device_time_total(self) -> float:
        """Zero for a module or a block."""
        return self.device_time_total if self.is_op else 0

    @property
    def device_time(self) -> float:
        """The mean of a call."""
        return self.device_time_total / max(self.count, 1)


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
        on_gpu = any(row.device_time_total for row in self)
        key = (sort_by or "").removeprefix("self_").replace("cuda", "device").replace("device_memory", "cpu_memory")
        if sort_by and key not in _KEYS:
            raise ValueError(f"table: cannot sort by {sort_by!r}; choose from {', '.join(_KEYS)}")
        key, usual = (key, "device_time_total") if on_gpu else (key.replace("device", "cpu"), "cpu_time_total")
        total, parts = sum(row.self_cpu_time_total for row in self), [header] if header else []
        width = max(max_name_column_width, 4)
        for is_op, title in (True, "Op"), (False, "Module or block"):
            rows = [row for row in self if row.is_op == is_op]
            if key or is_op:
                rows.sort(key=lambda row: -getattr(row, key or usual))
            shown = rows if row_limit < 0 else rows[:row_limit]
            cells = [[title, "Calls", "Time", "Share", "GPU" * on_gpu, "" if is_op else "Backward", "Allocated", ""]]
            for row in shown:
                name = row.key if len(row.key) <= width else f"...{row.key[3 - width :]}"
                time = [milliseconds(row.cpu_time_total), f"{row.cpu_time_total / (total or 1):.1%}"]
                time.append(milliseconds(row.device_time_total) * on_gpu)
                rest = [
                    "" if is_op else milliseconds(row.backward_time_total),
                    f"{row.cpu_memory_usage / 1000:,.1f} kB",
                ]
                cells.append([name, str(row.count or ""), *time, *rest, " ".join(map(str, row.input_shapes))])
            first, *widths = (max(map(len, column)) for column in zip(*cells))
            lines = [a.ljust(first) + "".join(x.rjust(n and n + 3) for x, n in zip(b, widths)) for a, *b in cells]
            parts += ["\n".join(lines + [f"and {len(rows) - len(shown)} more"] * (shown != rows))] * bool(rows)
        return "\n\n".join([*parts, "\n".join(self.notes)])

    def __str__(self) -> str:
        return self.table()


def milliseconds(microseconds: float) -> str:
    """A time as the table shows it."""
    return f"{microseconds / 1000:,.3f} ms"


def advice(timeline: Timeline) -> Iterator[str]:
    """The lines below the table."""
    slices, total = timeline.slices, timeline.total or 1
    if (share := sum(x.time for x in slices if x.name == COMPILING) / total) > 0.2:
        yield f"Compiling took {share:.0%}, and happens once: run a few steps before the profile."
        return
    is_waiting = timeline.device_total > total  # for the GPU, so that Python's time is hidden
    places: dict[str, list[Slice]] = {}
    for x in slices:
        if (forward := x.cause or x).fusable and x.name != PYTHON:
            owner = forward.span and forward.span.owner
            place = type(owner).__name__ if isinstance(owner, Module) else owner.name if owner else "the outermost code"
            places.setdefault(place, []).append(x)
    for place, found in places.items():
        on_gpus = sum(x.device_time for x in found) / (timeline.device_total or 1)
        if (share := on_gpus if is_waiting else sum(x.time for x in found) / total) > 0.1:
            names = ", ".join(dict.fromkeys(x.name for x in found if not x.cause))
            yield f"mg.fuse would help in {place}: {share:.0%} goes to elementwise ops that feed each other ({names})."
    waits = [min(x.time, _LONGEST_DISPATCH) for x in slices if x.name == PYTHON]
    could = not is_waiting and not any(x.name.startswith("compiled ") for x in slices)
    if (share := sum(waits) / total) > 0.25 and could and sum(x.calls for x in slices) >= 10:
        yield f"mg.compile would help: {share:.0%} goes to Python between small ops."
