"""Looking into a data set and its sampler, without reading a sample or drawing a number."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils import data

from pytest_ddp._common.stacks import users_place
from pytest_ddp.checks.loops.keys import key_of
from pytest_ddp.checks.loops.record import Epoch

#: How deep a data set's attributes are followed, and how many items of each list are looked at.
_DEPTH, _ITEMS = 4, 16
_NUMBERS = 1024
_GENERATORS = (random.Random, numpy.random.RandomState, numpy.random.Generator, torch.Generator)
_NEVER_REPEATING = (
    data.DistributedSampler, data.RandomSampler, data.SequentialSampler, data.SubsetRandomSampler
)  # fmt: skip


def describe_epoch(dataset: Any, index_sampler: Any) -> Epoch:
    """Return the record of an epoch that is about to begin."""
    batch_size = getattr(index_sampler, "batch_size", None)
    batch_size = batch_size if isinstance(batch_size, int) else 1
    if isinstance(dataset, data.IterableDataset):
        shuffles = getattr(dataset, "shuffle", None) is True or None
        number = getattr(dataset, "epoch", None)
        settings = {"epoch": number} if isinstance(number, int) else {}
        return Epoch(
            users_place(), is_stream=True, settings=settings, shuffles=shuffles, pads_to=batch_size
        )
    is_plain = type(index_sampler) is data.BatchSampler
    sampler = index_sampler.sampler if is_plain else index_sampler
    epoch = Epoch(users_place(), is_stream=False, sampler=type(sampler).__name__)
    if isinstance(sampler, data.DistributedSampler):
        names = ("rank", "num_replicas", "seed", "epoch")
        values = {name: getattr(sampler, name, None) for name in names}
        epoch.settings = {name: one for name, one in values.items() if isinstance(one, int)}
    is_known = type(sampler) in _NEVER_REPEATING
    epoch.never_repeats = is_known and not getattr(sampler, "replacement", False)
    epoch.shuffles, epoch.pads_to = _shuffles(sampler), 1 if is_known else batch_size
    whole = _without_subsets(dataset)
    epoch.size, epoch.dataset = len(whole) if isinstance(whole, Sized) else 0, _fingerprint(whole)
    return epoch


def whole_indices(dataset: Any, indices: Any) -> list[int]:
    """Translate indices to those of the data set below any `Subset`, if they are numbers."""
    try:
        found = [int(one) for one in indices] if isinstance(indices, Iterable) else [int(indices)]
        while isinstance(dataset, data.Subset):
            found, dataset = [int(dataset.indices[one]) for one in found], dataset.dataset
    except (LookupError, RuntimeError, TypeError, ValueError):
        return []
    return found


def generators_for(dataset: Any) -> dict[str, Callable[[], int]]:
    """Return, by its name, a function that hashes each generator which the data set may use."""
    found: dict[str, Any] = {
        "torch's global generator": torch.default_generator,
        "NumPy's global generator": numpy.random,
        "Python's global generator": random,
    }
    held = _held_by(dataset, "dataset", _DEPTH)
    found |= {name: value for name, value in held if isinstance(value, _GENERATORS)}
    return {name: _state_reader(generator) for name, generator in found.items()}


def _state_reader(generator: Any) -> Callable[[], int]:
    if isinstance(generator, random.SystemRandom):
        return lambda: 0
    if isinstance(generator, torch.Generator):
        return lambda: key_of(generator.get_state())
    if isinstance(generator, numpy.random.Generator):
        return lambda: key_of(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return lambda: hash(generator.getstate()[1])
    return lambda: key_of(*generator.get_state(legacy=False)["state"].values())


def _shuffles(sampler: Any) -> bool | None:
    if isinstance(sampler, data.RandomSampler | data.WeightedRandomSampler):
        return True
    if isinstance(shuffle := getattr(sampler, "shuffle", None), bool):
        return shuffle
    inner = getattr(sampler, "batch_sampler", None) or getattr(sampler, "sampler", None)
    return None if inner is None or inner is sampler else _shuffles(inner)


def _without_subsets(dataset: Any) -> Any:
    return _without_subsets(dataset.dataset) if isinstance(dataset, data.Subset) else dataset


def _fingerprint(dataset: Any) -> str:
    """Hash a part of what the data set holds, if that has an item for each sample."""
    if not isinstance(dataset, Sized):
        return ""
    parts, holds_samples = [], False
    for name, value in _held_by(dataset, "", _DEPTH):
        if isinstance(value, Tensor | numpy.ndarray) and value.ndim:
            holds_samples |= len(value) == len(dataset)
            parts.append(key_of(name, list(value.shape), _excerpt(value)))
        elif isinstance(value, list | tuple | range):
            holds_samples |= len(value) == len(dataset)
            parts.append(key_of(name, value if isinstance(value, range) else len(value)))
        elif isinstance(value, str | bytes | int | float | Tensor) or hasattr(value, "__fspath__"):
            parts.append(key_of(name, value))
    return str(key_of(parts)) if holds_samples else ""


def _excerpt(array: Any) -> Any:
    rows = array[:: max(1, len(array) // _ITEMS)]
    if isinstance(rows, Tensor) and rows.layout != torch.strided:
        return None
    flat = rows.reshape(-1)
    return flat[:: max(1, len(flat) // _NUMBERS)].tolist()


def _held_by(value: Any, name: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield the value, and a bounded part of what is inside it, each after its name."""
    yield name, value
    inside: list[tuple[str, Any]] = []
    if isinstance(value, list | tuple):
        step = max(1, len(value) // _ITEMS)
        inside = [(f"{name}[{number}]", value[number]) for number in range(0, len(value), step)]
    elif isinstance(value, Mapping):
        items = zip(range(_ITEMS), value.items(), strict=False) if isinstance(value, dict) else ()
        inside = [(f"{name}[{key!r}]", item) for _, (key, item) in items]
    elif not isinstance(value, (type, type(random), Tensor, *_GENERATORS)):
        inside = [(f"{name}.{key}", item) for key, item in getattr(value, "__dict__", {}).items()]
    for inner_name, item in inside if depth else ():
        yield from _held_by(item, inner_name, depth - 1)
