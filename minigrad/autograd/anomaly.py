"""Anomaly mode: stop at the op that makes the first NaN, forward or backward."""

import weakref
from collections.abc import Iterable, Iterator, Sequence

from ..engine.mode import Observer, mode, observing
from ..engine.node import Arg, Differentiable, Node
from ..runtime.callers import Site, call_site
from ..runtime.interrupts import block
from ..tensors.tensor import Tensor


class _Detector(Observer):
    def __init__(self) -> None:
        #: For each node, the line that made it, and whether it was given NaN.
        self.origins: dict[weakref.ref[Node], tuple[Site, bool]] = {}

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        # A backward is judged as a whole, below. An op without arguments leaves its result unset.
        nans = _count_nans(results) if args and mode.differentiating is None else 0
        # What an op has overwritten tells nothing.
        written = [y._array for y in results if isinstance(y, Tensor)]
        inputs = [x for x in args if isinstance(x, float) or (isinstance(x, Tensor) and not _among(x._array, written))]
        inherited = bool(nans and _count_nans(inputs))
        if nans and not inherited:
            raise RuntimeError(
                f"{op.name} made the first NaN, in {nans} element{'s' * (nans != 1)} of its result\n"
                + "".join(f"  input {i}: {_summary(x)}\n" for i, x in enumerate(args) if _among(x, inputs))
                + f"called from {call_site().quoted()}"
            )
        if node is not None:
            self.origins[weakref.ref(node, self.origins.pop)] = call_site(), inherited

    def differentiated(self, node: Node, grads: Sequence[Arg], results: Sequence[Arg]) -> None:
        for position, (grad, edge) in enumerate(zip(results, node.edges)):
            if edge is not None and grad is not None and _count_nans([grad]):
                upstream = [each for each in grads if each is not None]
                site, inherited = self.origins.get(weakref.ref(node), (None, False))
                how = "was given" if inherited or _count_nans(upstream) else "made the first"
                raise RuntimeError(
                    f"the backward of {node.name()} {how} NaN; it is in the gradient of input {position}\n"
                    + "".join(f"  upstream gradient: {_summary(each)}\n" for each in upstream)
                    + (f"forward was called from {site.quoted()}" if site else "run forward in anomaly mode too")
                )


def _among(x: object, others: Iterable[object]) -> bool:
    return any(x is y for y in others)


def _count_nans(values: Iterable[Arg]) -> int:
    with observing(instead=True):
        return sum(
            int(x.detach().isnan().sum()) if isinstance(x, Tensor) else x != x
            for x in values
            if isinstance(x, float) or (isinstance(x, Tensor) and x.is_floating_point())
        )


def _summary(x: Arg) -> str:
    if not isinstance(x, Tensor):
        return repr(x)
    values = x._on_host().astype(float)
    return f"{x.dtype}, shape {x.shape}" + (f", from {values.min():.6g} to {values.max():.6g}" if values.size else "")


class set_detect_anomaly:
    """Turn anomaly detection on or off: for the rest of this thread, or for a `with` block. See `detect_anomaly`."""

    def __init__(self, mode: bool) -> None:
        self._before = _switch(_Detector() if mode else None)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch(self._before)


def _switch(detector: Observer | None) -> Observer | None:
    """Make `detector` the only one, and return the one before it."""
    before = next((each for each in mode.observers if isinstance(each, _Detector)), None)
    others = [each for each in mode.observers if each is not before]
    mode.observers = (*others, before or detector) if detector else tuple(others)
    return before


@block
def detect_anomaly() -> Iterator[None]:
    """Inside a `with` block, raise an error at the first op that gives NaN, forward or backward.

    The error names the op and the line that called it.

    Example:
        >>> with mg.autograd.detect_anomaly():
        ...     mg.tensor([-1.0]).sqrt()
        Traceback (most recent call last):
            ...
        RuntimeError: ...sqrt made the first NaN...
    """
    with observing(*[_Detector()] * (not any(isinstance(each, _Detector) for each in mode.observers))):
        yield
