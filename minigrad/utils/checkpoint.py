"""Recomputation: keep a function's inputs and not its activations, and run it again in backward.

The function's ops stay on the tape as they are. Only what their nodes keep is replaced by a promise, so
captured parameters, hooks, `autograd.grad` and `create_graph` need no special care.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ..engine.mode import Observer, mode, observing
from ..engine.node import Arg, Differentiable, Memory, Node, Saved, Version
from ..engine.op import View
from ..engine.operand import wrap
from ..engine.random import get_rng_state, set_rng_state
from ..engine.trees import leaves
from ..formula.symbol import Symbol
from ..formula.value import where
from ..ops.autocast import autocast_state
from ..ops.checks import Refuse
from ..ops.fused import fused
from ..ops.gathers import AddAt, AddInto
from ..ops.reductions import Cumsum
from ..runtime.checks import InplaceError
from ..runtime.dtypes import FLOATS, HALVES, DType, finfo, float64
from ..tensors.creation import arange
from ..tensors.functions import stack
from ..tensors.grad_mode import enable_grad, no_grad
from ..tensors.tensor import Tensor

__all__ = ["checkpoint", "get_device_states", "set_device_states"]
_T = TypeVar("_T")


def checkpoint(
    function: Callable[..., _T],
    *args: object,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: object,
) -> _T:
    """Call a function without saving its activations, and run it again in backward. This trades time for memory.

    The second run has the same dropout masks and autocast mode.

    Args:
        function: A function or module. It must compute the same both times.
        *args: Its arguments.
        use_reentrant: Accepted for PyTorch's sake. Both values give the same gradients.
        preserve_rng_state: Restore the random state for the second run.
        **kwargs: Its keyword arguments.

    Returns:
        `function(*args, **kwargs)`.

    Example:
        >>> x = mg.tensor([3.0], requires_grad=True)
        >>> mg.utils.checkpoint.checkpoint(lambda x: (x * x).relu(), x).backward()
        >>> x.grad
        tensor([6.])
    """
    if not mode.recording:
        return function(*args, **kwargs)
    replay = _Replay(function, args, kwargs, preserve_rng_state)
    with observing(replay):
        output = function(*args, **kwargs)
    replay.seal()
    return output


def get_device_states(*args: object) -> tuple[list[int], list[tuple[int, int]]]:
    """The GPU index of each tensor in `args` that is on a GPU, and the random state, which all devices share."""
    devices = [x.device.index or 0 for x in leaves(args) if isinstance(x, Tensor) and x.is_cuda]
    return devices, [get_rng_state() for _ in devices]


def set_device_states(devices: Sequence[int], states: Sequence[tuple[int, int]], *, device_type: object = None) -> None:
    """Restore what `get_device_states` returned."""
    for state in states:
        set_rng_state(state)


def _tamed(x: Symbol) -> Symbol:
    """The huge numbers of a mask would drown all others."""
    x = x.to(float64)
    return where(x.abs() < 1e30, x, where(x > 0, 3.0, where(x < 0, 5.0, 7.0)))


@fused
def _digest(x: Symbol) -> Symbol:
    """For each row, a number that changes with the value and the place of any element."""
    x = _tamed(x)
    return (x * (x._call("uniform", (x.zeros(), 1.0, 2.0, 0.0)) + 1)).sum(-1, keepdim=True)


@fused
def _squares(x: Symbol) -> Symbol:
    return _tamed(x).square().sum(-1, keepdim=True)


def _noise(dtype: DType) -> float:
    """By how much of an array's norm its digest may change when sums are taken in another order."""
    return finfo(dtype).eps * (8 if dtype in HALVES else 1 << 14)


class _Entry(NamedTuple):
    """A recorded op: its name, its tensors' dtypes and shapes, its numbers, and which want a gradient."""

    name: str
    args: list[str | float]
    needs: tuple[bool, ...]

    @classmethod
    def of(cls, node: Node, args: Sequence[Arg]) -> _Entry:
        known = [x for x in args if isinstance(x, Tensor | int | float)]
        return cls(node.name(), [f"{x.dtype} {x.shape}" if isinstance(x, Tensor) else x for x in known], node.needs)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(map(str, self.args))})"


class _Log(Observer):
    """What one run recorded: its ops, and a digest of each array that they kept."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.digests: dict[int, list[Tensor]] = {}
        self.saved: dict[int, list[Saved]] = {}
        #: Each attribute of a module or tensor that the run has set, with its value before.
        self.assigned: list[tuple[object, str, object]] = []

    def assigning(self, owner: object, name: str) -> None:
        if name in vars(owner) or isinstance(owner, Tensor):
            self.assigned.append((owner, name, getattr(owner, name)))

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        if node is None:
            return
        if isinstance(node.saved, list):  # else it keeps nothing, or an enclosing checkpoint came first
            kept = [wrap(array, layout, memory, None) for _, array, layout, memory, _ in node.saved if memory]
            if kept:
                with observing(instead=True):
                    self.digests[len(self.entries)] = [_digest(x).sum() for x in kept]
                self.take(len(self.entries), node, kept)
        self.entries.append(_Entry.of(node, args))

    def take(self, index: int, node: Node, kept: Sequence[Tensor]) -> None:
        """Called for each node that keeps arrays."""
        self.saved[index] = list(node.saved or ())


class _Replay(_Log):
    """Takes the arrays out of the nodes of the first run, and can make them again."""

    def __init__(
        self, function: Callable[..., object], args: Sequence[object], kwargs: dict[str, Any], rng: bool
    ) -> None:
        super().__init__()
        # Aliases, because an argument that is later edited in place would point back at these nodes.
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        aliases = {id(x): x._alias(x._current_edge()) for x in given}
        self.function, self.args = function, [aliases.get(id(x), x) for x in args]
        self.kwargs = {name: aliases.get(id(x), x) for name, x in kwargs.items()}
        self.rng_state, self.autocast = get_rng_state() if rng else None, autocast_state.dtypes
        self.promises: dict[int, weakref.ref[_Promise]] = {}
        #: The versions of the memory that the function reads but does not write.
        self.read = {x._memory: x._memory.version for x in given}
        self.written: set[Memory] = set()
        #: What it edits that was there before, such as running statistics.
        self.edited: list[Tensor] = []
        self.created: set[Memory] = set()
        #: Whether the second run is sure to add in the same order. On a GPU a fused kernel or an atomic sum may not.
        self.is_exact = not any(observer.stays and observer.needs_ops for observer in mode.observers)  # `compile`
        #: The noise of the coarsest dtype on a GPU, and the sum of the squares of each array that it may affect.
        self.noise = 0.0
        self.squares: dict[int, list[Tensor]] = {}

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        for x in args:
            if isinstance(x, Tensor) and x._memory not in self.written:
                self.read.setdefault(x._memory, x._memory.version)
        if not isinstance(op, View):
            edited = {y._memory for y in results if isinstance(y, Tensor) and y._memory.version} - self.created
            self.edited += [x for x in args if isinstance(x, Tensor) and x._memory in edited]
            self.written.update(y._memory for y in results if isinstance(y, Tensor))
            self.created.update(y._memory for y in results if isinstance(y, Tensor) and not y._memory.version)
        for y in results:
            if isinstance(y, Tensor) and y.is_cuda and y.dtype in FLOATS:
                self.noise = max(self.noise, _noise(y.dtype))
                self.is_exact &= not isinstance(op, AddAt | AddInto | Cumsum)
        super().applied(op, args, results, node)

    def take(self, index: int, node: Node, kept: Sequence[Tensor]) -> None:
        if self.noise and not self.is_exact:
            with observing(instead=True):
                self.squares[index] = [_squares(x).sum() for x in kept]
        node.saved = promise = _Promise(self, [(memory, version) for *_, memory, version in node.saved or ()])
        self.promises[index] = weakref.ref(promise)

    def made(self, x: Tensor) -> None:
        self.created.add(x._memory)

    def seal(self) -> None:
        """End the first run."""
        for x in (*self.args, *self.kwargs.values()):
            if isinstance(x, Tensor) and x._memory.version != self.read[x._memory]:
                raise InplaceError("checkpoint: the function edits an argument in place, so it cannot be run again")
        self.read = {memory: version for memory, version in self.read.items() if memory not in self.written}
        self.written, self.created, self.assigned = set(), set(), []

    def run(self) -> None:
        """Fulfil all the promises."""
        if any(memory.version != version for memory, version in self.read.items()):
            raise InplaceError(
                "checkpoint: a tensor that the function reads was modified by an in-place operation, so the "
                "activations cannot be computed again; edit a .clone(), or make the edit after backward"
            )
        log, rng_state, autocast = _Log(), get_rng_state(), autocast_state.dtypes
        others = [each for each in mode.observers if not isinstance(each, _Log) and not each.stays]
        with observing(instead=True), no_grad():
            contents = [x.clone() for x in self.edited]
        try:
            set_rng_state(self.rng_state or rng_state)
            autocast_state.dtypes = self.autocast
            with observing(*others, log, instead=True), enable_grad():
                self.function(*self.args, **self.kwargs)
        finally:
            set_rng_state(rng_state)
            autocast_state.dtypes = autocast
            # The first run has had the side effects already.
            with observing(instead=True), no_grad():
                for x, content in zip(self.edited, contents):
                    x.copy_(content)
            for owner, name, value in reversed(log.assigned):
                object.__setattr__(owner, name, value)
        for first, second in zip(self.entries, [*log.entries, "nothing"]):
            if repr(first) != repr(second):  # as text, NaN equals NaN
                raise RuntimeError(
                    f"checkpoint: the function first ran {first}, but now runs {second}. It must do the same "
                    "both times: was it frozen or switched to eval in between, or is preserve_rng_state off?"
                )
        self._check_values(log)
        for index, weak in self.promises.items():
            if (promise := weak()) is not None:
                promise.saved = log.saved[index]

    def _check_values(self, log: _Log) -> None:
        """The gradients are right exactly if the nodes get back what they gave away."""
        places = [(index, number) for index, digests in self.digests.items() for number in range(len(digests))]
        device = self.digests[places[0][0]][0].device
        with observing(instead=True):
            first, second = (stack([run[i][n].to(device) for i, n in places]) for run in (self.digests, log.digests))
            allowed: Tensor | float = 0.0
            if self.squares:
                zero = first.new_zeros(())
                squares = stack([self.squares[i][n].to(device) if i in self.squares else zero for i, n in places])
                allowed = self.noise * squares.sqrt()
            error = _Differs(tuple(self.entries[index].name for index, _ in places))
            Refuse(error, "{}")((first - second).abs() > allowed, arange(len(places), device=device))


@dataclass(frozen=True)
class _Differs:
    """Makes the error for one of the kept arrays, given the names of their ops."""

    names: tuple[str, ...]

    def __call__(self, number: str) -> RuntimeError:
        return RuntimeError(
            f"checkpoint: {self.names[int(number)]} has different values when recomputed. The function must "
            "compute the same both times: does it read state that it updates, or that has changed?"
        )


class _Promise:
    """Stands in for `Node.saved`. The first one to be read runs the function again."""

    def __init__(self, replay: _Replay, guards: list[tuple[Memory | None, Version]]) -> None:
        self.replay, self.guards = replay, guards
        self.saved: list[Saved] | None = None

    def __iter__(self) -> Iterator[Saved]:
        if self.saved is None:
            self.replay.run()
        assert self.saved is not None
        for (position, array, layout, memory, version), (first, then) in zip(self.saved, self.guards):
            # An edit of either run's array makes it unfit.
            yield position, array, layout, *((memory, version) if first and first.version == then else (first, then))
