"""`Finding`, the one type for "something is wrong", and how a report shows it."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from pytest_ddp._common import cautions


@dataclass(frozen=True)
class Finding:
    """One fault that a check, a rule or the diagnosis has found. `str()` gives its report."""

    #: Names the kind of fault, such as "same-samples". `accept=` takes it.
    code: str
    #: What is wrong, in one line.
    message: str
    _: KW_ONLY
    #: The evidence, such as a table. It may have several lines.
    details: str = ""
    #: Why it happened, if there is evidence for that, and what to do about it.
    cause: str = ""
    remedy: str = ""
    #: The user's line, as in "train.py:41".
    where: str = ""
    ranks: Sequence[int] = ()
    #: The optimizer step in which it first shows.
    step: int | None = None
    #: A warning is true, but is what the common trainers do by default. Either fails a test.
    severity: Literal["error", "warning"] = "error"

    def __str__(self) -> str:
        first, _, rest = str(self.message).partition("\n")
        place = f" ({self.where})" if self.where not in first else ""
        lines = [f"{first}{place} [{self.code}]", rest, self.details]
        for label, text in (("Cause", self.cause), ("Remedy", self.remedy)):
            if text:
                lines.append(f"{label}: {text.removesuffix('.')}.")
        return "\n".join(filter(None, lines))


@dataclass(frozen=True)
class LikelyCause:
    """A cause with its remedy, for code that chooses among several before it makes the finding."""

    text: str
    remedy: str
    #: As in `Finding`.
    severity: Literal["error", "warning"] = "error"

    def finding(
        self,
        code: str,
        message: str,
        *details: str,
        where: str = "",
        ranks: Sequence[int] = (),
        step: int | None = None,
    ) -> Finding:
        """Return the finding that has this cause. Each detail that is not empty gets a line."""
        return Finding(
            code,
            message,
            details="\n".join(filter(None, details)),
            cause=self.text,
            remedy=self.remedy,
            where=where,
            ranks=tuple(ranks),
            step=step,
            severity=self.severity,
        )


def render(findings: Iterable[Finding]) -> str:
    """Return the report on these findings, in their order."""
    return "\n\n".join(map(str, findings))


def raise_unless_accepted(
    findings: Iterable[Finding], from_error: BaseException | None = None
) -> None:
    """Raise one `AssertionError` for all the findings whose codes the test does not accept.

    `from_error` is an error of the user's code that led to them, whose traceback is then shown too.
    """
    __tracebackhide__ = True
    if unaccepted := [finding for finding in findings if not cautions.accepts(finding.code)]:
        raise AssertionError(render(unaccepted)) from from_error
