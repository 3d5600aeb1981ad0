"""The state, random or not, that a loader's sampler and dataset go by."""

import copy
import random
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from ...engine.random import Generator, default_generator
from ...engine.trees import Tree, map_leaves

_GLOBAL = {"minigrad": default_generator, "numpy": np.random, "python": random}
_PARTS = ("dataset", "sampler", "batch_sampler")


def _variables(attributes: dict[str, Tree], path: str = "") -> Iterator[tuple[str, Tree, Callable[[Tree], object]]]:
    """The name, value and setter of each generator, `epoch` and `seed`, here and in the samplers and datasets below."""
    for name, x in attributes.items():
        key = path + name.lstrip("_")
        if isinstance(x, Generator):
            yield key, x.get_state(), x.set_state
        elif x is random or type(x) is random.Random:
            yield key, x.getstate(), x.setstate
        elif x is np.random or isinstance(x, np.random.RandomState):
            yield key, map_leaves(_storable, x.get_state(legacy=False)), x.set_state
        elif isinstance(x, np.random.Generator):
            yield key, map_leaves(_storable, x.bit_generator.state), partial(setattr, x.bit_generator, "state")
        elif name.lstrip("_") in ("epoch", "seed") and isinstance(x, int):
            yield key, x, partial(attributes.__setitem__, name)
        elif name.lstrip("_") in _PARTS and hasattr(x, "__iter__") and hasattr(x, "load_state_dict"):
            yield f"{key}.state_dict", copy.deepcopy(x.state_dict()), x.load_state_dict
        elif name.lstrip("_") in _PARTS:
            yield from _variables(getattr(x, "__dict__", {}), f"{key}.")


def _storable(leaf: Tree) -> Tree:
    return leaf.tolist() if isinstance(leaf, np.ndarray) else leaf  # `save` takes no uint32 or uint64


def snapshot(attributes: dict[str, Tree]) -> dict[str, Tree]:
    """The state of the global generators and of what the attributes hold."""
    return {key: value for key, value, _ in _variables(_GLOBAL | attributes)}


def restore(attributes: dict[str, Tree], saved: dict[str, Tree]) -> None:
    """Put back as much as `saved` has."""
    for key, _, put in [*_variables(_GLOBAL), *_variables(attributes)]:
        if key in saved:
            put(copy.deepcopy(saved[key]))
