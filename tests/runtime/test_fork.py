import os
import subprocess
import sys

import pytest

# The hook holds one thread inside the import, so that the other is sure to ask for its fork meanwhile.
FORK_DURING_IMPORT = """
import os, signal, sys, threading, time, minigrad as mg
importing = threading.Event()
def hold(event, args):
    if event == "import" and args[0].startswith("numpy.random.") and not importing.is_set():
        importing.set()
        time.sleep(0.3)
sys.addaudithook(hold)
threading.Thread(target=mg.randperm, args=[5]).start()
assert importing.wait(60), "numpy.random was imported already"
if os.fork() == 0:
    signal.alarm(30)
    os._exit(sorted(mg.randperm(5).tolist()) != [0, 1, 2, 3, 4])
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_the_first_import_of_numpy_random_can_draw():
    done = subprocess.run([sys.executable, "-c", FORK_DURING_IMPORT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
