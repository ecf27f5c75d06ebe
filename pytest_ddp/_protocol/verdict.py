"""Merging the ranks' outcomes into one verdict."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from pytest_ddp._common.text import first_line, name_ranks
from pytest_ddp._protocol.messages import Outcome, Status, XfailMark

#: The `exception_name` of the outcome that the controller writes for a diagnosed fault.
DIAGNOSIS = "CollectiveFault"
#: Those of a "skipped" example: `assume` turned it down, or it failed as its `xfail` expects.
REJECTED, EXPECTED = "RejectedExample", "ExpectedFailure"
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


@dataclass(frozen=True)
class Cause:
    """One thing that happened, on one rank or alike on several."""

    ranks: list[int]
    outcome: Outcome

    @property
    def headline(self) -> str:
        return self.label(self.outcome.summary)

    def label(self, text: str) -> str:
        """A diagnosis names the ranks itself."""
        return (
            text
            if self.outcome.exception_name == DIAGNOSIS
            else f"{name_ranks(self.ranks)}: {text}"
        )


@dataclass(frozen=True)
class Verdict:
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
    outcomes: Sequence[Outcome], *, disturbed: bool = False, diagnosis: Outcome | None = None
) -> Verdict:
    """The verdict on one step, given one outcome per rank.

    `disturbed` says that connections between the ranks were cut on purpose, so that a lost
    connection is nobody's failure. A `diagnosis` is the first cause, and explains Gloo's aborts.
    """
    mark = next((o.xfail for o in outcomes if o.xfail), None)
    failed = sorted((o for o in outcomes if o.status == "failed"), key=lambda o: o.at)
    blamed = [o for o in failed if not o.peer_lost] or ([] if disturbed else failed)
    if diagnosis is not None:
        blamed = [diagnosis, *(o for o in failed if not o.peer_lost and not _is_abort(o))]
        outcomes = [o for o in outcomes if o.status != "stopped"]  # The table shows them.
    if blamed:
        covered = mark is not None and (not mark.selective or all(o.expected for o in blamed))
        others = [o for o in outcomes if all(o is not b for b in blamed)]
        timed_out = any(o.exception_name == "Timeout" for o in blamed)
        notes = _notes(others, mention_passed=timed_out)
        return Verdict("failed", _fold(blamed, _failure_key), notes, mark if covered else None)
    for status in ("xfailed", "skipped"):
        if callers := [o for o in outcomes if o.status == status]:
            return Verdict(callers[0].status, _fold(callers, lambda o: o.summary))
    if unfinished := [o for o in outcomes if o.status != "passed"]:
        return Verdict("stopped", _fold(unfinished, _failure_key))
    return Verdict("passed", xfail=mark)


def is_decisive(outcome: Outcome, *, disturbed: bool) -> bool:
    """Whether the verdict stands whatever the other ranks go on to do."""
    if outcome.status != "failed" or (outcome.peer_lost and disturbed):
        return False
    return not (outcome.expected and outcome.xfail is not None and outcome.xfail.selective)


def _is_abort(outcome: Outcome) -> bool:
    return outcome.exception_name == "Crash" and "SIGABRT" in outcome.summary


def _failure_key(outcome: Outcome) -> Hashable:
    stack = outcome.details if outcome.fatal else ""
    return _ADDRESS.sub("", outcome.summary), outcome.path, outcome.line, str(stack)


def _fold(outcomes: Iterable[Outcome], key: Callable[[Outcome], Hashable]) -> list[Cause]:
    alike: dict[Hashable, list[Outcome]] = {}
    for outcome in outcomes:
        alike.setdefault(key(outcome), []).append(outcome)
    return [Cause(sorted(o.rank for o in same), same[0]) for same in alike.values()]


def _notes(others: list[Outcome], *, mention_passed: bool) -> list[str]:
    mentioned = [o for o in others if mention_passed or o.status != "passed"]
    return [f"{name_ranks(c.ranks)}: {_aside(c.outcome)}" for c in _fold(mentioned, _aside)]


def _aside(outcome: Outcome) -> str:
    if outcome.status == "passed":
        return "had finished"
    if outcome.status == "stopped":
        return outcome.summary
    if _is_abort(outcome):
        return "was aborted by Gloo as a result"
    if outcome.status == "failed":
        return "lost the connection to a peer as a result"
    return f"{outcome.status} ({first_line(outcome.summary)})"
