"""Process 0's side of its ports, where a connection stays until it has proved itself."""

import select
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pytest_ddp._multinode.tls import PROOF_TIMEOUT, TlsChannel, TlsContext, WrongKey
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.cluster import Admit, Credentials, Hello, Joined, JoinRefused, Ready

#: How many connections may wait besides one for each agent. Beyond that, the oldest is closed.
SPARE_PLACES = 64
MESSAGE_TIMEOUT = 30.0
_TICK = 1.0


@dataclass(frozen=True)
class _Stranger:
    """A connection whose TLS handshake has begun."""

    channel: TlsChannel
    address: str
    deadline: float


class Gate:
    """Accepts connections, and lets those join that prove that they know the secret.

    It reads few bytes from a stranger, decodes no message, and never waits for one in particular.
    It owns the listeners.
    """

    def __init__(
        self,
        listeners: Sequence[socket.socket],
        credentials: Credentials,
        order: Admit,
        on_wrong_key: Callable[[str], object],
    ) -> None:
        """`on_wrong_key` is given the address of each peer that has another key."""
        self._listeners = listeners
        self._order = order
        self._on_wrong_key = on_wrong_key
        self._context = TlsContext(credentials, is_agent=False)
        self._deadline = time.monotonic() + order.timeout
        self._awaited = set(range(1, order.size))
        #: By descriptor, the oldest first.
        self._strangers: dict[int, _Stranger] = {}
        for listener in listeners:
            listener.setblocking(False)

    def agents(self) -> Iterator[tuple[Joined, Channel]]:
        """Yield each agent as it joins, until all have or the time is up.

        The caller owns the channels that it is given.
        """
        while self._awaited and self._time_left:
            if (channel := self.admit(self._time_left)) and (joined := self._join(channel)):
                self._awaited.remove(joined.hello.rank)
                yield joined, channel

    def admit(self, timeout: float) -> Channel | None:
        """Wait once for news, and return a connection if one has proved itself by then."""
        ready = self._wait(min(timeout, _TICK))
        for fd, stranger in list(self._strangers.items()):
            if fd in ready and self._hear(fd):
                return self._strangers.pop(fd).channel
            if fd in self._strangers and time.monotonic() > stranger.deadline:
                self._drop(fd)
        for listener in self._listeners:
            if listener.fileno() in ready:
                self._accept(listener)
        return None

    def close(self) -> None:
        """Close the ports, and every connection that has not been let through."""
        for listener in self._listeners:
            listener.close()
        for fd in list(self._strangers):
            self._drop(fd)

    @property
    def _time_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def _wait(self, timeout: float) -> set[int]:
        poller = select.poll()
        for fd in (*(listener.fileno() for listener in self._listeners), *self._strangers):
            poller.register(fd, select.POLLIN)
        return {fd for fd, _ in poller.poll(timeout * 1000)}

    def _accept(self, listener: socket.socket) -> None:
        """Take a new connection, and begin the TLS handshake."""
        if len(self._strangers) >= self._order.size - 1 + SPARE_PLACES:
            self._drop(next(iter(self._strangers)))
        with suppress(OSError):  # The peer has already left.
            connection, (address, *_) = listener.accept()
            channel = TlsChannel(connection, self._context)
            self._strangers[channel.fileno()] = _Stranger(
                channel, address.removeprefix("::ffff:"), time.monotonic() + PROOF_TIMEOUT
            )
            self._hear(channel.fileno())

    def _hear(self, fd: int) -> bool:
        """Read from a stranger, and say whether it has now proved itself. Drop it if it cannot."""
        stranger = self._strangers[fd]
        try:
            return stranger.channel.advance_proof()
        except OSError as error:
            if isinstance(error, WrongKey):
                self._on_wrong_key(stranger.address)
            self._drop(fd)
            return False

    def _drop(self, fd: int) -> None:
        self._strangers.pop(fd).channel.close()

    def _join(self, channel: Channel) -> Joined | None:
        """Let a peer that has proved itself join as one of the awaited ranks, or close it."""
        hello = channel.receive_within(min(self._time_left, MESSAGE_TIMEOUT))
        if isinstance(hello, Hello) and type(hello.rank) is int:
            if hello.rank in self._awaited:
                channel.send(self._order.welcome)
                ready = channel.receive_within(min(self._time_left, MESSAGE_TIMEOUT))
                if isinstance(ready, Ready):
                    return Joined(hello, ready, channel.own_address)
            else:
                channel.send(JoinRefused(self._why_refused(hello.rank)))
        channel.close()
        return None

    def _why_refused(self, rank: int) -> str:
        if 0 < rank < self._order.size:
            return f"process {rank} has already joined"
        return f"it waits for processes 1 to {self._order.size - 1}, not for {rank}"
