"""`assert_resumes` checks that a run which is saved, loaded and continued equals an unbroken one.

It compares the state after each step that follows the load. If that differs, further runs find out
why: a second uninterrupted run shows whether the training repeats at all, and a second resume shows
whether the random generators are all that the checkpoint lacks.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from pytest_ddp._common.arguments import require_count, require_function, require_tolerance
from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.text import abbreviate_list, name_ranks
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import wrappers
from pytest_ddp._state.state_entries import EntryKind, as_patterns
from pytest_ddp._state.store import TensorStore
from pytest_ddp.checks.checkpoints.runs import TrainingRuns
from pytest_ddp.checks.checkpoints.snapshots import (
    SnapshotComparer,
    SnapshotDifference,
    StateSnapshot,
    digest_of,
)
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.peers import Peers

_CHECK = "assert_resumes"
#: How a warning names this feature if it has to be turned off.
_FIXED_BUCKETS = "the freezing of DDP's buckets, without which a resumed run may round differently"
#: What to do about an entry of each kind that the load did not restore.
_REMEDIES: dict[EntryKind, str] = {
    "parameter": (
        "save the unwrapped model, and load with strict=True: with strict=False, keys that start "
        "with `module.` or `_orig_mod.` are skipped silently"
    ),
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
    __tracebackhide__ = True
    peers = Peers.of(_CHECK)
    for name, function in {"make": make, "step": step, "save": save, "load": load}.items():
        require_function(f"{_CHECK}: {name}", function)
    require_count(f"{_CHECK}: before", before)
    require_count(f"{_CHECK}: after", after)
    require_tolerance(f"{_CHECK}: rtol", rtol)
    with ExitStack() as stack:
        stack.callback(RandomState.now().restore)
        store, comparer = stack.enter_context(closing(TensorStore())), SnapshotComparer(rtol or 0.0)
        runs = TrainingRuns(
            peers, make, step, save, load, before, after, as_patterns(ignore), comparer, store
        )
        with notices.optional(_FIXED_BUCKETS):
            stack.enter_context(wrappers.fixed_buckets())
        path = stack.enter_context(_shared_folder(peers, folder))
        _compare_runs(runs, path, carry_rng=carry_rng)


class _RunDifference(NamedTuple):
    """The first pair of snapshots that differs on any rank."""

    #: The pair's position in the two sequences, from 0.
    position: int
    #: What differs, on each rank where anything does.
    by_rank: dict[int, list[SnapshotDifference]]

    @property
    def on_first_rank(self) -> list[SnapshotDifference]:
        return next(iter(self.by_rank.values()))

    def __str__(self) -> str:
        first = self.on_first_rank[0]
        ranks = [
            rank
            for rank, differences in self.by_rank.items()
            if any(one.label == first.label for one in differences)
        ]
        return f"on {name_ranks(ranks)} {first.label} {first.text}"


def _compare_runs(runs: TrainingRuns, path: Path, *, carry_rng: bool) -> None:
    """Fail if the resumed run differs from the uninterrupted one."""
    __tracebackhide__ = True
    start = RandomState.now()
    initial, expected = runs.run_uninterrupted(start)
    runs.comparer.exclude_constant_attributes(initial, expected.after_steps[-1])
    random_state_at_save = runs.run_and_save(start, path)
    resumed = runs.load_and_run(path, random_state_at_save if carry_rng else None)
    if not _first_difference(runs, resumed.after_steps, expected.after_steps):
        return

    _, repeated = runs.run_uninterrupted(start)
    for one, other in zip(repeated.snapshots, expected.snapshots, strict=True):
        runs.comparer.exclude_unrepeatable_attributes(one, other)
    difference = _first_difference(runs, resumed.after_steps, expected.after_steps)
    if not difference:
        return

    step = runs.before + difference.position + 1
    headline = f"at step {step}, after a resume from step {runs.before}, {difference}"
    if _first_difference(runs, repeated.snapshots, expected.snapshots):
        unfair = f"the comparison is not fair, so this shows no bug: {_NOT_REPEATABLE.text}"
        raise failure(unfair, _NOT_REPEATABLE, f"The difference: {headline}.")
    if not carry_rng:
        with_random_state = runs.load_and_run(path, random_state_at_save)
        if not _first_difference(runs, with_random_state.after_steps, expected.after_steps):
            raise failure(headline, _RANDOM_STATE_LOST)
    raise failure(headline, _explain_load(runs, resumed.at_checkpoint, expected.at_checkpoint))


def _first_difference(
    runs: TrainingRuns,
    actual: Sequence[StateSnapshot],
    expected: Sequence[StateSnapshot],
    *,
    positions: bool = False,
) -> _RunDifference | None:
    """Compare two runs snapshot by snapshot. All ranks get the same answer."""
    __tracebackhide__ = True
    pairs = zip(actual, expected, strict=True)
    gathered = runs.peers.gather(
        [runs.comparer.differences(*pair, positions=positions) for pair in pairs]
    )
    for position in range(len(actual)):
        if by_rank := {rank: own[position] for rank, own in gathered.items() if own[position]}:
            return _RunDifference(position, by_rank)
    return None


def _explain_load(runs: TrainingRuns, loaded: StateSnapshot, saved: StateSnapshot) -> LikelyCause:
    """Name what the load failed to restore."""
    __tracebackhide__ = True
    difference = _first_difference(runs, [loaded], [saved], positions=True)
    if difference is None:
        return _HIDDEN_STATE
    first, *others = difference.on_first_rank
    text = f"right after the load, {difference}"
    if others:
        text += f". Also: {abbreviate_list([one.label for one in others], limit=3)}"
    pairs = runs.peers.gather([digest_of(one.get(first.label)) for one in (loaded, saved)])
    wrongly_loaded, _ = pairs[min(difference.by_rank)]
    is_another_ranks = wrongly_loaded is not None and any(
        wrongly_loaded == one for _, one in pairs.values()
    )
    return LikelyCause(text, _PER_RANK_REMEDY if is_another_ranks else _REMEDIES[first.kind])


@contextmanager
def _shared_folder(peers: Peers, parent: str | PathLike[str] | None) -> Iterator[Path]:
    """Yield a temporary folder that the first rank makes in `parent`, and that all can see."""
    __tracebackhide__ = True
    with ExitStack() as stack:
        name = ""
        if peers.rank == peers.ranks[0]:
            folder = tempfile.TemporaryDirectory(
                prefix="ddp-resume-", dir=parent, ignore_cleanup_errors=True
            )
            name = stack.enter_context(folder)
        path = Path(peers.broadcast(name))
        is_visible = peers.gather(path.is_dir())
        if cannot_see := [rank for rank in peers.ranks if not is_visible[rank]]:
            raise ValueError(
                f"{_CHECK}: {name_ranks(cannot_see)} cannot see {path}; pass folder= on a file "
                "system that all ranks share, such as ddp_tmp_path"
            )
        yield path
