"""Writing a verdict as a pytest report."""

import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pytest

from pytest_ddp._common.text import (
    abbreviate_list,
    first_line,
    group_ranks,
    label_lines,
    name_ranks,
)
from pytest_ddp._common.unpatched import os
from pytest_ddp._compat import pytest as compat
from pytest_ddp._config.keys import RECORDING
from pytest_ddp._protocol.replies import Phase, RankOutcome, Subtest
from pytest_ddp._protocol.verdict import Cause, Verdict, merge
from pytest_ddp._run.supervisor import RequestResult


def raise_for(verdict: Verdict) -> None:
    """End the controller's phase as the ranks' did, for plugins that look at the exception."""
    __tracebackhide__ = True
    if verdict.status == "passed":
        return
    first = verdict.causes[0].outcome
    if verdict.status == "skipped":
        pytest.skip(first.summary)
    if verdict.status == "xfailed":
        raise pytest.xfail.Exception(first.summary, pytrace=False)
    # rerunfailures matches --only-rerun against this text.
    pytest.fail(f"{verdict.causes[0].headline}\n{first.exception_name}", pytrace=False)


def make_report(
    item: pytest.Item, call: pytest.CallInfo[None], verdict: Verdict
) -> pytest.TestReport:
    """Write the report of a phase, and set what pytest's xfail logic will make of it."""
    report = pytest.TestReport.from_item_and_call(item, call)
    _fill(report, item, verdict)
    compat.set_xfail_mark(item, verdict.xfail)
    return report


def standalone_report(item: pytest.Item, when: Phase, verdict: Verdict) -> pytest.TestReport:
    """Write a report that does not end one of the controller's own phases."""
    keywords: Any = dict.fromkeys(item.keywords, 1)
    report = pytest.TestReport(item.nodeid, item.location, keywords, "passed", None, when)
    _fill(report, item, verdict)
    return report


def describe(verdict: Verdict, root: os.PathLike[str]) -> list[str | dict[str, Any]]:
    """Return the parts of a failure report: the first cause, the others, then the bystanders."""
    parts: list[str | dict[str, Any]] = []
    shown = set()
    for cause in verdict.causes:
        outcome = cause.outcome
        parts.append(("\n" if parts else "") + heading(cause, root) + "\n")
        # Ranks that fail on one line with different values need one traceback between them.
        place = outcome.path, outcome.line
        if outcome.details and (outcome.fatal or place not in shown or not outcome.path):
            details = outcome.details
            parts.append(details.rstrip("\n") + "\n" if isinstance(details, str) else details)
        shown.add(place)
    hints = dict.fromkeys(cause.outcome.hint for cause in verdict.causes)
    parts += [f"\n{hint}\n" for hint in hints if hint]
    if verdict.example:
        parts.append(f"\n{verdict.example}\n")
    if verdict.notes:
        parts.append("\n" + "\n".join(verdict.notes) + "\n")
    return parts


def heading(cause: Cause, root: os.PathLike[str]) -> str:
    """Return the line that opens a cause: its ranks, its summary and the user's line."""
    outcome = cause.outcome
    path = outcome.path.removeprefix(os.path.join(root, ""))
    place = f" ({path}:{outcome.line})" if path else ""
    return cause.label(first_line(outcome.summary) + place)


def _fill(report: pytest.TestReport, item: pytest.Item, verdict: Verdict) -> None:
    """Give a report the verdict's outcome and text."""
    if verdict.status == "passed":
        return
    first = verdict.causes[0].outcome
    path, line = first.path or str(item.path), first.line or (item.location[1] or 0) + 1
    if verdict.status == "skipped":
        report.outcome, report.longrepr = "skipped", (path, line, f"Skipped: {first.summary}")
    elif verdict.status != "xfailed":
        parts = describe(verdict, item.config.rootpath)
        report.outcome = "failed"
        report.longrepr = compat.join_longreprs(parts, path, line, verdict.causes[0].headline)


def subtest_reports(item: pytest.Item, result: RequestResult) -> Iterator[pytest.TestReport]:
    """Yield one report for each subtest, merged over the ranks that reached it."""
    for same in _pair_subtests(result.subtests):
        outcomes = sorted((subtest.outcome for subtest in same), key=lambda outcome: outcome.rank)
        verdict = merge(outcomes, disconnected=result.disconnected)
        unfinished = verdict.status == "passed" and result.verdict.status != "passed"
        if verdict.status == "stopped" or (unfinished and len(same) < len(result.outcomes)):
            continue
        report = standalone_report(item, "call", verdict)
        if verdict.status == "xfailed" or (report.failed and verdict.xfail):
            reason = verdict.xfail.reason if verdict.xfail else verdict.causes[0].outcome.summary
            report.outcome, report.wasxfail = "skipped", reason
        elif report.passed and verdict.xfail and verdict.xfail.strict:
            report.outcome, report.longrepr = "failed", f"[XPASS(strict)] {verdict.xfail.reason}"
        elif report.passed and verdict.xfail:
            report.wasxfail = verdict.xfail.reason
        report.sections.extend(labelled_sections(outcomes).items())
        yield compat.as_subtest(report, same[0].context)


def _pair_subtests(subtests: Iterable[Subtest]) -> Iterable[list[Subtest]]:
    """Gather the ranks' reports of one subtest: the nth with a label, on each rank."""
    paired: dict[tuple[str, int], list[Subtest]] = {}
    seen: Counter[tuple[str, int]] = Counter()
    for subtest in subtests:
        label = repr(subtest.context)
        seen[label, subtest.outcome.rank] += 1
        paired.setdefault((label, seen[label, subtest.outcome.rank]), []).append(subtest)
    return paired.values()


def labelled_sections(outcomes: Iterable[RankOutcome]) -> dict[str, str]:
    """Join the ranks' report sections of each title, with every line labelled by its rank."""
    sections: dict[str, str] = {}
    for outcome in outcomes:
        for key, text in outcome.sections:
            sections[key] = sections.get(key, "") + label_lines(outcome.rank, text)
    return sections


def distinct_warnings(outcomes: Iterable[RankOutcome]) -> list[warnings.WarningMessage]:
    """Return the ranks' warnings, each once."""
    found = {
        (warning.text, warning.path, warning.line): warning
        for outcome in outcomes
        for warning in outcome.warnings
    }
    return [
        warnings.WarningMessage(
            warning.text, _warning_class(warning.classes), warning.path, warning.line
        )
        for warning in found.values()
    ]


def differing_parameters(outcomes: Sequence[RankOutcome]) -> str:
    """Say which of a test's parameters are not the same on all ranks; nothing if all are."""
    known = {outcome.rank: outcome.parameters for outcome in outcomes if outcome.parameters}
    parts = []
    for name in next(iter(known.values()), {}):
        by_value = group_ranks({rank: own.get(name) for rank, own in known.items()})
        if len(by_value) > 1:
            values = (f"{value} on {name_ranks(ranks)}" for value, ranks in by_value.items())
            parts.append(f"{name} is {abbreviate_list(list(values))}")
    if not parts:
        return ""
    return f"the ranks collected different parameters under one id: {'; '.join(parts)}"


def _warning_class(classes: list[list[str]]) -> type[Warning]:
    """Return the nearest of a warning's classes that this process has loaded."""
    for module, name in classes:
        kind = getattr(sys.modules.get(module), name, None)
        if isinstance(kind, type) and issubclass(kind, Warning):
            return kind
    return Warning


def keep_recording(item: pytest.Item, result: RequestResult) -> None:
    """Keep the events of the test's latest failed request, or else of its latest request."""
    kept, new = item.stash.get(RECORDING, None), result.recording
    if new is not None and (kept is None or new.has_failed or not kept.has_failed):
        item.stash[RECORDING] = new
