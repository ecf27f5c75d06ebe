"""Driving the user's loader: setting its epoch, and reading what it yields on this rank."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from pytest_ddp._compat.torch import loaders as compat
from pytest_ddp._state import batches
from pytest_ddp._state.loader_state import components, preserved

#: The attributes in which torch's samplers keep their data set.
_DATASET_ATTRIBUTES = ("dataset", "data_source")
#: The settings with which a DataLoader starts no worker processes or threads.
_IN_PROCESS = {"num_workers": 0, "timeout": 0, "pin_memory": False}
_MAX_STEPS = 1_000_000


class EpochLoaders:
    """Gives the loader for each epoch, and puts each back as it was when it is closed."""

    def __init__(self, source: Any) -> None:
        """`source` is a loader, a sampler, or a function from an epoch to one of them."""
        self._source = source
        self._restorations = ExitStack()
        self._restorations.enter_context(preserved(None))

    def at(self, epoch: int) -> Any:
        is_given = isinstance(self._source, Iterable)
        loader = self._source if is_given else self._source(epoch)
        # They are undone in reverse, so the state that lasts is the one that was seen first.
        self._restorations.enter_context(preserved(loader))
        for component in components(loader):
            compat.forget_position(component)
            if is_given and hasattr(component, "set_epoch"):
                self._restorations.callback(component.set_epoch, getattr(component, "epoch", 0))
                component.set_epoch(epoch)
        return _as_loader(loader)

    def close(self) -> None:
        self._restorations.close()


def shuffles(loader: Any) -> bool:
    """Tell whether the loader, one of its samplers or its data set says that it shuffles."""
    return any(
        any(
            base.__name__ == "RandomSampler" for base in type(component).__mro__
        )  # Also torchdata's.
        or getattr(component, "shuffle", None) is True
        for component in components(loader)
    )


def read_indices(loader: Any) -> list[list[int]] | None:
    """Return the data set indices of each step, or None if the loader does not work by index.

    It runs the real loader on a stand-in data set. Reading only the sampler would not do, because
    wrappers such as accelerate's synchronize their seeds as the iteration starts.
    """
    base = compat.base_of(loader)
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


def read_keys(loader: Any, key_of: Callable[[Any], int]) -> list[list[int]]:
    """Return the keys of each step's samples. Collating may pad them, so it is avoided."""
    base = compat.base_of(loader)
    if not compat.yields_what_it_collates(base):
        return [
            list(map(key_of, _split_into_samples(batch))) for batch in iterate_with_limit(loader)
        ]
    collate: Callable[[Any], Any] = list if base.batch_sampler is not None else _as_batch_of_one
    if base is loader:
        with patch.dict(vars(base), collate_fn=collate):
            return [list(map(key_of, samples)) for samples in iterate_with_limit(loader)]
    # accelerate moves, joins and splits batches, which must therefore be tensors.
    with patch.dict(vars(base), collate_fn=partial(_collate_keys, collate, key_of)):
        return [batch.tolist() for batch in iterate_with_limit(loader)]


def whole_stream(loader: Any) -> IterableDataset[Any] | None:
    """Return the loader's stream, without the wrapper by which accelerate shards one."""
    dataset = getattr(loader, "dataset", None)
    if type(dataset).__name__ == "IterableDatasetShard":
        dataset = dataset.dataset  # type: ignore[union-attr]
    return dataset if isinstance(dataset, IterableDataset) else None


def _collate_keys(
    as_list: Callable[[Any], Any], key_of: Callable[[Any], int], batch: Any
) -> Tensor:
    return torch.tensor(list(map(key_of, as_list(batch))), device="cpu")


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
    for component in components(source):
        for name in _DATASET_ATTRIBUTES:
            if (dataset := getattr(component, name, None)) is not None:
                return DataLoader(dataset, sampler=source, batch_size=None)
    raise TypeError(
        f"assert_partitions cannot find the data set of this {type(source).__name__}; "
        "put the sampler into a DataLoader"
    )


def _as_batch_of_one(sample: Any) -> list[Any]:
    return [sample]


def _split_into_samples(batch: Any) -> list[Any]:
    """Split a collated batch into its rows. Without a single row count, it is one sample."""
    row_counts = batches.row_counts(batch)
    if len(row_counts) != 1:
        return [batch]
    return [batches.copy_rows(batch, row, row + 1) for row in range(row_counts[0])]
