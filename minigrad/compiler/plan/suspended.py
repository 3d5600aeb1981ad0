"""The part of the tape that a recorded call leaves for a later backward pass.

A replay puts one node in its place. That node's backward makes the recorded nodes again around the replay's arrays
and walks them, and this is itself a function that is recorded and replayed.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

from ... import tape
from ...autograd.function import Call
from ...engine.exposure import stamp
from ...engine.mode import mode
from ...engine.node import Edge, Kept, Memory, Needs, Node, Saved
from ...engine.op import Inputs, Op
from ...engine.operand import Operand, wrap
from ...engine.trees import Tree
from ...ops.batching.batched import Same
from ...runtime.devices import layout_of
from ...runtime.jobs import Place
from .recording import Given, Rebased, Recorder, Ref
from .template import Template


class _Tensor(NamedTuple):
    """A hole for one of the call's tensors itself, by its number."""

    number: int


class _Memory(NamedTuple):
    buffer: int
    version: int


class _Boundary(NamedTuple):
    """A hole for an edge that leaves the part. Its `position` is None if no gradient goes there."""

    position: int | None


class _Graph(NamedTuple):
    """The nodes of a part, from the edges of its outputs to the leaves that stand for its sources."""

    roots: list[Edge]
    stubs: list[Node]

    def walk(self, grads: Sequence[Operand | None], needs: Needs, retain: bool) -> list[Operand | None]:
        found = tape.walk(self.roots, grads, {(stub, 0) for stub, need in zip(self.stubs, needs) if need}, retain)
        return [found.get((stub, 0)) for stub in self.stubs]


@dataclass(eq=False)
class Part:
    """The nodes between the tensors `outputs` and the tensors `sources`. Both are given by their numbers."""

    #: How many other parts lie behind it, at most, on a path to the inputs.
    level: int
    outputs: dict[Edge, int]
    sources: dict[Edge, int]
    nodes: dict[Node, None]

    @property
    def is_freed(self) -> bool:
        return any(node.saved is None for node in self.nodes)

    @property
    def has_users_code(self) -> bool:
        return any(node.hooks or _function(node) or not isinstance(node.saved, list | tuple) for node in self.nodes)


def _function(node: Node) -> str:
    """The name of the `Function` whose node this is, if any."""
    return node.name() if isinstance(getattr(node.op, "op", node.op), Call) else ""


def parts_of(recording: Recorder, tensors: Mapping[Edge, int]) -> list[Part]:
    """The tape behind the edges of the call's tensors, cut at each of them: a user may ask for the gradient there."""
    levels: dict[Edge, int] = {}
    parts: list[Part] = []
    outputs = [edge for edge in tensors if edge[0].age < recording.age and edge[0].op is not None]
    for output in sorted(outputs, key=lambda edge: -edge[0].age):
        nodes, sources, stack = {output[0]: None}, {}, [output[0]]
        while stack:
            for edge in filter(None, stack.pop().edges):
                if edge in tensors:
                    sources[edge] = tensors[edge]
                elif edge[0].age > recording.age:
                    recording.refuse("a result depends on a tensor that compile cannot see", "pass it as an argument")
                elif edge[0] not in nodes:
                    nodes[edge[0]] = None
                    stack.append(edge[0])
        level = levels[output] = max((levels.get(edge, -1) for edge in sources), default=-1) + 1
        # Results that share nodes get one part, unless one of them is needed for the other.
        part = Part(level, {output: tensors[output]}, sources, nodes)
        for other in [each for each in parts if each.level == level and not each.nodes.keys().isdisjoint(nodes)]:
            parts.remove(other)
            part = Part(level, other.outputs | part.outputs, other.sources | part.sources, other.nodes | part.nodes)
        parts.append(part)
    parts.sort(key=attrgetter("level"))
    live = [part for part in parts if not part.is_freed]
    if any(node.op and any(owner() is not None for _, owner in node.owners) for part in live for node in part.nodes):
        recording.refuse("retain_grad is called for a backward pass outside", "return the tensor and call it on that")
    if any(part.has_users_code and any(node.op is None for node in part.nodes) for part in live):
        recording.refuse("a leaf is made beside hooks or Functions, and not returned", "return it, or make it outside")
    special = [part for part in live if part.has_users_code]
    if any(not a.nodes.keys().isdisjoint(b.nodes) for a in special for b in live if a is not b):
        cause = "hooks, Functions or checkpoints lie both before and after a result that other results depend on"
        recording.refuse(cause, "return it detached, or compile the backward pass with it")
    return parts


def share_state(parts: Sequence[Suspended], outside: Collection[int]) -> bool:
    """Whether the hooks or `Function`s of a part can leave something for another part, or in the objects `outside`."""
    seen: set[int] = set()
    for template in (part.template for part in parts if part.template is not None and part.runs_users_code):
        cells = {key for key, x in template.copied.items() if isinstance(x, types.CellType)}
        if not template.copied.keys().isdisjoint(outside) or cells & seen:
            return True
        seen |= cells
    return False


class Suspended:
    """A part, without the arrays of the call that it was recorded in."""

    def __init__(
        self, part: Part, recording: Recorder, existing: Container[object], inputs: Mapping[int, int], objects: int
    ) -> None:
        """`inputs` numbers the call's tensors by their identity. The first `objects` given values are no numbers."""
        self.outputs, self.sources = list(part.outputs.values()), list(part.sources.values())
        self.template: Template | None = None
        self.runs_users_code = any(node.hooks or _function(node) for node in part.nodes)
        #: What the template needs of a replay: buffers, tensors, given objects and numbers, and the buffers' positions.
        self.buffers: set[int] = set()
        self.tensors: list[int] = []
        self.objects: list[int] = []
        self.numbers: list[int] = []
        self.kept: list[int] = []
        if part.is_freed:
            return
        positions = {edge: position for position, edge in enumerate(part.sources)}
        refs: dict[int, Ref] = {}
        roots = [list(edge) for edge in part.outputs]

        def note(x: Operand) -> None:
            if x._layout.backend is not None:
                refs[id(x._array.first if x._layout.batched else x._array)] = recording.ref(x)

        def hole(value: object) -> object:
            if type(value) is tuple and len(value) == 2 and type(value[0]) is Node:
                return _Boundary(positions.get(value)) if value in positions or value[0] not in part.nodes else None
            if type(value) is tuple and len(value) == 5 and isinstance(value[3], Memory):  # what a node has saved
                note(wrap(*value[1:4], None))
            elif id(value) in refs:
                return refs[id(value)]
            elif isinstance(value, Memory) and (buffer := recording.buffer(value)) is not None:
                return _Memory(buffer, value.version)
            return _Tensor(inputs[id(value)]) if id(value) in inputs else recording.given(value)

        def reduce(value: object) -> Any:
            if isinstance(value, Operand):
                note(value)
                return (
                    wrap,
                    (value._array, value._layout, value._memory, None),
                    (None, {"_edge": value._current_edge()}),
                    None,
                    None,
                    _set_slots,
                )
            if isinstance(value, Node):
                state = {name: getattr(value, name) for name in Node.__slots__[1:]}
                return Node, (), (None, state | {"owners": ()})
            return None

        # The oldest node comes first, so that pickling never goes deep.
        nodes = sorted(part.nodes, key=attrgetter("age"), reverse=True)
        self.template = Template((nodes, roots), existing, hole, reduce)
        holes = self.template.holes
        self.buffers = {
            x.buffer for x in holes if isinstance(x, Ref) or (type(x) is _Memory and x.buffer < recording.inputs)
        }
        self.tensors = sorted({x.number for x in holes if type(x) is _Tensor})
        given = sorted({x.number for x in holes if type(x) is Given})
        self.objects, self.numbers = [x for x in given if x < objects], [x for x in given if x >= objects]

    def place(self, places: Mapping[int, Place], compile: Callable[..., Callable[..., Any]]) -> None:
        """Learn where the replay keeps each buffer, and how to compile the backward pass."""
        if self.template is not None:
            self.places = {buffer: places[buffer] for buffer in self.buffers}
            self.kept = sorted({position for position, _ in self.places.values()})
            self.compiled = compile(self.backward, self.template.shared)

    def record(
        self, tensors: Sequence[Operand], values: Sequence[object], memories: Mapping[int, Memory], first: int
    ) -> None:
        """Put the node of one replay on the tape. The given numbers start at `values[first]`."""
        edges = [tensors[source]._current_edge() for source in self.sources]
        if self.template is None:
            node = Node.of(_FREED, (), edges)
            node.saved = None
        else:
            numbers = [values[first + index] for index in self.numbers]
            own = [tensors[index] for index in self.tensors] + [values[first + index] for index in self.objects]
            node = Node.of(_Backward(self, edges, own, numbers, []), (), [*edges, *[None] * len(self.kept)])
            saved: list[Saved] = []
            for position, at in enumerate(self.kept, len(edges)):
                saved.append(
                    (position, values[at], layout_of(values[at]), memories[at], stamp(memories[at], values[at]))
                )
            node.saved = saved
        node.results = len(self.outputs)
        for result, output in enumerate(self.outputs):
            tensors[output]._edge = node, result

    def backward(
        self,
        kept: Sequence[Operand],
        own: Sequence[Tree],
        grads: Sequence[Operand | None],
        needs: Needs,
        *numbers: object,
    ) -> list[Operand | None]:
        """The gradients of the sources that `needs` marks."""
        return self.rebuilt(kept, own, numbers).walk(grads, needs, retain=False)

    def rebuilt(self, kept: Sequence[Operand], own: Sequence[Tree], numbers: Sequence[Tree]) -> _Graph:
        """The recorded nodes, around the arrays of one replay."""
        assert self.template is not None
        holders, stubs = dict(zip(self.kept, kept)), [Node.of(None) for _ in self.sources]
        known = dict(zip(self.tensors, own))
        given = dict(zip(self.objects + self.numbers, [*own[len(self.tensors) :], *numbers]))
        memories: dict[_Memory, Memory] = {}

        def fill(hole: Any) -> Any:
            match hole:
                case Ref(buffer, offset, layout):
                    position, start = self.places[buffer]
                    return layout.window(holders[position]._array, start + offset)
                case _Memory(buffer, version):
                    real = holders[self.places[buffer][0]]._memory if buffer in self.places else Memory()
                    return memories.setdefault(hole, Rebased(real, version))
                case _Boundary(position):
                    return Node.of(None) if position is None else stubs[position], 0
                case Given(number):
                    return given[number]
            return known[hole.number]

        nodes, roots = self.template.filled(fill)
        for node in nodes:
            node.age = Node.of(None).age
        return _Graph(list(map(tuple, roots)), stubs)


def _set_slots(x: Operand, state: tuple[None, dict[str, Any]]) -> None:
    x._edge = state[1]["_edge"]


class _Backward(Op, eq=False):
    """The node of one replay."""

    part: Suspended
    edges: Sequence[Edge | None]
    #: The tensors and objects that the recorded nodes refer to.
    own: Sequence[Tree]
    numbers: Sequence[Tree]
    #: The graph, if one is kept: a `Function` or a hook may leave something in it for the next backward pass.
    retained: list[_Graph]

    @property
    def name(self) -> str:
        return "compiled"

    def vjp(self, grad: Sequence[Operand | None], kept: Kept, needs: Needs, inputs: Inputs) -> Sequence[Any]:
        part, arrays, rest = self.part, tuple(kept.values()), [None] * len(kept)
        if part.runs_users_code and mode.retaining and not self.retained:
            self.retained.append(part.rebuilt(arrays, self.own, self.numbers))
        if not (mode.recording or self.retained):
            return [*part.compiled((arrays, self.own, grad, needs), {}, self.numbers), *rest]
        graph = self.retained[0] if self.retained else part.rebuilt(arrays, self.own, self.numbers)
        grads = graph.walk(grad, needs, mode.recording or mode.retaining)
        # For a higher derivative the nodes themselves are needed, and they must lead on to the real sources.
        for stub, edge in zip(graph.stubs, self.edges if mode.recording else ()):
            stub.op, stub.edges, stub.needs = Same(), [edge], (True,)
        return [*grads, *rest]


class _Compiled(Op):
    """The node of a replay that has run its backward pass already."""


_FREED = _Compiled()
