"""Calls of the array library's `linalg`: LAPACK through NumPy, or cuSOLVER through CuPy."""

import importlib

from ..runtime import threads
from ..runtime.arrays import Array, Backend
from ..runtime.host import HOST


def call(backend: Backend, name: str, *args: object) -> tuple[Array, ...]:
    """The results of `linalg.<name>`. A failure raises NumPy's `LinAlgError` on either device."""
    # A fork waits for the lock, since BLAS might not survive it. CuPy ignores failures unless it is told otherwise.
    with threads.pool.lock if backend is HOST else importlib.import_module("cupyx").errstate(linalg="raise"):
        results = getattr(backend.xp.linalg, name)(*args)
    return results if isinstance(results, tuple) else (results,)
