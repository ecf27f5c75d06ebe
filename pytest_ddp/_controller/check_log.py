"""Holding what a test asked to have checked against what its ranks did check.

A test is judged as a whole, since it may train in one call or example and only evaluate in the
next. This module imports no torch, since every run's summary uses it.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import pytest

from pytest_ddp._common import cautions
from pytest_ddp._config.keys import OPTIONS, SETTINGS
from pytest_ddp._config.settings import CHECKS, Settings
from pytest_ddp._protocol.replies import Notice, RankOutcome

#: The attribute of a report, which xdist passes on: whether each option's check compared anything.
_ATTRIBUTE = "ddp_checked"
_LOG: "pytest.StashKey[CheckLog]" = pytest.StashKey()
_NO_CALL = "the test ran nothing on its ranks with it; call run or run_script"
_NEVER_MET = (
    "the ranks' records never met, since a rank's process was replaced or left without its exit "
    "handlers; let every rank return"
)


@dataclass
class _Demand:
    """A check that a marker or `using` has named, and how the calls under it have gone."""

    #: Why the check has compared nothing so far. Empty if no call has shown a reason.
    reason: str = ""
    has_calls: bool = False
    #: A call had peers to compare. At world size 1 none has, on purpose.
    has_peers: bool = False
    is_settled: bool = False


class CheckLog:
    """What the ranks have told of their checks and features, during one run of one test."""

    def __init__(self, item: pytest.Item) -> None:
        self._settings = item.stash.get(SETTINGS, None)
        self._options = item.config.stash[OPTIONS]
        #: By check, and by whether `using` names it rather than a marker.
        self._demands: dict[tuple[str, bool], _Demand] = {}
        self._compared: set[str] = set()
        #: The texts of the notices that fail the test, and whether each has yet to be reported.
        self._bugs: dict[str, bool] = {}
        self._unchecked: dict[str, bool] = {}
        self._has_calls = False
        #: The test's call phase has passed, and `judge` has found nothing wrong with it.
        self.has_passed = False
        if self._settings is not None:
            self.expect(self._settings)

    @classmethod
    def of(cls, item: pytest.Item) -> "CheckLog":
        if _LOG not in item.stash:
            item.stash[_LOG] = cls(item)
        return item.stash[_LOG]

    @staticmethod
    def forget(item: pytest.Item) -> None:
        if _LOG in item.stash:
            del item.stash[_LOG]

    def expect(self, settings: Settings) -> None:
        """Note the checks that these settings name, even if no call is ever made with them."""
        for _, demand in self._demands_of(settings):
            demand.has_peers |= not demand.has_calls and settings.world_size > 1

    def add(self, settings: Settings, outcomes: Iterable[RankOutcome]) -> None:
        """Take in one step that the ranks have made under these settings."""
        self._has_calls = True
        notices = [notice for outcome in outcomes for notice in outcome.notices]
        compared = {notice.setting for notice in notices if notice.kind == "compared"}
        reasons = {one.setting: one.text for one in reversed(notices) if one.kind == "idle"}
        self._compared |= compared
        for check, demand in self._demands_of(settings):
            had_peers = demand.has_calls and demand.has_peers
            demand.has_peers = had_peers or (getattr(settings, check) and settings.world_size > 1)
            demand.has_calls = True
            demand.is_settled |= check in compared
            demand.reason = demand.reason or reasons.get(check, "")
        for notice in notices:
            if notice.kind == "bug":
                self._bugs.setdefault(notice.text, True)
            elif notice.kind == "unchecked" or (notice.kind == "off" and _wants(settings, notice)):
                self._unchecked.setdefault(notice.text, True)
                self._settle(settings, notice.setting)

    def excuse(self, settings: Settings) -> None:
        """Note that a call has failed. If the test passes, it expected that, and no comparison."""
        self._settle(settings, *CHECKS)

    def raise_for_notices(self) -> None:
        """Fail for a bug of the plugin's, a feature that is off, or an idle `assert_*` function."""
        __tracebackhide__ = True
        if bugs := self.take_bugs():
            pytest.fail(bugs, pytrace=False)
        for text in _take(self._unchecked):
            cautions.nothing_compared(text)

    def take_bugs(self) -> str:
        """Return the report on the plugin's own errors, of those that are not yet reported."""
        return "\n\n".join(_take(self._bugs))

    def judge(self) -> None:
        """Fail a test that has passed so far, unless all that it asked for was done."""
        # This frame is not hidden, since pytest complains of a traceback with no other.
        self.raise_for_notices()
        texts = []
        for (check, _), demand in self._demands.items():
            if demand.has_peers and not demand.is_settled:
                demand.is_settled = True
                reason = demand.reason or (_NEVER_MET if demand.has_calls else _NO_CALL)
                texts.append(f"{check} compared nothing: {reason}")
        if self._settings and self._settings.inject and not (self._has_calls or self.has_passed):
            texts.append(f"inject= fired no fault: {_NO_CALL}")
        for text in dict.fromkeys(texts):
            cautions.nothing_compared(text)

    def count_in(self, report: pytest.TestReport) -> None:
        """Put on the report of the test's call what the summary needs."""
        if self._settings is not None or self._has_calls:
            checks = [check for check in CHECKS if getattr(self._options, check)]
            if checks:
                setattr(report, _ATTRIBUTE, {check: check in self._compared for check in checks})

    def _demands_of(self, settings: Settings) -> Iterator[tuple[str, _Demand]]:
        """Yield the demands that a call with these settings counts for."""
        for check in CHECKS:
            if self._settings and check in self._settings.named and getattr(self._settings, check):
                yield check, self._demands.setdefault((check, False), _Demand())
            if check in settings.named_by_using and getattr(settings, check):
                yield check, self._demands.setdefault((check, True), _Demand())

    def _settle(self, settings: Settings, *checks: str) -> None:
        for check, demand in self._demands_of(settings):
            demand.is_settled |= check in checks


def summary_lines(reports: Iterable[object]) -> Iterator[str]:
    """Yield a line for each check that an option has turned on, with the tests that it checked."""
    counted = [r for r in reports if isinstance(r, pytest.TestReport) and hasattr(r, _ATTRIBUTE)]
    for check in CHECKS:
        by_test = {
            report.nodeid: compared
            for report in counted
            if (compared := getattr(report, _ATTRIBUTE).get(check)) is not None
            and (compared or report.passed)
        }
        if total := len(by_test):
            checked = sum(by_test.values())
            line = f"ddp: {check} checked {checked} of {total} {'test' if total == 1 else 'tests'}"
            idle = f"; {total - checked} passed with no training that it could compare"
            yield line + idle * (checked < total)


def _wants(settings: Settings, notice: Notice) -> bool:
    """Say whether the test, or an option, has asked for the feature that is off."""
    if notice.setting != "check_collectives":
        return True  # The checks are off by default.
    return settings.check_collectives and (notice.setting in settings.named or settings.explore)


def _take(texts: dict[str, bool]) -> list[str]:
    found = [text for text, is_new in texts.items() if is_new]
    texts.update(dict.fromkeys(found, False))
    return found
