"""Which functions become Python steps, when a recording fails or its state keeps changing."""

import inspect
import re

from ...engine.guards.coverage import Coverage
from ...engine.guards.rules import Unreplayable
from ...engine.mode import python_step
from ...nn.module import Module
from ...runtime.callers import is_users
from .segments import Promoted


def promote_for_fault(promoted: Promoted, coverage: Coverage, fault: Unreplayable) -> bool:
    """Promote the `Function` or optimizer in which the fault lies. Returns whether the next try may go better."""
    if (key := coverage.owners.get(fault.line)) is None:
        return _mark_optimizers(coverage)
    promoted.setdefault(key, f"at {fault.line}, {fault.cause}")
    return True


def promote_for_change(promoted: Promoted, coverage: Coverage, name: str) -> bool:
    """Promote the optimizers if `name`, which has changed since the last recording, is a setting of theirs."""
    if not re.search(r"\b(lr|param_groups)\b", name):
        return False
    steps = {key for key in coverage.owners.values() if not isinstance(key, type)}
    promoted.update(dict.fromkeys(steps, f"it reads {name}, which changes"))
    return bool(steps) or _mark_optimizers(coverage)


def _mark_optimizers(coverage: Coverage) -> bool:
    """An optimizer need not subclass ours. Any other class whose `step()` has run gets the mark that a subclass has."""
    is_marked = False
    for cls in {base for kind in coverage.stepped if not issubclass(kind, Module) for base in kind.__mro__}:
        step = vars(cls).get("step")
        if not inspect.isfunction(step) or step.__code__ is (marked := python_step()(step)).__code__:
            continue
        inner = inspect.unwrap(step)  # from under `no_grad`
        has_run = inspect.isfunction(inner) and is_users(inner.__module__) and coverage.ran(inner.__code__)
        if has_run and inner.__code__.co_argcount - len(inner.__defaults__ or ()) == 1:
            cls.step, is_marked = marked, True  # type: ignore[attr-defined]
    return is_marked
