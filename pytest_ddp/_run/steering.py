"""Following what ranks do under a `Watch`, and acting on it while they run."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from pytest_ddp._common import clock
from pytest_ddp._process.rank_process import RankProcess
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp.trace.events import (
    CallBegan,
    Event,
    FileAccessed,
    OptimizerStepped,
    ResultHeld,
    SignalHandled,
)

_KEPT = (
    CallBegan,
    FileAccessed,
    OptimizerStepped,
    ResultHeld,
    SignalHandled,
)


@dataclass
class RecordedStep:
    """What the ranks did in one step."""

    request_id: int
    #: For each rank, its calls and all that the `Watch` has added.
    journals: list[list[Event]]
    began: float = field(default_factory=clock.seconds)
    seconds: float = 0.0


class Steering:
    """Records each step that is taken under it. A subclass also steps in."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        self.steps: list[RecordedStep] = []

    @property
    def longest_request(self) -> float:
        """The seconds that its longest step took."""
        return max((step.seconds for step in self.steps), default=0.0)

    def events(self) -> Iterator[tuple[int, Event]]:
        """Yield all that was recorded, each event after its rank."""
        for step in self.steps:
            for rank, journal in enumerate(step.journals):
                yield from ((rank, event) for event in journal)

    def accesses(self) -> Iterator[tuple[int, FileAccessed]]:
        return ((r, one) for r, one in self.events() if isinstance(one, FileAccessed))

    def begin_request(self, request_id: int, world_size: int) -> None:
        self.steps.append(RecordedStep(request_id, [[] for _ in range(world_size)]))

    def tap(self, rank: int, news: Iterable[Event]) -> Iterator[Event]:
        """Pass a rank's next events on, and take note of each."""
        step = self.steps[-1]
        step.seconds = clock.seconds() - step.began
        for event in news:
            if isinstance(event, _KEPT):
                step.journals[rank].append(event)
                self.see(rank, event)
            yield event

    def see(self, rank: int, event: Event) -> None:
        """Take note of one event."""

    def act(self, ranks: Sequence[RankProcess], ledger: Ledger, finished: Collection[int]) -> None:
        """Do what is due. It is called many times a second, until all ranks are `finished`."""
