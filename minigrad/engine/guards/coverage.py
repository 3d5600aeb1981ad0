"""Which lines of Python a call ran, and so which globals and attributes it can have read."""

from __future__ import annotations

import gc
import importlib.util
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import CodeType, FrameType, FunctionType
from typing import Any, TypeAlias

from ...runtime.callers import Site, call_site, is_ours, is_users
from ...runtime.interrupts import block, uninterrupted
from ..mode import Observer, observing
from .bytecode import Use, mentions
from .rules import EFFECTS, ESCAPES, Unreplayable, is_opaque

Namespace: TypeAlias = dict[str, Any]
_Tracer: TypeAlias = "Callable[[FrameType, str, Any], _Tracer | None]"
#: The parts of minigrad whose code reads global settings, or the attributes of objects other than tensors.
_STATEFUL = tuple(
    f"minigrad.{name}" for name in ("nn", "models", "optim", "amp", "cuda", "distributed", "einops", "tensors.settings")
)
#: What runs when an entry of a weak container dies, at any time and through no doing of the code.
_CLEANUP = {("weakref", "remove"), ("_weakrefset", "_remove")}


class Coverage(Observer):
    """The names on all the lines that have run under `taking`. It only grows.

    It follows a user's code and that of other packages, and the standard library wherever those call it.
    """

    stays, needs_ops = True, False

    def __init__(self, attributes: Iterable[str] = ()) -> None:
        #: Each global with its namespace, and with the attributes that are taken of it, as in "np.random.rand".
        self.globals: dict[tuple[int, str], tuple[Namespace, str]] = {}
        #: Whether the code reads attributes that it does not name, so that any may matter.
        self.reflects = False
        #: False if only Python steps use `.grad`, unless the code names it.
        self.watches_gradients = True
        #: Something that the code did, and a replay could not.
        self.fault: Unreplayable | None = None
        #: Counts the additions. State that was found before the last of them may be incomplete.
        self.size = 0
        #: The function that is running, of those that may become a Python step, and the one in which each line ran.
        self.inside: object = None
        self.owners: dict[Site | None, object] = {}
        #: The classes of the objects whose method `step` has run.
        self.stepped = weakref.WeakSet[type]()
        # Classes and code go by their `id`. Should another class take over an id, it only watches more.
        self._names: set[tuple[Use, str, int | None]] = {(Use.ATTRIBUTE, name, None) for name in attributes}
        self._ran: dict[int, CodeType] = {}
        self._followed: dict[int, CodeType] = {}
        self._lines: set[tuple[int, int, int | None, int | None]] = set()
        self._sites: dict[str, Site] = {}
        self._importing = False
        self._outer: _Tracer | None = None

    def ran(self, code: CodeType) -> bool:
        """Whether a function has run. Of minigrad's own only those count that guarded code calls."""
        return id(code) in self._ran

    def reads(self, kind: type | None, name: str, is_callable: bool = False) -> bool:
        """Whether the code mentions this attribute of the objects of a class."""
        uses = [
            (Use.ATTRIBUTE, name, None),
            (Use.OWN_ATTRIBUTE, name, id(kind)),
            *[(Use.METHOD, name, None)] * is_callable,
        ]
        return not self._names.isdisjoint(uses)

    def reads_cell(self, code: CodeType, name: str) -> bool:
        """Whether a function mentions this variable of its closure."""
        return (Use.CELL, name, id(code)) in self._names

    def was_handed(self, kind: type | None, name: str) -> bool:
        """Whether minigrad has read this attribute on behalf of the code: see `Observer.reading_attribute`."""
        return (Use.REFLECTION, name, id(kind)) in self._names

    def site_of(self, path: str) -> Site:
        """A user's line that leads to an object, such as `self.layers[0].rng`."""
        names = path.replace("[", ".").split(".")
        return next(filter(None, map(self._sites.get, reversed(names))), None) or call_site()

    def reached(self, function: FunctionType) -> None:
        """Follow a function that the code can reach, even if it is minigrad that calls it."""
        if not is_ours(function.__globals__.get("__name__")):
            self._followed[id(function.__code__)] = function.__code__

    def reflect(self, name: str) -> None:
        """Note the use of `getattr` or the like."""
        self.size += not self.reflects
        self.reflects = True
        if name in ("vars", "__getstate__", "__reduce_ex__"):
            self._add(Use.ATTRIBUTE, "__dict__")

    def reading_attribute(self, owner: object, name: str) -> None:
        self._add(Use.REFLECTION, name, id(type(owner)))

    @block
    def taking(self) -> Iterator[None]:
        """Note what this thread runs. A debugger or a coverage tool that is tracing it goes on doing so."""
        before: Any = sys.gettrace()
        self._outer, after, collects = before, before, gc.isenabled()

        def trace(frame: FrameType, event: str, arg: object) -> _Tracer | None:
            if not before:
                is_plain = _is_stateful(frame.f_globals.get("__name__")) is False
                if self._importing or (is_plain and id(frame.f_back and frame.f_back.f_code) not in self._followed):
                    return None  # as for nearly all calls
                return self._enter(frame)
            theirs = before(frame, event, arg)
            sys.settrace(trace)  # a native tracer installs itself when it is called
            return _both(None if self._importing else self._enter(frame), theirs)

        with observing(self), uninterrupted(_is_tracer):  # Python drops some of a trace function's errors
            try:
                gc.disable()  # its callbacks and finalizers would count as part of the code
                sys.settrace(trace)
                yield
            finally:
                self._importing = False
                try:
                    if sys.gettrace() is not trace:
                        after = sys.gettrace()
                        self.fault = Unreplayable(
                            call_site(), "a debugger or another tracer starts", "start it outside"
                        )
                finally:  # Ctrl-C may come after any call
                    try:
                        sys.settrace(after)
                    finally:
                        if collects:
                            gc.enable()

    @block
    def paused(self) -> Iterator[None]:
        """Inside `taking`, note nothing for a while."""
        trace, outer = sys.gettrace(), self._outer
        try:
            sys.settrace(outer)
            yield
        finally:
            self._outer = outer  # the same function may have been recorded meanwhile
            if sys.gettrace() is outer:
                sys.settrace(trace)

    def _enter(self, frame: FrameType) -> _Tracer | None:
        """The tracer for a frame's lines, if they matter."""
        code, module = frame.f_code, str(frame.f_globals.get("__name__"))
        is_called = frame.f_back is not None and id(frame.f_back.f_code) in self._followed
        if (is_stateful := _is_stateful(module)) is not None:
            if is_called and EFFECTS.fullmatch(f"{module}.{code.co_qualname}"):
                self.fault = Unreplayable(call_site(), f"{code.co_qualname} is called", "call it outside")
            if is_called or is_stateful:
                self._ran[id(code)] = code
            if is_stateful and (key := (id(code), 0, _class_of_self(frame), None)) not in self._lines:
                self._cover(code, frame.f_globals, key[2], mentions(code))
                self._lines.add(key)
            return None
        if code.co_name == "_find_and_load":  # a module's code runs only once
            self._importing = True
            return self._until_imported
        if is_opaque(module) or (module, code.co_name) in _CLEANUP:
            return None
        if not (is_called or is_users(module) or id(code) in self._followed):
            return None
        is_new = id(code) not in self._ran
        self._ran[id(code)] = self._followed[id(code)] = code
        self.size += is_new
        owner = _class_of_self(frame)
        if owner and code.co_name == "step":
            self.stepped.add(type(frame.f_locals[code.co_varnames[0]]))
        self._cover(code, frame.f_globals, owner, [None, frame.f_lineno])
        return lambda frame, *_: self._cover(code, frame.f_globals, owner, [frame.f_lineno])

    def _until_imported(self, frame: FrameType, event: str, arg: object) -> None:
        self._importing = event != "return"

    def _cover(self, code: CodeType, namespace: Namespace, owner: int | None, lines: Iterable[int | None]) -> None:
        for line in lines:
            if (key := (id(code), id(namespace), owner, line)) not in self._lines:
                for use, name in mentions(code).get(line, ()):
                    self._mention(use, name, code, namespace, owner)
                if self.inside is not None and line is not None:
                    self.owners[Site(code.co_filename, line)] = self.inside
                self._lines.add(key)

    def _mention(self, use: Use, name: str, code: CodeType, namespace: Namespace, owner: int | None) -> None:
        if is_ours(namespace.get("__name__")):
            # minigrad reflects only on its own objects, of which all attributes are watched anyway.
            if use in (Use.REFLECTION, Use.IMPORT) or name == "__dict__":
                return
        else:
            if (first := name.partition(".")[0]) not in self._sites or self.inside is not None:
                self._sites[first] = call_site()
            if name in ESCAPES and use is not Use.CELL:
                self.fault = Unreplayable(call_site(), f"the code uses {name}", "use it outside")
        if use is Use.GLOBAL:
            self._add_global(namespace, name)
        elif use is Use.IMPORT:
            module = importlib.util.resolve_name(name, namespace.get("__package__"))
            for each in {module, module.partition(".")[0]}:  # `import a.b` binds `a`
                self._add_global(sys.modules, each)
        elif use is Use.REFLECTION:
            self.reflect(name)
        elif use is Use.OWN_ATTRIBUTE:
            self._add(Use.ATTRIBUTE if owner is None else use, name, owner)
        else:
            self._add(use, name, id(code) if use is Use.CELL else None)

    def _add_global(self, namespace: Namespace, chain: str) -> None:
        self.globals[id(namespace), chain] = namespace, chain
        self._add(Use.GLOBAL, chain, id(namespace))

    def _add(self, use: Use, name: str, scope: int | None = None) -> None:
        if (use, name, scope) not in self._names:
            self._names.add((use, name, scope))
            self.size += 1


class StaticCoverage(Coverage):
    """For code that has not run: every line of each function that can be reached, except in installed packages."""

    def reads(self, kind: type | None, name: str, is_callable: bool = False) -> bool:
        is_layer = kind is not None and any("__call__" in vars(base) for base in kind.__mro__)
        return (is_layer and not str(name).startswith("__")) or super().reads(kind, name, is_callable)

    def reads_cell(self, code: CodeType, name: str) -> bool:
        return True

    def reflect(self, name: str) -> None:
        """One `getattr` should not lead to all that a program holds."""

    def reached(self, function: FunctionType) -> None:
        codes, namespace = [function.__code__], function.__globals__
        for code in codes if is_users(namespace.get("__name__")) and "-packages" not in codes[0].co_filename else ():
            self._ran[id(code)] = code
            self._cover(code, namespace, None, mentions(code))
            codes += [each for each in code.co_consts if isinstance(each, CodeType)]


@cache
def _is_stateful(module: object) -> bool | None:
    """None if the module is not minigrad's. This is asked on every call of any function."""
    return str(module).startswith(_STATEFUL) if is_ours(module) else None


def _is_tracer(frame: FrameType) -> bool:
    return frame.f_globals is globals() and frame.f_code.co_name in ("trace", "<lambda>", "_until_imported")


def _class_of_self(frame: FrameType) -> int | None:
    """The class of a frame's first argument, if that is an ordinary object, and not a class or a proxy."""
    code = frame.f_code
    kind = type(frame.f_locals.get(code.co_varnames[0])) if code.co_argcount else type
    return id(kind) if kind.__getattribute__ is object.__getattribute__ else None


def _both(ours: _Tracer | None, theirs: _Tracer | None) -> _Tracer | None:
    if ours is None or theirs is None:
        return ours or theirs

    def trace(frame: FrameType, event: str, arg: object) -> _Tracer | None:
        ours(frame, event, arg)
        return _both(ours, theirs(frame, event, arg) or theirs)

    return trace
