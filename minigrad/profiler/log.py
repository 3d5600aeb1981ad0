"""What the profiler notes while a program runs."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from ..autograd.function import Call
from ..engine.mode import Observer, mode
from ..engine.node import Arg, Differentiable, Node
from ..engine.operand import Operand
from ..ops.fused import Fused
from ..runtime.cuda import CudaBackend, backends_in_use


class Log(Observer):
    """Notes each event with the time since it last returned, so its own time is in no entry.

    The list is flat and nothing is worked out yet: an object for each event would slow the program itself.
    """

    stays, needs_ops = True, False

    def __init__(self, shapes: bool) -> None:
        self.entries: list[Any] = []
        self.shapes, self.resumed = shapes, perf_counter()
        #: The event that each GPU was given before the op that is running.
        self._starts: dict[CudaBackend, Any] = {}

    def note(self, at: float, event: str, subject: object) -> None:
        node = mode.differentiating
        self.entries += at - self.resumed, event, subject, node and node.age
        self.resumed = perf_counter()

    def preparing(self, op: Differentiable) -> None:
        self.note(perf_counter(), "preparing", None)

    def launching(self, op: Differentiable) -> None:
        at = perf_counter()
        if gpus := backends_in_use():
            self._starts = {gpu: gpu.mark() for gpu in gpus}
        self.note(at, "launching", None)

    def _events(self, values: Sequence[object]) -> tuple[tuple[CudaBackend, Any, Any], ...]:
        """Those before and after an op, on each GPU where it worked. A replay may not say which those are."""
        starts, self._starts = self._starts, {}
        used = {x._layout.backend for x in values if isinstance(x, Operand)}
        return tuple((gpu, start, gpu.mark()) for gpu, start in starts.items() if gpu in used or not used)

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        at, size, made = perf_counter(), 0, None
        events = self._events((*args, *results)) if self._starts else ()
        for y in results:
            if isinstance(y, Operand) and not y._memory.version:  # else it was written in place
                size, made = size + y._layout.nbytes, id(y._memory)
        shapes = tuple([x.shape for x in args if isinstance(x, Operand)]) if self.shapes else ()
        self.entries += at - self.resumed, "applied", _light(op), (node := mode.differentiating) and node.age
        self.entries += Node.of(None).age, size, made, shapes, events
        for x in args if type(op) is Fused else ():
            if isinstance(x, Operand):
                self.entries.append(id(x._memory))
        self.entries.append(None)
        self.resumed = perf_counter()

    def differentiated(self, node: Node, grads: Sequence[Arg], results: Sequence[Arg]) -> None:
        self.note(perf_counter(), "differentiated", _light(node.op))


def _light(op: object) -> Any:
    """An op; or for a `Function` its class, which keeps no array alive."""
    return op.function if type(op) is Call else op
