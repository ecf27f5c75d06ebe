"""Reading the ranks' journals, the one route by which what they did comes home."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from pytest_ddp._protocol.channel import Stream
from pytest_ddp._protocol.requests import (
    Request,
    Resume,
    RunBody,
    RunExample,
    RunFunction,
    RunScript,
    RunUsersCode,
    Setup,
)
from pytest_ddp._rules.recording import Collector
from pytest_ddp._run.monitor import CollectiveMonitor
from pytest_ddp.trace import Trace, events
from pytest_ddp.trace.journal import JournalReader


class Journals:
    """The journals of one group of ranks. While checks are on, it keeps their events as a trace.

    A test's trace runs from its setup to the end of its body. Each Hypothesis example in between
    has a trace of its own, as has each function and each script.
    """

    def __init__(self, streams: Sequence[Stream], *, with_waits: bool = False) -> None:
        #: For each rank, a function that returns its events since the last call.
        self.readers = [
            partial(self._read, rank, stream, JournalReader(with_past_waits=with_waits))
            for rank, stream in enumerate(streams)
        ]
        self._of_test: Collector | None = None
        self._current: Collector | None = None
        self._is_setup = False
        #: The position of each injected fault that has fired in the user's code, with the rank.
        self.fired_faults: set[tuple[int, int]] = set()
        self._expects_faults = False

    @property
    def wants_files(self) -> bool:
        return self._current is not None and self._current.all_calls and not self._is_setup

    def begin_request(self, request: Request) -> None:
        self._is_setup, self._current = isinstance(request, Setup), None
        if isinstance(request, RunUsersCode):
            self.fired_faults, self._expects_faults = set(), bool(request.faults)
        if isinstance(request, Setup | RunFunction | RunScript) and request.checks:
            self._current = Collector(len(self.readers), all_calls="rules" in request.checks)
        elif isinstance(request, RunBody | Resume):
            self._current = self._of_test
        elif isinstance(request, RunExample) and self._of_test is not None:
            self._current = Collector(len(self.readers), all_calls=self._of_test.all_calls)
        if self._is_setup:
            self._of_test = self._current

    def end_request(self, monitor: CollectiveMonitor | None) -> Trace | None:
        """Return the trace that has ended with this request, if any. `monitor` misses no event."""
        if monitor is None:
            self.drain()
        elif self._current is not None or self._expects_faults:
            monitor.catch_up({})
        if self._current is None or self._is_setup:
            return None
        ended, self._current = self._current, None
        if ended is self._of_test:
            self._of_test = None
        return ended.trace()

    def drain(self) -> None:
        """Read all that has been written, for ranks that no monitor reads."""
        for read in self.readers:
            deque(read(), maxlen=0)

    def _noting_faults(self, rank: int, news: Iterable[events.Event]) -> Iterator[events.Event]:
        for event in news:
            if isinstance(event, events.FaultInjected) and event.position is not None:
                self.fired_faults.add((event.position, rank))
            yield event

    def _read(self, rank: int, stream: Stream, reader: JournalReader) -> Iterable[events.Event]:
        chunks = stream.unbroken_lines()
        news: Iterable[events.Event] = itertools.chain.from_iterable(map(reader.read, chunks))
        if self._expects_faults:
            news = self._noting_faults(rank, news)
        return news if self._current is None else self._current.tap(rank, news)
