"""Merging the ranks' outcomes into one verdict."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from pytest_ddp._common.text import first_line, group_ranks, name_ranks, without_addresses
from pytest_ddp._protocol.replies import RankOutcome, Status, XfailMark


@dataclass(frozen=True)
class Cause:
    """One thing that happened, on one rank or alike on several."""

    ranks: list[int]
    outcome: RankOutcome

    @property
    def headline(self) -> str:
        return self.label(self.outcome.summary)

    def label(self, text: str) -> str:
        """Put the ranks before `text`, unless it is a diagnosis, which names them itself."""
        return text if self.outcome.origin == "diagnosis" else f"{name_ranks(self.ranks)}: {text}"


@dataclass(frozen=True)
class Verdict:
    """What one request comes to, over all ranks."""

    status: Status
    #: The first cause leads.
    causes: list[Cause] = field(default_factory=list)
    #: One line each about the ranks that are not to blame.
    notes: list[str] = field(default_factory=list)
    #: The marker that this result falls under, if any.
    xfail: XfailMark | None = None
    #: Under `@given`, the example that it came to.
    example: str = ""


def merge(
    outcomes: Sequence[RankOutcome],
    *,
    disconnected: bool = False,
    diagnosis: RankOutcome | None = None,
) -> Verdict:
    """Return the verdict on one request, given one outcome per rank.

    `disconnected` says that connections between the ranks were cut on purpose, so that a lost
    connection is nobody's failure. A `diagnosis` is the first cause, and explains Gloo's aborts.
    """
    mark = next((o.xfail for o in outcomes if o.xfail), None)
    failed = sorted((o for o in outcomes if o.status == "failed"), key=lambda o: o.at)
    blamed = [o for o in failed if not o.peer_lost] or ([] if disconnected else failed)
    covers_diagnosis = mark_of_all_ranks(outcomes) is not None
    if diagnosis is not None:
        blamed = [o for o in failed if not o.peer_lost and not _is_abort(o)]
        outcomes = [o for o in outcomes if o.status != "stopped"]  # The table shows them.
    if blamed or diagnosis:
        causes = [Cause([diagnosis.rank], diagnosis)] if diagnosis else []
        covered = all(o.expected for o in blamed) and (not diagnosis or covers_diagnosis)
        others = [o for o in outcomes if all(o is not b for b in blamed)]
        timed_out = any(o.origin == "timeout" for o in blamed)
        notes = _notes(others, mention_passed=timed_out)
        causes += _fold_alike(blamed, _failure_key)
        return Verdict("failed", causes, notes, mark if covered else None)
    for status in ("xfailed", "skipped"):
        if callers := [o for o in outcomes if o.status == status]:
            return Verdict(callers[0].status, _fold_alike(callers, lambda o: o.summary))
    if unfinished := [o for o in outcomes if o.status != "passed"]:
        return Verdict("stopped", _fold_alike(unfinished, _failure_key))
    return Verdict("passed", xfail=mark)


def mark_of_all_ranks(outcomes: Sequence[RankOutcome]) -> XfailMark | None:
    """Return the xfail marker, if every rank has one that expects any failure at all."""
    if outcomes and all(o.xfail is not None and not o.xfail.selective for o in outcomes):
        return outcomes[0].xfail
    return None


def is_decisive(outcome: RankOutcome, *, disconnected: bool, all_may_fail: bool = False) -> bool:
    """Say whether this outcome settles the verdict, whatever the other ranks go on to do.

    An expected failure does only if `all_may_fail`: otherwise an unexpected one could follow.
    """
    if outcome.status != "failed" or (outcome.peer_lost and disconnected):
        return False
    return all_may_fail or not outcome.expected


def _is_abort(outcome: RankOutcome) -> bool:
    return outcome.origin == "crash" and "SIGABRT" in outcome.summary


def _failure_key(outcome: RankOutcome) -> Hashable:
    """Return what two failures must share to be reported as one."""
    stack = outcome.details if outcome.fatal else ""
    return without_addresses(outcome.summary), outcome.path, outcome.line, str(stack)


def _fold_alike(
    outcomes: Iterable[RankOutcome], key: Callable[[RankOutcome], Hashable]
) -> list[Cause]:
    """Make one cause of the outcomes that have the same key. Each shows its first outcome."""
    by_rank = {outcome.rank: outcome for outcome in outcomes}
    alike = group_ranks({rank: key(outcome) for rank, outcome in by_rank.items()})
    return [Cause(sorted(ranks), by_rank[ranks[0]]) for ranks in alike.values()]


def _notes(others: list[RankOutcome], *, mention_passed: bool) -> list[str]:
    """Write a line for each set of ranks that are not to blame and ended alike."""
    mentioned = [o for o in others if mention_passed or o.status != "passed"]
    return [
        f"{name_ranks(c.ranks)}: {_bystander_note(c.outcome)}"
        for c in _fold_alike(mentioned, _bystander_note)
    ]


def _bystander_note(outcome: RankOutcome) -> str:
    if outcome.status == "passed":
        return "had finished"
    if outcome.status == "stopped":
        return outcome.summary
    if _is_abort(outcome):
        return "was aborted by Gloo as a result"
    if outcome.status == "failed":
        return "lost the connection to a peer as a result"
    return f"{outcome.status} ({first_line(outcome.summary)})"
