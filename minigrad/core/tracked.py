"""An array's place on the tape: how ops are recorded, and how views and in-place edits keep it true."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from ..backend.arrays import Array, Shape
from ..backend.devices import backend_of
from ..backend.dtypes import FLOATS, OF_NUMBER, DType
from ..ops.arithmetic import where
from ..ops.op import OUT, Applicable, DTypeError, InplaceError, Op, mode
from ..ops.shape import Clone
from ..ops.symbol import Symbol
from ..ops.value import Value
from ..tape import Edge, Memory, Node

_new = object.__new__


class Tracked(Value):
    """The state of a tensor.

    `_edge` is where its gradient goes, or None. A view has an `_origin`: the tensor and the op that it came
    from (None if that op cannot be replayed), and the count of recorded edits that its edge reflects.
    """

    __slots__ = ("__dict__", "__weakref__", "_array", "_edge", "_grad", "_leaf", "_memory", "_origin")
    _array: Array
    _edge: Edge | None
    _grad: Any
    _leaf: Node  # unset until the tensor first requires grad
    _memory: Memory
    _origin: tuple[Tracked, Op | None, int] | None
    #: The class of results, which is `Tensor` even for its subclasses.
    _plain: ClassVar[type[Any]]

    def __init_subclass__(cls, plain: bool = False) -> None:
        if plain:
            cls._plain = cls

    @classmethod
    def _wrap(cls, array: Array, edge: Edge | None = None, memory: Memory | None = None) -> Self:
        tensor = _new(cls._plain)
        tensor._array, tensor._edge, tensor._memory = array, edge, memory or Memory()
        tensor._grad = tensor._origin = None
        return tensor

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def dtype(self) -> DType:
        return self._array.dtype

    @property
    def requires_grad(self) -> bool:
        """Whether the tape records ops on this tensor. It can be set on a leaf."""
        return self._current_edge() is not None

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        if not self.is_leaf:
            if not wanted:
                raise RuntimeError("requires_grad can only be cleared on a leaf; use .detach()")
        elif not wanted:
            self._edge = None
        elif self.dtype not in FLOATS:
            raise DTypeError(f"only floating-point tensors can require gradients, not {self.dtype}")
        elif self._edge is None:
            leaf = Node(None, (), ())
            leaf.owners = [(0, weakref.ref(self))]
            leaf.hooks = getattr(self, "_leaf", leaf).hooks or []  # they outlive freezing and `Module.to`
            self._leaf, self._edge = leaf, (leaf, 0)

    @property
    def grad_fn(self) -> Node | None:
        """The node that made this tensor, or None for a leaf."""
        edge = self._current_edge()
        return None if edge is None or edge[0].op is None else edge[0]

    @property
    def is_leaf(self) -> bool:
        """Whether no recorded op made this tensor."""
        return self.grad_fn is None

    def detach(self) -> Self:
        """A tensor that shares this one's memory but has no history."""
        return self._wrap(self._array, None, self._memory)

    def _apply(self, op: Applicable, args: Sequence[Any]) -> Any:
        """Run an op on tensors, arrays and numbers, and record it. On small tensors this is most of the cost."""
        arrays, edges, needs, recording = [], [], [], mode.recording
        for arg in args:
            edge = None
            if isinstance(arg, Tracked):
                arrays.append(arg._array)
                if recording:
                    edge = arg._edge if arg._origin is None else arg._current_edge()
            elif type(arg) in OF_NUMBER:
                arrays.append(arg)
            elif isinstance(arg, Symbol):
                return arg._apply(op, args)
            else:
                return self._apply(op, self._operands(op, args))
            edges.append(edge)
            needs.append(edge is not None)
        op, extra = op._bind(arrays)
        if extra:
            return self._apply(op, (*args, *extra))
        output = op.forward(*arrays)
        node = Node(op, edges, tuple(needs)) if True in needs else None
        if type(output) is tuple or op.is_view:
            result = self._wrap_related(op, args, output, node)
        elif node is not None and output.dtype in FLOATS:
            result = self._wrap(output, (node, 0))
            if positions := op.keeps(node.needs):
                _keep(node, positions, args, result)
        else:
            result = self._wrap(output)
        for observer in mode.observers:
            observer.applied(op, args, result if type(result) is tuple else (result,), node)
        return result

    def _wrap_related(self, op: Op, args: Sequence[Any], output: Any, node: Node | None) -> Any:
        """The tensors for several results, or for a view."""
        several, memory = type(output) is tuple, args[0]._memory if op.is_view else None
        results = tuple(
            self._wrap(array, (node, index) if node and array.dtype in FLOATS else None, memory)
            for index, array in enumerate(output if several else [output])
        )
        if memory is not None:
            for view in results:
                view._origin = args[0], op if mode.recording and not several else None, memory.history
        if node is not None and results:
            node.results = len(results) if several else 0
            _keep(node, op.keeps(node.needs), args, results[0])
        return results if several else results[0]

    def _operands(self, op: Applicable, args: Sequence[Any]) -> list[Any]:
        return [self._operand(op, arg) for arg in args]

    def _operand(self, op: Applicable, arg: Any) -> Any:
        if isinstance(arg, Value) or type(arg) in OF_NUMBER:
            return arg
        if isinstance(arg, np.generic):
            return arg.item()
        if not hasattr(arg, "strides"):
            raise TypeError(f"{op._name}: expected tensors or numbers, got {type(arg).__name__}")
        # Nothing would tell us of later edits to a bare array, so backward gets a copy.
        return self._wrap(arg.copy() if mode.recording else arg)

    def _current_edge(self) -> Edge | None:
        """The edge, renewed if this is a view of memory that a recorded edit has changed since."""
        if self._origin is None or self._origin[2] == self._memory.history:
            return self._edge
        parent, op, _ = self._origin
        if op is None:
            raise InplaceError(
                "this view came from split, chunk, unbind or a no_grad block, and its base has since been "
                "modified in place; take the view again, or .clone() it first"
            )
        if (edge := parent._current_edge()) is not None:
            self._move_to((Node(op, [edge], (True,)), 0))
        self._origin = parent, op, self._memory.history
        return self._edge

    def _move_to(self, edge: Edge | None) -> None:
        """Take a new place on the tape. A request to retain the gradient comes along."""
        if self._edge is not None and edge is not None:
            old, result = self._edge
            if any(owner() is self for _, owner in old.owners):
                old.owners = [pair for pair in old.owners if pair[0] != result]
                edge[0].owners = [*edge[0].owners, (edge[1], weakref.ref(self))]
        self._edge = edge

    def _edit(self, op: Applicable, *others: Any) -> Self:
        """Run an op with this tensor as its first argument and as its result."""
        array, memory = self._array, self._memory
        if not getattr(array.flags, "writeable", True) or (0 in array.strides and _repeats(array)):
            raise InplaceError(f"in-place {op._name}: the tensor is expanded or read-only; edit a .clone()")
        args = [self, *self._operands(op, others)]
        for arg in args:
            if isinstance(arg, Symbol):
                arg._edit(op)
        bound, extra = op._bind([arg._array if isinstance(arg, Tracked) else arg for arg in args], writes=1)
        args += self._operands(op, extra)
        recording, node = mode.recording and self.dtype in FLOATS, None
        edges = [arg._current_edge() if recording and isinstance(arg, Tracked) else None for arg in args]
        if any(edges):
            self._check_editable(op._name)
            node = Node(bound, edges, tuple(edge is not None for edge in edges))
        kept = bound.keeps(node.needs) if node else ()
        for position, arg in enumerate(args):
            # What is about to be overwritten must not be read later, by the kernel or by backward.
            if isinstance(arg, Tracked) and (position in kept if arg is self else self._overlaps(arg)):
                args[position] = self._wrap(Clone()(arg._array), arg._edge)
        bound.overwrite(array, *(arg._array if isinstance(arg, Tracked) else arg for arg in args[1:]))
        memory.version += 1
        if node is not None:
            _keep(node, kept, args, self)
            self._rewrite_history((node, 0))
        for observer in mode.observers:
            observer.applied(bound, args, [self], node)
        return self

    def _overlaps(self, other: Tracked) -> bool:
        backend = backend_of(self._array)
        return backend is backend_of(other._array) and bool(backend.xp.may_share_memory(self._array, other._array))

    def _check_editable(self, name: str) -> None:
        tensor = self
        while True:
            if tensor.requires_grad and tensor.is_leaf:
                raise InplaceError(
                    f"in-place {name} on a leaf that requires grad, or a view of one; "
                    "do it under no_grad, or edit a .clone()"
                )
            if tensor._origin is None:
                return
            tensor, op, _ = tensor._origin
            if op is None or getattr(op, "repeats", False):
                raise InplaceError(
                    f"in-place {name} on a view from split, chunk, unbind, expand or a no_grad block "
                    "cannot be differentiated; edit a .clone(), or a view taken by indexing"
                )

    def _rewrite_history(self, edge: Edge | None) -> None:
        """Give the tensor that owns this memory a history that includes the edit. Views follow when used."""
        tensor = self
        while tensor._origin is not None:
            parent, op, _ = tensor._origin
            assert op is not None
            tensor, edge = (
                parent,
                (Node(_WriteBack(op), [parent._current_edge(), edge], (parent.requires_grad, True)), 0),
            )
        tensor._move_to(edge)
        self._memory.history += 1

    def _revive(self, node: Node) -> dict[int, Any]:
        """What a node kept, as tensors in their old places on the tape."""
        kept = dict(node.unpack())
        for position, memory, _ in node.guards:
            kept[position] = self._wrap(
                kept[position], (node, OUT - position) if position < 0 else node.edges[position], memory
            )
        return kept


class _WriteBack(Op):
    """The node of (base, view) -> base with the view's part replaced. The memory was edited already."""

    def __init__(self, view: Op) -> None:
        self.view = view

    def backward(self, grad: Any, kept: dict[int, Any], needs: tuple[bool, ...]) -> Sequence[Any]:
        inside = copy.copy(self.view)(Clone()(grad))  # a `view` needs a contiguous operand
        ones = backend_of(getattr(inside, "_array", inside)).xp.ones(inside.shape, np.bool_)
        (replaced,) = self.view.backward(ones, {}, (True,))
        return [where(replaced, 0, grad) if needs[0] else None, inside]


def _repeats(array: Array) -> bool:
    return array.size > 0 and any(stride == 0 and size > 1 for size, stride in zip(array.shape, array.strides))


def _keep(node: Node, positions: Sequence[int], args: Sequence[Any], result: Tracked) -> None:
    kept, guards = {}, []
    for position in positions:
        arg = result if position == OUT else args[position]
        if isinstance(arg, Tracked):
            kept[position] = arg._array
            guards.append((position, arg._memory, arg._memory.version))
        else:
            kept[position] = arg
    node.kept, node.guards = kept, guards
