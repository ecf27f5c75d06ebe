"""Whether a run that is saved, loaded and continued equals one that was never interrupted."""

import random
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from pytest_ddp._common.arguments import require_count, require_function, require_tolerance
from pytest_ddp._common.random_state import RandomState
from pytest_ddp._common.text import abbreviate_list, first_line, name_ranks
from pytest_ddp._compat import notices
from pytest_ddp._compat.torch import replicas
from pytest_ddp.checks.support import tensors
from pytest_ddp.checks.support.failures import LikelyCause, failure
from pytest_ddp.checks.support.gaps import LargestGap, distance, rms
from pytest_ddp.checks.support.name_patterns import as_patterns, without_ignored
from pytest_ddp.checks.support.peers import Peers
from pytest_ddp.checks.support.state_entries import (
    EntryKind,
    StateEntry,
    comparable_copy,
    state_entries,
)

_CHECK = "assert_resumes"
_KINDS: list[EntryKind] = ["parameter", "buffer", "optimizer state", "optimizer setting"]
_KINDS += ["value", "attribute"]
_OPTIMIZER = (
    "save and load the optimizer too; with torch.distributed.checkpoint, use get_state_dict and "
    "set_state_dict, since a new optimizer has no state to load into"
)
_REMEDIES: dict[EntryKind, str] = {
    "parameter": "save the unwrapped model, and load strictly: `module.` and `_orig_mod.` "
    "prefixes make a lenient load match nothing",
    "buffer": "make the buffer persistent, and load strictly",
    "optimizer state": _OPTIMIZER,
    "optimizer setting": "load the optimizer, and do so after making its scheduler",
    "attribute": "put it into the checkpoint; if it need not be resumed, name it in ignore=",
    "value": "put it into the checkpoint, and load it on every rank",
}
_PER_RANK = (
    "give each rank's value a key or a file of its own; torch.distributed.checkpoint takes equal "
    "keys for replicas, and saves one"
)
_RANDOM = LikelyCause(
    "the steps draw random numbers, and the load does not restore this rank's generators",
    "save each rank's torch.get_rng_state(); or pass carry_rng=True, if an exact replay of "
    "dropout and shuffling is not the aim",
)
_HIDDEN = LikelyCause(
    "what the check can see was loaded, so the run depends on something else: a position in the "
    "data, accumulated gradients, a global, or a change that `save` makes",
    "put that into what `make` returns, and into the checkpoint",
)
_UNSTEADY = LikelyCause(
    "two uninterrupted runs differ as well",
    "let `make` build all state anew, and `step` depend on its arguments alone; for kernels that "
    "are not deterministic, pass rtol=",
)


class _Seen(NamedTuple):
    kind: EntryKind
    value: Tensor | str


Snapshot = dict[str, _Seen]


class _Gap(NamedTuple):
    label: str
    kind: EntryKind
    text: str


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
    require_function(f"{_CHECK}: make", make)
    require_function(f"{_CHECK}: step", step)
    require_function(f"{_CHECK}: save", save)
    require_function(f"{_CHECK}: load", load)
    require_count(f"{_CHECK}: before", before)
    require_count(f"{_CHECK}: after", after)
    require_tolerance(f"{_CHECK}: rtol", rtol)
    runs = _Runs(peers, make, step, save, load, before, after, as_patterns(ignore), rtol)
    with ExitStack() as stack:
        with notices.optional("the fixing of DDP's buckets, without which sums round differently"):
            stack.enter_context(replicas.fixed_buckets())
        runs.judge(stack.enter_context(_shared_folder(peers, folder)), carry_rng=carry_rng)


@dataclass(frozen=True)
class _Runs:
    peers: Peers
    make: Callable[[], Any]
    step: Callable[[Any, int], object]
    save: Callable[[Any, Path], object]
    load: Callable[[Any, Path], object]
    before: int
    after: int
    ignore: tuple[str, ...]
    rtol: float
    #: Attributes that training leaves alone, such as a start step, or that no two runs share.
    incidental: set[str] = field(default_factory=set)

    def judge(self, path: Path, *, carry_rng: bool) -> None:
        __tracebackhide__ = True
        start = RandomState.now()
        first, *wanted = self._uninterrupted(start)
        self.incidental.update(self._attributes(wanted[-1], first, equal=True))
        at_save = self._interrupt(start, path)
        got = self._resumed(path, at_save if carry_rng else None)
        if not self._first_gap(got[1:], wanted[1:]):
            return
        again = self._uninterrupted(start)[1:]
        for pair in zip(again, wanted, strict=True):
            self.incidental.update(self._attributes(*pair, equal=False))
        if not (found := self._first_gap(got[1:], wanted[1:])):
            return
        number, gaps = found
        lead = f"at step {self.before + number + 1}, after a resume from step {self.before}"
        headline = f"{lead}, {_sentence(gaps)}"
        if self._first_gap(again, wanted):
            unfair = "the comparison is not fair, so this shows no bug"
            raise failure(f"{unfair}: {_UNSTEADY.text}", _UNSTEADY, f"Seen {headline}.")
        if not carry_rng and not self._first_gap(self._resumed(path, at_save)[1:], wanted[1:]):
            raise failure(headline, _RANDOM)
        raise failure(headline, self._cause(got[0], wanted[0]))

    def _uninterrupted(self, start: RandomState) -> list[Snapshot]:
        """The state at the start, at the time of the save, and after each further step."""
        __tracebackhide__ = True
        first, state = self._begin(start)
        return [first, *self._continue(state)]

    def _attributes(self, one: Snapshot, other: Snapshot, *, equal: bool) -> list[str]:
        return [
            label
            for label, seen in one.items()
            if seen.kind == "attribute" and equal != bool(self._compare(seen, other.get(label)))
        ]

    def _interrupt(self, start: RandomState, path: Path) -> RandomState:
        __tracebackhide__ = True
        self.save(self._begin(start)[1], path)
        self.peers.gather(None)
        return RandomState.now()

    def _resumed(self, path: Path, generators: RandomState | None) -> list[Snapshot]:
        """As in a new process, whose new weights must not happen to be the old ones."""
        __tracebackhide__ = True
        seed = random.getrandbits(31) + 1
        for reseed in (random.seed, numpy.random.seed, torch.manual_seed):
            reseed(seed)
        state = self.make()
        if type(loaded := self.load(state, path)) is type(state):
            state = loaded
        if generators is not None:
            generators.restore()
        return self._continue(state)

    def _begin(self, start: RandomState) -> tuple[Snapshot, Any]:
        """How the state began, and the state at the time of the save."""
        __tracebackhide__ = True
        start.restore()
        state = self.make()
        first = self._snapshot(state)
        for number in range(self.before):
            self.step(state, number)
        changed = any(gap.kind != "attribute" for gap in self._gaps(self._snapshot(state), first))
        if not any(self.peers.gather(changed).values()):
            raise ValueError(
                f"{_CHECK}: {self.before} steps changed nothing in this {type(state).__name__}, so "
                "any load would pass; let `make` return the model and optimizer that `step` trains"
            )
        return first, state

    def _continue(self, state: Any) -> list[Snapshot]:
        """The state as it is, and after each further step."""
        __tracebackhide__ = True
        found = [self._snapshot(state)]
        for number in range(self.before, self.before + self.after):
            result = self.step(state, number)
            found.append(self._snapshot(state, result))
        return found

    def _snapshot(self, state: Any, result: object = None) -> Snapshot:
        leaves = state_entries(state, _KINDS)
        if isinstance(result, Tensor | float | dict | tuple):
            leaves += state_entries({"returned by the step": result}, ["value"])
        return {f.label: _Seen(f.kind, _read(f)) for f in without_ignored(leaves, self.ignore)}

    def _first_gap(
        self, got: list[Snapshot], wanted: list[Snapshot]
    ) -> tuple[int, dict[int, list[_Gap]]] | None:
        __tracebackhide__ = True
        gathered = self.peers.gather([self._gaps(*pair) for pair in zip(got, wanted, strict=True)])
        for number in range(len(got)):
            if gaps := {rank: own[number] for rank, own in gathered.items() if own[number]}:
                return number, gaps
        return None

    def _gaps(self, got: Snapshot, wanted: Snapshot) -> list[_Gap]:
        return [
            _Gap(label, seen.kind, text)
            for label, seen in (wanted | got).items()
            if label not in self.incidental and (seen.kind != "attribute" or label in wanted)
            if (text := self._compare(got.get(label), wanted.get(label)))
        ]

    def _compare(self, got: _Seen | None, wanted: _Seen | None) -> str:
        if got is None or wanted is None:
            return "is missing" if got is None else "is there only after the resume"
        one, other = got.value, wanted.value
        if not (isinstance(one, Tensor) and isinstance(other, Tensor) and one.shape == other.shape):
            shown = [
                tensors.dtype_and_shape(v) if isinstance(v, Tensor) else v for v in (one, other)
            ]
            return "is {}, not {}".format(*map(first_line, shown)) * (shown[0] != shown[1])
        allowed = self.rtol * rms(other.nan_to_num(0, 0, 0)) if self.rtol else 0
        if (distance(one, other) <= allowed).all():
            return ""
        return f"differs {LargestGap.between(one, other).describe('resumed', 'uninterrupted')}"

    def _cause(self, loaded: Snapshot, saved: Snapshot) -> LikelyCause:
        __tracebackhide__ = True
        found = self._first_gap([loaded], [saved])
        if found is None:
            return _HIDDEN
        gaps = found[1]
        own = next(iter(gaps.values()))
        cause = LikelyCause(f"right after the load, {_sentence(gaps)}", _REMEDIES[own[0].kind])
        if len(own) > 1:
            cause = replace(
                cause, text=f"{cause.text}. Also: {abbreviate_list([g.label for g in own[1:]], 3)}"
            )
        label = own[0].label
        pairs = self.peers.gather((loaded.get(label), saved.get(label)))
        is_anothers = any(not self._compare(pairs[min(gaps)][0], was) for _, was in pairs.values())
        return replace(cause, remedy=_PER_RANK) if is_anothers else cause


def _read(leaf: StateEntry) -> Tensor | str:
    return "a path" if isinstance(leaf.value, PathLike) else comparable_copy(leaf.value)


def _sentence(gaps: dict[int, list[_Gap]]) -> str:
    first = next(iter(gaps.values()))[0]
    ranks = [rank for rank, own in gaps.items() if any(gap.label == first.label for gap in own)]
    return f"on {name_ranks(ranks)} {first.label} {first.text}"


@contextmanager
def _shared_folder(peers: Peers, parent: str | PathLike[str] | None) -> Iterator[Path]:
    __tracebackhide__ = True
    with ExitStack() as stack:
        name = ""
        if peers.rank == peers.ranks[0]:
            made = tempfile.TemporaryDirectory(
                "", "ddp-resume-", parent, ignore_cleanup_errors=True
            )
            name = stack.enter_context(made)
        path = Path(peers.broadcast(name))
        if blind := [rank for rank, sees in peers.gather(path.is_dir()).items() if not sees]:
            raise ValueError(
                f"{_CHECK}: {name_ranks(blind)} cannot see {path}; pass folder= on a file system "
                "that all ranks share, such as ddp_tmp_path"
            )
        yield path
