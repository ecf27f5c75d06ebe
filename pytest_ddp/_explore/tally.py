"""Counting the orders that were tried and left, for the end of the terminal's report."""

from collections.abc import Iterable, Iterator

import pytest

#: The attribute of a test's report, which xdist passes on, that holds the numbers.
_ATTRIBUTE = "ddp_orders"
_NUMBERS = pytest.StashKey[list[int]]()


def count(
    item: pytest.Item, *, tried: int = 0, left: int = 0, missed: int = 0, unexplored: int = 0
) -> None:
    """Add to the numbers of the test that is running. `unexplored` is 1 if it was given up on."""
    before, more = item.stash.get(_NUMBERS, [0] * 4), (tried, left, missed, unexplored)
    item.stash[_NUMBERS] = [a + b for a, b in zip(before, more, strict=True)]


def move_to_report(item: pytest.Item, report: pytest.TestReport) -> None:
    if _NUMBERS in item.stash:
        setattr(report, _ATTRIBUTE, item.stash[_NUMBERS])
        del item.stash[_NUMBERS]


def summary_lines(reports: Iterable[object]) -> Iterator[str]:
    """Yield a line with the totals, and one for each test that passed with orders left."""
    explored = [r for r in reports if isinstance(r, pytest.TestReport) and hasattr(r, _ATTRIBUTE)]
    if not explored:
        return
    numbers = (getattr(report, _ATTRIBUTE) for report in explored)
    tried, left, missed, unexplored = map(sum, zip(*numbers, strict=True))
    total = len(explored)
    tests = f"{total} {'test' if total == 1 else 'tests'}"
    tests = f"{total - unexplored} of {tests}" if unexplored else tests
    in_vain = f" ({missed} did not come up again)" if missed else ""
    yield f"ddp: explored {tests}; orders tried: {tried}{in_vain}, left: {left}"
    for report in explored:
        tried, left, *_ = getattr(report, _ATTRIBUTE)
        if left and report.passed:
            yield (
                f"ddp: {report.nodeid} passed with {left} of its {tried + left} orders left; "
                "raise --ddp-explore-limit to try them, and --ddp-budget if that is set"
            )
