"""The key under which a call's plans are kept. It only sorts them: what makes a replay safe is its guard."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from ...engine.guards.rules import is_plain, spelled
from ...engine.mode import mode
from ...engine.trees import Tree, children
from ...nn.module import Module
from ...ops.autocast import autocast_state
from ...optim.optimizer import Optimizer
from ...runtime.devices import current_gpu
from ...tensors.tensor import Tensor

Signature: TypeAlias = tuple[Tree, ...]


def modes() -> Signature:
    """The settings that decide what ops do: grad mode, the current GPU and autocast. No guard compares these."""
    return mode.recording, current_gpu[0], *autocast_state.dtypes.items()


def set_modes(settings: Signature) -> None:
    """Return to what `modes` gave."""
    mode.recording, current_gpu[0], *dtypes = settings
    autocast_state.dtypes = dict(dtypes)


def signature_of(args: Sequence[Tree], kwargs: Mapping[str, Tree]) -> Signature:
    """The modes, and then for each argument its position or name, its tensors' layouts and its Python values."""
    parts: list[Hashable] = [modes()]
    for name, value in (*enumerate(args), *kwargs.items()):
        parts.append(name)
        _describe(value, parts, depth=0)
    return tuple(parts)


def _describe(value: Tree, parts: list[Hashable], depth: int) -> None:
    if isinstance(value, Tensor):
        parts.append(value._layout)
    elif is_plain(value):
        parts.append(spelled(value))
    elif isinstance(value, Module | Optimizer):
        parts.append((id(value),))  # the layers of one model would otherwise compete for a few variants
    elif isinstance(value, np.ndarray):
        parts.append(np.ndarray)
    else:
        parts.append((type(value).__name__,))
        # An object that holds no tensor is one of settings, of which the code may read only a few.
        found = (children(value) if depth < 8 else None) or {}
        if isinstance(value, tuple | list | Mapping) or any(isinstance(x, Tensor) for x in found.values()):
            for child in found.values():
                _describe(child, parts, depth + 1)


def differing(first: Signature, second: Signature) -> str:
    """The first argument in which two signatures differ."""
    alike = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second))
    names = [part for part, _ in alike if type(part) in (int, str)]
    return f"argument {names[-1]!r}" if names else "grad mode or autocast"
