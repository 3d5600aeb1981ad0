"""Ops that check values and have no result."""

from collections.abc import Callable

from ..engine.op import Inputs, Op
from ..kernels.cuda import indexing as cuda_indexing
from ..runtime.arrays import Array, Backend, Launch, Layout
from ..runtime.cuda import CudaBackend
from ..runtime.host import HOST


class CheckRange(Op):
    """Raises unless every id is from 0 up to `count`, or is `ignored`. A GPU raises at the next read."""

    caller: str
    count: int
    ignored: int | None = None

    def infer(self, ids: Layout) -> tuple[Layout, ...]:
        return ()

    def can_raise(self, inputs: Inputs) -> bool:
        return True

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        if isinstance(backend, CudaBackend):
            return cuda_indexing.check_range(backend, self.caller, inputs[0], 0, self.count, self.ignored)
        return lambda arrays: HOST.check_range(self.caller, arrays[0], 0, self.count, self.ignored)


class Refuse(Op):
    """Raises if any element of a bool tensor is true. Unlike an `if`, a compiled step can do this again.

    Of a further tensor of that shape, an element at fault fills a {} in the message. A GPU raises at the next read.
    """

    error: Callable[[str], Exception]
    message: str

    def infer(self, *inputs: Layout) -> tuple[Layout, ...]:
        return ()

    def can_raise(self, inputs: Inputs) -> bool:
        return True

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        if isinstance(backend, CudaBackend):
            return cuda_indexing.refuse(backend, self.error, self.message, *inputs)
        return super().prepare(backend, inputs, outputs)

    def run(self, backend: Backend, out: tuple[()], faults: Array, *values: Array) -> None:
        if faults.any():
            named = [str(x[faults][0]) for x in values]
            raise self.error(self.message.format(*named) if named else self.message)
