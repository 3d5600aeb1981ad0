"""The graph behind a tensor, as text for Graphviz."""

from collections.abc import Iterable, Mapping, Sequence

from ..engine.node import OUT, Node, Saved
from ..engine.operand import Operand
from ..kernels.program import in_order
from ..runtime.arrays import Layout
from ..tape import edge_of
from ..tensors.tensor import Tensor
from .grad import Tensors, as_tuple


def to_dot(outputs: Tensors, names: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] = ()) -> str:
    """Describe the autograd graph of a tensor in Graphviz's DOT language.

    Each op is shown with the tensors that it saves for backward, and the caption gives their total size. Write the text
    to a file, and render it with `dot -Tsvg graph.dot -o graph.svg`.

    Args:
        outputs: A tensor that requires grad, or several.
        names: Labels for tensors, as a dict or as pairs such as `model.named_parameters()`.

    Returns:
        The DOT source.

    Example:
        >>> x = mg.ones(4, requires_grad=True)
        >>> print(mg.autograd.to_dot(x.exp(), {"x": x}))
        digraph {
          label="kept for backward: 16 B";
          ...
    """
    roots = [(edge_of(f"to_dot: output {index}", y), y) for index, y in enumerate(as_tuple(outputs))]
    labels = {x._edge[0]: name for name, x in dict(names).items() if x.requires_grad and x._edge}
    nodes = in_order([node for (node, _), _ in roots], Node.parents)
    ids = {node: f"n{index}" for index, node in enumerate(nodes)}
    lines = []
    for node in nodes:
        text = [labels[node]] if node in labels else []
        if node.op is None:
            tensors = [x for _, owner in node.owners if (x := owner()) is not None]
            text, colour = [*(text or ["leaf"]), *map(_layout, tensors)], "lightblue"
        else:
            text, colour = [*text, node.name(), *_kept(node)], "moccasin" if _arrays(node) else "white"
        lines.append(_box(ids[node], text, colour))
        for position, edge in enumerate(node.edges):
            if edge is not None:
                label = f' [label=" {position}"]' * (len(node.parents()) > 1)
                lines.append(f"{ids[edge[0]]} -> {ids[node]}{label};")
    for index, ((node, _), y) in enumerate(roots):
        lines += [_box(f"out{index}", ["output", _layout(y)], "palegreen"), f"{ids[node]} -> out{index};"]
    # Views of one buffer count once, by the largest of them.
    held = [(memory, layout.nbytes) for node in nodes for _, _, layout, memory, _ in _arrays(node)]
    sizes = dict(sorted(held, key=lambda pair: pair[1]))
    head = [f'label="kept for backward: {_bytes(sum(sizes.values()))}";', "node [shape=box, style=filled];"]
    return "digraph {\n" + "".join(f"  {line}\n" for line in head + lines) + "}\n"


def _arrays(node: Node) -> list[Saved]:
    """What a node holds. Under a checkpoint that is nothing, and reading `saved` would run the function again."""
    return [each for each in node.saved if each[3]] if isinstance(node.saved, Sequence) else []


def _kept(node: Node) -> list[str]:
    if not isinstance(node.saved, Sequence):
        return ["freed by backward" if node.saved is None else "recomputes what it needs"]
    lines = []
    for position, _, layout, _, _ in _arrays(node):
        what = f"input {position}" if position >= 0 else f"result {OUT - position}" if node.results > 1 else "result"
        lines.append(f"keeps {what}: {_layout(layout)}, {_bytes(layout.nbytes)}")
    return lines


def _box(name: str, lines: list[str], colour: str) -> str:
    label = "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines)
    return f'{name} [label="{label}", fillcolor={colour}];'


def _layout(x: Operand | Layout) -> str:
    return f"{x.dtype} {x.shape}"


def _bytes(count: int) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
