"""The bounds of a run that a check repeats or kills."""

from dataclasses import dataclass

from pytest_ddp._protocol.encoding import Message


@dataclass(frozen=True)
class Sandbox(Message):
    """What each process of the run needs in order to enter it."""

    #: It holds the run's view of the files, and the list of what was refused.
    folder: str
    #: The run's temporary folder. It is elsewhere, since a Unix socket's path must be short.
    temporary: str
    #: The other folders that the run may really change: a job's own, and caches.
    shared: tuple[str, ...]
    #: The hosts that it may reach besides loopback; None for all.
    hosts: tuple[str, ...] | None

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
