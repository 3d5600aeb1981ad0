"""Whether the tape saw all that a `Function`'s gradient depends on, so that it can be differentiated again.

It did not if the gradient uses an intermediate of `forward`, a detached tensor or a result of NumPy which varies with
the inputs. A mask or a constant does no harm.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from ..engine.guards.rules import UserObject
from ..engine.mode import Observer
from ..engine.node import Arg, Differentiable, Edge, Kept, Memory, Needs, Node
from ..engine.op import Inputs, Op, layout_of_arg
from ..ops.fused import Fused
from ..ops.shape import Full
from ..runtime.arrays import Layout
from ..runtime.dtypes import FLOATS
from ..tensors.tensor import Tensor

#: Bits for what a value varies with: the `Function`'s inputs, and the gradients that its backward is given.
INPUTS, GRADIENTS = 1, 2


class _Seen(NamedTuple):
    """A tensor as an op met it, without its array."""

    memory: Memory
    layout: Layout
    edge: Edge | None
    is_edited: bool


def _seen(x: Arg) -> Arg:
    if not isinstance(x, Tensor):
        return x
    return tuple.__new__(_Seen, (x._memory, x._layout, x._edge, x._memory.version > 0))  # twice as quick as a call


class Dependence(Observer):
    """Watches one call of `forward` or `backward`. It only takes notes, since most calls are never asked about."""

    enters_functions, follows_reads = False, True

    def __init__(self, sources: Iterable[tuple[Tensor, int]], edges: Collection[Edge | None] = ()) -> None:
        """`sources` says what the given tensors vary with. `edges` are those of the `Function`'s inputs."""
        self.needs_ops, self._edges = bool(edges), edges
        #: What each buffer varies with, and the part of that which the tape has missed.
        self._varies: dict[Memory, int] = defaultdict(int)
        self._missed: dict[Memory, int] = defaultdict(int)
        for x, source in sources:
            self._varies[x._memory] |= source
        self._inputs = {memory for memory, source in self._varies.items() if source == INPUTS}
        #: What the values that Python has read vary with. Any float that comes from Python later may do so too.
        self._read = 0
        #: Views of a detached tensor that was made to require grad again.
        self._detached: set[Node] = set()
        #: The buffers that NumPy was handed, so that it may have written there too.
        self._exposed: set[Memory] = set()
        #: What the ops have made, for as long as anything keeps it.
        self._made: list[tuple[Memory, Callable[[], object]]] = []
        self._notes: list[tuple[Arg, Sequence[Arg], Sequence[Arg], Node | None]] = []

    def applied(self, op: Differentiable, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        self._notes.append((op, [*map(_seen, args)], [*map(_seen, results)], node))
        for y in results:
            if isinstance(y, Tensor) and not (y._origin or y._layout.batched or y._memory.version):
                self._made.append((y._memory, weakref.ref(y._array)))

    def reading(self, x: Tensor) -> None:
        self._notes.append((None, [_seen(x)], (), None))

    def made(self, x: Tensor) -> None:
        self._notes.append((Full(x._layout), [0.0], [_seen(x)], None))  # as if filled with a float from Python

    def missed(self, x: Tensor) -> int:
        """What a tensor varies with unknown to the tape."""
        self._evaluate()
        return self._unrecorded(_seen(x))

    def has_left(self, outputs: Collection[Memory]) -> bool:
        """Whether an intermediate that varies is still kept anywhere, such as in an argument or a closure."""
        left = [memory for memory, array in self._made if array() is not None and memory not in outputs]
        if left:
            self._evaluate()
        return any(self._varies[memory] for memory in left)

    def has_read(self) -> bool:
        """Whether Python has read values that vary."""
        self._evaluate()
        return bool(self._read)

    def _is_on_tape(self, x: _Seen) -> bool:
        return bool(x.edge and x.edge[0] not in self._detached and (x.edge[0].op or x.edge in self._edges))

    def _unrecorded(self, x: _Seen) -> int:
        return self._missed[x.memory] if self._is_on_tape(x) else self._varies[x.memory]

    def _evaluate(self) -> None:
        for op, args, results, node in self._notes:
            if op is None:
                self._read |= self._varies[memory := args[0].memory]
                self._exposed |= {memory} if memory.exposed and memory not in self._inputs else set()
                for memory in self._exposed:
                    self._varies[memory] |= self._read
                    self._missed[memory] |= self._read
            elif not op.is_view:
                self._propagate(op, args, results, node is not None)
            elif node and not self._is_on_tape(args[0]):
                self._detached.add(node)
        self._notes.clear()

    def _propagate(self, op: Op, args: Sequence[Arg], results: Sequence[Arg], is_recorded: bool) -> None:
        is_replay = not args and not isinstance(op, Full)  # which does not tell what it reads
        unseen = INPUTS if is_replay else self._read if float in map(type, args) else 0
        varying = {position: x for position, x in enumerate(args) if type(x) is _Seen and self._varies[x.memory]}
        for index, y in enumerate(results):
            if type(y) is _Seen and y.layout.dtype in FLOATS:
                varies = unseen | (self._varies[y.memory] if y.is_edited else 0)
                missed = unseen | (self._missed[y.memory] if y.is_edited else 0)
                for position, x in varying.items():
                    if not (isinstance(op, Fused) and op.is_flat(index, position, tuple(map(_layout, args)))):
                        varies |= self._varies[x.memory]
                        missed |= self._unrecorded(x) if is_recorded else self._varies[x.memory]
                self._varies[y.memory], self._missed[y.memory] = varies, missed


def _layout(x: Arg) -> Layout:
    return x.layout if type(x) is _Seen else layout_of_arg(x)


class BackwardError(RuntimeError):
    """The `backward` of a `Function` is at fault."""

    #: The subclass of `Function`.
    function: UserObject


def refusing(x: Tensor, edges: Sequence[Edge | None], function: type, message: str) -> Tensor:
    """The same tensor, except that asking for its gradient by anything behind `edges` is an error."""
    return x._alias((Node.of(_Refusal(function, message), (), [x._current_edge(), *edges]), 0))


class _Refusal(Op):
    function: type
    message: str

    def vjp(self, grad: Tensor, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Tensor | None]:
        if any(needs[1:]):
            error = BackwardError(self.message)
            error.function = self.function
            raise error
        return [grad, *[None] * len(needs[1:])]
