"""What an audit comes to: a result for each check, and its findings with one for each bug."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pytest_ddp._common.text import first_line, table
from pytest_ddp._rules import audit as rules
from pytest_ddp._rules.recording import Recording
from pytest_ddp.trace import Finding

#: In the order in which they are made. The job's first run serves those up to "wandb".
CHECKS = (
    "run", "sync", "data", "rng", "wandb",
    "odd-ranks", "nodes", "srun", "orders", "world-sizes", "preemption",
)  # fmt: skip
FIRST_RUN = CHECKS[:5]
Status = Literal["passed", "failed", "not checked"]


class CheckResult(NamedTuple):
    """One line of the summary."""

    name: str
    status: Status
    #: What was tried, what was found, or why nothing could be.
    note: str


class Plot(NamedTuple):
    """One quantity in two runs."""

    title: str
    #: By the label of each run, its value in each optimizer step.
    lines: dict[str, dict[int, float]]


@dataclass
class Entry:
    """One bug."""

    finding: Finding
    check: str
    #: The command that runs only the check which has found it.
    replay: str = ""
    #: The whole path of the file in `finding.where`, if that is known.
    path: str = ""
    #: If a run has failed, what is equal for all runs that fail in that way; and what it did.
    failure: Hashable = None
    recording: Recording | None = None
    plots: Sequence[Plot] = ()
    #: What the same bug has given in later checks.
    echoes: list["Entry"] = field(default_factory=list)

    def __str__(self) -> str:
        lines = f"{self.finding.severity}: {self.finding}", *self.effects, f"Replay: {self.replay}"
        return "\n".join(lines)

    @property
    def effects(self) -> list[str]:
        """A line for each echo that says something else than the finding does."""
        others = (echo for echo in self.echoes if echo.finding.code != self.finding.code)
        return [f"Also seen by {own.check}: {first_line(own.finding.message)}" for own in others]

    def explains(self, later: "Entry") -> bool:
        known, new = self.finding, later.finding
        if self.check == later.check:
            return str(known) == str(new)
        if (known.severity, new.severity) == ("warning", "error"):
            return False
        if self.failure and self.failure == later.failure:
            return True
        is_effect = self.check in FIRST_RUN and rules.follows_from(known, new)
        return is_effect or rules.is_same_fault(known, new)


@dataclass
class AuditReport:
    """`str()` gives all findings, and then a line for each check."""

    #: Whether warnings count as errors.
    is_strict: bool = False
    checks: list[CheckResult] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    #: How the audit has come to its verdicts, such as what a comparison has left out.
    remarks: list[str] = field(default_factory=list)
    #: What the ranks did in the job's first run.
    recording: Recording | None = None

    @property
    def findings(self) -> list[Finding]:
        return [entry.finding for entry in self.entries]

    @property
    def has_failed(self) -> bool:
        """An audit that could make none of its checks is no pass either."""
        has_checked = any(check.status != "not checked" for check in self.checks)
        return any(map(self.counts, self.findings)) or not has_checked

    def counts(self, finding: Finding) -> bool:
        return self.is_strict or finding.severity == "error"

    def add(self, new: Entry) -> bool:
        """Keep an entry, and say whether it is another bug than those that are known."""
        known = next((entry for entry in self.entries if entry.explains(new)), None)
        if known is None:
            self.entries.append(new)
        elif new.check not in (entry.check for entry in (known, *known.echoes)):
            known.echoes.append(new)
        return known is None

    def conclude(self, check: str, note: str, *, is_checked: bool = True) -> CheckResult:
        """Add a check's line. If it has found something, the line has the codes."""
        seen = [e.finding for e in self.entries if check in (x.check for x in (e, *e.echoes))]
        if failing := [finding.code for finding in seen if self.counts(finding)]:
            result = CheckResult(check, "failed", ", ".join(dict.fromkeys(failing)))
        else:
            warned = dict.fromkeys(e.finding.code for e in self.entries if e.check == check)
            if warned:  # The note of a pass would claim too much.
                note = f"with a warning: {', '.join(warned)}" + f"; {note}" * (not is_checked)
            result = CheckResult(check, "passed" if is_checked else "not checked", note)
        self.checks.append(result)
        return result

    @property
    def headline(self) -> str:
        errors = sum(finding.severity == "error" for finding in self.findings)
        counts = _counted(errors, "error"), _counted(len(self.entries) - errors, "warning")
        made = sum(check.status != "not checked" for check in self.checks)
        if not (made or self.entries):
            return "no verdict, since no check could be made"
        return f"{' and '.join(counts)}, from {made} of {_counted(len(self.checks), 'check')}"

    def __str__(self) -> str:
        lines = table(("check", "result", ""), self.checks)
        parts = [f"the audit has found {self.headline}", *map(str, self.entries), lines]
        return "\n\n".join([*parts, *self.remarks])

    def as_json(self) -> dict[str, Any]:
        return {
            "version": 1,
            "checks": [check._asdict() for check in self.checks],
            "findings": list(self._findings_as_json()),
        }

    def _findings_as_json(self) -> Iterator[dict[str, Any]]:
        fields = "code", "severity", "message", "cause", "remedy", "where", "details", "step"
        for entry in self.entries:
            found = {name: getattr(entry.finding, name) for name in fields}
            checks = [own.check for own in (entry, *entry.echoes)]
            ranks = list(entry.finding.ranks)
            yield found | {"ranks": ranks, "checks": checks, "replay": entry.replay}


def _counted(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"
