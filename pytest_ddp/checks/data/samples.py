"""Finding out which samples the ranks read in one epoch, and which the data set has.

Each sample gets a *key* that is the same on all ranks. In a map-style data set the key is the
sample's index, which also works for equal samples and for augmented ones. Otherwise it is a digest
of the sample's content.
"""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.data import Subset

from pytest_ddp._common import cautions
from pytest_ddp._common.text import first_line
from pytest_ddp._state.hashing import digest_tensor, digest_texts
from pytest_ddp._state.loader_state import preserved
from pytest_ddp._state.state_entries import comparable, state_entries
from pytest_ddp.checks.data.loaders import iterate_with_limit, read_indices, read_keys, whole_stream
from pytest_ddp.checks.single_rank_world import single_rank_world
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.peers import Peers

#: How many samples are loaded to compare the data set's order between the ranks.
_MAX_COMPARED = 2000
#: This many samples at other indices show another order. Fewer may be small random numbers that
#: are equal by chance.
_ENOUGH_MOVED = 10
ORDERED_DIFFERENTLY = LikelyCause(
    "the ranks shuffle, split or list the data differently before each takes its shard",
    "sort any list of files, and give samplers and random splits the same seed on all ranks",
)


@dataclass(frozen=True)
class EpochSamples:
    """The keys of the samples that all ranks read in one epoch."""

    #: By rank, the samples of each step.
    steps: dict[int, list[list[Hashable]]]
    #: The samples of the whole data set, or None if they cannot be found out.
    dataset: list[Hashable] | None
    #: For each key that is a digest, the start of the sample's content, to show in messages.
    previews: dict[Hashable, str] = field(default_factory=dict)

    def read_by(self, rank: int) -> list[Hashable]:
        return [sample for step in self.steps[rank] for sample in step]

    def read_by_all(self) -> list[Hashable]:
        return [sample for rank in self.steps for sample in self.read_by(rank)]


def read_epoch(peers: Peers, loader: Any, dataset: Iterable[Any] | None) -> EpochSamples:
    """Run every rank's loader to its end. `dataset` is the whole data set, if the user gave it."""
    __tracebackhide__ = True
    indices = read_indices(loader) if dataset is None else None
    if all(peers.gather(indices is not None).values()):
        assert indices is not None
        return _keyed_by_index(peers, loader.dataset, indices)
    return _keyed_by_content(peers, loader, dataset)


def _keyed_by_index(peers: Peers, dataset: Any, steps: list[list[int]]) -> EpochSamples:
    """Gather the ranks' indices, as indices into the outermost data set that they all have.

    A `Subset` that differs by rank is a shard, so its indices are translated to its parent's.
    """
    while isinstance(dataset, Subset):
        if _is_same_on_all_ranks(peers, list(map(int, dataset.indices))):
            break
        steps = [[int(dataset.indices[index]) for index in step] for step in steps]
        dataset = dataset.dataset
    _require_same_order(peers, dataset)
    own_steps: list[list[Any]] = steps
    steps_by_rank = peers.gather(own_steps)
    size = max(peers.gather(len(dataset)).values())
    return EpochSamples(steps_by_rank, list(range(size)))


def _require_same_order(peers: Peers, dataset: Any) -> None:
    """Fail if the same samples have other indices on another rank.

    The samples themselves may differ from rank to rank, as random data does.
    """
    __tracebackhide__ = True
    keys = [_key_and_preview(dataset[i])[0] for i in range(min(len(dataset), _MAX_COMPARED))]
    counts = Counter(keys)
    indices = peers.gather({key: index for index, key in enumerate(keys) if counts[key] == 1})
    first_rank = peers.ranks[0]
    first = indices[first_rank]
    for rank, other in indices.items():
        moved = [key for key in first if key in other and other[key] != first[key]]
        if len(moved) >= max(2, min(_ENOUGH_MOVED, len(first) // 3)):
            raise failure(
                f"the ranks' data sets differ: one sample has index {first[moved[0]]} on rank "
                f"{first_rank} and {other[moved[0]]} on rank {rank}",
                ORDERED_DIFFERENTLY,
            )


def _keyed_by_content(peers: Peers, loader: Any, dataset: Iterable[Any] | None) -> EpochSamples:
    """Gather the digests of the samples that the ranks read."""
    __tracebackhide__ = True
    previews: dict[Hashable, str] = {}

    key_of = partial(_noting_preview, previews)

    def keys_of(samples: Iterable[Any]) -> list[Hashable]:
        with preserved(samples):
            return list(map(key_of, iterate_with_limit(samples)))

    # The whole comes first, and leaves no trace, so that a stream with a state gives both alike.
    whole, stream = None, whole_stream(loader)
    if dataset is not None:
        whole = peers.broadcast(keys_of(dataset))
    elif stream is not None:
        # A stream that shards itself by rank yields all its samples when there is only one rank.
        with single_rank_world():
            unsharded = keys_of(stream)
        if _is_same_on_all_ranks(peers, sorted(map(str, unsharded))) and unsharded:
            whole = unsharded
    own_steps: list[list[Any]] = read_keys(loader, key_of)
    steps = peers.gather(own_steps)
    if whole is None:
        cautions.issue(
            "assert_partitions cannot see the whole data set, so it finds repeats but no gaps; "
            "pass the whole data set as dataset="
        )
    for other_previews in peers.gather(previews).values():
        previews.update(other_previews)
    # A worker process keeps the previews that it has noted.
    unknown = {key for own in steps.values() for step in own for key in step} - previews.keys()
    return EpochSamples(steps, whole, previews | dict.fromkeys(unknown, "a sample"))


def _noting_preview(previews: dict[Hashable, str], sample: Any) -> int:
    key, preview = _key_and_preview(sample)
    previews[key] = preview
    return key


def _key_and_preview(sample: Any) -> tuple[int, str]:
    """Return a digest of the sample's content, whatever its dtypes and shapes, and its start."""
    digests, previews = [], []
    for entry in state_entries(sample, ["value"], by_value=True):
        value = comparable(entry.value)
        if isinstance(value, Tensor):
            flat = value.double().reshape(-1)
            digests.append(digest_tensor(flat))
            previews.append(" ".join(f"{number:g}" for number in flat[:4].tolist()))
        else:
            digests.append(value)
            previews.append(value)
    key = int(digest_texts(digests), 16) >> 1  # It fits a tensor of int64.
    return key, f"({first_line('; '.join(previews), 40)})"


def _is_same_on_all_ranks(peers: Peers, value: object) -> bool:
    return all(other == value for other in peers.gather(value).values())
