"""The thread that lets the controller reach a rank whose main thread is busy or blocked."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn, TypeVar

from pytest_ddp._common.stacks import short_place
from pytest_ddp._common.unpatched import os, time
from pytest_ddp._compat.stdlib import thread_frames
from pytest_ddp._probe.callers import site_of
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.requests import AbortQueues, Interrupt
from pytest_ddp._protocol.watch import GoOn
from pytest_ddp._rank.membership import Membership

# A real-time signal where there is one, since training code uses SIGUSR1 and SIGUSR2.
_INTERRUPT_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR1 + 1) - 1
#: The seconds that a busy device is given after a peer has gone, if the rank has a group without
#: that peer and if it has none.
_PATIENCE_WITH_PEERS, _PATIENCE_ALONE = 10.0, 1.0

T = TypeVar("T")


class Interrupted(KeyboardInterrupt):
    """Raised in a test whose verdict is in. Test runners let only a KeyboardInterrupt through."""


class InterruptListener:
    """On an `Interrupt`, cuts the rank's connections and stops the user's code."""

    def __init__(self, channel: Channel, membership: Membership, go_on: Callable[[], None]) -> None:
        """`go_on` frees a thread that has stopped at a file access."""
        self._go_on = go_on
        #: It is given every message that is not for this class.
        self.on_other: Callable[[Message], None] = lambda message: None
        self._channel = channel
        self._membership = membership
        self._main = threading.get_ident()
        self._pid = os.getpid()
        self._in_users_code = False
        self._request_id = 0
        self._interrupted_id = -1
        #: Interrupts of requests before this one were meant for connections that are gone.
        self._first_valid_id = 0
        self._lock = threading.Lock()
        #: The user's line at which the current step was interrupted; None if it was not.
        self.interrupted_at: str | None = None
        signal.signal(_INTERRUPT_SIGNAL, self._on_signal)
        threading.Thread(target=self._listen, name="pytest-ddp interrupts", daemon=True).start()

    def begin_request(self, request_id: int) -> None:
        with self._lock:
            self._request_id, self.interrupted_at = request_id, None

    def ignore_earlier(self) -> None:
        """Ignore any interrupt of an earlier request that is still on its way."""
        with self._lock:
            self._first_valid_id = self._request_id

    def unwind(self) -> NoReturn:
        """End the user's code as an interrupt would."""
        __tracebackhide__ = True
        self._in_users_code, self.interrupted_at = False, self.interrupted_at or ""
        raise Interrupted

    @contextmanager
    def shielded(self) -> Iterator[None]:
        """Put an interrupt off until the block is over, so that no message is left half sent."""
        if not self._in_users_code or threading.get_ident() != self._main:
            yield
            return
        self._in_users_code = False
        yield
        self._in_users_code = True
        if self._interrupted_id == self._request_id:
            self.unwind()

    def interruptible(self, action: Callable[[], T]) -> T:
        """Run the user's code so that an interrupt, even one that came early, raises in it."""
        __tracebackhide__ = True
        try:
            self._in_users_code = True
            if self._interrupted_id == self._request_id:
                self.unwind()
            return action()
        finally:
            self._in_users_code = False
            if os.getpid() != self._pid:
                _exit_as_a_script_would(sys.exc_info()[1])

    def _listen(self) -> None:
        while (message := self._channel.receive()) is not None:
            if not isinstance(message, Interrupt | AbortQueues | GoOn):
                self.on_other(message)
                continue
            with self._lock:
                if message.request_id >= self._first_valid_id:
                    self._carry_out(message)

    def _carry_out(self, message: Interrupt | AbortQueues | GoOn) -> None:
        if isinstance(message, AbortQueues):
            if not message.gone:
                self._abort_queues(message.request_id)
            elif not self._membership.abort_queues_with(message.gone):
                threading.Thread(target=self._abort_when_idle, args=(message,), daemon=True).start()
            return
        if isinstance(message, Interrupt):
            self._interrupt(message.request_id)
            self._membership.sockets.cut()
        if message.request_id == self._request_id:
            self._go_on()

    def _abort_queues(self, request_id: int) -> None:
        # An aborted call leaves any values in its tensors, which the test must not judge.
        self._membership.abort_queues(lambda: self._interrupt(request_id))

    def _abort_when_idle(self, message: AbortQueues) -> None:
        """Spare work that can finish. A device that stays busy is taken to wait for a gone rank."""
        may_go_on = self._membership.has_queues_without(message.gone)
        deadline = time.monotonic() + (_PATIENCE_WITH_PEERS if may_go_on else _PATIENCE_ALONE)
        while True:
            time.sleep(0.005)
            with self._lock:
                is_current = message.request_id == self._request_id
                if not is_current or self._membership.abort_queues_with(message.gone):
                    return
                if time.monotonic() > deadline:
                    self._abort_queues(message.request_id)
                    return

    def _interrupt(self, request_id: int) -> None:
        self._interrupted_id = request_id
        if self._in_users_code and request_id == self._request_id:
            self.interrupted_at = short_place(site_of(thread_frames().get(self._main)))
            signal.pthread_kill(self._main, _INTERRUPT_SIGNAL)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._in_users_code and self.interrupted_at is not None:
            self._in_users_code = False
            raise Interrupted


def _exit_as_a_script_would(error: BaseException | None) -> NoReturn:
    """End a child that the test has forked, which must not answer in the rank's place."""
    code = error.code if isinstance(error, SystemExit) else int(error is not None)
    os._exit(code if isinstance(code, int) else int(code is not None))
