"""Taking any object apart into plain values, so that it is never compared by its repr.

An object is read the way that `pickle` and `copy` read it. One that they cannot read is refused.
"""

import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
import torch

from pytest_ddp._common.errors import summarize

#: Types whose repr shows all of a value, and nothing else.
_PLAIN = (
    type(None), type(...), bool, int, float, complex, str, bytes, range, slice, type, enum.Enum,
    pathlib.PurePath, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal,
    fractions.Fraction, uuid.UUID, torch.dtype, torch.layout, torch.memory_format, numpy.dtype,
)  # fmt: skip


@dataclass(frozen=True)
class Unreadable:
    """Stands for an object whose value cannot be found out."""

    reason: str


def is_plain(value: object) -> bool:
    return isinstance(value, _PLAIN)


def parts_of(obj: Any) -> Mapping[str, Any]:
    """Return the named parts that make up the value of an object which is not a container."""
    if isinstance(obj, ModuleType | BuiltinFunctionType):
        return {"__name__": obj.__name__}
    if isinstance(obj, MethodType):
        return {"__name__": obj.__qualname__, "__self__": obj.__self__}
    if isinstance(obj, FunctionType):
        return {"__name__": obj.__qualname__, "__defaults__": obj.__defaults__, **_captured(obj)}
    if isinstance(obj, re.Pattern):
        return {"pattern": obj.pattern, "flags": obj.flags}
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    try:
        reduced = obj.__reduce_ex__(4)
    except Exception as error:
        return {
            "": Unreadable(f"a {type(obj).__name__}, which cannot be read ({summarize(error)})")
        }
    if isinstance(reduced, str):  # The name of a global.
        return {"__name__": reduced}
    padded: Any = (*reduced, None, None, None)
    _, arguments, state, items, pairs = padded[:5]
    rest = {
        "__args__": [one for one in arguments if not isinstance(one, type)],
        "__items__": [*(items or ()), *(pairs or ())],
    }
    present = {name: parts for name, parts in rest.items() if parts}
    return {**_named_state(state), **present, "__class__": type(obj).__qualname__}


def _named_state(state: Any) -> Mapping[str, Any]:
    """Name what `__getstate__` returned: attributes, those and slots as a pair, or anything."""
    parts = state if isinstance(state, tuple) and len(state) == 2 else (state,)
    if all(part is None or isinstance(part, dict) for part in parts):
        return {name: value for part in parts for name, value in (part or {}).items()}
    return {"__state__": state}


def _captured(function: FunctionType) -> dict[str, Any]:
    """Return the variables of a closure, which is where a lambda keeps its settings."""

    def pairs() -> Iterator[tuple[str, Any]]:
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            try:
                yield name, cell.cell_contents
            except ValueError:  # The variable has no value yet.
                yield name, None

    return dict(pairs())
