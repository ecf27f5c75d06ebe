"""Many sockets and files over one connection between two machines."""

import contextlib
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable

from pytest_ddp._protocol.channel import SEND_TIMEOUT, Channel
from pytest_ddp._protocol.cluster import Heartbeat, StreamData
from pytest_ddp._protocol.encoding import Message

#: How long the other end may be silent before it counts as lost.
SILENCE = 30.0
_BEATS_PER_SILENCE = 10
_CHUNK = 1 << 16
_BACKLOG = 64
_DRAIN_TIMEOUT = 5.0


class TunnelLost(Exception):
    """The other end has closed the connection, or has been silent for too long."""


class Tunnel:
    """One end of the connection.

    One thread calls its methods. Another writes, so that both ends always keep reading.
    """

    def __init__(self, channel: Channel, silence: float = SILENCE) -> None:
        self._channel = channel
        self._silence = silence
        self._heard = time.monotonic()
        self._sockets: dict[str, socket.socket] = {}
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="pytest-ddp tunnel", daemon=True)
        self.send(Heartbeat())
        self._writer.start()

    @property
    def congested(self) -> bool:
        """Whether so much waits to be sent that no more should be read for now."""
        return self._outbox.qsize() > _BACKLOG

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def stop_sending(self) -> None:
        """Wait until all that is queued has been sent, and send nothing after it."""
        self._outbox.put(None)
        self._writer.join(_DRAIN_TIMEOUT)

    def attach(self, name: str, connection: socket.socket) -> None:
        """Join a local socket to the one that the other end has attached under this name."""
        connection.settimeout(SEND_TIMEOUT)
        self._sockets[name] = connection

    def detach(self, name: str) -> None:
        if connection := self._sockets.pop(name, None):
            connection.close()

    def wait(self, others: Iterable[int], timeout: float) -> set[int]:
        """Wait for, and return, the readable descriptors among the tunnel's own and `others`."""
        poller = select.poll()
        own = () if self.congested else self._sockets.values()
        for fd in (self._channel.fileno(), *others, *own):
            poller.register(fd, select.POLLIN)
        waiting = self._channel.inbox or self.congested
        return {fd for fd, _ in poller.poll(min(timeout, 0.01 if waiting else timeout) * 1000)}

    def readable(self, ready: set[int]) -> list[str]:
        """Name the attached sockets that are among the `ready` descriptors."""
        return [name for name, one in self._sockets.items() if one.fileno() in ready]

    def forward(self, name: str, first: Callable[[], object] | None = None) -> None:
        """Pass on what a readable socket holds. `first` may send what has to precede it."""
        data = b""
        with contextlib.suppress(OSError):
            data = self._sockets[name].recv(_CHUNK)
        if first is not None:
            first()
        self.send(StreamData(name, data))
        if not data:
            self.detach(name)

    def drain(self, name: str) -> None:
        """Pass on all that is left in the socket of a process that has ended."""
        while name in self._sockets and _is_readable(self._sockets[name]):
            self.forward(name)
        self.detach(name)

    def receive(self, ready: set[int]) -> Iterable[Message]:
        """Yield the messages that have come in. Bytes for attached sockets go there instead."""
        channel = self._channel
        if channel.fileno() in ready:
            channel.pump()
            self._heard = time.monotonic()
        while channel.inbox:
            message = channel.inbox.popleft()
            if isinstance(message, StreamData) and message.name in self._sockets:
                self._deliver(message)
            elif not isinstance(message, Heartbeat):
                yield message
        if channel.fault:
            raise TunnelLost(channel.fault)
        if channel.at_eof:
            raise TunnelLost("it closed the connection")
        if time.monotonic() - self._heard > self._silence and not channel.is_readable(0):
            raise TunnelLost(f"it has been silent for {self._silence:g} s")

    def close(self) -> None:
        """Close it, after the other end has too, since a reset could drop the last message."""
        self._outbox.put(None)
        deadline = time.monotonic() + _DRAIN_TIMEOUT
        while not self._channel.at_eof and (left := deadline - time.monotonic()) > 0:
            if self._channel.is_readable(left):
                self._channel.pump()
        for name in list(self._sockets):
            self.detach(name)
        self._channel.close()

    def _deliver(self, message: StreamData) -> None:
        if not message.payload:
            self.detach(message.name)
            return
        with contextlib.suppress(OSError):  # Its end of file is read in its turn.
            self._sockets[message.name].sendall(message.payload)

    def _write(self) -> None:
        """Send what is queued, and a heartbeat whenever nothing has been for a while."""
        while True:
            try:
                message = self._outbox.get(timeout=self._silence / _BEATS_PER_SILENCE)
            except queue.Empty:
                message = Heartbeat()
            if message is None or not self._channel.send(message):
                self._channel.stop_sending()
                return


def _is_readable(connection: socket.socket) -> bool:
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(0))
