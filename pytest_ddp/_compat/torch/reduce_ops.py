"""Reading the reduce op that the dispatcher hands to a kernel, boxed as a script object."""

import ctypes
import functools
from typing import Any

import torch
import torch.distributed as dist

from pytest_ddp._compat.torch.changes import TorchChanged

_NAMES = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}
#: A `ReduceOp` begins with a table of methods and two reference counts, and then has its value.
_LIKELY_OFFSETS = (16, 24)


def value_of(boxed: Any) -> int:
    if _box_has_method():
        value: int = boxed._get_method("op")()
        return value
    # Older releases give the box no method, so the value is read from the C++ object in it.
    capsule = boxed.getattr("capsule")
    return _byte_at(_pointer_at(_object_of(capsule)) + _offset_of_value())


def name_of(boxed: Any) -> str:
    """Return its name, such as SUM."""
    return _NAMES.get(value_of(boxed), "?")


@functools.cache
def _box_has_method() -> bool:
    return bool(torch.classes.c10d.ReduceOp()._has_method("op"))


@functools.cache
def _offset_of_value() -> int:
    """Find where a `ReduceOp` keeps its value, by looking into some whose values are known."""
    kinds = (dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX)
    known = {kind.value: dist.ReduceOp(kind) for kind in kinds}
    for offset in _LIKELY_OFFSETS:
        if all(_byte_at(_object_of(op) + offset) == value for value, op in known.items()):
            return offset
    raise TorchChanged("a ReduceOp does not hold its value where it was expected")


def _object_of(instance: object) -> int:
    """Return the address of the C++ object, which pybind11 stores first in an instance."""
    return _pointer_at(id(instance) + object.__basicsize__)


def _pointer_at(address: int) -> int:
    return ctypes.c_void_p.from_address(address).value or 0


def _byte_at(address: int) -> int:
    return ctypes.c_uint8.from_address(address).value
