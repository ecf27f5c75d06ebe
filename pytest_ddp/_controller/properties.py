"""Taking paused ranks through a property's examples, and shrinking the one that fails."""

import re
from dataclasses import dataclass, replace
from time import monotonic
from typing import Protocol

import pytest
from hypothesis import reject
from hypothesis.errors import HypothesisException

from pytest_ddp._compat.hypothesis import Chooser, is_final_example
from pytest_ddp._config.keys import SETTINGS
from pytest_ddp._controller.group import StepResult
from pytest_ddp._controller.waiter import Deadline
from pytest_ddp._hypothesis import engine
from pytest_ddp._hypothesis.choices import Dealer
from pytest_ddp._protocol.messages import Drawn, Example, Outcome, Property, Remark
from pytest_ddp._protocol.verdict import EXPECTED, REJECTED, Cause, Verdict

_SHRINK_TIME = 60.0
#: While shrinking, an example is given up after this long, plus ten times the first failure's time.
_PATIENCE = 10.0
_DREW_APART = (
    "Some ranks drew more than others, so their later draws got different values; "
    "draw on every rank."
)
_HEADING = re.compile(r"^(Falsifying example|Failing test case)")


class Stage(Protocol):
    """The ranks of a test that is paused at a property."""

    item: pytest.Item
    deadline: Deadline

    def restore(self) -> Verdict | None:
        """Get sound ranks to the property, whatever the last example did; or say why not."""

    def play(
        self, example: Example, deadline: Deadline, dealer: Dealer | None, *, hurried: bool
    ) -> StepResult: ...


class _Falsified(Exception):
    """Every failure looks alike to the engine, since ranks race to fail first."""


class _Halt(BaseException):
    """Passes through the engine, which would take an Exception for a failure."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


@dataclass(frozen=True)
class _Failure:
    verdict: Verdict
    size: tuple[int, int, str]


class PropertyRun:
    def __init__(self, stage: Stage, wanted: Property, identity: str) -> None:
        self._stage = stage
        self._wanted = wanted
        self._identity = identity
        self._count = 0
        self._started = 0.0
        self._smallest: _Failure | None = None
        self._shrink_until = self._patience = float("inf")

    def run(self) -> Verdict | None:
        """None if the property holds; the ranks are then ready to resume."""
        try:
            for number, expected in enumerate(self._wanted.explicit):
                self._run_explicit(number, expected)
            return self._search() or self._stage.restore()
        except _Halt as halt:
            return halt.verdict

    def _run_explicit(self, number: int, expected: bool) -> None:
        result = self._play(Example(number), None, hurried=False)
        verdict = result.verdict
        if verdict.status == "passed" and expected:
            verdict = _own_failure(self._stage, "@example(...).xfail() expects an error; none came")
            verdict = replace(verdict, xfail=result.verdict.xfail)
        if verdict.status != "passed" and not _is_rejection(verdict):
            raise _Halt(_illustrated(verdict, result, "Failing explicit example"))

    def _search(self) -> Verdict | None:
        remarks: list[str] = []
        halts: list[_Halt] = []

        def run_example(chooser: Chooser) -> None:
            try:
                self._run_drawn(chooser)
            except _Halt as halt:
                halts.append(halt)
                raise

        try:
            engine.search(
                self._stage.item, self._wanted, self._identity, run_example, remarks.append
            )
        except _Falsified as error:
            notes = getattr(error, "__notes__", [])
            return self._best(*(note for note in notes if "@reproduce_failure" in note))
        except HypothesisException as error:
            if halts:  # The engine took the example that was cut short for a flaky one.
                return halts[0].verdict
            if self._smallest is not None:
                return self._best("\nIt did not fail each time that it ran.")
            text = "\n".join([f"{type(error).__name__}: {error}", *remarks])
            raise pytest.fail.Exception(text, pytrace=False) from None
        # A failure counts even if the engine dropped its example.
        return self._best() if self._smallest else None

    def _run_drawn(self, chooser: Chooser) -> None:
        dealer, final = Dealer(chooser), is_final_example()
        result = self._play(Example(), dealer, hurried=not final)
        verdict = _illustrated(result.verdict, result, "Failing example")
        timed_out = any(cause.outcome.exception_name == "Timeout" for cause in verdict.causes)
        failed = verdict.status in ("failed", "stopped") and not timed_out
        if failed and _drew_apart(result):
            verdict = replace(verdict, example=f"{verdict.example}\n{_DREW_APART}")
        if failed:
            self._note_failure(verdict, len(dealer), final=final)
        elif verdict.status != "passed" and not (self._smallest or _is_rejection(verdict)):
            raise _Halt(verdict)  # A timeout, a skip or an xfail.
        dealer.finish(result.said(Drawn))
        if failed:
            raise _Falsified
        if verdict.status != "passed":
            reject()

    def _play(self, example: Example, dealer: Dealer | None, *, hurried: bool) -> StepResult:
        stage = self._stage
        if self._smallest and monotonic() > min(self._shrink_until, stage.deadline.at):
            raise _Halt(self._best("\nShrinking ran out of time; a smaller example may exist."))
        if problem := stage.restore():
            raise _Halt(self._best() if self._smallest else problem)
        self._started = monotonic()
        if self._started > stage.deadline.at:
            summary = (
                f"timed out after {stage.deadline.seconds:g} s and {self._count} examples; the "
                "limit covers all examples together, so raise it or lower max_examples"
            )
            raise _Halt(_own_failure(stage, summary))
        deadline = replace(stage.deadline, at=min(stage.deadline.at, monotonic() + self._patience))
        result = stage.play(example, deadline, dealer, hurried=hurried)
        self._count += 1
        if engine.is_verbose(self._wanted):
            print(_description(result, 0, "Trying example"))
        return result

    def _note_failure(self, verdict: Verdict, choices: int, *, final: bool) -> None:
        text = verdict.example
        failure = _Failure(verdict, (choices, len(text), text))
        if self._smallest is None:
            self._shrink_until = monotonic() + _SHRINK_TIME
            self._patience = _PATIENCE + 10 * (monotonic() - self._started)
        if final or self._smallest is None or failure.size < self._smallest.size:
            self._smallest = failure

    def _best(self, *lines: str) -> Verdict:
        assert self._smallest is not None
        verdict = self._smallest.verdict
        return replace(verdict, example="\n".join([verdict.example, *lines]))


def _drew_apart(result: StepResult) -> bool:
    """Whether ranks that ended at one place had made different numbers of choices."""
    places = {(outcome.status, outcome.path, outcome.line) for outcome in result.outcomes}
    return len(places) == 1 and len({drawn.position for drawn in result.said(Drawn)}) > 1


def _is_rejection(verdict: Verdict) -> bool:
    names = {cause.outcome.exception_name for cause in verdict.causes}
    return verdict.status == "skipped" and names <= {REJECTED, EXPECTED}


def _own_failure(stage: Stage, summary: str) -> Verdict:
    ranks = list(range(stage.item.stash[SETTINGS].world_size))
    return Verdict("failed", [Cause(ranks, Outcome(0, "failed", summary))])


def _illustrated(verdict: Verdict, result: StepResult, heading: str) -> Verdict:
    if not verdict.causes:
        return verdict
    return replace(verdict, example=_description(result, verdict.causes[0].outcome.rank, heading))


def _description(result: StepResult, rank: int, heading: str) -> str:
    """As that rank saw it; if it died before it could say, as any other did."""
    for said in (result.asides.get(rank, []), *result.asides.values()):
        if lines := [message.text for message in said if isinstance(message, Remark)]:
            return _HEADING.sub(heading, "\n".join(lines))
    return ""
