"""The bounds of a run that a check repeats or kills, and the disk of a virtual node."""

from dataclasses import dataclass

from pytest_ddp._protocol.encoding import Message


@dataclass(frozen=True)
class NodeDisk(Message):
    """What makes one rank's sandbox that of a virtual node."""

    rank: int
    name: str
    #: For `/tmp` and the like, the node's own folder for the names that are not really there.
    roots: dict[str, str]
    #: The folder of each node's view. It is the sandbox's own for those that share the first's.
    views: dict[str, str]
    #: The folders that even nodes with no shared disk have in common, and the exceptions in those.
    common: tuple[str, ...]
    private: tuple[str, ...]


@dataclass(frozen=True)
class Sandbox(Message):
    """What each process of the run needs in order to enter it."""

    #: It holds the run's view of the files, and the list of what was refused.
    folder: str
    #: The run's temporary folder. It is elsewhere, since a Unix socket's path must be short.
    temporary: str
    #: The other folders that the run may really change: a job's own, and caches. "" is all.
    shared: tuple[str, ...]
    #: The hosts that it may reach besides loopback; None for all.
    hosts: tuple[str, ...] | None
    job_folder: str = ""
    #: Set only in a rank.
    node: NodeDisk | None = None

    @property
    def own_temporary(self) -> str:
        return f"{self.temporary}/{self.node.name}" if self.node else self.temporary

    @property
    def writable(self) -> tuple[str, ...]:
        return self.folder, self.temporary, *self.shared

    @property
    def refusals_file(self) -> str:
        """Its processes add a line to it for each write or connection that is refused."""
        return f"{self.folder}/refused"

    @property
    def coverage_folder(self) -> str:
        return f"{self.folder}/coverage"

    @property
    def basetemp(self) -> str:
        """It takes the place of pytest's base temporary folder."""
        return f"{self.folder}/pytest"
