"""Starting two ranks on this machine, without opening a port."""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest


def run_ranks(*args, **options):
    """The exit status, output and error output of `python *args` as a job of two."""
    launcher = shutil.which("mpiexec.gforker", path=sysconfig.get_path("scripts"))
    if launcher is None or importlib.util.find_spec("mpi4py") is None:
        pytest.skip("needs the 'test-mpi' extra")
    env = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    env |= {"UCX_TLS": "self,sm", "MPIEXEC_TIMEOUT": "120"}  # the launcher ends ranks that hang
    env["PYTHONIOENCODING"] = "ascii:replace"  # it also closes a rank's output at the first byte that is not ASCII
    command = [launcher, "-n", "2", sys.executable, *map(str, args)]
    job = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert "Timeout" not in job.stderr, job.stderr
    return job.returncode, job.stdout, job.stderr
