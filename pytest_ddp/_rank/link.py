"""A rank's conversation with the controller: one outcome for each request."""

import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import time
from typing import TypeVar

from pytest_ddp._compat import notices
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.messages import Choices, Draw, Exit, Failing, Message, Outcome
from pytest_ddp._rank import outcomes
from pytest_ddp._rank.interrupts import InterruptListener

T = TypeVar("T")


class Link:
    def __init__(self, rank: int, channel: Channel, watcher: InterruptListener) -> None:
        self.rank = rank
        self._channel = channel
        self.watcher = watcher
        #: When the current step's code returned or raised.
        self.ended_at = 0.0

    def next_request(self) -> Message:
        request = self._channel.receive()
        self.watcher.begin_step()
        return request or Exit()

    def run(self, action: Callable[[], T]) -> T:
        """Run the user's code, which the controller may interrupt."""
        __tracebackhide__ = True
        try:
            return self.watcher.interruptible(action)
        except BaseException:
            # Writing the report can take long, and the rank must not be killed meanwhile.
            self.tell(Failing())
            raise
        finally:
            self.ended_at = time()

    def interrupted(self) -> Outcome | None:
        """The outcome of this step if the controller cut it short."""
        place = self.watcher.released_at
        return None if place is None else outcomes.stopped(self.rank, place)

    def tell(self, message: Message) -> None:
        if isinstance(message, Outcome) and self.watcher.step and (texts := notices.take()):
            message = replace(message, warnings=[*message.warnings, *map(outcomes.notice, texts)])
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        with self.watcher.shielded():
            self._channel.send(message)

    def ask(self, draw: Draw) -> Choices:
        with self.watcher.shielded():
            self._channel.send(draw)
            answer = self._channel.receive()
        return answer if isinstance(answer, Choices) else Choices([])
