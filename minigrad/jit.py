"""What libraries ask about TorchScript. There is none: `minigrad.compile` runs ordinary Python."""

from .runtime.imports import missing

__all__ = ["is_scripting", "is_tracing"]


def is_scripting() -> bool:
    """Always False, since there is no TorchScript."""
    return False


is_tracing = is_scripting


def __getattr__(name: str) -> object:
    missing(f"module {__name__!r}", name)
