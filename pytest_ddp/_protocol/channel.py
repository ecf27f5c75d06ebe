"""Messages, and file descriptors, over a stream socket."""

import contextlib
import select
import struct
from collections import deque
from collections.abc import Sequence

from pytest_ddp._common.unpatched import os, socket
from pytest_ddp._protocol.encoding import Message, decode, encode

#: A frame begins with the sizes of its two parts: the JSON, and the payload.
FRAME_SIZES = struct.Struct("!QQ")
_CHUNK = 1 << 16
_MAX_FDS = 16
SEND_TIMEOUT = 60.0
#: The largest frame between machines lists an agent's tests, and this holds a million of them.
NETWORK_FRAME_LIMIT = 1 << 28


class Channel:
    """One end of a connection. Reading is split in two so that one process can watch many."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer = bytearray()
        self.inbox: deque[Message] = deque()
        self.fds: deque[int] = deque()
        self.at_eof = False
        #: What was wrong with the frame at which a `NetworkChannel` has stopped reading.
        self.fault = ""
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        connection.set_inheritable(False)
        connection.settimeout(SEND_TIMEOUT)

    @classmethod
    def from_fd(cls, fd: int) -> "Channel":
        return cls(socket.socket(fileno=fd))

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def own_address(self) -> str:
        return str(self._socket.getsockname()[0])

    def send(self, message: Message, fds: Sequence[int] = ()) -> bool:
        """Send a message. Return False if the other end is gone, or has long stopped reading."""
        header, payload = encode(message)
        frame = FRAME_SIZES.pack(len(header), len(payload)) + header
        try:
            sent = socket.send_fds(self._socket, [frame[:1]], fds) if fds else 0
            self._socket.sendall(frame[sent:])
            if payload:
                self._socket.sendall(payload)
        except OSError:
            return False
        return True

    def pump(self) -> None:
        """Read once, and move whole messages to `inbox`. Call it when the socket is readable."""
        try:
            data, fds, _, _ = socket.recv_fds(self._socket, _CHUNK, _MAX_FDS)
        except TimeoutError:
            return
        except OSError:
            data, fds = b"", []
        for fd in fds:
            os.set_inheritable(fd, False)
            self.fds.append(fd)
        self.at_eof = not data
        self._buffer += data
        while (message := self._take()) is not None:
            self.inbox.append(message)

    def receive(self) -> Message | None:
        """Wait for the next message. The wait ends, with None, when the other process does."""
        while not self.inbox and not self.at_eof:
            self.pump()
        return self.inbox.popleft() if self.inbox else None

    def is_readable(self, timeout: float) -> bool:
        return bool(self._poller.poll(timeout * 1000))

    def is_closed(self) -> bool:
        return self.at_eof or any(events & select.POLLHUP for _, events in self._poller.poll(0))

    def stop_sending(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        self._socket.close()

    def _take(self) -> Message | None:
        """Remove the first message from the buffer, if all of it has arrived."""
        if len(self._buffer) < FRAME_SIZES.size:
            return None
        header_size, payload_size = FRAME_SIZES.unpack_from(self._buffer)
        self._check_size(header_size + payload_size)
        middle = FRAME_SIZES.size + header_size
        end = middle + payload_size
        if len(self._buffer) < end:
            return None
        with memoryview(self._buffer) as view:
            header, payload = bytes(view[FRAME_SIZES.size : middle]), bytes(view[middle:end])
        self._buffer = self._buffer[end:]
        return self._decode(header, payload)

    def _check_size(self, size: int) -> None:
        """Raise if a frame of this size must not be read. On one machine there is no limit."""

    def _decode(self, header: bytes, payload: bytes) -> Message:
        return decode(header, payload)


class NetworkChannel(Channel):
    """A channel to another process of a launch. It ends at a frame that is too large or unsound."""

    def pump(self) -> None:
        if self.at_eof:
            return
        try:
            super().pump()
        except Exception as error:  # The decoder can raise nearly anything, given the wrong bytes.
            self.at_eof, self.fault = True, repr(error)
            self._buffer = bytearray()

    def _check_size(self, size: int) -> None:
        if size > NETWORK_FRAME_LIMIT:
            raise ValueError(f"a frame has {size} bytes, and the limit is {NETWORK_FRAME_LIMIT}")

    def _decode(self, header: bytes, payload: bytes) -> Message:
        message: object = decode(header, payload)
        if not isinstance(message, Message):
            raise ValueError(f"a frame holds a {type(message).__name__}, which is no message")
        return message
