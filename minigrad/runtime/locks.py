"""Locks that survive a fork."""

from __future__ import annotations

import os
import threading
from typing import TypeVar

_L = TypeVar("_L", "threading.Lock", "threading.RLock")


def fork_safe(lock: _L) -> _L:
    """Have a fork wait for `lock`, so that the child finds it free and what it guards complete."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return lock
