"""Building the AssertionError that a check raises, and the class of its warnings."""

from pytest_ddp.trace.finding import LikelyCause as LikelyCause


def failure(headline: str, cause: LikelyCause, *details: str) -> AssertionError:
    """Build an error with one line each for the headline, the details, the cause and the remedy.

    Empty details are left out.
    """
    lines = [headline, *filter(None, details), f"Cause: {cause.text}.", f"Remedy: {cause.remedy}."]
    return AssertionError("\n".join(lines))
