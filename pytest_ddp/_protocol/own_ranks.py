"""What the processes of a script that starts its own ranks say to the controller, and it to them.

Each message goes over a connection of its own, to a Unix socket in the run's private folder.
"""

from dataclasses import dataclass

from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.replies import RankOutcome

#: In that folder: the socket, and the `RunScript` by which a process records before it has a rank.
SOCKET_FILE, REQUEST_FILE = "socket", "request"


@dataclass(frozen=True)
class Claim(Message):
    """This process is about to join the default group as this rank."""

    rank: int
    world_size: int
    #: The port that the script names for the rendezvous, or 0.
    port: int
    pid: int
    #: The function or the file that the process was started to run.
    entry: str


@dataclass(frozen=True)
class Granted(Message):
    """The answer to a `Claim`.

    It comes with the launcher's stdout and the rank's, the same for stderr, and the `RankFds`.
    """


@dataclass(frozen=True)
class FailedEarly(Message):
    """A process that has no rank has failed. The outcome has the rank that it seemed meant for."""

    outcome: RankOutcome
    entry: str


@dataclass(frozen=True)
class Reaped(Message):
    """A child of this process has ended. Only a parent is told the exit code."""

    pid: int
    code: int


@dataclass(frozen=True)
class Port(Message):
    """Asks which free port of loopback stands for the script's, and is also the answer."""

    number: int


@dataclass(frozen=True)
class PassedLastStep(Message):
    """On a script's own channel: it was ended after the last step that its `Job` allows."""


@dataclass(frozen=True)
class DidNoWork(Message):
    """On a script's own channel: it has made neither a process group nor an optimizer."""
