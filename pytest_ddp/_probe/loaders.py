"""Following what each loader yields, with the indices, the worker and the generators behind it.

A worker writes a note on each batch to a file that it inherits, and the rank finds the note by the
batch's hash. So the batches themselves pass unchanged. A worker that is not forked leaves no notes.
"""

import itertools
import json
import random
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import IterableDataset, get_worker_info

from pytest_ddp._common.stacks import users_place
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import loaders
from pytest_ddp._probe.forwards import Forward, ForwardWatcher
from pytest_ddp._state import hashing
from pytest_ddp._state.hashing import key_of
from pytest_ddp.trace.journal import now
from pytest_ddp.trace.records import Augmentation, Epoch, Samples

#: The most samples that are followed in one epoch.
MOST_SAMPLES = 20_000
#: For how many of a worker's batches the generators are read.
_WATCHED_FETCHES = 8
#: How many epochs that nothing was trained on are kept, since their batches may yet be.
_IDLE_EPOCHS = 4


class _Note(NamedTuple):
    """What only the process that read a batch can know of it."""

    dataset: int
    #: When its epoch began in that process.
    began: int
    batch: int
    worker: int | None
    indices: list[int]
    #: For each generator that was used, a digest of its states before and after.
    generators: dict[str, str]


@dataclass(eq=False)
class LoadedBatch:
    """One batch that a loader has yielded."""

    epoch: "OpenEpoch"
    samples: Samples
    shapes: list[list[int]]
    note: _Note | None
    is_trained: bool = False


@dataclass(eq=False)
class OpenEpoch:
    """An epoch, with all of its batches so far."""

    record: Epoch
    dataset: int
    #: Returns its iterator, or None once that is gone.
    iterator: Callable[[], Any]
    #: The number of its batches, if the loader knows that.
    length: int | None
    began: int = field(default_factory=now)
    batches: list[LoadedBatch] = field(default_factory=list)
    #: The batches by the hash of each of their columns.
    by_column: dict[int, list[LoadedBatch]] = field(default_factory=dict)
    notes: defaultdict[int, deque[_Note]] = field(default_factory=lambda: defaultdict(deque))
    sample_count: int = 0
    has_ended: bool = False
    #: A model was seen to take one of its very columns.
    is_linked: bool = False
    #: A backward pass has followed from one of its batches.
    was_taken: bool = False
    #: The batches that its model has trained on, in that order, for the first few laps.
    trained_order: list[LoadedBatch] = field(default_factory=list)

    @property
    def is_open(self) -> bool:
        return not self.has_ended and self.iterator() is not None

    def finish(self) -> Epoch | None:
        """Return the record, unless too little shows that the epoch was trained on."""
        trained, record = [batch for batch in self.batches if batch.is_trained], self.record
        if not trained or (len(trained) == 1 and not self.is_linked and self.length != 1):
            return None
        is_whole = self.has_ended or len(self.batches) == self.length
        record.is_finished = is_whole and self.sample_count < MOST_SAMPLES
        laps = [batch for batch, _ in itertools.groupby(self.trained_order)]
        record.is_replayed = len(trained) > 1 and laps[: 2 * len(trained)] == 2 * trained
        record.samples.are_varied = all(batch.samples.are_varied for batch in trained)
        for batch in trained:
            note, count = batch.note, len(batch.samples.keys)
            record.samples.keys += batch.samples.keys
            record.indices += note.indices if note else []
            record.workers += [note.worker if note else None] * count
            if note:
                used = note.generators.items()
                record.augmentations += [Augmentation(note.worker, *states) for states in used]
        return record


@dataclass
class _Fetches:
    """One epoch, as the process that reads its samples sees it."""

    began: int = field(default_factory=now)
    count: int = 0
    sample_count: int = 0
    generators: dict[str, Callable[[], int]] | None = None


class LoaderWatcher:
    """A `LoaderListener` that keeps the epochs."""

    def __init__(self, forwards: ForwardWatcher) -> None:
        self._forwards, self._pid = forwards, os.getpid()
        self.epochs: list[OpenEpoch] = []
        #: The newest batch of each epoch that has yielded one since the last backward pass.
        self.newest: dict[OpenEpoch, LoadedBatch] = {}
        self._fetches: weakref.WeakKeyDictionary[Any, _Fetches] = weakref.WeakKeyDictionary()
        self._notes = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._read_to, self._numbers = 0, itertools.count(1)

    def close(self) -> None:
        self._notes.close()

    def sources_of(self, forward: Forward) -> list[tuple[LoadedBatch, bool]]:
        """Find the batch that is the model's input, or else those that it was likely made from."""
        for epoch in reversed(self.epochs):
            equal = epoch.by_column.get(forward.input_keys[0], []) if forward.input_keys else []
            if equal:
                waiting = (batch for batch in equal if not batch.is_trained)
                return [(next(waiting, equal[-1]), True)]
        return [(batch, False) for batch in self.newest.values() if batch.epoch.is_open]

    def begin_epoch(self, iterator: Any, loader: Any) -> None:
        has_batches = getattr(loader, "batch_sampler", None) is not None
        self._begin(
            iterator, loader.dataset, loader.batch_sampler if has_batches else loader.sampler
        )

    def next_batch(self, iterator: Any, take: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        own = (epoch for epoch in reversed(self.epochs) if epoch.iterator() is iterator)
        epoch = next(own, None) or self._begin(iterator, *loaders.dataset_and_sampler(iterator))
        self._forwards.loaders_at_work += 1
        try:
            batch = take()
        except StopIteration:
            if epoch is not None:
                epoch.has_ended = True
            raise
        finally:
            self._forwards.loaders_at_work -= 1
        if epoch is not None and epoch.sample_count < MOST_SAMPLES:
            self._forwards.guarded(self._add)(epoch, batch)
        return batch

    def make_fetcher(self, fetcher: Any) -> None:
        if self._forwards.wants_samples():
            self._fetches[fetcher] = _Fetches()

    def fetch(self, fetcher: Any, indices: Any, read: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        fetches, dataset = self._fetches.get(fetcher), loaders.dataset_of(fetcher)
        if fetches is None or self._notes.closed or fetches.sample_count >= MOST_SAMPLES:
            return read()
        is_stream = isinstance(dataset, IterableDataset)
        # A stream may draw alike on all ranks by design, to shuffle before it takes its share.
        if fetches.generators is None or fetches.count == _WATCHED_FETCHES:
            is_watched = not is_stream and not fetches.count
            found = generators_in(dataset) if is_watched else {}
            fetches.generators = {name: _state_reader(each) for name, each in found.items()}
        before = {name: state() for name, state in fetches.generators.items()}
        batch = read()
        after = {name: state() for name, state in fetches.generators.items()}
        used = {name: f"{before[name]} {new}" for name, new in after.items() if new != before[name]}
        columns, worker = hashing.readable_columns(batch), get_worker_info()
        fetches.count += 1
        fetches.sample_count += len(columns[0]) if columns else 1
        own = [] if is_stream else whole_indices(dataset, indices)
        key = hashing.key_of(*map(hashing.key_of, columns))
        note = _Note(id(dataset), fetches.began, key, worker.id if worker else None, own, used)
        self._notes.write(json.dumps(note).encode() + b"\n")
        return batch

    def _begin(self, iterator: Any, dataset: Any, sampler: Any) -> OpenEpoch | None:
        if os.getpid() != self._pid or not self._forwards.wants_samples():
            return None
        for epoch in self.epochs:
            if epoch.iterator() is iterator:  # Persistent workers keep their iterator.
                epoch.iterator = lambda: None
        idle = [e for e in self.epochs if not (e.is_open or e.was_taken)]
        self.epochs = [epoch for epoch in self.epochs if epoch not in idle[:-_IDLE_EPOCHS]]
        length = None
        with suppress(TypeError, NotImplementedError):
            length = len(sampler)
        record = describe_epoch(dataset, sampler)
        record.number = next(self._numbers)
        self.epochs.append(OpenEpoch(record, id(dataset), weakref.ref(iterator), length))
        return self.epochs[-1]

    def _add(self, epoch: OpenEpoch, loaded: Any) -> None:
        self._read_notes()
        columns = hashing.readable_columns(loaded)
        column_keys = list(map(hashing.key_of, columns))
        waiting = epoch.notes.pop(key := hashing.key_of(*column_keys), deque())
        note = waiting.popleft() if waiting else None
        if waiting:
            epoch.notes[key] = waiting
        samples = hashing.samples_in(columns, len(note.indices) or None if note else None)
        shapes = [list(column.shape) for column in columns if hasattr(column, "shape")]
        batch = self.newest[epoch] = LoadedBatch(epoch, samples, shapes, note)
        epoch.batches.append(batch)
        epoch.sample_count += max(1, len(samples.keys))
        for column_key in column_keys:
            epoch.by_column.setdefault(column_key, []).append(batch)

    def _read_notes(self) -> None:
        """Give each new note to the latest epoch of its data set that had begun before its own."""
        size = os.fstat(self._notes.fileno()).st_size
        lines = os.pread(self._notes.fileno(), size - self._read_to, self._read_to).split(b"\n")
        for line in lines[:-1]:
            self._read_to += len(line) + 1
            note = _Note(*json.loads(line))
            fitting = [e for e in self.epochs if e.dataset == note.dataset and e.began < note.began]
            if fitting:
                fitting[-1].notes[note.batch].append(note)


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
        epoch.settings = {name: value for name, value in values.items() if isinstance(value, int)}
    is_known = type(sampler) in _NEVER_REPEATING
    epoch.never_repeats = is_known and not getattr(sampler, "replacement", False)
    epoch.shuffles, epoch.pads_to = _shuffles(sampler), 1 if is_known else batch_size
    whole = _without_subsets(dataset)
    epoch.size, epoch.dataset = len(whole) if isinstance(whole, Sized) else 0, _fingerprint(whole)
    return epoch


def whole_indices(dataset: Any, indices: Any) -> list[int]:
    """Translate indices to those of the data set below any `Subset`, if they are numbers."""
    try:
        found = (
            [int(index) for index in indices] if isinstance(indices, Iterable) else [int(indices)]
        )
        while isinstance(dataset, data.Subset):
            found, dataset = [int(dataset.indices[index]) for index in found], dataset.dataset
    except (LookupError, RuntimeError, TypeError, ValueError):
        return []
    return found


def generators_in(dataset: Any) -> dict[str, Any]:
    """Return, by its name, each generator which the data set may use."""
    found: dict[str, Any] = {
        "torch's global generator": torch.default_generator,
        "NumPy's global generator": numpy.random,
        "Python's global generator": random,
    }
    held = _held_by(dataset, "dataset", _DEPTH)
    return found | {name: value for name, value in held if isinstance(value, _GENERATORS)}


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
