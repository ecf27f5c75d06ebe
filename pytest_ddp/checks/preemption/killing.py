"""Killing all of a job's processes at one moment."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pytest_ddp._common.process_trees import kill_together
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.watch import Stop, Watch
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp._rules.moments import Moment
from pytest_ddp._rules.standstill import Standstill
from pytest_ddp._run.steering import Steering
from pytest_ddp.trace.events import Event, FileAccessed


class Killer(Steering):
    """Stops a thread at the moment, lets all others get as far as they can, and then kills.

    That is the worst that the others can do, such as marking a checkpoint whole which is not.
    """

    def __init__(self, watch: Watch, moment: Moment, usual_seconds: float) -> None:
        rank, access, halfway = moment
        super().__init__(
            replace(watch, stops=[Stop(rank, access.site, access.occurrence, halfway)])
        )
        self._standstill = Standstill(usual_seconds)
        #: The access as this run has made it. None until the job is killed there.
        self.killed_at: FileAccessed | None = None

    def see(self, rank: int, event: Event) -> None:
        self._standstill.see(rank, event)

    def act(self, ranks: Sequence[RankProcess], ledger: Ledger, finished: Collection[int]) -> None:
        stopped = self._standstill.stopped
        if stopped and self.killed_at is None and self._standstill.is_reached(ledger, finished):
            (self.killed_at,) = stopped.values()
            kill_together(p.child.pid for p in ranks if p.child.pid and p.child.code is None)
