"""One op for many tensors, such as all the parameters of a model, in a few launches on a GPU.

An observer that needs to see each op gets them one by one.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache

from ..engine.mode import mode
from ..engine.node import Arg, Kept, Needs
from ..engine.op import Inputs, Op, apply, results_of
from ..engine.operand import Operand
from ..runtime.arrays import Backend, Launch, Layout
from ..runtime.jobs import Dispatch, sequence
from .shape import Cat, Copy, Grads, Sum


class Together(Op):
    """`op` on each run of `arity` arguments. The results follow each other too."""

    op: Op
    arity: int

    @property
    def name(self) -> str:
        return self.op.name

    def infer(self, *inputs: Layout) -> tuple[Layout, ...]:
        calls = (inputs[start : start + self.arity] for start in range(0, len(inputs), self.arity))
        return tuple(y for call in calls for y in results_of(self.op, call))

    def can_raise(self, inputs: Inputs) -> bool:
        return self.op.can_raise(inputs[: self.arity])

    def prepare(self, backend: Backend, inputs: Inputs, outputs: Inputs) -> Launch:
        count, prepare = len(outputs) * self.arity // len(inputs), cache(self.op.prepare)
        steps: list[Dispatch] = []
        for call in range(len(inputs) // self.arity):
            args, outs = range(call * self.arity, (call + 1) * self.arity), range(call * count, (call + 1) * count)
            launch = prepare(backend, inputs[args.start : args.stop], outputs[outs.start : outs.stop])
            steps.append((launch, [*args, *(len(inputs) + index for index in outs)]))
        return sequence(steps, independent=True)


class _Casts(Together):
    """The only such op that the tape records."""

    is_separable = True

    def depends(self, result: int, inputs: Inputs) -> Collection[int]:
        return (result,)

    def vjp(self, grad: Grads, kept: Kept, needs: Needs, inputs: Inputs) -> Grads:
        grads: list[Operand | None] = [None] * len(inputs)
        for dtype in dict.fromkeys(x.dtype for x in inputs):
            wanted = [i for i, x in enumerate(inputs) if x.dtype == dtype and needs[i] and grad[i] is not None]
            for index, cast in zip(wanted, apply_to_each(Copy(dtype), [[grad[i]] for i in wanted])):
                grads[index] = cast
        return grads


def can_share_launches() -> bool:
    """Whether nothing that now watches or transforms ops needs them one by one. `compile` joins them itself."""
    return not mode.levels and not any(observer.needs_ops for observer in mode.observers)


def _independent(calls: Sequence[Sequence[Arg]], written: int) -> list[int]:
    """The numbers of the plain calls on the first one's device whose order among all cannot matter."""
    tensors, backend = [[x for x in call if isinstance(x, Operand)] for call in calls], calls[0][0]._layout.backend
    uses = Counter([x._memory for call in tensors for x in call])
    shared = {x._memory for call in calls for x in call[:written] if uses[x._memory] > 1}

    def is_plain(x: Operand) -> bool:
        layout, memory = x._layout, x._memory
        may_alias = written and (memory.foreign or memory in shared)
        return layout.backend is backend and layout.size > 0 and not (layout.batched or may_alias)

    return [number for number, call in enumerate(tensors) if all(map(is_plain, call))]


def apply_to_each(op: Op, calls: Sequence[Sequence[Arg]], written: int = 0) -> list[Arg]:
    """The first result of each call, whose results overwrite its first `written` arguments.

    Each call begins with a tensor, and all are equally long. Unless `op` is a cast, the tape must not need it.
    """
    found: dict[int, Arg] = {}
    is_worthwhile = len(calls) > 1 and calls[0][0]._backend.shares_launches
    if is_worthwhile and can_share_launches() and (numbers := _independent(calls, written)):
        joint = (_Casts if isinstance(op, Copy) else Together)(op, len(calls[0]))
        args, out = ([x for number in numbers for x in calls[number][:count]] for count in (None, written))
        results = apply(joint, args, out)
        found = dict(zip(numbers, results[:: len(results) // len(numbers)]))
    rest = [found[number] if number in found else apply(op, call, call[:written]) for number, call in enumerate(calls)]
    return [y[0] if type(y) is tuple else y for y in rest]


def total_of(op: Op, tensors: Sequence[Operand]) -> Arg:
    """The sum of all the elements that `op` makes of each tensor."""
    totals = apply_to_each(Sum((), (1,)), [[y] for y in apply_to_each(op, [[x] for x in tensors])])
    return Sum((), ())(Cat(0)(*totals))
