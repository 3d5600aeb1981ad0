"""Nested tuples, lists, dicts and dataclasses, as transforms, hooks and data loaders take and give them."""

import copy
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any, TypeAlias

from .mode import mode
from .operand import Operand

#: Nested containers, or a leaf, which is anything else.
Tree: TypeAlias = Any
_SCALARS = {type(None), bool, int, float, str}


def children(tree: Tree) -> Mapping[Tree, Tree] | None:
    """What a container holds, by index, key or field name; None for a leaf. A field that is None counts as absent."""
    if isinstance(tree, Operand) or type(tree) in _SCALARS:  # the usual leaves
        return None
    if isinstance(tree, (tuple, list)):
        return dict(enumerate(tree))
    if isinstance(tree, (dict, Mapping)):
        return tree
    if isinstance(tree, SimpleNamespace):
        names = list(vars(tree))
    elif dataclasses.is_dataclass(tree) and not callable(tree):
        names = [field.name for field in dataclasses.fields(tree)]
    else:
        return None
    for observer in mode.observers:
        for name in names:
            observer.reading_attribute(tree, name)
    return {name: value for name in names if (value := getattr(tree, name, None)) is not None}


def with_children(tree: Tree, values: Mapping[Tree, Tree]) -> Tree:
    """A container like `tree`, with other values under the keys that `children` gives."""
    if type(tree) is dict:
        return dict(values)
    if isinstance(tree, (tuple, list)):
        return type(tree)(*values.values()) if hasattr(tree, "_fields") else type(tree)(values.values())
    is_mapping = isinstance(tree, Mapping)
    if is_mapping and not isinstance(tree, MutableMapping):
        return dict(values)
    # A shallow copy of a mapping that keeps its items in an attribute would share them with the original.
    is_wrapper = is_mapping and not isinstance(tree, dict)
    result = copy.deepcopy(tree, {id(x): x for x in tree.values()}) if is_wrapper else copy.copy(tree)
    for key, value in values.items():
        (operator.setitem if is_mapping else object.__setattr__)(result, key, value)
    return result


def leaves(tree: Tree) -> list[Tree]:
    """All that is no container, in order."""
    if type(tree) not in (tuple, list):
        if (found := children(tree)) is None:
            return [tree]
        tree = found.values()
    return [leaf for child in tree for leaf in leaves(child)]


def leaves_with_paths(tree: Tree, path: str = "") -> Iterator[tuple[str, Tree]]:
    """Each leaf, with `path` and then the indexing that leads to it, such as `[0].logits`."""
    found = children(tree)
    if found is None:
        yield path, tree
    for key, child in (found or {}).items():
        is_item = isinstance(tree, tuple | list | Mapping)
        yield from leaves_with_paths(child, f"{path}[{key!r}]" if is_item else f"{path}.{key}")


def map_leaves(function: Callable[[Tree], Tree], tree: Tree) -> Tree:
    """The same containers, with what `function` makes of each leaf. One whose leaves all stay is not copied."""
    if type(tree) is tuple:  # the usual container, which needs no dict of its children
        items = tuple([map_leaves(function, child) for child in tree])
        return tree if all(map(operator.is_, items, tree)) else items
    found = children(tree)
    if found is None:
        return function(tree)
    mapped = {key: map_leaves(function, child) for key, child in found.items()}
    return tree if all(map(operator.is_, mapped.values(), found.values())) else with_children(tree, mapped)


def rebuilt(like: Tree, values: Iterable[Tree]) -> Tree:
    """The containers of `like` around other leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), like)


def matched(what: str, prefix: Tree, tree: Tree, exact: bool = False) -> list[Tree]:
    """For each leaf of `tree` that of `prefix`, with the same containers, or unless `exact` a leaf for a branch."""
    own, found = children(prefix), children(tree)
    if own is None and (found is None or not exact):
        return [prefix] * len(leaves(tree))
    if own is not None and found is not None and type(prefix) is type(tree) and not isinstance(tree, Iterable):
        own = {name: own.get(name) for name in found}  # in a dataclass of dims, None is one of them
    if own is None or found is None or own.keys() != found.keys():
        given, wanted = (map_leaves(lambda _: ..., each) for each in (prefix, tree))
        raise ValueError(f"{what} is {given}, which does not fit {wanted}".replace("Ellipsis", "_"))
    return [leaf for key, child in found.items() for leaf in matched(what, own[key], child, exact)]
