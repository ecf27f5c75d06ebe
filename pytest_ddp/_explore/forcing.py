"""Forcing one order on the ranks of a run."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from pytest_ddp._config.settings import Settings
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.sandbox import Sandbox
from pytest_ddp._protocol.watch import (
    FileOrder,
    GoOn,
    LateResult,
    Order,
    SeparateInterpreters,
    Watch,
)
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp._rules.standstill import Standstill, longest_stop
from pytest_ddp._run.steering import Steering
from pytest_ddp.trace.events import Event, FileAccessed, ResultHeld


class ForcedRun(Steering):
    """One more run of a test, on new ranks. With no order it is only recorded."""

    def __init__(self, order: Order | None, usual_seconds: float) -> None:
        stops = [order.first, order.second] if isinstance(order, FileOrder) else []
        late_site = order.site if isinstance(order, LateResult) else ""
        super().__init__(Watch(stops=stops, late_site=late_site))
        self.order = order
        #: The most by which its stops can make a step longer.
        self.extra_seconds = len(stops) * longest_stop(usual_seconds)
        #: For each rank that has stopped, the access at which it did.
        self.stopped_at: dict[int, FileAccessed] = {}
        #: The first rank made its access before the second made its own, if that ever came.
        self.went_first = False
        #: The label of the call whose result was kept back.
        self.held_call = ""
        #: The paths that were hidden from it, and what its sandbox has refused.
        self.hidden: Sequence[str] = ()
        self.refused: Sequence[str] = ()
        self._usual_seconds = usual_seconds
        self._standstill = Standstill(usual_seconds)
        self._gone_on: set[int] = set()

    @property
    def has_had_effect(self) -> bool:
        """Whether the run came to the accesses, or to the call, that the order is about."""
        if isinstance(self.order, FileOrder):
            return bool(self.stopped_at)
        return bool(self.held_call) or not isinstance(self.order, LateResult)

    def adapt(self, settings: Settings, sandbox: Sandbox) -> Settings:
        """Return the settings for this run, given the test's own."""
        seeds = ""
        if isinstance(self.order, SeparateInterpreters):
            seeds = "same" if self.order.same_seed else "own"
        return replace(
            settings, sandbox=sandbox, hash_seeds=seeds, extra_seconds=self.extra_seconds
        )

    def begin_request(self, request_id: int, world_size: int) -> None:
        super().begin_request(request_id, world_size)
        self._standstill, self._gone_on = Standstill(self._usual_seconds), set()

    def see(self, rank: int, event: Event) -> None:
        self._standstill.see(rank, event)
        if isinstance(event, FileAccessed) and event.stops:
            self.stopped_at[rank] = event
        elif isinstance(event, ResultHeld):
            self.held_call = event.label

    def act(self, ranks: Sequence[RankProcess], ledger: Ledger, finished: Collection[int]) -> None:
        order, stopped = self.order, self._standstill.stopped
        if not isinstance(order, FileOrder) or not stopped:
            return
        if len(stopped) == 2 or self._standstill.is_reached(ledger, finished):
            rank = order.first.rank if order.first.rank in stopped else order.second.rank
            self.went_first |= rank == order.first.rank and not self._gone_on
            self._gone_on.add(rank)
            self._standstill.note_going_on(rank)
            process = next(process for process in ranks if process.rank == rank)
            process.interrupts.send(GoOn(self.request_id))
