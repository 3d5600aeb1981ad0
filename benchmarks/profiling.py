"""How close a profile's rows come to the time of the same steps without it, and what profiling costs."""

import statistics
import time

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from minigrad.profiler import profile


def training(model, *shape):
    optimizer, x, y = mg.optim.AdamW(model.parameters()), mg.randn(shape), mg.randn(shape)

    def step():
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        optimizer.step()

    return step


def timed(step, count):
    start = time.perf_counter()
    for _ in range(count):
        step()
    return (time.perf_counter() - start) * 1e6


def main():
    steps = {
        "BertLayer 768": (training(nn.BertLayer(768, 12), 4, 128, 768), 1),
        "BertLayer 128": (training(nn.BertLayer(128, 4), 8, 64, 128), 4),
        "BertLayer 32": (training(nn.BertLayer(32, 4), 4, 16, 32), 10),
        "BertLayer 32, compiled": (mg.compile(training(nn.BertLayer(32, 4), 4, 16, 32)), 10),
        "20 layers of width 8": (training(nn.Sequential(*(nn.BertMLP(8) for _ in range(10))), 4, 8), 10),
    }
    print(f"{'step':24}{'ms':>8}{'rows / plain':>15}{'profiled / plain':>19}")
    for name, (step, count) in steps.items():
        timed(step, 5)
        rounds = []
        for _ in range(21):
            plain = timed(step, count)
            with profile() as found:
                profiled = timed(step, count)
            rows = sum(row.self_cpu_time_total for row in found.key_averages())
            rounds.append((plain / count / 1000, rows / plain, profiled / plain))
            step()
        print("{:24}{:8.2f}{:15.2f}{:19.2f}".format(name, *map(statistics.median, zip(*rounds))))


if __name__ == "__main__":
    main()
