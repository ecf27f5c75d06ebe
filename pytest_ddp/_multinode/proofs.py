"""How an agent and process 0 each prove that they know the secret, without sending it.

Three pieces of fixed size cross a new connection, before any message does:

1. Process 0 sends a random challenge.
2. The agent sends a challenge of its own, and its proof.
3. Process 0 sends its proof, but only if the agent's was right.

A proof is an HMAC of both challenges, so a recording of it is useless. It covers the sender's role,
so it cannot be sent back. It also covers process 0's port, so a stranger who holds another of the
ports that an agent tries cannot pass the exchange on and stay in the middle.
"""

import hmac
import secrets
import socket
import time
from dataclasses import dataclass, field
from typing import Literal

CHALLENGE_SIZE = 32
PROOF_SIZE = 32
#: How long each side waits for the other's part.
PROOF_TIMEOUT = 10.0


@dataclass(frozen=True)
class Secret:
    """The user's secret, which may be empty, and the name of the launch that it is used for."""

    key: bytes = field(repr=False)
    launch_name: str

    def proof(self, role: Literal["agent", "process 0"], port: int, challenges: bytes) -> bytes:
        """Return one side's proof. `challenges` is process 0's, followed by the agent's."""
        context = f"pytest-ddp\n{self.launch_name}\n{role}\n{port}\n".encode()
        return hmac.digest(self.key, context + challenges, "sha256")


def new_challenge() -> bytes:
    return secrets.token_bytes(CHALLENGE_SIZE)


def answer_agent(secret: Secret, port: int, challenge: bytes, reply: bytes) -> bytes | None:
    """Return process 0's proof if the agent's reply to `challenge` is right, and otherwise None."""
    challenges, proof = challenge + reply[:CHALLENGE_SIZE], reply[CHALLENGE_SIZE:]
    if not hmac.compare_digest(proof, secret.proof("agent", port, challenges)):
        return None
    return secret.proof("process 0", port, challenges)


def prove_as_agent(connection: socket.socket, secret: Secret, timeout: float) -> bool:
    """Do the agent's part, and say whether the other end has proved that it is process 0."""
    deadline, own = time.monotonic() + timeout, new_challenge()
    try:
        port = connection.getpeername()[1]
        challenges = _read_exactly(connection, CHALLENGE_SIZE, deadline) + own
        connection.sendall(own + secret.proof("agent", port, challenges))
        proof = _read_exactly(connection, PROOF_SIZE, deadline)
    except OSError:
        return False
    return hmac.compare_digest(proof, secret.proof("process 0", port, challenges))


def _read_exactly(connection: socket.socket, size: int, deadline: float) -> bytes:
    """Read `size` bytes. Raise an `OSError` if the time is up first, or the connection ends."""
    data = b""
    while len(data) < size:
        connection.settimeout(max(0.0, deadline - time.monotonic()))
        if not (piece := connection.recv(size - len(data))):
            raise ConnectionError("the other end has closed the connection")
        data += piece
    return data
