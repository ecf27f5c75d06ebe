"""Finding which state entries differ between the ranks, and by how much.

The ranks first exchange only a digest of each entry. A tensor itself is sent only once its digests
differ, a piece at a time, so comparing equal replicas costs little however large they are.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pytest_ddp._common.text import abbreviate_list, first_line, group_ranks, name_ranks
from pytest_ddp._probe.parallelism import Parallelism
from pytest_ddp._rules.unreduced import explain_unreduced
from pytest_ddp._state import tensors
from pytest_ddp._state.compare import Gap, is_close
from pytest_ddp._state.hashing import digest_tensor, digest_texts
from pytest_ddp._state.state_entries import NO_DATA, EntryKind, StateEntry, comparable
from pytest_ddp.checks.support.failures import LikelyCause
from pytest_ddp.checks.support.peers import Peers

#: The outlines of an entry that a rank does not have, and of one whose value is None.
_ABSENT, _NONE = "absent", "None"


class _EntrySummary(NamedTuple):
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

    @property
    def has_value(self) -> bool:
        """Whether it is more than None, a tensor without data or the name of an object's class."""
        return self.outline not in (_NONE, NO_DATA) and not self.name.endswith("__class__")


@dataclass(frozen=True)
class RankDifference:
    """An entry that is not the same on all ranks. It prints as a sentence that says how."""

    label: str
    kind: EntryKind
    #: What follows the label in that sentence.
    text: str
    #: The ranks, in one list for each distinct value.
    ranks_by_value: list[list[int]]
    #: The cause, if the values themselves point to one.
    evident_cause: LikelyCause | None = None
    #: Whether the ranks disagree even on the entry's dtype, its shape or its presence.
    structural: bool = False

    def __str__(self) -> str:
        return f"{self.label} {self.text}"


class RankComparison:
    """A comparison of each rank's entries with those of the other ranks.

    Creating it and calling its methods are collectives, so all ranks must do both in one order.
    They all get the same answers.
    """

    def __init__(
        self, peers: Peers, entries: Sequence[StateEntry], rtol: float = 0, atol: float = 0
    ) -> None:
        __tracebackhide__ = True
        self._peers, self._rtol, self._atol = peers, rtol, atol
        self._own_entries = {entry.label: entry for entry in entries}
        own = {label: _summarize(entry) for label, entry in self._own_entries.items()}
        #: By label, the summary from each rank that has the entry.
        self._summaries: dict[str, dict[int, _EntrySummary]] = {}
        for rank, summaries in peers.gather(own).items():
            for label, summary in summaries.items():
                self._summaries.setdefault(label, {})[rank] = summary
        #: By label, the ranks that hold each value of an entry that is not identical everywhere.
        self._not_identical = {
            label: ranks_by_value
            for label, by_rank in self._summaries.items()
            if (ranks_by_value := self._split_disagreeing_ranks(by_rank))
        }

    @property
    def is_empty(self) -> bool:
        """Whether no rank had any entry."""
        return not self._summaries

    @property
    def has_values(self) -> bool:
        """Whether any rank had an entry with a value."""
        return any(one.has_value for own in self._summaries.values() for one in own.values())

    @property
    def has_replicas(self) -> bool:
        """Whether two ranks hold the same part of any entry, so that something is compared."""
        for by_rank in self._summaries.values():
            present = (one for one in by_rank.values() if one.has_value)
            shards = [one.shard for one in present if one.shard is not None]
            if len(set(shards)) < len(shards):
                return True
        return False

    def first_difference(self, kind: EntryKind | None = None) -> RankDifference | None:
        """Return the first entry, of this kind or any, that differs by more than the tolerance."""
        __tracebackhide__ = True
        for label in self._not_identical:
            is_wanted = kind is None or self._any_summary(label).kind == kind
            if is_wanted and (difference := self._measure(label)):
                return difference
        return None

    def describe_extent(self, kind: EntryKind) -> str:
        """Say how many entries of this kind are not identical. It is empty unless several are."""
        differing = map(self._any_summary, self._not_identical)
        names = [summary.name for summary in differing if summary.kind == kind]
        if len(names) < 2:
            return ""
        total = sum(self._any_summary(label).kind == kind for label in self._summaries)
        listed = abbreviate_list(list(dict.fromkeys(names)))
        return f"{len(names)} of {total} {kind}s are not identical: {listed}."

    def explain_gradients(
        self, difference: RankDifference, parallelism: Parallelism | None = None
    ) -> LikelyCause:
        """Name the likely cause of a difference between the ranks' gradients."""
        __tracebackhide__ = True
        if difference.evident_cause:
            return difference.evident_cause
        entries = self._own_entries.values()
        parameters = {entry.name: entry.value for entry in entries if entry.kind == "parameter"}
        unused_by_rank = self._peers.gather(
            [name for name, one in parameters.items() if one.requires_grad and one.grad is None]
        )
        unused = list(dict.fromkeys(name for names in unused_by_rank.values() for name in names))
        in_use = parallelism or self.parallelism()
        return explain_unreduced(
            unused, in_use.along(r for own in difference.ranks_by_value for r in own)
        )

    def parallelism(self) -> Parallelism:
        """Say what distributes this rank's parameters. It needs no other rank."""
        return Parallelism.of(e.value for e in self._own_entries.values() if e.kind == "parameter")

    def _any_summary(self, label: str) -> _EntrySummary:
        return next(iter(self._summaries[label].values()))

    def _split_disagreeing_ranks(self, summaries: Mapping[int, _EntrySummary]) -> list[list[int]]:
        """Return one list of ranks for each value of an entry, or no list if the ranks agree."""
        by_outline = group_ranks({rank: _outline(summaries, rank) for rank in self._peers.ranks})
        if len(by_outline) > 1:
            return list(by_outline.values())
        shards = {rank: one.shard for rank, one in summaries.items() if one.shard is not None}
        for holders in group_ranks(shards).values():
            by_digest = group_ranks({rank: summaries[rank].digest for rank in holders})
            if len(by_digest) > 1:
                return list(by_digest.values())
        return []

    def _measure(self, label: str) -> RankDifference | None:
        """Describe how an entry differs. Return None if that is within the tolerance."""
        __tracebackhide__ = True
        kind, ranks_by_value = self._any_summary(label).kind, self._not_identical[label]
        senders = [ranks[0] for ranks in ranks_by_value]
        outlines = [_outline(self._summaries[label], rank) for rank in senders]
        if len(set(outlines)) > 1:
            return _structural_difference(label, kind, outlines, ranks_by_value)
        summary, names = self._summaries[label][senders[0]], list(map(name_ranks, ranks_by_value))
        if summary.shape is None:
            text = f"differs on {names[0]} and on {names[1]}; both start with {outlines[0]}"
            return RankDifference(label, kind, text, ranks_by_value)
        for number, gap in self._gaps_too_wide(label, senders, summary.shape):
            cause = _evident_cause(gap, summary.outline, self._peers.size)
            text = f"differs {gap.describe(f'on {names[0]}', f'on {names[number]}')}"
            return RankDifference(label, kind, text, ranks_by_value, cause)
        return None

    def _gaps_too_wide(
        self, label: str, senders: list[int], shape: Sequence[int]
    ) -> list[tuple[int, Gap]]:
        """Compare the first sender's tensor with those of the others, by their positions."""
        __tracebackhide__ = True
        own = comparable(self._own_entries[label].value) if self._peers.rank in senders else None
        chunks = tensors.chunks(own) if isinstance(own, Tensor) else None
        gaps, too_wide = {number: Gap(shape) for number in range(1, len(senders))}, set()
        for _ in range(0, math.prod(shape), tensors.CHUNK):
            # A copy, since pickling a view would send all of the tensor.
            pieces: dict[int, Any] = self._peers.gather(next(chunks).clone() if chunks else None)
            for number, gap in gaps.items():
                base, other = pieces[senders[0]], pieces[senders[number]]
                gap.add(base, other)
                if not is_close(base, other, self._rtol, self._atol):
                    too_wide.add(number)
        return [(number, gaps[number]) for number in sorted(too_wide)]


def _summarize(entry: StateEntry) -> _EntrySummary:
    value = comparable(entry.value)
    if isinstance(value, str):
        return _EntrySummary(entry.kind, entry.name, first_line(value, 60), digest_texts([value]))
    is_tensor = isinstance(entry.value, Tensor)
    outline = tensors.dtype_and_shape(entry.value) if is_tensor else "a number"
    shard = tensors.shard_position(entry.value)
    return _EntrySummary(entry.kind, entry.name, outline, digest_tensor(value), shard, value.shape)


def _outline(summaries: Mapping[int, _EntrySummary], rank: int) -> str:
    return summaries[rank].outline if rank in summaries else _ABSENT


def _structural_difference(
    label: str, kind: EntryKind, outlines: list[str], ranks_by_value: list[list[int]]
) -> RankDifference:
    """Describe an entry whose outline is not the same on all ranks."""
    cause = None
    if kind == "gradient" and _NONE in outlines:
        outlines = ["missing" if outline == _NONE else outline for outline in outlines]
        cause = LikelyCause(
            "a missing gradient: some ranks did not use the parameter, or ran no backward",
            "use every parameter on every rank; under DDP, pass find_unused_parameters=True",
        )
    elif kind in ("parameter", "buffer"):
        cause = LikelyCause(
            "the ranks built different models", "build the same model on every rank"
        )
    pairs = zip(outlines, ranks_by_value, strict=True)
    text = "is " + ", ".join(f"{outline} on {name_ranks(ranks)}" for outline, ranks in pairs)
    return RankDifference(label, kind, text, ranks_by_value, cause, structural=True)


def _evident_cause(gap: Gap, outline: str, world_size: int) -> LikelyCause | None:
    """Recognise a NaN or an infinity, a factor of the world size, or a rounding error."""
    if not math.isfinite(gap.size):
        return LikelyCause(
            "a NaN or an infinity arose on some ranks only, and was not reduced to the others",
            "find it with torch.autograd.set_detect_anomaly(True), and let all ranks decide "
            "together whether to skip a step",
        )
    factor = gap.factor(rtol=1e-2) if math.prod(gap.shape) > 1 else None
    if factor and math.isclose(max(factor, 1 / factor), world_size, rel_tol=1e-2):
        return LikelyCause(
            f"they differ by a factor of the world size ({world_size}): some ranks hold a sum "
            "where the others hold a mean, or only their own term of the sum",
            "use all_reduce rather than reduce, and divide on every rank",
        )
    # In float16 or bfloat16, a whole optimizer step can be as small as a rounding error.
    dtype = {"float32": torch.float32, "float64": torch.float64}.get(outline.partition("[")[0])
    if dtype and gap.shape and gap.size <= 4 * torch.finfo(dtype).eps * gap.peaks[0]:
        return LikelyCause(
            "the gap is as small as a rounding error: the ranks may add the same numbers in "
            "different orders, or may have just begun to diverge",
            "compute the value on one rank and broadcast it, or pass rtol= to assert_in_sync to "
            "accept such a gap",
        )
    return None
