"""Reading the ranks' journals during a step, and deciding when a fault is certain."""

from collections.abc import Collection, Mapping, Sequence
from time import monotonic

from pytest_ddp._analyze import explanation
from pytest_ddp._analyze.deadlocks import Abandoned, Cycle, Due, Fault, diagnose, stuck
from pytest_ddp._analyze.ledger import Ledger, Mismatch
from pytest_ddp._process.rank_process import RankProcess
from pytest_ddp._protocol.messages import (
    Call,
    Example,
    Execute,
    Message,
    Outcome,
    Resume,
    Setup,
    Teardown,
)
from pytest_ddp._protocol.verdict import DIAGNOSIS

#: A wait is sampled, so it must be seen to last.
_CONFIRMATION = 0.2
#: How long a finished rank's other threads get to make a missing call.
_THREAD_PATIENCE = 5.0

_PHASES: dict[type[Message], tuple[str, Due]] = {
    Setup: ("its fixtures' setup", "none"),
    Call: ("the test", "own"),
    Resume: ("the test", "own"),
    Example: ("the example", "own"),
    Execute: ("the function", "own"),
    Teardown: ("its fixtures' teardown", "all"),
}


class CollectiveMonitor:
    def __init__(self, ranks: Sequence[RankProcess], world_size: int) -> None:
        self._ranks = ranks
        self._ledger = Ledger(world_size)
        self._phase, self._due = _PHASES[Setup]
        self._suspicion: tuple[Fault | None, float] = None, 0.0
        self._last_news = 0.0

    @property
    def is_settled(self) -> bool:
        """Whether the next test would find no call of this one."""
        ledger = self._ledger
        return ledger.usable and not ledger.mismatch() and not any(ledger.unpaired())

    def begin_test(self) -> None:
        self._ledger.begin_test()

    def start_afresh(self) -> None:
        """For ranks that have connected anew."""
        self._read({})
        self._ledger.start_afresh()

    def begin_step(self, step: int, request: Message) -> None:
        self._phase, self._due = _PHASES.get(type(request), _PHASES[Setup])
        self._suspicion, self._last_news = (None, 0.0), monotonic()
        self._ledger.begin_step(step)

    def examine(self, outcomes: Mapping[int, Outcome]) -> Outcome | None:
        """The failure that the records prove, if any. `outcomes` are those that have come in."""
        self._read(outcomes)
        ended = len(outcomes) == len(self._ranks)
        finished = self._finished([r for r, o in outcomes.items() if o.status == "passed"], ended)
        fault = diagnose(self._ledger, finished, self._due)
        if not self._is_certain(fault, outcomes, ended):
            return None
        assert fault is not None
        said = explanation.explain(fault, self._ledger, outcomes.keys(), self._phase)
        return Outcome(
            said.rank,
            "failed",
            said.headline,
            details=said.body,
            exception_name=DIAGNOSIS,
            fatal=True,
        )

    def all_stuck(self, pending: Collection[int], answered: Collection[int]) -> bool:
        """Whether every pending rank waits, in the end, for one that has answered."""
        return stuck(self._ledger, answered).keys() >= set(pending)

    def nobody_needs(self, answered: Collection[int]) -> bool:
        unpaired = self._ledger.unpaired()
        return self._ledger.usable and all(call.missing.isdisjoint(answered) for call in unpaired)

    def activity(self, answered: Collection[int]) -> str:
        """For a timeout; empty if no call is open."""
        if not self._ledger.usable or not any(self._ledger.unpaired()):
            return ""
        return explanation.activity(self._ledger, answered)

    def _read(self, outcomes: Mapping[int, Outcome]) -> None:
        for process in self._ranks:
            for lines in process.journal.chunks(whole_lines=True):
                self._ledger.read(process.rank, lines)
                self._last_news = monotonic()
        for rank, outcome in outcomes.items():
            if outcome.exception_name == "Crash":
                self._ledger.note_death(rank)

    def _finished(self, passed: list[int], ended: bool) -> list[int]:
        last_chance = ended and self._due == "all"
        if last_chance or (not ended and monotonic() - self._last_news > _THREAD_PATIENCE):
            return passed
        return [rank for rank in passed if not self._ledger.ranks[rank].has_threads]

    def _is_certain(
        self, fault: Fault | None, outcomes: Mapping[int, Outcome], ended: bool
    ) -> bool:
        troubled = any(outcome.status != "passed" for outcome in outcomes.values())
        if isinstance(fault, Mismatch):
            # A call made on an error's way out is that error's doing.
            return not (troubled and any(call.handling for call in fault.calls.values()))
        if fault is None or (troubled and not self._is_independent(fault, outcomes)):
            self._suspicion = None, 0.0
            return False
        if ended:
            return isinstance(fault, Abandoned)
        if fault != self._suspicion[0]:
            self._suspicion = fault, monotonic()
        return monotonic() - self._suspicion[1] >= _CONFIRMATION

    def _is_independent(self, fault: Abandoned | Cycle, outcomes: Mapping[int, Outcome]) -> bool:
        """Whether the fault stands although some rank has failed or skipped."""
        if any(outcome.status == "failed" for outcome in outcomes.values()):
            return False
        calls = [fault.call] if isinstance(fault, Abandoned) else list(fault.waits.values())
        gone = {rank for rank, outcome in outcomes.items() if outcome.status != "passed"}
        return all(gone.isdisjoint({call.entry.rank, *call.missing}) for call in calls)
