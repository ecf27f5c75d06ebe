"""Finding out which samples each rank's loader yields.

A sample of a map-style data set is known by its index, which holds for equal and for augmented
samples too. Any other is known by its content.
"""

import hashlib
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, Sampler, Subset

from pytest_ddp._common.text import first_line
from pytest_ddp.checks.single_rank_world import single_rank_world
from pytest_ddp.checks.support import batches
from pytest_ddp.checks.support.digests import digest_tensor
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.peers import Peers
from pytest_ddp.checks.support.state_entries import (
    comparable_copy,
    state_entries,
)

_DATA_ATTRIBUTES = ("dataset", "data_source")
_MAX_STEPS = 1_000_000
_IN_PROCESS = {"num_workers": 0, "timeout": 0, "pin_memory": False}
#: How many samples are loaded to compare the data set's order between the ranks.
_MAX_COMPARED = 2000
#: Small random numbers may be equal by chance.
_COINCIDENCES = 10
REORDERED = LikelyCause(
    "the ranks shuffle, split or list the data differently before each takes its share",
    "sort the listing, and give samplers and splits one seed on all ranks",
)


@dataclass(frozen=True)
class Epoch:
    #: By rank, the samples of each step.
    steps: dict[int, list[list[Hashable]]]
    #: The data set; None if nothing tells.
    whole: list[Hashable] | None
    names: dict[Hashable, str] = field(default_factory=dict)

    def shard(self, rank: int) -> list[Hashable]:
        return [sample for step in self.steps[rank] for sample in step]

    @property
    def samples(self) -> list[Hashable]:
        return [sample for rank in self.steps for sample in self.shard(rank)]


@contextmanager
def at_epoch(loader: Any, number: int) -> Iterator[Any]:
    """The loader of that epoch. A sampler's own epoch is put back afterwards."""
    if not isinstance(loader, Iterable):
        yield _as_loader(loader(number))
        return
    with ExitStack() as stack:
        for part in _parts(loader):
            if hasattr(part, "set_epoch"):
                stack.callback(part.set_epoch, getattr(part, "epoch", 0))
                part.set_epoch(number)
        yield _as_loader(loader)


def shuffles(loader: Any) -> bool:
    return any(
        isinstance(part, RandomSampler) or getattr(part, "shuffle", None) is True
        for part in _parts(loader)
    )


def read(peers: Peers, loader: Any, dataset: Iterable[Any] | None) -> Epoch:
    __tracebackhide__ = True
    indices = _indices(loader) if dataset is None else None
    if all(peers.gather(indices is not None).values()):
        assert indices is not None
        return _by_index(peers, loader.dataset, indices)
    return _by_content(peers, loader, dataset)


def _as_loader(source: Any) -> Any:
    if not isinstance(source, Sampler):
        return source
    owners = (getattr(part, name, None) for part in _parts(source) for name in _DATA_ATTRIBUTES)
    data = next((one for one in owners if one is not None), None)
    if data is None:
        raise TypeError(
            f"assert_partitions cannot find the data set of this {type(source).__name__}; "
            "put the sampler into a DataLoader"
        )
    return DataLoader(data, sampler=source, batch_size=None)


def _parts(loader: Any) -> list[Any]:
    """The loader, its data set, and the samplers within samplers."""
    found = [loader]
    for part in found:
        inner = (getattr(part, name, None) for name in ("batch_sampler", "sampler", "dataset"))
        found += [one for one in inner if one is not None and all(one is not f for f in found)]
    return found


class _Keys(Dataset[Any]):
    """A data set whose samples are their own indices."""

    def __init__(self, like: Any) -> None:
        self._like = like

    def __getitem__(self, index: Any) -> Any:
        return index

    def __len__(self) -> int:
        return len(self._like)


def _indices(loader: Any) -> list[list[int]] | None:
    """Runs the real loader, since wrappers such as accelerate's share seeds as it starts."""
    base = getattr(loader, "base_dataloader", loader)
    if not isinstance(base, DataLoader) or isinstance(base.dataset, IterableDataset):
        return None
    stand_ins = {"dataset": _Keys(base.dataset), "collate_fn": torch.as_tensor}
    with suppress(TypeError, ValueError), patch.dict(vars(base), stand_ins, **_IN_PROCESS):
        len(base.dataset)  # type: ignore[arg-type]
        steps = list(_bounded(loader))
        if all(isinstance(step, Tensor) for step in steps):
            return [step.reshape(-1).tolist() for step in steps]
    return None


def _by_index(peers: Peers, dataset: Any, steps: list[list[int]]) -> Epoch:
    """The whole is the outermost data set that the ranks have in common."""
    while isinstance(dataset, Subset) and not _is_common(peers, list(map(int, dataset.indices))):
        steps = [[int(dataset.indices[index]) for index in step] for step in steps]
        dataset = dataset.dataset
    _require_one_order(peers, dataset)
    own: list[list[Any]] = steps
    return Epoch(peers.gather(own), list(range(max(peers.gather(len(dataset)).values()))))


def _require_one_order(peers: Peers, dataset: Any) -> None:
    """Random data may differ from rank to rank, but one sample must not have two indices."""
    __tracebackhide__ = True
    keys = [_identify(dataset[index])[0] for index in range(min(len(dataset), _MAX_COMPARED))]
    counts = Counter(keys)
    gathered = peers.gather({key: index for index, key in enumerate(keys) if counts[key] == 1})
    first = gathered[peers.ranks[0]]
    for rank, other in gathered.items():
        moved = [key for key in first if other.get(key, first[key]) != first[key]]
        if len(moved) >= max(2, min(_COINCIDENCES, len(first) // 3)):
            where = f"{first[moved[0]]} on rank {peers.ranks[0]}"
            where += f" and {other[moved[0]]} on rank {rank}"
            raise failure(f"the ranks' data sets differ: one sample has index {where}", REORDERED)


def _by_content(peers: Peers, loader: Any, dataset: Iterable[Any] | None) -> Epoch:
    __tracebackhide__ = True
    names: dict[Hashable, str] = {}

    def identify(samples: Iterable[Any]) -> list[Hashable]:
        found = [_identify(sample) for sample in samples]
        names.update(found)
        return [key for key, _ in found]

    steps = peers.gather([identify(samples) for samples in _steps(loader)])
    whole = None if dataset is None else peers.broadcast(identify(_bounded(dataset)))
    if whole is None and isinstance(getattr(loader, "dataset", None), IterableDataset):
        with single_rank_world():
            alone = identify(_bounded(loader.dataset))
        whole = alone if _is_common(peers, sorted(map(str, alone))) and alone else None
    if whole is None:
        warnings.warn(
            "assert_partitions cannot see the whole data set, so it finds repeats but no gaps; "
            "pass dataset=",
            stacklevel=4,
        )
    for theirs in peers.gather(names).values():
        names.update(theirs)
    return Epoch(steps, whole, names)


def _steps(loader: Any) -> list[list[Any]]:
    """The samples of each step; if possible uncollated, since padding would change them."""
    if getattr(type(loader), "__iter__", None) is DataLoader.__iter__:
        collate = list if loader.batch_sampler is not None else _alone
        with patch.dict(vars(loader), collate_fn=collate, persistent_workers=False):
            return list(_bounded(loader))
    return [_rows(batch) for batch in _bounded(loader)]


def _alone(sample: Any) -> list[Any]:
    return [sample]


def _rows(batch: Any) -> list[Any]:
    sizes = batches.row_counts(batch)
    return (
        [batches.copy_rows(batch, n, n + 1) for n in range(sizes[0])]
        if len(sizes) == 1
        else [batch]
    )


def _identify(sample: Any) -> tuple[str, str]:
    """A key for its content, and a few words."""
    values = [comparable_copy(leaf.value) for leaf in state_entries(sample, ["value"])]
    flat = [v.double().reshape(-1) if isinstance(v, Tensor) else v for v in values]
    keys = (digest_tensor(one) if isinstance(one, Tensor) else one for one in flat)
    words = (
        " ".join(f"{number:g}" for number in one[:4].tolist()) if isinstance(one, Tensor) else one
        for one in flat
    )
    digest = hashlib.sha256("\n".join(keys).encode(errors="replace")).hexdigest()[:16]
    return digest, f"({first_line('; '.join(words), 40)})"


def _is_common(peers: Peers, value: object) -> bool:
    return all(other == value for other in peers.gather(value).values())


def _bounded(items: Any) -> Iterator[Any]:
    if hasattr(items, "__len__") and not isinstance(items, Iterable):
        yield from (items[index] for index in range(len(items)))
        return
    yield from islice(rest := iter(items), _MAX_STEPS)
    for _ in rest:
        raise RuntimeError(f"the loader has not ended after {_MAX_STEPS} steps; give it an end")
