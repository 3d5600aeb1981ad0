"""The terms of a true gradient: what flows back along each edge of a function that the tape has recorded."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from ...engine.node import Node
from ...runtime.callers import call_site
from .probe import Probe

_MOST_TERMS = 300


def terms(probe: Probe, name: str, upstream: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """First the whole gradient of a variable, and then each term with the op that it flows through."""
    whole = probe.backward(upstream)[name]
    yield "", whole
    # A term is one argument of an op, or all of them; and for a line in a loop, those of every iteration.
    groups = defaultdict[object, list[tuple[Node, int]]](list)
    for node, step in reversed(probe.trace.steps.items()):
        for position in (position for position, edge in enumerate(node.edges) if edge):
            for key in (node, position), node, (step.site, step.op, position):
                groups[key].append((node, position))
    for group in list(dict.fromkeys(map(tuple, groups.values())))[:_MOST_TERMS]:
        edges = {node: node.edges for node, _ in group}
        for node in edges:
            node.edges = [None if (node, position) in group else edge for position, edge in enumerate(edges[node])]
        rest = probe.backward(upstream)[name]
        for node in edges:
            node.edges = edges[node]
        step = probe.trace.steps[group[0][0]]
        yield step.op.name + ("" if step.site == call_site() else f" at {step.site}"), whole - rest
