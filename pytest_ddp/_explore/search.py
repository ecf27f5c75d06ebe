"""Trying orders until one fails, and making sure that the order is why."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from pytest_ddp._explore.forcing import ForcedRun
from pytest_ddp._protocol.watch import FileOrder, Order, SeparateInterpreters
from pytest_ddp._pytest.output import Progress

F = TypeVar("F")
#: A failure that took longer than this, such as a timeout, is not made to happen a second time.
_SECONDS_TO_CONFIRM = 20.0


@dataclass(frozen=True)
class Finding(Generic[F]):
    """A failure under an order, of a test that passes on new ranks otherwise."""

    run: ForcedRun
    failure: F
    #: Whether it failed a second time under that order. None if that was not tried.
    is_confirmed: bool | None


@dataclass
class Outcome(Generic[F]):
    """What has come of exploring."""

    tried: int = 0
    #: Those that were not tried, unless a race made them needless.
    left: int = 0
    #: The orders whose accesses or calls did not come up again.
    missed: int = 0
    finding: Finding[F] | None = None
    #: Set if the test fails on being run again, whatever the order.
    unrepeatable: F | None = None
    passed: list[Order] = field(default_factory=list)

    def add(self, more: "Outcome[F]") -> None:
        """Take in what has come of exploring further, from other files."""
        self.tried, self.missed = self.tried + more.tried, self.missed + more.missed
        self.finding, self.left = more.finding, 0 if more.finding else self.left + more.left


class Search(Generic[F]):
    """`attempt` makes one run of the test, and returns its failure if it has one."""

    def __init__(
        self, attempt: Callable[[ForcedRun], F | None], usual_seconds: float, progress: Progress
    ) -> None:
        self._attempt, self._usual_seconds, self._progress = attempt, usual_seconds, progress

    def try_orders(self, orders: Sequence[Order], limit: int) -> Outcome[F]:
        """Try at most `limit` of the orders. One in separate interpreters is tried beyond that."""
        apart = [order for order in orders if isinstance(order, SeparateInterpreters)]
        chosen = [*[order for order in orders if order not in apart][:limit], *apart]
        outcome: Outcome[F] = Outcome(left=len(orders))
        for order in chosen:
            run, failure = self._run(order, f"order {outcome.tried + 1} of {len(chosen)}")
            outcome.tried, outcome.left = outcome.tried + 1, outcome.left - 1
            if failure is None:
                outcome.missed += not run.has_had_effect
                outcome.passed.append(order)
                continue
            outcome.finding = self._examine(run, failure)
            if outcome.finding is None:
                outcome.unrepeatable = failure
            else:
                outcome.left = 0
            break
        return outcome

    def _examine(self, run: ForcedRun, failure: F) -> Finding[F] | None:
        """Find a run on new ranks that passes. If there is none, the order is not to blame."""
        order = run.order
        if order == SeparateInterpreters():
            alike, failure_alike = self._run(SeparateInterpreters(same_seed=True))
            if failure_alike is None:
                return self._confirm(run, failure)
            run, failure = alike, failure_alike
        # A race can also fail a run in which nothing is forced, and so one failure proves little.
        controls = [None, order.reversed() if isinstance(order, FileOrder) else None, None]
        if any(self._run(control)[1] is None for control in controls):
            return self._confirm(run, failure)
        return None

    def _confirm(self, run: ForcedRun, failure: F) -> Finding[F]:
        if run.longest_request > _SECONDS_TO_CONFIRM:
            return Finding(run, failure, None)
        return Finding(run, failure, self._run(run.order)[1] is not None)

    def _run(
        self, order: Order | None, text: str = "looking into a failure"
    ) -> tuple[ForcedRun, F | None]:
        run = ForcedRun(order, self._usual_seconds)
        self._progress.begin_run(text, run.extra_seconds)
        return run, self._attempt(run)
