"""Driving the user's loader: setting its epoch, and reading what it yields on this rank."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Sampler

from pytest_ddp.checks.support import batches

#: The attributes in which torch's samplers keep their data set.
_DATASET_ATTRIBUTES = ("dataset", "data_source")
#: The settings with which a DataLoader starts no worker processes or threads.
_IN_PROCESS = {"num_workers": 0, "timeout": 0, "pin_memory": False}
_MAX_STEPS = 1_000_000


@contextmanager
def loader_at_epoch(source: Any, epoch: int) -> Iterator[Any]:
    """Yield the loader for `epoch`, given a loader, a sampler, or a function that returns one.

    A loader or sampler that was given directly gets its own epoch back afterwards.
    """
    if not isinstance(source, Iterable):
        yield _as_loader(source(epoch))
        return
    with ExitStack() as stack:
        for component in _components(source):
            if hasattr(component, "set_epoch"):
                stack.callback(component.set_epoch, getattr(component, "epoch", 0))
                component.set_epoch(epoch)
        yield _as_loader(source)


def shuffles(loader: Any) -> bool:
    """Tell whether the loader, one of its samplers or its data set says that it shuffles."""
    return any(
        isinstance(component, RandomSampler) or getattr(component, "shuffle", None) is True
        for component in _components(loader)
    )


def read_indices(loader: Any) -> list[list[int]] | None:
    """Return the data set indices of each step, or None if the loader does not work by index.

    It runs the real loader on a stand-in data set. Reading only the sampler would not do, because
    wrappers such as accelerate's synchronize their seeds as the iteration starts.
    """
    base = getattr(loader, "base_dataloader", loader)
    if not isinstance(base, DataLoader) or isinstance(base.dataset, IterableDataset):
        return None
    stand_ins = {"dataset": _IndexDataset(base.dataset), "collate_fn": torch.as_tensor}
    # Through `vars`, because DataLoader.__setattr__ refuses a new data set.
    with suppress(TypeError, ValueError), patch.dict(vars(base), stand_ins, **_IN_PROCESS):
        # This raises TypeError if the data set has no length, and so no known indices.
        len(base.dataset)  # type: ignore[arg-type]
        steps = list(iterate_with_limit(loader))
        if all(isinstance(step, Tensor) for step in steps):
            return [step.reshape(-1).tolist() for step in steps]
    return None


def read_samples(loader: Any) -> list[list[Any]]:
    """Return the samples of each step. They are not collated if possible, as that may pad them."""
    if getattr(type(loader), "__iter__", None) is DataLoader.__iter__:
        collate = list if loader.batch_sampler is not None else _as_batch_of_one
        with patch.dict(vars(loader), collate_fn=collate, persistent_workers=False):
            return list(iterate_with_limit(loader))
    return [_split_into_samples(batch) for batch in iterate_with_limit(loader)]


def iterate_with_limit(items: Any) -> Iterator[Any]:
    """Yield the items of an iterable or a map-style data set, and raise if they do not end."""
    if hasattr(items, "__len__") and not isinstance(items, Iterable):
        yield from (items[index] for index in range(len(items)))
        return
    iterator = iter(items)
    yield from islice(iterator, _MAX_STEPS)
    if list(islice(iterator, 1)):
        raise RuntimeError(f"the loader has not ended after {_MAX_STEPS} steps; pass a finite one")


class _IndexDataset(Dataset[Any]):
    """A data set as long as `original`, whose samples are their own indices."""

    def __init__(self, original: Any) -> None:
        self._original = original

    def __getitem__(self, index: Any) -> Any:
        return index

    def __len__(self) -> int:
        return len(self._original)


def _as_loader(source: Any) -> Any:
    """Put a bare sampler into a DataLoader over its data set. Return anything else as it is."""
    if not isinstance(source, Sampler):
        return source
    for component in _components(source):
        for name in _DATASET_ATTRIBUTES:
            if (dataset := getattr(component, name, None)) is not None:
                return DataLoader(dataset, sampler=source, batch_size=None)
    raise TypeError(
        f"assert_partitions cannot find the data set of this {type(source).__name__}; "
        "put the sampler into a DataLoader"
    )


def _components(loader: Any) -> list[Any]:
    """Return the loader, its samplers and its data set, and those nested within them."""
    found = [loader]
    for component in found:  # The list grows as the loop runs.
        inner = (getattr(component, name, None) for name in ("batch_sampler", "sampler", "dataset"))
        found += [one for one in inner if one is not None and all(one is not f for f in found)]
    return found


def _as_batch_of_one(sample: Any) -> list[Any]:
    return [sample]


def _split_into_samples(batch: Any) -> list[Any]:
    """Split a collated batch into its rows. Without a single row count, it is one sample."""
    row_counts = batches.row_counts(batch)
    if len(row_counts) != 1:
        return [batch]
    return [batches.copy_rows(batch, row, row + 1) for row in range(row_counts[0])]
