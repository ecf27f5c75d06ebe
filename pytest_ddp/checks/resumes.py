"""`assert_resumes` checks that a run which is saved, loaded and continued equals an unbroken one.

It compares snapshots of the state after each step that follows the load. If they differ, further
runs find out why. A second uninterrupted run shows whether the training repeats at all. A second
resume, with the random generators restored, separates their loss from that of any other state.
"""

import gc
import random
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import require_count, require_function, require_tolerance
from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import wrappers
from pytest_ddp._state.compare import Tolerance, difference
from pytest_ddp._state.hashing import digest_tensor, digest_texts
from pytest_ddp._state.state_entries import (
    EntryKind,
    as_patterns,
    comparable,
    state_entries,
    without_ignored,
)
from pytest_ddp._state.store import StoredTensor, TensorStore
from pytest_ddp.checks.peers import Peers
from pytest_ddp.trace.finding import Finding, LikelyCause, raise_unless_accepted

__tracebackhide__ = True
_CHECK = "assert_resumes"
#: How a warning names this feature if it has to be turned off.
_FIXED_BUCKETS = "the freezing of DDP's buckets, without which a resumed run may round differently"
#: The kinds of entry that are compared, and what to do if the load did not restore one.
_REMEDIES: dict[EntryKind, str] = {
    "parameter": "save the unwrapped model, and load with strict=True: with strict=False, keys "
    "that start with `module.` or `_orig_mod.` are skipped silently",
    "buffer": "make the buffer persistent, and load with strict=True",
    "optimizer state": "save and load the optimizer too; with torch.distributed.checkpoint, use "
    "get_state_dict and set_state_dict, since a new optimizer has no state to load into",
    "optimizer setting": "load the optimizer, and do so after making its scheduler",
    "attribute": "put it into the checkpoint; if it need not be resumed, name it in ignore=",
    "position": "save each rank's loader.state_dict(), and load it before the loader is iterated",
    "value": "put it into the checkpoint, and load it on every rank",
}
_PER_RANK_REMEDY = (
    "give each rank's value a key or a file of its own; torch.distributed.checkpoint assumes that "
    "ranks with the same key hold the same value, and saves only one"
)
_RANDOM_STATE_LOST = LikelyCause(
    "the steps draw random numbers, and the load does not restore this rank's generators",
    "save each rank's torch.get_rng_state(); or pass carry_rng=True, if an exact replay of "
    "dropout and shuffling is not the aim",
)
_HIDDEN_STATE = LikelyCause(
    "all the state that the check can see was loaded, so the run depends on something else: a "
    "position in the data, accumulated gradients, a global, or a change that `save` makes",
    "add that state to what `make` returns, and to the checkpoint",
)
_NOT_REPEATABLE = LikelyCause(
    "two uninterrupted runs differ as well",
    "let `make` build all state anew, and `step` depend on its arguments alone; for kernels that "
    "are not deterministic, pass rtol=",
)


def assert_resumes(
    make: Callable[[], Any],
    step: Callable[[Any, int], object],
    save: Callable[[Any, Path], object],
    load: Callable[[Any, Path], object],
    *,
    before: int = 2,
    after: int = 2,
    carry_rng: bool = False,
    ignore: str | Iterable[str] = (),
    rtol: float = 0.0,
    folder: str | PathLike[str] | None = None,
) -> None:
    """Fail unless saving, loading and continuing gives what an uninterrupted run gives.

    Every rank must call it. `make()` returns new state: modules, optimizers, schedulers and
    values, in any container or object. `step(state, number)` trains; what it returns is compared
    too. After `before` steps comes `save(state, path)`, then `load(make(), path)`, which loads in
    place or returns the state, then `after` more steps. `path` is an empty folder that all ranks
    share, made in `folder`. With `carry_rng`, the check restores the random generators.
    """
    peers = Peers.of(_CHECK)
    for name, function in {"make": make, "step": step, "save": save, "load": load}.items():
        require_function(f"{_CHECK}: {name}", function)
    require_count(f"{_CHECK}: before", before)
    require_count(f"{_CHECK}: after", after)
    require_tolerance(f"{_CHECK}: rtol", rtol)
    with ExitStack() as stack:
        stack.callback(RandomState.now().restore)
        store = stack.enter_context(closing(TensorStore()))
        with notices.optional(_FIXED_BUCKETS):
            stack.enter_context(wrappers.fixed_buckets())
        path = stack.enter_context(_shared_folder(peers, folder))
        runs = _Runs(
            peers, make, step, save, load, before, after, as_patterns(ignore), rtol, store, path
        )
        if evidence := runs.investigate(carry_rng=carry_rng):
            raise_unless_accepted(judge(evidence))


class Change(NamedTuple):
    """An entry that is not the same in two runs."""

    label: str
    kind: EntryKind
    #: What follows the label in a sentence. It is about the first of the ranks.
    text: str
    ranks: list[int]

    def __str__(self) -> str:
        return f"on {name_ranks(self.ranks)} {self.label} {self.text}"


class Divergence(NamedTuple):
    """The first step after which two runs differ on any rank."""

    step: int
    changes: list[Change]


@dataclass
class ResumeEvidence:
    """What is known of a resume that differs from the uninterrupted run."""

    #: The step after which the checkpoint was saved.
    saved_at: int
    resumed: Divergence
    #: Whether two uninterrupted runs agree. If not, there is no further evidence.
    is_repeatable: bool = True
    #: Whether restoring the random generators after the load changes what the steps do.
    lost_random_state: bool = False
    #: How a resume differs even with the generators restored, if it does.
    with_random_state: Divergence | None = None
    #: What differs right after the load, and the labels of those that got another rank's value.
    after_load: Sequence[Change] = ()
    from_another_rank: Collection[str] = ()


def judge(evidence: ResumeEvidence) -> Iterator[Finding]:
    """Yield a finding for each kind of state that the load lost, and for the random generators."""

    def headline(found: Divergence) -> str:
        moment = f"at step {found.step}, after a resume from step {evidence.saved_at}"
        return f"{moment}, {found.changes[0]}"

    if not evidence.is_repeatable:
        message = f"the comparison is not fair, so this shows no bug: {_NOT_REPEATABLE.text}"
        details = f"The difference: {headline(evidence.resumed)}."
        yield _NOT_REPEATABLE.finding("unfair-comparison", message, details)
        return
    if found := evidence.with_random_state:
        for number, cause in enumerate(list(_explain_load(evidence, found)) or [_HIDDEN_STATE]):
            message = "the load has lost other state too" if number else headline(found)
            yield cause.finding("state-not-restored", message, step=found.step)
    if evidence.lost_random_state or not found:
        message = "the load has lost the random state" if found else headline(evidence.resumed)
        yield _RANDOM_STATE_LOST.finding("random-state-not-restored", message)


def _explain_load(evidence: ResumeEvidence, divergence: Divergence) -> Iterator[LikelyCause]:
    """Name what the load failed to restore, a kind of entry at a time.

    An entry that is equal again after the steps may be harmless, like a buffer that DDP broadcasts.
    So it is no cause of its own, unless there is no other.
    """
    lasting = {change.label for change in divergence.changes}
    lost = sorted(evidence.after_load, key=lambda change: change.label not in lasting)
    by_kind: dict[EntryKind, list[Change]] = {}
    for change in lost:
        by_kind.setdefault((change if change.label in lasting else lost[0]).kind, []).append(change)
    for kind, (first, *others) in by_kind.items():
        text = f"right after the load, {first}"
        if others:
            text += f". Also: {abbreviate_list([other.label for other in others], limit=3)}"
        is_mixed_up = first.label in evidence.from_another_rank
        yield LikelyCause(text, _PER_RANK_REMEDY if is_mixed_up else _REMEDIES[kind])


class _Copy(NamedTuple):
    """The value that one state entry had at some moment."""

    kind: EntryKind
    value: StoredTensor | str


#: A copy of each entry of the training state, by label. A run gives a list of them: one from the
#: point of the checkpoint, and one after each further step.
_Snapshot = dict[str, _Copy]


@dataclass
class _Runs:
    """Runs the user's training, and compares the runs. Every rank must call each method."""

    peers: Peers
    make: Callable[[], Any]
    step: Callable[[Any, int], object]
    save: Callable[[Any, Path], object]
    load: Callable[[Any, Path], object]
    before: int
    after: int
    ignore: tuple[str, ...]
    rtol: float
    store: TensorStore
    folder: Path
    start: RandomState = field(default_factory=RandomState.now)
    #: The labels of attributes that have proved not to be training state. One counts only if
    #: training changes it, unlike a start step, and two runs agree on it, unlike a timer.
    not_state: set[str] = field(default_factory=set)
    #: The name of the class that `make` returns, for messages.
    _state_type: str = ""

    def investigate(self, *, carry_rng: bool) -> ResumeEvidence | None:
        """Return None if a resume equals the uninterrupted run, and otherwise find out why not."""
        initial, *expected = self._run_uninterrupted()
        if all(change.kind == "attribute" for change in self._changes(expected[0], initial)):
            cautions.cannot_compare(
                f"{_CHECK}: {self.before} steps changed nothing in this {self._state_type}, so "
                "any load would pass; let `make` return the model and optimizer that `step` trains"
            )
        self._exclude_attributes(expected[-1], initial, if_equal=True)
        self.save(self._train_to_checkpoint()[1], self.folder)
        self.peers.barrier()
        at_save, seed = RandomState.now(), random.getrandbits(31) + 1
        resumed = self._resume(seed, at_save if carry_rng else None)
        if not self._divergence(resumed, expected):
            return None
        _, *repeated = self._run_uninterrupted()
        for pair in zip(repeated, expected, strict=True):
            self._exclude_attributes(*pair, if_equal=False)
        if not (divergence := self._divergence(resumed, expected)):
            return None
        if self._divergence(repeated, expected, since=0):
            return ResumeEvidence(self.before, divergence, is_repeatable=False)
        carried = resumed if carry_rng else self._resume(seed, at_save)
        after_load = self._changes(carried[0], expected[0])
        return ResumeEvidence(
            self.before,
            divergence,
            lost_random_state=self._divergence(resumed, carried) is not None,
            with_random_state=self._divergence(carried, expected),
            after_load=after_load,
            from_another_rank=self._from_another_rank(after_load, carried[0], expected[0]),
        )

    def _new_state(self) -> Any:
        if self.store.is_large:
            gc.collect()  # The last run's model, if its wrapper has a cycle of references.
        state = self.make()
        self._state_type = type(state).__name__
        return state

    def _train_to_checkpoint(self) -> tuple[_Snapshot, Any]:
        """Make state and take the first steps. Return a snapshot from before, and the state."""
        self.start.restore()
        state = self._new_state()
        initial = self._snapshot(state)
        for number in range(self.before):
            self.step(state, number)
        return initial, state

    def _train_from_checkpoint(self, state: Any) -> list[_Snapshot]:
        snapshots = [self._snapshot(state)]
        for number in range(self.before, self.before + self.after):
            snapshots.append(self._snapshot(state, self.step(state, number)))
        return snapshots

    def _run_uninterrupted(self) -> list[_Snapshot]:
        """Take all steps without a save. The first snapshot is of the initial state."""
        initial, state = self._train_to_checkpoint()
        return [initial, *self._train_from_checkpoint(state)]

    def _resume(self, seed: int, random_state: RandomState | None) -> list[_Snapshot]:
        """Load into new state, restore `random_state` if it is given, and take the last steps."""
        # As in a new process, the new weights must not happen to be the old ones.
        random.seed(seed)
        numpy.random.seed(seed)
        torch.manual_seed(seed)
        state = self._new_state()
        loaded = self.load(state, self.folder)
        # A `load` that works in place may return anything, such as load_state_dict's result.
        if type(loaded) is type(state):
            state = loaded
        if random_state is not None:
            random_state.restore()
        return self._train_from_checkpoint(state)

    def _snapshot(self, state: Any, step_result: object = None) -> _Snapshot:
        """Copy the entries of `state`, and any tensors and floats that the last step returned."""
        entries = state_entries(state, _REMEDIES)
        if isinstance(step_result, Tensor | float | dict | tuple):
            entries += state_entries({"returned by the step": step_result}, ["value"])
        snapshot = {}
        for entry in without_ignored(entries, self.ignore):
            # All paths count as equal, since each run may have its own.
            value = "a path" if isinstance(entry.value, PathLike) else comparable(entry.value)
            kept = value if isinstance(value, str) else self.store.add(value)
            snapshot[entry.label] = _Copy(entry.kind, kept)
        return snapshot

    def _describe(self, label: str, actual: _Snapshot, expected: _Snapshot) -> str:
        """Say how the resumed run's entry differs from the uninterrupted run's, or return ""."""
        if label not in actual or label not in expected:
            return "is missing" if label in expected else "is there only after the resume"
        tolerance = Tolerance(self.rtol or 0.0, of_each_element=True)
        values = actual[label].value, expected[label].value
        return difference(*values, tolerance, ("resumed", "uninterrupted"))

    def _exclude_attributes(self, one: _Snapshot, other: _Snapshot, *, if_equal: bool) -> None:
        """Stop comparing the attributes that are equal in the snapshots, or those that are not."""
        for label, (kind, _) in one.items():
            if kind == "attribute" and (self._describe(label, one, other) == "") == if_equal:
                self.not_state.add(label)

    def _changes(self, actual: _Snapshot, expected: _Snapshot) -> list[Change]:
        """List the entries that differ on any rank. A new attribute does not count."""
        own = [
            (label, kind, text)
            for label, (kind, _) in (expected | actual).items()
            if label not in self.not_state and (kind != "attribute" or label in expected)
            if (text := self._describe(label, actual, expected))
        ]
        changes: dict[str, Change] = {}
        for rank, found in self.peers.gather(own).items():
            for label, kind, text in found:
                changes.setdefault(label, Change(label, kind, text, [])).ranks.append(rank)
        return list(changes.values())

    def _divergence(
        self, actual: list[_Snapshot], expected: list[_Snapshot], since: int = 1
    ) -> Divergence | None:
        """Compare two runs step by step, but not their loaders' positions.

        A run may find its place in the data by other means.
        """
        for index in range(since, len(expected)):
            changes = self._changes(actual[index], expected[index])
            if changes := [change for change in changes if change.kind != "position"]:
                return Divergence(self.before + index, changes)
        return None

    def _from_another_rank(
        self, changes: list[Change], loaded: _Snapshot, saved: _Snapshot
    ) -> set[str]:
        """Return the labels under which a rank has loaded the value that another rank had."""
        labels = [change.label for change in changes]
        got, had = (self.peers.gather(_digests(state, labels)) for state in (loaded, saved))
        all_saved = {pair for digests in had.values() for pair in digests.items()}
        return {c.label for c in changes if (c.label, got[c.ranks[0]].get(c.label)) in all_saved}


def _digests(snapshot: _Snapshot, labels: Iterable[str]) -> dict[str, str]:
    values = {label: snapshot[label].value for label in labels if label in snapshot}
    return {
        label: value if isinstance(value, str) else digest_texts(map(digest_tensor, value.chunks()))
        for label, value in values.items()
    }


@contextmanager
def _shared_folder(peers: Peers, parent: str | PathLike[str] | None) -> Iterator[Path]:
    """Yield a temporary folder that the first rank makes in `parent`, and that all can see."""
    with ExitStack() as stack:
        name = ""
        if peers.rank == peers.ranks[0]:
            folder = tempfile.TemporaryDirectory(
                "", "ddp-resume-", parent, ignore_cleanup_errors=True
            )
            name = stack.enter_context(folder)
        path = Path(peers.broadcast(name))
        if cannot_see := [rank for rank, sees in peers.gather(path.is_dir()).items() if not sees]:
            raise ValueError(
                f"{_CHECK}: {name_ranks(cannot_see)} cannot see {path}; pass folder= on a file "
                "system that all ranks share, such as ddp_tmp_path"
            )
        yield path
