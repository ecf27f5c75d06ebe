"""The thread that lets the controller reach a rank whose main thread is busy or blocked."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from pytest_ddp.compat.stdlib import thread_frame
from pytest_ddp.core.messages import Release
from pytest_ddp.core.stacks import is_harness, is_users
from pytest_ddp.launch.channel import Channel
from pytest_ddp.rank.sockets import PeerSockets

_RELEASE_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR1 + 1) - 1

T = TypeVar("T")


class Released(KeyboardInterrupt):
    """Raised in a test whose verdict is in. Test runners let only interrupts through."""


class Watcher:
    def __init__(self, channel: Channel, sockets: PeerSockets) -> None:
        self._channel = channel
        self._sockets = sockets
        self._main = threading.get_ident()
        self._pid = os.getpid()
        self._running = False
        self._released_step = -1
        #: Counts the controller's requests.
        self.step = 0
        #: Where the current step was when it was released; None if it was not.
        self.released_at: str | None = None
        signal.signal(_RELEASE_SIGNAL, self._interrupt)
        threading.Thread(target=self._watch, name="pytest-ddp watcher", daemon=True).start()

    def begin_step(self) -> None:
        self.step += 1
        self.released_at = None

    def interruptible(self, action: Callable[[], T]) -> T:
        __tracebackhide__ = True
        try:
            self._running = True
            if self._released_step == self.step:
                self.released_at = ""
                raise Released
            return action()
        finally:
            self._running = False
            if os.getpid() != self._pid:
                # The test forked, and its child must not answer in the rank's place.
                error = sys.exc_info()[1]
                code = error.code if isinstance(error, SystemExit) else int(error is not None)
                os._exit(code if isinstance(code, int) else int(code is not None))

    def _watch(self) -> None:
        while isinstance(message := self._channel.receive(), Release):
            self._released_step = message.step
            interrupt = self._running and message.step == self.step
            if interrupt:
                self.released_at = users_line(thread_frame(self._main))
                signal.pthread_kill(self._main, _RELEASE_SIGNAL)
            self._sockets.cut()

    def _interrupt(self, number: int, frame: object) -> None:
        if self._running and self.released_at is not None:
            self._running = False
            raise Released


def users_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, or failing that the outermost of a library's."""
    found = None
    while frame is not None and frame.f_code is not Watcher.interruptible.__code__:
        path = frame.f_code.co_filename
        if is_users(path):
            return f"{os.path.basename(path)}:{frame.f_lineno}"
        if not is_harness(path):
            found = frame
        frame = frame.f_back
    return f"{os.path.basename(found.f_code.co_filename)}:{found.f_lineno}" if found else ""
