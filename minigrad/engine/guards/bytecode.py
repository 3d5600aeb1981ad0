"""The names that each line of a function mentions."""

import dis
import enum
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType

from .rules import REFLECTION

#: The instructions after `getattr` in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`.
_CONSTANT_NAME = re.compile(
    r"(PUSH_NULL )?LOAD_(FAST|DEREF|GLOBAL) (LOAD_ATTR )*LOAD_CONST ((PRE)?CALL2|LOAD_(CONST|FAST|DEREF) (PRE)?CALL3) "
)
_FORMATS_ATTRIBUTE = re.compile(r"\{[^{}:]*\.")


class Use(enum.IntEnum):
    """How code uses a name."""

    GLOBAL = enum.auto()  # followed by the attributes that are taken of it, as in "np.random.rand"
    IMPORT = enum.auto()
    CELL = enum.auto()
    ATTRIBUTE = enum.auto()
    OWN_ATTRIBUTE = enum.auto()  # of the function's first argument
    METHOD = enum.auto()  # an attribute that is only called
    REFLECTION = enum.auto()


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> dict[int | None, list[tuple[Use, str]]]:
    """The names on each line. Those of the instructions that have no line are listed under None."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    first = code.co_varnames[0] if code.co_argcount else None
    if any(step.opname.startswith(("STORE_FAST", "STORE_DEREF")) and first in _operands(step) for step in steps):
        first = None
    found: dict[int | None, list[tuple[Use, str]]] = defaultdict(list)
    for index, step in enumerate(steps):
        line = found[step.positions.lineno if step.positions else None]
        line += _mentioned(steps, index, first)
        if step.opcode in dis.hasfree or step.opname.startswith("LOAD_FAST"):  # Python 3.13 loads a cell as a local
            line += [(Use.CELL, name) for name in code.co_freevars if name in _operands(step)]
    return dict(found)


def _operands(step: dis.Instruction) -> tuple[object, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Python 3.13 joins pairs


def _is_attribute(step: dis.Instruction) -> bool:
    return step.opname.endswith(("_ATTR", "_METHOD")) or step.opname == "IMPORT_FROM"


def _mentioned(steps: Sequence[dis.Instruction], index: int, first: str | None) -> Iterator[tuple[Use, str]]:
    step, before, after = steps[index], steps[index - 1], steps[index + 1 : index + 12]
    name, kind = step.argval, step.opname
    if kind == "IMPORT_NAME":
        yield Use.IMPORT, "." * steps[index - 2].argval + name
    elif kind.endswith(("_GLOBAL", "_NAME", "_GLOBALS")):
        following = "".join(f"{x.opname}{x.arg} " if x.opname.endswith("CALL") else f"{x.opname} " for x in after)
        if name in ("getattr", "hasattr", "setattr") and _CONSTANT_NAME.match(following):
            yield Use.ATTRIBUTE, str(next(x.argval for x in after if x.opname == "LOAD_CONST"))
        else:
            attributes = itertools.takewhile(_is_attribute, after if kind.startswith("LOAD") else ())
            yield Use.GLOBAL, ".".join([name, *(x.argval for x in attributes)])
    elif kind == "MATCH_CLASS":
        yield Use.REFLECTION, "match"
    elif _is_attribute(step):
        is_own = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and _operands(before)[-1] == first
        is_method = kind == "LOAD_METHOD" or "NULL|self" in step.argrepr
        is_text = before.opname == "LOAD_CONST" and not _FORMATS_ATTRIBUTE.search(str(before.argval))
        if name in REFLECTION and (step.is_jump_target or not is_text):
            yield Use.REFLECTION, name
        is_own &= not step.is_jump_target
        yield Use.METHOD if is_method else Use.OWN_ATTRIBUTE if is_own else Use.ATTRIBUTE, name
