"""Let gradcheck find a bug in one layer of a model and explain it; then fix the bug and check again."""

import argparse

import minigrad as mg
from minigrad import nn
from minigrad.autograd import Function, gradcheck


class Mix(Function):
    """x @ weight. The weight is square, so the mistake in backward has the right shape and raises nothing."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, x.T @ grad


class FixedMix(Mix):
    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight.T, x.T @ grad


class Model(nn.Module):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix
        self.embed = nn.Linear(2, 4, bias=False)
        self.weight = nn.Parameter(mg.randn(4, 4) / 2)
        self.head = nn.Sequential(nn.GELU(), nn.Dropout(0.1), nn.Linear(4, 1))

    def forward(self, x):
        hidden = self.embed(x).tanh()
        hidden = self.mix.apply(hidden, self.weight)
        return self.head(hidden)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    mg.manual_seed(parser.parse_args(argv).seed)
    x = mg.randn(5, 2)

    # Without raise_exception=False, the report would be the message of a GradcheckError.
    print(gradcheck(Model(Mix), x, raise_exception=False))
    print(f"\nWith weight.T in backward, gradcheck returns {gradcheck(Model(FixedMix), x)}.")


if __name__ == "__main__":
    main()
