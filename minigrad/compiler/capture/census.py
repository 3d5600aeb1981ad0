"""Which Python code a call ran, and so which globals and attributes it can have read."""

from __future__ import annotations

import dis
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from ...runtime.callers import Site, is_users

#: The parts of minigrad whose code reads the attributes of modules and optimizers.
_LEAVES = ("minigrad.nn", "minigrad.models", "minigrad.optim", "minigrad.amp")
#: Names by which code reaches attributes that it does not spell out.
_DYNAMIC = frozenset(
    {
        "getattr",
        "hasattr",
        "setattr",
        "vars",
        "__dict__",
        "asdict",
        "astuple",
        "attrgetter",
        "model_dump",
        "__getattribute__",
        "methodcaller",
        "getmembers",
    }
)

#: The instructions after `getattr` in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`.
_SPELLED_OUT = re.compile(
    r"(PUSH_NULL )?LOAD_(FAST|DEREF|GLOBAL)(_BORROW)? (LOAD_ATTR )*LOAD_CONST (LOAD_\w+ )?(PRE)?CALL\b"
)


class Unreplayable(RuntimeError):
    """Something that a replay could not do again."""

    def __init__(self, line: Site | str | None, cause: str, remedy: str) -> None:
        super().__init__(f"compile: at {line}, {cause}, which cannot be replayed; {remedy}")
        self.line = line


class Census:
    """The names in all the code that has run under `taking`. It only grows."""

    def __init__(self) -> None:
        self.codes: dict[int, CodeType] = {}
        self.ours: list[CodeType] = []  # those of `_LEAVES`
        #: The namespace and name of each global that a user's code mentions.
        self.globals: list[tuple[dict[str, Any], str]] = []
        #: The attributes that a user's code reads of `self`, by its class, and those that it reads of anything else.
        self.own: defaultdict[type | None, set[str]] = defaultdict(set)
        self.read: set[str] = set()
        #: The attributes that it only calls.
        self.called: set[str] = set()
        self.read_by_library = {"forward"}
        self.dynamic = False
        self.lines: dict[str, str] = {}
        #: Counts the additions.
        self.size = 0
        self._settled: set[object] = set()

    @contextmanager
    def taking(self) -> Iterator[None]:
        """Note each function that this thread enters."""
        settled, importing = self._settled, None

        def notice(frame: FrameType, event: str, _: object) -> None:
            nonlocal importing
            if event == "call":
                if importing is None and id(frame.f_code) not in settled:
                    if frame.f_code.co_name == "_find_and_load":
                        importing = frame
                    else:
                        self._enter(frame)
            elif frame is importing and event == "return":
                importing = None

        before: Any = sys.getprofile()
        sys.setprofile(notice)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)
            if hasattr(before, "enable"):  # cProfile's object is no function
                before.enable()

    def _enter(self, frame: FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__")
        self.codes[id(code)] = code
        if not is_users(module):
            self._settled.add(id(code))
            if str(module).startswith(_LEAVES):
                self.ours.append(code)
                self.read_by_library.update(code.co_names)
                self.size += 1
            return
        first = code.co_varnames[0] if code.co_argcount else None
        owner = None if first is None else type(frame.f_locals.get(first))
        if (id(code), id(frame.f_globals), owner) not in self._settled:
            self._settled.add((id(code), id(frame.f_globals), owner))
            self._add(code, frame.f_globals, first, owner)
            self.size += 1

    def _add(self, code: CodeType, namespace: dict[str, Any], first: str | None, owner: type | None) -> None:
        steps = list(dis.get_instructions(code))
        for step in steps:
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            if step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and first in names:
                first = None
        for before, step in zip([steps[0], *steps], steps):
            name, kind = step.argval, step.opname
            if kind.endswith(("_GLOBAL", "_NAME")):
                self.globals.append((sys.modules, name) if kind == "IMPORT_NAME" else (namespace, name))
            elif kind == "LOAD_METHOD" or (kind == "LOAD_ATTR" and "NULL|self" in step.argrepr):
                self.called.add(name)
            elif kind.endswith("_ATTR") or kind == "IMPORT_FROM":
                of_first = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and before.argval == first
                (self.own[owner] if of_first and not step.is_jump_target else self.read).add(name)
            elif not kind.endswith("_DEREF"):
                continue
            if step.positions is not None and (kind.startswith("STORE") or name not in self.lines):
                self.lines[name] = f"{code.co_filename}:{step.positions.lineno}"
        for index, step in enumerate(steps):
            if step.opname == "MATCH_CLASS" or (step.opcode in dis.hasname and step.argval in _DYNAMIC):
                self.read.update(text for text in code.co_consts if isinstance(text, str) and text.isidentifier())
                following = " ".join(each.opname for each in steps[index + 1 : index + 12])
                self.dynamic |= not (str(step.argval).endswith("attr") and _SPELLED_OUT.match(following))

    def line_of(self, name: str) -> str | None:
        """A line that mentions what a place's name begins with."""
        return self.lines.get(name.partition("[")[0])

    def names(self, kind: type, name: str, value: object) -> bool:
        """Whether a user's code mentions this attribute of an object of this class."""
        if name in self.read or name in self.own.get(kind, ()):
            return True
        return callable(value) and name in self.called
