"""A rank's conversation with the controller: one outcome for each request."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, TypeVar

from pytest_ddp._common import cautions
from pytest_ddp._common.unpatched import time
from pytest_ddp._compat import notices
from pytest_ddp._debug.debugger import RankDebugger
from pytest_ddp._probe.probe import Probe
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.replies import Draw, Failing, FaultFired, RankOutcome
from pytest_ddp._protocol.requests import Choices, Exit, Join, Request, Teardown
from pytest_ddp._rank import outcomes
from pytest_ddp._rank.interrupts import InterruptListener

T = TypeVar("T")


class Link:
    """Receives requests and answers them. The probe is told where each begins and ends."""

    def __init__(
        self,
        join: Join,
        channel: Channel,
        interrupts: InterruptListener,
        probe: Probe,
        debugger: RankDebugger,
    ) -> None:
        self.rank = join.rank
        self.interrupts = interrupts
        #: When the current step's code returned or raised.
        self.ended_at = 0.0
        self._channel = channel
        self.probe = probe
        self._request: Request = join
        self._put_back = False
        self.debugger = debugger
        self._keeps_frames = join.debugger.post_mortem
        debugger.call_frames = probe.observer.frames_of

    def next_request(self) -> Request:
        """Wait for the next request. If the controller is gone, that is an `Exit`."""
        if not self._put_back:
            message = self._channel.receive()
            self._request = message if isinstance(message, Request) else Exit()
        self._put_back = False
        self.interrupts.begin_request(self._request.id)
        self.probe.begin_request(self._request.id, self._request.watch)
        return self._request

    def put_back(self) -> None:
        """Leave the current request for later. Until it is taken again, no outcome answers it."""
        self._put_back = True

    def run(self, action: Callable[[], T]) -> T:
        """Run the user's code, which the controller may interrupt."""
        __tracebackhide__ = True
        self.debugger.begin_users_code()
        if self._keeps_frames:
            self.probe.observer.keep_frames()
        try:
            return self.interrupts.interruptible(action)
        except BaseException:
            # Writing the report can take long, and the rank must not be killed meanwhile.
            self.tell(Failing())
            raise
        finally:
            self.debugger.end_users_code()
            self.ended_at = time.time()

    def injecting(self, faults: list[list[Any]]) -> AbstractContextManager[None]:
        """Fire a request's faults within the block, and tell the controller of each."""
        return self.probe.injecting(faults, lambda number: self.tell(FaultFired(number, self.rank)))

    def interrupted(self) -> RankOutcome | None:
        """Return the outcome of this step if the controller cut it short."""
        place = self.interrupts.interrupted_at
        return None if place is None else outcomes.stopped(self.rank, place)

    def answer(self, outcome: RankOutcome) -> None:
        """End the current step."""
        if self._put_back:
            return
        self.probe.end_request()
        warnings = outcome.warnings
        if not isinstance(self._request, Join):  # No test would show the warnings of a `Join`.
            texts = notices.take_warnings()
            if texts and cautions.is_strict() and outcome.status == "passed":
                summary = f"--ddp-strict: {texts.pop(0)}"
                outcome = replace(outcome, status="failed", summary=summary, fatal=True)
            warnings = [*warnings, *map(outcomes.notice, texts)]
        if not isinstance(self._request, Join | Teardown | Exit):  # Those are left to a test.
            outcome = replace(outcome, notices=notices.take())
        self.tell(replace(outcome, request_id=self._request.id, warnings=warnings))

    def tell(self, message: Message) -> None:
        """Send a message, after any output that is still buffered."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with self.interrupts.shielded():
            self._channel.send(message)

    def ask(self, draw: Draw) -> Choices:
        """Get the next choices of an example from the controller."""
        with self.interrupts.shielded():
            self._channel.send(draw)
            answer = self._channel.receive()
        return answer if isinstance(answer, Choices) else Choices([])
