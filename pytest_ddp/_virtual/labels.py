"""The label that says which device a tensor is on.

It is on the storage, so views share it and it follows `parameter.data = ...`. A tensor that native
code has made, such as a gradient, has none. Its device is not known, and it is never refused.
"""

import functools
from collections.abc import Iterable
from inspect import currentframe
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_ddp._common.stacks import positions_from, users_place
from pytest_ddp._compat.torch.modes import storage_of
from pytest_ddp._virtual import driver
from pytest_ddp._virtual.driver import CPU

__tracebackhide__ = True
_BY_PEFT = "loaded by peft"


class Label(NamedTuple):
    """Where a tensor is, and how it or the first tensor that it was computed from got there."""

    #: The index of a GPU, or `CPU`.
    device: int
    #: As in "loaded at train.py:41". Empty if none of the user's code was running.
    origin: str


def new_label(device: int, verb: str) -> Label:
    """Return the label for a tensor that the user's current line puts on this device."""
    label = Label(device, f"{verb} at {place}" if (place := users_place()) else "")
    known = driver.process.placements.get(device)
    # What peft does by default is only a warning in an audit, and so must hide nothing else.
    if device != CPU and (known is None or known.startswith(_BY_PEFT)):
        origin = f"{_BY_PEFT} at {place}" if _is_loading_an_adapter() else label.origin
        driver.process.placements[device] = origin
    return label


def _is_loading_an_adapter() -> bool:
    frames = (frame for frame, *_ in positions_from(currentframe()))
    return any(frame.f_code.co_name == "load_peft_weights" for frame in frames)


def label_of(tensor: Tensor) -> Label | None:
    return getattr(storage_of(tensor), "ddp_label", None)


def attach(result: object, label: Label | None) -> None:
    """Label each tensor of a result that has no label yet. A view keeps that of its base."""
    if isinstance(result, Tensor):
        storage: Any = storage_of(result)
        if storage is not None and not hasattr(storage, "ddp_label") and label is not None:
            label_storage(storage, label)
    elif isinstance(result, tuple | list):
        for part in result:
            attach(part, label)


def label_storage(storage: Any, label: Label) -> None:
    if storage.device.type == "cpu":
        storage.ddp_label = label


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Return the tensors among a call's arguments, and those in lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, tuple) or (type(value) is list and not _holds_numbers(value)):
            found += tensors_in(value)
    return found


def _holds_numbers(values: list[object]) -> bool:
    return not values or type(values[0]) in (int, float)


def device_of(tensor: Tensor) -> torch.device:
    """Answer `tensor.device`. Call it in the real world."""
    if (label := label_of(tensor)) is not None:
        return _device(label.device, is_guess=False)
    real = tensor.device
    return _device(driver.thread.likely_device, is_guess=True) if real.type == "cpu" else real


def is_guess(device: object) -> bool:
    """Say whether this very object is the `.device` of a tensor with no label.

    What is then made on it gets no label either, so that a wrong guess refuses nothing.
    """
    return any(device is guess for guess in _guesses)


def index_of(device: str | int | torch.device) -> int | None:
    """Return the GPU that a device argument means, `CPU`, or None for another, such as "meta"."""
    parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if parsed.type != "cuda":
        return CPU if parsed.type == "cpu" else None
    return driver.current_device() if parsed.index is None else driver.require_gpu(parsed.index)


_guesses: list[torch.device] = []


@functools.cache
def _device(index: int, *, is_guess: bool) -> torch.device:
    device = torch.device(driver.name_of(index))
    if is_guess:
        _guesses.append(device)
    return device
