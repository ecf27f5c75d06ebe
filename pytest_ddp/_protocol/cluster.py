"""What the processes of a launcher say to each other: process 0, and the agents.

The messages of `processes` cross the same connection, since an agent stands for a fork server.
"""

from dataclasses import dataclass

from pytest_ddp._protocol.encoding import Message


@dataclass(frozen=True)
class Hello(Message):
    """An agent introduces itself, once both sides have proved that they know the secret."""

    rank: int
    node: str
    #: A digest of each test file, and the tests in it.
    tests: dict[str, list[str]]
    errors: list[str]
    gpus: list[str]
    nccl: list[int]
    #: Its ranks' arguments for pytest, if they have to collect again.
    args: list[str] | None
    basetemp: str | None
    #: A port on its loopback; connections to it reach the current test's `wandb_server`.
    relay_port: int
    #: The network interface by which it reached process 0.
    interface: str = ""


@dataclass(frozen=True)
class Welcome(Message):
    """Process 0 accepts an agent."""

    #: A file that the agent sees only if the file system is shared.
    probe: str


@dataclass(frozen=True)
class JoinRefused(Message):
    """Process 0 turns an agent away for good."""

    reason: str


@dataclass(frozen=True)
class Ready(Message):
    """The agent has looked for the probe, and takes requests."""

    sees_probe: bool


@dataclass(frozen=True)
class Heartbeat(Message):
    """The sender is alive."""


@dataclass(frozen=True)
class StreamData(Message):
    """Bytes for the socket or file of this name at the other end. With none, it has closed."""

    name: str
    payload: bytes = b""


@dataclass(frozen=True)
class RelayTo(Message):
    """From now on, an agent's `OpenRelay` leads to this port on the controller's loopback."""

    port: int


@dataclass(frozen=True)
class OpenRelay(Message):
    """A client has connected to an agent's relay port. Its bytes will travel under this name."""

    name: str


@dataclass(frozen=True)
class Finish(Message):
    """The run has ended with this exit code. The agent confirms by sending it back."""

    code: int
