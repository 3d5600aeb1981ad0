"""minigrad does not use cuDNN, so whatever these switches permit or forbid it, they are obeyed."""

enabled = benchmark = deterministic = allow_tf32 = False


def is_available() -> bool:
    """False."""
    return False
