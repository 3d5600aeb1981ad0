"""Ops that check values and have no result."""

from collections.abc import Callable

from ..engine.op import Inputs, Op
from ..kernels.indexing import check_range, refuse
from ..runtime.arrays import Backend, Launch, Layout


class _Check(Op):
    def infer(self, *inputs: Layout) -> tuple[Layout, ...]:
        return ()

    def can_raise(self, inputs: Inputs) -> bool:
        return True


class CheckRange(_Check):
    """Raises unless every id is from 0 up to `count`, or is `ignored`. A GPU raises at the next read."""

    caller: str
    count: int
    ignored: int | None = None

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return check_range(backend, self.caller, inputs[0], 0, self.count, self.ignored)


class Refuse(_Check):
    """Raises if any element of a bool tensor is true. Unlike an `if`, a compiled step can do this again.

    Of a further tensor of that shape, an element at fault fills a {} in the message. A GPU raises at the next read.
    """

    error: Callable[[str], Exception]
    message: str

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        return refuse(backend, self.error, self.message, *inputs)
