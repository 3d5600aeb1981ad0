"""Programs in PyTorch's idiom give PyTorch's losses when nothing but the library's name changes."""

from pathlib import Path

import numpy as np
import pytest

import minigrad as mg


@pytest.mark.parametrize("name", ["gpt", "cnn", "vit", "translation", "experts", "optimizers"])
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_ten_steps(name, torch, tmp_path):
    if name == "vit":
        pytest.importorskip("einops", reason="needs the 'reference' extra")

    def losses(lib):
        def initialise(model):  # the libraries' random streams differ
            rng = np.random.default_rng(1)
            for p in model.parameters():
                p.data.copy_(lib.tensor(0.3 * rng.standard_normal(p.shape)))
            return model

        path, namespace = Path(__file__).with_name(f"{name}.py"), {"__name__": name}
        exec(compile(path.read_text("utf-8").replace("torch", lib.__name__), path, "exec"), namespace)
        return namespace["main"](initialise, tmp_path)

    expected = losses(torch)
    assert len(set(expected)) >= 10
    np.testing.assert_allclose(losses(mg), expected, rtol=1e-4)
