"""Following what each loader yields, with the indices, the worker and the generators behind it.

A worker writes a note on each batch to a file that it inherits, and the rank finds the note by the
batch's hash. So the batches themselves pass unchanged. A worker that is not forked leaves no notes.
"""

import itertools
import json
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset, get_worker_info

from pytest_ddp._common.unpatched import os
from pytest_ddp._compat.torch import loaders
from pytest_ddp.checks.loops import datasets, keys
from pytest_ddp.checks.loops.forwards import ForwardWatcher
from pytest_ddp.checks.loops.record import Augmentation, Epoch, Samples
from pytest_ddp.trace.journal import now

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
        trained, record = [one for one in self.batches if one.is_trained], self.record
        if not trained or (len(trained) == 1 and not self.is_linked and self.length != 1):
            return None
        is_whole = self.has_ended or len(self.batches) == self.length
        record.is_finished = is_whole and self.sample_count < MOST_SAMPLES
        laps = [batch for batch, _ in itertools.groupby(self.trained_order)]
        record.is_replayed = len(trained) > 1 and laps[: 2 * len(trained)] == 2 * trained
        record.samples.are_varied = all(one.samples.are_varied for one in trained)
        for batch in trained:
            note, count = batch.note, len(batch.samples.keys)
            record.samples.keys += batch.samples.keys
            record.indices += note.indices if note else []
            record.workers += [note.worker if note else None] * count
            if note:
                used = note.generators.items()
                record.augmentations += [Augmentation(note.worker, *one) for one in used]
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

    def begin_epoch(self, iterator: Any, loader: Any) -> None:
        has_batches = getattr(loader, "batch_sampler", None) is not None
        self._begin(
            iterator, loader.dataset, loader.batch_sampler if has_batches else loader.sampler
        )

    def next_batch(self, iterator: Any, take: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        own = (one for one in reversed(self.epochs) if one.iterator() is iterator)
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
        fetches, dataset = self._fetches.get(fetcher), fetcher.dataset
        if fetches is None or self._notes.closed or fetches.sample_count >= MOST_SAMPLES:
            return read()
        is_stream = isinstance(dataset, IterableDataset)
        # A stream may draw alike on all ranks by design, to shuffle before it takes its share.
        if fetches.generators is None or fetches.count == _WATCHED_FETCHES:
            is_watched = not is_stream and not fetches.count
            fetches.generators = datasets.generators_for(dataset) if is_watched else {}
        before = {name: state() for name, state in fetches.generators.items()}
        batch = read()
        after = {name: state() for name, state in fetches.generators.items()}
        used = {name: f"{before[name]} {new}" for name, new in after.items() if new != before[name]}
        columns, worker = keys.readable_columns(batch), get_worker_info()
        fetches.count += 1
        fetches.sample_count += len(columns[0]) if columns else 1
        own = [] if is_stream else datasets.whole_indices(dataset, indices)
        key = keys.key_of(*map(keys.key_of, columns))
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
        self.epochs = [one for one in self.epochs if one not in idle[:-_IDLE_EPOCHS]]
        length = None
        with suppress(TypeError, NotImplementedError):
            length = len(sampler)
        record = datasets.describe_epoch(dataset, sampler)
        record.number = next(self._numbers)
        self.epochs.append(OpenEpoch(record, id(dataset), weakref.ref(iterator), length))
        return self.epochs[-1]

    def _add(self, epoch: OpenEpoch, loaded: Any) -> None:
        self._read_notes()
        columns = keys.readable_columns(loaded)
        column_keys = list(map(keys.key_of, columns))
        waiting = epoch.notes.pop(key := keys.key_of(*column_keys), deque())
        note = waiting.popleft() if waiting else None
        if waiting:
            epoch.notes[key] = waiting
        samples = keys.samples_in(columns, len(note.indices) or None if note else None)
        shapes = [list(one.shape) for one in columns if hasattr(one, "shape")]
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
