"""What a compiled call depends on, and whether to replay it, record it or run it eagerly."""
