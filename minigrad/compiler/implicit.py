"""`compile` for code that the user did not ask to compile: it never warns, and records only where that pays."""

import threading
from collections.abc import Callable

from ..engine.mode import mode
from ..engine.trees import Tree
from ..ops.autocast import autocast_state
from .capture.budget import Budget
from .capture.cache import Cache, Options

#: In calls. Nothing is recorded at first, so that a short run pays nothing. Then a recording costs about a fiftieth
#: of the eager calls that earn it, or what the replays that earn it have saved. Enough for one plan can be saved up.
_FIRST_CALLS, _RECORDING, _REPLAY, _MOST_SAVED = 1024, 2048, 16, 4 * 2048


class _Budget(Budget):
    _saved = _MOST_SAVED

    def earn(self, replays: bool) -> None:
        super().earn(replays)
        self._saved = min(self._saved + (_REPLAY if replays else 1), _MOST_SAVED)

    def pay_for_recording(self, calls: int) -> bool:
        is_allowed = self._saved >= _RECORDING and super().pay_for_recording(calls)
        self._saved -= _RECORDING * is_allowed
        return is_allowed


class _Cache(Cache):
    def reset(self) -> None:
        super().reset()
        self._budget, self._calls, self._lock = _Budget(), 0, threading.Lock()

    def run(self, *args: Tree) -> Tree:
        self._calls += 1
        if self._calls <= _FIRST_CALLS or self._lock.locked():  # any call may record, which threads cannot do at once
            return self.function(*args)
        with self._lock:
            return self(args, {})

    def _warn(self, kind: str, message: str) -> None:
        pass


def compile_implicitly(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """A function of positional arguments that is replayed once it has been called often, if it can be."""
    return _Cache(function, options=Options(strict=False, graphs=False)).run


def may_replay() -> bool:
    """False where something follows the ops, and under autocast, whose casts of weights a replay would repeat."""
    return not (mode.compiling or mode.observers or mode.levels or any(autocast_state.dtypes.values()))
