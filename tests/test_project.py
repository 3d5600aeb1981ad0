"""The layering, the exports and the manual."""

import ast
import graphlib
import importlib
import importlib.util
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LAYERS = [
    "_signatures",
    "_files", "_types", "runtime", "_pickles", "kernels", "formula", "engine", "ops", "tape", "tensors", "amp", "cuda",
    "linalg", "special", "backends", "autograd", "compiler.plan", "compiler.loops", "distributed", "nn", "einops",
    "optim", "compiler", "func", "profiler", "random", "jit", "testing", "distributions", "utils", "_torch_files",
    "serialization", "models",
]  # fmt: skip
PUBLIC = [
    "minigrad",
    *(f"minigrad.{name}" for name in ("ops", "autograd", "autograd.functional", "nn", "nn.functional", "nn.init")),
    *(f"minigrad.{name}" for name in ("nn.utils", "optim", "optim.lr_scheduler", "utils.data", "utils.checkpoint")),
    *(f"minigrad.{name}" for name in ("cuda", "models", "distributed", "func", "profiler", "amp", "linalg", "special")),
    "minigrad.nn.attention.flex_attention",
    "minigrad.nn.parallel",
    *(
        f"minigrad.{name}"
        for name in ("distributions", "optim.swa_utils", "random", "testing", "jit", "compiler", "nn.utils.rnn")
    ),
]
DOCS = sorted((ROOT / "docs").glob("*.md"))
MANUAL = [ROOT / "README.md", *DOCS]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in (ROOT / "minigrad").rglob("*.py")}


def imports(path):
    """The modules of ours that a file imports, wherever in it the statement stands."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [full if (full := f"{base}.{alias.name}") in MODULES else base for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name for name in names if name in MODULES)


def layer_of(name):
    return next(index for index, layer in enumerate(LAYERS) if f"{name}.".startswith(f"minigrad.{layer}."))


def test_a_module_imports_only_from_layers_before_its_own():
    for name in MODULES.keys() - {"minigrad"}:
        assert all(layer_of(other) <= layer_of(name) for other in imports(MODULES[name])), name


def test_ops_are_defined_once_for_all_devices():
    for name, path in MODULES.items():
        if name.startswith("minigrad.ops"):
            assert not [each for each in imports(path) if "cuda" in each], name
            assert not re.search(r"is (not )?(HOST|np)\b|is_cuda|is_cpu", path.read_text(encoding="utf-8")), name


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(imports(path)) for name, path in MODULES.items()}
    assert "minigrad.engine.op" in graph["minigrad.tape"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)  # it raises on a circle


def test_no_import_is_hidden_from_those_tests():
    hiding = [
        name for name, path in MODULES.items() if re.search(r'import_module\(f?"(\.|minigrad)', path.read_text("utf-8"))
    ]
    assert sorted(hiding) == ["minigrad", "minigrad.compiler"]  # they name them under TYPE_CHECKING too


def test_importing_loads_no_optional_package():
    code = "import sys, minigrad; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"cupy", "torch", "mpi4py", "huggingface_hub", "tokenizers", "matplotlib"} & set(loaded)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_are_documented(name):
    module = importlib.import_module(name)
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    section = reference.partition(f"\n## `{name}`\n")[2].partition("\n## ")[0]
    assert [each for each in module.__all__ if not re.search(rf"`{each}\b", section)] == []
    ours = [x for x in map(vars(module).get, module.__all__) if getattr(x, "__module__", "").startswith("minigrad")]
    assert [x for x in ours if not x.__doc__] == []


def test_the_reference_is_generated_for_every_public_module():
    assert sorted(re.findall(r"(?m)^## `(.+)`$", (ROOT / "docs" / "api.md").read_text("utf-8"))) == sorted(PUBLIC)


def test_the_version_is_the_same_everywhere():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert importlib.import_module("minigrad").__version__ == version
    assert re.search(r"(?m)^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1] == version


def test_the_manual_stays_short():
    prose = [re.sub(r"(?ms)^```.*?^```", "", page.read_text("utf-8")) for page in MANUAL]
    assert sum(len(text.split()) for text in prose) <= 20_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def python_blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text(encoding="utf-8"))


def test_the_quick_start_can_be_pasted_into_the_interpreter(tmp_path):
    (code,) = python_blocks(ROOT / "README.md")
    command = [sys.executable, "-X", "utf8", "-q", "-i"]
    done = subprocess.run(command, input=code, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert re.sub(r">>>|\.\.\.", "", done.stderr).strip() == ""  # an error or a warning would not end the session
    shown = re.findall(r"(?m)^# (.+)", code)
    assert shown and all(line in done.stdout for line in shown)
    first, last = re.search(r"from (\S+) to (\S+)\n$", done.stdout).groups()
    assert float(last) < float(first) / 2


@pytest.mark.parametrize("page", [page for page in DOCS if python_blocks(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    if page.name == "porting.md":  # its later blocks read what the first one wrote
        pytest.importorskip("torch", reason="needs the 'reference' extra")
    blocks = [each for each in python_blocks(page) if "import torch" not in each or importlib.util.find_spec("torch")]
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    environment = os.environ | {"PYTHONUTF8": "1"}
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
