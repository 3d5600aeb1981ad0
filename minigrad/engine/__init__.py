"""`Op`, `apply`, the operand, observers, guards and nested arguments. With `tape.py`, this is the core."""
