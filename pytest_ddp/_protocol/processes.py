"""What the controller and a fork server say to each other. A `token` names one child process."""

from dataclasses import dataclass

from pytest_ddp._protocol.encoding import Message
from pytest_ddp._protocol.requests import Recollect

#: In the folder of a script's warm server, a JSON list of the variables that its imports read.
VARIABLES_READ_FILE = "variables.json"


@dataclass(frozen=True)
class Start(Message):
    """Start a child with the descriptors sent along; without `argv`, by a plain fork."""

    token: str
    argv: list[str] | None
    environ: dict[str, str]
    cwd: str
    fd_count: int


@dataclass(frozen=True)
class Signal(Message):
    """Send a signal to a child."""

    token: str
    number: int
    #: Send it only if the child is still there after this many seconds.
    after: float = 0.0


@dataclass(frozen=True)
class BeTemplate(Message):
    """The first message to a child that is to collect, and then be a fork server itself."""

    recollect: Recollect
    #: Whether its forks must be able to use CUDA.
    cuda: bool
    #: If only repeats will use it, a new folder for the sandbox in which it must collect.
    sandbox_folder: str = ""


@dataclass(frozen=True)
class ForkServerReady(Message):
    """The server has loaded what it needs, and takes requests."""

    #: Why forked ranks would not work; empty if they do.
    fork_problem: str = ""


@dataclass(frozen=True)
class Started(Message):
    """A child is running."""

    token: str
    pid: int


@dataclass(frozen=True)
class Exited(Message):
    """A child has ended. The code is negative for a signal."""

    token: str
    code: int
