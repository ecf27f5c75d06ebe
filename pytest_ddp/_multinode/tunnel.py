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
_BUSY_WAIT = 0.01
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
        if connection.family == socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sockets[name] = connection

    def detach(self, name: str) -> None:
        if connection := self._sockets.pop(name, None):
            connection.close()

    def wait(self, others: Iterable[int | socket.socket], timeout: float) -> set[int]:
        """Wait for, and return, the readable descriptors among the tunnel's own and `others`."""
        attached = () if self.congested else self._sockets.values()
        if self._channel.inbox or self.congested:
            timeout = min(timeout, _BUSY_WAIT)
        return readable_among([self.fileno(), *others, *attached], timeout)

    def forward(self, ready: set[int], first: Callable[[], object] = lambda: None) -> None:
        """Pass on what the `ready` sockets hold. `first` may send what has to precede each read."""
        for name in [name for name, local in self._sockets.items() if local.fileno() in ready]:
            data = b""
            with contextlib.suppress(OSError):
                data = self._sockets[name].recv(_CHUNK)
            first()
            self.send(StreamData(name, data))
            if not data:
                self.detach(name)

    def drain(self, name: str) -> None:
        """Pass on all that is left in the socket of a process that has ended."""
        while name in self._sockets and (ready := readable_among([self._sockets[name]], 0)):
            self.forward(ready)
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


def readable_among(files: Iterable[int | socket.socket], timeout: float) -> set[int]:
    """Wait up to `timeout` seconds for any of `files`, and return the readable descriptors."""
    poller = select.poll()
    for file in files:
        poller.register(file, select.POLLIN)
    return {fd for fd, _ in poller.poll(timeout * 1000)}
