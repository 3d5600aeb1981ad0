"""Recording a call's ops, and what is made from a recording. `compiling.py` tells the story."""
