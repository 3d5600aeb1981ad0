"""minigrad alone: compile times, a long scan, memory over a long run, tanh GELU's two expansions, a functor's cost."""

import math
import statistics
import time

from worker import memory, seconds
from workloads import Setup, blocks, decay, encoder, mlp, regression

import minigrad as mg
from minigrad.nn import functional as F
from minigrad.runtime import jit


def compile_times():
    mg.ones(2) + 1  # LLVM itself loads once for each process
    original, times = jit.compile_ir, []

    def timed(*args):
        start, code = time.perf_counter(), original(*args)
        times.append(time.perf_counter() - start)
        return code

    jit.compile_ir = timed
    encoder(Setup(mg))()
    median, slowest = 1e3 * statistics.median(times), 1e3 * max(times)
    print(f"The encoder's step compiles {len(times)} kernels: median {median:.0f} ms, slowest {slowest:.0f} ms")
    Mlp, Attention = blocks(setup := Setup(mg, compile_step=mg.compile(fullgraph=True)))
    for depth in (2, 2, 20):
        times.clear()
        model = mg.nn.Sequential(*(layer for _ in range(depth) for layer in (Attention(32, 2), Mlp(32))))
        step, start = regression(setup, model, 4, 32, 16), time.perf_counter()
        for _ in range(4):
            step()
        print(f"Four compiled calls with {depth} layers: {time.perf_counter() - start:.2f} s, {len(times)} new kernels")
    jit.compile_ir = original


def long_scan():
    """This runs first, so that its time includes loading LLVM."""
    a, b = (mg.rand(100_000, 16, requires_grad=True) for _ in range(2))
    start = time.perf_counter()
    mg.scan(decay, mg.zeros(16), (a, b))[1].sum().backward()
    print(f"The first call of a scan over 100,000 steps, with its backward: {time.perf_counter() - start:.2f} s")


def memory_over_time():
    step, readings = mlp(128, Setup(mg)), []
    for count in range(1, 1001):
        step()
        if count in (10, 100, 1000):
            readings.append(f"{memory('VmRSS') / 2**20:.1f} MiB after {count}")
    print(f"Resident memory over the steps of mlp_128: {', '.join(readings)}")


def gelu_expansions():
    x = mg.randn(1024, 3072)
    textbook = mg.fuse(lambda x: 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()))
    rounds = [seconds(lambda: F.gelu(x, "tanh")) / seconds(lambda: textbook(x)) for _ in range(7)]
    print(f"tanh GELU as x·sigmoid(2y) takes {statistics.median(rounds):.2f} of the textbook expansion's time")


class Softsign(mg.ops.Functor):
    def __init__(self, width):
        self.width = width

    def forward(self, x):
        return x / (self.width + mg.abs(x))

    def use_out(self, out):
        return (1 - out.abs()) ** 2 / self.width


def functor_cost():
    x, own = mg.randn(16, requires_grad=True), Softsign(2.0)
    for name, built_in in {"F.gelu(x)": F.gelu, "x.tanh()": mg.Tensor.tanh}.items():
        rounds = [seconds(lambda: own(x), 0.05) / seconds(lambda f=built_in: f(x), 0.05) for _ in range(15)]
        print(f"On 16 elements a user's functor takes {statistics.median(rounds):.2f} of the time of {name}")


if __name__ == "__main__":
    long_scan()
    compile_times()
    memory_over_time()
    gelu_expansions()
    functor_cost()
