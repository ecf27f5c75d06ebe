"""Running the user's loaders for `assert_partitions`, to see which samples the ranks read.

Each sample gets a *key* that is the same on all ranks. In a map-style data set the key is the
sample's index, which also works for equal samples and for augmented ones. Otherwise it is a hash
of the sample's content.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler, Subset

from pytest_ddp._common import cautions
from pytest_ddp._common.text import first_line
from pytest_ddp._compat.torch import loaders
from pytest_ddp._probe.single_rank_world import single_rank_world
from pytest_ddp._state import batches
from pytest_ddp._state.hashing import key_of
from pytest_ddp._state.loader_state import components, preserved
from pytest_ddp._state.state_entries import comparable, state_entries
from pytest_ddp.checks.peers import Peers

__tracebackhide__ = True
#: The settings with which a DataLoader starts no worker processes or threads.
_IN_PROCESS = {"num_workers": 0, "timeout": 0, "pin_memory": False}
#: A loader that takes more steps than this is taken to be endless, so that the check cannot hang.
_MAX_STEPS = 1_000_000
#: How many samples are loaded to compare the data set's order between ranks. More take too long.
_MAX_COMPARED = 2000


@dataclass(frozen=True)
class EpochSamples:
    """The keys of the samples that all ranks read in one epoch."""

    #: By rank, the samples of each step.
    steps: dict[int, list[list[int]]]
    #: The samples of the whole data set, or None if they cannot be found out.
    dataset: list[int] | None
    #: If the keys are hashes: the start of each sample's content, to show in messages.
    previews: dict[int, str] | None = None
    #: If the keys are indices: by rank, the index of each content that its data set has just once.
    indices: dict[int, dict[int, int]] = field(default_factory=dict)

    def read_by(self, rank: int) -> list[int]:
        return [sample for step in self.steps[rank] for sample in step]

    def read_by_all(self) -> list[int]:
        return [sample for rank in self.steps for sample in self.read_by(rank)]

    def show(self, key: int) -> str:
        # A worker process keeps the previews that it has noted, so some may be missing.
        return f"index {key}" if self.previews is None else self.previews.get(key, "a sample")


def loader_for_epoch(source: Any, epoch: int, restorations: ExitStack) -> Any:
    """Return the epoch's loader from a loader, a sampler, or a function from an epoch to either.

    Closing `restorations` puts it back as it was.
    """
    is_given = isinstance(source, Iterable)
    loader = source if is_given else source(epoch)
    # They are undone in reverse, so the state that lasts is the one that was seen first.
    restorations.enter_context(preserved(loader))
    for component in components(loader):
        loaders.forget_position(component)
        if is_given and hasattr(component, "set_epoch"):
            restorations.callback(component.set_epoch, getattr(component, "epoch", 0))
            component.set_epoch(epoch)
    return _in_a_loader(loader) if isinstance(loader, Sampler) else loader


def _in_a_loader(sampler: Sampler[Any]) -> DataLoader[Any]:
    for component in components(sampler):
        for name in ("dataset", "data_source"):
            if (dataset := getattr(component, name, None)) is not None:
                return DataLoader(dataset, sampler=sampler, batch_size=None)
    raise TypeError(
        f"assert_partitions cannot find the data set of this {type(sampler).__name__}; "
        "put the sampler into a DataLoader"
    )


def shuffles(loader: Any) -> bool:
    """Tell whether the loader, one of its samplers or its data set says that it shuffles."""
    return any(
        # By name, since torchdata has a RandomSampler of its own.
        "RandomSampler" in (base.__name__ for base in type(component).__mro__)
        or getattr(component, "shuffle", None) is True
        for component in components(loader)
    )


def read_epoch(peers: Peers, loader: Any, dataset: Iterable[Any] | None) -> EpochSamples:
    """Run every rank's loader to its end. `dataset` is the whole data set, if the user gave it."""
    steps = _read_indices(loader) if dataset is None else None
    if peers.agree_on(steps is None) and steps is not None:
        return _keyed_by_index(peers, loader.dataset, steps)
    return _keyed_by_content(peers, loader, dataset)


class _IndexDataset(Dataset[Any]):
    """A data set as long as `original`, whose samples are their own indices."""

    def __init__(self, original: Any) -> None:
        self._length = len(original)

    def __getitem__(self, index: Any) -> Any:
        return index

    def __len__(self) -> int:
        return self._length


def _read_indices(loader: Any) -> list[list[int]] | None:
    """Return the data set indices of each step, or None if the loader does not work by index.

    It runs the real loader on a stand-in data set. Reading only the sampler would not do, because
    wrappers such as accelerate's synchronize their seeds as the iteration starts.
    """
    base = loaders.base_of(loader)
    if not isinstance(base, DataLoader) or isinstance(base.dataset, IterableDataset):
        return None
    with suppress(TypeError, ValueError):  # The data set has no length, or the indices no numbers.
        stand_ins = {"dataset": _IndexDataset(base.dataset), "collate_fn": torch.as_tensor}
        # Through `vars`, because DataLoader.__setattr__ refuses a new data set.
        with patch.dict(vars(base), stand_ins, **_IN_PROCESS):
            steps = list(_iterate(loader))
        if all(isinstance(step, Tensor) for step in steps):
            return [step.reshape(-1).tolist() for step in steps]
    return None


def _keyed_by_index(peers: Peers, dataset: Any, steps: list[list[int]]) -> EpochSamples:
    """Gather the ranks' indices, as indices into the outermost data set that they all have.

    A `Subset` that differs by rank is a shard, so its indices are translated to its parent's.
    """
    while isinstance(dataset, Subset) and not peers.agree_on(list(map(int, dataset.indices))):
        steps = [[int(dataset.indices[index]) for index in step] for step in steps]
        dataset = dataset.dataset
    keys = [_content_key({}, dataset[index]) for index in range(min(len(dataset), _MAX_COMPARED))]
    counts = Counter(keys)
    indices = peers.gather({key: index for index, key in enumerate(keys) if counts[key] == 1})
    size = max(peers.gather(len(dataset)).values())
    return EpochSamples(peers.gather(steps), list(range(size)), indices=indices)


def _keyed_by_content(peers: Peers, loader: Any, dataset: Iterable[Any] | None) -> EpochSamples:
    """Gather the hashes of the samples that the ranks read."""
    previews: dict[int, str] = {}
    content_key = partial(_content_key, previews)

    def keys_of(samples: Iterable[Any]) -> list[int]:
        with preserved(samples):
            return list(map(content_key, _iterate(samples)))

    # The whole comes first, and leaves no trace, so that a stream with a state gives both alike.
    whole, stream = None, getattr(loader, "dataset", None)
    if type(stream).__name__ == "IterableDatasetShard":  # The wrapper by which accelerate shards.
        stream = stream.dataset  # type: ignore[union-attr]
    if dataset is not None:
        whole = peers.broadcast(keys_of(dataset))
    elif isinstance(stream, IterableDataset):
        # A stream that shards itself by rank yields all its samples when there is only one rank.
        with single_rank_world():
            unsharded = keys_of(stream)
        if peers.agree_on(sorted(unsharded)) and unsharded:
            whole = unsharded
    steps = peers.gather(_read_keys(loader, content_key))
    if whole is None:
        cautions.issue(
            "assert_partitions cannot see the whole data set, so it finds repeats but no gaps; "
            "pass the whole data set as dataset="
        )
    for of_rank in peers.gather(previews).values():
        previews.update(of_rank)
    return EpochSamples(steps, whole, previews)


def _read_keys(loader: Any, content_key: Callable[[Any], int]) -> list[list[int]]:
    """Return the keys of each step's samples. Collating may pad them, so it is avoided."""
    base = loaders.base_of(loader)
    if not loaders.yields_what_it_collates(base):
        return [list(map(content_key, _split_into_samples(batch))) for batch in _iterate(loader)]
    collate: Callable[[Any], Any] = list if base.batch_sampler is not None else _as_batch_of_one
    if base is loader:
        with patch.dict(vars(base), collate_fn=collate):
            return [list(map(content_key, samples)) for samples in _iterate(loader)]
    # accelerate moves, joins and splits batches, which must therefore be tensors.
    with patch.dict(vars(base), collate_fn=partial(_collate_keys, collate, content_key)):
        return [batch.tolist() for batch in _iterate(loader)]


def _as_batch_of_one(sample: Any) -> list[Any]:
    return [sample]


def _collate_keys(
    as_list: Callable[[Any], Any], content_key: Callable[[Any], int], batch: Any
) -> Tensor:
    return torch.tensor(list(map(content_key, as_list(batch))), device="cpu")


def _split_into_samples(batch: Any) -> list[Any]:
    """Split a collated batch into its rows. Without a single row count, it is one sample."""
    row_counts = batches.row_counts(batch)
    if len(row_counts) != 1:
        return [batch]
    return [batches.copy_rows(batch, row, row + 1) for row in range(row_counts[0])]


def _content_key(previews: dict[int, str], sample: Any) -> int:
    """Hash a sample's content, whatever its dtypes and shapes, and note its start in `previews`."""
    values = (comparable(entry.value) for entry in state_entries(sample, ["value"], by_value=True))
    parts = [value if isinstance(value, str) else value.double().reshape(-1) for value in values]
    starts = (
        part if isinstance(part, str) else " ".join(f"{number:g}" for number in part[:4].tolist())
        for part in parts
    )
    # Each part is hashed alone, so that [1, 2], [3] is not taken for [1], [2, 3].
    key = key_of(list(map(key_of, parts)))
    previews[key] = f"({first_line('; '.join(starts), 40)})"
    return key


def _iterate(items: Any) -> Iterator[Any]:
    """Yield the items of an iterable or a map-style data set, and raise if they do not end."""
    if hasattr(items, "__len__") and not isinstance(items, Iterable):
        yield from (items[index] for index in range(len(items)))
        return
    iterator = iter(items)
    yield from islice(iterator, _MAX_STEPS)
    if list(islice(iterator, 1)):
        raise RuntimeError(f"the loader has not ended after {_MAX_STEPS} steps; pass a finite one")
