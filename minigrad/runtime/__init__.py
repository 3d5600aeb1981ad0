"""Dtypes, devices, memory, threads and jobs. Private to minigrad."""
