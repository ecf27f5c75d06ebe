"""Following what ranks do under a `Watch`, and acting on it while they run."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from pytest_ddp._common import clock
from pytest_ddp._process.client import RankProcess
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._rules.ledger import Ledger
from pytest_ddp._rules.recording import Collector
from pytest_ddp.trace import Trace
from pytest_ddp.trace.events import Event, FileAccessed


class Steering:
    """Keeps a trace of each request that is made under it. A subclass also intervenes."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch
        #: The temporary folder of a job's sandbox.
        self.temporary = ""
        #: One for each request. While the last one runs, read only the `events` of its ranks.
        self.traces: list[Trace] = []
        #: The id of the latest request, and the seconds that the longest one took.
        self.request_id, self.longest_request = 0, 0.0
        self._collector, self._began = Collector(0), 0.0

    def events(self) -> Iterator[tuple[int, Event]]:
        """Yield all that was recorded, each event after its rank."""
        ranks = (rank for trace in self.traces for rank in trace.ranks)
        return ((rank.rank, event) for rank in ranks for event in rank.events)

    def accesses(self) -> Iterator[tuple[int, FileAccessed]]:
        return ((rank, event) for rank, event in self.events() if isinstance(event, FileAccessed))

    def begin_request(self, request_id: int, world_size: int) -> None:
        self.request_id, self._began = request_id, clock.seconds()
        self._collector = Collector(world_size)
        self.traces.append(self._collector.trace())

    def tap(self, rank: int, news: Iterable[Event]) -> Iterator[Event]:
        """Pass a rank's next events on, and `see` those that join the trace."""
        self.longest_request = max(self.longest_request, clock.seconds() - self._began)
        kept = self._collector.events[rank]
        seen = len(kept)
        yield from self._collector.tap(rank, news)
        for event in kept[seen:]:
            self.see(rank, event)

    def see(self, rank: int, event: Event) -> None:
        """Take note of one event."""

    def act(self, ranks: Sequence[RankProcess], ledger: Ledger, finished: Collection[int]) -> None:
        """Do what is due. It is called many times a second, until all ranks are `finished`."""
