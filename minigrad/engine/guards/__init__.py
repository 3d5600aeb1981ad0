"""Whether Python code would do the same again, so that a trace or a recording of it can be used instead.

`coverage.py` notes the lines that the code runs, and `bytecode.py` the names on them. `reach.py` follows those names to
all the state that the code can read, and refuses whatever `rules.py` does not allow. It gives a list of reads
(`reads.py`), which `guard.py` turns into the check that each later call makes.
"""
