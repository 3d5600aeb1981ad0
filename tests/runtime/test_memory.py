import mmap
import os
import platform
import random
import re
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import minigrad as mg
from minigrad.runtime import memory

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MIB = 1 << 20


def resident():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def test_a_freed_buffer_serves_the_next_result():
    x = mg.ones(MIB)
    assert len({(x * 2).numpy().ctypes.data for _ in range(10)}) == 1


@pytest.mark.parametrize(
    "hold",
    [lambda x: x.numpy(), lambda x: x.numpy()[::2], lambda x: memoryview(x.numpy()), np.from_dlpack, lambda x: x[1:]],
)
def test_an_array_that_is_held_is_never_reused(hold):
    x = mg.ones(MIB)
    held = hold(x * 2)
    others = [x * 3 for _ in range(5)]
    mg.empty_cache()
    assert (np.asarray(held) == 2).all() and all(other.min() == 3 for other in others)


def test_live_arrays_never_overlap_in_any_thread():
    def churn(seed):
        choice, live = random.Random(seed), {}
        for step in range(300):
            live[step] = mg.full((choice.randrange(20_000, 200_000),), float(seed * 1000 + step))
            if len(live) > 12:
                key = choice.choice(list(live))
                assert (live.pop(key).numpy() == seed * 1000 + key).all()
            if step % 97 == 0:
                mg.empty_cache()

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(churn, range(3)))


@on_linux
@pytest.mark.parametrize("has_madvise", [True, False])
def test_idle_memory_is_bounded_and_can_be_released(monkeypatch, has_madvise):
    monkeypatch.setattr(memory, "MOST_CACHED", 64 * MIB)
    if not has_madvise:
        monkeypatch.delattr(mmap, "MADV_DONTNEED")
    mg.ones(MIB)
    mg.empty_cache()
    before = resident()
    tensors = [mg.ones(5 * MIB) for _ in range(20)]
    assert resident() - before > 380 * MIB
    del tensors[:-1]
    assert 55 * MIB < resident() - before < 75 * MIB
    mg.empty_cache()
    assert resident() - before < 30 * MIB
    assert tensors[0].sum() == 5 * MIB


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="other allocators decide for themselves")
def test_small_blocks_between_those_in_use_are_released():
    mg.ones(30_000)
    mg.empty_cache()
    before, kept = resident(), [mg.ones(30_000) for _ in range(1000)][::10]
    mg.empty_cache()
    assert resident() - before < 2 * sum(x.numpy().nbytes for x in kept)


@on_linux
def test_changing_shapes_do_not_fill_the_cache():
    mg.ones(MIB)
    mg.empty_cache()
    before, choice = resident(), random.Random(0)
    for _ in range(60):
        size = choice.randrange(MIB // 4, MIB)
        [mg.ones(size) for _ in range(10)]
    assert resident() - before < 1.5 * 10 * 4 * MIB


@on_linux
@pytest.mark.parametrize("most", [32 * MIB, memory.MOST_CACHED])
def test_results_that_are_kept_do_not_take_the_larger_blocks_of_temporaries(monkeypatch, most):
    monkeypatch.setattr(memory, "MOST_CACHED", most)
    monkeypatch.delattr(mmap, "MADV_DONTNEED")

    def result():
        mg.ones(MIB)
        return mg.ones(MIB // 3)

    result()
    mg.empty_cache()
    before, kept = resident(), [result() for _ in range(100)]
    assert resident() - before < 1.2 * sum(x.numpy().nbytes for x in kept)


def test_allocating_and_freeing_run_as_many_lines_among_many_holes_as_among_few():
    def lines(count):
        mg.empty_cache()
        kept, events = [mg.empty(3, 75, 75) for _ in range(count)][::2], []

        def trace(*event):
            events.append(event)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        memory.empty((3, 75, 75), mg.float32), memory.empty((3, 80, 80), mg.float32)
        kept.clear()
        sys.settrace(previous)
        return len(events)

    assert lines(2000) <= lines(20)


@on_linux
def test_other_libraries_get_their_memory_back():
    code = """
import numpy as np, minigrad as mg
from tests.runtime.test_memory import resident
mg.ones(1 << 20).exp()
before = resident()
last = [np.ones(5 << 20) for _ in range(10)][-1]
print((resident() - before) >> 20)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, check=True)
    assert 35 < int(done.stdout) < 60


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_has_its_own_copy():
    array = mg.ones(MIB).numpy()
    if (child := os.fork()) == 0:
        array[:] = 5
        os._exit(0)
    os.waitpid(child, 0)
    assert (array == 1).all()


def test_tracemalloc_sees_large_tensors():
    tracemalloc.start()
    mg.empty(4 * MIB)
    now, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert now < MIB < 16 * MIB <= peak


def test_too_large_a_tensor_is_a_memory_error():
    with pytest.raises(MemoryError, match="cannot allocate"):
        mg.empty(1 << 60)
