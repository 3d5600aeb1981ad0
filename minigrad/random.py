"""The state of the default generator, which serves every device."""

from collections.abc import Iterator

from .engine.random import get_rng_state, initial_seed, manual_seed, seed, set_rng_state
from .runtime.interrupts import block

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


@block
def fork_rng(devices: object = None, enabled: bool = True, *, device_type: str = "cuda") -> Iterator[None]:
    """A context manager that restores the random state of all devices when its block ends."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)
