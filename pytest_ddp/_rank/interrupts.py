"""The thread that lets the controller reach a rank whose main thread is busy or blocked."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from pytest_ddp._compat.stdlib import thread_frame
from pytest_ddp._observe import callers
from pytest_ddp._observe.observer import Recorder
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.messages import Interrupt
from pytest_ddp._rank.sockets import PeerSockets

_RELEASE_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR1 + 1) - 1
_SAMPLE_INTERVAL = 0.1

T = TypeVar("T")


class Interrupted(KeyboardInterrupt):
    """Raised in a test whose verdict is in. Test runners let only interrupts through."""


class InterruptListener:
    def __init__(self, channel: Channel, sockets: PeerSockets, recorder: Recorder | None) -> None:
        self._recorder = recorder
        self._channel = channel
        self._sockets = sockets
        self._main = threading.get_ident()
        self._pid = os.getpid()
        self._running = False
        self._released_step = -1
        #: Releases of steps before this one were meant for connections that are gone.
        self._first_step = 0
        self._lock = threading.Lock()
        #: Counts the controller's requests.
        self.step = 0
        #: Where the current step was when it was released; None if it was not.
        self.released_at: str | None = None
        signal.signal(_RELEASE_SIGNAL, self._interrupt)
        threading.Thread(target=self._watch, name="pytest-ddp watcher", daemon=True).start()

    def begin_step(self) -> None:
        with self._lock:
            self.step += 1
            self.released_at = None

    def forget_releases(self) -> None:
        with self._lock:
            self._first_step = self.step

    def unwind(self) -> NoReturn:
        """End the user's code as a release would."""
        __tracebackhide__ = True
        self._running, self.released_at = False, self.released_at or ""
        raise Interrupted

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """A release waits until the block is over, so that no message is left half sent."""
        if not self._running or threading.get_ident() != self._main:
            yield
            return
        self._running = False
        yield
        self._running = True
        if self._released_step == self.step:
            self.unwind()

    def interruptible(self, action: Callable[[], T]) -> T:
        __tracebackhide__ = True
        try:
            self._running = True
            if self._released_step == self.step:
                self.unwind()
            return action()
        finally:
            self._running = False
            if os.getpid() != self._pid:
                # The test forked, and its child must not answer in the rank's place.
                error = sys.exc_info()[1]
                code = error.code if isinstance(error, SystemExit) else int(error is not None)
                os._exit(code if isinstance(code, int) else int(code is not None))
            if self._recorder is not None:
                self._recorder.end_step()

    def _watch(self) -> None:
        while not self._channel.at_eof:
            if self._channel.inbox or self._channel.is_readable(_SAMPLE_INTERVAL):
                if isinstance(message := self._channel.receive(), Interrupt):
                    with self._lock:
                        self._release(message.step)
            elif self._running and self._recorder is not None:
                self._recorder.sample()

    def _release(self, step: int) -> None:
        if step < self._first_step:
            return
        self._released_step = step
        if self._running and step == self.step:
            path, line, _ = callers.locate(thread_frame(self._main))
            self.released_at = callers.short_place(path, line)
            signal.pthread_kill(self._main, _RELEASE_SIGNAL)
        self._sockets.cut()

    def _interrupt(self, number: int, frame: object) -> None:
        if self._running and self.released_at is not None:
            self._running = False
            raise Interrupted
