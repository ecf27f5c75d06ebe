"""What DataParallel's gather does to the outputs of replicas, found without devices.

gather concatenates tensors, passes None, and takes everything else apart and calls its type on
a lazy iterator of the merged parts. Whether that works is up to the type, so the walk here
makes the same call, in the same order, and looks at what comes out.
"""

import dataclasses
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pytest_ddp.strategies.outcome import CORRECT, Outcome

_SAME_STRUCTURE = "return the same structure on every replica"
_MAKE_TENSOR = "return a tensor on the input's device"
_LEAVE_OUT = "leave it out of forward's output"


def find_faults(
    outputs: Sequence[Any], is_per_sample: Callable[[list[Any]], bool] = lambda items: False
) -> list[Outcome]:
    """Every place at which gather would raise or corrupt, in the order that it visits them."""
    walk = _Walk(is_per_sample)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        walk.merge(outputs, "output")
    return walk.faults()


def decide(faults: Sequence[Outcome]) -> Outcome:
    """The first error ends the gather, whatever it corrupted before."""
    return next((fault for fault in faults if fault.error), faults[0] if faults else CORRECT)


class _Walk:
    def __init__(self, is_per_sample: Callable[[list[Any]], bool]) -> None:
        self._is_per_sample = is_per_sample
        self._faults: list[Outcome] = []
        self._has_accelerator = False
        self._on_cpu: list[Outcome] = []
        self._open: list[int] = []

    def faults(self) -> list[Outcome]:
        """An output that is wholly on the CPU stands for one on devices."""
        return [f for f in self._faults if self._has_accelerator or f not in self._on_cpu]

    def merge(self, values: Sequence[Any], path: str) -> Any:
        """Note the faults at and below `path`, and return a stand-in for the merged value."""
        first = values[0]
        if isinstance(first, Tensor):
            self._tensors(values, path)
        elif first is None:
            if any(value is not None for value in values):
                cause = f"{path} is None on replica 0, so the other replicas' values are dropped"
                self._faults.append(Outcome("silently wrong", cause, _SAME_STRUCTURE))
        elif id(first) in self._open:
            self._faults.append(
                Outcome("error", f"{path} contains itself", _LEAVE_OUT, RecursionError)
            )
        else:
            self._open.append(id(first))
            self._container(values, path)
            self._open.pop()
        return first

    def _tensors(self, values: Sequence[Any], path: str) -> None:
        if not all(isinstance(value, Tensor) for value in values):
            cause = f"{path} {_by_replica(values, _noun)}"
            self._faults.append(Outcome("error", cause, _SAME_STRUCTURE, AttributeError))
            return
        if all(value.is_cpu for value in values):
            cause = f"{path} is on the CPU while other tensors are not"
            self._on_cpu.append(
                Outcome("error", cause, _MAKE_TENSOR, AssertionError, "CPU tensors")
            )
            self._faults.append(self._on_cpu[-1])
        else:
            self._has_accelerator = True
        if len({(value.dim(), value.shape[1:]) for value in values}) > 1:
            cause = f"{path} {_by_replica(values, lambda value: f'of shape {list(value.shape)}')}"
            remedy = "pad to one size in every dimension but the first"
            error = RuntimeError if all(value.dim() for value in values) else IndexError
            self._faults.append(Outcome("error", cause, remedy, error))

    def _container(self, values: Sequence[Any], path: str) -> None:
        first, start = values[0], len(self._faults)
        try:
            intact = self._rebuild(values, path)
        except Exception as error:
            text = str(error).partition(" at 0x")[0]
            self._faults.append(Outcome("error", *_explain(values, path), type(error), text))
        else:
            per_sample = isinstance(first, list) and len(values) > 1 and self._is_per_sample(first)
            if per_sample:
                cause = f"{path} has an item per sample, but gather merges lists item by item"
                self._faults.append(Outcome("silently wrong", cause, "stack it into one tensor"))
            elif not intact or len({_family(value) for value in values}) > 1:
                self._faults.append(Outcome("silently wrong", *_explain(values, path)))
        if _is_leaf(first) and len(self._faults) > start:
            # The user thinks of a shape or of bytes as one value, not as a row of integers.
            cause, remedy = _explain(values, path)
            worst = decide(self._faults[start:])
            self._faults[start:] = [dataclasses.replace(worst, cause=cause, remedy=remedy)]

    def _rebuild(self, values: Sequence[Any], path: str) -> bool:
        """Build the container as gather does. True if the result holds the merged parts."""
        first, finished = values[0], []

        def parts(lazy: Iterable[Any]) -> Iterator[Any]:
            yield from lazy
            finished.append(True)

        if isinstance(first, dict):
            if not all(len(first) == len(value) for value in values):
                raise ValueError("All dicts must have the same number of keys")
            pairs = ((k, self.merge([v[k] for v in values], f"{path}[{k!r}]")) for k in first)
            rebuilt = type(first)(parts(pairs))
            return bool(finished) and list(rebuilt) == list(first)
        is_named = isinstance(first, tuple) and hasattr(first, "_asdict")
        names = getattr(first, "_fields", None) if is_named else None
        merged = (
            self.merge(row, f"{path}.{names[i]}" if names else f"{path}[{i}]")
            for i, row in enumerate(zip(*values, strict=True))
        )
        # `map`, because error texts name the type of the constructor's argument.
        lazy = map(lambda part: part, parts(merged))  # noqa: C417
        (type(first)._make if names is not None else type(first))(lazy)
        return bool(finished) and not (isinstance(first, set | frozenset) and len(first) > 1)


def _is_leaf(value: object) -> bool:
    return isinstance(value, torch.Size | bytes | bytearray | range | set | frozenset)


def _family(value: object) -> type:
    """Lists and tuples merge alike, and so do all dicts."""
    if isinstance(value, list | tuple | deque):
        return list
    return dict if isinstance(value, dict) else type(value)


def _noun(value: object) -> str:
    if value is None:
        return "None"
    kind = type(value)
    name = f"numpy.{kind.__name__}" if kind.__module__ == "numpy" else kind.__name__
    return f"an {name}" if name[0].lower() in "aeio" else f"a {name}"


def _by_replica(values: Sequence[Any], describe: Callable[[Any], str]) -> str:
    texts = [describe(value) for value in values]
    other = next((i for i, text in enumerate(texts) if text != texts[0]), 0)
    return f"is {texts[0]} on replica 0 but {texts[other]} on replica {other}"


def _explain(values: Sequence[Any], path: str) -> tuple[str, str]:
    """The cause and the remedy of a fault at this very node."""
    first, families = values[0], {_family(value) for value in values}
    if len(families) > 1:
        return f"{path} {_by_replica(values, _noun)}", _SAME_STRUCTURE
    if families == {dict} and any(value.keys() != first.keys() for value in values):
        keys = _by_replica(values, lambda value: f"keyed by {sorted(value, key=repr)}")
        return f"{path} {keys}", "return the same keys on every replica"
    if families == {list} and len({len(value) for value in values}) > 1:
        lengths = _by_replica(values, lambda value: f"of length {len(value)}")
        return f"{path} {lengths}", "stack what has an item per sample into one tensor"
    what = f"{path} is {_noun(first)}"
    if isinstance(first, Number | np.generic | np.ndarray | torch.Size):
        return f"{what}, not a tensor", _MAKE_TENSOR
    if isinstance(first, str):
        return f"{what}, which becomes '<map object at ...>'", _LEAVE_OUT
    if isinstance(first, dict):
        return f"{what}, which cannot be rebuilt from its items", "return a plain dict"
    if dataclasses.is_dataclass(first):
        return f"{what}, a dataclass", "return a dict or a namedtuple"
    return f"{what}, which gather cannot merge", "return tensors, in dicts, lists or tuples"
