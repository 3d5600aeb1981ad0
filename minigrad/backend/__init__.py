"""Dtypes, devices, array backends, matrix products, random state and threads. Private to minigrad."""
