"""Raising the verdict on a function of `ddp_group` as a `RankError`."""

from contextlib import suppress
from typing import NoReturn

from pytest_ddp._common.errors import RankError, RankFailure, RankTraceback
from pytest_ddp._common.text import name_ranks
from pytest_ddp._compat.torch import unpickling
from pytest_ddp._protocol.replies import RankOutcome
from pytest_ddp._protocol.verdict import Verdict
from pytest_ddp._run.group import RequestResult


def raise_rank_error(result: RequestResult) -> NoReturn:
    """Raise for a failed step, from the first rank's own exception where that can be unpickled."""
    __tracebackhide__ = True
    verdict = result.verdict
    by_rank = {outcome.rank: outcome for outcome in result.outcomes}
    first = verdict.causes[0].outcome
    by_rank[first.rank] = first  # A diagnosis is no rank's own outcome.
    blamed = sorted({rank for cause in verdict.causes for rank in cause.ranks})
    failures = {rank: _failure(by_rank[rank]) for rank in blamed}
    error = RankError(_message(verdict), first.rank, failures)
    original = failures[first.rank].exception
    if first.fatal or not first.details:
        raise error
    # The traceback stays out of the message, where `match=` would find source lines.
    trace = RankTraceback(f"on {name_ranks(verdict.causes[0].ranks)}\n{first.details}")
    if original is None:
        error.__context__ = trace
        raise error
    original.__cause__ = trace
    raise error from original


def _failure(outcome: RankOutcome) -> RankFailure:
    exception = None
    with suppress(Exception):
        exception = unpickling.loads(outcome.payload, "cpu")
    return RankFailure(outcome.summary, str(outcome.details), exception, outcome.hint)


def _message(verdict: Verdict) -> str:
    lines = []
    for cause in verdict.causes:
        lines.append(cause.headline)
        if cause.outcome.fatal and cause.outcome.details:
            lines.append(str(cause.outcome.details))
    return "\n".join([*lines, *verdict.notes])
