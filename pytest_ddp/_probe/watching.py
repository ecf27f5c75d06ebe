"""Doing in a rank what a step's `Watch` asks for, beyond the recording of collectives."""

from contextlib import ExitStack

from pytest_ddp._probe.accesses import AccessWatcher
from pytest_ddp._probe.late_results import LateResults
from pytest_ddp._probe.threads import Threads
from pytest_ddp._probe.training import TrainingWatcher
from pytest_ddp._protocol.watch import Watch
from pytest_ddp._sandbox.originals import keeping_originals
from pytest_ddp.trace.journal import JournalWriter


class Watchers:
    """The parts of the observer that are off unless a step asks for them."""

    def __init__(self, journal: JournalWriter, threads: Threads, rank: int) -> None:
        self._journal, self._threads, self._rank = journal, threads, rank
        self._accesses: AccessWatcher | None = None
        self._originals = ExitStack()
        self._training: TrainingWatcher | None = None
        self.late_results: LateResults | None = None

    def begin_request(self, watch: Watch | None) -> None:
        """Accesses are recorded until the next step begins, since other threads may go on."""
        if self._accesses is not None:
            self._accesses.close()
            self._accesses = None
            self._originals.close()
        if watch is None:
            return
        stop = next((stop for stop in watch.stops if stop.rank == self._rank), None)
        self._accesses = AccessWatcher(self._journal, self._threads, watch.folder, stop)
        if watch.originals:
            self._originals.enter_context(keeping_originals(watch.originals))
        if watch.late_site:
            self.late_results = self.late_results or LateResults(self._journal)
            self.late_results.site = watch.late_site
        if watch.counts_steps:
            step = watch.sigterm_steps[self._rank] if watch.sigterm_steps else 0
            self._training = TrainingWatcher(self._journal, self._rank, watch.weights_folder, step)

    def end_request(self) -> None:
        training, self._training = self._training, None
        if training is not None:
            training.finish()

    def go_on(self) -> None:
        """Let a thread go on that has stopped at an access."""
        if (accesses := self._accesses) is not None:
            accesses.go_on()
