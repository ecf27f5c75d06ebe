"""Building the AssertionError that a check raises, and the class of its warnings."""

from dataclasses import dataclass

from pytest_ddp._common.cautions import UncheckedWarning as UncheckedWarning


@dataclass(frozen=True)
class LikelyCause:
    """What probably made a check fail, and how to fix it. Neither text ends in a full stop."""

    text: str
    remedy: str


def failure(headline: str, cause: LikelyCause, *details: str) -> AssertionError:
    """Build an error with one line each for the headline, the details, the cause and the remedy.

    Empty details are left out.
    """
    lines = [headline, *filter(None, details), f"Cause: {cause.text}.", f"Remedy: {cause.remedy}."]
    return AssertionError("\n".join(lines))
