"""Random state: a seed and a count of draws, the same on every device."""

import operator
import os
import threading
from typing import Self

import numpy as np

from ..runtime.locks import fork_safe
from .mode import replayed

_WORD = (1 << 64) - 1
_lock = fork_safe(threading.RLock())


def _scramble(word: int) -> int:
    """The SplitMix64 finaliser: nearby words give unrelated ones."""
    word = ((word ^ word >> 30) * 0xBF58476D1CE4E5B9) & _WORD
    word = ((word ^ word >> 27) * 0x94D049BB133111EB) & _WORD
    return word ^ word >> 31


class Generator:
    """A source of random numbers. Each draw depends only on the seed and on how many came before it."""

    def __init__(self, device: object = None) -> None:
        """One generator serves every device, whatever `device` names."""
        self.seed()

    def seed(self) -> int:
        """Restart from a seed that the system draws, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8)) >> 1).initial_seed()

    def manual_seed(self, seed: int) -> Self:
        """Restart from `seed`."""
        self.set_state((operator.index(seed) & _WORD, 0))
        return self

    def initial_seed(self) -> int:
        """The seed in use."""
        return self._seed

    @replayed
    def get_state(self) -> tuple[int, int]:
        """The seed and the number of draws so far."""
        with _lock:
            return self._seed, self._draws

    @replayed
    def set_state(self, state: tuple[int, int]) -> None:
        """Return to a state that `get_state` gave."""
        if len(state) != 2:
            raise ValueError("not a state of minigrad's generator; PyTorch's cannot be loaded, so set a seed")
        seed, draws = map(operator.index, state)
        with _lock:
            self._seed, self._draws = seed, draws

    @replayed
    def _next_word(self) -> int:
        with _lock:
            self._draws += 1
            return _scramble((_scramble(self._seed) + self._draws * 0x9E3779B97F4A7C15) & _WORD)

    @replayed
    def _next_keys(self) -> tuple[float, float]:
        """Two 32-bit keys for the random numbers of one kernel."""
        high, low = divmod(self._next_word(), 1 << 32)
        return float(high), float(low)


default_generator = Generator()


def sampler(seed: int) -> "np.random.Generator":
    """A NumPy generator for one draw of any size."""
    with _lock:  # NumPy imports its samplers on first use, and a child forked meanwhile would wait for ever
        return np.random.Generator(np.random.SFC64(seed))


def manual_seed(seed: int) -> Generator:
    """Seed the default random number generator, which all devices share.

    Args:
        seed: An integer. It gives other numbers than the same seed in PyTorch.

    Returns:
        The default generator.

    Example:
        >>> _ = mg.manual_seed(0)
        >>> first = mg.rand(3)
        >>> _ = mg.manual_seed(0)
        >>> mg.equal(mg.rand(3), first)
        True
    """
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Seed the default generator from the system, and return the seed."""
    return default_generator.seed()


def initial_seed() -> int:
    """The default generator's seed."""
    return default_generator.initial_seed()


def get_rng_state() -> tuple[int, int]:
    """The state of the default generator, as two integers: its seed and the number of draws so far."""
    return default_generator.get_state()


def set_rng_state(state: tuple[int, int]) -> None:
    """Restore the default generator to a state from `get_rng_state`."""
    default_generator.set_state(state)
