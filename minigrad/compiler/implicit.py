"""`compile` for code that the user did not ask to compile: it never warns, and records only where that pays."""

from collections.abc import Callable
from typing import TypeVar

from ..engine.mode import mode
from ..ops.autocast import autocast_state
from .capture.budget import Budget
from .capture.cache import Cache, Options

_R = TypeVar("_R")
#: In calls. Nothing is recorded at first, so that a short run pays nothing. Then a recording costs about a fiftieth
#: of the eager calls that earn it, or what the replays that earn it have saved. Enough for one plan can be saved up.
_FIRST_CALLS, _RECORDING, _REPLAY, _MOST_SAVED = 1024, 2048, 16, 4 * 2048


class _Budget(Budget):
    _calls, _saved = 0, _MOST_SAVED

    def earn(self, replays: bool) -> None:
        super().earn(replays)
        self._calls, self._saved = self._calls + 1, min(self._saved + (_REPLAY if replays else 1), _MOST_SAVED)

    def allows_recording(self, calls: int) -> bool:
        is_allowed = self._calls > _FIRST_CALLS and self._saved >= _RECORDING and super().allows_recording(calls)
        self._saved -= _RECORDING * is_allowed
        return is_allowed


class _Cache(Cache):
    def reset(self) -> None:
        super().reset()
        self._budget = _Budget()

    def _warn(self, kind: str, message: str) -> None:
        pass


def compile_implicitly(function: Callable[..., _R]) -> Callable[..., _R]:
    """A function of positional arguments that is replayed once it has been called often, if it can be."""
    cache = _Cache(function, options=Options(strict=False, graphs=False))
    return lambda *args: cache(args, {})


def may_replay() -> bool:
    """False where something follows the ops, and under autocast, whose casts of weights a replay would repeat."""
    return not (mode.compiling or mode.observers or mode.levels or any(autocast_state.dtypes.values()))
