"""What editors and `help` show."""

import inspect
import pydoc
import re
from pathlib import Path

import pytest

import minigrad as mg

TENSOR = "minigrad.tensors.tensor.Tensor"
TYPES = {
    **dict.fromkeys(["mg.randn(2)", "mg.exp(x)", "mg.matmul(x, x)", "mg.sum(x, dim=0)", "mg.max(x)"], TENSOR),
    **dict.fromkeys(["mg.zeros(2)", "mg.where(x > 0, x, 0)", "2 * x @ x.T", "x[0] == 1", "F.gelu(x)"], TENSOR),
    **dict.fromkeys(["nn.Linear(2, 2)(x)", "nn.GELU()(x)", "mg.ops.GeluFunctor()(x)", "doubled(x)"], TENSOR),
    "x.grad": f"{TENSOR} | None",
    "x.size(0)": "int",
    "x.size()": "tuple[int, ...]",
    "x.max(0).indices": TENSOR,
    "Counter().to('cpu')": "page.Counter",
    "Counter()(x)": "int",
}
PAGE = """
import minigrad as mg
from minigrad import nn
from minigrad.nn import functional as F

class Counter(nn.Module):
    def forward(self, x: mg.Tensor) -> int:
        return len(x)

@mg.fuse
def doubled(x: mg.Tensor) -> mg.Tensor:
    return 2 * x

x = mg.tensor([1.0])
nn.Linear(2, 2)("text")
mg.sum(x, axes=0)
"""


def test_a_type_checker_sees_the_types(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api", reason="needs the 'lint' extra")
    (tmp_path / "page.py").write_text(PAGE + "".join(f"reveal_type({code})\n" for code in TYPES))
    monkeypatch.setenv("MYPYPATH", str(Path(mg.__file__).parents[1]))
    options = ["--follow-imports=silent", "--ignore-missing-imports", "--no-site-packages", f"--cache-dir={tmp_path}"]
    report = api.run([*options, "--config-file=", str(tmp_path / "page.py")])[0].replace("builtins.", "")
    assert dict(zip(TYPES, re.findall(r'Revealed type is "(.*)"', report), strict=True)) == TYPES
    assert re.findall(r"error: .*\[(.*)\]", report) == ["arg-type", "call-arg"]


def test_help_shows_the_real_keywords():
    assert list(inspect.signature(mg.sum).parameters) == ["input", "dim", "keepdim", "dtype"]
    assert re.search(
        r"sum\(\s*input: .*dim: .*keepdim: .*The sum over", pydoc.plain(pydoc.render_doc(mg.sum)), re.DOTALL
    )
    assert mg.sum(input=mg.ones(2, 3), dim=1, keepdim=True).tolist() == [[3], [3]]
