"""Write a layer in each of the three ways, check it, profile it, and train it on two spirals in a compiled step."""

import argparse
import math

import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F
from minigrad.profiler import profile


# Write it.
# 1. A functor: an elementwise formula and its derivative. Each compiles to one kernel. This one has parameters: it is
# a softsign whose width is learned for each channel. The gradient of the width is derived from `forward`.
class Softsign(nn.Functor):
    def __init__(self, channels):
        super().__init__()
        self.log_width = nn.Parameter(mg.zeros(channels))

    def forward(self, x):
        return x / (self.log_width.exp() + x.abs())

    def use_out(self, out):
        return (1 - out.abs()) ** 2 / self.log_width.exp()


# 2. A fused function: elementwise maths and reductions along the last axis. Its gradient is derived.
@mg.fuse
def scale_norm(x, gain):
    return gain * x * ((x * x).mean(-1, keepdim=True) + 1e-5).rsqrt()


# 3. A Function: any Python, with a backward of your own. This is x @ down @ up, a matrix of low rank.
class LowRank(mg.autograd.Function):
    @staticmethod
    def forward(ctx, x, down, up):
        ctx.save_for_backward(x, down, up)
        return x @ down @ up

    @staticmethod
    def backward(ctx, grad):
        x, down, up = ctx.saved_tensors
        narrow = grad @ up.T
        return narrow @ down.T, x.T @ narrow, (x @ down).T @ grad


class Block(nn.Module):
    def __init__(self, width, rank):
        super().__init__()
        self.gain = nn.Parameter(mg.ones(width))
        self.down = nn.Parameter(mg.randn(width, rank) / math.sqrt(width))
        self.up = nn.Parameter(mg.randn(rank, width) / math.sqrt(rank))
        self.activation = Softsign(width)

    def forward(self, x):
        return x + self.activation(LowRank.apply(scale_norm(x, self.gain), self.down, self.up))


def spirals(count, device):
    labels = mg.randint(2, (count,))
    radius = 0.2 + mg.rand(count)
    angle = 7 * radius + math.pi * labels
    points = mg.stack([angle.cos(), angle.sin()], 1) * radius[:, None] + 0.03 * mg.randn(count, 2)
    return points.to(device), labels.to(device)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    mg.manual_seed(args.seed)
    try:
        points, labels = spirals(1000, args.device)
    except (ImportError, RuntimeError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None

    model = nn.Sequential(nn.Linear(2, 32), Block(32, 8), Block(32, 8), Block(32, 8), nn.Linear(32, 2)).to(args.device)

    # Check it. For a functor the checker picks the inputs, from its formula.
    mg.autograd.gradcheck(Softsign(2))
    mg.autograd.gradcheck(model, points[:8])
    print(f"the gradients of all {len(list(model.parameters()))} parameters are right")

    # Profile it, after two passes have compiled the kernels.
    for _ in range(2):
        F.cross_entropy(model(points), labels).backward()
    with profile() as found:
        F.cross_entropy(model(points), labels).backward()
    print(f"\n{found.key_averages().table(row_limit=6)}\n")

    # Compile it. From the fourth step on no Python runs inside, not even LowRank's.
    optimizer = mg.optim.AdamW(model.parameters(), lr=1e-2)

    @mg.compile(fullgraph=True)
    def train(points, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(points), labels)
        loss.backward()
        optimizer.step()
        return loss

    for step in range(1, args.steps + 1):
        loss = train(points, labels)
        if step == 1 or step % 100 == 0:
            print(f"step {step:4}: loss {loss:.4f}")

    points, labels = spirals(1000, args.device)
    with mg.no_grad():
        widths = model[1].activation.log_width.exp()
        print(f"the first activation's widths went from 1 to between {widths.min():.2f} and {widths.max():.2f}")
        print(f"accuracy on new points: {(model(points).argmax(1) == labels).float().mean():.1%}")


if __name__ == "__main__":
    main()
