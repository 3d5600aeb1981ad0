"""What the installed CuPy offers: its names, and the arguments that they take."""

import inspect
import re
from functools import cache, reduce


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
    def __init__(self, cupy):
        self.cupy, self.accepted = cupy, set()

    def find(self, path):
        """The object at a dotted path below `cupy`."""
        return reduce(getattr, path.split("."), self.cupy)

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
