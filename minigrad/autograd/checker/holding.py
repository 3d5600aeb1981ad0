"""`hold_detached`: what the tape takes for constants, finite differences must take for constants too."""

from collections import Counter
from collections.abc import Sequence

from ...engine.mode import Observer, mode, observing
from ...engine.node import Arg, Node
from ...runtime.callers import call_site
from ...tensors.grad_mode import no_grad
from ...tensors.tensor import Tensor


class Holding(Observer):
    """Watches one call, and gives each value that is detached, or made under `no_grad`, that of the `first` call."""

    enters_functions = False

    def __init__(self, first: dict[object, Tensor]) -> None:
        self.first, self.counts = first, Counter[object]()

    def detaching(self, x: Tensor) -> None:
        self._hold(x, in_place=False)

    def applied(self, op: Arg, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        if not mode.recording and any(isinstance(x, Tensor) and x._edge for x in args):
            for y in results:
                if isinstance(y, Tensor):
                    self._hold(y, in_place=not op.is_view and y._memory.version > 0)

    def _hold(self, x: Tensor, in_place: bool) -> None:
        if mode.differentiating is None:
            self.counts[place := (call_site(), x.shape, x.dtype)] += 1
            with observing(instead=True), no_grad():
                held = self.first.setdefault((place, self.counts[place]), x.clone())
                if x._layout.batched:
                    raise ValueError("gradcheck: hold_detached cannot hold a value inside vmap")
                if in_place:
                    x.copy_(held)
                else:
                    x._share(held.clone())
                    x._origin = None
