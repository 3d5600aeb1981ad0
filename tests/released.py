"""Programs whose results the first release stored in `fixtures/`. Running this file writes those fixtures."""

import pickle
from pathlib import Path

import minigrad as mg
from minigrad import nn, ops
from minigrad.nn import functional as F

MODULES, STREAMS = (Path(__file__).parent / "fixtures" / f"{name}-v1.pickle" for name in ("modules", "streams"))


def modules():
    """Each kind of module, with each kind of thing that may be its activation."""
    settings = {"ThresholdFunctor": (0.1, 2.0), "GeluFunctor": ("tanh",), "RoundFunctor": (1,)}
    binary = {"Functor", *(f"{name}Functor" for name in ("Add", "Sub", "Mul", "Div", "Pow", "Prelu", "Glu", "Sqrt"))}
    activations = [getattr(ops, name)(*settings.get(name, ())) for name in ops.__all__ if name not in binary]
    activations += [F.silu, mg.fuse(F.gelu), mg.Tensor.tanh, mg.Tensor.sigmoid, mg.Tensor.detach, nn.PReLU(), "mish"]
    found = [nn.BertMLP(4, 2, activation=each) for each in activations]
    found += [nn.BertLayer(4, 2, 2), nn.TransformerEncoderLayer(4, 2, 2), nn.RMSNorm(4)]
    found.append(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.ELU(0.5), nn.GLU(), nn.Softmax(-1), nn.Flatten()))
    return found


def outputs(found):
    mg.manual_seed(1)
    return [module(mg.linspace(-2, 2, 8).view(1, 2, 4)).tolist() for module in found]


def streams():
    """Draws of every kind, one after another."""
    mg.manual_seed(7)
    own, x = mg.Generator().manual_seed(3), mg.linspace(-1, 1, 24).view(2, 3, 4)
    draws = [mg.randn(5), mg.rand(2, 3), mg.randn(3, dtype=mg.float64), mg.randn(3, dtype=mg.bfloat16), mg.randn(())]
    draws += [mg.randint(3, 90, (4,)), mg.randperm(7), mg.randperm(5, generator=own), mg.rand(3, generator=own)]
    draws += [mg.multinomial(x[0].abs(), 2), mg.multinomial(x[0, 0].abs(), 6, True), mg.rand(4, dtype=mg.float16)]
    draws += [mg.empty(3, 2).T.uniform_(-3, 5), mg.empty(4).normal_(1, 2), nn.init.trunc_normal_(mg.empty(4))]
    draws += [nn.Linear(3, 2).weight, nn.Embedding(2, 2).weight, F.dropout(x, 0.5), mg.fuse(F.dropout)(x)]
    draws.append(F.scaled_dot_product_attention(x * 0, x, mg.eye(3).expand(2, 3, 3), dropout_p=0.5) != 0)
    return [each.tolist() for each in draws], mg.get_rng_state()


if __name__ == "__main__":
    mg.manual_seed(0)
    stored = modules()
    others = [ops.MulFunctor(), mg.where, mg.cat, mg.isclose, mg.Generator().manual_seed(5), mg.ones(2, 2).max(0)]
    MODULES.write_bytes(pickle.dumps((stored, outputs(stored), others)))
    STREAMS.write_bytes(pickle.dumps(streams()))
