"""Tell a user's code from minigrad's, so that a message can name their line."""

import sys

#: Packages that hold no model of a user's, and whose state cannot change what one computes.
_INERT = sys.stdlib_module_names | {
    "numpy",
    "cupy",
    "cupy_backends",
    "cuda",
    "llvmlite",
    "ml_dtypes",
    "threadpoolctl",
    "mpi4py",
}


def is_ours(module: object) -> bool:
    """Whether a module of this name is part of minigrad."""
    return str(module).partition(".")[0] == "minigrad"


def is_users(module: object) -> bool:
    """Whether a module of this name may hold a user's model or settings."""
    return not is_ours(module) and str(module).partition(".")[0] not in _INERT


def users_line() -> str:
    """The innermost line of a user's code that is now running."""
    frame = sys._getframe()
    while frame.f_back is not None and not is_users(frame.f_globals.get("__name__")):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
