"""Process 0's side of its port, where a connection stays until it has proved itself."""

import select
import socket
import time
from contextlib import suppress
from dataclasses import dataclass

from pytest_ddp._multinode.proofs import (
    CHALLENGE_SIZE,
    PROOF_SIZE,
    PROOF_TIMEOUT,
    Secret,
    answer_agent,
    new_challenge,
)

#: How many connections may wait besides one for each agent. Beyond that, the oldest is closed.
SPARE_PLACES = 64
_REPLY_SIZE = CHALLENGE_SIZE + PROOF_SIZE
_TICK = 1.0


@dataclass
class _Stranger:
    """A connection that has been sent a challenge, and what has come of its reply so far."""

    connection: socket.socket
    challenge: bytes
    deadline: float
    reply: bytes = b""


class Gate:
    """Accepts connections, and lets those through that prove that they know the secret.

    It reads no more than a reply's few bytes from a stranger, decodes none, and never waits for one
    connection in particular.
    """

    def __init__(self, listener: socket.socket, secret: Secret, agents: int) -> None:
        self._listener = listener
        self._secret = secret
        self._places = agents + SPARE_PLACES
        #: By descriptor, the oldest first.
        self._strangers: dict[int, _Stranger] = {}
        self.saw_wrong_proof = False
        listener.setblocking(False)

    def admit(self, timeout: float) -> socket.socket | None:
        """Wait once for news, and return a connection if one has proved itself by then."""
        ready = self._wait(min(timeout, _TICK))
        for fd, stranger in list(self._strangers.items()):
            if fd in ready and self._hear(fd):
                return self._strangers.pop(fd).connection
            if fd in self._strangers and time.monotonic() > stranger.deadline:
                self._drop(fd)
        if self._listener.fileno() in ready:
            self._accept()
        return None

    def close(self) -> None:
        """Close every connection that has not been let through."""
        for fd in list(self._strangers):
            self._drop(fd)

    def _wait(self, timeout: float) -> set[int]:
        poller = select.poll()
        for fd in (self._listener.fileno(), *self._strangers):
            poller.register(fd, select.POLLIN)
        return {fd for fd, _ in poller.poll(timeout * 1000)}

    def _accept(self) -> None:
        """Take a new connection, and send it a challenge."""
        if len(self._strangers) >= self._places:
            self._drop(next(iter(self._strangers)))
        with suppress(OSError):  # The peer has already left, which the next read will show.
            connection, challenge = self._listener.accept()[0], new_challenge()
            deadline = time.monotonic() + PROOF_TIMEOUT
            self._strangers[connection.fileno()] = _Stranger(connection, challenge, deadline)
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(challenge)

    def _hear(self, fd: int) -> bool:
        """Read from a stranger, and say whether it has now proved itself. Drop it if it cannot."""
        stranger = self._strangers[fd]
        with suppress(OSError):
            piece = stranger.connection.recv(_REPLY_SIZE - len(stranger.reply))
            stranger.reply += piece
            if piece and len(stranger.reply) < _REPLY_SIZE:
                return False
            if piece and self._answer(stranger):
                return True
        self._drop(fd)
        return False

    def _answer(self, stranger: _Stranger) -> bool:
        """Judge a whole reply. If it is right, send process 0's own proof."""
        port = self._listener.getsockname()[1]
        proof = answer_agent(self._secret, port, stranger.challenge, stranger.reply)
        if proof is None:
            self.saw_wrong_proof = True
            return False
        stranger.connection.sendall(proof)
        return True

    def _drop(self, fd: int) -> None:
        self._strangers.pop(fd).connection.close()
