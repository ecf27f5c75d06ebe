"""`assert_in_sync` checks that the ranks hold the same model, optimizer or tensors right now.

The ranks first exchange only a hash of each entry. A tensor itself is sent only once its hashes
differ, a chunk at a time, so comparing equal replicas costs little however large they are. `judge`
then turns the differences into findings.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from pytest_ddp._common import cautions
from pytest_ddp._common.arguments import require_tolerance
from pytest_ddp._common.text import abbreviate_list, first_line, group_ranks, name_ranks
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._rules.replicas import SAME_SETTINGS
from pytest_ddp._rules.unreduced import explain_unreduced
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import Gap, is_close
from pytest_ddp._state.hashing import digest_tensor, digest_texts
from pytest_ddp._state.object_contents import Unreadable
from pytest_ddp._state.state_entries import (
    NO_DATA,
    EntryKind,
    StateEntry,
    comparable,
    state_entries,
    without_ignored,
)
from pytest_ddp.checks.peers import Peers, nothing_compared
from pytest_ddp.trace.finding import Finding, LikelyCause, raise_unless_accepted

__tracebackhide__ = True
_CHECK = "assert_in_sync"
#: The outlines of an entry that a rank does not have, and of one whose value is None.
_ABSENT, _NONE = "absent", "None"
#: How closely a ratio must fit the world size: enough for bfloat16's rounding, and no more.
_FACTOR_FIT = 1e-2
#: Adding the same few numbers in another order moves the sum by at most this many roundings.
_ROUNDINGS = 4
_BUFFERS_DIFFER = LikelyCause(
    "each rank updates its own buffers in its forward pass",
    "that is normal for BatchNorm, so pass buffers=False or use SyncBatchNorm; for another "
    "buffer, all_reduce the values that update it",
)
_VALUES_DIFFER = LikelyCause(
    "each rank computed its own value",
    "all_reduce or broadcast it, or derive it only from what all ranks share",
)
_PARAMETERS_DIFFER = LikelyCause(
    "the replicas started apart, took a step on gradients that were not reduced, or were "
    "changed on some ranks only",
    "load, initialise and step on every rank alike, and let every backward pass reduce",
)
_OTHER_MODELS = LikelyCause(
    "the ranks built different models", "build the same model on every rank"
)
_MISSING_GRADIENT = LikelyCause(
    "a missing gradient: some ranks did not use the parameter, or ran no backward",
    "use every parameter on every rank; under DDP, pass find_unused_parameters=True",
)
#: The usual causes for the kinds that no optimizer step changes. Each is a fault of its own.
_INDEPENDENT = {"buffer": _BUFFERS_DIFFER, "value": _VALUES_DIFFER}


def assert_in_sync(
    obj: object,
    *,
    gradients: bool = True,
    buffers: bool = False,
    ignore: str | Iterable[str] = (),
    rtol: float = 0.0,
    atol: float = 0.0,
    group: dist.ProcessGroup | None = None,
) -> None:
    """Fail unless `obj` is equal on all ranks. Every rank must call it.

    `obj` is a module, an optimizer, a tensor, anything with a `state_dict()`, or any nesting of
    these and other objects, which are compared by their attributes. `ignore` takes patterns of
    names, such as "head.*". Correct replicas are bitwise equal in every dtype, so there is no
    tolerance unless `rtol` or `atol` gives one.
    """
    peers = Peers.of(_CHECK, group)
    require_tolerance(f"{_CHECK}: rtol", rtol)
    require_tolerance(f"{_CHECK}: atol", atol)
    entries = _entries_of(obj, ignore, gradients=gradients, buffers=buffers)
    comparison = RankComparison(peers, entries, rtol or 0.0, atol or 0.0)
    if not comparison.summaries:
        cautions.cannot_compare(
            f"{_CHECK} found nothing to compare in this {type(obj).__name__}; pass a module "
            "with parameters (or buffers=True), an optimizer or tensors, and check `ignore`"
        )
    if gradient := comparison.differences.get("gradient"):
        parameters = {entry.name: entry.value for entry in entries if entry.kind == "parameter"}
        parallelism = Parallelism.of(parameters.values())
        gradient.cause = explain_gradients(gradient, peers, parameters, parallelism)
    raise_unless_accepted(judge(comparison.differences))
    if not comparison.differences:
        _require_replicas(comparison.summaries.values(), peers.size)


def _entries_of(
    obj: object, ignore: str | Iterable[str], *, gradients: bool, buffers: bool
) -> list[StateEntry]:
    kinds = ["parameter", "optimizer state", "optimizer setting", "value"]
    kinds += ["gradient"] * bool(gradients) + ["buffer"] * bool(buffers)
    found = state_entries(obj, kinds, replicated_only=True, by_value=True)
    entries = without_ignored(found, ignore)
    for entry in entries:
        if isinstance(entry.value, Unreadable):
            raise TypeError(
                f"{_CHECK} cannot compare {entry.name or 'this'} by value: it is "
                f"{entry.value.reason}; name it in ignore=, or pass the parts that should be equal"
            )
    is_empty_object = [entry.name for entry in entries] == ["__class__"]
    return [] if is_empty_object else entries


class _Summary(NamedTuple):
    """What a rank tells the others about one entry."""

    kind: EntryKind
    name: str
    #: A tensor's dtype and shape, or the start of another value's text.
    outline: str
    digest: str
    #: See `tensors.shard_position`. Only ranks that hold the same shard are compared.
    shard: tuple[int, ...] | None = ()
    #: The shape of this rank's shard. None for what is not a tensor or a number.
    shape: Sequence[int] | None = None

    @classmethod
    def of(cls, entry: StateEntry) -> "_Summary":
        value = comparable(entry.value)
        if isinstance(value, str):
            return cls(entry.kind, entry.name, first_line(value, 60), digest_texts([value]))
        is_tensor = isinstance(entry.value, Tensor)
        outline = tensors.dtype_and_shape(entry.value) if is_tensor else "a number"
        shard = tensors.shard_position(entry.value)
        return cls(entry.kind, entry.name, outline, digest_tensor(value), shard, value.shape)

    @property
    def has_value(self) -> bool:
        """Whether it is more than None, a tensor without data or the name of an object's class."""
        return self.outline not in (_NONE, NO_DATA) and not self.name.endswith("__class__")


@dataclass
class RankDifference:
    """An entry that is not the same on all ranks."""

    #: A sentence that says how it differs.
    text: str
    #: The ranks, in one list for each distinct value.
    ranks_by_value: list[list[int]]
    #: The cause, if there is evidence for one.
    cause: LikelyCause | None = None
    #: Whether the ranks disagree even on the entry's dtype, its shape or its presence.
    is_structural: bool = False
    #: A sentence on the other entries of its kind that are not identical, if there are any.
    extent: str = ""


class RankComparison:
    """Compares each rank's entries with those of the others. All ranks must create it together."""

    def __init__(
        self, peers: Peers, entries: Sequence[StateEntry], rtol: float = 0, atol: float = 0
    ) -> None:
        self._peers, self._rtol, self._atol = peers, rtol, atol
        self._values = {entry.label: entry.value for entry in entries}
        #: By label, the summary from each rank that has the entry.
        self.summaries: dict[str, dict[int, _Summary]] = {}
        for rank, own in peers.gather({e.label: _Summary.of(e) for e in entries}).items():
            for label, summary in own.items():
                self.summaries.setdefault(label, {})[rank] = summary
        #: Of each kind, the first entry that differs by more than the tolerance.
        self.differences: dict[EntryKind, RankDifference] = {}
        firsts = {label: next(iter(by_rank.values())) for label, by_rank in self.summaries.items()}
        not_identical: dict[EntryKind, list[str]] = {}
        for label, (kind, name, *_) in firsts.items():
            if ranks_by_value := self._ranks_by_value(label):
                not_identical.setdefault(kind, []).append(name)
                if kind not in self.differences and (found := self._measure(label, ranks_by_value)):
                    self.differences[kind] = found
        for kind, difference in self.differences.items():
            if len(names := not_identical[kind]) > 1:
                total = sum(summary.kind == kind for summary in firsts.values())
                listed = abbreviate_list(list(dict.fromkeys(names)))
                difference.extent = f"{len(names)} of {total} {kind}s are not identical: {listed}."

    def _outline(self, label: str, rank: int) -> str:
        return summary.outline if (summary := self.summaries[label].get(rank)) else _ABSENT

    def _ranks_by_value(self, label: str) -> list[list[int]]:
        """Return one list of ranks for each value of an entry, or no list if the ranks agree."""
        by_outline = group_ranks({rank: self._outline(label, rank) for rank in self._peers.ranks})
        if len(by_outline) > 1:
            return list(by_outline.values())
        summaries = self.summaries[label]
        shards = {rank: own.shard for rank, own in summaries.items() if own.shard is not None}
        for holders in group_ranks(shards).values():
            by_digest = group_ranks({rank: summaries[rank].digest for rank in holders})
            if len(by_digest) > 1:
                return list(by_digest.values())
        return []

    def _measure(self, label: str, ranks_by_value: list[list[int]]) -> RankDifference | None:
        """Describe how an entry differs. Return None if that is within the tolerance."""
        senders = [ranks[0] for ranks in ranks_by_value]
        outlines = [self._outline(label, rank) for rank in senders]
        places = [f"on {name_ranks(ranks)}" for ranks in ranks_by_value]
        if len(set(outlines)) > 1:
            kind = next(iter(self.summaries[label].values())).kind
            cause = _OTHER_MODELS if kind in ("parameter", "buffer") else None
            if kind == "gradient" and _NONE in outlines:
                outlines = ["missing" if outline == _NONE else outline for outline in outlines]
                cause = _MISSING_GRADIENT
            listed = ", ".join(map(" ".join, zip(outlines, places, strict=True)))
            return RankDifference(f"{label} is {listed}", ranks_by_value, cause, is_structural=True)
        if (shape := self.summaries[label][senders[0]].shape) is None:
            text = f"{label} differs {places[0]} and {places[1]}; both start with {outlines[0]}"
            return RankDifference(text, ranks_by_value)
        for sender, gap in self._gaps_too_wide(label, senders, shape):
            text = f"{label} differs {gap.describe(places[0], places[senders.index(sender)])}"
            cause = evident_cause(gap, outlines[0].partition("[")[0], self._peers.size)
            return RankDifference(text, ranks_by_value, cause)
        return None

    def _gaps_too_wide(
        self, label: str, senders: list[int], shape: Sequence[int]
    ) -> list[tuple[int, Gap]]:
        """Compare the first sender's tensor with that of each other sender."""
        own = comparable(self._values[label]) if self._peers.rank in senders else None
        chunks = tensors.chunks(own) if isinstance(own, Tensor) else None
        gaps, too_wide = {sender: Gap(shape) for sender in senders[1:]}, set()
        for _ in range(0, math.prod(shape), tensors.CHUNK):
            # A copy, since pickling a view would send all of the tensor.
            sent: dict[int, Any] = self._peers.gather(next(chunks).clone() if chunks else None)
            for sender, gap in gaps.items():
                gap.add(sent[senders[0]], sent[sender])
                if not is_close(sent[senders[0]], sent[sender], self._rtol, self._atol):
                    too_wide.add(sender)
        return [(sender, gap) for sender, gap in gaps.items() if sender in too_wide]


def explain_gradients(
    difference: RankDifference,
    peers: Peers,
    parameters: Mapping[str, Tensor],
    parallelism: Parallelism,
) -> LikelyCause:
    """Name the likely cause of a difference between the ranks' gradients. It is a collective."""
    own = [name for name, p in parameters.items() if p.requires_grad and p.grad is None]
    unused = dict.fromkeys(name for names in peers.gather(own).values() for name in names)
    between = parallelism.along(rank for ranks in difference.ranks_by_value for rank in ranks)
    return difference.cause or explain_unreduced(list(unused), between)


def judge(differences: Mapping[EntryKind, RankDifference]) -> Iterator[Finding]:
    """Yield a finding for the buffers, for the plain values, and for all that training updates."""
    trained = [kind for kind in differences if kind not in _INDEPENDENT]
    for kind, difference in differences.items():
        if kind in _INDEPENDENT:
            cause = difference.cause or _INDEPENDENT[kind]
        elif kind == trained[0]:
            cause = _explain_update(kind, differences)
        else:
            continue
        groups = list(map(name_ranks, difference.ranks_by_value))
        yield cause.finding(
            "replicas-differ",
            f"ranks are out of sync: {difference.text}",
            f"The ranks, grouped by their value: {' | '.join(groups)}." if len(groups) > 2 else "",
            difference.extent,
            ranks=sorted(rank for ranks in difference.ranks_by_value for rank in ranks),
        )


def _explain_update(
    kind: EntryKind, differences: Mapping[EntryKind, RankDifference]
) -> LikelyCause:
    """Look for a difference in what goes into an optimizer step: gradients, settings or state."""
    if kind == "parameter" and differences[kind].is_structural:
        return _OTHER_MODELS
    if (gradient := differences.get("gradient")) and gradient.cause:
        return gradient.cause
    if setting := differences.get("optimizer setting"):
        return LikelyCause(setting.text, SAME_SETTINGS)
    if state := differences.get("optimizer state"):
        return LikelyCause(
            f"the optimizers have different histories: {state.text}",
            "step the optimizer, and load its state, on every rank; if ranks take different "
            "numbers of steps, broadcast its state afterwards",
        )
    return differences[kind].cause or _PARAMETERS_DIFFER


def evident_cause(gap: Gap, dtype_name: str, world_size: int) -> LikelyCause | None:
    """Recognise a NaN or an infinity, a factor of the world size, or a rounding error."""
    if not math.isfinite(gap.size):
        return LikelyCause(
            "a NaN or an infinity arose on some ranks only, and was not reduced to the others",
            "find it with torch.autograd.set_detect_anomaly(True), and let all ranks decide "
            "together whether to skip a step",
        )
    factor = gap.factor(_FACTOR_FIT) if math.prod(gap.shape) > 1 else None
    if factor and math.isclose(max(factor, 1 / factor), world_size, rel_tol=_FACTOR_FIT):
        return LikelyCause(
            f"they differ by a factor of the world size ({world_size}): some ranks hold a sum "
            "where the others hold a mean, or only their own term of the sum",
            "use all_reduce rather than reduce, and divide on every rank",
        )
    # In float16 or bfloat16, a whole optimizer step can be as small as a rounding error.
    dtype = {"float32": torch.float32, "float64": torch.float64}.get(dtype_name)
    if dtype and gap.shape and gap.size <= _ROUNDINGS * torch.finfo(dtype).eps * gap.peaks[0]:
        return LikelyCause(
            "the gap is as small as a rounding error: the ranks may add the same numbers in "
            "different orders, or may have just begun to diverge",
            "compute the value on one rank and broadcast it, or pass rtol= to assert_in_sync to "
            "accept such a gap",
        )
    return None


def _require_replicas(summaries: Iterable[Mapping[int, _Summary]], size: int) -> None:
    """Fail unless two ranks held the same part of some value, so that it was compared."""
    valued = [[own for own in by_rank.values() if own.has_value] for by_rank in summaries]
    shards = [[own.shard for own in holders if own.shard is not None] for holders in valued]
    if not any(valued):
        nothing_compared(
            f"{_CHECK} compared nothing, since every value is None or a tensor without data",
            "compare gradients after backward and before zero_grad, a lazy module after its first "
            "forward pass, and a module on the meta device once it has weights",
        )
    elif all(len(set(held)) == len(held) for held in shards):
        reason = "there is only one rank" if size == 1 else "each rank holds another shard"
        nothing_compared(
            f"{_CHECK} compared nothing, since {reason}",
            "pass something that has replicas, and a group= of the ranks that hold them",
        )
