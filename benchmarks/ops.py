"""Time each op beside PyTorch's on about a million elements, forward only, and print the ratios from the worst down."""

import argparse
import statistics
import time
import warnings
from types import SimpleNamespace

import numpy as np
import torch

import minigrad

UNARY = """abs acos acosh asin asinh atan atanh ceil clone cos cosh erf erfc erfinv exp exp2 expm1 floor frac
    isfinite isinf isnan log log10 log1p log2 logical_not logit nan_to_num neg reciprocal round rsqrt sign signbit sin
    sinh sqrt square tan tanh trace tril triu trunc sum mean prod var std norm
    amax argmax median nansum count_nonzero"""
BINARY = """add sub mul div pow remainder fmod floor_divide maximum minimum atan2 hypot copysign logaddexp xlogy lt eq
    logical_and isclose dist"""
ALONG = """sum mean prod var std var_mean amax amin max argmax logsumexp softmax log_softmax cumsum cumprod cummax
    sort median nanmean"""
ACTIVATIONS = """relu relu6 leaky_relu elu celu selu gelu silu mish sigmoid logsigmoid softplus softsign softshrink
    hardshrink hardsigmoid hardswish hardtanh tanhshrink glu normalize dropout"""
LOSSES = """mse_loss l1_loss huber_loss smooth_l1_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits
    cross_entropy cosine_similarity pairwise_distance"""
OPS = {
    **{name: lambda t, name=name: getattr(t.lib, name)(t.x) for name in UNARY.split()},
    **{name: lambda t, name=name: getattr(t.lib, name)(t.x, t.y) for name in BINARY.split()},
    **{f"{n} dim={d}": lambda t, n=n, d=d: getattr(t.lib, n)(t.x, d) for n in ALONG.split() for d in (0, 1)},
    **{name: lambda t, name=name: getattr(t.F, name)(t.x) for name in ACTIVATIONS.split()},
    **{name: lambda t, name=name: getattr(t.F, name)(t.x, t.y) for name in LOSSES.split()},
    **{
        f"pad {m}": lambda t, m=m: t.F.pad(t.images, (1, 1, 1, 1), m)
        for m in ("constant", "reflect", "replicate", "circular")
    },
    "acosh": lambda t: t.large.acosh(),
    "clamp": lambda t: t.x.clamp(0.2, 0.8),
    "lerp": lambda t: t.x.lerp(t.y, 0.3),
    "addcmul": lambda t: t.x.addcmul(t.y, t.y),
    "addcdiv": lambda t: t.x.addcdiv(t.y, t.y),
    "where": lambda t: t.lib.where(t.mask, t.x, t.y),
    "masked_fill": lambda t: t.x.masked_fill(t.mask, 0),
    "cast": lambda t: t.x.bfloat16(),
    "cast of integers": lambda t: t.ids.float(),
    "integer arithmetic": lambda t: t.ids * 3 + 1,
    "integer comparison": lambda t: t.ids == 3,
    "bitwise_and": lambda t: t.ids & 7,
    "add_": lambda t: t.scratch.add_(t.y, alpha=0.1),
    "lerp_": lambda t: t.scratch.lerp_(t.y, 0.1),
    "addcdiv_": lambda t: t.scratch.addcdiv_(t.y, t.y),
    "sqrt_": lambda t: t.scratch.sqrt_(),
    "norm dim=0": lambda t: t.x.norm(dim=0),
    "norm dim=1": lambda t: t.x.norm(dim=1),
    "sum of bools": lambda t: t.mask.sum(1),
    "all": lambda t: t.mask.all(),
    "any": lambda t: t.mask.any(1),
    "diff": lambda t: t.x.diff(),
    "topk of logits": lambda t: t.logits.topk(50),
    "topk of experts": lambda t: t.experts.topk(2),
    "kthvalue": lambda t: t.x.kthvalue(100),
    "quantile": lambda t: t.x.quantile(0.9, 1),
    "unique": lambda t: t.ids.unique(return_inverse=True),
    "unique_consecutive": lambda t: t.ids.unique_consecutive(),
    "bincount": lambda t: t.ids.view(-1).bincount(),
    "searchsorted": lambda t: t.lib.searchsorted(t.bounds, t.x),
    "isin": lambda t: t.lib.isin(t.ids, t.rows[:50]),
    "nonzero": lambda t: t.mask.nonzero(),
    "masked_select": lambda t: t.x[t.mask],
    "masked_scatter": lambda t: t.x.masked_scatter(t.mask, t.y),
    "index": lambda t: t.x[t.rows],
    "index_select dim=1": lambda t: t.x.index_select(1, t.rows),
    "embedding": lambda t: t.F.embedding(t.rows, t.x),
    "gather": lambda t: t.x.gather(1, t.ids),
    "take": lambda t: t.x.take(t.ids),
    "take_along_dim": lambda t: t.x.take_along_dim(t.ids, 1),
    "scatter": lambda t: t.x.scatter(1, t.ids, t.y),
    "scatter_add": lambda t: t.x.scatter_add(1, t.ids, t.y),
    "index_add": lambda t: t.x.index_add(0, t.rows, t.y),
    "index_copy": lambda t: t.x.index_copy(0, t.rows, t.y),
    "index_fill": lambda t: t.x.index_fill(0, t.rows, 0),
    "one_hot": lambda t: t.F.one_hot(t.rows, 1000),
    "cat": lambda t: t.lib.cat([t.x, t.y], 1),
    "stack": lambda t: t.lib.stack([t.x, t.y]),
    "stack dim=-1": lambda t: t.lib.stack([t.x, t.y], -1),
    "contiguous": lambda t: t.x.T.contiguous(),
    "flip": lambda t: t.x.flip(1),
    "roll": lambda t: t.x.roll((3, 3), (0, 1)),
    "repeat": lambda t: t.x.repeat(2, 1),
    "repeat_interleave": lambda t: t.x.repeat_interleave(2, 0),
    "repeat_interleave by counts": lambda t: t.x.repeat_interleave(t.rows % 3, 0),
    "unfold": lambda t: t.x.unfold(1, 16, 8).contiguous(),
    "interpolate": lambda t: t.F.interpolate(t.images, scale_factor=2),
    "interpolate bilinear": lambda t: t.F.interpolate(t.images, scale_factor=2, mode="bilinear"),
    "diag_embed": lambda t: t.bounds.diag_embed(),
    "matmul": lambda t: t.x @ t.y,
    "addmm": lambda t: t.bounds.addmm(t.x, t.y),
    "baddbmm": lambda t: t.images[0].baddbmm(t.images[1], t.images[2], alpha=0.5),
    "mv": lambda t: t.x.mv(t.bounds),
    "dot": lambda t: t.x.view(-1).dot(t.y.view(-1)),
    "outer": lambda t: t.bounds.outer(t.bounds),
    "kron": lambda t: t.images[0, 0].kron(t.images[0, 1]),
    "cross": lambda t: t.lib.linalg.cross(t.experts[:, :3], t.experts[:, 3:6]),
    "einsum": lambda t: t.lib.einsum("bhid,bhjd->bhij", t.images, t.images),
    "tensordot": lambda t: t.lib.tensordot(t.images, t.images, ([1, 2], [1, 2])),
    "cdist": lambda t: t.lib.cdist(t.x[:, :64], t.y[:, :64]),
    "layer_norm": lambda t: t.F.layer_norm(t.x, (1000,)),
    "rms_norm": lambda t: t.F.rms_norm(t.x, (1000,)),
    "cross_entropy of labels": lambda t: t.F.cross_entropy(t.x, t.rows),
    "nll_loss": lambda t: t.F.nll_loss(t.x, t.rows),
    "randn": lambda t: t.lib.randn(1000, 1000),
    "rand": lambda t: t.lib.rand(1000, 1000),
    "randint": lambda t: t.lib.randint(1000, (1000, 1000)),
    "bernoulli": lambda t: t.x.bernoulli(),
    "multinomial": lambda t: t.logits.multinomial(1),
}

#: One op of each kind that layers from recent papers need beside products and activations.
TWELVE = """cumsum dim=1, cummax dim=1, prod dim=0, amax dim=0, gather, sin, scatter_add, index_add, embedding,
    remainder, triu, log_softmax dim=0"""


def operands(lib):
    rng = np.random.default_rng(0)
    shapes = {"x": (1000, 1000), "y": (1000, 1000), "scratch": (1000, 1000), "images": (16, 64, 32, 32)}
    shapes |= {"logits": (4, 50_257), "experts": (100_000, 8)}
    arrays = {name: rng.uniform(0.01, 0.99, shape).astype(np.float32) for name, shape in shapes.items()}
    arrays |= {"ids": rng.integers(0, 1000, (1000, 1000)), "rows": rng.integers(0, 1000, 1000)}
    arrays |= {"mask": arrays["y"] > 0.5, "large": arrays["x"] + 1, "bounds": np.sort(arrays["x"][0])}
    return SimpleNamespace(lib=lib, F=lib.nn.functional, **{name: lib.tensor(x) for name, x in arrays.items()})


def best_time(op, tensors):
    time.sleep(0.02)  # lets the other library's threads stop spinning
    op(tensors)
    times = []
    while len(times) < 2 or (sum(times) < 0.02 and len(times) < 30):
        start = time.perf_counter()
        op(tensors)
        times.append(time.perf_counter() - start)
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="time only the ops whose names begin so")
    names = [name for name in OPS if name.startswith(tuple(parser.parse_args().names) or "")]
    warnings.simplefilter("ignore")  # PyTorch has advice on kl_div
    torch.set_num_threads(minigrad.get_num_threads())
    both = operands(minigrad), operands(torch)
    times = {name: [best_time(OPS[name], tensors) for tensors in both] for name in names}
    print("| Op | minigrad, ms | PyTorch, ms | Ratio |\n|---|---|---|---|")
    for name, (ours, theirs) in sorted(times.items(), key=lambda item: item[1][1] / item[1][0]):
        print(f"| {name} | {1e3 * ours:.3f} | {1e3 * theirs:.3f} | {ours / theirs:.1f} |")
    if times.keys() >= set(twelve := [name.strip() for name in TWELVE.split(",")]):
        mean = statistics.geometric_mean(times[name][0] / times[name][1] for name in twelve)
        print(f"\nThe geometric mean of the ratios for {', '.join(twelve)} is {mean:.2f}.")


if __name__ == "__main__":
    main()
