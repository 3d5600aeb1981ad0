"""Recomputation: keep a function's inputs and not its activations, and run it again in backward.

The function's ops stay on the tape as they are. Only what their nodes keep is replaced by a promise, so
captured parameters, hooks, `autograd.grad` and `create_graph` need no special care.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from .. import tape
from ..autograd.watching import unobserved
from ..backend.random import get_rng_state, set_rng_state
from ..core.grad_mode import enable_grad
from ..core.tensor import Tensor
from ..ops.matmul import autocast_state
from ..ops.op import InplaceError, Op
from ..tape import Memory, Node

__all__ = ["checkpoint"]
_T = TypeVar("_T")


def checkpoint(
    function: Callable[..., _T],
    *args: Any,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> _T:
    """`function(*args, **kwargs)`, whose activations are computed again in backward instead of being kept.

    The second run has the same dropout masks and autocast mode. Both values of `use_reentrant` give the same
    gradients, so one mechanism serves both.
    """
    if not tape.mode.recording:
        return function(*args, **kwargs)
    replay = _Replay(function, args, kwargs, preserve_rng_state)
    with tape.observing(replay):
        output = function(*args, **kwargs)
    replay.seal()
    return output


class _Log(tape.Observer):
    """Lists the nodes of the second run."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.entries: list[_Entry] = []

    def applied(self, op: Op, args: Sequence[Any], results: Sequence[Any], node: Node | None) -> None:
        if node is not None:
            self.nodes.append(node)
            self.entries.append(_Entry.of(node, args))


class _Entry(NamedTuple):
    """A recorded op: its name, its tensors' dtypes and shapes, its numbers, and which want a gradient."""

    name: str
    args: list[Any]
    needs: tuple[bool, ...]

    @classmethod
    def of(cls, node: Node, args: Sequence[Any]) -> _Entry:
        known = [x for x in args if isinstance(x, Tensor | float)]
        return cls(node.name(), [(x.dtype, x.shape) if isinstance(x, Tensor) else repr(x) for x in known], node.needs)

    def __str__(self) -> str:
        return f"{self.name}({', '.join(x if isinstance(x, str) else f'{x[0]} {x[1]}' for x in self.args)})"


class _Replay(tape.Observer):
    """Takes the arrays out of the nodes of the first run, and can make them again."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], rng: bool) -> None:
        # Aliases, because an argument that is later edited in place would point back at these nodes.
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        aliases = {id(x): Tensor._wrap(x._array, x._current_edge(), x._memory) for x in given}
        self.function, self.args = function, [aliases.get(id(x), x) for x in args]
        self.kwargs = {name: aliases.get(id(x), x) for name, x in kwargs.items()}
        self.rng_state, self.autocast = get_rng_state() if rng else None, autocast_state.dtypes
        self.entries: list[_Entry] = []
        self.promises: dict[int, weakref.ref[_Promise]] = {}
        #: The versions of the memory that the function reads but does not write.
        self.read = {x._memory: x._memory.version for x in given}
        self.written: set[Memory] = set()

    def applied(self, op: Op, args: Sequence[Any], results: Sequence[Any], node: Node | None) -> None:
        for x in args:
            if isinstance(x, Tensor) and x._memory not in self.written:
                self.read.setdefault(x._memory, x._memory.version)
        if not op.is_view:
            self.written.update(y._memory for y in results if isinstance(y, Tensor))
        if node is not None:
            if node.guards and not isinstance(node.kept, _Promise):  # an enclosing checkpoint comes first
                promise = _Promise(self)
                self.promises[len(self.entries)], node.kept = weakref.ref(promise), promise  # type: ignore[assignment]
            self.entries.append(_Entry.of(node, args))

    def seal(self) -> None:
        """End the first run."""
        for x in (*self.args, *self.kwargs.values()):
            if isinstance(x, Tensor) and x._memory.version != self.read[x._memory]:
                raise InplaceError("checkpoint: the function edits an argument in place, so it cannot be run again")
        self.read = {memory: version for memory, version in self.read.items() if memory not in self.written}
        self.written = set()

    def run(self) -> None:
        """Fulfil all the promises."""
        if any(memory.version != version for memory, version in self.read.items() if memory not in self.written):
            raise InplaceError(
                "checkpoint: a tensor that the function reads was modified by an in-place operation, so the "
                "activations cannot be computed again; edit a .clone(), or make the edit after backward"
            )
        log, rng_state, autocast = _Log(), get_rng_state(), autocast_state.dtypes
        try:
            set_rng_state(self.rng_state or rng_state)
            autocast_state.dtypes = self.autocast
            with unobserved(), tape.observing(log), enable_grad():
                self.function(*self.args, **self.kwargs)
        finally:
            set_rng_state(rng_state)
            autocast_state.dtypes = autocast
        for first, second in zip(self.entries, [*log.entries, "nothing"]):
            if first != second:
                raise RuntimeError(
                    f"checkpoint: the function first ran {first}, but now runs {second}. It must do the same "
                    "both times: was it frozen or switched to eval in between, or is preserve_rng_state off?"
                )
        for index, weak in self.promises.items():
            if (promise := weak()) is not None:
                promise.kept = log.nodes[index].kept


class _Promise(Mapping[int, Any]):
    """Stands in for `Node.kept`. The first one to be read runs the function again."""

    def __init__(self, replay: _Replay) -> None:
        self.replay = replay
        self.kept: Mapping[int, Any] | None = None

    def _fulfilled(self) -> Mapping[int, Any]:
        if self.kept is None:
            self.replay.run()
        assert self.kept is not None
        return self.kept

    def __getitem__(self, position: int) -> Any:
        return self._fulfilled()[position]

    def __iter__(self) -> Iterator[int]:
        return iter(self._fulfilled())

    def __len__(self) -> int:
        return len(self._fulfilled())
