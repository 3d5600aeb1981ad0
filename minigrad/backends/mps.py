"""Apple's GPUs, which minigrad does not use."""


def is_available() -> bool:
    """False."""
    return False


is_built = is_available
