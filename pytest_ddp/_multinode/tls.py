"""Channels between the processes of a launch, under TLS 1.3 with a certificate on both sides.

The agent connects, but it is the TLS server. A server shows its certificate first, and process 0,
whose port anyone may reach, should give a stranger nothing from which to guess a short secret.

A connection to that port is a *stranger*, and waits at the `Gate` until it has proved itself.
"""

import os
import socket
import ssl
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from pytest_ddp._common import linux
from pytest_ddp._multinode.tunnel import readable_among
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.cluster import Admit, Credentials, Hello, Joined, JoinRefused, Ready
from pytest_ddp._protocol.encoding import Message, decode

#: How long each side waits for the other's part of the TLS handshake.
PROOF_TIMEOUT = 10.0
#: How many bytes are read from a peer that has not proved itself. A proof takes about 2,000.
PROOF_LIMIT = 8192
#: The largest frame between machines lists an agent's tests, and this holds a million of them.
FRAME_LIMIT = 1 << 28
_CHUNK = 1 << 16
#: How many connections may wait besides one for each agent. Beyond that, the oldest is closed.
SPARE_PLACES = 64
MESSAGE_TIMEOUT = 30.0
_TICK = 1.0


class WrongKey(OSError):
    """The peer speaks this protocol, but its certificate comes from another secret or launch."""


class TlsContext:
    """The TLS settings of one side, which trust the launch's certificate alone."""

    def __init__(self, credentials: Credentials, *, is_agent: bool) -> None:
        self.certificate = ssl.PEM_cert_to_DER_cert(credentials.certificate)
        self._is_agent = is_agent
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if is_agent else ssl.PROTOCOL_TLS_CLIENT)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.certificate)
        if is_agent:
            context.num_tickets = 0
        with ExitStack() as stack:
            context.load_cert_chain(
                _nameless_file(stack, credentials.certificate.encode()),
                _nameless_file(stack, credentials.payload),
            )
        self._context = context

    def wrap(self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO) -> ssl.SSLObject:
        return self._context.wrap_bio(incoming, outgoing, server_side=self._is_agent)


class TlsChannel(Channel):
    """A channel to another process of a launch. It ends at altered bytes, or an unsound frame.

    One thread may read while another sends. An SSL object does not allow that, so this one works on
    buffers under a lock, and the socket is read and written outside the lock.
    """

    def __init__(self, connection: socket.socket, context: TlsContext) -> None:
        super().__init__(connection)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._context = context
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap(self._incoming, self._outgoing)
        self._lock = threading.Lock()
        self._allowance = PROOF_LIMIT

    def prove(self, timeout: float) -> None:
        """Do the whole TLS handshake, or close the channel and raise an `OSError`."""
        deadline = time.monotonic() + timeout
        try:
            while not self.advance_proof():
                if (left := deadline - time.monotonic()) <= 0 or not self.is_readable(left):
                    raise TimeoutError("the peer has not proved itself in time")
        except OSError:
            self.close()
            raise

    def advance_proof(self) -> bool:
        """Do as much of the TLS handshake as needs no waiting, and return whether it is complete.

        Raise an `OSError` if it cannot succeed.
        """
        if self.is_readable(0):
            if not self._allowance or not (data := self._socket.recv(self._allowance)):
                raise ConnectionError("the peer has left, or sent too much, without a proof")
            self._allowance -= len(data)
            self._incoming.write(data)
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        except ssl.SSLError as error:
            was_refused = error.reason == "TLSV1_ALERT_UNKNOWN_CA"
            if was_refused or isinstance(error, ssl.SSLCertVerificationError):
                raise WrongKey from None
            raise
        finally:
            with suppress(OSError):  # The next read shows that the peer has left.
                self._socket.sendall(self._outgoing.read())
        # A library such as truststore makes every context trust the system's authorities too.
        if self._tls.getpeercert(binary_form=True) != self._context.certificate:
            raise WrongKey
        self._take_in(b"")  # A message may have come with the end of the handshake.
        return True

    def pump(self) -> None:
        if self.at_eof:
            return
        try:
            data = self._socket.recv(_CHUNK)
        except TimeoutError:
            return
        except OSError:
            data = b""
        self.at_eof = not data
        self._take_in(data)

    def _take_in(self, data: bytes) -> None:
        """Decrypt all that has come, since what stayed in the SSL object would wake no poll."""
        try:
            with self._lock, suppress(ssl.SSLWantReadError):
                self._incoming.write(data)
                while plain := self._tls.read(_CHUNK):
                    self._buffer += plain
            self._take_messages()
        except ssl.SSLError as error:
            self._end(f"the traffic was altered on its way (TLS says {error.reason})")
        except Exception as error:  # The decoder can raise nearly anything, given the wrong bytes.
            self._end(f"it sent a frame that cannot be read: {error!r}")

    def _end(self, fault: str) -> None:
        self.at_eof, self.fault, self._buffer = True, fault, bytearray()

    def _write(self, data: bytes, fds: Sequence[int] = ()) -> None:
        with self._lock:
            self._tls.write(data)
            records = self._outgoing.read()
        self._socket.sendall(records)

    def _check_size(self, size: int) -> None:
        if size > FRAME_LIMIT:
            raise ValueError(f"a frame has {size} bytes, and the limit is {FRAME_LIMIT}")

    def _decode(self, header: bytes, payload: bytes) -> Message:
        message: object = decode(header, payload)
        if not isinstance(message, Message):
            raise ValueError(f"a frame holds a {type(message).__name__}, which is no message")
        return message


def _nameless_file(stack: ExitStack, content: bytes) -> str:
    """Return a path from which this process can read `content`; `ssl` loads keys only by path."""
    file = stack.enter_context(linux.memory_file() or tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
    os.pwrite(file.fileno(), content, 0)
    return f"/dev/fd/{file.fileno()}"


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
        """Wait once for traffic, and return a connection if one has proved itself by then."""
        ready = readable_among([*self._listeners, *self._strangers], min(timeout, _TICK))
        for fd, stranger in list(self._strangers.items()):
            if fd in ready and self._advance(fd):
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
            self._advance(channel.fileno())

    def _advance(self, fd: int) -> bool:
        """Read from a stranger, and return whether it has proved itself. Drop it if it cannot."""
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
