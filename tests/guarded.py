"""For tests of native code: arrays of random strides amid bytes that must not change, and other processors."""

import numpy as np
import pytest

import minigrad as mg
from minigrad.kernels.kernel import cpu_target
from minigrad.runtime import jit
from minigrad.runtime.devices import layout_of
from minigrad.runtime.host import HOST  # noqa: F401

DTYPES = [mg.float32, mg.bfloat16, mg.float16]
# Each lacks what the one before it has.
LACKS = {"native": set(), "no bfloat16": {"avx512bf16"}, "AVX2": {"avx512f"}, "128 bits": {"avx"}}


@pytest.fixture(params=LACKS)
def processor(request, monkeypatch):
    """Generate code for each kind of processor that this one can stand in for."""
    features, names = jit.cpu_features(), list(LACKS)
    if request.param != "native" and not LACKS[request.param] & features:
        pytest.skip("this processor has none of that to leave out")
    fewer = features.difference(*(LACKS[name] for name in names[: names.index(request.param) + 1]))
    monkeypatch.setattr(jit, "cpu_features", lambda: fewer)
    with cpu_target("llvm"):
        yield request.param


class Guarded:
    """A random array in a random layout. All around and between its elements are NaNs, which a stray read spreads."""

    def __init__(self, rng, shape, dtype, written=False, special=False):
        plain, ndim = rng.random() < 0.5, len(shape)
        order = np.arange(ndim) if plain else rng.permutation(ndim)
        steps = [1 if plain else int(rng.choice([1, 1, 1, -1, 2])) for _ in shape]
        padded = [size * abs(step) + (0 if plain else rng.integers(3)) for size, step in zip(shape, steps)]
        self.memory = np.full(int(np.prod(padded)) * dtype.itemsize + 1024, 0xFF, np.uint8)
        whole = self.memory[512:-512].view(dtype).reshape([padded[axis] for axis in order]).transpose(np.argsort(order))
        self.array = whole[tuple(np.s_[::step] for step in steps)][tuple(np.s_[:size] for size in shape)]
        if not written:
            values = rng.standard_normal(shape)
            self.array[...] = values > -1 if dtype == mg.bool else values
            if special and values.size:
                self.array.flat[rng.integers(values.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf], 2)
            if rng.random() < 0.15:
                self.array = np.broadcast_to(self.array[(np.s_[:],) * rng.integers(ndim) + (np.s_[:1],)], shape)
        self.layout, self.written, self.before = layout_of(self.array), written, self.memory.copy()

    @property
    def wide(self):
        with np.errstate(invalid="ignore"):
            return self.array.astype(np.float64)

    def intact(self):
        """Whether only the elements of an output have changed. It erases them."""
        if self.written:
            self.array.view(f"i{self.array.itemsize}")[...] = -1
        return (self.memory == self.before).all()
