"""What the processes of a launcher say to each other: process 0, its bridge, and the agents.

The messages of `processes` cross the same connection, since an agent stands for a fork server.
"""

from dataclasses import dataclass, field
from typing import Any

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
    #: A Unix socket on its machine; connections to it reach the stores in the bridge.
    store_socket: str
    #: The network interface by which it reached process 0.
    interface: str = ""


@dataclass(frozen=True)
class Welcome(Message):
    """Process 0 accepts an agent."""

    #: A file that the agent sees only if the file system is shared.
    probe: str
    #: Process 0's private folder on local disk.
    scratch: str


@dataclass(frozen=True)
class JoinRefused(Message):
    """Process 0 turns an agent away for good."""

    reason: str


@dataclass(frozen=True)
class Ready(Message):
    """The agent has looked for the probe, and takes requests."""

    sees_probe: bool
    sees_scratch: bool


@dataclass(frozen=True)
class Credentials(Message):
    """The launch's certificate and private key, as PEM. Process 0 gives them to its bridge."""

    certificate: str
    payload: bytes = field(default=b"", repr=False)


@dataclass(frozen=True)
class Admit(Message):
    """The bridge is to let the agents of `size` processes join, for `timeout` seconds."""

    size: int
    timeout: float
    welcome: Welcome


@dataclass(frozen=True)
class Joined(Message):
    """The bridge has let an agent join."""

    hello: Hello
    ready: Ready
    #: Process 0's own address on this connection.
    address: str


@dataclass(frozen=True)
class WrongKeySeen(Message):
    """The bridge has turned away a peer that has another key."""

    address: str


@dataclass(frozen=True)
class GateClosed(Message):
    """The bridge admits no more agents, since all have joined or the time is up."""


@dataclass(frozen=True)
class ConnectionFault(Message):
    """The bridge has ended an agent's connection because of what came on it."""

    rank: int
    reason: str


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
    """An agent's `OpenRelay` now leads to this port on the controller's loopback, if not 0."""

    port: int


@dataclass(frozen=True)
class OpenRelay(Message):
    """A client has connected to an agent's relay port. Its bytes will travel under this name."""

    name: str


@dataclass(frozen=True)
class ServeStores(Message):
    """The bridge is to answer calls to its stores at the listening socket that is sent along."""


@dataclass(frozen=True)
class DropStore(Message):
    """The group that met at this store has ended."""

    store: str


@dataclass(frozen=True)
class OpenStore(Message):
    """A rank has connected to an agent's store socket. Its bytes will travel under this name."""

    name: str


@dataclass(frozen=True)
class StoreCall(Message):
    """A rank asks something of its group's store, which begins with the first call."""

    store: str
    operation: str
    arguments: list[Any]


@dataclass(frozen=True)
class StoreAnswer(Message):
    """The result of a `StoreCall`, or why it has failed."""

    result: Any
    error: str = ""


@dataclass(frozen=True)
class Finish(Message):
    """The run has ended with this exit code. The agent confirms by sending it back."""

    code: int
