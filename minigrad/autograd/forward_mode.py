"""What `jvp` adds to the tape. As in PyTorch, `no_grad` stops gradients, but not forward derivatives.

So this adds the nodes for ops that run under `no_grad`.
"""

from collections.abc import Sequence

from ..engine.mode import Observer, mode, observing
from ..engine.node import Arg, Differentiable, Edge, Kept, Needs, Node
from ..engine.op import Inputs, Op
from ..kernels.program import in_order
from ..runtime.callers import call_site
from ..tensors.grad_mode import enable_grad
from ..tensors.tensor import Tensor
from .call import Call
from .grad import as_tuple


class ForwardMode(Observer):
    """Records those ops under `no_grad` that depend on the variables, as nodes that only forward mode goes through."""

    enters_functions = False

    def __init__(self, name: str, variables: Sequence[Edge]) -> None:
        self.name, self._varying = name, {node: True for node, _ in variables}

    def applied(self, op: Arg, args: Sequence[Arg], results: Sequence[Arg], node: Node | None) -> None:
        floats = [y for y in results if isinstance(y, Tensor) and y.is_floating_point()]
        if mode.recording or mode.differentiating or not floats or not any(map(self._varies, args)):
            return
        if isinstance(op, Call) or (not op.is_view and any(y._memory.version for y in floats)):
            raise RuntimeError(
                f"{self.name}: {op.name} at {call_site()} is a Function or an in-place edit under no_grad, whose "
                "derivative cannot be taken; detach its arguments to stop the derivative, or leave out no_grad"
            )
        with enable_grad(), observing(instead=True):
            again = as_tuple(op(*args))
        for y, twin in zip(results, again):
            y._share(twin)
            y._edge = twin._edge
        for each in {y._edge[0] for y in again if y._edge}:
            each.op = _ForwardOnly(each.op)

    def _varies(self, x: Arg) -> bool:
        known, edge = self._varying, x._current_edge() if isinstance(x, Tensor) else None
        for node in in_order([edge[0]], lambda node: () if node in known else node.parents()) if edge else ():
            if node not in known:
                known[node] = any(known[parent] for parent in node.parents())
        return bool(edge and known[edge[0]])


class _ForwardOnly(Op, eq=False):
    op: Differentiable

    @property
    def name(self) -> str:
        return self.op.name

    def vjp(self, grad: Arg, kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Arg]:
        return self.op.vjp(grad, kept, needs, inputs) if mode.pushing else [None] * len(needs)


class WithoutHooks(Observer):
    """Forward mode runs a backward pass, in which a tensor's hook would change the derivative."""

    def differentiated(self, node: Node, grads: Sequence[Arg], results: Sequence[Arg]) -> None:
        if node.hooks and mode.pushing:
            raise RuntimeError(
                f"{mode.pushing}: the result of {node.name()} has a hook, which would change the derivative"
            )
