"""Train on batches of many lengths, eagerly and compiled, and print each epoch's time over that of a warm eager one.

Each engine has a process of its own, and they take turns every few batches. Before the first epoch each has made one
step on a length that does not recur, so that what is timed is the cost of new shapes and not of starting.
"""

import argparse
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
from worker import memory
from workloads import Setup, blocks, normal

BATCHES, TURN, LONGEST = 200, 10, 99


def training_step(compiled):
    import minigrad as mg

    Mlp, Attention = blocks(Setup(mg))
    model = mg.nn.Sequential(Attention(64, 2), Mlp(64), Attention(64, 2), Mlp(64))
    optimizer = mg.optim.AdamW(model.parameters(), lr=1e-4)

    @mg.compile(fullgraph=True, disable=not compiled)
    def step(x, target):
        optimizer.zero_grad()
        loss = mg.nn.functional.mse_loss(model(x), target)
        loss.backward()
        optimizer.step()
        return loss

    data = normal(0, 2, 8, LONGEST + 1, 64)
    return step, lambda length: [mg.tensor(each[:, :length].copy()) for each in data]


def serve(engine):
    """Answer each line of lengths with the seconds that their steps took, and the peak of resident memory so far."""
    step, batch = training_step(engine == "compiled")
    step(*batch(LONGEST + 1))
    for line in sys.stdin:
        seconds = 0.0
        for arguments in map(batch, map(int, line.split())):
            start = time.perf_counter()
            step(*arguments).item()
            seconds += time.perf_counter() - start
        print(seconds, memory("VmHWM"), flush=True)


def main(epochs):
    rng = np.random.default_rng(0)
    lengths = rng.integers(8, LONGEST + 1, BATCHES)
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = {
            name: stack.enter_context(subprocess.Popen([sys.executable, __file__, "--serve", name], **pipes))
            for name in ("warm", "eager", "compiled")
        }

        def ask(name, lengths):
            time.sleep(0.005)  # lets the other engine's threads stop spinning
            print(*lengths, file=workers[name].stdin, flush=True)
            return tuple(map(float, workers[name].stdout.readline().split()))

        _, longest = ask("warm", [LONGEST] * 10)
        ask("warm", np.unique(lengths))
        for epoch in range(1, epochs + 1):
            names = list(workers) if epoch == 1 else ["warm", "compiled"]
            turns = [[ask(name, turn) for name in names] for turn in rng.permutation(lengths).reshape(-1, TURN)]
            seconds = dict(zip(names, np.sum(turns, axis=0)[:, 0]))
            eager = seconds.get("eager", seconds["warm"])
            print(
                f"epoch {epoch:2}: eager {eager:.2f} s, {eager / seconds['warm']:.2f} of a later epoch; "
                f"compiled {seconds['compiled'] / eager:.2f} of eager"
            )
        peak = turns[-1][-1][1]
        print(f"peak memory: compiled {peak / 2**20:.0f} MiB, eager on the longest batch {longest / 2**20:.0f} MiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    serve(args.serve) if args.serve else main(args.epochs)
