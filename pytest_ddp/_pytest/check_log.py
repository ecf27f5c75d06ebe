"""Holding what a test asked to have checked against what its ranks did check.

A test is judged as a whole, since it may train in one call or example and only evaluate in the
next. A fixture of a wider scope has a log of its own, which counts for each test that takes the
fixture, and not just for the first. This module imports no torch, since every run's summary uses
it.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pytest

from pytest_ddp._common import cautions
from pytest_ddp._config.keys import ON_RANKS, OPTIONS, SETTINGS
from pytest_ddp._config.settings import CHECKS, Settings
from pytest_ddp._protocol.replies import Notice, RankOutcome

#: The attribute of a report, which xdist passes on: whether each option's check compared anything.
_ATTRIBUTE = "ddp_checked"
#: Likewise, set if the test has used virtual GPUs.
_VIRTUAL_ATTRIBUTE = "ddp_virtual"
_LOG: "pytest.StashKey[CheckLog]" = pytest.StashKey()
#: The logs of the wider fixtures that have been set up, and not yet torn down.
_FIXTURE_LOGS: "pytest.StashKey[dict[pytest.FixtureDef[Any], CheckLog]]" = pytest.StashKey()
_NO_CALL = "the test ran nothing on its ranks with it; call run or run_script"
_NEVER_MET = (
    "the ranks' records never met, since a rank's process was replaced or left without its exit "
    "handlers; let every rank return"
)
_SCRIPT_FAILED = (
    "the script failed, which check=False did not raise ({}); fix the script, or expect the "
    "failure with pytest.raises(RankError) in place of check=False"
)
_WATCHED_BY_SYNC = (
    "It watches the body and function-scoped fixtures, and no fixture of wider scope."
)
_WATCHED_BY_OTHERS = "It watches the test's body, and no fixture."


@dataclass
class _Demand:
    """A check that a marker or `using` has named, and how the calls under it have gone."""

    #: Why the check has compared nothing so far. Empty if no call has shown a reason.
    reason: str = ""
    has_calls: bool = False
    #: It was named for several ranks. At world size 1 there is nothing to compare, on purpose.
    expects_peers: bool = False
    #: The calls that ran it on several ranks, less those that failed as the test expected.
    calls_with_peers: int = 0
    is_settled: bool = False

    @property
    def is_unmet(self) -> bool:
        is_due = self.calls_with_peers > 0 if self.has_calls else self.expects_peers
        return is_due and not self.is_settled

    def absorb(self, other: "_Demand") -> None:
        self.reason = self.reason or other.reason
        self.has_calls |= other.has_calls
        self.expects_peers |= other.expects_peers
        self.calls_with_peers += other.calls_with_peers
        self.is_settled |= other.is_settled


class CheckLog:
    """What the ranks have told of their checks and features, during one run of one test."""

    def __init__(self, item: pytest.Item, fixture: pytest.FixtureRequest | None = None) -> None:
        self._item, self._fixture = item, fixture
        self._settings = None if fixture else item.stash.get(SETTINGS, None)
        self._options = item.config.stash[OPTIONS]
        #: By check, and by whether `using` names it rather than a marker.
        self._demands: dict[tuple[str, bool], _Demand] = {}
        self._compared: set[str] = set()
        #: The texts of the notices that fail the test, and whether each has yet to be reported.
        self._bugs: dict[str, bool] = {}
        self._unchecked: dict[str, bool] = {}
        #: Likewise, the texts that are only shown.
        self._alone: dict[str, bool] = {}
        self._remarks: dict[str, bool] = {}
        self._has_calls = False
        self._was_virtual = False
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

    @classmethod
    @contextmanager
    def of_fixture(
        cls, item: pytest.Item, fixturedef: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
    ) -> Iterator[None]:
        """Log the block's calls as those of a wider fixture, which `item` happens to set up."""
        own, item.stash[_LOG] = cls.of(item), cls(item, request)
        item.config.stash.setdefault(_FIXTURE_LOGS, {})[fixturedef] = item.stash[_LOG]
        try:
            yield
        finally:
            item.stash[_LOG] = own

    @staticmethod
    def forget_fixture(config: pytest.Config, fixturedef: "pytest.FixtureDef[Any]") -> None:
        config.stash.get(_FIXTURE_LOGS, {}).pop(fixturedef, None)

    def settings_for_calls(self, own: Settings) -> Settings:
        """Give a wider fixture's calls the checks of all its tests, whichever of them is first."""
        if self._fixture is None:
            return own
        users = filter(self._is_taken_by, self._item.session.items)
        wanted = [own, *(item.stash[SETTINGS] for item in users if SETTINGS in item.stash)]
        on: dict[str, Any] = {check: any(getattr(s, check) for s in wanted) for check in CHECKS}
        named = {c for c in CHECKS for s in wanted if c in s.named and getattr(s, c)}
        on["rules"] = tuple({id(rule): rule for s in wanted for rule in s.rules}.values())
        return replace(own, named=own.named.difference(CHECKS) | named, **on)

    def absorb_fixtures(self) -> None:
        """Count the calls of the test's wider fixtures as its own."""
        logs = self._item.config.stash.get(_FIXTURE_LOGS, {}).values()
        for log in (log for log in logs if log._is_taken_by(self._item)):
            self._compared |= log._compared
            self._has_calls |= log._has_calls
            self._was_virtual |= log._was_virtual
            self._bugs = log._bugs | self._bugs
            self._unchecked = log._unchecked | self._unchecked
            for (check, by_using), demand in log._demands.items():
                if by_using or (check, False) in self._demands:
                    self._demands.setdefault((check, by_using), _Demand()).absorb(demand)

    def expect(self, settings: Settings) -> None:
        """Note the checks that these settings name, even if no call is ever made with them."""
        for check, demand in self._demands_of(settings):
            demand.expects_peers |= _has_peers(settings, check)

    def add(self, settings: Settings, outcomes: Iterable[RankOutcome]) -> None:
        """Take in one step that the ranks have made under these settings."""
        self._has_calls = True
        self._was_virtual |= settings.device == "virtual"
        notices = [notice for outcome in outcomes for notice in outcome.notices]
        compared = {notice.setting for notice in notices if notice.kind == "compared"}
        reasons = {one.setting: one.text for one in reversed(notices) if one.kind == "idle"}
        compared -= reasons.keys() & {"rules"}  # Each of the user's rules must have had its say.
        self._compared |= compared
        for check, demand in self._demands_of(settings):
            demand.calls_with_peers += _has_peers(settings, check)
            demand.has_calls = True
            demand.is_settled |= check in compared or "unchecked" in settings.accept
            demand.reason = demand.reason or reasons.get(check, "")
        for notice in notices:
            if notice.kind == "alone":
                self._alone[notice.text] = True
            elif notice.kind in ("bug", "remark"):
                (self._bugs if notice.kind == "bug" else self._remarks).setdefault(
                    notice.text, True
                )
            elif notice.kind == "unchecked" or (notice.kind == "off" and _wants(settings, notice)):
                self._unchecked.setdefault(notice.text, True)
                self._settle(settings, notice.setting)

    def excuse(self, settings: Settings) -> None:
        """Expect no comparison from the last call, whose failure was raised or injected."""
        for check, demand in self._demands_of(settings):
            demand.calls_with_peers -= _has_peers(settings, check)

    def note_failed_script(self, settings: Settings, headline: str) -> None:
        """Note a failure that the test may never look at, and that therefore excuses nothing."""
        for _, demand in self._demands_of(settings):
            demand.reason = _SCRIPT_FAILED.format(headline)

    def raise_for_notices(self) -> None:
        """Fail for a bug of the plugin's, a feature that is off, or an idle `assert_*` function."""
        __tracebackhide__ = True
        if bugs := self.take_bugs():
            pytest.fail(bugs, pytrace=False)
        for text in _take(self._unchecked):
            cautions.nothing_compared(text)
        for text in _take(self._remarks):
            cautions.remark(text)
        for text in _take(self._alone):
            cautions.issue_at_size_one(text)

    def take_bugs(self) -> str:
        """Return the report on the plugin's own errors, of those that are not yet reported."""
        return "\n\n".join(_take(self._bugs))

    def judge(self) -> None:
        """Fail a test that has passed so far, unless all that it asked for was done."""
        # This frame is not hidden, since pytest complains of a traceback with no other.
        self.raise_for_notices()
        texts = []
        for (check, _), demand in self._demands.items():
            if demand.is_unmet:
                demand.is_settled = True
                reason = demand.reason or (_NEVER_MET if demand.has_calls else _NO_CALL)
                if self._item.stash.get(ON_RANKS, False):
                    watched = _WATCHED_BY_SYNC if check == "check_sync" else _WATCHED_BY_OTHERS
                    reason += f"\n{watched}"
                texts.append(f"{check} compared nothing: {reason}")
        if self._settings and self._settings.inject and not (self._has_calls or self.has_passed):
            texts.append(f"inject= fired no fault: {_NO_CALL}")
        for text in dict.fromkeys(texts):
            cautions.nothing_compared(text)

    def count_in(self, report: pytest.TestReport) -> None:
        """Put on the report of the test's call what the summary needs."""
        if self._was_virtual and not report.skipped:
            setattr(report, _VIRTUAL_ATTRIBUTE, True)
        if self._settings is not None or self._has_calls:
            checks = [check for check in CHECKS if getattr(self._options, check)]
            if checks:
                setattr(report, _ATTRIBUTE, {check: check in self._compared for check in checks})

    def _demands_of(self, settings: Settings) -> Iterator[tuple[str, _Demand]]:
        """Yield the demands that a call with these settings counts for."""
        for check in (*CHECKS, "rules"):
            own = self._settings
            # A fixture's log keeps count for any test that may name the check.
            if self._fixture or (own and check in own.named and getattr(own, check)):
                yield check, self._demands.setdefault((check, False), _Demand())
            if check in settings.named_by_using and getattr(settings, check):
                yield check, self._demands.setdefault((check, True), _Demand())

    def _settle(self, settings: Settings, settled: str) -> None:
        for check, demand in self._demands_of(settings):
            demand.is_settled |= check == settled

    def _is_taken_by(self, item: pytest.Item) -> bool:
        """Say whether a test takes the fixture that this is the log of."""
        assert self._fixture is not None
        is_named = self._fixture.fixturename in getattr(item, "fixturenames", ())
        return is_named and self._fixture.node in item.listchain()


def summary_lines(reports: Sequence[object], *, all_are_virtual: bool) -> Iterator[str]:
    """Say if GPUs were virtual, and which tests each check that an option turned on has checked."""
    virtual = {getattr(r, "nodeid", "") for r in reports if hasattr(r, _VIRTUAL_ATTRIBUTE)}
    if virtual or all_are_virtual:
        tests = "this run" if all_are_virtual else f"{len(virtual)} test{'s' * (len(virtual) > 1)}"
        yield f"ddp: the GPUs of {tests} were virtual, and computed on the CPU"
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


def _has_peers(settings: Settings, check: str) -> bool:
    return bool(getattr(settings, check)) and (settings.world_size > 1 or check == "rules")


def _wants(settings: Settings, notice: Notice) -> bool:
    """Say whether the test, or an option, has asked for the feature that is off."""
    if notice.setting != "check_collectives":
        return True  # The checks are off by default.
    return settings.check_collectives and (notice.setting in settings.named or settings.explore)


def _take(texts: dict[str, bool]) -> list[str]:
    found = [text for text, is_new in texts.items() if is_new]
    texts.update(dict.fromkeys(found, False))
    return found
