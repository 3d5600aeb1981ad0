"""What the installed CuPy offers: its names, and the arguments that they take."""

import inspect
import json
import re
import subprocess
import sys
from functools import cache, reduce
from types import SimpleNamespace

# CuPy's cuBLAS binding is linked to a library of half a gigabyte. To be read it needs only the library's name.
_READ_CUBLAS = """
import ctypes, importlib, json, os, sys
for path in sys.argv[1:]:
    ctypes.CDLL(path)
import cupy
sys.setdlopenflags(os.RTLD_LAZY)
module = importlib.import_module("cupy_backends.cuda.libs.cublas")
print(json.dumps({name: x if isinstance(x, int) else x.__doc__ for name, x in vars(module).items()}))
"""


def _cublas(folder):
    stubs = [folder / f"libcublas.so.{version}" for version in (12, 13)]
    for stub in stubs:
        subprocess.run(["g++", "-shared", "-xc", "/dev/null", f"-Wl,-soname,{stub.name}", "-o", stub], check=True)
    done = subprocess.run([sys.executable, "-c", _READ_CUBLAS, *stubs], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    return SimpleNamespace(**{k: x if isinstance(x, int) else SimpleNamespace(__doc__=x) for k, x in found.items()})


@cache
def _documented_signature(doc):
    """Cython puts the signature, with C types, on the first line of a docstring."""
    declared = re.match(r"[\w.]+\((.*)\)", doc.partition(" -> ")[0])[1]
    parameters = [
        each.partition("=")[0].partition(":")[0].split()[-1] + "=None" * ("=" in each)
        for each in filter(None, declared.split(", "))
    ]
    return inspect.signature(eval(f"lambda {', '.join(parameters)}: None"))


class Installed:
    def __init__(self, cupy, folder):
        self.cupy, self.cublas, self.accepted = cupy, _cublas(folder), set()

    def find(self, path):
        """The object at a dotted path below `cupy`."""
        below = path.removeprefix("cuda.cublas.")
        return reduce(getattr, below.split("."), self.cupy if below == path else self.cublas)

    def check_call(self, path, args, kwargs):
        """Raise TypeError unless the function at `path` takes such arguments."""
        key = path, len(args), *kwargs
        if key in self.accepted:
            return
        function = self.find(path)
        if isinstance(function, self.cupy.ufunc):
            if kwargs or len(args) != function.nin:
                raise TypeError(f"cupy.{path} takes {function.nin} operands")
        else:
            try:
                signature = inspect.signature(function)
            except (TypeError, ValueError):
                signature = _documented_signature(function.__doc__)
            signature.bind(*args, **kwargs)
        self.accepted.add(key)
