"""Sphinx's settings. In the checkout, `sphinx-build -WE -c docs . build/site` builds the manual and the reference.

The README's table of pages gives the manual's order, and the headings of api.md give the reference's modules.
"""

import importlib
import inspect
import re
import shutil
from pathlib import Path

from docutils import nodes
from sphinx.addnodes import pending_xref

import minigrad

DOCS = Path(__file__).parent
MODULES = re.findall(r"(?m)^## `(.+)`$", (DOCS / "api.md").read_text("utf-8"))
PAGES = sorted([*MODULES, "minigrad.Tensor"])
PUBLIC = {
    module.__name__: {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}
    for module in map(importlib.import_module, MODULES)
}
CLASSES = {x: f"{module}.{x.__name__}" for module in MODULES for x in PUBLIC[module].values() if inspect.isclass(x)}
PREFIXES = {"mg": "minigrad", "F": "minigrad.nn.functional", "nn": "minigrad.nn"}

project, release = "minigrad", minigrad.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "docs/reference/*.rst"]
exclude_patterns = [".*", "build"]  # so that no virtual environment is searched
myst_heading_anchors = 3  # GitHub's anchors, so that one link works in both places
default_role = "code"  # docstrings quote code in single backticks
autodoc_typehints = "none"  # names and defaults only; the annotations use type variables and private classes
toc_object_entries_show_parents = "hide"
add_module_names = False
html_theme, html_title = "furo", f"minigrad {release}"
html_show_copyright = html_copy_source = html_domain_indices = False


def entry(module, name, value):
    """The directives for one public name."""
    if inspect.isclass(value) and value.__module__.startswith("minigrad"):
        if CLASSES[value] != f"{module}.{name}":
            return f".. py:class:: {name}\n\n   The same as :py:class:`{CLASSES[value]}`."
        # A member of a private base is listed with the class, and one of a public base with that base.
        bases = [base for base in value.__mro__[1:] if base in CLASSES or not base.__module__.startswith("minigrad")]
        skipped = {each.__name__ for base in bases for each in base.__mro__}
        options = [":members:", ":inherited-members: " + ", ".join(sorted(skipped))]
        if value is minigrad.Tensor:
            options.append(":undoc-members:")
        if bases[0] in CLASSES:
            options += [":show-inheritance:", ":exclude-members: extra_repr"]
        return "\n   ".join([f".. autoclass:: {name}", *options])
    if inspect.isfunction(value):
        return f".. autofunction:: {name}"
    if inspect.ismodule(value) or hasattr(value, "from_pretrained"):  # AutoModel and the like are objects
        methods = (f".. autofunction:: {module}::{name}.{each}" for each in dir(value) if each.startswith("from_"))
        return "\n\n".join([f".. py:data:: {name}\n\n   {inspect.getdoc(value).splitlines()[0]}", *methods])
    return f".. py:data:: {name}\n   :value: {value!r}"


def write_reference(app):
    """Write a page for each public module, and one for `Tensor`. Git ignores them."""
    folder = DOCS / "reference"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()

    def write(title, *parts):
        (folder / f"{title}.rst").write_text("\n\n".join([f"{title}\n{'=' * len(title)}", *parts]) + "\n", "utf-8")

    write("minigrad.Tensor", ".. py:currentmodule:: minigrad", entry("minigrad", "Tensor", minigrad.Tensor))
    for module, members in PUBLIC.items():
        names = [name for name in members if f"{module}.{name}" not in PAGES]
        write(module, f".. py:module:: {module}", *(entry(module, name, members[name]) for name in names))


def add_navigation(app, docname, source):
    if docname == root_doc:
        manual = re.findall(r"(?m)^\| \[.+?\]\((\S+)\.md\)", source[0])
        reference = [f"docs/reference/{name}" for name in PAGES]
        for caption, pages in ("Manual", manual), ("Reference", reference):
            source[0] += "\n".join(["\n```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```\n"])


def link_names(app, doctree):
    """Link `mg.compile` and the like, and every name in api.md, to the reference."""
    for literal in list(doctree.findall(nodes.literal)):
        if not isinstance(literal.parent, nodes.paragraph):
            continue
        section = literal
        while section.parent and not isinstance(section, nodes.section):
            section = section.parent
        name, heading = literal.astext().partition("(")[0], section[0].astext()
        prefix, dot, rest = name.partition(".")
        if dot and prefix in PREFIXES:
            name = f"{PREFIXES[prefix]}.{rest}"
        elif heading in PUBLIC and name in PUBLIC[heading]:
            name = f"{heading}.{name}"
        else:
            continue
        literal.replace_self(pending_xref("", literal.deepcopy(), refdomain="py", reftype="obj", reftarget=name))


def escape_maths(app, kind, name, value, options, lines):
    """Outside backticks and examples, a docstring's |x|, *args and add_ are plain text and no markup."""
    pattern = r"(?s)(`.*?`|>>>.*?(?:\n\n|\Z))|[|*]|(?<=\w)_\b"
    lines[:] = re.sub(pattern, lambda found: found[1] or "\\" + found[0], "\n".join(lines)).split("\n")


def show_public_bases(app, name, cls, options, bases):
    public = [base for base in cls.__mro__[1:] if base in CLASSES]
    nearest = [base for base in public if not any(base in other.__mro__[1:] for other in public)]
    bases[:] = [f":py:class:`~{CLASSES[base]}`" for base in nearest]


def write_index(app, error):
    if not error:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.connect("builder-inited", write_reference)
    app.connect("source-read", add_navigation)
    app.connect("doctree-read", link_names)
    app.connect("autodoc-process-docstring", escape_maths, priority=0)  # before napoleon adds markup of its own
    app.connect("autodoc-process-bases", show_public_bases)
    app.connect("build-finished", write_index)
