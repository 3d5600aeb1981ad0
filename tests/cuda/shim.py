"""Builds generated CUDA C++ with g++ and runs it on the host."""

import ctypes
import itertools
import re
import subprocess
from pathlib import Path

from minigrad.kernels.cuda_codegen import PRELUDE

HERE = Path(__file__).parent
FAULTS = [None, "a barrier that some threads never reach", "a misaligned access", "a shuffle in a partial warp"]


def body(source):
    return source.removeprefix(PRELUDE)


def as_one_source(sources):
    """Many kernels in one file, as `kernel0`, `kernel1`, ...: starting a compiler costs more than a kernel does."""
    return PRELUDE + "".join(body(each).replace(" kernel(", f" kernel{n}(") for n, each in enumerate(sources))


def parameter_types(source):
    parameters = re.search(r" kernel\((.*?)\)", source, re.DOTALL)[1]
    return [each.strip().rpartition(" ")[0].replace("i64", "long long") for each in parameters.split(",")]


class Shim:
    def __init__(self, folder):
        self.folder, self.numbers, self.entries = folder, itertools.count(), {}
        self.runtime = self.library(HERE / "shim.cpp", "-O2", "-U_FORTIFY_SOURCE")

    def library(self, path, *options):
        target = self.folder / f"{next(self.numbers)}.so"
        command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-w", path, "-o", target, *options]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[:4000]
        return ctypes.CDLL(str(target))

    def build(self, sources):
        sources = [source for source in dict.fromkeys(sources) if source not in self.entries]
        if not sources:
            return
        text = as_one_source(sources)
        for n, source in enumerate(sources):
            words = [f"(({kind}*)words)[{i}]" for i, kind in enumerate(parameter_types(source))]
            text += f'extern "C" void enter{n}(void* words) {{ kernel{n}({", ".join(words)}); }}\n'
        path = self.folder / "kernels.cpp"
        path.write_text(text)
        # The runtime stands in for the sanitizer's library, and brings the maths library with it.
        options = "-ffp-contract=off", "-fsanitize=alignment", "-nodefaultlibs", "-fno-gnu-unique", "-fno-exceptions"
        library = self.library(path, "-include", HERE / "shim.h", *options, self.runtime._name)
        self.entries |= {source: getattr(library, f"enter{n}") for n, source in enumerate(sources)}

    def launch(self, source, grid, block, words):
        """Run a kernel on `words`, eight bytes for each parameter."""
        self.build([source])
        cooperates = "across_row" in body(source) or "__syncthreads" in body(source)
        fault = self.runtime.launch(self.entries[source], words, (ctypes.c_uint * 4)(*grid, *block), cooperates)
        assert not fault, FAULTS[fault]
