"""Signatures as `help` and `inspect.signature` show them. Type checkers and editors read the source instead."""

import inspect
import re
from collections.abc import Callable
from inspect import Parameter
from types import FunctionType
from typing import get_args

#: What a user would write for the aliases, type variables and base classes in our annotations.
_PUBLIC = dict.fromkeys(["V", "Value", "Viewed", "Indexed", "Reduced", "Sorted", "Multiplied", "Edited"], "Tensor")
_PUBLIC |= dict.fromkeys(["Arg", "Data", "Index", "Tree", "R", "_R", "_T", "args", "kwargs"], "Any")
_PUBLIC |= {"Other": "Tensor | float", "UserFunction": "Callable", "_F": "Callable", "P": "...", "_P": "..."}
_PUBLIC |= {"Sizes": "int | Sequence[int]", "Dims": "int | Sequence[int] | None", "Shape": "tuple[int, ...]"}
_PUBLIC |= {"DType": "dtype", "Device": "str | int | device | None", "StateDict": "dict", "_GradMode": "ContextManager"}


class Signature(inspect.Signature):
    """A signature that is worked out when it is first read, since hundreds of them would slow the import."""

    def __getattr__(self, name: str) -> object:
        if "source" in vars(self):
            shown, result = _public_signature(*vars(self)["source"])
            super().__init__(shown, return_annotation=result)
        return object.__getattribute__(self, name)


def _public_signature(source: Callable[..., object], as_function: bool) -> tuple[list[Parameter], object]:
    # `inspect.signature` would return the very signature that is being worked out, so it is given a copy.
    function, names = inspect.unwrap(source), _PUBLIC | {"Self": "Tensor"} if as_function else _PUBLIC
    copy = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__, copy.__annotations__ = function.__kwdefaults__, function.__annotations__

    def public(hint: object) -> object:
        text = hint if isinstance(hint, str) else inspect.formatannotation(hint)
        return hint if hint is Parameter.empty else re.sub(r"~?(?:\w+\.)*(\w+)", lambda x: names.get(x[1], x[1]), text)

    signature, shown = inspect.signature(copy), []
    for p in signature.parameters.values():
        if p.name == "self":
            shown += [Parameter("input", p.kind, annotation="Tensor") if as_function else Parameter(p.name, p.kind)]
        elif p.kind is p.VAR_KEYWORD and get_args(p.annotation):
            for name, kind in get_args(p.annotation)[0].__annotations__.items():
                default = False if kind is bool else None
                shown.append(Parameter(name, p.KEYWORD_ONLY, default=default, annotation=public(kind)))
        elif p.name != "_settings":
            shown.append(p.replace(annotation=public(p.annotation)))
    return shown, public(signature.return_annotation)


def publish(*targets: object, form_of: object = None) -> None:
    """Take our private names out of the signatures of these functions, and of all the methods of these classes.

    The keys of `**options: Unpack[...]` become keywords that default to False or None, and `**_settings` is hidden.
    With `form_of`, the target gets the signature of that method of tensors, with `input` in place of `self`.
    """
    owners = {base for x in targets for base in getattr(x, "__mro__", ()) if base.__module__.startswith("minigrad")}
    for member in (*targets, *(x for owner in owners for x in vars(owner).values())):
        if isinstance(function := member.fget if isinstance(member, property) else member, FunctionType):
            signature = vars(function)["__signature__"] = Signature.__new__(Signature)
            vars(signature)["source"] = form_of or function, form_of is not None
