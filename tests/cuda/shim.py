"""Builds generated CUDA C++ with g++ and runs it on the host."""

import ctypes
import itertools
import re
import subprocess
from pathlib import Path

from minigrad.kernels.cuda import prelude as cuda_prelude
from minigrad.runtime import cuda_jobs

HERE = Path(__file__).parent
PRELUDE = cuda_jobs.PRELUDE + cuda_prelude.PRELUDE
FAULTS = [None, "a barrier that some threads never reach", "a misaligned access", "a shuffle in a partial warp"]


def body(source):
    return source.removeprefix(PRELUDE)


def as_one_source(sources):
    """Many kernels in one file, as `kernel0`, `kernel1`, ...: starting a compiler costs more than a kernel does."""
    named = (body(each).replace(" kernel(", f" kernel{n}(") for n, each in enumerate(sources))
    return PRELUDE + "".join(f"namespace k{n} {{\n{each}}}\n" for n, each in enumerate(named))


def word_count(source):
    """The length of the kernel's one parameter."""
    return int(re.search(r" kernel\(const Words<(\d+)> words\)", source)[1])


def row_length(source):
    """The words in each row of the table that it reads, or 0 if it reads none."""
    found = re.search(r"ROW = 3 \+ (\d+);", source)
    return 3 + int(found[1]) if found else 0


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
            words = f"k{n}::Words<{word_count(source)}>" if body(source) == source else f"Words<{word_count(source)}>"
            text += f'extern "C" void enter{n}(void* words) {{ k{n}::kernel{n}(*({words}*)words); }}\n'
        path = self.folder / "kernels.cpp"
        path.write_text(text)
        # The runtime stands in for the sanitizer's library, and brings the maths library with it.
        options = "-ffp-contract=off", "-fsanitize=alignment", "-nodefaultlibs", "-fno-gnu-unique", "-fno-exceptions"
        library = self.library(path, "-include", HERE / "shim.h", *options, self.runtime._name)
        self.entries |= {source: getattr(library, f"enter{n}") for n, source in enumerate(sources)}

    def launch(self, source, grid, block, words):
        """Run a kernel on the bytes of its parameter."""
        self.build([source])
        cooperates = "across_row" in body(source) or "__syncthreads" in body(source)
        fault = self.runtime.launch(self.entries[source], words, (ctypes.c_uint * 4)(*grid, *block), cooperates)
        assert not fault, FAULTS[fault]
