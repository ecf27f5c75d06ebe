"""Taking paused ranks through a property's examples, and shrinking the one that fails."""

import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pytest
from hypothesis import reject
from hypothesis.errors import HypothesisException

from pytest_ddp._common import clock
from pytest_ddp._compat.hypothesis import Chooser, is_final_example
from pytest_ddp._config.keys import SETTINGS
from pytest_ddp._hypothesis import engine
from pytest_ddp._hypothesis.choices import ChoiceMaker
from pytest_ddp._protocol.replies import (
    ExampleEnded,
    ExampleLine,
    PropertyReached,
    RankOutcome,
)
from pytest_ddp._protocol.requests import RunExample
from pytest_ddp._protocol.verdict import Cause, Verdict
from pytest_ddp._run.supervisor import RequestResult

if TYPE_CHECKING:
    from pytest_ddp._pytest.remote import RemoteTest

_SHRINK_TIME = 60.0
#: While shrinking, an example is given up after this long, plus ten times the first failure's time.
_SHRINK_EXAMPLE_TIME = 10.0
_UNEVEN_DRAWS = (
    "Some ranks drew more than others, so their later draws got different values; "
    "draw on every rank."
)
_HEADING = re.compile(r"^(Falsifying example|Failing test case)")


class _Falsified(Exception):
    """Tells the engine that an example failed.

    Every failure looks alike to it, since ranks race to fail first.
    """


class _StopSearch(BaseException):
    """Ends the search with a verdict. The engine would take an `Exception` for a failed example."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


@dataclass(frozen=True)
class _Failure:
    """A failed example, with a measure by which to choose the smallest."""

    verdict: Verdict
    size: tuple[int, int, str]


class PropertyRun:
    """One run of one `@given` function: its explicit examples, the search, and the shrinking."""

    def __init__(self, paused: "RemoteTest", reached: PropertyReached, identity: str) -> None:
        self._paused = paused
        self._property = reached
        self._identity = identity
        self._count = 0
        self._started = 0.0
        self._smallest: _Failure | None = None
        self._shrink_until = self._example_seconds = float("inf")

    def run(self) -> Verdict | None:
        """Return None if the property holds; the ranks are then ready to resume."""
        try:
            for number, expected in enumerate(self._property.explicit):
                self._run_explicit(number, expected)
            return self._search() or self._paused.restore()
        except _StopSearch as stop:
            return stop.verdict

    def _run_explicit(self, number: int, expected: bool) -> None:
        """Run an `@example`, which may be `expected` to fail."""
        result = self._run_example(RunExample(number), None, hurried=False)
        verdict = result.verdict
        if verdict.status == "passed" and expected:
            verdict = _own_failure(
                self._paused, "@example(...).xfail() expects an error; none came"
            )
            verdict = replace(verdict, xfail=result.verdict.xfail)
        if verdict.status != "passed" and not _is_rejection(verdict):
            raise _StopSearch(_with_example(verdict, result, "Failing explicit example"))

    def _search(self) -> Verdict | None:
        """Let the engine generate and shrink examples. Return None if none failed."""
        lines: list[str] = []
        stops: list[_StopSearch] = []

        def run_example(chooser: Chooser) -> None:
            try:
                self._run_drawn(chooser)
            except _StopSearch as stop:
                stops.append(stop)
                raise

        try:
            engine.search(
                self._paused.item, self._property, self._identity, run_example, lines.append
            )
        except _Falsified as error:
            notes = getattr(error, "__notes__", [])
            return self._smallest_failure(*(note for note in notes if "@reproduce_failure" in note))
        except HypothesisException as error:
            if stops:  # The engine took the example that was cut short for a flaky one.
                return stops[0].verdict
            if self._smallest is not None:
                return self._smallest_failure("\nIt did not fail each time that it ran.")
            text = "\n".join([f"{type(error).__name__}: {error}", *lines])
            raise pytest.fail.Exception(text, pytrace=False) from None
        # A failure counts even if the engine dropped its example.
        return self._smallest_failure() if self._smallest else None

    def _run_drawn(self, chooser: Chooser) -> None:
        """Run one example of the engine's, and end as a test function would for its verdict."""
        maker, final = ChoiceMaker(chooser), is_final_example()
        result = self._run_example(RunExample(), maker, hurried=not final)
        verdict = _with_example(result.verdict, result, "Failing example")
        timed_out = any(cause.outcome.origin == "timeout" for cause in verdict.causes)
        failed = verdict.status in ("failed", "stopped") and not timed_out
        if failed and _drew_unevenly(result):
            verdict = replace(verdict, example=f"{verdict.example}\n{_UNEVEN_DRAWS}")
        if failed:
            self._note_failure(verdict, len(maker), final=final)
        elif verdict.status != "passed" and not (self._smallest or _is_rejection(verdict)):
            raise _StopSearch(verdict)  # A timeout, a skip or an xfail.
        maker.finish(result.said(ExampleEnded))
        if failed:
            raise _Falsified
        if verdict.status != "passed":
            reject()

    def _run_example(
        self, example: RunExample, maker: ChoiceMaker | None, *, hurried: bool
    ) -> RequestResult:
        """Mend the ranks and run an example on them, unless the time is up."""
        paused = self._paused
        if self._smallest and clock.seconds() > min(self._shrink_until, paused.deadline.at):
            raise _StopSearch(
                self._smallest_failure("\nShrinking ran out of time; a smaller example may exist.")
            )
        if problem := paused.restore():
            raise _StopSearch(self._smallest_failure() if self._smallest else problem)
        self._started = clock.seconds()
        if self._started > paused.deadline.at:
            summary = (
                f"timed out after {paused.deadline.seconds:g} s and {self._count} examples; the "
                "limit covers all examples together, so raise it or lower max_examples"
            )
            raise _StopSearch(_own_failure(paused, summary))
        deadline = replace(
            paused.deadline, at=min(paused.deadline.at, clock.seconds() + self._example_seconds)
        )
        answer_draw = None if maker is None else maker.answer
        result = paused.run_example(example, deadline, answer_draw, hurried=hurried)
        self._count += 1
        if engine.is_verbose(self._property):
            print(_description(result, 0, "Trying example"))
        return result

    def _note_failure(self, verdict: Verdict, choices: int, *, final: bool) -> None:
        text = verdict.example
        failure = _Failure(verdict, (choices, len(text), text))
        if self._smallest is None:
            self._shrink_until = clock.seconds() + _SHRINK_TIME
            self._example_seconds = _SHRINK_EXAMPLE_TIME + 10 * (clock.seconds() - self._started)
        if final or self._smallest is None or failure.size < self._smallest.size:
            self._smallest = failure

    def _smallest_failure(self, *lines: str) -> Verdict:
        """Return the verdict on the smallest failed example, with these lines added."""
        assert self._smallest is not None
        verdict = self._smallest.verdict
        return replace(verdict, example="\n".join([verdict.example, *lines]))


def _drew_unevenly(result: RequestResult) -> bool:
    """Say whether ranks that ended at one place had made different numbers of choices."""
    places = {(outcome.status, outcome.path, outcome.line) for outcome in result.outcomes}
    return len(places) == 1 and len({drawn.position for drawn in result.said(ExampleEnded)}) > 1


def _is_rejection(verdict: Verdict) -> bool:
    origins = {cause.outcome.origin for cause in verdict.causes}
    return verdict.status == "skipped" and origins <= {"rejected", "expected"}


def _own_failure(paused: "RemoteTest", summary: str) -> Verdict:
    """Return a failure of all ranks that the controller, and no rank, has found."""
    ranks = list(range(paused.item.stash[SETTINGS].world_size))
    return Verdict("failed", [Cause(ranks, RankOutcome(0, "failed", summary))])


def _with_example(verdict: Verdict, result: RequestResult, heading: str) -> Verdict:
    """Add the example's description to a verdict that has a cause."""
    if not verdict.causes:
        return verdict
    return replace(verdict, example=_description(result, verdict.causes[0].outcome.rank, heading))


def _description(result: RequestResult, rank: int, heading: str) -> str:
    """Describe the example as that rank saw it; if it died first, as any other did."""
    for said in (result.messages.get(rank, []), *result.messages.values()):
        if lines := [message.text for message in said if isinstance(message, ExampleLine)]:
            return _HEADING.sub(heading, "\n".join(lines))
    return ""
