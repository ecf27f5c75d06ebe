"""Predicting what DataParallel's gather does to the replicas' outputs, without any devices.

`torch.nn.parallel.gather` concatenates tensors and passes None through. It takes everything else
apart, and calls its type on a lazy iterator of the merged parts. Whether that works is up to the
type, so the simulation here makes the same calls, in the same order, and looks at what comes out.
That is why it does not use `_common.containers`.
"""

import dataclasses
import functools
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pytest_ddp.strategies.values import CORRECT, Outcome

_SAME_STRUCTURE = "return the same structure on every replica"
_MAKE_TENSOR = "return a tensor on the input's device"
_LEAVE_OUT = "leave it out of forward's output"


def find_faults(
    outputs: Sequence[Any], is_per_sample: Callable[[list[Any]], bool] = lambda items: False
) -> list[Outcome]:
    """List each place at which gather would raise or corrupt, in the order that it visits them.

    `outputs` has each replica's output. `is_per_sample` tells whether a list in the first of them
    has an item for each sample.
    """
    simulation = _GatherSimulation(is_per_sample)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        simulation.merge(outputs, "output")
    return simulation.faults()


def overall_outcome(faults: Sequence[Outcome]) -> Outcome:
    """Return the first error, which ends the gather, or else the first corruption, if any."""
    if not faults:
        return CORRECT
    return next((fault for fault in faults if fault.error), faults[0])


class _GatherSimulation:
    """Visits the replicas' outputs as gather does, and collects faults instead of raising."""

    def __init__(self, is_per_sample: Callable[[list[Any]], bool]) -> None:
        self._is_per_sample = is_per_sample
        self._faults: list[Outcome] = []
        self._saw_accelerator_tensor = False
        self._cpu_faults: list[Outcome] = []
        #: The ids of the containers that enclose the value being merged.
        self._enclosing_ids: list[int] = []

    def faults(self) -> list[Outcome]:
        """Return the faults found so far.

        A tensor on the CPU is a fault only beside one that is not. If all are on the CPU, the
        output comes from a test without GPUs, and stands for one on devices.
        """
        if self._saw_accelerator_tensor:
            return self._faults
        return [fault for fault in self._faults if fault not in self._cpu_faults]

    def merge(self, values: Sequence[Any], path: str) -> Any:
        """Record the faults at and below `path`, and return a stand-in for the merged value.

        `values` has what each replica returned at `path`.
        """
        first = values[0]
        if isinstance(first, Tensor):
            self._merge_tensors(values, path)
        elif first is None:
            if any(value is not None for value in values):
                cause = f"{path} is None on replica 0, so the other replicas' values are dropped"
                self._faults.append(Outcome("silently wrong", cause, _SAME_STRUCTURE))
        elif id(first) in self._enclosing_ids:
            self._faults.append(
                Outcome("error", f"{path} contains itself", _LEAVE_OUT, RecursionError)
            )
        else:
            self._enclosing_ids.append(id(first))
            self._merge_containers(values, path)
            self._enclosing_ids.pop()
        return first

    def _merge_tensors(self, values: Sequence[Any], path: str) -> None:
        if not all(isinstance(value, Tensor) for value in values):
            cause = f"{path} {_contrast_replicas(values, _type_with_article)}"
            self._faults.append(Outcome("error", cause, _SAME_STRUCTURE, AttributeError))
            return
        if all(value.is_cpu for value in values):
            cause = f"{path} is on the CPU while other tensors are not"
            self._cpu_faults.append(
                Outcome("error", cause, _MAKE_TENSOR, AssertionError, "CPU tensors")
            )
            self._faults.append(self._cpu_faults[-1])
        else:
            self._saw_accelerator_tensor = True
        if len({(value.dim(), value.shape[1:]) for value in values}) > 1:
            shapes = _contrast_replicas(values, lambda value: f"of shape {list(value.shape)}")
            cause = f"{path} {shapes}"
            remedy = "pad to one size in every dimension but the first"
            error = RuntimeError if all(value.dim() for value in values) else IndexError
            self._faults.append(Outcome("error", cause, remedy, error))

    def _merge_containers(self, values: Sequence[Any], path: str) -> None:
        first, start = values[0], len(self._faults)
        try:
            intact = self._rebuild(values, path)
        except Exception as error:
            # A memory address would not be the same in the real error.
            text = str(error).partition(" at 0x")[0]
            self._faults.append(Outcome("error", *_explain(values, path), type(error), text))
        else:
            per_sample = isinstance(first, list) and len(values) > 1 and self._is_per_sample(first)
            if per_sample:
                cause = f"{path} has an item per sample, but gather merges lists item by item"
                self._faults.append(Outcome("silently wrong", cause, "stack it into one tensor"))
            elif not intact or len({_merge_type(value) for value in values}) > 1:
                self._faults.append(Outcome("silently wrong", *_explain(values, path)))
        if _is_single_value_to_user(first) and len(self._faults) > start:
            # The user thinks of a shape or of bytes as one value, not as a row of integers.
            cause, remedy = _explain(values, path)
            worst = overall_outcome(self._faults[start:])
            self._faults[start:] = [dataclasses.replace(worst, cause=cause, remedy=remedy)]

    def _rebuild(self, values: Sequence[Any], path: str) -> bool:
        """Build the container as gather does, and return whether it holds the merged parts."""
        first = values[0]
        consumed = False

        def parts(lazy: Iterable[Any]) -> Iterator[Any]:
            nonlocal consumed
            yield from lazy
            consumed = True

        if isinstance(first, dict):
            if not all(len(first) == len(value) for value in values):
                raise ValueError("All dicts must have the same number of keys")
            pairs = ((k, self.merge([v[k] for v in values], f"{path}[{k!r}]")) for k in first)
            rebuilt = type(first)(parts(pairs))
            return consumed and list(rebuilt) == list(first)
        is_named = isinstance(first, tuple) and hasattr(first, "_asdict")
        names = getattr(first, "_fields", None) if is_named else None
        merged = (
            self.merge(row, f"{path}.{names[i]}" if names else f"{path}[{i}]")
            for i, row in enumerate(zip(*values, strict=_compares_lengths()))
        )
        # gather passes a `map` object, and error texts name the type of the argument.
        lazy = map(lambda part: part, parts(merged))  # noqa: C417
        constructor = type(first) if names is None else type(first)._make
        constructor(lazy)
        if len({len(value) for value in values if isinstance(value, Sized)}) > 1:
            return False  # The longer ones were cut short.
        # A set has no order, so gather would pair its items at random.
        return consumed and not (isinstance(first, set | frozenset) and len(first) > 1)


@functools.cache
def _compares_lengths() -> bool:
    """Return whether this torch's gather refuses sequences of unequal length, as newer ones do."""
    try:
        torch.nn.parallel.gather([[None], []], torch.device("cpu"))
    except ValueError:
        return True
    return False


def _is_single_value_to_user(value: object) -> bool:
    """Return whether gather takes `value` apart although nobody would call it a container."""
    return isinstance(value, torch.Size | bytes | bytearray | range | set | frozenset)


def _merge_type(value: object) -> type:
    """Return one type for all values that merge alike: all sequences do, and so do all dicts."""
    if isinstance(value, list | tuple | deque):
        return list
    return dict if isinstance(value, dict) else type(value)


def _type_with_article(value: object) -> str:
    """Name the type of `value`, as in "an int" or "a numpy.float32"."""
    if value is None:
        return "None"
    kind = type(value)
    name = f"numpy.{kind.__name__}" if kind.__module__ == "numpy" else kind.__name__
    return f"an {name}" if name[0].lower() in "aeio" else f"a {name}"


def _contrast_replicas(values: Sequence[Any], describe: Callable[[Any], str]) -> str:
    """Say what replica 0 returned, and what the first replica that differs from it returned."""
    texts = [describe(value) for value in values]
    other = next((i for i, text in enumerate(texts) if text != texts[0]), 0)
    return f"is {texts[0]} on replica 0 but {texts[other]} on replica {other}"


def _explain(values: Sequence[Any], path: str) -> tuple[str, str]:
    """Return the cause and the remedy of a fault at `path` itself, rather than below it."""
    first, merge_types = values[0], {_merge_type(value) for value in values}
    if len(merge_types) > 1:
        return f"{path} {_contrast_replicas(values, _type_with_article)}", _SAME_STRUCTURE
    if merge_types == {dict} and any(value.keys() != first.keys() for value in values):
        keys = _contrast_replicas(values, lambda value: f"keyed by {sorted(value, key=repr)}")
        return f"{path} {keys}", "return the same keys on every replica"
    if merge_types == {list} and len({len(value) for value in values}) > 1:
        lengths = _contrast_replicas(values, lambda value: f"of length {len(value)}")
        return f"{path} {lengths}", "stack what has an item per sample into one tensor"
    what = f"{path} is {_type_with_article(first)}"
    if isinstance(first, Number | np.generic | np.ndarray | torch.Size):
        return f"{what}, not a tensor", _MAKE_TENSOR
    if isinstance(first, str):
        return f"{what}, which becomes '<map object at ...>'", _LEAVE_OUT
    if isinstance(first, dict):
        return f"{what}, which cannot be rebuilt from its items", "return a plain dict"
    if dataclasses.is_dataclass(first):
        return f"{what}, a dataclass", "return a dict or a namedtuple"
    return f"{what}, which gather cannot merge", "return tensors, in dicts, lists or tuples"
