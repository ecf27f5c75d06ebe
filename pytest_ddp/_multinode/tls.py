"""Channels between the processes of a launch, under TLS 1.3 with a certificate on both sides.

The agent connects, but it is the TLS server. A server shows its certificate first, and process 0,
whose port anyone may reach, should give a stranger nothing from which to guess a short secret.
"""

import os
import socket
import ssl
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from pytest_ddp._common import linux
from pytest_ddp._protocol.channel import Channel
from pytest_ddp._protocol.cluster import Credentials
from pytest_ddp._protocol.encoding import Message, decode

#: How long each side waits for the other's part of the TLS handshake.
PROOF_TIMEOUT = 10.0
#: How many bytes are read from a peer that has not proved itself. A proof takes about 2,000.
PROOF_LIMIT = 8192
#: The largest frame between machines lists an agent's tests, and this holds a million of them.
FRAME_LIMIT = 1 << 28
_CHUNK = 1 << 16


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
        """Do the whole TLS handshake, or raise an `OSError`."""
        deadline = time.monotonic() + timeout
        while not self.advance_proof():
            if (left := deadline - time.monotonic()) <= 0 or not self.is_readable(left):
                raise TimeoutError("the peer has not proved itself in time")

    def advance_proof(self) -> bool:
        """Do as much of the TLS handshake as needs no waiting, and say whether it is complete.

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
