"""Nested tuples, lists and dicts, as the function transforms take and give them."""

import copy
from collections.abc import Callable, Iterable
from typing import Any


def _children(tree: Any) -> Iterable[Any] | None:
    return tree.values() if isinstance(tree, dict) else tree if isinstance(tree, tuple | list) else None


def leaves(tree: Any) -> list[Any]:
    """All that is no container, in order."""
    children = _children(tree)
    return [tree] if children is None else [leaf for child in children for leaf in leaves(child)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same containers, with what `function` makes of each leaf."""
    children = _children(tree)
    if children is None:
        return function(tree)
    mapped, kind = [map_leaves(function, child) for child in children], type(tree)
    if isinstance(tree, dict):
        result = copy.copy(tree)
        result.update(zip(tree, mapped))
        return result
    return kind(*mapped) if hasattr(kind, "_fields") else kind(mapped)


def rebuilt(like: Any, values: Iterable[Any]) -> Any:
    """The containers of `like` around other leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), like)


def matched(what: str, prefix: Any, tree: Any, exact: bool = False) -> list[Any]:
    """For each leaf of `tree` that of `prefix`, with the same containers, or unless `exact` a leaf for a branch."""
    children = _children(tree)
    if _children(prefix) is None and (children is None or not exact):
        return [prefix] * len(leaves(tree))
    if isinstance(prefix, dict) and isinstance(tree, dict) and prefix.keys() == tree.keys():
        prefix = [prefix[key] for key in tree]
    elif children is None or not isinstance(prefix, tuple | list) or isinstance(tree, dict) or len(prefix) != len(tree):
        outline = map_leaves(lambda _: ..., tree)
        raise ValueError(
            f"{what} is {map_leaves(lambda _: ..., prefix)}, which does not fit {outline}".replace("Ellipsis", "_")
        )
    return [leaf for own, child in zip(prefix, children or ()) for leaf in matched(what, own, child, exact)]
