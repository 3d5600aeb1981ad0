"""The layering, the exports and the manual."""

import ast
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ROOMS = [
    "_files", "backend", "kernels", "ops", "tape", "core", "cuda", "autograd", "nn", "optim", "utils",
    "serialization", "distributed", "models",
]  # fmt: skip
PUBLIC = [
    "minigrad",
    *(f"minigrad.{name}" for name in ("ops", "autograd", "autograd.functional", "nn", "nn.functional", "nn.init")),
    *(f"minigrad.{name}" for name in ("nn.utils", "optim", "optim.lr_scheduler", "utils.data", "utils.checkpoint")),
    *(f"minigrad.{name}" for name in ("cuda", "models", "distributed")),
]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def imported_rooms(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else ()
            names = [(*base, *filter(None, (node.module or "").split(".")), alias.name) for alias in node.names]
        else:
            names = [alias.name.split(".") for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name[1] for name in names if name[0] == "minigrad")


def test_a_module_imports_only_from_rooms_above_it():
    for path in set((ROOT / "minigrad").rglob("*.py")) - {ROOT / "minigrad" / "__init__.py"}:
        room = path.relative_to(ROOT / "minigrad").parts[0].removesuffix(".py")
        assert set(imported_rooms(path)) <= set(ROOMS[: ROOMS.index(room) + 1]), path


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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("page", [p for p in PAGES if "```python" in p.read_text("utf-8")], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    environment = os.environ | {"PYTHONUTF8": "1"}
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
